import functools
import hashlib
import threading
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
import pandas as pd
import pooch
import pytest
from scipy.optimize import minimize

from bayes_gpua import BayesGpuaError, datasets
from bayes_gpua.datasets import downloads


def compute_log_likelihood(data, utility):
    total = np.add.reduceat(np.exp(utility), data.starts[:-1])
    return data.counts @ (utility - np.log(total)[data.task_of_row])


@pytest.mark.parametrize(
    ("load", "choice_count", "expected"),
    [(datasets.pc, 1088, -1.0035), (datasets.speakers, 972, -1.0366)],
)
def test_kivetz_counts_match_published_log_likelihood(load, choice_count, expected):
    data = load()
    assert data.n_choices == choice_count
    assert compute_log_likelihood(data, np.log(data.counts)) / choice_count == pytest.approx(
        expected, abs=5e-5
    )


def test_swissmetro_matches_biogeme_log_likelihood(data_dir):
    data = datasets.swissmetro(biogeme_sample=True, persons=False)
    rows = data.frame
    constant = rows["mode"].map({"train": -0.70119, "swissmetro": 0, "car": -0.15463})
    utility = constant - (1.27786 * rows["time"] + 1.08379 * rows["cost"]) / 100
    assert (data.n_tasks, data.persons) == (6768, None)
    assert compute_log_likelihood(data, utility.to_numpy()) == pytest.approx(-5331.252, abs=1e-3)
    assert datasets.swissmetro().n_choices == 10_719 and datasets.swissmetro().is_panel


def test_electricity_matches_xlogit_log_likelihood(data_dir):
    data = datasets.electricity()
    x = data.frame[["pf", "cl", "loc", "wk", "tod", "seas"]].to_numpy(dtype=float)
    optimum = minimize(lambda w: -compute_log_likelihood(data, x @ w), np.zeros(6))
    assert -optimum.fun == pytest.approx(-4958.649, abs=1e-3)


def test_noguchi_matches_reference_table(data_dir):
    expected = pd.read_csv(data_dir / "noguchi2014_long.csv").astype({"chosen": bool})
    pd.testing.assert_frame_equal(datasets.noguchi().to_frame(), expected, atol=1e-5)
    assert len(datasets.noguchi(group=True).groups) == 30


def test_molter_roles_match_source_choice_column(data_dir):
    source = pd.read_csv(data_dir / "downloads" / "molter2022_trials.csv")
    data = datasets.molter()
    assert data.frame["role"][data.counts > 0].tolist() == list(source.choice_tcd.fillna("filler"))
    assert data.frame["m"].tolist() == source[["mA", "mB", "mC"]].to_numpy().ravel().tolist()
    assert len(data.persons) == 40


@pytest.fixture
def served_file(tmp_path, monkeypatch):
    """Serve `tiny.csv` from a local HTTP server, and yield its path."""
    file = tmp_path / "tiny.csv"
    file.write_text("a\n1\n")
    handler = functools.partial(SimpleHTTPRequestHandler, directory=tmp_path)
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        entry = ("tiny.csv", hashlib.sha256(file.read_bytes()).hexdigest())
        monkeypatch.setitem(downloads.FILES, "tiny.csv", entry)
        monkeypatch.setattr(downloads, "HOST", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setattr(pooch, "os_cache", lambda name: tmp_path / "cache")
        monkeypatch.delenv("BAYES_GPUA_DATA", raising=False)
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        yield file
        server.shutdown()


def test_fetch_caches_download(served_file):
    downloads.fetch("tiny.csv")
    served_file.unlink()
    assert downloads.fetch("tiny.csv").read_text() == "a\n1\n"


@pytest.mark.parametrize("corrupt_file", [lambda f: f.write_text("changed"), lambda f: f.unlink()])
def test_failed_download_error_explains_offline_use(served_file, corrupt_file):
    corrupt_file(served_file)
    with pytest.raises(BayesGpuaError, match="set BAYES_GPUA_DATA"):
        downloads.fetch("tiny.csv")
    assert not (served_file.parent / "cache" / "tiny.csv").exists()


def test_fetch_verifies_checksum_of_local_copy(served_file, tmp_path, monkeypatch):
    monkeypatch.setenv("BAYES_GPUA_DATA", str(tmp_path))
    (tmp_path / "downloads").mkdir()
    copy = served_file.rename(tmp_path / "downloads" / "tiny.csv")
    assert downloads.fetch("tiny.csv") == copy
    copy.write_text("changed")
    with pytest.raises(BayesGpuaError, match="not the published file"):
        downloads.fetch("tiny.csv")


def test_fetch_suggests_name_for_unknown_file():
    with pytest.raises(ValueError, match=r"Did you mean 'swissmetro\.csv\.gz'"):
        datasets.fetch("swissmetro.csv")
