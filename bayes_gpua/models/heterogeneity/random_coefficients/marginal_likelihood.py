"""The marginal likelihood of the shared parameters, with the random coefficients integrated out.

A `point` here holds the hyperparameters' z-scores and then the scaled coefficients.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from bayes_gpua.arrays import Floats, Tensor
from bayes_gpua.inference.joint_mode import JointMode, run_fisher_scoring
from bayes_gpua.inference.parameters import ParameterSpace, ParameterValues
from bayes_gpua.kernels.finite_differences import estimate_derivative
from bayes_gpua.kernels.indexed_sums import sum_products_by_person
from bayes_gpua.kernels.information import compute_within_task_scatter
from bayes_gpua.kernels.softmax import softmax
from bayes_gpua.models.design.logit_expansion import center_gradients
from bayes_gpua.models.heterogeneity.random_coefficients.conditional import (
    AffineLikelihood,
    ConditionalLikelihood,
    IndividualModes,
)
from bayes_gpua.models.heterogeneity.random_coefficients.quadrature import (
    QuadratureNodes,
    TasteIntegrator,
)

_STEP = 1e-6
_SECOND_DIFFERENCE_STEP = 1e-3
_NODE_CELLS = 1_000_000
_MAX_SCALE_PARAMETERS = 60  # Tracking further correlations costs the sampler more than it saves.
_TRANSPORT_NODE_CELLS = 5_000_000
_MIN_NODES_PER_UNKNOWN = 2.5
_RIDGE = 0.03
_MAX_JACOBIAN_CELLS = 1_000_000
_BATCH_SIZE = 100


@dataclass(frozen=True, eq=False)
class MarginalLikelihood:
    """The z-scores from `first_taste_index` on are those of the tastes' distribution."""

    space: ParameterSpace
    integrator: TasteIntegrator
    first_taste_index: int

    def compute_values(self, point: Tensor) -> ParameterValues:
        size = self.space.hyperparameter_count
        hyperparameters = self.space.compute_hyperparameters(point[:size])
        return self.space.compute_values(hyperparameters, point[None, size:])

    def compute_total(self, values: ParameterValues, nodes: QuadratureNodes) -> Tensor:
        weights = self.integrator.observations.effective_weights
        return (self.integrator.compute_log_likelihood(values, nodes) * weights).sum()

    def maximize(self, start: Floats) -> tuple[JointMode, IndividualModes]:
        """Find the posterior mode by Fisher scoring, with new nodes in every iteration."""
        integrator = self.integrator
        rng = np.random.default_rng(0)  # The mode does not depend on the user's seed.
        # The estimates' scale is about 2% too high with 32 nodes, and 0.4% with 128.
        min_count = 128 if integrator.is_affine else 32
        node_count = integrator.select_node_count(_NODE_CELLS, min_count=min_count, max_count=128)
        if not integrator.deviations.is_linear:
            node_count *= 4  # The posteriors are then skewed, and the bias is O(1 / node_count).
        modes = None

        def compute_score(point: Floats) -> tuple[Floats, Floats]:
            nonlocal modes
            likelihood = integrator.bind_values(self.compute_values(point))
            modes = likelihood.find_modes(modes)
            nodes = integrator.build_adaptive_nodes(modes, node_count, rng)
            return self.compute_score(point, likelihood, modes, nodes)

        joint_mode = run_fisher_scoring(self.space, compute_score, start)
        assert modes is not None
        return joint_mode, modes

    def compute_score(
        self,
        point: Floats,
        likelihood: ConditionalLikelihood,
        modes: IndividualModes,
        nodes: QuadratureNodes,
    ) -> tuple[Floats, Floats]:
        """Compute the gradient and the information matrix.

        The gradient has a large quadrature error where an individual's tastes are well determined.
        Letting the nodes move with that individual's posterior adds control variates, which have
        mean zero by Stein's identity and cancel the error.
        """
        gradient, by_node, weights = self.compute_gradients(point, likelihood, nodes)
        information, mode_jacobian = self.compute_information(point, modes)
        identity = np.eye(len(modes.tastes))
        stein = weights.sum(axis=0)[:, None, None] * identity
        for start in range(0, len(stein), _BATCH_SIZE):
            # Shapes: (individual, taste, node).
            batch = slice(start, start + _BATCH_SIZE)
            points = nodes.points.T[batch]
            taste_scores = by_node.T[batch] - weights.T[batch, None] * points
            gradient += np.tensordot(taste_scores.sum(axis=2), mode_jacobian[batch], 2)
            stein[batch] += taste_scores @ (points - modes.tastes.T[batch, :, None]).mT
        control = ((identity - np.linalg.inv(modes.precision)) @ stein).sum(axis=0)
        for index, derivative in self.compute_scale_derivatives(point).items():
            gradient[index] -= (derivative * control).sum()
        return gradient, information + np.diag(self._compute_coordinate_curvature(point, gradient))

    def _compute_coordinate_curvature(self, point: Floats, gradient: Floats) -> Floats:
        """Compute the curvature that the nonlinear map from a z-score to a variance adds.

        The log-likelihood is nearly linear in a small variance, so the information omits this.
        """
        curvature, step = np.zeros(len(point)), _SECOND_DIFFERENCE_STEP
        for item, indices in self.space.hyperparameter_slices:
            if item.name.endswith("_sd"):
                z_scores = [point[indices] + offset for offset in (-step, 0.0, step)]
                low, mid, high = (item.prior.transform_standard_normal(z) ** 2 for z in z_scores)
                second_difference = high - 2 * mid + low
                curvature[indices] = -gradient[indices] * second_difference / (high - mid) / step
        return np.maximum(np.nan_to_num(curvature, posinf=0), 0)

    def compute_information(self, point: Floats, modes: IndividualModes) -> tuple[Floats, Floats]:
        """Return the information with the tastes profiled out, and the Jacobian of their modes.

        Shapes: (shared, shared) and (individual, taste, shared). For a standard deviation, this
        is the "average information" of REML.
        """
        integrator, (size, count) = self.integrator, modes.tastes.shape
        batches, weights = self._perturb_values(point, modes), self.individual_weights
        # The Jacobian's order is that of `batches`: tastes, z-scores, coefficients.
        indices = np.flatnonzero(
            np.r_[self.space.is_in_likelihood, [1] * self.space.coefficient_count]
        )
        gram, products = np.zeros((len(indices),) * 2), np.zeros((size + len(indices), size, count))
        for rows, terms in integrator.terms.split_tasks(_MAX_JACOBIAN_CELLS // len(products)):
            jacobian = np.concatenate([terms.compute_utility(values) for values in batches])
            layout, choosers = terms.design.layout, terms.design.chooser_index
            utility, jacobian = jacobian[:1], jacobian[1:]
            jacobian -= utility
            probabilities = softmax(utility, layout)[0]
            expected = integrator.exposure[rows] * probabilities / _STEP**2
            by_taste = center_gradients(jacobian[:size], probabilities, layout) * expected
            block = sum_products_by_person(jacobian, by_taste, choosers - choosers.min(), layout)
            products[..., choosers.min() : choosers.max() + 1] += block
            expected *= weights[terms.design.chooser_index_by_row]
            gram += compute_within_task_scatter(jacobian[size:], expected, layout)

        precision, cross = products[:size].T + np.eye(size), products[size:].T
        solution = np.linalg.inv(-precision) @ cross
        products *= weights
        information, mode_jacobian = (
            np.zeros((len(point),) * 2),
            np.zeros((count, size, len(point))),
        )
        information[np.ix_(indices, indices)] = gram + np.tensordot(
            cross, solution, ((0, 1), (0, 1))
        )
        mode_jacobian[..., indices] = solution
        return information, mode_jacobian

    def _perturb_values(self, point: Floats, modes: IndividualModes) -> list[ParameterValues]:
        """Return batches of values: at `point` and the modes, then a step along each coordinate."""
        space, tastes, deviations = self.space, modes.tastes, self.integrator.deviations
        steps = _STEP * np.eye(len(tastes) + 1, len(tastes), -1)[..., None]
        batches = [deviations.add_deviations(self.compute_values(point), tastes + steps)]
        indices = np.flatnonzero(space.is_in_likelihood)
        for step in _STEP * np.eye(len(point))[indices]:
            values = self.compute_values(point + step)
            batches.append(deviations.add_deviations(values, tastes[None]))
        # The tastes' distribution changes only the deviations, so its steps make one batch.
        split = 1 + np.searchsorted(indices, self.first_taste_index)
        if later := batches[split:]:
            names = [f"{name}_deviation" for name in deviations.terms]
            batches[split:] = [batches[0] | {x: np.vstack([y[x] for y in later]) for x in names}]
        z_scores, coefficients = np.split(point, [space.hyperparameter_count])
        points = coefficients + _STEP * np.eye(len(coefficients))
        values = space.compute_values(space.compute_hyperparameters(z_scores), points)
        return [*batches, deviations.add_deviations(values, tastes[None])]

    @cached_property
    def individual_weights(self) -> Floats:
        integrator = self.integrator
        weights, count = (
            integrator.observations.effective_weights,
            integrator.deviations.chooser_count,
        )
        return np.bincount(integrator.individual_of_observation, weights, count)

    def compute_factor_derivatives(
        self, point: Floats, modes: IndividualModes
    ) -> dict[int, Floats]:
        """Differentiate `modes.factors` in each z-score of the tastes' covariance, by its index."""
        identity = np.eye(len(modes.tastes))

        def compute_factors(scale: Floats) -> Floats:
            precision = identity + scale.T @ (modes.precision - identity) @ scale
            return replace(modes, precision=precision).factors

        directions = list(self.compute_scale_derivatives(point).items())[:_MAX_SCALE_PARAMETERS]
        return {
            index: estimate_derivative(compute_factors, identity, x, _STEP, value=modes.factors)
            for index, x in directions
        }

    def compute_scale_derivatives(self, point: Floats) -> dict[int, Floats]:
        """Compute L⁻¹ ∂L/∂z by the index of z, where L is the tastes' covariance factor."""
        z_scores = point[: self.space.hyperparameter_count]

        def compute_factor(z_scores: Floats) -> Floats:
            hyperparameters = self.space.compute_hyperparameters(z_scores)
            return self.integrator.deviations.compute_covariance_factor(hyperparameters)

        factor, axes = compute_factor(z_scores), np.eye(len(z_scores))
        indices = range(self.first_taste_index, len(z_scores))
        changes = {i: compute_factor(z_scores + _STEP * axes[i]) - factor for i in indices}
        return {i: np.linalg.solve(factor, x) / _STEP for i, x in changes.items() if x.any()}

    def compute_gradients(
        self, point: Floats, likelihood: ConditionalLikelihood, nodes: QuadratureNodes
    ) -> list[Floats]:
        """Differentiate the log-likelihood in `point`, in the nodes and in their log weights."""
        if not isinstance(likelihood, AffineLikelihood):
            return self._gradient_function(point, nodes.points.copy(), nodes.log_weights.copy())
        arguments = nodes.points.T, nodes.log_weights.T, self.individual_weights
        d_utilities, d_scale, d_points, d_log_weights = likelihood.differentiate(*arguments)
        gradient = self._gradient_function(point, d_utilities, np.array(d_scale))[0]
        return [gradient, d_points.T, d_log_weights.T]

    @cached_property
    def _gradient_function(self) -> Callable[[Floats, Floats, Floats], list[Floats]]:
        """Takes a point, and either the cotangents of the affine parts or the nodes."""
        import pytensor.tensor as pt

        from bayes_gpua.backends.log_density import build_interpreted_function, use_float64

        size = self.space.hyperparameter_count + self.space.coefficient_count
        point = pt.vector(dtype="float64", shape=(size,))
        with use_float64():
            values = self.compute_values(point)
            if not self.integrator.is_affine:
                inputs = [point, pt.dtensor3(), pt.dmatrix()]
                total = self.compute_total(values, QuadratureNodes(*inputs[1:]))
                return build_interpreted_function(inputs, pt.grad(total, inputs))
            inputs = [point, pt.dmatrix(), pt.dscalar()]
            utilities, nest_scale = self.integrator.compute_affine_parts(values)
            total = (inputs[1] * utilities).sum() + inputs[2] * nest_scale
            return build_interpreted_function(inputs, pt.grad(total, [point]))


def compute_transport(
    marginal: MarginalLikelihood, point: Floats, modes: IndividualModes
) -> tuple[Floats, dict[int, Floats]]:
    """Return the derivatives of each individual's center and covariance factor.

    NUTS can change a standard deviation freely only if all the tastes move with it. The normal
    approximation gives a velocity field v for that, which is poor where the choices bound a taste
    on one side only. An exact v makes score + ∇(log posterior)·v + div v constant in the tastes, so
    a least squares fit of that condition over the integration nodes corrects it.

    Shapes: (individual, taste, shared); and (individual, taste, taste) by the z-score's index.
    """
    integrator, size = marginal.integrator, len(modes.tastes)
    node_count = integrator.select_node_count(_TRANSPORT_NODE_CELLS, min_count=8, max_count=256)
    center_jacobian = marginal.compute_information(point, modes)[1]
    derivatives = marginal.compute_factor_derivatives(point, modes)
    rows, columns = np.triu_indices(size)
    if not derivatives or node_count < _MIN_NODES_PER_UNKNOWN * (size + len(rows)):
        return center_jacobian, derivatives

    nodes = integrator.build_adaptive_nodes(modes, node_count)
    likelihood = integrator.bind_values(marginal.compute_values(point))
    _, by_node, all_weights = marginal.compute_gradients(point, likelihood, nodes)
    indices = list(derivatives)
    scales = np.array(list(marginal.compute_scale_derivatives(point).values())[: len(indices)])
    for start in range(0, all_weights.shape[1], _BATCH_SIZE):
        batch = slice(start, start + _BATCH_SIZE)
        # Shapes: (individual, node, taste).
        weights, factors = all_weights.T[batch, :, None], modes.factors[batch]
        tastes = nodes.points[..., batch].transpose(2, 0, 1)
        gradient = by_node[..., batch].transpose(2, 0, 1) / (weights + 1e-300)
        whitened = (tastes - modes.tastes.T[batch, None]) @ np.linalg.inv(factors).mT
        score, divergence = gradient - tastes, (rows == columns) / factors[:, None, rows, rows]
        # The condition is linear in the entries of the velocity, with these coefficients.
        design = np.dstack([score, score[..., rows] * whitened[..., columns] + divergence])
        packed = np.dstack([derivatives[index][batch, rows, columns] for index in indices])
        velocity = np.hstack([center_jacobian[batch][..., indices], packed])
        shared_scores = np.einsum("cni,kij,cnj->cnk", gradient, scales, tastes, optimize=True)
        velocity -= _solve_ridge_regression(design, shared_scores + design @ velocity, weights)
        center_jacobian[batch][..., indices] = velocity[:, :size]
        for index, entries in zip(indices, velocity[:, size:].transpose(2, 0, 1), strict=True):
            derivatives[index][batch, rows, columns] = entries
    return center_jacobian, derivatives


def _solve_ridge_regression(design: Floats, targets: Floats, weights: Floats) -> Floats:
    """Solve weighted regressions with an intercept. Shapes: (batch, node, any)."""
    design = design - (weights * design).sum(axis=1, keepdims=True)
    weighted, identity = (weights * design).mT, np.eye(design.shape[2])
    gram = (weighted @ design) * (1 + _RIDGE * identity) + _RIDGE * identity
    return np.linalg.solve(gram, weighted @ targets)
