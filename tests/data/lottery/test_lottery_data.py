import numpy as np
import pandas as pd
import polars as pl
import pytest

import bayes_gpua as bg
from tests.data.lottery.helpers import generate_gambles, read_lotteries

MODEL = bg.ProspectTheory()
TRUTH = {"alpha": 0.75, "loss_aversion": 2.0, "gamma": 0.6, "delta": 0.8, "sensitivity": 5.0}
BRANCH_COLUMNS = {"outcome": ["x_1", "x_2", "x_3"], "probability": ["p_1", "p_2", "p_3"]}


def fit_estimates(data):
    return MODEL.fit(data, method="map", seed=1, draws=10).summary()["estimate"]


@pytest.fixture(scope="module")
def table():
    table = generate_gambles(60, person_count=4)
    chosen = MODEL.simulate(read_lotteries(table), TRUTH, seed=1).to_frame()[
        ["task", "option", "chosen"]
    ]
    return table.merge(chosen)


@pytest.fixture(scope="module")
def tidy(table):
    return read_lotteries(table, choice="chosen", person="person")


def get_chosen_labels(table):
    return table.option.where(table.chosen).groupby(table.task).transform("first")


@pytest.mark.parametrize(
    "reformat",
    [
        lambda t: t.sample(frac=1, random_state=0),
        lambda t: t.assign(task=t.task // 4, person="id " + t.person.astype(str)),
        lambda t: t.assign(chosen=t.chosen.map({True: "Yes", False: "no"})),
        lambda t: t.assign(chosen=get_chosen_labels(t)),
        lambda t: t.assign(chosen=t.chosen.mask(t.duplicated(["task", "option"]))),
        lambda t: t.assign(branch=t.groupby(["task", "option"]).cumcount(), x_1="unused"),
        lambda t: t.convert_dtypes(dtype_backend="pyarrow").astype({"option": "category"}),
        lambda t: t.rename(columns={"x": "X ", "p": "P"}),
        lambda t: pd.concat([t.assign(p=t.p / 2)] * 2 + [t.assign(x=1e6, p=0.0)]),
        pl.from_pandas,
    ],
)
def test_fit_is_invariant_to_table_formatting(table, tidy, reformat):
    reformatted = read_lotteries(reformat(table), choice="chosen", person="person")
    np.testing.assert_allclose(fit_estimates(reformatted), fit_estimates(tidy), rtol=1e-5)


def test_every_layout_gives_the_same_fit(tidy):
    by_option, expected = tidy.to_frame(), fit_estimates(tidy)
    listed = read_lotteries(by_option, choice="chosen", person="person", **BRANCH_COLUMNS)
    np.testing.assert_allclose(fit_estimates(listed), expected, rtol=1e-6)

    wide = by_option.pivot(index="task", columns="option", values=sum(BRANCH_COLUMNS.values(), []))  # noqa: RUF017
    wide.columns = [f"{name}.{option}" for name, option in wide.columns]
    wide["pick"] = 1 + by_option.query("option == 'b'")["chosen"].to_numpy()
    settings = BRANCH_COLUMNS | {"probability": [None, "p_2", "p_3"]}
    data = bg.LotteryData.from_wide(wide, options=["a", "b"], choice="pick", **settings)
    np.testing.assert_allclose(fit_estimates(data), expected, rtol=1e-6)


def test_from_design_rejects_level_codes_as_amounts():
    design = {"Version": 1, "Task": 1, "Concept": [1, 2], "prize": [1, 2], "odds": [1.0, 0.3]}
    files = pd.DataFrame(design), pd.DataFrame({"sys_RespNum": [1], "CBC_Random1": [2]})
    names = {"outcome": "prize", "probability": "odds", "otherwise": 0, "numeric": ["odds"]}
    data = bg.LotteryData.from_design(*files, levels={"prize": [20, 80]}, **names)
    np.testing.assert_allclose((data.outcomes * data.probabilities).sum(axis=0), [20, 24])
    with pytest.raises(bg.ChoiceDataError, match="'prize' holds level codes"):
        bg.LotteryData.from_design(*files, **names)


def test_outside_option_rows_are_optional_and_unavailable_rows_ignored(table):
    table = table.assign(chosen=table.chosen & (table.task % 5 > 0), on=1)
    tasks = table.drop_duplicates("task")[["task"]]
    none = tasks.assign(option="none", chosen=tasks.task % 5 == 0, on=1)
    absent = tasks.assign(option="c", chosen=False, on=0, x="-")
    settings = {"choice": "chosen", "outside": "none", "available": "on"}
    with_rows = read_lotteries(pd.concat([table, none, absent]), **settings)
    np.testing.assert_allclose(
        fit_estimates(with_rows), fit_estimates(read_lotteries(table, **settings)), rtol=1e-6
    )


def test_scenario_may_have_more_outcomes_than_training(tidy):
    fit = MODEL.fit(tidy, method="map", seed=1)
    offer = pd.DataFrame({"option": ["sure"] + ["die"] * 6, "x": [35, *range(10, 70, 10)]})
    offer["p"] = [1] + [1 / 6] * 6
    shares, estimates = fit.predict(offer), fit.summary()["estimate"]
    fixed = bg.ProspectTheory(unit=fit.model.unit, **estimates)
    odds = np.exp(estimates.sensitivity * fixed.evaluate(tidy.like(offer))["value"])
    np.testing.assert_allclose(shares["probability"], odds / odds.sum())
    pd.testing.assert_frame_equal(fit.predict(tidy.to_frame()), fit.predict())


def test_save_load_preserves_reserved_and_unicode_column_names(table, tmp_path):
    names = {"x": "Gewinn in €", "p": "draw", "task": "chain", "option": "b"}
    table = table.rename(columns=names)
    data = bg.LotteryData.from_long(
        table, task="chain", option="b", choice="chosen", outcome=names["x"], probability="draw"
    )
    fit = MODEL.fit(data, method="map", seed=1, draws=20)
    fit.save(tmp_path / "fit.nc")
    pd.testing.assert_frame_equal(bg.load(tmp_path / "fit.nc").predict(table), fit.predict())


@pytest.mark.parametrize(
    ("change", "settings", "message"),
    [
        ({"p": [1, 0.99, 0]}, {}, r"(?s)less than 1 in 1 task \(task = 7\).*otherwise=0"),
        ({"p": [1, 0.9, 0.2]}, {}, "more than 1"),
        ({"p": [100, 99, 1]}, {}, "Divide percentages by 100"),
        ({"p": [1, 1.1, -0.1]}, {}, "not between 0 and 1"),
        ({"p": [None, 0.5, 0.5]}, {}, "blank beside an outcome"),
        ({"x": [5, None, 3]}, {}, r"'x' is blank in 1 task"),
        ({"x": [None, 1, 3], "p": [None, 0.5, 0.5]}, {"otherwise": 0}, "has no outcome"),
        ({"x": ["$1,200", 1, 3]}, {}, r"should hold numbers but has '\$1,200'"),
        ({"x": [np.inf, 1, 3]}, {}, "should hold numbers but has inf"),
        ({"chosen": [0, 1, 0]}, {}, "'chosen' differs between the outcomes of one option"),
        ({"chosen": 1}, {}, "More than one option is chosen"),
        ({"chosen": 0}, {}, "no chosen option"),
        ({"r": [0, 1, 1]}, {"reference": "r"}, "differs between options"),
        ({"r": None}, {"reference": "r"}, "'r' is blank"),
        ({"amount": 1}, {"outcome": "amuont"}, "Did you mean 'amount'"),
        ({}, {"outcome": ["x", "x"]}, "as many columns"),
        ({}, {"otherwise": "nothing"}, "must be an amount"),
    ],
)
def test_invalid_table_error_names_the_cause(change, settings, message):
    table = {
        "task": 7,
        "option": list("abb"),
        "x": [5, 0, 20],
        "p": [1, 0.5, 0.5],
        "chosen": [1, 0, 0],
    }
    with pytest.raises(bg.ChoiceDataError, match=message):
        read_lotteries(pd.DataFrame(table | change), choice="chosen", **settings)


def test_too_many_outcomes_are_rejected():
    table = pd.DataFrame({"task": 1, "option": "a", "x": np.arange(2000), "p": 1 / 2000})
    with pytest.raises(bg.ChoiceDataError, match="up to 2,000 outcomes"):
        read_lotteries(table)


def test_cross_validation_by_set_groups_equal_lotteries():
    table = generate_gambles(30)
    duplicated = pd.concat([table, table.assign(task=table["task"] + 30)])
    data = bg.ProspectTheory().simulate(read_lotteries(duplicated), seed=0)
    for split in bg.cross_validate(bg.ExpectedUtility(), data, by="set", folds=3, draws=4).splits:
        assert split.test.n_tasks == 20
        assert split.test.tasks.map(lambda task: task % 30).nunique() == 10
