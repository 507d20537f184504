import csv
import gzip
import unicodedata

import numpy as np
import openpyxl
import pandas as pd
import pyreadstat
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from bayes_gpua import ChoiceDataError, DataWarning, read_table
from bayes_gpua.io import table_reader

pytestmark = pytest.mark.filterwarnings("ignore:.*is not Unicode")

CLEAN = "who,plan,price,n\n007,Café,1250.5,2000\n012,None,9.99,3\n012,Größe,-4,5\n"
TABLE = pd.DataFrame(
    {
        "who": ["007", "012", "012"],
        "plan": ["Café", "None", "Größe"],
        "price": [1250.5, 9.99, -4],
        "n": [2000, 3, 5],
    }
)
GERMAN = CLEAN.replace(",", ";").replace(".", ",")


@pytest.fixture(scope="module")
def read_content(tmp_path_factory):
    directory = tmp_path_factory.mktemp("tables")

    def write_and_read(content, name="table.csv", **options):
        (directory / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return read_table(directory / name, **options)

    return write_and_read


FORMATTING_VARIANTS = {
    "clean": CLEAN,
    "bom": CLEAN.encode("utf-8-sig"),
    "windows": CLEAN.replace("\n", "\r\n").encode("cp1252"),
    "excel's unicode text": CLEAN.replace(",", "\t").encode("utf-16"),
    "mac": unicodedata.normalize("NFD", CLEAN).replace("\n", "\r"),
    "decimal commas": GERMAN,
    "thousands points": GERMAN.replace("1250", "1.250").replace("2000", "2.000"),
    "thousands spaces": GERMAN.replace("1250", "1\u00a0250").replace("2000", "2 000"),
    "thousands commas": CLEAN.replace("1250.5", '"1,250.5"').replace("2000", '"2,000"'),
    "dollars": CLEAN.replace("1250.5", '"$1,250.50"').replace("9.99", "$9.99").replace("-", "-$"),
    "negatives in brackets": CLEAN.replace("-4", "(4.00)"),
    "trailing minus": GERMAN.replace("-4", "4,00-"),
    "full-width digits": CLEAN.replace("9.99", "９．９９"),
    "title": "Survey, wave 2\n\n" + CLEAN,
    "padded title": "Survey;;;\n;;;\n" + GERMAN,
    "separator line": "sep=;\n" + GERMAN,
    "empty rows": CLEAN.replace("\n", "\n\n,,,\n  \n"),
    "spaces": CLEAN.replace(",", " , ").replace("Café", ' "Café"').replace('" ,', '",'),
    "spaces and trailing separators": CLEAN.replace(",", ", ").replace("5\n", "5,\n"),
    "trailing separators": CLEAN.replace("\n", ",\n"),
}


@pytest.mark.parametrize("content", FORMATTING_VARIANTS.values(), ids=FORMATTING_VARIANTS)
def test_formatting_variants_give_same_table(read_content, content):
    pd.testing.assert_frame_equal(read_content(content), TABLE)


@pytest.mark.parametrize(
    ("name", "write"),
    [
        ("t.CSV.gz", lambda path: path.write_bytes(gzip.compress(CLEAN.encode()))),
        ("t.xlsx", lambda path: TABLE.to_excel(path, index=False, startrow=2, startcol=1)),
        ("t.parquet", TABLE.to_parquet),
        ("t.dta", lambda path: TABLE.to_stata(path, write_index=False, version=118)),
        ("t.sav", lambda path: pyreadstat.write_sav(TABLE, path)),
    ],
)
def test_each_format_is_read_and_truncation_raises(tmp_path, name, write):
    path = tmp_path / name
    write(path)
    pd.testing.assert_frame_equal(read_table(path), TABLE, check_dtype=name != "t.sav")
    path.write_bytes(path.read_bytes()[:60])
    with pytest.raises(ChoiceDataError, match="cannot be read"):
        read_table(path)


def test_value_labels_are_optional(tmp_path):
    labels = {"brand": {1: "Acme", 2: "Zed"}}
    path = tmp_path / "t.sav"
    pyreadstat.write_sav(pd.DataFrame({"brand": [2, 1]}), path, variable_value_labels=labels)
    assert read_table(path)["brand"].tolist() == ["Zed", "Acme"]
    assert read_table(path, value_labels=False)["brand"].tolist() == [2, 1]


def test_multiple_sheets_require_sheet_argument(tmp_path):
    with pd.ExcelWriter(tmp_path / "t.xlsx") as workbook:
        TABLE[:1].to_excel(workbook, sheet_name="pilot", index=False)
        TABLE.assign(rate=1.125).to_excel(workbook, sheet_name="main", index=False)
    with pytest.raises(ChoiceDataError, match="'pilot', 'main'"):
        read_table(tmp_path / "t.xlsx")
    assert read_table(tmp_path / "t.xlsx", sheet="main").equals(TABLE.assign(rate=1.125))


@pytest.mark.parametrize(
    ("word", "encoding"),
    [("£5 off", "cp1252"), ("Små", "cp1252"), ("большой", "cp1251"), ("大きい", "cp932")],
)
def test_windows_encodings_are_detected(read_content, word, encoding):
    with pytest.warns(DataWarning, match="not Unicode"):
        assert read_content(f"task;plan\n1;{word}\n".encode(encoding))["plan"][0] == word


def test_encoding_detection_reads_whole_file(read_content):
    content = "task,plan\n" + "1,plain\n" * 40_000 + "2,crème brûlée\n"
    assert read_content(content.encode("cp1252"))["plan"].iloc[-1] == "crème brûlée"


@pytest.mark.parametrize(
    ("content", "options", "values"),
    [
        ("x,y\n1.125,a\n2.250,b\n", {}, [1.125, 2.25]),
        ("x;y\n1.200;a\n950;b\n", {"decimal": ","}, [1200, 950]),
        ("x;y\n0,125;a\n1,200;b\n", {}, [0.125, 1.2]),
        ('x,y\n"$1,200",a\n$950,b\n', {}, [1200, 950]),
        ("x,y\n$5,a\n€6,b\n", {}, ["$5", "€6"]),
        ("x,y\n$5,a\n($6),b\n$ (7),c\n", {}, [5, -6, -7]),
        ("x,y\n1,a\n1-,b\n", {}, ["1", "1-"]),
        ("x,y\n4.5-,a\n2-,b\n1,c\n", {}, [-4.5, -2, 1]),
        ("x,y\n5,a\n#DIV/0!,b\n", {}, [5, np.nan]),
        ("x,y\nTotal,1\nBP,0\nTotal,1\n", {}, ["Total", "BP", "Total"]),
        ("x,y\n(1),a\n(2),b\n", {}, ["(1)", "(2)"]),
        ("x;y\n5,-;a\n6,50;b\n", {}, ["5,-", "6,50"]),
        ("x,y,z\nEsso,5,0\nShell,6,1\nTotal,7,1\n", {}, ["Esso", "Shell", "Total"]),
        ("x,y\n5,a\nfree,b\n", {}, ["5", "free"]),
        ("x,y\n5,a\nn/a,b\n,c\n", {}, [5, np.nan, np.nan]),
        ("x,y\nNA,1\nEU,2\n", {}, ["NA", "EU"]),
        ("x,y\nNA,NA\nEU,2\n", {}, [np.nan, "EU"]),
        ("x,y\n90071992547409931,a\n", {}, ["90071992547409931"]),
        ("x,y\n1.10,a\n1.1,b\n", {"text": ["x"]}, ["1.10", "1.1"]),
        ("x,y\nTRUE,a\nfalse,b\n", {}, [True, False]),
        ("x,y\na,1\nA,2\na,3\n", {}, ["a", "A", "a"]),
        (",x\n0,5\n1,6\n", {}, [5, 6]),
        ("x\n5\n6\n", {}, [5, 6]),
        ("a,b\nx,y\n5,6\n", {"header_row": 2}, [5]),
        ("x;y\nmały;1\n".encode("cp1250"), {"encoding": "cp1250"}, ["mały"]),
    ],
)
def test_column_types_are_inferred(read_content, content, options, values):
    pd.testing.assert_series_equal(
        read_content(content, **options)["x"], pd.Series(values, name="x")
    )


@pytest.mark.parametrize("content", [CLEAN + "Total,,1256.49,2008\n", GERMAN + ";SUM:;1.256,49;\n"])
def test_totals_row_is_dropped(read_content, content):
    with pytest.warns(DataWarning, match="totals"):
        pd.testing.assert_frame_equal(read_content(content), TABLE)


def test_labels_differing_in_case_are_merged(read_content):
    with pytest.warns(DataWarning, match="'BASIC' was read as 'Basic'"):
        assert read_content("x,y\nBASIC,1\nBasic,2\nBasic,3\n")["x"].tolist() == ["Basic"] * 3


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("x;y\n1.200;a\n950;b\n", "'x' holds '1.200', which may mean 1.2 or 1200.*decimal="),
        ('x,y\n"1,200",a\n950,b\n', "may mean 1200 or 1.2"),
        ('x,y\n1.125,"1,2"\n', "may mean"),
        (CLEAN + "013,Max,1,200,4\n", "more cells than the 4 column names in row 5"),
        (CLEAN.replace("1250.5", "1,250.5").replace("\n", ",\n"), "more cells .* in row 2"),
        (CLEAN + "013,Max\n", "fewer cells .* in row 5"),
        (CLEAN + '013,Max,1,"2\n014,Max,1,2\n', "quotation mark"),
        ("x,x\n1,2\n", "Two columns are named 'x'"),
        ("x,y\n", "no rows below"),
        ("", "empty"),
    ],
)
def test_ambiguous_or_malformed_file_raises(read_content, content, message):
    with pytest.raises(ChoiceDataError, match=message):
        read_content(content)


