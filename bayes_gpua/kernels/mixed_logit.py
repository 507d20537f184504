"""A new individual's choice probabilities, where utility is affine in their tastes.

Loops run over the integration nodes, so one task's utilities stay in the CPU cache.
"""

import numpy as np

from bayes_gpua.arrays import Floats, Ints
from bayes_gpua.kernels.elementary import exp, log
from bayes_gpua.kernels.kernel import compile_kernel, compile_subroutine


@compile_kernel
def average_probabilities(
    parts: Floats, nest_scale: float, nodes: Floats, masks: Floats, tiles: Ints
) -> Floats:
    """Average each row's probability over equally weighted nodes.

    Args:
        parts: The utilities at each unit vector of tastes and at 0, of shape (taste + 1, row). If
            a nest's inclusive value has utilities of its own, they follow on the row axis.
        nest_scale: The factor on the inclusive value.
        nodes: Shape (taste, node).
        masks: Shape (2, row). The first marks the choosable rows of the softmax, and the second
            an outside option that competes with their nest.
        tiles: `TileLayout.tiles`.

    Returns:
        Probabilities of shape (row,).
    """
    row_count, node_count = masks.shape[1], nodes.shape[1]
    out, inclusive_offset = np.zeros(row_count), parts.shape[1] - row_count
    u, rows = np.empty((tiles[-1, 0], node_count)), np.empty(tiles[-1, 0], np.int64)
    maximum, total = np.empty(node_count), np.empty(node_count)
    share, outside = np.empty(node_count), np.empty(node_count)
    for tile in range(len(tiles)):
        size, width, first_row, _, _ = tiles[tile]
        for task in range(width):
            count, outside_row = 0, -1
            for row in range(first_row + task, first_row + size * width, width):
                if masks[0, row]:
                    rows[count], count = row, count + 1
                elif masks[1, row]:
                    outside_row = row
            offset = inclusive_offset * (outside_row >= 0)
            _fill_exponentials(parts, nodes, rows[:count], offset, u, maximum, total)
            share.fill(1)
            if outside_row >= 0:
                _fill_utility(parts, nodes, outside_row, outside)
                outside_total = 0.0 if count else node_count
                for n in range(node_count if count else 0):
                    odds = nest_scale * (maximum[n] + log(total[n])) - outside[n]
                    ratio = exp(-abs(odds))
                    share[n] = (1.0 if odds > 0 else ratio) / (1 + ratio)
                    outside_total += (ratio if odds > 0 else 1.0) / (1 + ratio)
                out[outside_row] = outside_total / node_count
            if offset:
                _fill_exponentials(parts, nodes, rows[:count], 0 * offset, u, maximum, total)
            for n in range(node_count):
                share[n] /= total[n]
            for j in range(count):
                probability = 0.0
                for n in range(node_count):
                    probability += share[n] * u[j, n]
                out[rows[j]] = probability / node_count
    return out


@compile_subroutine
def _fill_utility(parts: Floats, nodes: Floats, row: int, out: Floats) -> None:
    intercept = parts[len(nodes), row]
    out.fill(intercept)
    for k in range(len(nodes)):
        slope = parts[k, row] - intercept
        if slope != 0:
            for n in range(len(out)):
                out[n] += slope * nodes[k, n]


@compile_subroutine
def _fill_exponentials(
    parts: Floats, nodes: Floats, rows: Ints, offset: int, u: Floats, maximum: Floats, total: Floats
) -> None:
    """Fill `u` with exp(utility − `maximum`) for `rows` + `offset`, and `total` with their sum."""
    maximum.fill(-np.inf)
    total.fill(0)
    for j in range(len(rows)):
        _fill_utility(parts, nodes, rows[j] + offset, u[j])
        for n in range(len(total)):
            maximum[n] = max(maximum[n], u[j, n])
    for j in range(len(rows)):
        for n in range(len(total)):
            u[j, n] = exp(u[j, n] - maximum[n])
            total[n] += u[j, n]
