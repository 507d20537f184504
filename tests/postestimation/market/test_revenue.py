from itertools import combinations

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import bayes_gpua as bg
from bayes_gpua.postestimation.market import assortment
from tests.postestimation.storage_plans import (
    PLANS,
    generate_candidates,
    get_coefficients,
    get_fit,
    predict_share_draws,
    predict_shares,
    replace_attributes,
)


def predict_revenue(fit, table):
    return (predict_shares(fit, table) * table.set_index("plan")["margin"]).sum()


def compute_worths(fit, table):
    w = get_coefficients(fit)
    support = table["support"].map(lambda level: w.get(f"support[{level}]", 0))
    return np.exp(table["price"] * w["price"] + table["storage"] * w["storage"] + support)


@pytest.mark.parametrize("kind", ["gpua none", "mixed none"])
def test_best_assortment_and_probability_match_enumeration(kind):
    fit, table = get_fit(kind), generate_candidates(5)
    subsets = {" + ".join(x): table[table["plan"].isin(x)] for x in combinations(table["plan"], 3)}
    means = pd.Series({name: predict_revenue(fit, rows) for name, rows in subsets.items()})
    draws = pd.DataFrame(
        {
            name: predict_share_draws(fit, x).iloc[:, :3] @ x["margin"].to_numpy()
            for name, x in subsets.items()
        }
    )
    best = bg.best_line_up(fit, table, k=3, margin="margin", extrapolate=True)
    assert best.exact
    assert " + ".join(best.line_up) == means.idxmax()
    assert_allclose(best.table["estimate"], means.sort_values(ascending=False))
    assert best.probability_best == pytest.approx((draws.idxmax(axis=1) == means.idxmax()).mean())
    assert best.table["lower"].iloc[0] == pytest.approx(draws[means.idxmax()].quantile(0.025))
    assert best.revenue.lower < best.revenue.estimate < means.max()


@pytest.mark.parametrize(
    ("max_cost", "expected_text"), [(1_000_000, "all 1,001"), (200_000, "may exist")]
)
def test_approximate_search_finds_optimum_and_adds_note(monkeypatch, max_cost, expected_text):
    settings = {"k": 4, "margin": "margin", "extrapolate": True}
    exact = bg.best_line_up(get_fit("gpua none"), generate_candidates(14), **settings)
    monkeypatch.setattr(assortment._AssortmentSpace, "max_cost", max_cost)
    approximate = bg.best_line_up(get_fit("gpua none"), generate_candidates(14), **settings)
    assert exact.exact and not approximate.exact
    assert expected_text in approximate.notes[0]
    assert approximate.line_up == exact.line_up
    assert approximate.probability_best == pytest.approx(exact.probability_best, abs=0.03)


def test_search_respects_keep_rivals_and_multiple_sizes():
    fit, table = get_fit("logit none"), generate_candidates(6)
    margins = dict(zip(table["plan"][:5], table["margin"], strict=False))
    best = bg.best_line_up(fit, table, k=range(1, 4), margin=margins, keep="p2", rivals="p5")
    table = replace_attributes(table, "p5", margin=0).set_index("plan", drop=False)
    choices = [(*x, "p2") for n in range(3) for x in combinations(["p0", "p1", "p3", "p4"], n)]
    means = {tuple(sorted(x)): predict_revenue(fit, table.loc[[*x, "p5"]]) for x in choices}
    assert best.line_up == max(means, key=means.get)
    assert best.revenue.estimate == pytest.approx(max(means.values()))


def test_extrapolated_assortments_are_excluded_by_default():
    fit, table = (
        get_fit("logit none"),
        replace_attributes(generate_candidates(6), "p0", storage=3000),
    )
    best = bg.best_line_up(fit, table, k=2, margin="margin")
    assert "p0" not in best.line_up and "p0" in best.notes[0] and not best.unfamiliar
    extrapolated = bg.best_line_up(fit, table, k=2, margin="margin", extrapolate=True)
    assert "p0" in extrapolated.line_up and "storage is outside" in extrapolated.unfamiliar[0]
    with pytest.raises(bg.NotIdentifiedError, match="a set of 5"):
        bg.best_line_up(get_fit("gpua none"), table, k=5, margin="margin")