def test_missing_file_or_unsupported_extension_raises(read_content, tmp_path):
    (tmp_path / "survey.csv").touch()
    with pytest.raises(ChoiceDataError, match=r"Did you mean 'survey\.csv'"):
        read_table(tmp_path / "survy.csv")
    with pytest.raises(ChoiceDataError, match="Save it as CSV"):
        read_content(b"", "table.pkl")


def test_size_limit_applies_to_uncompressed_bytes(read_content, monkeypatch):
    monkeypatch.setattr(table_reader, "MAX_FILE_BYTES", 2**20)
    with pytest.raises(ChoiceDataError, match="limit of 1 MB"):
        read_content(gzip.compress(b"1,2\n" * 2**19), "table.csv.gz")


ROW = st.tuples(
    st.integers(0, 99).map("0{}".format),
    st.text("ab ,;'\"é\n", max_size=6).map("x{}x".format),
    st.integers(-(10**7), 10**7).map(lambda cents: cents / 100),
    st.integers(-(10**9), 10**9),
)


@settings(max_examples=100)
@given(
    rows=st.lists(ROW, min_size=1, max_size=8),
    separator=st.sampled_from(",;\t"),
    decimal=st.sampled_from(".,"),
    quoting=st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
    encoding=st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "cp1252"]),
    title=st.sampled_from(["", "Export\n\n"]),
)
def test_csv_round_trip_preserves_table(
    read_content, rows, separator, decimal, quoting, encoding, title
):
    table = pd.DataFrame(rows, columns=TABLE.columns)
    content = title + table.to_csv(index=False, sep=separator, decimal=decimal, quoting=quoting)
    # Random text does not identify a code page, and can make the separator ambiguous.
    options = {"encoding": encoding} if encoding == "cp1252" else {}
    try:
        actual = read_content(content.encode(encoding), **options)
    except ChoiceDataError as error:
        assert "separator=" in str(error)
        actual = read_content(content.encode(encoding), separator=separator, **options)
    pd.testing.assert_frame_equal(actual, table, check_dtype=False)


