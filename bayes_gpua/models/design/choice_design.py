"""The design matrix of choice data, with identical tasks merged and rows in the kernels' layout."""

from dataclasses import dataclass, replace
from functools import cached_property
from itertools import compress
from typing import Any, Self

import numpy as np
import pandas as pd

from bayes_gpua.arrays import Floats, Ints
from bayes_gpua.data.choice.choice_data import ChoiceData
from bayes_gpua.inference.resampling import resample_systematic
from bayes_gpua.kernels.information import compute_within_task_scatter, compute_within_task_sd
from bayes_gpua.kernels.layout import TileLayout
from bayes_gpua.kernels.shrinkage import compute_squared_distances
from bayes_gpua.models.design.encoder import get_task_group_indices
from bayes_gpua.models.design.encoder_state import EncoderState, compute_reference_coding

_MAX_BLOCK_CELLS = 10_000_000
_TYPICAL_TASK_SIZE = 5
_DISTANCE_SAMPLE_TASKS = 4000
_KEPT_CACHES = ("standardized_columns", "squared_distances", "exposure")


@dataclass(frozen=True, eq=False)
class ChoiceDesign:
    """A design matrix and its task structure. Rows are options, and lie on the last axis.

    Attributes:
        encoder_state: The encoders and statistics of the training data.
        layout: Maps rows to tasks and to pairs of options.
        centered_columns: The attributes in the user's units, of shape (column, row).
        similarity_columns: The standardized columns of `encoder_state.similarity`, if any.
        extra_columns: The columns of `encoder_state.extra_encoder`, such as lottery outcomes.
        raw_columns: `encoder_state.custom_variables`, and then the centered offset, if any.
        inside_mask: 0 for the outside option and otherwise 1, of shape (row,).
        choosable_mask: 0 for a phantom and otherwise 1, of shape (row,).
        option_index: Each row's index in `options`.
        options: The option labels of these data.
        counts: Each row's unweighted number of choices.
        task_weights: Survey weights, of shape (task,).
        group_index: Each task's index among the training groups.
        chooser_index: Each task's person or ranking under heterogeneity; otherwise its own index.
        trait_columns: The covariates of the random coefficients, of shape (trait, task).
        design_row_index: For each row of the data, its row in this design.
        is_training: Whether every choice set is known to be in training, which saves a search.
    """

    encoder_state: EncoderState
    layout: TileLayout
    centered_columns: Floats
    similarity_columns: Floats
    extra_columns: Floats
    raw_columns: Floats
    inside_mask: Floats
    choosable_mask: Floats
    option_index: Ints
    options: pd.Index
    counts: Floats
    task_weights: Floats
    group_index: Ints
    chooser_index: Ints
    trait_columns: Floats
    design_row_index: Ints
    is_training: bool = False

    @classmethod
    def from_data(cls, data: ChoiceData, state: EncoderState, x: Floats | None = None) -> Self:
        """Encode `data`. `x` supplies its standardized attribute columns, if already computed."""
        x = state.attributes.compute_columns(data) if x is None else x
        raw = state.attributes.compute_raw_columns(data, state.custom_variables)
        if data.is_reversed is not None:
            x, raw = (np.where(data.is_reversed[data.task_of_row], -y, y) for y in (x, raw))
        similarity = state.similarity.compute_columns(data) if state.similarity else x[:0]
        extras = state.extra_encoder.compute_columns(data) if state.extra_encoder else x[:0]
        traits = np.empty((0, data.n_tasks))
        if state.traits is not None:
            inside_rows = np.flatnonzero(~data.is_outside)
            first = inside_rows[np.unique(data.task_of_row[inside_rows], return_index=True)[1]]
            traits = np.zeros((len(state.traits.formula.column_names), data.n_tasks))
            traits[:, data.task_of_row[first]] = state.traits.compute_columns(data)[:, first]
        group = get_task_group_indices(state.attributes.groups, data)
        chooser = data.answer_of_task if data.persons is None else data.person_of_task
        chooser_keys = [] if chooser is None or state.persons is None else [chooser]

        # Merge tasks with equal hashes, and sort the remaining ones by size and then by chooser.
        row_hashes = _hash_columns(
            [data.option_of_row, data.is_phantom, *x, *raw, *extras, *similarity]
        )
        contents = np.add.reduceat(row_hashes, data.starts[:-1])
        hashes = _hash_columns([contents, data.weights, group, *traits, *chooser_keys])
        _, tasks, merged = np.unique(hashes, return_index=True, return_inverse=True)
        order = np.lexsort([key[tasks] for key in (*chooser_keys, data.sizes)])
        tasks, layout = tasks[order], TileLayout.from_sizes(data.sizes[tasks[order]])
        task_index = np.argsort(order)[merged][data.task_of_row]
        design_rows = layout.get_row_index(task_index, _rank_options_within_tasks(data))
        rows = np.empty(layout.row_count, dtype=np.int64)
        rows[design_rows] = np.arange(data.n_rows)

        # A scenario has no observed choice. It counts as one, divided equally among its options.
        counts = 1 / data.sizes[data.task_of_row] if data.counts is None else data.counts
        centered = x.take(rows, axis=1)
        centered *= state.attributes.column_units[:, None]
        return cls(
            state,
            layout,
            centered_columns=centered,
            similarity_columns=similarity.take(rows, axis=1),
            extra_columns=extras.take(rows, axis=1),
            raw_columns=raw.take(rows, axis=1),
            inside_mask=(~data.is_outside[rows]).astype(float),
            choosable_mask=(~data.is_phantom[rows]).astype(float),
            option_index=data.option_of_row[rows],
            options=data.options,
            counts=np.bincount(design_rows, counts, layout.row_count),
            task_weights=data.weights[tasks],
            group_index=group[tasks],
            chooser_index=chooser_keys[0][tasks] if chooser_keys else np.arange(len(tasks)),
            trait_columns=traits[:, tasks],
            design_row_index=design_rows,
        )

    def replace_state(self, state: EncoderState, **changes: Any) -> Self:
        """Return a copy with a `state` that has the same encoders, and keep the costly caches."""
        design = replace(self, encoder_state=state, **changes)
        vars(design).update({name: x for name, x in vars(self).items() if name in _KEPT_CACHES})
        return design

    @cached_property
    def standardized_columns(self) -> Floats:
        return self.centered_columns / self.encoder_state.attributes.column_units[:, None]

    @property
    def coordinates(self) -> Floats:
        """The standardized columns that distance is measured on."""
        has_own_formula = self.encoder_state.similarity is not None
        return self.similarity_columns if has_own_formula else self.standardized_columns

    @cached_property
    def set_hashes(self) -> np.ndarray:
        """A hash of each task's group and inside options, whatever their labels and order."""
        columns = compress(self.centered_columns, self.encoder_state.is_option_column)
        row_hashes = _hash_columns([self.inside_mask, *columns]) * (self.inside_mask > 0)
        hashes = self.group_index.astype(np.uint64)
        np.add.at(hashes, self.layout.task_of_row, row_hashes)
        return hashes

    @cached_property
    def chooser_index_by_row(self) -> Ints:
        return self.chooser_index[self.layout.task_of_row]

    @cached_property
    def weighted_counts(self) -> Floats:
        """The multiplier of each row's log probability in the likelihood."""
        if (self.task_weights == 1).all():
            return self.counts
        return self.counts * self.task_weights[self.layout.task_of_row]

    @cached_property
    def exposure(self) -> Floats:
        """For each row, the weighted number of choices made in its task."""
        return self.layout.sum_by_task(self.weighted_counts)[self.layout.task_of_row]

    @property
    def inside_exposure(self) -> Floats:
        """`exposure`, with zero for the outside option."""
        return self.exposure * self.inside_mask if self.encoder_state.has_outside else self.exposure

    @cached_property
    def squared_differences(self) -> Floats:
        """Squared differences between the options of each task, of shape (coordinate, pair)."""
        arguments = (np.ones(1), self.inside_mask, self.layout.tiles)
        return np.array([compute_squared_distances(x[None], *arguments) for x in self.coordinates])

    @cached_property
    def squared_distances(self) -> Floats:
        """Squared distances between the options of each task, in `layout.pair_rows` order."""
        columns, units = self.centered_columns, self.encoder_state.attributes.column_units
        if self.encoder_state.similarity is not None:
            columns, units = self.similarity_columns, np.ones(len(self.similarity_columns))
        return compute_squared_distances(columns, units, self.inside_mask, self.layout.tiles)

    def compute_within_task_sd(self, columns: Floats, *, include_outside: bool = False) -> Floats:
        weights = self.exposure if include_outside else self.inside_exposure
        return compute_within_task_sd(columns, weights, self.layout)

    def compute_within_task_covariance(self, columns: Floats) -> Floats:
        weights = self.inside_exposure
        return compute_within_task_scatter(columns, weights, self.layout) / weights.sum()

    def compute_mean(self, columns: Floats) -> Floats:
        """Average each column over the inside options, weighted by exposure."""
        return columns @ self.inside_exposure / self.inside_exposure.sum()

    def split_into_blocks(self, columns: Floats) -> list[Floats]:
        """Split the first axis into views, to bound the memory of temporary copies."""
        block_count = 1 + len(columns) * self.layout.row_count // _MAX_BLOCK_CELLS
        return np.array_split(columns, max(min(len(columns), block_count), 1))

    def subsample_tasks(self, task_count: int) -> Self:
        """Select about `task_count` reweighted tasks, independently of order, labels and units.

        Large tasks are more informative and more expensive, so fewer of them are selected.
        """
        mean_size = self.layout.row_count / self.layout.task_count
        task_count = int(task_count * np.clip(_TYPICAL_TASK_SIZE / mean_size, 0.1, 1))
        if self.layout.task_count <= task_count:
            return self
        x, units = self.centered_columns, self.encoder_state.attributes.column_units
        squared_norms = self.layout.sum_by_task(np.einsum("ij,ij,i->j", x, x, units**-2.0))
        choice_counts = self.layout.sum_by_task(self.weighted_counts)
        tasks, weights = sample_systematically(squared_norms, choice_counts, task_count)
        sample = self.select_tasks(tasks)
        return replace(sample, task_weights=weights / sample.layout.sum_by_task(sample.counts))

    def select_tasks(self, tasks: Ints) -> Self:
        """Select the tasks at these ascending indices. The result has no `design_row_index`."""
        layout = TileLayout.from_sizes(self.layout.sizes[tasks])
        slots = np.concatenate([np.repeat(np.arange(n), width) for n, width, *_ in layout.tiles])
        rows = self.layout.get_row_index(tasks[layout.task_of_row], slots)
        return replace(
            self,
            layout=layout,
            centered_columns=self.centered_columns.take(rows, axis=1),
            similarity_columns=self.similarity_columns.take(rows, axis=1),
            extra_columns=self.extra_columns.take(rows, axis=1),
            raw_columns=self.raw_columns.take(rows, axis=1),
            inside_mask=self.inside_mask[rows],
            choosable_mask=self.choosable_mask[rows],
            option_index=self.option_index[rows],
            counts=self.counts[rows],
            task_weights=self.task_weights[tasks],
            group_index=self.group_index[tasks],
            chooser_index=self.chooser_index[tasks],
            trait_columns=self.trait_columns[:, tasks],
            design_row_index=rows[:0],
        )


