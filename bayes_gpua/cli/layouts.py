"""Build `ChoiceData` from the command's options, for each file layout."""

import warnings
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from bayes_gpua import errors
from bayes_gpua.cli import options as opt
from bayes_gpua.cli.console import format_flag
from bayes_gpua.cli.option_groups import DataOptions
from bayes_gpua.cli.options import OptionValues, parse_list
from bayes_gpua.data.choice.choice_data import ChoiceData
from bayes_gpua.data.choice.conjoint_embedded import find_fields
from bayes_gpua.data.choice.conjoint_layouts import find_single_csv_columns
from bayes_gpua.errors import ChoiceDataError, format_suggestion, format_truncated_list
from bayes_gpua.formula.parser import match_column_case, parse_formula
from bayes_gpua.formula.row_filter import evaluate_filter
from bayes_gpua.formula.variables import quote_variable
from bayes_gpua.io.table_reader import read_table
from bayes_gpua.io.tables import (
    find_label_indices,
    format_count,
    parse_numbers,
    require_label_indices,
    resolve_column_name,
)
from bayes_gpua.messages import format_for_cli

_PER_OPTION_ROLES = ("available", "phantom", "count")


def read_choices(file: Path, options: DataOptions) -> ChoiceData:
    dialect = options.get_values("encoding", "separator", "decimal")
    settings = options.get_values("sheet", "header_row") | dialect
    table = read_table(file, text=parse_list(options.text), **settings)
    table = index_rows_from_one(table) if options.options else table
    if options.where is not None:
        table = filter_rows(table, options.where)
    if options.design is not None:
        design = read_design(options.design, options.design_sheet, dialect)
        return build_conjoint_data(design, table, options.roles, options.survey)
    if options.options:
        return build_wide_data(table, options.roles, options.wide)
    return build_long_data(table, options.roles, options.survey)


def filter_rows(table: pd.DataFrame, condition: str) -> pd.DataFrame:
    """Keep the rows that satisfy `condition`. As in SQL, a blank in one of its columns fails it."""
    try:
        matched = match_column_case(table.columns, f"I({condition})")
        names = parse_formula(matched).variables
        is_blank = table.loc[:, table.columns.map(str).isin(names)].isna().any(axis=1)
        is_selected = evaluate_filter(matched[2:-1], table[~is_blank])
    except errors.FormulaError as error:
        raise errors.FormulaError(
            t"Cannot evaluate --where {condition!r}. {error}",
            "\nIt takes comparisons, as in --where \"CHOICE != 0 and region == 'north'\".",
        ) from None
    if not is_selected.any():
        raise ChoiceDataError(f"No row satisfies --where {condition!r}. Check its values.")
    if is_blank.any():
        rows, columns = format_count(int(is_blank.sum()), "row"), format_truncated_list(names)
        message = f"--where dropped {rows} with a blank in {columns}."
        warnings.warn(message, errors.DataWarning, stacklevel=1)
    return table[~is_blank][is_selected]


def build_long_data(table: pd.DataFrame, roles: OptionValues, survey: OptionValues) -> ChoiceData:
    """Read a long table or, if no option names its columns, a one-file conjoint survey."""
    is_unnamed = roles["task"] is None and roles["option"] is None
    if is_unnamed and (survey["keys"] or find_fields(table) or find_single_csv_columns(table)):
        return build_conjoint_data(table, None, roles, survey)
    opt.reject_options(survey, "needs --design")
    if roles["task"] is None:
        raise ChoiceDataError(
            "Specify the file's layout: --task and --option for one row per offered option, "
            "--options for one row per task, or --design for one row per respondent.\n"
            f"Its columns are {format_truncated_list(table.columns, 30)}."
        )
    return ChoiceData.from_long(table, **roles)


def build_wide_data(table: pd.DataFrame, roles: OptionValues, wide: OptionValues) -> ChoiceData:
    roles = roles | {role: opt.parse_column_or_mapping(roles[role]) for role in _PER_OPTION_ROLES}
    layout = opt.parse_wide_layout(**wide)
    return ChoiceData.from_wide(table, **layout, **roles)


