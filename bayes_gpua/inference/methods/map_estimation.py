"""`method="map"`: the posterior mode, with draws from a normal approximation."""

from dataclasses import replace
from functools import singledispatch

import numpy as np

from bayes_gpua.arrays import Arrays
from bayes_gpua.inference.diagnostics import diagnose_mode
from bayes_gpua.inference.distributions.link import find_parameter_mode
from bayes_gpua.inference.draws import Draws, split_chains
from bayes_gpua.inference.evidence import MIN_DRAW_COUNT
from bayes_gpua.inference.posterior import PosteriorSpec, SamplerSettings

DEFAULT_DRAW_COUNT = 2000
# Where each draw holds many persons' coefficients, the default is lowered towards this size.
_MAX_DEFAULT_BYTES, _MIN_DEFAULT_DRAW_COUNT = 250_000_000, 500
# An average over fewer draws has more Monte Carlo error than the mode has bias.
_MIN_AVERAGED_DRAW_COUNT = 100


def run_map(posterior: PosteriorSpec, settings: SamplerSettings, rng: np.random.Generator) -> Draws:
    affordable = max(_MAX_DEFAULT_BYTES // posterior.bytes_per_draw, _MIN_DEFAULT_DRAW_COUNT)
    draw_count = settings.draws or min(DEFAULT_DRAW_COUNT, affordable)
    posterior.require_memory(draw_count)
    draws = approximate_posterior(posterior, draw_count, rng)
    has_converged = not posterior.is_differentiable or posterior.has_converged
    is_averaged = posterior.averages_predictions and draw_count >= _MIN_AVERAGED_DRAW_COUNT
    notes = [*draws.notes, *diagnose_mode(has_converged)]
    return replace(draws, notes=notes, is_plug_in=not is_averaged)


@singledispatch
def approximate_posterior(
    posterior: PosteriorSpec, draw_count: int, rng: np.random.Generator
) -> Draws:
    """Find the mode, and take Laplace draws that average over the hyperparameters.

    A posterior with latent variables registers its version in the module that defines it.
    """
    best = posterior.posterior_mode
    z_scores, points = posterior.evidence.sample_parameters(best, draw_count, rng)
    point = find_parameter_mode(posterior.evidence, best)
    optimum = posterior.space.compute_named_draws(best.z_scores[None], point[None])
    return replace(posterior.build_draws(z_scores, points, rng), optimum=split_chains(optimum, 1))


@singledispatch
def estimate_point(posterior: PosteriorSpec, rng: np.random.Generator) -> Arrays:
    """Return only `Draws.optimum`, for a search that needs no intervals."""
    return approximate_posterior(posterior, MIN_DRAW_COUNT, rng).optimum
