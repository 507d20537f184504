"""A `ParameterSpace` as numerical tables, which compiled code evaluates and differentiates.

The space defines its priors by Python functions. Each hyperparameter, column scale and prior moment
is a product of a smooth function of η and ξ and smooth functions of single z-scores, so cubic
interpolation of their logarithms reproduces it. Nothing is then compiled for a particular model.

A `position` holds the z-scores and then the coefficients. Each coefficient is standardized by its
approximate posterior given the z-scores, so a learned prior scale forms no funnel.
"""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from bayes_gpua.arrays import Floats, Ints
from bayes_gpua.inference.parameters import ParameterSpace, resolve_value
from bayes_gpua.inference.priors import LogNormal
from bayes_gpua.kernels.kernel import compile_subroutine

_SPACING = 0.3
_SURFACE_KNOTS = _SPACING * np.arange(-20, 21)
_CURVE_KNOTS = _SPACING * np.arange(-40, 41)
# A link is tabulated against asinh(argument / unit) × density, which covers arguments up to 10⁴.
_LINK_UNIT, _LINK_DENSITY = 0.05, 20.0
_LINK_KNOTS = _SPACING * np.arange(-860, 861)
_SURFACE_NAMES = ("eta", "xi")
_CORRELATIONS = "taste_correlation"


class PriorTable(NamedTuple):
    """The tables of one `ParameterSpace`.

    Their *outputs* are the hyperparameters in the order of their z-scores, η and ξ, and then each
    coefficient's column scale, prior standard deviation and prior mean.

    Attributes:
        signs: Of each output.
        surface: The log magnitudes on a grid of two z-scores, of shape (knot, knot, output).
        surface_inputs: The indices of those z-scores, or -1 where there is none.
        curves: Addends of the log magnitudes, of shape (curve, knot).
        curve_inputs: The index of each curve's z-score.
        curve_outputs: The index of each curve's output.
        information: The approximate Fisher information of each scaled coefficient.
        estimates: Each scaled coefficient's approximate maximum likelihood estimate.
        is_log: Whether each coefficient's coordinate is its logarithm.
        links: The link functions, of shape (link, knot).
        link_indices: The coefficient of each link.
        link_signs: The sign of a link that is tabulated by its log magnitude, and otherwise 0.
    """

    signs: Floats
    surface: Floats
    surface_inputs: Ints
    curves: Floats
    curve_inputs: Ints
    curve_outputs: Ints
    information: Floats
    estimates: Floats
    is_log: np.ndarray
    links: Floats
    link_indices: Ints
    link_signs: Floats


def tabulate_priors(
    space: ParameterSpace, information: Floats, estimates: Floats, linear_names: list[str]
) -> PriorTable:
    """Tabulate `space`. The hyperparameters in `linear_names` get their value at a z-score of 1."""
    # The compiled code computes the correlations from their z-scores.
    items = [
        replace(x, prior=LogNormal(1, 1e-300), transform=None) if x.name == _CORRELATIONS else x
        for x in space.hyperparameters
    ]
    space = replace(space, hyperparameters=items)

    def compute_outputs(z_scores: Floats) -> Floats:
        values = space.compute_hyperparameters(z_scores)
        parts = [(values[item.name], item.size) for item in space.free_hyperparameters]
        parts += [(values.get(name, 1.0), 1) for name in _SURFACE_NAMES]
        for name in ("column_scale", "sd", "mean"):
            parts += [(resolve_value(getattr(x, name), values), x.size) for x in space.blocks]
        return np.hstack([np.broadcast_to(x, (len(z_scores), size)) for x, size in parts])

    def compute_logs(changes: Floats) -> Floats:
        return np.log(np.maximum(np.abs(compute_outputs(base + changes)), 1e-300))

    slices = {item.name: indices for item, indices in space.hyperparameter_slices}
    base, identity = np.zeros((1, space.hyperparameter_count)), np.eye(space.hyperparameter_count)
    for name in (*linear_names, _CORRELATIONS):
        base[:, slices.pop(name, slice(0))] = 1
    axes = [slices.pop(name, slice(-1, -1)) for name in _SURFACE_NAMES]
    row_changes, column_changes = (
        np.outer(_SURFACE_KNOTS if axis.start >= 0 else 0.0, identity[axis].sum(axis=0))
        for axis in axes
    )
    surface = np.array([compute_logs(change + column_changes) for change in row_changes])
    origin, curves, inputs, outputs = compute_logs(0 * base), [], [], []
    for indices in slices.values():
        changes = compute_logs(np.outer(_CURVE_KNOTS, identity[indices].sum(axis=0))) - origin
        is_affected = np.abs(compute_logs(identity[indices]) - origin) > 1e-12
        element_indices, affected = np.nonzero(is_affected)
        curves += list(changes.T[affected])
        inputs += list(indices.start + element_indices)
        outputs += list(affected)
    return PriorTable(
        np.sign(compute_outputs(base)[0]),
        surface,
        np.array([axis.start for axis in axes]),
        np.reshape(curves, (-1, len(_CURVE_KNOTS))),
        np.array(inputs, dtype=np.int64),
        np.array(outputs, dtype=np.int64),
        information,
        estimates,
        space.is_log,
        *_tabulate_links(space),
    )


