"""`offset()` adds a column to the utility with the coefficient 1."""

import numpy as np
import pandas as pd
import pytest
from scipy.optimize import minimize_scalar
from scipy.special import softmax

import bayes_gpua as bg
from tests.results import saved_fits

DATA, PANEL = saved_fits.build_choice_data(), saved_fits.build_choice_data(person="person")
OPTIONS = pd.DataFrame({"price": [90.0, 100, 130], "quality": [2, 3, 3.5]}, index=[*"abc"])

pytestmark = pytest.mark.filterwarnings("ignore::bayes_gpua.FitWarning")


def fit_map(model, data=DATA):
    return model.fit(data, method="map", seed=0, draws=50)


def test_offset_matches_literal_likelihood_in_fit_prediction_and_answers(tmp_path):
    price, quality = (DATA.frame[name].to_numpy().reshape(-1, 3) for name in ("price", "quality"))

    def compute_loss(slope):
        return -np.log(softmax(slope * quality - 0.05 * price, axis=1)).ravel() @ DATA.counts

    fit_map(bg.Logit("quality + offset(-0.05 * price)", c=0)).save(tmp_path / "fit.nc")
    fit, slope = bg.load(tmp_path / "fit.nc"), minimize_scalar(compute_loss).x
    assert fit.summary()["estimate"].to_dict() == {"w[quality]": pytest.approx(slope, abs=1e-6)}
    expected = softmax(OPTIONS @ [-0.05, slope])
    np.testing.assert_allclose(fit.predict(OPTIONS)["probability"], expected, atol=1e-6)
    willingness = bg.willingness_to_pay(fit, OPTIONS).table["estimate"]
    np.testing.assert_allclose(willingness, slope / 0.05, rtol=1e-3)


@pytest.mark.parametrize(
    ("model_class", "data", "settings"),
    [
        (bg.Logit, saved_fits.build_choice_data(outside="none"), {}),
        (bg.Logit, saved_fits.build_choice_data(outside="none"), {"nest_outside": True}),
        (bg.Logit, PANEL, {"tastes": bg.RandomTastes(["quality"])}),
        (bg.Logit, PANEL, {"tastes": bg.LatentClasses(2), "c": 1}),
        (bg.PlackettLuce, saved_fits.build_ranking_data(), {}),
        (bg.PlackettLuce, saved_fits.build_ranking_data(has_ties=True), {}),
    ],
)
def test_offset_equals_fixed_coefficient(model_class, data, settings):
    other = "I(1 / price)" if model_class is bg.PlackettLuce else "quality"
    actual = fit_map(model_class(f"{other} + offset(-0.04 * price)", **settings), data).summary()
    model = model_class(f"{other} + price", priors={"w[price]": -0.04}, **settings)
    expected = fit_map(model, data).summary().loc[actual.index]
    assert (abs(actual["estimate"] - expected["estimate"]) < 0.05 * expected["sd"]).all()


def test_gpua_adds_offset_after_shrinkage_and_simulates_it():
    model = bg.GPUA("quality + offset(price / 10)", features=bg.Linear(), eta=1, xi=1, c=1)
    fit = fit_map(model)
    before, after = (
        fit.predict(OPTIONS.assign(price=x))["probability"] for x in ([0, 0, 0], [10, 0, -10])
    )
    np.testing.assert_allclose(after, softmax(np.log(before) + np.array([1, 0, -1])))
    simulated = model.simulate(
        DATA.like(DATA.frame.assign(price=DATA.frame["price"] * 100)), b=0, w=0
    )
    prices = simulated.frame["price"].to_numpy()
    np.testing.assert_equal(prices[simulated.counts > 0], prices.reshape(-1, 3).max(axis=1))


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (bg.Logit("quality:offset(price)"), "cannot be in an interaction"),
        (bg.Logit("I(2 * offset(price))"), "a term by itself"),
        (bg.Logit("quality + offset(brand)"), "should hold numbers"),
        (bg.Logit("offset(price)"), "no attributes"),
        (bg.GPUA("quality", similarity="offset(price)"), "only a model's own formula"),
    ],
)
def test_invalid_offset_is_rejected(model, message):
    with pytest.raises(bg.BayesGpuaError, match=message):
        fit_map(model)
