"""The base class of tabular results, and helpers that build their tables."""

from dataclasses import dataclass
from html import escape
from typing import Any

import pandas as pd

from bayes_gpua.arrays import Floats
from bayes_gpua.errors import escape_control_characters, escape_multiline_text
from bayes_gpua.results.estimate import Estimate, compute_interval
from bayes_gpua.text_formatting import wrap_notebook_html, wrap_with_hanging_indent

_TABLE_FORMAT: dict[str, Any] = {
    "max_rows": 30,
    "float_format": lambda x: f"{x:,.0f}" if 1e4 <= abs(x) < 1e12 else f"{x:.4g}",
    "na_rep": "",
}


@dataclass(frozen=True, eq=False, repr=False)
class Answer:
    """A table of estimates and intervals, with its assumptions and extrapolation warnings.

    Attributes:
        question: A description of the estimated quantity.
        table: The estimates and intervals.
        level: The probability that each interval covers.
        unfamiliar: The ways in which the scenarios extrapolate from the training data, if any.
        notes: Assumptions and approximations.
    """

    question: str
    table: pd.DataFrame
    level: float
    unfamiliar: tuple[str, ...] = ()
    notes: tuple[str, ...] = ()

    def __repr__(self) -> str:
        table = self._build_display_table()
        table = table.rename(index=escape_control_characters, columns=escape_control_characters)
        header, footer = (
            "\n".join(wrap_with_hanging_indent(escape_control_characters(line)) for line in lines)
            for lines in self._format_header_and_footer()
        )
        body = escape_multiline_text(table.to_string(**_TABLE_FORMAT))  # Cells and axis names.
        return "\n\n".join(filter(None, [header, body, footer]))

    def _repr_html_(self) -> str:
        header, footer = (
            "".join(f"<p>{escape(line)}</p>" for line in lines)
            for lines in self._format_header_and_footer()
        )
        body = self._build_display_table().to_html(**_TABLE_FORMAT)
        return wrap_notebook_html(f"{header}{body}{footer}")

    def _format_findings(self) -> list[str]:
        """Return the sentences to display above the table."""
        return []

    def _build_display_table(self) -> pd.DataFrame:
        return self.table

    def _format_header_and_footer(self) -> tuple[list[str], list[str]]:
        header = [f"{self.question}, with {self.level:.0%} intervals.", *self._format_findings()]
        return header, [*self.notes, *format_extrapolation_lines(self.unfamiliar)]


def format_extrapolation_lines(reasons: tuple[str, ...]) -> list[str]:
    return [f"Unlike the training data: {'; '.join(reasons)}."] if reasons else []


def format_estimate(value: Estimate) -> str:
    return f"{value.estimate:.4g} ({value.lower:.4g} to {value.upper:.4g})"


def build_interval_columns(
    name: str, estimate: Floats, draws: Floats, level: float
) -> dict[str, Floats]:
    """Build the columns `name, name_lower, name_upper`, or `estimate, lower, upper`."""
    prefix = "" if name == "estimate" else f"{name}_"
    lower, upper = compute_interval(draws, level)
    return {name: estimate, f"{prefix}lower": lower, f"{prefix}upper": upper}


def remove_rounding_error(values: Floats) -> Floats:
    """Round to 12 decimals, so that an effect that is zero in theory has no definite sign."""
    return values.round(12) + 0.0
