"""The posteriors of a mixed logit (hierarchical Bayes) model: cross-sectional and panel."""

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import numpy as np
from scipy.linalg import block_diag
from scipy.linalg.blas import sgemm

from bayes_gpua.arrays import Arrays, Floats, Tensor
from bayes_gpua.errors import ModelError
from bayes_gpua.inference.arrowhead import ArrowheadPreconditioner
from bayes_gpua.inference.diagnostics import Note
from bayes_gpua.inference.draws import Draws, split_chains
from bayes_gpua.inference.evidence import ConditionalMode
from bayes_gpua.inference.importance_sampling import StudentProposal
from bayes_gpua.inference.joint_mode import JointMode, maximize_density
from bayes_gpua.inference.methods import nuts
from bayes_gpua.inference.methods.laplace import WhitenedPosterior, build_initial_proposal
from bayes_gpua.inference.methods.map_estimation import approximate_posterior
from bayes_gpua.inference.newton import Mode, QuadraticExpansion
from bayes_gpua.inference.parameters import ParameterValues
from bayes_gpua.inference.posterior import PosteriorSpec, Postprocessor, SamplerSettings
from bayes_gpua.inference.resampling import sample_moment_matched_normal
from bayes_gpua.kernels.softmax import log_mean_exp
from bayes_gpua.messages import Argument
from bayes_gpua.models.heterogeneity.random_coefficients.conditional import IndividualModes
from bayes_gpua.models.heterogeneity.random_coefficients.endogeneity import check_endogeneity
from bayes_gpua.models.heterogeneity.random_coefficients.marginal_likelihood import (
    MarginalLikelihood,
    compute_transport,
)
from bayes_gpua.models.heterogeneity.random_coefficients.parameterization import (
    build_taste_space,
    check_lognormal_signs,
)
from bayes_gpua.models.heterogeneity.random_coefficients.predictor import (
    RandomCoefficientsPredictor,
)
from bayes_gpua.models.heterogeneity.random_coefficients.quadrature import QuadratureNodes
from bayes_gpua.models.likelihood.choice_posterior import ChoicePosterior

_MAX_TASTE_COUNT = 150  # Each person costs its cube, at every step.
_NODE_CELLS = 1_000_000
_OPTIMUM_DRAW_COUNT = 64  # A point prediction still averages over draws of each person's tastes.
_MANY_TASTES = 1000


