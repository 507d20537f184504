"""Plots of the market simulator's results. Each takes the result, not the fit."""

from collections.abc import Iterable

import numpy as np
import pandas as pd
from matplotlib.axes import Axes

from bayes_gpua.errors import ModelError
from bayes_gpua.plots import style
from bayes_gpua.plots.style import BLUE, escape_label, require_result_type, set_xlabel_with_caveats
from bayes_gpua.postestimation.market.part_worths import Importances, PartWorths
from bayes_gpua.postestimation.market.prices import Elasticities, PriceCurve
from bayes_gpua.postestimation.market.revenue import Revenue
from bayes_gpua.postestimation.market.what_if import WhatIf
from bayes_gpua.postestimation.market.willingness_to_pay import WillingnessToPay

_MAX_ANNOTATED_OPTIONS = 8


def plot_what_if(answer: WhatIf, *, ax: Axes | None = None) -> Axes:
    """Plot each option's share before and after a counterfactual change, and a logit's prediction.

    Args:
        answer: The result of `what_if`.
        ax: The axes to draw on. By default, those of a new figure.

    Returns:
        The axes.

    Raises:
        ModelError: If `answer` has another type.
    """
    require_result_type(answer, WhatIf, "what_if")
    table, y = answer.table, np.arange(len(answer.table))
    ax = style.create_categorical_axes(ax, table.index, 0.6, style.SHORT_LABEL_LENGTH)
    for name, offset, color in (("before", -0.19, "#BBBBBB"), ("after", 0.19, BLUE)):
        ax.barh(y + offset, table[name], 0.36, color=color, label=name.capitalize())
        ax.hlines(y + offset, table[f"{name}_lower"], table[f"{name}_upper"], color="black")
    logit_shares = table["before"] + table["logit"]
    ax.plot(logit_shares, y + 0.19, "D", color=style.ORANGE, label="After, in a logit")
    handles = [*ax.containers[-2:], ax.lines[-1]]
    ax.xaxis.set_major_formatter(style.format_percent)
    ax.legend(handles=handles, frameon=False, loc="upper left", bbox_to_anchor=(1, 1))
    return set_xlabel_with_caveats(ax, answer, "Share of choices")


def plot_line_ups(answer: Revenue, *, ax: Axes | None = None) -> Axes:
    """Plot each assortment's earnings, and the posterior probability that it is the highest.

    Args:
        answer: The result of `best_line_up` or `revenue`.
        ax: The axes to draw on. By default, those of a new figure.

    Returns:
        The axes.

    Raises:
        ModelError: If `answer` has another type.
    """
    require_result_type(answer, Revenue, "best_line_up or revenue")
    ax = style.draw_intervals(ax, answer.table, answer.table.index, include_zero=False)
    _add_right_axis(ax, answer.table["probability_best"].map("{:.2f}".format), "Probability best")
    return set_xlabel_with_caveats(ax, answer, f"{answer.measure.capitalize()} per visitor")


def plot_willingness_to_pay(answer: WillingnessToPay, *, ax: Axes | None = None) -> Axes:
    """Plot the willingness to pay for each change. An unbounded interval extends to the edge.

    Args:
        answer: The result of `willingness_to_pay`.
        ax: The axes to draw on. By default, those of a new figure.

    Returns:
        The axes.

    Raises:
        ModelError: If `answer` has another type.
    """
    require_result_type(answer, WillingnessToPay, "willingness_to_pay")
    table = answer.table
    ill_defined = table[["demand_rises", "not_unique"]].max(axis=1)
    labels = [x if p < 0.05 else f"{x} (ill-defined in {p:.0%})" for x, p in ill_defined.items()]
    ax = style.draw_intervals(ax, table, labels)
    # A per-unit value can be too small to see on the scale of the factor levels' values.
    texts = [f"{x.estimate:.3g} ({x.lower:.3g} to {x.upper:.3g})" for x in table.itertuples()]
    _add_right_axis(ax, texts, "")
    return set_xlabel_with_caveats(ax, answer, "Willingness to pay")


def plot_part_worths(answer: PartWorths, *, ax: Axes | None = None) -> Axes:
    """Plot each level's part-worth, colored by attribute.

    Args:
        answer: The result of `part_worths`.
        ax: The axes to draw on. By default, those of a new figure.

    Returns:
        The axes.

    Raises:
        ModelError: If `answer` has another type.
    """
    require_result_type(answer, PartWorths, "part_worths")
    index = answer.table.index
    labels = [f"{name}: {f'{x:.4g}' if isinstance(x, float) else x}" for name, x in index]
    colors = [style.get_color(code) for code in pd.factorize(index.get_level_values(0))[0]]
    ax = style.draw_intervals(ax, answer.table, labels, colors)
    return set_xlabel_with_caveats(ax, answer, "Part-worth in log odds")


