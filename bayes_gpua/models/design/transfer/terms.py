"""The relational context and the model discrepancy, and their state from the training data.

A kernel describes context by distances, which do not transfer to sets with other spacings. The
columns of `relation` do: each has no units, is bounded but for its linear trend, and has one
coefficient for all attributes.

`discrepancy` is the model's error on new sets. Its columns are 0 on every training set, so it is no
part of the likelihood: its coefficients are drawn from their prior after the fit, and widen the
intervals with the distance from those sets.
"""

from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from bayes_gpua.arrays import Bools, Floats, Ints
from bayes_gpua.inference.draws import Draws
from bayes_gpua.inference.parameters import Hyperparameter
from bayes_gpua.inference.priors import LogNormal
from bayes_gpua.inference.resampling import sample_moment_matched_normal
from bayes_gpua.io.stored_types import register_stored_type
from bayes_gpua.kernels.set_distances import compute_nearest_set_distances
from bayes_gpua.kernels.set_relations import RELATION_LABELS, compute_relation_columns
from bayes_gpua.kernels.shrinkage import shrink_values
from bayes_gpua.models.design.choice_design import ChoiceDesign, sample_systematically
from bayes_gpua.models.design.preliminary_logit import fit_linear_trend
from bayes_gpua.models.design.term import Term
from bayes_gpua.models.design.transfer.orientation import AttributeOrientation
from bayes_gpua.models.design.transfer.set_effects import SET_EFFECT_SD, SetEffectBasis

# The columns are collinear with that of b in designs with few sets. A wider prior on their scale
# then makes a funnel that NUTS samples slowly.
_RELATION_SD = Hyperparameter("relation_size", LogNormal(0.3, 0.5), is_in_likelihood=False)
# The error's standard deviation far from the training sets, as a fraction of `relation_size`.
_DISCREPANCY_FRACTION = 0.85
_ASSIMILATION_SD = 1.5  # The paper's model has a coefficient of 1 to 2, as importances saturate.
_ASSIMILATION_ETA = 0.1  # With the bandwidth below, the medians of GP_UA's default priors.
_LENGTH_SCALE_BOUNDS = (0.05, 0.5)  # In within-task standard deviations.
_FREQUENCY_COUNT = 6
_DISCREPANCY_LABELS = [str(i + 1) for i in range(2 * _FREQUENCY_COUNT)]
_DISCREPANCY_SEED = 0x5E75  # Differs from the seeds that users pass to `fit`.
_MAX_SAMPLE_ROWS = 1500
_TREND_SAMPLE_TASKS = 4000
_MIN_SAMPLE_SETS = 20
_DISTANCE_TOLERANCE = 1e-9
_CONTEXT_SETTINGS: dict[str, Any] = {"is_context": True, "is_standardized": False}


