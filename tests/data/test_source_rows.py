"""Per-row results align with the user's table."""

import numpy as np
import pandas as pd
import pytest

import bayes_gpua as bg

FIT_OPTIONS = {"method": "map", "seed": 1, "draws": 20}
ROLES = {"task": "task", "option": "option", "choice": "chosen", "available": "offered"}
REINDEXERS = {
    "shuffled": lambda table: table,
    "reset": lambda table: table.reset_index(drop=True),
    "text": lambda table: table.set_axis([f"row {x}" for x in table.index]),
    "negative": lambda table: table.set_axis(table.index - 50),
    "duplicates": lambda table: table.set_axis(table.index % 7),
    "constant": lambda table: table.set_axis([0] * len(table)),
    "task": lambda table: table.set_index("task"),
    "task and option": lambda table: table.set_index(["task", "option"]),
}


@pytest.fixture(scope="module")
def table():
    rng, rows = np.random.default_rng(0), np.arange(160)
    table = pd.DataFrame({"task": rows // 4, "option": np.array(list("abcd"))[rows % 4]})
    table = table.assign(price=rng.uniform(1, 5, 160), offered=rows % 7 > 0)
    utility = (rng.gumbel(size=160) - table["price"]).where(table["offered"])
    table["rank"] = utility.groupby(table["task"]).rank(ascending=False)
    return table.assign(chosen=table["rank"] == 1).sample(frac=1, random_state=0)


def compute_shares(table, utility, outside_odds=0):
    odds = np.exp(utility) * table["offered"]
    return (odds / (outside_odds + odds.groupby(table["task"]).transform("sum"))).to_numpy()


def fit_model(table, kind):
    """Return the fit, and a function that computes each row's utility from its summary."""
    if kind == "lotteries":
        data = bg.LotteryData.from_long(table, outcome=["price"], probability=[None], **ROLES)
        return bg.ExpectedUtility().fit(data, **FIT_OPTIONS)
    if kind == "rankings":
        roles = {"ranking": "task", "item": "option", "rank": "rank", "available": "offered"}
        return bg.PlackettLuce("price").fit(bg.RankingData.from_long(table, **roles), **FIT_OPTIONS)
    return bg.Logit("price").fit(bg.ChoiceData.from_long(table, **ROLES), **FIT_OPTIONS)


@pytest.mark.parametrize("kind", ["choices", "rankings", "lotteries"])
@pytest.mark.parametrize("reindex", REINDEXERS.values(), ids=REINDEXERS)
def test_prediction_aligns_with_table(table, reindex, kind):
    indexed = reindex(table)
    fit = fit_model(indexed, kind)
    result = fit.predict(indexed)
    assert result.index.equals(indexed.index)
    assert result["option"].tolist() == table["option"].tolist()
    np.testing.assert_allclose(result.groupby("task")["probability"].sum(), 1)
    if kind == "lotteries":
        equivalents = indexed.assign(x=bg.certainty_equivalents(fit)["estimate"])["x"]
        np.testing.assert_allclose(equivalents, table["price"].where(table["offered"]))
    else:
        utility = fit.summary().loc["w[price]", "estimate"] * table["price"]
        np.testing.assert_allclose(result["probability"], compute_shares(table, utility))
    for data in (None, fit.data):
        assigned = indexed.assign(p=fit.predict(data)["probability"])["p"].fillna(0)
        np.testing.assert_allclose(assigned, result["probability"])


@pytest.mark.parametrize("name", ["shuffled", "text", "negative", "task and option"])
def test_added_outside_rows_get_new_index_labels(table, name):
    table = table.assign(chosen=table["chosen"] & (table["task"] % 3 > 0))
    indexed = REINDEXERS[name](table)
    data = bg.ChoiceData.from_long(indexed, outside="none", **ROLES)
    fit = bg.Logit("price").fit(data, **FIT_OPTIONS)
    expected = fit.predict().set_index(["task", "option"])["probability"]
    for result in (fit.predict(indexed), fit.predict()):
        assert result.index.is_unique and (result["option"] == "none").sum() == 40
        assigned = indexed.assign(p=result["probability"])["p"].fillna(0)
        keys = pd.MultiIndex.from_frame(table[["task", "option"]])
        np.testing.assert_allclose(assigned, expected.reindex(keys, fill_value=0))
    for frame in (data.frame, data.to_frame()):
        np.testing.assert_allclose(frame.assign(p=fit.predict()["probability"])["p"], expected)


def test_explicit_outside_rows_keep_their_position(table):
    table = table.assign(offered=table["offered"] | (table["option"] == "a"))
    data = bg.ChoiceData.from_long(table, outside="a", **ROLES)
    result = bg.Logit("price").fit(data, **FIT_OPTIONS).predict(table)
    pd.testing.assert_frame_equal(result[["task", "option"]], table[["task", "option"]])


@pytest.mark.parametrize("kind", ["choices", "rankings", "lotteries"])
def test_subset_and_loaded_fit_keep_index(table, kind, tmp_path):
    fit = fit_model(table, kind)
    result = fit.predict(fit.data.subset([5, 2]))
    assert result["option"].tolist() == table["option"][result.index].tolist()
    fit.save(tmp_path / "fit.nc")
    pd.testing.assert_frame_equal(bg.load(tmp_path / "fit.nc").predict(), fit.predict())


def test_text_index_is_not_saved(table):
    data = bg.ChoiceData.from_long(REINDEXERS["text"](table), **ROLES)
    assert isinstance(bg.ChoiceData.from_dataset(data.to_dataset()).frame.index, pd.RangeIndex)


@pytest.mark.parametrize("name", ["constant", "task and option"])
def test_evaluation_and_simulation_ignore_index(table, name):
    def compute_results(table):
        fit = fit_model(table, "choices")
        results = bg.what_if(fit, drop="a").table, bg.cross_validate(fit.model, fit.data, seed=1)
        return [*results[0]["after"], *results[1].predictions["probability"]]

    np.testing.assert_allclose(compute_results(REINDEXERS[name](table)), compute_results(table))


def test_lottery_has_index_of_its_first_outcome():
    columns = {"task": 1, "option": ["bet", "sure", "bet"], "x": [9, 4, 1], "p": [0.5, 1, 0.5]}
    table = pd.DataFrame(columns, index=[30, 20, 10])
    data = bg.LotteryData.from_long(
        table, task="task", option="option", outcome="x", probability="p"
    )
    assert data.labels()["option"].to_dict() == {30: "bet", 20: "sure"}


def test_omitted_ranking_items_get_negative_index():
    table = pd.DataFrame({"race": [1, 1, 2, 2], "driver": list("abcb"), "rank": [2, 1, 1, 2]})
    data = bg.RankingData.from_long(
        table, ranking="race", item="driver", rank="rank", partial="top"
    )
    assert data.to_frame()["rank"][table.index].to_dict() == table["rank"].to_dict()
    assert (data.frame.index < 0).sum() == 2
