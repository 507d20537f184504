"""The option declarations that the commands share, and parsers for their values.

Each option is named after the Python argument that it sets, so `Argument` renders for both.
"""

import csv
from collections.abc import Callable, Iterable
from dataclasses import fields, is_dataclass
from functools import partial, wraps
from inspect import Parameter, Signature, signature
from typing import Annotated, Any

from typer import Option

from bayes_gpua.cli.console import format_flag
from bayes_gpua.errors import BayesGpuaError, ChoiceDataError

type OptionValues = dict[str, Any]

# One option factory per panel of `--help`.
Column = partial(Option, metavar="COLUMN", rich_help_panel="Columns")
Wide = partial(Option, metavar="LIST", rich_help_panel="Wide format (one row per task)")
Design = partial(Option, metavar="LIST", rich_help_panel="Conjoint design and responses")
Fitting = partial(Option, metavar="N", rich_help_panel="Fitting")
Dialect = partial(Option, rich_help_panel="File dialect (detected by default)")

Formula = Annotated[str | None, Option(help='The attributes: "price + C(brand)".')]
Options = Annotated[str | None, Wide(help='The options: "bus,car", or with codes, "1=bus,2=car".')]
Attributes = Annotated[
    list[str] | None,
    Wide(metavar="NAME=LIST", help='Each option\'s column: "cost=fare,fuel". Repeatable.'),
]
Fill = Annotated[
    float | None, Wide(metavar="NUMBER", help="The value where an option has no attribute column.")
]
Sheet = Annotated[str | None, Dialect(metavar="NAME", help="The workbook's sheet.")]
Encoding = Annotated[str | None, Dialect(metavar="NAME", help="The text encoding, such as cp1250.")]
Separator = Annotated[str | None, Dialect(metavar="CHAR", help="The field delimiter.")]
Decimal = Annotated[str | None, Dialect(metavar="CHAR", help='The decimal mark, "." or ",".')]
HeaderRow = Annotated[int | None, Dialect(metavar="N", min=1, help="The header's row, from 1.")]
Text = Annotated[str | None, Dialect(metavar="LIST", help="Columns to read as text.")]
Price = Annotated[
    str | None, Option(metavar="COLUMN", help="The price attribute. By default, price or cost.")
]
Level = Annotated[float, Option(metavar="P", help="The probability mass of each interval.")]
Overwrite = Annotated[
    bool, Option("--overwrite", metavar="", help="Replace existing output files.")
]


def expand_option_groups(command: Callable[..., None]) -> Callable[..., None]:
    """Show Typer each field of a dataclass parameter as an option of its own."""
    parameters, groups = list[Parameter](), dict[str, Any]()
    for parameter in signature(command).parameters.values():
        is_group = is_dataclass(parameter.annotation)
        groups |= {parameter.name: parameter.annotation} if is_group else {}
        parameters += (
            signature(parameter.annotation).parameters.values() if is_group else [parameter]
        )

    @wraps(command)
    def run_command(**values: Any) -> None:
        for name, group in groups.items():
            values[name] = group(**{x.name: values.pop(x.name) for x in fields(group)})
        command(**values)

    expanded = Signature([x.replace(kind=x.KEYWORD_ONLY) for x in parameters])
    run_command.__signature__ = expanded  # type: ignore[attr-defined]
    return run_command


def parse_list(text: str | None) -> list[str]:
    """Split on commas. An item that contains a comma must be in double quotes."""
    return [item.strip() for item in next(csv.reader([text or ""], skipinitialspace=True))]


def parse_mapping(items: Iterable[str], source: str) -> dict[str, str]:
    """Parse `key=value` items. `source` identifies them in the error message."""
    mapping: dict[str, str] = {}
    for item in items:
        key, separator, value = (part.strip() for part in item.partition("="))
        if not (key and separator) or key in mapping:
            raise ChoiceDataError(
                f"Cannot parse {item!r} in {source}. Write NAME=VALUE, and use each name once."
            )
        mapping[key] = value
    return mapping


def parse_list_or_mapping(text: str) -> list[str] | dict[str, str]:
    """Parse `a,b` as a list, and `1=a,2=b` as a mapping."""
    items = parse_list(text)
    return parse_mapping(items, text) if all("=" in item[1:] for item in items) else items


def parse_column_or_mapping(text: str | None) -> str | dict[str, str] | None:
    """Parse one column name, or one per option as in `bus=has_stop,car=has_car`."""
    return parse_mapping(parse_list(text), text) if text and "=" in text else text


def parse_wide_layout(
    options: str, attributes: list[str] | None, fill: float | None
) -> OptionValues:
    """Return the arguments of `ChoiceData.from_wide` that assign columns to options."""
    lists = parse_mapping(attributes or [], "--attributes")
    columns = {name: [x or None for x in parse_list(text)] for name, text in lists.items()}
    return {"options": parse_list_or_mapping(options), "attributes": columns, "fill": fill}


def reject_options(values: OptionValues, reason: str) -> None:
    """Raise if any of `values` is set, since it would be silently ignored."""
    for name, value in values.items():
        if value is not None:
            raise BayesGpuaError(f"{format_flag(name)} {reason}.")
