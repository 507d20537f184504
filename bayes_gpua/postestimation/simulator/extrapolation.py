"""Detect scenarios outside the support of the training data.

Predictions there depend on the model's functional form, which the intervals take as certain.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any
from weakref import WeakKeyDictionary, proxy

import numpy as np
from scipy.spatial import KDTree

from bayes_gpua.arrays import Bools, Floats, Ints, compute_offsets
from bayes_gpua.data.choice.choice_data import ChoiceData
from bayes_gpua.errors import NotIdentifiedError
from bayes_gpua.io.tables import parse_numbers
from bayes_gpua.models.design.encoder import get_task_group_indices
from bayes_gpua.models.features.linear import Linear
from bayes_gpua.postestimation.simulator.training_summary import TrainingSummary

_TOLERANCE = 0.05  # A fraction of a scenario's weight, an attribute's range or the median distance.
_MAX_RATIO = 1.25  # Of a leverage or a distance to its value in training.
_MIN_RADIUS = 0.6  # Of a training option's neighbourhood, in standard deviations.
_BATCH_PAIR_COUNT = 500_000
_MAX_TRAINING_PAIR_COUNT = 2_000_000

_SUPPORT_CACHE: WeakKeyDictionary[TrainingSummary, _TrainingSupport] = WeakKeyDictionary()


@dataclass(frozen=True, eq=False)
class ExtrapolationFlags:
    """Masks of shape (scenario,): which scenarios extrapolate, overall and for each reason."""

    is_extrapolated: Bools
    by_reason: dict[str, Bools]

    def get_reasons(self, scenarios: int | slice = slice(None)) -> tuple[str, ...]:
        return tuple(reason for reason, mask in self.by_reason.items() if mask[scenarios].any())


def detect_extrapolation(
    training: TrainingSummary, data: ChoiceData, weights: Floats
) -> ExtrapolationFlags:
    """Flag scenarios, each of which is `len(weights)` consecutive tasks of `data`."""
    violations = _get_support(training).check_tasks(data)
    masks = {reason: mask.reshape(-1, len(weights)) for reason, mask in violations}
    is_flagged = np.any(list(masks.values()), axis=0) @ weights > _TOLERANCE
    # Several reasons can jointly exceed the tolerance, so each is reported at a fraction of it.
    threshold = _TOLERANCE / max(sum(mask.any() for mask in masks.values()), 1)
    by_reason = {x: is_flagged & (mask @ weights > threshold) for x, mask in masks.items()}
    return ExtrapolationFlags(is_flagged, by_reason)


def find_extrapolated_options(
    training: TrainingSummary, data: ChoiceData, weights: Floats
) -> list[Any]:
    """Find the options whose attributes extrapolate, whatever the rest of the choice set."""
    is_flagged = np.any([mask for _, mask in _get_support(training).check_rows(data)], axis=0)
    fractions = np.bincount(data.option_of_row, is_flagged * weights[data.task_of_row])
    return list(data.options[fractions > _TOLERANCE])


def is_beyond_range(values: Floats, low: float, high: float) -> Bools:
    return np.abs(values - (low + high) / 2) > (0.5 + _TOLERANCE) * (high - low)


def build_extrapolation_error(subject: str, reasons: tuple[str, ...]) -> NotIdentifiedError:
    return NotIdentifiedError(
        f"Every {subject} is unlike the training data: {'; '.join(reasons)}. Stay within the "
        "tested values, or pass extrapolate=True."
    )


def _get_support(training: TrainingSummary) -> _TrainingSupport:
    if training not in _SUPPORT_CACHE:
        # A strong reference from the value would keep the key alive.
        _SUPPORT_CACHE[training] = _TrainingSupport(proxy(training))
    return _SUPPORT_CACHE[training]


class _TrainingSupport:
    """The ranges, attribute combinations, distances and set sizes of the training data."""

    def __init__(self, training: TrainingSummary) -> None:
        self.training, self.encoder, data = training, training.state.attributes, training.data
        model = training.model
        # Such a model predicts any combination of tested values that its design identifies.
        self.is_additive = model.is_linear and not model.has_context and model.features == Linear()
        self.is_selected = _select_attribute_columns(training) & (not self.is_additive)
        self.points, self.groups = (x[~data.is_outside] for x in self._encode_rows(data))
        self.regions: dict[int, _SupportRegion] = {}
        self.set_sizes = _compute_set_sizes(data)
        pair_count = int((self.set_sizes * (self.set_sizes - 1) // 2).sum())
        sample = data.subset(np.arange(0, data.n_tasks, 1 + pair_count // _MAX_TRAINING_PAIR_COUNT))
        distances = np.concatenate([[], *(x.ravel() for _, x in self._iterate_distances(sample))])
        self.slack = _TOLERANCE * float(np.median(distances)) if len(distances) else 0.0
        self.distances = np.append(np.unique(distances), np.inf)

    def check_tasks(self, data: ChoiceData) -> Iterator[tuple[str, Bools]]:
        """Yield each kind of extrapolation, with a mask of the tasks that have it."""
        for reason, mask in self.check_rows(data):
            yield reason, np.bincount(data.task_of_row, mask) > 0
        if self.is_additive:
            mask = self.training.null_space.find_unidentified_rows(data)
            reason = "attributes that were collinear in training vary separately"
            yield reason, np.bincount(data.task_of_row, mask) > 0
        if not self.training.model.has_context:
            return  # An option's utility does not depend on the rest of its choice set.

        has_new_distance = np.zeros(data.n_tasks, dtype=bool)
        for tasks, distances in self._iterate_distances(data):
            lower = (distances - self.slack) / _MAX_RATIO
            next_known = self.distances[np.searchsorted(self.distances, lower)]
            has_new_distance[tasks] = (next_known > distances * _MAX_RATIO + self.slack).any(axis=1)
        yield "two options lie at a distance that no two did in training", has_new_distance

        sizes, low, high = _compute_set_sizes(data), self.set_sizes.min(), self.set_sizes.max()
        size_range = f"{low}" if low == high else f"{low} to {high}"
        for size in np.unique(sizes[(sizes < low) | (sizes > high)]):
            yield f"a set of {size}, where training had sets of {size_range}", sizes == size
        if not self.training.data.is_phantom.any():
            has_phantom = np.bincount(data.task_of_row, data.is_phantom) > 0
            yield "a phantom, where training had none", has_phantom

    def check_rows(self, data: ChoiceData) -> Iterator[tuple[str, Bools]]:
        """Yield each kind of extrapolation in one option's attributes, with a mask of rows."""
        training, (points, groups) = self.training, self._encode_rows(data)
        factors = training.factors - {data.interpolated}
        is_new_combination = np.zeros(data.n_rows, dtype=bool)
        for group in np.unique(groups):
            rows = (groups == group) & ~data.is_outside
            label = None if self.encoder.groups is None else self.encoder.groups[group]
            in_range = rows.copy()
            for name in (x for x in training.variables if x not in factors):
                low, high = training.get_range(name, label)
                is_beyond = is_beyond_range(parse_numbers(data.frame[name]), low, high)
                in_range &= ~is_beyond
                reason = f"{name} is outside its training range of {low:g} to {high:g}"
                yield reason + ("" if label is None else f" for {label}"), rows & is_beyond
            if self.is_selected.any() and in_range.any():
                if group not in self.regions:
                    self.regions[group] = _SupportRegion(self.points[self.groups == group])
                is_new_combination[in_range] = self.regions[group].is_excluded(points[in_range])
        yield "an option combines attributes as none did in training", is_new_combination

    def _encode_rows(self, data: ChoiceData) -> tuple[Floats, Ints]:
        """Return each row's standardized attributes (row, column) and group index (row,)."""
        points = self.encoder.compute_columns(data)[self.is_selected].T
        return points, get_task_group_indices(self.encoder.groups, data)[data.task_of_row]

    def _iterate_distances(self, data: ChoiceData) -> Iterator[tuple[Ints, Floats]]:
        """Yield batches of task indices, and their options' distances of shape (task, pair)."""
        encoder, sizes = self.training.state.similarity or self.encoder, _compute_set_sizes(data)
        columns, starts = encoder.compute_columns(data)[:, ~data.is_outside], compute_offsets(sizes)
        for size in np.unique(sizes[sizes > 1]):
            tasks, (later, earlier) = np.flatnonzero(sizes == size), np.tril_indices(size, -1)
            batch_count = 1 + (len(tasks) - 1) * len(later) // _BATCH_PAIR_COUNT
            for batch in np.array_split(tasks, batch_count):
                first, squares = starts[batch, None], np.zeros((len(batch), len(later)))
                for column in columns:
                    squares += (column[first + later] - column[first + earlier]) ** 2
                yield batch, np.sqrt(squares)


