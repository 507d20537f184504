"""Whether the ranks of true values among their posterior draws are uniform."""

from functools import cache

import numpy as np
from scipy.stats import binom

from bayes_gpua.arrays import Floats, Ints

DRAW_COUNT = 199  # So that a rank takes 200 values, and the middle 190 are a 95% interval.
_THRESHOLDS = np.arange(5, DRAW_COUNT, 5)
_NULL_SAMPLE_COUNT = 100_000


def compute_rank(truth: float, draws: Floats, rng: np.random.Generator) -> int:
    """How many draws lie below the truth. Ties are broken at random."""
    is_tied = np.isclose(draws, truth, rtol=1e-11, atol=0)
    return int(((draws < truth) & ~is_tied).sum() + rng.integers(is_tied.sum() + 1))


def compute_coverage(ranks: Ints) -> float:
    """The share of 95% intervals that contain the true value."""
    return float(np.mean((ranks >= _THRESHOLDS[0]) & (ranks < _THRESHOLDS[-1])))


def compute_p_value(ranks: Ints) -> float:
    """Test uniformity by the largest deviation of the ranks' ECDF at 39 thresholds.

    Each deviation is measured by its binomial tail probability, which weights all equally.
    """
    counts_below = (np.asarray(ranks)[:, None] < _THRESHOLDS).sum(axis=0)
    extreme_count = (
        _sample_null_statistics(len(ranks)) <= _compute_min_tail(counts_below, len(ranks))
    ).sum()
    return float((extreme_count + 1) / (_NULL_SAMPLE_COUNT + 1))


def _compute_min_tail(counts_below: Ints, rank_count: int) -> Floats:
    return _tabulate_tails(rank_count)[counts_below, np.arange(len(_THRESHOLDS))].min(axis=-1)


@cache
def _tabulate_tails(rank_count: int) -> Floats:
    counts, shares = np.arange(rank_count + 1)[:, None], _THRESHOLDS / (DRAW_COUNT + 1)
    return np.minimum(
        binom.cdf(counts, rank_count, shares), binom.sf(counts - 1, rank_count, shares)
    )


@cache
def _sample_null_statistics(rank_count: int) -> Floats:
    bin_count = len(_THRESHOLDS) + 1
    bins = np.random.default_rng(0).multinomial(
        rank_count, np.full(bin_count, 1 / bin_count), _NULL_SAMPLE_COUNT
    )
    return _compute_min_tail(bins.cumsum(axis=1)[:, :-1], rank_count)
