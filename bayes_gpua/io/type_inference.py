"""Infer whether text columns hold numbers, booleans or labels. Ambiguous numbers are errors."""

import re
import unicodedata
import warnings
from collections.abc import Collection

import numpy as np
import pandas as pd

from bayes_gpua.arrays import Floats
from bayes_gpua.errors import ChoiceDataError, DataWarning
from bayes_gpua.io.tables import factorize_column, format_values, require_label_indices
from bayes_gpua.messages import Argument, Message

# "None" is excluded, since it is a common option label.
MISSING_MARKERS = ["", "na", "n/a", "nan", "null", "#n/a", "#null!", "<na>", ".", "-", "–"]
MISSING_MARKERS += ["#div/0!", "#name?", "#num!", "#ref!", "#value!"]
CURRENCIES = "$£€¥₹"
MAX_LABEL_COUNT = 100  # A column with more unique values holds IDs or prose, and is not normalized.

# Full-width characters, which East Asian keyboards produce, and the Unicode minus sign.
_TO_ASCII = {code + 0xFEE0: code for code in range(0x21, 0x7F)} | {ord("−"): ord("-")}
_GROUP_SEPARATORS = "[ '’\u00a0\u202f]"
_TOTAL_LABEL = re.compile(r"((grand )?totals?|sum)\W*", re.I)


class TextColumn:
    """A factorized text column and its numeric interpretations.

    Attributes:
        codes: Each row's index into `texts`.
        texts: The unique cell texts.
        numbers: The values of `texts` under each decimal mark that parses all of them, with NaN
            for a missing-value marker.
    """

    def __init__(self, name: str, cells: pd.Series) -> None:
        self.name = name
        self.codes, self.texts = factorize_column(cells)
        is_missing = np.asarray(self.texts.str.lower().isin(MISSING_MARKERS))
        amounts = self.texts[~is_missing]
        if not amounts.str.isascii().all():
            amounts = amounts.str.translate(_TO_ASCII)
        amounts = _strip_currency(_normalize_negatives(amounts))
        self.numbers: dict[str, Floats] = {}
        # Leading zeros, or more digits than a float holds, indicate IDs.
        if not amounts.str.fullmatch(r"0\d+|\d{16,}").any():
            for mark, thousands in (".,", ",."):
                if (values := _parse_formatted_numbers(amounts, mark, thousands)) is not None:
                    self.numbers[mark] = np.full(len(self.texts), np.nan)
                    self.numbers[mark][~is_missing] = values
        self.has_numbers = bool(self.numbers) and not is_missing.all()
        self.missing_markers = self.texts[is_missing]


def infer_column_types(
    cells: dict[str, pd.Series], decimal: str | None, is_csv: bool, text: Collection[str]
) -> pd.DataFrame:
    """Convert text columns, except those in `text`. `is_csv`: the delimiter is "," or " "."""
    if decimal not in (None, ".", ","):
        raise ChoiceDataError(t'{Argument("decimal")} must be "." or ",", not {decimal!r}.')
    text = [text] if isinstance(text, str) else text
    text = {list(cells)[i] for i in require_label_indices(text, cells, "There is no column")}
    if _has_totals_row(cells):
        warnings.warn("The last row holds totals, and was dropped.", DataWarning, stacklevel=3)
        cells = {name: column.iloc[:-1] for name, column in cells.items()}
    columns = [TextColumn(name, cells[name]) for name in cells if name not in text]
    file_marks = {mark for column in columns if len(column.numbers) == 1 for mark in column.numbers}
    # Among labels "NA" may be North America. It is missing only if numeric columns use it too.
    markers = {""}.union(*(column.missing_markers for column in columns if column.has_numbers))
    typed = {name: cells[name].astype("str").mask(cells[name] == "") for name in text}
    for column in columns:
        mark = decimal or _infer_decimal_mark(column, file_marks, is_csv)
        if mark in column.numbers and (column.has_numbers or column.texts.isin(markers).all()):
            values = _downcast_integers(column.numbers[mark])
        else:
            values = _normalize_labels(column, markers)
        typed[column.name] = pd.Series(values.take(column.codes))
    return pd.DataFrame({name: typed[name] for name in cells}, copy=False)


def _has_totals_row(cells: dict[str, pd.Series]) -> bool:
    """Total is also a brand, so the label must occur once and every number must be a sum."""
    labelled = [texts for texts in cells.values() if _TOTAL_LABEL.fullmatch(texts.iloc[-1])]
    if not any((texts == texts.iloc[-1]).sum() == 1 for texts in labelled):
        return False
    is_sum = []
    for name, texts in cells.items():
        column = TextColumn(name, texts)
        parsed = [values[column.codes] for values in column.numbers.values()]
        if len(texts) > 2 and parsed and not np.isnan(parsed[0][-1]):
            is_sum.append(any(np.isclose(np.nansum(x[:-1]), x[-1], rtol=1e-3) for x in parsed))
    return bool(is_sum) and all(is_sum)


