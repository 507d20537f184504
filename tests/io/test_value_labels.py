import numpy as np
import pandas as pd
import pyreadstat
import pytest

from bayes_gpua import DataWarning, read_table

pytestmark = pytest.mark.filterwarnings("error::bayes_gpua.DataWarning")


@pytest.fixture(params=["t.sav", "t.dta"])
def read_column(request, tmp_path):
    def write_and_read(codes, labels, **options):
        path, table = tmp_path / request.param, pd.DataFrame({"x": codes})
        if path.suffix == ".sav":
            pyreadstat.write_sav(table, path, variable_value_labels={"x": labels})
        else:
            table.to_stata(path, write_index=False, value_labels={"x": labels})
        table = read_table(path, **options)
        assert not table.attrs
        return table["x"]

    return write_and_read


@pytest.mark.parametrize(
    ("codes", "labels", "expected"),
    [
        ([10, 20.5, np.nan], {999: "Refused"}, [10, 20.5, np.nan]),
        ([0, 10, 25], {0: "Free"}, [0, 10, 25]),
        ([*range(1, 10)], {1: "Never", 9: "Always"}, [*range(1, 10)]),
        ([-2, -1, 0, 1, 2], {-2: "Against", 2: "For"}, [-2, -1, 0, 1, 2]),
        ([20, 10], {10: "10", 20: "20"}, [20, 10]),
        ([2, 1, np.nan], {1: "$9.50", 2: "$20"}, [20, 9.5, np.nan]),
    ],
)
def test_quantity_stays_numeric(read_column, codes, labels, expected):
    column = read_column(codes, labels)
    assert column.dtype.kind in "if"
    np.testing.assert_array_equal(column, expected)


@pytest.mark.parametrize("code", [999, 98, -1])
def test_labelled_missing_code_is_not_a_quantity(read_column, code):
    with pytest.warns(DataWarning, match=f"{code} .'Refused'. was read as missing"):
        column = read_column([10, code, 20], {code: "Refused"})
    np.testing.assert_array_equal(column, [10, np.nan, 20])
    assert read_column([10, code], {code: "Refused"}, value_labels=False).tolist() == [10, code]


@pytest.mark.parametrize(
    ("labels", "levels"),
    [
        ({3: "High", 1: "Low", 2: "Medium", 9: "Refused"}, ["Low", "Medium", "High"]),
        ({1: "Car", 2: "Bus", 3: "Bus"}, ["Car", "Bus (2)", "Bus (3)"]),
        ({1: "Zed", 2: "Acme"}, ["Zed", "Acme", "3"]),
    ],
)
def test_factor_levels_follow_their_codes(read_column, labels, levels):
    column = read_column([3, 1, 2, np.nan], labels)
    assert column.cat.categories.tolist() == levels
    assert column.cat.codes.tolist() == [2, 0, 1, -1]


def test_string_codes_are_labelled_and_blanks_are_missing(tmp_path):
    path, labels = tmp_path / "t.sav", {"x": {"a": "Zed", "b": "Acme"}}
    pyreadstat.write_sav(pd.DataFrame({"x": ["b", "a", ""]}), path, variable_value_labels=labels)
    column = read_table(path)["x"]
    assert column.cat.categories.tolist() == ["Zed", "Acme"]
    assert column.cat.codes.tolist() == [1, 0, -1]
