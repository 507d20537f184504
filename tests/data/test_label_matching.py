"""Labels match between fitting and predicting, whatever type a file gave them."""

import numpy as np
import pandas as pd
import pytest

import bayes_gpua as bg
from bayes_gpua.io.tables import find_label_indices, match_training_labels

FIT_OPTIONS = {"method": "map", "seed": 1, "draws": 20}
CONVERTERS = {
    "integer": lambda column: column,
    "float": lambda column: column.astype(float),
    "text": lambda column: column.astype(str),
    "float text": lambda column: column.astype(float).astype(str),
    "padded": lambda column: column.map("{:03d}".format),
    "category": lambda column: column.astype(str).astype("category"),
}


@pytest.fixture(scope="module")
def table():
    rng, rows = np.random.default_rng(0), np.arange(480)
    table = pd.DataFrame({"task": rows // 4, "option": rows % 4 + 1, "person": rows // 40})
    table = table.assign(shop=rows // 4 % 2, size=rng.integers(1, 4, 480))
    table["price"] = rng.uniform(1, 5, 480) * (1 + table["shop"])
    utility = rng.gumbel(size=480) - table["price"] * (table["person"] % 3) / 2
    return table.assign(chosen=utility == utility.groupby(table["task"]).transform("max"))


def read_choices(table, **roles):
    return bg.ChoiceData.from_long(table, task="task", option="option", choice="chosen", **roles)


@pytest.mark.parametrize(
    ("model", "column", "roles"),
    [
        (bg.NestedLogit("price", nests={"pair": [1, "2"]}), "option", {}),
        (bg.CDM(), "option", {}),
        (bg.Logit("price + C(option)"), "option", {"outside": 4}),
        (bg.Logit("price + C(size)"), "size", {}),
        (bg.Logit("price"), "shop", {"group": "shop"}),
        (bg.MixedLogit("price"), "person", {"person": "person"}),
        (bg.Logit("price", tastes=bg.LatentClasses(2)), "person", {"person": "person"}),
    ],
    ids=["nests", "cdm", "outside", "levels", "groups", "tastes", "classes"],
)
@pytest.mark.filterwarnings("ignore:These data cannot reveal context")
@pytest.mark.parametrize("training_type", ["integer", "padded"])
def test_prediction_is_invariant_to_label_type(table, model, column, roles, training_type):
    training = table.assign(**{column: CONVERTERS[training_type](table[column])})
    fit = model.fit(read_choices(training, **roles), **FIT_OPTIONS)
    expected = fit.predict(training)["probability"]
    for convert in CONVERTERS.values():
        result = fit.predict(table.assign(**{column: convert(table[column])}))
        np.testing.assert_allclose(result["probability"], expected)


def test_market_matches_outside_option_and_group(table):
    fit = bg.Logit("price").fit(read_choices(table, outside=4, group="shop"), **FIT_OPTIONS)
    options = table[:4].drop(columns="chosen")
    text = options.astype({"option": str, "shop": str})
    expected = bg.elasticities(fit, options).table
    np.testing.assert_allclose(bg.elasticities(fit, text).table, expected)
    with pytest.raises(bg.ModelError, match="on offer already"):
        bg.what_if(fit, options, add={"1": {"price": 2}})


def test_score_recognizes_outside_rows_of_data_object(table):
    fit = bg.Logit("price").fit(read_choices(table, outside=4), **FIT_OPTIONS)
    pd.testing.assert_series_equal(fit.score(read_choices(table)), fit.score())


@pytest.mark.parametrize(
    ("value", "labels", "index"),
    [
        (1.5, ["1", "1.50"], 1),
        ("1.10", ["1.1"], -1),
        ("7", ["07", "7"], 1),
        ("2024-05-01", [pd.Timestamp("2024-05-01")], 0),
        ("TRUE", [False, True], 1),
        ("12345678901234567891", [12345678901234567890, 12345678901234567891], 1),
        ("a", ["A"], -1),
    ],
)
def test_find_label_indices(value, labels, index):
    assert find_label_indices([value], labels, ignore_case=False).tolist() == [index]


@pytest.mark.parametrize(
    ("value", "labels"), [(7, ["7", "07"]), ("ann", ["Ann"]), (float(2**60 + 1), [2**60 + 1])]
)
def test_ambiguous_person_is_refused(value, labels):
    with pytest.raises(bg.ChoiceDataError, match=r"The person .* may be a training label"):
        match_training_labels(pd.Index([value]), labels, "person")


def test_new_person_is_accepted():
    assert match_training_labels(pd.Index(["a", "A", "b"]), ["A"], "person").tolist() == [-1, 0, -1]


def test_column_with_both_types_of_one_label_is_refused(table):
    persons = table["person"].astype(object).mask(table["task"] == 0, "0")
    with pytest.raises(bg.ChoiceDataError, match="'person' holds both '0' and 0"):
        read_choices(table.assign(person=persons), person="person")
