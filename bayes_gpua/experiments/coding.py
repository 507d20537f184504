"""The attributes of a design: their effects coding, and the logit's Fisher information.

A profile is an array with one level index per attribute. An index of −1 marks a row without a
product: the outside option, or padding in a task with fewer options than the others.
"""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from functools import cached_property
from numbers import Real
from typing import Any, Self

import numpy as np
import pandas as pd
from scipy.linalg import block_diag
from scipy.special import softmax

from bayes_gpua.arrays import Bools, Floats, Ints
from bayes_gpua.errors import ModelError, NotIdentifiedError, format_truncated_list, require_known
from bayes_gpua.io import tables
from bayes_gpua.messages import Argument
from bayes_gpua.postestimation.simulator.market import convert_to_list

KEY_COLUMNS = ["version", "task", "option"]
_MAX_PARAMETER_COUNT = 200


@dataclass(frozen=True, eq=False)
class AttributeCoding:
    """Main effects: one slope for each `numeric` attribute, and effects coding for the others.

    The outside option's constant is the last parameter.
    """

    levels: dict[str, list[Any]]
    numeric: frozenset[str]
    has_outside: bool

    @classmethod
    def from_levels(cls, levels: Any, numeric: Collection[str], has_outside: bool) -> Self:
        argument = Argument("levels", {"price": [10, 20, 30]})
        if not (isinstance(levels, Mapping) and levels):
            raise ModelError(t"List the levels of each attribute, as in {argument}.")
        levels = {name: convert_to_list(values) for name, values in levels.items()}
        for name, values in levels.items():
            if str(name).lower() in KEY_COLUMNS:
                raise ModelError(f"{name!r} is a key column of the design. Rename that attribute.")
            is_valid = all(pd.api.types.is_scalar(x) and pd.notna(x) and x != "" for x in values)
            if not is_valid or len(set(map(tables.normalize_label, values))) < max(len(values), 2):
                raise ModelError(
                    f"{name!r} needs at least two levels, none blank or repeated, not "
                    f"{tables.format_values(values, 12)}."
                )
        coding = cls(levels, frozenset(convert_to_list(numeric)), has_outside)
        for name in coding.numeric:
            coding.require_numeric(name, Argument("numeric"))
        count = sum(1 if name in coding.numeric else len(x) - 1 for name, x in levels.items())
        if count > _MAX_PARAMETER_COUNT:
            raise ModelError(
                f"The levels have {count:,} parameters, and the limit is {_MAX_PARAMETER_COUNT}.",
                t"Use fewer levels, or list quantities in {Argument('numeric')}.",
            )
        return coding

    @cached_property
    def level_counts(self) -> Ints:
        return np.array([len(values) for values in self.levels.values()])

    @cached_property
    def level_matrix(self) -> Floats:
        """Maps parameters to centered part-worths, then `outside`. Shape: (level, parameter)."""
        blocks = [
            np.array(values, dtype=float)[:, None] - np.mean(values)
            if name in self.numeric
            else np.vstack([np.eye(len(values) - 1), -np.ones(len(values) - 1)])
            for name, values in self.levels.items()
        ]
        return block_diag(*blocks, *[1.0] * self.has_outside)

    @cached_property
    def level_rows(self) -> list[Floats]:
        """Each attribute's rows of `level_matrix`."""
        return np.split(self.level_matrix, self.level_counts.cumsum())[:-1]

    @property
    def parameter_count(self) -> int:
        return self.level_matrix.shape[1]

    def build_prior_precision(self, part_worth_sd: float) -> Floats:
        """Return a precision that treats all levels alike, and does not depend on any unit."""
        matrix = self.level_matrix / np.abs(self.level_matrix).max(axis=0)
        return matrix.T @ matrix / part_worth_sd**2

    def has_numeric_levels(self, name: str) -> bool:
        return all(isinstance(x, Real) and np.isfinite(float(x)) for x in self.levels[name])

    def require_attribute(self, name: str, argument: Argument) -> None:
        require_known(name, self.levels, t"{argument} names {name!r}, which is not an attribute.")

    def require_numeric(self, name: str, argument: Argument) -> None:
        self.require_attribute(name, argument)
        if not self.has_numeric_levels(name):
            raise ModelError(t"{argument} gives {name!r} a slope, but its levels are not numbers.")

    def encode_profiles(self, profiles: Ints) -> Floats:
        """Convert shape (..., attribute) to (..., parameter). A row of −1 is the outside option."""
        x: Any = sum(rows[profiles[..., index]] for index, rows in enumerate(self.level_rows))
        x[profiles[..., 0] < 0] = self.level_matrix[-1] * self.has_outside
        return x

    def decode_profiles(self, profiles: Ints) -> pd.DataFrame:
        """Convert shape (row, attribute) to a table of levels, with blanks for −1."""
        columns: dict[str, Any] = {}
        for (name, values), codes in zip(self.levels.items(), profiles.T, strict=True):
            if not self.has_numeric_levels(name):
                columns[name] = pd.Categorical.from_codes(codes, pd.Index(values))
            elif (codes < 0).any():
                columns[name] = pd.array(values).take(codes, allow_fill=True)
            else:
                columns[name] = np.array(values)[codes]
        return pd.DataFrame(columns)

    def append_outside(self, tasks: Ints) -> tuple[Ints, Bools]:
        """Add the outside option to tasks of shape (..., option, attribute). Mark offered rows."""
        is_offered = tasks[..., 0] >= 0
        if not self.has_outside:
            return tasks, is_offered
        tasks = np.insert(tasks, tasks.shape[-2], -1, axis=-2)
        return tasks, np.insert(is_offered, is_offered.shape[-1], True, axis=-1)

    def require_identified(self, information: Floats, remedy: Any) -> None:
        scale = np.abs(self.level_matrix).max(axis=0)
        values, vectors = np.linalg.eigh(information / np.outer(scale, scale))
        null_vectors = vectors[:, values <= 1e-10 * values.max()]
        is_affected = np.abs(null_vectors).sum(axis=1) > 1e-6
        if is_affected.any():
            rows = zip(self.levels, self.level_rows, strict=True)
            names = format_truncated_list(name for name, x in rows if x[:, is_affected].any())
            cause = f"The design cannot separate the effects of {names or 'the outside option'}."
            raise NotIdentifiedError(cause, remedy)


def compute_information_factors(x: Floats, utility: Floats) -> tuple[Floats, Floats]:
    """Factor the Fisher information of logit tasks as UᵀU.

    Args:
        x: The coded options, of shape (..., option, parameter).
        utility: Their utilities, of shape (..., option), with −inf where none is offered.

    Returns:
        U, of shape (..., option, parameter), and the probability-weighted mean of `x`, of shape
        (..., 1, parameter).
    """
    probabilities = softmax(utility, axis=-1)
    mean = probabilities[..., None, :] @ x
    return np.sqrt(probabilities)[..., None] * (x - mean), mean


def sum_information(factors: Floats) -> Floats:
    """Sum UᵀU over the tasks, for `factors` of shape (..., task, option, parameter)."""
    rows = factors.reshape(*factors.shape[:-3], -1, factors.shape[-1])
    return rows.mT @ rows
