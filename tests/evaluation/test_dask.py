"""Folds and grids on a real Dask cluster give what one process gives."""

import os
from contextlib import suppress

import joblib
import pandas as pd
import pytest

import bayes_gpua as bg
from tests import reference_gpua as literal

distributed = pytest.importorskip("distributed")
pytestmark = pytest.mark.filterwarnings("ignore::bayes_gpua.FitWarning")

MODEL = bg.GPUA("price + quality", features=bg.Linear(), eta=0.1, xi=1, c=1)
SEARCH = bg.GridSearch(MODEL, {"c": [0.1, 10], "eta": [0.1, 1]})


class Crash(distributed.WorkerPlugin):
    """The first worker to start a second job exits at once, without cleanup."""

    def __init__(self, marker):
        self.marker, self.n_started = marker, 0

    def transition(self, key, start, finish, **_):
        self.n_started += finish == "executing"
        if self.n_started > 1:
            with suppress(FileExistsError):
                self.marker.touch(exist_ok=False)
                os._exit(1)


@pytest.fixture(scope="module")
def data():
    frame = literal.build_ragged_frame(0, task_count=120, sizes=(2, 5))
    return bg.ChoiceData.from_long(frame, task="task", option="option", count="count")


@pytest.fixture(scope="module")
def client():
    settings = {"n_workers": 2, "threads_per_worker": 1, "memory_limit": None}
    loopback = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}
    with (
        distributed.LocalCluster(**settings, **loopback) as cluster,
        distributed.Client(cluster) as client,
    ):
        yield client


def run_on_cluster(client, run_job):
    client.wait_for_workers(2)  # Given just one, joblib does the run_job itself.
    with distributed.get_task_stream(client) as tasks, joblib.parallel_config(backend="dask"):
        result = run_job()
    assert tasks.data, "the run_job stayed in this process"
    return result


def assert_same_folds(actual, expected):
    pd.testing.assert_frame_equal(actual.predictions, expected.predictions, check_exact=True)
    assert actual.models == expected.models


@pytest.mark.parametrize("model", [MODEL, SEARCH], ids=["one model", "a grid in each fold"])
def test_cluster_folds_equal_local_folds(client, data, model):
    def run_job():
        return bg.cross_validate(model, data, folds=3, draws=20)

    assert_same_folds(run_on_cluster(client, run_job), run_job())


def test_cluster_grid_search_equals_local_search(client, data):
    actual = run_on_cluster(client, lambda: SEARCH.scores(data))
    pd.testing.assert_frame_equal(actual, SEARCH.scores(data), check_exact=True)


def test_worker_error_keeps_its_message(client, data):
    with joblib.parallel_config(backend="dask"), pytest.raises(bg.FormulaError, match="Did you"):
        bg.cross_validate(bg.Logit("prise"), data)


@pytest.mark.parametrize("kind", ["folds", pytest.param("grid", marks=pytest.mark.slow)])
def test_killed_worker_does_not_change_results(client, data, tmp_path, kind):
    def run_job():
        if kind == "grid":
            return bg.GridSearch(MODEL, SEARCH.grid, folds=8).scores(data)
        return bg.cross_validate(MODEL, data, folds=8, draws=20).predictions

    client.register_plugin(Crash(tmp_path / "crashed"), name="crash")
    actual = run_on_cluster(client, run_job)
    assert (tmp_path / "crashed").exists()
    pd.testing.assert_frame_equal(actual, run_job(), check_exact=True)
