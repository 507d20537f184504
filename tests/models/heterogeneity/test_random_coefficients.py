"""Random tastes against quadrature, simulation and published fits; and clustered errors."""

import numpy as np
import pandas as pd
import pytest
from scipy.special import log_softmax, logsumexp, softmax
from scipy.stats import linregress

import bayes_gpua as bg
from tests.inference.test_nuts import assert_converged
from tests.models import null_data


def build_scenarios(person_count, task_count, seed=0, **roles):
    rng = np.random.default_rng(seed)
    rows = np.arange(person_count * task_count * 3)
    person = rows // (3 * task_count)
    frame = pd.DataFrame(rng.uniform(0.5, 5.5, (len(rows), 2)), columns=["x1", "x2"]).assign(
        task=rows // 3, option=rows % 3, person=person, age=rng.normal(40, 10, person_count)[person]
    )
    frame["weight"] = 1.0 + 3 * (person % 2)
    return bg.ChoiceData.from_long(frame, task="task", option="option", person="person", **roles)


def simulate_panel(tastes, task_count=12, seed=0, **roles):
    """Simulate choices independently of the package. Shape of tastes: (person, 2)."""
    data = build_scenarios(len(tastes), task_count, seed, **roles)
    value = (data.frame[["x1", "x2"]].to_numpy() * tastes[data.frame["person"]]).sum(axis=1)
    noisy = (value + np.random.default_rng(seed + 1).gumbel(size=len(value))).reshape(-1, 3)
    return data.with_counts((noisy == noisy.max(axis=1, keepdims=True)).ravel())


def assert_recovers_parameters(fit, truth):
    summary = fit.summary().loc[list(truth)]
    assert (np.abs(summary["estimate"] - list(truth.values())) < 3 * summary["sd"]).all(), summary


NORMAL = {"w[x1]": -0.8, "w[x2]": 0.5, "w_sd[x1]": 0.6, "w_sd[x2]": 0.3}


def draw_normal_tastes(person_count):
    return np.random.default_rng(5).normal([-0.8, 0.5], [0.6, 0.3], (person_count, 2))


@pytest.fixture(scope="module")
def mixed_fit():
    return bg.MixedLogit("x1 + x2").fit(
        simulate_panel(draw_normal_tastes(300)), method="map", seed=0
    )


def test_map_recovers_population_and_person_coefficients(mixed_fit):
    assert_recovers_parameters(mixed_fit, NORMAL)
    predictor = mixed_fit.predictor()
    individual = mixed_fit.average(
        lambda draw: predictor.compute_person_coefficients(draw)["w[x1]"]
    )
    # The truth regresses on a posterior mean with slope 1.
    line = linregress(individual, draw_normal_tastes(300)[:, 0])
    assert line.slope == pytest.approx(1, abs=3 * line.stderr)
    assert line.stderr < 0.06
    fresh = simulate_panel(draw_normal_tastes(300), seed=7)
    assert mixed_fit.score(fresh).iloc[0] > mixed_fit.score(fresh, new_people=True).iloc[0] + 0.04


def test_integrating_tastes_out_matches_gauss_hermite(mixed_fit):
    draw, frame = next(mixed_fit.draws("estimate")), mixed_fit.data.frame
    z, weight = np.polynomial.hermite_e.hermegauss(40)
    grid = draw["w"] + draw["w_sd"] * np.stack(np.meshgrid(z, z), axis=-1).reshape(-1, 2)
    weights = np.outer(weight, weight).ravel() / weight.sum() ** 2
    log_probabilities = log_softmax(
        (grid @ frame[["x1", "x2"]].to_numpy().T).reshape(len(grid), -1, 3), axis=2
    )
    log_probabilities = log_probabilities.reshape(len(grid), -1)
    by_person = logsumexp(
        (log_probabilities * mixed_fit.data.counts).reshape(len(grid), 300, -1).sum(axis=2).T,
        b=weights,
        axis=1,
    )
    result = mixed_fit.predictor().compute_log_likelihood(draw, "person")
    assert np.abs(result - by_person).max() < 0.05
    assert result.sum() == pytest.approx(by_person.sum(), abs=1)
    new_individuals = mixed_fit.predictor(new_people=True).compute_probabilities(draw)
    np.testing.assert_allclose(new_individuals, weights @ np.exp(log_probabilities), atol=0.005)


def test_heterogeneity_gives_total_but_no_within_person_effect(mixed_fit):
    effect = bg.context_effect(mixed_fit, **null_data.CONTEXT_QUERY)
    assert effect.estimate == effect.lower == effect.upper == 0
    tastes = np.random.default_rng(0).normal(
        *mixed_fit.summary()["estimate"].to_numpy().reshape(2, 2), (200_000, 2)
    )
    value = tastes @ null_data.CONTEXT_QUERY["options"][["x1", "x2"]].to_numpy().T
    before, after = softmax(value[:, :2], axis=1).mean(axis=0), softmax(value, axis=1).mean(axis=0)
    assert effect.total.estimate == pytest.approx(after[1] / after[:2].sum() - before[1], abs=0.003)
    assert effect.total.upper < 0


def test_map_recovers_lognormal_correlated_tastes_with_trait():
    age = build_scenarios(600, 12).frame.groupby("person")["age"].first().to_numpy()
    z = np.random.default_rng(3).multivariate_normal([0, 0], [[1, 0.6], [0.6, 1]], 600)
    tastes = np.column_stack(
        [-0.8 * np.exp(0.5 * z[:, 0]), 0.5 + 0.03 * (age - age.mean()) + 0.4 * z[:, 1]]
    )
    model = bg.Logit(
        "x1 + x2", tastes=bg.RandomTastes(lognormal={"x1": -1}, correlated=True, traits="age")
    )
    truth = {"w[x1]": -0.8, "w[x2]": 0.5, "w_sd[x1]": 0.5, "w_sd[x2]": 0.4}
    truth |= {"taste_correlation[x1, x2]": 0.6, "w_trait[x1: age]": 0, "w_trait[x2: age]": 0.03}
    assert_recovers_parameters(model.fit(simulate_panel(tastes), method="map", seed=0), truth)


