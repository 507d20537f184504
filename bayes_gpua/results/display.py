"""Format a fit for a terminal and for a notebook."""

import sys
import warnings
from collections.abc import Sequence
from html import escape

import pandas as pd

from bayes_gpua.data.ranking.ranking_data import RankingData
from bayes_gpua.errors import FitWarning, escape_control_characters
from bayes_gpua.inference.diagnostics import Note
from bayes_gpua.inference.draws import Draws
from bayes_gpua.results.protocols import ObservedData
from bayes_gpua.text_formatting import wrap_notebook_html, wrap_with_hanging_indent

_MAX_ROWS = 40
# By text, the execution count of the IPython cell that last showed it as a warning.
_cell_by_warning: dict[str, int] = {}


def issue_warnings(notes: Sequence[Note]) -> None:
    """Warn the caller's caller of each note. An IPython cell shows each text once."""
    for note in select_unseen_notes(notes):
        if (cell := _get_execution_count()) is None:
            warnings.warn(note.text, FitWarning, stacklevel=3)
            continue
        with warnings.catch_warnings(record=True) as shown:  # The user's filters still apply.
            warnings.warn(note.text, FitWarning, stacklevel=3)
        for item in shown:
            warnings.showwarning(item.message, item.category, item.filename, item.lineno)
            _cell_by_warning[note.text] = cell


def select_unseen_notes(notes: Sequence[Note]) -> list[Note]:
    """Omit the notes that the running IPython cell has already shown as warnings."""
    cell = _get_execution_count()
    return [x for x in notes if cell is None or _cell_by_warning.get(x.text) != cell]


def _get_execution_count() -> int | None:
    shell = "IPython" in sys.modules and sys.modules["IPython"].get_ipython()
    return shell.execution_count if shell else None


def format_text(heading: Sequence[str], summary: pd.DataFrame, notes: Sequence[Note]) -> str:
    notes = select_unseen_notes(notes)
    texts = [f"Warning: {escape_control_characters(note.text)}" for note in notes]
    table = _format_cells(summary).rename(index=escape_control_characters)
    footer = ["", *map(wrap_with_hanging_indent, texts)] if notes else []
    return "\n".join([*heading, "", table.to_string(max_rows=_MAX_ROWS), *footer])


def format_html(heading: Sequence[str], summary: pd.DataFrame, notes: Sequence[Note]) -> str:
    title, *lines = map(escape, heading)
    notes = select_unseen_notes(notes)
    footer = "".join(f"<p><strong>Warning:</strong> {escape(note.text)}</p>" for note in notes)
    table = _format_cells(summary).to_html(max_rows=_MAX_ROWS)
    header = f"<p><code>{title}</code><br>{'<br>'.join(lines)}</p>"
    return wrap_notebook_html(header + table + footer)


def describe_fit(data: ObservedData, draws: Draws, method: str) -> list[str]:
    """Sentences that state the data's size, the method and how the errors were computed."""
    source = f"{data.n_choices:,} {'rankings' if isinstance(data, RankingData) else 'choices'}"
    if data.persons is not None:
        source += f" by {len(data.persons):,} persons"
    chain_count, chain_length = next(iter(draws.posterior.values())).shape[:2]
    draw_count = chain_count * chain_length
    sample = f"draws, {chain_count} chains" if method == "nuts" else "resampled draws"
    sample += f" of {draws.sampler}" if draws.sampler else ""
    lines = [f"Posterior means and 95% intervals for {source}: {draw_count:,} {sample}."]
    if draws.optimum:
        lines = [f"The posterior mode for {source}, with 95% intervals from approximate draws."]
    if draws.importance:
        pareto_k, ess = draws.importance["pareto_k"], min(draws.importance["ess"], draw_count)
        lines.append(f"Importance sampling: Pareto k {pareto_k:.2f}, ESS {ess:,.0f}.")
    if not isinstance(data, RankingData) and data.groups is not None:
        lines.append("Coefficients are per standard deviation in a group: see group_summary.")
    if draws.robust:
        correction = "are clustered by person" if data.is_panel else "allow for the survey weights"
        lines.append(f"Errors {correction}.")
    return lines


def _format_cells(summary: pd.DataFrame) -> pd.DataFrame:
    formats = {"ess": "{:.0f}", "r_hat": "{:.3f}"}
    table = summary.loc[:, : "r_hat" if summary["r_hat"].notna().any() else "upper"]
    return table.apply(
        lambda x: x.map(formats.get(str(x.name), "{:.4g}").format, na_action="ignore")
    ).fillna("?")
