"""Observed target shares, their intervals, and the predicted shares."""

import numpy as np
import pandas as pd
import pytest
from scipy import stats

import bayes_gpua as bg
from tests.models.choice_helpers import (
    FAST_FIT_OPTIONS,
    FORMULA,
    draw_logit_counts,
    generate_scenarios,
    read_counts,
)
from tests.plug_in import make_plug_in

ROLES = ["target", "competitor", "decoy"]


@pytest.fixture(scope="module")
def frame():
    return draw_logit_counts(generate_scenarios(0, 240)).assign(
        role=ROLES * 240,
        condition=lambda x: np.where(x["task"] % 3, "near", "$far$"),
        who=lambda x: x["task"] // 12,
        weight=lambda x: 1 + 3 * (x["task"] % 2),
    )


def test_shares_and_interval_match_wilson(frame):
    fit = make_plug_in(bg.Logit(FORMULA).fit(read_counts(frame), **FAST_FIT_OPTIONS))
    table = bg.target_shares(fit, role="role", by="condition", level=0.9)
    rows = fit.data.frame.assign(probability=fit.predict()["probability"]).query("role != 'decoy'")
    for condition, subset in rows.groupby("condition"):
        wins, row = subset.query("role == 'target'"), table.loc[condition]
        test = stats.binomtest(wins["count"].sum(), subset["count"].sum())
        assert (row["choices"], row["observed"]) == (test.n, pytest.approx(test.statistic))
        bounds = row[["observed_lower", "observed_upper"]]
        np.testing.assert_allclose(bounds, test.proportion_ci(0.9, "wilson"))
        assert row["model"] == pytest.approx(
            wins["probability"].sum() / subset["probability"].sum()
        )
        assert row["model_lower"] < row["model"] < row["model_upper"]


def test_weights_shift_share_and_widen_interval(frame):
    plain, weighted = (
        bg.target_shares(
            bg.Logit(FORMULA).fit(read_counts(frame, weight=x), **FAST_FIT_OPTIONS), role="role"
        ).iloc[0]
        for x in (None, "weight")
    )
    totals = (frame["count"] * frame["weight"]).groupby(frame["role"]).sum()
    assert weighted["observed"] == pytest.approx(totals["target"] / totals.drop("decoy").sum())
    widths = [x["observed_upper"] - x["observed_lower"] for x in (plain, weighted)]
    assert widths[1] > 1.1 * widths[0]


def test_clustered_intervals_have_nominal_coverage(frame):
    """200 replications of a study in which half the choices go to the target."""
    rng = np.random.default_rng(0)
    wins = rng.binomial(12, rng.beta(1, 1, 4000))
    tasks = pd.DataFrame({"task": np.arange(4000), "price": 1.0, "quality": 1.0})
    tasks = tasks.assign(who=tasks["task"], study=tasks["task"] // 20)
    both = [tasks.assign(option="a", count=wins), tasks.assign(option="b", count=12 - wins)]
    fit = bg.Logit(FORMULA).fit(read_counts(frame), **FAST_FIT_OPTIONS)
    data = read_counts(pd.concat(both), person="who")
    table = bg.target_shares(fit, data, target="a", competitor="b", by="study")
    assert 0.91 < ((table["observed_lower"] < 0.5) & (table["observed_upper"] > 0.5)).mean() < 0.99


@pytest.mark.filterwarnings("ignore::bayes_gpua.FitWarning")
def test_only_tasks_offering_both_options_count():
    fit = bg.GPUA("cpu + memory").fit(bg.datasets.pc(), **FAST_FIT_OPTIONS)
    table = bg.target_shares(fit, target="C", competitor="B", by="task")
    np.testing.assert_allclose(table["observed"], [144 / 320, 177 / 233])
    np.testing.assert_allclose(table["model"], table["observed"], atol=0.03)


def test_grouping_by_person_and_group_matches_plot(frame):
    fit = bg.Logit(FORMULA).fit(
        read_counts(frame, person="who", group="condition"), **FAST_FIT_OPTIONS
    )
    table = bg.target_shares(fit, role="role", by=["group", "person"])
    assert (table.index.names, len(table)) == (["group", "person"], 40)
    assert table["choices"].sum() == frame.query("role != 'decoy'")["count"].sum()
    ax = bg.plot_target_shares(fit, role="role", by="group")
    assert [label.get_text() for label in ax.get_yticklabels()] == [r"\$far\$", "near"]
    observed = bg.target_shares(fit, role="role", by="group")["observed"]
    np.testing.assert_allclose(ax.lines[0].get_xdata(), observed)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({}, "name it with role="),
        ({"role": "rol"}, "Did you mean 'role'"),
        ({"role": "role", "by": "price"}, "describe a whole task"),
        ({"role": "role", "competitor": "target"}, "two different"),
    ],
)
def test_invalid_arguments_raise(frame, arguments, message):
    with pytest.raises(bg.BayesGpuaError, match=message):
        bg.target_shares(bg.Logit(FORMULA).fit(read_counts(frame), **FAST_FIT_OPTIONS), **arguments)


def test_multi_scale_gpua_reproduces_noguchi_shares(data_dir):
    data = bg.datasets.noguchi()
    result = bg.cross_validate(bg.MultiScaleGPUA("x1 + x2", tastes=None), data)
    assert result.log_likelihood > -0.95
    fit = bg.MultiScaleGPUA("x1 + x2", tastes=None).fit(data, **FAST_FIT_OPTIONS)
    table = bg.target_shares(fit, role="role", by="effect")
    np.testing.assert_allclose(table["observed"], [0.684, 0.666, 0.533], atol=5e-4)
    np.testing.assert_allclose(table["model"], table["observed"], atol=0.02)
