"""Conjoint part-worths and attribute importances, simulated so that they apply to any model."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from itertools import batched
from typing import Any

import numpy as np
import pandas as pd

from bayes_gpua.arrays import Bools, Floats
from bayes_gpua.errors import ModelError, NotIdentifiedError
from bayes_gpua.kernels.indexed_sums import apply_sparse_map
from bayes_gpua.postestimation.answer import Answer, build_interval_columns
from bayes_gpua.postestimation.market.prices import get_identification_warnings
from bayes_gpua.postestimation.simulator.additive import AdditiveUtility, Levels
from bayes_gpua.postestimation.simulator.market import Market, convert_to_list
from bayes_gpua.postestimation.simulator.scenarios import (
    Scenarios,
    format_collinearity_notes,
    require_row_limit,
)
from bayes_gpua.results.fit import Fit
from bayes_gpua.results.protocols import Draw

_MAX_LEVEL_COUNT = 8  # A numeric attribute with more distinct values is evaluated at five.
_BATCH_DRAW_COUNT = 32
_REFERENCE_DRAW_COUNT = 4
_REFERENCE_COST = 1_000_000  # The utilities computed for one reference draw.
_MAX_NODE_COUNT = 16_384


class PartWorths(Answer):
    """The part-worth of each attribute level.

    Attributes:
        table: Indexed by `attribute` and `level`. `estimate, lower, upper` are in log odds, and
            `unfamiliar` flags extrapolation.
        question: A description of the estimated quantity.
        level: The probability that each interval covers.
        unfamiliar: The ways in which the scenarios extrapolate from the training data, if any.
        notes: Assumptions and approximations.
    """


class Importances(Answer):
    """The relative importance of each attribute.

    Attributes:
        table: Columns `estimate, lower, upper`, with the most important attribute first. The
            estimates sum to 1.
        question: A description of the estimated quantity.
        level: The probability that each interval covers.
        unfamiliar: The ways in which the scenarios extrapolate from the training data, if any.
        notes: Assumptions and approximations.
    """


def part_worths(
    fit: Fit,
    options: Any = None,
    *,
    levels: Levels | None = None,
    group: Any = None,
    people: Any = None,
    level: float = 0.95,
) -> PartWorths:
    """Estimate each level's effect on an option's log odds, centred within its attribute.

    Each option in turn is assigned each level, with everything else held fixed. For a logit, the
    results equal the coefficients times the centred levels.

    Args:
        fit: A fit of any choice model.
        options: The choice sets to average over, in any form that `what_if` takes. By default,
            the training tasks.
        levels: The levels of any attribute, as in `{"price": [10, 20, 30]}`. By default, the
            training levels or, for a numeric attribute with over eight, five values from its 5th
            to its 95th percentile.
        group: For a fit with product groups, the group whose tasks to use.
        people: Person ids, a segment, a filter or a table of traits, as for `what_if`.
        level: The probability that each interval covers.

    Returns:
        One part-worth per attribute and level.

    Raises:
        ModelError: If the model has no attributes, `levels` or `group` is invalid, or no task has
            two options.
        NotIdentifiedError: If every attribute, or one in `levels`, is collinear with other terms
            in the training tasks. Otherwise collinear attributes are omitted, with a note.
        ChoiceDataError: If `options` or `people` lacks a column or has an unknown level.

    Example:
        >>> import bayes_gpua as bg
        >>> fit = bg.Logit("cpu").fit(bg.datasets.pc(), method="map", seed=1)
        >>> bg.part_worths(fit, levels={"cpu": [300, 400]}).table.index.tolist()
        [('cpu', 300), ('cpu', 400)]
    """
    simulation = _PartWorthSimulation(fit, options, people, group, levels or {})
    columns = simulation.summarize_part_worths(lambda worths: worths, level)
    flags = simulation.scenarios.flags
    question = "Part-worths in log odds, centred within each attribute"
    table = pd.DataFrame(columns | {"unfamiliar": flags.is_extrapolated}, simulation.index)
    return PartWorths(question, table, level, flags.get_reasons(), simulation.notes)


def importances(
    fit: Fit,
    options: Any = None,
    *,
    levels: Levels | None = None,
    group: Any = None,
    people: Any = None,
    level: float = 0.95,
) -> Importances:
    """Estimate each attribute's range of part-worths, as a fraction of the sum of the ranges.

    With tastes, the fractions are computed per individual and then averaged. An attribute on which
    people disagree is therefore important even if its mean part-worths are zero.

    Args:
        fit: A fit of any choice model.
        options: The choice sets to average over, as for `part_worths`.
        levels: The levels of any attribute, as for `part_worths`. Importances depend on them.
        group: For a fit with product groups, the group whose tasks to use.
        people: Person ids, a segment, a filter or a table of traits, as for `what_if`.
        level: The probability that each interval covers.

    Returns:
        One importance per attribute, in decreasing order.

    Raises:
        ModelError: If the model has no attributes, `levels` or `group` is invalid, or no task has
            two options.
        NotIdentifiedError: If every attribute, or one in `levels`, is collinear with other terms
            in the training tasks. Otherwise collinear attributes are omitted, with a note.
        ChoiceDataError: If `options` or `people` lacks a column or has an unknown level.
    """
    simulation = _PartWorthSimulation(fit, options, people, group, levels or {})

    def compute_importances(worths: Floats) -> Floats:
        high, low = (x.reduceat(worths, simulation.starts, 1) for x in (np.maximum, np.minimum))
        return (high - low) / ((high - low).sum(axis=1, keepdims=True) + 1e-300)

    columns = simulation.summarize_part_worths(compute_importances, level)
    table = pd.DataFrame(columns, simulation.index.unique("attribute"))
    table = table.sort_values("estimate", ascending=False)
    question = "Importance of each attribute over the range of its levels"
    reasons = simulation.scenarios.flags.get_reasons()
    return Importances(question, table, level, reasons, simulation.notes)


class _PartWorthSimulation:
    """One scenario per attribute level, in which the focal option of each task has that level.

    Attributes:
        index: The attribute and level of each scenario.
        starts: The first scenario of each attribute.
    """

    def __init__(
        self, fit: Fit, options: Any, people: Any, group: Any, given_levels: Levels
    ) -> None:
        market = Market.from_options(fit, options).select_group(group).cross_people(people)
        levels = all_levels = resolve_levels(market, given_levels)
        omitted = find_collinear_attributes(market, levels)
        notes = format_collinearity_notes(omitted)
        levels = {name: values for name, values in levels.items() if name not in omitted}
        if not levels or set(omitted) & set(given_levels):
            raise NotIdentifiedError(*notes)
        pairs = [(name, value) for name, values in levels.items() for value in values]
        index_arrays = [pd.Index(x, dtype=object) for x in zip(*pairs, strict=True)]
        self.index = pd.MultiIndex.from_arrays(index_arrays, names=["attribute", "level"])
        self.counts = np.array([len(values) for values in levels.values()])
        self.starts = self.counts.cumsum() - self.counts

        market, is_focal = market.mark_focal_rows(None, 2 * len(pairs))
        require_row_limit(len(pairs) * len(is_focal))
        columns = {name: np.tile(market.get_values(name), (len(pairs), 1)) for name in levels}
        for scenario, (name, value) in enumerate(pairs):
            columns[name][scenario] = market.replace_values(name, value, is_focal, "levels=")
        self.scenarios = Scenarios(market, columns=columns)
        self._additive = None
        if market.training.is_additive:
            market = Market.from_individuals(fit, options, people, group)
            market = market.subsample_tasks(len(pairs) * market.task_count / len(market.frame))
            fixed = {name: all_levels[name][:1] for name in omitted}
            self._additive = AdditiveUtility(market, {**levels, **fixed})
        else:
            self._batches = self._build_batches(market, is_focal)
        self.notes = notes + market.notes + get_identification_warnings(fit)

    def _build_batches(self, market: Market, is_focal: Bools) -> list[_LogOddsBatch]:
        # The odds are against the other options, or against the outside option if there is none.
        is_other = market.is_choosable & ~is_focal
        has_no_other = np.bincount(market.task_of_row, is_other) == 0
        is_other |= market.is_outside & has_no_other[market.task_of_row]
        weights = market.weights * (np.bincount(market.task_of_row, is_other) > 0)
        if not weights.any():
            raise ModelError("Part-worths compare options. Pass a choice set with at least two.")
        return [
            _LogOddsBatch(self.scenarios, index, is_focal, is_other, weights / weights.sum())
            for index in range(len(self.scenarios.predictor.batches))
        ]

    def summarize_part_worths(
        self, statistic: Callable[[Floats], Floats], level: float
    ) -> dict[str, Floats]:
        """Build `estimate, lower, upper` for a statistic, averaged over the integration nodes.

        Args:
            statistic: Takes centred part-worths of shape (node, level), and keeps the first axis.
        """
        fit = self.scenarios.market.fit
        if (utility := self._additive) is not None:
            estimates, draws = self._evaluate_additive(utility, statistic)
            return build_interval_columns("estimate", estimates, draws, level)
        max_draws = fit.affordable_draws(self.scenarios.cost)

        def evaluate_statistic(kind: str) -> Floats:
            results = self._iterate_part_worths(fit.draws(kind, max_draws))
            return np.array([weights @ statistic(worths) for weights, worths in results])

        estimates = draws = evaluate_statistic("interval")
        if fit.found.optimum or fit.found.robust:
            estimates = evaluate_statistic("estimate")
        return build_interval_columns("estimate", estimates.mean(axis=0), draws, level)

    def _evaluate_additive(
        self, utility: AdditiveUtility, statistic: Callable[[Floats], Floats]
    ) -> tuple[Floats, Floats]:
        """Evaluate every draw at the base nodes, and subtract their integration error."""
        fit, cost = utility.market.fit, utility.predictor.cost

        def average_statistic(draw: Draw, node_count: int | None = None) -> Floats:
            weights, worths, _ = utility.compute_part_worths(draw, node_count)
            return weights @ statistic(worths[:, : len(self.index)])

        exponent = int(np.log2(1 + _REFERENCE_COST / utility.predictor.data.n_rows))
        node_count = int(np.clip(2**exponent, 256, _MAX_NODE_COUNT))
        offset = fit.average(
            lambda draw: average_statistic(draw, node_count) - average_statistic(draw),
            _REFERENCE_DRAW_COUNT,
        )
        estimates, draws = fit.evaluate(average_statistic, cost=cost)
        return estimates + offset, draws + offset

    def _iterate_part_worths(self, draws: Iterable[Draw]) -> Iterator[tuple[Floats, Floats]]:
        """Yield each draw's weights (individual,) and part-worths (individual, level)."""
        draws = map(self.scenarios.market.restrict_draw, draws)
        # Memory traffic dominates, so each batch of tasks serves many draws while it is in cache.
        for draw_batch in batched(draws, _BATCH_DRAW_COUNT, strict=False):
            totals: Any = 0
            for batch in self._batches:
                totals += np.array([batch.compute_totals(draw) for draw in draw_batch])
            weights, sums = totals.reshape(len(draw_batch), 2, -1, len(self.index)).swapaxes(0, 1)
            worths = sums / (weights + 1e-300)
            means = np.add.reduceat(worths, self.starts, axis=2) / self.counts
            worths -= np.repeat(means, self.counts, axis=2)
            yield from zip(weights[..., 0], worths, strict=True)


