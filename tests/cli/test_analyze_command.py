import os
import re
import select
import shutil
import signal
import subprocess
import sys
import time
from dataclasses import replace
from importlib.metadata import version
from unittest.mock import Mock

import numpy as np
import pandas as pd
import pytest

import bayes_gpua as bg
from bayes_gpua.messages import Argument, Message

COMMAND = [sys.executable, "-c", "from bayes_gpua.cli import app; app()"]
PYTHON_ARGUMENT = re.compile(r"(?<!\S)(?!id=x>)[a-z_]+=(?!=)")  # One label contains " id=x>".


def read_tree(directory):
    return {path: path.is_file() and path.read_bytes() for path in directory.rglob("*")}


@pytest.fixture
def previous_output(survey, tmp_path):
    """A copy of the results of an earlier run."""
    return shutil.copytree(survey.directory, tmp_path / "results")


@pytest.fixture
def capture_analyze_call(run_cli, monkeypatch, tmp_path):
    """Run the command until it calls `analyze`, and return that call's arguments."""

    def capture_analyze_call(*args):
        calls = []

        def record_call(data, formula, **settings):
            calls.append((data, settings))
            raise bg.ModelError("stopped by the test")

        monkeypatch.setattr(bg, "analyze", record_call)
        result = run_cli(*args, "--out", tmp_path / "out")
        assert calls, result.output
        return calls[0]

    return capture_analyze_call


def test_writes_the_report_and_every_fit(survey):
    assert survey.analysis.verdict == "context"
    assert survey.result.stdout.startswith(survey.analysis.headline)
    fits = ["curved-logit", "gp_ua", "logit-with-constants", "logit", "mixed-logit"]
    fits.append("multi-scale-gp_ua")
    assert {x.name for x in survey.directory.iterdir()} == {
        "report.html",
        *(f"{x}.nc" for x in fits),
    }
    loaded = bg.load(survey.directory / "gp_ua.nc")
    pd.testing.assert_frame_equal(loaded.summary(), survey.analysis.fit.summary())
    assert "email" not in loaded.data.frame


def test_terminal_output_escapes_labels(survey, run_cli):
    assert "<b id=x>bold</b>" in survey.result.output
    error_text = run_cli(
        *survey.args, "--effect", "a,b,c", "--out", survey.directory / "new"
    ).stderr
    assert "$5 or $6 [/red]" in error_text
    assert "\x1b" not in error_text + survey.result.output


def test_existing_output_requires_overwrite(survey, run_cli, previous_output, monkeypatch):
    monkeypatch.setattr(bg, "analyze", lambda *a, **k: pytest.fail("refused too late"))
    before = read_tree(previous_output.parent)
    result = run_cli(*survey.args, "--out", previous_output)
    assert result.exit_code == 1
    assert "pass --overwrite" in result.stderr
    assert read_tree(previous_output.parent) == before


def test_overwrite_removes_stale_fits_and_keeps_other_files(
    survey, run_cli, previous_output, monkeypatch
):
    (previous_output / "notes.txt").write_text("mine")
    (previous_output / "report.html").write_text("old")
    monkeypatch.delitem(survey.analysis.fits, "logit with constants")
    monkeypatch.setattr(bg, "analyze", lambda *a, **k: survey.analysis)
    monkeypatch.setattr("bayes_gpua.report.page.render_report", lambda *a: "new")
    assert run_cli(*survey.args, "--out", previous_output, "--overwrite").exit_code == 0
    assert not (previous_output / "logit-with-constants.nc").exists()
    assert [(previous_output / x).read_text() for x in ("notes.txt", "report.html")] == [
        "mine",
        "new",
    ]


@pytest.mark.parametrize(
    ("error", "status"), [(KeyboardInterrupt(), 130), (OSError("Disk full"), 1)]
)
def test_failure_while_writing_preserves_previous_output(
    survey, run_cli, previous_output, monkeypatch, error, status
):
    monkeypatch.setattr(bg, "analyze", lambda *a, **k: survey.analysis)
    monkeypatch.setattr("bayes_gpua.report.page.render_report", lambda *a: "new")
    monkeypatch.setattr(os, "fsync", Mock(side_effect=[None, None, error]))  # The third file.
    before = read_tree(previous_output.parent)
    assert run_cli(*survey.args, "--out", previous_output, "--overwrite").exit_code == status
    assert read_tree(previous_output.parent) == before


