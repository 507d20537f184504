"""The posterior of a latent class model, with class membership summed out."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, Self

import numpy as np

from bayes_gpua.arrays import Arrays, Floats, Tensor
from bayes_gpua.errors import ModelError, NotIdentifiedError
from bayes_gpua.inference.diagnostics import Note
from bayes_gpua.inference.draws import Draws, split_chains
from bayes_gpua.inference.evidence import ConditionalMode, LaplaceEvidence
from bayes_gpua.inference.methods.map_estimation import approximate_posterior, estimate_point
from bayes_gpua.inference.newton import MODE_TOLERANCE
from bayes_gpua.inference.parameters import (
    FLAT_PRIOR_SD,
    CoefficientBlock,
    HyperparameterDependent,
    ParameterSpace,
    ParameterValues,
    is_flat_prior,
)
from bayes_gpua.inference.posterior import PosteriorSpec, Postprocessor
from bayes_gpua.inference.variational_mixture import (
    DirichletMixture,
    MixtureComponents,
    VariationalBayes,
)
from bayes_gpua.kernels.softmax import log_mean_exp
from bayes_gpua.models.heterogeneity.latent_classes.likelihood import (
    CLASS_LOG_ODDS_SD,
    LatentClassLikelihood,
)
from bayes_gpua.models.heterogeneity.latent_classes.predictor import (
    LatentClassPredictor,
    draw_membership,
)
from bayes_gpua.models.likelihood.choice_posterior import ChoicePosterior

_MAX_COEFFICIENTS = 13_000  # The paper's largest mixture has 64 classes of 200.
_ONE_CHOICE_NOTE = Note(
    "one_choice",
    "Each person chose once, so the classes are weakly identified. Predictions for similar tasks "
    "may still be good. To interpret the classes, fit to several choices per person.",
)


@dataclass(frozen=True, eq=False, kw_only=True)
class LatentClassPosterior(PosteriorSpec):
    """`space` describes one class, and `evidence` and `posterior_mode` all non-empty classes.

    In the draws, `w_class` is by class, and `w` is its label-invariant population mean.
    """

    pooled: ChoicePosterior
    predictor: LatentClassPredictor

    @classmethod
    def from_pooled(cls, pooled: ChoicePosterior, predictor: LatentClassPredictor) -> Self:
        return cls(space=pooled.space, state=pooled.state, pooled=pooled, predictor=predictor)

    @property
    def shape(self) -> tuple[int, int]:
        """The number of classes, and of coefficients in each."""
        return self.predictor.class_count, self.space.coefficient_count

    @property
    def concentration(self) -> float:
        return self.pooled.terms.model.tastes.concentration or 1 / self.predictor.class_count

    @cached_property
    def likelihood(self) -> LatentClassLikelihood:
        persons = self.predictor.get_observations("person")
        mixture = DirichletMixture(self.shape[0], self.concentration, persons.effective_weights)
        return LatentClassLikelihood(self.pooled, persons, mixture)

    def check_data(self) -> list[Note]:
        if np.prod(self.shape) > _MAX_COEFFICIENTS:
            raise ModelError(
                f"{self.shape[0]} classes of {self.shape[1]} coefficients are over the limit of "
                f"{_MAX_COEFFICIENTS:,} in total. Use fewer classes or fewer features."
            )
        notes = self.pooled.check_data()
        return notes if self.pooled.data.is_linked else [*notes, _ONE_CHOICE_NOTE]

    def adapt_prior(self, notes: Sequence[Note]) -> Self:
        return self.from_pooled(self.pooled.adapt_prior(notes), self.predictor)

    def require_method(self, method: str) -> None:
        if method == "laplace":
            raise ModelError(
                'method="laplace" cannot check latent classes: their posterior is multimodal, and '
                'it would cover one mode. Use method="nuts", or "map" for an approximation.'
            )
        if method != "map" and self._has_flat_prior:
            raise ModelError(
                "With a flat prior, a mixture has no posterior: an empty class is unconstrained. "
                'Omit c=0, or use method="map".'
            )

    @cached_property
    def variational_optimum(self) -> MixtureComponents:
        """The best of several variational Bayes runs, at the pooled model's hyperparameters."""
        pooled, tastes = self.pooled.posterior_mode, self.pooled.terms.model.tastes
        optimizer = VariationalBayes(
            self.likelihood.mixture,
            partial(self.likelihood.compute_class_log_likelihoods, pooled.hyperparameters),
            *self.space.compute_prior_moments(pooled.hyperparameters),
            pooled.mode.expansion.information,
        )
        rng, center = np.random.default_rng(tastes.seed), pooled.mode.point
        starts = [optimizer.sample_initial_components(center, rng) for _ in range(tastes.starts)]
        return max(map(optimizer.maximize_elbo, starts), key=lambda classes: classes.elbo)

    @cached_property
    def evidence(self) -> LaplaceEvidence:
        return self.likelihood.build_evidence(self.variational_optimum)

    @cached_property
    def posterior_mode(self) -> ConditionalMode:
        if self.space.hyperparameter_count:
            best = self.evidence.maximize()
        else:
            best = self.evidence.find_conditional_mode(np.empty(0), None, MODE_TOLERANCE)
            best = replace(best, mode=replace(best.mode, point=best.mode.expansion.point))
        if self._has_flat_prior and (
            len(best.mode.point) < np.prod(self.shape)
            or (best.mode.covariance_factor**2).sum(axis=1).max() > FLAT_PRIOR_SD
        ):
            raise NotIdentifiedError(
                "With a flat prior, the data put no bound on the coefficients of some class. "
                "Omit c=0, or use fewer classes."
            )
        return best

    @cached_property
    def optimum(self) -> Arrays:
        """The point estimate by name, with class membership probabilities, as one draw."""
        best = self.posterior_mode
        return self.name_classes(best.z_scores, self.likelihood.unpack_classes(best.mode.point))

    @property
    def has_converged(self) -> bool:
        return self.posterior_mode.has_converged and self.posterior_mode.mode.is_stationary

    def name_classes(self, z_scores: Floats, classes: MixtureComponents) -> Arrays:
        classes = self._add_empty_classes(z_scores, classes)
        coefficients = classes.scaled_coefficients[None]
        named = self.build_named_draws(z_scores[None], coefficients, classes.alpha[None])
        if self.pooled.data.persons is not None:
            draw = {name: x[0] for name, x in named.items()}
            membership = self.predictor.compute_membership(draw)
            named["membership"] = self.predictor.map_to_persons(membership, draw).T[None]
        return split_chains(named, 1)

    def build_named_draws(self, z_scores: Floats, coefficients: Floats, sizes: Floats) -> Arrays:
        """Convert the sampler's coordinates to named parameters in the user's units.

        Args:
            z_scores: Shape (draw, hyperparameter).
            coefficients: Scaled coefficients, of shape (draw, class, coefficient).
            sizes: Unnormalized class shares, of shape (draw, class).
        """
        space, shares = self.pooled.space, sizes / sizes.sum(axis=1, keepdims=True)
        z_scores = np.repeat(z_scores, self.shape[0], axis=0)
        flat = space.compute_named_draws(z_scores, coefficients.reshape(shares.size, -1))
        by_class = {name: x.reshape(*shares.shape, *x.shape[1:]) for name, x in flat.items()}
        draws = {x.name: by_class[x.name][:, 0] for x in space.free_hyperparameters}
        for block in space.blocks:
            draws[f"{block.name}_class"] = by_class[block.name]
            draws[block.name] = np.einsum("dc,dc...->d...", shares, by_class[block.name])
        return draws | {"class_share": shares}

    def build_postprocessor(self) -> Postprocessor:
        def relabel_classes(draws: Draws, rng: np.random.Generator) -> Draws:
            pivot = {name: x[0, 0] for name, x in self.optimum.items()}
            relabeled = self.predictor.relabel_classes(draws.posterior, pivot, rng)
            return replace(draws, posterior=relabeled)

        return relabel_classes

    def declare_parameters(self) -> ParameterValues:
        import pymc as pm
        import pytensor.tensor as pt

        from bayes_gpua.inference.pymc_variables import declare_deterministic, declare_point

        size = self.shape[0] * self.shape[1]
        hyperparameters, point = declare_point(*self._approximate_all_classes())
        log_shares = pt.special.log_softmax(pt.concatenate([np.zeros(1), point[size:]]), axis=0)
        # The log odds are declared normal to whiten them. Replace that prior with the Dirichlet.
        log_normal = -0.5 * ((point[size:] / CLASS_LOG_ODDS_SD) ** 2).sum()
        pm.Potential("class_prior", self.concentration * log_shares.sum() - log_normal)
        points = point[:size].reshape((self.shape[0], -1))
        values = self.space.compute_values(hyperparameters, points)
        pm.modelcontext(None).add_coord("class", self._class_labels)
        pm.Deterministic("class_share", shares := pt.exp(log_shares), dims="class")
        for block in self.space.blocks:
            x, name = values[block.name], f"{block.name}_class"
            declare_deterministic(block.name, shares @ x, block.labels)
            pm.Deterministic(name, x[:, 0] if block.labels is None else x, dims=self._dims[name])
        return values | {"log_shares": log_shares[:, None]}

    def declare_named_parameters(self) -> ParameterValues:
        import pymc as pm

        from bayes_gpua.inference import named_variables as named

        (class_count, size), best = self.shape, self._approximate_all_classes()[1]
        values = named.declare_hyperparameters(self.space)
        (class_dim,) = named.declare_dims({"class": self._class_labels})
        shares = pm.Dirichlet("class_share", [self.concentration] * class_count, dims=class_dim)
        for block, part in named.sort_blocks(self.space):
            dims = named.declare_dims({f"{block.name}_dim": block.labels})
            indices = np.arange(class_count * size).reshape(class_count, size)[:, part].ravel()
            by_class = named.declare_block(
                _repeat_block(block, class_count),
                [class_dim, *dims],
                values,
                named.select_marginal(best, indices),
            )
            # Each class reads the mean, so that `pm.do` on the mean shifts all the classes.
            mean = pm.Deterministic(block.name, shares @ by_class, dims=dims or None)
            by_class = by_class + (mean - shares @ by_class)
            values[block.name] = values[f"{block.name}_class"] = by_class.reshape((class_count, -1))
        return values | {"class_share": shares, "log_shares": pm.math.log(shares)[:, None]}

    def compute_log_likelihood(self, values: ParameterValues) -> Tensor:
        return self._compute_log_likelihoods(values).sum()

    def declare_observations(self, values: ParameterValues) -> None:
        if self.pooled.data.is_linked:
            self.pooled.declare_linked_choices(
                values, self._compute_log_likelihoods, self.predictor
            )
        else:
            mixed = self._sum_classes(self.pooled.compute_log_probabilities(values), values)
            self.pooled.declare_choices(mixed, self.predictor.get_observations().efficiency)

    def sample_prior(self, rng: np.random.Generator) -> tuple[Arrays, list[str]]:
        z_scores = rng.standard_normal(self.space.hyperparameter_count)
        mean, sd = self.space.compute_prior_moments(self.space.compute_hyperparameters(z_scores))
        coefficients = rng.normal(mean, sd, size=(1, *self.shape))
        shares = rng.dirichlet(np.full(self.shape[0], self.concentration), 1)
        named = self.build_named_draws(z_scores[None], coefficients, shares)
        draw = {x: named[x].ravel() if rows else named[x][0] for x, rows in self.labels.items()}
        return draw, [f"{name}_class" for name in self.pooled.sample_prior(rng)[1]]

    @property
    def labels(self) -> dict[str, Sequence[str] | None]:
        classes = self._class_labels
        labels: dict[str, Sequence[str] | None] = {"class_share": classes}
        for block in self.space.blocks:
            rows = [f"{index}, {label}" for index in classes for label in block.labels or ()]
            labels[f"{block.name}_class"] = rows or classes
        return labels | {item.name: item.labels for item in self.space.free_hyperparameters}

    @property
    def is_whitened(self) -> bool:
        return False

    def label_draws(self, posterior: Arrays, **groups: Any) -> Draws:
        draws = super().label_draws(posterior, **groups)
        dims, coords = {**draws.dims, **self._dims}, {**draws.coords, "class": self._class_labels}
        unlisted = [*draws.unlisted, *(f"{name}_class" for name in draws.unlisted)]
        if (persons := self.pooled.data.persons) is not None:
            dims["membership"], coords["person"] = ["person", "class"], [str(x) for x in persons]
            unlisted.append("membership")
        return replace(draws, dims=dims, coords=coords, unlisted=unlisted)

    @property
    def _class_labels(self) -> list[str]:
        return [str(index + 1) for index in range(self.predictor.class_count)]

    @property
    def _dims(self) -> dict[str, list[str]]:
        """The dimensions of each parameter that has a class axis."""
        dims = {"class_share": ["class"]}
        for x in self.space.blocks:
            dims[f"{x.name}_class"] = ["class"] if x.labels is None else ["class", f"{x.name}_dim"]
        return dims

    @property
    def _has_flat_prior(self) -> bool:
        medians = self.space.compute_hyperparameters(np.zeros(self.space.hyperparameter_count))
        return bool(is_flat_prior(self.space.compute_prior_moments(medians)[1]).any())

    def _add_empty_classes(self, z_scores: Floats, classes: MixtureComponents) -> MixtureComponents:
        """Return every class by decreasing share, with the empty ones at their prior mean."""
        order = np.argsort(-classes.alpha, kind="stable")
        empty_count = self.shape[0] - len(order)
        mean = self.space.compute_prior_moments(self.space.compute_hyperparameters(z_scores))[0]
        return MixtureComponents(
            np.vstack([classes.scaled_coefficients[order], np.tile(mean, (empty_count, 1))]),
            np.append(classes.alpha[order], [self.concentration] * empty_count),
        )

    def _approximate_all_classes(self) -> tuple[ParameterSpace, ConditionalMode]:
        """Return the joint space of all classes, and the normal approximation about the optimum."""
        z_scores = self.posterior_mode.z_scores
        classes = self.likelihood.unpack_classes(self.posterior_mode.mode.point)
        evidence = self.likelihood.build_evidence(self._add_empty_classes(z_scores, classes))
        result = evidence.find_conditional_mode(z_scores, None, np.inf)  # Takes no Newton step.
        mode = replace(result.mode, point=result.mode.expansion.point)
        return evidence.space, replace(result, mode=mode)

    def _compute_log_likelihoods(self, values: ParameterValues) -> Tensor:
        """Compute each unique person's weighted log-likelihood."""
        persons = self.predictor.get_observations("person")
        by_class = persons.sum_by_observation(self.pooled.compute_log_probabilities(values))
        return self._sum_classes(by_class, values) * persons.effective_weights

    def _sum_classes(self, log_likelihoods: Tensor, values: ParameterValues) -> Tensor:
        return log_mean_exp(log_likelihoods + values["log_shares"]) + np.log(self.shape[0])


