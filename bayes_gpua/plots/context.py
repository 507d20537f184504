"""Plots of context effects, decoys, target shares and perceived utility."""

from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.patches import Patch
from matplotlib.patheffects import withStroke
from matplotlib.ticker import NullLocator

from bayes_gpua.evaluation.target_shares import target_shares
from bayes_gpua.plots import style
from bayes_gpua.plots.fonts import apply_fallback_fonts
from bayes_gpua.plots.style import GREY, escape_label, require_result_type, set_xlabel_with_caveats
from bayes_gpua.postestimation.context.context_effect import ContextEffect, effects_by_distance
from bayes_gpua.postestimation.context.decoys import Decoy, DecoyMap
from bayes_gpua.postestimation.context.perceived_utility import perceived_utility
from bayes_gpua.results.fit import Fit

# As a fraction of the map's side. Drawing an option farther outside would compress the map.
_MAX_OPTION_DISTANCE = 0.25
_MAX_LABELED_ROWS = 40
_SHARE_LABEL = "Target / (target + competitor)"


def plot_context_effect(answer: ContextEffect, *, ax: Axes | None = None) -> Axes:
    """Plot the change in the target's share, within a person and in the population.

    Args:
        answer: The result of `context_effect`.
        ax: The axes to draw on. By default, those of a new figure.

    Returns:
        The axes.

    Raises:
        ModelError: If `answer` has another type.
    """
    require_result_type(answer, ContextEffect, "context_effect")
    effects = {"Within a person": answer, "Whole population": answer.total}
    effects = effects if answer.tastes_matter else {"Effect": answer}
    rows = [(x.estimate, x.lower, x.upper, bool(answer.unfamiliar)) for x in effects.values()]
    table = pd.DataFrame(rows, columns=["estimate", "lower", "upper", "unfamiliar"])
    ax = style.draw_intervals(ax, table, effects)
    ax.xaxis.set_major_formatter(style.format_percent)
    ax.set_title(escape_label(answer.question), loc="left", wrap=True)
    return set_xlabel_with_caveats(ax, answer, "Change in share")


def plot_best_decoy(answer: Decoy, *, ax: Axes | None = None) -> Axes:
    """Plot the decoy's effect, and the resulting shares of the target and the decoy.

    Args:
        answer: The result of `best_decoy`.
        ax: The axes to draw on. By default, those of a new figure.

    Returns:
        The axes.

    Raises:
        ModelError: If `answer` has another type.
    """
    require_result_type(answer, Decoy, "best_decoy")
    labels = ["Effect on the target", "Target's share", "Decoy's share"]
    ax = style.draw_intervals(ax, answer.table, labels)
    ax.xaxis.set_major_formatter(style.format_percent)
    ax.set_title(escape_label(f"Decoy at {answer.position}"), loc="left", wrap=True)
    return set_xlabel_with_caveats(ax, answer, "Share")


def plot_decoy_map(answer: DecoyMap, *, ax: Axes | None = None) -> Axes:
    """Plot the effect of a decoy at each position, outlined where its interval excludes zero.

    Args:
        answer: The result of `decoy_map`.
        ax: The axes to draw on. By default, those of a new figure.

    Returns:
        The axes.

    Raises:
        ModelError: If `answer` has another type.
    """
    require_result_type(answer, DecoyMap, "decoy_map")
    table, ax = answer.table, style.get_or_create_axes(ax, (6.8, 5.8))
    x, y = table.index.levels
    effect, lower, upper, is_extrapolated = (
        table[name].to_numpy(dtype=float).reshape(len(x), len(y)).T
        for name in ("estimate", "lower", "upper", "unfamiliar")
    )
    limit, label = max(np.abs(effect).max(), 0.005), escape_label(answer.measure)
    mesh = ax.pcolormesh(x, y, effect, cmap="RdBu", vmin=-limit, vmax=limit, rasterized=True)
    ax.figure.colorbar(mesh, ax=ax, label=label).ax.yaxis.set_major_formatter(style.format_percent)
    if (distance_from_zero := np.maximum(lower, -upper)).max() > 0 > distance_from_zero.min():
        ax.contour(x, y, distance_from_zero, [0], colors="black", linewidths=0.7)
        label = f"Boundary where the {answer.level:.0%} interval excludes zero"
        ax.plot([], [], color="black", linewidth=0.7, label=label)
    _draw_options(ax, answer.options, *np.array([[x[0], y[0]], [x[-1], y[-1]]]))
    if answer.best is not None:
        best = answer.best.attributes.values()
        ax.plot(*best, "*k", mfc=style.ORANGE, ms=15, clip_on=False, label="Best decoy")
    handles = ax.get_legend_handles_labels()[0]
    if is_extrapolated.any():
        hatching = ax.contourf(x, y, is_extrapolated, [0.5, 1.5], colors="none", hatches=["//"])
        hatching.set_hatchcolor(GREY)
        handles.append(Patch(fc="none", ec=GREY, hatch="//", label=style.EXTRAPOLATION_LABEL))
    xlabel, ylabel = (escape_label(f"The decoy's {name}") for name in table.index.names)
    if answer.unfamiliar_baseline:
        xlabel += "\nMeasured from a choice set unlike the training data"
    ax.set(xlabel=xlabel, ylabel=ylabel)
    if handles:
        below: dict[str, Any] = {"loc": "upper center", "bbox_to_anchor": (0.5, 0)}
        ax.legend(handles=handles, frameon=False, borderaxespad=4 + xlabel.count("\n"), **below)
    return apply_fallback_fonts(ax)


