"""Thurstone's model: items are ranked by independent, normally distributed utilities."""

from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from scipy.linalg import block_diag

from bayes_gpua.arrays import Floats, Tensor
from bayes_gpua.data.ranking.ranking_data import RankingData
from bayes_gpua.errors import ModelError, format_suggestion
from bayes_gpua.inference.parameters import FLAT_PRIOR_SD, ParameterSpace
from bayes_gpua.io.stored_types import register_stored_type
from bayes_gpua.kernels.ranking.thurstone import THURSTONE_KERNEL
from bayes_gpua.models.base import Model
from bayes_gpua.models.likelihood.ranking.items import (
    ItemIndex,
    build_centered_block,
    build_item_prior_scale,
)
from bayes_gpua.models.likelihood.ranking.predictor import bind_predictor, require_rankings
from bayes_gpua.models.likelihood.ranking.random_utility import (
    RandomUtilityPosterior,
    RandomUtilityPredictor,
    SparseLinearMap,
)
from bayes_gpua.models.validation import require_positive
from bayes_gpua.results.protocols import Draw, Predictor

_MAX_TIER_SIZE = 10
_VARIANCE_OPTIONS = ("equal", "item")
_LOG_SD_PRIOR_SCALE = 0.5
_ROW_COST = 100  # Relative to one logit utility.


@register_stored_type("Thurstone")
@dataclass(frozen=True, kw_only=True, repr=False)
class Thurstone(Model):
    """Thurstone's model (rank-ordered probit) with independent normal utilities.

    Each item has a mean `utility`, in standard deviations of the noise and centered on zero. A tie
    means that its items are adjacent, and their order is marginalized.

    Args:
        variances: "equal" is Thurstone's Case V. "item" adds a `log_sd` for each item, centered on
            zero.
        c: The penalty c‖utility‖² / 2, which replaces the default hierarchical prior and its
            learned `spread`. With 0 the fit is maximum likelihood.
        priors: Replaces default priors, by the names in a fit's summary.

    Raises:
        ModelError: If `variances` is unknown or `c` is negative.

    Example:
        >>> import bayes_gpua as bg
        >>> data = bg.RankingData.from_orders({("a", "b"): 30, ("b", "a"): 10})
        >>> fit = bg.Thurstone(c=0).fit(data, method="map", seed=1)
        >>> fit.predict(["a", "b"])["probability"].round(2).tolist()
        [0.75, 0.25]
    """

    variances: str = "equal"
    c: float | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        require_positive("c", self.c, allow_zero=True)
        if self.variances not in _VARIANCE_OPTIONS:
            hint = format_suggestion(self.variances, _VARIANCE_OPTIONS)
            raise ModelError(f"variances={self.variances!r} is unknown. {hint}")

    def build_posterior(self, data: RankingData) -> RandomUtilityPosterior:
        require_rankings(self, data)
        items, scale = ItemIndex.from_data(data), build_item_prior_scale(self.c, self.priors)
        hyperparameters, means = build_centered_block("utility", items, scale, self.priors)
        predictor, blocks, basis = _ThurstonePredictor(self, items, data), [means], None
        if self.variances == "item":
            scale = FLAT_PRIOR_SD if self.c == 0 else _LOG_SD_PRIOR_SCALE
            blocks.append(build_centered_block("log_sd", items, scale, self.priors)[1])
            basis = block_diag(*[block.basis for block in blocks])
        space = ParameterSpace(hyperparameters, blocks)
        return RandomUtilityPosterior(space=space, state=items, predictor=predictor, basis=basis)

    def build_predictor(self, state: Any, data: Any, *, new_people: bool = False) -> Predictor:
        return bind_predictor(partial(_ThurstonePredictor, self, state), data)

    def compute_item_scores(self, draw: Draw) -> Floats:
        """Return a score for each item that is higher for a better item."""
        return draw["utility"]


class _ThurstonePredictor(RandomUtilityPredictor):
    def __init__(self, model: Thurstone, items: ItemIndex, data: RankingData) -> None:
        super().__init__(data)
        is_last_tier = data.place_of_row + data.tier_size == data.sizes[data.ranking_of_row]
        if (tier_size := data.tier_size[~is_last_tier].max(initial=0)) > _MAX_TIER_SIZE:
            raise ModelError(
                f"{tier_size} items are tied or unranked above another item. Thurstone sums over "
                f"their orders, and has a limit of {_MAX_TIER_SIZE}. Use PlackettLuce or Mallows."
            )
        self.is_concave = model.variances == "equal"
        self.parameter_names = ["utility"] if self.is_concave else ["utility", "log_sd"]
        unique = self.unique_data
        self.kernel, self.kernel_data = THURSTONE_KERNEL, (unique.starts, unique.tier_size)
        item, ranking = items.get_item_indices(unique), unique.ranking_of_row
        lookup = SparseLinearMap.from_indices(item, ranking, len(items.labels))
        self.input_map = lookup if self.is_concave else lookup.concatenate_map(lookup)

    @property
    def cost(self) -> int:
        return _ROW_COST * self.unique_data.n_rows + self.data.n_rankings

    def select_parameters(self, values: Draw) -> list[Tensor]:
        return [values[name] for name in self.parameter_names]

    def simulate(self, draw: Draw, rng: np.random.Generator) -> RankingData:
        inputs = self.compute_inputs(draw).reshape(len(self.parameter_names), -1)
        mean, *log_sd = inputs[:, self.unique_row_index]
        return self.expanded_data.sorted_by(rng.normal(mean, np.exp(sum(log_sd))))
