"""The joint mode of hyperparameters and coefficients, and the normal approximation there.

A point here holds the z-scores and then the scaled coefficients. Fisher scoring tolerates a noisy
gradient, and BFGS needs no information matrix.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from scipy.optimize import minimize

from bayes_gpua.arrays import DensityFunction, Floats
from bayes_gpua.inference.distributions.link import compute_link_curvature
from bayes_gpua.inference.newton import MODE_TOLERANCE
from bayes_gpua.inference.parameters import ParameterSpace
from bayes_gpua.kernels.finite_differences import estimate_jacobian

_MAX_ITERATIONS = 80
_MAX_RUNS = 3
_SQUARED_DISTANCE_PER_PARAMETER = 0.05  # To the mode, in posterior standard deviations.
_MAX_Z_SCORE_STEP = 0.6
_TOLERANCE = 0.1  # On a step's squared length, in posterior standard deviations.


@dataclass(frozen=True)
class JointMode:
    point: Floats
    information: Floats  # Of the likelihood.
    covariance_factor: Floats  # Of the posterior.
    has_converged: bool


def run_fisher_scoring(
    space: ParameterSpace, compute_score: Callable[[Floats], tuple[Floats, Floats]], start: Floats
) -> JointMode:
    """Find the mode, given a function for the log-likelihood's gradient and information matrix.

    The step size decays when the direction reverses, which damps overshoot and averages out noise.
    A hyperparameter that scales a prior follows the gradient of the evidence, with the coefficients
    integrated out.
    """
    point, rate, previous_step, converged_count = start, 1.0, np.zeros(len(start)), 0
    gradients = []
    for _ in range(_MAX_ITERATIONS):
        score, information = compute_score(point)
        size, information = space.hyperparameter_count, information.copy()
        information[size:, size:] += compute_link_curvature(space, point[size:], score[size:])
        gradient, precision = _add_prior(space, point, score, information)
        factor = compute_covariance_factor(precision)
        step = factor @ (factor.T @ gradient)
        rate = min(1.0, rate * 1.25) if gradient @ previous_step >= 0 else rate * 0.55
        z_score_step = np.abs(step[: space.hyperparameter_count]).max(initial=1e-300)
        point, previous_step = point + min(rate, _MAX_Z_SCORE_STEP / z_score_step) * step, step
        # A damped step is short even far from the mode, so test the gradient too.
        gradients.append(gradient)
        distance = min(((x @ factor) ** 2).sum() for x in (gradient, np.mean(gradients[-8:], 0)))
        is_near = bool(distance < max(1, _SQUARED_DISTANCE_PER_PARAMETER * len(point)))
        is_short = rate**2 * (gradient @ step) < _TOLERANCE
        converged_count = converged_count + 1 if is_short and is_near else 0
        if converged_count == 2:
            break
    return JointMode(point, information, factor, is_near)


def _add_prior(
    space: ParameterSpace, point: Floats, score: Floats, information: Floats
) -> tuple[Floats, Floats]:
    """Return the gradient and the precision of the log posterior."""
    size = space.hyperparameter_count
    z_scores, coefficients = np.split(point, [size])
    mean, sd = space.compute_prior_moments(space.compute_hyperparameters(z_scores))

    def compute_prior_change(z_scores: Floats) -> Floats:
        new_mean, new_sd = space.compute_prior_moments(space.compute_hyperparameters(z_scores))
        return np.append(new_mean - mean, np.log(new_sd / sd))

    jacobian = estimate_jacobian(compute_prior_change, z_scores, np.zeros(2 * len(sd)))
    mean_jacobian, log_sd_jacobian = (x.copy() for x in np.hsplit(jacobian, 2))

    residuals = (coefficients - mean) / sd
    residual_jacobian = np.vstack([-mean_jacobian, np.eye(len(sd))]) / sd
    gradient = score - residual_jacobian @ residuals
    precision = information + residual_jacobian @ residual_jacobian.T
    variances = (compute_covariance_factor(precision[size:, size:]) ** 2).sum(axis=1)
    effective_df = 1 - variances / sd**2  # The share of each coefficient that the data determine.
    gradient[:size] += log_sd_jacobian @ (residuals**2 - effective_df) - z_scores
    weights = 2 * np.maximum(effective_df, 0) * np.maximum(effective_df, residuals**2)
    precision[:size, :size] += (log_sd_jacobian * weights) @ log_sd_jacobian.T + np.eye(size)
    return gradient, precision


def maximize_density(density: DensityFunction, start: Floats) -> tuple[Floats, Floats, bool]:
    """Return the mode by BFGS, a square root of the covariance there, and whether it converged."""

    def compute_loss(step: Floats) -> tuple[float, Floats]:
        with np.errstate(all="ignore"):
            value, gradient = density(mode + factor @ step)
        is_finite = np.isfinite(value + gradient.sum())
        return (-value, -gradient @ factor) if is_finite else (1e30, 0 * step)

    mode, factor = start, np.eye(len(start))
    for _ in range(_MAX_RUNS):  # Each restart is whitened by the Hessian where the last stopped.
        result = minimize(compute_loss, 0 * mode, jac=True, method="BFGS", options={"gtol": 0.005})
        gradient = density(mode := mode + factor @ result.x)[1]
        precision = -estimate_jacobian(lambda x: density(x)[1], mode, gradient, 1e-4)
        factor = compute_covariance_factor(precision, min_eigenvalue=1e-3)
        if has_converged := 0.5 * ((gradient @ factor) ** 2).sum() < MODE_TOLERANCE:
            break
    return mode, factor, bool(has_converged)


def compute_covariance_factor(precision: Floats, min_eigenvalue: float = 1e-12) -> Floats:
    """Compute a square root of the inverse of `precision`, after making it positive definite."""
    eigenvalues, axes = np.linalg.eigh((precision + precision.T) / 2)
    return axes / np.sqrt(np.maximum(np.abs(eigenvalues), min_eigenvalue))
