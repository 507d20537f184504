"""Each person's logit likelihood, where utility is affine in that person's tastes.

A person's rows are contiguous, and stay in the CPU cache while all the nodes are evaluated. Loops
run over nodes, in single precision: its error is far below that of the integration.
"""

from typing import NamedTuple

import numpy as np

from bayes_gpua.arrays import Floats, Ints
from bayes_gpua.kernels.adaptive_nodes import factor_and_invert
from bayes_gpua.kernels.elementary import exp32, log32
from bayes_gpua.kernels.kernel import compile_kernel, compile_subroutine

_MAX_EVALUATIONS = 60
_MAX_STEP_LENGTH = 3.0  # In population standard deviations.
_TOLERANCE = 0.1  # On a step's squared length, in the person's posterior standard deviations.


class PersonRows(NamedTuple):
    """Rows partitioned into softmax groups, and groups into persons.

    With L a group's log-sum-exp of the utilities u, the log-likelihood is Σ counts · u −
    Σ totals · L. A nest adds a binary logit of `nest_scale` · L against the next group's L.

    Attributes:
        group_starts: Each group's first row, and then the row count.
        person_starts: Each person's first group, and then the group count.
        counts: By row.
        totals: The sum of `counts` in each group.
        nest_counts: Shape (group, 2): the choices inside and outside a nest; 0 for other groups.
    """

    group_starts: Ints
    person_starts: Ints
    counts: Floats
    totals: Floats
    nest_counts: Floats


@compile_kernel
def gather_design(utilities: Floats, source_rows: Ints) -> np.ndarray:
    """Convert utilities at each unit vector and at 0 to slopes and offsets, by person's row."""
    size = len(utilities) - 1
    design = np.empty((len(source_rows), size + 1), np.float32)
    for row, source in enumerate(source_rows):
        design[row, size] = offset = utilities[size, source]
        for k in range(size):
            design[row, k] = utilities[k, source] - offset
    return design


@compile_kernel
def evaluate_nodes(design: Floats, nest_scale: float, rows: PersonRows, points: Floats) -> Floats:
    """Map `points`, of shape (person, taste, node), to log-likelihoods of shape (person, node)."""
    person_count, size, node_count = points.shape
    out, buffers = np.empty((person_count, node_count)), _allocate_buffers(rows, size, node_count)
    for person in range(person_count):
        _evaluate_person(design, nest_scale, rows, person, points[person], buffers, out[person])
    return out


@compile_kernel
def differentiate_nodes(
    design: Floats,
    nest_scale: float,
    rows: PersonRows,
    points: Floats,
    log_weights: Floats,
    person_weights: Floats,
    source_rows: Ints,
    d_utilities: Floats,
) -> tuple[float, Floats, Floats]:
    """Differentiate Σ person_weights · log Σ exp(log_weights + log-likelihood).

    Adds the gradient in the input of `gather_design` to `d_utilities`, and returns those in
    `nest_scale`, `points` and `log_weights`.
    """
    person_count, size, node_count = points.shape
    buffers = _allocate_buffers(rows, size, node_count)
    by_point, by_row = np.empty_like(buffers[0]), np.empty((len(buffers[1]), size + 1), np.float32)
    d_scale, d_points, d_log_weights = 0.0, np.empty(points.shape), np.empty(log_weights.shape)
    for person in range(person_count):
        weights = d_log_weights[person]
        x, residuals = _evaluate_person(
            design, nest_scale, rows, person, points[person], buffers, weights
        )
        maximum, total = -np.inf, 0.0
        for n in range(node_count):
            weights[n] += log_weights[person, n]
            maximum = max(maximum, weights[n])
        for n in range(node_count):
            weights[n] = exp32(np.float32(weights[n] - maximum))
            total += weights[n]
        for n in range(node_count):
            weights[n] *= person_weights[person] / total
        d_scale += _fill_residuals(nest_scale, rows, person, buffers, weights)
        np.dot(x.T, residuals, by_point)
        np.dot(residuals, buffers[0].T, by_row[: len(x)])
        for k in range(size):
            for n in range(node_count):
                d_points[person, k, n] = by_point[k, n]
        sources = source_rows[rows.group_starts[rows.person_starts[person]] :]
        for row in range(len(x)):
            d_utilities[size, sources[row]] += by_row[row, size]
            for k in range(size):
                d_utilities[k, sources[row]] += by_row[row, k]
                d_utilities[size, sources[row]] -= by_row[row, k]
    return d_scale, d_points, d_log_weights


