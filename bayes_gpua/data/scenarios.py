"""Adapt new tables to the column names and roles of the training data."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import pandas as pd

from bayes_gpua.data.column_roles import ColumnRoles
from bayes_gpua.io.tables import TableLike, convert_to_frame, match_column_names, require_columns


def adapt_scenario_table(
    table: TableLike, training_columns: pd.Index, roles: ColumnRoles, keep_choices: bool
) -> tuple[pd.DataFrame, ColumnRoles]:
    """Add any missing task or option column, and drop the other roles that have no column."""
    table = convert_to_frame(table)
    frame = require_columns(table, [name for name in roles.columns if name in table.index.names])
    frame = match_column_names(frame, training_columns)
    # Predictions name these columns by their role, so a scenario table may do so too.
    for alias, name in (("task", roles.task), ("option", roles.option), ("person", roles.person)):
        if name is not None and name not in frame.columns and alias not in training_columns:
            frame = frame.rename(columns={alias: name})
    responses = [name for name in (roles.choice, roles.count) if name in frame.columns]
    if roles.choice is not None and roles.choice not in responses:
        keep_choices = False  # The count column alone would not identify the chosen option.
    frame = frame.drop(columns=[x for x in responses if not keep_choices or frame[x].isna().all()])
    if roles.task not in frame.columns:
        frame[roles.task] = frame.index.get_level_values(0) if frame.index.nlevels > 1 else 0
    frame = number_options(frame, roles if roles.person in frame else replace(roles, person=None))
    if roles.option not in frame.columns:
        if isinstance(frame.index, pd.RangeIndex) and frame[roles.task].nunique() > 1:
            frame[roles.option] = frame.groupby(roles.task, dropna=False).cumcount()
        else:
            frame[roles.option] = frame.index.get_level_values(-1)
    absent: dict[str, Any] = {r: None for r, x in roles.column_by_role.items() if x not in frame}
    return frame.set_axis(table.index), replace(roles, **absent)


def convert_option_mapping(table: Any, training_columns: pd.Index, option_column: str) -> Any:
    """Convert `{label: {attribute: value}}` to a table. Anything else is returned unchanged."""
    if not is_option_mapping(table, training_columns):
        return table
    return pd.DataFrame(list(table.values())).assign(**{option_column: list(table)})


def is_option_mapping(table: Any, training_columns: pd.Index) -> bool:
    """Distinguish `{label: {attribute: value}}` from `{column: {index: value}}`."""
    if not is_nested_mapping(table):
        return False
    inner_keys = {key for values in table.values() for key in values}
    return set(table).isdisjoint(training_columns) or inner_keys <= set(training_columns)


def is_nested_mapping(value: Any) -> bool:
    return isinstance(value, Mapping) and all(isinstance(x, Mapping) for x in value.values())


def number_options(table: pd.DataFrame, roles: ColumnRoles) -> pd.DataFrame:
    """Add the option column that `roles.numbers_options` calls for, unless `table` has it."""
    if not roles.numbers_options or roles.option in table.columns:
        return table
    keys = list({roles.task, roles.person} - {None})
    tasks = require_columns(table, keys).reset_index(drop=True).groupby(keys, sort=False)
    return table.assign(**{roles.option: tasks.cumcount().to_numpy() + 1})


def match_attribute_names(training_columns: pd.Index, data: Any) -> Any:
    """Rename the attributes of a `ChoiceData` or `RankingData` to the training data's spelling."""
    frame = match_column_names(data.frame, dict.fromkeys([*data.roles.columns, *training_columns]))
    return data if frame.columns.equals(data.frame.columns) else replace(data, frame=frame)
