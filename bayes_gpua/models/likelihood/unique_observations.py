"""Choices grouped into the observations that are scored, or held out, together."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from bayes_gpua.arrays import Floats, Ints, Tensor
from bayes_gpua.data.choice.choice_data import ChoiceData
from bayes_gpua.kernels.indexed_sums import apply_sparse_map
from bayes_gpua.models.design.choice_design import ChoiceDesign
from bayes_gpua.results.protocols import Observations


@dataclass(frozen=True, eq=False)
class UniqueObservations(Observations):
    """The distinct observations of a data set: choices, whole rankings or persons.

    Attributes:
        chosen_row_index: The design's chosen rows.
        observation_index: The observation of each of those rows.
        row_multipliers: How often each of those rows' log probability counts in its observation.
    """

    chosen_row_index: Ints
    observation_index: Ints
    row_multipliers: Floats

    @classmethod
    def from_data(cls, data: ChoiceData, design: ChoiceDesign, by: str) -> Self:
        assert data.counts is not None
        rows = np.flatnonzero(data.counts)
        tasks, counts = data.task_of_row[rows], data.counts[rows]
        design_rows, weighted_counts = design.design_row_index[rows], counts * data.weights[tasks]
        is_by_person = by == "person" and data.person_of_task is not None
        clusters = data.person_of_task if is_by_person else data.answer_of_task
        keys = design_rows if clusters is None else clusters[tasks]
        _, first, index = np.unique(keys, return_index=True, return_inverse=True)
        totals, ones = np.bincount(index, counts), np.ones(len(first))
        weights = np.bincount(index, weighted_counts) / totals
        index_by_row = np.full(data.n_rows, -1)
        index_by_row[rows] = index
        if clusters is None:
            index = np.arange(len(first))
            return cls(totals.astype(np.int64), weights, index_by_row, keys[first], index, ones)
        totals = ones if is_by_person else counts[first]
        multipliers = weighted_counts / np.maximum(totals * weights, 1e-300)[index]
        return cls(totals.astype(np.int64), weights, index_by_row, design_rows, index, multipliers)

    @property
    def efficiency(self) -> float:
        """Kish's effective sample size under the survey weights, over the actual sample size."""
        return float((self.multiplicities @ self.weights) / (self.multiplicities @ self.weights**2))

    @property
    def effective_weights(self) -> Floats:
        """Each observation's total weight, rescaled to sum to the effective sample size.

        Models with heterogeneity use this for unequal weights, in place of a sandwich covariance.
        """
        return self.efficiency * self.multiplicities * self.weights

    def sum_by_observation(self, row_values: Tensor) -> Tensor:
        """Sum over each observation's choices: (batch, row) to (batch, observation)."""
        entries = (self.chosen_row_index, self.observation_index, self.row_multipliers)
        return apply_sparse_map(row_values, *entries, len(self.multiplicities))