@dataclass(frozen=True, eq=False, kw_only=True)
class RandomCoefficientPosterior(PosteriorSpec):
    """Extends `pooled` with random coefficients, and integrates them out over `nodes`."""

    pooled: ChoicePosterior
    predictor: RandomCoefficientsPredictor

    @classmethod
    def from_pooled(cls, pooled: ChoicePosterior, predictor: RandomCoefficientsPredictor) -> Self:
        space = build_taste_space(pooled, predictor.deviations)
        return cls(space=space, state=pooled.state, pooled=pooled, predictor=predictor)

    @property
    @abstractmethod
    def nodes(self) -> QuadratureNodes:
        """The fixed integration nodes of the PyMC model."""

    @abstractmethod
    def transform_normal_draws(self, standard: Floats) -> Arrays:
        """Map standard normal vectors to named draws from the approximation at the mode."""

    @cached_property
    def individual_modes(self) -> IndividualModes | None:
        """The modes of the tastes at the posterior mode, if finding that computes them."""
        return None

    def check_data(self) -> list[Note]:
        if (count := self.predictor.deviations.taste_count) > _MAX_TASTE_COUNT:
            raise ModelError(
                f"The model has {count:,} random coefficients, counting each level of a factor, "
                f"and the limit is {_MAX_TASTE_COUNT}.",
                t"Merge rare levels, or give {Argument('tastes')} a shorter list, as in "
                t'RandomTastes(["price"]).',
            )
        return self.pooled.check_data()

    def adapt_prior(self, notes: Sequence[Note]) -> Self:
        pooled = self.pooled.adapt_prior(notes)
        return self if pooled is self.pooled else self.from_pooled(pooled, self.predictor)

    def check_estimates(self, draws: Draws) -> list[Note]:
        return check_lognormal_signs(self.pooled, self.predictor.deviations)

    def compute_log_likelihood(self, values: ParameterValues) -> Tensor:
        return self.marginal.compute_total(values, self.bind_nodes(values))

    def bind_nodes(self, values: ParameterValues) -> QuadratureNodes:
        """Return `nodes`, with the weights that the tastes' distribution has at `values`."""
        return self.nodes

    @cached_property
    def marginal(self) -> MarginalLikelihood:
        first_taste_index = self.pooled.space.hyperparameter_count
        return MarginalLikelihood(self.space, self.predictor.integrator, first_taste_index)

    @cached_property
    def pooled_mode(self) -> ConditionalMode:
        """The pooled model's mode, with the additional hyperparameters at their prior medians."""
        best = self.pooled.posterior_mode
        padding = self.space.hyperparameter_count - len(best.z_scores)
        return replace(best, z_scores=np.pad(best.z_scores, (0, padding)))

    def sample_tastes(
        self, draw: Arrays, start: IndividualModes | None, count: int, rng: np.random.Generator
    ) -> tuple[Floats, IndividualModes]:
        """Draw each person's tastes given their choices and one `draw` of the shared parameters."""
        values, integrator = self.predictor.build_parameter_values(draw), self.predictor.integrator
        modes = integrator.find_modes(values, start)
        return integrator.sample_tastes(values, modes, count, rng), modes

    def sample_map_tastes(self, mode: Arrays, standard: Floats, rng: np.random.Generator) -> Floats:
        """Draw tastes for each row of `standard`, and then `_OPTIMUM_DRAW_COUNT` for `mode`."""
        return self.sample_tastes(mode, None, len(standard) + _OPTIMUM_DRAW_COUNT, rng)[0]

    def build_postprocessor(self) -> Postprocessor:
        modes = self.individual_modes

        def add_tastes(draws: Draws, rng: np.random.Generator) -> Draws:
            """Add each person's tastes, given the posterior mean of the shared parameters."""
            nonlocal modes
            if "taste" in (named := draws.posterior):
                return draws
            if self.pooled.data.persons is not None:
                means = {name: x.mean(axis=(0, 1)) for name, x in named.items()}
                chain_count, draw_count = next(iter(named.values())).shape[:2]
                tastes, modes = self.sample_tastes(means, modes, chain_count * draw_count, rng)
                named = named | split_chains({"taste": tastes}, chain_count)
            return self.label_draws(named, sample_stats=draws.sample_stats)

        return add_tastes

    @property
    def averages_predictions(self) -> bool:
        return self.pooled.averages_predictions

    @property
    def taste_coords(self) -> dict[str, list[str]]:
        deviations = self.predictor.deviations
        persons = self.state.persons or range(deviations.chooser_count)
        return {"person": [str(person) for person in persons], "taste_dim": deviations.labels}

    @property
    def taste_shape(self) -> tuple[int, int]:
        return self.predictor.deviations.chooser_count, self.predictor.deviations.taste_count

    @property
    def stores_tastes(self) -> bool:
        return self.pooled.data.persons is not None

    @property
    def bytes_per_draw(self) -> int:
        return super().bytes_per_draw + 4 * self.stores_tastes * int(np.prod(self.taste_shape))

    def label_draws(self, posterior: Arrays, **groups: Any) -> Draws:
        draws = super().label_draws(posterior, **groups)
        if "taste" not in posterior:
            return draws
        return replace(
            draws,
            dims={**draws.dims, "taste": list(self.taste_coords)},
            coords={**draws.coords, **self.taste_coords},
            unlisted=[*draws.unlisted, "taste"],
        )


@approximate_posterior.register
def _approximate_mixed_logit(
    posterior: RandomCoefficientPosterior, draw_count: int, rng: np.random.Generator
) -> Draws:
    """Take normal draws of all the shared parameters, and draw the tastes given their mode."""
    space = posterior.space
    size = space.hyperparameter_count + space.coefficient_count
    standard = sample_moment_matched_normal(draw_count, size, rng)
    named = posterior.transform_normal_draws(np.vstack([np.zeros(size), standard]))
    optimum = {name: named[name][:1] for name in space.labels}
    draws = {name: named[name][1:] for name in space.labels}
    if posterior.pooled.data.persons is not None:
        tastes = posterior.sample_map_tastes({k: x[0] for k, x in optimum.items()}, standard, rng)
        optimum = {name: x.repeat(_OPTIMUM_DRAW_COUNT, axis=0) for name, x in optimum.items()}
        draws["taste"], optimum["taste"] = np.split(tastes, [draw_count])
    return posterior.label_draws(split_chains(draws, 1), optimum=split_chains(optimum, 1))


