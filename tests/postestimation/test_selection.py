import numpy as np
import pytest

from bayes_gpua.postestimation.selection import correct_for_selection
from bayes_gpua.results.estimate import Estimate


@pytest.mark.parametrize("true_sd", [0, 1, 10])
def test_corrected_maximum_is_unbiased_and_covers_true_value(true_sd):
    rng, errors, is_covered = np.random.default_rng(0), [], []
    for _ in range(400):
        true_values = rng.normal(0, true_sd, 20)
        estimates = rng.normal(true_values)
        draws, best = rng.normal(estimates, size=(200, 20)), estimates.argmax()
        selected = Estimate.of(estimates[best], draws[:, best])
        result = correct_for_selection(selected, estimates, draws)[0]
        errors.append(result.estimate - true_values[best])
        is_covered.append(result.lower < true_values[best] < result.upper)
    # Without the correction, the bias is 1.87 for equal candidates.
    assert abs(np.mean(errors)) < 0.25
    assert np.mean(is_covered) > 0.92


def test_certain_winner_is_unchanged():
    draws = np.random.default_rng(0).normal([0, 100], size=(50, 2))
    selected = Estimate.of(100, draws[:, 1])
    assert correct_for_selection(selected, np.array([0, 100]), draws) == (selected, ())