@compile_kernel
def find_person_modes(
    design: Floats, nest_scale: float, rows: PersonRows, start: Floats
) -> tuple[Floats, Floats]:
    """Run Newton's method under a N(0, I) prior. Return the modes, like `start`, and precisions."""
    person_count, size = start.shape
    modes, precisions = start.copy(), np.empty((person_count, size, size))
    buffers, value, unit_weight = _allocate_buffers(rows, size, 1), np.empty(1), np.ones(1)
    contrasts = np.empty((len(buffers[1]) + 1, size))
    factor, inverse = np.empty((size, size)), np.empty((size, size))
    trial, gradient = np.empty((size, 1), np.float32), np.empty((size + 1, 1), np.float32)
    step, score = np.empty(size), np.empty(size)
    for person in range(person_count):
        mode, precision, best, rate = modes[person], precisions[person], 0.0, 0.0
        step.fill(0)
        for evaluation in range(_MAX_EVALUATIONS):
            log_prior = 0.0
            for k in range(size):
                trial[k, 0] = mode[k] + rate * step[k]
                log_prior -= 0.5 * trial[k, 0] ** 2
            x, residuals = _evaluate_person(design, nest_scale, rows, person, trial, buffers, value)
            if evaluation and not value[0] + log_prior > best:
                rate *= 0.4
                continue
            best = value[0] + log_prior
            _fill_contrasts(x, nest_scale, rows, person, buffers, contrasts)
            np.dot(contrasts[: len(x)].T, contrasts[: len(x)], precision)
            _fill_residuals(nest_scale, rows, person, buffers, unit_weight)
            np.dot(x.T, residuals, gradient)
            for k in range(size):
                mode[k], score[k] = trial[k, 0], gradient[k, 0] - trial[k, 0]
                precision[k, k] += 1
            factor_and_invert(precision, factor, inverse)
            decrement, squared_length = 0.0, 0.0
            step.fill(0)
            for k in range(size):
                whitened = 0.0
                for j in range(k + 1):
                    whitened += inverse[k, j] * score[j]
                for j in range(k + 1):
                    step[j] += inverse[k, j] * whitened
                decrement += whitened**2
            if not decrement > _TOLERANCE:
                for k in range(size):
                    mode[k] += step[k]
                break
            for k in range(size):
                squared_length += step[k] ** 2
            # Near-certain choices have no curvature, so a full step could be arbitrarily long.
            rate = min(1.0, _MAX_STEP_LENGTH / np.sqrt(squared_length))
    return modes, precisions


@compile_subroutine
def _allocate_buffers(rows: PersonRows, size: int, node_count: int) -> tuple[Floats, ...]:
    """Allocate for the largest person. The last axis is the node.

    They hold the nodes with a final row of ones, the exponentials by row, their sums and the
    log-sum-exps by group, each nest's probability, and one row of scratch values.
    """
    row_count = group_count = 0
    for person in range(len(rows.person_starts) - 1):
        first, last = rows.person_starts[person], rows.person_starts[person + 1]
        group_count = max(group_count, last - first)
        row_count = max(row_count, rows.group_starts[last] - rows.group_starts[first])
    return (
        np.ones((size + 1, node_count), np.float32),
        np.empty((row_count, node_count), np.float32),
        np.empty((group_count, node_count), np.float32),
        np.empty((group_count, node_count), np.float32),
        np.empty((group_count, node_count), np.float32),
        np.empty((1, node_count), np.float32),
    )


