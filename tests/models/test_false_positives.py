"""The defaults avoid the false positives of the paper's linear model."""

from itertools import product

import numpy as np
import pandas as pd
import pytest

import bayes_gpua as bg
from benchmarks.calibration import false_positives as false_claims
from tests.models import null_data

pytestmark = pytest.mark.filterwarnings("ignore::bayes_gpua.FitWarning")
# These take minutes for 30 data sets, so only `make calibrate` runs them.
BENCHMARK_PREFIXES = (
    "The same",
    "Tastes",
    "Tailored",
    "Middle",
    "Error",
    "Attributes",
    "Linear logit,",
)
TESTED_PROCESSES = [x for x in false_claims.PROCESSES if not x.startswith(BENCHMARK_PREFIXES)]


def count_intervals_covering_zero(model):
    covered = 0
    for seed in range(10):
        data = null_data.simulate_concave_fixed_sets(np.random.default_rng(seed))
        fit = model.fit(data, method="map", draws=300, seed=seed)
        effect = bg.context_effect(fit, **null_data.CONTEXT_QUERY)
        covered += effect.lower <= 0 <= effect.upper
    return covered


def test_concave_value_causes_false_positives_only_with_linear_features():
    assert count_intervals_covering_zero(bg.GPUA("x1 + x2", features=bg.Linear())) <= 2
    assert count_intervals_covering_zero(bg.GPUA("x1 + x2")) >= 8


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "method"),
    [*product(TESTED_PROCESSES, ["map"]), ("Nonlinear utility, three choice sets", "nuts")],
)
def test_false_positive_rate_is_within_binomial_error_of_five_percent(name, method):
    """A smaller run of what `make calibrate` counts."""
    result = pd.DataFrame(
        [false_claims.estimate_intervals(name, method, seed) for seed in range(30)]
    )
    assert false_claims.count_intervals_excluding_zero(
        result, "effect"
    ) <= false_claims.compute_max_false_positives(len(result))


def test_context_effect_reports_confounding_with_heterogeneity():
    rng = np.random.default_rng(0)
    for simulate, is_confounded in (
        (null_data.simulate_two_segments, True),
        (null_data.simulate_option_loyalty, False),
    ):
        fit = bg.GPUA("x1 + x2", tastes=None).fit(simulate(rng), method="map", draws=50, seed=0)
        text = repr(bg.context_effect(fit, **null_data.CONTEXT_QUERY))
        assert ("one choice per person" in text) == is_confounded
