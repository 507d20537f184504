"""The predictor and posterior of random utility ranking models: Plackett-Luce and Thurstone.

A sparse linear map takes the parameters to the kernel's inputs, such as one utility for each row.
The kernel returns each ranking's log probability, and the gradient in the inputs.
"""

from abc import abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from operator import itemgetter
from typing import Self

import numpy as np
from scipy.sparse import csr_array

from bayes_gpua.arrays import Floats, Ints, Tensor, concatenate_ranges
from bayes_gpua.inference.diagnostics import Note
from bayes_gpua.inference.distributions.link import compute_link_curvature, get_prior_links
from bayes_gpua.inference.newton import QuadraticExpansion
from bayes_gpua.inference.parameters import ParameterValues
from bayes_gpua.kernels.finite_differences import estimate_derivative
from bayes_gpua.kernels.indexed_sums import apply_sparse_map
from bayes_gpua.kernels.kernel import Kernel, Tensors, get_array_namespace
from bayes_gpua.models.likelihood.ranking.connectivity import check_connectivity
from bayes_gpua.models.likelihood.ranking.predictor import (
    RankingPosterior,
    UniqueRankingPredictor,
    require_observed_rankings,
)
from bayes_gpua.results.protocols import Draw


@dataclass(frozen=True, eq=False)
class SparseLinearMap:
    """The map `inputs[target] += weight * parameters[source]`.

    Input i affects only the ranking `ranking_of_input[i]`.
    """

    source: Ints
    target: Ints
    weight: Floats
    ranking_of_input: Ints
    parameter_count: int

    @classmethod
    def from_indices(cls, source: Ints, ranking: Ints, parameter_count: int) -> Self:
        return cls(source, np.arange(len(source)), np.ones(len(source)), ranking, parameter_count)

    @classmethod
    def from_design_matrix(cls, columns: Floats, ranking: Ints) -> Self:
        source, target = np.nonzero(columns)
        return cls(source, target, columns[source, target], ranking, len(columns))

    def concatenate_map(self, other: SparseLinearMap) -> SparseLinearMap:
        """Return the block-diagonal map whose parameters and inputs are followed by `other`'s."""
        return SparseLinearMap(
            np.append(self.source, other.source + self.parameter_count),
            np.append(self.target, other.target + len(self.ranking_of_input)),
            np.append(self.weight, other.weight),
            np.append(self.ranking_of_input, other.ranking_of_input),
            self.parameter_count + other.parameter_count,
        )

    def __call__(self, parameters: Tensor) -> Tensor:
        length = len(self.ranking_of_input)
        return apply_sparse_map(parameters[None], self.source, self.target, self.weight, length)[0]

    def apply_transpose(self, gradient: Floats) -> Floats:
        length = self.parameter_count
        return apply_sparse_map(gradient[None], self.target, self.source, self.weight, length)[0]

    @cached_property
    def matrix(self) -> csr_array:
        shape = (len(self.ranking_of_input), self.parameter_count)
        return csr_array((self.weight, (self.target, self.source)), shape=shape)


class RandomUtilityPredictor(UniqueRankingPredictor):
    """A subclass selects the parameters, and sets the attributes below."""

    input_map: SparseLinearMap
    kernel: Kernel
    kernel_data: Tensors  # The arguments that follow the inputs and `ranking_of_input`.
    is_concave = True  # Of the log-likelihood in the parameters.

    @abstractmethod
    def select_parameters(self, values: Draw) -> list[Tensor]:
        """Return the arrays whose concatenation `input_map` reads."""

    def run_kernel(self, inputs: Tensor) -> Tensors:
        """Compute each unique ranking's log probability, and the gradient in `inputs`."""
        return self.kernel(inputs, self.input_map.ranking_of_input, *self.kernel_data)

    def compute_inputs(self, values: Draw) -> Tensor:
        parameters = [array.ravel() for array in self.select_parameters(values)]
        return self.input_map(get_array_namespace(*parameters).concatenate(parameters))

    def evaluate_unique(self, values: Draw) -> Tensor:
        return self.run_kernel(self.compute_inputs(values))[0]

    def compute_information(self, parameters: Floats, gradient: Floats) -> Floats:
        """Estimate the negative Hessian in `parameters` from differences of the kernel's gradient.

        Rankings share no input, so one evaluation perturbs the k-th input of every ranking.
        """
        ranking, matrix = self.input_map.ranking_of_input, self.input_map.matrix
        inputs, sizes = self.input_map(parameters), np.bincount(ranking)
        by_ranking, starts = np.argsort(ranking, kind="stable"), np.cumsum(sizes) - sizes
        hessian = np.zeros((len(parameters), len(parameters)))
        for k in range(sizes.max()):
            perturbed, step = by_ranking[starts + np.minimum(k, sizes - 1)], np.zeros(len(inputs))
            step[perturbed[sizes > k]] = 1
            row = estimate_derivative(lambda x: self.run_kernel(x)[1], inputs, step, value=gradient)
            hessian += (matrix[perturbed].T @ self.compute_scores(row * self.counts)).toarray()
        return -(hessian + hessian.T) / 2

    def compute_scores(self, gradient: Floats) -> csr_array:
        """Map a gradient in the inputs to the parameters. Shape: (unique ranking, parameter)."""
        input_map = self.input_map
        indices = (input_map.ranking_of_input[input_map.target], input_map.source)
        shape = (self.unique_data.n_rankings, input_map.parameter_count)
        return csr_array((gradient[input_map.target] * input_map.weight, indices), shape=shape)

    @cached_property
    def unique_row_index(self) -> Ints:
        """For each row of `expanded_data`, the row of `unique_data` that holds the same item."""
        unique, expanded, index = self.unique_data, self.expanded_data, self.expanded_unique_index
        rows = concatenate_ranges(unique.starts[index], unique.sizes[index])
        # Equal rankings may list the items of a tier in different orders.
        ranking, matched = expanded.ranking_of_row, np.empty_like(rows)
        by_item = np.lexsort([unique.item_of_row[rows], ranking])
        matched[np.lexsort([expanded.item_of_row, ranking])] = rows[by_item]
        return matched

    @cached_property
    def counts(self) -> Floats:
        """The frequency of each input's ranking."""
        return self.unique_data.times[self.input_map.ranking_of_input]


