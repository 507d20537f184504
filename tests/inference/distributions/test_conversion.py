"""A converted PyMC distribution has SciPy's quantiles and density."""

import numpy as np
import pymc as pm
import pytest
from scipy import stats

import bayes_gpua as bg
from bayes_gpua.inference.distributions.conversion import convert_prior
from bayes_gpua.kernels.finite_differences import estimate_derivative

Z_SCORES = np.linspace(-4.5, 4.5, 301)
MEAN, COVARIANCE = np.array([1.0, -2, 0]), np.array([[1, 0.5, 0], [0.5, 2, -0.3], [0, -0.3, 0.2]])


@pytest.mark.parametrize(
    ("distribution", "expected"),
    [
        (pm.HalfNormal.dist(5), stats.halfnorm(0, 5)),
        (pm.StudentT.dist(3, mu=100, sigma=0.001), stats.t(3, 100, 0.001)),
        (pm.Uniform.dist(2, 3), stats.uniform(2, 1)),
        (pm.Beta.dist(0.7, 3), stats.beta(0.7, 3)),
        (pm.Laplace.dist(1, 2), stats.laplace(1, 2)),
        (pm.Cauchy.dist(0, 1e4), stats.cauchy(0, 1e4)),
        (pm.Gamma.dist(0.1, 2), stats.gamma(0.1, scale=0.5)),
        (pm.SkewNormal.dist(alpha=3), stats.skewnorm(3)),
        (pm.Truncated.dist(pm.Cauchy.dist(0, 2), lower=0), stats.halfcauchy(0, 2)),
        (-pm.HalfNormal.dist(1), stats.truncnorm(-np.inf, 0)),
        (
            pm.NormalMixture.dist([0.5, 0.5], mu=[-2, 2], sigma=0.5),
            stats.Mixture([stats.Normal(mu=-2, sigma=0.5), stats.Normal(mu=2, sigma=0.5)]),
        ),
    ],
)
def test_univariate_distribution_matches_scipy(distribution, expected):
    prior = convert_prior("b", distribution)
    quantiles = prior.transform_standard_normal(Z_SCORES)
    np.testing.assert_allclose(stats.norm.ppf(expected.cdf(quantiles)), Z_SCORES, atol=1e-5)
    log_density = expected.logpdf(quantiles)
    np.testing.assert_allclose(prior.compute_log_density(quantiles), log_density, atol=1e-4)


@pytest.mark.parametrize(
    ("distribution", "expected"),
    [
        (pm.MvNormal.dist(MEAN, COVARIANCE), stats.multivariate_normal(MEAN, COVARIANCE)),
        (
            pm.MvStudentT.dist(4, mu=MEAN, scale=COVARIANCE),
            stats.multivariate_t(MEAN, COVARIANCE, 4),
        ),
        (
            pm.GaussianRandomWalk.dist(1, 2, init_dist=pm.Normal.dist(0, 2), steps=2),
            stats.multivariate_normal([0, 1, 2], 4 * np.minimum.outer([1, 2, 3], [1, 2, 3])),
        ),
        (pm.Dirichlet.dist([1, 2, 3]), stats.dirichlet([1, 2, 3])),
    ],
)
def test_multivariate_transform_has_scipy_density(distribution, expected):
    prior = convert_prior("w", distribution)
    for z in np.random.default_rng(0).normal(size=(5, 3)):
        value = prior.transform_standard_normal(z)
        jacobian = estimate_derivative(prior.transform_standard_normal, z, np.eye(3))
        rank = np.linalg.matrix_rank(jacobian, 1e-6)
        implied = stats.norm.logpdf(z[:rank]).sum() - np.linalg.slogdet(jacobian[:rank, :rank])[1]
        actual = [implied, prior.compute_log_density(value)]
        np.testing.assert_allclose(actual, expected.logpdf(value), atol=1e-4)


def test_zero_sum_normal_has_pymc_density():
    distribution = pm.ZeroSumNormal.dist(2, shape=40)
    prior = convert_prior("log_worth", distribution)
    value = prior.transform_standard_normal(np.random.default_rng(0).normal(size=40))
    expected = pm.logp(distribution, value).eval(mode="FAST_COMPILE")
    assert prior.compute_log_density(value) == pytest.approx(expected)


def test_vector_distribution_has_prior_for_each_element():
    prior = convert_prior("w", pm.Laplace.dist([0, 5, 0], [1, 2, 1]))
    z_scores = np.array([[0.3, -1, 2]])
    expected = stats.laplace([0, 5, 0], [1, 2, 1]).ppf(stats.norm.cdf(z_scores))
    np.testing.assert_allclose(prior.transform_standard_normal(z_scores), expected, atol=1e-5)
    assert convert_prior("w", pm.Normal.dist([0, 1], tau=4)) == bg.Normal([0, 1], 0.5)


@pytest.mark.parametrize(
    ("prior", "message"),
    [
        (pm.HalfNormal, r"pm.HalfNormal.dist\(5\)"),
        (pm.Poisson.dist(1), "point masses"),
        (pm.HurdleGamma.dist(0.5, 2, 2), "integrates to 0.5"),
        (pm.HalfNormal.dist(-1), "sigma > 0"),
        (pm.StudentT.dist(3, sigma=pm.HalfNormal.dist(1)), "parameters are random"),
        (pm.Normal.dist(0, pm.HalfNormal.dist(1)), "parameters are random"),
        (pm.HalfNormal.dist(1, shape=(2, 2)), "a scalar or a vector"),
        (pm.StickBreakingWeights.dist(2, 2), "is multivariate"),
        (pm.HalfNormal.dist(np.arange(1, 102)), "limit is 100"),
    ],
)
def test_unsupported_distribution_is_rejected(prior, message):
    with pytest.raises(bg.ModelError, match=message):
        bg.Logit("price", priors={"w": prior})
