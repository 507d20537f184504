"""Give coefficients any prior, while their coordinates in a point keep a normal one."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from scipy.optimize import brentq, minimize

from bayes_gpua.arrays import Bools, Floats, Ints, Tensor
from bayes_gpua.inference.evidence import ConditionalMode, LaplaceEvidence
from bayes_gpua.inference.parameters import (
    CoefficientBlock,
    HyperparameterDependent,
    ParameterSpace,
    ParameterValues,
    resolve_value,
)
from bayes_gpua.inference.priors import Prior, group_equal_priors
from bayes_gpua.kernels.finite_differences import estimate_derivative
from bayes_gpua.kernels.kernel import get_array_namespace

_MAX_START_Z_SCORE = 7.0
_CURVATURE_STEP = 1e-3


@dataclass(frozen=True, eq=False)
class PriorLink:
    """The `link` of a block in which some columns have a prior that is not normal.

    Such a column x has the prior Normal(mean, sd) and a column scale of 1. The link maps its
    z-score to the same quantile of the user's prior.

    Attributes:
        groups: Each distinct prior, with its columns.
        mean: For each column of the block; only those in `groups` are read.
        sd: Likewise. It makes a unit of x about a unit of utility at x = 0, where inference starts.
        units: For each column, the parameter divided by the link's output.
        default_link: The link of the other columns. None is the identity.
    """

    groups: Sequence[tuple[Prior, Ints]]
    mean: Floats
    sd: Floats
    units: Floats
    default_link: Callable[[Tensor], Tensor] | None = None

    @classmethod
    def from_priors(
        cls,
        priors: Mapping[int, Prior],
        units: Floats,
        scale_values: Callable[[Floats], Floats],
        default_link: Callable[[Tensor], Tensor] | None = None,
    ) -> Self:
        """Build the link.

        Args:
            priors: By column.
            units: As in the class.
            scale_values: Maps the link's output to scaled coefficients, of which 0 is plausible.
            default_link: As in the class.
        """
        groups, (mean, sd) = group_equal_priors(priors), np.outer([0.0, 1.0], np.ones(len(units)))
        standard = cls(groups, mean.copy(), sd.copy(), units, default_link)

        def differentiate_column(column: int, z: float) -> tuple[float, Floats]:
            axis = np.eye(1, len(units), column)
            lower, value, upper = scale_values(standard(np.c_[[z - 1e-5, z, z + 1e-5]] * axis))
            return value[column], (upper - lower) / 2e-5

        def compute_gradient(z: float, column: int) -> float:
            value, slopes = differentiate_column(column, z)
            return z + value * slopes[column]

        for column, prior in priors.items():
            # The median of a vague prior saturates the likelihood. Start at the mode of the prior
            # combined with a standard normal on the scaled coefficient.
            z, bounds = 0.0, (-_MAX_START_Z_SCORE, _MAX_START_Z_SCORE)
            if not prior.is_joint and np.prod([compute_gradient(x, column) for x in bounds]) < 0:
                z = brentq(compute_gradient, *bounds, args=(column,))
            sd[column] = max(np.linalg.norm(differentiate_column(column, z)[1]), 1)
            mean[column] = -z * sd[column]
        return cls(groups, mean, sd, units, default_link)

    @property
    def has_prior(self) -> Bools:
        """Whether each column is in `groups`."""
        return np.isin(np.arange(len(self.sd)), np.concatenate([x for _, x in self.groups]))

    def __call__(self, x: Tensor) -> Tensor:
        """Apply the link to `x`, of shape (batch, column)."""
        parts = [values / self.units[columns] for _, columns, values in self._transform_groups(x)]
        indices = [columns for _, columns in self.groups]
        if len(others := np.flatnonzero(~self.has_prior)):
            parts.append((x if self.default_link is None else self.default_link(x))[:, others])
        order = np.argsort(np.concatenate([*indices, others]))
        return get_array_namespace(x).concatenate(parts, axis=1)[:, order]

    def compute_log_jacobian(self, x: Tensor) -> Tensor:
        """Compute log |d parameters / dx| up to a constant, summed over the batch."""
        z_scores = ((x - self.mean) / self.sd)[:, np.flatnonzero(self.has_prior)]
        groups = self._transform_groups(x)
        log_prior = sum(prior.compute_log_density(values).sum() for prior, _, values in groups)
        return -0.5 * (z_scores**2).sum() - log_prior

    def compute_curvature_ratios(self, x: Floats) -> Floats:
        """Compute the second derivative over the first, for each column of the vector `x`."""
        steps = np.diag(self.has_prior).astype(float)
        first = estimate_derivative(self, x, steps, _CURVATURE_STEP)
        forward = estimate_derivative(self, x, steps, _CURVATURE_STEP, value=self(x[None]))
        second = 2 * (forward - first) / _CURVATURE_STEP
        return (first * second).sum(axis=1) / ((first**2).sum(axis=1) + 1e-300)

    def _transform_groups(self, x: Tensor) -> list[tuple[Prior, Ints, Tensor]]:
        z_scores = (x - self.mean) / self.sd
        return [(p, i, p.transform_standard_normal(z_scores[:, i])) for p, i in self.groups]


def attach_priors(
    block: CoefficientBlock,
    priors: Mapping[int, Prior],
    units: Floats | float = 1.0,
    medians: ParameterValues | None = None,
) -> CoefficientBlock:
    """Replace the priors of some columns of a block whose `link` is None or the exponential.

    Args:
        block: The block with its default priors.
        priors: By column.
        units: For each column, the parameter divided by the link's output.
        medians: The hyperparameters at their prior medians, if the block reads any.
    """
    if not priors:
        return block
    ones = np.ones(block.size)
    mean, scale = (resolve_value(x, medians or {}) * ones for x in (block.mean, block.column_scale))
    start = mean if block.initial_point is None else block.initial_point

    def scale_values(values: Floats) -> Floats:
        return scale * (values if block.link is None else np.log(values)) - start

    link = PriorLink.from_priors(priors, units * ones, scale_values, block.link)
    is_default = 1.0 * ~link.has_prior

    def override_setting(setting: HyperparameterDependent, new: Floats) -> HyperparameterDependent:
        new = new * link.has_prior
        if callable(setting) and is_default.any():
            return lambda values: is_default * setting(values) + new
        return new if callable(setting) else is_default * setting + new

    return replace(
        block,
        link=link,
        mean=override_setting(block.mean, link.mean),
        sd=override_setting(block.sd, link.sd),
        column_scale=override_setting(block.column_scale, ones),
        initial_point=is_default * start,
    )


def get_prior_links(space: ParameterSpace) -> list[tuple[PriorLink, slice]]:
    """Return each `PriorLink` of `space`, with its block's indices in a point."""
    pairs = zip(space.blocks, space.block_slices, strict=True)
    return [(x.link, indices) for x, indices in pairs if isinstance(x.link, PriorLink)]


