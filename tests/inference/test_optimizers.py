"""The optimizers, on objectives where a plain Newton step or line search fails."""

import numpy as np
import pandas as pd
import pytest
from scipy.optimize import minimize

import bayes_gpua as bg
from bayes_gpua.inference import newton
from bayes_gpua.inference.evidence import LaplaceEvidence
from bayes_gpua.inference.joint_mode import run_fisher_scoring
from bayes_gpua.inference.newton import QuadraticExpansion, run_newton
from bayes_gpua.inference.parameters import CoefficientBlock, Hyperparameter, ParameterSpace
from tests.results import saved_fits


def test_newton_converges_along_gradient_discontinuity():
    information, center = np.array([[2.0, 1.5], [1.5, 2.0]]), np.array([1.0, 2.0])

    def expand_objective(x):
        gradient = information @ (center - x)
        value = -0.5 * (center - x) @ gradient - 50 * abs(x[0])
        return QuadraticExpansion(x, value, gradient - [50 * np.sign(x[0]), 0], information)

    start = expand_objective(np.array([0.3, -3.0]))
    mode = run_newton(expand_objective, start, np.zeros(2), np.full(2, 1e6))
    assert mode.point == pytest.approx([0, 2 + 1.5 / 2], abs=0.01)


@pytest.mark.parametrize("currency_factor", [1e-4, 1, 1e7])
def test_prospect_theory_reaches_maximum_likelihood_in_any_currency(currency_factor):
    rng = np.random.default_rng(0)
    gain, loss, sure = rng.uniform(0, [[40], [30], [5]], (3, 600))
    p = rng.uniform(size=600)

    def compute_log_odds(alpha, loss_aversion, sensitivity):
        return sensitivity * (p * gain**alpha - (1 - p) * loss_aversion * loss**alpha - sure**alpha)

    sign = np.sign(compute_log_odds(0.8, 2, 0.4) + rng.logistic(size=600))
    expected = minimize(
        lambda z: np.logaddexp(0, -sign * compute_log_odds(*np.exp(z))).sum(), np.log([0.8, 2, 0.4])
    )
    table = pd.DataFrame({"x_a": gain, "y_a": -loss, "x_b": sure, "y_b": 0}) * currency_factor
    table = table.assign(p_a=p, p_b=1, choice=np.where(sign > 0, "a", "b"))
    data = bg.LotteryData.from_wide(
        table, options=["a", "b"], outcome=["x", "y"], probability=["p", None], choice="choice"
    )
    fit = bg.ProspectTheory(weighting="linear", unit=1, c=0).fit(data, method="map", draws=4)
    assert 600 * fit.score()["log_likelihood"] == pytest.approx(-expected.fun, abs=1e-4)
    assert not fit.notes


@pytest.mark.parametrize("model", [bg.Logit("price"), bg.RandomRegret("price")])
def test_stalled_search_is_reported(model, monkeypatch):
    monkeypatch.setattr(newton, "_search_line", lambda expand, mode, mean, sd: (mode, mode, 0.0))
    with pytest.warns(bg.FitWarning, match="did not converge"):
        model.fit(saved_fits.build_choice_data(), method="map", draws=4)


def test_fisher_scoring_does_not_accept_damped_steps_far_from_mode():
    """A kink in the first coordinate damps every step, while the second is far from 100."""

    def compute_score(point):
        return np.array([-1000 * np.sign(point[0]), 100 - point[1]]), np.eye(2)

    space = ParameterSpace([], [CoefficientBlock("w", ["first", "second"], np.eye(2), 1e6)])
    mode = run_fisher_scoring(space, compute_score, np.array([0.3, -1e3]))
    assert not mode.has_converged or mode.point[1] == pytest.approx(100, abs=1)


def test_no_integration_node_exceeds_mode_on_narrow_ridge(data_dir):
    evidence = bg.GPUA("x1 + x2", tastes=None).build_posterior(bg.datasets.noguchi()).evidence
    best = evidence.maximize()
    nodes, _ = evidence.sample_nodes(best, np.random.default_rng(0))
    assert max(node.log_posterior for node in nodes) < best.log_posterior + 1


def test_evidence_search_finds_off_axis_maximum():
    """A local search, or a scan along either axis, would find only the lower maximum."""

    def expand_objective(hyperparameters, point):
        location = np.array([hyperparameters["first"], hyperparameters["second"]])
        maxima = [(5, [1.0, 0.0]), (14, [-2.0, -1.0])]
        value = sum(size * np.exp(-4 * ((location - center) ** 2).sum()) for size, center in maxima)
        return QuadraticExpansion(point, value - 0.5 * point @ point, -point, np.eye(1))

    hyperparameters = [Hyperparameter(name, bg.Normal(0, 1)) for name in ("first", "second")]
    space = ParameterSpace(hyperparameters, [CoefficientBlock("w", None, np.eye(1), 1.0)])
    best = LaplaceEvidence(space, expand_objective).maximize()
    assert best.z_scores == pytest.approx([-2, -1], abs=0.05)