@dataclass(frozen=True, eq=False, kw_only=True)
class RandomUtilityPosterior(RankingPosterior):
    """The predictor's parameters are `basis` times the scaled coefficients, plus `offset`.

    Without `basis` they are the coefficients themselves, with a zero for a fixed last item. With a
    `PriorLink` they are computed through `space`, and differentiated numerically.
    """

    predictor: RandomUtilityPredictor
    basis: Floats | None = None
    offset: Floats | float = 0.0

    @cached_property
    def free_indices(self) -> Ints:
        indices, first = np.arange(self.predictor.input_map.parameter_count), self.space.blocks[0]
        return np.delete(indices, slice(first.size, len(first.basis)))

    def check_data(self) -> list[Note]:
        require_observed_rankings(data := self.predictor.data)
        has_prior = self.space.blocks[0].size == len(data.items)
        has_ties = "tie" in self.space.labels
        return check_connectivity(data, has_prior=has_prior, connect_ties=has_ties)

    def expand_log_likelihood(
        self, hyperparameters: ParameterValues, coefficients: Floats
    ) -> QuadraticExpansion:
        predictor = self.predictor
        parameters, project_rows = self._linearize_parameters(hyperparameters, coefficients)
        log_probs, input_gradient = predictor.run_kernel(predictor.input_map(parameters))
        value = float(predictor.unique_data.times @ log_probs)
        if not np.isfinite(value):
            identity = np.eye(len(coefficients))
            return QuadraticExpansion(coefficients, -np.inf, 0 * coefficients, identity)
        gradient = predictor.input_map.apply_transpose(input_gradient * predictor.counts)
        gradient = project_rows(gradient)
        information = predictor.compute_information(parameters, input_gradient)
        information = project_rows(project_rows(information).T)
        if not predictor.is_concave:
            eigenvalues, eigenvectors = np.linalg.eigh(information)
            information = (eigenvectors * np.abs(eigenvalues)) @ eigenvectors.T
        information += compute_link_curvature(self.space, coefficients, gradient)
        return QuadraticExpansion(coefficients, value, gradient, information)

    def compute_score_covariance(
        self, hyperparameters: ParameterValues, coefficients: Floats
    ) -> Floats | None:
        predictor, data = self.predictor, self.predictor.data
        if not data.is_panel:
            return None
        parameters, project_rows = self._linearize_parameters(hyperparameters, coefficients)
        inputs = predictor.input_map(parameters)
        counts = csr_array((data.times, (data.person_of_ranking, predictor.unique_index)))
        scores = counts @ predictor.compute_scores(predictor.run_kernel(inputs)[1])
        return project_rows(project_rows((scores.T @ scores).toarray()).T)

    @property
    def is_whitened(self) -> bool:
        return super().is_whitened and not get_prior_links(self.space)

    def _linearize_parameters(
        self, hyperparameters: ParameterValues, coefficients: Floats
    ) -> tuple[Floats, Callable[[Floats], Floats]]:
        """Return the parameters, and the chain rule along axis 0 from them to `coefficients`."""

        def compute_parameters(points: Floats) -> Floats:
            values = self.space.compute_values(hyperparameters, points)
            return np.hstack(self.predictor.select_parameters(values))

        if get_prior_links(self.space):
            rows = estimate_derivative(compute_parameters, coefficients, np.eye(len(coefficients)))
            return compute_parameters(coefficients[None])[0], rows.__matmul__
        if self.basis is not None:
            return self.basis @ coefficients + self.offset, self.basis.T.__matmul__
        parameters = np.zeros(self.predictor.input_map.parameter_count)
        parameters[self.free_indices] = coefficients
        return parameters, itemgetter(self.free_indices)
