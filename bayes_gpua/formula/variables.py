"""Read a table's columns as numbers or as categorical levels, and diagnose invalid columns."""

import math
import re
import unicodedata
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from decimal import Decimal
from numbers import Real
from typing import Any, Self

import numpy as np
import pandas as pd
from pandas.api.types import is_numeric_dtype

from bayes_gpua.arrays import Bools, Floats, Ints
from bayes_gpua.errors import FormulaError, format_suggestion, format_truncated_list
from bayes_gpua.messages import Argument, Message, PythonOnly

# Formats a row mask for an error message, as in "2 tasks (task = 4, 9)".
type RowFormatter = Callable[[Bools], str]
type Level = str | int | float | bool

MAX_UNDECLARED_LEVELS = 100

_CURRENCY = r"(?:usd|eur|gbp|chf|jpy|cny|inr|cad|aud|sek|nok|dkk|kr|fr|rs|zł|us|r|euros?|dollars?)"
_AMOUNT = re.compile(
    rf"[-+−(]?(?:{_CURRENCY}\.?)?[-+−]?[.,]?\d[\d.,'’]*(?:e[-+]?\d+)?(?:%|-|{_CURRENCY})?\)?"
)


@dataclass(frozen=True)
class FactorizedColumn:
    """A column's distinct `levels`, and in `codes` each row's index into them (-1 if missing)."""

    codes: Ints
    levels: list[Level]

    @classmethod
    def from_values(cls, values: pd.Series | Floats) -> Self:
        codes, uniques = pd.factorize(values)
        return cls(codes, [x if type(x) is str else _normalize_level(x) for x in uniques.tolist()])

    def match_levels(self, levels: Iterable[Level]) -> Bools:
        """Return the mask of the rows whose level is in `levels`."""
        selected = set(levels)
        return np.array([level in selected for level in self.levels], dtype=bool)[self.codes]

    def recode_levels(self, levels: Iterable[Level]) -> Ints:
        """Return each row's index into `levels`, or -1."""
        indices = {level: index for index, level in enumerate(levels)}
        return np.array([indices.get(level, -1) for level in self.levels], np.int64)[self.codes]


