"""Each individual's utilities of given products, under a model without context."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, cast

import numpy as np
import pandas as pd

from bayes_gpua.arrays import Floats
from bayes_gpua.models.likelihood.pooled_predictor import PooledPredictor
from bayes_gpua.postestimation.simulator.market import Market
from bayes_gpua.postestimation.simulator.scenarios import require_row_limit
from bayes_gpua.results.protocols import Draw

type Levels = Mapping[str, Sequence[Any]]


class ProductUtility:
    """Evaluates the rows of `products` for the individuals of each task of `market`.

    An individual is an integration node, such as a latent class, in one task. The outside option
    follows the products if the training data have one.
    """

    def __init__(self, market: Market, products: pd.DataFrame) -> None:
        training, outside = market.training, market.training.data.roles.outside
        labels = [f"product {index}" for index in range(len(products))]
        labels += [outside] * training.state.has_outside
        require_row_limit(market.task_count * len(labels))
        tasks, options = np.divmod(np.arange(market.task_count * len(labels)), len(labels))
        frame = market.frame.take(market.first_inside_rows[tasks])
        for name, column in products.items():
            frame[name] = column.to_numpy()[np.minimum(options, len(products) - 1)]
        frame[market.phantom_column] = False
        self.market = replace(market, labels=pd.Index(labels, dtype=object))
        data = self.market.build_data(frame, options, np.arange(0, len(tasks) + 1, len(labels)))
        self.predictor = cast(PooledPredictor, market.build_predictor(data))

    def compute_utilities(self, draw: Draw, node_count: int | None = None) -> tuple[Floats, Floats]:
        """Return weights (node, task), which sum to 1, and utilities (node, task, option)."""
        draw, task_weights = self.market.restrict_draw(draw), self.market.weights
        weights, utilities = self.predictor.compute_node_utilities(draw, node_count)
        utilities = utilities.reshape(len(utilities), len(task_weights), -1)
        return weights[:, :: utilities.shape[2]] * task_weights, utilities


class AdditiveUtility(ProductUtility):
    """The part-worths of a fit with `TrainingSummary.is_additive`, at every attribute's levels."""

    def __init__(self, market: Market, levels: Levels) -> None:
        self.counts = np.array([len(values) for values in levels.values()])
        self.starts = self.counts.cumsum() - self.counts
        # Each product differs in at most one attribute from the one with all the first levels.
        columns = {}
        for (name, values), start in zip(levels.items(), self.starts, strict=True):
            columns[name] = [values[0]] * self.counts.sum()
            columns[name][start : start + len(values)] = values
        super().__init__(market, pd.DataFrame(columns))
        attribute = np.repeat(np.arange(len(levels)), self.counts)
        averaging = (attribute[:, None] == attribute) / self.counts[attribute]
        self._centering = np.eye(len(attribute)) - averaging

    def compute_part_worths(
        self, draw: Draw, node_count: int | None = None
    ) -> tuple[Floats, Floats, Floats | None]:
        """Compute the individuals' weights, centred part-worths and outside option's utilities.

        A product's utility is the sum of its levels' part-worths. Shapes: (individual,),
        (individual, level), and (individual,) or None.
        """
        weights, utilities = self.compute_utilities(draw, node_count)
        utilities, level_count = utilities.reshape(weights.size, -1), len(self._centering)
        worths, outside = utilities[:, :level_count] @ self._centering, None
        if utilities.shape[1] > level_count:
            outside = utilities[:, -1] - utilities[:, 0] + worths[:, self.starts].sum(axis=1)
        return weights.ravel(), worths, outside
