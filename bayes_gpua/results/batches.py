"""Bind a model to large data one batch at a time, so that one design matrix is in memory."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from bayes_gpua.arrays import Ints, concatenate_ranges
from bayes_gpua.data.choice.choice_data import ChoiceData

_MAX_BATCH_TASKS = 50_000


class PredictionBatches:
    """Iterates over each batch's rows in the data, and its predictor.

    No person is split between batches. Where there are several, tasks without a choice are omitted.

    Attributes:
        data: The data of all batches.
        whole: The predictor of all the data, or None if they were split.
        cost: As for a predictor, summed over batches.
    """

    def __init__(self, bind: Callable[[Any], Any], data: Any) -> None:
        self._bind, self.data, self._task_batches = bind, data, _split_by_person(data)
        self.whole = bind(data) if len(self) == 1 else None
        if self.whole is not None:
            self.cost: int = self.whole.cost
        else:
            # New individuals cost more than known ones, so sample tasks from every batch.
            sample = np.concatenate(self._task_batches)[:: len(self)]
            self.cost = len(self) * bind(data.subset(sample)).cost

    def __len__(self) -> int:
        return max(len(self._task_batches), 1)

    def __iter__(self) -> Iterator[tuple[Ints | slice, Any]]:
        return self._bind_batches(self._task_batches)

    def split_evenly(self, batch_count: int) -> Iterator[tuple[Ints | slice, Any]]:
        """Iterate over all tasks instead, in at most `batch_count` consecutive batches."""
        task_count = self.data.n_tasks
        return self._bind_batches(np.array_split(range(task_count), min(batch_count, task_count)))

    def _bind_batches(self, task_batches: list[Ints]) -> Iterator[tuple[Ints | slice, Any]]:
        if len(task_batches) <= 1 and self.whole is not None:
            yield slice(None), self.whole
            return
        for tasks in task_batches:
            rows = concatenate_ranges(self.data.starts[tasks], self.data.sizes[tasks])
            yield rows, self._bind(self.data.subset(tasks))


def _split_by_person(data: Any) -> list[Ints]:
    """The tasks of each batch, or no batches where the data stay whole."""
    if not isinstance(data, ChoiceData) or data.answer_of_task is not None:
        return []
    tasks = np.flatnonzero(data.choosers)
    # A batch would rescale its survey weights to its own mean.
    if len(tasks) <= _MAX_BATCH_TASKS or data.roles.weight is not None:
        return []
    batch_count = -(-len(tasks) // _MAX_BATCH_TASKS)
    if data.person_of_task is None:
        return np.array_split(tasks, batch_count)
    tasks = tasks[np.argsort(data.person_of_task[tasks], kind="stable")]
    person = data.person_of_task[tasks]
    starts = np.searchsorted(person, person[np.arange(batch_count) * len(tasks) // batch_count])
    return np.split(tasks, np.unique(starts)[1:])
