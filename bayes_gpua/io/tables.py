"""Column lookup, label matching and value parsing, shared by every reader of user tables."""

import re
from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd

from bayes_gpua.arrays import Bools, Floats, Ints
from bayes_gpua.errors import ChoiceDataError, format_suggestion, format_truncated_list

type TableLike = Any  # A DataFrame of pandas, Polars or Arrow, a dict of columns or a list of rows.

_DECIMAL_NUMBER = re.compile(r"(-?\d{1,100})(\.\d*)?")

BOOLEAN_LABELS = {
    **dict.fromkeys(["1", "true", "t", "yes", "y", "chosen", "selected"], 1.0),
    **dict.fromkeys(["0", "false", "f", "no", "n", "not chosen", "not selected"], 0.0),
}


def convert_to_frame(table: TableLike) -> pd.DataFrame:
    """Convert a user's table to a non-empty pandas DataFrame with unique column names."""
    frame = table if isinstance(table, pd.DataFrame) else _convert_foreign_table(table)
    if frame.columns.has_duplicates:
        names = format_values(frame.columns[frame.columns.duplicated()].unique())
        raise ChoiceDataError(f"The table has more than one column named {names}. Rename one.")
    if len(frame) == 0:
        raise ChoiceDataError("The table has no rows. Check the file, and any filter on it.")
    return consolidate_columns(frame)


def consolidate_columns(frame: pd.DataFrame) -> pd.DataFrame:
    """Merge a wide frame's blocks, since pandas warns on adding a column to over 100 of them."""
    return frame.copy() if frame.shape[1] >= 80 else frame


def _convert_foreign_table(table: TableLike) -> pd.DataFrame:
    import narwhals as nw

    # This also covers the tables that narwhals does not wrap, such as an Arrow RecordBatch.
    if hasattr(table, "to_pandas"):
        return table.to_pandas()
    if isinstance(table, Mapping | list):
        return pd.DataFrame(table)
    if isinstance(frame := nw.from_native(table, pass_through=True), nw.DataFrame | nw.LazyFrame):
        return frame.lazy().collect().to_pandas()
    raise ChoiceDataError(
        f"Expected a pandas, Polars or Arrow table, not a {type(table).__name__}. "
        "To open a file, use read_table(path)."
    )


def require_columns(frame: pd.DataFrame, names: Iterable[Hashable | None]) -> pd.DataFrame:
    """Return `frame` with each of `names` as a column, or raise. `None` entries are skipped.

    An index level becomes a column, and a column that differs only in letter case is renamed.
    """
    names = [name for name in names if name is not None]
    for name in names:
        if isinstance(name, list | tuple | pd.Series | np.ndarray):
            raise ChoiceDataError(
                f"Expected the name of one column, not a {type(name).__name__}. "
                "Put the values in a single column of the table, and pass its name."
            )
        if name not in frame.columns and name in frame.index.names:
            frame = frame.reset_index(level=name)
    frame = match_column_names(frame, names)
    if missing := [name for name in names if name not in frame.columns]:
        raise _build_label_error("The table has no column", missing[0], frame.columns)
    return frame


def resolve_column_name(frame: pd.DataFrame, name: str) -> str:
    """Return `name` as `frame` spells it."""
    return frame.columns[require_label_indices([name], frame.columns, "The table has no column")[0]]


def match_column_names(frame: pd.DataFrame, names: Iterable[Hashable]) -> pd.DataFrame:
    """Rename columns that match a missing one of `names` up to letter case and padding."""
    names = list(names)
    missing = [name for name in names if name not in frame.columns]
    candidates = frame.columns.difference(names, sort=False) if missing else []
    matches = zip(find_label_indices(missing, candidates), missing, strict=True)
    return frame.rename(columns={candidates[index]: name for index, name in matches if index >= 0})


def make_unique_name(name: str, frame: pd.DataFrame) -> str:
    """Append underscores to `name` until it is not a column of `frame`."""
    while name in frame.columns:
        name += "_"
    return name


def normalize_label(label: object) -> str:
    """Convert a label to text without padding, so that 2, 2.0 and " 2" are all "2"."""
    if isinstance(label, float | np.floating) and float(label).is_integer():
        label = int(label)
    return str(label).strip()


def factorize_column(column: pd.Series, sort: bool = False) -> tuple[Ints, pd.Index]:
    """Return each row's code (-1 for a missing value) and the unique labels that they index."""
    codes, labels = pd.factorize(column, sort=sort)
    if isinstance(labels, pd.CategoricalIndex):
        labels = labels.categories[labels.codes]
    return codes.astype(np.int64, copy=False), labels


def hash_labels(labels: pd.Index) -> np.ndarray:
    """Hash each normalized label to 64 bits."""
    texts = np.array([normalize_label(label) for label in labels.tolist()], dtype=object)
    return pd.util.hash_array(texts, categorize=False)


