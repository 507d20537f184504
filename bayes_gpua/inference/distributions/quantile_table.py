"""Any univariate density, as a table of the quantile at each standard normal z-score.

The table is computed from the log density alone, since many distributions have no closed-form or
differentiable quantile function.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np
from scipy.special import exprel, ndtri_exp

from bayes_gpua.arrays import Floats, Tensor, concatenate_ranges
from bayes_gpua.errors import ModelError
from bayes_gpua.inference.priors import Prior, compute_normal_log_density
from bayes_gpua.io.stored_types import register_stored_type
from bayes_gpua.kernels.kernel import get_array_namespace

_OFFSETS = 10.0 ** np.arange(-300, 100.5, 0.5)
_MAX_Z_SCORE = 1000.0  # The data can overrule a narrow prior by hundreds of standard deviations.
_Z_SCORE_STEP = 0.01  # Between knots, on the scale arcsinh(z / 3).
_LOG_DENSITY_STEP = 0.1
_MIN_LOG_MASS = np.log(1e-12)  # An interval with less is not refined for its log density.
_MAX_REFINEMENTS = 40
_MAX_PARTS = 8
_QUADRATURE_PARTS = 16
_MASS_TOLERANCE = 0.01


@register_stored_type("QuantileTable")
@dataclass(frozen=True, eq=False, repr=False)
class QuantileTable(Prior):
    """The `quantiles` and `log_densities` of the distribution `name`, at increasing `z_scores`."""

    name: str
    z_scores: Floats
    quantiles: Floats
    log_densities: Floats

    @classmethod
    def from_log_density(
        cls, name: str, log_density: Callable[[Floats], Floats], interior_point: float
    ) -> Self:
        """Tabulate a normalized density. `interior_point` is any value near its bulk."""

        def evaluate_density(x: Floats) -> Floats:
            return np.nan_to_num(log_density(x), nan=-np.inf, posinf=-np.inf, neginf=-np.inf)

        # Geometric knots find the support at any scale, and resolve a kink at either center.
        knots = np.unique(np.add.outer([0, interior_point], np.r_[0, _OFFSETS, -_OFFSETS]))
        with np.errstate(all="ignore"):
            for _ in range(_MAX_REFINEMENTS):
                values = evaluate_density(knots)
                lengths = _measure_intervals(values, _integrate_intervals(knots, values))
                parts = np.clip(np.ceil(lengths), 1, _MAX_PARTS).astype(int)
                previous, knots = knots, np.unique(_subdivide_intervals(knots, parts))
                if len(knots) == len(previous):
                    break
            nodes = _subdivide_intervals(knots, np.full(len(knots) - 1, _QUADRATURE_PARTS))
            values = evaluate_density(nodes)
            log_masses = _integrate_intervals(nodes, values).reshape(-1, _QUADRATURE_PARTS)
            log_masses = np.logaddexp.reduce(log_masses, axis=1)
            values, z_scores = values[::_QUADRATURE_PARTS], _compute_z_scores(log_masses)
            is_kept = (np.abs(z_scores) < _MAX_Z_SCORE) & np.isfinite(values)
            is_kept[1:] &= _measure_intervals(values, log_masses) > 1e-4
            is_kept[1:] &= np.diff(z_scores) > 1e-13
            mass = np.exp(np.logaddexp.reduce(log_masses))
        if not abs(mass - 1) < _MASS_TOLERANCE:
            raise ModelError(
                f"its density integrates to {mass:.3g} in double precision. Use a distribution "
                "with no point mass, and less extreme parameters."
            )
        return cls(name, z_scores[is_kept], knots[is_kept], values[is_kept] - np.log(mass))

    def transform_standard_normal(self, z: Tensor) -> Tensor:
        return self._splines[0](z)

    def compute_log_density(self, value: Tensor) -> Tensor:
        return self._splines[2](self._splines[1](value))

    @cached_property
    def _splines(self) -> list[_HermiteSpline]:
        """The quantile of a z-score, its inverse, and the log density at a z-score."""
        z, log_p = self.z_scores, self.log_densities
        slopes = np.exp(np.clip(compute_normal_log_density(z) - log_p, -700, 700))
        return [
            _HermiteSpline(z, self.quantiles, slopes, is_monotone=True),
            _HermiteSpline(self.quantiles, z, 1 / slopes, is_monotone=True),
            _HermiteSpline(z, log_p, np.gradient(log_p, z), is_monotone=False),
        ]

    def __repr__(self) -> str:
        lower, median, upper = self.transform_standard_normal(np.array([-1.96, 0, 1.96]))
        median = round(median / (upper - lower), 5) * (upper - lower) + 0.0
        return f"<{self.name}: median {median:.3g}, 95% from {lower:.3g} to {upper:.3g}>"


class _HermiteSpline:
    """A cubic Hermite spline, constant beyond its knots. Unlike SciPy's, it also builds graphs."""

    def __init__(self, knots: Floats, values: Floats, slopes: Floats, *, is_monotone: bool) -> None:
        widths, rises = np.diff(knots), np.diff(values)
        tangents = widths * [slopes[:-1], slopes[1:]]
        if is_monotone:  # The condition of Fritsch and Carlson.
            tangents = np.minimum(tangents, 3 * rises)
        self.knots = knots
        self.coefficients = [knots[:-1], widths, values[:-1], rises, *(tangents - rises)]

    def __call__(self, x: Tensor) -> Tensor:
        xp = get_array_namespace(x)
        x = xp.clip(x, self.knots[0], self.knots[-1])
        if xp is np:
            index = self.knots[1:-1].searchsorted(x)
        else:  # PyTensor's search takes neither a scalar nor a gradient.
            from pytensor.gradient import disconnected_grad

            index = xp.searchsorted(self.knots[1:-1], disconnected_grad(x).ravel())
            index = xp.specify_shape(index.reshape(x.shape), x.type.shape) if x.ndim else index[0]
        knot, width, value, rise, left, right = (xp.take(c, index) for c in self.coefficients)
        f = (x - knot) / width
        return value + f * (rise + (1 - f) * ((1 - f) * left - f * right))


