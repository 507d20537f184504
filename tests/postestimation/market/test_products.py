from itertools import combinations, product

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import bayes_gpua as bg
from bayes_gpua.postestimation.market.product_space import ProductLineSpace
from tests.postestimation.respondents import PRICES, PRODUCTS, generate_choices, get_fit

SLOW_INTERACTION = pytest.param("interaction", marks=pytest.mark.slow)
COSTS = {"base": 1, "brand": {"=a": 0, "b": 4, "c": 1}, "size": 2.5}
LEVELS = {"brand": ["=a", "b"], "size": [1, 4], "price": [15, 30]}
MARKET = PRODUCTS | {"old": {"brand": "c", "size": 1, "price": 10}}


def compute_margin(profile):
    return profile["price"] - 1 - COSTS["brand"][profile["brand"]] - 2.5 * profile["size"]


def predict_profits(fit, lines):
    """Predict the profit of each list of profiles, against the option "theirs"."""
    rows = [
        {**profile, "task": task, "option": option, "margin": option and compute_margin(profile)}
        for task, line in enumerate(lines)
        for option, profile in enumerate([PRODUCTS["theirs"], *line])
    ]
    table = pd.DataFrame(rows)
    predicted = fit.predict(table, new_people=True)["probability"]
    return (predicted * table["margin"]).groupby(table["task"]).sum().to_numpy()


def list_profiles(levels):
    return [dict(zip(levels, values, strict=True)) for values in product(*levels.values())]


@pytest.mark.parametrize("name", ["levels", "classes", SLOW_INTERACTION, "context"])
def test_result_equals_enumeration(name):
    fit, settings = get_fit(name), {"costs": COSTS, "levels": LEVELS, "extrapolate": True}
    rule = {"brand": "b", "size": [4]}
    best = bg.optimize_products(
        fit, MARKET, products=["ours", "new"], keep="old", prohibited=rule, **settings
    )
    profiles = [x for x in list_profiles(LEVELS) if (x["brand"], x["size"]) != ("b", 4)]
    lines = [[*pair, MARKET["old"]] for pair in combinations(profiles, 2)]
    *profits, current = predict_profits(fit, [*lines, [MARKET["ours"], MARKET["old"]]])
    assert best.exact and best.measure == "profit"
    assert all(x in best.products.values() for x in lines[np.argmax(profits)][:2])
    assert best.value.lower < best.value.estimate <= max(profits) + 1e-9
    assert best.value.estimate - best.gain.estimate == pytest.approx(current)
    assert best.probability_better == (best.gain.draws > 0).mean()


@pytest.mark.parametrize("name", ["classes", SLOW_INTERACTION])
def test_local_search_finds_the_enumerated_optimum(name, monkeypatch):
    monkeypatch.setattr(ProductLineSpace, "max_cost", 1000)
    fit = get_fit(name)
    best = bg.optimize_products(fit, {"theirs": PRODUCTS["theirs"]}, products=2, costs=COSTS)
    profiles = list_profiles({"brand": ["=a", "b", "c"], "size": [1, 2, 3, 4], "price": PRICES})
    *profits, found = predict_profits(fit, [*combinations(profiles, 2), best.products.values()])
    assert not best.exact and best.gain is None
    assert found == pytest.approx(max(profits))


def test_share_objective_respects_each_products_own_levels():
    products = {"ours": {"brand": "=a", "price": [17.5, 20]}, "old": {"size": 2, "price": 30}}
    fit = get_fit("levels")
    best = bg.optimize_products(fit, MARKET, products=products, objective="share")
    assert best.products["ours"] == {"brand": "=a", "size": 4, "price": 17.5}
    assert best.products["old"] == {"brand": "b", "size": 2, "price": 30}
    shares = bg.what_if(fit, MARKET | best.products).table["before"]
    assert_allclose(best.table["share"], shares[list(products)])


def test_segment_gets_the_product_that_it_prefers():
    def optimize_size(segment):
        people = {"segment": segment}
        best = bg.optimize_products(get_fit("classes"), products="new", people=people)
        return best.products["new"]["size"]

    assert [optimize_size(1), optimize_size(2)] == [4, 1]


@pytest.mark.filterwarnings("ignore::bayes_gpua.FitWarning")
def test_indicator_columns_of_one_factor_stay_exclusive(monkeypatch):
    monkeypatch.setattr(ProductLineSpace, "max_cost", 1000)
    data = generate_choices()
    frame = data.to_frame()
    frame = frame.assign(**{x[-1]: 1 * (frame["brand"] == x) for x in ("=a", "b", "c")})
    fit = bg.Logit("a + b + c + price").fit(data.like(frame), method="map", draws=20, seed=1)
    best = bg.optimize_products(fit, products=2)
    assert (best.table[["a", "b", "c"]].sum(axis=1) == 1).all()


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"products": []}, "1 to 12 labels"),
        ({"products": "none"}, "outside option"),
        ({"keep": "ours"}, "both products= and keep="),
        ({"costs": {"brand": {"b": 1}}}, "no number for brand at"),
        ({"costs": {"brand": 1}}, "no number for brand at"),
        ({"costs": {"sise": 1}}, "Did you mean 'size'"),
        ({"costs": COSTS, "objective": "share"}, "no effect"),
        ({"prohibited": {"brand": "d"}}, "brand has no 'd'"),
        ({"prohibited": [{"price": PRICES}]}, "No line of distinct products"),
        ({"levels": {"price": [100]}}, "outside its training range"),
        ({"levels": {"price": ["low"]}}, "must be numbers"),
        ({"options": generate_choices()}, "one choice set"),
    ],
)
def test_invalid_arguments_raise_informative_errors(settings, message):
    with pytest.raises(bg.BayesGpuaError, match=message):
        bg.optimize_products(get_fit("logit"), **{"options": MARKET, "products": "ours"} | settings)
