"""Render the report's template and its figures.

The figures are data URLs. In an `<img>`, an SVG cannot run scripts or fetch files.
"""

import warnings
from base64 import b64encode
from collections.abc import Callable
from io import BytesIO
from textwrap import fill
from typing import Any

import matplotlib
import pandas as pd
from matplotlib.artist import Artist
from matplotlib.figure import Figure

from bayes_gpua.analysis.model_sequence import GP_UA
from bayes_gpua.analysis.result import Analysis
from bayes_gpua.errors import ModelError
from bayes_gpua.messages import Argument, Message, PythonOnly
from bayes_gpua.plots import style
from bayes_gpua.plots.evaluation import plot_compare, plot_ppc
from bayes_gpua.plots.market import plot_importances
from bayes_gpua.postestimation.market.part_worths import Importances
from bayes_gpua.report import content
from bayes_gpua.report.market import MarketSection
from bayes_gpua.report.templates import render_template

_WIDTH_INCHES = 8.3
_MAX_ROWS = 30
_LABEL_WIDTH = 36
_MISSING_FONT_WARNINGS = "No installed font|Glyph .* missing|Matplotlib currently does not support"
_CAPTIONS = {
    "sets": "Each option's share in each set",
    "positions": "The shares of each task's most central and most outlying option",
    "calibration": "Observed choice frequency against predicted probability",
}


def report_html(analysis: Analysis, *, title: str = "Choices", price: str | None = None) -> str:
    """Render an analysis as one self-contained HTML page, with no script or external resource.

    Args:
        analysis: The result of `analyze`.
        title: The name of the data set, shown at the top of the page.
        price: The price attribute, for willingness to pay and the demand curves. By default
            "price" or "cost".

    Returns:
        The HTML source, to be saved as UTF-8.

    Raises:
        ModelError: If `analysis` has another type, or `price` is not a numeric attribute.
    """
    if not isinstance(analysis, Analysis):
        actual = type(analysis).__name__
        raise ModelError(f"analysis must be the result of analyze(data, formula), not a {actual}.")
    return render_report(analysis, title, price, str)


def render_report(
    analysis: Analysis, title: str, price: str | None, format_message: Callable[[str], str]
) -> str:
    """Render the page. `format_message` renders each `Message` for Python or the command line."""
    with warnings.catch_warnings():
        # The figures' fonts are those of the reader's browser.
        warnings.filterwarnings("ignore", _MISSING_FONT_WARNINGS)
        return render_template(
            "page.html",
            title=title,
            analysis=analysis,
            primary_models=[GP_UA, analysis.rival],
            level=analysis.checks[GP_UA].level,
            format_message=format_message,
            content=content,
            market=MarketSection.from_analysis(analysis, price),
            price_remedy=Message(
                t"For willingness to pay and demand curves, pass {Argument('price')}."
            ),
            render_importances=_render_importances,
            render_demand_curves=_render_demand_curves,
            PythonOnly=PythonOnly,
            render_comparison=_render_comparison,
            render_checks=_render_checks,
        )


def _render_comparison(analysis: Analysis) -> str:
    figure = Figure((_WIDTH_INCHES, 1.2 + 0.3 * len(analysis.comparison)), layout="constrained")
    plot_compare(analysis.comparison, ax=figure.subplots())
    return _encode_data_url(figure)


def _render_importances(answer: Importances) -> str:
    figure = Figure((_WIDTH_INCHES, 0.9 + 0.3 * len(answer.table)), layout="constrained")
    plot_importances(answer, ax=figure.subplots())
    return _encode_data_url(figure)


def _render_demand_curves(curves: dict[Any, pd.DataFrame]) -> str:
    figure = Figure((_WIDTH_INCHES, 3.8), layout="constrained")
    ax = figure.subplots()
    for index, (target, table) in enumerate(curves.items()):
        color, bounds = style.get_color(index), (table["lower"], table["upper"])
        ax.fill_between(table.index, *bounds, color=color, alpha=0.15, linewidth=0)
        label = style.escape_label(fill(str(target), _LABEL_WIDTH))
        ax.plot(table["estimate"], color=color, label=label)
    ax.set(xlabel=style.escape_label(table.index.name), ylabel="Share", ylim=(0, None))
    ax.yaxis.set_major_formatter(style.format_percent)
    figure.legend(loc="outside upper left", ncols=3, frameon=False)
    return _encode_data_url(figure)


def _render_checks(analysis: Analysis, models: list[str]) -> dict[str, str]:
    """Plot `models` side by side for each check of up to 30 rows. The keys are captions."""
    urls = {}
    for kind, caption in _CAPTIONS.items():
        tables = [analysis.checks[name].tables.get(kind, ()) for name in models]
        if not all(0 < len(table) <= _MAX_ROWS for table in tables):
            continue
        height = 4.2 if kind == "calibration" else 1.4 + 0.34 * len(tables[0])
        figure = Figure((_WIDTH_INCHES, height), layout="constrained")
        is_shared = kind != "calibration"
        panels = figure.subplots(1, len(models), sharex=is_shared, sharey=is_shared, squeeze=False)
        legend_items: dict[str, Artist] = {}
        for name, ax in zip(models, panels[0], strict=True):
            plot_ppc(analysis.checks[name], kind, ax=ax).set_title(name, parse_math=False)
            handles, labels = ax.get_legend_handles_labels()
            legend_items |= dict(zip(labels, handles, strict=True))
            ax.legend().remove()
        if is_shared:
            _format_shared_axes(figure)
        entries = legend_items.values()
        figure.legend(handles=entries, loc="outside upper center", ncols=3, frameon=False)
        urls[caption] = _encode_data_url(figure)
    return urls


def _format_shared_axes(figure: Figure) -> None:
    """Wrap the row labels, and replace the panels' x labels by one for the figure."""
    first = figure.axes[0]
    labels = [x.get_text() for x in first.get_yticklabels()]
    wrapped = [fill(x, _LABEL_WIDTH, break_long_words=False) for x in labels]
    first.set_yticks(first.get_yticks(), wrapped, fontsize="small")
    figure.supxlabel(first.get_xlabel(), fontsize="medium")
    for ax in figure.axes:
        ax.set_xlabel("")


def _encode_data_url(figure: Figure) -> str:
    for ax in figure.axes:
        ax.spines[["top", "right"]].set_visible(False)
    buffer = BytesIO()
    # Text is not converted to paths, so the browser can select a font for any writing system.
    svg_settings: dict[Any, str] = {"svg.fonttype": "none", "svg.hashsalt": "bayes-gpua"}
    with matplotlib.rc_context(svg_settings):
        figure.savefig(buffer, format="svg", metadata={"Date": None})
    return f"data:image/svg+xml;base64,{b64encode(buffer.getvalue()).decode()}"
