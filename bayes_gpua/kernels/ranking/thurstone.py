"""Thurstone's likelihood: the probability that independent normal utilities have a given order.

The nested integral is a recursion on one grid. From the worst item up, the probability that all
previous items are ordered and below x is multiplied by the next item's density and integrated
cumulatively. Each item uses only the grid points where its density is not negligible, so the cost
is linear in the item count. The orders within a tie are summed by recursion over its subsets. One
reverse pass gives the gradient.

If the order is improbable, the integrand is too steep for a fixed grid. Multiplying item i's
density by the tilt exp(τ_i x), and dividing that factor out between adjacent items, preserves the
integral and shifts each density to the region that dominates it.
"""

import math
from typing import Any

import numpy as np
from numpy.polynomial import Chebyshev, Polynomial
from scipy.special import erfcx

from bayes_gpua.arrays import Floats, Ints
from bayes_gpua.kernels.elementary import exp, log
from bayes_gpua.kernels.kernel import build_separable_kernel, compile_kernel

_GRID_STEP = 0.3  # In standard deviations of the mean of all the utilities.
_GRID_RADIUS = 7.0  # Standard deviations on either side of a tilted density.
_MIN_DENSITY = 1e-12
_MAX_GRID_SIZE = 1e6
# A cell's integral interpolates eight points, which lie this many steps before its end.
_NODES = np.arange(4.0, -4.0, -1.0)
_INVERSE_VANDERMONDE = np.ascontiguousarray(np.linalg.inv(np.vander(_NODES, increasing=True)))
_MAX_ITERATIONS = 200
_SQRT_TWO_PI = math.sqrt(2 * math.pi)
_TAIL_OFFSET = 4.0


def _compute_scaled_tail(s: Floats) -> Floats:
    """Compute (t + 4) Φ(−t) exp(t² / 2), which is nearly polynomial in s = (t − 4) / (t + 4)."""
    t = _TAIL_OFFSET * (1 + s) / (1 - s)
    return (t + _TAIL_OFFSET) * erfcx(t / math.sqrt(2)) / 2


_TAIL_COEFFICIENTS = tuple(
    Chebyshev.interpolate(_compute_scaled_tail, 18).convert(kind=Polynomial).coef[::-1].tolist()
)


@compile_kernel(forceinline=True)
def _compute_normal_log_cdf(z: float) -> tuple[float, float]:
    """Compute log Φ(z) and its derivative for any z, without branches, so that loops vectorize."""
    inverse, tail = 1 / (abs(z) + _TAIL_OFFSET), 0.0
    for coefficient in _TAIL_COEFFICIENTS:
        tail = tail * (1 - 2 * _TAIL_OFFSET * inverse) + coefficient
    gaussian = exp(-0.5 * z * z)
    reciprocal = 1 / (tail * inverse if z < 0 else 1 - gaussian * tail * inverse)
    log_cdf = -log(reciprocal) - (0.5 * z * z if z < 0 else 0.0)
    return log_cdf, (1.0 if z < 0 else gaussian) * reciprocal / _SQRT_TWO_PI


