import numpy as np
import pytest

import bayes_gpua as bg
from tests.evaluation.panels import FORMULA, read_panel, simulate_panel

pytestmark = pytest.mark.filterwarnings("ignore:.*collinear")


def fit_map(model, data):
    return model.fit(data, method="map", draws=400, seed=0)


@pytest.mark.parametrize("criterion", ["loo", "waic"])
def test_gpua_ranks_first_on_pc_data(criterion):
    models = {
        "logit": bg.Logit("cpu + memory"),
        "mixed": bg.MixedLogit("cpu + memory"),
        "GP_UA": bg.GPUA("cpu + memory"),
        "Fourier": bg.GPUA("cpu + memory", features=bg.Fourier()),
    }
    fits = {name: fit_map(model, bg.datasets.pc()) for name, model in models.items()}
    table = bg.compare(fits, criterion=criterion)
    assert set(table.index[:2]) == {"GP_UA", "Fourier"}
    assert table["standing"].tolist() == ["best", "within error", "worse", "worse"]
    # The observed shares themselves give −1.0035 per choice, with 6 free parameters.
    assert table["elpd"].iloc[0] == pytest.approx(-1.0035 * 1088 - 6, abs=2)
    assert table["approximate"].all()
    assert table.attrs["by"] == "choice"


def test_panel_is_compared_by_person():
    data = simulate_panel(0, persons=50, tasks=12)
    fits = {
        "pooled": fit_map(bg.Logit(FORMULA), data),
        "mixed": fit_map(bg.MixedLogit(FORMULA), data),
    }
    table = bg.compare(fits)
    assert table.attrs["by"] == "person"
    assert table["standing"].to_dict() == {"mixed": "best", "pooled": "worse"}
    mixed, pooled = (bg.loo(fits[name], by="person").elpd_i for name in table.index)
    assert table.loc["pooled", "elpd_diff"] == pytest.approx(float((pooled - mixed).sum()))
    expected_dse = float((pooled - mixed).std(ddof=1)) * 50**0.5
    assert table.loc["pooled", "dse"] == pytest.approx(expected_dse)


@pytest.mark.filterwarnings("ignore:.*Pareto k")
@pytest.mark.parametrize("by", ["choice", "person"])
def test_pairing_is_invariant_to_row_order_and_aggregation(by):
    data = simulate_panel(0, "recurring", persons=30)
    # As text, the persons also sort differently.
    shuffled = read_panel(data.to_frame().sample(frac=1, random_state=0).astype({"person": str}))
    narrow = fit_map(bg.Logit("quality"), data)
    tables = [
        bg.compare({"narrow": narrow, "full": fit_map(bg.Logit(FORMULA), x)}, by=by)
        for x in (data, shuffled)
    ]
    assert tables[1]["dse"].max() == pytest.approx(tables[0]["dse"].max(), rel=1e-3)


def test_stacking_weights_do_not_underflow_for_long_panels():
    data = simulate_panel(0, tastes="same", persons=12, tasks=1000)
    table = bg.compare({x: fit_map(bg.Logit(x), data) for x in ("price", FORMULA)})
    assert table["weight"].to_numpy() == pytest.approx([1, 0], abs=1e-3)


def test_incomparable_fits_and_invalid_arguments_raise():
    data, model = simulate_panel(0, persons=20), bg.Logit(FORMULA)
    first = fit_map(model, data)
    with pytest.raises(bg.ModelError, match="different data"):
        bg.compare({"a": first, "b": fit_map(model, simulate_panel(1, persons=20))})
    frame = data.to_frame().assign(weight=lambda x: np.where(x["person"] < 5, 3, 1))
    with pytest.raises(bg.ModelError, match="weigh"):
        bg.compare({"a": first, "b": fit_map(model, read_panel(frame, weight="weight"))})
    with pytest.raises(bg.ModelError, match="two or more"):
        bg.compare([first, first])
    with pytest.raises(bg.ModelError, match="no criterion"):
        bg.compare({"a": first, "b": first}, criterion="aic")


@pytest.mark.filterwarnings("ignore:.*Pareto k")
@pytest.mark.parametrize("by", ["choice", "person"])
def test_rankings_are_paired_by_person_and_reordered_ones_raise(by):
    frame = simulate_panel(0, persons=20, tasks=3).to_frame()
    frame["rank"] = (frame["price"] - frame["chosen"]).groupby(frame["task"]).rank()
    roles = {"ranking": "task", "item": "option", "rank": "rank", "person": "person"}
    # As text, the persons sort differently.
    data, resorted, reversed_rows = (
        bg.RankingData.from_long(x, **roles)
        for x in (frame, frame.astype({"person": str}), frame[::-1])
    )
    worths, model = fit_map(bg.PlackettLuce(), data), bg.PlackettLuce("price")
    original, resorted_table = (
        bg.compare({"a": worths, "b": fit_map(model, x)}, by=by) for x in (data, resorted)
    )
    assert original["dse"].max() == pytest.approx(resorted_table["dse"].max())
    with pytest.raises(bg.ModelError, match="another order"):
        bg.compare({"a": worths, "b": fit_map(model, reversed_rows)}, by=by)


@pytest.mark.filterwarnings("ignore::bayes_gpua.FitWarning")
def test_loo_by_set_equals_refits_without_each_set():
    data, models = bg.datasets.pc(), {"logit": bg.Logit("cpu", c=0), "GP_UA": bg.GPUA("cpu")}
    fits = {name: model.fit(data, method="map", seed=0) for name, model in models.items()}
    expected = []
    for task in range(3):
        refit = models["logit"].fit(data.subset(np.arange(3) != task), method="map")
        test = data.subset([task])
        expected.append(refit.score(test)["log_likelihood"] * test.n_choices)
    np.testing.assert_allclose(bg.loo(fits["logit"], by="set").elpd_i, expected)
    table = bg.compare(fits, by="set")
    assert table.loc["logit", "elpd"] == pytest.approx(sum(expected))
    assert table.index[0] == "GP_UA"
    assert table.attrs["by"] == "set"


@pytest.mark.filterwarnings("ignore::bayes_gpua.FitWarning")
def test_loo_by_set_applies_draws_and_refit():
    fit = bg.Logit("cpu").fit(bg.datasets.pc(), method="laplace", seed=0)
    default, thinned = bg.loo(fit, by="set"), bg.loo(fit, by="set", draws=100)
    assert (default.n_samples, thinned.n_samples) == (2000, 100)
    assert thinned.elpd != default.elpd
    assert thinned.elpd == pytest.approx(default.elpd, abs=1)
    assert '"laplace"' in bg.loo(fit, by="set", draws=100, refit=True).notes[0]
    with pytest.raises(bg.ModelError, match="WAIC does not support"):
        bg.waic(fit, by="set")
    with pytest.raises(bg.ModelError, match="only one choice set"):
        bg.loo(bg.Logit("cpu").fit(fit.data.subset([0]), method="map"), by="set")


def test_rankings_are_compared_by_item_set():
    orders = [list(x) for x in ("abc", "bac", "abd", "dab", "bcd", "cbd", "acd", "adc")]
    data = bg.RankingData.from_orders(orders, partial="subset")
    fits = {str(c): bg.PlackettLuce(c=c).fit(data, method="map", seed=0) for c in (0.5, 5)}
    assert bg.loo(fits["5"], by="set").elpd_i.sizes == {"set": 4}
    assert bg.compare(fits, by="set").attrs["by"] == "set"
