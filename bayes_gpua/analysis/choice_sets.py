"""The choice sets of the training data, and a typical one of them."""

from typing import Any

import numpy as np
import pandas as pd

from bayes_gpua.data.choice.choice_data import ChoiceData
from bayes_gpua.evaluation import geometry
from bayes_gpua.results.fit import Fit

_PROBABILITY_DRAWS = 32


class ObservedChoiceSets:
    """Groups a fit's tasks into choice sets: tasks whose options have the same attributes."""

    def __init__(self, fit: Fit[ChoiceData, Any]) -> None:
        self.fit, self.data = fit, fit.data
        coordinates = geometry.get_attribute_coordinates(fit.state, fit.data)
        # A column that is constant within every task describes the person.
        inside = np.where(fit.data.is_outside, np.nan, coordinates)
        self.coordinates = coordinates[(geometry.compute_task_ranges(fit.data, inside) > 0).any(1)]
        direction = np.random.default_rng(0).standard_normal(len(self.coordinates))
        # Adding 0.0 turns −0.0, which hashes differently, into 0.0.
        hashes = pd.util.hash_array((direction @ self.coordinates).round(9) + 0.0)
        self.set_by_task = pd.factorize(np.add.reduceat(hashes, fit.data.starts[:-1]))[0]
        self.weights = fit.data.choosers * fit.data.weights

    def select_typical_query(self) -> dict[str, Any] | None:
        """Return arguments for `context_effect` in the most frequent choice set.

        The target is its most central option, the competitor its most outlying one, and the added
        option the target's nearest neighbour. Selecting by geometry avoids selection bias.
        """
        data = self.data
        distances = geometry.compute_centroid_distances(data, self.coordinates)
        distances[data.is_phantom] = np.nan
        ranges = geometry.compute_task_ranges(data, distances)
        is_usable = (ranges > 0) & (self.weights > 0)
        if not is_usable.any():
            return None
        frequencies = np.bincount(self.set_by_task, self.weights)[self.set_by_task] * is_usable
        candidates = np.flatnonzero(np.isclose(frequencies, frequencies.max()))
        task = candidates[np.argsort(ranges[candidates], kind="stable")[len(candidates) // 2]]

        rows, choice_set = slice(data.starts[task], data.starts[task + 1]), data.subset([task])
        target, competitor = np.nanargmin(distances[rows]), np.nanargmax(distances[rows])
        points = self.coordinates[:, rows]
        to_target = ((points - points[:, [target]]) ** 2).sum(axis=0)
        max_decoy_distance = to_target[competitor] / 9
        to_target[[target, competitor, *np.flatnonzero(choice_set.is_outside)]] = np.inf
        added = to_target.argmin()
        # A decoy can be more central than the option that dominates it, which is then the target.
        predictor = self.fit.choice_predictor(choice_set, new_people=True)
        probability = self.fit.average(predictor.compute_probabilities, _PROBABILITY_DRAWS)
        if to_target[added] < max_decoy_distance and probability[added] > probability[target]:
            target, added = added, target
        labels = choice_set.options[choice_set.option_of_row].tolist()
        roles = {"target": labels[target], "competitor": labels[competitor], "added": labels[added]}
        return roles | {"options": choice_set.with_counts(None)}


def build_choice_set_table(fit: Fit[ChoiceData, Any], options: Any) -> pd.DataFrame | None:
    """Return the labels and attributes of `options`, if they form a single task."""
    if options is None:
        return None
    data = fit.read(options, choices=False)
    columns = list(dict.fromkeys([data.roles.option, *fit.state.variables]))
    frame = data.frame.reset_index(drop=True)
    return frame.loc[~data.is_outside, columns] if data.n_tasks == 1 else None