@compile_kernel
def _compute_tilts(mean: Floats, sd: Floats, unordered_count: int) -> tuple[Floats, Floats, float]:
    """Maximize the density times the gaps between adjacent rows, by a primal-dual Newton method.

    Args:
        mean: Each row's mean utility, with the worst-ranked row first.
        sd: Each row's standard deviation.
        unordered_count: The number of leading rows that lie below the others in any order.

    Returns:
        Each row's tilt and tilted mean, both 0 for unordered rows, and the derivative of the
        unordered rows' joint log CDF at the lowest ordered row.
    """
    row_count, boundary_gradient = len(mean) - unordered_count, 0.0
    # `gap[p]` and its Lagrange multiplier `dual[p]` refer to rows p and p + 1.
    center, precision, x, gap, dual, pivot, step = np.empty((7, row_count))
    for p in range(row_count):
        center[p], precision[p] = mean[unordered_count + p], sd[unordered_count + p] ** -2.0
        gap[p] = 3 * sd[-1] / row_count
        x[p] = mean[unordered_count + row_count // 2] + gap[p] * (p - row_count / 2)
        dual[p] = (p < row_count - 1) / gap[p]
    for _ in range(_MAX_ITERATIONS):
        boundary_gradient = boundary_curvature = 0.0
        for i in range(unordered_count):
            z = (x[0] - mean[i]) / sd[i]
            derivative = _compute_normal_log_cdf(z)[1]
            boundary_gradient += derivative / sd[i]
            boundary_curvature += min(max(derivative * (derivative + z), 0.0), 1.0) / sd[i] ** 2
        # The system is tridiagonal: forward elimination, then back substitution.
        carried_diagonal, carried_residual = boundary_curvature, boundary_gradient
        for p in range(row_count):
            coupling, barrier = dual[p] / gap[p], (p < row_count - 1) / gap[p]
            pivot[p] = precision[p] + carried_diagonal + coupling
            step[p] = precision[p] * (center[p] - x[p]) + carried_residual - barrier
            carried_diagonal = coupling * (precision[p] + carried_diagonal) / pivot[p]
            carried_residual = barrier + coupling * step[p] / pivot[p]
        step[-1] /= pivot[-1]
        step_size, max_change = 1.0, 0.0
        for p in range(row_count - 2, -1, -1):
            step[p] = (step[p] + dual[p] / gap[p] * step[p + 1]) / pivot[p]
            relative_change = (step[p + 1] - step[p]) / gap[p]
            step_size = min(step_size, -0.9 / relative_change) if relative_change < 0 else step_size
            max_change = max(max_change, abs(relative_change))
        for p in range(row_count - 1):
            gap_step = step[p + 1] - step[p]
            target_dual = (1 - dual[p] * gap_step) / gap[p]
            dual[p] = max(dual[p] + step_size * (target_dual - dual[p]), dual[p] / 10)
            gap[p] += step_size * gap_step
        for p in range(row_count):
            x[p] += step_size * step[p]
        boundary_gradient -= boundary_curvature * step_size * step[0]
        if max(max_change, abs(step[0]) * math.sqrt(boundary_curvature)) < 0.01:
            break
    tilt, tilted_mean = np.zeros(len(mean)), np.zeros(len(mean))
    for p in range(row_count):
        tilt[unordered_count + p] = (dual[p - 1] if p else boundary_gradient) - dual[p]
        tilted_mean[unordered_count + p] = center[p] + tilt[unordered_count + p] / precision[p]
    return tilt, tilted_mean, boundary_gradient


@compile_kernel
def _compute_cell_weights(rate: float) -> Floats:
    """Compute quadrature weights for ∫ exp(−rate · u) g(u) du over the cell from 0 to 1."""
    weights, decay, moment = np.zeros(8), math.exp(-rate), 0.0
    # The moments' recurrence is stable downwards for a small rate, and upwards for a large one.
    is_small = abs(rate) < 3
    for power in range(24, -1, -1) if is_small else range(0, 8, 1):
        if is_small:
            moment = (rate * moment + decay) * (1 / (power + 1))
        else:
            moment = ((power * moment if power else 1.0) - decay) / rate
        if power < 8:
            for k in range(8):
                weights[k] += _INVERSE_VANDERMONDE[power, k] * moment
    return weights


@compile_kernel
def _integrate_grid(density: Floats, first: int, rate: float, low: int, high: int) -> Floats:
    """Compute ∫ exp(−rate (x − y)) density(y) dy over y < x, for grid points `low` ≤ x < `high`.

    `density` begins at the grid point `first`.
    """
    begin = min(first - 3, low)
    padded, sums = np.zeros(high - begin + 7), np.empty(high - begin)
    weights = _compute_cell_weights(rate)
    unpadded = padded[first - begin + 4 :]
    for i in range(min(len(density), len(unpadded))):
        unpadded[i] = density[i]
    for i in range(len(sums)):
        cell = 0.0
        for k in range(8):
            cell += weights[k] * padded[i + k]
        sums[i] = cell
    decay, total = math.exp(-rate), 0.0
    for i in range(len(sums)):
        total = decay * total + sums[i]
        sums[i] = total
    return sums[low - begin :]


@compile_kernel
def _integrate_grid_adjoint(
    cotangent: Floats, first: int, rate: float, low: int, high: int
) -> Floats:
    """Apply the transposed convolution, which is the same convolution on reversed arrays."""
    start = 1 - first - len(cotangent)
    integral = _integrate_grid(_reverse_array(cotangent), start, rate, 1 - high, 1 - low)
    return _reverse_array(integral)


@compile_kernel
def _integrate_tier(
    lower_cdf: Floats, low: int, center: Floats, sd: Floats, rate: float, tilt: Floats
) -> tuple[Floats, Floats, Floats, Floats]:
    """Compute the density of one tier's maximum, and the intermediates that the adjoint needs.

    `cdfs[s]` is the probability that subset s of the tier and all worse tiers lie below each grid
    point. `rates[s]` is the tilt that remains to be divided out of it.
    """
    k, size = len(center), len(lower_cdf)
    gaussians, cdfs = np.empty((k, size)), np.empty(((1 << k) - 1, size))
    density, rates = lower_cdf, np.empty(1 << k)
    for i in range(k):
        offset, scale = low - center[i], -0.5 / (sd[i] * sd[i])
        for x in range(size):
            gaussians[i, x] = exp(scale * (x + offset) * (x + offset))
    rates[0] = rate
    for x in range(size):
        cdfs[0, x] = lower_cdf[x]
    for subset in range(1, 1 << k):
        density = np.zeros(size)
        for i in range(k):
            if subset >> i & 1:
                others = subset - (1 << i)
                rates[subset] = rates[others] - tilt[i]
                for x in range(size):
                    density[x] += gaussians[i, x] * cdfs[others, x]
        if subset < len(cdfs):
            sums = _integrate_grid(density, low, rates[subset], low, low + size)
            for x in range(size):
                cdfs[subset, x] = sums[x]
    return density, gaussians, cdfs, rates


@compile_kernel
def _integrate_tier_adjoint(cotangent: Floats, entry: Any, mean: Floats, moments: Floats) -> Floats:
    """Return the cotangent of `lower_cdf`, and add E(x − mean) and E(x − mean)² to `moments`.

    `entry` is the tier's entry in the tape of `_integrate_ranking`.
    """
    gaussians, cdfs, rates, low = entry[:4]
    (k, size), d_cdfs = gaussians.shape, np.zeros(cdfs.shape)
    for subset in range(len(cdfs), 0, -1):
        if subset < len(cdfs):
            cotangent = _integrate_grid_adjoint(d_cdfs[subset], low, rates[subset], low, low + size)
        for i in range(k):
            if subset >> i & 1:
                others, offset, moment_1, moment_2 = subset - (1 << i), low - mean[i], 0.0, 0.0
                for x in range(size):
                    weighted, deviation = cotangent[x] * gaussians[i, x], x + offset
                    d_cdfs[others, x] += weighted
                    moment_1 += weighted * cdfs[others, x] * deviation
                    moment_2 += weighted * cdfs[others, x] * deviation * deviation
                moments[i, 0] += moment_1
                moments[i, 1] += moment_2
    return d_cdfs[0]


@compile_kernel
def _compute_joint_cdf(
    mean: Floats, sd: Floats, rate: float, low: int, high: int
) -> tuple[Floats, float]:
    """Compute the rows' tilted joint CDF divided by its maximum, and the log of that maximum."""
    values, log_maximum = np.empty(high - low), -np.inf
    for x in range(high - low):
        values[x] = -rate * (x + low)
    for i in range(len(mean)):
        offset, scale = low - mean[i], 1 / sd[i]
        for x in range(high - low):
            values[x] += _compute_normal_log_cdf((x + offset) * scale)[0]
    for x in range(high - low):
        log_maximum = max(log_maximum, values[x])
    for x in range(high - low):
        values[x] = exp(values[x] - log_maximum)
    return values, log_maximum


@compile_kernel
def _compute_joint_cdf_adjoint(
    cotangent: Floats, joint_cdf: Floats, low: int, mean: Floats, sd: Floats, moments: Floats
) -> None:
    for i in range(len(mean)):
        offset, scale, moment_1, moment_2 = low - mean[i], 1 / sd[i], 0.0, 0.0
        for x in range(len(joint_cdf)):
            z = (x + offset) * scale
            weight = cotangent[x] * joint_cdf[x] * _compute_normal_log_cdf(z)[1]
            moment_1, moment_2 = moment_1 + weight, moment_2 + weight * z
        moments[i, 0], moments[i, 1] = -moment_1 * sd[i], (1 - moment_2) * sd[i] * sd[i]


@compile_kernel
def _normalize_density(density: Floats) -> tuple[float, int, int]:
    """Normalize `density` in place, and return its mass and the index range of its support."""
    mass, start, stop = 0.0, 0, len(density)
    for x in range(stop):
        mass += density[x]
    scale = 1 / mass
    for x in range(stop):
        density[x] *= scale
    while start < stop - 1 and density[start] < _MIN_DENSITY:
        start += 1
    while start < stop - 1 and density[stop - 1] < _MIN_DENSITY:
        stop -= 1
    return mass, start, stop


@compile_kernel
def _integrate_ranking(mean: Floats, sd: Floats, ends: Ints, moments: Floats) -> float:
    """Compute one ranking's log probability, and fill `moments` for its gradient.

    Rows run from worst to best, in units of the grid step, and tier t ends at `ends[t]`. The rows
    before `ends[0]` lie below the others in any order.
    """
    tilt, center, rate = _compute_tilts(mean, sd, ends[0])
    density, empty_matrix, first, total = np.empty(0), np.empty((0, 0)), np.int64(0), 0.0
    tape = [(empty_matrix, empty_matrix, density, first, total, first, first)] * (len(ends) - 1)
    for t in range(len(ends) - 1):
        tier, left, right = slice(ends[t], ends[t + 1]), np.inf, -np.inf
        for i in range(ends[t], ends[t + 1]):
            left = min(left, center[i] - _GRID_RADIUS * sd[i])
            right = max(right, center[i] + _GRID_RADIUS * sd[i])
            total += tilt[i] * (mean[i] + center[i]) / 2 - math.log(sd[i] * _SQRT_TWO_PI)
        if t:
            left = max(left, float(first - 3))
        if t and ends[t + 1] - ends[t] == 1:
            right = min(right, first + len(density) + 4 - math.log(_MIN_DENSITY) / rate)
        if not left < right < left + _MAX_GRID_SIZE:
            return -np.inf
        low, high = int(left), int(right) + 1
        if t:
            lower_cdf = _integrate_grid(density, first, rate, low, high)
        else:
            lower_cdf, log_maximum = _compute_joint_cdf(mean[: ends[0]], sd, rate, low, high)
            total += log_maximum
        density, gaussians, cdfs, rates = _integrate_tier(
            lower_cdf, low, center[tier], sd[tier], rate, tilt[tier]
        )
        mass, start, stop = _normalize_density(density)
        tape[t] = (gaussians, cdfs, rates, np.int64(low), mass, start, stop)
        density, first, rate = density[start:stop], low + start, rates[-1]
        total += math.log(mass)
    _backpropagate_tape(tape, mean, sd, ends, moments)
    return total if math.isfinite(total) else -np.inf


@compile_kernel
def _backpropagate_tape(
    tape: list[Any], mean: Floats, sd: Floats, ends: Ints, moments: Floats
) -> None:
    cotangent, first, rate = np.empty(0), tape[0][3], 0.0
    for t in range(len(tape) - 1, -1, -1):
        _, cdfs, rates, low, mass, start, stop = tape[t]
        d_density, is_top = np.zeros(cdfs.shape[1]), t == len(tape) - 1
        if not is_top:
            cotangent = _integrate_grid_adjoint(cotangent, first, rate, low + start, low + stop)
        for x in range(stop - start):
            d_density[start + x] = (1.0 if is_top else cotangent[x]) * (1 / mass)
        tier, first, rate = slice(ends[t], ends[t + 1]), low, rates[0]
        cotangent = _integrate_tier_adjoint(d_density, tape[t], mean[tier], moments[tier])
    _compute_joint_cdf_adjoint(cotangent, tape[0][1][0], first, mean[: ends[0]], sd, moments)


@compile_kernel
def _reverse_array(values: Floats) -> Floats:
    result = np.empty(len(values))
    for i in range(len(values)):
        result[i] = values[np.uint64(len(values) - 1 - i)]
    return result


@compile_kernel
def _sort_worst_first(mean: Floats, first: int, end: int, tier_size: Ints) -> tuple[Ints, Ints]:
    """Return a ranking's rows, worst first with ties sorted by `mean`, and the tiers' ends."""
    rows, ends = np.empty(end - first, np.int64), np.zeros(end - first + 1, np.int64)
    end_count = int(tier_size[end - 1] == 1)
    for i in range(end - first):
        begin, row, index = ends[max(end_count - 1, 0)], end - 1 - i, i
        while end_count and index > begin and mean[rows[index - 1]] > mean[row]:
            rows[index], index = rows[index - 1], index - 1
        rows[index] = row
        if i + 1 == begin + tier_size[row]:
            ends[end_count], end_count = i + 1, end_count + 1
    return rows, ends[:end_count]


@compile_kernel
def _compute_log_probabilities(
    inputs: Floats, ranking_of_input: Ints, starts: Ints, tier_size: Ints
) -> tuple[Floats, Floats]:
    """`inputs` holds each row's mean and then, optionally, each row's log standard deviation."""
    log_probs, gradient, row_count = np.zeros(len(starts) - 1), np.zeros(len(inputs)), starts[-1]
    has_sd = len(inputs) > row_count
    for ranking in range(len(log_probs)):
        rows, ends = _sort_worst_first(inputs, starts[ranking], starts[ranking + 1], tier_size)
        mean, sd, moments = np.empty(len(rows)), np.empty(len(rows)), np.zeros((len(rows), 2))
        precision = 0.0
        for i, row in enumerate(rows):
            sd[i] = math.exp(inputs[row_count + row]) if has_sd else 1.0
            precision += 1 / (sd[i] * sd[i])
        step = _GRID_STEP / math.sqrt(precision)
        for i, row in enumerate(rows):
            mean[i], sd[i] = inputs[row] / step, sd[i] / step
            if not abs(mean[i]) + sd[i] < _MAX_GRID_SIZE:
                log_probs[ranking] = -np.inf
        if len(ends) > 1 and log_probs[ranking] == 0:
            log_probs[ranking] = _integrate_ranking(mean, sd, ends, moments)
            for i, row in enumerate(rows):
                gradient[row] = moments[i, 0] / (sd[i] * sd[i] * step)
                if has_sd:
                    gradient[row_count + row] = moments[i, 1] / (sd[i] * sd[i]) - 1
    return log_probs, gradient


THURSTONE_KERNEL = build_separable_kernel("thurstone", _compute_log_probabilities)
