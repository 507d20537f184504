"""The item index and the priors of the models that have a parameter for each item."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, Self

import numpy as np

from bayes_gpua.arrays import Ints, Tensor
from bayes_gpua.data.ranking.ranking_data import RankingData
from bayes_gpua.errors import ChoiceDataError, format_suggestion
from bayes_gpua.inference.distributions.link import attach_priors
from bayes_gpua.inference.parameters import (
    FLAT_PRIOR_SD,
    CoefficientBlock,
    Hyperparameter,
    ParameterValues,
    format_row_names,
    override_priors,
)
from bayes_gpua.inference.priors import (
    LogNormal,
    Normal,
    Prior,
    convert_to_distribution,
    select_row_priors,
)
from bayes_gpua.io.stored_types import register_stored_type
from bayes_gpua.io.tables import find_label_indices, format_values
from bayes_gpua.results.protocols import ObservedData


@register_stored_type("Items")
@dataclass(frozen=True)
class ItemIndex:
    """The labels of the training items: the `ModelState` of a model without attributes."""

    labels: tuple[Any, ...]
    variables: ClassVar[tuple[str, ...]] = ()

    @classmethod
    def from_data(cls, data: RankingData) -> Self:
        return cls(tuple(data.items.tolist()))

    @property
    def names(self) -> list[str]:
        return [str(label) for label in self.labels]

    def get_item_indices(self, data: ObservedData) -> Ints:
        """Return each row's index in `labels`."""
        if isinstance(data, RankingData):
            labels, codes = data.items, data.item_of_row
        else:
            labels, codes = data.options, data.option_of_row
        indices = find_label_indices(labels.tolist(), self.labels)[codes]
        if (indices < 0).any():
            unknown = labels[np.unique(codes[indices < 0])]
            hint = format_suggestion(unknown[0], self.labels)
            raise ChoiceDataError(f"The training data had no item {format_values(unknown)}. {hint}")
        return indices


def build_item_prior_scale(c: float | None, priors: Mapping[str, Any]) -> float | Hyperparameter:
    """Return the prior sd that the penalty `c` implies, or without `c` the learned `spread`."""
    if c is not None:
        return FLAT_PRIOR_SD if c == 0 else c**-0.5
    spread = Hyperparameter("spread", LogNormal(1.0, 1.0), is_in_likelihood=False)
    return override_priors([spread], priors)[0]


def build_centered_block(
    name: str, items: ItemIndex, scale: float | Hyperparameter, priors: Mapping[str, Any]
) -> tuple[list[Hyperparameter], CoefficientBlock]:
    """Build a coefficient for each item, and its free hyperparameters.

    `scale` is the prior sd of the items that have no entry in `priors`. Only differences are
    identified, so the coefficients are reported with mean zero, and under a flat prior the last
    one is fixed. They are not centered if a prior sets their level: by a bound, by a number, or
    by applying to some items only.
    """
    labels, item_count = items.names, len(items.labels)
    given = select_row_priors(priors, name, format_row_names(name, labels))
    mean, sd, others = np.zeros(item_count), np.full(item_count, np.nan), {}
    for index, prior in enumerate(given):
        if isinstance(prior, Normal):
            mean[index], sd[index] = prior.mean, prior.sd
        elif prior is not None:
            sd[index], others[index] = 1, convert_to_distribution(prior)
    is_default = np.isnan(sd)
    is_centered = is_default.all() or all(isinstance(x, Prior) and not x.is_bounded for x in given)
    basis = np.eye(item_count) - is_centered / item_count
    if scale == FLAT_PRIOR_SD and is_default.all():
        return [], CoefficientBlock(name, labels, basis[:, :-1], FLAT_PRIOR_SD)
    learned = [scale] if isinstance(scale, Hyperparameter) and is_default.any() else []

    def compute_prior_sd(hyperparameters: ParameterValues) -> Tensor:
        return np.nan_to_num(sd) + is_default * hyperparameters[learned[0].name]

    fixed_sd = sd if isinstance(scale, Hyperparameter) else np.where(is_default, scale, sd)
    block = CoefficientBlock(name, labels, basis, compute_prior_sd if learned else fixed_sd, mean)
    return learned, attach_priors(block, others)
