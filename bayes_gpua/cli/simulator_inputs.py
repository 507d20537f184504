"""Input for `bayes-gpua simulator`: the products, costs and segments."""

import warnings
from pathlib import Path
from typing import Any

import pandas as pd

from bayes_gpua.cli import options as opt
from bayes_gpua.cli.shares import read_scenarios
from bayes_gpua.errors import ChoiceDataError, DataWarning
from bayes_gpua.io import tables
from bayes_gpua.postestimation.simulator.training_summary import TrainingSummary
from bayes_gpua.report.defaults import select_products
from bayes_gpua.results.fit import Fit


def read_products(fit: Fit, path: Path | None, dialect: opt.OptionValues) -> pd.DataFrame:
    """Read the base case. Its labels are in the option column, or in "product" or "name"."""
    if path is None:
        return select_products(fit)
    training = TrainingSummary.from_fit(fit)
    option = training.data.roles.option
    table = read_scenarios(fit, path, [], dialect)
    table = tables.match_column_names(table, [option, *training.attributes, "product", "name"])
    names = [x for x in ("product", "name") if x in table and x not in training.attributes]
    labels = table[names[0]] if names else [f"Product {x + 1}" for x in range(len(table))]
    return table if option in table else table.assign(**{option: labels})


def find_rivals(fit: Fit, products: pd.DataFrame, names: list[str]) -> list[Any]:
    labels = products[fit.data.roles.option].drop_duplicates()
    prefix = "In --rivals, there is no product"
    return labels.take(tables.require_label_indices(names, labels, prefix)).tolist()


def parse_costs(items: list[str] | None) -> dict[str, Any] | None:
    def parse_number(text: str) -> float:
        try:
            return float(text)
        except ValueError:
            raise ChoiceDataError(f"In --costs, {text!r} is not a number such as 2.5.") from None

    costs: dict[str, Any] = {}
    for name, text in opt.parse_mapping(items or [], "--costs").items():
        by_level = opt.parse_mapping(opt.parse_list(text), "--costs") if "=" in text else {}
        costs[name] = {k: parse_number(x) for k, x in by_level.items()} or parse_number(text)
    return costs or None


def read_segments(fit: Fit, path: Path, dialect: opt.OptionValues) -> dict[str, list[Any]]:
    """Read the person column and "segment", or the only other column. A blank is no segment."""
    if (persons := fit.data.persons) is None:
        raise ChoiceDataError("--segment-file lists persons. Refit with --person.")
    name = fit.data.roles.person
    table = tables.match_column_names(read_scenarios(fit, path, [], dialect), [name, "segment"])
    table = tables.require_columns(
        table if name in table else table.rename(columns={"person": name}), [name]
    )
    others = table.columns.drop(name)
    column = tables.resolve_column_name(table, others[0] if len(others) == 1 else "segment")
    indices = tables.find_label_indices(table[name], persons)
    if (is_unknown := indices < 0).any():
        ids = tables.format_values(table[name][is_unknown])
        if is_unknown.all():
            raise ChoiceDataError(f"No person of {path} is in the fit: {ids}. Check its {name!r}.")
        warnings.warn(f"Ignored persons who are not in the fit: {ids}.", DataWarning, stacklevel=1)
    groups = pd.Series(indices, table[column])[~is_unknown].groupby(level=0)
    if not groups.ngroups:
        raise ChoiceDataError(f"The column {column!r} of {path} is blank. Name the segments in it.")
    return {tables.normalize_label(label): persons[x].tolist() for label, x in groups}
