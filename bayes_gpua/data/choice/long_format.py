"""Validate a long table (one row per option of each task), and write choice data back as one."""

import re
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from bayes_gpua.arrays import Bools, Floats, Ints, compute_offsets
from bayes_gpua.data.choice.responses import PERSON_REMEDY, ResponseCounts, parse_responses
from bayes_gpua.data.choice.task_index import TaskIndex
from bayes_gpua.data.column_roles import ColumnRoles
from bayes_gpua.data.source_rows import take_index_labels
from bayes_gpua.errors import ChoiceDataError
from bayes_gpua.io import tables
from bayes_gpua.messages import Argument

MAX_OPTION_COUNT = 1_000
_OUTSIDE_LABEL = re.compile(r"none|neither|nothing|outside|opt.?out|no.?(choice|buy|purch)", re.I)


class ValidatedTable(NamedTuple):
    """The leading fields of a `ChoiceData`."""

    frame: pd.DataFrame
    roles: ColumnRoles
    starts: Ints
    counts: Floats | None


def parse_long_table(
    table: tables.TableLike, roles: ColumnRoles, *, index_by_position: bool = False
) -> ValidatedTable:
    """Validate `table` against `roles`, and group its rows by task.

    With `index_by_position`, the result's index holds `SourceRows.positions`.
    """
    frame = tables.require_columns(tables.convert_to_frame(table), roles.column_by_role.values())
    _check_roles(roles)
    index = _label_flagged_outside_rows(TaskIndex.from_frame(frame, roles))
    is_shown = _parse_flag_column(index, roles.available, default=True)
    is_phantom = _parse_flag_column(index, roles.phantom, default=False, is_required=is_shown)
    _check_choice_sets(index, is_shown, is_phantom)
    _check_task_columns(index, is_shown & ~index.is_outside)
    responses = parse_responses(index, is_shown & ~is_phantom)
    if responses is not None:
        if not responses[1].any():
            _reject_misspelled_outside(index)
        for is_invalid, cause, name in (
            (~is_shown, "An unavailable option is chosen", roles.available),
            (is_phantom, "A phantom option is chosen", roles.phantom),
        ):
            remedy = f"Correct the choice, or column {name!r}."
            index.reject_rows((responses[0] > 0) & is_invalid, cause, remedy)
    frame, starts, counts = _group_rows_by_task(index, is_shown, is_phantom, responses)
    frame = tables.consolidate_columns(frame if index_by_position else frame.reset_index(drop=True))
    frame, roles = write_response_columns(frame, index.roles, starts, counts)
    return ValidatedTable(frame, roles, starts, counts)


def _check_roles(roles: ColumnRoles) -> None:
    first_role: dict[str, str] = {}
    for role, name in roles.column_by_role.items():
        other = first_role.setdefault(name, role)
        # Only the task, its person and its group may share a column.
        if other != role and not {role, other} <= {"task", "person", "group"}:
            cause = t"Column {name!r} is given as both {Argument(other)} and {Argument(role)}."
            raise ChoiceDataError(cause, "Each needs a separate column.")


def _label_flagged_outside_rows(index: TaskIndex) -> TaskIndex:
    """If `outside` is no option but a column that flags rows, write it as those rows' label."""
    frame, roles = index.frame, index.roles
    position = tables.find_label_indices([roles.outside], frame.columns)[0]
    if not isinstance(roles.outside, str) or position < 0 or index.is_outside.any():
        return index
    column = frame.iloc[:, position]
    # A column that is constant within tasks describes the task, and may have any name.
    codes = tables.factorize_column(column)[0]
    if column.name in roles.columns or not index.find_conflicting_rows(codes + 1).any():
        return index
    is_flagged, frame = tables.parse_flags(column)[0], frame.copy(deep=False)
    index.reject_tasks(
        index.count_by_task(is_flagged) > 1,
        f"Column {column.name!r} flags several rows as the outside option",
        t"Flag one, or pass that option's label as {Argument('outside')}.",
    )
    frame[roles.option] = _assign_label(frame[roles.option], is_flagged, roles.outside)
    return TaskIndex.from_frame(frame, roles)


def _reject_misspelled_outside(index: TaskIndex) -> None:
    """Raise if an outside option that nobody chose would be added beside the table's own."""
    if (outside := index.roles.outside) is not None and not index.is_outside.any():
        for label in filter(lambda x: _OUTSIDE_LABEL.match(str(x)), index.options):
            raise ChoiceDataError(
                t"{Argument('outside', outside)} matches no row, and is never chosen. If {label!r} "
                t"is that option, pass {Argument('outside', label)}. If none is, omit the argument."
            )


