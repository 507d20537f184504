import io
import warnings
from pathlib import Path

import pytest
from matplotlib import font_manager
from matplotlib.figure import Figure

import bayes_gpua as bg
from bayes_gpua.plots import fonts

# Of Matplotlib's bundled fonts, only STIX has this hiragana.
HIRAGANA_NO = "の"
UNASSIGNED = "\U000e0fff"


def plot_label(label):
    data = bg.RankingData.from_orders({(label, "b"): 5, ("b", label): 3})
    fit = bg.PlackettLuce().fit(data, method="map", draws=20, seed=0)
    return bg.plot_consensus(fit, ax=Figure(layout="constrained").subplots())


def test_label_is_drawn_in_a_font_that_has_it():
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*(Glyph|font)")
        plot_label(HIRAGANA_NO).figure.savefig(io.BytesIO(), dpi=30)


def test_characters_that_no_font_has_are_named():
    with pytest.warns(UserWarning, match=f"No installed font has the characters {UNASSIGNED}\\."):
        plot_label(f"{HIRAGANA_NO}{UNASSIGNED}")


def test_font_installed_after_matplotlib_listed_the_fonts_is_found(monkeypatch):
    manager = font_manager.fontManager
    path = font_manager.findfont("STIXGeneral")
    others = [x for x in manager.ttflist if not Path(x.fname).name.startswith("STIXGeneral")]
    monkeypatch.setattr(manager, "ttflist", others)
    monkeypatch.setattr(font_manager, "findSystemFonts", lambda: [str(path)])
    assert ord(HIRAGANA_NO) in fonts._load_charsets.__wrapped__()["STIXGeneral"]