@pytest.mark.skipif(os.name != "posix", reason="needs a POSIX terminal and signals")
@pytest.mark.parametrize(
    "expected_output", [b"Fitting logit", pytest.param(b"Divergences", marks=pytest.mark.slow)]
)
def test_ctrl_c_stops_a_long_fit(survey, previous_output, expected_output):
    """While the model is being compiled, and once the sampler shows its bars."""
    before, (reader, terminal) = read_tree(previous_output.parent), os.openpty()
    args = [
        *map(str, survey.args),
        "--out",
        str(previous_output),
        "--overwrite",
        "--draws",
        "500000",
    ]
    process = subprocess.Popen(
        [*COMMAND, *args],
        stdout=terminal,
        stderr=terminal,
        start_new_session=True,
        env=os.environ | {"TERM": "xterm"},
        # A background test run ignores SIGINT, which the child would inherit.
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    )
    try:
        output, deadline = b"", time.monotonic() + 600
        while expected_output not in output:
            assert process.poll() is None and time.monotonic() < deadline, output
            if select.select([reader], [], [], 0.1)[0]:
                output += os.read(reader, 65536)
        time.sleep(1)
        process.send_signal(signal.SIGINT)
        assert process.wait(timeout=3) == -signal.SIGINT
        with pytest.raises(ProcessLookupError):
            os.killpg(process.pid, 0)  # No child process remains.
    finally:
        process.kill()
        process.wait()
        os.close(reader)
        os.close(terminal)
    assert b"Reading" in output
    assert output.rfind(b"\x1b[?25h") >= output.rfind(b"\x1b[?25l"), "the cursor is left hidden"
    assert read_tree(previous_output.parent) == before


def test_help_imports_no_numerical_library():
    args = [sys.executable, "-X", "importtime", *COMMAND[1:], "analyze", "--help"]
    result = subprocess.run(args, capture_output=True, text=True, check=True)
    assert "bayes-gpua analyze plans.csv" in result.stdout
    imported = {line.split()[-1] for line in result.stderr.splitlines()}
    assert not imported & {"numpy", "pandas", "matplotlib", "jinja2"}


def test_reads_a_wide_workbook(capture_analyze_call, tmp_path):
    table = {"id": ["007", "007", "8"], "pick": [2, 1, 1], "time_bus": [30, 35, 20]}
    table |= {"time_car": [20, 25, None], "fare": 2, "fuel": 5, "owns": [1, 1, 0], "wait_bus": 4}
    pd.DataFrame(table).to_excel(tmp_path / "trips.xlsx", index=False)
    args = ["--options", "1=bus, 2=car", "--choice", "pick", "--person", "id", "--fill", 0]
    args += ["--attributes", "cost=fare,fuel", "--available", "car=owns", "--formula", "cost"]
    data, _ = capture_analyze_call("analyze", tmp_path / "trips.xlsx", *args)
    assert data.frame[["task", "id", "option", "cost", "time", "wait"]].to_numpy().tolist() == [
        [1, "007", "bus", 2, 30, 4],
        [1, "007", "car", 5, 20, 0],
        [2, "007", "bus", 2, 35, 4],
        [2, "007", "car", 5, 25, 0],
        [3, "8", "bus", 2, 20, 4],
    ]
    assert data.counts.tolist() == [0, 1, 1, 0, 1]


def test_reads_a_design_and_its_responses(capture_analyze_call, tmp_path):
    (design := tmp_path / "design.csv").write_text(
        "Version,Task,Concept,brand,price\n1,1,1,1,2\n1,1,2,2,1\n2,1,1,2,2\n2,1,2,1,1\n"
    )
    (responses := tmp_path / "answers.csv").write_text(
        "sys_RespNum,sys_CBCVersion_CBC,CBC_Random1\n1,1,2\n2,2,3\n3,1,99\n"
    )
    args = ["--levels", 'brand="Acme, Inc.",Zed', "--levels", "price=2=25,1=9.5", "--skipped", 99]
    args += ["--design", design, "--outside", "none", "--formula", "brand + price"]
    data, _ = capture_analyze_call("analyze", responses, *args)
    offered = data.frame.loc[~data.is_outside, ["brand", "price"]].to_numpy().tolist()
    assert offered == [["Acme, Inc.", 25], ["Zed", 9.5], ["Zed", 25], ["Acme, Inc.", 9.5]]
    assert data.counts.tolist() == [0, 1, 0, 0, 0, 1]