def _parse_flag_column(
    index: TaskIndex, name: str | None, default: bool, is_required: Bools | bool = True
) -> Bools:
    """Parse a boolean-coded column, which may be blank on the outside option's rows."""
    if name is None:
        return np.full(len(index.frame), default)
    flags, is_blank = tables.parse_flags(index.frame[name])
    is_invalid = is_blank & is_required & ~index.is_outside
    index.reject_rows(is_invalid, f"Column {name!r} is blank", "Fill it with 1 or 0.")
    return np.where(is_blank, default, flags)


def _check_choice_sets(index: TaskIndex, is_shown: Bools, is_phantom: Bools) -> None:
    roles, sizes = index.roles, index.count_by_task(is_shown)
    index.reject_tasks(
        sizes > MAX_OPTION_COUNT,
        f"There are up to {sizes.max():,} options, over the limit of {MAX_OPTION_COUNT:,} a task,",
        f"Check that column {roles.task!r} identifies each choice situation.",
        PERSON_REMEDY,
    )
    index.reject_rows(
        tables.find_duplicate_pairs(index.task_of_row, index.option_of_row, len(index.options)),
        "An option is repeated",
        PERSON_REMEDY if roles.person is None else "",
        f"Each option of a task needs one row, and a unique label in {roles.option!r}.",
    )
    index.reject_tasks(
        index.count_by_task(is_shown & ~is_phantom & ~index.is_outside) == 0,
        "No option is available",
        'Each task needs an available option other than "none" or a phantom. Remove those tasks.',
    )


def _check_task_columns(index: TaskIndex, row_mask: Bools) -> None:
    """Check that the group and the weight are constant within each task."""
    roles = index.roles
    for name in (roles.group, roles.weight):
        if name is not None:
            codes, _ = tables.factorize_column(index.frame[name])
            remedy = "Give it one value for each task, on all of that task's rows."
            index.reject_rows(row_mask & (codes < 0), f"Column {name!r} is blank", remedy)
            differs = index.find_conflicting_rows(np.where(row_mask, codes, -1))
            index.reject_rows(differs, f"Column {name!r} differs between options", remedy)
    if roles.weight is not None:
        weights = tables.parse_numbers(index.frame[roles.weight])
        index.reject_rows(
            row_mask & ~(np.isfinite(weights) & (weights > 0)),
            f"Column {roles.weight!r} is not a positive number",
            "Correct those weights, or remove the tasks that should not count.",
        )


def _group_rows_by_task(
    index: TaskIndex, is_shown: Bools, is_phantom: Bools, responses: ResponseCounts | None
) -> tuple[pd.DataFrame, Ints, Floats | None]:
    """Make each task's shown rows adjacent, in the table's order, with the outside option last."""
    frame, roles, task = index.frame.reset_index(drop=True), index.roles, index.task_of_row
    is_inside = is_shown & ~index.is_outside
    outside_count = index.count_by_task(is_shown & index.is_outside)
    has_outside = index.has_implicit_outside | (outside_count > 0)
    starts = compute_offsets(index.count_by_task(is_inside) + has_outside)
    is_outside = np.zeros(starts[-1], dtype=bool)
    is_outside[starts[1:][has_outside] - 1] = True
    counts = None if responses is None else responses[0]

    # Most tables are already in order, and then share their memory with the result.
    if has_outside.any() or not is_inside.all() or (task[1:] < task[:-1]).any():
        rows = np.flatnonzero(is_inside)
        rows = rows[np.argsort(task[rows], kind="stable")]
        # An outside row copies the row above it, so it adds no missing value or new level.
        rows = rows[np.cumsum(~is_outside) - 1]
        outside_rows = np.flatnonzero(is_shown & index.is_outside)
        positions = np.where(is_outside, -1, rows)
        positions[starts[1:][task[outside_rows]] - 1] = outside_rows
        positions[positions < 0] = -1 - np.arange(np.count_nonzero(positions < 0))
        frame, is_phantom = frame.take(rows).set_axis(positions), is_phantom[rows]
        if responses is not None:
            counts = responses[0][rows]
            outside_totals = index.sum_by_task(responses[0] * index.is_outside) + responses[1]
            counts[is_outside] = outside_totals[has_outside]

    if not is_inside.all():
        dropped = index.frame[~is_inside]
        for name in frame.columns.difference(roles.columns, sort=False):
            frame[name] = _restore_dtype(frame[name].infer_objects(), dropped[name])
    if is_outside.any():
        frame[roles.option] = _assign_label(frame[roles.option], is_outside, roles.outside)
    if roles.available is not None:
        frame[roles.available] = True
    if roles.phantom is not None:
        frame[roles.phantom] = is_phantom & ~is_outside
    return frame, starts, counts


