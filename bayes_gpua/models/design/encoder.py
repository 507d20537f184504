"""Build a formula's design matrix, standardized with the means and scales of the training data."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import pandas as pd

from bayes_gpua import errors
from bayes_gpua.arrays import Bools, Floats, Ints
from bayes_gpua.data.choice.choice_data import ChoiceData
from bayes_gpua.errors import ChoiceDataError, format_truncated_list
from bayes_gpua.formula.formula import Formula
from bayes_gpua.formula.variables import RowFormatter, VariableTable
from bayes_gpua.io.stored_types import register_stored_type
from bayes_gpua.io.tables import find_label_indices


@register_stored_type("Encoder", center="centre")
@dataclass(frozen=True, eq=False)
class FormulaEncoder:
    """A fitted formula with its standardization.

    Attributes:
        formula: The fitted formula.
        center: Column means, of shape (group, column). Ungrouped data have one group.
        scale: Column standard deviations; infinite for a numeric column constant in its group.
        groups: The training groups, or None if standardization is pooled.
        offset_center: The mean of the formula's offset.
    """

    formula: Formula
    center: Floats
    scale: Floats
    groups: tuple[Any, ...] | None
    offset_center: float = 0.0

    @classmethod
    def from_data(
        cls, text: str, data: ChoiceData, *, by_group: bool = True, allow_offset: bool = False
    ) -> tuple[Self, Floats]:
        """Return the encoder and the design matrix. Tasks are weighted by their choice counts."""
        roles = data.roles
        formula, raw = Formula.from_frame(text, *_select_inside(data), categorical=[roles.option])
        _reject_responses(formula.variables, data)
        if formula.has_offset and not allow_offset:
            raise errors.FormulaError(
                f"{text!r} has an offset, which only a model's own formula can have. Remove it."
            )
        groups = None if data.groups is None or not by_group else tuple(data.groups)
        group = _get_row_group_indices(groups, data)
        weights = _expand_to_inside_rows(data.choosers * data.weights, data)
        center, scale = np.zeros((2, len(groups or [None]), len(raw)))
        for index in range(len(center)):
            rows = slice(None) if groups is None else group == index
            share = weights[rows] / max(weights[rows].sum(), 1e-300)
            for j, column in enumerate(raw):
                center[index, j] = column[rows] @ share
                scale[index, j] = np.sqrt((column[rows] - center[index, j]) ** 2 @ share)
        is_constant = scale <= 1e-12 * np.abs(center)
        # An interaction with a level may be zero by design, such as the headway of a car.
        may_be_constant = np.logical_and(formula.is_level, formula.is_interaction)
        if (is_unidentified := is_constant.all(axis=0) & ~may_be_constant).any():
            names = format_truncated_list(np.array(formula.column_names)[is_unidentified])
            raise errors.NotIdentifiedError(
                f"{names} is constant over all options{'' if groups is None else ' of a group'}, "
                "so its coefficient is not identified. Remove it from the formula."
            )
        if groups is not None:
            # An indicator has no unit and means the same in every group, so its scale is pooled.
            totals, dummies = np.bincount(group, weights, len(groups)), _find_indicators(formula)
            scale[:, dummies] = np.sqrt(np.average(scale[:, dummies] ** 2, axis=0, weights=totals))
            is_constant[:, dummies] = False
        scale = np.where(is_constant, np.where(formula.is_level, 1, np.inf), scale)
        offset = (
            formula.compute_offset(*_select_inside(data)) if formula.has_offset else 0 * weights
        )
        offset_center = float(offset @ weights / max(weights.sum(), 1e-300))
        encoder = cls(formula, center, scale, groups, offset_center)
        return encoder, encoder._standardize_columns(raw, data)

    def compute_columns(self, data: ChoiceData) -> Floats:
        """Return the design matrix, of shape (column, row), with zeros for the outside option."""
        raw = self.formula.compute_columns(*_select_inside(data), data.interpolated)
        return self._standardize_columns(raw, data)

    def compute_raw_columns(self, data: ChoiceData, names: Sequence[str]) -> Floats:
        """Return the numeric columns `names`, and then the centered offset if there is one.

        Shape: (column, row), with zeros for the outside option.
        """
        columns = np.zeros((len(names) + self.formula.has_offset, data.n_rows))
        if len(columns):
            _reject_responses(names, data)
            frame, describe_rows = _select_inside(data)
            values = [*map(VariableTable(frame, names, describe_rows).read_numbers, names)]
            if self.formula.has_offset:
                offset = self.formula.compute_offset(frame, describe_rows)
                values.append(offset - self.offset_center)
            columns[:, ~data.is_outside] = values
        return columns

    @property
    def column_units(self) -> Floats:
        """Each column's standard deviation in the user's units; 1 if it differs by group."""
        return np.where(_find_indicators(self.formula) | (self.groups is None), self.scale[0], 1)

    def _standardize_columns(self, raw: Floats, data: ChoiceData) -> Floats:
        group = _get_row_group_indices(self.groups, data)
        for j, column in enumerate(raw):
            column -= self.center[group, j]
            if np.isinf(self.scale[:, j]).any():
                self._check_constant_groups(j, column, group)
            column /= self.scale[group, j]
        if not data.is_outside.any():
            return raw
        columns = np.zeros((len(raw), data.n_rows))
        columns[:, ~data.is_outside] = raw
        return columns

    def _check_constant_groups(self, j: int, centered: Floats, group: Ints | int) -> None:
        """Reject new values of column `j` in a group where it was constant in training."""
        is_changed = np.abs(centered) > 1e-9 * np.abs(self.center[group, j])
        if (is_changed := is_changed & np.isinf(self.scale[group, j])).any():
            groups = [(self.groups or ())[i] for i in np.unique(np.asarray(group)[is_changed])]
            raise ChoiceDataError(
                f"In training, {self.formula.column_names[j]} never varied in group "
                f"{format_truncated_list(groups)}, so its effect there is unknown. Keep its "
                "training value, or vary it in training."
            )


def get_task_group_indices(groups: tuple[Any, ...] | None, data: ChoiceData) -> Ints:
    """Return each task's index into the training `groups`."""
    if groups is None:
        return np.zeros(data.n_tasks, dtype=np.int64)
    if data.groups is None or data.group_of_task is None:
        raise ChoiceDataError(
            "The model scales attributes within groups. "
            f"Add the group column ({format_truncated_list(groups)})."
        )
    if ((indices := find_label_indices(data.groups, groups, ignore_case=False)) < 0).any():
        raise ChoiceDataError(
            f"Training had no group {format_truncated_list(data.groups[indices < 0])}, so its scale"
            f" is unknown. Use one of {format_truncated_list(groups)}, or refit with that group."
        )
    return indices[data.group_of_task]


def _reject_responses(variables: Sequence[str], data: ChoiceData) -> None:
    roles = data.roles
    if responses := {roles.choice, roles.count} & set(variables):
        raise errors.FormulaError(
            f"The formula reads {responses.pop()!r}, which holds the choices themselves. "
            f"Remove it; for alternative-specific constants, write C({roles.option})."
        )


def _find_indicators(formula: Formula) -> Bools:
    return np.array(formula.is_level, bool) & ~np.array(formula.is_interaction, bool)


def _get_row_group_indices(groups: tuple[Any, ...] | None, data: ChoiceData) -> Ints | int:
    return _expand_to_inside_rows(get_task_group_indices(groups, data), data) if groups else 0


def _expand_to_inside_rows(task_values: np.ndarray, data: ChoiceData) -> np.ndarray:
    return np.repeat(task_values, data.sizes)[~data.is_outside]


def _select_inside(data: ChoiceData) -> tuple[pd.DataFrame, RowFormatter]:
    """Return the rows other than the outside option's, and a formatter for masks over them."""
    is_inside = ~data.is_outside
    frame = data.frame if is_inside.all() else data.frame[is_inside]
    return frame, lambda mask: data.describe_rows(np.flatnonzero(is_inside)[np.asarray(mask)])
