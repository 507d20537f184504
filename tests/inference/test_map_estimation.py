"""The posterior mode against published values, a reference implementation and `pm.find_MAP`."""

import numpy as np
import pandas as pd
import pymc as pm
import pytest

import bayes_gpua as bg
from tests import reference_gpua

pytestmark = pytest.mark.filterwarnings("ignore:.*are collinear:bayes_gpua.FitWarning")


def build_paper_model(formula, eta, xi, c=1):
    return bg.GPUA(formula, features=bg.Linear(), eta=eta, xi=xi, c=c)


@pytest.mark.parametrize(
    ("name", "formula", "eta", "expected", "log_likelihood"),
    [
        ("pc", "cpu + memory", 0.1, [13.6625, 0.21749, -0.21749], -1107.7135),
        ("pc", "cpu + memory", 1, [6.09752, 0.39097, -0.39097], -1108.8012),
        ("speakers", "power + price", 0.1, [9.31566, 0.18073, 0.18073], -1023.5051),
    ],
)
def test_mode_matches_reference_values(name, formula, eta, expected, log_likelihood):
    data = getattr(bg.datasets, name)()
    fit = build_paper_model(formula, eta, 1).fit(data, method="map")
    _, scale = reference_gpua.standardize_columns(data.frame, formula.split(" + "), task="set")
    np.testing.assert_allclose(
        fit.summary()["estimate"] * [1, *scale], expected, atol=6e-6, rtol=1e-6
    )
    assert fit.score()["log_likelihood"] * data.n_choices == pytest.approx(log_likelihood, abs=1e-4)


@pytest.mark.parametrize("name", ["pc", "speakers", "ragged", "swissmetro"])
def test_newton_and_find_map_match_reference_implementation(name, request):
    if name == "ragged":
        data = bg.ChoiceData.from_long(
            reference_gpua.build_ragged_frame(0), task="task", option="option", count="count"
        )
    else:
        if name == "swissmetro":
            request.getfixturevalue("data_dir")
        data = getattr(bg.datasets, name)()
    columns = {
        "pc": ["cpu", "memory"],
        "speakers": ["power", "price"],
        "ragged": ["price", "quality"],
        "swissmetro": ["cost", "time", "headway", "seats"],
    }[name]
    frame = data.frame[columns].assign(task=data.task_of_row, count=data.counts)
    tasks, scale = reference_gpua.build_task_designs(frame, columns, eta=0.1, xi=1)
    expected = reference_gpua.solve_convex_fit(tasks, c=1, steps=7) / [1, *scale]

    model = build_paper_model(" + ".join(columns), 0.1, 1)
    np.testing.assert_allclose(
        model.fit(data, method="map").summary()["estimate"], expected, rtol=1e-6
    )
    # Compiling takes seconds, so only one case is run exactly as a user would.
    options = {"compile_kwargs": {"mode": "FAST_COMPILE"}} if name != "pc" else {}
    result = pm.find_MAP(
        model=model.build(data),
        jitter=False,
        return_inferencedata=True,
        progressbar=False,
        **options,
    ).posterior
    np.testing.assert_allclose(
        [result["b"].item(), *result["w"].values.ravel()], expected, rtol=5e-4
    )


def test_factor_matches_dummy_coding_of_paper(data_dir):
    data = bg.datasets.swissmetro()
    fit = build_paper_model("cost + time + headway + seats + C(mode)", 0.1, 1).fit(
        data, method="map"
    )
    assert fit.summary().loc["b", "estimate"] == pytest.approx(413.04, abs=0.01)


@pytest.mark.parametrize(
    ("name", "formula", "saturated"),
    [("pc", "cpu + memory", -1.0035), ("speakers", "power + price", -1.0366)],
)
def test_fourier_features_reach_the_observed_shares(name, formula, saturated):
    fit = bg.GPUA(formula, features=bg.Fourier()).fit(getattr(bg.datasets, name)(), method="map")
    assert fit.score()["log_likelihood"] == pytest.approx(saturated, abs=0.002)


