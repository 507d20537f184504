"""The log prior density at named draws, for power-scaling sensitivity analysis.

It covers the top-level priors (Kallioinen et al., 2024): a learned scale, and not the coefficients
that it scales. A prior that is stated in units of utility keeps the normalizing constant that it
has at the hyperparameters' medians, so that scaling it does not also scale their prior.
"""

from collections.abc import Callable, Sequence

import numpy as np

from bayes_gpua.arrays import Arrays, Floats
from bayes_gpua.inference.distributions.link import PriorLink
from bayes_gpua.inference.parameters import (
    CoefficientBlock,
    Hyperparameter,
    ParameterSpace,
    ParameterValues,
    resolve_value,
)
from bayes_gpua.inference.priors import compute_normal_log_density
from bayes_gpua.kernels.finite_differences import estimate_derivative

_Z_SCORE_GRID = np.linspace(-6, 6, 1201)
_BISECTION_STEPS = 60


def compute_log_priors(space: ParameterSpace, draws: Arrays) -> Arrays:
    """Return each parameter's log prior, of shape (draw,). `draws` have one row per draw."""
    medians = space.compute_hyperparameters(np.zeros(space.hyperparameter_count))
    items = [x for x in space.free_hyperparameters if _has_draws(draws, x.name, x.size)]
    named = {item.name: draws[item.name] for item in items}
    for item in items:
        if item.transform is None and not item.prior.is_joint:
            z_scores = _invert_increasing(item.prior.transform_standard_normal, named[item.name])
            named[f"{item.name}_z"] = z_scores
    draw_count = len(next(iter(draws.values())))
    by_draw = [medians | {name: x[i] for name, x in named.items()} for i in range(draw_count)]
    results = {x.name: _evaluate_hyperparameter(x, draws[x.name], medians, by_draw) for x in items}

    rescaled = space.compute_hyperparameters(1.0 * ~space.is_in_likelihood)
    suffix = "_class" if "class_share" in draws else ""
    batch_size = draws["class_share"].shape[1] if suffix else 1
    values = {
        x.name: draws[x.name + suffix].reshape(draw_count * batch_size, -1)
        for x in space.blocks
        if _has_draws(draws, x.name + suffix, batch_size * len(x.basis))
    }
    for block in space.blocks:
        is_top_level = resolve_value(block.sd, medians) == resolve_value(block.sd, rescaled)
        is_used = is_top_level & block.basis.any(axis=0)
        if block.is_in_summary and block.name in values and is_used.any():
            entries = values[block.name] - (block.shift(values) if block.shift else 0)
            densities = _evaluate_block(block, entries - block.offset, medians, by_draw)
            results[block.name] = densities[:, is_used].reshape(draw_count, -1)
    return {k: x.reshape(draw_count, -1).sum(axis=1) for k, x in results.items() if x.size}


def _has_draws(draws: Arrays, name: str, size: int) -> bool:
    """A fit from an earlier release may have other terms than its model builds now."""
    return name in draws and draws[name][0].size == size


def _evaluate_hyperparameter(
    item: Hyperparameter, x: Floats, medians: ParameterValues, by_draw: Sequence[ParameterValues]
) -> Floats:
    """Return the log densities, or none for a fixed value or a vector's nonlinear transform."""
    prior, transform, ones = item.prior, item.transform, np.ones(x.shape[1:])
    if prior.is_degenerate:
        return np.empty(0)
    if transform is None:
        return prior.compute_log_density(x)
    unit = transform(ones / 2, medians) * 2
    if np.allclose(transform(ones / 4, medians) * 4, unit, rtol=1e-9, atol=0):
        units = np.array([transform(ones, values) for values in by_draw])
        return prior.compute_log_density(x / units) - np.log(unit)
    if item.labels is not None:
        return np.empty(0)
    grid = transform(prior.transform_standard_normal(_Z_SCORE_GRID), medians)
    slopes, order = np.abs(np.gradient(grid, _Z_SCORE_GRID)), np.argsort(grid)
    log_densities = compute_normal_log_density(_Z_SCORE_GRID) - np.log(slopes)
    return np.interp(x, grid[order], log_densities[order])


def _evaluate_block(
    block: CoefficientBlock,
    entries: Floats,
    medians: ParameterValues,
    by_draw: Sequence[ParameterValues],
) -> Floats:
    """Return a log density for each row of `entries` and each column of `block.basis`."""
    settings, ones = (block.mean, block.sd, block.column_scale), np.ones(block.size)
    typical_mean, typical_sd, typical_scale = (resolve_value(x, medians) * ones for x in settings)
    mean, sd, scale = (
        np.repeat([x(values) * ones for values in by_draw], len(entries) // len(by_draw), axis=0)
        if callable(x)
        else x
        for x in settings
    )
    is_log = np.zeros(block.size, bool) if block.is_log is None else block.is_log
    prior_link = block.link if isinstance(block.link, PriorLink) else None
    link = block.link if prior_link is None else prior_link.default_link

    # With more columns than entries, as for a factor, the nearest solution gives their marginal.
    widths, center = typical_sd / typical_scale, typical_mean / typical_scale * ~is_log
    center *= link is None
    if prior_link is not None:
        center *= ~prior_link.has_prior
    row_norms = np.linalg.norm(block.basis * widths, axis=1) + 1e-300
    inverse = np.linalg.pinv(block.basis * widths / row_norms[:, None], rtol=1e-12)
    outputs = center + (entries - center @ block.basis.T) / row_norms @ inverse.T * widths

    with np.errstate(all="ignore"):
        free, slopes = outputs, ones
        if link is not None:
            free = _invert_increasing(link, outputs)
            slopes = estimate_derivative(link, free)
        points = np.where(is_log, np.log(free * scale), free * scale)
        slopes = (
            slopes * np.where(is_log, free, 1 / typical_scale) * np.abs(block.basis).max(axis=0)
        )
        densities = compute_normal_log_density((points - mean) / sd)
        densities -= np.log(np.abs(slopes) * typical_sd + 1e-300)
    if prior_link is None:
        return densities
    for prior, columns in prior_link.groups:
        log_density = prior.compute_log_density(outputs[:, columns] * prior_link.units[columns])
        log_density = log_density[:, None] / len(columns) if prior.is_joint else log_density
        densities[:, columns] = 0 if prior.is_degenerate else log_density
    return densities


def _invert_increasing(function: Callable[[Floats], Floats], values: Floats) -> Floats:
    """Invert an elementwise increasing function by bisection, on the scale of arcsinh."""
    x = np.zeros(np.shape(values))
    with np.errstate(all="ignore"):
        for step in 16 * 0.5 ** np.arange(_BISECTION_STEPS):
            x += np.where(function(np.sinh(x)) < values, step, -step)
    return np.sinh(x)
