"""The compiled pooled density against the PyMC model's graph, and its draws against quadrature."""

import numpy as np
import pandas as pd
import pymc as pm
import pytest
from scipy import stats
from scipy.special import log_softmax, logsumexp

import bayes_gpua as bg
from bayes_gpua.backends import log_density
from bayes_gpua.backends.c_function import bind_kernel
from bayes_gpua.inference.gibbs.population import compute_pooled_density
from bayes_gpua.inference.gibbs.prior_table import compute_coordinate_units
from bayes_gpua.models.base import prepare_posterior
from bayes_gpua.models.compiled.posterior import CompiledPosterior
from bayes_gpua.models.heterogeneity.random_coefficients.parameterization import TasteDeviations
from tests.inference.test_gibbs import FORMULA, build_panel

pytestmark = pytest.mark.filterwarnings("ignore::bayes_gpua.FitWarning")


def build_compiled_posterior(model, data):
    posterior = prepare_posterior(model.resolve_defaults(data), data)[0]
    return CompiledPosterior(posterior, TasteDeviations(posterior.terms), posterior.space)


@pytest.mark.parametrize(
    ("model", "roles"),
    [
        (bg.Logit(FORMULA, c=0), {"outside": True}),
        (bg.Logit(FORMULA, priors={"w[size]": pm.Gamma.dist(2, 2), "w[price]": -1.0}), {}),
        (bg.GPUA(FORMULA, tastes=None), {"outside": True, "phantoms": True}),
        (bg.GPUA(FORMULA, tastes=None, constraints={"price": "decreasing"}), {"group": "region"}),
        (bg.MultiScaleGPUA(FORMULA, scales=[0.5, 1], tastes=None), {}),
    ],
    ids=lambda x: type(x).__name__,
)
def test_density_equals_prior_times_likelihood(model, roles):
    compiled, rng = build_compiled_posterior(model, build_panel(**roles)), np.random.default_rng(0)
    assert compiled.is_applicable()
    posterior, origin = compiled.pooled, compiled.draw_position(rng)
    density = bind_kernel(compute_pooled_density, compiled.model, origin, np.eye(len(origin)))

    def compute_expected(step):
        z_scores = (origin + step)[: posterior.space.hyperparameter_count]
        point = compiled.compute_model_points((origin + step)[None])
        hyperparameters = posterior.space.compute_hyperparameters(z_scores)
        mean, sd = posterior.space.compute_prior_moments(hyperparameters)
        log_jacobian = np.log(compute_coordinate_units(compiled.model.table, sd)).sum()
        log_prior = stats.norm.logpdf(point, mean, sd).sum() + stats.norm.logpdf(z_scores).sum()
        values = posterior.space.compute_values(hyperparameters, point)
        return posterior.compute_log_likelihood(values) + log_prior + log_jacobian

    first, second = rng.normal(0, 0.3, (2, len(origin)))
    expected = compute_expected(first) - compute_expected(second)
    assert density(first)[0] - density(second)[0] == pytest.approx(expected, abs=0.01)
    slope = (density(first + 1e-6 * second)[0] - density(first - 1e-6 * second)[0]) / 2e-6
    assert density(first)[1] @ second == pytest.approx(slope, rel=1e-5)


@pytest.mark.parametrize(
    "model",
    [
        bg.RandomRegret("price + size"),
        bg.GPUA("price + size", per_attribute=True, tastes=None),
        bg.GPUA("price + size", features=bg.Fourier(5, per_attribute=True), tastes=None),
        bg.Logit("price + size", scale="income"),
        # So small a coefficient would pass a numerical comparison with an elementwise table.
        bg.Logit(
            "price + size",
            priors={"w": pm.MvNormal.dist([1, -1e-3], [[0.25, 2.2e-4], [2.2e-4, 2.5e-7]])},
        ),
    ],
    ids=["regret", "per attribute", "Fourier", "scale", "joint prior"],
)
def test_other_posteriors_need_a_graph(model):
    assert not build_compiled_posterior(model, build_panel()).is_applicable()


def test_draws_agree_with_numerical_integration_and_compile_no_graph(monkeypatch):
    monkeypatch.delattr(log_density, "LogDensity")
    counts, x = np.array([[2, 7, 3], [5, 6, 1]]), np.array([[1.0, 2, 3], [2, 3, 4]])
    frame = {"task": np.repeat([0, 1], 3), "x": x.ravel(), "count": counts.ravel()}
    data = bg.ChoiceData.from_long(pd.DataFrame(frame), task="task", count="count")
    priors = {"b": bg.Normal(2, 2), "w": 0.0, "xi": bg.LogNormal(1, 0.5)}
    fit = bg.GPUA("x", features=bg.Linear(), eta=0.5, priors=priors).fit(
        data, seed=1, draws=3000, progress=False
    )

    b, log_xi = np.meshgrid(np.linspace(-6, 14, 200), np.linspace(-3, 3, 120))
    log_posterior = stats.norm.logpdf(b, 2, 2) + stats.norm.logpdf(log_xi, 0, 0.5)
    for values, chosen in zip(x / x.std(), counts, strict=True):
        squares = np.subtract.outer(values, values) ** 2
        similarity = np.exp(-0.5 * np.exp(log_xi)[..., None, None] * squares)
        shrunk = 1 - 0.5 * np.linalg.inv(0.5 * np.eye(3) + similarity).sum(axis=-1)
        log_posterior += log_softmax(b[..., None] * shrunk, axis=-1) @ chosen
    weights = np.exp(log_posterior - logsumexp(log_posterior))
    for name, values in (("b", b), ("xi", np.exp(log_xi))):
        mean = (weights * values).sum()
        sd = np.sqrt((weights * (values - mean) ** 2).sum())
        assert fit.summary().loc[name, "estimate"] == pytest.approx(mean, abs=0.05 * sd)
        assert fit.summary().loc[name, "sd"] == pytest.approx(sd, rel=0.05)