def test_outside_share_equals_logit_constant_and_adds_note():
    fit, table = get_fit("logit"), generate_candidates(6)
    with pytest.raises(bg.NotIdentifiedError, match="outside_share="):
        bg.best_line_up(fit, table, k=2, margin="margin")
    worth = compute_worths(fit, table)
    for current, reference in ((None, 2 * worth.mean()), (["p0", "p1", "p2"], worth[:3].sum())):
        best = bg.best_line_up(fit, table, k=2, margin="margin", outside_share=0.6, current=current)
        means = [
            (worth * table["margin"])[list(x)].sum() / (worth[list(x)].sum() + 1.5 * reference)
            for x in combinations(range(6), 2)
        ]
        assert best.revenue.estimate == pytest.approx(max(means))
        assert best.notes[0].startswith("Assumption")


@pytest.mark.parametrize("kind", ["gpua", "mixed", "traits"])
def test_outside_share_holds_in_reference_assortment(kind):
    arguments = {"today": ["basic", "pro"], "less": ["pro"], "more": ["basic", "pro", "max"]}
    answer = bg.revenue(get_fit(kind), PLANS, line_ups=arguments, margin=1, outside_share=0.7)
    assert answer.table.loc["today", "share"] == pytest.approx(0.3)
    assert answer.table.loc["less", "share"] < 0.3 < answer.table.loc["more", "share"]


def test_revenue_treats_each_task_as_an_assortment():
    repriced = replace_attributes(PLANS[1:], "pro", price=18, margin=11)
    table = pd.concat([PLANS[:2].assign(task="today"), repriced.assign(task="next")])
    fit = get_fit("gpua none")
    answer = bg.revenue(fit, table, margin="margin").table
    assert_allclose(
        answer["estimate"][["today", "next"]],
        [predict_revenue(fit, x) for x in (PLANS[:2], repriced)],
    )
    assert answer["difference"].iloc[1] == pytest.approx(answer["estimate"].diff().iloc[1])

    current, worth = (
        compute_worths(get_fit("logit"), PLANS[:2]),
        compute_worths(get_fit("logit"), repriced),
    )
    answer = bg.revenue(get_fit("logit"), table, margin="margin", outside_share=0.5).table
    expected = worth @ repriced["margin"] / (worth.sum() + current.sum())
    assert answer.loc["next", "estimate"] == pytest.approx(expected)


def test_price_curve_matches_prediction_at_each_price():
    fit, prices = get_fit("gpua none"), [10, 14, 18, 60]
    curve = bg.price_curve(fit, PLANS, target="pro", prices=prices, margin="margin")
    tables = [replace_attributes(PLANS, "pro", price=x, margin=x - 7) for x in prices]
    assert_allclose(curve.table["share"], [predict_shares(fit, x)["pro"] for x in tables])
    assert_allclose(curve.table["profit"], revenues := [predict_revenue(fit, x) for x in tables])
    assert list(curve.table["unfamiliar"]) == [False, False, False, True]
    assert curve.best_price == prices[np.argmax(revenues[:3])]
    assert curve.best_value.lower < curve.best_value.estimate <= max(revenues[:3]) + 1e-9


def test_price_curve_revenue_requires_outside_option_or_share():
    fit = get_fit("logit")
    curve = bg.price_curve(fit, PLANS, target="pro")
    assert "revenue" not in curve.table and curve.best_price is None and curve.demand_rises == 0
    curve = bg.price_curve(fit, PLANS, target="pro", prices=[15, 20], outside_share=0.5, rivals=[])
    repriced = replace_attributes(PLANS, "pro", price=20)
    worth = compute_worths(fit, repriced)
    expected = worth @ repriced["price"] / (worth.sum() + compute_worths(fit, PLANS).sum())
    assert curve.table.loc[20, "revenue"] == pytest.approx(expected)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"k": 4}, "the 3 candidates"),
        ({"k": 1.5}, "an integer"),
        ({"k": 1, "keep": ["pro", "max"]}, "keep="),
        ({"margin": "margins"}, "Did you mean 'margin'"),
        ({"margin": {"pro": 1}}, "no number for basic, max"),
        ({"margin": [1, 2, 3]}, "a mapping from option"),
        ({"outside_share": 0.5}, "Leave out outside_share"),
    ],
)
def test_invalid_arguments_raise_informative_errors(settings, message):
    with pytest.raises(bg.BayesGpuaError, match=message):
        bg.best_line_up(get_fit("logit none"), PLANS, **{"k": 2, "margin": "margin"} | settings)
