"""The directions of the design matrix that the training choices do not identify."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from bayes_gpua.arrays import Bools, Floats
from bayes_gpua.data.choice.choice_data import ChoiceData
from bayes_gpua.models.design.encoder import FormulaEncoder

_MIN_EIGENVALUE = 1e-9  # Of the within-task correlation matrix, as in the fit's collinearity check.
_TOLERANCE = 0.02  # A fraction of a within-task standard deviation, or of a change.


@dataclass(frozen=True, eq=False)
class NullSpace:
    """The combinations of columns that are constant within every training task.

    Attributes:
        scales: Each column's within-task standard deviation, of shape (column, 1).
        basis: An orthonormal basis in those units, of shape (direction, column).
    """

    encoder: FormulaEncoder
    scales: Floats
    basis: Floats

    @classmethod
    def from_data(cls, encoder: FormulaEncoder, data: ChoiceData) -> Self:
        has_choices = (data.weights * data.choosers > 0)[data.task_of_row]
        contrasts = _compute_contrasts(encoder, data)[:, has_choices]
        covariance = contrasts @ contrasts.T / has_choices.sum()
        scales = np.sqrt(covariance.diagonal())[:, None]
        scales[scales < 1e-10] = 1
        eigenvalues, eigenvectors = np.linalg.eigh(covariance / scales / scales.T)
        return cls(encoder, scales, eigenvectors[:, eigenvalues < _MIN_EIGENVALUE].T)

    def find_unidentified_rows(self, data: ChoiceData) -> Bools:
        """Mark the rows that differ from their task's mean in a null direction."""
        return ~self.is_negligible(self.compute_components(data))

    def compute_components(self, data: ChoiceData) -> Floats:
        """Project each row's difference from its task's mean. Shape: (direction, row)."""
        return self.basis / self.scales.T @ _compute_contrasts(self.encoder, data)

    def is_negligible(self, components: Floats) -> Bools:
        return np.linalg.norm(components, axis=0) <= _TOLERANCE

    def is_change_identified(self, data: ChoiceData, scenario_count: int) -> bool:
        """Return whether scenarios with the same rows differ only in identified directions."""
        contrasts = _compute_contrasts(self.encoder, data) / self.scales
        contrasts = contrasts.reshape(len(contrasts), scenario_count, -1)
        changes = (contrasts - contrasts[:, :1]).reshape(len(contrasts), -1)
        return np.abs(self.basis @ changes).max(initial=0) <= _TOLERANCE * np.abs(changes).max()


def _compute_contrasts(encoder: FormulaEncoder, data: ChoiceData) -> Floats:
    """Center the columns and the outside indicator within tasks, with zeros for phantoms."""
    is_choosable, starts = ~data.is_phantom, data.starts[:-1]
    columns = np.vstack([encoder.compute_columns(data), data.is_outside]) * is_choosable
    sizes = np.bincount(data.task_of_row, is_choosable)
    means = np.add.reduceat(columns, starts, axis=1) / np.maximum(sizes, 1)
    return (columns - means[:, data.task_of_row]) * is_choosable
