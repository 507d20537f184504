import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import bayes_gpua as bg
from bayes_gpua.postestimation.context import decoys
from tests.plug_in import make_plug_in
from tests.postestimation.storage_plans import (
    FORMULA,
    PLANS,
    get_fit,
    predict_share_draws,
    predict_shares,
)

PAIR = PLANS[:2]


def add_decoy(price, storage):
    return pd.concat([PAIR, PAIR[1:].assign(plan="decoy", price=price, storage=storage)])


@pytest.mark.parametrize("kind", ["gpua none", "mixed none"])
def test_decoy_map_matches_prediction_at_each_position(kind):
    fit = get_fit(kind)
    table = bg.decoy_map(fit, PAIR, target="pro", points=3).table
    before, draws = predict_shares(fit, PAIR)["pro"], predict_share_draws(fit, PAIR)["pro"]
    for position, cell in table[1::2].iterrows():
        after = predict_shares(fit, add_decoy(*position))
        assert cell["estimate"] == pytest.approx(after["pro"] - before)
        assert cell["decoy_share"] == pytest.approx(after["decoy"])
        effects = predict_share_draws(fit, add_decoy(*position))["pro"] - draws
        assert cell["upper"] == pytest.approx(effects.quantile(0.975))


def test_decoy_map_with_competitor_matches_context_effect():
    fit, arguments = get_fit("gpua"), {"target": "pro", "competitor": "basic"}
    table = bg.decoy_map(fit, PAIR, x="storage", y="price", points=3, **arguments).table
    storage, price = table.index[5]
    effect = bg.context_effect(fit, add_decoy(price, storage), added="decoy", **arguments)
    assert table["estimate"].iloc[5] == pytest.approx(effect.total.estimate)
    assert table["lower"].iloc[5] == pytest.approx(effect.total.lower)
    assert (bg.decoy_map(get_fit("logit"), PAIR, points=3, **arguments).table["upper"] == 0).all()


def test_low_rank_map_matches_exact_map(monkeypatch):
    fit = make_plug_in(bg.GPUA(FORMULA).fit(get_fit("gpua").data, method="map", draws=600, seed=1))
    monkeypatch.setattr(decoys, "_MAX_EXACT_COST", 0)
    approximate, exact = (
        bg.decoy_map(fit, PAIR, target="pro", points=25, exact=x) for x in (False, True)
    )
    assert "reconstructed" in approximate.notes[0] and not exact.notes
    assert_allclose(approximate.table["estimate"], exact.table["estimate"], atol=1e-6)
    width = exact.table["upper"] - exact.table["lower"]
    for end in ("lower", "upper"):
        assert ((approximate.table[end] - exact.table[end]).abs() / width).max() < 0.1


def test_best_decoy_matches_fine_grid_optimum():
    fit, bounds = get_fit("gpua"), {"price": (15, 24), "storage": (150, 500)}
    best = bg.best_decoy(fit, PAIR, target="pro", bounds=bounds)
    grid = bg.decoy_map(fit, PAIR, target="pro", bounds=bounds, points=60, draws=2)
    after = predict_shares(fit, add_decoy(**best.attributes))["pro"]
    assert best.table.loc["target_share", "estimate"] == pytest.approx(after)
    assert grid.best.table.loc["target_share", "estimate"] - 1e-5 <= after
    assert best.effect.estimate < after - predict_shares(fit, PAIR)["pro"]
    assert best.table.loc["effect", "estimate"] == best.effect.estimate
    assert all(low <= best.attributes[name] <= high for name, (low, high) in bounds.items())


def test_best_decoy_respects_max_share():
    arguments = {"target": "pro", "competitor": "basic"}
    best = bg.best_decoy(get_fit("gpua"), PAIR, max_share=0.1, **arguments)
    assert best.table.loc["decoy_share", "estimate"] <= 0.1
    phantom = bg.best_decoy(get_fit("gpua"), PAIR, phantom=True, extrapolate=True, **arguments)
    assert phantom.table.loc["decoy_share", "estimate"] == 0
    assert phantom.effect.estimate >= best.effect.estimate > 0


def test_decoy_search_skips_extrapolated_positions():
    with pytest.warns(bg.FitWarning):
        fit = bg.GPUA("cpu + memory").fit(bg.datasets.pc(), method="map", draws=50, seed=1)
    arguments = {"target": "C", "competitor": "B"}
    best = bg.best_decoy(fit, **arguments)
    assert best.attributes["memory"] == pytest.approx(352 - 0.64 * best.attributes["cpu"], abs=2)
    assert best.unfamiliar == ("without the decoy, a set of 2, where training had sets of 3",)
    bounds = {"cpu": (250, 300), "memory": (64, 100)}
    with pytest.raises(bg.NotIdentifiedError, match="extrapolate=True"):
        bg.best_decoy(fit, bounds=bounds, **arguments)
    assert bg.decoy_map(fit, bounds=bounds, points=4, **arguments).best is None
    assert (
        "combines" in bg.best_decoy(fit, bounds=bounds, extrapolate=True, **arguments).unfamiliar[0]
    )


def test_decoy_map_rejects_fit_to_binary_choices():
    data = get_fit("logit").data
    with pytest.warns(bg.FitWarning):
        fit = bg.GPUA(FORMULA, eta=1, xi=1).fit(
            data.subset(data.sizes == 2), method="map", draws=20
        )
    with pytest.raises(bg.NotIdentifiedError, match="cannot reveal context"):
        bg.decoy_map(fit, PAIR, target="pro")


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"x": "support", "y": "price"}, "factor"),
        ({"x": "price", "y": "price"}, "two different"),
        ({"bounds": {"price": (20, 10)}}, "lowest, highest"),
        ({"bounds": {"price": (1, np.inf)}}, "lowest, highest"),
        ({"bounds": [(10, 20)]}, "maps attributes to ranges"),
        ({"points": 1}, "at least 2"),
        ({"points": 10**6}, "the limit is"),
        ({"competitor": "pro"}, "two different options"),
    ],
)
def test_invalid_arguments_raise_informative_errors(settings, message):
    with pytest.raises(bg.ModelError, match=message):
        bg.decoy_map(get_fit("gpua"), PAIR, target="pro", **settings)
