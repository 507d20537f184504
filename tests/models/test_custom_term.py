"""A user's function adds to the utility of any model that takes a formula."""

import numpy as np
import pandas as pd
import pymc as pm
import pytest
from scipy import stats
from scipy.optimize import minimize
from scipy.special import softmax

import bayes_gpua as bg
from bayes_gpua.io import stored_types
from tests.results import saved_fits

DATA, PANEL = saved_fits.build_choice_data(), saved_fits.build_choice_data(person="person")
OPTIONS = pd.DataFrame({"price": [90.0, 100, 70], "quality": [2, 3, 3.5]}, index=[*"abc"])

pytestmark = pytest.mark.filterwarnings("ignore::bayes_gpua.FitWarning")


@bg.register_term("tests.premium")
def penalize_premium(price, aversion, curvature):
    return -aversion * (1 + price - price.min(axis=1, keepdims=True)) ** curvature


TERM = bg.CustomTerm(
    penalize_premium, {"aversion": pm.HalfNormal.dist(1), "curvature": pm.Beta.dist(3, 2)}
)


def fit_map(model, data=DATA):
    return model.fit(data, method="map", seed=0, draws=100)


def test_mode_matches_literal_posterior_on_ragged_sets_with_outside_option():
    frame = saved_fits.build_choice_data(outside="none").frame.reset_index(drop=True)
    frame = frame[frame["chosen"] | (frame.index % 8 != 1)]
    roles = {"task": "task", "option": "option", "choice": "chosen", "outside": "none"}
    priors = {"w": bg.Normal(0, 1), "outside": bg.Normal(0, 3)}
    model = bg.Logit("quality", custom_terms=[TERM], priors=priors)
    actual = fit_map(model, bg.ChoiceData.from_long(frame, **roles)).summary()["estimate"]
    is_inside, tasks = (frame["option"] != "none").to_numpy(), frame["task"].to_numpy()
    price, quality = frame["price"].where(is_inside), frame["quality"].to_numpy()
    premium = (price - price.groupby(tasks).transform("min")).to_numpy()

    def compute_loss(x):
        w, outside, aversion, curvature = x
        utility = np.where(is_inside, w * quality - aversion * (1 + premium) ** curvature, outside)
        loss = np.log(np.bincount(tasks, np.exp(utility))).sum() - utility @ frame["chosen"]
        log_prior = stats.norm.logpdf([w, outside / 3, aversion]).sum()
        return loss - log_prior - stats.beta.logpdf(curvature, 3, 2)

    options = {"xatol": 1e-7, "fatol": 1e-10, "maxfev": 5000}
    expected = minimize(compute_loss, [0.5, 1, 0.2, 0.6], method="Nelder-Mead", options=options).x
    np.testing.assert_allclose(actual[["w[quality]", "outside", *TERM.priors]], expected, rtol=1e-3)


@pytest.mark.parametrize(
    ("model_class", "data", "settings"),
    [
        (bg.GPUA, DATA, {"features": bg.Linear(), "eta": 0.5, "xi": 1}),
        (bg.MixedLogit, PANEL, {}),
        (bg.Logit, PANEL, {"tastes": bg.LatentClasses(2, starts=1)}),
    ],
)
@pytest.mark.slow
def test_answers_and_saving_include_term(model_class, data, settings, tmp_path):
    fit = fit_map(model_class("quality", custom_terms=[TERM], **settings), data)
    fit.save(tmp_path / "fit.nc")
    loaded = bg.load(tmp_path / "fit.nc")
    assert loaded.predict(OPTIONS).equals(fit.predict(OPTIONS))
    # A cheaper option shrinks the concave penalty's difference between the other two.
    assert bg.context_effect(loaded, OPTIONS, target="b", competitor="a", added="c").estimate > 0
    assert "b" in str(bg.what_if(loaded, OPTIONS, change={"b": {"price": 95}}))
    baseline = fit_map(model_class("quality", **settings), data)
    assert bg.compare({"baseline": baseline, "custom": loaded}).index[0] == "custom"


def test_ranking_stage_recomputes_term_among_remaining_items():
    data = saved_fits.build_ranking_data()
    fit = fit_map(bg.PlackettLuce("", custom_terms=TERM), data)
    aversion, curvature = fit.summary()["estimate"]
    expected = 0
    for prices in data.frame["price"].to_numpy().reshape(-1, 4):
        for stage in range(3):
            utility = penalize_premium(prices[None, stage:], aversion, curvature)
            expected += np.log(softmax(utility)[0, 0]) / data.n_rankings
    assert fit.score()["log_likelihood"] == pytest.approx(expected)


@pytest.mark.slow
def test_nuts_agrees_with_importance_sampling():
    model = bg.Logit("quality", custom_terms=[TERM])
    actual, expected = (
        model.fit(DATA, method=x, seed=0, progress=False).summary() for x in ("nuts", "laplace")
    )
    assert (abs(actual["estimate"] - expected["estimate"]) < 0.2 * expected["sd"]).all()


def test_saving_and_loading_name_register_term(tmp_path, monkeypatch):
    fit = fit_map(bg.Logit("quality", custom_terms=[TERM]))
    fit.save(tmp_path / "fit.nc")
    monkeypatch.setattr(stored_types, "_STORED_FUNCTIONS", {})
    with pytest.raises(bg.FitFileError, match=r"register_term\('tests.premium'\)"):
        bg.load(tmp_path / "fit.nc")
    with pytest.raises(bg.FitFileError, match="register_term"):
        fit.save(tmp_path / "other.nc")


@pytest.mark.parametrize(
    ("function", "name", "message"),
    [
        (lambda price, slope: slope * price, "slop", "mean 'slope'"),
        (lambda slope: slope, "slope", "reads no column"),
        (lambda price, slope: slope * price.sum(axis=1), "slope", r"shape \(task, option\)"),
        (lambda price, slope: slope if price > 1 else 0, "slope", "pm.math"),
        (lambda price, w: w * price, "w", "Rename it"),
        (lambda prize, slope: slope * prize, "slope", "mean 'price'"),
        (lambda chosen, slope: slope * chosen, "slope", "the choices themselves"),
        (lambda price, slope: pm.math.log(slope * price), "slope", "not finite"),
    ],
)
def test_invalid_term_is_rejected(function, name, message):
    with pytest.raises(bg.BayesGpuaError, match=message):
        fit_map(bg.Logit("quality", custom_terms=bg.CustomTerm(function, {name: bg.Normal(0, 1)})))
