"""Adaptive importance sampling: draw, weigh, and move the proposal to the weighted moments."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np
from scipy.linalg import solve_triangular
from scipy.special import softmax

from bayes_gpua.arrays import Floats
from bayes_gpua.inference.resampling import sample_sobol_normal

_EXTRA_DEGREES_OF_FREEDOM = 4  # Beyond the dimension: heavier tails waste draws in many dimensions.
_MIN_LOG_RATIO = -600.0
_MIN_MATCHING_ESS = 30


@dataclass(frozen=True, eq=False)
class WeightedSample[T]:
    """Proposed points of shape (draw, dimension), and what the target computed at them.

    Each run of `group_size` points shares its leading coordinates, and counts as one draw.
    """

    points: Floats
    outputs: T
    log_ratios: Floats
    weights: Floats  # Regularized by the proposal, and normalized.
    pareto_k: float = np.nan
    group_size: int = 1

    @cached_property
    def ess(self) -> float:
        return _compute_ess(self.weights, self.group_size)

    @property
    def efficiency(self) -> float:
        return self.ess * self.group_size / len(self.weights)


# Maps points to their unnormalized log density, and to any outputs that the caller needs.
type TargetDensity[T] = Callable[[Floats], tuple[Floats, T]]


def adapt_proposal[P: (SobolNormalProposal, StudentProposal), T](
    proposal: P,
    target: TargetDensity[T],
    draw_count: int,
    rng: np.random.Generator,
    *,
    max_rounds: int,
    target_efficiency: float,
) -> list[tuple[P, WeightedSample[T]]]:
    """Return each round's proposal and sample, up to the first with `target_efficiency`."""
    rounds = [(proposal, sample := proposal.sample_weighted(target, draw_count, rng))]
    while len(rounds) < max_rounds and sample.efficiency <= target_efficiency:
        proposal = proposal.match_moments(sample)
        rounds.append((proposal, sample := proposal.sample_weighted(target, draw_count, rng)))
    return rounds


@dataclass(frozen=True, eq=False)
class SobolNormalProposal:
    """A quasi-random normal with truncated weights, for a target that affords few points."""

    center: Floats
    factor: Floats  # A square root of the covariance, before a slight inflation.

    def sample_weighted[T](
        self, target: TargetDensity[T], draw_count: int, rng: np.random.Generator
    ) -> WeightedSample[T]:
        standard = sample_sobol_normal(draw_count, len(self.center), rng)
        points = self.center + 1.25 ** min(1, 3 / len(self.center)) * standard @ self.factor.T
        log_density, outputs = target(points)
        log_ratios = log_density + 0.5 * (standard**2).sum(axis=1)
        weights = np.exp(log_ratios - log_ratios.max())
        weights = np.minimum(weights, weights.mean() * np.sqrt(draw_count))
        return WeightedSample(points, outputs, log_ratios, weights / weights.sum())

    def match_moments[T](self, sample: WeightedSample[T]) -> Self:
        """Shrink the weighted covariance toward the current one where the ESS is small."""
        center, covariance = compute_weighted_moments(sample.points, sample.weights)
        share = sample.ess / (sample.ess + len(center))
        covariance = share * covariance + (1 - share) * self.factor @ self.factor.T
        return type(self)(center, np.linalg.cholesky(covariance))