def find_label_indices(
    values: Iterable[object], labels: Iterable[object], *, ignore_case: bool = True
) -> Ints:
    """Return the index of each value in `labels`: -1 if it has no match, -2 if it has several.

    Without an exact match, a label matches if a round trip through a file could have turned it
    into the value: 7, 7.0, "7.0" and " 007" match, and so do a date and its ISO text.
    """
    values, labels = list(values), list(labels)
    exact = {label: index for index, label in enumerate(labels)}
    indices = np.array([exact.get(value, -1) for value in values], dtype=np.int64)
    by_key: dict[object, int] = {}
    for index, label in enumerate(labels if (indices < 0).any() else []):
        key = _compute_label_key(label, ignore_case)
        by_key[key] = -2 if key in by_key else index
    for position in np.flatnonzero(indices < 0):
        index = by_key.get(key := _compute_label_key(value := values[position], ignore_case), -1)
        # As text, "1.1" and "1.10" are different identifiers.
        if index >= 0 and isinstance(key, float) and type(value) is type(labels[index]) is str:
            index = index if normalize_label(value) == normalize_label(labels[index]) else -1
        indices[position] = index
    return indices


def _compute_label_key(label: object, ignore_case: bool) -> object:
    text = normalize_label(label).removesuffix(" 00:00:00")
    if number := _DECIMAL_NUMBER.fullmatch(text):
        return float(text) if (number[2] or "").strip(".0") else int(number[1])
    return text.casefold() if ignore_case or text.casefold() in ("true", "false") else text


def match_training_labels(values: pd.Index, labels: Sequence[object], noun: str) -> Ints:
    """Return the index of each value among the training `labels`, or -1 for a new one.

    A value that may or may not be a training label is refused, so none is silently taken as new.
    """
    indices = find_label_indices(values, labels, ignore_case=False)
    similar = find_label_indices(new := values[indices < 0], labels)
    # A table that has both "a" and "A" distinguishes them. A float keeps only 53 bits of an ID.
    is_ambiguous = (similar != -1) & ~np.isin(similar, indices[indices >= 0])
    is_ambiguous |= np.array([isinstance(x, float) and abs(x) >= 2**53 for x in new], dtype=bool)
    if is_ambiguous.any():
        raise ChoiceDataError(
            f"The {noun} {format_values(new[is_ambiguous])} may be a training label that lost its "
            f"letter case or digits. Read it as text, spelled as in training, or give a new {noun} "
            "a distinct label."
        )
    return indices


def require_label_indices(values: Iterable[object], labels: Iterable[object], prefix: str) -> Ints:
    """Like `find_label_indices`, but an unknown value raises an error that starts with `prefix`."""
    values, labels = list(values), list(labels)
    indices = find_label_indices(values, labels)
    if (indices < 0).any():
        raise _build_label_error(prefix, values[indices.argmin()], labels)
    return indices


def _build_label_error(prefix: str, value: object, labels: Iterable[object]) -> ChoiceDataError:
    return ChoiceDataError(f"{prefix} {value!r}. {format_suggestion(value, labels)}")


def parse_boolean_labels(labels: Iterable[object]) -> Floats:
    """Return 1 for each label that means true, 0 for false, and NaN for any other."""
    return np.array([BOOLEAN_LABELS.get(normalize_label(x).casefold(), np.nan) for x in labels])


def parse_flags(column: pd.Series) -> tuple[Bools, Bools]:
    """Return the masks of a boolean-coded column's true rows and of its missing rows."""
    codes, labels = factorize_column(column)
    flags = parse_boolean_labels(labels)
    if np.isnan(flags).any():
        raise ChoiceDataError(
            f"Column {column.name!r} holds {format_values(labels[np.isnan(flags)])}. "
            "Code it as 1 and 0, True and False, or yes and no."
        )
    return np.append(flags == 1, False)[codes], codes < 0


def parse_numbers(column: pd.Series) -> Floats:
    """Convert a column to floats, with NaN for every non-numeric value."""
    return pd.to_numeric(column, errors="coerce").to_numpy(dtype=float, na_value=np.nan)


def is_count(values: Floats) -> Bools:
    """Mark the non-negative integers."""
    return np.isfinite(values) & (values >= 0) & (values == np.round(values))


def find_duplicate_pairs(first: Ints, second: np.ndarray, second_count: int) -> Bools:
    """Mark the rows whose pair of codes occurs on an earlier row. `second < second_count`."""
    pairs = first * second_count + second
    pairs.sort()  # Much faster than hashing in the usual case, which has no duplicates.
    if (pairs[1:] != pairs[:-1]).all():
        return np.zeros(len(pairs), dtype=bool)
    return pd.Index(first * second_count + second).duplicated()


def format_values(values: Iterable[object], max_count: int = 5) -> str:
    """List the reprs of the first `max_count` values, which distinguish 1 from '1'."""
    texts = (repr(value.item() if isinstance(value, np.generic) else value) for value in values)
    return format_truncated_list(texts, max_count)


def format_count(number: int, noun: str) -> str:
    """Format as "1 task" or "1,200 tasks"."""
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def format_range(numbers: Ints | Floats) -> str:
    """Format the range of some integers as "3" or "2 to 5"."""
    low, high = int(numbers.min()), int(numbers.max())
    return f"{low}" if low == high else f"{low} to {high}"
