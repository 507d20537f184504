"""Plots of model comparisons, posterior predictive checks and individual-level coefficients."""

import numpy as np
import pandas as pd
from matplotlib.axes import Axes

from bayes_gpua.errors import ModelError, require_known
from bayes_gpua.evaluation.predictive_checks.check import PredictiveCheck, ppc
from bayes_gpua.plots import style
from bayes_gpua.plots.style import BLUE, LIGHT_BLUE, REFERENCE_LINE, add_legend_above
from bayes_gpua.postestimation.coefficients import person_tastes
from bayes_gpua.results.fit import Fit

_MAX_ROWS = 40
_VALUE_COLUMNS = ["offered", "observed", "replicated", "lower", "upper", "p_value"]
_AXIS_LABELS = {
    "context": "Shift in the target's share against the competitor",
    "first": "Share of first places",
    "disagreement": "Standard deviation of rank",
    "pairs": "Share of rankings",
    "ties": "Share of rankings in which it is tied",
    "ranks": "Mean rank",
}
_ROW_LABEL_FORMATS = {
    "context": "{} against {}: {{{}}} − {{{}}}",
    "pairs": "{} above {}",
    "sets": "{1} in {{{0}}}",
}


def plot_compare(comparison: pd.DataFrame, *, ax: Axes | None = None) -> Axes:
    """Plot each fit's elpd difference from the best fit, ± 2 standard errors of the difference.

    Args:
        comparison: The result of `compare`.
        ax: The axes to draw on. By default, those of a new figure.

    Returns:
        The axes.

    Raises:
        ModelError: If `comparison` is not a result of `compare`.
    """
    if not isinstance(comparison, pd.DataFrame) or "standing" not in comparison:
        raise ModelError("plot_compare takes the table that compare returns.")
    is_approximate = comparison["approximate"]
    labels = [f"{name} *" if flag else name for name, flag in is_approximate.items()]
    ax = style.create_categorical_axes(ax, labels)
    ax.axvline(0, **REFERENCE_LINE)
    for standing, color in {"best": BLUE, "within error": LIGHT_BLUE, "worse": style.GREY}.items():
        if len(y := np.flatnonzero(comparison["standing"] == standing)):
            difference, error = comparison["elpd_diff"].iloc[y], comparison["dse"].iloc[y]
            ax.errorbar(difference, y, xerr=2 * error, fmt="o", c=color, label=standing)
    unit = f", by {comparison.attrs['by']}" if "by" in comparison.attrs else ""
    footnote = "\n* from approximate draws" if is_approximate.any() else ""
    ax.set_xlabel(f"Difference in elpd{unit} (± 2 standard errors){footnote}")
    return add_legend_above(ax)


def plot_ppc(
    check: PredictiveCheck | Fit, kind: str | None = None, *, ax: Axes | None = None
) -> Axes:
    """Plot the observed statistics of a posterior predictive check against their replications.

    Args:
        check: The result of `ppc`, or a fit to run it on.
        kind: The table to plot, such as `"sets"`, `"options"`, `"calibration"`, `"context"` or
            `"positions"`. By default, the first. Only the 40 smallest p-values are drawn.
        ax: The axes to draw on. By default, those of a new figure.

    Returns:
        The axes.

    Raises:
        ModelError: If the check has no table `kind`.
    """
    check = check if isinstance(check, PredictiveCheck) else ppc(check)
    kind = kind or next(iter(check.tables))
    table, band_label = check[kind], f"replicated ({check.level:.0%})"
    if kind == "calibration":
        return _plot_calibration(table, band_label, ax)
    rows = table.nsmallest(_MAX_ROWS, "p_value").sort_index()
    keys = rows.drop(columns=_VALUE_COLUMNS, errors="ignore")
    template = _ROW_LABEL_FORMATS.get(kind, ", ".join(["{}"] * keys.shape[1]))
    labels = [template.format(*key) for key in keys.itertuples(index=False)]
    ax, y = style.create_categorical_axes(ax, labels), np.arange(len(rows))
    ax.hlines(y, rows["lower"], rows["upper"], LIGHT_BLUE, linewidth=7, label=band_label)
    ax.plot(rows["replicated"], y, "|", color=BLUE, markersize=9)
    _draw_observed(ax, rows, rows["observed"].to_numpy(), y)
    if kind == "context":
        ax.axvline(0, **REFERENCE_LINE)
    default_label = "Share chosen, when offered" if "offered" in table else "Mean rank"
    footnote = f"\nThe {len(rows)} worst of {len(table):,} rows" if len(rows) < len(table) else ""
    ax.set_xlabel(_AXIS_LABELS.get(kind, default_label) + footnote)
    return add_legend_above(ax)


def plot_person_tastes(
    fit: Fit, coefficient: str, *, level: float = 0.95, ax: Axes | None = None
) -> Axes:
    """Plot one individual-level coefficient for every person, sorted, with intervals.

    Args:
        fit: A fit with random coefficients or latent classes, to data with persons.
        coefficient: The coefficient's name, such as `"w[price]"`.
        level: The probability mass of each interval.
        ax: The axes to draw on. By default, those of a new figure.

    Returns:
        The axes.

    Raises:
        ModelError: If `coefficient` does not vary between persons in `fit`.
    """
    table = person_tastes(fit, level=level)
    names = table["coefficient"].unique().tolist()
    require_known(coefficient, names, f"There is no individual-level coefficient {coefficient!r}.")
    rows = table[table["coefficient"] == coefficient].sort_values("estimate")
    ax, x = style.get_or_create_axes(ax), np.arange(1, len(rows) + 1)
    ax.vlines(x, rows["lower"], rows["upper"], LIGHT_BLUE, label=f"{level:.0%} interval")
    ax.plot(x, rows["estimate"], ".", color=BLUE, label="estimate")
    ax.axhline(0, **REFERENCE_LINE)
    ax.set(xlabel="Persons, sorted by estimate", ylabel=style.escape_label(coefficient))
    return add_legend_above(ax)


def _plot_calibration(table: pd.DataFrame, band_label: str, ax: Axes | None) -> Axes:
    ax, predicted = style.get_or_create_axes(ax, (4.8, 4.8)), table["predicted"].to_numpy()
    ax.vlines(predicted, table["lower"], table["upper"], LIGHT_BLUE, linewidth=7, label=band_label)
    _draw_observed(ax, table, predicted, table["observed"].to_numpy())
    limits = [min(*ax.get_xlim(), *ax.get_ylim()), max(*ax.get_xlim(), *ax.get_ylim())]
    ax.plot(limits, limits, **REFERENCE_LINE)
    ax.set(xlim=limits, ylim=limits, xlabel="Predicted probability", ylabel="Share chosen")
    return add_legend_above(ax)


def _draw_observed(ax: Axes, table: pd.DataFrame, x: np.ndarray, y: np.ndarray) -> None:
    is_inside = table["observed"].between(table["lower"], table["upper"]).to_numpy()
    for mask, marker, color, label in [
        (is_inside, "o", "black", "observed"),
        (~is_inside, "D", style.RED, "observed, outside"),
    ]:
        if mask.any():
            ax.plot(x[mask], y[mask], marker, color=color, markersize=5, label=label)
