"""The logit's probabilities and log-likelihood, with their gradients."""

import numpy as np

from bayes_gpua.arrays import Floats, Ints, Tensor
from bayes_gpua.kernels.elementary import exp, log
from bayes_gpua.kernels.kernel import Kernel, Tensors, compile_kernel, get_array_namespace
from bayes_gpua.kernels.layout import TILE_WIDTH, TileLayout

# Added to a utility, this gives the option zero probability and keeps every sum finite.
MASKED_UTILITY = -1e9


def log_softmax(utility: Tensor, layout: TileLayout) -> Tensor:
    """Compute log choice probabilities within each task. Shape: (batch, row)."""
    return _LOG_SOFTMAX_KERNEL(utility, layout.tiles)[0]


def softmax(utility: Floats, layout: TileLayout) -> Floats:
    """Compute choice probabilities from arrays. In a graph, use `log_softmax`."""
    return _LOG_SOFTMAX_KERNEL(utility, layout.tiles)[1]


def compute_residuals(counts: Floats, log_probability: Floats, layout: TileLayout) -> Floats:
    """Compute observed minus expected counts. Shape: (batch, row)."""
    return _ADJOINT_KERNEL(counts, np.exp(log_probability), layout.tiles)[0]


def log_sum_exp(utility: Tensor, is_member: Floats, layout: TileLayout) -> Tensor:
    """Compute each task's inclusive value over the rows where `is_member` is 1; 0 on the others."""
    return (utility - log_softmax(utility + MASKED_UTILITY * (1 - is_member), layout)) * is_member


def log_mean_exp(log_values: Tensor) -> Tensor:
    """Compute log(mean(exp(`log_values`))) over the first axis, without overflow."""
    xp = get_array_namespace(log_values)
    maximum = log_values.max(axis=0)
    if xp is not np:
        from pytensor.gradient import disconnected_grad

        maximum = disconnected_grad(maximum)
    return maximum + xp.log(xp.exp(log_values - maximum).mean(axis=0))


def build_differenced_design(design: Floats, layout: TileLayout) -> np.ndarray:
    """Subtract each task's first row from `design`, for `compute_logit_log_likelihood`.

    Only differences affect a logit, and the kernel skips the zeroed rows. It is bound by memory
    bandwidth, so the result is stored in single precision; sums stay in double precision.

    Args:
        design: The design matrix, of shape (column, row).
        layout: The assignment of rows to tasks.

    Returns:
        A float32 array of the same shape.
    """
    first_row = layout.get_row_index(layout.task_of_row, 0)
    differenced_design = np.empty(design.shape, dtype=np.float32)
    for column, differences in zip(design, differenced_design, strict=True):
        np.subtract(column, column[first_row], out=differences, casting="same_kind")
    return differenced_design


def compute_logit_log_likelihood(
    coefficients: Tensor,
    differenced_design: Floats,
    offset: Tensor | None,
    counts: Floats,
    layout: TileLayout,
) -> Tensor:
    """Compute Σ counts · log softmax(coefficients @ design + offset) in one pass over the design.

    Args:
        coefficients: Shape (column,).
        differenced_design: The result of `build_differenced_design`, of shape (column, row).
        offset: Utilities to add, of shape (1, row), or None.
        counts: Weighted choice counts, of shape (row,).
        layout: The assignment of rows to tasks.

    Returns:
        A scalar that is differentiable in `coefficients` and `offset`.
    """
    offset = np.empty((1, 0)) if offset is None else offset
    return _LOGIT_KERNEL(offset, coefficients, differenced_design, counts, layout.tiles)[0][0]


@compile_kernel
def normalize_tile(utility: Floats, probability: Floats, scratch: Floats) -> None:
    """Overwrite a tile's `utility` with log probabilities, and fill `probability`."""
    size, width = utility.shape
    for t in range(width):
        scratch[t] = utility[0, t]
    for j in range(1, size):
        for t in range(width):
            scratch[t] = max(scratch[t], utility[j, t])
    for j in range(size):
        for t in range(width):
            utility[j, t] -= scratch[t]
    shifted, exponentials = utility.ravel(), probability.ravel()
    for i in range(len(shifted)):
        exponentials[i] = exp(shifted[i])
    for t in range(width):
        scratch[t] = probability[0, t]
    for j in range(1, size):
        for t in range(width):
            scratch[t] += probability[j, t]
    for t in range(width):
        scratch[width + t] = log(scratch[t])
        scratch[t] = 1 / scratch[t]
    for j in range(size):
        for t in range(width):
            utility[j, t] -= scratch[width + t]
            probability[j, t] *= scratch[t]


