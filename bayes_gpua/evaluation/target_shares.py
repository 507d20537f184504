"""The relative share of the target, target / (target + competitor): observed and predicted."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
from scipy import stats

from bayes_gpua.arrays import Bools, Floats, Ints
from bayes_gpua.data.choice.choice_data import ChoiceData
from bayes_gpua.errors import ChoiceDataError, ModelError, format_suggestion, format_truncated_list
from bayes_gpua.postestimation.answer import build_interval_columns
from bayes_gpua.results.fit import Fit


def target_shares(
    fit: Fit,
    data: Any = None,
    *,
    role: str | None = None,
    target: Any = "target",
    competitor: Any = "competitor",
    by: str | Sequence[str] = (),
    level: float = 0.95,
    new_people: bool = False,
) -> pd.DataFrame:
    """Compare the observed and predicted relative share of the target (RST).

    RST is target / (target + competitor), over the tasks that offer both. The observed interval
    is Wilson's, adjusted for survey weights and for clustering by person.

    Args:
        fit: A fit of any choice model.
        data: Observed choices, as `ChoiceData` or a long table. By default the training data.
        role: The column that identifies the two options. By default the option labels.
        target: The target's value in that column.
        competitor: The competitor's value in that column.
        by: Task-level columns to group by, such as the condition; or "person", "group" or "task".
        level: The probability of each interval.
        new_people: Treat every person as a new individual, ignoring their fitted coefficients.

    Returns:
        A row for each value of `by`, with `choices` (of either option), and the shares `observed`
        and `model`, each with `_lower` and `_upper` columns.

    Raises:
        ChoiceDataError: If `data` has no choices, or lacks a column named by `role` or `by`.
        ModelError: If the data are rankings, if no task offers both `target` and `competitor`, if
            a column in `by` varies within a task, or if `level` is invalid.

    Example:
        >>> import bayes_gpua as bg
        >>> fit = bg.Logit("cpu").fit(bg.datasets.pc(), method="map", seed=0)
        >>> table = bg.target_shares(fit, target="C", competitor="B", by="task")
        >>> table["observed"].round(2).tolist()
        [0.45, 0.76]
    """
    predictor, data = fit.choice_predictor(data, new_people=new_people), fit.read(data)
    if not isinstance(data, ChoiceData):
        raise ModelError("target_shares needs choice data. For rankings, use context_effect.")
    if data.counts is None:
        raise ChoiceDataError("data has no observed choices. Read it with choice= or count=.")
    if target == competitor:
        raise ModelError(f"target and competitor must be two different values, not {target!r}.")
    roles, starts = _get_column(data, role or data.roles.option), data.starts[:-1]
    masks = np.array([_find_role_rows(data, roles, value) for value in (target, competitor)])
    tasks = np.flatnonzero(np.logical_or.reduceat(masks, starts, axis=1).all(axis=0))
    if not len(tasks):
        raise ModelError(f"No task has both {target!r} and {competitor!r} available.")
    (group, index), weights = _group_tasks(data, by, tasks), data.weights[tasks]

    def sum_by_task(values: Floats) -> Floats:
        return np.add.reduceat(masks * values, starts, axis=1)[:, tasks]

    def compute_share(counts: Floats) -> Floats:
        wins, losses = (np.bincount(group, weights * row) for row in counts)
        return wins / np.where(wins + losses > 0, wins + losses, np.nan)

    choosers = data.choosers[tasks]
    predicted = fit.evaluate(
        lambda draw: compute_share(choosers * sum_by_task(predictor.compute_probabilities(draw))),
        cost=predictor.cost,
    )
    model_columns = build_interval_columns("model", *predicted, level)
    counts = sum_by_task(data.counts)  # Shape: (target or competitor, task).
    observed = compute_share(counts)
    person = np.asarray(data.person_of_task)[tasks] if data.is_panel else None
    size, dof = _compute_effective_size(counts, observed, weights, group, person)
    lower, upper = _compute_wilson_interval(observed, size, dof, level)
    columns = {"observed": observed, "observed_lower": lower, "observed_upper": upper}
    choices = np.bincount(group, counts.sum(axis=0)).astype(int)
    return pd.DataFrame({"choices": choices, **columns, **model_columns}, index=index)


def _get_column(data: ChoiceData, name: str) -> pd.Series:
    name = name if name in data.frame else data.roles.column_by_role.get(name, name)
    if name not in data.frame:
        raise ChoiceDataError(
            f"The data have no column {name!r}. {format_suggestion(name, data.frame.columns)} "
            "A loaded fit keeps only the columns that its model reads, so also pass data=."
        )
    return data.frame[name]


def _find_role_rows(data: ChoiceData, roles: pd.Series, value: Any) -> Bools:
    mask = roles.isin([value]).to_numpy()
    if roles.name != data.roles.option:
        mask = mask & ~data.is_outside  # Its rows copy another option's columns.
    if not mask.any():
        raise ModelError(
            f"{roles.name} has no value {value!r}. {format_suggestion(value, roles.unique())} "
            "If another column identifies the options, name it with role=."
        )
    return mask & ~data.is_phantom


def _group_tasks(data: ChoiceData, by: str | Sequence[str], tasks: Ints) -> tuple[Ints, pd.Index]:
    """Return the group index of each of `tasks`, and the groups' labels."""
    names = [by] if isinstance(by, str) else list(by)
    if not names:
        return np.zeros_like(tasks), pd.Index(["all"])
    table = pd.DataFrame({name: _get_column(data, name) for name in names})
    is_varying = table.groupby(data.task_of_row).nunique(dropna=False).iloc[tasks].max() > 1
    if is_varying.any():
        raise ModelError(
            f"{format_truncated_list(table.columns[is_varying])} differs between the options of "
            "a task. by= takes columns that describe a whole task."
        )
    groups = table.iloc[data.starts[tasks]].groupby(names, dropna=False)
    return groups.ngroup().to_numpy(), groups.size().index


def _compute_effective_size(
    counts: Floats, share: Floats, weights: Floats, group: Ints, person: Ints | None
) -> tuple[Floats, Floats]:
    """Return each group's effective sample size and its degrees of freedom."""
    trials = counts.sum(axis=0)
    total = np.bincount(group, weights * trials)
    kish_size = total**2 / np.maximum(np.bincount(group, weights**2 * trials), 1e-300)
    if person is None:
        return kish_size, np.full(len(total), np.inf)
    (group_by_cluster, _), cluster = np.unique([group, person], axis=1, return_inverse=True)
    residuals = np.bincount(cluster, weights * (counts[0] - share[group] * trials))
    persons = np.bincount(group_by_cluster, np.bincount(cluster, trials) > 0)
    with np.errstate(all="ignore"):
        variance = np.bincount(group_by_cluster, residuals**2) / total**2 * persons / (persons - 1)
        # A share of 0 or 1 has no sample variance, so the number of persons is used.
        size = np.where(share * (1 - share) > 0, share * (1 - share) / variance, persons)
    size = np.where(persons > 1, np.fmin(kish_size, size), kish_size)
    return size, np.where(persons > 1, persons - 1, np.inf)


def _compute_wilson_interval(share: Floats, size: Floats, dof: Floats, level: float) -> Floats:
    shrinkage = stats.t.ppf((1 + level) / 2, dof) ** 2 / np.maximum(size, 1e-100)
    margin = np.sqrt(shrinkage * share * (1 - share) + shrinkage**2 / 4)
    lower, upper = ((share + shrinkage / 2 + sign * margin) / (1 + shrinkage) for sign in (-1, 1))
    return np.array([np.clip(lower, 0, share), np.clip(upper, share, 1)])
