"""Reshape a wide table (one row per task) to a long table (one row per option of each task)."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd

from bayes_gpua.arrays import Ints
from bayes_gpua.data.choice.long_format import MAX_OPTION_COUNT
from bayes_gpua.data.choice.responses import OUTSIDE_REMEDY, SKIPPED_TASK_REMEDY
from bayes_gpua.data.column_roles import ColumnRoles, describe_tasks
from bayes_gpua.errors import ChoiceDataError, format_suggestion
from bayes_gpua.io import tables
from bayes_gpua.io.tables import find_label_indices, format_values
from bayes_gpua.messages import Argument, Message, PythonOnly

type OptionLabels = Sequence[Any] | Mapping[Any, Any]  # Labels in order, or label by choice code.
type OptionColumns = Sequence[str | None] | Mapping[Any, str]  # In option order, or by label.
type AttributeColumns = dict[str, dict[int, str]]  # Attribute -> option index -> column.

_SEPARATOR = r"[\s._:\-]+"
_ATTRIBUTES_REMEDY = t"You can map attributes to columns with {Argument('attributes')}."


def stack_wide_table(
    table: tables.TableLike,
    options: OptionLabels,
    attributes: Mapping[str, OptionColumns] | None,
    fill: Any,
    **arguments: Any,
) -> tuple[pd.DataFrame, ColumnRoles]:
    """Return the long table and its roles. `arguments` has every field of `ColumnRoles`."""
    task_columns = [arguments[role] for role in ("task", "person", "group", "weight")]
    frame = tables.require_columns(tables.convert_to_frame(table), task_columns)
    responses = [x for x in (arguments["choice"], arguments["count"]) if isinstance(x, str)]
    frame = tables.match_column_names(frame, responses)
    labels = _parse_option_labels(options)

    explicit = dict(attributes or {})
    for role in ("available", "phantom", "count"):
        if not isinstance(arguments[role], str | None):
            name = tables.make_unique_name(role, frame)
            explicit[name], arguments[role] = arguments[role], name
    sources = {name: _resolve_option_columns(x, labels, frame) for name, x in explicit.items()}
    consumed = {column for columns in sources.values() for column in columns.values()}
    reserved = {*consumed, *task_columns, arguments["choice"], arguments["count"]}
    candidates = [column for column in frame.columns if column not in reserved]
    for name, columns in find_attribute_columns(candidates, labels, options).items():
        sources.setdefault(name, columns)
    if not sources and arguments["choice"] is None:
        cause = f"No column name contains an option label ({format_values(labels)})."
        raise ChoiceDataError(cause, t"Check {Argument('options')}.", _ATTRIBUTES_REMEDY)
    for role in ("available", "phantom", "count", "choice"):
        if arguments[role] is not None and arguments[role] not in frame.columns:
            index = find_label_indices([arguments[role]], sources)[0]
            arguments[role] = arguments[role] if index < 0 else list(sources)[index]
    if arguments["available"] not in (None, *explicit):
        _check_availability_columns(arguments["available"], arguments["outside"], sources, labels)

    # A single match, such as `has_car`, may describe the person, so that column is also kept.
    consumed |= {column for x in sources.values() if len(x) > 1 for column in x.values()}
    shared = frame.drop(columns=list(consumed - set(task_columns)))
    for name in [name for name in sources if name in shared.columns]:
        if len(columns := sources.pop(name)) > 1:
            raise ChoiceDataError(
                f"Columns {format_values(columns.values())} form the attribute {name!r}, but the "
                "table already has a column of that name. Rename that column."
            )
    if arguments["task"] is None:
        arguments["task"] = tables.make_unique_name("task", frame)
        is_usable = frame.index.nlevels == 1 and frame.index.is_unique and not frame.index.hasnans
        shared[arguments["task"]] = frame.index if is_usable else pd.RangeIndex(len(frame))
    arguments["option"] = arguments["option"] or tables.make_unique_name("option", frame)
    roles = ColumnRoles(**arguments)
    if roles.option in shared.columns or roles.option in sources:
        raise ChoiceDataError(t"{Argument('option', roles.option)} must name a new column.")

    option_of_row = np.tile(np.arange(len(labels)), len(frame))
    long = shared.take(np.repeat(np.arange(len(frame)), len(labels))).reset_index(drop=True)
    long[roles.option] = pd.Index(labels).take(option_of_row)
    fills = _resolve_fill_values(fill, sources) | {roles.available: True, roles.phantom: False}
    for name, columns in sources.items():
        long[name] = _interleave_columns(frame, columns, len(labels), fills.get(name))
        long = long if len(long.columns) % 40 else tables.consolidate_columns(long)
    if roles.choice is not None and roles.choice not in sources:
        shared = tables.require_columns(shared, [roles.choice])
        chosen = _parse_chosen_indices(shared, roles, options, labels)
        long[roles.choice] = np.repeat(chosen, len(labels)) == option_of_row
    return long.set_axis(frame.index.repeat(len(labels))), roles  # Errors cite this index.


def reject_wide_table(table: pd.DataFrame, training: Any) -> None:
    """Raise if `table` has no option column, but new columns named after the training options."""
    if find_label_indices([training.roles.option, "option"], table.columns).max() < 0:
        options, columns = training.options.tolist(), [x for x in table if x not in training.frame]
        if any(len(x) > 1 for x in find_attribute_columns(columns, options, options).values()):
            raise ChoiceDataError(
                "This is a wide table, with one row per task.",
                PythonOnly(
                    f"Read it with {type(training).__name__}.from_wide, as in training, and pass "
                    "the result.",
                    "Name its options with --options.",
                ),
            )


def _parse_option_labels(options: OptionLabels) -> list[Any]:
    if isinstance(options, str | int | set):
        raise ChoiceDataError(
            f"options={options!r} must list the options in order, as in ['bus', 'car'], or map "
            "the choice column's codes to them, as in {1: 'bus', 2: 'car'}."
        )
    labels = list(options.values() if isinstance(options, Mapping) else options)
    if not 1 <= len(labels) <= MAX_OPTION_COUNT or len(set(labels)) < len(labels):
        raise ChoiceDataError(
            t"{Argument('options')} needs 1 to {MAX_OPTION_COUNT:,} labels, none repeated, but "
            t"has {len(labels):,}: {format_values(labels)}."
        )
    return labels


def _resolve_option_columns(
    columns: OptionColumns, labels: list[Any], frame: pd.DataFrame
) -> dict[int, str]:
    if not isinstance(columns, Mapping):
        if isinstance(columns, str) or len(columns) != len(labels):
            raise ChoiceDataError(
                t"Expected a column, or {PythonOnly('None', 'a blank')}, for each of the "
                t"{len(labels)} options, but got {columns!r}. List them in the options' order.",
                PythonOnly("You can also map option to column."),
            )
        columns = {x: name for x, name in zip(labels, columns, strict=True) if name is not None}
    indices = tables.require_label_indices(columns, labels, "There is no option").tolist()
    pairs = zip(indices, columns.values(), strict=True)
    return {i: tables.resolve_column_name(frame, name) for i, name in pairs if name is not None}


def find_attribute_columns(
    columns: Sequence[Any], labels: list[Any], options: OptionLabels
) -> AttributeColumns:
    """Group columns named like `cost.car`, `CAR_CO` or `pf1` by attribute."""
    sources = _match_affixes(columns, labels)
    if isinstance(options, Mapping) and all(len(x) == 1 for x in sources.values()):
        return _match_affixes(columns, list(options)) or sources  # The names may use the codes.
    return sources


def _match_affixes(columns: Sequence[Any], labels: list[Any]) -> AttributeColumns:
    """Parse each column name as an attribute with an option label as prefix or suffix."""
    affixes = {tables.normalize_label(label): index for index, label in enumerate(labels)}
    patterns = {affix: _compile_affix_pattern(affix) for affix in affixes}
    options_by_attribute: dict[str, set[str]] = {}
    parses: dict[str, list[tuple[str, str]]] = {}
    for column in columns:
        text = str(column).strip()
        for affix, pattern in patterns.items():
            if affix.casefold() in text.casefold() and (match := pattern.fullmatch(text)):
                name = next(part for part in match.groups() if part)
                options_by_attribute.setdefault(name, set()).add(affix)
                parses.setdefault(column, []).append((name, affix))
    sources: AttributeColumns = {}
    for column, candidates in parses.items():
        # `cost_red_bus` is not the `cost_red` of a bus: prefer the attribute with more options.
        name, affix = max(candidates, key=lambda x: (len(options_by_attribute[x[0]]), len(x[1])))
        name = next((known for known in sources if known.casefold() == name.casefold()), name)
        if (other := sources.setdefault(name, {}).setdefault(affixes[affix], column)) != column:
            cause = f"Columns {other!r} and {column!r} both give {name!r} for the same option."
            raise ChoiceDataError(cause, "Drop one.", _ATTRIBUTES_REMEDY)
    return sources


def _compile_affix_pattern(affix: str) -> re.Pattern[str]:
    any_case = f"(?i:{re.escape(affix)})"
    forms = [f"(.+?){_SEPARATOR}{any_case}", f"{any_case}{_SEPARATOR}(.+)"]
    if affix.isdigit():
        forms.append(f"(.+){affix}")
    elif affix:  # camelCase, as in `costCar`.
        forms.append(f"(.*[a-z0-9]){re.escape(affix[0].upper())}(?i:{re.escape(affix[1:])})")
    return re.compile("|".join(forms))


def _check_availability_columns(
    name: str, outside: Any, sources: AttributeColumns, labels: list[Any]
) -> None:
    """Require a column for every option, since a misspelt one would be silently ignored."""
    if name not in sources:
        raise ChoiceDataError(
            t"{Argument('available', name)} matches no set of columns such as '{name}_{labels[0]}'"
            t". {format_suggestion(name, sources)} You can also map each option to its column."
        )
    covered = {*sources[name], *find_label_indices([outside], labels)}
    if missing := [label for index, label in enumerate(labels) if index not in covered]:
        example = Argument("available", {labels[i]: x for i, x in list(sources[name].items())[:2]})
        raise ChoiceDataError(
            t"There is no {name!r} column for {format_values(missing)}. Map each option to its "
            t"column, as in {example}; an omitted option is always available."
        )


def _resolve_fill_values(fill: Any, sources: AttributeColumns) -> dict[Any, Any]:
    if not isinstance(fill, Mapping):
        return dict.fromkeys(sources, fill)
    indices = tables.require_label_indices(fill, sources, "There is no attribute to fill named")
    return {list(sources)[i]: value for i, value in zip(indices, fill.values(), strict=True)}


def _interleave_columns(
    frame: pd.DataFrame, columns: dict[int, str], option_count: int, fill: Any
) -> pd.Series:
    """Stack one attribute's columns so that each task's options are adjacent."""
    blocks = [frame[column] for column in columns.values()]
    block_of_option = np.full(option_count, len(blocks))
    block_of_option[list(columns)] = np.arange(len(blocks))
    if len(blocks) < option_count and fill is not None:
        blocks.append(pd.Series(fill, index=frame.index))
    rows = (np.arange(len(frame))[:, None] + len(frame) * block_of_option).ravel()
    # Without `fill`, an option that has no column indexes past the end, which gives NaN.
    return pd.concat(blocks, ignore_index=True).reindex(rows).reset_index(drop=True)


def _parse_chosen_indices(
    frame: pd.DataFrame, roles: ColumnRoles, options: OptionLabels, labels: list[Any]
) -> Ints:
    """Return each task's chosen index in `labels`. An index out of range means none of them."""
    codes, values = tables.factorize_column(frame[roles.choice])
    is_implicit = roles.outside is not None and find_label_indices([roles.outside], labels)[0] < 0
    outside = [roles.outside] if is_implicit else []
    indices = find_label_indices(values, [*labels, *outside])
    if isinstance(options, Mapping):
        by_code = find_label_indices(values, [*options, *outside])
        indices = by_code if (by_code >= 0).sum() >= (indices >= 0).sum() else indices
    elif (indices < 0).any():
        indices = _parse_positions(values, indices, roles, labels, is_implicit)
    if (indices < 0).any():
        tasks = describe_tasks(frame, roles, np.flatnonzero(np.append(indices < 0, False)[codes]))
        raise ChoiceDataError(
            f"Column {roles.choice!r} holds {format_values(values[indices < 0])}, which is none "
            f"of the options ({format_values(options)}), in {tasks}.\n",
            _format_mapping_remedy(labels),
            OUTSIDE_REMEDY,
            "If it means no response, remove those rows.",
        )
    if (indices == len(labels)).any() and (codes < 0).any():
        tasks = describe_tasks(frame, roles, np.flatnonzero(codes < 0))
        cause = f"Column {roles.choice!r} is blank in {tasks}, though it names {roles.outside!r}"
        raise ChoiceDataError(f"{cause} elsewhere.\n", SKIPPED_TASK_REMEDY)
    return np.append(indices, -1)[codes]


