"""The table layouts of other choice tools."""

import warnings

import numpy as np
import pandas as pd
import pytest

import bayes_gpua as bg

FIT_OPTIONS = {"method": "map", "seed": 1, "draws": 20}


@pytest.fixture
def table():
    rng, rows = np.random.default_rng(0), np.arange(90)
    table = pd.DataFrame({"task": rows // 3, "option": rows % 3 + 1, "price": rng.random(90)})
    table["label"] = rng.integers(1, 4, 30)[table["task"]]
    table["first"] = table["label"] * (table["option"] == 1)
    return table.assign(chosen=table["label"] == table["option"])


def read_choices(table, **roles):
    defaults = {"task": "task", "option": "option", "choice": "chosen"}
    return bg.ChoiceData.from_long(table, **defaults | roles)


def get_counts(table, **roles):
    data = read_choices(table, **roles)
    return pd.Series(data.counts, data.frame.index).sort_index().tolist()


@pytest.mark.parametrize("choice", ["chosen", "label", "first"])
def test_options_are_numbered_without_option_column(table, choice):
    assert get_counts(table.drop(columns="option"), option=None, choice=choice) == [
        *table["chosen"]
    ]


def test_numbered_options_restart_for_each_person_and_in_prediction(table, tmp_path):
    unlabelled = table.assign(who=table["task"] // 5, task=table["task"] % 5).drop(columns="option")
    data = read_choices(unlabelled, option=None, person="who")
    bg.Logit("C(option)").fit(data, **FIT_OPTIONS).save(tmp_path / "fit.nc")
    result = bg.load(tmp_path / "fit.nc").predict(unlabelled[3:].drop(columns="chosen"))
    assert result["option"].equals(table["option"][3:])
    with pytest.raises(bg.ChoiceDataError, match="pass person=") as error:
        read_choices(unlabelled, option=None)
    assert "count=" not in str(error.value)


def test_label_on_first_row_is_read_in_any_order(table):
    assert get_counts(table.sample(frac=1, random_state=0), choice="first") == [*table["chosen"]]
    data = read_choices(table.query("option < 3"), choice="first", outside=3)
    assert data.counts.tolist() == table["chosen"].tolist()
    with pytest.raises(bg.ChoiceDataError, match="pass it as choice="):
        read_choices(table, choice=None, count="first")


@pytest.mark.parametrize(
    "column", ["first * 10", "label * 10", "2 - chosen", "(label - 1) * (option == 1) * 10"]
)
def test_count_is_not_suggested_for_codes(table, column):
    with pytest.raises(bg.ChoiceDataError) as error:
        read_choices(table.assign(chosen=table.eval(column)))
    assert "count=" not in str(error.value)


def test_count_is_suggested_for_counts(table):
    with pytest.raises(bg.ChoiceDataError, match="pass it as count="):
        read_choices(table.assign(chosen=np.arange(90) % 7))


def test_outside_may_name_a_flag_column(table):
    table["no_choice"] = (table["option"] == 3).astype(int)
    flagged, labelled = (
        bg.Logit("price").fit(read_choices(table, outside=x), **FIT_OPTIONS).predict(table)
        for x in ("no_choice", 3)
    )
    np.testing.assert_allclose(flagged["probability"], labelled["probability"])
    with pytest.raises(bg.ChoiceDataError, match="'no_choice' flags several rows"):
        read_choices(table.assign(no_choice=table["option"] > 1), outside="no_choice")


def test_misspelled_outside_label_is_refused(table):
    table["option"] = table["option"].map({1: "a", 2: "b", 3: "No choice"})
    with pytest.raises(bg.ChoiceDataError, match='pass outside="No choice"'):
        read_choices(table, outside="none")


def test_wide_table_is_refused_in_prediction():
    wide = pd.DataFrame({"cost.bus": [1, 2], "cost.car": [2, 1], "mode": ["bus", "car"]})
    data = bg.ChoiceData.from_wide(wide, options=["bus", "car"], choice="mode")
    with pytest.raises(bg.ChoiceDataError, match=r"ChoiceData\.from_wide"):
        data.like(wide, choices=False)


@pytest.mark.parametrize(("shared_count", "attribute_count"), [(120, 1), (0, 130), (70, 60)])
def test_many_columns_emit_no_warning(shared_count, attribute_count):
    names = [f"item{k}x" for k in range(shared_count)]
    names += [f"x{k}.{option}" for k in range(attribute_count) for option in "ab"]
    wide = pd.concat([pd.Series([1, 2], name=name) for name in names], axis="columns")
    wide = pd.concat([wide, pd.DataFrame({"y": ["a", "none"]})], axis="columns")
    with warnings.catch_warnings(action="error"):
        data = bg.ChoiceData.from_wide(wide, options=["a", "b"], choice="y", outside="none")
        data.like(data.to_frame().drop(columns="y")).with_counts(data.counts)


@pytest.mark.parametrize(
    "read",
    [
        lambda x: bg.ChoiceData.from_wide(x, options=["a", "b"], choice="y", person="who"),
        lambda x: bg.RankingData.from_ranks(x, items=["x.a", "x.b"], person="who"),
        lambda x: bg.RankingData.from_pairs(x, winner="x.a", loser="x.b", person="who"),
    ],
)
def test_error_cites_index_of_wide_table(read):
    wide = pd.DataFrame({"x.a": 1, "x.b": 2, "y": "a", "who": [1, 2, None]}, index=[10, 20, 30])
    with pytest.raises(bg.ChoiceDataError, match=r"rows with index 30\."):
        read(wide)
