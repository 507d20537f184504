"""The posterior under a mixture of normals, started from that under one normal."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self, cast

import numpy as np
from scipy.optimize import linear_sum_assignment, minimize
from scipy.spatial.distance import cdist
from scipy.special import softmax

from bayes_gpua.arrays import Arrays, Floats
from bayes_gpua.inference.draws import Draws
from bayes_gpua.inference.joint_mode import JointMode
from bayes_gpua.inference.parameters import ParameterValues
from bayes_gpua.inference.priors import Normal
from bayes_gpua.kernels.finite_differences import estimate_jacobian
from bayes_gpua.kernels.softmax import log_mean_exp
from bayes_gpua.models.heterogeneity.normal_mixture.distribution import (
    NormalMixture,
    build_mixture_hyperparameters,
)
from bayes_gpua.models.heterogeneity.random_coefficients.conditional import (
    ConditionalLikelihood,
    IndividualModes,
)
from bayes_gpua.models.heterogeneity.random_coefficients.marginal_likelihood import (
    MarginalLikelihood,
)
from bayes_gpua.models.heterogeneity.random_coefficients.posterior import (
    HierarchicalPosterior,
    PanelPosterior,
)
from bayes_gpua.models.heterogeneity.random_coefficients.predictor import (
    RandomCoefficientsPredictor,
)
from bayes_gpua.models.heterogeneity.random_coefficients.quadrature import (
    QuadratureNodes,
    TasteIntegrator,
)
from bayes_gpua.models.likelihood.choice_posterior import ChoicePosterior

_START_COUNT = 6
_START_NODE_COUNT = 64
_SHAPE_STEP = 0.01  # Well above the rounding error of the single-precision kernels.


@dataclass(frozen=True, eq=False)
class MixtureMarginalLikelihood(MarginalLikelihood):
    """Reweights the nodes of `integrator`, which is that of one normal.

    The *shape* is the z-scores of `class_share` and `class_shift`, the last hyperparameters.

    Attributes:
        cross_information: Between the shape and every parameter, of shape (shape, parameter).
    """

    cross_information: Floats | None = None

    @cached_property
    def shape_slice(self) -> slice:
        return slice(self.space.hyperparameter_slices[-2][1].start, self.space.hyperparameter_count)

    def build_mixture(self, point: Floats) -> NormalMixture:
        values = self.space.compute_hyperparameters(point[: self.space.hyperparameter_count])
        return NormalMixture.from_values(values, self.integrator.deviations)

    def search_shape(self, point: Floats, modes: IndividualModes) -> Floats:
        """Replace the shape in `point` by the best of several modes, with the largest class first.

        The other parameters are fixed, so the likelihood is evaluated once.
        """
        integrator, rng, weights = (
            self.integrator,
            np.random.default_rng(0),
            self.individual_weights,
        )
        nodes = integrator.build_adaptive_nodes(modes, _START_NODE_COUNT, rng)
        tastes, likelihood = nodes.points.T, integrator.bind_values(self.compute_values(point))
        log_weights = nodes.log_weights.T + likelihood.evaluate(tastes)

        def compute_loss(shape: Floats) -> tuple[float, Floats]:
            trial = self._replace_shape(point, shape)
            joint = log_weights + self.build_mixture(trial).compute_log_ratio(tastes)
            scores = self._compute_shape_scores(trial, tastes, softmax(joint, axis=1))
            return shape @ shape / 2 - weights @ log_mean_exp(joint.T), shape - scores @ weights

        starts = rng.normal(0, 0.5, (_START_COUNT, len(point[self.shape_slice])))
        settings: dict[str, Any] = {"bounds": [(-5, 5)] * starts.shape[1], "tol": 1e-6}
        results = [minimize(compute_loss, x, jac=True, **settings) for x in starts]
        best = min(results, key=lambda result: result.fun).x
        sizes, offsets = np.split(best, [integrator.deviations.tastes.classes])
        order = np.argsort(-sizes)
        return self._replace_shape(
            point, np.append(sizes[order], offsets.reshape(len(order), -1)[order])
        )

    def compute_score(
        self,
        point: Floats,
        likelihood: ConditionalLikelihood,
        modes: IndividualModes,
        nodes: QuadratureNodes,
    ) -> tuple[Floats, Floats]:
        """Add the shape's gradient, and the outer product of its scores as its information.

        The other parameters keep the marginal covariance that they have under one normal.
        """
        gradient, information = super().compute_score(point, likelihood, modes, nodes)
        tastes, log_weights = (
            nodes.points.T,
            self.build_mixture(point).reweight_nodes(nodes).log_weights,
        )
        posterior = softmax(log_weights.T + likelihood.evaluate(tastes), axis=1)
        scores, shape = self._compute_shape_scores(point, tastes, posterior), self.shape_slice
        gradient[shape] = scores @ self.individual_weights
        information[shape, shape] = (scores * self.individual_weights) @ scores.T
        if (cross := self.cross_information) is not None:
            precision = information[shape, shape] + np.eye(len(cross))
            information += cross.T @ np.linalg.solve(precision, cross)
            information[shape] += cross
            information[:, shape] += cross.T
        return gradient, information

    def estimate_cross_information(self, point: Floats, modes: IndividualModes) -> Floats:
        """Differentiate the other parameters' gradient in the shape, which only reweights nodes."""
        nodes = self.integrator.build_adaptive_nodes(modes, _START_NODE_COUNT)
        likelihood = self.integrator.bind_values(self.compute_values(point))

        def compute_gradient(shape: Floats) -> Floats:
            return self.compute_gradients(self._replace_shape(point, shape), likelihood, nodes)[0]

        shape = point[self.shape_slice]
        return -estimate_jacobian(compute_gradient, shape, compute_gradient(shape), _SHAPE_STEP)

    def compute_gradients(
        self, point: Floats, likelihood: ConditionalLikelihood, nodes: QuadratureNodes
    ) -> list[Floats]:
        """Include the ratio's gradient in the nodes, which the control variates need."""
        mixture = self.build_mixture(point)
        nodes = mixture.reweight_nodes(nodes)
        gradient, by_node, weights = super().compute_gradients(point, likelihood, nodes)
        ratio_gradient = mixture.compute_ratio_gradient(nodes.points.T).T
        return [gradient, by_node + weights[:, None] * ratio_gradient, weights]

    def _compute_shape_scores(self, point: Floats, tastes: Floats, weights: Floats) -> Floats:
        """Differentiate each individual's marginal log-likelihood. Shape: (shape, individual)."""

        def stack_parameters(shape: Floats) -> Floats:
            mixture = self.build_mixture(self._replace_shape(point, shape))
            return np.concatenate(mixture.natural_parameters, axis=None)

        shape = point[self.shape_slice]
        jacobian = estimate_jacobian(stack_parameters, shape, stack_parameters(shape))
        return jacobian @ self.build_mixture(point).compute_statistics(tastes, weights).T

    def _replace_shape(self, point: Floats, shape: Floats) -> Floats:
        return np.r_[point[: self.shape_slice.start], shape, point[self.shape_slice.stop :]]