def test_posterior_mode_is_robust_to_extreme_travel_times(data_dir):
    """The ranges are the 95% intervals of 6,000 NUTS draws."""
    model = bg.GPUA("cost + time + headway + seats + C(mode)", transfer=False, controls=False)
    summary = model.fit(bg.datasets.swissmetro(), method="map", draws=400, seed=1).summary()
    assert -0.088 < summary.loc["w[cost]", "estimate"] < -0.062
    assert 0.031 < summary.loc["w_sd[time]", "estimate"] < 0.047
    assert summary.loc["w_sd[seats]", "upper"] < 2 * 0.775


def test_adaptive_design_triggers_endogeneity_warning():
    tastes = draw_normal_tastes(80)
    plain = simulate_panel(tastes)
    # Moving all of a person's options alike changes none of their choices.
    frame = plain.frame.assign(x1=lambda x: x["x1"] + 3 * tastes[x["person"], 0], n=plain.counts)
    adaptive = bg.ChoiceData.from_long(
        frame, task="task", option="option", count="n", person="person"
    )
    assert not bg.MixedLogit("x1 + x2").fit(plain, method="map").notes
    with pytest.warns(bg.FitWarning, match="are correlated with the x1 that they were offered"):
        bg.MixedLogit("x1 + x2").fit(adaptive, method="map")


def test_map_recovers_tastes_from_one_choice_per_person():
    fit = bg.MixedLogit("x1 + x2").fit(
        simulate_panel(draw_normal_tastes(3000), task_count=1), method="map", seed=0
    )
    assert_recovers_parameters(fit, NORMAL)


def test_gpua_fits_tastes_on_a_panel_and_recovers_a_b_that_varies():
    settings = {"features": bg.Linear(), "eta": 0.3, "xi": 0.7}
    truth = {"b": 8.0, "b_sd": 4.0, **NORMAL}
    data = bg.GPUA("x1 + x2", **settings).simulate(build_scenarios(400, 15), truth, seed=1)
    fit = bg.GPUA("x1 + x2", **settings).fit(data, method="map", seed=0)
    assert "tastes=RandomTastes()" in repr(fit)
    assert_recovers_parameters(fit, truth)


def test_a_pooled_fit_clusters_errors_by_person():
    data = simulate_panel(draw_normal_tastes(300))
    fit = bg.Logit("x1 + x2", c=0).fit(data, method="map", seed=0)
    x = data.frame[["x1", "x2"]].to_numpy().reshape(-1, 3, 2)
    probability = softmax(x @ fit.summary()["estimate"].to_numpy(), axis=1)
    centered = x - (probability[..., None] * x).sum(axis=1, keepdims=True)
    bread = np.linalg.inv(np.einsum("tj,tja,tjb->ab", probability, centered, centered))
    scores = (data.counts.reshape(-1, 3, 1) * centered).reshape(300, -1, 2).sum(axis=1)
    sandwich = np.sqrt(np.diag(bread @ scores.T @ scores @ bread))
    np.testing.assert_allclose(fit.summary()["sd"], sandwich, rtol=0.01)
    assert sandwich[0] > 1.5 * np.sqrt(bread[0, 0])
    assert "clustered by person" in repr(fit)


ELECTRICITY = [-1.00, -0.22, 2.29, 1.69, -9.68, -9.70, 0.22, 0.41, 1.78, 1.23, 2.28, 1.49]
METHODS = ["map", pytest.param("nuts", marks=pytest.mark.slow)]


def assert_intervals_cover(fit, estimates):
    summary = fit.summary()
    assert ((summary["lower"] < estimates) & (estimates < summary["upper"])).all(), summary
    if fit.method == "nuts":
        assert_converged(fit)


@pytest.mark.parametrize("method", METHODS)
def test_electricity_panel_matches_xlogit(data_dir, method):
    model = bg.MixedLogit("pf + cl + loc + wk + tod + seas")
    assert_intervals_cover(
        model.fit(bg.datasets.electricity(), method=method, seed=1, progress=False), ELECTRICITY
    )


@pytest.mark.parametrize("method", METHODS)
def test_swissmetro_panel_matches_xlogit(data_dir, method):
    formula = "C(mode, contr.treatment('swissmetro')) + I(cost / 100) + I(time / 100)"
    model = bg.Logit(formula, tastes=bg.RandomTastes("I(time / 100)"))
    fit = model.fit(
        bg.datasets.swissmetro(biogeme_sample=True), method=method, seed=1, progress=False
    )
    assert_intervals_cover(fit, [0.283, -0.572, -1.660, -3.229, 3.649])


def test_nuts_recovers_normal_tastes():
    fit = bg.MixedLogit("x1 + x2").fit(
        simulate_panel(draw_normal_tastes(100)), seed=1, progress=False
    )
    assert_converged(fit)
    assert_recovers_parameters(fit, NORMAL)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("person_count", "task_count", "roles"),
    [(1500, 1, {}), (100, 8, {"weight": "weight"})],
    ids=["once", "weighted"],
)
def test_nuts_recovers_parameters_with_tastes_integrated_out(person_count, task_count, roles):
    data = simulate_panel(draw_normal_tastes(person_count), task_count, **roles)
    fit = bg.MixedLogit("x1 + x2").fit(data, seed=1, progress=False)
    assert_converged(fit)
    assert_recovers_parameters(fit, NORMAL)