@compile_kernel
def fill_residuals(counts: Floats, probability: Floats, out: Floats, scratch: Floats) -> None:
    """Fill `out` with observed minus expected counts: the gradient in a tile's utilities."""
    size, width = counts.shape
    for t in range(width):
        scratch[t] = counts[0, t]
    for j in range(1, size):
        for t in range(width):
            scratch[t] += counts[j, t]
    for j in range(size):
        for t in range(width):
            out[j, t] = counts[j, t] - scratch[t] * probability[j, t]


@compile_kernel
def _compute_log_softmax(utility: Floats, tiles: Ints) -> tuple[Floats, ...]:
    log_probability, probability = utility.copy(), np.empty(utility.shape)
    scratch = np.empty(2 * TILE_WIDTH)
    for batch_index in range(len(utility)):
        for tile in range(len(tiles)):
            size, width, row, _, _ = tiles[tile]
            rows, shape = slice(row, row + size * width), (size, width)
            tile_utility = log_probability[batch_index, rows].reshape(shape)
            normalize_tile(tile_utility, probability[batch_index, rows].reshape(shape), scratch)
    return log_probability, probability


@compile_kernel
def _apply_softmax_adjoint(cotangent: Floats, probability: Floats, tiles: Ints) -> tuple[Floats]:
    out, scratch = np.empty(cotangent.shape), np.empty(TILE_WIDTH)
    for batch_index in range(len(out)):
        for tile in range(len(tiles)):
            size, width, row, _, _ = tiles[tile]
            rows, shape = slice(row, row + size * width), (size, width)
            tile_cotangent = cotangent[batch_index, rows].reshape(shape)
            tile_probability = probability[batch_index, rows].reshape(shape)
            tile_out = out[batch_index, rows].reshape(shape)
            fill_residuals(tile_cotangent, tile_probability, tile_out, scratch)
    return (out,)


@compile_kernel
def _evaluate_likelihood(
    offset: Floats, coefficients: Floats, design: Floats, counts: Floats, tiles: Ints
) -> tuple[Floats, ...]:
    total, d_offset, d_coefficients = 0.0, np.empty(offset.shape), np.zeros(len(coefficients))
    max_row_count = tiles[-1, 0] * TILE_WIDTH
    utilities, probabilities = np.empty(max_row_count), np.empty(max_row_count)
    scratch = np.empty(2 * TILE_WIDTH)
    for tile in range(len(tiles)):
        size, width, row, _, _ = tiles[tile]
        row_count, shape = size * width, (size, width)
        u, p = utilities[:row_count], probabilities[:row_count]
        tile_counts = counts[row : row + row_count]
        tile_offset = offset[0, row : row + row_count]
        for i in range(len(tile_offset)):
            u[i] = tile_offset[i]
        u[len(tile_offset) :] = 0
        later_utilities = u[width:]
        for column in range(len(coefficients)):
            x, coefficient = design[column, row + width : row + row_count], coefficients[column]
            for i in range(len(later_utilities)):
                later_utilities[i] += coefficient * x[i]
        normalize_tile(u.reshape(shape), p.reshape(shape), scratch)
        for i in range(row_count):
            total += tile_counts[i] * u[i]
        fill_residuals(tile_counts.reshape(shape), p.reshape(shape), u.reshape(shape), scratch)
        for column in range(len(coefficients)):
            x, derivative = design[column, row + width : row + row_count], 0.0
            for i in range(len(later_utilities)):
                derivative += later_utilities[i] * x[i]
            d_coefficients[column] += derivative
        tile_gradient = d_offset[0, row : row + row_count]
        for i in range(len(tile_gradient)):
            tile_gradient[i] = u[i]
    return np.full(1, total), d_offset, d_coefficients


def _pull_back_log_softmax(inputs: Tensors, outputs: Tensors, cotangent: Tensor) -> Tensors:
    return _ADJOINT_KERNEL(cotangent, outputs[1], inputs[1])


def _pull_back_likelihood(inputs: Tensors, outputs: Tensors, cotangent: Tensor) -> Tensors:
    return [cotangent[0] * gradient for gradient in outputs[1:]]


_ADJOINT_KERNEL = Kernel("log_softmax_adjoint", _apply_softmax_adjoint, (2,))
_LOG_SOFTMAX_KERNEL = Kernel("log_softmax", _compute_log_softmax, (2, 2), 1, _pull_back_log_softmax)
_LOGIT_KERNEL = Kernel("log_likelihood", _evaluate_likelihood, (1, 2, 1), 2, _pull_back_likelihood)
