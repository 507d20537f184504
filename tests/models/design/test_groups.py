"""Product groups whose attributes differ in unit and direction, and phantom decoys."""

import numpy as np
import pandas as pd
import pytest

import bayes_gpua as bg
from tests.models import null_data
from tests.models.choice_helpers import (
    FAST_FIT_OPTIONS,
    FORMULA,
    compute_task_probabilities,
    draw_counts,
    draw_logit_counts,
    generate_scenarios,
    read_counts,
)
from tests.plug_in import make_plug_in
from tests.reference_gpua import compute_hat_matrix

UNITS = {"cars": 1000.0, "tea": 0.01, "hotels": -3.0}


def simulate_groups(seed, compute_utility, task_count=300, choosers=20):
    """Three groups. In hotels, `price` runs the other way."""
    frame = generate_scenarios(seed, task_count, choosers=choosers)
    frame["shop"] = np.array(list(UNITS))[frame["task"] % 3]
    frame["price"] *= frame["shop"].map(UNITS)
    frame["is_tea"], frame["is_y"] = 1.0 * (frame["shop"] == "tea"), 1.0 * (frame["brand"] == "y")
    return draw_counts(
        frame, compute_task_probabilities(frame, compute_utility, ["z1", "z2", "is_tea", "is_y"])
    )


def compute_linear_utility(x):
    return x[:, :2] @ [-0.8, 0.6] + x[:, 3] * (1 - 2 * x[:, 2])


def test_group_coefficients_are_recovered_in_group_units():
    fit = make_plug_in(
        bg.Logit("price + quality + brand").fit(
            read_counts(simulate_groups(0, compute_linear_utility), group="shop"),
            **FAST_FIT_OPTIONS,
        )
    )
    table = bg.group_summary(fit)["estimate"]
    for shop, unit in UNITS.items():
        assert table[shop, "w[price]"] == pytest.approx(-0.8 / 20 / unit, rel=0.15)
        assert table[shop, "w[quality]"] == pytest.approx(0.6, rel=0.15)
        assert table[shop, "w[brand[y]]"] == pytest.approx(-1 if shop == "tea" else 1, abs=0.2)
    assert "w[brand[x]]" not in fit.summary().index

    frame = fit.data.frame.assign(is_z=lambda x: x["brand"] == "z")
    slopes = table.unstack().loc[
        frame["shop"], ["w[price]", "w[quality]", "w[brand[y]]", "w[brand[z]]"]
    ]
    frame["utility"] = (
        (frame[["price", "quality", "is_y", "is_z"]].to_numpy(float) * slopes)
        .sum(axis=1)
        .to_numpy()
    )
    np.testing.assert_allclose(
        fit.predict()["probability"], compute_task_probabilities(frame, np.ravel, ["utility"])
    )


@pytest.mark.parametrize("model", [bg.GPUA, bg.MultiScaleGPUA, bg.ContextLogit, bg.RandomRegret])
def test_predictions_are_invariant_to_group_units(model):
    frame = simulate_groups(1, compute_linear_utility, task_count=60)
    changed = frame.assign(
        quality=np.where(frame["is_tea"], 50 * frame["quality"] + 7, frame["quality"])
    )
    before, after = (
        model(FORMULA)
        .fit(read_counts(x, group="shop"), **FAST_FIT_OPTIONS)
        .predict()["probability"]
        for x in (frame, changed)
    )
    np.testing.assert_allclose(before, after, atol=1e-3)


