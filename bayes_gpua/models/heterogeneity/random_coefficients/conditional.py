"""Each individual's likelihood as a function of their tastes, given the shared parameters.

*Tastes* are an individual's deviations from the population mean, standardized to a N(0, I) prior.
A utility that is affine in them has fused kernels. Any other is evaluated through its terms.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from bayes_gpua.arrays import Floats, Ints, Tensor
from bayes_gpua.inference.parameters import ParameterValues
from bayes_gpua.kernels import person_logit
from bayes_gpua.kernels.finite_differences import estimate_batched_jacobian
from bayes_gpua.kernels.indexed_sums import apply_sparse_map, sum_products_by_person
from bayes_gpua.kernels.kernel import get_array_namespace
from bayes_gpua.kernels.mixed_logit import average_probabilities
from bayes_gpua.kernels.softmax import log_softmax, softmax
from bayes_gpua.models.design.logit_expansion import center_gradients
from bayes_gpua.models.design.utility_terms import UtilityTerms
from bayes_gpua.models.heterogeneity.random_coefficients.parameterization import TasteDeviations

_MAX_ITERATIONS = 20
_STEP_LENGTHS = np.array([1, 0.4, 0.1, 0])
_MAX_TRUST_RADIUS = 3.0  # In population standard deviations.
_TOLERANCE = 0.1  # On a step's squared length, in the individual's posterior standard deviations.
_MIN_BATCH_SIZE = 4
_CACHE_CELLS = 64_000
_MAX_BATCH_CELLS = 250_000  # Larger temporary arrays cost more in page faults than in arithmetic.

type ConditionalLikelihood = AffineLikelihood | GeneralLikelihood


@dataclass(frozen=True, eq=False)
class IndividualModes:
    """The normal approximation to each individual's tastes, given the shared parameters."""

    tastes: Floats  # The modes. Shape: (taste, individual).
    precision: Floats  # Shape: (individual, taste, taste).

    @cached_property
    def factors(self) -> Floats:
        """Upper triangular square roots of the covariances."""
        return np.linalg.inv(np.linalg.cholesky(self.precision)).mT


