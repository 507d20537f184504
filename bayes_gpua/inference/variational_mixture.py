"""Variational Bayes for a mixture: a Dirichlet posterior on the shares, and MAP for each class.

The memberships are kept at their optimum, and L-BFGS maximizes the evidence lower bound (ELBO)
over the rest. Coordinate ascent has the same fixed points, but is slow when classes overlap.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
from scipy.linalg import eigh
from scipy.optimize import minimize
from scipy.special import digamma, gammaln, polygamma, softmax

from bayes_gpua.arrays import Floats

# Maps scaled coefficients (class, coefficient) to log-likelihoods (class, observation), and to a
# function from weights of that shape to the gradient of the weighted sum.
type ClassLikelihood = Callable[[Floats], tuple[Floats, Callable[[Floats], Floats]]]

_MIN_CLASS_SIZE = 0.1  # A class with fewer observations is empty, and keeps its prior.
_MAX_ROUNDS = 20
_ELBO_TOLERANCE = 2e-5  # Per observation and round.
_OPTIONS = {"maxiter": 25, "maxcor": 25, "gtol": 1e-4, "ftol": 1e-12}  # For L-BFGS.


@dataclass(frozen=True)
class MixtureComponents:
    """The non-empty classes. Their shares have the posterior Dirichlet(alpha)."""

    scaled_coefficients: Floats
    alpha: Floats
    elbo: float = -np.inf


@dataclass(frozen=True)
class DirichletMixture:
    """A mixture whose shares have the prior Dirichlet(concentration)."""

    class_count: int
    concentration: float
    observation_weights: Floats

    def compute_elbo(self, log_likelihoods: Floats, alpha: Floats) -> tuple[float, Floats, Floats]:
        """Return the ELBO less the log prior, its gradient in log alpha, and the memberships."""
        prior, weights = self.concentration, self.observation_weights
        total = weights.sum() + self.class_count * prior
        log_shares = digamma(alpha) - digamma(total)
        log_marginals, membership = compute_memberships(log_likelihoods + log_shares[:, None])
        divergence = (alpha - prior) @ log_shares - (gammaln(alpha) - gammaln(prior)).sum()
        divergence += gammaln(total) - gammaln(self.class_count * prior)
        gradient = (prior + membership @ weights - alpha) * alpha * polygamma(1, alpha)
        gradient -= alpha * gradient.sum() / alpha.sum()  # The sum of alpha is fixed.
        return float(log_marginals @ weights - divergence), gradient, membership

    def compute_alpha(self, logits: Floats) -> Floats:
        total = self.observation_weights.sum() + len(logits) * self.concentration
        return softmax(logits) * total + 1e-12


def compute_memberships(log_joint: Floats) -> tuple[Floats, Floats]:
    """Return the log marginals and class probabilities, for shape (class, observation)."""
    maximum = log_joint.max(axis=0)
    odds = np.exp(np.maximum(log_joint - maximum, -200))
    total = odds.sum(axis=0)
    return maximum + np.log(total), odds / total


class VariationalBayes:
    """The optimizer. `information`, that of the pooled model, preconditions its steps."""

    def __init__(
        self,
        mixture: DirichletMixture,
        likelihood: ClassLikelihood,
        mean: Floats,
        sd: Floats,
        information: Floats,
    ) -> None:
        self.mixture, self.likelihood, self.mean, self.precision = mixture, likelihood, mean, sd**-2
        # Along these axes, a class's precision is about share · data_precision + prior_precision.
        ridge = self.precision + 1e-12 * information.diagonal()
        eigenvalues, self.axes = eigh(information, information + np.diag(ridge))
        self.data_precision, self.prior_precision = np.maximum(eigenvalues, 0), ridge @ self.axes**2

    def sample_initial_components(
        self, center: Floats, rng: np.random.Generator
    ) -> MixtureComponents:
        """Draw equal classes around `center`, whose utilities differ by about 1."""
        count, total = self.mixture.class_count, self.mixture.observation_weights.sum()
        sd = self._compute_sd(np.array([max(self.data_precision.sum(), 1) / total]))
        noise = sd * rng.standard_normal((count, len(center)))
        alpha = self.mixture.compute_alpha(np.zeros(count))
        return MixtureComponents(center + noise @ self.axes.T, alpha)

    def maximize_elbo(self, classes: MixtureComponents) -> MixtureComponents:
        """Find the nearest local maximum, and sort its classes by decreasing share."""
        for _ in range(_MAX_ROUNDS):
            previous, classes = classes, self._drop_empty_classes(self._run_lbfgs(classes))
            tolerance = _ELBO_TOLERANCE * self.mixture.observation_weights.sum()
            if classes.elbo - previous.elbo < tolerance:
                break
        order = np.argsort(-classes.alpha)
        coefficients = classes.scaled_coefficients[order]
        return MixtureComponents(coefficients, classes.alpha[order], classes.elbo)

    def _compute_sd(self, shares: Floats) -> Floats:
        return (shares[:, None] * self.data_precision + self.prior_precision) ** -0.5

    def _run_lbfgs(self, start: MixtureComponents) -> MixtureComponents:
        mixture, size = self.mixture, start.scaled_coefficients.size
        sd, logit_sd = self._compute_sd(start.alpha / start.alpha.sum()), (1 + start.alpha) ** -0.5

        def apply_step(step: Floats) -> MixtureComponents:
            return MixtureComponents(
                start.scaled_coefficients + (sd * step[:size].reshape(sd.shape)) @ self.axes.T,
                mixture.compute_alpha(np.log(start.alpha) + logit_sd * step[size:]),
            )

        def compute_loss(step: Floats) -> tuple[float, Floats]:
            classes = apply_step(step)
            log_likelihoods, compute_gradient = self.likelihood(classes.scaled_coefficients)
            elbo, alpha_gradient, membership = mixture.compute_elbo(log_likelihoods, classes.alpha)
            offset, weights = classes.scaled_coefficients - self.mean, mixture.observation_weights
            gradient = compute_gradient(membership * weights) - self.precision * offset
            elbo -= 0.5 * (self.precision * offset**2).sum()
            if not np.isfinite(elbo + gradient.sum()):
                return 1e30, 0 * step
            return -elbo, -np.append(gradient @ self.axes * sd, alpha_gradient * logit_sd)

        zero = np.zeros(size + len(logit_sd))
        with np.errstate(all="ignore"):
            result = minimize(compute_loss, zero, jac=True, method="L-BFGS-B", options=_OPTIONS)
        return replace(apply_step(result.x), elbo=-result.fun)

    def _drop_empty_classes(self, classes: MixtureComponents) -> MixtureComponents:
        sizes = classes.alpha - self.mixture.concentration
        is_kept = (sizes >= _MIN_CLASS_SIZE) | (sizes == sizes.max())
        if is_kept.all():
            return classes
        alpha = self.mixture.compute_alpha(np.log(classes.alpha[is_kept]))
        return MixtureComponents(classes.scaled_coefficients[is_kept], alpha, classes.elbo)
