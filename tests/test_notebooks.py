"""Every notebook runs on fewer draws, and is committed with the clean outputs of a full run."""

import re

import nbformat
import pytest

from notebooks.execute import NOTEBOOKS, execute_notebook

# Runs before a notebook's own cells: a few approximate draws, and nothing compiled.
QUICK_SETUP = """
from functools import partial, partialmethod
from bayes_gpua.models.base import Model
import bayes_gpua as bg

def fit_quickly(self, *arguments, fit, **options):
    return fit(self, *arguments, **options | {"method": "map", "draws": 100})

Model.fit = partialmethod(fit_quickly, fit=Model.fit)
bg.ppc = partial(bg.ppc, draws=100)
"""
QUICK_SAMPLER = (
    'pm.sample(10, tune=10, nuts_sampler="pymc", compile_kwargs={"mode": "FAST_COMPILE"}, '
)
QUICK_REPLACEMENTS = {"pm.sample(": QUICK_SAMPLER, "chains=4": "chains=1", "range(200)": "range(5)"}
# ArviZ's diagnostics need a full run.
SLOW_NOTEBOOK = "8-plain-pymc"


def get_code_cells(notebook):
    return [cell for cell in notebook.cells if cell.cell_type == "code"]


def get_outputs(notebook):
    return [output for cell in get_code_cells(notebook) for output in cell.outputs]


def count_figures(notebook):
    return sum("image/png" in output.get("data", {}) for output in get_outputs(notebook))


def shorten_run(notebook):
    for cell in get_code_cells(notebook):
        for old, new in QUICK_REPLACEMENTS.items():
            cell.source = cell.source.replace(old, new)
    notebook.cells.insert(0, nbformat.v4.new_code_cell(QUICK_SETUP))


@pytest.mark.parametrize(
    "path",
    [
        pytest.param(x, id=x.stem, marks=[pytest.mark.slow] * (x.stem == SLOW_NOTEBOOK))
        for x in NOTEBOOKS
    ],
)
def test_notebook_executes_without_library_warnings(path, request, tmp_path, monkeypatch):
    saved = nbformat.read(path, as_version=4)
    code = "".join(cell.source for cell in get_code_cells(saved))
    if re.search(r"datasets\.(?!pc|speakers)", code):
        request.getfixturevalue("data_dir")
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("MPLBACKEND", raising=False)
    notebook = nbformat.read(path, as_version=4)
    if path.stem != SLOW_NOTEBOOK:
        shorten_run(notebook)
    execute_notebook(notebook)

    assert count_figures(notebook) == count_figures(saved) > 0
    # A fit on so few draws may emit a FitWarning. No other library may warn.
    errors = "".join(x.text for x in get_outputs(notebook) if x.get("name") == "stderr")
    assert set(re.findall(r"(\w*Warning):", errors)) <= {"FitWarning"}


@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)
def test_saved_notebook_has_clean_complete_outputs(path):
    notebook = nbformat.read(path, as_version=4)
    assert re.match(r"# .*\?\n", notebook.cells[0].source)
    assert notebook.cells[-1].source.startswith("## Answer")
    counts = [cell.execution_count for cell in get_code_cells(notebook)]
    assert counts == list(range(1, len(counts) + 1))
    outputs = get_outputs(notebook)
    assert not [x for x in outputs if "ename" in x]
    errors = "".join(x.text for x in outputs if x.get("name") == "stderr")
    assert all(line.startswith("FitWarning: ") for line in errors.splitlines())
    displays = "".join(x.get("data", {}).get("text/plain", "") for x in outputs)
    beginnings = re.findall(r"Warning: (.{40})", errors + displays)
    assert len(beginnings) == len(set(beginnings))
    text = path.read_text("utf-8")
    assert not re.search(r"site-packages|ipykernel_\d|\.venv|jupyter\.widget", text)
    assert len(text) < 400_000
