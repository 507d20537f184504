"""Solve many small positive definite systems. The batch is the last axis, so loops vectorize."""

from bayes_gpua.arrays import Floats
from bayes_gpua.kernels.kernel import compile_subroutine


@compile_subroutine
def factorize_batch(entries: Floats, lower: Floats, inverse_pivot: Floats, scaled: Floats) -> None:
    """Factorize each matrix as LDLᵀ.

    Args:
        entries: The entries below the diagonal, packed by rows. Shape: (pair, batch).
        lower: Receives those of L.
        inverse_pivot: Holds the diagonal, and receives 1 / D. Shape: (size, batch).
        scaled: A buffer of that shape, for a row of LD.
    """
    size, width = inverse_pivot.shape
    for j in range(size):
        first_pair = j * (j - 1) // 2
        for k in range(j):
            for t in range(width):
                scaled[k, t] = entries[first_pair + k, t]
            for i in range(k):
                pair = k * (k - 1) // 2 + i
                for t in range(width):
                    scaled[k, t] -= scaled[i, t] * lower[pair, t]
            for t in range(width):
                lower[first_pair + k, t] = scaled[k, t] * inverse_pivot[k, t]
            for t in range(width):
                inverse_pivot[j, t] -= scaled[k, t] * lower[first_pair + k, t]
        for t in range(width):
            inverse_pivot[j, t] = 1 / inverse_pivot[j, t]


@compile_subroutine
def solve_batch(lower: Floats, inverse_pivot: Floats, right_hand_side: Floats, out: Floats) -> None:
    """Solve LDLᵀ `out` = `right_hand_side` for each matrix."""
    size, width = out.shape
    for j in range(size):
        for t in range(width):
            out[j, t] = right_hand_side[j, t]
        for k in range(j):
            pair = j * (j - 1) // 2 + k
            for t in range(width):
                out[j, t] -= lower[pair, t] * out[k, t]
    for j in range(size - 1, -1, -1):
        for t in range(width):
            out[j, t] *= inverse_pivot[j, t]
        for k in range(j + 1, size):
            pair = k * (k - 1) // 2 + j
            for t in range(width):
                out[j, t] -= lower[pair, t] * out[k, t]
