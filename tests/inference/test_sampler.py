"""The sampler alone, on densities with known quantiles."""

import numba
import numpy as np
import pytest
from scipy import stats

from bayes_gpua.backends.c_function import CompiledLogDensity, compile_c_function
from bayes_gpua.inference.methods import nuts
from bayes_gpua.inference.posterior import SamplerSettings


@numba.njit
def compute_log_gamma(point, shapes, rate):
    """The logarithms of gamma variables, which are skewed."""
    if point[0] > 1e6:
        raise ValueError
    return (shapes[0] * point - rate * np.exp(point)).sum(), shapes[0] - rate * np.exp(point)


@pytest.fixture(scope="module")
def density():
    arrays = [np.array([[1.5, 3.0, 40.0]]), np.array(2.0)]
    return CompiledLogDensity(compile_c_function(compute_log_gamma, None, arrays), arrays)


def test_c_function_matches_python_source(density):
    point = np.array([0.3, 9, -1.0, 9, 2.0])[::2]
    value, gradient = compute_log_gamma.py_func(point, *density.arrays)
    assert density(point)[0] == pytest.approx(value)
    np.testing.assert_allclose(density(point)[1], gradient)
    assert np.isnan(density(np.full(3, 1e7))[0])


@pytest.mark.parametrize("geometry", ["normal", "mostly normal", "scaled", "unknown"])
@pytest.mark.parametrize("is_python_callback", [True, False])
def test_every_geometry_samples_skewed_density(density, geometry, is_python_callback):
    settings = SamplerSettings(draws=5000, tune=300, chains=2, cores=1, target_accept=0.95)
    function = density.__call__ if is_python_callback else density
    trace, statistics = nuts.sample_density(
        function, np.zeros(3), settings, np.random.default_rng(0), geometry
    )
    assert not statistics["diverging"].any()
    quantiles = stats.gamma(density.arrays[0][0], scale=0.5).cdf(np.exp(trace["point"]))
    for level in (0.025, 0.25, 0.5, 0.75, 0.975):
        # Four standard errors, at an ESS of a third of the draws.
        error = 4 * np.sqrt(level * (1 - level) / 3333)
        np.testing.assert_allclose((quantiles < level).mean(axis=(0, 1)), level, atol=error)


def test_exact_normal_trajectory_changes_radius():
    """Without a cap, a step would reach half an orbit, and only negate the previous draw."""
    settings = SamplerSettings(draws=2000, tune=150, chains=1, cores=1, target_accept=0.95)
    trace, _ = nuts.sample_density(
        lambda x: (-0.5 * x @ x, -x), np.zeros(5), settings, np.random.default_rng(0), "normal"
    )
    squares = trace["point"][0, :, 0] ** 2
    assert np.corrcoef(squares[1:], squares[:-1])[0, 1] < 0.6
    assert squares.mean() == pytest.approx(1, abs=0.15)
