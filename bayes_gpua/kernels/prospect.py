"""The value of a lottery under prospect theory, with its gradient.

`build_branch_table` precomputes everything that is independent of the parameters: the order of the
outcomes, cumulative probabilities and logarithms.
"""

import numpy as np

from bayes_gpua.arrays import Floats, Ints, Tensor
from bayes_gpua.kernels.elementary import exp, log
from bayes_gpua.kernels.kernel import (
    Kernel,
    Tensors,
    compile_kernel,
    get_array_namespace,
    is_symbolic,
)

PROSPECT_PARAMETER_NAMES = ("alpha", "beta", "loss_aversion", "gamma", "delta", "elevation")

_PARAMETER_COUNT = len(PROSPECT_PARAMETER_NAMES)
# The fields of each branch. The auxiliary one is −log p for Prelec's function, and otherwise 1 − p.
_SIGN, _LOG_MAGNITUDE, _IS_CUMULATED, _PROBABILITY, _LOG_PROBABILITY, _LOG_AUXILIARY = range(6)
_FIELD_COUNT = 6
_BLOCK_SIZE = 256
_MAX_EXPONENT = 100.0  # Prevents overflow at a sampler's extreme proposals.


def build_branch_table(
    outcomes: Floats, probabilities: Floats, *, cumulative: bool, prelec: bool
) -> Floats:
    """Precompute the fields of each lottery's branches.

    Args:
        outcomes: Outcomes relative to the reference point, of shape (branch, row).
        probabilities: Their probabilities, of the same shape.
        cumulative: Whether to weight cumulative probabilities (rank dependence).
        prelec: Whether the weighting function is Prelec's, or Tversky and Kahneman's.

    Returns:
        A table of shape (branch × field, row).
    """
    outcomes = np.where(probabilities > 0, outcomes, 0)
    # Gains, then losses, each by decreasing magnitude, then zero outcomes.
    order = np.lexsort([-np.abs(outcomes), outcomes < 0, outcomes == 0], axis=0)
    outcomes = np.take_along_axis(outcomes, order, axis=0)
    probability = np.take_along_axis(probabilities, order, axis=0)
    sign, is_cumulated = np.sign(outcomes), np.zeros_like(outcomes)
    # A cumulated branch has the decision weight w(cumulative p) − w(previous cumulative p). The
    # separable form cumulates only equal outcomes, so that it is invariant to splitting a branch.
    is_cumulated[1:] = sign[1:] == sign[:-1] if cumulative else outcomes[1:] == outcomes[:-1]
    for branch in range(1, len(probability)):
        probability[branch] += is_cumulated[branch] * probability[branch - 1]
    # The weighting function has an infinite derivative at 1, which would amplify rounding error.
    probability = np.where(probability > 1 - 1e-12, 1, probability) * (sign != 0)
    interior = np.where((probability > 0) & (probability < 1), probability, 0.5)
    log_auxiliary = np.log(-np.log(interior)) if prelec else np.log1p(-interior)
    log_magnitude = np.log(np.where(sign == 0, 1, np.abs(outcomes)))
    is_cumulated *= sign != 0
    fields = [sign, log_magnitude, is_cumulated, probability, np.log(interior), log_auxiliary]
    table = np.stack(fields, axis=1)
    return table[: max(np.count_nonzero(sign.any(axis=1)), 1)].reshape(-1, sign.shape[1])


def get_outcome_signs(table: Floats) -> Floats:
    """Return 1 for a gain, −1 for a loss and 0 otherwise. Shape: (branch, row)."""
    return table[_SIGN::_FIELD_COUNT]


def compute_prospect_value(parameters: Tensors, table: Floats, *, prelec: bool) -> Tensor:
    """Compute Σ decision weight · value over each lottery's branches.

    Args:
        parameters: A scalar or a (batch, row) tensor for each of `PROSPECT_PARAMETER_NAMES`.
        table: The result of `build_branch_table`.
        prelec: The value that was passed to `build_branch_table`.

    Returns:
        Lottery values, of shape (batch, row), differentiable in `parameters`.
    """
    xp = get_array_namespace(*parameters)
    by_row = [x * np.ones((1, table.shape[1])) if np.ndim(x) == 0 else x for x in parameters]
    stacked = xp.stack(xp.broadcast_arrays(*by_row), axis=1)
    flags = np.array([prelec, is_symbolic(stacked)], dtype=np.int64)
    return _PROSPECT_KERNEL(stacked, table, flags)[0]


@compile_kernel(forceinline=True)
def _compute_tversky_kahneman_weight(
    log_p: float, log_q: float, gamma: float
) -> tuple[float, float]:
    """Compute w = pᵞ / (pᵞ + qᵞ)^(1/γ), and the derivative of log w in γ."""
    log_gap, inverse_gamma = abs(log_p - log_q), 1 / gamma
    ratio = exp(-gamma * log_gap)
    excess = log(1 + ratio) * inverse_gamma
    weight = exp(gamma * log_p - max(log_p, log_q) - excess)
    return weight, log_p + (excess + log_gap * ratio / (1 + ratio)) * inverse_gamma


