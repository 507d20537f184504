"""The market simulator's basic query: shares before and after a change to the choice set."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from bayes_gpua.arrays import Bools, Floats
from bayes_gpua.data.scenarios import is_nested_mapping, is_option_mapping
from bayes_gpua.errors import ModelError, format_truncated_list
from bayes_gpua.postestimation.answer import Answer, build_interval_columns, remove_rounding_error
from bayes_gpua.postestimation.simulator import market as markets
from bayes_gpua.postestimation.simulator.market import Market, convert_to_list
from bayes_gpua.postestimation.simulator.scenarios import Scenarios
from bayes_gpua.results.estimate import Estimate
from bayes_gpua.results.fit import Fit
from bayes_gpua.results.protocols import Draw

_COLUMNS = ("before", "after", "change", "flow", "logit", "missed")
_BASE_CASE = "Shares in the base case"


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class WhatIf(Answer):
    """The shares before and after a change, and the substitution pattern.

    Attributes:
        table: One row per option, with `_lower` and `_upper` for each column. `before`, `after`
            and `change` are shares. `flow` is `change` divided by `moved`, so an option at −0.6
            supplied 60% of the share that moved. `logit` is the change under proportional
            substitution (IIA) among the unchanged options of each task, and `missed` is `change`
            minus `logit`.
        moved: The total share that moves between options.
        missed: The total share that proportional substitution would assign to the wrong options.
        question: A description of the estimated quantity.
        level: The probability that each interval covers.
        unfamiliar: The ways in which the scenarios extrapolate from the training data, if any.
        notes: Assumptions and approximations.
    """

    moved: Estimate
    missed: Estimate

    def _format_findings(self) -> list[str]:
        if self.question == _BASE_CASE:
            return []
        moved, missed = (
            f"{x.estimate:.1%} ({x.lower:.1%} to {x.upper:.1%})" for x in (self.moved, self.missed)
        )
        return [f"Of all choices, {moved} move, and a logit would misallocate {missed}."]

    def _build_display_table(self) -> pd.DataFrame:
        if self.question == _BASE_CASE:
            return self.table.iloc[:, :3].set_axis(["share", "lower", "upper"], axis=1).round(4)
        return self.table[[*_COLUMNS[:3], "change_lower", "change_upper", *_COLUMNS[3:]]].round(4)


def what_if(
    fit: Fit,
    options: Any = None,
    *,
    add: Any = None,
    drop: Any = None,
    change: Mapping[Any, Mapping[str, Any]] | None = None,
    people: Any = None,
    level: float = 0.95,
) -> WhatIf:
    """Simulate market shares before and after adding, dropping or changing options.

    This is a market simulator for counterfactual scenarios. With no change, it gives the base case.

    Args:
        fit: A fit of any choice model.
        options: The current choice set: a table with one row per option,
            `{label: {attribute: value}}`, or a list of training labels. Several tasks are averaged
            over. By default, the training tasks.
        add: New options, in any of those forms.
        drop: The label of an option to remove, or several labels.
        change: New attribute values, as in `{"pro": {"price": 12}}`. A function receives the old
            values: `{"car": {"cost": lambda cost: 1.1 * cost}}`.
        people: Training persons, who keep their own tastes: a list of ids, or a filter such as
            `"income > 40"` or `{"region": "north"}`. Or a latent class, `{"segment": 2}`. Or a
            table of new individuals' traits. By default, new individuals like those in training.
        level: The probability that each interval covers.

    Returns:
        Each option's share before and after, and the departure from proportional substitution.

    Raises:
        ModelError: If a label or attribute is invalid, or a task is left with no option to choose.
        NotIdentifiedError: If `change` separates attributes that were collinear in training.
        ChoiceDataError: If `options` or `people` lacks a column or has an unknown level.

    Example:
        >>> import bayes_gpua as bg
        >>> fit = bg.GPUA("cpu").fit(bg.datasets.pc(), method="map", seed=1)
        >>> answer = bg.what_if(fit, ["A", "B", "C"], drop="A", add="D")
        >>> answer.table["after"].idxmax()
        'C'
    """
    market = Market.from_fit(fit, options, people).subsample_tasks(2)
    added, dropped = _read_added_options(market, add), convert_to_list(drop)
    change = {} if change is None else change
    if not is_nested_mapping(change):
        raise ModelError('change maps options to new attributes, as in {"pro": {"price": 12}}.')
    if conflicts := [label for label in change if label in dropped or label in added]:
        names = format_truncated_list(conflicts)
        raise ModelError(f"{names} is changed and also added or dropped. Do only one.")
    market.build_label_mask(dropped)  # Rejects unknown labels.
    for label, values in added.items():
        market = market.add_option(label, market.starts[:-1], values)

    offered = np.array([~market.labels.isin(list(added)), ~market.labels.isin(dropped)])
    columns: dict[str, np.ndarray] = {}
    for label, changes in change.items():
        for name, value in changes.items():
            rows = market.build_row_mask(label)
            new = market.replace_values(name, value, rows, "change")
            columns.setdefault(name, np.tile(market.get_values(name), (2, 1)))[1, rows] = new[rows]
    if changed := {name: x for name, x in columns.items() if name != market.phantom_column}:
        Scenarios(market, columns=changed).require_identified_change(format_truncated_list(changed))
    scenarios = Scenarios(market, offered, columns)
    is_unchanged = ~market.labels.isin([*added, *dropped, *change])[market.option_of_row]
    result = scenarios.evaluate_draws(partial(_compare_shares, scenarios, is_unchanged))
    estimates, draws = map(remove_rounding_error, result)
    table: dict[str, Floats] = {}
    for index, name in enumerate(_COLUMNS):
        table |= build_interval_columns(name, estimates[index], draws[:, index], level)
    totals, total_draws = (np.abs(x).sum(axis=-1) / 2 for x in (estimates, draws))
    moved, missed = (
        Estimate.of(totals[index], total_draws[:, index], level)
        for index in map(_COLUMNS.index, ("change", "missed"))
    )
    actions = {"adding": added, "dropping": dropped, "changing": change}
    phrases = [f"{verb} {format_truncated_list(x)}" for verb, x in actions.items() if x]
    question = f"Shares before and after {' and '.join(phrases)}" if phrases else _BASE_CASE
    frame = pd.DataFrame(table, market.labels.rename("option"))
    reasons = scenarios.flags.get_reasons()
    return WhatIf(question, frame, level, reasons, market.notes, moved=moved, missed=missed)


def _compare_shares(scenarios: Scenarios, is_unchanged: Bools, draw: Draw) -> Floats:
    """Compute `_COLUMNS` under one draw. Shape: (column, label)."""
    market, tasks = scenarios.market, scenarios.market.task_of_row
    probabilities = np.zeros((2, len(tasks)))
    cells = scenarios.scenario_of_row, scenarios.source_rows
    probabilities[cells] = scenarios.predictor.compute_probabilities(draw)
    total_before, total_after = (np.bincount(tasks, x * is_unchanged) for x in probabilities)
    proportional = probabilities[0] / np.maximum(total_before, 1e-300)[tasks] * total_after[tasks]
    before, after, logit_after = (
        np.bincount(market.option_of_row, x * market.weights[tasks], len(market.labels))
        for x in (*probabilities, np.where(is_unchanged, proportional, probabilities[1]))
    )
    change = after - before
    flow = change / max(np.abs(change).sum() / 2, 1e-9)
    return np.array([before, after, change, flow, logit_after - before, after - logit_after])


def _read_added_options(market: Market, add: Any) -> dict[Any, dict[str, Any]]:
    """Read each new option's attributes. Its traits and group are those of the task it joins."""
    if add is None:
        return {}
    training, phantom = market.training, market.phantom_column
    if not is_option_mapping(add, training.data.frame.columns):
        data = markets.read_options(market.fit, [add] if np.isscalar(add) else add)
        if data.n_tasks > 1:
            raise ModelError("add takes one row for each new option. Leave out the task column.")
        frame = data.frame.assign(**{phantom: data.is_phantom})[~data.is_outside]
        names = [name for name in (*training.attributes, phantom) if name in frame.columns]
        add = dict(zip(frame[data.roles.option], frame[names].to_dict("records"), strict=True))
    added = {}
    for label, values in add.items():
        for name in values.keys() - {phantom}:
            training.require_attribute(name, "add")
        added[label] = {training.data.roles.option: label, phantom: False, **values}
        if missing := [name for name in training.attributes if pd.isna(added[label].get(name))]:
            raise ModelError(
                f"The new option {label!r} has no {format_truncated_list(missing)}. Give every "
                f"attribute, as in add={{{label!r}: {{{missing[0]!r}: ...}}}}."
            )
    return added
