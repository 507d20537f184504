"""Correct the result of a search for the winner's curse."""

import numpy as np

from bayes_gpua.arrays import Floats
from bayes_gpua.postestimation.answer import remove_rounding_error
from bayes_gpua.results.estimate import Estimate


def correct_for_selection(
    selected: Estimate, estimates: Floats, draws: Floats, error_scale: float = 1.0
) -> tuple[Estimate, tuple[str, ...]]:
    """Remove the optimism of the largest of several estimates, by a parametric bootstrap.

    Each draw's deviation from the mean draw replicates the estimation error. The search is repeated
    on estimate + error, and its winner is valued at estimate − error. The two are independent, so
    that value is unbiased even if all candidates are equal. The interval's lower end moves by the
    bias. Its upper end stays, because the selected candidate may be the best in truth.

    Args:
        selected: The uncorrected result for the selected candidate.
        estimates: The estimates of the eligible candidates. Shape: (candidate,).
        draws: Their draws. Shape: (draw, candidate).
        error_scale: The search is repeated on estimate + `error_scale` × error, and valued at
            estimate − error / `error_scale`, which are still independent. Below 1, the repeats
            stay nearer to the real search: the correction has less bias and more variance.

    Returns:
        The corrected result, and a note if it differs from `selected`.
    """
    errors = draws - draws.mean(axis=0)
    winners = remove_rounding_error(estimates + error_scale * errors).argmax(axis=1)
    if (winners == winners[0]).all():
        return selected, ()
    values = estimates[winners] - errors[np.arange(len(draws)), winners] / error_scale
    bias = max(estimates.max() - values.mean(), 0)
    ranks = selected.draws.argsort(kind="stable").argsort()
    corrected = selected.draws - bias * (1 - ranks / len(ranks))
    note = f"Corrected for selection by the search: {selected.estimate:.4g} before the correction."
    return Estimate.of(selected.estimate - bias, corrected, selected.level), (note,)
