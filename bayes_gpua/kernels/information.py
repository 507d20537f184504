"""Weighted within-task covariances, including the logit's Fisher information."""

from collections.abc import Iterator

import numpy as np

from bayes_gpua.arrays import Floats, Ints
from bayes_gpua.kernels.kernel import compile_kernel
from bayes_gpua.kernels.layout import TILE_WIDTH, TileLayout

_CHUNK_ELEMENT_COUNT = 400_000  # A chunk of contrasts should fit in the CPU cache.


def compute_within_task_scatter(columns: Floats, weights: Floats, layout: TileLayout) -> Floats:
    """Compute Σ weight · (x − x̄)(x − x̄)ᵀ over rows, where x̄ is the task's weighted mean.

    Args:
        columns: The design matrix, of shape (column, row).
        weights: Row weights. Expected choice counts give the logit's Fisher information.
        layout: The assignment of rows to tasks.

    Returns:
        The scatter matrix, of shape (column, column).
    """
    return np.asarray(sum(x @ x.T for x in _iterate_contrasts(columns, weights, layout)))


def compute_within_task_sd(columns: Floats, weights: Floats, layout: TileLayout) -> Floats:
    """Compute each column's weighted root-mean-square deviation from its task means."""
    squares = sum(np.einsum("ij,ij->i", x, x) for x in _iterate_contrasts(columns, weights, layout))
    return np.sqrt(squares / weights.sum())


def _iterate_contrasts(columns: Floats, weights: Floats, layout: TileLayout) -> Iterator[Floats]:
    columns = np.ascontiguousarray(columns)
    chunk_count = min(len(layout.tiles), 1 + columns.size // _CHUNK_ELEMENT_COUNT)
    for tiles in np.array_split(layout.tiles, chunk_count):
        yield _compute_contrasts(columns, weights, tiles)


@compile_kernel
def _compute_contrasts(columns: Floats, weights: Floats, tiles: Ints) -> Floats:
    """Apply Welford's update: a task's `size` − 1 contrasts have its scatter as Gram matrix."""
    contrast_count = 0
    for tile in range(len(tiles)):
        contrast_count += (tiles[tile, 0] - 1) * tiles[tile, 1]
    out = np.empty((len(columns), contrast_count))
    weight_ratio, scale = np.empty((tiles[-1, 0], TILE_WIDTH)), np.empty((tiles[-1, 0], TILE_WIDTH))
    accumulator, offset = np.empty(TILE_WIDTH), 0
    for tile in range(len(tiles)):
        size, width, row, _, _ = tiles[tile]
        weight = weights[row : row + size * width].reshape(size, width)
        for t in range(width):
            accumulator[t] = weight[0, t]
        for j in range(1, size):
            for t in range(width):
                weight_ratio[j, t] = weight[j, t] / (accumulator[t] + weight[j, t] + 1e-300)
                scale[j, t] = np.sqrt(accumulator[t] * weight_ratio[j, t])
                accumulator[t] += weight[j, t]
        for column in range(len(columns)):
            x = columns[column, row : row + size * width].reshape(size, width)
            contrast = out[column, offset : offset + (size - 1) * width].reshape(size - 1, width)
            for t in range(width):
                accumulator[t] = x[0, t]
            for j in range(1, size):
                for t in range(width):
                    deviation = x[j, t] - accumulator[t]
                    contrast[j - 1, t] = scale[j, t] * deviation
                    accumulator[t] += weight_ratio[j, t] * deviation
        offset += (size - 1) * width
    return out
