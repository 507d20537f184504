"""Declare each parameter of a `ParameterSpace` as a PyMC random variable of the same name.

This is the graph of `Model.build`. Because the parameters are random variables, PyMC reads them
from a fit's draws, and `pm.do` and `pm.observe` apply to them. The graph in `pymc_variables` has
the same prior in one jointly whitened vector, which NUTS samples faster.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from scipy.linalg import rq

from bayes_gpua.arrays import Arrays, Floats, Ints, Tensor
from bayes_gpua.backends.mapped_normal import CoordinateMap, declare_mapped_normal
from bayes_gpua.inference.distributions.link import PriorLink
from bayes_gpua.inference.evidence import ConditionalMode
from bayes_gpua.inference.newton import Mode, QuadraticExpansion
from bayes_gpua.inference.parameters import (
    CoefficientBlock,
    Hyperparameter,
    ParameterSpace,
    ParameterValues,
    resolve_value,
)
from bayes_gpua.inference.priors import Exponential, LogNormal, Normal, Prior, Uniform
from bayes_gpua.inference.pymc_variables import FixedWhitening, build_whitening
from bayes_gpua.kernels.kernel import get_array_namespace, is_symbolic

_Z_SCORE_GRID = np.linspace(-7, 7, 2801)


def declare_dims(coords: Mapping[str, Sequence[Any] | None]) -> list[str]:
    """Add the coordinates that are not None, and return their names with the model's prefix."""
    model = pm.modelcontext(None)
    prefixed = {model.name_for(dim): x for dim, x in coords.items() if x is not None}
    model.add_coords(prefixed)
    return list(prefixed)


def declare_hyperparameters(space: ParameterSpace) -> ParameterValues:
    """Add the free hyperparameters. Returns all of them, with the z-scores of the scalar ones."""
    medians = space.compute_hyperparameters(np.zeros(space.hyperparameter_count))
    values = {x.name: medians[x.name] for x in space.hyperparameters if x.fixed_value is not None}
    for item in space.free_hyperparameters:
        values[item.name] = _declare_hyperparameter(item, values, medians)
        if item.labels is None and item.transform is None:
            values[f"{item.name}_z"] = _interpolate_z_score(item.prior, values[item.name])
    return values


def _declare_hyperparameter(
    item: Hyperparameter, earlier: ParameterValues, medians: ParameterValues
) -> Tensor:
    dims, prior = declare_dims({f"{item.name}_dim": item.labels}), item.prior
    shape = () if item.labels is None else (item.size,)
    transform = item.transform or (lambda value, _: value)
    ones, probe = np.ones(shape), np.linspace(0.6, 0.9, item.size).reshape(shape)
    is_scaling = np.allclose(transform(probe, medians), probe * transform(ones, medians), atol=0)
    scale = transform(ones, earlier) if is_scaling else 1.0
    options = {"shape": shape, "dims": dims or None}
    match prior if is_scaling else None:
        case LogNormal(median, sd):
            location = get_array_namespace(scale).log(np.asarray(median) * scale)
            return pm.LogNormal(item.name, location, sd, **options)
        case Exponential(mean):
            return pm.Exponential(item.name, scale=np.asarray(mean) * scale, **options)
        case Uniform(lower, upper):
            return pm.Uniform(
                item.name, *(np.asarray(x) * scale for x in (lower, upper)), **options
            )
        case Normal(mean, sd):
            location, width = (np.asarray(x) * scale for x in (mean, sd))
            mapping = build_standard_map(lambda z: z, item.size, is_linear=True)
            return declare_normal_function(item.name, mapping, dims, sd=width, shift=location)

    def compute_entries(z_scores: Tensor) -> Tensor:
        batch = [z_scores[0]] if is_symbolic(z_scores) else z_scores  # A graph has one row.
        quantiles = [item.prior.transform_standard_normal(z.reshape(shape)) for z in batch]
        rows = quantiles if is_scaling else [transform(x, medians) for x in quantiles]
        return get_array_namespace(z_scores).stack([x.ravel() for x in rows])

    def compute_log_jacobian(z_scores: Tensor) -> Tensor:
        log_prior = item.prior.compute_log_density(compute_entries(z_scores))
        return -0.5 * (z_scores**2).sum() - log_prior.sum()

    mapping = build_standard_map(compute_entries, item.size)
    if item.transform is None:
        name = _get_family_name(item.prior)
        mapping = replace(mapping, log_jacobian=compute_log_jacobian, distribution_name=name)
    return declare_normal_function(item.name, mapping, dims, factor=scale)


