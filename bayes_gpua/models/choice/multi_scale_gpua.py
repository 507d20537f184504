"""GP_UA at several length scales, so that similar options can help at one and hurt at another."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from bayes_gpua.arrays import Floats, Tensor
from bayes_gpua.errors import ModelError
from bayes_gpua.inference.parameters import Hyperparameter, ParameterValues
from bayes_gpua.inference.priors import LogNormal
from bayes_gpua.io.stored_types import register_stored_type
from bayes_gpua.kernels.layout import TileLayout
from bayes_gpua.kernels.shrinkage import shrink_values
from bayes_gpua.models.design.choice_design import ChoiceDesign
from bayes_gpua.models.design.controls import build_control_terms
from bayes_gpua.models.design.term import Term
from bayes_gpua.models.design.transfer.terms import build_transfer_terms
from bayes_gpua.models.similarity_model import SimilarityModel
from bayes_gpua.models.validation import require_positive

# A global-local shrinkage prior: each term's prior standard deviation is the global one times a
# ratio, so data without context shrink every term. A heavier-tailed ratio would let one of two
# neighboring scales take a whole effect, and so make the posterior multimodal.
_GLOBAL_SD = Hyperparameter("context_size", LogNormal(0.05, 1.0), is_in_likelihood=False)
_LOCAL_PRIOR = LogNormal(1.0, 0.5)
# Bounds the prior at a length scale that the training sets hardly cover. For comparison, a
# duplicate option in every set of three gives a column scale of 0.47.
_MIN_COLUMN_SCALE = 0.7
_MAX_SCALE_COUNT = 12


@register_stored_type("MultiScaleGPUA")
@dataclass(frozen=True, kw_only=True, repr=False)
class MultiScaleGPUA(SimilarityModel):
    """A context-free utility plus GP_UA's context terms at each of several length scales.

    With H the shrinkage matrix of `GPUA` at one scale, `likeness` is H1 less its value for an
    isolated option; `contrast` is x∘H1 − Hx, the option's excess over its neighbors on each
    attribute; and `shift` is x times likeness. Together they span H(b + Xw). Each term has a
    learned prior standard deviation, and as these vanish the model becomes a `Logit`.

    Args:
        formula: The attributes, as in `"cost + np.log(time) + C(mode)"`.
        scales: From 1 to 12 kernel length scales, as fractions of the root-mean-square distance
            between two options of a task.
        eta: The fixed noise-to-signal ratio η, as in `GPUA`.
        similarity: A formula of the columns that distance is measured on. None uses `formula`.
        features: The map from attributes to value: `Smooth()` (the default), `Linear()` or
            `Fourier()`.
        tastes: Preference heterogeneity: None, `RandomTastes()` or `LatentClasses(n)`. "auto" uses
            random coefficients if persons who chose more than once made a fifth of the choices.
        c: A ridge penalty, c‖w‖² / 2 on standardized columns, in place of the default prior on the
            coefficients. 0 is no penalty.
        transfer: Whether to add the terms for choice sets that were not in training: relational
            context, such as dominance, random effects of recurring sets, and a discrepancy. None
            adds them with `Smooth` features.
        controls: Whether to add, where the data call for them, terms for what else mimics context:
            tastes that vary by task, screen positions, and choice sets tailored to each person.
            None adds them with `Smooth` features.
        nest_outside: Whether the options other than "none" form a nest, so that context affects
            which option is chosen and not whether any is.
        constraints: Signs and orders that hold for everyone, by attribute: "increasing",
            "decreasing", "positive", "negative", or a list of levels from worst to best.
        scale: A formula of task or person covariates, such as `"C(source)"`, whose coefficients
            `log_scale` multiply the utility by their exponential.
        custom_terms: Functions of your own that add to the utility, each a `CustomTerm`.
        priors: Priors that replace the defaults, by their names in the summary and in the data's
            units.

    Raises:
        ModelError: An argument has the wrong type or is out of range.

    Example:
        >>> import bayes_gpua as bg
        >>> model = bg.MultiScaleGPUA("cpu", scales=[0.5, 1])
        >>> fit = model.fit(bg.datasets.pc(), method="map", seed=1)
        >>> "likeness2" in fit.summary().index
        True
    """

    scales: Sequence[float] = (1 / 16, 1 / 8, 1 / 4, 1 / 2, 1.0)
    eta: float = 0.1

    def __post_init__(self) -> None:
        super().__post_init__()
        if np.ndim(self.scales) != 1 or not 0 < len(self.scales) <= _MAX_SCALE_COUNT:
            raise ModelError(
                f"scales must list 1 to {_MAX_SCALE_COUNT} lengths, as in [0.1, 1], "
                f"not {self.scales}."
            )
        for name, value in [("eta", self.eta), *(("Each scale", x) for x in self.scales)]:
            require_positive(name, 0 if value is None else value)
        object.__setattr__(self, "scales", tuple(sorted(set(map(float, self.scales)))))

    def build_hyperparameters(self, design: ChoiceDesign) -> list[Hyperparameter]:
        return [_GLOBAL_SD]

    def build_terms(self, design: ChoiceDesign) -> list[Term]:
        state, terms = design.encoder_state, self.features.build_terms(design)
        if not state.has_outside:
            terms = [_drop_task_constant_columns(term) for term in terms]
        # An attribute's own contrast or shift could reverse its constraint.
        is_option, layout = state.is_option_column & ~state.is_constrained, design.layout
        # Shifts by the option's attributes fit each region of the training sets separately, which
        # does not transfer to other regions. Shifts by the person's traits do.
        is_shifted = state.is_trait & ~state.is_interaction
        if state.transfer_state is None:
            is_shifted = is_shifted | is_option
        # A standardized attribute contributes about 2 to a mean squared distance.
        mean_square = (
            2.0 * state.is_option_column.sum() if state.similarity else state.mean_squared_distance
        )
        x = design.standardized_columns[is_option] / np.sqrt(mean_square)
        distances = design.squared_distances / state.mean_squared_distance
        for i, scale in enumerate(self.scales, 1):
            likeness, contrast = self.compute_likeness_and_contrast(x, distances, scale, layout)
            shifts = likeness * design.standardized_columns[is_shifted]
            shift = _build_term(f"shift{i}", state.column_names[is_shifted].tolist(), shifts)
            terms += [
                _build_term(f"likeness{i}", None, likeness[None]),
                _build_term(f"contrast{i}", state.column_names[is_option].tolist(), contrast),
                replace(shift, group_columns=None, is_listed=False),
            ]
        terms += build_transfer_terms(design) + build_control_terms(design, terms)
        return [term for term in terms if len(term.columns)]

    def compute_likeness_and_contrast(
        self, x: Floats, squared_distances: Floats, scale: float, layout: TileLayout
    ) -> tuple[Floats, Floats]:
        """Compute likeness, of shape (row,), and contrast, of shape (column, row), at one scale.

        `x` and `squared_distances` are in units of the root-mean-square distance. An exact
        duplicate gives a likeness of 1, and contrast has the same normalization per length scale.
        """
        eta, columns = self.eta, np.concatenate([np.ones((1, layout.row_count)), x])
        shrunk = shrink_values(columns, squared_distances / scale**2, eta, layout)
        unit = 2 / (2 + eta) - 1 / (1 + eta)
        return (shrunk[0] - 1 / (1 + eta)) / unit, (x * shrunk[0] - shrunk[1:]) / (unit * scale)


def _build_term(name: str, labels: list[str] | None, columns: Floats) -> Term:
    sd = replace(
        _GLOBAL_SD,
        name=f"{name}_size",
        prior=_LOCAL_PRIOR,
        transform=_scale_by_global_sd,
        is_transform_batched=True,
    )
    term = Term(name, labels, columns, sd, is_context=True, min_column_scale=_MIN_COLUMN_SCALE)
    varying = term.to_varying_columns()
    # A likeness can be a random coefficient, but only if `RandomTastes` names it.
    optional = replace(varying, is_default=np.zeros(1, bool)) if labels is None else None
    return replace(term, group_columns=varying, person_columns=optional)


def _scale_by_global_sd(ratio: Tensor, values: ParameterValues) -> Tensor:
    return ratio * values[_GLOBAL_SD.name]


def _drop_task_constant_columns(term: Term) -> Term:
    """Remove the columns that cancel in the softmax."""
    if term.is_task_constant is None or term.basis is None:
        return term
    is_kept = ~term.is_task_constant
    is_free = term.basis[is_kept].any(axis=0)
    return replace(
        term,
        labels=np.array(term.labels)[is_kept].tolist(),
        columns=term.columns[is_kept],
        prior_sd=np.asarray(term.prior_sd)[is_free],
        basis=term.basis[is_kept][:, is_free],
        is_task_constant=None,
    )