class _LogOddsBatch:
    """Batch `index` of the scenarios' predictor. The masks and `weights` refer to the market."""

    def __init__(
        self, scenarios: Scenarios, index: int, is_focal: Bools, is_other: Bools, weights: Floats
    ) -> None:
        data, tasks = scenarios.data, scenarios.predictor.batch_tasks[index]
        rows = slice(data.starts[tasks[0]], data.starts[tasks[-1] + 1])
        self.predictor, sources = scenarios.predictor.batches[index], scenarios.source_rows[rows]
        self.focal_rows, others = (np.flatnonzero(x[sources]) for x in (is_focal, is_other))
        # Sparse maps (source, destination, weight, size): rows to tasks, and tasks to the cells of
        # a table of persons by scenarios. New individuals count as one person.
        task_of_other = data.task_of_row[rows][others] - tasks[0]
        self.to_tasks = others, task_of_other, np.ones(len(others)), len(tasks)
        scenario, market_task = np.divmod(tasks, len(weights))
        persons = (
            np.zeros(data.n_tasks, int) if data.person_of_task is None else data.person_of_task
        )
        cells, cell_count = persons[tasks] * scenarios.count, (persons.max() + 1) * scenarios.count
        self.to_cells = tasks - tasks[0], cells + scenario, weights[market_task], int(cell_count)

    def compute_totals(self, draw: Draw) -> list[Floats]:
        """Sum this batch's weights and weighted log odds. Shapes: (node, person × level)."""
        weights, probabilities = self.predictor.compute_node_probabilities(draw)
        others = apply_sparse_map(probabilities, *self.to_tasks)
        odds = (probabilities.take(self.focal_rows, axis=1) + 1e-300) / (others + 1e-300)
        weights = np.broadcast_to(weights, probabilities.shape).take(self.focal_rows, axis=1)
        weights /= weights.sum(axis=0)
        return [apply_sparse_map(x, *self.to_cells) for x in (weights, weights * np.log(odds))]


