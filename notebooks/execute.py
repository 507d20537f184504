"""Run the notebooks that are named, or else all of them, and save them with their outputs."""

import re
import sys
from pathlib import Path

import nbformat
from nbclient import NotebookClient
from traitlets.config import Config

NOTEBOOKS = sorted(Path(__file__).parent.glob("*.ipynb"))


def execute_notebook(notebook: nbformat.NotebookNode) -> nbformat.NotebookNode:
    """Run `notebook`, without timestamps or temporary paths, which would differ at every run."""
    config = Config({"KernelManager": {"transport_encryption": "auto"}})
    NotebookClient(notebook, record_timing=False, coalesce_streams=True, config=config).execute()
    for output in (x for cell in notebook.cells for x in cell.get("outputs", ())):
        if output.get("name") == "stderr":
            output.text = re.sub(
                r".*ipykernel_\d+.*?: (FitWarning: .*\n)(  .*\n)?", r"\1", output.text
            )
    return notebook


if __name__ == "__main__":
    for path in map(Path, sys.argv[1:] or NOTEBOOKS):
        print(path.name, flush=True)
        nbformat.write(execute_notebook(nbformat.read(path, as_version=4)), path)
