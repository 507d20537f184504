from dataclasses import replace

import joblib
import numpy as np
import pandas as pd
import pytest

import bayes_gpua as bg
from bayes_gpua.analysis import model_sequence
from bayes_gpua.analysis.result import VerdictEvidence, decide_verdict
from tests.evaluation.panels import FORMULA, read_panel, simulate_panel


def run_analysis(data, formula=FORMULA, **settings):
    settings = {"method": "map", "seed": 0, "draws": 200, "progress": False} | settings
    settings.setdefault("recommend", False)
    return bg.analyze(data, formula, **settings)


@pytest.mark.parametrize(
    "settings",
    [{}, pytest.param({"method": "nuts", "draws": None}, marks=pytest.mark.slow)],
    ids=["map", "nuts"],
)
def test_one_choice_per_person_is_confounded_with_heterogeneity(settings):
    result = run_analysis(bg.datasets.pc(), "cpu + memory", **settings)
    assert result.verdict == "cannot tell"
    assert "one choice per person cannot rule out tastes" in " ".join(result.reasons)
    assert result.comparison["standing"].tolist() == ["best"] + 4 * ["worse"]
    assert result.best is result.fit is result.fits["GP_UA"]
    assert result.checks["GP_UA"].passed
    assert result.effect.question == "Share of D against C when E is added"
    assert result.effect.lower > 0.05
    assert result.line_up["cpu"].tolist() == [350, 400, 450]
    assert sum("collinear" in text for text in result.cautions) == 1


def test_within_person_context_is_detected():
    frame = simulate_panel(0, "recurring", b=10).to_frame().replace({"option": {"B": "<b>"}})
    query = {"target": "<b>", "competitor": "D", "added": "b"}
    result = run_analysis(read_panel(frame), effect=query, rivals={"<i>": bg.Logit("price")})
    assert result.verdict == "context"
    assert result.comparison.attrs["by"] == "person"
    assert result.effect.lower > 0
    assert result.summary().loc["<i>", "standing"] == "worse"
    assert repr(result).startswith("Context:")
    assert not any(tag in result._repr_html_() for tag in ("<b>", "<i>"))


def test_bimodal_tastes_are_not_reported_as_context():
    result = run_analysis(simulate_panel(0, "recurring", "two camps", persons=80))
    assert result.verdict != "context"
    assert result.rival == "mixed logit"


def test_results_are_independent_of_thread_count(monkeypatch):
    data = simulate_panel(0, persons=15, tasks=4)
    expected = run_analysis(data, draws=100)
    monkeypatch.setattr(model_sequence, "_THREADED_ROW_COUNTS", range(10_000))
    monkeypatch.setattr(joblib, "cpu_count", lambda: 3)
    actual = run_analysis(data, draws=100)
    assert list(actual.fits) == list(expected.fits)
    assert repr(actual) == repr(expected)


def test_repeated_single_choice_set_is_confounded_with_heterogeneity():
    frame = simulate_panel(0, "recurring", "same", b=10, persons=150, tasks=1).to_frame()
    repeated = pd.concat([frame, frame.assign(task=frame["task"] + 1000)])
    result = run_analysis(read_panel(repeated))
    assert result.verdict == "cannot tell"
    assert "only one choice set" in " ".join(result.reasons)


def test_option_constants_are_shared_by_gpua_and_baselines():
    frame = simulate_panel(0, tastes="same", b=10, persons=500, tasks=1).to_frame()
    frame["chosen"] = np.where(frame["task"] % 3, frame["chosen"], frame["option"] == "x")
    result = run_analysis(
        read_panel(frame.rename(columns={"option": "the slot"}), option="the slot")
    )
    assert result.fit.model.formula == result.fits["mixed logit"].model.formula != FORMULA
    assert result.fit.model.similarity == FORMULA
    assert result.strength.lower > 0


def test_binary_tasks_do_not_identify_context():
    frame = simulate_panel(0, persons=200, tasks=1).to_frame()
    frame = frame[frame["option"] != "z"]
    result = run_analysis(read_panel(frame[frame.groupby("task")["chosen"].transform("any")]))
    assert (result.verdict, result.effect, result.strength) == ("cannot tell", None, None)
    assert "no task offers more than two options" in repr(result)


def build_estimate(lower, upper):
    return bg.Estimate.of((lower + upper) / 2, np.linspace(lower, upper), 0.999)


@pytest.mark.parametrize(
    ("changes", "verdict", "expected_text"),
    [
        ({}, "context", "Context"),
        ({"strength": build_estimate(-0.5, -0.3)}, "context", "resemble others lose"),
        ({"unconverged_fits": ["mixed logit"]}, "cannot tell", "did not converge"),
        ({"confounding_reason": "One each."}, "cannot tell", "tastes cannot be ruled out"),
        ({"strength": build_estimate(-0.1, 0.1)}, "cannot tell", "no effect that people share"),
        ({"standard_error": 11}, "cannot tell", "a hint"),
        ({"elpd_difference": 3, "standard_error": 1}, "cannot tell", "a hint"),
        ({"elpd_difference": -20, "strength": build_estimate(-0.1, 0.1)}, "no sign", "worse"),
        (
            {"elpd_difference": 0, "strength": build_estimate(-0.1, 0.4)},
            "cannot tell",
            "a large effect",
        ),
        (
            {
                "elpd_difference": 0,
                "strength": build_estimate(-0.1, 0.1),
                "baseline_failed_checks": ["context"],
            },
            "cannot tell",
            "no model here explains",
        ),
    ],
)
def test_decision_rule_gives_expected_verdict(changes, verdict, expected_text):
    evidence = VerdictEvidence("baseline", 20, 5, "person", build_estimate(0.3, 0.5))
    actual, headline, reasons = decide_verdict(replace(evidence, **changes))
    assert actual == verdict
    assert expected_text in " ".join([headline, *reasons])


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"rivals": {"mine": bg.GPUA("price")}}, "without context"),
        ({"rivals": {"logit": bg.Logit("price")}}, "Rename"),
        ({"effect": {"target": "x"}}, "effect= takes"),
        ({"effect": {"target": "x", "competitor": "y", "added": "q"}}, "no option 'q'"),
        ({"level": 95}, "level is a probability"),
        ({"method": "mcmc"}, "no method"),
    ],
)
def test_invalid_arguments_raise_model_error(settings, message):
    with pytest.raises(bg.ModelError, match=message):
        run_analysis(simulate_panel(0), **settings)


def test_data_frame_raises_choice_data_error():
    with pytest.raises(bg.ChoiceDataError, match="from_long"):
        run_analysis(simulate_panel(0).to_frame())
