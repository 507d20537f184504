"""The page's data for any other model: scenarios that Python predicts and the page looks up.

A change removes one product, or gives one product another level of one attribute. The scenarios
are all those within some number of changes of the base case.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from bayes_gpua.arrays import Floats, Ints
from bayes_gpua.errors import ModelError
from bayes_gpua.messages import Argument
from bayes_gpua.postestimation.simulator.market import Market
from bayes_gpua.postestimation.simulator.scenarios import Scenarios
from bayes_gpua.report.simulator.base_case import BaseCase
from bayes_gpua.report.simulator.part_worths import encode_array
from bayes_gpua.results.estimate import compute_interval
from bayes_gpua.results.protocols import Draw

_MAX_SCENARIO_COUNT = 3000
# Utility evaluations over all scenarios, segments and draws. Single changes may exceed the first.
_TARGET_COST = 2e9
_MAX_COST = 1e11
_BATCH_COST = 2_000_000
_BATCH_SIZE = 500

type Scenario = tuple[tuple[int, ...] | None, ...]  # Each product's levels, or None if removed.


def encode_scenarios(base: BaseCase, markets: Sequence[Market], level: float) -> dict[str, Any]:
    """Encode each scenario's shares and profit, as (scenario, option or profit, statistic)."""
    # The same tasks and draws as `what_if` uses.
    markets = [market.subsample_tasks(2) for market in markets]
    costs = [len(market.frame) * market.row_cost for market in markets]
    draw_counts = [base.market.fit.affordable_draws(2 * cost) for cost in costs]
    scenarios, change_count = _enumerate_scenarios(base, float(np.dot(costs, draw_counts)))
    removed = (-1,) * len(base.levels)
    profiles = np.array([[x or removed for x in scenario] for scenario in scenarios])
    results, is_extrapolated = [], np.zeros(len(scenarios), dtype=bool)
    for market, cost, draw_count in zip(markets, costs, draw_counts, strict=True):
        size, parts = int(np.clip(_BATCH_COST // cost, 1, _BATCH_SIZE)), []
        for start in range(0, len(profiles), size):
            batch = profiles[start : start + size]
            variants = _build_scenarios(base, market, batch)
            parts.append(_summarize(variants, base.compute_margins(batch), draw_count, level))
            if market is markets[0]:
                is_extrapolated[start : start + size] = variants.flags.is_extrapolated
        results.append(encode_array(np.concatenate(parts)))
    return {
        "keys": [",".join(map(str, x.ravel())) for x in profiles],
        "changeCount": change_count,
        "extrapolated": np.flatnonzero(is_extrapolated).tolist(),
        "results": results,
    }


def _enumerate_scenarios(base: BaseCase, scenario_cost: float) -> tuple[list[Scenario], int]:
    """Search breadth first, to the greatest depth within the budget. Return that depth too."""
    start: Scenario = tuple(map(tuple, base.profiles.tolist()))
    counts = [len(values) for values in base.levels.values()]
    depths, depth = {start: 0}, 0

    def list_neighbors(scenario: Scenario) -> list[Scenario]:
        return [
            (*scenario[:index], new, *scenario[index + 1 :])
            for index, old in enumerate(scenario)
            if old is not None
            for new in [
                None,
                *((*old[:i], x, *old[i + 1 :]) for i, n in enumerate(counts) for x in range(n)),
            ]
        ]

    while True:
        limit = min(_MAX_SCENARIO_COUNT, (_TARGET_COST if depth else _MAX_COST) / scenario_cost)
        new: dict[Scenario, int] = {}
        for scenario in (x for x, value in depths.items() if value == depth):
            new |= {x: depth + 1 for x in list_neighbors(scenario) if any(x) and x not in depths}
            if len(depths) + len(new) > limit:
                break
        if len(depths) + len(new) > limit and not depth:
            raise ModelError(
                t"Single changes make {len(new):,} scenarios, and the limit for this fit and these "
                t"segments is {limit:,.0f}. Give fewer products or segments, or fewer "
                t"{Argument('levels', is_bare=True)}."
            )
        if not new or len(depths) + len(new) > limit:
            return list(depths), depth
        depths, depth = depths | new, depth + 1


def _build_scenarios(base: BaseCase, market: Market, profiles: Ints) -> Scenarios:
    offered = np.ones((len(profiles), len(market.labels)), dtype=bool)
    offered[:, : profiles.shape[1]] = profiles[..., 0] >= 0
    columns, rows = {}, np.flatnonzero(~market.is_outside)
    for index, (name, values) in enumerate(base.levels.items()):
        column = columns[name] = np.tile(market.get_values(name), (len(profiles), 1))
        column[:, rows] = np.array(values, column.dtype)[
            profiles[:, market.option_of_row[rows], index]
        ]
    return Scenarios(market, offered, columns)


def _summarize(scenarios: Scenarios, margins: Floats, draw_count: int, level: float) -> Floats:
    def compute_outcomes(draw: Draw) -> Floats:
        shares = scenarios.predict_shares(draw)
        return np.column_stack([shares, np.vecdot(shares[:, : margins.shape[1]], margins)])

    estimate, draws = scenarios.evaluate_draws(compute_outcomes, draw_count)
    return np.stack([estimate, *compute_interval(draws, level)], axis=-1)
