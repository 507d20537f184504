"""A study on the command line: `design`, `fit`, `export` and `simulator`."""

from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest

import bayes_gpua as bg
from tests.experiments.test_design import simulate_responses

DESIGN_ARGS = ["design", "--levels", "brand=Acme,Zed,Nova", "--levels", "price=10,20,30"]
TRIP_ARGS = ["--options", "1=bus,2=car", "--choice", "mode", "--formula", "cost", "--method", "map"]


@pytest.fixture(scope="module")
def study(tmp_path_factory, run_cli):
    directory = tmp_path_factory.mktemp("study")
    design, responses, fit = (directory / x for x in ("design.csv", "responses.csv", "fit.nc"))
    args = ["--task-count", 8, "--version-count", 3, "--prohibited", "brand=Zed,price=10"]
    output = run_cli(*DESIGN_ARGS, *args, "--outside", "--out", design).output
    table = pd.read_csv(design)
    answers = simulate_responses(table, 60, lambda x: (2 - 0.1 * x["price"]).fillna(0))
    answers.to_csv(responses, index=False)
    args = ["--design", design, "--formula", "brand + price", "--constraints", "price=decreasing"]
    args += ["--where", "id >= 10", "--method", "map", "--draws", 200]
    result = run_cli("fit", responses, *args, "--out", fit)
    assert result.exit_code == 0, result.output
    return SimpleNamespace(design=table, design_output=output, fit=fit, fit_output=result.stdout)


@pytest.fixture
def trips(tmp_path):
    """A wide file in which `mode` 0, or a blank, is an unknown choice."""
    rng = np.random.default_rng(0)
    table = pd.DataFrame(rng.random((40, 2)), columns=["cost_bus", "cost_car"])
    table["mode"], table["region"] = [0, None, 1, 2] * 10, ["north"] * 20 + ["south"] * 20
    table.to_csv(tmp_path / "trips.csv", index=False)
    return tmp_path / "trips.csv"


def test_design_is_written_and_evaluated(study):
    assert len(study.design) == 3 * 8 * 4
    assert study.design.query("brand == 'Zed' and price == 10").empty
    assert f"D-error: {bg.evaluate_design(study.design).d_error:.4g}" in study.design_output


def test_fit_applies_filter_and_constraints(study):
    fit = bg.load(study.fit)
    assert list(fit.data.persons) == list(range(10, 60))
    assert fit.model.constraints == {"price": "decreasing"}
    assert isinstance(fit.model.tastes, bg.RandomTastes)
    assert "w[price[30]]" in study.fit_output


def test_export_matches_python(study, run_cli, tmp_path):
    assert run_cli("export", study.fit, "--out", tmp_path / "out.csv").exit_code == 0
    expected = bg.export_part_worths(bg.load(study.fit))
    pd.testing.assert_frame_equal(pd.read_csv(tmp_path / "out.csv"), expected, check_dtype=False)
    assert "pass --overwrite" in run_cli("export", study.fit, "--out", tmp_path / "out.csv").stderr


def test_design_takes_pilot_fit_and_effect(study, run_cli, tmp_path):
    args = ["--priors", study.fit, "--out", tmp_path / "out.csv", "--task-count", 6]
    args += ["--target", "brand=Acme,price=20", "--competitor", "brand=Nova,price=10"]
    assert "all of --target" in run_cli(*DESIGN_ARGS, *args).stderr
    assert run_cli(*DESIGN_ARGS, *args, "--added", "brand=Acme,price=30").exit_code == 0
    assert len(pd.read_csv(tmp_path / "out.csv")) == 6 * 3 - 1


def test_filter_keeps_row_numbers_and_drops_blanks(trips, run_cli, tmp_path):
    args = ["--where", "MODE != 0 and region in ('south',)", "--out", tmp_path / "fit.nc"]
    assert "dropped 10 rows with a blank" in run_cli("fit", trips, *TRIP_ARGS, *args).stderr
    assert list(bg.load(tmp_path / "fit.nc").data.tasks) == [23, 24, 27, 28, 31, 32, 35, 36, 39, 40]


@pytest.mark.parametrize(
    ("condition", "message"),
    [
        ("open('marker', 'w')", "cannot call open"),
        ("region.upper() == 'NORTH'", "cannot call region.upper"),
        ("mode = 1", "It takes comparisons"),
        ("cost_bus", "not a condition"),
        ("mood != 0", "Did you mean 'mode'"),
        ("mode > 2", "No row satisfies"),
    ],
)
def test_invalid_filter_is_rejected(trips, run_cli, monkeypatch, condition, message):
    monkeypatch.chdir(trips.parent)
    result = run_cli("fit", trips, *TRIP_ARGS, "--where", condition)
    assert result.exit_code == 1
    assert message in result.stderr
    assert list(trips.parent.iterdir()) == [trips]


def test_simulator_matches_python(study, run_cli, tmp_path):
    (tmp_path / "products.csv").write_text("Product;Brand;Price\nours;Acme;20\n7;Nova;10\n")
    (tmp_path / "segments.csv").write_text("id,region\n3,N\n10,N\n11,S\n12,N\n13,\n")
    args = [tmp_path / "products.csv", "--segment-file", tmp_path / "segments.csv", "--rivals", 7]
    args += ["--costs", "base=2", "--costs", "brand=Acme=1,Zed=0,Nova=3"]
    result = run_cli("simulator", study.fit, *args, "--out", tmp_path / "actual.html")
    assert "not in the fit: 3" in result.stderr

    products = {"ours": {"brand": "Acme", "price": 20}, "7": {"brand": "Nova", "price": 10}}
    costs = {"base": 2, "brand": {"Acme": 1, "Zed": 0, "Nova": 3}}
    settings = {"costs": costs, "rivals": "7", "segments": {"N": [10, 12], "S": [11]}}
    bg.write_simulator(bg.load(study.fit), tmp_path / "expected.html", products, **settings)
    is_equal = (tmp_path / "actual.html").read_bytes() == (tmp_path / "expected.html").read_bytes()
    assert is_equal
