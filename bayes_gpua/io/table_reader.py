"""`read_table`: read a text, spreadsheet or binary data file as a DataFrame."""

import csv
import gzip
import io
import os
import warnings
import zipfile
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path

import pandas as pd

from bayes_gpua.errors import BayesGpuaError, ChoiceDataError, DataWarning, format_suggestion
from bayes_gpua.io.sawtooth_cho import parse_cho_lines
from bayes_gpua.io.table_detection import NUMBER, detect_separator, extract_columns
from bayes_gpua.io.tables import format_values
from bayes_gpua.io.type_inference import infer_column_types
from bayes_gpua.io.value_labels import apply_value_labels
from bayes_gpua.messages import Argument, Message

MAX_FILE_BYTES = 500 * 2**20

TEXT_SUFFIXES = (".csv", ".tsv", ".tab", ".txt", ".dat", ".cho", ".gz", "")
WORKBOOK_SUFFIXES = (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods")
PARQUET_SUFFIXES = (".parquet", ".pq")
LABELLED_SUFFIXES = (".dta", ".sav", ".zsav")

UNICODE_ENCODINGS = ["ascii", "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"]
# A few accented letters cannot distinguish the Latin and Greek code pages, so of those only the
# Western one is a candidate.
CODE_PAGES = ["cp1252", "cp1251", "cp932", "cp949", "gb18030", "big5"]
_ENCODING_REMEDY = t"Save it as UTF-8, or pass {Argument('encoding')}."


def read_table(
    path: str | os.PathLike[str],
    *,
    sheet: str | None = None,
    encoding: str | None = None,
    separator: str | None = None,
    decimal: str | None = None,
    header_row: int | None = None,
    text: Collection[str] = (),
    value_labels: bool = True,
) -> pd.DataFrame:
    r"""Read a delimited text (gzipped or not), Excel, Parquet, Stata or SPSS file.

    The encoding, separator, decimal mark and header row are detected. Where one is ambiguous,
    the error names the argument to pass.

    Args:
        path: The file. Its extension determines the format.
        sheet: The worksheet to read, required if several visible sheets hold a table.
        encoding: The encoding of a text file, such as "cp1250".
        separator: The delimiter of a text file. " " matches any run of whitespace.
        decimal: The decimal mark, "." or ",".
        header_row: The 1-based row of the column names.
        text: Columns to keep as strings, without type inference or label normalization.
        value_labels: Whether Stata and SPSS factors hold their value labels instead of codes.

    Returns:
        The table, with a type inferred for each column.

    Raises:
        ChoiceDataError: If the file is missing, corrupt, ambiguous, of an unsupported format or
            larger than 500 MB uncompressed.

    Example:
        >>> import pathlib, tempfile
        >>> import bayes_gpua as bg
        >>> with tempfile.TemporaryDirectory() as directory:
        ...     path = pathlib.Path(directory, "plans.csv")
        ...     _ = path.write_text("plan;price\nbasic;9,5\npro;1.200,5\n")
        ...     bg.read_table(path)["price"].tolist()
        [9.5, 1200.5]
    """
    path = Path(path).expanduser()
    suffix = path.suffix.lower()
    require_file(path)
    if suffix not in TEXT_SUFFIXES + WORKBOOK_SUFFIXES + PARQUET_SUFFIXES + LABELLED_SUFFIXES:
        raise ChoiceDataError(
            f"{path.name} has an unsupported extension. Save it as CSV, TSV, Excel, Parquet, "
            "Stata or SPSS, with that format's extension."
        )
    check_file_size(path.stat().st_size)
    try:
        if suffix in PARQUET_SUFFIXES:
            return _read_parquet(path)
        if suffix in LABELLED_SUFFIXES:
            return _read_labelled_file(path, suffix, value_labels)
        if suffix == ".cho":
            return parse_cho_lines(_read_text_file(path, suffix, encoding, " ")[0])
        if suffix in WORKBOOK_SUFFIXES:
            # A worksheet's numbers are formatted with a decimal point, as in a CSV file.
            rows, separator = _read_worksheet(path, sheet), ","
        else:
            rows, separator = _read_text_file(path, suffix, encoding, separator)
        columns = extract_columns(rows, header_row, is_padded=suffix in WORKBOOK_SUFFIXES)
        return infer_column_types(columns, decimal, separator in (",", " "), text)
    except BayesGpuaError as error:
        raise ChoiceDataError(t"{path.name}: {error}") from None
    except UnicodeError as error:
        cause = f"{path.name} cannot be decoded as text ({error})."
        raise ChoiceDataError(cause, _ENCODING_REMEDY) from error
    except Warning:  # The caller has turned warnings into errors.
        raise
    except Exception as error:  # Each format's library raises different types for a corrupt file.
        raise ChoiceDataError(
            f"{path.name} cannot be read as a {suffix or 'text'} file ({error}). Check that it is "
            "complete and that its extension matches its format, or export it again."
        ) from error


def require_file(path: Path) -> None:
    if not path.is_file():
        names = [item.name for item in path.parent.glob(f"*{path.suffix}")] if path.suffix else []
        remedy = format_suggestion(path.name, names) if names else "Check the path."
        raise ChoiceDataError(f"There is no file {str(path)!r}. {remedy}")


def check_file_size(byte_count: int) -> None:
    if byte_count > MAX_FILE_BYTES:
        raise ChoiceDataError(
            f"The file's uncompressed size is over the limit of {MAX_FILE_BYTES / 2**20:,.0f} MB. "
            "Drop unused columns, or sample the respondents."
        )


def _read_labelled_file(path: Path, suffix: str, value_labels: bool) -> pd.DataFrame:
    import pyreadstat

    if suffix == ".dta":
        frame = pd.read_stata(path, convert_categoricals=False, preserve_dtypes=False)
        _, header = pyreadstat.read_dta(path, metadataonly=True)
    else:
        _, header = pyreadstat.read_sav(path, metadataonly=True)
        widths = header.variable_storage_width.values()
        # A .sav compresses only the padding of strings, so its own size bounds their text.
        row_bytes = sum(widths) if suffix == ".zsav" else 8 * len(widths)
        check_file_size(row_bytes * (header.number_rows or 0))
        frame, _ = pyreadstat.read_sav(path, row_limit=MAX_FILE_BYTES // row_bytes + 1)
        check_file_size(row_bytes * len(frame))  # The header may omit the row count.
    frame = frame.replace("", float("nan"))
    for name, labels in header.variable_value_labels.items() if value_labels else ():
        frame[name] = apply_value_labels(frame[name], labels)
    return frame


def _read_parquet(path: Path) -> pd.DataFrame:
    import pyarrow.parquet

    header = pyarrow.parquet.read_metadata(path)
    check_file_size(sum(header.row_group(i).total_byte_size for i in range(header.num_row_groups)))
    # Those are the sizes of run-length and dictionary codes, so measure the decoded values too.
    byte_count = 0
    with pyarrow.parquet.ParquetFile(path) as file:
        for batch in file.iter_batches(batch_size=2048):
            byte_count += sum(getattr(x, "indices", x).nbytes for x in batch.columns)
            check_file_size(byte_count)
    frame = pd.read_parquet(path)
    frame.attrs = {}  # pandas deep-copies them in every operation.
    return frame


def _read_worksheet(path: Path, sheet: str | None) -> Iterable[list[str]]:
    from python_calamine import SheetVisibleEnum, load_workbook

    if zipfile.is_zipfile(path):
        with zipfile.ZipFile(path) as archive:
            check_file_size(sum(member.file_size for member in archive.infolist()))
    has_merges = path.suffix.lower() != ".ods"  # calamine cannot read those of an ODS file.
    with load_workbook(path) as book:
        if sheet not in [None, *(names := book.sheet_names)]:
            raise ChoiceDataError(f"There is no sheet {sheet!r}. {format_suggestion(sheet, names)}")
        visible = [x.name for x in book.sheets_metadata if x.visible == SheetVisibleEnum.Visible]
        names = visible if sheet is None else [sheet]
        sheets = [book.get_sheet_by_name(name, load_merged_cells=has_merges) for name in names]
    # A sheet with one row or one column, beside a table, holds notes.
    sheets = [x for x in sheets if min(x.height, x.width) > 1] or [x for x in sheets if x.height]
    if len(sheets) > 1:
        cause = f"The workbook has several sheets: {format_values((x.name for x in sheets), 12)}."
        raise ChoiceDataError(cause, t"Pick one with {Argument('sheet')}.")
    if not sheets:
        raise ChoiceDataError(t"The sheet is empty. Pick another with {Argument('sheet')}.")
    check_file_size(8 * sheets[0].total_height * sheets[0].total_width)
    rows = [
        [str(int(x) if isinstance(x, float) and x.is_integer() else x) for x in row]
        for row in sheets[0].to_python(skip_empty_area=False)
    ]
    for (top, left), (bottom, right) in sheets[0].merged_cell_ranges if has_merges else ():
        for row in rows[top : bottom + 1] if left < len(rows[0]) else ():
            # A title or heading is not repeated across columns, or it would pass for the header.
            end = min(right + 1, len(row)) if any(map(NUMBER.fullmatch, row)) else left + 1
            row[left:end] = [rows[top][left]] * (end - left)
    return rows


def _read_text_file(
    path: Path, suffix: str, encoding: str | None, separator: str | None
) -> tuple[Iterable[list[str]], str]:
    import chardet

    with (gzip.open if suffix == ".gz" else open)(path, "rb") as file:
        content = file.read(MAX_FILE_BYTES + 1)
    check_file_size(len(content))
    if encoding is None:
        candidates = UNICODE_ENCODINGS + CODE_PAGES
        result = chardet.detect(content, max_bytes=len(content) + 1, include_encodings=candidates)
        if (encoding := result["encoding"]) is None:
            raise ChoiceDataError("The file is not text. Give it the extension of its format.")
        if encoding.lower() not in UNICODE_ENCODINGS:
            cause = f"{path.name} is not Unicode, and was read as {encoding}, which may be wrong."
            warnings.warn(Message(cause, _ENCODING_REMEDY), DataWarning, stacklevel=3)
    stream = io.TextIOWrapper(io.BytesIO(content), encoding, newline="")
    if separator is None:
        separator = detect_separator(stream.read(2**21), ".csv" in path.name.lower())
        stream.seek(0)
    return _parse_delimited_rows(stream, separator), separator


def _parse_delimited_rows(stream: io.TextIOWrapper, separator: str) -> Iterator[list[str]]:
    lines = (" ".join(x.split()) + "\n" for x in stream) if separator == " " else stream
    csv.field_size_limit(MAX_FILE_BYTES)  # A question's HTML can exceed the default of 128 kB.
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=True)
    try:
        yield from reader
    except csv.Error as error:
        raise ChoiceDataError(
            f'A quotation mark (") is unbalanced at or before line {reader.line_num} ({error}). '
            "Close it, or double it if it is part of the value."
        ) from error