class IndividualChoices:
    """A model's terms, with `counts`: how often each design row enters its chooser's likelihood."""

    def __init__(self, terms: UtilityTerms, deviations: TasteDeviations, counts: Floats) -> None:
        self.terms, self.deviations, self.counts = terms, deviations, counts
        self.design, self.layout = terms.design, terms.design.layout
        self.is_affine = terms.model.is_linear and deviations.is_linear
        has_context = any(term.is_context or term.is_transformed for term in terms.by_name.values())
        self._has_context_nest = terms.has_outside_nest and has_context

    @cached_property
    def exposure(self) -> Floats:
        return self.layout.sum_by_task(self.counts)[self.layout.task_of_row]

    def bind_values(self, values: ParameterValues) -> ConditionalLikelihood:
        return (AffineLikelihood if self.is_affine else GeneralLikelihood)(self, values)

    def get_tastes(self, modes: IndividualModes | None) -> Floats:
        """Return the tastes of `modes`, or the prior mean if there are none."""
        shape = self.deviations.taste_count, self.deviations.chooser_count
        return np.zeros(shape) if modes is None else modes.tastes

    def compute_utility(self, values: ParameterValues, tastes: Tensor) -> Tensor:
        return self.terms.compute_utility(self.deviations.add_deviations(values, tastes))

    def compute_log_probabilities(self, values: ParameterValues, tastes: Tensor) -> Tensor:
        return log_softmax(self.compute_utility(values, tastes), self.layout)

    def compute_affine_parts(self, values: ParameterValues) -> tuple[Tensor, Tensor]:
        """Return the utilities at each unit vector of tastes and at 0, and the nest's scale.

        Under a nest with context, the utilities of the inclusive value follow on the row axis.
        """
        values = self._add_unit_deviations(values)
        return self._evaluate_parts(self.terms, values), self._get_nest_scale(values)

    def compute_person_design(self, values: ParameterValues) -> tuple[np.ndarray, float]:
        """Compute the same for the kernels, as `person_logit.gather_design` returns it."""
        values = self._add_unit_deviations(values)
        design = np.empty((len(self.person_rows[1]), self.affine_shape[0]), np.float32)
        for terms, source_rows, target_rows in self._row_blocks:
            parts = self._evaluate_parts(terms, values)
            design[target_rows] = person_logit.gather_design(parts, source_rows)
        return design, float(self._get_nest_scale(values))

    def average_affine_probabilities(self, values: ParameterValues, nodes: Floats) -> Floats:
        """Average each row's probability over `nodes`, of shape (taste, node)."""
        parts, nest_scale = self.compute_affine_parts(values)
        arguments = np.ascontiguousarray(parts), float(nest_scale), np.ascontiguousarray(nodes)
        return average_probabilities(*arguments, self._nest_masks, self.layout.tiles)

    @cached_property
    def _nest_masks(self) -> Floats:
        is_outside = (self.design.inside_mask == 0) & self.terms.has_outside_nest
        return np.array([~is_outside, is_outside]) * self.design.choosable_mask

    @property
    def affine_shape(self) -> tuple[int, int]:
        return self.deviations.taste_count + 1, self.layout.row_count * (1 + self._has_context_nest)

    @cached_property
    def _row_blocks(self) -> list[tuple[UtilityTerms, Ints, Ints]]:
        """Terms on blocks that fit in the CPU cache, and their source and target row indices."""
        row_count, blocks = self.layout.row_count, []
        part_index, row_index = np.divmod(self.person_rows[1], row_count)
        order = np.argsort(row_index, kind="stable")
        sorted_rows = row_index[order]
        for rows, terms in self.terms.split_tasks(_CACHE_CELLS // self.affine_shape[0]):
            start, stop, _ = rows.indices(row_count)
            targets = np.sort(order[slice(*np.searchsorted(sorted_rows, [start, stop]))])
            sources = row_index[targets] - start + part_index[targets] * (stop - start)
            blocks.append((terms, sources, targets))
        return blocks

    def _add_unit_deviations(self, values: ParameterValues) -> ParameterValues:
        size = self.deviations.taste_count
        values = self.deviations.add_deviations(values, np.eye(size + 1, size)[..., None])
        return values | {"is_one_chooser": not self.deviations.trait_names}

    def _get_nest_scale(self, values: ParameterValues) -> Tensor:
        return values["nest_scale"][0, 0] if self.terms.has_outside_nest else np.ones(())

    def _evaluate_parts(self, terms: UtilityTerms, values: ParameterValues) -> Tensor:
        if not terms.has_outside_nest:
            return terms.compute_unmasked_utility(values)
        values, mask = terms.center_outside_constant(values), terms.design.inside_mask
        utility = terms.model.compute_utility(terms, values, terms.design)
        parts = utility * mask + terms.evaluate_term("outside", values)
        if not self._has_context_nest:
            return parts
        xp, inclusive = get_array_namespace(parts), terms.compute_inclusive_utility(utility, values)
        return xp.concatenate([parts, xp.broadcast_to(inclusive, parts.shape)], axis=1)

    @cached_property
    def person_rows(self) -> tuple[person_logit.PersonRows, Ints]:
        """The kernels' groups, and each of their rows' index in `compute_affine_parts`."""
        design, layout, task = self.design, self.layout, self.layout.task_of_row
        is_offered = (design.choosable_mask > 0) & (self.exposure > 0)
        is_outside = is_offered & (design.inside_mask == 0) & self.terms.has_outside_nest
        is_inside = is_offered & ~is_outside
        # A task's groups are of these kinds, in order: a plain softmax, a nest, its outside option.
        is_nested = (layout.sum_by_task(is_outside) * layout.sum_by_task(is_inside) > 0)[task]
        inside_counts = layout.sum_by_task(self.counts * is_inside)
        is_separate = self._has_context_nest
        is_plain = is_inside & (inside_counts > 0)[task] & (is_separate | ~is_nested)
        kind, rows = np.nonzero([is_plain, is_inside & is_nested, is_outside & is_nested])
        order = np.lexsort([kind, task[rows], design.chooser_index_by_row[rows]])
        kind, rows = kind[order], rows[order]
        starts = np.flatnonzero(np.diff(3 * task[rows] + kind, prepend=-1))
        counts = self.counts[rows] * (kind < 2 - is_separate)
        tasks = task[rows[starts]]
        by_level = np.column_stack([inside_counts, layout.sum_by_task(self.counts * is_outside)])
        persons = np.arange(self.deviations.chooser_count + 1)
        groups = person_logit.PersonRows(
            group_starts=np.append(starts, len(rows)),
            person_starts=np.searchsorted(design.chooser_index[tasks], persons),
            counts=counts,
            totals=np.add.reduceat(counts, starts),
            nest_counts=by_level[tasks] * (kind[starts, None] == 1),
        )
        return groups, rows + layout.row_count * is_separate * (kind == 1)


class AffineLikelihood:
    """Evaluates one individual at a time. `points` have the shape (individual, taste, node)."""

    def __init__(self, choices: IndividualChoices, values: ParameterValues) -> None:
        (self._rows, self._source_rows), self.choices = choices.person_rows, choices
        self._design, self._nest_scale = choices.compute_person_design(values)

    def split_individuals(self, node_count: int) -> list[slice]:
        """Split the individuals into batches whose nodes fit in the CPU cache."""
        deviations = self.choices.deviations
        size = 1 + _CACHE_CELLS // (node_count * deviations.taste_count)
        return [slice(x, x + size) for x in range(0, deviations.chooser_count, size)]

    def evaluate(self, points: Floats, first: int = 0) -> Floats:
        """Compute log-likelihoods of shape (individual, node), from individual `first` on."""
        starts = self._rows.person_starts[first : first + len(points) + 1]
        rows = self._rows._replace(person_starts=starts)
        return person_logit.evaluate_nodes(self._design, self._nest_scale, rows, _to_single(points))

    def differentiate(
        self, points: Floats, log_weights: Floats, weights: Floats
    ) -> tuple[Floats, float, Floats, Floats]:
        """Differentiate the total in both affine parts, in `points` and in `log_weights`."""
        d_utilities = np.zeros(self.choices.affine_shape)
        arguments = _to_single(points), log_weights, weights, self._source_rows, d_utilities
        bound = self._design, self._nest_scale, self._rows
        d_scale, d_points, d_log_weights = person_logit.differentiate_nodes(*bound, *arguments)
        return d_utilities, d_scale, d_points, d_log_weights

    def find_modes(self, start: IndividualModes | None) -> IndividualModes:
        bound, tastes = (self._design, self._nest_scale, self._rows), self.choices.get_tastes(start)
        tastes, precision = person_logit.find_person_modes(*bound, tastes.T.copy())
        return IndividualModes(tastes.T, precision)


def split_nodes(nodes: Floats, row_count: int) -> list[Floats]:
    """Split the first axis into batches, to bound the size of their utilities."""
    size = max(_MAX_BATCH_CELLS // row_count, _MIN_BATCH_SIZE)
    return np.split(nodes, range(size, len(nodes), size))


def _to_single(points: Floats) -> np.ndarray:
    return np.ascontiguousarray(points, np.float32)


class GeneralLikelihood:
    """Evaluates all individuals at once, a few nodes at a time."""

    def __init__(self, choices: IndividualChoices, values: ParameterValues) -> None:
        self.choices, self._values = choices, values

    def split_individuals(self, node_count: int) -> list[slice]:
        return [slice(0, None)]

    def evaluate(self, points: Floats, first: int = 0) -> Floats:
        choices, results = self.choices, []
        for batch in split_nodes(points.T, choices.layout.row_count):
            log_probabilities = choices.compute_log_probabilities(
                self._values, batch.astype(float, "C")
            )
            results.append(self._sum_over_choices(log_probabilities))
        return np.concatenate(results).T

    def find_modes(self, start: IndividualModes | None) -> IndividualModes:
        """Run Newton's method for all individuals at once."""
        choices, tastes = self.choices, self.choices.get_tastes(start)
        layout, choosers = choices.layout, choices.design.chooser_index
        radius = np.full(tastes.shape[1], _MAX_TRUST_RADIUS)
        for _ in range(_MAX_ITERATIONS):
            utility, jacobian = estimate_batched_jacobian(
                lambda x: choices.compute_utility(self._values, x), tastes
            )
            probabilities = softmax(utility[None], layout)[0]
            gradients = center_gradients(jacobian, probabilities, layout)
            score = self._sum_over_choices(gradients) - tastes
            weighted = gradients * (choices.exposure * probabilities)
            information = sum_products_by_person(gradients, weighted, choosers, layout)
            precision = information.T + np.eye(len(tastes))
            step = np.linalg.solve(precision, score.T[..., None])[..., 0].T
            if (score * step).sum(axis=0).max() < _TOLERANCE:
                break
            # Near-certain choices have no curvature, so a full step could be arbitrarily long.
            step *= np.minimum(1, radius / (np.linalg.norm(step, axis=0) + 1e-300))
            trials = tastes + _STEP_LENGTHS[:, None, None] * step
            log_likelihoods = np.nan_to_num(self.evaluate(trials.T).T, nan=-np.inf)
            best = (log_likelihoods - 0.5 * (trials**2).sum(axis=1)).argmax(axis=0)
            tastes = np.take_along_axis(trials, best[None, None], axis=0)[0]
            length = np.maximum(_STEP_LENGTHS[best], 0.01) * np.linalg.norm(step, axis=0)
            expanded_radius = np.minimum(2 * radius, _MAX_TRUST_RADIUS)
            radius = np.where(best == 0, expanded_radius, 2 * length + 1e-6)
        return IndividualModes(tastes, np.ascontiguousarray(precision))

    def _sum_over_choices(self, values: Floats) -> Floats:
        """Map (batch, row) to (batch, individual)."""
        choices, rows = self.choices, np.flatnonzero(self.choices.counts)
        entries = rows, choices.design.chooser_index_by_row[rows], choices.counts[rows]
        return apply_sparse_map(values, *entries, choices.deviations.chooser_count)
