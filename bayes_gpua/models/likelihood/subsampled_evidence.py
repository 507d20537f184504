"""A faster search over the hyperparameters of a transform, such as GP_UA's η and ξ, on large data.

At each value, an exact expansion transforms every design column and accumulates the information
matrix. Here the log-likelihood and its gradient stay exact, and transform one vector each. Only the
information comes from a subsample, corrected to be exact at a nearby value of the parameters.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
from scipy.sparse.linalg import LinearOperator

from bayes_gpua.arrays import Floats
from bayes_gpua.inference.evidence import ConditionalMode, LaplaceEvidence
from bayes_gpua.inference.newton import QuadraticExpansion
from bayes_gpua.inference.parameters import ParameterValues
from bayes_gpua.models.design.logit_expansion import expand_logit_likelihood
from bayes_gpua.models.design.utility_terms import UtilityTerms

_NODE_COUNT = 32
_NEWTON_TOLERANCE = 1e-3  # Convergence is only linear with an approximate information matrix.
# Far below any prior precision. It keeps a direction that the subsample misses at its exact value.
_RIDGE = 1e-5


@dataclass(frozen=True, eq=False)
class SubsampledEvidence(LaplaceEvidence):
    """Evidence whose mode is exact, given the hyperparameters that the approximation selects.

    Attributes:
        terms: The terms of a linear model with a symmetric transform, on the whole design.
        expand_sample: As `expand`, on a reweighted subsample of the tasks.
        get_coefficient_map: Returns `basis, offset`: coefficients are `basis @ point + offset`.
    """

    terms: UtilityTerms
    expand_sample: Callable[[ParameterValues, Floats], QuadraticExpansion]
    get_coefficient_map: Callable[[ParameterValues], tuple[Floats, ...]]

    def maximize(self, start: ConditionalMode | None = None) -> ConditionalMode:
        z_scores = np.zeros(self.space.hyperparameter_count)
        start = start or self.find_conditional_mode(z_scores, None, tolerance=1.0)
        best = self._build_approximation(start).maximize(start)
        exact = self.expand(best.hyperparameters, best.mode.point)
        warm_start = replace(best, mode=replace(best.mode, expansion=exact))
        result = self.find_conditional_mode(best.z_scores, warm_start, tolerance=1e-6)
        return replace(result, has_converged=best.has_converged)

    def sample_nodes(
        self, best: ConditionalMode, rng: np.random.Generator
    ) -> tuple[list[ConditionalMode], Floats]:
        return self._build_approximation(best).sample_nodes(best, rng)

    def _build_approximation(self, anchor: ConditionalMode) -> LaplaceEvidence:
        """Map the subsample's information by the congruence that makes it exact at `anchor`."""
        exact = anchor.mode.expansion
        ridge = np.diag(_RIDGE + 1e-12 * exact.information.diagonal())
        sampled = self.expand_sample(anchor.hyperparameters, exact.point).information + ridge
        factor = np.linalg.cholesky(exact.information + ridge)
        inverse = np.linalg.inv(factor)
        variances, axes = np.linalg.eigh(inverse @ sampled @ inverse.T)
        correction = factor @ axes / np.sqrt(np.maximum(variances, 1e-15)) @ axes.T @ inverse

        def expand(hyperparameters: ParameterValues, point: Floats) -> QuadraticExpansion:
            sampled = self.expand_sample(hyperparameters, point).information + ridge
            return self._expand_gradient(
                hyperparameters, point, correction @ sampled @ correction.T
            )

        return LaplaceEvidence(
            self.space, expand, min_tolerance=_NEWTON_TOLERANCE, max_node_count=_NODE_COUNT
        )

    def _expand_gradient(
        self, hyperparameters: ParameterValues, point: Floats, information: Floats
    ) -> QuadraticExpansion:
        """Compute the exact log-likelihood and gradient, without forming the design matrix."""
        terms, (basis, offset) = self.terms, self.get_coefficient_map(hyperparameters)
        sizes = [len(term.columns) for term in terms.by_name.values()]
        blocks = np.split((basis @ point + offset)[None], np.cumsum(sizes)[:-1], axis=1)
        utility = terms.sum_terms(hyperparameters | dict(zip(terms.by_name, blocks, strict=True)))

        def multiply_jacobian(residuals: Floats) -> Floats:
            transformed = terms.model.transform_utility(
                residuals[None], hyperparameters, terms.design
            )
            products = {x.name: x.columns @ residuals for x in terms.constant_terms}
            for term in terms.hyperparameter_dependent_terms:
                products[term.name] = term.columns @ transformed[0]
            return np.concatenate([products[name] for name in terms.by_name]) @ basis

        jacobian = LinearOperator((len(point), utility.size), multiply_jacobian, dtype=float)
        return expand_logit_likelihood(point, utility[0], jacobian, terms.design, None, information)
