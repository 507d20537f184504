"""Write tables as CSV or Excel, so that a spreadsheet never evaluates a label as a formula."""

import csv
from io import BytesIO
from typing import Any

import pandas as pd

from bayes_gpua.errors import BayesGpuaError, escape_control_characters

_MAX_EXCEL_SHAPE = (1_048_575, 16_384)
_MAX_EXCEL_INTEGER = 10**15  # Excel keeps 15 significant digits.


def encode_table(table: pd.DataFrame, suffix: str) -> bytes:
    """Encode `table`, without its index, as the content of a ".csv" or ".xlsx" file."""
    match suffix.lower():
        case ".csv":
            return format_csv(table).encode("utf-8-sig")  # Excel needs the byte order mark.
        case ".xlsx":
            return _encode_workbook(table)
    raise BayesGpuaError(f"The file name must end in .csv or .xlsx, not {suffix!r}.")


def format_csv(table: pd.DataFrame) -> str:
    table = table.apply(lambda x: x if x.dtype.kind in "biuf" else x.map(_escape_formula))
    # Without quotes, a spreadsheet that splits on semicolons could start a cell inside a label.
    return table.rename(columns=_escape_formula).to_csv(
        index=False, quoting=csv.QUOTE_NONNUMERIC, lineterminator="\n"
    )


def _escape_formula(label: Any) -> Any:
    is_formula = isinstance(label, str) and label.lstrip().startswith(("=", "+", "-", "@"))
    return f"'{label}" if is_formula else label


def _encode_workbook(table: pd.DataFrame) -> bytes:
    from openpyxl import Workbook
    from openpyxl.cell import WriteOnlyCell

    if any(size > limit for size, limit in zip(table.shape, _MAX_EXCEL_SHAPE, strict=True)):
        raise BayesGpuaError(f"A table of shape {table.shape} exceeds Excel's limits. Use .csv.")
    workbook, buffer = Workbook(write_only=True), BytesIO()
    sheet = workbook.create_sheet()

    def build_cell(value: Any) -> Any:
        if pd.isna(value):
            return None
        if isinstance(value, float) or (isinstance(value, int) and abs(value) < _MAX_EXCEL_INTEGER):
            return value
        cell = WriteOnlyCell(sheet, escape_control_characters(value))
        cell.data_type, cell.quotePrefix = "s", True
        return cell

    for row in (table.columns, *table.itertuples(index=False, name=None)):
        sheet.append([build_cell(value) for value in row])
    workbook.save(buffer)
    return buffer.getvalue()