def add_training_statistics(design: ChoiceDesign, transforms_features: bool) -> ChoiceDesign:
    """Fill in the distance statistics and the reference coding of `design.encoder_state`."""
    state, layout = design.encoder_state, design.layout
    units = state.attributes.column_units
    within = design.compute_within_task_covariance(design.centered_columns) / np.outer(units, units)
    is_reference = np.array(state.attributes.formula.is_reference, bool)
    is_trait, covariance = within.diagonal() < 1e-20, within
    # A trait cancels in a logit, but acts through the transform and against the outside option.
    if is_reference.any() and (transforms_features or state.has_outside):
        x = design.standardized_columns
        total = (x * design.exposure) @ x.T / design.exposure.sum()
        covariance = np.where(state.has_outside | np.outer(is_trait, is_trait), total, within)
    is_reported, loadings = compute_reference_coding(covariance, is_reference)
    if state.similarity is not None:
        within = design.compute_within_task_covariance(design.similarity_columns)
    size = design.compute_mean(layout.sum_by_task(design.inside_mask)[layout.task_of_row])
    state = replace(
        state,
        mean_squared_distance=float(2 * within.trace() * size / max(size - 1, 1e-9)) or 1.0,
        decile_squared_distance=_compute_decile(design.subsample_tasks(_DISTANCE_SAMPLE_TASKS)),
        is_trait=is_trait,
        is_reported=is_reported,
        loadings=loadings,
    )
    return replace(design, encoder_state=state)


