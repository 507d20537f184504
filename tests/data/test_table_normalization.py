"""Column spelling, dtypes and scale do not change fits to choices, rankings or lotteries."""

import numpy as np
import pandas as pd
import polars as pl
import pytest

import bayes_gpua as bg

pytestmark = pytest.mark.filterwarnings("ignore::bayes_gpua.FitWarning")


@pytest.fixture(scope="module")
def base_table():
    rng, task_count = np.random.default_rng(0), 30
    rank = np.concatenate([rng.permutation(3) + 1 for _ in range(task_count)])
    return pd.DataFrame(
        {
            "task": np.repeat(range(task_count), 3),
            "plan": ["basic", "café", "pro"] * task_count,
            "price": rng.uniform(5, 30, 3 * task_count),
            "p": rng.uniform(0.2, 0.9, 3 * task_count),
            "rank": rank,
            "chosen": (rank == 1).astype(int),
        }
    )


def read_choices(table):
    return bg.ChoiceData.from_long(table, task="task", option="plan", choice="chosen")


def read_rankings(table):
    return bg.RankingData.from_long(table, ranking="task", item="plan", rank="rank")


def read_lotteries(table):
    roles = {"task": "task", "option": "plan", "choice": "chosen"}
    return bg.LotteryData.from_long(table, outcome="price", probability="p", otherwise=0, **roles)


DATA_TYPES = {
    "choices": (read_choices, bg.Logit("np.log(price) + C(plan)")),
    "rankings": (read_rankings, bg.PlackettLuce("price")),
    "lotteries": (read_lotteries, bg.ExpectedUtility()),
}
TRANSFORMS = {
    "capitals and spaces": lambda table: table.rename(columns=lambda name: f"{name.upper()} "),
    "nullable": lambda table: table.convert_dtypes(),
    "arrow": lambda table: table.convert_dtypes(dtype_backend="pyarrow"),
    "polars": pl.from_pandas,
    "millions": lambda table: table.assign(price=1e6 * table["price"]),
}


def fit_map(model, data):
    return model.fit(data, method="map", seed=0, draws=20)


@pytest.mark.parametrize("transform", TRANSFORMS)
@pytest.mark.parametrize("data_type", DATA_TYPES)
def test_table_variant_preserves_predictions_and_round_trips(
    base_table, data_type, transform, tmp_path
):
    read_data, model = DATA_TYPES[data_type]
    fit = fit_map(model, read_data(TRANSFORMS[transform](base_table)))
    expected = fit_map(model, read_data(base_table)).predict()["probability"]
    np.testing.assert_allclose(fit.predict()["probability"], expected, atol=1e-5)
    fit.save(tmp_path / "fit.nc")
    pd.testing.assert_frame_equal(bg.load(tmp_path / "fit.nc").predict(), fit.predict())


@pytest.mark.parametrize("data_type", DATA_TYPES)
def test_new_data_columns_match_case_insensitively(base_table, data_type):
    read_data, model = DATA_TYPES[data_type]
    fit = fit_map(model, read_data(base_table))
    pd.testing.assert_series_equal(
        fit.score(read_data(base_table.rename(columns=str.title))), fit.score()
    )


@pytest.mark.parametrize("data_type", DATA_TYPES)
def test_missing_value_error_names_column_and_task(base_table, data_type):
    read_data, model = DATA_TYPES[data_type]
    with pytest.raises(bg.ChoiceDataError, match=r"'price' is blank in 1 task \(task = 1\)"):
        fit_map(
            model,
            read_data(base_table.assign(price=base_table["price"].mask(base_table["task"] == 1))),
        )


def test_formula_case_only_breaks_ties_between_columns(base_table):
    def get_parameter_names(formula, table):
        return fit_map(bg.Logit(formula), read_choices(table)).summary().index.tolist()

    assert get_parameter_names("PRICE", base_table) == ["w[price]"]
    assert get_parameter_names("PRICE", base_table.assign(PRICE=base_table["p"])) == ["w[PRICE]"]
    assert len(get_parameter_names("cr(df, df=3)", base_table.rename(columns={"price": "DF"}))) == 2
    with pytest.raises(bg.FormulaError, match="'Price', which is not a column"):
        get_parameter_names("Price", base_table.assign(PRICE=base_table["p"]))
    with pytest.raises(bg.FormulaError, match="holds the choices themselves"):
        get_parameter_names("price + Chosen", base_table)


def test_item_table_and_fill_match_case_insensitively():
    items = pd.DataFrame({"Item": ["b", "a"], "size": [2, 1]})
    ranked = bg.RankingData.from_orders([["a", "b"]]).with_attributes(items)
    assert ranked.frame["size"].tolist() == [1, 2]
    wide = {"WAIT_BUS": [5], "MODE": ["car"]}
    data = bg.ChoiceData.from_wide(wide, options=["bus", "car"], choice="mode", fill={"wait": 0})
    assert data.frame["WAIT"].tolist() == [5, 0]


def test_design_error_lists_unexpected_task_label():
    design = {"Version": 1, "Task": ["1", "1", "about 1"], "Concept": [1, 2, 3], "x": [1, 2, 1]}
    with pytest.raises(bg.ChoiceDataError, match="'about 1'"):
        bg.ChoiceData.from_design(design, {"C1": [1]})


def test_preflib_names_are_stripped_of_invisible_characters(tmp_path):
    text = "2\n1,hot\u00a0milk\n2,tea\0\n1,1,1\n1,2,1\n"
    (file := tmp_path / "drinks.soc").write_text(text, encoding="utf-8")
    assert bg.read_preflib(file).items.tolist() == ["hot milk", "tea"]


def test_repr_identifies_top_k_rankings():
    ballots = bg.RankingData.from_orders([[1, 2], [3]], partial="top", items=range(6))
    assert "2 rankings of the top 1 to 2 out of 6 items" in repr(ballots)
