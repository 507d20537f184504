"""Posterior predictive checks: compare the observed responses with replications from a fit."""

from collections.abc import Sequence
from dataclasses import dataclass
from html import escape
from itertools import chain, cycle, islice
from typing import Any

import numpy as np
import pandas as pd

from bayes_gpua.arrays import Floats
from bayes_gpua.data.ranking.ranking_data import RankingData
from bayes_gpua.errors import escape_multiline_text, format_truncated_list, require_known
from bayes_gpua.evaluation.information_criteria import MIN_DRAW_COUNT
from bayes_gpua.evaluation.predictive_checks.statistics import (
    build_choice_checks,
    build_ranking_checks,
)
from bayes_gpua.models.validation import require_count
from bayes_gpua.results.estimate import require_level
from bayes_gpua.results.fit import Fit, require_fit
from bayes_gpua.text_formatting import wrap_notebook_html

_DEFAULT_REPLICATIONS = 1000
_MIN_P_VALUE = 0.01  # Five checks at 1% give a family-wise error rate under 5%.
_MAX_DISPLAYED_ROWS = 20


@dataclass(frozen=True, eq=False, repr=False)
class PredictiveCheck:
    """The result of `ppc`. `check["sets"]` is `check.tables["sets"]`.

    Attributes:
        tables: For each check, label columns followed by `observed, replicated, lower, upper,
            p_value`. A row's p-value is two-sided.
        summary: For each table, its number of `rows`, the posterior predictive `p_value` of its
            sum of squared standardized residuals, and whether it `passed` at the 1% level.
        level: The probability of each interval.
        n_replications: The number of replicated data sets.
        is_approximate: Whether the fit's draws only approximate the posterior.
        notes: Which tables were truncated, and how.
    """

    tables: dict[str, pd.DataFrame]
    summary: pd.DataFrame
    level: float
    n_replications: int
    is_approximate: bool
    notes: list[str]

    @property
    def passed(self) -> bool:
        """Whether the fit passed every check."""
        return not self.failed

    @property
    def failed(self) -> list[str]:
        """The names of the checks that the fit failed."""
        return self.summary.index[~self.summary["passed"]].tolist()

    def __getitem__(self, name: str) -> pd.DataFrame:
        require_known(name, self.tables, f"These data have no {name!r} check.")
        return self.tables[name]

    def __repr__(self) -> str:
        parts = [self._format_heading(), self.summary.round(3).to_string()]
        parts += [f"{x}:\n{self._get_worst_rows(x).to_string(index=False)}" for x in self.failed]
        return escape_multiline_text("\n\n".join([*parts, *self.notes]))

    def _repr_html_(self) -> str:
        parts = [f"<p>{escape(self._format_heading())}</p>", self.summary.round(3).to_html()]
        for name in self.failed:
            parts += [f"<p>{escape(name)}:</p>", self._get_worst_rows(name).to_html(index=False)]
        parts += [f"<p>{escape(note)}</p>" for note in self.notes]
        return wrap_notebook_html("".join(parts))

    def _format_heading(self) -> str:
        failures = format_truncated_list(self.failed, 9)
        outcome = f"fails on {failures}" if failures else "passes every check"
        caveat = ", from approximate draws" if self.is_approximate else ""
        return f"The fit {outcome} ({self.n_replications:,} replications{caveat})."

    def _get_worst_rows(self, name: str) -> pd.DataFrame:
        return self.tables[name].nsmallest(_MAX_DISPLAYED_ROWS, "p_value").sort_index().round(3)


def ppc(
    fit: Fit,
    *,
    by: str | Sequence[str] = (),
    level: float = 0.95,
    draws: int | None = None,
    seed: int | None = 0,
) -> PredictiveCheck:
    """Run posterior predictive checks, replicating the training tasks with new individuals.

    The checks for choices are `sets`, `options`, `calibration`, `context` and `positions`. Those
    for rankings are `ranks`, `first`, `disagreement`, `pairs` and `ties`. A check that has no rows
    for these data is omitted.

    Args:
        fit: A fit of any model.
        by: Columns of the data. They add the check `groups`, of the shares (for rankings, the mean
            ranks) for each combination of their values.
        level: The probability of each interval.
        draws: The number of replications, from 100 to 10,000. By default 1,000, or as few as 400
            where simulation is expensive.
        seed: The random seed of the replications.

    Returns:
        A table for each check, and a summary with one p-value for each table.

    Raises:
        ModelError: If `fit` is not a `Fit`, or if `by`, `level` or `draws` is invalid.
        ChoiceDataError: If `by` names a column that ranking data lack.

    Example:
        >>> import bayes_gpua as bg
        >>> fit = bg.Logit("cpu").fit(bg.datasets.pc(), method="map", seed=0)
        >>> "context" in bg.ppc(fit).failed
        True
    """
    require_fit(fit)
    require_count("draws", draws, minimum=MIN_DRAW_COUNT, maximum=10_000)
    require_level(level)
    build: Any = build_ranking_checks if isinstance(fit.data, RankingData) else build_choice_checks
    checks = build(fit, [by] if isinstance(by, str) else list(by))
    statistics = [statistic for statistic in checks.statistics if len(statistic.labels)]
    count = draws or min(_DEFAULT_REPLICATIONS, max(fit.affordable_draws(checks.cost), 400))
    # Draws are reused if there are too few: a p-value under 1% needs over 100 replications.
    posterior_draws = list(islice(cycle(fit.draws("posterior", count)), count))
    replications = checks.simulate_replications(posterior_draws, np.random.default_rng(seed))
    values = [
        [statistic.compute_values(responses) for statistic in statistics]
        for responses in chain([checks.observed], replications)
    ]
    tables, p_values = {}, {}
    for statistic, rows in zip(statistics, zip(*values, strict=True), strict=True):
        columns, p_values[statistic.name] = _compare_with_replications(np.array(rows), level)
        tables[statistic.name] = statistic.labels.reset_index(drop=True).assign(**columns)
    summary = pd.DataFrame({"rows": {x: len(tables[x]) for x in tables}, "p_value": p_values})
    summary["passed"] = summary["p_value"] >= _MIN_P_VALUE
    return PredictiveCheck(tables, summary, level, count, fit.is_approximate, list(checks.notes))


def _compare_with_replications(values: Floats, level: float) -> tuple[dict[str, Floats], float]:
    """Return a table's columns and its joint p-value.

    `values` has shape (1 + replication, statistic), with the observed statistics first.
    """
    frame = pd.DataFrame(values)  # Its reductions skip NaN.
    observed, replicated = frame.iloc[0], frame.iloc[1:]
    tail_counts = np.minimum(frame.le(observed + 1e-12).sum(), frame.ge(observed - 1e-12).sum())
    lower, upper = replicated.quantile([(1 - level) / 2, (1 + level) / 2]).to_numpy()
    columns = {
        "observed": observed,
        "replicated": replicated.mean(),
        "lower": lower,
        "upper": upper,
        "p_value": np.minimum(2 * tail_counts / frame.count(), 1).where(observed.notna()),
    }
    # Standardizing with the observed row included keeps it exchangeable with the replications.
    discrepancy = (((frame - frame.mean()) / frame.std().clip(lower=1e-9)) ** 2).sum(axis=1)
    return columns, float((discrepancy >= discrepancy[0] - 1e-9).mean())
