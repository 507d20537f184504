"""Parse a long table's choice and count columns into the number of choosers on each row."""

import numpy as np
import pandas as pd

from bayes_gpua.arrays import Bools, Floats, Ints
from bayes_gpua.data.choice.task_index import TaskIndex
from bayes_gpua.errors import ChoiceDataError
from bayes_gpua.io import tables
from bayes_gpua.messages import Argument, MessageSource

# The count on each row, and each task's count for an outside option that has no row.
type ResponseCounts = tuple[Floats, Ints]

_MIN_LAYOUT_TASKS = 10  # In fewer tasks, everyone may have chosen the first option by chance.

SKIPPED_TASK_REMEDY = "Fill in those choices, or remove the skipped tasks."
PERSON_REMEDY = t"If task numbers restart for each person, pass {Argument('person')}."
OUTSIDE_REMEDY = t'If a value means "none of these", pass it as {Argument("outside")}.'


def parse_responses(index: TaskIndex, is_selectable: Bools) -> ResponseCounts | None:
    """Return `None` for scenarios, which have neither a choice column nor a count column."""
    roles = index.roles
    if roles.choice is None and roles.count is None:
        return None
    if roles.choice is None:
        return _parse_count_column(index, is_selectable), np.zeros(index.task_count, dtype=np.int64)
    is_chosen = _parse_choice_column(index)
    chosen_count = index.count_by_task(is_chosen)
    remedies = "Each task needs exactly one.", PERSON_REMEDY if roles.person is None else ""
    index.reject_tasks(chosen_count > 1, "More than one option is chosen", *remedies)
    _reject_unanswered_tasks(index, (chosen_count == 0) & ~index.has_implicit_outside)
    if roles.count is None:
        return is_chosen.astype(float), 1 - chosen_count
    counts = _parse_integers(index, is_chosen | (chosen_count == 0)[index.task_of_row])
    task_counts = index.max_by_task(counts.astype(np.int64))
    remedy = "Remove those tasks, or correct their counts."
    index.reject_tasks(task_counts == 0, f"Column {roles.count!r} is 0", remedy)
    return counts * is_chosen, task_counts * (1 - chosen_count)


def _reject_unanswered_tasks(index: TaskIndex, task_mask: Bools) -> None:
    action = t"mark the row of {index.roles.outside!r}"
    if index.roles.outside is None:
        action = t"pass {Argument('outside', 'none')} to add an outside option"
    remedies = t"If these people chose nothing, {action}.", "If they skipped the task, remove it."
    index.reject_tasks(task_mask, "There is no chosen option", *remedies)


def _parse_count_column(index: TaskIndex, is_selectable: Bools) -> Floats:
    roles = index.roles
    if roles.outside is not None and not index.is_outside.any():
        raise ChoiceDataError(
            t"No row says how many chose {roles.outside!r}. With {Argument('count')}, give each "
            t"task a row with that label in column {roles.option!r}, and its count."
        )
    counts = _parse_integers(index, is_selectable | index.frame[roles.count].notna().to_numpy())
    is_label = len(index.options) + 1 >= counts.max() > 1
    if is_label and index.task_count >= _MIN_LAYOUT_TASKS and _is_on_first_rows(index, counts > 0):
        raise ChoiceDataError(
            t"Column {roles.count!r} is 0 except on each task's first row, so it does not count "
            t"choosers. If it holds the chosen option, pass it as {Argument('choice')}."
        )
    _reject_unanswered_tasks(index, index.sum_by_task(counts) == 0)
    return counts


def _parse_integers(index: TaskIndex, is_required: Bools) -> Floats:
    counts = np.where(is_required, tables.parse_numbers(index.frame[index.roles.count]), 0.0)
    index.reject_rows(
        ~tables.is_count(counts),
        f"Column {index.roles.count!r} is not a non-negative whole number",
        "Convert shares to numbers of choosers.",
        t"Pass survey weights as {Argument('weight')}.",
    )
    return counts


