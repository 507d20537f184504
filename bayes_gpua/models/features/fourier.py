"""Random Fourier features, as in the GP_UA paper."""

from dataclasses import KW_ONLY, dataclass, replace
from functools import partial
from weakref import WeakKeyDictionary

import numpy as np

from bayes_gpua.arrays import Floats, Tensor
from bayes_gpua.inference.parameters import Hyperparameter, ParameterValues
from bayes_gpua.io.stored_types import register_stored_type
from bayes_gpua.kernels.kernel import get_array_namespace
from bayes_gpua.models.design.choice_design import ChoiceDesign
from bayes_gpua.models.design.encoder_state import group_columns_by_attribute
from bayes_gpua.models.design.term import BANDWIDTH_RATIO_PRIOR, Features, Term, build_learned_sd
from bayes_gpua.models.features.linear import build_varying_attributes
from bayes_gpua.models.validation import require_count, require_positive

# The columns are expensive and depend on the design alone, which a grid search reuses.
_COLUMN_CACHE: WeakKeyDictionary[ChoiceDesign, Floats] = WeakKeyDictionary()


@register_stored_type("Fourier")
@dataclass(frozen=True)
class Fourier(Features):
    """Random Fourier features, which approximate a Gaussian process with a Gaussian kernel.

    Args:
        frequencies: The number of random frequencies, at most 2,000. Each gives a cosine and a
            sine feature.
        gamma: γ in the kernel exp(−γ‖x − x′‖² / 2) on standardized columns. None uses 2 divided
            by the number of columns.
        seed: The random seed of the frequencies.
        per_attribute: Whether to learn a γ for each attribute (automatic relevance
            determination), as `gamma_ratio` times the shared one.

    Raises:
        ModelError: `frequencies` or `gamma` is out of range.
    """

    frequencies: int = 100
    _: KW_ONLY
    gamma: float | None = None
    seed: int = 0
    per_attribute: bool = False

    mixes_columns = True

    def __post_init__(self) -> None:
        require_count("frequencies", self.frequencies, maximum=2000)
        require_positive("gamma", self.gamma)

    def fit_state(self, design: ChoiceDesign) -> Floats:
        shape = (self.frequencies, len(design.centered_columns))
        z_scores = np.random.default_rng(self.seed).standard_normal(shape)
        return np.sqrt(self._resolve_gamma(design)) * z_scores

    def build_hyperparameters(self, design: ChoiceDesign) -> list[Hyperparameter]:
        labels = group_columns_by_attribute(design.encoder_state.attributes)[0]
        ratios = Hyperparameter("gamma_ratio", BANDWIDTH_RATIO_PRIOR, is_in_likelihood=False)
        return [replace(ratios, labels=labels)] if self.per_attribute else []

    def build_terms(self, design: ChoiceDesign) -> list[Term]:
        state = design.encoder_state
        if (columns := _COLUMN_CACHE.get(design)) is None:
            angles = state.feature_state @ design.standardized_columns
            columns = _COLUMN_CACHE[design] = np.concatenate([np.cos(angles), np.sin(angles)])
            columns *= design.inside_mask / np.sqrt(self.frequencies)
        labels = [f"{wave}{i + 1}" for wave in ("cos", "sin") for i in range(self.frequencies)]
        sd, varying = build_learned_sd("w", 1.5), build_varying_attributes(design)
        term = Term("w", labels, columns, sd, is_penalized=True, person_columns=varying)
        if not self.per_attribute:
            return [term]
        squares = group_columns_by_attribute(state.attributes)[1] @ state.feature_state.T**2
        squares = np.tile(squares / self._resolve_gamma(design), 2)
        return [replace(term, relative_prior_sd=partial(_compute_frequency_weights, squares))]

    def _resolve_gamma(self, design: ChoiceDesign) -> float:
        return self.gamma or 2 / max(len(design.centered_columns), 1)


def _compute_frequency_weights(squares: Floats, values: ParameterValues) -> Tensor:
    """Importance-weight the fixed frequencies towards the spectrum of the rescaled kernel.

    Only the prior changes, so no column is recomputed. `squares` holds the squared frequencies
    over γ, of shape (attribute, feature).
    """
    xp = get_array_namespace(values["gamma_ratio"])
    log_weights = (0.5 - 0.5 / values["gamma_ratio"]) @ squares
    weights = xp.exp(log_weights - log_weights.max()) + 1e-8
    return xp.sqrt(weights / weights.mean())
