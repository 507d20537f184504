"""Variants of one market, stacked in one data set so that a draw predicts them all at once."""

from collections.abc import Callable, Mapping
from functools import cached_property
from typing import Any

import numpy as np

from bayes_gpua.arrays import Bools, Floats, compute_offsets
from bayes_gpua.data.choice.choice_data import ChoiceData
from bayes_gpua.errors import ModelError, NotIdentifiedError
from bayes_gpua.postestimation.simulator import extrapolation
from bayes_gpua.postestimation.simulator.market import Market
from bayes_gpua.results.protocols import Draw

type Columns = Mapping[str, np.ndarray]

_MAX_ROW_COUNT = 2_000_000
_BATCH_COST = 150_000


class Scenarios:
    """Copies of a market that differ in the options offered or in their attributes.

    Args:
        offered: The options of each scenario, of shape (scenario or 1, label). By default, all.
        columns: Replacement columns, each of shape (scenario, market row).

    Attributes:
        data: The tasks of all scenarios, in scenario order.
        source_rows: The market row that each row of `data` copies.
        row_weights: The weight of each row's task. One scenario's task weights sum to 1.
    """

    def __init__(
        self, market: Market, offered: Bools | None = None, columns: Columns | None = None
    ) -> None:
        columns = columns or {}
        offered = np.ones((1, len(market.labels)), dtype=bool) if offered is None else offered
        self.market, self.count = market, max([len(offered), *map(len, columns.values())])
        shape = self.count, len(market.frame)
        is_shown = np.broadcast_to(offered[:, market.option_of_row], shape)
        require_row_limit(int(is_shown.sum()))
        scenarios, rows = np.nonzero(is_shown)
        frame = market.frame.take(rows)
        for name, values in columns.items():
            frame[name] = values[scenarios, rows]
        tasks = scenarios * market.task_count + market.task_of_row[rows]
        is_choosable = ~market.is_outside[rows] & ~frame[market.phantom_column].to_numpy(dtype=bool)
        if not np.bincount(tasks, is_choosable, self.count * market.task_count).all():
            raise ModelError(
                "A scenario leaves a task with nothing to choose. Keep at least one option on "
                "offer, or pass options= without those tasks."
            )
        options = market.option_of_row[rows]
        self.scenario_of_row, self.option_of_row, self.source_rows = scenarios, options, rows
        self.row_weights = market.weights[market.task_of_row[rows]]
        self.data = market.build_data(frame, options, compute_offsets(np.bincount(tasks)))
        self._cell_of_row = scenarios * len(market.labels) + options

    @cached_property
    def predictor(self) -> ScenarioPredictor:
        return ScenarioPredictor(self.market, self.data)

    @property
    def cost(self) -> int:
        """The utility evaluations per draw."""
        return self.data.n_rows * self.market.row_cost

    @cached_property
    def flags(self) -> extrapolation.ExtrapolationFlags:
        market = self.market
        return extrapolation.detect_extrapolation(market.training, self.data, market.weights)

    @property
    def is_change_identified(self) -> bool:
        """Whether training identifies the differences between scenarios with the same options."""
        return self.market.training.null_space.is_change_identified(self.data, self.count)

    def require_identified_change(self, name: str) -> None:
        if not self.is_change_identified:
            raise NotIdentifiedError(*format_collinearity_notes([name]))

    def compute_shares(self, probabilities: Floats) -> Floats:
        """Average row probabilities over the tasks. Shape: (scenario, label)."""
        cell_count = self.count * len(self.market.labels)
        shares = np.bincount(self._cell_of_row, probabilities * self.row_weights, cell_count)
        return shares.reshape(self.count, -1)

    def predict_shares(self, draw: Draw) -> Floats:
        return self.compute_shares(self.predictor.compute_probabilities(draw))

    def evaluate_draws(
        self, function: Callable[[Draw], Any], max_draws: int | None = None
    ) -> tuple[Floats, Floats]:
        """Return a function's estimate and draws. By default, `cost` limits the draw count."""
        return self.market.fit.evaluate(function, cost=self.cost, most=max_draws)


class ScenarioPredictor:
    """Predicts for a market's individuals, in batches of tasks that fit in the CPU cache."""

    def __init__(self, market: Market, data: ChoiceData) -> None:
        batch_count = min(1 + data.n_rows * market.row_cost // _BATCH_COST, data.n_tasks)
        self.market, self.batch_tasks = market, np.array_split(np.arange(data.n_tasks), batch_count)
        self.batches = [market.build_predictor(data.subset(x)) for x in self.batch_tasks]

    def compute_probabilities(self, draw: Draw) -> Floats:
        draw = self.market.restrict_draw(draw)
        return np.concatenate([batch.compute_probabilities(draw) for batch in self.batches])

    def compute_node_probabilities(self, draw: Draw) -> tuple[Floats, Floats]:
        """Return the weights and probabilities at the integration nodes. Shapes: (node, row).

        A row's weights correct its integration error, so their sum is only close to 1.
        """
        draw = self.market.restrict_draw(draw)
        results = [batch.compute_node_probabilities(draw) for batch in self.batches]
        weights = np.hstack([np.broadcast_to(w, p.shape) for w, p in results])
        return weights, np.hstack([p for _, p in results])


def format_collinearity_notes(names: list[str]) -> tuple[str, ...]:
    text = (
        f"The separate effect of {', '.join(names)} is not identified: in the training tasks it is "
        "collinear with other terms of the formula. Change the collinear attributes together with "
        "what_if, or refit with tasks in which they vary independently."
    )
    return (text,) if names else ()


def require_row_limit(row_count: int) -> None:
    if row_count > _MAX_ROW_COUNT:
        raise ModelError(
            f"The scenarios need {row_count:,} predictions per draw, and the limit is "
            f"{_MAX_ROW_COUNT:,}. Use fewer options, points or prices in one call."
        )