@register_stored_type("ReferenceSets")
@dataclass(frozen=True, eq=False)
class ReferenceSets:
    """A cover of one group's training sets: each is within `radius` of a reference set.

    Attributes:
        points: The options of the reference sets, of shape (row, attribute).
        starts: Set s has the rows from `starts[s]` up to the next start.
        radius: The distance up to which a set has no discrepancy. It is at least that within which
            95% of training choices have another one's set, since a new set that is as close is
            exchangeable with the training sets.
        length_scale: The further distance at which the discrepancy reaches 76% of its limit. Where
            sets recur, it is their median spacing: a design shows nothing of finer differences.
    """

    points: Floats
    starts: Ints
    radius: float
    length_scale: float

    @classmethod
    def from_tasks(cls, design: ChoiceDesign, scores: Floats, tasks: Ints) -> Self:
        """Select a sample of the distinct sets of `tasks`, and the sets farthest from it."""
        layout = design.layout
        _, first, set_index = np.unique(
            design.set_hashes[tasks], return_index=True, return_inverse=True
        )
        # A group may have no choices, and weights must not all be 0.
        counts = np.bincount(set_index, layout.sum_by_task(design.counts)[tasks]) + 1e-12
        tasks, sample, weights = tasks[first], np.arange(len(first)), counts
        max_count = max(int(_MAX_SAMPLE_ROWS / layout.sizes[tasks].mean()), _MIN_SAMPLE_SETS)
        if len(tasks) > max_count:
            # The key is independent of the units and of the order of tasks and options.
            keys = layout.sum_by_task(
                np.cos(scores[0] + np.pi * scores[-1] + 1) * design.inside_mask
            )
            sample, weights = sample_systematically(keys[tasks], counts, max_count)
        sets = _gather_sets(design, scores, tasks[sample])
        distances = compute_nearest_set_distances(*sets, *sets, 0.0, True)
        spacings = distances[distances > _DISTANCE_TOLERANCE]  # A subset is at distance 0.
        # A distance is infinite where no other set has an inside option.
        distances = np.where((counts[sample] < 2) & np.isfinite(distances), distances, 0)
        radius = float(np.quantile(distances, 0.9501, weights=weights, method="inverted_cdf"))
        if len(tasks) > max_count:
            all_sets = _gather_sets(design, scores, tasks)
            distances = compute_nearest_set_distances(*all_sets, *sets, radius, False)
            radius = np.sort(distances)[-1 - max_count]
            outliers = np.flatnonzero(distances > radius + _DISTANCE_TOLERANCE / 2)
            sets = _gather_sets(design, scores, tasks[np.union1d(sample, outliers)])
        spacing = np.median(spacings) if len(spacings) and radius == 0 else np.inf
        length_scale = float(np.clip(spacing, *_LENGTH_SCALE_BOUNDS))
        return cls(*sets, float(radius) + _DISTANCE_TOLERANCE, length_scale)

    def compute_novelty(self, design: ChoiceDesign, scores: Floats, tasks: Ints) -> Floats:
        """Compute the novelty of `tasks`: 0 on the training sets, and 1 far from them."""
        sets, references = _gather_sets(design, scores, tasks), (self.points, self.starts)
        excess = compute_nearest_set_distances(*sets, *references, self.radius, False) - self.radius
        return np.tanh(excess * (excess > _DISTANCE_TOLERANCE) / self.length_scale)


@register_stored_type("TransferState")
@dataclass(frozen=True, eq=False)
class TransferState:
    """What the terms need from the training data.

    Attributes:
        orientation: Gives the attributes' scores, on which everything else is measured.
        references: One for each group.
        frequencies: Those of the discrepancy's Fourier features, of shape (frequency, attribute).
        set_effects: The basis of the term `set_effect`, if the sets recur.
        trend: The result of `fit_linear_trend` for the columns of `relation` and, if the model has
            that term, of `assimilation`. Without it, w would be only a part of the average slope.
    """

    orientation: AttributeOrientation
    references: tuple[ReferenceSets, ...]
    frequencies: Floats
    set_effects: SetEffectBasis | None
    trend: Floats

    @classmethod
    def from_design(cls, design: ChoiceDesign, is_signed: Bools, *, has_assimilation: bool) -> Self:
        """`is_signed` marks the attribute columns whose coefficient has a given sign."""
        orientation = AttributeOrientation.from_design(design)
        scores = orientation.compute_scores(design)
        references = tuple(
            ReferenceSets.from_tasks(design, scores, np.flatnonzero(design.group_index == group))
            for group in range(len(orientation.weights))
        )
        frequencies = np.random.default_rng(0).standard_normal((_FREQUENCY_COUNT, len(scores)))
        # At the spacing of the sets, this leaves 2% of a neighbor's effect.
        length_scale = min(sets.length_scale for sets in references) / 2
        basis = SetEffectBasis.from_design(design, scores, length_scale)
        sample = design.subsample_tasks(_TREND_SAMPLE_TASKS)
        has_assimilation &= bool(orientation.evidence.any())  # Scenarios give no value.
        columns = _compute_context_columns(sample, orientation, has_assimilation)
        # Subtracting such an attribute's trend could reverse its sign.
        trend = fit_linear_trend(sample, columns) * ~is_signed
        return cls(orientation, references, frequencies, basis, trend)

    def compute_novelty(self, design: ChoiceDesign, scores: Floats) -> Floats:
        """Compute each task's novelty within its group."""
        novelty = np.zeros(design.layout.task_count)
        for group in np.unique(design.group_index):
            tasks = np.flatnonzero(design.group_index == group)
            novelty[tasks] = self.references[group].compute_novelty(design, scores, tasks)
        return novelty