def _normalize_negatives(texts: pd.Index) -> pd.Index:
    """Rewrite the accounting formats `(5.00)` and `5.00-`. Among integers, `5-` may be a grade."""
    is_marked = texts.str.endswith((")", "-"))
    if is_marked.all() or not is_marked.any():
        return texts
    texts = texts.str.replace(rf"^([{CURRENCIES}]?) *\((.+)\)$", r"-\1\2", regex=True)
    has_decimals = texts.str.contains(r"\d[.,]\d").any()
    return texts.str.replace(r"^(.*\d)-$", r"-\1", regex=True) if has_decimals else texts


def _strip_currency(texts: pd.Index) -> pd.Index:
    """Remove a currency sign if every value carries the same one."""
    sign = next((sign for sign in CURRENCIES if len(texts) and sign in texts[0]), None)
    if sign is None or not texts.str.fullmatch(f"-?[{sign}][^{sign}]+|[^{sign}]+[{sign}]").all():
        return texts
    return texts.str.replace(sign, "").str.strip()


def _parse_formatted_numbers(texts: pd.Index, mark: str, thousands: str) -> Floats | None:
    """Parse with this decimal mark and thousands separator, or return `None` if any text fails."""
    separators = (f"[{thousands}]", _GROUP_SEPARATORS)
    grouped = "|".join(rf"[1-9]\d{{0,2}}(?:{separator}\d{{3}})+" for separator in separators)
    number = rf"(?:(?:\d+|{grouped})(?:[{mark}]\d*)?|[{mark}]\d+)(?:[eE][-+]?\d{{1,3}})?"
    pattern = rf"[-+]?(?:{number}|[iI]nf(?:inity)?)"
    if not (texts[:20].str.fullmatch(pattern).all() and texts.str.fullmatch(pattern).all()):
        return None
    digits = texts.str.replace(thousands, "").str.replace(_GROUP_SEPARATORS, "", regex=True)
    return digits.str.replace(mark, ".").astype("float64[pyarrow]").to_numpy(dtype=float)


def _infer_decimal_mark(column: TextColumn, file_marks: set[str], is_csv: bool) -> str | None:
    """Use the only mark that parses the column or, for values like 1.200, that of the file."""
    if len(column.numbers) < 2:
        return next(iter(column.numbers), None)
    by_point, by_comma = column.numbers.values()
    is_ambiguous = (by_point != by_comma) & ~np.isnan(by_point)
    if not is_ambiguous.any():
        return "."
    index = is_ambiguous.argmax()
    if is_csv and set(column.texts[index]) & set(".$£"):
        file_marks = file_marks | {"."}
    if len(file_marks) != 1:
        raise ChoiceDataError(
            t"Column {column.name!r} holds {column.texts[index]!r}, which may mean "
            t"{by_point[index]:g} or {by_comma[index]:g}. Pass {Argument('decimal', '.')} for the "
            t"first or {Argument('decimal', ',')} for the second, or remove thousands separators."
        )
    return next(iter(file_marks))


def _downcast_integers(values: Floats) -> np.ndarray:
    is_integer = (values == np.round(values)) & (np.abs(values) < 2**53)
    return values.astype(np.int64) if is_integer.all() else values


def _normalize_labels(column: TextColumn, missing_markers: set[str]) -> pd.Index:
    texts = column.texts
    if texts.str.lower().isin(["true", "false"]).all():
        return pd.Index(texts.str.lower() == "true")
    if not texts.str.isascii().all():
        texts = pd.Index([unicodedata.normalize("NFC", text) for text in texts], dtype="str")
    texts = texts.where(~texts.isin(missing_markers))
    if len(texts) <= min(MAX_LABEL_COUNT, len(column.codes) - 1):
        texts = _merge_spellings(column, texts)
    return texts


def _merge_spellings(column: TextColumn, texts: pd.Index) -> pd.Index:
    """Replace `basic.` and `BASIC` by `Basic`, if that is the most frequent of the three."""
    spelling_by_key: dict[str, str] = {}
    changes = {}
    for text in texts[np.argsort(-np.bincount(column.codes), kind="stable")].dropna():
        # Single letters and mixed case, as in `aB3`, are codes that may be case-sensitive.
        if sum(map(str.isalpha, text)) > 1:
            key = text.translate(_TO_ASCII).casefold().rstrip(".")
            spelling = spelling_by_key.setdefault(key, text)
            if text != spelling and (_has_regular_case(text) or _has_regular_case(spelling)):
                changes[text] = spelling
    if changes:
        old, new = format_values(changes), format_values(changes.values())
        cause = f"In column {column.name!r}, {old} was read as {new}."
        remedy = t"If they are distinct labels, pass {Argument('text', [column.name])}."
        warnings.warn(Message(cause, remedy), DataWarning, stacklevel=5)
    return pd.Index([changes.get(text, text) for text in texts], dtype="str")


def _has_regular_case(text: str) -> bool:
    return text in (text.lower(), text.upper(), text.title(), text.capitalize())