def plot_importances(answer: Importances, *, ax: Axes | None = None) -> Axes:
    """Plot each attribute's importance, largest first.

    Args:
        answer: The result of `importances`.
        ax: The axes to draw on. By default, those of a new figure.

    Returns:
        The axes.

    Raises:
        ModelError: If `answer` has another type.
    """
    require_result_type(answer, Importances, "importances")
    table, y = answer.table, np.arange(len(answer.table))
    ax = style.create_categorical_axes(ax, table.index, max_length=style.SHORT_LABEL_LENGTH)
    ax.barh(y, table["estimate"], 0.6, color=BLUE)
    ax.hlines(y, table["lower"], table["upper"], color="black")
    ax.xaxis.set_major_formatter(style.format_percent)
    return set_xlabel_with_caveats(ax, answer, "Importance")


def plot_price_curve(
    answer: PriceCurve, *, show: str | None = None, ax: Axes | None = None
) -> Axes:
    """Plot profit, revenue or share against price.

    Args:
        answer: The result of `price_curve`.
        show: `"share"`, or `answer.measure`, which is the default if there is one.
        ax: The axes to draw on. By default, those of a new figure.

    Returns:
        The axes.

    Raises:
        ModelError: If `answer` has another type, or has no column `show`.
    """
    require_result_type(answer, PriceCurve, "price_curve")
    table, prices, target = answer.table, answer.table.index, escape_label(answer.target)
    measures = [name for name in (answer.measure, "share") if name]
    if (show := show or measures[0]) not in measures:
        raise ModelError(f"This curve can show {' or '.join(map(repr, measures))}, not {show!r}.")
    ax, bounds = style.get_or_create_axes(ax), (table[f"{show}_lower"], table[f"{show}_upper"])
    ax.fill_between(prices, *bounds, color=BLUE, alpha=0.2, linewidth=0)
    ax.plot(prices, table[show], color=BLUE, label=f"With {answer.level:.0%} band")
    if len(extrapolated := table.loc[table["unfamiliar"], show]):
        ax.plot(extrapolated, "o", color=BLUE, mfc="w", label=style.EXTRAPOLATION_LABEL)
    if answer.best_price is not None:
        label = f"Maximum {answer.measure}: {answer.best_price:.4g}"
        ax.axvline(answer.best_price, color=style.RED, linestyle="--", label=label)
    ax.set_ylabel(f"Share of {target}" if show == "share" else f"{show.capitalize()} per visitor")
    if show == "share":
        ax.yaxis.set_major_formatter(style.format_percent)
    ax.legend(frameon=False)
    label = f"The {escape_label(prices.name)} of {target}"
    return set_xlabel_with_caveats(ax, answer, label, has_intervals=False)


def plot_elasticities(answer: Elasticities, *, ax: Axes | None = None) -> Axes:
    """Plot the elasticity matrix as a heat map, with estimates and intervals for up to 8 options.

    Args:
        answer: The result of `elasticities`.
        ax: The axes to draw on. By default, those of a new figure.

    Returns:
        The axes.

    Raises:
        ModelError: If `answer` has another type.
    """
    require_result_type(answer, Elasticities, "elasticities")
    matrix, ax = answer.matrix, style.get_or_create_axes(ax, (6.8, 5.0))
    limit = max(np.abs(matrix.to_numpy()).max(), 1e-9)
    image = ax.imshow(matrix, cmap="RdBu", vmin=-limit, vmax=limit, aspect="auto")
    ax.figure.colorbar(image, ax=ax, label=escape_label(answer.question))
    is_annotated = max(matrix.shape) <= _MAX_ANNOTATED_OPTIONS
    columns = [escape_label(label) for label in matrix.columns]
    ax.set_xticks(range(len(columns)), columns, rotation=0 if is_annotated else 90)
    ax.set_yticks(range(len(matrix)), [escape_label(label) for label in matrix.index])
    cells = zip(np.ndindex(matrix.shape), answer.table.itertuples(), strict=True)
    for (row, column), cell in cells if is_annotated else ():
        text = f"{cell.estimate:.2f}\n{cell.lower:.2f} to {cell.upper:.2f}"
        color = "white" if abs(cell.estimate) > 0.6 * limit else "black"
        font_size = min(10, 40 / len(columns))
        ax.text(column, row, text, ha="center", va="center", color=color, fontsize=font_size)
    ax.set_ylabel("Option whose share responds")
    return set_xlabel_with_caveats(ax, answer, "Option that changes", has_intervals=is_annotated)


def _add_right_axis(ax: Axes, tick_labels: Iterable[str], title: str) -> None:
    right = ax.secondary_yaxis("right")
    right.set_yticks(ax.get_yticks(), list(tick_labels))
    right.set_ylabel(title)
