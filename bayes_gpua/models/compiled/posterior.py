"""Convert a choice model's posterior to the arrays that the compiled densities read."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from bayes_gpua.arrays import Arrays, Floats, Ints
from bayes_gpua.inference.distributions.link import PriorLink
from bayes_gpua.inference.gibbs.population import (
    HierarchicalLogit,
    Population,
    compute_person_coefficients,
    compute_shared_values,
    tabulate_shared_values,
)
from bayes_gpua.inference.gibbs.prior_table import compute_coordinates_of_point, tabulate_priors
from bayes_gpua.inference.parameters import ParameterSpace, ParameterValues, resolve_value
from bayes_gpua.kernels.panel_logit import LANE_COUNT, compute_panel_likelihood
from bayes_gpua.models.compiled.panel_design import PanelLayout, PanelUtility
from bayes_gpua.models.design.prior_scaling import apply_exp_link
from bayes_gpua.models.heterogeneity.random_coefficients.parameterization import (
    TasteDeviations,
    compute_partial_correlation_sds,
)
from bayes_gpua.models.likelihood.choice_posterior import ChoicePosterior

_MAX_PADDING_RATIO, _FEW_CELLS = 8, 500_000  # A block is as large as its largest person's data.
_MAX_SHARED_COUNT = 2000  # The metric is a dense matrix.
_NEST_SHIFT = 30.0  # Keeps a prior mean from changing sign, which its table cannot follow.
_PRIOR_TOLERANCE = 0.005  # Relative. The tables' own error is about 1e-4.
_LIKELIHOOD_TOLERANCE = 1e-4  # For each lane. The kernel's columns have single precision.


@dataclass(frozen=True, eq=False)
class CompiledPosterior:
    """A posterior whose utility is linear in each person's coefficients, as tables and columns.

    Attributes:
        pooled: The posterior without random coefficients.
        deviations: The random coefficients. A pooled model has none.
        model_space: All shared parameters.
    """

    pooled: ChoicePosterior
    deviations: TasteDeviations
    model_space: ParameterSpace

    def is_applicable(self) -> bool:
        """Return whether the compiled posterior is the model's own, and of a suitable shape.

        A user's model may have any utility, transform or prior, so this compares the two at a
        random state, and does not rely on declarations.
        """
        terms, space = self.pooled.terms, self.space
        has_relative_prior = any(x.relative_prior_sd for x in terms.by_name.values())
        links = [x.link for x in space.blocks if isinstance(x.link, PriorLink)]
        has_joint_prior = any(prior.is_joint for link in links for prior, _ in link.groups)
        is_tabulated = space.accepts_batches and not (has_relative_prior or has_joint_prior)
        is_small = space.hyperparameter_count + space.coefficient_count <= _MAX_SHARED_COUNT
        is_linear = terms.model.is_linear and self.deviations.is_elementwise
        if not (is_linear and is_tabulated and is_small and self._is_dense):
            return False
        rng, size = np.random.default_rng(0), space.hyperparameter_count
        position, regressors = self.draw_position(rng), self.draw_regressors(rng)
        # Move every coefficient far enough from zero to reveal a term that the kernel omits.
        scales = np.append(np.ones(size), np.sqrt(1 + self.model.table.information))
        position += rng.choice([-0.3, 0.3], len(scales)) * scales
        # Both tails reveal a prior that is shifted or truncated.
        tails = rng.choice([-3.0, 3.0], len(scales)) * (np.arange(len(scales)) < size)
        has_same_prior = all(self._has_same_prior(position + x) for x in (0, tails, -tails))
        return has_same_prior and self._has_same_likelihood(position, regressors)

    def draw_position(self, rng: np.random.Generator, jitter_sd: float = 0.3) -> Floats:
        """Return the pooled mode, with noise on the hyperparameters' z-scores."""
        space, best = self.space, self.pooled.posterior_mode
        z_scores = np.pad(best.z_scores, (0, space.hyperparameter_count - len(best.z_scores)))
        z_scores += rng.normal(0, jitter_sd, len(z_scores))
        values = space.compute_hyperparameters(z_scores)
        mean, sd = space.compute_prior_moments(values)
        point = best.mode.point + mean - self.model_space.compute_prior_moments(values)[0]
        return np.append(z_scores, compute_coordinates_of_point(self.model.table, point, mean, sd))

    def draw_regressors(self, rng: np.random.Generator) -> Floats:
        """Return each person's regressors, with tastes from the prior."""
        deviations = self.deviations
        regressors = np.zeros(
            (1 + len(deviations.traits) + deviations.taste_count, self.lane_count)
        )
        if deviations.taste_count:
            tastes = rng.standard_normal((deviations.taste_count, deviations.chooser_count))
            columns = np.vstack([np.ones_like(tastes[:1]), deviations.traits, tastes])
            regressors[:, self.layout.lane_of_person] = columns
        return regressors

    def compute_values(self, position: Floats, regressors: Floats) -> ParameterValues:
        """Return the parameters and each person's deviations, as the model reads them."""
        named = self.name_parameters(position[None])
        values = self.pooled.terms.fixed_hyperparameters | {name: x[0] for name, x in named.items()}
        values |= {x.name: named[x.name].reshape(1, -1) for x in self.space.blocks}
        tastes = regressors[1 + len(self.deviations.traits) :, self.layout.lane_of_person]
        return self.deviations.add_deviations(values, tastes[None])

    def name_parameters(self, positions: Floats) -> Arrays:
        """Convert `positions`, one in each row, to draws by name."""
        space, (table, population, _, _) = self.space, self.model
        outputs, _, coefficients, matrices = tabulate_shared_values(table, population, positions)
        hyperparameters = outputs[:, : space.hyperparameter_count]
        hyperparameters[:, population.slope_indices] *= positions[:, population.slope_indices]
        if len(population.correlation_indices):
            size, sd = len(population.sd_indices), hyperparameters[:, population.sd_indices, None]
            factors = matrices[..., -size:] / sd
            correlations = (factors @ factors.mT)[:, *np.tril_indices(size, -1)]
            hyperparameters[:, population.correlation_indices] = correlations
        named = self.utility.compute_values(coefficients)
        named |= {item.name: hyperparameters[:, x] for item, x in space.hyperparameter_slices}
        return {
            name: named[name][:, 0] if labels is None else named[name]
            for name, labels in space.labels.items()
        }

    def compute_model_points(self, positions: Floats) -> Floats:
        """Convert `positions` to scaled coefficients of `model_space`."""
        outputs, points, _, _ = tabulate_shared_values(*self.model[:2], positions)
        if self.space is not self.model_space:
            index = self.space.block_slices[list(self.space.labels).index("nest_scale")].start
            points[:, index] -= np.log(outputs[:, index - 3 * points.shape[1]])
        return points

    @cached_property
    def space(self) -> ParameterSpace:
        """`model_space`, with the nest's scale relative to the shrinkage of `w`.

        The choice of "none" determines the product of that scale and `w`, and the other choices
        the shrunken `w`. In the model's coordinates, η and ξ would lie on a narrow, curved ridge.
        """
        blocks = {block.name: block for block in self.model_space.blocks}
        nest = blocks.get("nest_scale")
        compute_scale = blocks["w"].column_scale if "w" in blocks else None
        if not (nest and nest.link is apply_exp_link and callable(compute_scale)):
            return self.model_space

        def compute_shift(values: ParameterValues) -> Floats:
            norm = np.linalg.norm(compute_scale(values), axis=-1, keepdims=True)
            return _NEST_SHIFT + np.log(norm)

        blocks["nest_scale"] = replace(
            nest,
            link=None,
            is_log=np.ones(1, bool),
            mean=lambda values: resolve_value(nest.mean, values) - compute_shift(values),
            column_scale=lambda values: np.exp(-compute_shift(values)),
        )
        return replace(self.model_space, blocks=list(blocks.values()))

    @cached_property
    def layout(self) -> PanelLayout:
        terms, has_persons = self.pooled.terms, self.deviations.taste_count > 0
        return PanelLayout.from_design(terms.design, terms.has_outside_nest, has_persons)

    @property
    def lane_count(self) -> int:
        return LANE_COUNT * len(self.layout.blocks)

    @cached_property
    def utility(self) -> PanelUtility:
        return PanelUtility(self.pooled.terms, self.deviations, self.space, self.layout)

    @cached_property
    def model(self) -> HierarchicalLogit:
        utility, names, size = self.utility, self.deviations.slices, self.deviations.taste_count
        slope_names, means = [f"{name}_trait" for name in names], utility.means
        table = tabulate_priors(self.space, *self._approximate_likelihood(), slope_names)
        signs = [self.deviations.tastes.lognormal.get(x, 1) for x in self.deviations.labels]
        population = Population(
            mean_map=np.ascontiguousarray(means[:-1].T),
            mean_offset=means[-1].copy(),
            lognormal_signs=utility.is_lognormal * np.array(signs, float),
            sd_indices=self._find_indices([f"{name}_sd" for name in names]),
            slope_indices=self._find_indices(slope_names).reshape(
                size, len(self.deviations.traits)
            ),
            correlation_indices=self._find_indices(["taste_correlation"]),
            correlation_scales=compute_partial_correlation_sds(size),
            nest_map=utility.nest_map[:-1].copy(),
            nest_offset=utility.nest_map[-1],
            identified=utility.identified,
        )
        return HierarchicalLogit(table, population, *utility.build_design())

    @property
    def _is_dense(self) -> bool:
        """Whether the padding of the blocks costs little, in rows and in H's pairs of rows."""
        power = 1 + bool(self.pooled.terms.hyperparameter_dependent_terms)
        sizes, task_counts = self.layout.blocks.T[:2]
        limit = _MAX_PADDING_RATIO * (self.pooled.design.layout.sizes**power).sum()
        return LANE_COUNT * sizes**power @ task_counts <= max(limit, _FEW_CELLS)

    def _approximate_likelihood(self) -> tuple[Floats, Floats]:
        """Return each scaled coefficient's marginal precision from the data, and its estimate."""
        best = self.pooled.posterior_mode
        mean, sd = self.pooled.space.compute_prior_moments(best.hyperparameters)
        variances = (best.mode.covariance_factor**2).sum(axis=1)
        # The floor bounds the estimate of a coefficient that the data hardly determine.
        information = np.maximum(1 / variances - 1 / sd**2, 0.01 / sd**2)
        deviations = (best.mode.point - mean) * (1 + 1 / (information * sd**2))
        estimates = deviations + self.space.compute_prior_moments(best.hyperparameters)[0]
        # Persons' deviations make choices more certain, and so less informative, than pooling does.
        return information * (0.5 if self.deviations.taste_count else 1), estimates

    def _has_same_prior(self, position: Floats) -> bool:
        space, (table, population, _, _) = self.space, self.model
        z_scores = position[: space.hyperparameter_count]
        priors = compute_shared_values(table, population, position).priors
        _, sd, mean = priors.outputs[len(z_scores) + 2 :].reshape(3, -1)
        moments = space.compute_prior_moments(space.compute_hyperparameters(z_scores))
        expected = space.compute_named_draws(z_scores[None], priors.point[None])
        actual = self.name_parameters(position[None])
        # A block's entry may be a small difference between two levels.
        margins = {x.name: _PRIOR_TOLERANCE * np.abs(actual[x.name]).max() for x in space.blocks}
        return np.allclose([mean, sd], moments, _PRIOR_TOLERANCE, 0) and all(
            np.allclose(x, expected[name], _PRIOR_TOLERANCE, margins.get(name, 0))
            for name, x in actual.items()
        )

    def _has_same_likelihood(self, position: Floats, regressors: Floats) -> bool:
        model, counts = self.model, self.pooled.design.weighted_counts
        by_row = self.pooled.compute_log_probabilities(self.compute_values(position, regressors))[0]
        expected = np.bincount(self.layout.lane_of_row, by_row * counts, self.lane_count)
        values = compute_shared_values(model.table, model.population, position)
        tastes = compute_person_coefficients(model.population, values.matrix @ regressors)
        arguments = (tastes, values.priors.coefficients, values.scalars)
        actual = compute_panel_likelihood(model.design, model.offsets, *arguments)[0]
        return np.allclose(actual, expected, _LIKELIHOOD_TOLERANCE, _LIKELIHOOD_TOLERANCE)

    def _find_indices(self, names: list[str]) -> Ints:
        slices = {item.name: indices for item, indices in self.space.hyperparameter_slices}
        indices = np.arange(self.space.hyperparameter_count)
        return np.concatenate([indices[:0], *(indices[slices.get(x, slice(0))] for x in names)])
