"""Square roots of the tastes' covariance.

Any root L Q with Q orthogonal gives the same model, but not the same non-centered step. With the
Cholesky factor L, changing a correlation moves the later of its two tastes. The step is longest if
it moves the one that the choices determine least, so it uses the root that is lower triangular in
a *basis* ordered from the best determined direction to the worst.
"""

import numpy as np

from bayes_gpua.arrays import Floats
from bayes_gpua.kernels.kernel import compile_subroutine


@compile_subroutine
def invert_cholesky_factor(factor: Floats) -> tuple[Floats, float]:
    """Return the inverse Cholesky factor and log determinant of `factor @ factor.T`, or NaN."""
    size, covariance = len(factor), factor @ factor.T
    root, log_determinant = np.zeros((size, size)), 0.0
    for i in range(size):
        pivot = covariance[i, i]
        root[i, i] = 1.0
        for j in range(i):
            entry = 0.0
            for k in range(j + 1):
                entry += root[j, k] * covariance[i, k]
            pivot -= entry**2
            for k in range(j + 1):
                root[i, k] -= entry * root[j, k]
        log_determinant += np.log(pivot)
        scale = 1 / np.sqrt(pivot)
        for k in range(i + 1):
            root[i, k] *= scale
    return root, log_determinant


@compile_subroutine
def invert_covariance(factor: Floats) -> tuple[Floats, float]:
    root, log_determinant = invert_cholesky_factor(factor)
    return root.T @ root, log_determinant


@compile_subroutine
def compute_rotation(basis: Floats, matrix: Floats) -> tuple[Floats, Floats]:
    """Compute Q for the last columns L of a population `matrix`, so `basis` L Q is triangular.

    Returns:
        The identity with Q as its last block, and the inverse of (L Q)ᵀ.
    """
    size, first = len(matrix), matrix.shape[1] - len(matrix)
    factor = matrix[:, first:].copy()
    inverse = basis.T @ invert_cholesky_factor(basis @ factor)[0].T
    block, rotation = factor.T @ inverse, np.eye(matrix.shape[1])
    for i in range(size):
        for j in range(size):
            rotation[first + i, first + j] = block[i, j]
    return rotation, inverse


@compile_subroutine
def backpropagate_rotation(
    rotated: Floats, rotation: Floats, inverse: Floats, d_rotated: Floats
) -> Floats:
    """Convert a gradient in `rotated`, which is `matrix @ rotation`, to one in `matrix`."""
    size, first = len(rotated), rotated.shape[1] - len(rotated)
    products, skew = rotated.T @ d_rotated, np.zeros(rotated.shape)
    for i in range(size):
        for j in range(first + i + 1, first + size):
            skew[i, j] = products[j, first + i] - products[first + i, j]
    return (d_rotated + inverse @ skew) @ rotation.T
