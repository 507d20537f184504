"""NUTS against numerical integration and `pm.sample`, and the convergence of its defaults."""

import warnings

import numpy as np
import pymc as pm
import pytest
from scipy.special import log_softmax

import bayes_gpua as bg
from bayes_gpua.backends.log_density import LogDensity
from bayes_gpua.models.likelihood.choice_posterior import ChoicePosterior
from tests import reference_gpua

pytestmark = pytest.mark.filterwarnings("ignore:.*are collinear:bayes_gpua.FitWarning")

PAPER_MODEL = bg.GPUA("price + quality", features=bg.Linear(), eta=0.1, xi=1, c=1)
FORMULAS = {
    "pc": "cpu + memory",
    "speakers": "power + price",
    "swissmetro": "cost + time + headway + seats + C(mode)",
}


@pytest.fixture(scope="module")
def small_data():
    frame = reference_gpua.build_ragged_frame(1, task_count=25)
    return bg.ChoiceData.from_long(frame, task="task", option="option", count="count")


@pytest.fixture(scope="module")
def grid_moments(small_data):
    """The posterior's mean and sd, by a grid over b and both w."""
    tasks, scale = reference_gpua.build_task_designs(small_data.frame, ["price", "quality"], 0.1, 1)
    mode = reference_gpua.solve_convex_fit(tasks, c=1)
    axes = [
        center + np.linspace(-half_width, half_width, 45)
        for center, half_width in zip(mode, (50, 1.6, 1.6), strict=True)
    ]
    grid = np.stack(np.meshgrid(*axes), axis=-1).reshape(-1, 3)
    log_density = sum(log_softmax(grid @ design.T, axis=1) @ counts for design, counts in tasks)
    weights = np.exp(log_density - log_density.max() - 0.5 * (grid[:, 1:] ** 2).sum(axis=1))
    grid /= [1, *scale]
    mean = np.average(grid, axis=0, weights=weights)
    return mean, np.sqrt(np.average((grid - mean) ** 2, axis=0, weights=weights))


def assert_converged(fit):
    summary = fit.summary()
    print(fit)
    assert fit.idata["sample_stats"]["diverging"].sum() == 0
    assert summary["r_hat"].max() <= 1.01
    assert summary["ess"].min() >= 400


def test_nuts_agrees_with_numerical_integration(small_data, grid_moments):
    mean, sd = grid_moments
    summary = PAPER_MODEL.fit(small_data, seed=1, draws=5000, progress=False).summary()
    np.testing.assert_allclose((summary["estimate"] - mean) / sd, 0, atol=0.04)
    np.testing.assert_allclose(summary["sd"], sd, rtol=0.04)


def test_pm_sample_works_on_the_built_model(small_data, grid_moments):
    mean, sd = grid_moments
    with PAPER_MODEL.build(small_data):
        idata = pm.sample(2000, chains=2, cores=1, random_seed=1, progressbar=False)
    draws = np.dstack([idata.posterior["b"], idata.posterior["w"]]).reshape(-1, 3)
    np.testing.assert_allclose((draws.mean(axis=0) - mean) / sd, 0, atol=0.08)
    np.testing.assert_allclose(draws.std(axis=0), sd, rtol=0.08)


def test_pymc_predictive_and_log_likelihood_cover_every_choice():
    data = bg.datasets.pc()
    model = bg.GPUA("cpu + memory").build(data)
    compile_options = {"compile_kwargs": {"mode": "FAST_COMPILE"}}
    prior = pm.sample_prior_predictive(20, model=model, random_seed=0, **compile_options)
    assert prior.prior_predictive["choice"].shape == (1, 20, 1088)
    assert set(np.unique(prior.prior_predictive["choice"])) == {0, 1, 2}
    log_density = pm.compute_log_likelihood(
        prior.assign(posterior=prior.prior), model=model, progressbar=False, **compile_options
    ).log_likelihood["choice"]
    draw = {name: x.values[0, 0] for name, x in prior.prior.data_vars.items()}
    probabilities = (
        bg.GPUA("cpu + memory").fit(data, method="map").predictor().compute_probabilities(draw)
    )
    np.testing.assert_allclose(
        log_density[0, 0], np.log(probabilities).repeat(data.counts.astype(int))
    )