class VariableTable:
    """The columns of a frame that one formula reads."""

    def __init__(self, frame: pd.DataFrame, names: Iterable[str], describe_rows: RowFormatter):
        self.row_count, self.describe_rows = len(frame), describe_rows
        keys = {str(key): key for key in frame.columns.tolist()}
        self._columns: dict[str, pd.Series] = {}
        for name in names:
            if name not in keys:
                raise FormulaError(
                    f"The formula reads {name!r}, which is not a column of the table. "
                    + format_suggestion(name, keys)
                )
            self._columns[name] = frame[keys[name]]
            if self._columns[name].ndim > 1:
                raise FormulaError(f"The table has several columns named {name!r}. Rename them.")

    def is_numeric(self, name: str) -> bool:
        """Return whether a column's values, or a Categorical's categories, are real numbers."""
        values = self._columns[name]
        if isinstance(values.dtype, pd.CategoricalDtype):
            values = values.cat.categories
        if values.dtype == object:
            value_types = set(map(type, values.dropna().tolist()))
            return all(issubclass(x, Real | Decimal | np.bool_) for x in value_types)
        return values.dtype.kind == "b" or (is_numeric_dtype(values) and values.dtype.kind != "c")

    def read_numbers(self, name: str) -> Floats:
        if not self.is_numeric(name) and (column := self.read_levels(name)).levels:
            raise FormulaError(self._describe_non_numeric(name, column))
        values = self._columns[name].to_numpy(dtype=np.float64, na_value=np.nan)
        if not np.isfinite(values).all():
            self._reject_blanks(name, np.isnan(values))
            raise FormulaError(
                f"Column {name!r} is infinite in {self.describe_rows(np.isinf(values))}. "
                "Correct these values, or mark those options unavailable."
            )
        return values

    def read_levels(self, name: str) -> FactorizedColumn:
        try:
            column = FactorizedColumn.from_values(self._columns[name])
        except TypeError, NotImplementedError:
            raise FormulaError(
                f"Column {name!r} holds lists or other containers. Give each row one value."
            ) from None
        self._reject_blanks(name, column.codes < 0)
        if empty := [level for level in column.levels if not str(level).strip()]:
            self._reject_blanks(name, column.match_levels(empty))
        return column

    def get_categories(self, name: str) -> list[Level] | None:
        """Return a pandas Categorical's categories in order, or None for any other dtype."""
        if isinstance(dtype := self._columns[name].dtype, pd.CategoricalDtype):
            return [_normalize_level(value) for value in dtype.categories.tolist()]
        return None

    def check_undeclared_factor(self, name: str, column: FactorizedColumn) -> None:
        """Reject a column outside `C()` that appears to hold dates, amounts or identifiers."""
        if self.is_numeric(name):  # A Categorical of numbers.
            return
        declaration = f"C({quote_variable(name)})"
        if self._columns[name].dtype.kind in "mM":
            raise FormulaError(
                f"Column {name!r} holds dates or durations. Convert it to a number, such as "
                f"days or minutes, or write {declaration} to make each value a level."
            )
        # A sample suffices, and keeps the check fast for a column of identifiers.
        sample = column.levels[: 10 * MAX_UNDECLARED_LEVELS]
        amounts = [level for level in sample if _is_amount(level)]
        if amounts and max(len(amounts) / len(sample), column.match_levels(amounts).mean()) >= 0.5:
            problem = self._describe_non_numeric(name, column)
            raise FormulaError(t"{problem} If its values are labels, write {declaration}.")
        if len(column.levels) > MAX_UNDECLARED_LEVELS:
            raise FormulaError(
                f"Column {name!r} holds {len(column.levels):,} different labels, such as "
                f"{format_levels(column.levels[:3])}, so it may be an identifier. Remove it, or "
                f"write {declaration} to give each label a coefficient."
            )

    def _describe_non_numeric(self, name: str, column: FactorizedColumn) -> str:
        numbers = pd.to_numeric(pd.Series(column.levels, dtype=object), errors="coerce")
        invalid = [column.levels[index] for index in np.flatnonzero(numbers.isna())]
        if not invalid:
            return Message(
                f"Column {name!r} holds numbers stored as text, such as "
                f"{format_levels(column.levels[:3])}.",
                PythonOnly("Convert it with pd.to_numeric.", "Store them as numbers."),
            )
        return Message(
            f"Column {name!r} should hold numbers but has text: {format_levels(invalid)} in "
            f"{self.describe_rows(column.match_levels(invalid))}. Correct these values, with no "
            "currency signs or thousands separators.",
            PythonOnly("Then convert it with pd.to_numeric."),
        )

    def _reject_blanks(self, name: str, is_blank: Bools) -> None:
        if is_blank.any():
            raise FormulaError(
                f"Column {name!r} is blank in {self.describe_rows(is_blank)}. Fill it in, mark "
                "those options unavailable, or remove those tasks.",
                t'If those rows mean "none", pass their option label as {Argument("outside")}.',
            )


def format_levels(levels: Iterable[object]) -> str:
    return format_truncated_list(repr(level)[:60] for level in levels)


def quote_variable(name: str) -> str:
    """Return a column name as a formula must write it, with backticks where needed."""
    return name if re.fullmatch(r"[^\W\d][\w.]*", name) else f"`{name}`"


def _is_amount(level: Level) -> bool:
    """Return whether text is a formatted number, ignoring currency symbols and spaces."""
    characters = (x for x in str(level).lower() if unicodedata.category(x) not in ("Sc", "Zs"))
    return bool(_AMOUNT.fullmatch("".join(characters).strip()))


def _normalize_level(value: Any) -> Level:
    """Convert a level to a JSON value: 2.0 becomes 2, and dates or intervals become strings."""
    if isinstance(value, np.number | np.bool_):
        value = value.item()
    if isinstance(value, float) and math.isfinite(value):
        return int(value) if value.is_integer() else value
    return value if type(value) in (bool, int) else str(value)
