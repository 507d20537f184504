"""The latent class likelihood: each person's choices under each class's coefficients."""

from collections.abc import Callable, Iterable
from dataclasses import replace

import numpy as np
from scipy.linalg import block_diag, lapack
from scipy.special import polygamma

from bayes_gpua.arrays import Floats
from bayes_gpua.inference.evidence import LaplaceEvidence
from bayes_gpua.inference.newton import QuadraticExpansion
from bayes_gpua.inference.parameters import CoefficientBlock, ParameterSpace, ParameterValues
from bayes_gpua.inference.variational_mixture import DirichletMixture, MixtureComponents
from bayes_gpua.kernels.indexed_sums import apply_sparse_map
from bayes_gpua.kernels.softmax import MASKED_UTILITY, compute_residuals, log_softmax
from bayes_gpua.models.likelihood.choice_posterior import ChoicePosterior
from bayes_gpua.models.likelihood.unique_observations import UniqueObservations

CLASS_LOG_ODDS_SD = 10.0
# Away from a mode the observed information can be indefinite. The first of these fractions of the
# missing information that leaves it positive definite is subtracted.
_MISSING_FRACTIONS = (0.99, 0.9, 0.5)


class LatentClassLikelihood:
    """The likelihood as a function of a *point*.

    A point holds each class's scaled coefficients in turn, and then each later class's log odds
    against the first.
    """

    def __init__(
        self, pooled: ChoicePosterior, observations: UniqueObservations, mixture: DirichletMixture
    ) -> None:
        self.pooled, self.observations, self.mixture = pooled, observations, mixture
        self.design, self.coefficient_count = pooled.design, pooled.space.coefficient_count

    def compute_class_log_likelihoods(
        self, hyperparameters: ParameterValues, coefficients: Floats
    ) -> tuple[Floats, Callable[..., Floats]]:
        """Return log-likelihoods (class, observation) and their vector-Jacobian product."""
        pooled, layout = self.pooled, self.design.layout
        if pooled.is_affine:
            matrix, mixing, offset = pooled.compute_design_matrix(hyperparameters)
            utility = (coefficients @ mixing.T + offset) @ matrix
        else:
            values = pooled.space.compute_values(hyperparameters, coefficients)
            utility = pooled.terms.compute_unmasked_utility(values)
        log_p = log_softmax(utility + MASKED_UTILITY * (1 - self.design.choosable_mask), layout)

        def compute_gradient(weights: Floats) -> Floats:
            residuals = compute_residuals(self._compute_class_counts(weights), log_p, layout)
            if pooled.is_affine:
                return residuals @ matrix.T @ mixing
            parts = (pooled.linearize_utility(hyperparameters, x)[1:] for x in coefficients)
            pairs = zip(parts, residuals, strict=True)
            return np.array([jacobian @ x @ basis for (jacobian, basis), x in pairs])

        return self.observations.sum_by_observation(log_p), compute_gradient

    def build_evidence(self, start: MixtureComponents) -> LaplaceEvidence:
        """Join the classes of `start` in one parameter space, for the Laplace approximation."""
        space = self.pooled.space
        blocks = [
            CoefficientBlock(x.name, None, x.basis, x.sd, x.mean, initial_point=coefficients[part])
            for coefficients in start.scaled_coefficients
            for x, part in zip(space.blocks, space.block_slices, strict=True)
        ]
        if len(log_odds := np.log(start.alpha[1:] / start.alpha[0])):
            block = CoefficientBlock("odds", None, np.eye(len(log_odds)), CLASS_LOG_ODDS_SD)
            blocks.append(replace(block, initial_point=log_odds))
        joint_space = ParameterSpace(space.hyperparameters, blocks)
        return LaplaceEvidence(joint_space, self.expand_elbo)

    def unpack_classes(self, point: Floats) -> MixtureComponents:
        class_count = (len(point) + 1) // (self.coefficient_count + 1)
        coefficients, log_odds = np.split(point, [class_count * self.coefficient_count])
        alpha = self.mixture.compute_alpha(np.append(0, log_odds))
        return MixtureComponents(coefficients.reshape(class_count, -1), alpha)

    def expand_elbo(self, hyperparameters: ParameterValues, point: Floats) -> QuadraticExpansion:
        """Expand the ELBO, with complete-data less missing information (Louis's identity)."""
        classes, pooled = self.unpack_classes(point), self.pooled
        coefficients, alpha = classes.scaled_coefficients, classes.alpha
        log_likelihoods, _ = self.compute_class_log_likelihoods(hyperparameters, coefficients)
        elbo, odds_gradient, membership = self.mixture.compute_elbo(log_likelihoods, alpha)
        counts = self._compute_class_counts(membership * self.mixture.observation_weights)
        pairs = zip(coefficients, counts, strict=True)
        parts = [pooled.expand_log_likelihood(hyperparameters, *pair) for pair in pairs]
        gradient = np.concatenate([*[part.gradient for part in parts], odds_gradient[1:]])

        # The Jacobian of each class's expected log share in the log odds.
        trigamma = polygamma(1, alpha)
        jacobian = (alpha * trigamma)[:, None] * (np.eye(len(alpha)) - alpha / alpha.sum())[:, 1:]
        complete = block_diag(*[x.information for x in parts], jacobian.T / trigamma @ jacobian)
        if len(alpha) > 1:
            persons = self.observations
            scores = (pooled.compute_scores(hyperparameters, x, persons) for x in coefficients)
            missing = self._compute_missing_information(scores, membership, jacobian)
            sd = np.tile(pooled.space.compute_prior_moments(hyperparameters)[1], len(alpha))
            prior_precision = np.diag(np.append(sd, [CLASS_LOG_ODDS_SD] * (len(alpha) - 1)) ** -2.0)
            for fraction in _MISSING_FRACTIONS:
                observed = complete - fraction * missing
                if not lapack.dpotrf(observed + prior_precision, lower=True)[1]:
                    return QuadraticExpansion(point, elbo, gradient, observed)
        return QuadraticExpansion(point, elbo, gradient, complete)

    def _compute_missing_information(
        self, class_scores: Iterable[Floats], membership: Floats, jacobian: Floats
    ) -> Floats:
        """Sum, over the observations, the covariance of the score across their possible classes."""
        sqrt_weights = np.sqrt(self.mixture.observation_weights)
        width, odds_count = self.coefficient_count, jacobian.shape[1]
        size = len(membership) * width + odds_count
        second_moment, means = np.zeros((size, size)), np.zeros((size, len(sqrt_weights)))
        for k, (scores, probability) in enumerate(zip(class_scores, membership, strict=True)):
            indices = np.r_[k * width : (k + 1) * width, size - odds_count : size]
            scores = np.vstack([scores * sqrt_weights, np.outer(jacobian[k], sqrt_weights)])
            second_moment[np.ix_(indices, indices)] += (scores * probability) @ scores.T
            means[indices] += scores * probability
        return second_moment - means @ means.T

    def _compute_class_counts(self, weights: Floats) -> Floats:
        """Map weights of shape (class, observation) to choice counts of shape (class, row)."""
        persons = self.observations
        entries = (persons.observation_index, persons.chosen_row_index, persons.row_multipliers)
        return apply_sparse_map(weights, *entries, self.design.layout.row_count)
