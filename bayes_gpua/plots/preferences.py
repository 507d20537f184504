"""Plots of estimated preferences: the consensus ranking, and the curves of prospect theory."""

from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator

from bayes_gpua.models.validation import require_count
from bayes_gpua.plots import style
from bayes_gpua.plots.style import BLUE, GREY, RED, draw_band, get_or_create_axes
from bayes_gpua.postestimation.lotteries import risk_preferences
from bayes_gpua.postestimation.rankings.consensus import consensus
from bayes_gpua.results.fit import Fit


def plot_consensus(
    fit: Fit, items: Any = None, *, top: int = 30, level: float = 0.95, ax: Axes | None = None
) -> Axes:
    """Plot the consensus ranking, best first, with a posterior interval for each item's rank.

    Args:
        fit: A fit to rankings.
        items: The items to rank, as in `consensus`.
        top: The maximum number of items to draw, up to 500.
        level: The probability mass of each interval.
        ax: The axes to draw on. By default, those of a new figure.

    Returns:
        The axes.

    Raises:
        ModelError: If `top` is out of range, or `consensus` rejects the arguments.
    """
    require_count("top", top, maximum=500)
    table = consensus(fit, items, level=level)
    rows = table.head(top)
    ax, y = get_or_create_axes(ax, (6.4, 1.4 + 0.25 * len(rows))), np.arange(len(rows))
    # Ranks are integers, so each bar extends half a rank past both bounds.
    widths, label = rows["upper"] - rows["lower"] + 1, f"{level:.0%} interval"
    ax.barh(y, widths, 0.55, rows["lower"] - 0.5, color=style.LIGHT_BLUE, alpha=0.6, label=label)
    ax.plot(rows["rank"], y, "o", color=BLUE, markersize=5, label="consensus")
    ax.set_yticks(y, [style.escape_label(item) for item in rows["item"]])
    ax.xaxis.set_major_locator(MaxNLocator(integer=True))
    suffix = f"; the top {len(rows)} of {len(table):,} items" if len(rows) < len(table) else ""
    ax.set(xlim=(0.4, None), ylim=(len(rows) - 0.4, -0.6), xlabel=f"Rank (1 is best){suffix}")
    return style.add_legend_above(ax)


def plot_value_curve(fit: Fit, *, level: float = 0.95, ax: Axes | None = None) -> Axes:
    """Plot the value function of gains and losses, and the risk-neutral line.

    Args:
        fit: A fit to lotteries.
        level: The probability mass of the band.
        ax: The axes to draw on. By default, those of a new figure.

    Returns:
        The axes.

    Raises:
        ModelError: If `fit` is not a fit to lotteries.
    """
    curve = risk_preferences.value_curve(fit, level=level)
    unit, ax = risk_preferences.unpack_lottery_fit(fit)[1].unit, get_or_create_axes(ax)
    ax.axhline(0, color=GREY, linewidth=0.5)
    ax.axvline(0, color=GREY, linewidth=0.5)
    draw_band(ax, curve, "amount", BLUE, f"Fitted, with {level:.0%} band")
    ax.plot(curve["amount"], curve["amount"] / unit, ":", color=GREY, label="Risk neutral")
    ax.set(xlabel="Gain or loss", ylabel=f"Value (a gain of {unit:.3g} is 1)")
    ax.legend(frameon=False)
    return ax


def plot_weighting_curve(fit: Fit, *, level: float = 0.95, ax: Axes | None = None) -> Axes:
    """Plot the probability weighting functions for gains and for losses.

    Args:
        fit: A fit to lotteries.
        level: The probability mass of each band.
        ax: The axes to draw on. By default, those of a new figure.

    Returns:
        The axes.

    Raises:
        ModelError: If `fit` is not a fit to lotteries.
    """
    curves = risk_preferences.weighting_curve(fit, level=level)
    ax = get_or_create_axes(ax, (4.6, 4.4))
    for side, curve in curves.groupby("side"):
        label = f"{str(side).capitalize()}, with {level:.0%} band"
        draw_band(ax, curve, "probability", RED if side == "losses" else BLUE, label)
    ax.plot([0, 1], [0, 1], ":", color=GREY, label="No distortion")
    ax.set(xlabel="Probability", ylabel="Weight", xlim=(0, 1), ylim=(0, 1))
    ax.legend(frameon=False)
    return ax
