"""Willingness to pay, elasticities, part-worths and importances."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy.optimize import brentq
from scipy.special import logit

import bayes_gpua as bg
from bayes_gpua.postestimation.root_finding import find_nearest_roots
from bayes_gpua.postestimation.simulator import scenarios
from tests.postestimation.storage_plans import (
    PLANS,
    generate_tasks,
    get_coefficients,
    get_fit,
    predict_shares,
    replace_attributes,
)


@pytest.mark.parametrize(
    ("kind", "options", "target", "tolerance"),
    [("logit", PLANS, "pro", 1e-9), ("logit none", PLANS, None, 1e-6), ("logit", None, None, 1e-6)],
)
def test_logit_willingness_to_pay_equals_coefficient_ratio(kind, options, target, tolerance):
    fit = get_fit(kind)
    answer, w = bg.willingness_to_pay(fit, options, target=target), get_coefficients(fit)
    assert list(answer.table.index) == ["storage", "support[mail]", "support[phone]"]
    assert_allclose(answer.table["estimate"], -w[answer.table.index] / w["price"], rtol=tolerance)
    draws = np.array([draw["w"] for draw in fit.draws()])
    assert_allclose(answer.draws, -draws[:, 1:] / draws[:, :1], rtol=tolerance)
    assert (answer.table[["demand_rises", "not_unique"]] == 0).all(axis=None)


@pytest.mark.parametrize("kind", ["gpua none", "mixed none", "log price", "traits"])
@pytest.mark.parametrize("change", [{"storage": 700, "support": "phone"}, {"storage": 300}])
def test_compensating_price_restores_share(kind, change):
    fit = get_fit(kind)
    answer = bg.willingness_to_pay(fit, PLANS, target="pro", change=change)

    def predict_share(table):
        people = [table.assign(task=x, income=x) for x in (1, 2, 3)]
        return predict_shares(fit, pd.concat(people))["pro"]

    restored = replace_attributes(
        PLANS, "pro", price=15 + answer.table["estimate"].item(), **change
    )
    assert predict_share(restored) == pytest.approx(predict_share(PLANS), rel=1e-3)


def test_log_price_willingness_to_pay_is_proportional_to_price():
    fit = get_fit("log price")
    w = get_coefficients(fit)
    for target, price in (("basic", 9), ("max", 21)):
        table = bg.willingness_to_pay(fit, PLANS, target=target, attributes="support").table
        expected = price * np.expm1(-w["support[phone]"] / w["np.log(price)"])
        assert table.loc["support[phone]", "estimate"] == pytest.approx(expected, rel=1e-4)


def test_willingness_to_pay_stays_within_spline_domain():
    model = bg.Logit("bs(price, df=4) + storage")
    fit = model.fit(get_fit("logit").data, method="map", draws=20, seed=1)
    answer = bg.willingness_to_pay(fit, PLANS, target="pro", change={"storage": 600})
    restored = replace_attributes(
        PLANS, "pro", storage=600, price=15 + answer.table["estimate"].item()
    )
    assert predict_shares(fit, restored)["pro"] == pytest.approx(
        predict_shares(fit, PLANS)["pro"], rel=1e-3
    )


def test_demand_rises_counts_draws_with_positive_price_slope():
    data = bg.Logit("price + storage").simulate(generate_tasks(300), w=[0, 0.004], seed=2)
    fit = bg.Logit("price + storage").fit(data, method="map", draws=200, seed=1)
    row = bg.willingness_to_pay(fit, PLANS, target="pro").table.loc["storage"]
    rising = np.mean([draw["w"][0] > 0 for draw in fit.draws()])
    assert 0.05 < rising < 0.95
    assert row["demand_rises"] == pytest.approx(rising)


def test_non_monotonic_demand_has_two_roots_or_none():
    model, values = bg.Logit("price + I(price**2) + storage"), [1.2, -0.04, 0.004]
    fit = model.fit(
        model.simulate(generate_tasks(), w=values, seed=2), method="map", draws=50, seed=1
    )
    options = replace_attributes(PLANS, "pro", price=17)
    better, worse = (
        bg.willingness_to_pay(fit, options, target="pro", change={"storage": x}).table.iloc[0]
        for x in (600, 150)
    )
    w = get_coefficients(fit)
    root = brentq(
        lambda p: w.iloc[0] * (p - 17) + w.iloc[1] * (p**2 - 289) + 100 * w.iloc[2], 17, 30
    )
    assert better["estimate"] == pytest.approx(root - 17)
    assert better["not_unique"] == worse["not_unique"] == 1
    assert worse["estimate"] == -np.inf


def test_find_nearest_roots_selects_root_nearest_zero():
    grid = np.linspace(-4, 4, 17)
    curves = np.array([(grid - 1.2) * (grid + 2.3), grid**2 + 1, grid, 0.7 + grid**3])
    assert_allclose(
        find_nearest_roots(grid, curves), [1.2, np.nan, 0, -(0.7 ** (1 / 3))], atol=1e-9
    )


def test_logit_elasticities_match_closed_form():
    fit = get_fit("logit none")
    matrix = bg.elasticities(fit, PLANS).matrix
    share = predict_shares(fit, PLANS)[PLANS["plan"]].to_numpy()
    expected = get_coefficients(fit)["price"] * PLANS["price"].to_numpy() * (np.eye(4, 3) - share)
    assert list(matrix.index) == ["basic", "pro", "max", "none"]
    assert_allclose(matrix, expected, rtol=1e-6)


@pytest.mark.parametrize("kind", ["gpua none", "mixed none"])
def test_elasticities_match_finite_difference(kind):
    fit = get_fit(kind)
    matrix = bg.elasticities(fit, PLANS, price="storage").matrix
    after = predict_shares(fit, replace_attributes(PLANS, "max", storage=800.0008))
    assert_allclose(
        matrix["max"], (after / predict_shares(fit, PLANS) - 1)[matrix.index] * 1e6, atol=1e-4
    )


@pytest.mark.parametrize("kind", ["logit none", "mixed"])
def test_logit_part_worths_equal_centred_coefficients(kind):
    fit, levels = get_fit(kind), {"price": [10, 15, 23], "storage": [200, 800]}
    worths, w = bg.part_worths(fit, PLANS, levels=levels).table["estimate"], get_coefficients(fit)
    support = np.array([0, w["support[mail]"], w["support[phone]"]])
    assert_allclose(worths["price"], w["price"] * np.array([-6, -1, 7]))
    assert_allclose(worths["storage"], w["storage"] * np.array([-300, 300]))
    assert_allclose(worths["support"][["forum", "mail", "phone"]], support - support.mean())


def test_part_worths_with_context_are_mean_log_odds():
    fit = get_fit("gpua")
    worths = bg.part_worths(fit, PLANS, levels={"price": [10, 20]}).table["estimate"]["price"]
    odds = [
        np.mean(
            [
                logit(predict_shares(fit, replace_attributes(PLANS, x, price=price))[x])
                for x in PLANS["plan"]
            ]
        )
        for price in (10, 20)
    ]
    assert_allclose(worths, odds - np.mean(odds))


@pytest.mark.parametrize("kind", ["gpua none", "mixed"])
def test_part_worths_are_invariant_to_batch_size(kind, monkeypatch):
    expected = bg.part_worths(get_fit(kind), PLANS).table
    monkeypatch.setattr(scenarios, "_BATCH_COST", 100)
    pd.testing.assert_frame_equal(bg.part_worths(get_fit(kind), PLANS).table, expected, atol=1e-12)


def test_importances_are_normalized_part_worth_ranges():
    fit = get_fit("logit")
    ranges = bg.part_worths(fit).table["estimate"].groupby("attribute").agg(np.ptp)
    table = bg.importances(fit).table
    assert_allclose(table["estimate"], (ranges / ranges.sum()).sort_values(ascending=False))
    assert (table["lower"] < table["estimate"]).all() and (table["estimate"] < table["upper"]).all()


def test_importances_average_over_tastes():
    fit, levels = get_fit("mixed"), {"price": [10, 20], "storage": [200, 800], "support": ["mail"]}
    w = get_coefficients(fit)
    taste = w["storage"] + w["w_sd[storage]"] * np.random.default_rng(0).standard_normal(100_000)
    expected = np.mean(600 * abs(taste) / (600 * abs(taste) + 10 * abs(w["price"])))
    table = bg.importances(fit, PLANS, levels=levels).table
    assert table.loc["storage", "estimate"] == pytest.approx(expected, abs=0.005)


def test_part_worths_require_group_argument():
    fit = get_fit("groups")
    with pytest.raises(bg.ModelError, match="group="):
        bg.part_worths(fit)
    levels = {"price": [10, 20]}
    worths = bg.part_worths(fit, group="home", levels=levels).table["estimate"]["price"]
    home = PLANS.assign(shop="home")
    low_price, high_price = (
        logit(predict_shares(fit, replace_attributes(home, "pro", price=x))["pro"])
        for x in (10, 20)
    )
    assert worths[10] == pytest.approx((low_price - high_price) / 2)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"price": "cost"}, "Choose from 'price'"),
        ({"price": "support"}, "factor"),
        ({"change": {"price": 3}}, "other than price"),
        ({"change": {"storage": 3}, "attributes": "support"}, "either"),
        ({"target": "none"}, "buying nothing"),
    ],
)
def test_invalid_arguments_raise_informative_errors(settings, message):
    with pytest.raises(bg.ModelError, match=message):
        bg.willingness_to_pay(get_fit("logit none"), PLANS, **settings)