def _parse_positions(
    values: pd.Index, indices: Ints, roles: ColumnRoles, labels: list[Any], has_outside: bool
) -> Ints:
    """Interpret choice values as 0-based or 1-based positions, if only one convention fits.

    `indices` is the interpretation as labels, which is returned if positions are implausible.
    """
    count = len(labels)
    is_outside, numbers = indices == count, tables.parse_numbers(values.to_series())
    if not (is_outside | (numbers == np.round(numbers))).all():
        return indices
    # If some values are option labels, the others are more likely typos than positions.
    if ((indices >= 0) & ~is_outside).any() and labels != list(range(count)):
        return indices
    conventions = {"from 0": [*range(count)], "from 1": [*range(1, count + 1)]}
    if has_outside and not is_outside.any():
        conventions = {
            "from 0, with none last": [*range(count + 1)],
            "from 1, with none last": [*range(1, count + 2)],
            "from 1, with 0 for none": [*range(1, count + 1), 0],
        }
    parses = [
        np.where(is_outside, count, find_label_indices(numbers, x)) for x in conventions.values()
    ]
    valid = {tuple(x): name for name, x in zip(conventions, parses, strict=True) if x.min() >= 0}
    if len(valid) > 1:
        raise ChoiceDataError(
            t"Column {roles.choice!r} holds {format_values(sorted(values, key=str))}, which could "
            t"count the options {' or '.join(valid.values())}.\n{_format_mapping_remedy(labels)}"
        )
    return np.array(next(iter(valid))) if valid else parses[1]  # 1-based, for the error message.


def _format_mapping_remedy(labels: list[Any]) -> Message:
    example = Argument("options", dict(enumerate(labels[:3], start=1)))
    return Message(t"Map each code to its option, as in {example}.")
