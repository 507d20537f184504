"""Run nutpie's NUTS on a log density."""

import gc
from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np

from bayes_gpua.arrays import Arrays, DensityFunction, Floats
from bayes_gpua.errors import ModelError

_STATISTICS = ("diverging", "energy", "n_steps", "depth", "step_size", "maxdepth_reached")


@cache
def import_sampling_libraries() -> None:
    """Pause the garbage collector, which would rescan the million objects that they create."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        import nutpie  # noqa: F401
        import pymc  # noqa: F401
        import pytensor.link.numba.dispatch  # noqa: F401
    finally:
        if was_enabled:
            gc.enable()


def run_nutpie(
    density: DensityFunction,
    start: Floats,
    jitter_sd: float,
    expand: Callable[[Floats], Arrays] | None = None,
    **options: Any,
) -> tuple[Arrays, Arrays]:
    """Sample from `density`. Ctrl-C stops the chains and propagates.

    Args:
        density: A `CompiledLogDensity` runs without the GIL, unless `expand` is given.
        start: Each chain starts here, plus normal noise with standard deviation `jitter_sd`.
        jitter_sd: See `start`.
        expand: Maps a point to the arrays to store. By default the one array is the "point".
        options: Arguments of `nutpie.sample`.

    Returns:
        The stored arrays and the sampler's statistics, with (chain, draw) as the first axes.
    """
    import nutpie
    from nutpie.compiled_pyfunc import from_pyfunc

    from bayes_gpua.backends.c_function import CompiledLogDensity

    def draw_initial_point(seed: int) -> Floats:
        return start + np.random.default_rng(seed).normal(0, jitter_sd, len(start))

    if isinstance(density, CompiledLogDensity) and expand is None:
        model = density.build_nutpie_model(len(start), draw_initial_point)
    else:
        expand = expand or (lambda point: {"point": point})
        example = expand(start)
        density(start)  # Compile once here, and not in every chain at the same time.
        model = from_pyfunc(
            len(start),
            make_logp_fn=lambda: density,
            make_expand_fn=lambda *seeds: expand,
            expanded_dtypes=[array.dtype for array in example.values()],
            expanded_shapes=[array.shape for array in example.values()],
            expanded_names=list(example),
            make_initial_point_fn=draw_initial_point,
        )
    # A blocking call would swallow Ctrl-C and return a partial trace.
    sampler = nutpie.sample(model, blocking=False, save_warmup=False, **options)
    try:
        trace = sampler.wait()
    except BaseException:
        sampler.cancel()
        raise
    draws = {str(name): x.to_numpy() for name, x in trace["posterior"].data_vars.items()}
    if np.isnan(next(iter(draws.values()))).any():
        raise ModelError(
            "NUTS returned NaN draws, so the log density overflows for these data and priors. "
            "Rescale extreme columns, or give narrower priors."
        )
    return draws, {name: trace["sample_stats"][name].to_numpy() for name in _STATISTICS}
