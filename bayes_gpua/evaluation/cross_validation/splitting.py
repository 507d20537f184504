"""Split choices or rankings into training and test sets."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from bayes_gpua.arrays import Bools, Floats, Ints
from bayes_gpua.data.choice.choice_data import ChoiceData
from bayes_gpua.data.ranking.ranking_data import RankingData
from bayes_gpua.errors import ChoiceDataError, ModelError, format_suggestion, format_truncated_list
from bayes_gpua.models.validation import require_count
from bayes_gpua.results.protocols import ObservedData

_UNIT_NAMES = {"task": "responses", "person": "persons", "set": "choice sets"}


@dataclass(frozen=True, eq=False)
class Split:
    """One division of the data into a training set and a test set, as returned by `splits`.

    Attributes:
        data: The choices. For rankings, a task of one row for each ranking.
        by: The unit that is held out whole: "person", "set" or "task".
        held_out_counts: For each row of `data`, how many of its choices are in the test set.
        unit_of_row: For each row of `data`, the index of its unit.
        rankings: The `RankingData` that `train` and `test` are taken from, or None for choices.
    """

    data: ChoiceData
    by: str
    held_out_counts: Floats
    unit_of_row: Ints
    rankings: RankingData | None = None

    @property
    def train(self) -> Any:
        """The training set, of the same type as the data that were split."""
        return self._select_counts(np.asarray(self.data.counts) - self.held_out_counts)

    @property
    def test(self) -> Any:
        """The test set, of the same type as the data that were split."""
        return self._select_counts(self.held_out_counts)

    @property
    def test_rows(self) -> Ints:
        """The index in `data` of each row of `test`."""
        return np.flatnonzero(self._find_tasks(self.held_out_counts)[self.data.task_of_row])

    def _find_tasks(self, counts: Floats) -> Bools:
        return np.add.reduceat(counts, self.data.starts[:-1]) > 0

    def _select_counts(self, counts: Floats) -> ObservedData:
        if self.rankings is not None:
            return self.rankings.with_counts(counts)
        tasks = self._find_tasks(counts)
        subset, counts = self.data.subset(tasks), counts[tasks[self.data.task_of_row]]
        return subset if np.all(subset.counts == counts) else subset.with_counts(counts)


def splits(
    data: ChoiceData | RankingData,
    *,
    by: str | None = None,
    folds: int = 5,
    test_share: float | None = None,
    seed: int | None = 0,
    attributes: Sequence[str] | None = None,
) -> list[Split]:
    """Split the data at random into K folds, so that every choice is held out exactly once.

    Args:
        data: The choices or rankings. A ranking is never divided.
        by: The unit that is held out whole: "person"; "set", every task that offers the same
            options; or "task", one response, even from aggregated counts. By default "person" if
            the data identify persons, and otherwise "task".
        folds: The number of splits.
        test_share: Draw independent splits that each hold out this share, in place of a partition
            (Monte Carlo cross-validation). Raising `folds` then leaves the first ones unchanged.
        seed: The random seed.
        attributes: With `by="set"`, the columns that identify an option of choice data. By default
            its label and every other column that varies within a task.

    Returns:
        A `Split` for each fold.

    Raises:
        ChoiceDataError: If `data` has no observed choices.
        ModelError: If `by`, `folds`, `test_share` or `attributes` is invalid, or if the data have
            fewer units than `folds`.

    Example:
        >>> import bayes_gpua as bg
        >>> [split.test.n_choices for split in bg.splits(bg.datasets.pc(), folds=4)]
        [272, 272, 272, 272]
    """
    rankings = None
    if isinstance(data, RankingData):
        rankings, data, attributes = data, _convert_to_tasks(data), None
    if not isinstance(data, ChoiceData) or data.counts is None or not data.n_choices:
        raise ChoiceDataError(
            "Cross-validation needs ChoiceData with choices. Read a table with "
            "ChoiceData.from_long, and give choice= or count=."
        )
    if by is None:
        by = "task" if data.persons is None else "person"
    if by not in _UNIT_NAMES:
        raise ModelError(f"Cannot hold out by={by!r}. {format_suggestion(by, _UNIT_NAMES)}")
    require_count("folds", folds, minimum=2 if test_share is None else 1, maximum=10_000)
    if test_share is not None and not 0 < test_share < 1:
        raise ModelError(f"test_share must be between 0 and 1, such as 0.2, not {test_share}.")

    unit, multiplicities = _assign_units(data, by, attributes)
    total = int(multiplicities.sum())
    if total < (folds if test_share is None else 2):
        raise ModelError(
            f"The data have {total} {_UNIT_NAMES[by]}, too few for folds={folds}. Use fewer "
            "folds, or a smaller unit in by=."
        )
    rng, remaining, result = np.random.default_rng(seed), multiplicities, []
    for fold in range(folds):
        if test_share is None:
            size = int(remaining.sum()) // (folds - fold)
        else:
            remaining, size = multiplicities, min(max(round(test_share * total), 1), total - 1)
        drawn = rng.multivariate_hypergeometric(remaining, size)
        remaining = remaining - drawn
        held_out = data.counts * drawn[unit] // np.maximum(multiplicities[unit], 1)
        result.append(Split(data, by, held_out, unit, rankings))
    return result


def count_choice_sets(data: ChoiceData | RankingData, attributes: Sequence[str] | None) -> int:
    """Count the units that `splits` holds out with `by="set"`."""
    if isinstance(data, RankingData):
        data, attributes = _convert_to_tasks(data), None
    return int(_assign_units(data, "set", attributes)[1].sum())


def resolve_splits(data: ObservedData, folds: int | Sequence[Split], **options: Any) -> list[Split]:
    """Validate `folds` if it holds splits already, and otherwise call `splits` with `options`."""
    if not isinstance(folds, Sequence):
        return splits(data, folds=folds, **options)
    if not folds or not all(isinstance(x, Split) and (x.rankings or x.data) is data for x in folds):
        raise ModelError("folds must be a number, or what splits returned for the same data.")
    return list(folds)


def _convert_to_tasks(data: RankingData) -> ChoiceData:
    """Represent each ranking as a task with one option, whose label identifies its item set."""
    starts, roles = data.starts[:-1], data.roles
    frame = data.frame[roles.columns].take(starts).reset_index(drop=True)
    keys = np.add.reduceat(pd.util.hash_array(data.item_of_row + 1), starts)
    frame[roles.option] = pd.factorize(keys)[0]
    return ChoiceData(frame, roles, np.arange(data.n_rankings + 1), data.counts)


def _assign_units(data: ChoiceData, by: str, attributes: Sequence[str] | None) -> tuple[Ints, Ints]:
    """Return each row's unit, and each unit's number of identical copies."""
    choosers = data.choosers.astype(np.int64)
    if by == "task":
        if data.answer_of_task is None:
            return np.arange(data.n_rows), np.asarray(data.counts, np.int64)
        _, first, response = np.unique(data.answer_of_task, return_index=True, return_inverse=True)
        return response[data.task_of_row], choosers[first]
    unit = data.person_of_task if by == "person" else _encode_choice_sets(data, attributes)
    if unit is None:
        raise ModelError('The data identify no persons. Read them with person=, or use by="task".')
    return unit[data.task_of_row], (np.bincount(unit, choosers) > 0).astype(np.int64)


def _encode_choice_sets(data: ChoiceData, attributes: Sequence[str] | None) -> Ints:
    """Return a code for each task, shared by tasks that offer the same options in any order."""
    frame, roles = data.frame, data.roles
    if attributes is None:
        attributes = [roles.option, *frame.columns.difference(roles.columns, sort=False)]
    if missing := [name for name in attributes if name not in frame]:
        suggestion = format_suggestion(missing[0], frame.columns)
        raise ModelError(f"The data have no column {format_truncated_list(missing)}. {suggestion}")
    # A lottery's outcomes and probabilities always identify the option.
    required = data.keep(()).frame.columns.difference([*attributes, *roles.columns], sort=False)
    # Columns that are constant within every task describe the person, not the choice set.
    is_varying = frame[[*attributes, *required]].groupby(data.task_of_row).nunique().max() > 1
    columns = list(is_varying.index[is_varying]) or [roles.option]
    columns += [] if roles.group is None else [roles.group]
    hashes = pd.util.hash_pandas_object(frame[columns], index=False).to_numpy() * ~data.is_outside
    keys = np.add.reduceat(hashes, data.starts[:-1])
    if data.answer_of_task is not None:
        _, first, response = np.unique(data.answer_of_task, return_index=True, return_inverse=True)
        keys = keys[first][response]
    return pd.factorize(keys)[0]