@given(st.text('a1,;." \n', max_size=30))
def test_arbitrary_text_gives_table_or_specific_error(read_content, content):
    try:
        assert len(read_content(content)) > 0
    except ChoiceDataError as error:
        assert "cannot be read" not in str(error)


def test_whitespace_separated_file_is_read(read_content):
    expected = pd.DataFrame({"id": [1, 20], "mode": ["city bus", "car"], "cost": [2.125, 12.5]})
    for content in [
        'id mode cost\n1 "city bus" 2.125\n20 car 12.5\n',
        ' id  mode        cost \r\n  1  "city bus"  2.125 \r\n 20  car        12.5\r\n',
        'id\u00a0mode cost\n1\t"city bus"\t2.125\n20\tcar 12.5\n',
        'id mode cost\n1 "city bus" 2,125\n20 car 12,5\n',
        'Trips, 2024\n\nid mode cost\n1 "city bus" 2.125\n20 car 12.5\n',
    ]:
        for name in ["t.dat", "t.txt"]:
            pd.testing.assert_frame_equal(read_content(content, name), expected)
    with pytest.raises(ChoiceDataError, match=r"more cells .* in row 3"):
        read_content("id mode cost\n1 car 2\n2 city bus 3\n3 car 2\n4 car 2\n", "t.dat")


@pytest.mark.parametrize(
    ("content", "name", "shape"),
    [
        ("plan name\nPro plus\nPro max\n", "t.csv", (2, 1)),
        ("plan\nPro plus\nPro max\n", "t.txt", (2, 1)),
        ("My survey data\na\tb\tc\n1\t2\t3\n", "t.dat", (1, 3)),
        ("plan name\tprice\nPro plus\t2\nPro max\t3\n", "t.dat", (2, 2)),
        ('size,price\n5" screen,2\n7" screen,3\n', "t.csv", (2, 2)),
    ],
)
def test_spaces_in_labels_are_not_separators(read_content, content, name, shape):
    assert read_content(content, name).shape == shape