def test_seed_reproduces_draws_on_any_core_count(small_data):
    first, same, other = (
        PAPER_MODEL.fit(small_data, seed=seed, cores=cores, progress=False).idata["posterior"]["b"]
        for seed, cores in [(1, 1), (1, 2), (2, 2)]
    )
    assert first.equals(same)
    assert not first.equals(other)


def test_short_run_warns_with_remedy(small_data):
    with pytest.warns(bg.FitWarning) as caught:
        fit = PAPER_MODEL.fit(small_data, seed=1, draws=20, progress=False)
    assert any("more draws=" in str(warning.message) for warning in caught)
    assert "Too few effective draws" in repr(fit)
    assert "Too few effective draws" in fit._repr_html_()


def test_default_run_is_extended_until_ess_suffices(small_data, monkeypatch):
    short_defaults = {"draws": 40, "tune": 150, "target_accept": 0.8}
    monkeypatch.setattr(ChoicePosterior, "sampler_defaults", short_defaults)
    with warnings.catch_warnings(action="ignore", category=bg.FitWarning):
        explicit, default = (
            PAPER_MODEL.fit(small_data, seed=1, draws=n, progress=False) for n in (40, None)
        )
    assert explicit.summary()["ess"].min() < 400 <= default.summary()["ess"].min()
    assert (default.found.posterior["b"][:, :40] == explicit.found.posterior["b"]).all()
    assert default.found.sample_stats["diverging"].size == default.n_draws


def test_divergent_default_run_is_replaced(small_data, monkeypatch):
    divergent_defaults = {"draws": 1000, "tune": 150, "target_accept": 0.02}
    monkeypatch.setattr(ChoicePosterior, "sampler_defaults", divergent_defaults)
    monkeypatch.setattr(ChoicePosterior, "is_whitened", False)  # This removes the step size cap.
    with pytest.warns(bg.FitWarning) as caught:
        PAPER_MODEL.fit(small_data, seed=1, draws=1000, progress=False)
    assert any("diverged" in str(warning.message) for warning in caught)
    assert_converged(PAPER_MODEL.fit(small_data, seed=1, progress=False))


def test_other_data_reuse_the_compiled_function(small_data):
    one = LogDensity(
        PAPER_MODEL.resolve_defaults(small_data).build_posterior(small_data).build_sampler_model()
    )
    model = bg.GPUA("power + price", features=bg.Linear(), eta=1, xi=3, c=5)
    speakers = bg.datasets.speakers()
    other = LogDensity(
        model.resolve_defaults(speakers).build_posterior(speakers).build_sampler_model()
    )
    assert one.function.function is other.function.function


@pytest.mark.parametrize("name", ["pc", pytest.param("speakers", marks=pytest.mark.slow)])
@pytest.mark.parametrize(
    "fixed",
    [{}, pytest.param({"eta": 0.1, "xi": 1}, marks=pytest.mark.slow)],
    ids=["learned", "fixed"],
)
def test_defaults_find_the_compromise_effect(name, fixed):
    fit = bg.GPUA(FORMULAS[name], **fixed).fit(getattr(bg.datasets, name)(), seed=1, progress=False)
    assert_converged(fit)
    assert bg.context_effect(fit, target="C", competitor="B", added="D").lower > 0.03
    assert bg.context_strength(fit).probability_positive > 0.999


@pytest.mark.slow
@pytest.mark.parametrize("persons", [False, True])
@pytest.mark.parametrize("fixed", [{}, {"eta": 0.1, "xi": 0.1}], ids=["learned", "fixed"])
def test_defaults_converge_on_swissmetro(data_dir, fixed, persons):
    data = bg.datasets.swissmetro(persons=persons)
    assert_converged(bg.GPUA(FORMULAS["swissmetro"], **fixed).fit(data, seed=1, progress=False))
