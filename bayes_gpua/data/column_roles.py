"""The mapping from roles, such as task and option, to the columns of a table of choices."""

from dataclasses import dataclass
from typing import Any

import pandas as pd

from bayes_gpua.arrays import Ints
from bayes_gpua.errors import escape_control_characters
from bayes_gpua.io.tables import format_count

MAX_LISTED_TASKS = 5


@dataclass(frozen=True)
class ColumnRoles:
    """The column of each role, or `None`, as passed to `ChoiceData.from_long`.

    `outside` is the label of the outside option, not a column. `numbers_options` means that the
    user's tables have no option column, so each task's rows are numbered from 1.
    """

    task: str
    option: str
    choice: str | None = None
    count: str | None = None
    person: str | None = None
    group: str | None = None
    weight: str | None = None
    available: str | None = None
    phantom: str | None = None
    outside: Any = None
    numbers_options: bool = False

    @property
    def column_by_role(self) -> dict[str, str]:
        """The column of each role that has one."""
        settings = ("outside", "numbers_options")
        return {role: x for role, x in vars(self).items() if x is not None and role not in settings}

    @property
    def columns(self) -> list[str]:
        """The unique columns that have a role."""
        return list(dict.fromkeys(self.column_by_role.values()))


def describe_tasks(frame: pd.DataFrame, roles: ColumnRoles, rows: Ints) -> str:
    """Format tasks as "3 tasks (task = 17, 204, 988)", given one row index of each."""
    if len(rows) == 0:
        return "0 tasks"
    listed = frame.iloc[rows[:MAX_LISTED_TASKS]]
    labels = [escape_control_characters(label) for label in listed[roles.task]]
    if roles.person not in (None, roles.task):
        pairs = zip(labels, map(escape_control_characters, listed[roles.person]), strict=True)
        labels = [f"{task} of {roles.person} {person}" for task, person in pairs]
    suffix = f" and {len(rows) - len(listed):,} more" if len(rows) > len(listed) else ""
    return f"{format_count(len(rows), 'task')} ({roles.task} = {', '.join(labels)}{suffix})"