QUALTRICS_HEADERS = {
    "current": 'ResponseId,C1\nResponse ID,Which?\n"{""ImportId"":""I""}","{""ImportId"":""Q""}"\n',
    "workbook": "ResponseId,C1\nResponse ID,Which?\n",
    "legacy": "ResponseID,C1\nResponseID,Which?\n{'ImportId': 'id'},{'ImportId': 'QID1'}\n",
    "legacy with two rows": "V1,C1\nResponseID,Which?\n",
    "import IDs only": "id,C1\n,{'ImportId': 'QID1'}\n",
    "indented question": 'ResponseId,C1\nResponse ID,"' + "\t\t<td>a</td>\t\n" * 15_000 + '"\n',
}


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("header", QUALTRICS_HEADERS.values(), ids=QUALTRICS_HEADERS)
def test_qualtrics_header_rows_are_skipped(read_content, header):
    assert read_content(header + "R_1,2\nR_2,1\n")["C1"].tolist() == [2, 1]


def test_row_of_units_or_questions_is_skipped(read_content):
    content = "task,plan,price,size\n{}\n1,a,5,2\n1,b,6,\n"
    for row in [",,$,GB", "Task,Which plan?,Its price,Its size"]:
        with pytest.warns(DataWarning, match="second header row"):
            assert read_content(content.format(row))["price"].tolist() == [5, 6]
    for row in ["1,c,free,unlimited", "NA,c,NA,NA"]:
        assert len(read_content(content.format(row))) == 3


def write_workbook(path, rows, merged_ranges=()):
    workbook = openpyxl.Workbook()
    for row in rows:
        workbook.active.append(row)
    for cells in merged_ranges:
        workbook.active.merge_cells(cells)
    workbook.save(path)
    return workbook


def test_merged_cells_hold_their_value(tmp_path):
    rows = [
        ["Survey of 2024"],
        ["person", "cost", None, "time", None],
        [None, "bus", "car", "bus", "car"],
        ["a", 2, 6, 10, None],
        [None, 3, 5, 20, 15],
        ["b", 4, None, 30, 25],
    ]
    merged_ranges = ["A1:E1", "A2:A3", "B2:C2", "D2:E2", "A4:A5", "D4:E4", "C5:C6", "G8:H9"]
    write_workbook(tmp_path / "t.xlsx", rows, merged_ranges)
    assert read_table(tmp_path / "t.xlsx").to_dict("list") == {
        "person": ["a", "a", "b"],
        "cost bus": [2, 3, 4],
        "cost car": [6, 5, 5],
        "time bus": [10, 20, 30],
        "time car": [10, 15, 25],
    }


def test_hidden_sheets_and_notes_are_ignored_unless_named(tmp_path):
    path = tmp_path / "t.xlsx"
    workbook = write_workbook(path, [["x", "y"], [1, 2]])
    workbook.create_sheet("Read me", 0).append(["Wave 2"])
    workbook.create_chartsheet("Chart").add_chart(openpyxl.chart.BarChart())
    for state in ["hidden", "veryHidden"]:
        sheet = workbook.create_sheet(state, 0)
        sheet.sheet_state = state
        sheet.append(["x", "y"])
        sheet.append([3, 4])
    workbook.save(path)
    assert read_table(path)["x"].tolist() == [1]
    assert read_table(path, sheet="hidden")["x"].tolist() == [3]


ZEROS = pd.DataFrame({"x": np.zeros(10_000)})
LONG_TEXTS = pd.DataFrame({"x": ["a" * 200] * 400})


@pytest.mark.parametrize(
    ("name", "write"),
    [
        ("t.parquet", ZEROS.to_parquet),
        ("t.parquet", LONG_TEXTS.to_parquet),
        ("t.parquet", pd.DataFrame({"x": [np.zeros(10_000)]}).to_parquet),
        ("t.zsav", lambda path: pyreadstat.write_sav(ZEROS, path, compress=True)),
        ("t.zsav", lambda path: pyreadstat.write_sav(LONG_TEXTS, path, compress=True)),
        ("t.xlsx", LONG_TEXTS.to_excel),
        ("t.xlsx", lambda path: write_workbook(path, [["x"], *[[]] * 100, {100: 1}])),
    ],
)
def test_size_limit_applies_to_every_compressed_format(tmp_path, monkeypatch, name, write):
    write(tmp_path / name)
    monkeypatch.setattr(table_reader, "MAX_FILE_BYTES", 2**16)
    assert (tmp_path / name).stat().st_size < 2**16
    with pytest.raises(ChoiceDataError, match="over the limit"):
        read_table(tmp_path / name)


def test_parquet_keeps_types_and_drops_attrs(tmp_path):
    table = TABLE.assign(
        blank=pd.Series([None] * 3, dtype="str"), plan=TABLE.plan.astype("category")
    )
    table.attrs = {"source": "panel"}
    table.to_parquet(tmp_path / "t.parquet")
    actual = read_table(tmp_path / "t.parquet")
    assert actual.equals(table) and not actual.attrs