def compute_coordinate_units(table: PriorTable, prior_sd: Floats) -> Floats:
    """Return the derivative of each scaled coefficient in its entry of a position."""
    return prior_sd / np.sqrt(1 + table.information * prior_sd**2)


def compute_coordinates_of_point(
    table: PriorTable, point: Floats, prior_mean: Floats, prior_sd: Floats
) -> Floats:
    """Return the entries of a position that give the scaled coefficients `point`."""
    units = compute_coordinate_units(table, prior_sd)
    center = table.estimates + (units / prior_sd) ** 2 * (prior_mean - table.estimates)
    return (point - center) / units


def _tabulate_links(space: ParameterSpace) -> tuple[Floats, Ints, Floats]:
    arguments = _LINK_UNIT * np.sinh(_LINK_KNOTS / _LINK_DENSITY)
    table = np.outer(arguments, np.ones(space.coefficient_count))
    with np.errstate(all="ignore"):
        for block, indices in zip(space.blocks, space.block_slices, strict=True):
            table[:, indices] = (
                table[:, indices] if block.link is None else block.link(table[:, indices])
            )
        linked = np.flatnonzero((arguments != table.T).any(axis=1))
        table = table.T[linked]
        signs = (table >= 0).all(axis=1) * 1.0 - (table <= 0).all(axis=1)
        logs = np.log(np.clip(np.abs(table), 1e-300, 1e300))
    return np.ascontiguousarray(np.where(signs[:, None], logs, table)), linked, signs


@compile_subroutine
def _compute_weights(x: float, knot_count: int) -> tuple[int, tuple[float, ...], tuple[float, ...]]:
    """Return the first of four knots around `x`, their Lagrange weights, and the derivatives."""
    t = x / _SPACING + (knot_count - 1) / 2
    first = int(min(t - 1, knot_count - 4)) if t > 1 else 0
    a = t - first
    b, c, d = a - 1, a - 2, a - 3
    weights = (-b * c * d / 6, a * c * d / 2, -a * b * d / 2, a * b * c / 6)
    slopes = (
        -(b * c + b * d + c * d) / (6 * _SPACING),
        (a * c + a * d + c * d) / (2 * _SPACING),
        -(a * b + a * d + b * d) / (2 * _SPACING),
        (a * b + a * c + b * c) / (6 * _SPACING),
    )
    return first, weights, slopes


@compile_subroutine
def _interpolate(table: Floats, row: int, x: float) -> tuple[float, float]:
    first, weights, slopes = _compute_weights(x, table.shape[1])
    value = derivative = 0.0
    for i in range(4):
        value += weights[i] * table[row, first + i]
        derivative += slopes[i] * table[row, first + i]
    return value, derivative


@compile_subroutine
def _interpolate_surface(table: PriorTable, position: Floats) -> Floats:
    surface, (row_input, column_input) = table.surface, table.surface_inputs
    constant = (0, (1.0, 0.0, 0.0, 0.0), (0.0, 0.0, 0.0, 0.0))
    rows = _compute_weights(position[row_input], surface.shape[0]) if row_input >= 0 else constant
    columns = (
        _compute_weights(position[column_input], surface.shape[1])
        if column_input >= 0
        else constant
    )
    out = np.zeros((3, surface.shape[2]))
    for i in range(min(4, surface.shape[0])):
        for j in range(min(4, surface.shape[1])):
            weight, entries = rows[1][i] * columns[1][j], surface[rows[0] + i, columns[0] + j]
            row_slope, column_slope = rows[2][i] * columns[1][j], rows[1][i] * columns[2][j]
            for output in range(len(entries)):
                out[0, output] += weight * entries[output]
                out[1, output] += row_slope * entries[output]
                out[2, output] += column_slope * entries[output]
    return out