def compute_link_curvature(space: ParameterSpace, point: Floats, gradient: Floats) -> Floats:
    """Compute the information that nonlinear coordinates add, given the likelihood's `gradient`.

    It is all the information that remains where the data push a coefficient against a bound.
    """
    ratios = 1.0 * space.is_log
    for link, indices in get_prior_links(space):
        ratios[indices] += link.compute_curvature_ratios(point[indices])
    return np.diag(np.maximum(-gradient * ratios, 0))


def find_parameter_mode(evidence: LaplaceEvidence, best: ConditionalMode) -> Floats:
    """Return the point of highest density in the parameters that have a `PriorLink`.

    `best` is the mode in their z-scores, which differs by the link's Jacobian.
    """
    if not (links := get_prior_links(evidence.space)):
        return best.mode.point
    mean, sd = evidence.space.compute_prior_moments(best.hyperparameters)
    origin, factor = best.mode.point, best.mode.covariance_factor

    def compute_loss(step: Floats) -> tuple[float, Floats]:
        expansion = evidence.expand(best.hyperparameters, point := origin + factor @ step)
        loss = 0.5 * (((point - mean) / sd) ** 2).sum() - expansion.value
        gradient = (point - mean) / sd**2 - expansion.gradient
        for link, indices in links:
            x, axes = point[None, indices], np.eye(len(link.sd))[link.has_prior]
            loss += link.compute_log_jacobian(x)
            slopes = [estimate_derivative(link.compute_log_jacobian, x, axis) for axis in axes]
            gradient[indices] += slopes @ axes
        return (loss, gradient @ factor) if np.isfinite(loss) else (1e30, 0 * step)

    # A mode on a bound has an infinite z-score, where Newton's steps would stall.
    with np.errstate(all="ignore"):
        result = minimize(compute_loss, 0 * origin, jac=True, method="BFGS", tol=1e-6)
    return origin + factor @ result.x