def test_swissmetro_logit_matches_biogeme(data_dir):
    data = bg.datasets.swissmetro(biogeme_sample=True)
    formula = "C(mode, contr.treatment('swissmetro')) + I(time / 100) + I(cost / 100)"
    fit = bg.Logit(formula, c=0).fit(data, method="map")
    estimates = fit.summary()["estimate"]
    assert list(estimates.index[:2]) == ["w[mode[car]]", "w[mode[train]]"]
    np.testing.assert_allclose(estimates, [-0.15463, -0.70119, -1.27786, -1.08379], atol=6e-6)
    assert fit.score()["log_likelihood"] * 6768 == pytest.approx(-5331.252, abs=5e-4)


def test_electricity_logit_matches_xlogit(data_dir):
    fit = bg.Logit("pf + cl + loc + wk + tod + seas", c=0).fit(
        bg.datasets.electricity(), method="map"
    )
    assert fit.score()["log_likelihood"] * 4308 == pytest.approx(-4958.649, abs=5e-4)


def test_heating_logit_matches_mlogit(data_dir):
    wide = pd.read_csv(data_dir / "heating_wide.csv")
    data = bg.ChoiceData.from_wide(wide, options=["gc", "gr", "ec", "er", "hp"], choice="depvar")
    fit = bg.Logit("ic + oc", c=0).fit(data, method="map")
    np.testing.assert_allclose(fit.summary()["estimate"], [-0.0062319, -0.0045801], atol=6e-8)
    assert fit.score()["log_likelihood"] * 900 == pytest.approx(-1095.237, abs=5e-4)


def test_context_strength_equals_b_times_sd_of_hat_row_sums():
    data = bg.datasets.pc()
    tasks, _ = reference_gpua.build_task_designs(data.frame, ["cpu", "memory"], 0.1, 1, task="set")
    variance = np.average([h[:, 0].var() for h, _ in tasks], weights=[n.sum() for _, n in tasks])
    strength = bg.context_strength(
        build_paper_model("cpu + memory", 0.1, 1).fit(data, method="map", seed=0)
    )
    assert strength.estimate == pytest.approx(13.6625 * np.sqrt(variance), rel=1e-5)
    assert strength.sd == pytest.approx(0.03, abs=0.005)


def test_predictions_on_new_options_match_reference_implementation():
    data = bg.datasets.pc()
    fit = build_paper_model("cpu + memory", 0.1, 1).fit(data, method="map", seed=0)
    options = pd.DataFrame(
        {"cpu": [280, 360, 390.0], "memory": [170, 140, 90.0]}, index=list("xyz")
    )
    x, scale = reference_gpua.standardize_columns(data.frame, ["cpu", "memory"], task="set")
    new_points = x[0] + (options.to_numpy() - data.frame[["cpu", "memory"]].to_numpy()[0]) / scale

    def compute_shares(rows):
        odds = np.exp(
            reference_gpua.compute_hat_matrix(rows, 0.1, 1) @ (13.6625 + rows @ [0.21749, -0.21749])
        )
        return odds / odds.sum()

    np.testing.assert_allclose(
        fit.predict(options)["probability"], compute_shares(new_points), atol=1e-5
    )
    effect = bg.context_effect(fit, options, target="y", competitor="x", added="z")
    expected = (
        compute_shares(new_points)[1] / compute_shares(new_points)[:2].sum()
        - compute_shares(new_points[:2])[1]
    )
    assert effect.estimate == pytest.approx(expected, abs=1e-5)
    assert effect.lower < effect.estimate < effect.upper

    table = bg.perceived_utility(fit, "cpu", options, sigma=0.5)
    row = table[table["option"].isna()].iloc[30]
    memory = np.interp(row["value"], options["cpu"], options["memory"])
    point = new_points[0] + (np.array([row["value"], memory]) - options.iloc[0].to_numpy()) / scale
    cross_covariance = reference_gpua.compute_kernel_matrix(new_points, [point], 0.1, 1)[:, 0]
    weights = np.linalg.solve(
        np.eye(3) + reference_gpua.compute_kernel_matrix(new_points, new_points, 0.1, 1),
        cross_covariance,
    )
    assert row["mean"] == pytest.approx(
        weights @ (13.6625 + new_points @ [0.21749, -0.21749]), abs=1e-4
    )
    assert row["sd"] == pytest.approx(0.5 * np.sqrt(11 - weights @ cross_covariance))
