"""The shared parameters of a hierarchical logit, and their two conditional densities.

A person's *regressors* are 1, their traits and their standard normal tastes. The *population
matrix* holds the means, the trait slopes and the covariance factor, and maps the regressors to the
person's *latent* vector. Each coefficient is its latent value or, if lognormal, ± exp of that.
"""

from typing import NamedTuple

import numpy as np

from bayes_gpua.arrays import Floats, Ints
from bayes_gpua.inference.gibbs.covariance import (
    backpropagate_rotation,
    compute_rotation,
    invert_covariance,
)
from bayes_gpua.inference.gibbs.prior_table import (
    PriorTable,
    PriorValues,
    backpropagate_priors,
    evaluate_priors,
)
from bayes_gpua.kernels.elementary import exp
from bayes_gpua.kernels.kernel import compile_kernel, compile_subroutine, inline_subroutine
from bayes_gpua.kernels.panel_logit import LANE_COUNT, PanelDesign, compute_panel_likelihood

_MAX_LOG_COEFFICIENT = 100.0


class Population(NamedTuple):
    """The map from a position to the population matrix.

    Attributes:
        mean_map: With `mean_offset`, the affine map from the coefficients to each taste's mean,
            or its median if it is lognormal.
        mean_offset: See `mean_map`.
        lognormal_signs: The sign of each lognormal taste, and 0 for a normal one.
        sd_indices: The index in a position of each taste's standard deviation.
        slope_indices: That of each trait slope, of shape (taste, trait).
        correlation_indices: That of each partial correlation, in row-major order.
        correlation_scales: A partial correlation is tanh of its z-score times this.
        nest_map: With `nest_offset`, the affine map from the coefficients to the nest's scale.
        nest_offset: See `nest_map`.
        identified: Spans the combinations of the latent vector that affect the likelihood. Shape:
            (rank, taste). A taste for every level of a factor leaves one that does not.
    """

    mean_map: Floats
    mean_offset: Floats
    lognormal_signs: Floats
    sd_indices: Ints
    slope_indices: Ints
    correlation_indices: Ints
    correlation_scales: Floats
    nest_map: Floats
    nest_offset: float
    identified: Floats


class HierarchicalLogit(NamedTuple):
    """A posterior in the form that the sampler reads. `offsets` is (predictor, cell)."""

    table: PriorTable
    population: Population
    design: PanelDesign
    offsets: Floats


class TasteCoordinates(NamedTuple):
    """The coordinates of the tastes that the non-centered step holds fixed.

    Attributes:
        basis: That of the covariance's square root: see `covariance.py`.
        indices: The coefficients, as indices in a position, that the tastes move with. A shared
            column that each person's own columns nearly span could not move otherwise.
        shifts: The tastes' derivatives in those. Shape: (index, taste × person).
    """

    basis: Floats
    indices: Ints
    shifts: Floats


class SharedValues(NamedTuple):
    """The shared parameters at one position. `scalars` are η, ξ and the nest's scale."""

    priors: PriorValues
    matrix: Floats
    scalars: Floats
    partial_correlations: Floats


