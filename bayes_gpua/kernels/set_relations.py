"""Each option's dominance, rank and position relative to the other options of its task."""

import numpy as np

from bayes_gpua.arrays import Floats, Ints
from bayes_gpua.kernels.elementary import exp
from bayes_gpua.kernels.kernel import compile_kernel
from bayes_gpua.kernels.layout import TILE_WIDTH

RELATION_LABELS = ("dominates", "dominated", "middle", "range", "rank", "advantage", "isolation")
_DOMINATES, _DOMINATED, _MIDDLE, _RANGE, _RANK, _ADVANTAGE, _ISOLATION = range(7)
# A difference below this many within-task standard deviations is nearly a tie. It keeps every
# column continuous, as elasticities and willingness to pay require.
_TIE_WIDTH = 0.05


@compile_kernel
def compute_relation_columns(
    scores: Floats, evidence: Floats, inside_mask: Floats, tiles: Ints
) -> Floats:
    """Compute the columns of `RELATION_LABELS`. The outside option takes no part, and gets 0.

    Args:
        scores: The attributes, oriented so that more is better, of shape (attribute, row).
        evidence: Each attribute's certainty and importance, of shape (2, attribute, task).
        inside_mask: 0 for the outside option and otherwise 1, of shape (row,).
        tiles: `TileLayout.tiles`.

    Returns:
        The columns, of shape (relation, row).
    """
    out = np.zeros((len(RELATION_LABELS), len(inside_mask)))
    for tile in range(len(tiles)):
        size, width, row, task, _ = tiles[tile]
        rows = slice(row, row + size * width)
        x = scores[:, rows].copy().reshape(len(scores), size, width)
        weights = evidence[:, :, task : task + width].copy()
        mask = inside_mask[rows].reshape(size, width)
        sums = np.zeros((len(out), size, width))
        _add_range_relations(x, weights[1], mask, sums)
        _add_pair_relations(x, weights[0], weights[1], mask, sums)
        for t in range(width):
            other_count = max(mask[:, t].sum() - 1, 1.0)
            for label in range(len(out)):
                divisor = 1.0 if label in (_DOMINATED, _MIDDLE, _RANGE) else other_count
                for j in range(size):
                    out[label, row + j * width + t] = sums[label, j, t] * mask[j, t] / divisor
    return out


@compile_kernel
def _add_range_relations(x: Floats, importance: Floats, mask: Floats, sums: Floats) -> None:
    """Average each option's position in its task's range over the attributes, for one tile."""
    count, size, width = x.shape
    for attribute in range(count):
        for t in range(width):
            lowest, highest = 1e100, -1e100
            for j in range(size):
                if mask[j, t]:
                    lowest = min(lowest, x[attribute, j, t])
                    highest = max(highest, x[attribute, j, t])
            scale = 1 / np.sqrt((highest - lowest) ** 2 + _TIE_WIDTH**2)
            for j in range(size):
                offset = (2 * x[attribute, j, t] - lowest - highest) * scale
                sums[_MIDDLE, j, t] += (1 - offset**2) / count
                sums[_RANGE, j, t] += importance[attribute, t] * offset / (2 * count)


@compile_kernel
def _add_pair_relations(
    x: Floats, certainty: Floats, importance: Floats, mask: Floats, sums: Floats
) -> None:
    """Sum each option's comparisons with the other options, for one tile."""
    count, size, width = x.shape
    # One buffer with constant strides, so that the compiler can exclude aliasing and vectorize.
    pair = np.empty(5 * TILE_WIDTH)
    rank, advantage, square, wins, loses = (
        0,
        TILE_WIDTH,
        2 * TILE_WIDTH,
        3 * TILE_WIDTH,
        4 * TILE_WIDTH,
    )
    for j in range(size):
        for k in range(j):
            for offset in (rank, advantage, square, wins, loses):
                pair[offset : offset + width] = offset >= wins
            for a in range(count):
                for t in range(width):
                    difference = x[a, j, t] - x[a, k, t]
                    sign = _compute_tanh(difference * (1 / _TIE_WIDTH))
                    pair[rank + t] += importance[a, t] * sign
                    pair[advantage + t] += importance[a, t] * _compute_tanh(difference)
                    pair[square + t] += difference**2
                    # The probability that the attribute does not count against the option.
                    lead = certainty[a, t] * sign * abs(sign)
                    pair[wins + t] *= 1 - (sign**2 - lead) / 2
                    pair[loses + t] *= 1 - (sign**2 + lead) / 2
            for t in range(width):
                if not (mask[j, t] and mask[k, t]):
                    continue
                # On a single attribute, dominance would only repeat the rank.
                is_distinct = _compute_tanh(pair[square + t] / _TIE_WIDTH**2) * (count > 1)
                isolation = 1 - exp(-np.sqrt(pair[square + t] / (3 * count)))
                for own, other, sign, dominance in ((j, k, 1.0, wins), (k, j, -1.0, loses)):
                    probability = is_distinct * pair[dominance + t]
                    sums[_DOMINATES, own, t] += probability
                    sums[_DOMINATED, other, t] += (1 - sums[_DOMINATED, other, t]) * probability
                    sums[_RANK, own, t] += sign * pair[rank + t] / count
                    sums[_ADVANTAGE, own, t] += sign * pair[advantage + t] / count
                    sums[_ISOLATION, own, t] += isolation


@compile_kernel(forceinline=True)
def _compute_tanh(x: float) -> float:
    decay = exp(-2 * abs(x))
    return np.copysign((1 - decay) / (1 + decay), x)