def build_transfer_terms(design: ChoiceDesign) -> list[Term]:
    """Build the terms. `discrepancy` is omitted if every set of `design` was in training."""
    state: TransferState | None = design.encoder_state.transfer_state
    if state is None:
        return []
    scores, task = state.orientation.compute_scores(design), design.layout.task_of_row
    has_assimilation = len(state.trend) > len(RELATION_LABELS)
    columns = _compute_context_columns(design, state.orientation, has_assimilation)
    columns -= state.trend @ design.standardized_columns * design.inside_mask
    columns, pull = np.split(columns, [len(RELATION_LABELS)])
    relation = Term("relation", RELATION_LABELS, columns, _RELATION_SD, **_CONTEXT_SETTINGS)
    terms = [replace(relation, group_columns=relation.to_varying_columns())]
    if has_assimilation:
        terms.append(Term("assimilation", None, pull, _ASSIMILATION_SD, **_CONTEXT_SETTINGS))
    if state.set_effects:
        terms.append(state.set_effects.build_term(design, scores))
    if design.is_training or not (novelty := state.compute_novelty(design, scores)).any():
        return terms
    angles = state.frequencies @ scores
    columns = np.concatenate([np.cos(angles), np.sin(angles)]) * (
        novelty[task] * design.inside_mask
    )
    settings = {"is_listed": False, "is_estimated": False, **_CONTEXT_SETTINGS}
    return [*terms, Term("discrepancy", _DISCREPANCY_LABELS, columns, **settings)]


def _compute_context_columns(
    design: ChoiceDesign, orientation: AttributeOrientation, has_assimilation: bool
) -> Floats:
    """Compute the columns of `relation`, and then that of `assimilation`.

    The last is how H pulls an option's value towards those of similar options. With w inside H the
    pull has one sign at every η, so choices without context would lie on the model's boundary, and
    every draw would say that a near decoy harms its target. A free coefficient may be 0.
    """
    layout, evidence = design.layout, orientation.evidence.take(design.group_index, axis=-1)
    scores = orientation.compute_scores(design)
    columns = compute_relation_columns(scores, evidence, design.inside_mask, layout.tiles)
    if not has_assimilation:
        return columns
    # A strong pull would reverse a constraint between near duplicates.
    is_free = ~orientation.weights[..., design.encoder_state.is_constrained].any(axis=(0, 2))
    value = is_free @ (evidence[1][:, layout.task_of_row] * scores) * design.inside_mask
    distances = np.log(2) * design.squared_distances / design.encoder_state.decile_squared_distance
    shrunk, unit = shrink_values(
        np.array([value, design.inside_mask]), distances, _ASSIMILATION_ETA, layout
    )
    return np.vstack([columns, shrunk - unit * value])


def add_discrepancy_draws(draws: Draws) -> Draws:
    """Draw the coefficients of `discrepancy` from their prior, given each posterior draw."""
    sd = draws.posterior[_RELATION_SD.name] * _DISCREPANCY_FRACTION
    # A new set has an unknown effect of its own too.
    sd = np.hypot(sd, draws.posterior.get(SET_EFFECT_SD.name, 0)) / np.sqrt(_FREQUENCY_COUNT)
    rng = np.random.default_rng(_DISCREPANCY_SEED)
    standard = sample_moment_matched_normal(sd.size, len(_DISCREPANCY_LABELS), rng)
    added = {"discrepancy": sd[..., None] * standard.reshape(*sd.shape, -1)}
    return replace(
        draws,
        posterior={**draws.posterior, **added},
        robust=draws.robust and {**draws.robust, **added},
        dims={**draws.dims, "discrepancy": ["discrepancy_dim"]},
        coords={**draws.coords, "discrepancy_dim": _DISCREPANCY_LABELS},
        unlisted=[*draws.unlisted, "discrepancy"],
    )


def _gather_sets(design: ChoiceDesign, scores: Floats, tasks: Ints) -> tuple[Floats, Ints]:
    """Return the inside options of `tasks`, set after set, and the start of each set.

    The coordinates are scaled so that a distance is a root mean square over the attributes.
    """
    position = np.full(design.layout.task_count, -1)
    position[tasks] = np.arange(len(tasks))
    set_of_row = position[design.layout.task_of_row]
    rows = np.flatnonzero((set_of_row >= 0) & (design.inside_mask > 0))
    rows = rows[np.argsort(set_of_row[rows], kind="stable")]
    starts = np.searchsorted(set_of_row[rows], np.arange(len(tasks) + 1))
    return np.ascontiguousarray(scores[:, rows].T) / np.sqrt(len(scores)), starts