class CrossSectionalPosterior(RandomCoefficientPosterior):
    """One choice says little about an individual's tastes, so nodes from the prior suffice."""

    @cached_property
    def posterior_mode(self) -> ConditionalMode:
        """The pooled mode, which is close enough to whiten the PyMC model."""
        return self.pooled_mode

    @cached_property
    def nodes(self) -> QuadratureNodes:
        integrator = self.predictor.integrator
        node_count = integrator.select_node_count(_NODE_CELLS, min_count=32, max_count=256)
        return integrator.build_prior_nodes(node_count)

    def declare_observations(self, values: ParameterValues) -> None:
        by_node = self.predictor.integrator.compute_log_probabilities(values, self.nodes.points)
        efficiency = self.predictor.get_observations().efficiency
        self.pooled.declare_choices(log_mean_exp(by_node), efficiency)

    def transform_normal_draws(self, standard: Floats) -> Arrays:
        density, mode, factor, _ = self._bfgs_result
        return density.compute_variables(mode + standard @ factor.T)

    @property
    def has_converged(self) -> bool:
        return self._bfgs_result[-1]

    @cached_property
    def _bfgs_result(self) -> tuple[Any, Floats, Floats, bool]:
        # Fixed nodes make the density smooth, so BFGS can find the mode.
        density = self.compile_density(compiled=False)
        return density, *maximize_density(density, self.locate_mode(density))


@build_initial_proposal.register
def _match_normal_approximation(
    posterior: CrossSectionalPosterior, rng: np.random.Generator
) -> tuple[WhitenedPosterior, StudentProposal]:
    space, target = posterior.space, WhitenedPosterior(posterior, [posterior.posterior_mode])
    size = space.hyperparameter_count + space.coefficient_count
    standard = sample_moment_matched_normal(200 + 4 * size, size, rng)
    draws, vectors = posterior.transform_normal_draws(standard), []
    for z_scores, point in zip(draws["hyperparameters"], draws["effects"], strict=True):
        mode = target.approximate_conditional(z_scores)[-1]
        vectors.append(np.append(z_scores, (point - mode.point) @ mode.precision_factor))
    factor = np.linalg.cholesky(np.atleast_2d(np.cov(np.transpose(vectors))))
    return target, StudentProposal(np.mean(vectors, axis=0), factor, space.hyperparameter_count)


class PanelPosterior(RandomCoefficientPosterior):
    """Integrates the tastes out over nodes adapted to each individual, so it supports weights."""

    @classmethod
    def from_pooled(cls, pooled: ChoicePosterior, predictor: RandomCoefficientsPredictor) -> Self:
        start = pooled if pooled.is_starting_point else replace(pooled, is_starting_point=True)
        return super().from_pooled(start, predictor)

    @cached_property
    def _scoring_result(self) -> tuple[JointMode, IndividualModes]:
        start = np.concatenate([self.pooled_mode.z_scores, self.pooled_mode.mode.point])
        return self.marginal.maximize(start)

    @property
    def joint_mode(self) -> JointMode:
        return self._scoring_result[0]

    @property
    def has_converged(self) -> bool:
        return self.joint_mode.has_converged

    @cached_property
    def individual_modes(self) -> IndividualModes:
        """The modes of the tastes at `joint_mode`."""
        values = self.marginal.compute_values(self.joint_mode.point)
        return self.predictor.integrator.find_modes(values, self._scoring_result[1])

    @cached_property
    def posterior_mode(self) -> ConditionalMode:
        size = self.space.hyperparameter_count
        z_scores, point = np.split(self.joint_mode.point, [size])
        hyperparameters = self.space.compute_hyperparameters(z_scores)
        mean, sd = self.space.compute_prior_moments(hyperparameters)
        # At the mode, the gradient of the likelihood cancels that of the prior.
        information = self.joint_mode.information[size:, size:]
        expansion = QuadraticExpansion(point, 0.0, (point - mean) / sd**2, information)
        return ConditionalMode(z_scores, hyperparameters, Mode.from_expansion(expansion, mean, sd))

    @cached_property
    def nodes(self) -> QuadratureNodes:
        nodes = self.predictor.integrator.build_adaptive_nodes(self.individual_modes, 128)
        return QuadratureNodes(nodes.points.copy(), nodes.log_weights.copy())

    def check_estimates(self, draws: Draws) -> list[Note]:
        notes = super().check_estimates(draws)
        is_controlled = self.predictor.deviations.trait_names or "tailoring" in self.space.labels
        if self.pooled.data.is_panel and "taste" in draws.posterior and not is_controlled:
            tastes = draws.posterior["taste"].mean(axis=(0, 1), dtype=float).T
            notes += check_endogeneity(self.pooled.design, tastes)
        return notes

    def require_method(self, method: str) -> None:
        if method == "laplace":
            raise ModelError(
                t"{Argument('method', method)} needs the exact likelihood, which random tastes "
                t"over repeated choices do not have.",
                t'Use {Argument("method", "nuts")}, or "map" for an approximation.',
                t"With {Argument('tastes')}None it works, and clusters the errors by person.",
            )

    def declare_observations(self, values: ParameterValues) -> None:
        integrator = self.predictor.integrator

        def compute_log_likelihoods(values: ParameterValues) -> Tensor:
            weights = integrator.observations.effective_weights
            return integrator.compute_log_likelihood(values, self.bind_nodes(values)) * weights

        self.pooled.declare_linked_choices(values, compute_log_likelihoods, self.predictor)

    def transform_normal_draws(self, standard: Floats) -> Arrays:
        points = self.joint_mode.point + standard @ self.joint_mode.covariance_factor.T
        z_scores, points = np.split(points, [self.space.hyperparameter_count], axis=1)
        return self.space.compute_named_draws(z_scores, points)

    def sample_map_tastes(self, mode: Arrays, standard: Floats, rng: np.random.Generator) -> Floats:
        count, start = len(standard), self._scoring_result[1]
        tastes, modes = self.sample_tastes(mode, start, count + _OPTIMUM_DRAW_COUNT, rng)
        # If a person's choices determine their coefficients, a higher mean implies a lower taste.
        jacobian = self.marginal.compute_information(self.joint_mode.point, modes)[1]
        jacobian = jacobian.reshape(-1, standard.shape[1]).astype(np.float32)
        shifts = (standard @ self.joint_mode.covariance_factor.T).astype(np.float32)
        # BLAS adds the product in place. NumPy would allocate another array as large as the draws.
        flat = tastes[:count].reshape(count, -1).T
        flat[:] = sgemm(1.0, jacobian.T, shifts.T, beta=1.0, c=flat, trans_a=True, overwrite_c=True)
        return tastes


