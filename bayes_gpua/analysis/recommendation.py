"""Recommend the model that best predicts choice sets that were not in training."""

import warnings
from dataclasses import dataclass

import numpy as np
import pandas as pd

from bayes_gpua.analysis.choice_sets import ObservedChoiceSets
from bayes_gpua.analysis.model_sequence import CURVED, ModelSequence
from bayes_gpua.errors import BayesGpuaError, FitWarning, format_truncated_list
from bayes_gpua.evaluation.comparison import build_comparison_table
from bayes_gpua.evaluation.information_criteria import Loo, compute_loo_by_set, split_choice_sets

# With this many effective sets, none has enough influence on a fit to need refitting without it.
_MANY_SETS = 200
# Larger sets have more free shares, among which the parameters' leverage is divided.
_MIN_LARGE_SETS, _MANY_FREE_SHARES = 50, 400
_MAX_FOLDS = 5
_REFIT_DRAW_COUNT = 200


@dataclass(frozen=True, eq=False)
class Recommendation:
    """The model to use for what-ifs, decoys and assortments, which are all new choice sets.

    Attributes:
        name: Its key in `Analysis.fits`.
        text: The recommendation and its evidence, in sentences.
        table: The candidates' scores, as `compare` returns them.
    """

    name: str
    text: str
    table: pd.DataFrame


def recommend_model(sequence: ModelSequence) -> Recommendation:
    """Score every fit of `sequence` on held-out choice sets, or else by its LOO."""
    choice_sets = ObservedChoiceSets(sequence.fits[CURVED])
    shares = np.bincount(choice_sets.set_by_task, choice_sets.weights) / choice_sets.weights.sum()
    set_count, data = np.count_nonzero(shares), sequence.data
    sizes = np.bincount(data.task_of_row, ~data.is_phantom)
    free_share_count = max(np.average(sizes, weights=choice_sets.weights) - 1, 1)
    threshold = np.clip(_MANY_FREE_SHARES / free_share_count, _MIN_LARGE_SETS, _MANY_SETS)
    has_many_sets = shares @ shares <= 1 / threshold
    scores = {} if has_many_sets or set_count < 2 else _refit_by_set(sequence)
    if is_refitted := len(scores) > 1:
        method = f"The models were refitted without each of the {set_count:,} choice sets"
        method += "." if set_count <= _MAX_FOLDS else f", in {_MAX_FOLDS} folds."
    else:
        scores = {name: sequence.get_score(name) for name in sequence.fits}
        method = f"The score leaves out one {sequence.by} at a time, since "
        if has_many_sets:
            method += f"none of the {set_count:,} choice sets has much influence."
        else:
            method += "no choice set of these data can be left out, so it is untested on new sets."
    table = build_comparison_table(scores)
    (name, second), difference = table.index[:2], table.iloc[1]
    sentences = [
        f"To predict new choice sets, use {name}.",
        f"It is ahead of the next best model ({second}) by {abs(difference['elpd_diff']):.1f} ± "
        f"{difference['dse']:.1f} in elpd"
        + (", which is within its error." if difference["standing"] != "worse" else "."),
        method,
    ]
    if is_refitted and (
        names := format_truncated_list([x for x in sequence.fits if x not in scores])
    ):
        sentences.append(f"These could not predict a set from the others: {names}.")
    return Recommendation(name, " ".join(sentences), table)


def _refit_by_set(sequence: ModelSequence) -> dict[str, Loo]:
    """Omit a model that fails on a fold, as on a factor level that only the held-out sets have."""
    seed, scores = sequence.settings["seed"], {}
    folds = split_choice_sets([sequence.fits[CURVED]], seed, _MAX_FOLDS)
    for name, fit in sequence.fits.items():
        sequence.report_progress(f"Refitting {name} without each choice set")
        try:
            with warnings.catch_warnings(action="ignore", category=FitWarning):
                scores[name] = compute_loo_by_set(fit, folds, _REFIT_DRAW_COUNT, False, seed)
        except BayesGpuaError:
            continue
    return scores