def sample_systematically(keys: Floats, weights: Floats, size: int) -> tuple[Ints, Floats]:
    """Draw a systematic sample in `keys` order. Return its indices and their new weights."""
    order = np.argsort(keys.astype(np.float32), kind="stable")
    # An irrational offset keeps the sampling points off the boundaries between items.
    sample = order[resample_systematic(weights[order], size, 0.5**0.5)]
    indices, counts = np.unique(sample, return_counts=True)
    return indices, counts * weights.sum() / size


def _compute_decile(design: ChoiceDesign) -> float:
    """Return the first decile of the nonzero squared distances between inside options."""
    (later, earlier), distances = design.layout.pair_rows, design.squared_distances
    weights = design.inside_exposure[later] * design.inside_mask[earlier] * (distances > 1e-12)
    if not weights.any():
        return 1.0
    return float(np.quantile(distances, 0.1001, weights=weights, method="inverted_cdf"))


def _rank_options_within_tasks(data: ChoiceData) -> Ints:
    """Rank each row within its task by option, so that the rows of equal tasks align."""
    order = np.argsort(data.task_of_row * len(data.options) + data.option_of_row, kind="stable")
    ranks = np.empty(data.n_rows, dtype=np.int64)
    ranks[order] = np.arange(data.n_rows) - data.starts[data.task_of_row]
    return ranks


def _hash_columns(columns: list[np.ndarray]) -> np.ndarray:
    """Combine equally long columns into one 64-bit hash per row."""
    state = np.full(len(columns[0]), 0x2545F4914F6CDD1D, dtype=np.uint64)
    for column in [*columns, np.zeros(1, np.uint64)]:
        state += column.view(np.uint64) if column.itemsize == 8 else column
        state ^= state >> np.uint64(31)
        state *= np.uint64(0x9E3779B97F4A7C15)
        state ^= state >> np.uint64(29)
    return state
