"""Generalized elliptical slice sampling (Nishihara, Murray and Adams, 2014).

On almost deterministic choices, each task cuts the posterior off at a boundary whose slope grows
with the choice sensitivity. No step size suits both those boundaries and the region between them,
so NUTS diverges. This sampler has no step size and uses no gradient.
"""

import math
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from bayes_gpua.arrays import DensityFunction, Floats
from bayes_gpua.inference.draws import Draws
from bayes_gpua.inference.posterior import PosteriorSpec, SamplerSettings

_DEGREES_OF_FREEDOM = 4  # Of the Student t reference, whose tails must cover the posterior's.
_UPDATES_PER_DIMENSION = 2  # For each draw, before thinning.
_TARGET_ESS_PER_DRAW = 0.4
_MAX_THINNING = 8
_TUNING_STAGES = (40, 60, 150)  # The reference is refitted after each of these numbers of draws.


def build_slice_sampler(
    posterior: PosteriorSpec,
) -> Callable[[SamplerSettings, np.random.Generator], Draws]:
    """Build a replacement for NUTS's chain sampler, for a posterior without hyperparameters."""
    density = posterior.compile_density()

    def sample_chains(settings: SamplerSettings, rng: np.random.Generator) -> Draws:
        starts = np.tile(posterior.locate_mode(density), (settings.chains, 1))
        trace = sample_elliptical_slices(density, starts, settings.draws or 1000, rng)
        points = density.compute_variables(np.concatenate(trace))["effects"]
        draws = posterior.build_draws(np.empty((len(points), 0)), points, rng, settings.chains)
        # It integrates no trajectory, but readers of a default fit expect this statistic.
        statistics = {"diverging": np.zeros(trace.shape[:2], bool)}
        return replace(draws, sample_stats=statistics, sampler="elliptical slice sampling")

    return sample_chains


def sample_elliptical_slices(
    density: DensityFunction, starts: Floats, draw_count: int, rng: np.random.Generator
) -> Floats:
    """Tune and run a chain from each row of `starts`. Shape: (chain, draw, coordinate)."""
    from arviz_stats.base import array_stats

    center, factor = starts.mean(axis=0), np.eye(starts.shape[1])
    for count in _TUNING_STAGES:
        trace = np.array([_run_chain(density, x, center, factor, count, rng) for x in starts])
        starts, points = trace[:, -1], np.concatenate(trace)
        center = points.mean(axis=0)
        # The previous reference counts as one draw, which keeps the factor invertible.
        scatter = (points - center).T @ (points - center) + factor @ factor.T
        factor = np.linalg.cholesky(scatter / len(points))
    # Mixing is slower along a curved ridge, or between modes.
    ess = array_stats.ess(trace, method="bulk", chain_axis=0, draw_axis=1).min()
    thinning = math.ceil(np.fmin(_TARGET_ESS_PER_DRAW * len(points) / ess, _MAX_THINNING))
    chains = [_run_chain(density, x, center, factor, thinning * draw_count, rng) for x in starts]
    return np.array(chains)[:, ::thinning]


def _run_chain(
    density: DensityFunction,
    start: Floats,
    center: Floats,
    factor: Floats,
    draw_count: int,
    rng: np.random.Generator,
) -> Floats:
    """Sample in coordinates where the reference is a standard Student t."""
    size, x = len(start), np.linalg.solve(factor, start - center)
    shape = (_DEGREES_OF_FREEDOM + size) / 2

    def compute_log_ratio(x: Floats) -> float:
        return density(center + factor @ x)[0] + shape * math.log(_DEGREES_OF_FREEDOM + x @ x)

    log_ratio, trace = compute_log_ratio(x), np.empty((draw_count, size))
    for row in trace:
        for _ in range(_UPDATES_PER_DIMENSION * size):
            # The t is a scale mixture of normals. This is the scale, given x.
            scale = math.sqrt((_DEGREES_OF_FREEDOM + x @ x) / (2 * rng.gamma(shape)))
            direction, threshold = rng.normal(0, scale, size), log_ratio - rng.exponential()
            angle = upper = 2 * math.pi * rng.random()
            lower = upper - 2 * math.pi
            while upper - lower > 1e-12:
                proposal = x * math.cos(angle) + direction * math.sin(angle)
                if (proposed_ratio := compute_log_ratio(proposal)) > threshold:
                    x, log_ratio = proposal, proposed_ratio
                    break
                lower, upper = (angle, upper) if angle < 0 else (lower, angle)
                angle = lower + (upper - lower) * rng.random()
        row[:] = x
    return center + trace @ factor.T
