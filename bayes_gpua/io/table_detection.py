"""Detect a text file's separator, and the header and data among a file's or worksheet's rows."""

import re
import unicodedata
import warnings
from bisect import bisect
from collections.abc import Iterable
from itertools import accumulate, batched

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from bayes_gpua.arrays import Ints, compute_offsets
from bayes_gpua.errors import ChoiceDataError, DataWarning, format_truncated_list
from bayes_gpua.io.type_inference import MISSING_MARKERS
from bayes_gpua.messages import Argument

_PADDING = " \t\r\n\0\u00a0\u202f\u3000\u200b\ufeff"
NUMBER = re.compile(r"[-+]?[.,]?\d[\d.,]*")
_QUOTED_FIELD = re.compile(r'(?<![^\s,;|])"(?:[^"]+|"")*+"')


def detect_separator(text: str, is_named_csv: bool) -> str:
    """Return the delimiter of a file that starts with `text`, or " " for runs of whitespace."""
    import clevercsv

    # Quoted text may hold any character, and can be long enough to fill the sample.
    lines = [x for x in _QUOTED_FIELD.sub("x", text.replace("\0", "")).splitlines() if x.strip()]
    lines = lines[: max(10, bisect(list(accumulate(map(len, lines))), 20_000))] or [""]
    dialect = clevercsv.Detector().detect("\n".join(lines), delimiters=[",", ";", "\t", "|"])
    separator = (dialect and dialect.delimiter) or ","
    counts, widths = [x.count(separator) for x in lines], [len(x.split()) for x in lines]
    # A single column of labels may hold spaces too, so a .csv file needs more of them.
    is_spaced = np.median(counts) == 0 and min(widths[0], np.median(widths)) > 1 + is_named_csv
    # Decimal commas or tabs may occur below a header of spaced names.
    has_numbers = any(map(NUMBER.fullmatch, "".join(lines[1:2]).split()[1:]))
    if is_spaced or (counts[0] == 0 and len(set(widths)) == 1 and has_numbers):
        return " "
    if dialect is None:
        raise ChoiceDataError(t"The delimiter is ambiguous. Pass {Argument('separator')}.")
    return separator


def extract_columns(
    raw_rows: Iterable[list[str]], header_row: int | None, is_padded: bool
) -> dict[str, pd.Series]:
    """Return each column's trimmed cells as categorical text, without titles or empty rows.

    Args:
        raw_rows: The text of every cell, row by row.
        header_row: The 1-based row of the column names, or `None` to detect it.
        is_padded: Whether all rows have one length, as in a worksheet.
    """
    row_type = pa.list_(pa.string())
    batches = (pa.array(batch, row_type) for batch in batched(raw_rows, 500, strict=False))
    grid = pa.chunked_array(batches, row_type)
    lengths = pc.list_value_length(grid).to_numpy().astype(np.int64)
    starts = compute_offsets(lengths)
    cells = pc.utf8_trim(pc.list_flatten(grid), _PADDING).combine_chunks()
    has_text = pc.not_equal(cells, "").to_numpy(zero_copy_only=False)
    cumulative_count = np.cumsum(np.append(False, has_text), dtype=np.int32)
    filled_count = np.diff(cumulative_count[starts])
    rows = np.flatnonzero(filled_count)
    if len(rows) == 0:
        raise ChoiceDataError("The file is empty. Export it again.")

    def get_row(index: int) -> list[str]:
        return cells[starts[index] : starts[index + 1]].to_pylist()

    if header_row is None:
        # Titles and notes fill fewer cells than data rows do. The header's first cell may be
        # empty, above a column of row numbers.
        typical_count = np.quantile(filled_count[rows], 0.75, method="lower")
        header = rows[np.argmax(filled_count[rows] + ~has_text[starts[rows]] >= typical_count)]
        if header != rows[0] and any(map(NUMBER.fullmatch, get_row(header))):
            raise ChoiceDataError(
                t"The header is ambiguous: row {rows[0] + 1} has too few names, and row "
                t"{header + 1} holds numbers. Name every column, or pass {Argument('header_row')}."
            )
    elif (header := header_row - 1) not in rows:
        raise ChoiceDataError(t"Row {header_row} is empty. {Argument('header_row')} counts from 1.")
    names = get_row(header)
    if header > 0 and len(get_row(header - 1)) == len(names):
        # Repeated names take the heading that spans them: "bus" below "cost" is "cost bus".
        headings = pd.Series([x or None for x in get_row(header - 1)], dtype="str").ffill()
        pairs = zip(headings.fillna(""), names, strict=True)
        names = [f"{heading} {x}" if x and names.count(x) > 1 else x for heading, x in pairs]
    names = [unicodedata.normalize("NFC", " ".join(name.split())) for name in names]
    rows = rows[rows > header]
    rows = rows[_count_extra_header_rows([get_row(row) for row in rows[:20]]) :]
    if len(rows) == 0:
        raise ChoiceDataError("There are no rows below the column names. Export the file again.")

    width = len(names) if is_padded else max(i for i, name in enumerate(names) if name) + 1
    _reject_ragged_rows(rows[lengths[rows] < width], "fewer", width)
    excess_count = cumulative_count[starts[rows + 1]] - cumulative_count[starts[rows] + width]
    _reject_ragged_rows(rows[excess_count > 0], "more", width)
    columns = {}
    for index, name in enumerate(names[:width]):
        if name in columns:
            raise ChoiceDataError(f"Two columns are named {name!r}. Rename one.")
        if name or has_text[starts[rows] + index].any():
            column = cells.take(starts[rows] + index).dictionary_encode().to_pandas()
            columns[name or f"column {index + 1}"] = column
    return columns


def _count_extra_header_rows(rows: list[list[str]]) -> int:
    """Count the leading `rows` that hold question text, units or Qualtrics' import IDs."""
    for index, row in reversed(list(enumerate(rows[:2]))):
        if any(re.match(r"""\{["']ImportId|response ?id$""", cell, re.I) for cell in row):
            return index + 1
    # Elsewhere, such a row has text and no number in the columns that are numeric below it.
    cells = [x[0] for x in zip(*rows, strict=False) if any(map(NUMBER.fullmatch, x[1:]))]
    texts = [cell for cell in cells if cell.lower() not in MISSING_MARKERS]
    if len(cells) < 3 or not texts or any(map(NUMBER.fullmatch, texts)):
        return 0
    cause = f"The row below the names has text, such as {texts[0][:40]!r}, in numeric columns."
    warnings.warn(f"{cause} It was skipped as a second header row.", DataWarning, stacklevel=4)
    return 1


def _reject_ragged_rows(rows: Ints, comparison: str, width: int) -> None:
    if len(rows):
        raise ChoiceDataError(
            f"There are {comparison} cells than the {width} column names in row "
            f"{format_truncated_list(rows + 1)}.\nRemove notes among and below the data, give "
            "every row all its cells, and quote any value that contains the separator."
        )