@compile_kernel
def _compute_values(parameters: Floats, table: Floats, flags: Ints) -> tuple[Floats, Floats]:
    batch_size, row_count = len(parameters), table.shape[1]
    prelec, needs_gradient = flags[0], flags[1]
    values = np.zeros((batch_size, row_count))
    gradient = np.zeros((batch_size, _PARAMETER_COUNT, row_count if needs_gradient else 0))
    # The current and previous branches' weights, with their derivatives in shape and elevation.
    current, previous = np.zeros((3, _BLOCK_SIZE)), np.zeros((3, _BLOCK_SIZE))
    scratch = np.zeros((2, _BLOCK_SIZE))
    for start in range(0, row_count, _BLOCK_SIZE):
        rows = slice(start, min(start + _BLOCK_SIZE, row_count))
        for batch_index in range(batch_size):
            draw, total = parameters[batch_index], values[batch_index, rows]
            derivatives = gradient[batch_index]
            for first in range(0, len(table), _FIELD_COUNT):
                branch = table[first : first + _FIELD_COUNT]
                current, previous = previous, current
                _compute_weights(current, draw, branch, rows, prelec)
                _add_branch(total, derivatives, scratch, current, previous, draw, branch, rows)
    return values, gradient


@compile_kernel
def _compute_weights(
    out: Floats, parameters: Floats, branch: Floats, rows: slice, prelec: int
) -> None:
    """Fill `out` with the probability weight and its derivatives in shape and elevation."""
    sign, probability = branch[_SIGN, rows], branch[_PROBABILITY, rows]
    log_probability, log_auxiliary = branch[_LOG_PROBABILITY, rows], branch[_LOG_AUXILIARY, rows]
    gamma, delta, elevation = parameters[3, rows], parameters[4, rows], parameters[5, rows]
    weight, d_shape, d_elevation = out[0], out[1], out[2]
    for t in range(len(sign)):
        for_gain, for_loss = gamma[t], delta[t]
        d_shape[t] = for_gain if sign[t] > 0 else for_loss
    if prelec:
        for t in range(len(sign)):
            log_power = exp(min(d_shape[t] * log_auxiliary[t], _MAX_EXPONENT))
            weight[t] = exp(-elevation[t] * log_power)
            d_shape[t], d_elevation[t] = -elevation[t] * log_power * log_auxiliary[t], -log_power
    else:
        for t in range(len(sign)):
            weight[t], d_shape[t] = _compute_tversky_kahneman_weight(
                log_probability[t], log_auxiliary[t], d_shape[t]
            )
    for t in range(len(sign)):
        is_interior = 1.0 * ((probability[t] > 0) & (probability[t] < 1))
        interior = is_interior * weight[t]
        weight[t] = interior + (1 - is_interior) * probability[t]
        d_shape[t] *= interior
        d_elevation[t] *= interior


@compile_kernel
def _add_branch(
    total: Floats,
    gradient: Floats,
    scratch: Floats,
    current: Floats,
    previous: Floats,
    parameters: Floats,
    branch: Floats,
    rows: slice,
) -> None:
    """Add the weighted value to `total`, and its derivatives to `gradient` unless it is empty."""
    sign, log_magnitude = branch[_SIGN, rows], branch[_LOG_MAGNITUDE, rows]
    is_cumulated = branch[_IS_CUMULATED, rows]
    alpha, beta, aversion = parameters[0, rows], parameters[1, rows], parameters[2, rows]
    value, weighted_value = scratch[0], scratch[1]
    for t in range(len(sign)):
        for_gain, for_loss, scale = alpha[t], beta[t], aversion[t]
        curvature = for_gain if sign[t] > 0 else for_loss
        magnitude = exp(min(curvature * log_magnitude[t], _MAX_EXPONENT))
        value[t] = magnitude * (-scale if sign[t] < 0 else sign[t])
    for t in range(len(sign)):
        weighted_value[t] = value[t] * (current[0, t] - is_cumulated[t] * previous[0, t])
        total[t] += weighted_value[t]
    if not gradient.size:
        return
    for side in range(2):
        d_curvature, d_shape = gradient[side, rows], gradient[3 + side, rows]
        for t in range(len(sign)):
            is_on_side = 1.0 * (sign[t] == 1 - 2 * side)
            d_curvature[t] += is_on_side * weighted_value[t] * log_magnitude[t]
            d_shape[t] += is_on_side * value[t] * (current[1, t] - is_cumulated[t] * previous[1, t])
    d_aversion, d_elevation = gradient[2, rows], gradient[5, rows]
    for t in range(len(sign)):
        d_aversion[t] += (sign[t] < 0) * weighted_value[t] / aversion[t]
        d_elevation[t] += value[t] * (current[2, t] - is_cumulated[t] * previous[2, t])


def _pull_back_values(inputs: Tensors, outputs: Tensors, cotangent: Tensor) -> Tensors:
    return [cotangent[:, None] * outputs[1]]


_PROSPECT_KERNEL = Kernel("prospect", _compute_values, (2, 3), 1, _pull_back_values)
