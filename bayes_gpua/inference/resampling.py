"""Samples with less Monte Carlo error than independent draws."""

import numpy as np
from scipy.special import ndtri

from bayes_gpua.arrays import Floats, Ints


def sample_sobol_normal(count: int, dimension: int, rng: np.random.Generator) -> Floats:
    """Draw scrambled Sobol points from a standard normal. `count` should be a power of two."""
    from scipy.stats import qmc

    return ndtri(np.clip(qmc.Sobol(dimension, rng=rng).random(count), 1e-9, 1 - 1e-9))


def sample_moment_matched_normal(count: int, dimension: int, rng: np.random.Generator) -> Floats:
    """Draw normals whose sample mean is 0 and covariance is I, if `count` is large enough."""
    draws = rng.standard_normal((count, dimension))
    if count <= 2 * dimension:
        return draws
    draws -= draws.mean(axis=0)
    factor = np.linalg.cholesky(draws.T @ draws / (count - 1))
    return np.ascontiguousarray(np.linalg.solve(factor, draws.T).T)


def resample_systematic(weights: Floats, count: int, offset: float) -> Ints:
    """Select `count` indices at equal steps of cumulative weight. `offset` is in [0, 1)."""
    cumulative = np.cumsum(weights)
    return np.searchsorted(cumulative[:-1], (np.arange(count) + offset) / count * cumulative[-1])
