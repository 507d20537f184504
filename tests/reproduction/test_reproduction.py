from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from scipy import stats
from typer.testing import CliRunner

import bayes_gpua as bg
from bayes_gpua import reproduction
from bayes_gpua.cli import app
from bayes_gpua.reproduction import EXPERIMENTS, MODEL_NAMES, evaluate_claims, summarize_results

RECORDED = Path(__file__).parents[2] / "docs" / "reproduction.csv"
SCORES = ["log_likelihood", "accuracy"]


def test_interrupted_run_resumes_with_same_results(tmp_path, monkeypatch):
    settings = {"data": ["pc"], "models": ["LinLogit"], "splits": 4}
    complete = bg.reproduce(tmp_path / "whole.csv", **settings)

    def raise_interrupt(done, total):
        if done == 2:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        bg.reproduce(tmp_path / "parts.csv", **settings, progress=raise_interrupt)
    scored_splits, score_split = [], reproduction._score_split
    monkeypatch.setattr(
        reproduction, "_score_split", lambda *key: scored_splits.append(key[2]) or score_split(*key)
    )
    resumed = bg.reproduce(tmp_path / "parts.csv", **settings)
    assert scored_splits == [2, 3]
    pd.testing.assert_frame_equal(resumed[SCORES], complete[SCORES], rtol=1e-12)


@pytest.mark.parametrize("content", [b"name,age\nx,1\n", b"", b"\xff\xfe\x00\x9c"])
def test_unrelated_file_is_not_modified(tmp_path, content):
    (file := tmp_path / "other.csv").write_bytes(content)
    with pytest.raises(bg.BayesGpuaError, match="not modified"):
        bg.reproduce(file, data="pc", splits=1)
    assert file.read_bytes() == content


def test_protocol_matches_paper_sizes(data_dir):
    swissmetro = EXPERIMENTS["swissmetro"]
    searches = [swissmetro.build_grid_search(model, seed=0) for model in MODEL_NAMES]
    assert [np.prod([len(x) for x in s.grid.values()]) for s in searches] == [5, 25, 5, 25, 100]
    design = searches[-1].training_scene(swissmetro.load_data())
    assert (
        design.counts.sum(),
        len(design.standardized_columns),
        design.encoder_state.is_trait.sum(),
    ) == (10_719, 30, 23)


def test_lead_within_margin_is_a_tie():
    noise = np.tile([-0.01, 0.01], 10)
    leads = {"GP_UA": 0 * noise, "LinLogit": 0.02 + noise, "NpLogit": 0.008 + noise}
    leads["NpMix"] = (noise - 0.1)[:4]
    rows = [
        ("swissmetro", model, split, -1 - x, 0.5, 1.0)
        for model, lead in leads.items()
        for split, x in enumerate(lead)
    ]
    results = pd.DataFrame(rows, columns=["data", "model", "split", *SCORES, "cpu_seconds"])
    table = evaluate_claims(results).query("measure == 'log_likelihood'")
    assert table["found"].tolist() == ["ahead", "tie", "behind"]
    assert table["paper"].tolist() == ["ahead", "ahead", "behind"]
    assert (
        table["splits"].tolist() == summarize_results(results)["splits"].tolist()[:3] == [20, 20, 4]
    )
    margin = stats.t.ppf(0.975, 19) * noise.std(ddof=1) * (1 / 20 + 1 / 4) ** 0.5
    assert table["margin"].iloc[0] == pytest.approx(margin)


def test_command_reproduces_recorded_results(tmp_path):
    arguments = ["reproduce", "--out", str(tmp_path / "new"), "--data", "speakers", "--splits", "2"]
    result = CliRunner().invoke(
        app, [*arguments, "--models", "NpLogit,LinMix,GP_UA", "--jobs", "1"]
    )
    assert result.exit_code == 0, result.output
    assert "GP_UA's lead" in result.output
    assert (tmp_path / "new" / "reproduction.png").read_bytes().startswith(b"\x89PNG")
    actual, recorded = (
        pd.read_csv(file, index_col=["data", "model", "split"])[SCORES]
        for file in (tmp_path / "new" / "reproduction.csv", RECORDED)
    )
    pd.testing.assert_frame_equal(actual, recorded.loc[actual.index], atol=1e-4)


def test_command_suggests_misspelled_model(tmp_path):
    result = CliRunner().invoke(app, ["reproduce", "--out", str(tmp_path), "--models", "GPUA"])
    assert result.exit_code == 1
    assert "Did you mean 'GP_UA'" in result.output
    assert not list(tmp_path.iterdir())