@compile_subroutine
def _evaluate_person(
    design: Floats,
    nest_scale: float,
    rows: PersonRows,
    person: int,
    points: Floats,
    buffers: tuple[Floats, ...],
    out: Floats,
) -> tuple[Floats, Floats]:
    """Fill `buffers`, and `out` with each node's log-likelihood.

    Returns the person's rows of `design`, and the view of `buffers` that has the same rows.
    """
    nodes, u, sums, levels, inside, _ = buffers
    size, node_count = points.shape
    first, last = rows.person_starts[person], rows.person_starts[person + 1]
    starts, origin = rows.group_starts[first : last + 1], rows.group_starts[first]
    x, u = design[origin : starts[-1]], u[: starts[-1] - origin]
    for k in range(size):
        for n in range(node_count):
            nodes[k, n] = points[k, n]
    out.fill(0)
    np.dot(x, nodes, u)
    for g in range(last - first):
        begin, end = starts[g] - origin, starts[g + 1] - origin
        for n in range(node_count):
            levels[g, n], sums[g, n] = u[begin, n], 0
        for row in range(begin + 1, end):
            for n in range(node_count):
                levels[g, n] = max(levels[g, n], u[row, n])
        for row in range(begin, end):
            count = rows.counts[origin + row]
            if count > 0:
                for n in range(node_count):
                    out[n] += count * (u[row, n] - levels[g, n])
            for n in range(node_count):
                u[row, n] = exp32(u[row, n] - levels[g, n])
                sums[g, n] += u[row, n]
        total = rows.totals[first + g]
        for n in range(node_count):
            log_sum = log32(sums[g, n])
            levels[g, n] += log_sum
            out[n] -= total * log_sum
    scale, zero, one = np.float32(nest_scale), np.float32(0), np.float32(1)
    for g in range(last - first):
        inside_count, outside_count = rows.nest_counts[first + g, 0], rows.nest_counts[first + g, 1]
        choice_count = inside_count + outside_count
        if choice_count > 0:
            for n in range(node_count):
                odds = scale * levels[g, n] - levels[g + 1, n]
                ratio = exp32(-abs(odds))
                inside[g, n] = (one if odds > 0 else ratio) / (one + ratio)
                out[n] += inside_count * min(odds, zero) - outside_count * max(odds, zero)
                out[n] -= choice_count * log32(one + ratio)
    return x, u


@compile_subroutine
def _fill_residuals(
    nest_scale: float, rows: PersonRows, person: int, buffers: tuple[Floats, ...], weights: Floats
) -> float:
    """Overwrite the exponentials with the weighted gradient in the utilities.

    Returns the weighted gradient in `nest_scale`.
    """
    _, u, sums, levels, inside, scratch = buffers
    first, last = rows.person_starts[person], rows.person_starts[person + 1]
    origin, d_scale, d_level = rows.group_starts[first], 0.0, scratch[0]
    is_outside, node_count = False, len(weights)
    for g in range(last - first):
        inside_count, outside_count = rows.nest_counts[first + g, 0], rows.nest_counts[first + g, 1]
        choice_count, total = inside_count + outside_count, rows.totals[first + g]
        if is_outside:
            for n in range(node_count):
                d_level[n] = -inside[g - 1, n] / sums[g, n]
        elif choice_count:
            for n in range(node_count):
                inside[g, n] = d_odds = inside_count - choice_count * inside[g, n]
                d_level[n] = (nest_scale * d_odds - total) / sums[g, n]
                d_scale += weights[n] * d_odds * levels[g, n]
        else:
            for n in range(node_count):
                d_level[n] = -total / sums[g, n]
        is_outside = choice_count > 0
        for row in range(rows.group_starts[first + g], rows.group_starts[first + g + 1]):
            count, residuals = rows.counts[row], u[row - origin]
            for n in range(node_count):
                residuals[n] = weights[n] * (count + d_level[n] * residuals[n])
    return d_scale


@compile_subroutine
def _fill_contrasts(
    x: Floats,
    nest_scale: float,
    rows: PersonRows,
    person: int,
    buffers: tuple[Floats, ...],
    out: Floats,
) -> None:
    """Fill `out` with rows whose Gram matrix is the Fisher information at the only node.

    The last row of `out` is scratch space.
    """
    _, u, sums, _, inside, _ = buffers
    first, last = rows.person_starts[person], rows.person_starts[person + 1]
    origin, g, mean = rows.group_starts[first], 0, out[-1]
    while g < last - first:
        begin, end = (
            rows.group_starts[first + g] - origin,
            rows.group_starts[first + g + 1] - origin,
        )
        total, reciprocal = rows.totals[first + g], 1 / sums[g, 0]
        choice_count = rows.nest_counts[first + g, 0] + rows.nest_counts[first + g, 1]
        mean.fill(0)
        for row in range(begin, end):
            probability = u[row, 0] * reciprocal
            for k in range(len(mean)):
                mean[k] += probability * x[row, k]
        for row in range(begin, end):
            weight = np.sqrt(total * u[row, 0] * reciprocal)
            for k in range(len(mean)):
                out[row, k] = weight * (x[row, k] - mean[k])
        if choice_count > 0:  # The next group is the outside option's single row.
            weight = np.sqrt(choice_count * inside[g, 0] * (1 - inside[g, 0]))
            for k in range(len(mean)):
                out[end, k] = weight * (nest_scale * mean[k] - x[end, k])
            g += 1
        g += 1
