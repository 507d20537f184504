"""The Mallows model: a ranking's probability decays with its distance from a consensus order."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from bayes_gpua.arrays import Floats
from bayes_gpua.data.ranking.ranking_data import RankingData
from bayes_gpua.errors import ModelError, format_suggestion
from bayes_gpua.inference.parameters import (
    CoefficientBlock,
    Hyperparameter,
    ParameterSpace,
    bypass_transform,
    override_priors,
)
from bayes_gpua.inference.priors import Uniform, convert_to_distribution
from bayes_gpua.io.stored_types import register_stored_type
from bayes_gpua.io.tables import find_label_indices, format_values
from bayes_gpua.models.base import Model
from bayes_gpua.models.likelihood.ranking.items import ItemIndex
from bayes_gpua.models.likelihood.ranking.mallows import MallowsPosterior, MallowsPredictor
from bayes_gpua.models.likelihood.ranking.predictor import bind_predictor, require_rankings
from bayes_gpua.results.protocols import Draw, Predictor

_MAX_ITEM_COUNT = 300


@register_stored_type("Mallows")
@dataclass(frozen=True, kw_only=True, repr=False)
class Mallows(Model):
    """The Mallows model: P(order) = φ^(Kendall distance to the consensus) / Z.

    On two items it is Condorcet's model. A fit holds each item's `rank` in the consensus, and
    `phi`. Ties, unranked items and items not offered are marginalized. The consensus is discrete,
    so "nuts" and "map" both sample with a Metropolis chain; "map" also finds the posterior mode.
    If persons rank repeatedly, intervals and probabilities are clustered by person.

    Args:
        phi: Fixes the dispersion φ, above 0 and at most 1. By default it is learned, with a prior
            that is uniform in 1 / (1 + φ), the probability that a voter orders two adjacent items
            as the consensus does.
        prior_consensus: An order of some or all of the items, best first, on which the prior of
            the consensus is centered. By default the prior is uniform over orders.
        prior_phi: The factor by which each pair of `prior_consensus` that an order reverses
            multiplies its prior probability. The default is 0.5.
        priors: Replaces the prior on φ with a distribution within 0 and 1, as in
            `{"phi": pm.Beta.dist(2, 2)}`.

    Raises:
        ModelError: If an argument is out of range, `prior_consensus` repeats an item, or
            `prior_phi` is given without `prior_consensus`.

    Example:
        >>> import bayes_gpua as bg
        >>> data = bg.RankingData.from_orders({("a", "b", "c"): 20, ("b", "a", "c"): 5})
        >>> fit = bg.Mallows().fit(data, method="map", seed=1)
        >>> bg.consensus(fit)["item"].tolist()
        ['a', 'b', 'c']
    """

    phi: float | None = None
    prior_consensus: Sequence[Any] | None = None
    prior_phi: float | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        for name, value in (("phi", self.phi), ("prior_phi", self.prior_phi)):
            if value is not None and not (isinstance(value, int | float) and 0 < value <= 1):
                raise ModelError(f"{name} must be above 0 and at most 1, not {value!r}.")
        if self.prior_consensus is not None:
            order = tuple(self.prior_consensus)
            if isinstance(self.prior_consensus, str | set | dict) or len(set(order)) < len(order):
                raise ModelError("prior_consensus must be a list of distinct items, best first.")
            object.__setattr__(self, "prior_consensus", order)
        elif self.prior_phi is not None:
            raise ModelError("prior_phi is the dispersion around prior_consensus. Pass both.")
        for name, prior in self.priors.items():
            lower, upper = convert_to_distribution(prior).support
            if name != "phi" or lower < 0 or upper > 1 + 1e-6:
                raise ModelError(
                    f'priors accepts only a distribution within 0 and 1 on "phi", not {prior} on '
                    f"{name!r}. For the consensus, use prior_consensus=."
                )

    def build_posterior(self, data: RankingData) -> MallowsPosterior:
        require_rankings(self, data)
        if len(data.items) > _MAX_ITEM_COUNT:
            raise ModelError(
                f"The data have {len(data.items):,} items, above the Mallows limit of "
                f"{_MAX_ITEM_COUNT}. Use PlackettLuce."
            )
        phi = Hyperparameter("phi", Uniform(0.5, 1), self.phi, transform=lambda p, _: 1 / p - 1)
        (phi,) = override_priors([bypass_transform(phi, self.priors)], self.priors)
        items, labels = ItemIndex.from_data(data), self.prior_consensus or ()
        if ((order := find_label_indices(labels, items.labels)) < 0).any():
            label = labels[int(np.argmin(order))]
            raise ModelError(
                f"prior_consensus holds {format_values([label])}, which is not an item. "
                + format_suggestion(label, items.labels)
            )
        rank = CoefficientBlock("rank", items.names, np.empty((len(items.labels), 0)), 1.0)
        space, predictor = ParameterSpace([phi], [rank]), MallowsPredictor(self.phi, items, data)
        prior_phi = float(self.prior_phi or 0.5)
        return MallowsPosterior(
            space=space, state=items, predictor=predictor, prior_order=order, prior_phi=prior_phi
        )

    def build_predictor(self, state: Any, data: Any, *, new_people: bool = False) -> Predictor:
        return bind_predictor(partial(MallowsPredictor, self.phi, state), data)

    def compute_item_scores(self, draw: Draw) -> Floats:
        """Return a score for each item that is higher for a better item."""
        return -draw["rank"]