@compile_kernel
def compute_shared_values(
    table: PriorTable, population: Population, position: Floats
) -> SharedValues:
    priors, (size, trait_count) = evaluate_priors(table, position), population.slope_indices.shape
    matrix, means = (
        np.zeros((size, 1 + trait_count + size)),
        population.mean_map @ priors.coefficients,
    )
    partials = np.empty(len(population.correlation_indices))
    for pair, index in enumerate(population.correlation_indices):
        partials[pair] = np.tanh(position[index] * population.correlation_scales[pair])
    for i in range(size):
        mean = means[i] + population.mean_offset[i]
        matrix[i, 0] = np.log(abs(mean)) if population.lognormal_signs[i] else mean
        for trait, index in enumerate(population.slope_indices[i]):
            matrix[i, 1 + trait] = priors.outputs[index] * position[index]
        remainder = priors.outputs[population.sd_indices[i]]
        for j in range(i if len(partials) else 0):
            partial = partials[i * (i - 1) // 2 + j]
            matrix[i, 1 + trait_count + j] = remainder * partial
            remainder *= np.sqrt(1 - partial**2)
        matrix[i, 1 + trait_count + i] = remainder
    scalars, z_count = np.empty(3), len(position) - len(priors.coefficients)
    scalars[0], scalars[1] = priors.outputs[z_count], priors.outputs[z_count + 1]
    scalars[2] = population.nest_map @ priors.coefficients + population.nest_offset
    return SharedValues(priors, matrix, scalars, partials)


@compile_kernel
def tabulate_shared_values(
    table: PriorTable, population: Population, positions: Floats
) -> tuple[Floats, Floats, Floats, Floats]:
    """Return the outputs, points, coefficients and population matrices of rows of `positions`."""
    count, (size, trait_count) = len(positions), population.slope_indices.shape
    outputs, matrices = (
        np.empty((count, len(table.signs))),
        np.empty((count, size, 1 + trait_count + size)),
    )
    points, coefficients = (
        np.empty((count, len(table.estimates))),
        np.empty((count, len(table.estimates))),
    )
    for row in range(count):
        values = compute_shared_values(table, population, positions[row])
        _copy_values(values.priors.outputs, outputs[row])
        _copy_values(values.priors.point, points[row])
        _copy_values(values.priors.coefficients, coefficients[row])
        _copy_values(values.matrix.ravel(), matrices[row].ravel())
    return outputs, points, coefficients, matrices


@compile_subroutine
def _copy_values(source: Floats, out: Floats) -> None:
    """Slice assignment would compile its shape check's error message, which takes seconds."""
    for i in range(len(source)):
        out[i] = source[i]


@compile_subroutine
def _backpropagate(
    table: PriorTable,
    population: Population,
    position: Floats,
    values: SharedValues,
    d_matrix: Floats,
    d_coefficients: Floats,
    d_scalars: Floats,
) -> Floats:
    """Return the gradient in `position`, with that of the log prior added."""
    matrix, outputs, (size, trait_count) = (
        values.matrix,
        values.priors.outputs,
        population.slope_indices.shape,
    )
    d_logs, d_position, d_means = np.zeros(len(outputs)), np.zeros(len(position)), np.empty(size)
    for i in range(size):
        sign = population.lognormal_signs[i]
        d_means[i] = d_matrix[i, 0] * (sign * np.exp(-matrix[i, 0]) if sign else 1.0)
        for trait, index in enumerate(population.slope_indices[i]):
            d_logs[index] = d_matrix[i, 1 + trait] * matrix[i, 1 + trait]
            d_position[index] = d_matrix[i, 1 + trait] * outputs[index]
        row, d_row = matrix[i, 1 + trait_count :], d_matrix[i, 1 + trait_count :]
        d_log_remainder, variance = d_row[i] * row[i], row[i] ** 2
        for j in range(i - 1 if len(values.partial_correlations) else -1, -1, -1):
            pair, variance = i * (i - 1) // 2 + j, variance + row[j] ** 2
            partial = values.partial_correlations[pair]
            slope = d_row[j] * np.sqrt(variance) * (1 - partial**2) - partial * d_log_remainder
            d_position[population.correlation_indices[pair]] = (
                slope * population.correlation_scales[pair]
            )
            d_log_remainder += d_row[j] * row[j]
        d_logs[population.sd_indices[i]] = d_log_remainder
    for axis in range(2):
        d_logs[len(position) - len(d_coefficients) + axis] = d_scalars[axis] * values.scalars[axis]
    d_total = d_means @ population.mean_map
    for j in range(len(d_total)):
        d_total[j] += d_coefficients[j] + d_scalars[2] * population.nest_map[j]
    return d_position + backpropagate_priors(table, position, values.priors, d_logs, d_total)


@compile_kernel
def compute_person_coefficients(population: Population, latent: Floats) -> Floats:
    """Overwrite the latent vectors, of shape (taste, person), by the coefficients."""
    for i, sign in enumerate(population.lognormal_signs):
        for person in range(latent.shape[1] if sign else 0):
            latent[i, person] = sign * exp(min(latent[i, person], _MAX_LOG_COEFFICIENT))
    return latent


@inline_subroutine
def compute_latent_likelihood(
    design: PanelDesign,
    offsets: Floats,
    population: Population,
    latent: Floats,
    shared: Floats,
    scalars: Floats,
) -> tuple[Floats, Floats, Floats, Floats]:
    """Call `compute_panel_likelihood` on latent vectors, which it overwrites by coefficients."""
    compute_person_coefficients(population, latent)
    results = compute_panel_likelihood(design, offsets, latent, shared, scalars)
    for i, sign in enumerate(population.lognormal_signs):
        for person in range(latent.shape[1] if sign else 0):
            results[1][i, person] *= latent[i, person]
    return results


@compile_subroutine
def shift_tastes(
    coordinates: TasteCoordinates, position: Floats, regressors: Floats, sign: float
) -> Floats:
    """Return `regressors` with the shifts at `position` added or subtracted."""
    result, scales = regressors.copy(), np.empty(len(coordinates.indices))
    for i, index in enumerate(coordinates.indices):
        scales[i] = sign * position[index]
    if len(scales):
        shift, tastes = scales @ coordinates.shifts, result[-len(coordinates.basis) :].ravel()
        for i in range(len(shift)):
            tastes[i] += shift[i]
    return result


@inline_subroutine
def compute_noncentered_density(
    table: PriorTable,
    population: Population,
    position: Floats,
    design: PanelDesign,
    offsets: Floats,
    coordinates: TasteCoordinates,
    fixed: Floats,
) -> tuple[float, Floats]:
    """Compute the log density of `position` and its gradient, given the `fixed` coordinates."""
    values = compute_shared_values(table, population, position)
    regressors = shift_tastes(coordinates, position, fixed, 1.0)
    rotation, inverse = compute_rotation(coordinates.basis, values.matrix)
    rotated = values.matrix @ rotation
    latent, shared = rotated @ regressors, values.priors.coefficients
    log_likelihood, d_latent, d_shared, d_scalars = compute_latent_likelihood(
        design, offsets, population, latent, shared, values.scalars
    )
    d_matrix = backpropagate_rotation(rotated, rotation, inverse, d_latent @ regressors.T)
    gradient = _backpropagate(table, population, position, values, d_matrix, d_shared, d_scalars)
    log_density = log_likelihood.sum() + values.priors.log_prior
    if len(coordinates.indices):
        tastes, d_tastes = regressors[-len(rotated) :].ravel(), np.empty(d_latent.size)
        d_likelihood = (rotated.T @ d_latent)[-len(rotated) :].ravel()
        for i in range(len(tastes)):
            d_tastes[i] = d_likelihood[i] - tastes[i]
        log_density -= 0.5 * (tastes @ tastes)
        for i, derivative in enumerate(coordinates.shifts @ d_tastes):
            gradient[coordinates.indices[i]] += derivative
    return log_density, gradient


@compile_subroutine
def compute_pooled_density(
    whitened: Floats, model: HierarchicalLogit, origin: Floats, factor: Floats
) -> tuple[float, Floats]:
    """Compute the log density of a model without tastes at `origin + factor @ whitened`."""
    (table, population, design, offsets), position = model, origin + factor @ whitened
    values = compute_shared_values(table, population, position)
    tastes = np.empty((0, LANE_COUNT * len(design.blocks)))
    log_likelihood, _, d_shared, d_scalars = compute_panel_likelihood(
        design, offsets, tastes, values.priors.coefficients, values.scalars
    )
    gradient = _backpropagate(table, population, position, values, tastes, d_shared, d_scalars)
    return log_likelihood.sum() + values.priors.log_prior, gradient @ factor


@compile_subroutine
def split_identified(
    population: Population, matrix: Floats, anchor: Floats
) -> tuple[Floats, Floats]:
    """Return `residual_map, factor` for the identified part of the latent vectors.

    The vectors were `anchor @ regressors`. Less their mean under `matrix` they are
    `residual_map @ regressors`, and their covariance is `factor @ factor.T`.
    """
    difference, first_taste = anchor.copy(), matrix.shape[1] - len(matrix)
    for i in range(len(matrix)):
        for j in range(first_taste):
            difference[i, j] -= matrix[i, j]
    identified = population.identified
    return identified @ difference, identified @ matrix[:, first_taste:].copy()


@inline_subroutine
def compute_centered_density(
    table: PriorTable, population: Population, position: Floats, anchor: Floats, scatter: Floats
) -> tuple[float, Floats]:
    """Compute the log density and its gradient, given the identified part of the latent vectors.

    This reads no data: `scatter` is `regressors @ regressors.T`, and `anchor` is the population
    matrix that goes with those regressors.
    """
    values, person_count = compute_shared_values(table, population, position), scatter[0, 0]
    residual_map, factor = split_identified(population, values.matrix, anchor)
    precision, log_determinant = invert_covariance(factor)
    weighted = precision @ residual_map @ scatter
    excess, log_density = weighted @ residual_map.T, -0.5 * person_count * log_determinant
    for i in range(len(excess)):
        log_density -= 0.5 * excess[i, i]
        excess[i, i] -= person_count
    d_factor, first_taste = excess @ precision @ factor, anchor.shape[1] - len(anchor)
    for i in range(len(d_factor)):
        for j in range(len(anchor)):
            weighted[i, first_taste + j] = d_factor[i, j]
    d_matrix, zeros = population.identified.T @ weighted, np.zeros(len(population.nest_map))
    gradient = _backpropagate(table, population, position, values, d_matrix, zeros, np.zeros(3))
    return log_density + values.priors.log_prior, gradient
