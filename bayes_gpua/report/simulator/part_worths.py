"""The page's data for a logit: draws of each individual's part-worths, which the page sums.

Attributes that interact form one block, with a part-worth for each combination of their knots.
A numeric attribute's knots are the levels between which the page interpolates.
"""

from base64 import b64encode
from collections.abc import Sequence
from functools import partial
from itertools import product
from math import prod
from typing import Any

import numpy as np
import pandas as pd
from scipy.sparse.csgraph import connected_components

from bayes_gpua.arrays import Floats, Ints
from bayes_gpua.errors import ModelError
from bayes_gpua.formula.parser import parse_formula
from bayes_gpua.models.heterogeneity.tastes import LatentClasses
from bayes_gpua.postestimation.simulator.additive import ProductUtility
from bayes_gpua.postestimation.simulator.market import Market
from bayes_gpua.report.simulator.base_case import BaseCase
from bayes_gpua.results.protocols import Draw

_ROW_COUNT = 128_000  # Draws × individuals, which sets the time of an update.
_MIN_DRAW_COUNT = 100
_MAX_COLUMN_COUNT = 500
_MAX_VALUE_COUNT = 60_000_000  # One byte each.


def has_part_worths(base: BaseCase, markets: Sequence[Market]) -> bool:
    """Return whether the shares are a finite mixture of logits, with few enough part-worths."""
    training, knots = base.market.training, select_knots(base)
    is_finite = training.model.tastes is None or isinstance(training.model.tastes, LatentClasses)
    counts = [prod(len(knots[name]) for name in block) for block in _find_blocks(base)]
    return bool(
        training.is_linear_logit
        and (is_finite or all(market.person_column for market in markets))
        and (base.market.is_choosable | base.market.is_outside).all()
        and sum(counts) <= _MAX_COLUMN_COUNT
    )


def find_linear_attributes(base: BaseCase) -> set[str]:
    """Find the numeric attributes that the formula reads without a transform."""
    training = base.market.training
    factors = parse_formula(training.model.formula).factors  # type: ignore[attr-defined]
    transformed = {name for x in factors if not x.is_column for name in x.variables}
    return base.levels.keys() - transformed - training.factors


def select_knots(base: BaseCase) -> dict[str, list[Any]]:
    linear = find_linear_attributes(base)
    return {k: x[:: max(len(x) - 1, 1)] if k in linear else x for k, x in base.levels.items()}


def encode_part_worths(base: BaseCase, markets: Sequence[Market]) -> dict[str, Any]:
    """Encode the utilities, relative to the product of first knots, and the segments' weights.

    The draws are thinned, and stored as 8-bit deviations from the mean over all draws. Keeping
    that mean exact removes most of the Monte Carlo error that thinning would add to a share.
    """
    fit, knots, blocks = base.market.fit, select_knots(base), _find_blocks(base)
    first = {name: values[0] for name, values in knots.items()}
    products = [first]
    for block in blocks:
        combinations = list(product(*(knots[name] for name in block)))
        products += [first | dict(zip(block, x, strict=True)) for x in combinations[1:]]
    utilities = [ProductUtility(market, pd.DataFrame(products)) for market in markets]
    individuals = _Individuals(utilities, list(fit.draws("interval", 3)))
    draw_count = min(max(_ROW_COUNT // individuals.count, _MIN_DRAW_COUNT), fit.n_draws)
    if (size := draw_count * individuals.count * len(products)) > _MAX_VALUE_COUNT:
        raise ModelError(
            f"{individuals.count:,} individuals with {len(products)} part-worths need {size:,} "
            f"values, and the limit is {_MAX_VALUE_COUNT:,}. Fit latent classes, or fewer levels."
        )

    draws = list(fit.draws("interval", draw_count))
    max_draws = fit.affordable_draws(sum(x.predictor.cost for x in individuals.sources))
    mean = fit.average(individuals.compute_utilities, max_draws)
    if is_plug_in := bool(fit.found.is_plug_in and fit.found.optimum):
        draws.insert(0, next(fit.draws("estimate")))
    deviations = np.array([individuals.compute_utilities(x) for x in draws], dtype=np.float32)
    deviations -= mean if is_plug_in else deviations.mean(axis=0)
    scale = np.abs(deviations).max(axis=0) / 127 + 1e-30
    # Only the weights of latent classes differ between draws.
    weight_draws = (
        draws if isinstance(base.market.training.model.tastes, LatentClasses) else draws[:1]
    )
    weights = np.array([individuals.compute_weights(x) for x in weight_draws]).swapaxes(0, 1)
    return {
        "blocks": [[list(knots).index(name) for name in block] for block in blocks],
        "individualCount": individuals.count,
        "drawCount": len(draws),
        "isPlugIn": is_plug_in,
        "mean": encode_array(mean.T),
        "scale": encode_array(scale.T),
        "deviations": encode_array((deviations / scale).round().transpose(2, 0, 1), "i1"),
        "weights": list(map(encode_array, weights)),
    }


def encode_array(values: Floats, dtype: str = "<f4") -> str:
    return b64encode(values.astype(dtype).tobytes()).decode()


class _Individuals:
    """The distinct individuals of all segments: those with equal utilities in `probe_draws` merge.

    They are sorted by utility, so that their order does not identify them.
    """

    def __init__(self, utilities: list[ProductUtility], probe_draws: list[Draw]) -> None:
        self.utilities = utilities
        keys = [np.hstack([*map(partial(_compute_differences, x), probe_draws)]) for x in utilities]
        _, first, inverse = np.unique(
            np.vstack(keys).round(9), axis=0, return_index=True, return_inverse=True
        )
        ends = np.cumsum([len(x) for x in keys])
        self.count, self._indices = len(first), np.split(inverse, ends[:-1])
        # The first segments usually contain every individual.
        self.sources = utilities[: 1 + np.searchsorted(ends, first.max(), side="right")]
        self._source_rows: Ints = first

    def compute_utilities(self, draw: Draw) -> Floats:
        """Shape: (individual, column)."""
        return np.vstack([_compute_differences(x, draw) for x in self.sources])[self._source_rows]

    def compute_weights(self, draw: Draw) -> Floats:
        """Shape: (segment, individual)."""
        weights = (x.compute_utilities(draw)[0].ravel() for x in self.utilities)
        pairs = zip(self._indices, weights, strict=True)
        return np.array([np.bincount(indices, x, self.count) for indices, x in pairs])


def _compute_differences(utility: ProductUtility, draw: Draw) -> Floats:
    values = utility.compute_utilities(draw)[1]
    values = values.reshape(-1, values.shape[2])
    return values[:, 1:] - values[:, :1]


def _find_blocks(base: BaseCase) -> list[list[str]]:
    columns = base.market.training.state.attributes.formula.column_variables
    is_read = np.array([[name in x for name in base.levels] for x in columns])
    count, labels = connected_components(is_read.T @ is_read)
    return [[x for x, y in zip(base.levels, labels, strict=True) if y == i] for i in range(count)]
