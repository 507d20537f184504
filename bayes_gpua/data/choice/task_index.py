"""Integer codes and per-task reductions, for validating a long table."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from bayes_gpua.arrays import Bools, Floats, Ints
from bayes_gpua.data.column_roles import ColumnRoles, describe_tasks
from bayes_gpua.errors import ChoiceDataError, format_truncated_list
from bayes_gpua.io.tables import factorize_column, find_label_indices
from bayes_gpua.messages import MessageSource


@dataclass(frozen=True)
class TaskIndex:
    """A long table's tasks and options, numbered by first appearance. Rows may be in any order."""

    frame: pd.DataFrame
    roles: ColumnRoles
    task_of_row: Ints
    task_count: int
    option_of_row: NDArray[np.int32]
    options: pd.Index
    outside_code: int  # len(options) if no row holds the outside option.

    @classmethod
    def from_frame(cls, frame: pd.DataFrame, roles: ColumnRoles) -> Self:
        task, tasks = _factorize_ids(frame[roles.task])
        if roles.person is not None:
            task, tasks = pd.factorize(_factorize_ids(frame[roles.person])[0] * len(tasks) + task)
        option, options = _factorize_ids(frame[roles.option])
        code = -1 if roles.outside is None else int(find_label_indices([roles.outside], options)[0])
        if code >= 0:
            roles = replace(roles, outside=options.tolist()[code])
        code = code if code >= 0 else len(options)
        return cls(frame, roles, task, len(tasks), option.astype(np.int32), options, code)

    @cached_property
    def is_outside(self) -> Bools:
        return self.option_of_row == self.outside_code

    @cached_property
    def has_implicit_outside(self) -> Bools:
        """The tasks that offer the outside option but have no row for it."""
        return (self.count_by_task(self.is_outside) == 0) & (self.roles.outside is not None)

    @cached_property
    def task_sizes(self) -> Ints:
        return np.bincount(self.task_of_row, minlength=self.task_count)

    def count_by_task(self, row_mask: Bools) -> Ints:
        # Index by the sparser of the mask and its complement: allocation dominates the cost.
        if 2 * np.count_nonzero(row_mask) > len(row_mask):
            return self.task_sizes - self.count_by_task(~row_mask)
        return np.bincount(self.task_of_row[row_mask], minlength=self.task_count)

    def sum_by_task(self, values: Floats) -> Floats:
        return np.bincount(self.task_of_row, weights=values, minlength=self.task_count)

    def max_by_task(self, codes: Ints) -> Ints:
        maxima = np.full(self.task_count, -1)
        np.maximum.at(maxima, self.task_of_row, codes)
        return maxima

    def find_conflicting_rows(self, codes: Ints) -> Bools:
        """Mark the rows whose code is below their task's maximum. A code of -1 never conflicts."""
        return (codes >= 0) & (codes != self.max_by_task(codes)[self.task_of_row])

    def reject_rows(self, row_mask: Bools, cause: MessageSource, *remedies: MessageSource) -> None:
        """If any row is marked, raise "`cause` in <their tasks>", followed by `remedies`."""
        if row_mask.any():
            rows = np.flatnonzero(row_mask)
            first_rows = rows[np.unique(self.task_of_row[rows], return_index=True)[1]]
            tasks = describe_tasks(self.frame, self.roles, first_rows)
            raise ChoiceDataError(t"{cause} in {tasks}.\n", *remedies)

    def reject_tasks(self, task_mask: Bools, cause: str, *remedies: MessageSource) -> None:
        if task_mask.any():
            self.reject_rows(task_mask[self.task_of_row], cause, *remedies)


def _factorize_ids(column: pd.Series) -> tuple[Ints, pd.Index]:
    codes, labels = factorize_column(column)
    if (codes < 0).any():
        raise ChoiceDataError(
            f"Column {column.name!r} is blank in the rows with index "
            f"{format_truncated_list(column.index[codes < 0].unique())}.\nFill it in on every "
            "row, and remove any row of totals, units or notes."
        )
    texts = [x for x in labels if isinstance(x, str)] if labels.dtype == object else []
    others = [x for x in labels if not isinstance(x, str)] if texts else []
    if others and (indices := find_label_indices(texts, others)).max() >= 0:
        raise ChoiceDataError(
            f"Column {column.name!r} holds both {texts[indices.argmax()]!r} and "
            f"{others[indices.max()]!r}. Convert it to one type."
        )
    return codes, labels
