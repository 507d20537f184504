"""Price as levels, the ownership of sales, and the interval of the best price."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy.special import softmax

import bayes_gpua as bg
from benchmarks.calibration import optimization
from tests.postestimation.respondents import PRICES, PRODUCTS, get_fit
from tests.postestimation.storage_plans import get_coefficients


def get_price_worths():
    w = get_coefficients(get_fit("levels"))
    return w, np.array([0, *(w[f"price[{x}]"] for x in PRICES[1:])])


def test_price_curve_interpolates_between_levels():
    w, worths = get_price_worths()
    options = PRODUCTS | {"theirs": PRODUCTS["theirs"] | {"price": 22}}
    curve = bg.price_curve(get_fit("levels"), options, target="ours")
    rival = w["brand[b]"] + 3 * w["size"] + np.interp(22, PRICES, worths)
    own = 2 * w["size"] + np.interp(curve.table.index, PRICES, worths)
    expected = [softmax([x, rival, w["outside"]])[0] for x in own]
    assert_allclose(curve.table["share"], expected)
    assert len(curve.table) == 41 and not curve.table["unfamiliar"].any()
    beyond = bg.price_curve(get_fit("levels"), options, target="ours", prices=[30, 40]).table
    assert list(beyond["unfamiliar"]) == [False, True]
    own = 2 * w["size"] + 1.5 * worths[-1]
    assert beyond["share"][40] == pytest.approx(softmax([own, rival, w["outside"]])[0])


def test_willingness_to_pay_inverts_the_interpolated_part_worths():
    w, worths = get_price_worths()
    answer = bg.willingness_to_pay(get_fit("levels"), PRODUCTS, target="ours", change={"size": 4})
    expected = np.interp(2 * w["size"] - worths[1], -worths, PRICES) - 15
    assert expected > 5  # Past the next level.
    assert answer.table["estimate"].item() == pytest.approx(expected)


def test_predict_still_rejects_an_untested_level():
    with pytest.raises(bg.FormulaError, match="no coefficient"):
        get_fit("levels").predict({"ours": PRODUCTS["ours"] | {"price": 17}})


@pytest.mark.parametrize(
    ("settings", "measure", "margins"),
    [
        ({}, "revenue", [15, 0]),
        ({"rivals": []}, "revenue", [15, 20]),
        ({"margin": 4}, "profit", [4, 0]),
        ({"margin": {"ours": 4}}, "profit", [4, 0]),
        ({"margin": "margin"}, "profit", [4, 0]),
        ({"margin": {"ours": 4, "theirs": 6}}, "profit", [4, 6]),
    ],
)
def test_price_curve_counts_only_the_sellers_own_sales(settings, measure, margins):
    fit = get_fit("logit")
    options = pd.DataFrame.from_dict(PRODUCTS, orient="index").assign(margin=[4, None])
    curve = bg.price_curve(fit, options, target="ours", prices=[15, 20], **settings)
    expected = fit.predict(options)["probability"][:2] @ np.array(margins)
    assert curve.table.loc[15, measure] == pytest.approx(expected)
    assert curve.measure == measure and measure.capitalize() in repr(curve)


def test_best_price_interval_covers_the_optimum_under_lognormal_sensitivity():
    results = [optimization.run_price_study(bg.Logit, 0.8, seed) for seed in range(5)]
    true, best, lower, upper = np.transpose(results)
    assert (best < true - 2).all()
    assert ((lower < true) & (true < upper)).all()


def test_best_price_interval_is_narrow_without_heterogeneity():
    true, _, lower, upper = optimization.run_price_study(bg.Logit, 0, 0)
    assert lower < true < upper < lower + 5
