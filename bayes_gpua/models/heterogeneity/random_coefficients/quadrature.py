"""Adaptive quasi-Monte Carlo integration over each individual's random coefficients (tastes)."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cache

import numpy as np
import scipy.special

from bayes_gpua.arrays import Floats, Tensor
from bayes_gpua.inference.parameters import ParameterValues
from bayes_gpua.inference.resampling import sample_sobol_normal
from bayes_gpua.kernels.adaptive_nodes import transform_nodes
from bayes_gpua.kernels.indexed_sums import apply_sparse_map
from bayes_gpua.kernels.softmax import log_mean_exp
from bayes_gpua.models.design.utility_terms import UtilityTerms
from bayes_gpua.models.heterogeneity.random_coefficients.conditional import (
    ConditionalLikelihood,
    IndividualChoices,
    IndividualModes,
)
from bayes_gpua.models.heterogeneity.random_coefficients.parameterization import TasteDeviations
from bayes_gpua.models.likelihood.unique_observations import UniqueObservations

_POSTERIOR_MEAN_CELLS = 50_000_000
_REFERENCE_NODE_COUNT = 512
_NODE_COUNTS = (48, 128)  # With the wide component's, 64 and 160, which fill the vector lanes.
# Times √n, it bounds the sd of n observations' total error, and the sum of their errors' variances,
# half of which biases the elpd. An elpd difference's standard error is typically 0.2 √n or more.
_MAX_ERROR = 0.1
_RESAMPLED_NODE_COUNT = 256

# The narrow and the wide component's standard nodes, and each individual's reflections of them.
type StandardNodes = tuple[Floats, Floats, Floats]


@dataclass(frozen=True, eq=False)
class QuadratureNodes:
    points: Floats  # Shape: (node, taste, individual).
    log_weights: Floats  # Shape: (node, individual).


@cache
def get_standard_nodes(node_count: int, size: int) -> Floats:
    """Return fixed Sobol points with sample mean 0 and covariance I. Shape: (node, taste)."""
    rng = np.random.default_rng(0)
    points = sample_sobol_normal(_round_up_to_power_of_two(node_count), size, rng)[:node_count]
    points -= points.mean(axis=0)
    if node_count <= 2 * size:
        return points / points.std(axis=0)
    return np.linalg.solve(np.linalg.cholesky(points.T @ points / node_count), points.T).T


def _round_up_to_power_of_two(count: int) -> int:
    return 1 << (count - 1).bit_length()


class TasteIntegrator(IndividualChoices):
    """Integrates the likelihood over the tastes. It holds no state between calls."""

    def __init__(
        self, terms: UtilityTerms, deviations: TasteDeviations, observations: UniqueObservations
    ) -> None:
        rows, design = observations.chosen_row_index, terms.design
        counts = np.bincount(rows, observations.row_multipliers, design.layout.row_count)
        super().__init__(terms, deviations, counts)
        self.observations = observations
        self.individual_of_observation = np.zeros(len(observations.multiplicities), dtype=np.int64)
        choosers = design.chooser_index_by_row[rows]
        self.individual_of_observation[observations.observation_index] = choosers

    def compute_log_likelihood(self, values: ParameterValues, nodes: QuadratureNodes) -> Tensor:
        """Compute each observation's unweighted marginal log-likelihood, possibly as a graph."""
        log_probabilities = self.compute_log_probabilities(values, nodes.points)
        conditional = self.observations.sum_by_observation(log_probabilities)
        count = len(self.individual_of_observation)
        entries = (self.individual_of_observation, np.arange(count), np.ones(count))
        return log_mean_exp(conditional + apply_sparse_map(nodes.log_weights, *entries, count))

    def integrate_adaptively(
        self, likelihood: ConditionalLikelihood, modes: IndividualModes, standard: StandardNodes
    ) -> Floats:
        """Compute the same over adaptive nodes, where each individual has one observation."""
        batches = self._iterate_weighted_nodes(likelihood, modes, standard)
        totals = np.concatenate([log_mean_exp(log_weights.T) for *_, log_weights in batches])
        return totals[self.individual_of_observation]

    def select_nodes(
        self, draws: Iterable[ParameterValues], start: IndividualModes
    ) -> tuple[StandardNodes, Floats]:
        """Select fixed nodes, and estimate each observation's log-likelihood less their result.

        These offsets remove the mean error over `draws`, so few nodes suffice if their error
        varies little. Independently scrambled nodes estimate the likelihood, but not its log,
        without bias. So the ratios are averaged before the log is taken.
        """
        rng, results = np.random.default_rng(0), []
        candidates = [self.build_standard_nodes(count) for count in _NODE_COUNTS]
        for likelihood in map(self.bind_values, draws):
            modes = likelihood.find_modes(start)
            reference = self.build_standard_nodes(_REFERENCE_NODE_COUNT, rng, is_scrambled=True)
            node_sets = reference, *candidates
            results.append([self.integrate_adaptively(likelihood, modes, x) for x in node_sets])
        accurate, few, many = np.swapaxes(results, 0, 1)
        error = max((few - many).var(axis=0).sum(), (few - many).sum(axis=1).std())
        index = 0 if len(few) > 1 and error < _MAX_ERROR * np.sqrt(few.shape[1]) else 1
        return candidates[index], log_mean_exp(accurate - (few, many)[index])

    def select_node_count(self, cell_count: int, *, min_count: int, max_count: int) -> int:
        """Return the power of two for which nodes × rows is about `cell_count`."""
        exponent = int(np.log2(1 + cell_count / self.layout.row_count))
        return int(np.clip(2**exponent, min_count, max_count))

    def build_prior_nodes(self, node_count: int) -> QuadratureNodes:
        standard, _, signs = self.build_standard_nodes(node_count)
        points = np.ascontiguousarray(standard.T[..., None] * signs[:, 0].T)
        return QuadratureNodes(points, np.zeros((node_count, len(signs))))

    def build_standard_nodes(
        self,
        node_count: int,
        rng: np.random.Generator | None = None,
        *,
        is_shared: bool = False,
        is_scrambled: bool = False,
    ) -> StandardNodes:
        """Build standard normal nodes. Random signs decorrelate the errors of individuals.

        A posterior's tail can be as long as the prior's, so a wider component adds a quarter more.
        """
        size, nodes, signs = self.deviations.taste_count, [], []
        for count in (node_count, _round_up_to_power_of_two(node_count) // 4):
            source, shape = rng or np.random.default_rng(0), (size, self.deviations.chooser_count)
            signs.append(source.choice([1.0] if is_shared else [-1.0, 1.0], shape))
            if is_scrambled:
                nodes.append(sample_sobol_normal(count, size, source).T.copy())
            else:
                nodes.append(get_standard_nodes(count, size).T.copy())
        return nodes[0], nodes[1], np.transpose(signs, (2, 0, 1)).astype(float, "C")

    def build_adaptive_nodes(
        self,
        modes: IndividualModes,
        node_count: int,
        rng: np.random.Generator | None = None,
        **options: bool,
    ) -> QuadratureNodes:
        """Build importance sampling nodes around each individual's mode, as transposed views.

        `options` are those of `build_standard_nodes`.
        """
        standard = self.build_standard_nodes(node_count, rng, **options)
        points, log_weights = transform_nodes(modes.tastes.T.copy(), modes.precision, *standard)
        return QuadratureNodes(points.T.astype(float), log_weights.T)

    def sample_tastes(
        self, values: ParameterValues, modes: IndividualModes, count: int, rng: np.random.Generator
    ) -> Floats:
        """Resample the nodes by each individual's likelihood. Shape: (draw, individual, taste)."""
        likelihood, standard = (
            self.bind_values(values),
            self.build_standard_nodes(_RESAMPLED_NODE_COUNT),
        )
        draws: np.ndarray = np.empty((count, *modes.tastes.T.shape), dtype=np.float32)
        for first, points, log_weights in self._iterate_weighted_nodes(likelihood, modes, standard):
            for index, weights in enumerate(scipy.special.softmax(log_weights, axis=1)):
                draws[:, first + index] = rng.choice(points[index].T, count, p=weights)
        return draws

    def iterate_posterior_nodes(self, values: ParameterValues) -> Iterator[tuple[Floats, Floats]]:
        """Yield batches of nodes and normalized weights. Equal data give equal results."""
        node_count = self.select_node_count(_POSTERIOR_MEAN_CELLS, min_count=256, max_count=4096)
        likelihood = self.bind_values(values)
        nodes = self.build_adaptive_nodes(likelihood.find_modes(None), node_count, is_shared=True)
        log_weights = nodes.log_weights + likelihood.evaluate(nodes.points.T).T
        weights, count = scipy.special.softmax(log_weights, axis=0), node_count // 64
        yield from zip(np.split(nodes.points, count), np.split(weights, count), strict=True)

    def find_modes(self, values: ParameterValues, start: IndividualModes | None) -> IndividualModes:
        return self.bind_values(values).find_modes(start)

    def _iterate_weighted_nodes(
        self, likelihood: ConditionalLikelihood, modes: IndividualModes, standard: StandardNodes
    ) -> Iterator[tuple[int, Floats, Floats]]:
        """Yield each batch's first individual, its points, and their log posterior weights."""
        (narrow, wide, signs), centers = standard, modes.tastes.T.copy()
        for batch in likelihood.split_individuals(narrow.shape[1]):
            arguments = centers[batch], modes.precision[batch], narrow, wide, signs[batch]
            points, log_weights = transform_nodes(*arguments)
            yield batch.start, points, log_weights + likelihood.evaluate(points, batch.start)
