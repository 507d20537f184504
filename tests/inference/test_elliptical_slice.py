import numpy as np
import pytest
from scipy import stats

import bayes_gpua as bg
from bayes_gpua.inference.elliptical_slice import sample_elliptical_slices


def test_samples_a_truncated_density_with_known_quantiles():
    def compute_density(x):
        """A half-normal, and a normal whose scale is far from the initial reference's."""
        return (-(x[0] ** 2 + (x[1] / 20) ** 2) / 2 if x[0] > 0 else -np.inf), None

    trace = sample_elliptical_slices(
        compute_density, np.ones((2, 2)), 1500, np.random.default_rng(0)
    )
    assert trace.shape == (2, 1500, 2)
    first, second = np.concatenate(trace[:, ::3]).T
    assert stats.kstest(first, "halfnorm").pvalue > 0.01
    assert stats.kstest(second / 20, "norm").pvalue > 0.01


def test_deterministic_choices_match_a_posterior_on_a_grid():
    """Sure amounts against an even chance of 100, chosen as if alpha were between 0.76 and 0.87."""
    amounts = np.array([20.0, 30, 40, 45, 55, 70])
    is_sure = amounts > 42
    table = {
        "task": np.arange(12) // 2,
        "option": ["sure", "bet"] * 6,
        "outcome": np.column_stack([amounts, np.full(6, 100)]).ravel(),
        "probability": [1, 0.5] * 6,
        "count": 200 * np.column_stack([is_sure, ~is_sure]).ravel(),
    }
    data = bg.LotteryData.from_long(table, otherwise=0, **{name: name for name in table})
    fit = bg.ExpectedUtility(unit=1).fit(data, seed=1, chains=2, progress=False)
    assert fit.found.sampler == "elliptical slice sampling"
    assert not fit.notes

    log_alpha, log_scale = np.meshgrid(np.linspace(-0.5, 0, 400), np.linspace(0, 10, 400))
    alpha = np.exp(log_alpha)[..., None]
    log_odds = np.exp(log_scale)[..., None] * (amounts**alpha - 0.5 * 100**alpha)
    log_density = -200 * np.logaddexp(0, np.where(is_sure, -log_odds, log_odds)).sum(axis=-1)
    log_density -= (log_alpha / 0.7) ** 2 / 2 + ((log_scale - np.log(4)) / 1.5) ** 2 / 2
    weights = np.exp(log_density) / np.exp(log_density).sum()
    for name, grid in (("alpha", log_alpha), ("sensitivity", log_scale)):
        draws, mean = np.log(fit.found.posterior[name]), (weights * grid).sum()
        sd = np.sqrt((weights * (grid - mean) ** 2).sum())
        assert draws.mean() == pytest.approx(mean, abs=0.1 * sd)
        assert draws.std() == pytest.approx(sd, rel=0.08)
