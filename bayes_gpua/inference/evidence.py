"""Hyperparameter inference by the Laplace approximation to the marginal likelihood (evidence)."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import product

import numpy as np
from scipy.optimize import BFGS

from bayes_gpua.arrays import Floats
from bayes_gpua.errors import NotIdentifiedError
from bayes_gpua.inference.importance_sampling import SobolNormalProposal, adapt_proposal
from bayes_gpua.inference.newton import MODE_TOLERANCE, Mode, QuadraticExpansion, run_newton
from bayes_gpua.inference.parameters import ParameterSpace, ParameterValues
from bayes_gpua.inference.resampling import resample_systematic, sample_moment_matched_normal
from bayes_gpua.kernels.finite_differences import estimate_jacobian

MIN_DRAW_COUNT = 4
_GRID_Z_SCORES = (0.0, -1.0, 1.0, -2.0, 2.0)
_WIDE_Z_SCORE = 2.0
_MAX_ITERATIONS = 100
_MAX_RUNS = 5
_MAX_Z_SCORE = 6.0
_LOG_EVIDENCE_TOLERANCE = 1e-3


@dataclass(frozen=True)
class ConditionalMode:
    """The posterior mode of the scaled coefficients, given the hyperparameters."""

    z_scores: Floats
    hyperparameters: ParameterValues
    mode: Mode
    has_converged: bool = True  # Of the search over `z_scores`.

    @property
    def log_posterior(self) -> float:
        """The log marginal posterior density of `z_scores`, up to a constant."""
        return self.mode.log_evidence - 0.5 * float(self.z_scores @ self.z_scores)


@dataclass(frozen=True, eq=False)
class LaplaceEvidence:
    """The hyperparameters' posterior, with the coefficients integrated out by Laplace's method.

    Attributes:
        space: The parameters and their priors.
        expand: Expands the log-likelihood at given hyperparameters and scaled coefficients.
        min_tolerance: A lower bound on the tolerance of Newton's method.
        max_node_count: An upper bound on the number of integration nodes.
        is_searched: If False, `maximize` keeps the hyperparameters at their prior medians.
    """

    space: ParameterSpace
    expand: Callable[[ParameterValues, Floats], QuadraticExpansion]
    min_tolerance: float = field(default=0.0, kw_only=True)
    max_node_count: int = field(default=128, kw_only=True)
    is_searched: bool = field(default=True, kw_only=True)

    def find_conditional_mode(
        self, z_scores: Floats, warm_start: ConditionalMode | None, tolerance: float = 1e-10
    ) -> ConditionalMode:
        hyperparameters = self.space.compute_hyperparameters(z_scores)
        mean, sd = self.space.compute_prior_moments(hyperparameters)
        expand = partial(self.expand, hyperparameters)
        if warm_start is None:
            start = expand(self.space.compute_initial_point(hyperparameters))
        elif (z_scores != warm_start.z_scores)[self.space.is_in_likelihood].any():
            start = expand(warm_start.mode.expansion.point)
        else:
            start = warm_start.mode.expansion
        try:
            mode = run_newton(expand, start, mean, sd, max(tolerance, self.min_tolerance))
        except NotIdentifiedError:
            # The search may try a prior so wide that a nonlinear model has no mode. Reject it.
            if warm_start is None or (z_scores == warm_start.z_scores).all():
                raise
            mode = replace(warm_start.mode, log_evidence=-np.inf)
        return ConditionalMode(z_scores.copy(), hyperparameters, mode)

    def maximize(self, start: ConditionalMode | None = None) -> ConditionalMode:
        """Find the mode of the hyperparameters, and the conditional mode there."""
        best = self.find_conditional_mode(np.zeros(self.space.hyperparameter_count), start)
        if not (self.space.hyperparameter_count and self.is_searched):
            return best
        # Several terms can often absorb the same lack of fit. Start from the best one, or else
        # the first to grow keeps it.
        scale_axes = [
            indices.start
            for item, indices in self.space.hyperparameter_slices
            if item.labels is None and not item.is_in_likelihood
        ]
        starts = _WIDE_Z_SCORE * np.eye(len(best.z_scores))[scale_axes]
        trials = [self._evaluate_candidate(z_scores, best, 1e-2) for z_scores in starts]
        best = max([best, *trials], key=lambda x: x.log_posterior)
        # Bandwidths often have several local maxima on diagonal ridges, so search a grid first.
        axes = np.flatnonzero(self.space.is_in_likelihood)[:2]
        for grid_point in filter(any, product(_GRID_Z_SCORES, repeat=len(axes))):
            z_scores = best.z_scores.copy()
            z_scores[axes] = grid_point
            trial = self._evaluate_candidate(z_scores, best, 1e-2)
            best = max(best, trial, key=lambda x: x.log_posterior)
        for _ in range(_MAX_RUNS):  # A stale inverse Hessian can stop a run short of the mode.
            previous, best = best, self._run_bfgs(best)
            if is_stalled := best.log_posterior < previous.log_posterior + MODE_TOLERANCE:
                break
        has_converged = is_stalled and np.abs(best.z_scores).max() < _MAX_Z_SCORE - 1e-9
        return replace(self.find_conditional_mode(best.z_scores, best), has_converged=has_converged)

    def sample_nodes(
        self, best: ConditionalMode, rng: np.random.Generator
    ) -> tuple[list[ConditionalMode], Floats]:
        """Return integration nodes for the hyperparameters around `best`, and their weights."""
        if not (size := self.space.hyperparameter_count):
            return [best], np.ones(1)

        def estimate_gradient(z_scores: Floats) -> Floats:
            return self._estimate_gradient(self.find_conditional_mode(z_scores, best, 1e-3))

        def evaluate_nodes(points: Floats) -> tuple[Floats, list[ConditionalMode]]:
            nodes = [self.find_conditional_mode(point, best, 0.05) for point in points]
            return np.array([node.log_posterior for node in nodes]), nodes

        gradient = self._estimate_gradient(best)
        precision = -estimate_jacobian(estimate_gradient, best.z_scores, gradient, 0.1)
        eigenvalues, axes = np.linalg.eigh((precision + precision.T) / 2)
        proposal = SobolNormalProposal(best.z_scores, axes / np.sqrt(np.maximum(eigenvalues, 1)))
        node_count = min(32 if size == 1 else 64 if size <= 3 else 128, self.max_node_count)
        _, sample = adapt_proposal(
            proposal, evaluate_nodes, node_count, rng, max_rounds=3, target_efficiency=0.25
        )[-1]
        return sample.outputs, sample.weights

    def sample_parameters(
        self, best: ConditionalMode, draw_count: int, rng: np.random.Generator
    ) -> tuple[Floats, Floats]:
        """Resample z-scores from the nodes, and draw normal scaled coefficients given each."""
        # The minimum count means that only the mode is needed, so skip the costly nodes.
        needs_nodes = draw_count > MIN_DRAW_COUNT
        nodes, weights = self.sample_nodes(best, rng) if needs_nodes else ([best], np.ones(1))
        node_indices = resample_systematic(weights, draw_count, rng.random())
        points = sample_moment_matched_normal(draw_count, self.space.coefficient_count, rng)
        for index in np.unique(node_indices):
            mode, rows = nodes[index].mode, node_indices == index
            points[rows] = mode.point + points[rows] @ mode.covariance_factor.T
        return np.array([node.z_scores for node in nodes])[node_indices], points

    def _evaluate_candidate(
        self, z_scores: Floats, best: ConditionalMode, tolerance: float
    ) -> ConditionalMode:
        """Stop Newton's method once twice its predicted increase would not reach `best`."""
        trial = best
        for stage_tolerance in (np.inf, 30, 3, 0.3, tolerance):
            try:
                trial = self.find_conditional_mode(z_scores, trial, stage_tolerance)
            except NotIdentifiedError:
                return replace(trial, mode=replace(trial.mode, log_evidence=-np.inf))
            if trial.log_posterior + trial.mode.predicted_increase + 0.5 < best.log_posterior:
                break
        return trial

    def _run_bfgs(self, current: ConditionalMode) -> ConditionalMode:
        """Run BFGS with a backtracking line search that needs no gradients.

        A gradient is inexact and costs one fit per hyperparameter. SciPy's line searches evaluate
        too many of them, and stop early on narrow ridges.
        """
        inverse_hessian = BFGS(exception_strategy="damp_update")
        inverse_hessian.initialize(len(current.z_scores), "inv_hess")
        gradient = self._estimate_gradient(current)
        # The evidence is inexact in proportion to the distance from the conditional mode.
        tolerance = max(_LOG_EVIDENCE_TOLERANCE, self.min_tolerance**0.5)
        for _ in range(_MAX_ITERATIONS):
            step, z_scores = inverse_hessian.dot(gradient), current.z_scores
            step /= max(np.abs(step).max(), 1)
            step = np.clip(z_scores + step, -_MAX_Z_SCORE, _MAX_Z_SCORE) - z_scores
            while (increase := gradient @ step) > tolerance:
                trial = self._evaluate_candidate(z_scores + step, current, 1e-5)
                if trial.log_posterior > current.log_posterior + 0.1 * increase:
                    break
                step /= 3
            else:
                return current
            current, previous_gradient, gradient = trial, gradient, self._estimate_gradient(trial)
            inverse_hessian.update(step, previous_gradient - gradient)
        return current

    def _estimate_gradient(self, current: ConditionalMode) -> Floats:
        """Differentiate with the expansion point fixed, which needs no Newton iterations."""

        def compute_log_posterior(z_scores: Floats) -> float:
            return self.find_conditional_mode(z_scores, current, np.inf).log_posterior

        return np.nan_to_num(
            estimate_jacobian(compute_log_posterior, current.z_scores, current.log_posterior, 1e-4)
        )
