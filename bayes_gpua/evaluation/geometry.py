"""The position of each option within its choice set, in standardized attribute space."""

import numpy as np

from bayes_gpua.arrays import Floats
from bayes_gpua.data.choice.choice_data import ChoiceData
from bayes_gpua.models.design.encoder_state import EncoderState


def get_attribute_coordinates(state: EncoderState, data: ChoiceData) -> Floats:
    """Return the columns on which the model measures similarity. Shape: (column, row)."""
    return (state.similarity or state.attributes).compute_columns(data)


def compute_task_ranges(data: ChoiceData, values: Floats) -> Floats:
    """Return each task's maximum less its minimum, ignoring NaN. The last axis is the rows."""
    starts = data.starts[:-1]
    return np.fmax.reduceat(values, starts, axis=-1) - np.fmin.reduceat(values, starts, axis=-1)


def compute_centroid_distances(data: ChoiceData, coordinates: Floats) -> Floats:
    """Return each option's squared distance from its task's centroid, rounded to preserve ties.

    The distance is NaN for the outside option, and in tasks whose options are all equidistant.
    """
    starts, task, inside = data.starts[:-1], data.task_of_row, 1.0 - data.is_outside
    sizes = np.maximum(np.add.reduceat(inside, starts), 1)
    distances = np.where(data.is_outside, np.nan, 0.0)
    for column in coordinates:
        distances += (column - (np.add.reduceat(column * inside, starts) / sizes)[task]) ** 2
    return np.where(compute_task_ranges(data, distances)[task] > 1e-9, distances.round(9), np.nan)
