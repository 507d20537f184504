"""Newton's method for a log-likelihood under an independent normal prior."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from scipy.linalg import lapack

from bayes_gpua.arrays import Floats
from bayes_gpua.errors import NotIdentifiedError
from bayes_gpua.inference.parameters import is_flat_prior

MODE_TOLERANCE = 0.05  # The increase of the log posterior that may remain at a reported mode.
_MAX_ITERATIONS = 300
_MAX_RUNS = 5
_MIN_TRUST_RADIUS = 2.0  # On the change of each scaled coefficient.
_LOOSE_TOLERANCE = 0.01  # In log posterior.
_KINK_STEP_LENGTH = 0.01  # A shorter step indicates a kink: a discontinuity of the gradient.
_MIN_STEP_LENGTH = 1e-10


@dataclass(frozen=True)
class QuadraticExpansion:
    """A log-likelihood to second order about `point`. `information` stands for −Hessian."""

    point: Floats
    value: float
    gradient: Floats
    information: Floats


@dataclass(frozen=True)
class Mode:
    """The maximum of an expansion plus a normal log prior, and the normal approximation there."""

    expansion: QuadraticExpansion
    point: Floats
    precision_factor: Floats  # The lower Cholesky factor of the posterior precision.
    log_posterior: float  # At `expansion.point`, up to a constant.
    predicted_increase: float  # Of the log posterior, from `expansion.point` to `point`.
    log_evidence: float
    is_stationary: bool = True  # False if the iterations stopped with a nonzero gradient.

    @classmethod
    def from_expansion(cls, expansion: QuadraticExpansion, mean: Floats, sd: Floats) -> Mode:
        precision = sd**-2.0
        # The second term keeps rounding error from dominating a very weak prior.
        ridge = precision + 1e-13 * expansion.information.diagonal()
        factor, status = lapack.dpotrf(expansion.information + np.diag(ridge), lower=True)
        gradient = expansion.gradient - precision * (expansion.point - mean)
        step = lapack.dpotrs(factor, gradient, lower=True)[0]
        log_posterior = float(expansion.value - 0.5 * precision @ (expansion.point - mean) ** 2)
        increase = 0.5 * gradient @ step
        if status or not np.isfinite(log_posterior + increase):
            return cls(expansion, expansion.point, factor, -np.inf, np.inf, -np.inf)
        log_evidence = log_posterior + increase - np.log(factor.diagonal() * sd).sum()
        return cls(expansion, expansion.point + step, factor, log_posterior, increase, log_evidence)

    @cached_property
    def covariance_factor(self) -> Floats:
        return lapack.dtrtri(self.precision_factor, lower=True)[0].T

    @property
    def covariance(self) -> Floats:
        return self.covariance_factor @ self.covariance_factor.T


def run_newton(
    expand: Callable[[Floats], QuadraticExpansion],
    start: QuadraticExpansion,
    mean: Floats,
    sd: Floats,
    tolerance: float = 1e-10,
) -> Mode:
    """Iterate from `start` until the predicted increase of the log posterior is under `tolerance`.

    A run that stops short of that is restarted for as long as restarting makes progress.
    """
    mode, threshold = Mode.from_expansion(start, mean, sd), max(tolerance, _LOOSE_TOLERANCE)
    for _ in range(_MAX_RUNS):
        previous, mode = mode, _iterate_newton(expand, mode, mean, sd, tolerance)
        if mode.predicted_increase < threshold or mode.log_posterior == -np.inf:
            return mode
        if mode.log_posterior < previous.log_posterior + threshold:
            break
    # The quadratic prediction is unreliable at a kink, so keep the last point evaluated.
    point, evidence = mode.expansion.point, mode.log_evidence - mode.predicted_increase
    return Mode(
        mode.expansion, point, mode.precision_factor, mode.log_posterior, 0.0, evidence, False
    )


def _iterate_newton(
    expand: Callable[[Floats], QuadraticExpansion],
    mode: Mode,
    mean: Floats,
    sd: Floats,
    tolerance: float,
) -> Mode:
    """The information matrix misses a kink, so secant updates across each kink are added to it."""
    damped, kink_curvature = mode, np.zeros_like(mode.expansion.information)
    for _ in range(_MAX_ITERATIONS):
        if damped.predicted_increase < tolerance or mode.log_posterior == -np.inf:
            break
        accepted, rejected, length = _search_line(expand, damped, mean, sd)
        if length < _KINK_STEP_LENGTH and np.isfinite(rejected.log_posterior):
            change = mode.expansion.gradient - rejected.expansion.gradient
            if (curvature := change @ (rejected.expansion.point - mode.expansion.point)) > 0:
                kink_curvature += np.outer(change, change) / curvature
        elif length == 1:
            kink_curvature /= 2
        if length < _MIN_STEP_LENGTH:
            break
        damped = mode = accepted
        if kink_curvature.any():
            information = mode.expansion.information + kink_curvature
            damped = Mode.from_expansion(replace(mode.expansion, information=information), mean, sd)
    else:
        # Under a proper prior a mode exists, and only kinks make convergence this slow.
        if damped.predicted_increase > _LOOSE_TOLERANCE and is_flat_prior(sd).any():
            raise NotIdentifiedError(
                f"Newton's method did not converge in {_MAX_ITERATIONS} iterations, so the "
                "likelihood may have no maximum. Use the default priors, or a simpler formula."
            )
    return mode


def _search_line(
    expand: Callable[[Floats], QuadraticExpansion], mode: Mode, mean: Floats, sd: Floats
) -> tuple[Mode, Mode, float]:
    """Backtrack. Returns the accepted trial, the last rejected one, and the step fraction."""
    origin, length, rejected = mode.expansion.point, 1.0, mode
    # Where probabilities saturate, the information vanishes and the full step is arbitrarily long.
    step, radius = mode.point - origin, max(_MIN_TRUST_RADIUS, np.abs(origin).max(initial=0))
    fraction = radius / np.abs(step).max(initial=radius)
    step, increase = fraction * step, fraction * mode.predicted_increase
    rounding_error = 1e-13 * abs(mode.log_posterior)
    while True:
        with np.errstate(all="ignore"):
            trial = Mode.from_expansion(expand(origin + length * step), mean, sd)
        threshold = mode.log_posterior + 0.1 * length * increase - rounding_error
        if trial.log_posterior >= threshold or length < _MIN_STEP_LENGTH:
            return trial, rejected, length
        rejected, length = trial, length / 3
