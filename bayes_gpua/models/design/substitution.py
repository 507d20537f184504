"""Substitution: the departure from the logit that tastes cause if they vary from task to task.

Such tastes, which include those of persons who chose once, make similar options compete. That
shifts shares as a negative context effect would, yet is random utility. A preliminary mixed logit
gives the shift's shape as one column, so the model stays linear and integrates over nothing.
"""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from scipy.optimize import minimize

from bayes_gpua.arrays import Floats, Ints
from bayes_gpua.inference.resampling import sample_sobol_normal
from bayes_gpua.io.stored_types import register_stored_type
from bayes_gpua.kernels.indexed_sums import apply_sparse_map
from bayes_gpua.kernels.softmax import (
    MASKED_UTILITY,
    compute_residuals,
    log_mean_exp,
    log_softmax,
    softmax,
)
from bayes_gpua.models.design.choice_design import ChoiceDesign
from bayes_gpua.models.design.logit_expansion import center_gradients
from bayes_gpua.models.design.preliminary_logit import PreliminaryLogit, fit_linear_trend
from bayes_gpua.models.design.term import Term
from bayes_gpua.results.protocols import Draw

_NODE_COUNT = 32
_MIN_Z_SCORE = 1.0  # Weaker evidence of heterogeneity cannot pass for a significant context effect.
_PRIOR_SD = 0.7  # About a coefficient of 1, which reproduces the preliminary mixed logit.
_TASTE_PRIOR_SD = 1.5  # Of each scaled standard deviation and factor loading.


@register_stored_type("SubstitutionState")
@dataclass(frozen=True, eq=False)
class SubstitutionState:
    """A mixed logit in which every task has its own normal tastes.

    Attributes:
        column_indices: The standardized columns whose coefficients vary.
        slopes: Their coefficients at each integration node, of shape (node, column).
        curve_coefficients: Those of the leading columns of the term `curve`.
        trend: The result of `fit_linear_trend` for the log probability ratio.
        task_share: The share of the variation that is not between persons. It scales the column.
    """

    column_indices: Ints
    slopes: Floats
    curve_coefficients: Floats
    trend: Floats
    task_share: float

    @classmethod
    def from_logit(cls, logit: PreliminaryLogit, has_person_tastes: bool) -> Self | None:
        """Fit the mixed logit, or return None if a score test finds no variation between tasks.

        Args:
            logit: The context-free logit of the training tasks.
            has_person_tastes: Whether the model already has the variation between persons.
        """
        design, size = logit.design, len(logit.column_indices)
        x, curve = np.split(logit.columns, [size])
        deviations = center_gradients(x, logit.probabilities, design.layout)
        # To first order in their variance, tastes add this column to the utility.
        (score,), ((variance,),) = logit.compute_score((deviations**2).sum(axis=0, keepdims=True))
        min_score = _MIN_Z_SCORE * np.sqrt(max(variance, 1e-9))
        if score < min_score:
            return None
        direction = np.linalg.eigh((deviations * logit.residuals) @ deviations.T)[1][:, -1]
        direction *= np.copysign(1, direction[0])
        task_score = _compute_task_score(logit, direction) if has_person_tastes else score
        if task_score < min_score:
            return None
        slopes, curve_coefficients = _fit_mixed_logit(logit, direction, by_person=False)[:2]
        slopes, share = slopes / logit.scales, float(min(task_score / score, 1))
        no_trend = np.zeros(len(design.standardized_columns))
        state = cls(logit.column_indices, slopes, curve_coefficients, no_trend, 1.0)
        (trend,) = fit_linear_trend(design, state.compute_column(design, curve)[None])
        return replace(state, trend=trend, task_share=share)

    def compute_column(self, design: ChoiceDesign, curve: Floats) -> Floats:
        """Compute the log ratio of the mixed logit's probabilities to those at its mean tastes."""
        x, layout = design.standardized_columns[self.column_indices], design.layout
        mask = design.inside_mask * design.choosable_mask
        offset = self.curve_coefficients @ curve + MASKED_UTILITY * (1 - mask)
        blocks = design.split_into_blocks(self.slopes)
        total = sum(softmax(block @ x + offset, layout).sum(axis=0) for block in blocks)
        log_logit = log_softmax(self.slopes.mean(axis=0, keepdims=True) @ x + offset, layout)[0]
        log_ratio = np.log(total / len(self.slopes) + 1e-300) - log_logit
        return self.task_share * (log_ratio - self.trend @ design.standardized_columns) * mask

    def build_term(self, design: ChoiceDesign, curve: Floats) -> Term:
        column = self.compute_column(design, curve)[None]
        # As `is_context`, it stays out of the inclusive value, which must not depend on the set.
        term = Term("substitution", None, column, _PRIOR_SD, is_context=True, is_standardized=False)
        return replace(term, prior_mean=1.0)