def read_design(path: Path, sheet: str | None, dialect: OptionValues) -> pd.DataFrame:
    try:
        return read_table(path, sheet=sheet, **dialect)
    except ChoiceDataError as error:
        flags = {name: format_flag(name) for name in dialect} | {"sheet": "--design-sheet"}
        raise ChoiceDataError(format_for_cli(error, flags)) from None


def build_conjoint_data(
    design: pd.DataFrame, responses: pd.DataFrame | None, roles: OptionValues, survey: OptionValues
) -> ChoiceData:
    supported = {role: roles[role] for role in ("person", "weight", "outside")}
    unsupported = {role: column for role, column in roles.items() if role not in supported}
    opt.reject_options(unsupported, "cannot be combined with --design or a one-file survey")
    levels = opt.parse_mapping(survey["levels"] or [], "--levels")
    dual_response = parse_list(survey["dual_response"])
    return ChoiceData.from_design(
        design,
        responses,
        levels={name: parse_levels(text) for name, text in levels.items()},
        numeric=parse_list(survey["numeric"]),
        skipped=parse_list(survey["skipped"]),
        holdouts=survey["holdouts"] or "include",
        version=survey["version"],
        dual_response=opt.parse_mapping(dual_response, "--dual-response") or None,
        keys=parse_list(survey["keys"]) or None,
        choices=parse_list(survey["choices"]) or None,
        fixed=parse_list(survey["fixed"]) or None,
        **supported,
    )


def index_rows_from_one(table: pd.DataFrame) -> pd.DataFrame:
    """Replace an unnamed index, which becomes the task labels, by 1-based row numbers."""
    return table.set_axis(pd.RangeIndex(1, len(table) + 1)) if table.index.name is None else table


def build_missing_formula_error(data: ChoiceData) -> errors.FormulaError:
    """List the candidate columns. A guessed formula could include an id or leak the choice."""
    candidates = data.frame.drop(columns=data.roles.columns)
    varies_within_task = candidates.groupby(data.task_of_row).nunique().max() > 1
    columns = list(candidates.columns[varies_within_task]) or [data.roles.option]
    names = [quote_variable(str(name)) for name in columns]
    return errors.FormulaError(
        f'Name the attributes with --formula, as in --formula "{" + ".join(names[:2])}". '
        f"The columns that differ between a task's options are {format_truncated_list(names, 30)}."
    )


def require_price_column(price: str, formula: str, data: ChoiceData) -> None:
    """Reject a `--price` that the report would reject only after the fits."""
    require_label_indices(
        [price], parse_formula(formula).variables, "For --price, the formula has no"
    )
    values = data.frame[resolve_column_name(data.frame, price)][~data.is_outside]
    by_task = values.groupby(data.task_of_row[~data.is_outside])
    is_trait = by_task.nunique().max() < 2 <= by_task.size().max()
    if is_trait or np.isnan(parse_numbers(values)).any():
        raise errors.ModelError(f"--price {price} must hold a number that describes each option.")


def parse_effect(effect: str, data: ChoiceData) -> OptionValues:
    """Convert `--effect` to the `effect` argument of `analyze`."""
    names = parse_list(effect)
    if len(set(names)) != 3 or len(names) != 3:
        raise errors.ModelError(
            '--effect needs three different options: "target,competitor,added".'
        )
    indices = find_label_indices(names, data.options)
    for name, index in zip(names, indices, strict=True):
        if index < 0:
            suggestion = format_suggestion(name, data.options)
            raise errors.ModelError(f"There is no option {name!r}. {suggestion}")
    # An option's attributes can differ between tasks, so use the tasks that offer all three.
    offers_all = np.bincount(data.task_of_row, np.isin(data.option_of_row, indices)) == 3
    tasks = data.subset(offers_all) if offers_all.any() else None
    target, competitor, added = data.options[indices]
    return {"options": tasks, "target": target, "competitor": competitor, "added": added}


def parse_levels(text: str) -> list[Any] | dict[Any, Any]:
    """Parse an attribute's levels, as numbers if all of them are numeric."""
    levels = opt.parse_list_or_mapping(text)
    labels = pd.Series(levels, dtype=object)
    numbers = pd.to_numeric(labels, errors="coerce")
    values = numbers if numbers.notna().all() else labels
    return values.to_dict() if isinstance(levels, dict) else values.tolist()
