"""The hyperparameter search on large data, against exact Laplace evidence."""

import numpy as np
import pandas as pd
import pytest

import bayes_gpua as bg
from bayes_gpua.inference.evidence import LaplaceEvidence
from bayes_gpua.models.likelihood.subsampled_evidence import SubsampledEvidence


@pytest.fixture(scope="module")
def posterior():
    """Weighted tasks with phantoms, and a level that is too rare for the subsample."""
    rng, (task, option) = np.random.default_rng(0), np.indices((6000, 4)).reshape(2, -1)
    frame = pd.DataFrame(rng.normal(size=(len(task), 2)), columns=["x", "y"]).assign(
        task=task,
        option=option,
        rare=np.isin(np.arange(len(task)), [4, 400]) * 1.0,
        phantom=(option == 3) & (task % 5 == 0),
        weight=1.0 + task % 2,
    )
    roles = {"task": "task", "option": "option", "phantom": "phantom", "weight": "weight"}
    truth = bg.GPUA("x + y", features=bg.Linear(), eta=0.5, xi=1)
    data = truth.simulate(bg.ChoiceData.from_long(frame, **roles), b=6, w=[1, -1], seed=0)
    return bg.GPUA("x + y + rare", features=bg.Smooth(6), tastes=None).build_posterior(data)


def test_mode_and_node_densities_match_the_exact_evidence(posterior):
    assert isinstance(posterior.evidence, SubsampledEvidence)
    exact = LaplaceEvidence(posterior.space, posterior.expand_log_likelihood)
    best = posterior.posterior_mode
    expected = exact.find_conditional_mode(best.z_scores, None)
    np.testing.assert_allclose(best.mode.point, expected.mode.point, atol=1e-3)
    assert best.log_posterior > exact.maximize().log_posterior - 0.1
    nodes, _ = posterior.evidence.sample_nodes(best, np.random.default_rng(0))
    for node in nodes[:8]:
        expected = exact.find_conditional_mode(node.z_scores, best)
        assert node.log_posterior == pytest.approx(expected.log_posterior, abs=0.25)
