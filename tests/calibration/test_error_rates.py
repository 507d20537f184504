"""Error rates of the verdict and of model comparison, on simulated data."""

from collections import Counter

import pytest

import bayes_gpua as bg
from benchmarks.calibration import false_positives
from tests.evaluation.panels import FORMULA, simulate_panel

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::bayes_gpua.FitWarning")]


def count_verdicts(panel_count, b):
    return Counter(
        false_positives.run_verdict_trial(b, seed)["verdict"] for seed in range(panel_count)
    )


def test_heterogeneity_rarely_gives_context_verdict():
    counts = count_verdicts(panel_count=24, b=0)
    assert counts["context"] <= 0.05 * counts.total()
    assert counts["no sign"] >= 0.5 * counts.total()


def test_true_context_effect_is_detected():
    counts = count_verdicts(panel_count=12, b=10)
    assert counts["context"] >= 0.75 * counts.total()
    assert not counts["no sign"]


@pytest.mark.parametrize(
    ("true_model", "settings", "expected_worse"),
    [
        ("logit", {"tastes": "same"}, []),
        ("mixed logit", {"tastes": "normal"}, ["logit", "GP_UA"]),
        ("GP_UA", {"tastes": "same", "b": 10}, ["logit", "mixed logit"]),
    ],
)
def test_compare_picks_the_true_model_or_ties_with_one_that_contains_it(
    true_model, settings, expected_worse
):
    models = {
        "logit": bg.Logit(FORMULA),
        "mixed logit": bg.MixedLogit(FORMULA),
        "GP_UA": bg.GPUA(FORMULA, tastes=None),
    }
    for seed in range(5):
        data = simulate_panel(seed, persons=100, tasks=10, **settings)
        fits = {name: model.fit(data, method="map", seed=seed) for name, model in models.items()}
        standing = bg.compare(fits, draws=400)["standing"]
        assert set(standing.index[standing == "worse"]) == set(expected_worse)
