"""NUTS at its default settings finds the parameters that made the data, and never diverges.

Other tests check each model's formula against one written out by hand. `-s` prints the figures.
"""

import pandas as pd
import pytest

import bayes_gpua as bg
from tests.models.panel_helpers import compute_z_scores, generate_panel_frame, read_long_frame

pytestmark = pytest.mark.slow

FORMULA, SLOPES = "x + y", {"w[x]": 1.0, "w[y]": -0.6}
CONTEXT = {"b": 8.0, "eta": 0.3, "xi": 1.0}
SPREADS = {"w_sd[x]": 0.5, "w_sd[y]": 0.4}
SHIFTS = {"A[x | x]": -0.5, "A[x | y]": 0.3, "A[y | x]": 0.0, "A[y | y]": 0.2}
LINKED = bg.RandomTastes(lognormal={"x": 1}, correlated=True)


def assert_recovers(fit, truth):
    z = compute_z_scores(fit, truth)
    print(f"\n{fit.model}: largest |z| {z.max():.1f} of {len(z)}; notes {fit.notes}")
    assert not fit.found.sample_stats["diverging"].any()
    assert fit.summary()["r_hat"].max() < 1.02
    assert z.max() < 3


def test_gpua_recovers_parameters_from_one_choice_per_person():
    """η, b and w trade off along a skewed ridge, so count intervals and not standard deviations."""
    model, truth, covered = bg.GPUA(FORMULA), pd.Series(SLOPES | CONTEXT), []
    for seed in range(1, 6):
        data = model.simulate(
            read_long_frame(generate_panel_frame(1000)), truth.to_dict(), curve_size=1e-6, seed=seed
        )
        fit = model.fit(data, seed=1, progress=False)
        assert not fit.notes
        summary = fit.summary().loc[truth.index]
        covered.append(truth.between(summary["lower"], summary["upper"]))
    print(counts := pd.DataFrame(covered).sum())
    assert counts.min() >= 4


@pytest.mark.parametrize(
    ("model", "truth", "tasks_per_person"),
    [
        (bg.GPUA(FORMULA), CONTEXT | SPREADS | {"b_sd": 3.0}, 10),
        (bg.Logit(FORMULA, tastes=LINKED), SPREADS | {"taste_correlation[x, y]": 0.5}, 10),
        (bg.ContextLogit(FORMULA), SHIFTS, 1),
        (bg.RandomRegret(FORMULA), {}, 1),
        (bg.ContextualConcavity(FORMULA), {"concavity[x]": 0.6, "concavity[y]": 0.8}, 1),
    ],
    ids=["GP_UA on a panel", "linked tastes", "context logit", "regret", "concavity"],
)
def test_choice_model_recovers_parameters(model, truth, tasks_per_person):
    asked = read_long_frame(
        generate_panel_frame(1000 // tasks_per_person, tasks_per_person), person="who"
    )
    flat = {"curve_size": 1e-6} if isinstance(model, bg.GPUA) else {}
    data = model.simulate(asked, SLOPES | truth | flat, seed=1)
    assert_recovers(model.fit(data, seed=1, progress=False), SLOPES | truth)


@pytest.mark.parametrize(
    ("model", "name"), [(bg.PlackettLuce(), "log_worth"), (bg.Thurstone(), "utility")], ids=str
)
def test_ranking_model_recovers_parameters(model, name):
    truth = {f"{name}[{item}]": x for item, x in zip("abcd", [1, 0.3, -0.4, -0.9], strict=True)}
    data = model.simulate(bg.RankingData.from_orders([list("abcd")], counts=[200]), truth, seed=1)
    assert_recovers(model.fit(data, seed=1, progress=False), truth)
