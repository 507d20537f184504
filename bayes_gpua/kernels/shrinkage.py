"""GP_UA's map from objective value to final utility: u = v − η(ηI + R)⁻¹v in each task."""

import numpy as np

from bayes_gpua.arrays import Floats, Ints, Tensor
from bayes_gpua.kernels.elementary import exp
from bayes_gpua.kernels.kernel import Kernel, Tensors, compile_kernel, get_array_namespace
from bayes_gpua.kernels.layout import TileLayout
from bayes_gpua.kernels.ldl import factorize_batch, solve_batch

# Large enough that the outside option has zero similarity to every option at any bandwidth.
OUTSIDE_DISTANCE = 1e30
_MAX_NARROW_WIDTH = 16
_MIN_BATCH_TO_WIDTH_RATIO = 4


@compile_kernel
def compute_squared_distances(
    columns: Floats, column_units: Floats, is_inside: Floats, tiles: Ints
) -> Floats:
    """Compute the squared Euclidean distance for each pair in `TileLayout.pair_rows`.

    Args:
        columns: Coordinates, of shape (column, row).
        column_units: The divisor of each column, of shape (column,).
        is_inside: 0 for the outside option and 1 otherwise, of shape (row,).
        tiles: `TileLayout.tiles`.

    Returns:
        Squared distances, of shape (pair,).
    """
    size, width, _, _, pair = tiles[-1]
    distances = np.empty(pair + size * (size - 1) // 2 * width)
    for tile in range(len(tiles)):
        size, width, row, _, pair = tiles[tile]
        rows = slice(row, row + size * width)
        mask = is_inside[rows].reshape(size, width)
        for j in range(size):
            for k in range(j):
                total, pair = distances[pair : pair + width], pair + width
                for t in range(width):
                    total[t] = 0.0 if mask[j, t] * mask[k, t] else OUTSIDE_DISTANCE
                for column in range(len(columns)):
                    x, scale = columns[column, rows].reshape(size, width), 1 / column_units[column]
                    for t in range(width):
                        total[t] += ((x[j, t] - x[k, t]) * scale) ** 2
    return distances


def shrink_values(value: Tensor, distance: Tensor, eta: Tensor, layout: TileLayout) -> Tensor:
    """Shrink each option's value towards zero, most strongly where no other option is similar.

    The result is differentiable in `value`, `distance` and `eta`.

    Args:
        value: Objective values v, of shape (batch, row).
        distance: ξ times the squared distance, of shape (pair,). R = exp(−distance / 2).
        eta: The scalar η.
        layout: The assignment of rows and pairs to tasks.

    Returns:
        Final utilities u, of shape (batch, row).
    """
    eta = get_array_namespace(eta).atleast_1d(eta)
    return _SHRINKAGE_KERNEL(value, distance, eta, layout.tiles)[0]


@compile_kernel
def _shrink_narrow_tile(
    lower: Floats, inverse_pivot: Floats, eta: float, value: Floats, first_row: int, out: Floats
) -> None:
    """Solve task by task, and vectorize over the batch, where a tile has too few tasks for that."""
    (size, width), batch_size = inverse_pivot.shape, len(value)
    x, total = np.empty((size, batch_size)), np.empty(batch_size)
    for t in range(width):
        for j in range(size):
            for i in range(batch_size):
                total[i] = value[i, first_row + j * width + t]
            for k in range(j):
                entry = lower[j * (j - 1) // 2 + k, t]
                for i in range(batch_size):
                    total[i] -= entry * x[k, i]
            for i in range(batch_size):
                x[j, i] = total[i]
        for j in range(size - 1, -1, -1):
            for i in range(batch_size):
                total[i] = x[j, i] * inverse_pivot[j, t]
            for k in range(j + 1, size):
                entry = lower[k * (k - 1) // 2 + j, t]
                for i in range(batch_size):
                    total[i] -= entry * x[k, i]
            row = first_row + j * width + t
            for i in range(batch_size):
                x[j, i], out[i, row] = total[i], value[i, row] - eta * total[i]


@compile_kernel
def shrink_tiles(value: Floats, distance: Floats, eta: Floats, tiles: Ints) -> tuple[Floats, ...]:
    """Return the utilities, and then the factorization that the adjoint needs."""
    variance = eta[0]
    utility = np.empty(value.shape)
    similarity, lower = np.empty(len(distance)), np.empty(len(distance))
    inverse_pivot = np.full(value.shape[1], 1 + variance)
    for pair in range(len(distance)):
        similarity[pair] = exp(-0.5 * distance[pair])
    for tile in range(len(tiles)):
        size, width, row, _, pair = tiles[tile]
        pair_count = size * (size - 1) // 2
        rows, pairs = slice(row, row + size * width), slice(pair, pair + pair_count * width)
        factor = lower[pairs].reshape(pair_count, width)
        pivot = inverse_pivot[rows].reshape(size, width)
        scratch = utility[0, rows].reshape(size, width)
        tile_similarity = similarity[pairs].reshape(pair_count, width)
        factorize_batch(tile_similarity, factor, pivot, scratch)
        if len(value) > _MIN_BATCH_TO_WIDTH_RATIO * width and width < _MAX_NARROW_WIDTH:
            _shrink_narrow_tile(factor, pivot, variance, value, row, utility)
            continue
        for batch_index in range(len(value)):
            v, u = value[batch_index, rows], utility[batch_index, rows]
            solve_batch(factor, pivot, v.reshape(size, width), u.reshape(size, width))
            for i in range(len(u)):
                u[i] = v[i] - variance * u[i]
    return utility, similarity, lower, inverse_pivot


@compile_kernel
def shrink_tiles_adjoint(
    cotangent: Floats,
    value: Floats,
    utility: Floats,
    similarity: Floats,
    lower: Floats,
    inverse_pivot: Floats,
    eta: Floats,
    tiles: Ints,
) -> tuple[Floats, ...]:
    """With A = ηI + R, a = A⁻¹v and λ = A⁻¹ū: v̄ = ū − ηλ, η̄ = −v̄·a and R̄ = ηλaᵀ."""
    variance = eta[0]
    d_value, d_distance, d_eta = np.empty(value.shape), np.zeros(len(similarity)), 0.0
    for tile in range(len(tiles)):
        size, width, row, _, pair = tiles[tile]
        pair_count = size * (size - 1) // 2
        rows, pairs = slice(row, row + size * width), slice(pair, pair + pair_count * width)
        factor = lower[pairs].reshape(pair_count, width)
        pivot = inverse_pivot[rows].reshape(size, width)
        tile_similarity = similarity[pairs].reshape(pair_count, width)
        d_pair = d_distance[pairs].reshape(pair_count, width)
        for batch_index in range(len(value)):
            tile_cotangent = cotangent[batch_index, rows].reshape(size, width)
            v = value[batch_index, rows].reshape(size, width)
            u = utility[batch_index, rows].reshape(size, width)
            dual = d_value[batch_index, rows].reshape(size, width)
            solve_batch(factor, pivot, tile_cotangent, dual)
            for j in range(size):
                for k in range(j):
                    jk = j * (j - 1) // 2 + k
                    for t in range(width):
                        cross = dual[j, t] * (v[k, t] - u[k, t]) + dual[k, t] * (v[j, t] - u[j, t])
                        d_pair[jk, t] -= 0.5 * tile_similarity[jk, t] * cross
            for j in range(size):
                for t in range(width):
                    dual[j, t] = tile_cotangent[j, t] - variance * dual[j, t]
                    d_eta -= dual[j, t] * (v[j, t] - u[j, t])
    return d_value, d_distance, np.full(1, d_eta / variance)


def _pull_back_shrinkage(inputs: Tensors, outputs: Tensors, cotangent: Tensor) -> Tensors:
    value, _, eta, tiles = inputs
    return _ADJOINT_KERNEL(cotangent, value, *outputs, eta, tiles)


_ADJOINT_KERNEL = Kernel("shrink_adjoint", shrink_tiles_adjoint, (2, 1, 1))
_SHRINKAGE_KERNEL = Kernel("shrink", shrink_tiles, (2, 1, 1, 1), 3, _pull_back_shrinkage)
