"""The model that `analyze` recommends for new choice sets."""

import numpy as np
import pandas as pd
import pytest

import bayes_gpua as bg
from tests.analysis.test_workflow import run_analysis
from tests.evaluation.panels import simulate_panel


def test_few_sets_are_held_out_by_refitting():
    data = bg.datasets.pc()
    result = run_analysis(data, "cpu", recommend=True)
    name, table = result.recommendation.name, result.recommendation.table
    assert name in ("GP_UA", "multi-scale GP_UA")
    assert result.recommended is result.fits[name]
    assert isinstance(result.fits["multi-scale GP_UA"].model, bg.MultiScaleGPUA)
    assert table.attrs["by"] == "set"
    assert table.loc["logit", "standing"] == "worse"
    expected = 0
    for task in range(3):
        refit = bg.Logit("cpu").fit(data.subset(np.arange(3) != task), method="map", seed=0)
        expected += refit.score(data.subset([task]))["log_likelihood"] * data.choosers[task]
    assert table.loc["logit", "elpd"] == pytest.approx(expected, abs=0.5)
    # Options A and E are in one set each, so their constants cannot be learned from the others.
    assert "from the others: logit with constants" in result.recommendation.text
    for text in (repr(result), result._repr_html_(), bg.report_html(result)):
        assert f"To predict new choice sets, use {name}" in text


def test_distinct_sets_are_scored_by_loo():
    result = run_analysis(simulate_panel(0, tastes="same", persons=250, tasks=1), recommend=True)
    table = result.recommendation.table
    assert set(table.index) == {*result.comparison.index, "multi-scale GP_UA"}
    assert table.loc["GP_UA", "elpd"] == result.comparison.loc["GP_UA", "elpd"]
    assert "none of the 250 choice sets" in result.recommendation.text


def test_fewer_large_sets_are_scored_by_loo():
    rng, rows = np.random.default_rng(0), np.arange(60 * 8)
    frame = pd.DataFrame({"task": rows // 8, "option": rows, "x": rng.normal(size=len(rows))})
    frame["count"] = rng.multinomial(10, np.full(8, 1 / 8), 60).ravel()
    data = bg.ChoiceData.from_long(frame, task="task", option="option", count="count")
    assert (
        "none of the 60 choice sets" in run_analysis(data, "x", recommend=True).recommendation.text
    )


def test_single_set_is_reported_as_untested():
    result = run_analysis(bg.datasets.pc().subset([0]), "cpu", recommend=True)
    assert "untested on new sets" in result.recommendation.text