def _parse_choice_column(index: TaskIndex) -> Bools:
    """Mark the chosen rows. The column holds either flags or the chosen option's label."""
    column, outside = index.frame[index.roles.choice], index.roles.outside
    has_boolean_options = index.options.inferred_type == "boolean"
    if column.dtype == bool and not has_boolean_options:
        return column.to_numpy()
    codes, values = tables.factorize_column(column)
    if len(values) == 0:
        remedy = t"For scenarios, omit {Argument('choice')}."
        raise ChoiceDataError(f"Column {column.name!r} is blank throughout.", remedy)
    flags, numbers = tables.parse_boolean_labels(values), tables.parse_numbers(values.to_series())
    has_padding = (numbers == 0).any() and tables.find_label_indices([0], index.options)[0] < 0
    is_filled = np.append(numbers != 0, False)[codes]
    if has_padding and np.isnan(flags).any() and _is_on_first_rows(index, is_filled):
        # As in ChoiceModelR: the label is on the task's first row, and the other rows hold 0.
        codes, values = tables.factorize_column(column.where(is_filled))
        flags = tables.parse_boolean_labels(values)
    labels = [*index.options, *([outside] if index.has_implicit_outside.all() else [])]
    option_of_value = tables.find_label_indices(values, labels)
    if values.inferred_type == "boolean" and not has_boolean_options:
        option_of_value[:] = -1  # True == 1, but it does not name an option labelled 1.
    names_outside = (tables.find_label_indices(values, [outside]) == 0).any()
    if outside is not None and (names_outside or (flags == 0).any()):
        # The column has an explicit code for "none", so a blank task was skipped.
        is_blank = index.count_by_task(codes >= 0) == 0
        index.reject_tasks(is_blank, f"Column {column.name!r} is blank", SKIPPED_TASK_REMEDY)
    is_flagged = np.append(flags == 1, False)[codes]
    may_be_flags, may_be_labels = not np.isnan(flags).any(), (option_of_value >= 0).all()
    if may_be_flags and (not may_be_labels or index.find_conflicting_rows(codes).any()):
        return is_flagged
    if not may_be_labels:
        invalid = values[(option_of_value < 0) & np.isnan(flags)]
        cause = (
            f"Column {column.name!r} holds {tables.format_values(invalid.tolist() or values)}, "
            "but it must hold either flags (1 and 0, True and False, yes and no) or the chosen "
            f"option's label ({tables.format_values(labels)}).\n"
        )
        raise ChoiceDataError(cause, OUTSIDE_REMEDY, _suggest_count(index))
    named_option = np.append(option_of_value, -1)[codes]
    if may_be_flags:
        flag_count = index.count_by_task(is_flagged)
        if ((flag_count == 1) | ((flag_count == 0) & index.has_implicit_outside)).all():
            _reject_ambiguous_flags(index, is_flagged, named_option)
            return is_flagged
    return _find_named_rows(index, named_option)


def _is_on_first_rows(index: TaskIndex, row_mask: Bools) -> bool:
    """Return whether only each task's first row or only one option's row is marked."""
    is_first = ~pd.Index(index.task_of_row).duplicated()
    is_one_option = len(np.unique(index.option_of_row[row_mask])) == 1
    return bool(is_one_option or is_first[row_mask].all())


def _suggest_count(index: TaskIndex) -> MessageSource:
    """Suggest `count=` only for a column that cannot be labels, or a yes/no code such as 1/2."""
    numbers = tables.parse_numbers(index.frame[index.roles.choice])
    codes, values = pd.factorize(np.where(numbers > 0, numbers, np.nan))
    if len(values) <= 2 or not index.find_conflicting_rows(codes).any():
        return ""
    return t"If the column holds numbers of choosers, pass it as {Argument('count')}."


def _reject_ambiguous_flags(index: TaskIndex, is_flagged: Bools, named_option: Ints) -> None:
    """Raise if valid flags are also valid option labels, and those select different rows."""
    try:
        is_named = _find_named_rows(index, named_option)
    except ChoiceDataError:
        return
    index.reject_rows(
        is_named != is_flagged,
        f"Column {index.roles.choice!r} could flag the chosen row or name the chosen option, "
        "and the two interpretations differ",
        "Code it as True and False, with True on the chosen row.",
    )


def _find_named_rows(index: TaskIndex, named_option: Ints) -> Bools:
    """Mark the chosen rows, given the code of the option that each row names (-1 if blank)."""
    index.reject_rows(
        index.find_conflicting_rows(named_option),
        f"Column {index.roles.choice!r} names more than one chosen option",
        "Use one label on every row of a task, or flag the chosen row with 1 and the rest with 0.",
    )
    chosen = index.max_by_task(named_option)
    is_chosen = index.option_of_row == chosen[index.task_of_row]
    index.reject_tasks(
        (index.count_by_task(is_chosen) == 0) & (chosen >= 0) & (chosen != index.outside_code),
        f"Column {index.roles.choice!r} names an option that has no row",
        "Add the chosen option's row, or correct the choice.",
    )
    return is_chosen
