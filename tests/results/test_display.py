"""A notebook cell shows each of a fit's warnings once."""

import sys
import warnings
from types import SimpleNamespace

import pytest

import bayes_gpua as bg
from bayes_gpua.results import display


@pytest.mark.parametrize(("action", "warning_count"), [("always", 1), ("ignore", 0)])
def test_note_is_either_a_warning_or_part_of_the_display(action, warning_count, monkeypatch):
    shell = SimpleNamespace(execution_count=1)
    monkeypatch.setitem(sys.modules, "IPython", SimpleNamespace(get_ipython=lambda: shell))
    monkeypatch.setattr(display, "_cell_by_warning", {})
    with warnings.catch_warnings(record=True, action=action) as shown:
        for _ in range(2):
            fit = bg.Logit("cpu + memory").fit(bg.datasets.pc(), method="map", draws=20)
    assert len(shown) == warning_count
    assert fit._repr_html_().count("collinear") == repr(fit).count("collinear") == 1 - warning_count
    shell.execution_count += 1
    assert "collinear" in fit._repr_html_()