def test_effect_uses_the_tasks_that_offer_its_options(survey, capture_analyze_call):
    one, two, three = survey.labels[:3]
    effect = capture_analyze_call(*survey.args, "--effect", f"{two},{one},{three}")[1]["effect"]
    assert (effect["target"], effect["competitor"], effect["added"]) == (two, one, three)
    assert np.unique(effect["options"].tasks).tolist() == [0, 3, 6]


@pytest.mark.parametrize(
    ("args", "message"),
    [
        (["--person", "whom"], "Did you mean 'who'"),
        (["--choice", "email"], "pass it as --outside"),
        (["--formula", "list price"], "between backticks"),
        (["--formula", ""], 'as in --formula "`list price`"'),
        (["--levels", "a=1,2"], "--levels needs --design"),
        (["--fill", 0], "--fill needs --options"),
        (["--effect", "a,b"], "three different options"),
        (["--level", 95], "a probability such as 0.95"),
        (["--draws", 1], "--draws must be"),
        (["--encoding", "klingon"], "klingon"),
        (["--separator", "ab"], "plans & co.csv"),
    ],
)
def test_invalid_option_prints_error_and_writes_nothing(survey, run_cli, tmp_path, args, message):
    result = run_cli(*survey.args, "--out", tmp_path / "out", *args)
    assert result.exit_code == 1
    assert message in result.stderr
    assert not PYTHON_ARGUMENT.search(result.stderr)
    assert not read_tree(tmp_path)


def test_invalid_path_or_missing_layout_prints_error(survey, run_cli, tmp_path):
    out = ["--out", tmp_path]
    assert "There is no file" in run_cli("analyze", tmp_path / "gone.csv", *out).stderr
    assert "Its columns are who, email" in run_cli("analyze", survey.file, *out).stderr
    assert "not a writable directory" in run_cli(*survey.args, "--out", survey.file / "x").stderr


def test_output_and_report_name_options_instead_of_python_arguments(
    survey, run_cli, tmp_path, monkeypatch
):
    remedies = t"Pass {Argument('target_accept', 0.99)}.", t"Pass {Argument('rivals')}."
    message = Message("Diverged.", *remedies)
    analysis = replace(survey.analysis, reasons=[message], cautions=[message])
    monkeypatch.setattr(bg, "analyze", lambda *a, **k: analysis)
    result = run_cli(*survey.args, "--out", tmp_path)
    for text in (result.stdout, result.stderr, (tmp_path / "report.html").read_text("utf-8")):
        assert "Diverged. Pass --target-accept 0.99." in text
        assert "rivals=" not in text
    assert message in bg.report_html(analysis)


def test_real_warnings_name_no_python_argument(survey):
    assert not PYTHON_ARGUMENT.search(survey.result.output)


def test_reads_design_and_responses_from_one_workbook(run_cli, capture_analyze_call, tmp_path):
    design = pd.DataFrame({"Version": 1, "Task": 1, "Concept": [1, 2], "brand": [1, 2]})
    with pd.ExcelWriter(workbook := tmp_path / "survey.xlsx") as writer:
        design.to_excel(writer, sheet_name="Design", index=False)
        pd.DataFrame({"id": [1, 2], "C1": [2, 1]}).to_excel(writer, sheet_name="Data", index=False)
    args = ["analyze", workbook, "--sheet", "Data", "--design", workbook, "--formula", "brand"]
    assert "Pick one with --design-sheet" in run_cli(*args, "--out", tmp_path / "out").stderr
    assert capture_analyze_call(*args, "--design-sheet", "Design")[0].counts.tolist() == [
        0,
        1,
        1,
        0,
    ]


def test_version_option_prints_version(run_cli):
    assert run_cli("--version").stdout.split() == ["bayes-gpua", version("bayes-gpua")]


@pytest.mark.parametrize(
    ("filename", "content"),
    [
        ("single.csv", "ID,Task,Concept,attribute1,Response\n7,1,1,2,0\n7,1,2,1,1\n"),
        ("study.cho", "7 0 1 1 0\n2 1\n2\n1\n2 30\n"),
        ("embedded.csv", "ResponseId,choice1,F-1-1,F-1-1-1,F-1-2-1\nR_7,2,attribute1,2,1\n"),
    ],
)
def test_reads_a_one_file_survey(capture_analyze_call, tmp_path, filename, content):
    (path := tmp_path / filename).write_text(content)
    args = ["--formula", "attribute1", "--levels", "attribute1=10,25"]
    data, _ = capture_analyze_call("analyze", path, *args)
    assert data.frame["attribute1"].tolist() == [25, 10]
    assert data.counts.tolist() == [0, 1]