@dataclass(frozen=True, eq=False)
class StudentProposal:
    """center + factor · (t₁, t₂), for two multivariate t vectors, with Pareto-smoothed weights.

    `factor` is lower triangular, so the draws that share t₁ share `shared_size` coordinates.
    """

    center: Floats
    factor: Floats
    shared_size: int

    def sample_weighted[T](
        self, target: TargetDensity[T], draw_count: int, rng: np.random.Generator
    ) -> WeightedSample[T]:
        group_size = self.group_size
        shared, log_shared = _sample_student(draw_count // group_size, self.shared_size, rng)
        shared, log_shared = shared.repeat(group_size, axis=0), log_shared.repeat(group_size)
        rest, log_rest = _sample_student(len(shared), len(self.center) - self.shared_size, rng)
        points = self.center + np.hstack([shared, rest]) @ self.factor.T
        with np.errstate(all="ignore"):  # The far tails may overflow, and have no mass.
            log_density, outputs = target(points)
        log_ratios = log_density - (log_shared + log_rest)
        log_ratios[~np.isfinite(log_ratios)] = -np.inf
        weights, pareto_k = _smooth_weights(log_ratios, group_size)
        return WeightedSample(points, outputs, log_ratios, weights, pareto_k, group_size)

    @property
    def group_size(self) -> int:
        """The number of draws per value of t₁, whose coordinates are the costly ones to change."""
        return 4 if self.shared_size else 1

    def match_moments[T](self, sample: WeightedSample[T]) -> Self:
        """Apply only the changes of mean and covariance that exceed their sampling noise."""
        log_ratios = sample.log_ratios
        # Temper the weights, since a few dominant points determine no covariance.
        while (ess := _compute_ess(softmax(log_ratios), self.group_size)) < _MIN_MATCHING_ESS:
            log_ratios = np.maximum(log_ratios - log_ratios.max(), -1e9) / 2
        standard = solve_triangular(self.factor, (sample.points - self.center).T, lower=True).T
        mean, covariance = compute_weighted_moments(standard, softmax(log_ratios))
        noise, identity = 2 * np.log(1 + len(mean)) / ess, np.eye(len(mean))
        variances, axes = np.linalg.eigh(identity + _shrink_noise(covariance - identity, noise))
        factor = np.linalg.cholesky(axes * np.maximum(variances, 0.1) @ axes.T)
        center = self.center + self.factor @ _shrink_noise(mean, noise)
        return type(self)(center, self.factor @ factor, self.shared_size)


def compute_weighted_moments(points: Floats, weights: Floats) -> tuple[Floats, Floats]:
    """Compute the mean and covariance of `points` under normalized `weights`."""
    mean = weights @ points
    return mean, (points - mean).T @ (weights[:, None] * (points - mean))


def _compute_ess(weights: Floats, group_size: int) -> float:
    return float(1 / (weights.reshape(-1, group_size).sum(axis=1) ** 2).sum())


def _smooth_weights(log_ratios: Floats, group_size: int) -> tuple[Floats, float]:
    """Return the normalized Pareto-smoothed weights, and the Pareto k."""
    from arviz_stats.base import array_stats

    log_ratios = np.maximum(log_ratios - log_ratios.max(), _MIN_LOG_RATIO)
    with np.errstate(all="ignore"):
        # ArviZ takes log-likelihoods, whose importance ratios are their negatives.
        log_weights, pareto_k = array_stats.psislw(-log_ratios, r_eff=1 / group_size)
    if not np.isfinite(log_weights.sum() + pareto_k):
        return softmax(log_ratios), np.inf
    return softmax(log_weights), float(pareto_k)


def _sample_student(count: int, dimension: int, rng: np.random.Generator) -> tuple[Floats, Floats]:
    """Return standard multivariate t draws and their log density."""
    from scipy.stats import multivariate_t

    df = dimension + _EXTRA_DEGREES_OF_FREEDOM
    if not dimension:
        rng.chisquare(df, count)  # SciPy has no 0-dimensional t. Advance `rng` as one would.
        return np.empty((count, 0)), np.zeros(count)
    distribution = multivariate_t(np.zeros(dimension), df=df)
    points = distribution.rvs(count, rng).reshape(count, dimension)
    return points, distribution.logpdf(points)


def _shrink_noise(estimates: Floats, noise: float) -> Floats:
    """Apply the non-negative garrote, which zeroes the estimates whose square is under `noise`."""
    return estimates * (1 - noise / np.maximum(estimates**2, noise))
