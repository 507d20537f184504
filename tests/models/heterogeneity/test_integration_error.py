"""Integration over random coefficients, against independent simulation."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from scipy.special import log_softmax, logsumexp, softmax
from scipy.stats import norm, qmc

import bayes_gpua as bg
from bayes_gpua.models.heterogeneity.random_coefficients import predictor as predictor_module

NAMES = [f"x{index}" for index in range(8)]
PERSON_COUNT, TASKS_PER_PERSON = 100, 8


@pytest.fixture(scope="module")
def fit():
    """A mixed logit with eight random coefficients of large variance."""
    rng, shape = np.random.default_rng(0), (PERSON_COUNT, TASKS_PER_PERSON, 3)
    x = rng.normal(size=(*shape, len(NAMES)))
    tastes = rng.normal(1, 1.5, (PERSON_COUNT, 1, 1, len(NAMES)))
    utility = (x * tastes).sum(axis=-1) + rng.gumbel(size=shape)
    rows = np.arange(utility.size)
    frame = pd.DataFrame(x.reshape(len(rows), -1), columns=NAMES).assign(
        person=rows // (3 * TASKS_PER_PERSON),
        task=rows // 3,
        option=rows % 3,
        chosen=(utility == utility.max(axis=-1, keepdims=True)).ravel(),
    )
    roles = {"task": "task", "option": "option", "choice": "chosen", "person": "person"}
    data = bg.ChoiceData.from_long(frame, **roles)
    return bg.MixedLogit(" + ".join(NAMES)).fit(data, method="map", seed=0, draws=32, chains=2)


def simulate_utility(draw, frame, node_count):
    """Shape: (node, task, option)."""
    z_scores = norm.ppf(qmc.Sobol(len(NAMES), rng=7).random(node_count))
    utility = (draw["w"] + draw["w_sd"] * z_scores) @ frame[NAMES].to_numpy().T
    return utility.reshape(node_count, -1, 3)


@pytest.mark.parametrize("has_optimum", [True, False])
def test_prediction_for_new_individuals_is_within_tolerance(fit, has_optimum):
    fit = fit if has_optimum else replace(fit, found=replace(fit.found, optimum={}))
    data = fit.data.subset(range(8))

    def simulate_shares(draw):
        return softmax(simulate_utility(draw, data.frame, 2**14), axis=-1).mean(axis=0).ravel()

    expected, draws = fit.evaluate(simulate_shares)
    actual = fit.average(fit.predictor(data, new_people=True).compute_probabilities)
    assert (np.abs(actual - expected) < np.maximum(0.001, 0.1 * draws.std(axis=0))).all()


def test_prediction_is_independent_of_other_tasks(fit):
    alone, together = (fit.predict(fit.data.subset(range(n)), new_people=True) for n in (1, 20))
    pd.testing.assert_frame_equal(alone, together[:3], check_categorical=False, rtol=1e-10)


def test_score_and_answers_use_the_corrected_probabilities(fit):
    data = fit.data.subset([0])
    predictor = fit.predictor(data, new_people=True)
    draw, expected = next(fit.draws()), fit.average(predictor.compute_probabilities)
    likelihood = np.exp(predictor.compute_log_likelihood(draw))
    assert likelihood == pytest.approx(predictor.compute_probabilities(draw) @ data.counts)
    effect = bg.context_effect(fit, data, target=0, competitor=1, added=2)
    assert effect.after.estimate == pytest.approx(expected[0] / expected[:2].sum())
    assert not effect.draws.any()


def test_node_limit_warns(fit, monkeypatch):
    monkeypatch.setattr(predictor_module, "_MAX_NODE_COUNT", 128)
    with pytest.warns(bg.FitWarning, match="integration error"):
        replace(fit).predict(fit.data.subset([0]), new_people=True)


def test_person_likelihood_matches_simulation(fit):
    draw, predictor = next(fit.draws("estimate")), fit.predictor(new_people=True)
    expected = 0
    for _, frame in fit.data.frame.groupby("person"):
        log_p = log_softmax(simulate_utility(draw, frame, 2**15), axis=-1).reshape(2**15, -1)
        expected += logsumexp(log_p @ frame["chosen"].to_numpy(float), b=2.0**-15)
    total = predictor.compute_log_likelihood(draw, "person").sum()
    assert total == pytest.approx(expected, abs=1)  # Without the offsets, the error is 1.9.
