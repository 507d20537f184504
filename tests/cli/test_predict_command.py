import subprocess
import sys
from dataclasses import replace
from io import BytesIO, StringIO

import numpy as np
import pandas as pd
import pytest
from typer.testing import CliRunner

import bayes_gpua as bg
from bayes_gpua.cli import app, shares
from bayes_gpua.inference.diagnostics import Note
from bayes_gpua.messages import Argument, Message


@pytest.fixture
def scenarios(survey, tmp_path):
    table = pd.DataFrame({"plan": survey.labels[:3], "list price": [10, 15, 20]})
    table.to_csv(tmp_path / "next.csv", index=False)
    return tmp_path / "next.csv"


@pytest.fixture
def trips(tmp_path):
    """A fit to a wide table, whose factor has levels that look like numbers."""
    rng = np.random.default_rng(0)
    table = pd.DataFrame({f"cost_{x}": rng.uniform(1, 5, 200) for x in ("bus", "car")})
    table = table.assign(line_bus=rng.choice(["07", "12"], 200), line_car="12", av_bus=1, av_car=1)
    table["mode"] = np.where(table.cost_bus + rng.logistic(size=200) < table.cost_car, "bus", "car")
    data = bg.ChoiceData.from_wide(table, options=["bus", "car"], choice="mode", available="av")
    fit = bg.Logit("cost + C(line)").fit(data, method="map", seed=1, draws=100)
    fit.save(tmp_path / "trips.nc")
    return fit, tmp_path / "trips.nc"


def test_csv_matches_fit_predictions_and_escapes_labels(survey, run_cli, scenarios, tmp_path):
    out = tmp_path / "new" / "shares.csv"
    assert (
        run_cli("predict", survey.directory, scenarios, "--out", out, "--level", 0.8).exit_code == 0
    )
    written = pd.read_csv(out)
    expected = survey.analysis.fit.predict(pd.read_csv(scenarios), level=0.8)
    pd.testing.assert_frame_equal(written.iloc[:, -3:], expected.iloc[:, -3:])
    assert written["option"].tolist() == ["'=1+1", *survey.labels[1:3]]
    assert written["probability"].idxmax() == 1


def test_predicting_loads_no_sampler_or_plotting_library(survey, scenarios):
    command = [sys.executable, "-X", "importtime", "-c", "from bayes_gpua.cli import app; app()"]
    process = subprocess.run(
        [*command, "predict", survey.directory, scenarios], capture_output=True, check=True
    )
    loaded = {line.rpartition(b"|")[2].strip().decode() for line in process.stderr.splitlines()}
    assert "numba" in loaded
    assert not loaded & {"arviz_stats", "matplotlib", "nutpie", "pooch", "pymc"}


def test_csv_escapes_spreadsheet_formulas():
    labels = ["+1", "-x", "@y", "\t=z", "a;=1", -3]
    table = pd.DataFrame({"option": labels, "probability": 0.5, "lower": 0.25, "upper": 0.75})
    cells = [line.split(",")[0] for line in shares.format_csv(table).splitlines()[1:]]
    assert cells == ['"\'+1"', '"\'-x"', '"\'@y"', '"\'\t=z"', '"a;=1"', "-3"]


def test_terminal_table_escapes_labels(survey, capsys, monkeypatch):
    monkeypatch.setattr("sys.stdout.isatty", lambda: True)
    numbers = {"probability": 0.5, "lower": 0.25, "upper": 0.75}
    shares.print_shares(pd.DataFrame({"option": survey.labels, **numbers}), 0.95)
    output = capsys.readouterr().out
    assert all(x in output for x in ("$5 or $6 [/red]", r"日本 é\x1b[2J", "25.0% to 75.0%"))


def test_piped_csv_escapes_control_characters(capsys):
    numbers = {"probability": 0.5, "lower": 0.25, "upper": 0.75}
    shares.print_shares(pd.DataFrame({"task": 1, "option": ["a\x1b[2J\x9b"], **numbers}), 0.95)
    assert capsys.readouterr().out.splitlines()[1] == r'1,"a\x1b[2J\x9b",0.5,0.25,0.75'


def test_existing_output_requires_overwrite_and_inputs_are_protected(
    survey, run_cli, scenarios, tmp_path
):
    (out := tmp_path / "shares.csv").write_text("mine")
    args, before = ["predict", survey.directory / "logit.nc", scenarios], scenarios.read_text()
    assert "pass --overwrite" in run_cli(*args, "--out", out).stderr
    assert "is an input" in run_cli(*args, "--out", scenarios, "--overwrite").stderr
    assert (out.read_text(), scenarios.read_text()) == ("mine", before)
    assert run_cli(*args, "--out", out, "--overwrite").exit_code == 0
    assert len(pd.read_csv(out)) == 3


