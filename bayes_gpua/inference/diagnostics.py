"""Convergence diagnostics, and the notes that report them."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import pandas as pd

from bayes_gpua.errors import format_truncated_list
from bayes_gpua.io.stored_types import register_stored_type
from bayes_gpua.messages import Argument, Message

MAX_R_HAT = 1.01
MIN_ESS = 400
MAX_PARETO_K = 0.7
MIN_RESAMPLING_ESS = 30  # Resampling from fewer effective draws would collapse the intervals.


@register_stored_type("Note", unidentified_parameters="blank")
@dataclass(frozen=True)
class Note:
    """A warning about a fit, kept in `fit.notes`.

    Attributes:
        kind: A stable identifier, such as "divergences" or "r_hat".
        text: The problem and its remedy.
        unidentified_parameters: The parameters, or single rows, that the summary reports as NaN.
    """

    kind: str
    text: str
    unidentified_parameters: tuple[str, ...] = ()


def diagnose_mode(has_converged: bool) -> list[Note]:
    text = Message(
        "The search for the posterior mode did not converge, so the estimates are not an optimum.",
        t"Use {Argument('method', 'nuts')}, a simpler model, or other priors.",
    )
    return [] if has_converged else [Note("not_converged", text)]


def find_unidentified_rows(rows: Iterable[str], notes: Sequence[Note]) -> list[bool]:
    """Mark the rows that `notes` name, with their standard deviations and class values."""
    names = {name for note in notes for name in note.unidentified_parameters}
    means = (re.sub(r"^(\w+)_(?:sd\b|class(?:(\[)\d+, |\[\d+\]))", r"\1\2", row) for row in rows)
    return [row in names or row.partition("[")[0] in names for row in means]


def diagnose_importance_sampling(pareto_k: float, ess: float, draw_count: int) -> list[Note]:
    if pareto_k > MAX_PARETO_K or ess < MIN_RESAMPLING_ESS:
        cause = (
            f"The posterior is too far from normal to be corrected (Pareto k {pareto_k:.2f}, which "
            f"should be at most {MAX_PARETO_K}; ESS {ess:,.0f})."
        )
        if ess < MIN_RESAMPLING_ESS:
            cause += ' The draws are left uncorrected, as for "map".'
        return [Note("pareto_k", Message(cause, t"Use {Argument('method', 'nuts')}."))]
    if ess < min(MIN_ESS, draw_count):
        cause = f"Too few effective draws (importance ESS {ess:.0f}, under {MIN_ESS})."
        remedy = t"Refit with more {Argument('draws')}, or use {Argument('method', 'nuts')}."
        return [Note("ess", Message(cause, remedy))]
    return []


def diagnose_chains(
    diagnostics: pd.DataFrame, divergence_count: int, draw_count: int
) -> list[Note]:
    notes = []
    if divergence_count:
        text = Message(
            f"{divergence_count:,} of {draw_count:,} draws diverged, so the draws may miss part of "
            "the posterior.",
            t"Refit with {Argument('target_accept', 0.999)}, or fix a hyperparameter.",
        )
        notes.append(Note("divergences", text))
    r_hat, ess = diagnostics["r_hat"], diagnostics["ess"]
    if len(high := r_hat[r_hat > MAX_R_HAT].sort_values(ascending=False)):
        text = Message(
            f"The chains disagree on {format_truncated_list(high.index, 3)} (R-hat up to "
            f"{high.max():.3f}; it should be at most {MAX_R_HAT}).",
            t"Refit with more {Argument('tune')} and {Argument('draws')}.",
        )
        notes.append(Note("r_hat", text))
    if len(low := ess[ess < MIN_ESS].sort_values()):
        text = Message(
            f"Too few effective draws of {format_truncated_list(low.index, 3)} (ESS down to "
            f"{low.min():.0f}; it should be at least {MIN_ESS}).",
            t"Refit with more {Argument('draws')}.",
        )
        notes.append(Note("ess", text))
    return notes