def remove_substitution(draw: Draw) -> Draw:
    """Zero a positive `substitution`. No tastes give a negative one, so that remains as context."""
    names = {"substitution", "substitution_class"}.intersection(draw)
    clipped = {name: np.minimum(draw[name], 0) for name in names if np.any(draw[name] > 0)}
    return {**draw, **clipped} if clipped else draw


def _compute_task_score(logit: PreliminaryLogit, direction: Floats) -> float:
    """Compute the score of the variance between tasks, given tastes that vary between persons."""
    _, _, probabilities, residuals = _fit_mixed_logit(logit, direction, by_person=True)
    x, layout = logit.columns[: len(direction)], logit.design.layout
    columns = [(center_gradients(x, p, layout) ** 2).sum(axis=0) for p in probabilities]
    return float((columns * residuals).sum(axis=0) @ logit.design.task_weights[layout.task_of_row])


def _fit_mixed_logit(
    logit: PreliminaryLogit, direction: Floats, *, by_person: bool
) -> tuple[Floats, Floats, Floats, Floats]:
    """Find the mode of a mixed logit whose covariance is diagonal plus one factor.

    Args:
        logit: The logit to start from.
        direction: The initial direction of the factor.
        by_person: Whether a person keeps their tastes in all tasks. The fit is then unweighted.

    Returns:
        The scaled slopes, of shape (node, column); the curve's coefficients; and the probabilities
        and the posterior-weighted residuals, both of shape (node, row).
    """
    design, size, start = logit.design, len(direction), logit.mode.point
    x, curve = np.split(logit.columns, [size])
    nodes = sample_sobol_normal(_NODE_COUNT // 2, size + 1, np.random.default_rng(0))
    nodes = np.vstack([nodes, -nodes]) / np.sqrt((nodes**2).mean(axis=0))
    factor_nodes, nodes = nodes[:, 0], nodes[:, 1:]
    prior_sd = np.append(logit.prior_sd, np.full(2 * size, _TASTE_PRIOR_SD))
    counts = design.counts if by_person else design.weighted_counts
    rows = np.flatnonzero(counts)
    # The likelihood is a product over persons, or over rows raised to their counts.
    unit = np.unique(design.chooser_index_by_row[rows] if by_person else rows, return_inverse=True)[
        1
    ]
    powers = np.ones(unit.max() + 1) if by_person else counts[rows]
    multipliers = counts[rows] / powers[unit]

    def evaluate_point(point: Floats) -> tuple[float, Floats, Floats, Floats, Floats]:
        mean, curve_coefficients, sd, loadings = np.split(point, [size, len(start), -size])
        slopes = mean + sd * nodes + np.outer(factor_nodes, loadings)
        offset = curve_coefficients @ curve + MASKED_UTILITY * (1 - design.choosable_mask)
        log_p = log_softmax(slopes @ x + offset, design.layout)
        by_node = apply_sparse_map(log_p, rows, unit, multipliers, len(powers))
        by_unit, node_counts = log_mean_exp(by_node), np.zeros_like(log_p)
        node_counts[:, rows] = np.exp(by_node - by_unit)[:, unit] * counts[rows] / _NODE_COUNT
        residuals = compute_residuals(node_counts, log_p, design.layout)
        return powers @ by_unit, slopes, curve_coefficients, log_p, residuals

    def compute_loss(point: Floats) -> tuple[float, Floats]:
        log_likelihood, *_, residuals = evaluate_point(point)
        by_slope = residuals @ x.T
        by_mean, by_curve = by_slope.sum(axis=0), curve @ residuals.sum(axis=0)
        by_sd, by_loading = (by_slope * nodes).sum(axis=0), factor_nodes @ by_slope
        gradient = np.concatenate([by_mean, by_curve, by_sd, by_loading]) - point / prior_sd**2
        log_posterior = log_likelihood - 0.5 * ((point / prior_sd) ** 2).sum()
        return -log_posterior / counts.sum(), -gradient / counts.sum()

    point = np.concatenate([start, np.full(size, 0.5 / np.sqrt(size)), 0.5 * direction])
    options = {"maxiter": 60, "gtol": 2e-4}
    point = minimize(compute_loss, point, jac=True, method="L-BFGS-B", options=options).x
    _, slopes, curve_coefficients, log_p, residuals = evaluate_point(point)
    return slopes, curve_coefficients, np.exp(log_p), residuals
