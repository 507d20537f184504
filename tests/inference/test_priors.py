"""Vector-valued priors, and numbers that fix a parameter."""

import numpy as np
import pytest
from scipy.optimize import minimize_scalar

import bayes_gpua as bg
from tests.results import saved_fits

FORMULA = "price + quality"
DATA, PANEL = saved_fits.build_choice_data(), saved_fits.build_choice_data(person="person")


def summarize_map(model, data=DATA):
    return model.fit(data, method="map", seed=0, draws=200).summary()


def test_vector_prior_equals_priors_by_row_and_survives_save_load(tmp_path):
    model = bg.Logit(FORMULA, priors={"w": bg.Normal(np.array([0, 2]), [0.01, 0.1])})
    by_row = {"w[price]": bg.Normal(0, 0.01), "w[quality]": bg.Normal(2, 0.1)}
    assert summarize_map(model).equals(summarize_map(bg.Logit(FORMULA, priors=by_row)))
    model.fit(DATA, method="map").save(tmp_path / "fit.nc")
    assert bg.load(tmp_path / "fit.nc").model == model


def test_vector_prior_applies_to_hyperparameters_and_items():
    model = bg.MixedLogit(FORMULA, priors={"w_sd": bg.LogNormal([0.02, 0.5], 1e-3)})
    np.testing.assert_allclose(summarize_map(model, PANEL)["estimate"][2:], [0.02, 0.5], rtol=1e-3)
    model = bg.PlackettLuce(priors={"log_worth": bg.Normal([-3, 0, 1, 2], 1e-4)})
    estimates = summarize_map(model, saved_fits.build_ranking_data())["estimate"]
    np.testing.assert_allclose(estimates, [-3, 0, 1, 2], atol=1e-3)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: bg.Normal([0, 1], [1, 2, 3]), "of one length"),
        (lambda: bg.Normal("0", 1), "needs numbers"),
        (lambda: bg.Uniform([0, 1], 1), "lower < upper"),
        (lambda: bg.Logit(FORMULA, priors={"w": bg.Normal([0] * 3, 1)}).build(DATA), "3 elements"),
        (lambda: bg.GPUA(FORMULA, priors={"xi": bg.Exponential([1, 2])}).build(DATA), "2 elements"),
        (lambda: bg.GPUA(FORMULA, priors={"xi": -1}).build(DATA), "xi is positive"),
    ],
)
def test_invalid_prior_is_rejected(call, message):
    with pytest.raises(bg.ModelError, match=message):
        call()


@pytest.mark.parametrize("method", ["map", "laplace"])
def test_fixed_coefficient_matches_offset_likelihood(method):
    price, quality = (DATA.frame[name].to_numpy().reshape(-1, 3) for name in ("price", "quality"))

    def compute_loss(slope):
        utility = slope * quality - 0.1 * price
        return np.logaddexp.reduce(utility, axis=1).sum() - utility.ravel() @ DATA.counts

    fit = bg.Logit(FORMULA, c=0, priors={"w[price]": -0.1}).fit(DATA, method=method, seed=0)
    expected, tolerance = [-0.1, minimize_scalar(compute_loss).x], 1e-6 if method == "map" else 0.02
    np.testing.assert_allclose(fit.summary()["estimate"], expected, atol=tolerance)
    assert fit.summary().loc["w[price]", "sd"] < 1e-12


@pytest.mark.parametrize(
    ("model_class", "settings"),
    [
        (bg.GPUA, {"features": bg.Linear(), "tastes": None}),
        (bg.MixedLogit, {}),
        (bg.Logit, {"tastes": bg.LatentClasses(2)}),
        (bg.RandomRegret, {}),
    ],
)
def test_fixed_coefficient_is_constant_in_every_model(model_class, settings):
    summary = summarize_map(model_class(FORMULA, priors={"w[price]": -0.03}, **settings), PANEL)
    np.testing.assert_allclose(summary.filter(like="price", axis=0)[["lower", "upper"]], -0.03)


def test_fixed_coefficient_matches_narrow_prior_with_ties():
    data = saved_fits.build_ranking_data(has_ties=True)
    fixed, narrow = (
        summarize_map(bg.PlackettLuce("price", priors={"w": prior}), data)["estimate"]
        for prior in (-1, bg.Normal(-1, 1e-6))
    )
    np.testing.assert_allclose(fixed, narrow, rtol=1e-5)


def test_fixed_hyperparameter_matches_model_argument():
    by_prior, by_argument = (
        summarize_map(bg.GPUA(FORMULA, features=bg.Linear(), xi=1, **settings))["estimate"]
        for settings in ({"priors": {"eta": 0.3}}, {"eta": 0.3})
    )
    np.testing.assert_allclose(by_prior[by_argument.index], by_argument, rtol=0.05)
