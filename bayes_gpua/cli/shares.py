"""Input and output for `bayes-gpua predict`: read scenarios, and format the predicted shares."""

import sys
import warnings
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from rich.table import Column, Table

from bayes_gpua.cli.console import stdout
from bayes_gpua.cli.layouts import index_rows_from_one
from bayes_gpua.cli.options import OptionValues
from bayes_gpua.data.choice.choice_data import ChoiceData
from bayes_gpua.data.choice.wide_format import AttributeColumns, find_attribute_columns
from bayes_gpua.errors import ChoiceDataError, DataWarning, FitWarning, escape_control_characters
from bayes_gpua.io.table_reader import read_table
from bayes_gpua.io.table_writer import format_csv
from bayes_gpua.io.tables import find_label_indices, match_column_names, require_columns
from bayes_gpua.messages import format_for_cli
from bayes_gpua.models.likelihood.ranking.items import ItemIndex
from bayes_gpua.postestimation.simulator.extrapolation import detect_extrapolation
from bayes_gpua.postestimation.simulator.training_summary import TrainingSummary
from bayes_gpua.results.fit import Fit

_VALUE_COLUMNS = ["probability", "lower", "upper"]
_MAX_TABLE_ROWS = 2000


def read_scenarios(fit: Fit, path: Path, text: list[str], dialect: OptionValues) -> pd.DataFrame:
    """Read a table, keeping as text each column that was text in training, such as "07"."""
    table = read_table(path, text=text, **dialect)
    text_columns = [name for name, x in fit.data.frame.items() if pd.api.types.is_string_dtype(x)]
    for name, by_option in _find_wide_columns(fit, table).items():
        text_columns += by_option.values() if _has_label(text_columns, name) else []
    numeric_columns = table.select_dtypes(["number", "bool"]).columns
    if mistyped := [name for name in numeric_columns if _has_label(text_columns, name)]:
        # The first read has emitted the warnings.
        with warnings.catch_warnings(action="ignore", category=DataWarning):
            return read_table(path, text=[*text, *mistyped], **dialect)
    return table


def convert_wide_to_long(fit: Fit, table: pd.DataFrame, layout: OptionValues) -> pd.DataFrame:
    """Reshape `table` to one row per option, with the training data's column names."""
    roles, options = fit.data.roles, layout["options"]
    table = match_column_names(table, roles.columns).drop(columns=[roles.choice], errors="ignore")
    ids = {"task": roles.task, "person": roles.person}
    layout = layout | {role: column for role, column in ids.items() if column in table.columns}
    if layout["available"] is None and roles.available is not None:
        labels = list(options.values() if isinstance(options, dict) else options)
        if _has_label(find_attribute_columns(list(table), labels, options), roles.available):
            layout["available"] = roles.available
        else:
            message = "Every option is assumed to be available. If some are not, pass --available."
            warnings.warn(message, DataWarning, stacklevel=1)
    data = ChoiceData.from_wide(index_rows_from_one(table), option=roles.option, **layout)
    return data.to_frame().rename(columns={data.roles.task: roles.task})


def build_scenarios(fit: Fit, table: pd.DataFrame) -> ChoiceData:
    if isinstance(fit.state, ItemIndex):
        # Without the item column, row numbers could be mistaken for integer item labels.
        return fit.read(require_columns(table, [fit.data.roles.option]), choices=False)
    missing = [name for name in fit.state.variables if not _has_label(table.columns, name)]
    if missing and (find_label_indices(missing, _find_wide_columns(fit, table)) >= 0).any():
        raise ChoiceDataError(
            "The scenarios have one row per task. Name their options, as in "
            f'--options "{",".join(map(str, _get_training_options(fit)[:10]))}".'
        )
    return fit.read(index_rows_from_one(table), choices=False)


def emit_prediction_warnings(fit: Fit, data: ChoiceData, fit_flags: Mapping[str, str]) -> None:
    """Warn of the fit's notes, whose remedies use `fit_flags`, and of extrapolation in `data`."""
    for note in fit.notes:
        warnings.warn(format_for_cli(note.text, fit_flags), FitWarning, stacklevel=1)
    if isinstance(fit.state, ItemIndex):
        return
    flags = detect_extrapolation(TrainingSummary.from_fit(fit), data, np.ones(1))
    if flags.is_extrapolated.any():
        tasks = data.describe_rows(flags.is_extrapolated[data.task_of_row])
        message = f"Extrapolation, so the intervals understate the uncertainty: {tasks}, where "
        warnings.warn(f"{message}{'; '.join(flags.get_reasons())}.", FitWarning, stacklevel=1)


def print_shares(shares: pd.DataFrame, level: float) -> None:
    """Print a table on a terminal, and CSV in a pipe or if there are too many rows."""
    labels = shares.drop(columns=_VALUE_COLUMNS).map(_escape_text_label)
    if not sys.stdout.isatty() or len(shares) > _MAX_TABLE_ROWS:
        sys.stdout.write(format_csv(shares.assign(**labels)))
        return
    values = [Column(name, justify="right") for name in ("share", f"{100 * level:g}% interval")]
    table = Table(*[Column(name, overflow="fold") for name in labels.columns], *values)
    for names, row in zip(labels.to_numpy(), shares.itertuples(), strict=True):
        interval = f"{row.lower:.1%} to {row.upper:.1%}"
        table.add_row(*map(str, names), f"{row.probability:.1%}", interval)
    stdout.print(table)


def _has_label(labels: Iterable[Any], label: Any) -> bool:
    return bool(find_label_indices([label], labels)[0] >= 0)


def _get_training_options(fit: Fit) -> list[Any]:
    data = fit.read(None, choices=False)
    return [label for label in data.options if label != data.roles.outside]


def _find_wide_columns(fit: Fit, table: pd.DataFrame) -> AttributeColumns:
    """Find the columns named after a training option. A table with an option column has none."""
    if _has_label(table.columns, fit.data.roles.option):
        return {}
    options = _get_training_options(fit)
    return find_attribute_columns(list(table), options, options)


def _escape_text_label(label: Any) -> Any:
    return escape_control_characters(label) if isinstance(label, str) else label
