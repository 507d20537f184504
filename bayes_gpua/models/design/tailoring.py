"""Choice sets that are tailored to each person, as in adaptive surveys and recommender logs.

Options near a person's own ideal look like a compromise effect. Terms in the person's mean offer
(Mundlak's device) leave only the differences between that person's sets to identify context.
"""

from dataclasses import dataclass, field, replace
from itertools import compress
from typing import Any, Self

import numpy as np
import pandas as pd
from scipy.special import fdtrc

from bayes_gpua.arrays import Bools, Floats, Ints
from bayes_gpua.data.choice.choice_data import ChoiceData
from bayes_gpua.io.stored_types import register_stored_type
from bayes_gpua.io.tables import match_training_labels
from bayes_gpua.models.design.choice_design import ChoiceDesign, sample_systematically
from bayes_gpua.models.design.encoder import FormulaEncoder
from bayes_gpua.models.design.encoder_state import EncoderState
from bayes_gpua.models.design.preliminary_logit import fit_linear_trend
from bayes_gpua.models.design.term import Term

_SIGNIFICANCE_LEVEL = 1e-4
_MIN_INTRACLASS_CORRELATION = 0.1
_MAX_CROSS_COLUMNS = 16
_MIN_RESIDUAL_FRACTION = 0.2
_PROFILE_COUNT = 32


@register_stored_type("MeanOfferEncoder")
@dataclass(frozen=True, eq=False)
class MeanOfferEncoder:
    """Gives each task its chooser's mean offer of the attributes that are tailored.

    A training person keeps their training mean. Anyone else's is predicted from the one task, so
    that no prediction depends on the other tasks asked with it.

    Attributes:
        attributes: Encodes the model's formula.
        column_indices: Its standardized columns whose means differ between persons.
        persons: The training persons' labels.
        means: Their mean offers, of shape (tailored column, person).
        regression: That of the mean offers on the columns of `_summarize_tasks`.
        trends: The result of `fit_linear_trend` for each of the term's columns, by label.
    """

    attributes: FormulaEncoder
    column_indices: Ints
    persons: tuple[Any, ...]
    means: Floats
    regression: Floats
    trends: dict[str, Floats] = field(default_factory=dict)

    @classmethod
    def from_data(cls, data: ChoiceData, state: EncoderState) -> Self | None:
        """Select the tailored columns by an F-test of the task means, or return None if none is."""
        if not data.is_panel or data.persons is None or data.answer_of_task is not None:
            return None
        x = state.attributes.compute_columns(data)
        person, weights = np.asarray(data.person_of_task), data.choosers
        totals, task_means = np.bincount(person, weights), _compute_task_means(data, x)
        means = np.array([np.bincount(person, weights * row) for row in task_means])
        means /= np.maximum(totals, 1e-300)
        between_df, within_df = (totals > 0).sum() - 1, totals.sum() - (totals > 0).sum()
        centered = means - np.average(means, axis=1, weights=totals, keepdims=True)
        between = centered**2 @ totals / max(between_df, 1)
        ratio = between / ((task_means - means[:, person]) ** 2 @ weights / within_df + 1e-12)
        correlation = (ratio - 1) / (ratio - 1 + totals[totals > 0].mean())
        is_tailored = fdtrc(between_df, within_df, ratio) < _SIGNIFICANCE_LEVEL
        is_tailored &= (correlation > _MIN_INTRACLASS_CORRELATION) & _find_free_columns(state)
        # A level that no task repeats is an alternative, whose mean only shows its availability.
        level_counts = np.add.reduceat(1 * (x > 0), data.starts[:-1], axis=1).max(axis=1)
        is_tailored &= ~np.array(state.attributes.formula.is_level, bool) | (level_counts > 1)
        if not (is_tailored.any() and has_within_person_variation(data, state)):
            return None
        predictors = _summarize_tasks(data, x * state.is_option_column[:, None])
        means, root = means[is_tailored], np.sqrt(weights)
        regression = np.linalg.lstsq((predictors * root).T, (means[:, person] * root).T, 1e-9)[0].T
        indices = np.flatnonzero(is_tailored)
        return cls(state.attributes, indices, tuple(data.persons), means, regression)

    @property
    def names(self) -> list[str]:
        """The columns of a table that, if present, give the mean offers."""
        names = self.attributes.formula.column_names
        return [f"mean offer of {names[index]}" for index in self.column_indices]

    def label_columns(self, means: Floats) -> dict[str, Floats]:
        return dict(zip(self.names, means, strict=True))

    def compute_columns(self, data: ChoiceData) -> Floats:
        """Return the mean offers, of shape (tailored column, row)."""
        if set(self.names) <= set(data.frame.columns):
            return data.frame[self.names].to_numpy(float).T
        means = self.regression @ _summarize_tasks(data, self.attributes.compute_columns(data))
        means = means.clip(self.means.min(1, keepdims=True), self.means.max(1, keepdims=True))
        if data.persons is not None:
            index = match_training_labels(data.persons, self.persons, "person")[data.person_of_task]
            means = np.where(index >= 0, self.means[:, index], means)
        return means[:, data.task_of_row]

    def sample_population(self) -> tuple[pd.DataFrame, Floats]:
        """Return weighted mean offers that stand for the training persons, with the same mean."""
        mean = self.means.mean(axis=1, keepdims=True)
        keys = np.linalg.svd(self.means - mean, full_matrices=False)[2][0]
        indices, weights = sample_systematically(keys, np.ones(len(keys)), _PROFILE_COUNT)
        sample = self.means[:, indices]
        sample = sample + mean - np.average(sample, axis=1, weights=weights, keepdims=True)
        return pd.DataFrame(self.label_columns(sample)), weights

    def select_columns(self, design: ChoiceDesign) -> Self:
        """Set `trends`, without the columns that are nearly linear in the attributes."""
        candidates = self._build_columns(design)
        columns = np.array(list(candidates.values()))
        trends, compute_sd = fit_linear_trend(design, columns), design.compute_within_task_sd
        residual_sd = compute_sd(columns - trends @ design.standardized_columns)
        is_kept = residual_sd > _MIN_RESIDUAL_FRACTION * compute_sd(columns) + 1e-9
        return replace(self, trends=dict(compress(zip(candidates, trends, strict=True), is_kept)))

    def build_term(self, design: ChoiceDesign) -> Term:
        candidates, x = self._build_columns(design), design.standardized_columns
        columns = np.array([candidates[label] - trend @ x for label, trend in self.trends.items()])
        return Term("tailoring", list(self.trends), columns * design.inside_mask, prior_sd=1.0)

    def _build_columns(self, design: ChoiceDesign) -> dict[str, Floats]:
        """Let the mean offers shift the slopes, and be ideal points of the numeric attributes."""
        state, x, means = design.encoder_state, design.standardized_columns, design.extra_columns
        shifted, names = np.flatnonzero(_find_free_columns(state)), state.column_names
        is_crossed = len(shifted) * len(means) <= _MAX_CROSS_COLUMNS
        columns = {}
        for k, mean in zip(self.column_indices, means, strict=True):
            for j in shifted if is_crossed else [k]:
                columns[f"{names[j]}: mean {names[k]}"] = x[j] * mean
            if not state.attributes.formula.is_level[k]:
                columns[f"{names[k]}: ideal point"] = -((x[k] - mean) ** 2)
        return columns


