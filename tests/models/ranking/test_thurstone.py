from itertools import permutations

import numpy as np
import pytest
from scipy.special import gammaln, log_ndtr, logsumexp

import bayes_gpua as bg
from bayes_gpua import RankingData, Thurstone
from bayes_gpua.kernels.ranking.thurstone import THURSTONE_KERNEL


def evaluate_kernel(mean, log_sd=(), tiers=None):
    """Return the log probability of the row order, and its gradient in `mean` and `log_sd`."""
    sizes = np.ones(len(mean), int) if tiers is None else np.repeat(tiers, tiers)
    inputs = np.concatenate([mean, log_sd], dtype=float)
    log_probs, gradient = THURSTONE_KERNEL(
        inputs, np.zeros(len(inputs), int), np.array([0, len(mean)]), sizes
    )
    return log_probs[0], gradient


@pytest.mark.parametrize("difference", [0, 1, -3, -10, -50, -1000, 1000])
def test_pair_matches_probit_at_any_difference(difference):
    assert evaluate_kernel([difference, 0])[0] == pytest.approx(
        log_ndtr(difference / 2**0.5), abs=1e-7
    )
    exact = log_ndtr(difference / np.hypot(0.5, 3))
    assert evaluate_kernel([difference, 0], np.log([0.5, 3]))[0] == pytest.approx(exact, abs=1e-7)


@pytest.mark.parametrize("size", [3, 10, 100, 1000])
def test_equal_means_give_uniform_orders(size):
    assert evaluate_kernel(np.zeros(size))[0] == pytest.approx(-gammaln(size + 1), abs=1e-8 * size)
    assert evaluate_kernel(np.zeros(size), tiers=[1, size - 1])[0] == pytest.approx(-np.log(size))


@pytest.mark.parametrize("spread", [1, 20])
def test_orders_sum_to_one_and_ties_to_their_orders(spread):
    rng = np.random.default_rng(spread)
    mean, log_sd = spread * rng.normal(size=5), rng.normal(size=5)
    orders = np.array(list(permutations(range(5))))
    log_probs = np.array([evaluate_kernel(mean[x], log_sd[x])[0] for x in orders])
    assert logsumexp(log_probs) == pytest.approx(0, abs=1e-7)
    for tiers in ([1] * 5, [1, 3, 1], [2, 3], [2, 1, 2], [1, 4], [4, 1], [5]):
        tier = np.repeat(range(len(tiers)), tiers)
        actual, gradient = evaluate_kernel(mean, log_sd, tiers)
        assert actual == pytest.approx(
            logsumexp(log_probs[(tier[orders] == tier).all(axis=1)]), abs=1e-6
        )
        for derivative, step in zip(gradient, 1e-5 * np.eye(10), strict=True):
            up, down = (
                evaluate_kernel(mean + x[:5], log_sd + x[5:], tiers)[0] for x in (step, -step)
            )
            assert derivative == pytest.approx((up - down) / 2e-5, rel=1e-4, abs=1e-4)


def test_reversed_order_with_negated_means_has_equal_probability():
    rng = np.random.default_rng(0)
    for spread in np.geomspace(0.1, 100, 30):
        mean, log_sd = spread * rng.normal(size=80), 0.7 * rng.normal(size=80)
        expected = evaluate_kernel(-mean[::-1], log_sd[::-1])[0]
        assert evaluate_kernel(mean, log_sd)[0] == pytest.approx(expected, abs=1e-4)


def test_probabilities_match_monte_carlo(compute_probabilities):
    truth, n = {"utility": [0.8, 0, -0.3, -0.5], "log_sd": [0.4, -0.4, 0, 0]}, 400_000
    draws = np.random.default_rng(0).normal(truth["utility"], np.exp(truth["log_sd"]), (n, 4))
    data = RankingData.from_orders(np.argsort(-draws)).distinct[0]
    exact = compute_probabilities(Thurstone(variances="item"), data, **truth)
    assert len(exact) == 24
    assert np.abs((data.counts / n - exact) / np.sqrt(exact * (1 - exact) / n)).max() < 3.5


def test_means_and_variances_are_recovered():
    truth = {"utility": [1, 0.3, -0.3, -1], "log_sd": [0.5, -0.5, 0.2, -0.2]}
    model = Thurstone(variances="item")
    data = model.simulate(RankingData.from_orders([range(4)], counts=[3000]), truth, seed=0)
    table = model.fit(data, method="map", seed=0).summary()[:8]
    assert (np.abs(table["estimate"] - np.hstack(list(truth.values()))) < 3 * table["sd"]).all()
    assert table["sd"].max() < 0.06


def test_maximum_likelihood_on_a_pair_is_the_probit():
    data = RankingData.from_orders({("a", "b"): 30, ("b", "a"): 10})
    fit = Thurstone(c=0).fit(data, method="map")
    assert fit.predict(["a", "b"])["probability"].tolist() == pytest.approx([0.75, 0.25])
    assert fit.summary()["estimate"].iloc[0] == pytest.approx(0.67449 / 2**0.5, abs=1e-5)


def test_oversized_tie_raises_unless_last():
    Thurstone().build_posterior(RankingData.from_orders([[0, set(range(1, 40))]]))
    with pytest.raises(bg.ModelError, match="limit of 10"):
        Thurstone().build_posterior(RankingData.from_orders([[set(range(1, 40)), 0]]))