class PriorValues(NamedTuple):
    """The tables at one position.

    Attributes:
        log_prior: The log prior density of the position.
        outputs: See `PriorTable`.
        point: The scaled coefficients.
        coefficients: After the column scales and the links.
        surface: The surface's values and its two derivatives, of shape (3, output).
        curve_slopes: The derivative of each curve.
        derivatives: Shape (2, 4, coefficient). Those of each coefficient and of its log prior, in
            its coordinate and in the logarithms of its scale, prior sd and prior mean.
    """

    log_prior: float
    outputs: Floats
    point: Floats
    coefficients: Floats
    surface: Floats
    curve_slopes: Floats
    derivatives: Floats


@compile_subroutine
def evaluate_priors(table: PriorTable, position: Floats) -> PriorValues:
    size = len(table.information)
    z_count, surface = len(position) - size, _interpolate_surface(table, position)
    outputs, curve_slopes = surface[0].copy(), np.empty(len(table.curves))
    for curve, index in enumerate(table.curve_inputs):
        addend, curve_slopes[curve] = _interpolate(table.curves, curve, position[index])
        outputs[table.curve_outputs[curve]] += addend
    for index, sign in enumerate(table.signs):
        outputs[index] = sign * np.exp(outputs[index]) if sign else 0.0
    log_prior, coefficients, derivatives = 0.0, np.empty(size), np.zeros((2, 4, size))
    for index in range(z_count):
        log_prior -= 0.5 * position[index] ** 2
    moments, point = outputs[z_count + 2 :].reshape(3, size), np.empty(size)
    for j in range(size):
        scale, sd, mean = moments[0, j], moments[1, j], moments[2, j]
        prior_share = 1 / (1 + table.information[j] * sd**2)
        unit = sd * np.sqrt(prior_share)
        deviation = unit * position[z_count + j]
        shrinkage = prior_share * (mean - table.estimates[j])
        point[j] = table.estimates[j] + shrinkage + deviation
        residual = (point[j] - mean) / sd
        log_prior += 0.5 * (np.log(prior_share) - residual**2)
        coefficients[j] = (np.exp(point[j]) if table.is_log[j] else point[j]) / scale
        slopes = (coefficients[j] if table.is_log[j] else 1 / scale, -residual / sd)
        sd_derivative = deviation * prior_share - 2 * (1 - prior_share) * shrinkage
        for row in range(2):
            derivatives[row, 0, j] = slopes[row] * unit
            derivatives[row, 2, j] = slopes[row] * sd_derivative
            derivatives[row, 3, j] = slopes[row] * prior_share * mean
        derivatives[0, 1, j] = -coefficients[j]
        derivatives[1, 2, j] += residual**2 + prior_share - 1
        derivatives[1, 3, j] += residual * mean / sd
    for link, j in enumerate(table.link_indices):
        argument = _LINK_DENSITY * np.arcsinh(coefficients[j] / _LINK_UNIT)
        value, slope = _interpolate(table.links, link, argument)
        slope *= _LINK_DENSITY / np.hypot(coefficients[j], _LINK_UNIT)
        if table.link_signs[link]:
            value = table.link_signs[link] * np.exp(value)
            slope *= value
        coefficients[j] = value
        for column in range(4):
            derivatives[0, column, j] *= slope
    return PriorValues(log_prior, outputs, point, coefficients, surface, curve_slopes, derivatives)


@compile_subroutine
def backpropagate_priors(
    table: PriorTable, position: Floats, values: PriorValues, d_logs: Floats, d_coefficients: Floats
) -> Floats:
    """Return the gradient in `position` of the log prior plus a function of the parameters.

    That function has the gradients `d_coefficients`, and `d_logs` in the outputs' log magnitudes.
    """
    size, gradient, derivatives = len(d_coefficients), -position, values.derivatives
    z_count = len(position) - size
    for j in range(size):
        gradient[z_count + j] = d_coefficients[j] * derivatives[0, 0, j] + derivatives[1, 0, j]
        for moment in range(1, 4):
            total = d_coefficients[j] * derivatives[0, moment, j] + derivatives[1, moment, j]
            d_logs[z_count + 2 + (moment - 1) * size + j] += total
    for curve, index in enumerate(table.curve_inputs):
        gradient[index] += values.curve_slopes[curve] * d_logs[table.curve_outputs[curve]]
    for axis, index in enumerate(table.surface_inputs):
        if index >= 0:
            gradient[index] += values.surface[axis + 1] @ d_logs
    return gradient
