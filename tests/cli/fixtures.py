"""Fixtures for the tests of the command and of its report."""

from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
from typer.testing import CliRunner

import bayes_gpua as bg
from bayes_gpua.cli import app

# Each label has a special meaning for a spreadsheet, a browser, Matplotlib, Rich or a terminal.
LABELS = ["=1+1", "<b id=x>bold</b>", "$5 or $6 [/red]", "日本 é\x1b[2J", "{{ 7*7 }}"]


@pytest.fixture(scope="session")
def run_cli():
    return lambda *args: CliRunner().invoke(app, list(map(str, args)), catch_exceptions=False)


@pytest.fixture(scope="session")
def survey(tmp_path_factory, run_cli):
    """A panel with a strong compromise effect, its file, and the output of `bayes-gpua analyze`."""
    rng, rows = np.random.default_rng(0), []
    for person in range(30):
        for task in range(9):
            offered = task % 3 + np.arange(3)
            chosen = rng.choice(offered, p=[0.15, 0.65, 0.2])
            for k in offered:
                person_columns = (f"id-{person:03}", f"p{person}@example.org")
                rows.append(
                    (*person_columns, task, LABELS[k], 10.0 + 5 * k, "yes" if k == chosen else "no")
                )
    table = pd.DataFrame(rows, columns=["who", "email", "task", "plan", "list price", "chosen"])
    file = tmp_path_factory.mktemp("survey") / "plans & co.csv"
    table.to_csv(file, index=False, sep=";", decimal=",")
    args = ["analyze", file, "--formula", "`list price`", "--task", "task", "--option", "plan"]
    args += ["--choice", "chosen", "--person", "who"]

    analyses, analyze = [], bg.analyze
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(
            bg, "analyze", lambda *a, **k: analyses.append(analyze(*a, **k)) or analyses[0]
        )
        patch.chdir(file.parent)
        result = run_cli(*args, "--method", "map", "--draws", 200)
    assert result.exit_code == 0, result.output
    directory = file.parent / "plans & co-analysis"
    return SimpleNamespace(
        labels=LABELS,
        file=file,
        args=args,
        result=result,
        directory=directory,
        analysis=analyses[0],
    )
