"""Convert the content of a file in an earlier format to its current meaning."""

from bayes_gpua.arrays import Arrays
from bayes_gpua.results.protocols import ModelState, PredictiveModel


def migrate_format_1_draws(model: PredictiveModel, state: ModelState, draws: Arrays) -> Arrays:
    """Move `outside` from the centered columns to the user's, in one group of draws."""
    shifts = model.compute_draw_shifts(state, draws)
    return draws | {name: draws[name] + shift for name, shift in shifts.items()}
