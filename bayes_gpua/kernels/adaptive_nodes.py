"""Importance sampling nodes around each person's posterior mode, under a N(0, I) prior."""

import numpy as np

from bayes_gpua.arrays import Floats
from bayes_gpua.kernels.elementary import exp32, log32
from bayes_gpua.kernels.kernel import compile_kernel, compile_subroutine

# The wide component's covariance is this mixture of the prior's and the normal approximation's.
_WIDE_PRIOR_SHARE, _WIDE_POSTERIOR_SHARE = 0.3, 1.5


@compile_subroutine
def factor_and_invert(matrix: Floats, factor: Floats, inverse: Floats) -> float:
    """Fill in the lower Cholesky factor and its inverse, and return the factor's log determinant.

    LAPACK's overhead exceeds the arithmetic for matrices this small.
    """
    log_determinant = 0.0
    for i in range(len(matrix)):
        for j in range(i + 1):
            total = matrix[i, j]
            for k in range(j):
                total -= factor[i, k] * factor[j, k]
            factor[j, i] = inverse[j, i] = 0
            factor[i, j] = total * inverse[j, j] if j < i else np.sqrt(max(total, 1e-12))
        inverse[i, i] = 1 / factor[i, i]
        log_determinant += np.log(factor[i, i])
        for j in range(i):
            total = 0.0
            for k in range(j, i):
                total -= factor[i, k] * inverse[k, j]
            inverse[i, j] = total * inverse[i, i]
    return log_determinant


@compile_kernel
def transform_nodes(
    modes: Floats, precisions: Floats, narrow: Floats, wide: Floats, signs: Floats
) -> tuple[Floats, Floats]:
    """Map standard normal nodes to a mixture of the normal approximation and a wider normal.

    Args:
        modes: Shape (person, taste).
        precisions: Shape (person, taste, taste).
        narrow: The first component's standard nodes, of shape (taste, node).
        wide: Those of the second.
        signs: Reflections of the standard nodes, of shape (person, component, taste).

    Returns:
        The float32 points, of shape (person, taste, node), and the log of the prior's density over
        the mixture's, of shape (person, node).
    """
    (person_count, size), split = modes.shape, narrow.shape[1]
    node_count = split + wide.shape[1]
    points = np.empty((person_count, size, node_count), np.float32)
    log_weights = np.empty((person_count, node_count))
    # The components' nodes are stacked block diagonally, so that one product maps both.
    standard = np.zeros((2 * size, node_count), np.float32)
    for k in range(size):
        for n in range(node_count):
            standard[k + size * (n >= split), n] = narrow[k, n] if n < split else wide[k, n - split]
    maps, whitening = np.empty((size, 2 * size), np.float32), np.empty((2 * size, size), np.float32)
    whitened, squares = np.empty_like(standard), np.empty((3, node_count), np.float32)
    factor, inverse, covariance = (
        np.empty((size, size)),
        np.empty((size, size)),
        np.empty((size, size)),
    )
    for person in range(person_count):
        log_narrow = np.log(split / node_count) + factor_and_invert(
            precisions[person], factor, inverse
        )
        for i in range(size):
            for j in range(size):
                maps[i, j], whitening[i, j] = inverse[j, i] * signs[person, 0, j], factor[j, i]
            for j in range(i + 1):
                total = 0.0
                for k in range(i, size):
                    total += inverse[k, i] * inverse[k, j]
                covariance[i, j] = _WIDE_POSTERIOR_SHARE * total + _WIDE_PRIOR_SHARE * (i == j)
        log_wide = np.log(1 - split / node_count) - factor_and_invert(covariance, factor, inverse)
        for i in range(size):
            for j in range(size):
                maps[i, size + j] = factor[i, j] * signs[person, 1, j]
                whitening[size + i, j] = inverse[i, j]
        offsets = np.dot(maps, standard, points[person])
        np.dot(whitening, offsets, whitened)
        squares.fill(0)
        for k in range(size):
            mode = np.float32(modes[person, k])
            for n in range(node_count):
                offsets[k, n] += mode
            for n in range(node_count):
                squares[0, n] += offsets[k, n] * offsets[k, n]
            for n in range(node_count):
                squares[1, n] += whitened[k, n] * whitened[k, n]
            for n in range(node_count):
                squares[2, n] += whitened[size + k, n] * whitened[size + k, n]
        for n in range(node_count):
            a, b = log_narrow - 0.5 * squares[1, n], log_wide - 0.5 * squares[2, n]
            log_mixture = max(a, b) + log32(np.float32(1) + exp32(np.float32(-abs(a - b))))
            log_weights[person, n] = -0.5 * squares[0, n] - log_mixture
    return points, log_weights