def resolve_levels(market: Market, given: Levels) -> Levels:
    training = market.training
    if not isinstance(given, Mapping):
        raise ModelError('levels maps attributes to lists, as in {"price": [10, 20, 30]}.')
    for name in given:
        training.require_attribute(name, "levels=")
    if not (names := training.attributes):
        raise ModelError("The model reads no attribute, so it has no part-worths.")
    return {x: convert_to_list(given.get(x)) or _select_default_levels(market, x) for x in names}


def find_collinear_attributes(market: Market, levels: Levels) -> list[str]:
    market, is_focal = market.mark_focal_rows(None, 2 * sum(map(len, levels.values())))

    def is_identified(name: str) -> bool:
        values = [market.replace_values(name, x, is_focal, "levels=") for x in levels[name]]
        return Scenarios(market, columns={name: np.array(values)}).is_change_identified

    return [name for name in levels if not is_identified(name)]


def _select_default_levels(market: Market, name: str) -> list[Any]:
    training, group = market.training, market.group
    levels = training.get_levels(name, group)
    if name in training.factors or len(levels) <= _MAX_LEVEL_COUNT:
        return levels
    low, high = training.get_values(name, group).astype(float).quantile([0.05, 0.95])
    if low == high:
        low, high = training.get_range(name, group)
    return [float(f"{value:.6g}") for value in np.linspace(low, high, 5)]
