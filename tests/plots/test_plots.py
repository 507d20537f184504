import io

import matplotlib.pyplot as plt
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import bayes_gpua as bg
from tests.postestimation.storage_plans import PLANS, get_fit

# Matplotlib would fail on this label if it parsed it as mathtext.
PRO = r"$\pro$"
OPTIONS = PLANS.assign(plan=["basic", PRO, "max"])
QUERIES = {
    "what_if": (bg.what_if, {"drop": "max"}),
    "context_effect": (bg.context_effect, {"target": PRO, "competitor": "basic", "added": "max"}),
    "decoy_map": (bg.decoy_map, {"target": PRO, "points": 6, "bounds": {"price": (5, 40)}}),
    "best_decoy": (bg.best_decoy, {"target": PRO}),
    "line_ups": (bg.best_line_up, {"k": 2, "margin": "margin"}),
    "price_curve": (bg.price_curve, {"target": PRO}),
    "elasticities": (bg.elasticities, {}),
    "willingness_to_pay": (bg.willingness_to_pay, {"target": PRO}),
    "part_worths": (bg.part_worths, {}),
    "importances": (bg.importances, {}),
}


@pytest.fixture
def ax():
    figure, ax = plt.subplots()
    yield ax
    plt.close(figure)


@pytest.mark.parametrize("name", QUERIES)
def test_every_result_has_repr_and_plot(name, ax):
    function, settings = QUERIES[name]
    answer = function(get_fit("gpua none"), OPTIONS, **settings)
    assert "95%" in repr(answer)
    assert getattr(bg, f"plot_{name}")(answer, ax=ax) is ax
    ax.figure.savefig(io.BytesIO(), dpi=30)
    assert ax.has_data()


def test_decoy_map_puts_x_on_horizontal_axis(ax):
    answer = bg.decoy_map(get_fit("gpua"), PLANS, target="pro", x="price", y="storage", points=4)
    mesh = bg.plot_decoy_map(answer, ax=ax).collections[0]
    assert_allclose(mesh.get_array(), answer.table["estimate"].unstack("price"))


def test_axis_label_includes_caveats(ax):
    answer = bg.revenue(get_fit("logit"), PLANS.assign(price=99), margin=1, outside_share=0.5)
    label = bg.plot_line_ups(answer, ax=ax).get_xlabel()
    assert "assumption" in label and "unlike the training data" in label


def test_plot_rejects_wrong_result_type():
    with pytest.raises(bg.ModelError, match="result of what_if"):
        bg.plot_what_if(get_fit("logit"))


def test_axis_label_explains_hollow_markers(ax):
    answer = bg.part_worths(get_fit("logit"), levels={"price": [10, 99]})
    assert "Hollow dots are unlike" in bg.plot_part_worths(answer, ax=ax).get_xlabel()


@pytest.mark.parametrize(("kind", "row_count"), [("gpua", 1), ("mixed", 2)])
def test_population_row_requires_random_coefficients(kind, row_count, ax):
    effect = bg.context_effect(get_fit(kind), PLANS, target="pro", competitor="basic", added="max")
    assert len(bg.plot_context_effect(effect, ax=ax).get_yticks()) == row_count


def test_percent_ticks_omit_trailing_zeros(ax):
    ticks = bg.plot_importances(bg.importances(get_fit("logit")), ax=ax).xaxis.get_major_formatter()
    assert ticks.format_ticks([-0.05, -1e-18, 0.075]) == ["−5%", "0%", "7.5%"]


def test_decoy_map_omits_distant_options(ax):
    bounds = {"price": (15, 19), "storage": (400, 500)}
    answer = bg.decoy_map(get_fit("gpua"), PLANS[:2], target="pro", bounds=bounds, points=4)
    bg.plot_decoy_map(answer, ax=ax)
    assert [text.get_text() for text in ax.texts] == ["pro"]
    assert ax.get_xlim()[0] > 14
    assert "unlike" not in ax.get_xlabel()


@pytest.mark.filterwarnings("ignore::bayes_gpua.FitWarning")
def test_decoy_map_flags_extrapolated_baseline(ax):
    fit = bg.GPUA("cpu + memory", eta=0.1, xi=1).fit(bg.datasets.pc(), method="map", draws=20)
    answer = bg.decoy_map(fit, target="C", competitor="B", points=5)
    assert "without the decoy, a set of 2" in answer.unfamiliar[-1]
    assert "Measured from a choice set unlike" in bg.plot_decoy_map(answer, ax=ax).get_xlabel()


def test_ranking_check_labels_its_statistic(ax):
    data = bg.RankingData.from_orders({("a", "b", "c"): 5, ("b", "c", "a"): 3})
    bg.plot_ppc(bg.ppc(bg.PlackettLuce().fit(data, method="map"), draws=100), "pairs", ax=ax)
    assert ax.get_yticklabels()[0].get_text() == "a above b"
    assert ax.get_xlabel() == "Share of rankings"


def test_reproduction_plot_centers_a_subset_of_models(ax):
    scores = {"log_likelihood": [-1.1, -1.0], "accuracy": 0.5, "cpu_seconds": 1.0}
    results = pd.DataFrame({"data": "pc", "model": ["LinLogit", "NpLogit"], "split": 0, **scores})
    bars = bg.plot_reproduction(results, ax=ax).containers
    assert sum(bar.lines[0].get_xdata()[0] for bar in bars) == pytest.approx(0)
