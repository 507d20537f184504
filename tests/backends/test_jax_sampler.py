"""The sampler on JAX's device, on densities with known quantiles, and its parts."""

from types import SimpleNamespace

import numpy as np
import pytest
from scipy import stats

import bayes_gpua as bg
from bayes_gpua.inference.arrowhead import ArrowheadPreconditioner
from bayes_gpua.inference.methods import nuts
from bayes_gpua.inference.posterior import SamplerSettings
from tests import reference_gpua

jax = pytest.importorskip("jax")
pytest.importorskip("blackjax")

from bayes_gpua.backends import jax_program, jax_sampler  # noqa: E402

SHAPES = np.array([1.5, 3.0, 40.0])


@pytest.fixture(autouse=True)
def enable_float64():
    jax_program.enable_float64()


def compute_log_gamma(point):
    """The logarithms of gamma variables, which are skewed."""
    return (SHAPES * point - 2 * jax.numpy.exp(point)).sum()


def sample_function(function, geometry, draws):
    settings = SamplerSettings(draws, 300, chains=8, target_accept=0.95, backend="jax")
    density, rng = SimpleNamespace(compute_value=function), np.random.default_rng(0)
    return nuts.sample_density(density, np.zeros(3), settings, rng, geometry)


@pytest.mark.parametrize(
    "geometry", ["mostly normal", pytest.param("unknown", marks=pytest.mark.slow)]
)
def test_sampler_recovers_skewed_quantiles(geometry):
    trace, statistics = sample_function(compute_log_gamma, geometry, draws=1260)
    assert statistics["diverging"].shape == (8, 1260)
    assert not statistics["diverging"].any()
    quantiles = stats.gamma(SHAPES, scale=0.5).cdf(np.exp(trace["point"]))
    for level in (0.025, 0.25, 0.5, 0.75, 0.975):
        # Four standard errors, at an ESS of a third of the draws.
        error = 4 * np.sqrt(level * (1 - level) / 3333)
        np.testing.assert_allclose((quantiles < level).mean(axis=(0, 1)), level, atol=error)


@pytest.mark.slow
def test_bounded_density_starts_finite_and_reports_divergences():
    def compute_density(point):
        return jax.numpy.where(point @ point < 1, -point @ point, np.nan)

    first, second = (sample_function(compute_density, "scaled", draws=30) for _ in range(2))
    assert ((first[0]["point"] ** 2).sum(axis=2) < 1).all()
    assert first[1]["diverging"].any()
    np.testing.assert_array_equal(first[0]["point"], second[0]["point"])


def test_arrowhead_target_matches_numba():
    rng, group_count, size = np.random.default_rng(0), 4, 3
    factors = np.triu(rng.uniform(0.5, 1, (3, group_count, size, size)))
    preconditioner = ArrowheadPreconditioner.from_factors(
        rng.normal(size=17 + group_count * size),
        rng.normal(0, 0.1, (17, 17)),
        rng.normal(size=(group_count, size, 17)),
        factors[0],
        {2: factors[1], 5: factors[2]},
    )
    point, weights = rng.normal(size=(2, len(preconditioner.origin)))
    density = SimpleNamespace(compute_value=lambda x: weights @ x)
    target = jax_sampler.build_target(density, 0 * point, preconditioner)
    (value, stored), gradient = jax.jit(jax.value_and_grad(target, has_aux=True))(point)
    expected = preconditioner.transform_density(lambda x: (weights @ x, weights))(point)
    np.testing.assert_allclose(np.append(value, gradient), np.append(*expected), atol=1e-4)
    actual = np.append(stored["shared"], stored["latent"])
    np.testing.assert_allclose(actual, preconditioner(point), atol=1e-4)


@pytest.mark.parametrize("is_dense", [True, False])
def test_whitening_recovers_normal_covariance(is_dense):
    rng = np.random.default_rng(0)
    covariance = np.diag([4, 0.25]) + 0.8 * is_dense * (1 - np.eye(2))
    positions = rng.normal(0, 5, (3, 40, 2))  # Not draws from that normal.
    pair = np.stack([positions, (1 - positions) @ np.linalg.inv(covariance)])
    products = np.einsum("kcti,kctj->kij" if is_dense else "kcti,kcti->ki", pair, pair)
    identity = jax_sampler.Whitening(np.zeros(2), np.eye(2) if is_dense else np.ones(2))
    state = jax_sampler.SamplerState(positions[:, -1], identity, None, None)
    state = jax_sampler.update_whitening(state, pair.sum(axis=2), products, 40)
    center, factor = state.whitening
    factor = factor if is_dense else np.diag(factor)
    np.testing.assert_allclose(factor @ factor.T, covariance, rtol=0.01)
    np.testing.assert_allclose(center, 1, rtol=0.01)
    np.testing.assert_allclose(state.whitening(state.positions), positions[:, -1])


@pytest.mark.slow
def test_data_of_equal_shapes_share_one_program(monkeypatch):
    """JAX's disk cache is keyed on the lowered program."""
    programs, lowered_class = [], jax.stages.Lowered
    monkeypatch.setattr(lowered_class, "compile", lambda self: programs.append(self.as_text()))
    frame = reference_gpua.build_ragged_frame(0, task_count=60, sizes=(3, 4))
    frame = frame.assign(person=frame["task"].str[1:].astype(int) // 4)
    for table in (frame, frame.assign(price=frame["price"] ** 3)):
        data = bg.ChoiceData.from_long(
            table, task="task", option="option", count="count", person="person"
        )
        model = bg.MixedLogit("price + quality").resolve_defaults(data)
        posterior = model.build_posterior(data)
        density = posterior.compile_density("jax")
        target = jax_sampler.build_target(density.function, None, posterior.build_preconditioner())
        jax_program.compile_program(target, np.zeros(density.size))
    assert programs[0] == programs[1]
