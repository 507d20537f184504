"""`method="nuts"`: the No-U-Turn Sampler, repeated until its diagnostics pass."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial, singledispatch
from typing import Any, Literal

import numpy as np

from bayes_gpua.arrays import Arrays, DensityFunction, Floats
from bayes_gpua.backends.nutpie_sampler import run_nutpie
from bayes_gpua.inference.arrowhead import ArrowheadPreconditioner
from bayes_gpua.inference.diagnostics import MAX_R_HAT, MIN_ESS
from bayes_gpua.inference.draws import Draws, split_chains
from bayes_gpua.inference.elliptical_slice import build_slice_sampler
from bayes_gpua.inference.posterior import MAX_DRAW_BYTES, PosteriorSpec, SamplerSettings

# Runs all chains once.
type ChainSampler = Callable[[SamplerSettings, np.random.Generator], Draws]
# How close to a standard normal a density is known to be.
type PosteriorGeometry = Literal["normal", "mostly normal", "scaled", "unknown"]

_RETRY_TARGET_ACCEPT = 0.99
_MAX_LOW_RANK_DIMENSION = 500

# An exact normal trajectory has no integration error on a standard normal. Its step is capped,
# because long steps get stuck in heavy tails, and a step near π only negates the previous draw.
_NUTPIE_OPTIONS: dict[PosteriorGeometry, dict[str, Any]] = {
    "normal": {"exact_normal_trajectory": True, "max_step_size": 1.25},
    "mostly normal": {"exact_normal_trajectory": True, "max_step_size": 0.35},
    "scaled": {},
    "unknown": {"adaptation": "low_rank", "mass_matrix_eigval_cutoff": 1.3},
}
_BLACKJAX_OPTIONS: dict[PosteriorGeometry, dict[str, Any]] = {
    "normal": _NUTPIE_OPTIONS["normal"],
    "mostly normal": _NUTPIE_OPTIONS["mostly normal"] | {"aligns_step_size": True, "max_depth": 8},
    "scaled": {},
    "unknown": {"is_dense": True},
}
SAMPLER_NAMES = {"numba": "NUTS", "jax": "NUTS (BlackJAX)"}


def run_nuts(
    posterior: PosteriorSpec, settings: SamplerSettings, rng: np.random.Generator
) -> Draws:
    """Sample until converged, unless `settings.draws` is given.

    A run that diverges is replaced by one with smaller steps and then, where the posterior supports
    it, by slice sampling. A run that is too short is extended by further runs.
    """
    run_bytes = posterior.require_memory(settings.chains * (settings.draws or 1000))
    max_runs = min(settings.max_runs, MAX_DRAW_BYTES // max(run_bytes, 1))
    sample_chains = build_sampler(posterior, settings.backend)
    resolved = settings.apply_defaults(**posterior.sampler_defaults)
    draws = sample_chains(resolved, rng)
    if settings.draws is not None:
        return draws
    if settings.target_accept is None and np.any(draws.sample_stats.get("diverging", False)):
        resolved = replace(resolved, target_accept=_RETRY_TARGET_ACCEPT)
        draws = sample_chains(resolved, rng)
        if posterior.supports_slice_sampling and draws.sample_stats["diverging"].any():
            sample_chains = build_slice_sampler(posterior)
            draws = sample_chains(resolved, rng)
    for run_count in range(1, max_runs):
        ess, r_hat = draws.chain_diagnostics["ess"].min(), draws.chain_diagnostics["r_hat"].max()
        # The factor 2 allows for the noise in the ESS of a short run.
        can_converge = 2 * max_runs / run_count * ess > MIN_ESS
        if not (can_converge and (ess < MIN_ESS or r_hat > MAX_R_HAT)):
            break
        draws = draws.concatenate_draws(sample_chains(resolved, rng))
    return draws


@singledispatch
def build_sampler(posterior: PosteriorSpec, backend: str) -> ChainSampler:
    """Compile the log density once for all runs.

    A posterior that needs another sampler registers it in the module that defines it.
    """
    density, postprocess = posterior.compile_density(backend), posterior.build_postprocessor()
    geometry: PosteriorGeometry = "normal" if posterior.is_whitened else "unknown"
    start = posterior.locate_mode(density)

    def sample_chains(settings: SamplerSettings, rng: np.random.Generator) -> Draws:
        trace, statistics = sample_density(density.function, start, settings, rng, geometry)
        variables = density.compute_variables(trace["point"].reshape(-1, density.size))
        points = variables.pop("effects")
        z_scores = variables.pop("hyperparameters", np.empty((len(points), 0)))
        corrected = posterior.apply_sandwich_correction(z_scores, points, rng)
        named, robust = (split_chains(x, settings.chains) for x in (variables, corrected))
        draws = posterior.label_draws(named, sample_stats=statistics, robust=robust)
        return replace(postprocess(draws, rng), sampler=SAMPLER_NAMES[backend])

    return sample_chains


def sample_density(
    density: DensityFunction,
    start: Floats,
    settings: SamplerSettings,
    rng: np.random.Generator,
    geometry: PosteriorGeometry,
    preconditioner: ArrowheadPreconditioner | None = None,
) -> tuple[Arrays, Arrays]:
    """Run the back end's NUTS with the options that suit `geometry`.

    Returns:
        The trace and the sampler's statistics. The trace holds each "point" or, with a
        `preconditioner`, its "shared" and "latent" parts. `start` is then in whitened coordinates.
    """
    jitter_sd = 0.3 if geometry == "unknown" else 0.9
    if geometry == "unknown" and len(start) > _MAX_LOW_RANK_DIMENSION:
        geometry = "scaled"
    if settings.backend == "jax":
        from bayes_gpua.backends import jax_sampler

        assert settings.draws and settings.tune and settings.target_accept  # Defaults applied.
        return jax_sampler.run_blackjax(
            jax_sampler.build_target(density, start, preconditioner),
            rng.normal(0, jitter_sd, (settings.chains, len(start))),
            jax_sampler.NutsOptions(**_BLACKJAX_OPTIONS[geometry]),
            draws=settings.draws,
            tune=settings.tune,
            target_accept=settings.target_accept,
            seed=int(rng.integers(2**63)),
            progress=settings.progress,
        )
    return run_nutpie(
        density if preconditioner is None else preconditioner.transform_density(density),
        start,
        jitter_sd=jitter_sd,
        expand=None if preconditioner is None else partial(_split_point, preconditioner),
        draws=settings.draws,
        tune=settings.tune,
        chains=settings.chains,
        cores=settings.thread_count,
        seed=int(rng.integers(2**63)),
        target_accept=settings.target_accept,
        progress_bar=settings.progress,
        **_NUTPIE_OPTIONS[geometry],
    )


def _split_point(preconditioner: ArrowheadPreconditioner, whitened: Floats) -> Arrays:
    shared, latent = np.split(preconditioner(whitened), [len(preconditioner.shared_factor)])
    return {"shared": shared, "latent": latent.astype(np.float32)}