class _SupportRegion:
    """The region of standardized attribute space that one group's training options occupy."""

    def __init__(self, rows: Floats) -> None:
        points, inverse = _find_unique_rows(rows)
        self.mean, self.tree = points.mean(axis=0), KDTree(points)
        self.levels = [np.unique(column) for column in points.T]
        centred = points - self.mean
        # The ridge tolerates a deviation of about 1% from exactly collinear attributes.
        ridge = 1e-4 * np.eye(points.shape[1])
        self.precision = np.linalg.inv(centred.T @ centred / len(points) + ridge)
        self.max_leverage = _MAX_RATIO * self._compute_leverage(points).max() + 1e-9
        # Nearest-neighbour distances in a sample of options, which are 0 for a repeated option.
        sample = inverse[np.linspace(0, len(rows) - 1, min(len(rows), 500)).astype(int)]
        distances = self.tree.query(points[sample], k=[2])[0][:, 0]
        distances[(np.bincount(inverse)[sample] > 1) | np.isinf(distances)] = 0
        self.radius = max(1.1 * np.quantile(distances, 0.99), _MIN_RADIUS)

    def is_excluded(self, rows: Floats) -> Bools:
        """Mark rows outside the training options' bounding ellipsoid, or far from all of them."""
        points, inverse = _find_unique_rows(rows)
        is_excluded = self._compute_leverage(points) > self.max_leverage
        isolated = np.flatnonzero(self._is_isolated(points) & ~is_excluded)
        # A value between two tested levels is checked again at the nearer level.
        rounded = [
            levels[np.searchsorted((levels[1:] + levels[:-1]) / 2, column)]
            for levels, column in zip(self.levels, points[isolated].T, strict=True)
        ]
        is_excluded[isolated] = self._is_isolated(np.column_stack(rounded))
        return is_excluded[inverse]

    def _compute_leverage(self, points: Floats) -> Floats:
        centred = points - self.mean
        return (centred @ self.precision * centred).sum(axis=1)

    def _is_isolated(self, points: Floats) -> Bools:
        return np.isinf(self.tree.query(points, distance_upper_bound=self.radius)[0])


def _select_attribute_columns(training: TrainingSummary) -> Bools:
    """Mark columns that cover every attribute: its main effects, or else its interactions.

    `EncoderState.is_option_column` would leave an attribute unchecked if only another attribute
    has a main effect.
    """
    formula, attributes = training.state.attributes.formula, set(training.attributes)
    columns = list(zip(map(set, formula.column_variables), formula.is_interaction, strict=True))
    uncovered = attributes.difference(*(x for x, is_interaction in columns if not is_interaction))
    selected = [x & (uncovered if is_interaction else attributes) for x, is_interaction in columns]
    return np.array([bool(names) for names in selected], bool)


def _compute_set_sizes(data: ChoiceData) -> Ints:
    return np.bincount(data.task_of_row[~data.is_outside], minlength=data.n_tasks)


def _find_unique_rows(rows: Floats) -> tuple[Floats, Ints]:
    """Return the distinct rows and the inverse index. A random projection is the hash key."""
    keys = (rows * np.random.default_rng(0).standard_normal(rows.shape[1])).sum(axis=1)
    _, first, inverse = np.unique(keys, return_index=True, return_inverse=True)
    return rows[first], inverse