class PanelMixturePosterior(PanelPosterior):
    """Its draws also hold `membership`: each person's class probabilities given their tastes."""

    @classmethod
    def from_pooled(cls, pooled: ChoicePosterior, predictor: RandomCoefficientsPredictor) -> Self:
        posterior = super().from_pooled(pooled, predictor)
        added = build_mixture_hyperparameters(predictor.deviations)
        space = replace(posterior.space, hyperparameters=[*posterior.space.hyperparameters, *added])
        return replace(posterior, space=space)

    @cached_property
    def marginal(self) -> MixtureMarginalLikelihood:
        mixed, first_taste_index = self.predictor.integrator, self.pooled.space.hyperparameter_count
        integrator = TasteIntegrator(mixed.terms, mixed.deviations, mixed.observations)
        return MixtureMarginalLikelihood(self.space, integrator, first_taste_index)

    @cached_property
    def _scoring_result(self) -> tuple[JointMode, IndividualModes]:
        marginal, pooled = self.marginal, self.pooled_mode
        normal = MarginalLikelihood(self.space, marginal.integrator, marginal.first_taste_index)
        normal_mode, modes = normal.maximize(np.concatenate([pooled.z_scores, pooled.mode.point]))
        start = marginal.search_shape(normal_mode.point, modes)
        cross_information = marginal.estimate_cross_information(start, modes)
        return replace(marginal, cross_information=cross_information).maximize(start)

    def declare_named_parameters(self) -> ParameterValues:
        """`class_shift` has no closed-form prior, so it is a function of `class_offset`."""
        import pymc as pm

        from bayes_gpua.inference import named_variables as named

        *earlier, shares, shifts = self.space.hyperparameters
        values = named.declare_hyperparameters(replace(self.space, hyperparameters=earlier))
        dims = named.declare_dims({f"{x.name}_dim": x.labels for x in (shares, shifts)})
        values[shares.name] = pm.Dirichlet(shares.name, np.ones(shares.size), dims=dims[0])
        offsets = pm.Normal("class_offset", 0, cast(Normal, shifts.prior).sd, dims=dims[1])
        shift = cast(Any, shifts.transform)(offsets, values)
        values[shifts.name] = pm.Deterministic(shifts.name, shift, dims=dims[1])
        return named.declare_coefficients(self.space, values, self.posterior_mode)

    def bind_nodes(self, values: ParameterValues) -> QuadratureNodes:
        mixture = NormalMixture.from_values(values, self.predictor.deviations)
        return mixture.reweight_nodes(self.nodes)

    def label_draws(self, posterior: Arrays, **groups: Any) -> Draws:
        if "optimum" in groups:
            groups["optimum"] = self._assign_classes(groups["optimum"])
        draws = super().label_draws(self._assign_classes(posterior), **groups)
        dims = {"class_offset": ["class_shift_dim"]}
        if "taste" in posterior:
            dims["membership"] = ["person", "class_share_dim"]
        return replace(draws, dims={**draws.dims, **dims}, unlisted=[*draws.unlisted, *dims])

    def _assign_classes(self, named: Arrays) -> Arrays:
        """Match each draw's classes to those of the mode, and add offsets and memberships."""
        deviations, memberships = self.predictor.deviations, []
        pivot = NormalMixture.from_values(self.posterior_mode.hyperparameters, deviations).centers
        shares, shifts = np.array(named["class_share"]), np.array(named["class_shift"])
        offsets = np.empty_like(shifts)
        for index in np.ndindex(shares.shape[:2]):
            mixture = NormalMixture.from_values({k: x[index] for k, x in named.items()}, deviations)
            order = linear_sum_assignment(cdist(pivot, mixture.centers, "sqeuclidean"))[1]
            shares[index] = shares[index][order]
            shifts[index] = shifts[index].reshape(pivot.shape)[order].ravel()
            offsets[index] = mixture.compute_offsets()[order].ravel()
            if "taste" in named:
                membership = mixture.compute_membership(named["taste"][index].T)[order]
                memberships.append(membership.T.astype(np.float32))
        named = named | {"class_share": shares, "class_shift": shifts, "class_offset": offsets}
        if memberships:
            named["membership"] = np.reshape(memberships, (*shares.shape[:2], -1, len(pivot)))
        return named


class HierarchicalMixturePosterior(HierarchicalPosterior, PanelMixturePosterior):
    """Samples every person's tastes, with their class summed out."""

    def declare_observations(self, values: ParameterValues) -> None:
        """Give `taste` its own distribution, since forward sampling would ignore a Potential."""
        import pymc as pm

        from bayes_gpua.inference.named_variables import declare_dims

        deviations, dims = self.predictor.deviations, declare_dims(self.taste_coords)
        mixture = NormalMixture.from_values(values, deviations)
        classes = pm.MvNormal.dist(mixture.centers, mixture.covariance)
        tastes = pm.Mixture("taste", mixture.shares, classes, shape=self.taste_shape, dims=dims)
        self.pooled.declare_observations(deviations.add_deviations(values, tastes.T[None]))

    def _declare_tastes(self, values: ParameterValues) -> ParameterValues:
        import pymc as pm

        result = super()._declare_tastes(values)
        mixture = NormalMixture.from_values(values, self.predictor.deviations)
        pm.Potential(
            "taste_shape", mixture.compute_log_ratio(pm.modelcontext(None)["taste"].T).sum()
        )
        return result
