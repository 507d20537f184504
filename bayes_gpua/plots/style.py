"""Colors, axes and drawing functions that the plots share."""

from collections.abc import Iterable
from typing import Any

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
from matplotlib.axes import Axes

from bayes_gpua.errors import ModelError, escape_multiline_text
from bayes_gpua.plots.fonts import apply_fallback_fonts
from bayes_gpua.postestimation.answer import Answer
from bayes_gpua.postestimation.context.context_effect import ContextEffect

# The Okabe-Ito palette, which is distinguishable under color blindness.
COLORS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000")
BLUE, RED, ORANGE, LIGHT_BLUE, GREY = COLORS[0], COLORS[1], COLORS[4], COLORS[5], "#777777"
REFERENCE_LINE: dict[str, Any] = {"color": GREY, "linewidth": 0.8, "linestyle": ":"}
EXTRAPOLATION_LABEL = "Unlike the training data"
SHORT_LABEL_LENGTH = 48  # Leaves room for a legend or a second axis on the right.
_HOLLOW_GID = "hollow"


def get_color(index: int) -> str:
    return COLORS[index % len(COLORS)]


def require_result_type(result: object, expected_type: type, function_name: str) -> None:
    if not isinstance(result, expected_type):
        actual = type(result).__name__
        raise ModelError(f"This plot takes the result of {function_name}, not a {actual}.")


def get_or_create_axes(ax: Axes | None, size: tuple[float, float] = (6.4, 4.0)) -> Axes:
    if ax is None:
        ax = plt.subplots(figsize=size, layout="constrained")[1]
        ax.spines[["top", "right"]].set_visible(False)
    return ax


def create_categorical_axes(
    ax: Axes | None, labels: Iterable[object], row_inches: float = 0.3, max_length: int = 60
) -> Axes:
    """Give the y axis one row per label, from the top. Labels are truncated to `max_length`."""
    texts = [x if len(x) <= max_length else f"{x[: max_length - 1]}…" for x in map(str, labels)]
    ax = get_or_create_axes(ax, (7.0, min(1.5 + row_inches * len(texts), 40)))
    ax.set_yticks(range(len(texts)), [escape_label(text) for text in texts])
    ax.set_ylim(len(texts) - 0.5, -0.5)
    return ax


def format_percent(value: float, _tick_index: float) -> str:
    """Format a tick as 5% or 7.5%. Matplotlib's `PercentFormatter` would write 5.0%."""
    return f"{round(100 * value, 8):zg}%".replace("-", "−")


def escape_label(label: object) -> str:
    """Prevent Matplotlib from parsing `$` as mathtext, or hiding a legend entry such as `_x`."""
    text = escape_multiline_text(str(label)).replace("$", r"\$")
    return f" {text}" if text.startswith("_") else text


def add_legend_above(ax: Axes) -> Axes:
    ax.legend(loc="lower right", bbox_to_anchor=(1, 1), ncols=3, frameon=False, fontsize="small")
    return apply_fallback_fonts(ax)


def draw_band(ax: Axes, table: pd.DataFrame, x: str, color: str, label: str) -> None:
    """Draw the column `estimate` against column `x`, in a band from `lower` to `upper`."""
    ax.fill_between(table[x], table["lower"], table["upper"], color=color, alpha=0.2, linewidth=0)
    ax.plot(table[x], table["estimate"], color=color, label=label)


def draw_intervals(
    ax: Axes | None,
    table: pd.DataFrame,
    labels: Iterable[object],
    colors: list[str] | None = None,
    include_zero: bool = True,
) -> Axes:
    """Draw a forest plot. Rows flagged in the column `unfamiliar` get a hollow marker."""
    ax = create_categorical_axes(ax, labels, max_length=SHORT_LABEL_LENGTH)
    values = table[["estimate", "lower", "upper"]].to_numpy(dtype=float)
    finite = np.append(values[np.isfinite(values)], [0] if include_zero else [])
    margin = 0.06 * (np.ptp(finite) or 1)
    ax.set_xlim(finite.min() - margin, finite.max() + margin)
    y, colors = np.arange(len(table)), colors or [BLUE] * len(table)
    ax.hlines(y, *values[:, 1:].clip(*ax.get_xlim()).T, color=colors)
    face_colors = np.where(table.get("unfamiliar", False), "white", colors)
    gid = _HOLLOW_GID if "white" in face_colors else None
    ax.scatter(values[:, 0], y, facecolors=face_colors, edgecolors=colors, zorder=3, gid=gid)
    if include_zero:
        ax.axvline(0, color=GREY, linewidth=0.6)
    return ax


def set_xlabel_with_caveats(
    ax: Axes, answer: Answer | ContextEffect, label: str, *, has_intervals: bool = True
) -> Axes:
    """Append the caveats of `answer` to the x label, since a figure is often shared alone."""
    lines = [f"{label}, with {answer.level:.0%} intervals" if has_intervals else label]
    if answer.unfamiliar:
        has_hollow_markers = ax.findobj(lambda artist: artist.get_gid() == _HOLLOW_GID)
        subject = "Hollow dots are" if has_hollow_markers else "Includes scenarios"
        lines.append(f"{subject} unlike the training data")
    if any(note.startswith("Assumption") for note in answer.notes):
        lines.append("The outside option's share is an assumption")
    ax.set_xlabel("\n".join(lines))
    return apply_fallback_fonts(ax)
