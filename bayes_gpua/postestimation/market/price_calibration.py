"""Allow for error in the shape of a model's price response, which decides the best price.

If price sensitivity is skewed, a model with one slope, or with normal slopes, can fit the shares
well and still misplace the best price by far more than its posterior suggests. So the training
choices are regressed on functions of price, with the model's log probabilities as the offset.
"""

from typing import Any

import numpy as np
from scipy.optimize import minimize

from bayes_gpua.arrays import Floats
from bayes_gpua.data.choice.choice_data import ChoiceData
from bayes_gpua.inference.resampling import sample_moment_matched_normal
from bayes_gpua.io.tables import parse_numbers
from bayes_gpua.postestimation.market.revenue import RevenueScenarios
from bayes_gpua.postestimation.simulator.market import Market

_MAX_ROW_COUNT = 40_000
_OFFSET_DRAW_COUNT = 16
_SCENARIO_DRAW_COUNT = 64
_DRAW_COUNT = 400


def calibrate_earnings(scenarios: RevenueScenarios, price: str) -> Floats:
    """Compute the earnings under draws of the residual price response. Shape: (draw, scenario)."""
    market, data, starts = scenarios.market, scenarios.data, scenarios.data.starts[:-1]
    probabilities = market.fit.average(scenarios.predict_purchases, _SCENARIO_DRAW_COUNT)
    assumed_outside = np.maximum(1 - np.add.reduceat(probabilities, starts), 0)
    basis = _build_basis(market, price, data, probabilities)
    if scenarios.model.outside_share:  # Forced choices identify no constant against it.
        basis -= np.average(basis, axis=1, weights=probabilities, keepdims=True)

    def compute_earnings(coefficients: Floats) -> Floats:
        worths = probabilities * np.exp(coefficients @ basis)
        totals = np.add.reduceat(worths, starts) + assumed_outside
        return scenarios.compute_revenue(worths / totals[data.task_of_row])

    return np.array([compute_earnings(x) for x in _sample_coefficients(market, price)])


def _sample_coefficients(market: Market, price: str) -> Floats:
    """Draw from a normal approximation with standard normal priors, clustered by person."""
    fit, data = market.fit, _select_training_tasks(market)
    assert data.counts is not None
    # Without `Fit.predictor`'s correction of the integration error, which costs far more.
    predictor: Any = market.training.model.build_predictor(fit.state, data, new_people=True)
    probabilities = fit.average(predictor.compute_probabilities, _OFFSET_DRAW_COUNT)
    basis = _build_basis(market, price, data, probabilities)
    offset = np.log(probabilities + 1e-300)
    starts, tasks = data.starts[:-1], data.task_of_row
    counts, totals = data.counts * data.weights[tasks], (data.choosers * data.weights)[tasks]

    def compute_log_probabilities(coefficients: Floats) -> Floats:
        utility = offset + coefficients @ basis
        return utility - np.logaddexp.reduceat(utility, starts)[tasks]

    def compute_loss(x: Floats) -> tuple[Floats, Floats]:
        log_p = compute_log_probabilities(x)
        return x @ x / 2 - counts @ log_p, x - basis @ (counts - totals * np.exp(log_p))

    estimate = minimize(compute_loss, np.zeros(len(basis)), jac=True).x
    p, identity = np.exp(compute_log_probabilities(estimate)), np.eye(len(basis))
    centered = basis - np.add.reduceat(basis * p, starts, axis=1)[:, tasks]
    covariance = np.linalg.inv((centered * p * totals) @ centered.T + identity)
    if data.person_of_task is not None and data.is_panel:
        scores = np.array([np.bincount(data.person_of_task[tasks], x * counts) for x in centered])
        covariance = covariance @ (scores @ scores.T + identity) @ covariance
    standard = sample_moment_matched_normal(_DRAW_COUNT, len(basis), np.random.default_rng(0))
    noise = standard @ np.linalg.cholesky(covariance).T
    return estimate + noise


def _build_basis(market: Market, price: str, data: ChoiceData, probabilities: Floats) -> Floats:
    """Build a quadratic in price, and the leading term of variance in the price coefficient.

    That term is the squared distance from the task's expected price (McFadden and Train's
    artificial variable). Shape: (4, row).
    """
    low, high = market.training.get_range(price, market.group)
    # The training data say nothing beyond their range, so the basis is constant there.
    prices = np.where(data.is_outside, 0, parse_numbers(data.frame[price]).clip(low, high))
    x, starts = (2 * prices - low - high) / (high - low or 1.0), data.starts[:-1]
    totals = np.add.reduceat(probabilities, starts) + 1e-300
    means = np.add.reduceat(probabilities * x, starts) / totals
    quadratic = np.array([np.ones_like(x), x, x**2]) * ~data.is_outside
    return np.vstack([quadratic, (x - means[data.task_of_row]) ** 2])


def _select_training_tasks(market: Market) -> ChoiceData:
    """Select the tasks of the market's group, evenly thinned if there are many."""
    data = market.training.data
    if (column := data.roles.group) is not None:
        data = data.subset(data.frame[column].to_numpy()[data.starts[:-1]] == market.group)
    return data.subset(np.arange(0, data.n_tasks, 1 + data.n_rows // _MAX_ROW_COUNT))