def _restore_dtype(column: pd.Series, dropped: pd.Series) -> pd.Series | np.ndarray:
    """Convert to numbers a column that is text only because of placeholders in dropped rows."""
    is_text = pd.api.types.is_string_dtype(column) and column.dtype != "category"
    if is_text and pd.to_numeric(dropped.dropna().drop_duplicates(), errors="coerce").hasnans:
        codes, labels = tables.factorize_column(column)
        numbers = pd.to_numeric(labels, errors="coerce")
        has_leading_zeros = labels.str.match(r"0\d").any()
        if numbers.notna().all() and (codes >= 0).all() and not has_leading_zeros:
            return numbers.to_numpy()[codes]
    return column


def _assign_label(column: pd.Series, row_mask: Bools, label: Any) -> pd.Series:
    """Write `label` on the marked rows, widening the dtype only as far as needed."""
    if isinstance(column.dtype, pd.CategoricalDtype):
        if label not in column.cat.categories:
            column = column.cat.add_categories([label])
    elif pd.Index([label]).inferred_type != pd.api.types.infer_dtype(column):
        column = column.astype(object)
    elif pd.api.types.is_integer_dtype(column):
        column = column.astype(np.int64)  # The label may overflow a narrower integer.
    return column.mask(row_mask, label)


def write_response_columns(
    frame: pd.DataFrame, roles: ColumnRoles, starts: Ints, counts: Floats | None
) -> tuple[pd.DataFrame, ColumnRoles]:
    """Add, overwrite or drop the choice and count columns, so that they express `counts`."""
    choice, count, columns = None, None, {}
    if counts is not None:
        is_chosen = counts > 0
        is_answered = np.logical_or.reduceat(is_chosen, starts[:-1])
        has_one_option = is_answered.all() and np.count_nonzero(is_chosen) == len(is_answered)
        needs_count = roles.count is not None or not has_one_option or counts.max() > 1
        if has_one_option and (roles.choice is not None or not needs_count):
            choice = roles.choice or tables.make_unique_name("chosen", frame)
            columns[choice] = is_chosen
        if needs_count:
            count = roles.count or tables.make_unique_name("count", frame)
            columns[count] = counts.astype(np.int64)
    frame = frame.drop(columns=list({roles.choice, roles.count} - {choice, count, None}))
    for name, values in columns.items():
        frame[name] = values
    return frame, replace(roles, choice=choice, count=count)


def write_outside_rows(
    frame: pd.DataFrame, roles: ColumnRoles, starts: Ints, is_outside: Bools
) -> pd.DataFrame:
    """Blank the outside option's attributes, and record the tasks that did not offer it."""
    frame = frame.copy(deep=False)
    for name in frame.columns.difference(roles.columns, sort=False):
        column = frame[name]
        is_change = np.diff(tables.factorize_column(column)[0]) != 0
        is_change[starts[1:-1] - 1] = False
        if is_change.any():  # A column that is constant within tasks describes the task or person.
            nullable = column.convert_dtypes() if column.dtype.kind in "iub" else column
            frame[name] = nullable.mask(is_outside)
    # Without an unavailable outside row, parsing this table would add the option to every task.
    forced_starts = starts[:-1][~np.logical_or.reduceat(is_outside, starts[:-1])]
    if len(forced_starts) == 0 or roles.available is None:
        return frame
    rows = np.append(np.arange(len(frame)), forced_starts)
    is_added = np.arange(len(rows)) >= len(frame)
    positions = np.where(is_added, len(frame) - 1 - np.arange(len(rows)), rows)
    frame = frame.take(rows).set_axis(take_index_labels(frame.index, positions))
    frame[roles.option] = _assign_label(frame[roles.option], is_added, roles.outside)
    for name in {roles.available, roles.choice, roles.count, roles.phantom} - {None}:
        frame[name] = frame[name].mask(is_added, frame[name].dtype.type(0))
    return frame