def _get_family_name(prior: Prior) -> str:
    return getattr(prior, "name", type(prior).__name__)


def build_standard_map(
    function: Callable[[Tensor], Tensor], size: int, *, is_linear: bool = False
) -> CoordinateMap:
    """Wrap a `function` of `size` coordinates that are about standard normal."""
    return CoordinateMap(function, np.zeros(size), np.ones(size), is_linear)


def declare_normal_function(
    name: str, mapping: CoordinateMap, dims: list[str], *, sd: Tensor = 1.0, **affine: Tensor
) -> Tensor:
    """Add a mapped x ~ Normal(0, `sd`), sampled as x / sd. `affine` has `factor` or `shift`."""
    zeros, ones = mapping.center, mapping.units
    standard = Mode.from_expansion(QuadraticExpansion(zeros, 0, zeros, np.diag(zeros)), zeros, ones)
    whitening = FixedWhitening(standard)
    return declare_mapped_normal(name, mapping, whitening, dims, sd=sd, scale=1 / sd, **affine)


def _interpolate_z_score(prior: Prior, value: Tensor) -> Tensor:
    """Invert `prior.transform_standard_normal` on a grid, to within 1e-5."""
    quantiles, xp = prior.transform_standard_normal(_Z_SCORE_GRID), get_array_namespace(value)
    if xp is np:
        return np.interp(value, quantiles, _Z_SCORE_GRID)
    index, widths = (quantiles[1:-1] < value).sum(), np.maximum(np.diff(quantiles), 1e-300)
    fraction = (value - pt.as_tensor(quantiles)[index]) / pt.as_tensor(widths)[index]
    return _Z_SCORE_GRID[0] + np.diff(_Z_SCORE_GRID)[0] * (index + pt.clip(fraction, 0, 1))


def declare_coefficients(
    space: ParameterSpace, hyperparameters: ParameterValues, best: ConditionalMode
) -> ParameterValues:
    """Add each block, whitened at `best`. Returns coefficients of shape (1, label)."""
    values, indices = dict(hyperparameters), np.arange(space.coefficient_count)
    for block, part in sort_blocks(space):
        dims = declare_dims({f"{block.name}_dim": block.labels})
        variable = declare_block(block, dims, values, select_marginal(best, indices[part]))
        values[block.name] = variable.reshape((1, -1))
    return values


def sort_blocks(space: ParameterSpace) -> list[tuple[CoefficientBlock, slice]]:
    """Pair the blocks with their indices in a point. One with a `shift` follows those it reads."""
    pairs = zip(space.blocks, space.block_slices, strict=True)
    return sorted(pairs, key=lambda pair: pair[0].shift is not None)


def declare_block(
    block: CoefficientBlock, dims: list[str], values: ParameterValues, best: ConditionalMode
) -> Tensor:
    """Add one block, given the earlier `values` and the marginal approximation `best`."""
    block = _move_log_scales(block, best.hyperparameters)
    mean, sd, scale = (resolve_value(x, values) for x in (block.mean, block.sd, block.column_scale))
    return declare_mapped_normal(
        block.name,
        _build_coordinate_map(block, best.hyperparameters, best.mode.point),
        build_whitening(ParameterSpace([], [block]), best),
        dims,
        mean=mean / scale if callable(block.mean) or np.any(mean) else 0.0,
        sd=sd / scale,
        scale=scale,
        shift=block.shift(values).ravel() if block.shift else 0.0,
    )


def _move_log_scales(block: CoefficientBlock, reference: ParameterValues) -> CoefficientBlock:
    """Give log coordinates the column scale 1, without changing the coefficients' prior.

    Their scale at `reference` moves to the basis, and its change from there to the prior mean.
    """
    if (is_log := block.is_log) is None:
        return block
    reference_scale = resolve_value(block.column_scale, reference)

    def compute_mean(values: ParameterValues) -> Tensor:
        ratio = resolve_value(block.column_scale, values) / reference_scale
        return resolve_value(block.mean, values) - get_array_namespace(ratio).log(ratio) * is_log

    def compute_scale(values: ParameterValues) -> Tensor:
        return resolve_value(block.column_scale, values) * ~is_log + is_log

    basis = block.basis / np.where(is_log, reference_scale, 1)
    return replace(block, basis=basis, mean=compute_mean, column_scale=compute_scale)


