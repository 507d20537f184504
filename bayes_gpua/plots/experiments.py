"""Plots of experiments: the power of a planned one, and the reproduction of the paper's."""

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import NullLocator

from bayes_gpua.errors import require_known
from bayes_gpua.experiments.power import Power
from bayes_gpua.plots import style
from bayes_gpua.plots.context import plot_utility
from bayes_gpua.plots.style import get_color, get_or_create_axes
from bayes_gpua.reproduction import MODEL_NAMES, fit_speakers_model, summarize_results

_Y_LABELS = {
    "log_likelihood": "Held-out log-likelihood per choice",
    "accuracy": "Held-out accuracy",
}
_MARKERS = "vs^Do"
_MODEL_SPACING = 0.15


def plot_power(result: Power, *, ax: Axes | None = None) -> Axes:
    """Plot power against the number of persons, with one curve per assumed effect.

    Args:
        result: The result of `power`.
        ax: The axes to draw on. By default, those of a new figure.

    Returns:
        The axes.

    Raises:
        ModelError: If `result` has another type.
    """
    style.require_result_type(result, Power, "power")
    table, ax = result.table.reset_index(), style.get_or_create_axes(ax)
    for index, (effect, rows) in enumerate(table.groupby("effect")):
        x, color = rows["persons"], style.get_color(index)
        ax.vlines(x, rows["lower"], rows["upper"], color=color, linewidth=1)
        ax.plot(x, rows[["lower", "upper"]], "_", color=color)
        ax.plot(x, rows["power"], "o-", color=color, label=f"{effect:g}")
    ax.axhline(0.8, color=style.GREY, linestyle=":")
    sizes = table["persons"].unique()
    ax.set(xscale="log", xlabel="Persons", ylabel="Power", ylim=(-0.02, 1.02))
    ax.set_xticks(sizes, [f"{size:,}" for size in sizes])
    ax.xaxis.set_minor_locator(NullLocator())
    ax.yaxis.set_major_formatter(style.format_percent)
    title = "Assumed effect"
    ax.legend(title=title, frameon=False, ncols=6, loc="lower center", bbox_to_anchor=(0.5, 1))
    return ax


def plot_reproduction(
    results: pd.DataFrame, measure: str = "log_likelihood", *, ax: Axes | None = None
) -> Axes:
    """Plot each model's mean held-out score on each data set, ± 1 standard deviation over splits.

    Args:
        results: The result of `reproduce`.
        measure: `"log_likelihood"` or `"accuracy"`.
        ax: The axes to draw on. By default, those of a new figure.

    Returns:
        The axes.

    Raises:
        ModelError: If `measure` is unknown.
    """
    require_known(measure, _Y_LABELS, f"There is no measure {measure!r}.")
    table, ax = summarize_results(results).reset_index(), get_or_create_axes(ax)
    data_index, names = pd.factorize(table["data"])
    models = [model for model in MODEL_NAMES if model in set(table["model"])]
    for position, model in enumerate(models):
        is_model, index = (table["model"] == model).to_numpy(), MODEL_NAMES.index(model)
        ax.errorbar(
            data_index[is_model] + _MODEL_SPACING * (position - (len(models) - 1) / 2),
            table[measure][is_model],
            table[f"{measure}_sd"][is_model].fillna(0),
            fmt=_MARKERS[index],
            color=get_color(len(MODEL_NAMES) - 1 - index),
            label=model,
        )
    ax.set_xticks(np.arange(len(names)), [name.replace("-", ",\nheld-out ") for name in names])
    ax.set(ylabel=_Y_LABELS[measure], xlim=(-0.5, len(names) - 0.5))
    ax.grid(axis="y", alpha=0.3)
    ax.legend(frameon=False)
    return ax


def create_paper_figure(results: pd.DataFrame) -> Figure:
    """Plot both measures and, if GP_UA was fitted to the speakers data, its perceived utility."""
    fit = fit_speakers_model(results)
    ncols = len(_Y_LABELS) + (fit is not None)
    figure, axes = plt.subplots(ncols=ncols, figsize=(4.8 * ncols, 4.2), layout="constrained")
    for measure, ax in zip(_Y_LABELS, axes, strict=False):
        plot_reproduction(results, measure, ax=ax)
    if fit is not None:
        plot_utility(fit, "power", ax=axes[-1]).set_title("GP_UA on the speakers")
    for ax in axes:
        ax.spines[["top", "right"]].set_visible(False)
    return figure
