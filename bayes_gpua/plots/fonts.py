"""Select installed fonts for the characters that Matplotlib's default font lacks."""

import re
import warnings
from contextlib import suppress
from functools import cache
from pathlib import Path

from matplotlib import font_manager
from matplotlib.axes import Axes
from matplotlib.ft2font import FT2Font
from matplotlib.text import Text

from bayes_gpua.errors import format_truncated_list


def apply_fallback_fonts(ax: Axes) -> Axes:
    """Extend the font list of each text in the figure, and warn of characters that no font has."""
    missing: set[int] = set()
    for text in ax.figure.findobj(Text):
        font = font_manager.get_font(font_manager.findfont(text.get_fontproperties()))
        absent = {x for x in map(ord, text.get_text()) if x > 127 and not font.get_char_index(x)}
        while absent:
            # The font with the most of them, so that a label is in one typeface if possible.
            family, characters = max(_load_charsets().items(), key=lambda x: len(absent & x[1]))
            if not absent & characters:
                break
            text.set_fontfamily(list(dict.fromkeys([*text.get_fontfamily(), family])))
            absent -= characters
        missing |= absent
    if missing:
        listing = format_truncated_list(map(chr, sorted(missing)), 10)
        remedy = "Install one for their script, such as Noto Sans CJK for Japanese."
        warnings.warn(f"No installed font has the characters {listing}. {remedy}", stacklevel=2)
    return ax


@cache
def _load_charsets() -> dict[str, set[int]]:
    """Map each installed font family to the characters of its regular style."""
    manager = font_manager.fontManager
    # Matplotlib's cached font list omits fonts that were installed after its first run.
    for path in set(font_manager.findSystemFonts()) - {x.fname for x in manager.ttflist}:
        with suppress(OSError, RuntimeError):  # A damaged font, or one of bitmaps only.
            manager.addfont(path)
    # "Last Resort" has a placeholder for every character.
    entries = [x for x in manager.ttflist if not re.search("Last ?Resort", x.name)]
    # A family's last entry is used: the upright one whose weight is nearest to regular.
    entries.sort(key=lambda x: (x.style == "normal", -abs(int(x.weight) - 400), x.name))
    by_family = {x.name: x for x in entries if Path(x.fname).is_file()}
    return {
        name: set(FT2Font(x.fname, face_index=x.index).get_charmap())
        for name, x in sorted(by_family.items())
    }