def test_small_groups_are_partially_pooled():
    frame = draw_logit_counts(generate_scenarios(2, 600)).assign(shop=lambda x: x["task"] // 20)
    fit = bg.Logit("z1 + z2").fit(read_counts(frame, group="shop"), **FAST_FIT_OPTIONS)
    pooled = bg.group_summary(fit)["estimate"].xs("w[z1]", level="parameter")
    alone = [
        bg.Logit("z1 + z2")
        .fit(read_counts(part), **FAST_FIT_OPTIONS)
        .summary()["estimate"]["w[z1]"]
        for _, part in frame.groupby("shop")
    ]
    assert np.abs(pooled + 0.8).mean() < 0.5 * np.abs(np.add(alone, 0.8)).mean()


def test_context_is_detected_only_in_the_affected_group():
    def compute_utility(x):
        return x[:, :2] @ [-0.8, 0.6] + x[0, 2] * 12 * compute_hat_matrix(x[:, :2], 0.3, 1).sum(
            axis=1
        )

    data = read_counts(simulate_groups(3, compute_utility), group="shop")
    table = bg.group_summary(bg.GPUA(FORMULA).fit(data, **FAST_FIT_OPTIONS)).xs(
        "context strength", level=1
    )
    assert table["lower"]["tea"] > 0.3
    assert table.drop("tea").abs().max(axis=None) < 0.15
    fit = bg.MultiScaleGPUA(FORMULA, scales=[0.25, 0.5]).fit(data, **FAST_FIT_OPTIONS)
    shares = {x: bg.effects_by_distance(fit, [0.5], group=x).table["estimate"] for x in UNITS}
    assert shares["tea"]["compromise", 0.5] > 0.6
    assert shares["cars"]["compromise", 0.5] == pytest.approx(0.5, abs=0.04)


@pytest.mark.filterwarnings("ignore::bayes_gpua.FitWarning")
def test_group_specific_curvature_is_not_reported_as_context():
    rng, curvature = np.random.default_rng(0), 0.3 * (null_data.COMPROMISE_OPTIONS["x1"] - 3) ** 2
    parts = [
        null_data.draw_fixed_set_counts(rng, sign * curvature, 2000).frame.assign(
            shop=sign, task=lambda x, s=sign: x["task"] + 5 * s
        )
        for sign in (1, -1)
    ]
    fit = bg.GPUA("x1 + x2").fit(read_counts(pd.concat(parts), group="shop"), **FAST_FIT_OPTIONS)
    for shop in (1, -1):
        query = null_data.CONTEXT_QUERY | {
            "options": null_data.CONTEXT_QUERY["options"].assign(shop=shop)
        }
        assert abs(bg.context_effect(fit, **query).estimate) < 0.04


def test_outside_constant_differs_by_group():
    frame = simulate_groups(4, compute_linear_utility).query("option != 'f'")
    none = frame.drop_duplicates("task").assign(option="none", count=lambda x: 2 + 30 * x["is_tea"])
    fit = bg.Logit(FORMULA).fit(
        read_counts(pd.concat([frame, none]), group="shop", outside="none"), **FAST_FIT_OPTIONS
    )
    outside = bg.group_summary(fit)["estimate"].xs("outside", level=1)
    assert outside["tea"] > outside.drop("tea").max() + 2


def test_unidentified_group_queries_are_rejected():
    frame = simulate_groups(5, compute_linear_utility, task_count=60)
    frame.loc[frame["is_tea"] == 1, "quality"] = 3
    fit = bg.Logit(FORMULA).fit(read_counts(frame, group="shop"), **FAST_FIT_OPTIONS)
    assert bg.group_summary(fit).loc["tea", "w[quality]"].isna().all()
    tea = frame[frame["task"] == 1]
    assert fit.predict(tea)["probability"].sum() == pytest.approx(1)
    with pytest.raises(bg.ChoiceDataError, match="quality never varied in group tea"):
        fit.predict(tea.assign(quality=[3, 3, 4]))
    with pytest.raises(bg.ChoiceDataError, match="no group boats"):
        fit.predict(tea.assign(shop="boats"))
    with pytest.raises(bg.ModelError, match="no groups"):
        bg.group_summary(bg.Logit(FORMULA).fit(read_counts(frame), **FAST_FIT_OPTIONS))


@pytest.fixture(scope="module")
def phantoms():
    """Two options to choose from, and a third that is only shown."""
    frame = generate_scenarios(6, 300, choosers=20).assign(
        sold_out=np.tile([False, False, True], 300)
    )

    def compute_utility(z):
        return compute_hat_matrix(z, 0.3, 1) @ (10 + z @ [-0.8, 0.6]) + [0, 0, -np.inf]

    frame["truth"] = compute_task_probabilities(frame, compute_utility, ["z1", "z2"])
    return read_counts(draw_counts(frame, frame["truth"].to_numpy()), phantom="sold_out")


def test_a_logit_ignores_phantoms(phantoms):
    shown, dropped = (
        bg.Logit(FORMULA, c=0).fit(data, **FAST_FIT_OPTIONS).summary()["estimate"]
        for data in (phantoms, read_counts(phantoms.frame.query("not sold_out")))
    )
    np.testing.assert_allclose(shown, dropped, rtol=1e-6)


def test_gpua_recovers_context_from_phantoms_alone(phantoms):
    fit = bg.GPUA(FORMULA).fit(phantoms, **FAST_FIT_OPTIONS)
    assert not fit.notes
    assert (fit.predict()["probability"] - phantoms.frame["truth"]).std() < 0.015
    z = phantoms.frame[["z1", "z2"]].to_numpy().reshape(-1, 3, 2)
    truth = 10 * np.sqrt(np.mean([compute_hat_matrix(x, 0.3, 1).sum(axis=1).var() for x in z]))
    strength = bg.context_strength(fit, level=0.99)
    assert 0.2 < strength.lower < truth < strength.upper


@pytest.mark.parametrize(
    "model",
    [bg.GPUA, bg.MultiScaleGPUA, bg.ContextLogit, bg.RandomRegret, bg.ContextualConcavity, bg.CDM],
)
def test_phantom_provides_context_with_zero_probability(model, phantoms):
    fit, frame = model(FORMULA).fit(phantoms, **FAST_FIT_OPTIONS), phantoms.frame
    draw = next(fit.draws())
    shown, offered = (
        fit.choice_predictor(x).compute_probabilities(draw)
        for x in (frame, frame.assign(sold_out=False))
    )
    offered = pd.Series(offered * ~phantoms.is_phantom)
    np.testing.assert_allclose(shown, offered / offered.groupby(frame["task"]).transform("sum"))
    assert (
        not fit.predictor()
        .simulate(draw, np.random.default_rng(0))
        .counts[phantoms.is_phantom]
        .any()
    )


@pytest.mark.filterwarnings("ignore:There is no estimate of w.option.ghost")
def test_phantom_only_option_does_not_cause_separation(phantoms):
    frame = phantoms.frame.assign(option=np.tile(["a", "b", "ghost"], 300))
    shown, dropped = (
        bg.Logit("price + C(option)").fit(data, **FAST_FIT_OPTIONS)
        for data in (
            read_counts(frame, phantom="sold_out"),
            read_counts(frame.query("not sold_out")),
        )
    )
    assert "separation" not in [note.kind for note in shown.notes]
    assert shown.score()["log_likelihood"] == pytest.approx(
        dropped.score()["log_likelihood"], abs=1e-5
    )
