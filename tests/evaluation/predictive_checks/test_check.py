import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
from scipy import stats

import bayes_gpua as bg
from tests.evaluation.panels import FORMULA, read_panel, simulate_panel

pytestmark = pytest.mark.filterwarnings("ignore:.*collinear")


def fit_and_check(model, data, **settings):
    return bg.ppc(model.fit(data, method="map", seed=0), **settings)


@pytest.fixture(scope="module")
def logit_check():
    with pytest.warns(bg.FitWarning, match="collinear"):
        return fit_and_check(bg.Logit("cpu + memory"), bg.datasets.pc())


def test_logit_fails_and_gpua_passes_on_pc_data(logit_check):
    assert logit_check.failed == ["sets", "options", "calibration", "context", "positions"]
    assert "fails on sets" in repr(logit_check)
    gp_ua = fit_and_check(bg.GPUA("cpu + memory", features=bg.Fourier()), bg.datasets.pc())
    assert gp_ua.passed
    assert (
        gp_ua["context"]["observed"].between(*gp_ua["context"][["lower", "upper"]].T.values).all()
    )


def test_observed_values_match_published_table(logit_check):
    assert logit_check["sets"]["observed"][:3].tolist() == pytest.approx(
        np.array([36, 176, 144]) / 356
    )
    assert logit_check["options"].set_index("option").loc["C", "observed"] == 415 / 1088
    shift = logit_check["context"].iloc[0]
    assert shift[:4].tolist() == ["B", "C", "B, C, D", "A, B, C"]
    assert shift["observed"] == pytest.approx(56 / 233 - 176 / 320)
    assert shift["replicated"] == pytest.approx(0, abs=0.01)
    assert logit_check["positions"]["observed"][0] == pytest.approx((176 + 177 + 181) / 1088)


def test_replications_are_binomial_for_known_parameters():
    frame = pd.DataFrame({"task": 0, "option": ["a", "b"], "x": [1, 0], "n": [300, 100]})
    data = bg.ChoiceData.from_long(frame, task="task", option="option", count="n")
    row = fit_and_check(bg.Logit("x", priors={"w[x]": bg.Normal(1, 1e-4)}), data, draws=4000)[
        "sets"
    ].iloc[0]
    binomial = stats.binom(400, 1 / (1 + np.exp(-1)))
    assert [row["lower"], row["upper"]] == pytest.approx(
        binomial.ppf([0.025, 0.975]) / 400, abs=0.005
    )
    assert row["p_value"] == pytest.approx(2 * binomial.sf(299), abs=0.04)


def test_positions_check_detects_context_and_true_model_passes():
    assert (
        "positions"
        in fit_and_check(bg.Logit(FORMULA), simulate_panel(0, tastes="same", b=10)).failed
    )
    true_model_checks = [
        fit_and_check(bg.Logit(FORMULA), simulate_panel(i, tastes="same"), draws=200)
        for i in range(20)
    ]
    assert sum(result.passed for result in true_model_checks) >= 18
    assert "context" not in true_model_checks[0].tables


def test_checks_support_weights_groups_and_outside_option():
    frame = simulate_panel(0, "recurring").to_frame()
    frame["weight"], frame["expensive"] = 1 + frame["person"] % 3, frame["price"] > 0.6
    frame["chosen"] &= frame["task"] % 5 > 0
    result = fit_and_check(
        bg.Logit(FORMULA), read_panel(frame, weight="weight", outside="none"), by="expensive"
    )
    expected = [np.average(x["chosen"], weights=x["weight"]) for _, x in frame.groupby("expensive")]
    assert result["groups"]["observed"].tolist() == pytest.approx(expected)
    none = result["options"].set_index("option").loc["none", "observed"]
    assert none == pytest.approx(np.average(frame["task"] % 5 == 0, weights=frame["weight"]))


def test_large_tables_are_truncated_with_note():
    frame = simulate_panel(0, persons=100).to_frame()
    result = fit_and_check(
        bg.Logit(FORMULA), read_panel(frame.assign(option=frame.index)), draws=100
    )
    assert result.summary["rows"][["sets", "options"]].tolist() == [300, 2000]
    assert "100 most frequent of 800 choice sets" in repr(result)


def test_unknown_column_or_check_raises_with_suggestion(logit_check):
    with pytest.raises(bg.ModelError, match="Did you mean 'price'"):
        fit_and_check(bg.Logit(FORMULA), simulate_panel(0), by="prize")
    with pytest.raises(bg.ModelError, match="Did you mean 'sets'"):
        logit_check["set"]


def test_plots_match_tables_and_escape_labels():
    frame = simulate_panel(0, "recurring", b=10).to_frame().replace({"option": {"B": "<b>$\\x$"}})
    fits = {x: bg.Logit(x).fit(read_panel(frame), method="map", seed=0) for x in (FORMULA, "price")}
    result, table = bg.ppc(fits[FORMULA]), bg.compare({"$\\x$": fits["price"], **fits})
    assert "<b>" not in result._repr_html_()
    assert "&lt;b&gt;" in result._repr_html_()
    for kind in result.tables:
        ax = bg.plot_ppc(result, kind)
        axis = 1 if kind == "calibration" else 0
        plotted = [x.get_data()[axis] for x in ax.lines if x.get_label().startswith("observed")]
        assert sorted(np.concatenate(plotted)) == pytest.approx(sorted(result[kind]["observed"]))
        if kind == "sets":
            ax.figure.draw_without_rendering()
    ax = plt.subplots()[1]
    assert bg.plot_compare(table, ax=ax) is ax
    ax.figure.draw_without_rendering()
    assert r"\$\x\$ *" in [label.get_text() for label in ax.get_yticklabels()]
    plt.close("all")