def get_offer_encoder(state: EncoderState) -> MeanOfferEncoder | None:
    return state.extra_encoder if isinstance(state.extra_encoder, MeanOfferEncoder) else None


def has_within_person_variation(data: ChoiceData, state: EncoderState) -> bool:
    """Return whether persons who saw several choice sets made at least half of the choices."""
    if not data.is_panel or data.person_of_task is None:
        return False
    x = state.attributes.compute_columns(data)[state.is_option_column]
    direction = np.random.default_rng(0).standard_normal(len(x))
    # A model without attributes knows its options by their labels.
    projection = direction @ x if len(x) else data.option_of_row
    keys = np.add.reduceat(np.sin(projection + 1), data.starts[:-1]).round(9)
    mask = data.choosers > 0
    set_counts = pd.Series(keys[mask]).groupby(data.person_of_task[mask]).transform("nunique")
    return bool(np.average(set_counts > 1, weights=(data.choosers * data.weights)[mask]) >= 0.5)


def _find_free_columns(state: EncoderState) -> Bools:
    """Mark the option columns without a constraint, which a shifted slope could reverse."""
    return state.is_option_column & ~state.is_constrained


def _summarize_tasks(data: ChoiceData, x: Floats) -> Floats:
    """Stack a constant, and each column's mean, minimum and maximum over the inside options."""
    means, starts = _compute_task_means(data, x), data.starts[:-1]
    x = np.where(data.is_outside, means[:, data.task_of_row], x)
    extremes = (function.reduceat(x, starts, axis=1) for function in (np.minimum, np.maximum))
    return np.vstack([np.ones(data.n_tasks), means, *extremes])


def _compute_task_means(data: ChoiceData, x: Floats) -> Floats:
    """Average over the inside options. `x` is 0 for the outside one. Shape: (column, task)."""
    inside_counts = np.bincount(data.task_of_row, ~data.is_outside)
    return np.add.reduceat(x, data.starts[:-1], axis=1) / np.maximum(inside_counts, 1)
