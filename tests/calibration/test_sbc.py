"""The rank test and the result cache of simulation-based calibration."""

from functools import partial

import numpy as np
import pandas as pd
import pytest

from benchmarks.calibration import cache, ranks, sbc


def simulate_ranks(rng, shift=0.0, scale=1.0):
    """Ranks of standard normal values among draws with mean `shift` and sd `scale`."""
    draws = rng.normal(shift, scale, (200, ranks.DRAW_COUNT))
    return np.array([ranks.compute_rank(rng.normal(), x, rng) for x in draws])


def test_p_values_of_uniform_ranks_are_uniform():
    rng = np.random.default_rng(0)
    p = np.array(
        [ranks.compute_p_value(rng.integers(ranks.DRAW_COUNT + 1, size=200)) for _ in range(300)]
    )
    assert np.mean(p < 0.1) == pytest.approx(0.1, abs=0.05)
    assert np.mean(p < 0.5) == pytest.approx(0.5, abs=0.09)
    assert ranks.compute_coverage(np.arange(ranks.DRAW_COUNT + 1)) == 0.95


@pytest.mark.parametrize("distortion", [{"shift": 0.4}, {"scale": 0.7}, {"scale": 1.7}])
def test_biased_narrow_and_wide_posteriors_fail(distortion):
    rng = np.random.default_rng(0)
    assert (
        ranks.compute_p_value(simulate_ranks(rng, **distortion))
        < sbc.ALPHA
        < ranks.compute_p_value(simulate_ranks(rng))
    )


def test_ties_do_not_fail_a_discrete_parameter():
    rng = np.random.default_rng(0)
    values = rng.integers(1, 3, (200, ranks.DRAW_COUNT + 1))
    assert (
        ranks.compute_p_value(np.array([ranks.compute_rank(x[0], x[1:], rng) for x in values]))
        > 0.01
    )


def test_interrupted_run_resumes_with_missing_seeds(tmp_path, monkeypatch):
    monkeypatch.setattr(cache, "CACHE_DIRECTORY", tmp_path)
    calls = []

    def run_trial(seed):
        calls.append(seed)
        return {"square": seed**2}

    cache.Runner(max_seed_count=3).run_study("squares", run_trial, 5)
    (path,) = tmp_path.iterdir()
    path.write_text(path.read_text()[:-9])
    assert cache.Runner().run_study("squares", run_trial, 5)["square"].tolist() == [0, 1, 4, 9, 16]
    cache.Runner(fresh=True).run_study("squares", run_trial, 1)
    assert calls == [0, 1, 2, 2, 3, 4, 0]


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::bayes_gpua.FitWarning")
@pytest.mark.parametrize("name", ["Mallows", "Mallows, log-likelihood doubled"])
def test_correct_likelihood_passes_and_doubled_likelihood_fails(name):
    results = pd.DataFrame(map(partial(sbc.run_trial, name), range(200)))
    assert sbc.evaluate_ranks(results)["passes"].all() == (name == "Mallows")
