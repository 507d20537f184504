"""Declare a `ParameterSpace` for NUTS, as two PyMC vectors whose values are whitened."""

from collections.abc import Sequence

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pymc.distributions.transforms import Transform
from scipy.linalg import block_diag

from bayes_gpua.arrays import Tensor
from bayes_gpua.backends import kernel_op  # noqa: F401  # Registers the op that wraps kernels.
from bayes_gpua.inference.evidence import ConditionalMode
from bayes_gpua.inference.newton import Mode
from bayes_gpua.inference.parameters import ParameterSpace, ParameterValues


def declare_point(space: ParameterSpace, best: ConditionalMode) -> tuple[ParameterValues, Tensor]:
    """Add the free variables, and return the hyperparameters and the scaled coefficients."""
    size = space.hyperparameter_count
    z_scores = pm.Normal("hyperparameters", shape=size) if size else None
    hyperparameters = space.compute_hyperparameters(z_scores)
    for item in space.free_hyperparameters:
        declare_deterministic(item.name, hyperparameters[item.name], item.labels)
    mean, sd = space.compute_prior_moments(hyperparameters)
    size, whitening = space.coefficient_count, build_whitening(space, best)
    return hyperparameters, pm.Normal("effects", mean, sd, shape=size, default_transform=whitening)


def build_whitening(space: ParameterSpace, best: ConditionalMode) -> Transform:
    """Build the transform of the scaled coefficients. Its last inputs are their mean and sd."""
    is_learned = any(callable(block.sd) or callable(block.mean) for block in space.blocks)
    return PartialNoncentering(space, best) if is_learned else FixedWhitening(best.mode)


def declare_deterministic(name: str, value: Tensor, labels: Sequence[str] | None) -> None:
    if labels is None:
        pm.Deterministic(name, value[0] if value.ndim else value)
    else:
        pm.modelcontext(None).add_coord(f"{name}_dim", labels)
        pm.Deterministic(name, value, dims=f"{name}_dim")


class FixedWhitening(Transform):
    """point = mode + covariance_factor · x, so that the posterior of x is near standard normal."""

    name = "whitened"
    ndim_supp = 1

    def __init__(self, mode: Mode) -> None:
        self.mode = mode

    def backward(self, value: Tensor, *inputs: Tensor) -> Tensor:
        return (self.mode.point + pt.dot(value, self.mode.covariance_factor.T)).astype(value.dtype)

    def forward(self, value: Tensor, *inputs: Tensor) -> Tensor:
        return pt.dot(value - self.mode.point, self.mode.precision_factor).astype(value.dtype)

    def log_jac_det(self, value: Tensor, *inputs: Tensor) -> Tensor:
        return pt.as_tensor(-np.log(self.mode.precision_factor.diagonal()).sum())


class PartialNoncentering(Transform):
    """Whitening that follows a prior whose mean or scale is learned.

    The mode gives the precision of the data along each principal axis of a block. Combined with
    the current prior, that centers the axes that the data determine and leaves the others
    non-centered, so neither kind forms a funnel.
    """

    name = "whitened"
    ndim_supp = 1

    def __init__(self, space: ParameterSpace, best: ConditionalMode) -> None:
        covariance = best.mode.covariance
        mean, sd = space.compute_prior_moments(best.hyperparameters)
        block_axes = [
            np.linalg.eigh(covariance[block, block])[1]
            if np.ptp(sd[block]) < 0.999 * sd[block].max()
            else np.eye(block.stop - block.start)
            for block in space.block_slices
        ]
        self.axes = block_diag(*block_axes)
        factor = self.axes.T @ best.mode.covariance_factor
        self.correlation_factor = factor / np.linalg.norm(factor, axis=1, keepdims=True)
        prior_precision = 1 / (sd**2 @ self.axes**2)
        # The natural parameters of the likelihood: its precision, and that times its mean.
        self.precision = np.maximum(1 / (factor**2).sum(axis=1) - prior_precision, 0)
        self.shift = (self.precision + prior_precision) * (best.mode.point @ self.axes)
        self.shift -= prior_precision * (mean @ self.axes)

    def _compute_moments(self, mean: Tensor, sd: Tensor) -> tuple[Tensor, Tensor]:
        prior_precision = 1 / pt.dot(sd**2, self.axes**2)
        variance = 1 / (self.precision + prior_precision)
        center = variance * (self.shift + prior_precision * pt.dot(mean, self.axes))
        return center, pt.sqrt(variance)

    def backward(self, value: Tensor, *inputs: Tensor) -> Tensor:
        center, scale = self._compute_moments(*inputs[-2:])
        point = pt.dot(center + scale * pt.dot(value, self.correlation_factor.T), self.axes.T)
        return point.astype(value.dtype)

    def forward(self, value: Tensor, *inputs: Tensor) -> Tensor:
        center, scale = self._compute_moments(*inputs[-2:])
        inverse = np.linalg.inv(self.correlation_factor)
        return pt.dot((pt.dot(value, self.axes) - center) / scale, inverse.T).astype(value.dtype)

    def log_jac_det(self, value: Tensor, *inputs: Tensor) -> Tensor:
        scale = self._compute_moments(*inputs[-2:])[1]
        return pt.log(scale).sum(axis=-1) + np.linalg.slogdet(self.correlation_factor)[1]