class HierarchicalPosterior(PanelPosterior):
    """Has every person's tastes as free variables of the PyMC model, for NUTS to sample."""

    def compute_log_likelihood(self, values: ParameterValues) -> Tensor:
        return self.pooled.compute_log_likelihood(self._declare_tastes(values))

    def declare_observations(self, values: ParameterValues) -> None:
        self.pooled.declare_observations(self._declare_tastes(values))

    def _declare_tastes(self, values: ParameterValues) -> ParameterValues:
        import pymc as pm

        from bayes_gpua.inference.named_variables import declare_dims

        tastes = pm.Normal("taste", shape=self.taste_shape, dims=declare_dims(self.taste_coords))
        return self.predictor.deviations.add_deviations(values, tastes.T[None])

    @property
    def stores_tastes(self) -> bool:
        return True

    @property
    def has_many_tastes(self) -> bool:
        return bool(np.prod(self.taste_shape) >= _MANY_TASTES)

    @property
    def sampler_defaults(self) -> dict[str, Any]:
        # In many dimensions, steps are short at any target. In few, a low target overshoots.
        model = self.pooled.terms.model
        target_accept = model.tastes_target_accept if self.has_many_tastes else 0.95
        return {"draws": 1000, "tune": 250, "target_accept": target_accept}

    def build_preconditioner(self) -> ArrowheadPreconditioner:
        """Build the normal approximation at the mode, in the PyMC model's coordinates."""
        best, modes, space = self.posterior_mode, self.individual_modes, self.space
        mean_jacobian, derivatives = compute_transport(self.marginal, self.joint_mode.point, modes)
        # A triangular factor lets tuning rescale a hyperparameter whose width was misestimated.
        factor = np.linalg.qr(self.joint_mode.covariance_factor.T, mode="r").T
        factor *= np.sign(factor.diagonal())
        origin = np.r_[best.z_scores, np.zeros(space.coefficient_count), modes.tastes.T.ravel()]
        whitening = block_diag(np.eye(space.hyperparameter_count), best.mode.precision_factor.T)
        return ArrowheadPreconditioner.from_factors(
            origin, whitening @ factor, mean_jacobian @ factor, modes.factors, derivatives
        )


def build_joint_sampler(posterior: HierarchicalPosterior, backend: str) -> nuts.ChainSampler:
    """Sample the shared parameters and all tastes jointly by NUTS, through the preconditioner."""
    density, preconditioner = posterior.compile_density(backend), posterior.build_preconditioner()
    start, shared_count = np.zeros(density.size), len(preconditioner.shared_factor)
    geometry: nuts.PosteriorGeometry = "mostly normal" if posterior.has_many_tastes else "scaled"

    def sample_chains(settings: SamplerSettings, rng: np.random.Generator) -> Draws:
        trace, statistics = nuts.sample_density(
            density.function, start, settings, rng, geometry, preconditioner
        )
        variables = density.compute_variables(trace["shared"].reshape(-1, shared_count))
        named = split_chains({x: variables[x] for x in posterior.space.labels}, settings.chains)
        if posterior.pooled.data.persons is not None:
            named["taste"] = trace["latent"].reshape(settings.chains, -1, *posterior.taste_shape)
        sampler = nuts.SAMPLER_NAMES[backend]
        return posterior.label_draws(named, sample_stats=statistics, sampler=sampler)

    return sample_chains
