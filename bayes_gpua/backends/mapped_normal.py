"""A PyMC random variable that is any function of a normal vector, sampled in whitened coordinates.

A sampler's value variable determines the normal vector, so sampling never inverts the function.
Only a density at a given value does, as for `pm.observe` and `pm.stats.compute_log_prior`.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt
from pymc.distributions.distribution import SymbolicRandomVariable, _support_point
from pymc.distributions.transforms import Transform
from pymc.logprob.abstract import _logprob
from pymc.logprob.transform_value import TransformedValue
from pymc.pytensorf import constant_fold
from pytensor.graph import Apply, Op
from scipy.optimize import least_squares

from bayes_gpua.arrays import Floats, Tensor

_FINITE_DIFFERENCE_STEP = 1e-5
_RANK_TOLERANCE = 1e-7
_SUPPORT_TOLERANCE = 1e-4


@dataclass(frozen=True, eq=False)
class CoordinateMap:
    """A map from coordinates to a parameter's entries. It need be neither one-to-one nor onto.

    Attributes:
        function: Maps (batch, coordinate) to (batch, entry), on arrays or PyTensor variables.
        center: Typical coordinates.
        units: A typical change in each coordinate.
        is_linear: Whether `function` is affine.
        log_jacobian: Maps (1, coordinate) to log |d entries / d coordinates|. With it,
            `pm.find_MAP` finds the mode in the entries, and otherwise that in the coordinates.
        distribution_name: The family of the entries' distribution, if it has a name.
    """

    function: Callable[[Tensor], Tensor]
    center: Floats
    units: Floats
    is_linear: bool
    log_jacobian: Callable[[Tensor], Tensor] | None = None
    distribution_name: str | None = None

    def compute_jacobian(self, coordinates: Floats) -> Floats:
        """Differentiate in the coordinates divided by `units`. Shape: (entry, coordinate)."""
        step = 1.0 if self.is_linear else _FINITE_DIFFERENCE_STEP
        upper, lower = (self.function(coordinates + x * np.diag(self.units)) for x in (step, -step))
        return (upper - lower).T / (2 * step)

    @cached_property
    def entry_units(self) -> Floats:
        norms = np.linalg.norm(self.compute_jacobian(self.center), axis=1)
        return np.where(norms > 0, norms, 1)

    @cached_property
    def axes(self) -> Floats:
        """An orthonormal basis, of shape (coordinate, axis), of the changes that have an effect."""
        jacobian = self.compute_jacobian(self.center) / self.entry_units[:, None]
        singular_values, axes = np.linalg.svd(jacobian, full_matrices=False)[1:]
        rank = int((singular_values > _RANK_TOLERANCE).sum())
        return np.eye(rank) if rank == len(self.center) else axes[:rank].T

    def find_coordinates(self, entries: Tensor) -> Tensor:
        """Invert `function` on (batch, entry), moving from `center` along `axes` only."""
        directions, axis_count = self.axes.T * self.units, self.axes.shape[1]
        if self.is_linear or not axis_count:
            jacobian = self.compute_jacobian(self.center) @ self.axes / self.entry_units[:, None]
            residuals = (entries - self.function(self.center[None])) / self.entry_units
            return self.center + residuals @ (np.linalg.pinv(jacobian).T @ directions)

        def compute_residuals(steps: Floats, target: Floats) -> Floats:
            image = self.function((self.center + steps @ directions)[None])[0]
            return (image - target) / self.entry_units

        start = np.zeros(axis_count)
        steps = [least_squares(compute_residuals, start, args=(x,), gtol=1e-14).x for x in entries]
        return self.center + np.array(steps) @ directions

    def compute_log_volume(self, coordinates: Floats) -> float:
        """Compute the log of the factor by which `function` expands a volume along `axes`."""
        triangle = np.linalg.qr(self.compute_jacobian(coordinates) @ self.axes, mode="r")
        return float(np.log(np.abs(triangle.diagonal())).sum())


class _NumericalInverse(Op):
    """The coordinates and the log volume factor at a value: infinite outside the support."""

    __props__ = ("mapping",)

    def __init__(self, mapping: CoordinateMap) -> None:
        self.mapping = mapping

    def make_node(self, entries: Tensor) -> Apply:
        return Apply(self, [entries], [pt.dvector(shape=self.mapping.center.shape), pt.dscalar()])

    def perform(self, node: Apply, inputs: list[Floats], storage: list[list[Any]]) -> None:
        mapping, (entries,) = self.mapping, inputs
        storage[0][0] = coordinates = mapping.find_coordinates(entries[None])[0]
        tolerance = _SUPPORT_TOLERANCE * (mapping.entry_units + np.abs(entries))
        is_in_support = (np.abs(mapping.function(coordinates[None]) - entries) < tolerance).all()
        log_volume = mapping.compute_log_volume(coordinates) if is_in_support else np.inf
        storage[1][0] = np.array(log_volume)


class MappedNormalRV(SymbolicRandomVariable):
    """`factor * mapping.function(x) + shift`, with x ~ Normal(mean, sd).

    `whitening` acts on x · scale.
    """

    default_output = 1

    def __init__(
        self, mapping: CoordinateMap, whitening: Transform, shape: tuple[int, ...], *inputs: Tensor
    ) -> None:
        self.mapping, self.whitening, self.shape = mapping, whitening, shape
        self.dtype = pytensor.config.floatX
        name = mapping.distribution_name or ("Normal" if mapping.is_linear else "TransformedNormal")
        self._print_name = (name, rf"\operatorname{{{name}}}")
        rng, mean, sd, _, factor, shift = inner_inputs = [x.type() for x in inputs]
        next_rng, noise = pt.random.normal(size=len(mapping.center), rng=rng, return_next_rng=True)
        outputs = [next_rng, self.compute_value(mean + sd * noise, factor, shift)]
        super().__init__(inner_inputs, outputs, ndim_supp=len(shape), name=name)

    def compute_value(self, coordinates: Tensor, factor: Tensor, shift: Tensor) -> Tensor:
        entries = factor * self.mapping.function(coordinates[None])[0] + shift
        return _reshape_vector(entries, self.shape).astype(self.dtype)

    def invert_value(self, value: Tensor, factor: Tensor, shift: Tensor) -> tuple[Tensor, Tensor]:
        """Return the coordinates of `value`, and the log volume factor there."""
        mapping, entries = self.mapping, (value.ravel() - shift) / factor
        if mapping.is_linear or not mapping.axes.size:
            log_volume = mapping.compute_log_volume(mapping.center)
            return mapping.find_coordinates(entries[None])[0], log_volume
        return _NumericalInverse(mapping)(entries)

    def dist_params(self, node: Apply) -> list[Tensor]:
        """Return what PyMC prints: the entries' mean and sd or, if nonlinear, the coordinates'."""
        mapping, (_, mean, sd, _, _, shift) = self.mapping, node.inputs
        if mapping.distribution_name:
            return []
        if mapping.is_linear:
            loadings = mapping.compute_jacobian(mapping.center) / mapping.units
            mean = mapping.function(mean[None])[0] + shift
            sd = pt.sqrt(sd**2 @ loadings.T**2)
        folded = constant_fold([mean, sd], raise_not_constant=False)
        is_scalar = [isinstance(x, np.ndarray) and not np.ptp(x) for x in folded]
        return [
            pt.as_tensor(x[0] if flag else x) for x, flag in zip(folded, is_scalar, strict=True)
        ]


class _WhitenedCoordinates(Transform):
    """The whitening's Jacobian is part of the log density, so that `pm.find_MAP` includes it.

    The mode in the coefficients themselves would have every learned prior scale near zero.
    """

    name = "whitened"

    def __init__(self, op: MappedNormalRV) -> None:
        self.op, self.ndim_supp = op, len(op.shape)
        size = len(op.mapping.center)
        self.shape = (size,) if op.shape or size > 1 else ()

    def backward(self, value: Tensor, *inputs: Tensor) -> Tensor:
        _, mean, sd, scale, factor, shift = inputs
        point = self.op.whitening.backward(value.ravel(), mean * scale, sd * scale)
        return self.op.compute_value(point / scale, factor, shift)

    def forward(self, value: Tensor, *inputs: Tensor) -> Tensor:
        _, mean, sd, scale, factor, shift = inputs
        point = self.op.invert_value(value, factor, shift)[0] * scale
        whitened = self.op.whitening.forward(point, mean * scale, sd * scale)
        return _reshape_vector(whitened, self.shape).astype(self.op.dtype)

    def log_jac_det(self, value: Tensor, *inputs: Tensor) -> Tensor:
        if self.op.mapping.log_jacobian is None:
            return pt.zeros(())
        _, mean, sd, scale, _, _ = inputs
        point = self.op.whitening.backward(value.ravel(), mean * scale, sd * scale)
        return self.op.mapping.log_jacobian((point / scale)[None])


def _reshape_vector(vector: Tensor, shape: tuple[int, ...]) -> Tensor:
    return pt.specify_shape(vector.reshape(shape), shape) if shape else vector[0]


@_logprob.register(MappedNormalRV)
def _compute_log_density(
    op: MappedNormalRV, values: list[Tensor], *inputs: Tensor, **_: Any
) -> Any:
    (value,), mapping = values, op.mapping
    _rng, mean, sd, scale, factor, shift = inputs
    if value.owner and isinstance(value.owner.op, TransformedValue):
        whitened, moments = value.owner.inputs[1].ravel(), (mean * scale, sd * scale)
        log_prior = pm.logp(pm.Normal.dist(*moments), op.whitening.backward(whitened, *moments))
        log_density = log_prior.sum() + op.whitening.log_jac_det(whitened, *moments)
        return log_density - _WhitenedCoordinates(op).log_jac_det(whitened, *inputs)
    coordinates, log_volume = op.invert_value(value, factor, shift)
    log_volume = log_volume + pt.log(factor * pt.ones(value.size)).sum()
    deviations, sd, axes = (coordinates - mean) / mapping.units, sd / mapping.units, mapping.axes
    if axes.shape[1] == len(axes):
        return pm.logp(pm.Normal.dist(0, sd), deviations).sum() - log_volume
    if not axes.size:
        return pt.zeros(())
    marginal = pm.MvNormal.dist(np.zeros(axes.shape[1]), axes.T * sd**2 @ axes)
    return pm.logp(marginal, deviations @ axes) - log_volume


@_support_point.register(MappedNormalRV)
def _compute_support_point(op: MappedNormalRV, _: Tensor, *inputs: Tensor) -> Tensor:
    if op.mapping.is_linear:
        return _WhitenedCoordinates(op).backward(pt.zeros(len(op.mapping.center)), *inputs)
    return op.compute_value(pt.as_tensor(op.mapping.center), *inputs[-2:])


def declare_mapped_normal(
    name: str,
    mapping: CoordinateMap,
    whitening: Transform,
    dims: list[str],
    *,
    mean: Tensor = 0.0,
    sd: Tensor = 1.0,
    scale: Tensor = 1.0,
    factor: Tensor = 1.0,
    shift: Tensor = 0.0,
) -> Tensor:
    """Add a free `MappedNormalRV` to the current model, which must have the coordinates `dims`."""
    model, ones = pm.modelcontext(None), np.ones(len(mapping.center))
    vectors = [pt.specify_shape(pt.as_tensor(x * ones), ones.shape) for x in (mean, sd, scale)]
    inputs = [pt.random.shared_rng(seed=None), *vectors, *map(pt.as_tensor, (factor, shift))]
    op = MappedNormalRV(mapping, whitening, tuple(len(model.coords[x]) for x in dims), *inputs)
    transform = _WhitenedCoordinates(op)
    return model.register_rv(op(*inputs), name, dims=dims or None, default_transform=transform)