@estimate_point.register
def _get_class_optimum(posterior: LatentClassPosterior, rng: np.random.Generator) -> Arrays:
    if posterior.space.hyperparameter_count:
        return posterior.optimum
    return posterior.name_classes(np.empty(0), posterior.variational_optimum)


@approximate_posterior.register
def _approximate_classes(
    posterior: LatentClassPosterior, draw_count: int, rng: np.random.Generator
) -> Draws:
    """Take Laplace draws of the non-empty classes, and prior draws of the empty ones."""
    best, unpack_classes = posterior.posterior_mode, posterior.likelihood.unpack_classes
    order = np.argsort(-unpack_classes(best.mode.point).alpha, kind="stable")
    z_scores, points = posterior.evidence.sample_parameters(best, draw_count, rng)
    coefficients = np.empty((draw_count, *posterior.shape))
    alpha = rng.gamma(posterior.concentration, size=coefficients.shape[:2])
    for index, classes in enumerate(map(unpack_classes, points)):
        coefficients[index, : len(order)] = classes.scaled_coefficients[order]
        alpha[index, : len(order)] = classes.alpha[order]
    empty = coefficients[:, len(order) :]
    empty[:] = rng.normal(*posterior.space.compute_prior_moments(best.hyperparameters), empty.shape)
    named = posterior.build_named_draws(z_scores, coefficients, alpha)
    if "membership" in posterior.optimum:
        probabilities = posterior.optimum["membership"][0, 0].T
        named["membership"] = np.array([draw_membership(probabilities, rng) for _ in points])
    return posterior.label_draws(split_chains(named, 1), optimum=posterior.optimum)


def _repeat_block(block: CoefficientBlock, class_count: int) -> CoefficientBlock:
    """Build the block `<name>_class`, which holds the coefficients of each class in turn."""

    def repeat_setting(setting: HyperparameterDependent) -> HyperparameterDependent:
        if callable(setting):
            return lambda values: repeat_setting(setting(values))
        return (setting * np.ones(block.size))[..., np.tile(np.arange(block.size), class_count)]

    def apply_link(points: Tensor) -> Tensor:
        assert block.link is not None
        return block.link(points.reshape((-1, block.size))).reshape(points.shape)

    return replace(
        block,
        name=f"{block.name}_class",
        basis=np.kron(np.eye(class_count), block.basis).astype(float),
        sd=repeat_setting(block.sd),
        mean=repeat_setting(block.mean),
        column_scale=repeat_setting(block.column_scale),
        link=block.link and apply_link,
        offset=np.tile(block.offset * np.ones(len(block.basis)), class_count),
        is_log=None if block.is_log is None else np.tile(block.is_log, class_count),
    )
