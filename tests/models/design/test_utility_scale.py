"""Willingness-to-pay space, and a scale that differs by person or by data source."""

import numpy as np
import pandas as pd
import pytest

import bayes_gpua as bg
from tests.models.panel_helpers import (
    compute_z_scores,
    generate_panel_frame,
    read_long_frame,
    softmax,
)


def simulate_choices(frame, utility, **roles):
    noise = np.random.default_rng(2).gumbel(size=len(frame))
    maximum = (utility + noise).groupby(frame["task"]).transform("max")
    return read_long_frame(
        frame.assign(chosen=utility + noise == maximum), choice="chosen", **roles
    )


def simulate_wtp_panel(persons):
    """Willingness to pay for y is Normal(30, 15), and the scale LogNormal(0.05, 0.5)."""
    frame = generate_panel_frame(persons, 12)
    frame["price"] = 200 + 25 * frame["x"]
    z_scores = np.random.default_rng(1).normal(size=(2, persons))[:, frame["who"]]
    value = (30 + 15 * z_scores[0]) * frame["y"] - frame["price"]
    data = simulate_choices(frame, 0.05 * np.exp(0.5 * z_scores[1]) * value, person="who")
    return data, {"w[y]": 30, "w_sd[y]": 15, "scale": 0.05, "scale_sd": 0.5}


def test_wtp_space_matches_logitr_on_cars_us(data_dir):
    frame = pd.read_csv(data_dir / "conjoint" / "cars_us.csv.gz")
    data = read_long_frame(frame, person="person", choice="chosen")
    formula = " + ".join(frame.loc[:, "hev":"skorean"])
    fit = bg.Logit(formula, wtp_space="price", c=0).fit(data, method="map", seed=1, draws=20)
    published = {"hev": 0.807, "bev75": -16.047, "american": 2.344, "chinese": -10.269}
    published |= {"opCost": -1.636, "accelTime": -1.697, "price": -1}
    estimates = fit.summary()["estimate"]
    assert {x: estimates[f"w[{x}]"] for x in published} == pytest.approx(published, abs=0.006)
    assert estimates["scale"] == pytest.approx(0.0739, abs=5e-5)
    assert fit.score()["log_likelihood"] * data.n_choices == pytest.approx(-4616.952, abs=0.001)


@pytest.mark.filterwarnings("ignore::bayes_gpua.FitWarning")
@pytest.mark.parametrize("method", ["map", pytest.param("nuts", marks=pytest.mark.slow)])
def test_wtp_space_recovers_random_coefficients(method, tmp_path):
    data, truth = simulate_wtp_panel(150)
    model = bg.MixedLogit("price + y", wtp_space="price")
    settings = {"method": method, "seed": 1, "draws": 200, "chains": 2, "progress": False}
    model.fit(data, **settings).save(tmp_path / "fit.nc")
    fit = bg.load(tmp_path / "fit.nc")
    assert compute_z_scores(fit, truth).max() < 3
    assert set(bg.person_tastes(fit)["coefficient"]) == {"w[y]", "scale"}


def test_wtp_space_agrees_with_the_simulated_willingness_to_pay():
    frame = generate_panel_frame(1500, options="abcn")
    frame["price"] = 200 + 25 * frame["x"]
    utility = (0.05 * (30 * frame["y"] - frame["price"])).where(frame["option"] != "n", -9.5)
    data = simulate_choices(frame, utility, outside="n")
    fit = bg.Logit("price + y", wtp_space="price").fit(data, method="map", seed=1, draws=100)
    assert compute_z_scores(fit, {"w[y]": 30, "scale": 0.05, "outside": -190}).max() < 3
    simulated = bg.willingness_to_pay(fit, price="price").table.loc["y", "estimate"]
    assert simulated == pytest.approx(fit.summary().loc["w[y]", "estimate"], rel=0.005)


def test_scale_by_source_is_recovered_and_applies_to_the_outside_option(tmp_path):
    frame = generate_panel_frame(3000, options="abcn")
    frame["source"] = np.where(frame["task"] % 2, "survey", "market")
    scale = np.where(frame["source"] == "survey", 0.4, 1.0)
    utility = (frame["x"] - 2 * frame["y"]).where(frame["option"] != "n", 1.0)
    data = simulate_choices(frame, scale * utility, outside="n")
    model = bg.Logit("x + y", scale="source")
    model.fit(data, method="map", seed=1, draws=100).save(tmp_path / "fit.nc")
    fit = bg.load(tmp_path / "fit.nc")
    truth = {"w[x]": 1, "w[y]": -2, "outside": 1, "log_scale[source[survey]]": np.log(0.4)}
    assert compute_z_scores(fit, truth).max() < 3
    draw = {"w": np.array([1, -2]), "outside": 1, "log_scale": np.log([0.4])}
    expected = softmax((scale * utility).to_numpy().reshape(-1, 4)).ravel()
    np.testing.assert_allclose(fit.predictor().compute_probabilities(draw), expected)

    worths = [
        bg.part_worths(fit, levels={"x": [0, 1]}, people={"source": [x]}).table.loc["x", "estimate"]
        for x in ("survey", "market")
    ]
    assert worths[0].iloc[1] / worths[1].iloc[1] == pytest.approx(0.4, abs=0.05)


@pytest.mark.filterwarnings("ignore:Pareto k")
def test_scale_by_person_is_recovered():
    frame = generate_panel_frame(150, 12)
    scale = np.exp(0.7 * np.random.default_rng(1).normal(size=150))
    data = simulate_choices(frame, scale[frame["who"]] * (frame["x"] - frame["y"]), person="who")
    model = bg.Logit("x + y", tastes=bg.RandomTastes([], scale=True))
    fit = model.fit(data, method="map", seed=1, draws=100)
    assert compute_z_scores(fit, {"w[x]": 1, "w[y]": -1, "scale_sd": 0.7}).max() < 3
    assert np.corrcoef(np.log([bg.person_tastes(fit)["estimate"], scale]))[0, 1] > 0.65
    assert np.isfinite(bg.loo(fit).elpd)


@pytest.mark.parametrize(
    ("formula", "settings", "message"),
    [
        ("x + y", {"wtp_space": "cost"}, "not an attribute"),
        ("x + x:y", {"wtp_space": "x"}, "several terms"),
        ("np.exp(x) + y", {"wtp_space": "x"}, "numeric term"),
        ("x + y", {"wtp_space": "x", "features": bg.Smooth()}, "linear in the price"),
        ("x + y", {"wtp_space": "x", "tastes": bg.RandomTastes(["x"])}, '"scale"'),
        ("x + y", {"scale": "x"}, "differs between the options"),
    ],
)
def test_invalid_scale_is_rejected(formula, settings, message):
    frame = generate_panel_frame(20)
    with pytest.raises((bg.ModelError, bg.ChoiceDataError), match=message):
        bg.Logit(formula, **settings).fit(simulate_choices(frame, frame["x"]), method="map")
