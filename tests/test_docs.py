"""Every Python example in the manual runs, top to bottom within its page."""

import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
EXAMPLE = re.compile(r"^```python\n(.*?)^```", re.MULTILINE | re.DOTALL)
PAGES = [
    x
    for x in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
    if EXAMPLE.search(x.read_text("utf-8"))
]


@pytest.mark.filterwarnings("ignore::bayes_gpua.FitWarning")
@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_examples_run(page, request, tmp_path, monkeypatch):
    examples = EXAMPLE.findall(page.read_text("utf-8"))
    if re.search(r"datasets\.(?!pc|speakers)", "".join(examples)):
        request.getfixturevalue("data_dir")
    monkeypatch.chdir(tmp_path)
    namespace = {"__name__": __name__}
    for example in examples:
        exec(compile(example, str(page), "exec"), namespace)
    assert len(namespace) > 2
