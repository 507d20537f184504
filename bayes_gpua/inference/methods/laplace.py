"""`method="laplace"`: Laplace draws, corrected by Pareto-smoothed importance sampling.

A proposed vector holds the hyperparameters' z-scores, and then the scaled coefficients, whitened
by their normal approximation at those hyperparameters. Its weight uses the exact likelihood and
prior, so neither the normal approximation nor the Laplace evidence biases the result.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property, singledispatch

import numpy as np

from bayes_gpua.arrays import Floats
from bayes_gpua.inference.diagnostics import MIN_RESAMPLING_ESS
from bayes_gpua.inference.draws import Draws
from bayes_gpua.inference.evidence import ConditionalMode
from bayes_gpua.inference.importance_sampling import (
    StudentProposal,
    adapt_proposal,
    compute_weighted_moments,
)
from bayes_gpua.inference.methods.map_estimation import DEFAULT_DRAW_COUNT, approximate_posterior
from bayes_gpua.inference.newton import Mode
from bayes_gpua.inference.parameters import ParameterValues, group_equal_rows
from bayes_gpua.inference.posterior import PosteriorSpec, SamplerSettings
from bayes_gpua.inference.resampling import resample_systematic

_ADAPTATION_DRAWS = 1024
_MIN_PROPOSED_DRAWS = 2000  # Pareto k is unreliable with fewer.
_MAX_OVERSAMPLING = 4


def run_laplace(
    posterior: PosteriorSpec, settings: SamplerSettings, rng: np.random.Generator
) -> Draws:
    draw_count = settings.draws or DEFAULT_DRAW_COUNT
    posterior.require_memory(draw_count)
    target, proposal = build_initial_proposal(posterior, rng)
    rounds = adapt_proposal(
        proposal, target, _ADAPTATION_DRAWS, rng, max_rounds=4, target_efficiency=0.6
    )
    proposal, trial = max(rounds, key=lambda pair: pair[1].efficiency)
    oversampling = min(proposal.group_size / trial.efficiency, _MAX_OVERSAMPLING)
    proposed_count = int(oversampling * max(draw_count, _MIN_PROPOSED_DRAWS))
    sample = proposal.sample_weighted(target, proposed_count, rng)
    if sample.ess < MIN_RESAMPLING_ESS:
        draws = approximate_posterior(posterior, draw_count, rng)
    else:
        indices = resample_systematic(sample.weights, draw_count, rng.random())
        z_scores, points = sample.points[indices, : proposal.shared_size], sample.outputs[indices]
        draws = posterior.build_draws(z_scores, points, rng)
    draws = posterior.build_postprocessor()(draws, rng)
    return replace(draws, importance={"pareto_k": sample.pareto_k, "ess": sample.ess})


@dataclass(frozen=True, eq=False)
class WhitenedPosterior:
    """The target density. The nearest of `anchors` supplies the likelihood's curvature."""

    posterior: PosteriorSpec
    anchors: Sequence[ConditionalMode]

    def __call__(self, vectors: Floats) -> tuple[Floats, Floats]:
        """Return the log posterior density and the scaled coefficients of each vector."""
        z_scores, whitened = np.split(vectors, [self.posterior.space.hyperparameter_count], axis=1)
        log_density, points = np.empty(len(vectors)), np.empty(whitened.shape)
        for rows in group_equal_rows(z_scores):
            log_density[rows], points[rows] = self._evaluate(z_scores[rows[0]], whitened[rows])
        return log_density, points

    @cached_property
    def anchor_z_scores(self) -> Floats:
        return np.array([anchor.z_scores for anchor in self.anchors])

    @cached_property
    def _distance_scale(self) -> Floats:
        # A change of the prior alone is handled exactly, so it counts less in the distance.
        tolerance = np.where(self.posterior.space.is_in_likelihood, 1, 3)
        return tolerance * (self.anchor_z_scores.std(axis=0) + 1e-9)

    def approximate_conditional(
        self, z_scores: Floats
    ) -> tuple[ParameterValues, Floats, Floats, Mode]:
        """Return the hyperparameters, the prior mean and sd, and the normal approximation."""
        hyperparameters = self.posterior.space.compute_hyperparameters(z_scores)
        mean, sd = self.posterior.space.compute_prior_moments(hyperparameters)
        distances = (((self.anchor_z_scores - z_scores) / self._distance_scale) ** 2).sum(axis=1)
        expansion = self.anchors[int(distances.argmin())].mode.expansion
        return hyperparameters, mean, sd, Mode.from_expansion(expansion, mean, sd)

    def _evaluate(self, z_scores: Floats, whitened: Floats) -> tuple[Floats, Floats]:
        """Evaluate the rows of `whitened`, which share one vector of `z_scores`."""
        hyperparameters, mean, sd, mode = self.approximate_conditional(z_scores)
        points = mode.point + whitened @ mode.covariance_factor.T
        if mode.log_posterior == -np.inf:
            return np.full(len(points), -np.inf), points
        log_prior = -0.5 * (z_scores @ z_scores + (((points - mean) / sd) ** 2).sum(axis=1))
        log_jacobian = -np.log(mode.precision_factor.diagonal() * sd).sum()
        log_likelihood = self.posterior.compute_batch_log_likelihood(hyperparameters, points)
        return log_likelihood + log_prior + log_jacobian, points


@singledispatch
def build_initial_proposal(
    posterior: PosteriorSpec, rng: np.random.Generator
) -> tuple[WhitenedPosterior, StudentProposal]:
    """Build the target, and a proposal from the hyperparameters' integration nodes."""
    anchors, weights = posterior.evidence.sample_nodes(posterior.posterior_mode, rng)
    target, size = WhitenedPosterior(posterior, anchors), posterior.space.hyperparameter_count
    mean, covariance = compute_weighted_moments(target.anchor_z_scores, weights)
    # Add the unweighted variance over the ESS, since few effective nodes understate the spread.
    covariance += np.diag(target.anchor_z_scores.var(axis=0)) * (weights @ weights)
    center = np.pad(mean, (0, posterior.space.coefficient_count))
    factor = np.eye(len(center))
    factor[:size, :size] = np.linalg.cholesky(covariance)
    return target, StudentProposal(center, factor, size)