def _subdivide_intervals(knots: Floats, parts: np.ndarray) -> Floats:
    """Divide each interval between `knots` into its number of equal `parts`."""
    steps = concatenate_ranges(0 * parts, parts) * (np.diff(knots) / parts).repeat(parts)
    points = np.minimum(knots[:-1].repeat(parts) + steps, knots[1:].repeat(parts))  # Subnormals.
    return np.append(points, knots[-1])


def _integrate_intervals(knots: Floats, log_densities: Floats) -> Floats:
    """Compute each interval's log mass, with the log density linear in it."""
    # An interval that holds a bound of the support counts as inside, so that it is refined.
    decay = np.nan_to_num(np.abs(np.diff(log_densities)), posinf=0)
    highest = np.maximum(log_densities[:-1], log_densities[1:])
    return highest + np.log(np.diff(knots)) + np.log(exprel(-decay))


def _compute_z_scores(log_masses: Floats) -> Floats:
    """Compute each knot's z-score from its nearer tail, which keeps the precision."""
    below = np.logaddexp.accumulate(np.r_[-np.inf, log_masses])
    above = np.logaddexp.accumulate(np.r_[-np.inf, log_masses[::-1]])[::-1]
    return np.sign(above - below) * ndtri_exp(np.minimum(below, above) - below[-1])


def _measure_intervals(log_densities: Floats, log_masses: Floats) -> Floats:
    """Compute each interval's length, in multiples of the longest that interpolates accurately."""
    z_scores = np.clip(_compute_z_scores(log_masses), -_MAX_Z_SCORE, _MAX_Z_SCORE)
    changes = np.where(log_masses > _MIN_LOG_MASS, np.abs(np.diff(log_densities)), 0)
    lengths = np.diff(np.arcsinh(z_scores / 3)) / _Z_SCORE_STEP
    return np.nan_to_num(np.maximum(lengths, changes / _LOG_DENSITY_STEP))
