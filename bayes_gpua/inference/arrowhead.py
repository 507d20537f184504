"""Whitening for a hierarchical posterior, whose precision is a block arrowhead matrix.

Each group's latent values are standardized by their conditional mean and covariance given the
shared parameters. That centers the groups with informative data and leaves the others
non-centered, so the sampler's target is close to a standard normal.
"""

from typing import NamedTuple

import numpy as np

from bayes_gpua.arrays import DensityFunction, Floats, Ints
from bayes_gpua.kernels.elementary import exp
from bayes_gpua.kernels.kernel import compile_kernel


class ArrowheadPreconditioner(NamedTuple):
    """A map from whitened coordinates to the shared parameters and then each group's latent values.

    A group's covariance factor is upper triangular, and is packed by rows with the logarithm of
    its diagonal. The large arrays are float32, since reading them is most of the cost. The
    Jacobian determinant is that of the rounded map, so the rounding does not bias the posterior.

    Attributes:
        origin: The image of zero.
        shared_factor: The shared parameters' covariance factor, of shape (shared, shared).
        mean_jacobian: Of the latent values in the whitened shared coordinates.
        factors: The packed factors at `origin`, of shape (entry, group).
        scale_indices: The shared parameters that `factors` depend on.
        factor_jacobian: Of `factors` in those parameters, of shape (scale, entry × group).
    """

    origin: Floats
    shared_factor: Floats
    mean_jacobian: np.ndarray
    factors: np.ndarray
    scale_indices: Ints
    factor_jacobian: np.ndarray

    @classmethod
    def from_factors(
        cls,
        origin: Floats,
        shared_factor: Floats,
        mean_jacobian: Floats,
        factors: Floats,
        factor_derivatives: dict[int, Floats],
    ) -> ArrowheadPreconditioner:
        """Pack `mean_jacobian` (group, latent, shared), and the others (group, latent, latent)."""
        rows, columns = np.triu_indices(factors.shape[1])
        entries, is_diagonal = factors[:, rows, columns].T, rows == columns
        jacobian = np.zeros((len(factor_derivatives), *entries.shape), dtype=np.float32)
        for packed, derivative in zip(jacobian, factor_derivatives.values(), strict=True):
            packed[:] = derivative[:, rows, columns].T / np.where(is_diagonal[:, None], entries, 1)
        entries[is_diagonal] = np.log(entries[is_diagonal])
        return cls(
            origin,
            np.ascontiguousarray(shared_factor),
            np.ascontiguousarray(mean_jacobian.reshape(-1, len(shared_factor)).T, dtype=np.float32),
            np.ascontiguousarray(entries, dtype=np.float32),
            np.array(list(factor_derivatives), dtype=np.int64),
            jacobian.reshape(len(jacobian), entries.size),
        )

    def __call__(self, whitened: Floats) -> Floats:
        return _transform_point(self, whitened)[0]

    def transform_density(self, density: DensityFunction) -> DensityFunction:
        """Return the same distribution as a density of the whitened coordinates."""

        def evaluate_density(whitened: Floats) -> tuple[float, Floats]:
            point, factors, log_determinant = _transform_point(self, whitened)
            value, gradient = density(point)
            return value + log_determinant, _transform_gradient(self, whitened, factors, gradient)

        return evaluate_density


@compile_kernel
def _transform_point(
    preconditioner: ArrowheadPreconditioner, whitened: Floats
) -> tuple[Floats, np.ndarray, float]:
    origin, shared_factor, mean_jacobian, base_factors, scale_indices, jacobian = preconditioner
    shared_count, group_count = len(shared_factor), base_factors.shape[1]
    size = mean_jacobian.shape[1] // group_count
    point, row = np.empty(len(origin)), np.empty(group_count)
    change = shared_factor @ whitened[:shared_count]
    point[:shared_count] = origin[:shared_count] + change
    shift = whitened[:shared_count].astype(np.float32) @ mean_jacobian
    factors = (change[scale_indices].astype(np.float32) @ jacobian).reshape(-1, group_count)
    center, latent = origin[shared_count:], point[shared_count:]
    standard, entry, log_determinant = whitened[shared_count:].reshape(size, group_count), 0, 0.0
    for i in range(size):
        factor, base = factors[entry], base_factors[entry]
        for group in range(group_count):
            log_diagonal = np.float64(factor[group] + base[group])
            log_determinant += log_diagonal
            factor[group] = exp(log_diagonal)
            row[group] = factor[group] * standard[i, group]
        for j in range(1, size - i):
            factor, base, column = factors[entry + j], base_factors[entry + j], standard[i + j]
            for group in range(group_count):
                factor[group] += base[group]
                row[group] += factor[group] * column[group]
        entry += size - i
        for group in range(group_count):
            latent[group * size + i] = row[group]
    for i in range(len(latent)):
        latent[i] += center[i] + shift[i]
    return point, factors, log_determinant


@compile_kernel
def _transform_gradient(
    preconditioner: ArrowheadPreconditioner, whitened: Floats, factors: np.ndarray, gradient: Floats
) -> Floats:
    """Backpropagate `gradient`, and add that of the log determinant. `d_x` is the gradient in x."""
    _, shared_factor, mean_jacobian, _, scale_indices, factor_jacobian = preconditioner
    shared_count, group_count = len(shared_factor), factors.shape[1]
    size = mean_jacobian.shape[1] // group_count
    out, d_factors, d_row = np.zeros(len(gradient)), np.empty_like(factors), np.empty(group_count)
    d_shared, d_latent = gradient[:shared_count].copy(), gradient[shared_count:]
    standard = whitened[shared_count:].reshape(size, group_count)
    d_standard, entry = out[shared_count:].reshape(size, group_count), 0
    for i in range(size):
        for group in range(group_count):
            d_row[group] = d_latent[group * size + i]
        for j in range(size - i):
            factor, d_factor = factors[entry + j], d_factors[entry + j]
            column, d_column = standard[i + j], d_standard[i + j]
            for group in range(group_count):
                d_column[group] += factor[group] * d_row[group]
                d_factor[group] = column[group] * d_row[group]
        for group in range(group_count):
            d_factors[entry, group] = d_factors[entry, group] * factors[entry, group] + 1
        entry += size - i
    d_shared[scale_indices] += factor_jacobian @ d_factors.ravel()
    out[:shared_count] = d_shared @ shared_factor + mean_jacobian @ d_latent.astype(np.float32)
    return out