def test_wide_scenarios_keep_their_availability(run_cli, trips, tmp_path):
    (file := tmp_path / "wide.csv").write_text(
        "cost_bus,cost_car,line_bus,line_car,av_bus,av_car\n2,3,07,12,1,1\n2,,12,,1,0\n"
    )
    assert '--options "bus,car"' in run_cli("predict", trips[1], file).stderr
    result = run_cli("predict", trips[1], file, "--options", "bus,car")
    actual = pd.read_csv(StringIO(result.stdout))
    first = trips[0].predict({"option": ["bus", "car"], "cost": [2, 3], "line": ["07", "12"]})
    assert actual[["task", "option"]].to_numpy().tolist() == [[1, "bus"], [1, "car"], [2, "bus"]]
    np.testing.assert_allclose(actual["probability"], [*first["probability"], 1])


def test_output_keeps_the_rows_of_a_long_file(run_cli, trips, tmp_path):
    (file := tmp_path / "long.csv").write_text(
        "task,option,cost,line,av\n1,bus,2,12,1\n2,bus,2,12,1\n2,car,,,0\n1,car,2,12,1\n"
    )
    actual = pd.read_csv(StringIO(run_cli("predict", trips[1], file).stdout))
    assert actual[["task", "option"]].equals(pd.read_csv(file)[["task", "option"]])
    np.testing.assert_allclose(actual["probability"], [0.5, 1, 0, 0.5])


def test_numeric_labels_stay_text_and_extrapolation_warns(run_cli, trips, tmp_path):
    (file := tmp_path / "long.csv").write_text("option,cost,line\nbus,2,12\ncar,300,12\n")
    result = run_cli("predict", trips[1], file)
    assert pd.read_csv(StringIO(result.stdout))["probability"].round().tolist() == [1, 0]
    assert "cost is outside its training range" in result.stderr


def test_saved_notes_name_options_instead_of_python_arguments(run_cli, trips, tmp_path):
    text = Message("Low ESS.", t"Refit with more {Argument('draws')}.", t"Omit {Argument('c', 0)}.")
    replace(trips[0], notes=[Note("ess", text)]).save(trips[1])
    (file := tmp_path / "long.csv").write_text("option,cost,line\nbus,2,12\ncar,3,12\n")
    assert "Low ESS. Refit with more --draws.\n" in run_cli("predict", trips[1], file).stderr


def test_predicts_lotteries(run_cli, tmp_path):
    (file := tmp_path / "bets.csv").write_text(
        "task,option,x,p,n\n1,sure,40,1,60\n1,bet,100,0.5,40\n1,bet,0,0.5,40\n"
    )
    roles = {"task": "task", "option": "option", "outcome": "x", "probability": "p", "count": "n"}
    data = bg.LotteryData.from_long(pd.read_csv(file), **roles)
    bg.ExpectedUtility().fit(data, method="map").save(tmp_path / "bets.nc")
    result = run_cli("predict", tmp_path / "bets.nc", file)
    np.testing.assert_allclose(
        pd.read_csv(StringIO(result.stdout)).probability, [0.6, 0.4], atol=0.01
    )


def test_invalid_input_prints_error(run_cli, trips, scenarios, tmp_path):
    (file := tmp_path / "unseen.csv").write_text("option,cost,line\nbus,2,99\ncar,3,12\n")
    for args, message in [
        ([scenarios, trips[1]], "is not a saved fit"),
        ([tmp_path, scenarios], "There is no file"),
        ([trips[1], scenarios], "'cost', which is not a column"),
        ([trips[1], file], "'99'"),
        ([trips[1], file, "--out", tmp_path / "x.xlsx"], "Name it x.csv"),
    ]:
        result = run_cli("predict", *args)
        assert result.exit_code == 1
        assert message in result.stderr


@pytest.mark.parametrize("model", [bg.PlackettLuce(c=0), bg.Thurstone(c=0)], ids=repr)
def test_predicts_first_places_from_rankings(run_cli, tmp_path, model):
    data = bg.RankingData.from_orders({(1, 2): 30, (2, 1): 10})
    model.fit(data, method="map", draws=50).save(tmp_path / "ranks.nc")
    (file := tmp_path / "next.csv").write_text("Item\n2\n1\n")
    actual = pd.read_csv(StringIO(run_cli("predict", tmp_path / "ranks.nc", file).stdout))
    assert actual["option"].tolist() == [2, 1]
    np.testing.assert_allclose(actual["probability"], [0.25, 0.75], atol=1e-5)
    file.write_text("items\n2\n1\n")
    assert "Did you mean 'items'" in run_cli("predict", tmp_path / "ranks.nc", file).stderr


def test_piped_output_is_utf8_in_any_locale(survey, scenarios):
    """On Windows a pipe has the system's code page."""
    pd.DataFrame({"plan": ["日本", "é"], "list price": [10, 15]}).to_csv(scenarios, index=False)
    args = ["predict", str(survey.directory / "logit.nc"), str(scenarios)]
    result = CliRunner(charset="cp1252").invoke(app, args, catch_exceptions=False)
    assert pd.read_csv(BytesIO(result.stdout_bytes))["option"].tolist() == ["日本", "é"]