def plot_utility(
    fit: Fit, along: str, sets: Any = None, *, sigma: float = 0.3, ax: Axes | None = None
) -> Axes:
    """Plot the chooser's posterior utility along an attribute, ± 2 standard deviations.

    An option with neighbors on both sides has the smallest variance and the weakest shrinkage.

    Args:
        fit: A fit of `GPUA`.
        along: The attribute on the x axis.
        sets: The choice sets, as in `perceived_utility`.
        sigma: The noise standard deviation, as in `perceived_utility`. It scales the band.
        ax: The axes to draw on. By default, those of a new figure.

    Returns:
        The axes.

    Raises:
        ModelError: If `perceived_utility` rejects the arguments.
    """
    table = perceived_utility(fit, along, sets, sigma=sigma)
    ax = style.get_or_create_axes(ax)
    for index, (task, curve) in enumerate(table.groupby("task", sort=False)):
        x, mean, band = curve["value"], curve["mean"], 2 * curve["sd"]
        color, options = style.get_color(index), curve.dropna(subset="option")
        ax.fill_between(x, mean - band, mean + band, color=color, alpha=0.15, linewidth=0)
        ax.plot(x, mean, color=color, label=escape_label(task))
        ax.scatter(options["value"], options["mean"], color=color, zorder=3)
        for row in options.itertuples():
            text, point = escape_label(row.option), (row.value, row.mean)
            ax.annotate(text, point, (0, 7), textcoords="offset points", ha="center")
    options = table.dropna(subset="option")
    margin = 4 * options["sd"].max() + options["mean"].max() - options["mean"].min()
    ax.set_ylim(options["mean"].min() - margin, options["mean"].max() + 0.7 * margin)
    ax.set(xlabel=escape_label(along), ylabel="Perceived utility, ± 2 sd")
    ax.legend(title="Choice set", frameon=False, loc="upper center", ncols=3)
    return apply_fallback_fonts(ax)


def _draw_options(ax: Axes, options: pd.DataFrame, lower: np.ndarray, upper: np.ndarray) -> None:
    """Mark the options in or near the box with corners `lower` and `upper`."""
    distance = np.maximum(lower - options, options - upper) / (upper - lower)
    outline = [withStroke(linewidth=3, foreground="white")]
    for label, x, y in options[distance.max(axis=1) <= _MAX_OPTION_DISTANCE].itertuples():
        ax.plot(x, y, "o", color="black", markeredgecolor="white", clip_on=False)
        text = escape_label(label)
        ax.annotate(text, (x, y), (6, 6), textcoords="offset points", path_effects=outline)


def plot_target_shares(
    fit: Fit, data: Any = None, *, ax: Axes | None = None, **settings: Any
) -> Axes:
    """Plot the observed and predicted relative shares of the target, with intervals.

    More than 40 rows, as when grouped by person, are sorted by predicted share and not labeled.

    Args:
        fit: A fit to choices.
        data: The choices to predict. By default, the training data.
        **settings: Passed to `target_shares`.
        ax: The axes to draw on. By default, those of a new figure.

    Returns:
        The axes.

    Raises:
        ModelError: If `target_shares` rejects the arguments.
    """
    table = target_shares(fit, data, **settings)
    is_labeled = len(table) <= _MAX_LABELED_ROWS
    table = table if is_labeled else table.sort_values("model")
    ax = style.get_or_create_axes(ax, (6.4, min(1.6 + 0.3 * len(table), 8)))
    rows, width = np.arange(len(table)), 1.5 if is_labeled else 0.6
    for name, offset, marker, color in [
        ("observed", -0.15, "o", style.BLUE),
        ("model", 0.15, "s", style.RED),
    ]:
        y = rows + offset
        ax.hlines(y, table[f"{name}_lower"], table[f"{name}_upper"], color, linewidth=width)
        ax.plot(table[name], y, marker, ms=2 + 2 * width, c=color, label=name.capitalize())
    ax.axvline(0.5, color=style.GREY, linestyle=":")
    ax.set_yticks(*((rows, [_format_index_label(x) for x in table.index]) if is_labeled else ([],)))
    ax.set(xlabel=_SHARE_LABEL, ylim=(len(table) - 0.5, -0.5))
    ax.set_ylabel(_format_index_label(tuple(x for x in table.index.names if x is not None)))
    ax.legend(frameon=False, ncols=2, loc="lower center", bbox_to_anchor=(0.5, 1))
    return apply_fallback_fonts(ax)


def plot_effects_by_distance(fit: Fit, *, ax: Axes | None = None, **settings: Any) -> Axes:
    """Plot each context effect against the distance of the third option, with intervals.

    Args:
        fit: A fit of `MultiScaleGPUA`.
        **settings: Passed to `effects_by_distance`.
        ax: The axes to draw on. By default, those of a new figure.

    Returns:
        The axes.

    Raises:
        ModelError: If `effects_by_distance` rejects the arguments.
    """
    settings.setdefault("distances", (2.0 ** np.linspace(-4, 0.5, 28)).tolist())
    table = effects_by_distance(fit, **settings).table.reset_index()
    ax = style.get_or_create_axes(ax)
    for index, (effect, rows) in enumerate(table.groupby("effect")):
        style.draw_band(ax, rows, "distance", style.get_color(index), effect.capitalize())
    ax.axhline(0.5, color=style.GREY, linestyle=":")
    ax.set_xscale("log", base=2)
    ax.xaxis.set(major_formatter="{x:g}", minor_locator=NullLocator())
    ax.set_xlabel("Third option's distance from its neighbor (typical pair = 1)")
    ax.set_ylabel(_SHARE_LABEL)
    ax.legend(frameon=False)
    return apply_fallback_fonts(ax)


def _format_index_label(label: object) -> str:
    return style.escape_label(", ".join(map(str, label)) if isinstance(label, tuple) else label)
