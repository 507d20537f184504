"""The outside option is excluded from scaling and similarity, and unaffected by context."""

import numpy as np
import pandas as pd
import pytest
from scipy.special import expit, logsumexp, softmax

import bayes_gpua as bg
from tests import reference_gpua
from tests.inference.test_gibbs import build_panel

MODEL = bg.GPUA("price + quality", features=bg.Linear(), eta=0.2, xi=0.8)
TRUTH = {"b": 6.0, "w": np.array([-0.04, 0.6]), "outside": 0.5, "nest_scale": 0.6}


def build_scenarios(task_count):
    frame = reference_gpua.build_ragged_frame(0, task_count, sizes=(1, 6))
    data = bg.ChoiceData.from_long(frame, task="task", option="option", outside="none")
    return data.with_counts(8 * data.is_outside)


def test_probabilities_match_reference_nest():
    data = build_scenarios(40)
    offered = data.frame[~data.is_outside]
    offered = offered.assign(count=1 / offered.groupby("task")["task"].transform("size"))
    x, scale = reference_gpua.standardize_columns(offered, ["price", "quality"])
    expected = []
    for rows in offered.groupby("task", sort=False).indices.values():
        worth = x[rows] @ (TRUTH["w"] * scale)
        inclusive = logsumexp(offered[["price", "quality"]].to_numpy()[rows] @ TRUTH["w"])
        is_purchase = expit(TRUTH["nest_scale"] * inclusive - TRUTH["outside"])
        expected += [
            *is_purchase
            * softmax(reference_gpua.compute_hat_matrix(x[rows], 0.2, 0.8) @ (TRUTH["b"] + worth)),
            1 - is_purchase,
        ]
    predictor = MODEL.resolve_defaults(data).build_predictor(
        MODEL.resolve_defaults(data).build_posterior(data).state, data
    )
    np.testing.assert_allclose(predictor.compute_probabilities(TRUTH), expected)


def test_nest_is_recovered_and_b_does_not_change_outside_share():
    fit = MODEL.fit(MODEL.simulate(build_scenarios(400), TRUTH, seed=0), method="map", seed=0)
    summary = fit.summary()
    assert (np.abs(summary["estimate"] - np.hstack(list(TRUTH.values()))) < 3 * summary["sd"]).all()
    options = pd.DataFrame({"price": [100, 101, 140], "quality": [3, 3, 5]}, index=list("abc"))
    without_context, with_context = (
        fit.predictor(options).compute_probabilities({**TRUTH, "b": b}) for b in (0, 50)
    )
    assert with_context[-1] == pytest.approx(without_context[-1])
    assert with_context[2] < without_context[2] / 2


@pytest.mark.parametrize("transfer", [False, True])
def test_jacobian_under_the_nest_matches_finite_differences(transfer):
    data = build_panel(outside=True, phantoms=True, group="region")
    model = bg.GPUA("price + size + brand + income", tastes=None, transfer=transfer)
    posterior, rng = model.build_posterior(data), np.random.default_rng(0)
    space = posterior.space
    hyperparameters = space.compute_hyperparameters(rng.normal(size=space.hyperparameter_count))
    point, direction = rng.normal(0, 0.3, (2, space.coefficient_count))
    utility, jacobian, basis = posterior.linearize_utility(hyperparameters, point)
    values = space.compute_values(hyperparameters, point + np.outer([-1e-6, 0, 1e-6], direction))
    low, center, high = posterior.terms.compute_unmasked_utility(values)
    np.testing.assert_allclose(utility, center, atol=1e-9)
    np.testing.assert_allclose(basis @ direction @ jacobian, (high - low) / 2e-6, atol=1e-5)