def select_marginal(best: ConditionalMode, indices: Ints) -> ConditionalMode:
    """Marginalize the normal approximation to the scaled coefficients at `indices`."""
    triangle = rq(best.mode.covariance_factor[indices], mode="economic")[0]
    factor = np.linalg.inv(triangle * np.sign(triangle.diagonal())).T
    mode = replace(best.mode, point=best.mode.point[indices], precision_factor=np.tril(factor))
    return replace(best, mode=mode)


def _build_coordinate_map(
    block: CoefficientBlock, hyperparameters: ParameterValues, point: Floats
) -> CoordinateMap:
    """The coordinates are the scaled coefficients divided by the column scale."""
    unscaled = ParameterSpace([], [replace(block, column_scale=1.0, shift=None)])
    sd, scale = (resolve_value(x, hyperparameters) for x in (block.sd, block.column_scale))
    mapping = CoordinateMap(
        lambda coordinates: unscaled.compute_values({}, coordinates)[block.name],
        point / scale,
        np.minimum(sd, np.ones(block.size)) / scale,
        is_linear=block.link is None and block.is_log is None,
    )
    if not isinstance(link := block.link, PriorLink):
        return mapping
    has_one_prior = len(link.groups) == 1 and link.has_prior.all()
    name = _get_family_name(link.groups[0][0]) if has_one_prior else None
    return replace(mapping, log_jacobian=link.compute_log_jacobian, distribution_name=name)


def find_sampler_coordinates(
    space: ParameterSpace, draws: Arrays, best: ConditionalMode
) -> tuple[Floats, Floats]:
    """Return z-scores and points from which `space` computes the coefficients in `draws`.

    Each of `draws` has one row per draw. Only the z-scores that a column scale reads are found.
    """
    draw_count = len(next(iter(draws.values())))
    z_scores = np.zeros((draw_count, space.hyperparameter_count))
    for item, indices in space.hyperparameter_slices:
        if item.labels is None and item.transform is None:
            z_scores[:, indices.start] = _interpolate_z_score(item.prior, draws[item.name])
    hyperparameters = [space.compute_hyperparameters(z) for z in z_scores]
    values, points = {name: x.reshape(draw_count, -1) for name, x in draws.items()}, []
    for original, indices in zip(space.blocks, space.block_slices, strict=True):
        block = _move_log_scales(original, best.hyperparameters)
        mapping = _build_coordinate_map(block, best.hyperparameters, best.mode.point[indices])
        entries = values[block.name] - (block.shift(values) if block.shift else 0)
        scales = [resolve_value(block.column_scale, x) for x in hyperparameters]
        points.append(mapping.find_coordinates(entries) * np.reshape(scales, (draw_count, -1)))
        if block.is_log is not None:
            points[-1] += [resolve_value(original.mean, x) - block.mean(x) for x in hyperparameters]
    return z_scores, np.hstack(points)


def declare_responses(
    name: str,
    observed: Ints,
    dims: list[str],
    values: ParameterValues,
    compute_log_likelihood: Callable[[ParameterValues], Tensor],
    simulate: Callable[[Arrays, np.random.Generator], Ints],
) -> None:
    """Add an observed variable whose log-likelihood is a vector over rankings or persons.

    Args:
        name: The variable's name.
        observed: Its value.
        dims: The dimensions of `observed`.
        values: The parameters.
        compute_log_likelihood: Maps symbolic `values` to the log-likelihood of `observed`.
        simulate: Maps one draw of `values` to new responses.
    """
    parents = {key: x for key, x in values.items() if is_symbolic(x)}

    def compute_logp(value: Tensor, _: Tensor, *inputs: Tensor) -> Tensor:
        if not (isinstance(value, pt.TensorConstant) and np.array_equal(value.data, observed)):
            raise NotImplementedError(
                f"{name} has a density only at the responses that the model was built on. For "
                "other responses, call build on their data."
            )
        return compute_log_likelihood(values | dict(zip(parents, inputs, strict=True)))

    def draw_responses(_: Ints, *inputs: Floats, rng: np.random.Generator, size: Any) -> Ints:
        return simulate(values | dict(zip(parents, inputs, strict=True)), rng)

    ndims = [observed.ndim, *(x.ndim for x in parents.values())]
    axes = [f"({','.join(f'x{i}_{j}' for j in range(ndim))})" for i, ndim in enumerate(ndims)]
    pm.CustomDist(
        name,
        observed,  # It gives the output its shape.
        *parents.values(),
        logp=compute_logp,
        random=draw_responses,
        signature=f"{','.join(axes)}->{axes[0]}",
        class_name=name.capitalize(),
        dtype="int64",
        observed=observed,
        dims=dims,
    )
