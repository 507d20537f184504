"""`power`, against the textbook formula and against the simulated shares themselves."""

from dataclasses import replace

import joblib
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
from scipy.stats import norm

import bayes_gpua as bg
from bayes_gpua.experiments.power import DataGeneratingProcess, read_study_design
from tests.models.null_data import COMPROMISE_OPTIONS

# B against C, without D and with it. The textbook test compares the two shares.
DESIGN = pd.concat(
    [COMPROMISE_OPTIONS[1:3].assign(task="pair"), COMPROMISE_OPTIONS[1:4].assign(task="triple")]
)
QUERY = {"target": "C", "competitor": "B", "added": "D"}
FIXED_GPUA = bg.GPUA("x1", features=bg.Linear(), eta=0.1, xi=1)


def run_power(model=FIXED_GPUA, line_ups=DESIGN, **settings):
    defaults = {"effect": 0.1, "persons": 200, "repeats": 3, "draws": 100, **QUERY}
    return bg.power(model, line_ups, **defaults | settings)


def build_process(effect, **parameters):
    design = read_study_design(DESIGN)
    return DataGeneratingProcess.from_effects(FIXED_GPUA, design, parameters, [effect], QUERY)[0]


def compute_target_shares(data):
    frame = data.frame.assign(n=data.counts, size=data.sizes[data.task_of_row])
    counts = frame.pivot_table("n", "size", "option", "sum")
    return (counts["C"] / (counts["B"] + counts["C"])).to_numpy()


@pytest.fixture(scope="module")
def power_curves():
    return run_power(effect=[0.2, -0.2, 0], persons=[4000, 10], repeats=5)


@pytest.mark.parametrize("effect", [-0.1, 0, 0.15])
def test_simulated_shares_shift_by_assumed_effect(effect):
    process = build_process(effect, w={"x1": 0.5})
    before, after = compute_target_shares(
        process.simulate_study(4_000_000, 1, np.random.default_rng(0))
    )
    assert before > 0.58
    assert after - before == pytest.approx(effect, abs=0.002)


def test_panel_assigns_sets_round_robin_with_persistent_tastes():
    process = build_process(0.05, w_sd={"x1": 5})
    data = process.simulate_study(300, 4, np.random.default_rng(0))
    assert data.n_choices == 1200
    assert (data.sizes.reshape(300, 4) == [2, 3, 2, 3]).all()
    assert (data.person_of_task.reshape(300, 4) == np.arange(300)[:, None]).all()
    chose_b = data.counts[data.frame["option"] == "B"].reshape(300, 4)
    assert np.corrcoef(chose_b[:, 0], chose_b[:, 2])[0, 1] > 0.5


def test_power_matches_two_proportion_z_test():
    persons, effect = 1000, 0.07
    process = build_process(effect)
    counts = process.simulate_study(10**6, 1, np.random.default_rng(0)).counts / 10**6 * persons
    error = np.sqrt(sum(b * c / (b + c) ** 3 for b, c in (counts[:2], counts[2:4])))
    # A constant for each option leaves only those two shares to identify the effect.
    model = bg.GPUA("C(option)", similarity="x1", features=bg.Linear(), eta=0.1, xi=1)
    result = run_power(model, effect=effect, persons=persons, repeats=40, draws=200)
    row = result.table.iloc[0]
    assert row["lower"] < norm.cdf(effect / error - 1.96) < row["upper"]
    assert row["margin"] == pytest.approx(1.96 * error, rel=0.1)
    assert row["estimate"] == pytest.approx(effect, abs=0.015)


def test_power_grows_with_sample_size_for_either_sign(power_curves):
    power = power_curves.table["power"].unstack()
    assert (power.loc[[-0.2, 0.2], 4000] == 1).all()
    assert power[10].max() <= 0.4 and power.loc[0, 4000] <= 0.2
    # Wilson's lower bound for n out of n.
    assert power_curves.table.loc[(0.2, 4000), "lower"] == pytest.approx(
        5 / (5 + 1.96**2), abs=1e-4
    )
    assert "An effect of 0.2 reaches 80% power at 4,000 persons" in str(power_curves)


def test_needed_size_requires_power_at_all_larger_sizes(power_curves):
    index = pd.MultiIndex.from_product([[0.1, 0.2], [10, 20, 30]], names=["effect", "persons"])
    table = pd.DataFrame({"power": [0.9, 0.7, 0.8, 0.1, 0.9, 0.5]}, index=index)
    np.testing.assert_array_equal(replace(power_curves, table=table).needed(), [30, np.nan])
    np.testing.assert_array_equal(replace(power_curves, table=table).needed(0.5), [10, 20])


def test_seed_reproduces_studies_across_requests_and_backends(power_curves):
    with joblib.parallel_config("threading"):
        single = run_power(effect=0.2, persons=4000, repeats=3, n_jobs=2).studies["estimate"]
    subset = power_curves.studies.query("effect == 0.2 and persons == 4000")["estimate"]
    assert single.tolist() == subset[:3].tolist()
    assert subset.nunique() == 5


@pytest.mark.slow
def test_dask_gives_same_studies():
    from dask.distributed import Client

    # With one thread in all, joblib would not leave this process.
    cluster = {"n_workers": 1, "threads_per_worker": 2, "dashboard_address": None}
    with Client(host="127.0.0.1", **cluster) as client, joblib.parallel_config("dask"):
        on_cluster = run_power(n_jobs=-1).studies
        assert client.run(lambda dask_worker: dask_worker.state.executed_count).popitem()[1]
    pd.testing.assert_frame_equal(on_cluster, run_power().studies)


def test_formula_and_observed_data_are_accepted():
    result = run_power("cpu + memory", bg.datasets.pc(), persons=60, tasks_each=3, repeats=1)
    assert result.table["choices"].item() == 180
    assert result.studies["lower"].item() < result.studies["upper"].item()
    assert "tasks_each" not in str(result)


def test_plot_matches_table(power_curves):
    ax = bg.plot_power(power_curves)
    drawn = {line.get_label(): line.get_ydata() for line in ax.lines}
    np.testing.assert_array_equal(drawn["0.2"], power_curves.table.loc[0.2, "power"])
    plt.close(ax.figure)
    with pytest.raises(bg.ModelError, match="result of power"):
        bg.plot_power(power_curves.table)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"model": bg.Logit("x1")}, "model of context"),
        ({"line_ups": COMPROMISE_OPTIONS}, '"task"'),
        ({"line_ups": COMPROMISE_OPTIONS.assign(task=0)}, "cannot reveal context"),
        ({"effect": 5}, "0.05 for 5 points"),
        ({"effect": []}, "0.05 for 5 points"),
        ({"effect": 0.9}, "these options allow"),
        ({"persons": 10.5}, "persons must be a whole number"),
        ({"persons": 2, "line_ups": bg.datasets.pc()}, "cannot cover 3 choice sets"),
        ({"tasks_each": 0}, "tasks_each"),
        ({"repeats": None}, "repeats"),
        ({"target": "Z"}, "no option 'Z'"),
        ({"level": 95}, "level is a probability"),
        ({"method": "mpa"}, "Did you mean 'map'"),
        ({"parameters": {"b": 3}}, "follows from effect"),
        ({"parameters": {"w[x3]": 3}}, r"Did you mean 'w\[x1\]'"),
        ({"parameters": {"xi": -1}}, "xi must be a number above 0"),
        ({"parameters": {"w[x1]": np.nan}}, "finite"),
    ],
)
def test_invalid_arguments_raise(settings, message):
    with pytest.raises(bg.BayesGpuaError, match=message):
        run_power(**settings)
