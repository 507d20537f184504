"""Convert a model's utility terms to the design that the panel kernel reads."""

from dataclasses import dataclass, replace

import numpy as np
import scipy.linalg

from bayes_gpua.arrays import Floats, Ints, compute_offsets
from bayes_gpua.inference.parameters import ParameterSpace, ParameterValues
from bayes_gpua.kernels.panel_logit import (
    DIRECT,
    INCLUSIVE,
    LANE_COUNT,
    TRANSFORMED,
    LinearPredictor,
    PanelDesign,
)
from bayes_gpua.kernels.shrinkage import OUTSIDE_DISTANCE
from bayes_gpua.kernels.softmax import MASKED_UTILITY
from bayes_gpua.models.design.choice_design import ChoiceDesign
from bayes_gpua.models.design.term import Term
from bayes_gpua.models.design.utility_terms import UtilityTerms
from bayes_gpua.models.heterogeneity.random_coefficients.parameterization import TasteDeviations

_POOLED_TASK_COUNT = 8  # For each lane of a block.
_RANK_TOLERANCE = 1e-11  # On a residual variance, relative to that of the column.


@dataclass(frozen=True, eq=False)
class PanelLayout:
    """The assignment of a design's rows to cells: see `kernels/panel_logit.py`.

    Attributes:
        blocks: See `PanelDesign`.
        lane_of_person: Each person's index on the kernel's person axis.
        lane_of_row: Each design row's index on that axis.
        cell_of_row: Each design row's cell.
        first_row: For each design row, the row that is the first option of its task.
    """

    blocks: Ints
    lane_of_person: Ints
    lane_of_row: Ints
    cell_of_row: Ints
    first_row: Ints

    @classmethod
    def from_design(cls, design: ChoiceDesign, has_nest: bool, has_persons: bool) -> PanelLayout:
        """Without `has_persons`, consecutive tasks are dealt to the lanes in turn."""
        layout, task = design.layout, design.layout.task_of_row
        block, lane = np.divmod(np.arange(layout.task_count), LANE_COUNT * _POOLED_TASK_COUNT)
        person = design.chooser_index if has_persons else block * LANE_COUNT + lane % LANE_COUNT
        is_last = has_nest & (design.inside_mask == 0)
        sizes = layout.sum_by_task(1.0 - is_last).astype(np.int64).clip(1) + has_nest
        task_counts, max_sizes = np.bincount(person), np.zeros(person.max() + 1, np.int64)
        np.maximum.at(max_sizes, person, sizes)
        # Persons with similar data share a block, which minimizes the padding.
        order = np.lexsort([max_sizes, task_counts] if has_persons else [np.arange(len(max_sizes))])
        lane, starts = np.argsort(order), np.arange(0, len(order), LANE_COUNT)
        size, task_count = (np.maximum.reduceat(x[order], starts) for x in (max_sizes, task_counts))
        width = task_count * LANE_COUNT
        first_cell = compute_offsets(size * width)[:-1]
        first_pair = compute_offsets(size * (size - 1) // 2 * width)[:-1]

        block = (lane[person] // LANE_COUNT)[task]
        column = (_rank_within(person) * LANE_COUNT + lane[person] % LANE_COUNT)[task]
        rank = _rank_within(task, 1 - design.choosable_mask + 2 * is_last)
        slot = np.where(is_last, size[block] - 1, rank)
        first_row = np.flatnonzero(rank == 0)[np.argsort(task[rank == 0])][task]
        cell = first_cell[block] + slot * width[block] + column
        blocks = np.column_stack([size, task_count, first_cell, first_pair])
        return cls(blocks, lane, lane[person][task], cell, first_row)

    @property
    def cell_count(self) -> int:
        return int(self.blocks[:, 0] @ self.blocks[:, 1]) * LANE_COUNT

    def scatter_rows(self, values: Floats) -> Floats:
        """Move `values` from rows to cells, with zeros in the padding."""
        return np.bincount(self.cell_of_row, values, self.cell_count).astype(float, copy=False)

    def scatter_distances(self, design: ChoiceDesign) -> Floats:
        """Move the squared distances to pairs of cells. Padding is infinitely far from all."""
        size, task_count, first_cell, first_pair = self.blocks.T
        width, cells = task_count * LANE_COUNT, self.cell_of_row[np.array(design.layout.pair_rows)]
        block = np.searchsorted(first_cell, cells[0], side="right") - 1
        (low, high), (column, _) = np.divmod(
            np.sort(cells, axis=0) - first_cell[block], width[block]
        )
        distances = np.full(size * (size - 1) // 2 @ width, OUTSIDE_DISTANCE)
        pairs = first_pair[block] + (high * (high - 1) // 2 + low) * width[block] + column
        distances[pairs] = design.squared_distances
        return distances

    def pack_columns(self, columns: list[Floats]) -> np.ndarray:
        """Arrange columns as `LinearPredictor.columns`."""
        shape = (self.cell_count // LANE_COUNT, len(columns), LANE_COUNT)
        # A vector load that straddles two cache lines costs twice as much.
        buffer = np.zeros(np.prod(shape) + LANE_COUNT, np.float32)
        packed = buffer[-buffer.ctypes.data // 4 % LANE_COUNT :][: np.prod(shape)].reshape(shape)
        for index, column in enumerate(columns):
            packed[:, index] = self.scatter_rows(column).reshape(-1, LANE_COUNT)
        return packed


def _rank_within(groups: Ints, *keys: Floats) -> Ints:
    order = np.lexsort([*keys, groups])
    return np.argsort(order) - compute_offsets(np.bincount(groups))[groups]


class PanelUtility:
    """A utility as three linear predictors, in each person's coefficients and the shared ones.

    The *coefficients* are those of `space` after the column scales and links. An affine map of
    them is a matrix whose last row is the constant. A column that the person columns span is
    moved to the tastes' means, where the centered step can update it.

    Attributes:
        nest_map: The affine map to the scale of the nest of inside options, if there is one.
        means: The affine map to each taste's mean, or its median if it is lognormal.
        is_absorbed: Whether each coefficient acts through `means` alone.
        identified: See `Population`.
    """

    def __init__(
        self,
        terms: UtilityTerms,
        deviations: TasteDeviations,
        space: ParameterSpace,
        layout: PanelLayout,
    ) -> None:
        self.terms, self.deviations, self.layout = terms, deviations, layout
        blocks = [replace(x, link=None, column_scale=1.0, is_log=None) for x in space.blocks]
        self._linked_space, size = ParameterSpace((), blocks), space.coefficient_count
        values = self.compute_values(np.eye(size + 1, size))
        centered = _subtract_constant(terms.center_outside_constant(values))
        self.nest_map = centered.get("nest_scale", np.zeros((size + 1, 1)))[:, 0]
        selectors = deviations.median_selectors
        self.is_lognormal = np.concatenate(
            [np.zeros(0, bool), *(x.any(axis=0) for x in selectors.values())]
        )
        means = [centered[name] @ x for name, x in selectors.items()]
        self.means = np.hstack([np.zeros((size + 1, 0)), *means])

        self.person_columns, self.shared_columns = [], []
        for kind, members in enumerate(self._list_members()):
            person = np.zeros(
                (deviations.taste_count, terms.design.layout.row_count * bool(members))
            )
            shared = np.zeros((size + 1, person.shape[1]))
            for term in members:
                rows = np.flatnonzero(centered[term.name].any(axis=1))
                shared[rows] += centered[term.name][rows] @ term.columns
                if term.person_columns:
                    person[deviations.slices[term.name]] = term.person_columns.columns
            for columns in (person, shared) if kind == DIRECT and members else ():
                columns -= columns[:, self.layout.first_row]
            self.person_columns.append(person)
            self.shared_columns.append(shared)
        self.identified, self.is_absorbed = np.zeros((0, 0)), np.zeros(size, bool)
        if deviations.taste_count:
            self._absorb_means()

    def compute_values(self, coefficients: Floats) -> ParameterValues:
        """Return each block by name, for `coefficients` of shape (batch, coefficient)."""
        return self._linked_space.compute_values({}, coefficients)

    def _list_members(self) -> list[list[Term]]:
        """List the terms of each linear predictor."""
        terms = self.terms
        direct, transformed = terms.constant_terms, terms.hyperparameter_dependent_terms
        inclusive = terms.context_free_terms if terms.has_outside_nest else []
        return [
            [x for x in direct if not (inclusive and x.name.startswith("outside"))],
            transformed,
            inclusive,
        ]

    def _absorb_means(self) -> None:
        pairs = list(zip(self.person_columns, self.shared_columns, strict=True))
        gram = np.sum([person @ person.T for person, _ in pairs], axis=0)
        for person, shared in pairs:  # A lognormal taste includes its median.
            shared -= self.means @ person
        totals = sum(np.einsum("ij,ij->i", shared, shared) for _, shared in pairs)
        totals += self.means**2 @ gram.diagonal()
        cross = np.sum([shared @ person.T for person, shared in pairs], axis=0)
        # Pivoting selects normal tastes that span all of them, whatever their units. The
        # padding keeps the matrix from being empty.
        norms, normal = np.sqrt(gram.diagonal() + 1e-300), np.flatnonzero(~self.is_lognormal)
        scaled = (gram / np.outer(norms, norms))[np.ix_(normal, normal)]
        _, pivots, rank, _ = scipy.linalg.lapack.dpstrf(np.pad(scaled, (0, 1)), tol=_RANK_TOLERANCE)
        basis = np.sort(normal[pivots[:rank] - 1])
        inverse = np.linalg.inv(gram[np.ix_(basis, basis)])
        loadings = inverse @ gram[basis] * ~self.is_lognormal
        loadings[np.abs(loadings) * norms[basis, None] < 1e-8 * norms] = 0
        self.identified = np.vstack([loadings, np.eye(len(gram))[self.is_lognormal]])
        means = cross[:, basis] @ inverse
        residuals = (shared - means @ person[basis] for person, shared in pairs)
        is_absorbed = (
            sum(np.einsum("ij,ij->i", x, x) for x in residuals) <= _RANK_TOLERANCE * totals
        )
        self.is_absorbed = is_absorbed[:-1]
        self.means[:-1, basis] += means[:-1] * self.is_absorbed[:, None]

    def build_design(self) -> tuple[PanelDesign, Floats]:
        """Return the kernel's design and its offsets."""
        design, layout, predictors = self.terms.design, self.layout, []
        offsets = np.zeros((3, layout.cell_count))
        is_used = np.array([x.shape[1] > 0 for x in self.shared_columns])
        for kind, (person, shared) in enumerate(
            zip(self.person_columns, self.shared_columns, strict=True)
        ):
            tastes = np.flatnonzero(person.any(axis=1))
            coefficients = np.flatnonzero(shared[:-1].any(axis=1) & ~self.is_absorbed)
            columns = layout.pack_columns(
                [*(person[i] for i in tastes), *(shared[i] for i in coefficients)]
            )
            predictors.append(LinearPredictor(columns, tastes, coefficients))
            offsets[kind, layout.cell_of_row[: shared.shape[1]]] = shared[-1]
        offsets[[DIRECT, INCLUSIVE]] += MASKED_UTILITY * (
            1 - layout.scatter_rows(design.choosable_mask)
        )
        distances = layout.scatter_distances(design) if is_used[TRANSFORMED] else np.empty(0)
        is_used[DIRECT] = True
        counts = layout.scatter_rows(design.weighted_counts)
        return PanelDesign(layout.blocks, counts, distances, tuple(predictors), is_used), offsets


def _subtract_constant(values: ParameterValues) -> ParameterValues:
    """Convert values at the unit vectors and then at zero to affine maps."""
    return {name: np.vstack([x[:-1] - x[-1], x[-1]]) for name, x in values.items()}
