"""The posterior of a pooled choice model, in which everyone has the same coefficients."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any, Self

import numpy as np

from bayes_gpua.arrays import Floats, Ints, Tensor
from bayes_gpua.data.choice.choice_data import ChoiceData
from bayes_gpua.errors import ChoiceDataError, ModelError, NotIdentifiedError
from bayes_gpua.inference.diagnostics import Note
from bayes_gpua.inference.distributions.link import compute_link_curvature, get_prior_links
from bayes_gpua.inference.evidence import LaplaceEvidence
from bayes_gpua.inference.newton import QuadraticExpansion, run_newton
from bayes_gpua.inference.parameters import (
    FLAT_PRIOR_SD,
    Hyperparameter,
    ParameterSpace,
    ParameterValues,
    format_row_names,
    override_priors,
)
from bayes_gpua.inference.posterior import PosteriorSpec
from bayes_gpua.kernels.finite_differences import estimate_derivative
from bayes_gpua.kernels.kernel import get_array_namespace
from bayes_gpua.kernels.softmax import (
    build_differenced_design,
    compute_logit_log_likelihood,
    log_softmax,
    softmax,
)
from bayes_gpua.messages import Argument
from bayes_gpua.models.design import identification
from bayes_gpua.models.design.choice_design import ChoiceDesign
from bayes_gpua.models.design.logit_expansion import center_gradients, expand_logit_likelihood
from bayes_gpua.models.design.prior_scaling import (
    PriorScaling,
    build_coefficient_block,
    multiply_setting,
)
from bayes_gpua.models.design.utility_terms import UtilityTerms
from bayes_gpua.models.likelihood.subsampled_evidence import SubsampledEvidence
from bayes_gpua.models.likelihood.unique_observations import UniqueObservations
from bayes_gpua.results.protocols import ChoicePredictor, Draw

_MAX_WIDENINGS = 4
_MAX_SLICE_DIMENSION = 12
_COSTLY_CELLS = 200_000
_MAX_BATCH_CELLS = 1_000_000
_MIN_BATCH_SIZE = 16
_NORMAL_CHOICES_PER_COEFFICIENT = 400
_LARGE_DESIGN_CELLS = 10_000_000
_MIN_SUBSAMPLED_ROWS = 20_000
_MIN_SUBSAMPLED_ROWS_PER_COEFFICIENT = 80
_PATH_TOLERANCE = 1e-4  # In total log-likelihood.
_MAX_UTILITY_VARIANCE = 0.02  # The Hessian is reused until the utilities change by this much.


@dataclass(frozen=True, eq=False, kw_only=True)
class ChoicePosterior(PosteriorSpec):
    terms: UtilityTerms
    data: ChoiceData
    prior_scaling: PriorScaling
    is_starting_point: bool = False  # Whether the mode only starts the search of a larger model.
    # The last hyperparameters and their design matrix, which every Newton iteration reuses.
    _design_cache: list[Any] = field(default_factory=lambda: [None, None], init=False, repr=False)

    @classmethod
    def from_terms(cls, terms: UtilityTerms, data: ChoiceData) -> Self:
        model, all_terms = terms.model, terms.by_name.values()
        prior_sds = {
            term.prior_sd.name: term.prior_sd
            for term in all_terms
            if isinstance(term.prior_sd, Hyperparameter)
            and not (term.is_penalized and model.c is not None)
        }
        hyperparameters = override_priors(
            [*terms.hyperparameters, *prior_sds.values()], model.priors
        )
        scaling = PriorScaling(terms, hyperparameters)
        priors = dict(terms.priors)
        if model.c == 0:  # Without a prior, nothing else would bound these.
            names = terms.design.encoder_state.column_names[
                identification.find_inert_columns(terms)
            ]
            priors = dict.fromkeys(format_row_names("w", names.tolist()), 0.0) | priors
        blocks = [build_coefficient_block(x, scaling, model.c, priors) for x in all_terms]
        space, state = ParameterSpace(hyperparameters, blocks), terms.design.encoder_state
        return cls(space=space, state=state, terms=terms, data=data, prior_scaling=scaling)

    @property
    def design(self) -> ChoiceDesign:
        return self.terms.design

    def check_data(self) -> list[Note]:
        model, design = self.terms.model, self.design
        if not self.data.n_choices:
            raise ChoiceDataError(
                "These tasks are scenarios, with no choices to fit.",
                t"Give {Argument('choice')} or {Argument('count')}.",
            )
        if all(block.name == "offset" for block in self.space.blocks):
            raise NotIdentifiedError("The formula has no attributes. Name at least one column.")
        if model.custom_terms:
            self._require_finite_utility()
        if not model.uses_distances and not model.features.mixes_columns:
            identification.reject_task_constant_attributes(design, self.data.roles.option)
        notes = identification.check_attribute_identification(self.terms)
        if model.has_context:
            terms = [term for term in self.terms.by_name.values() if term.is_context]
            names = tuple(term.name for term in terms)
            notes += identification.check_context_identification(
                design, names, model.uses_distances
            )
            is_flat = any(term.prior_sd is FLAT_PRIOR_SD for term in terms)
            if is_flat and notes and notes[-1].kind == "no_context":
                raise NotIdentifiedError(notes[-1].text)
        return notes + model.check_identification(design)

    def _require_finite_utility(self) -> None:
        medians = self.space.compute_hyperparameters(np.zeros(self.space.hyperparameter_count))
        values = self.space.compute_values(medians, self.space.compute_initial_point(medians)[None])
        is_finite = np.isfinite(self.terms.compute_utility(values)[0, self.design.design_row_index])
        if not is_finite.all():
            raise ModelError(
                f"A custom term is not finite in {self.data.describe_rows(~is_finite)}, at the "
                "initial parameter values. Check for a log of zero or a division by zero, and "
                "give a parameter that must be positive a positive prior."
            )

    def adapt_prior(self, notes: Sequence[Note]) -> Self:
        """Widen each default prior that the mode exceeds, as it does on near-certain choices."""
        model, posterior = self.terms.model, self
        if model.c is not None or model.priors or any(x.kind == "separation" for x in notes):
            return self
        for _ in range(_MAX_WIDENINGS):
            best, space = posterior.posterior_mode, posterior.space
            ratios = np.abs(best.mode.point) / space.compute_prior_moments(best.hyperparameters)[1]
            ratios[space.is_log] = 0
            blocks, is_widened = list(space.blocks), False
            for index, block in enumerate(space.blocks):
                term, ratio = self.terms.by_name[block.name], ratios[space.block_slices[index]]
                if term.is_penalized and isinstance(term.prior_sd, np.ndarray) and ratio.max() > 2:
                    sd = multiply_setting(np.maximum(2 * ratio, 1), block.sd)
                    blocks[index], is_widened = replace(block, sd=sd), True
            if not is_widened:
                break
            posterior = replace(posterior, space=replace(space, blocks=blocks))
        return posterior

    @property
    def evidence(self) -> LaplaceEvidence:
        terms, size = self.terms, self.space.coefficient_count
        min_row_count = max(_MIN_SUBSAMPLED_ROWS, _MIN_SUBSAMPLED_ROWS_PER_COEFFICIENT * size)
        is_supported = self.is_affine and terms.model.has_symmetric_transform
        is_large = self.design.layout.row_count > min_row_count
        if not (is_supported and is_large and terms.is_transform_learned):
            # Numerical Jacobians would make the search cost more than that larger model's.
            is_costly = not self.is_affine and size * self.design.layout.row_count > _COSTLY_CELLS
            return replace(super().evidence, is_searched=not (self.is_starting_point and is_costly))
        sample = replace(self, terms=self.prior_scaling.sample_terms)
        return SubsampledEvidence(
            self.space,
            self.expand_log_likelihood,
            terms,
            sample.expand_log_likelihood,
            lambda hyperparameters: sample.compute_design_matrix(hyperparameters)[1:],
        )

    def expand_log_likelihood(
        self,
        hyperparameters: ParameterValues,
        point: Floats,
        counts: Floats | None = None,
        information: Floats | None = None,
    ) -> QuadraticExpansion:
        """Expand about `point`. `counts` replaces the design's weighted counts.

        Passing the `information` of a nearby point saves computing it, which is most of the work.
        """
        utility, jacobian, basis = self.linearize_utility(hyperparameters, point)
        raw = expand_logit_likelihood(point, utility, jacobian, self.design, counts, information)
        gradient = raw.gradient @ basis
        if information is None:
            information = basis.T @ raw.information @ basis
            information += compute_link_curvature(self.space, point, gradient)
        return replace(raw, gradient=gradient, information=information)

    def compute_log_likelihood(self, values: ParameterValues) -> Tensor:
        terms, design, coefficients = self.terms, self.design, np.empty(0)
        offset = terms.compute_offset(values) if terms.is_linear else terms.compute_utility(values)
        if terms.is_linear and terms.constant_terms:
            centered = terms.center_outside_constant(values)
            blocks = [centered[term.name][0] for term in terms.constant_terms]
            coefficients = get_array_namespace(*blocks).concatenate(blocks)
        return compute_logit_log_likelihood(
            coefficients, self._differenced_design, offset, design.weighted_counts, design.layout
        )

    @cached_property
    def _differenced_design(self) -> np.ndarray:
        terms, design = self.terms, self.design
        matrix = terms.constant_design_matrix if terms.is_linear else design.centered_columns[:0]
        return build_differenced_design(matrix, design.layout)

    @property
    def averages_predictions(self) -> bool:
        """Penalized likelihood is a point estimate, and a nonlinear utility is far from normal."""
        model = self.terms.model
        is_point_estimate = model.c == 0 or (model.c and not self.space.hyperparameter_count)
        return model.is_linear and not is_point_estimate

    @property
    def is_whitened(self) -> bool:
        return super().is_whitened and self.is_affine

    @cached_property
    def is_affine(self) -> bool:
        """Whether the utility is affine in a point, given the hyperparameters."""
        return self.terms.is_linear and not (self.space.is_log.any() or get_prior_links(self.space))

    @property
    def supports_slice_sampling(self) -> bool:
        """A hyperparameter could make a funnel, which only NUTS's divergences would reveal."""
        is_small = self.space.coefficient_count <= _MAX_SLICE_DIMENSION
        return is_small and not self.space.hyperparameter_count

    @property
    def sampler_defaults(self) -> dict[str, Any]:
        defaults, size = super().sampler_defaults, self.space.coefficient_count
        if self.is_whitened:
            is_large = size * self.design.layout.row_count > _LARGE_DESIGN_CELLS
            return defaults | ({"draws": 400, "tune": 80} if is_large else {})
        if self.terms.is_linear and self.data.n_choices >= _NORMAL_CHOICES_PER_COEFFICIENT * size:
            # Only the hyperparameters are then far from normal.
            return defaults | {"tune": 300, "target_accept": 0.9}
        return defaults

    def compute_log_probabilities(self, values: ParameterValues) -> Tensor:
        """Compute each design row's log choice probability. Shape: (batch, row)."""
        return log_softmax(self.terms.compute_utility(values), self.design.layout)

    def compute_batch_log_likelihood(
        self, hyperparameters: ParameterValues, points: Floats
    ) -> Floats:
        if (size := _MAX_BATCH_CELLS // self.design.layout.row_count) < _MIN_BATCH_SIZE:
            return super().compute_batch_log_likelihood(hyperparameters, points)
        totals = []
        for batch in np.split(points, range(size, len(points), size)):
            values = self.space.compute_values(hyperparameters, batch)
            totals.append(self.compute_log_probabilities(values) @ self.design.weighted_counts)
        return np.concatenate(totals)

    def declare_observations(self, values: ParameterValues) -> None:
        self.declare_choices(self.terms.compute_utility(values)[0])

    def declare_choices(self, utility: Tensor, efficiency: float = 1.0) -> None:
        """Add the observed variable `choice`, given each design row's utility."""
        from bayes_gpua.models.likelihood.choice_distribution import Choice

        rows, weights = self.design.design_row_index, efficiency * self.data.weights
        Choice("choice", utility[rows], self.data, weights=weights)

    def declare_linked_choices(
        self,
        values: ParameterValues,
        compute_log_likelihood: Callable[[ParameterValues], Tensor],
        predictor: ChoicePredictor,
    ) -> None:
        """Add `choice` with a log-likelihood by person. Its draws are those of new individuals."""
        from bayes_gpua.inference.named_variables import declare_dims, declare_responses

        def draw_choices(draw: Draw, rng: np.random.Generator) -> Ints:
            return self.data.with_counts(predictor.simulate_counts(draw, rng)).chosen_indices

        observed = self.data.chosen_indices
        dims = declare_dims({"observation": range(len(observed))})
        declare_responses("choice", observed, dims, values, compute_log_likelihood, draw_choices)

    def compute_score_covariance(
        self, hyperparameters: ParameterValues, point: Floats
    ) -> Floats | None:
        if not self.data.is_panel and np.ptp(self.data.weights) < 1e-9:
            return None
        persons = UniqueObservations.from_data(self.data, self.design, "person")
        scores = self.compute_scores(hyperparameters, point, persons) * persons.weights
        return (scores * persons.multiplicities) @ scores.T

    def compute_scores(
        self, hyperparameters: ParameterValues, point: Floats, observations: UniqueObservations
    ) -> Floats:
        """Compute the unweighted log-likelihood gradients. Shape: (coefficient, observation)."""
        layout = self.design.layout
        _, jacobian, basis = self.linearize_utility(hyperparameters, point)
        values = self.space.compute_values(hyperparameters, point[None])
        probabilities = softmax(self.terms.compute_utility(values), layout)[0]
        # One column at a time, since centering copies its input twice.
        centered = (center_gradients(x[None], probabilities, layout) for x in jacobian)
        return basis.T @ np.concatenate([*map(observations.sum_by_observation, centered)])

    def linearize_utility(
        self, hyperparameters: ParameterValues, point: Floats
    ) -> tuple[Floats, Floats, Floats]:
        """Return `utility, jacobian, basis`, where the Jacobian in `point` is `basis.T @ jacobian`.

        A nonlinear model is differentiated numerically, so it needs no derivatives of its own.
        """
        terms, identity = self.terms, np.eye(len(point))
        if self.is_affine:
            matrix, basis, offset = self.compute_design_matrix(hyperparameters)
            return (basis @ point + offset) @ matrix, matrix, basis
        if terms.model.is_linear and not (terms.scale.terms or terms.model.custom_terms):
            stack_coefficients = partial(self._stack_coefficients, hyperparameters)
            basis = estimate_derivative(stack_coefficients, point, identity).T
            if terms.has_outside_nest:
                values = self.space.compute_values(hyperparameters, point[None])
                return *terms.differentiate_nested_utility(
                    terms.center_outside_constant(values)
                ), basis
            matrix = self.compute_design_matrix(hyperparameters)[0]
            return stack_coefficients(point[None])[0] @ matrix, matrix, basis

        def compute_utility(points: Floats) -> Floats:
            values = self.space.compute_values(hyperparameters, points)
            return self.terms.compute_unmasked_utility(values)

        cell_count = len(point) * self.design.layout.row_count
        batches = np.array_split(identity, min(len(point), 1 + cell_count // _MAX_BATCH_CELLS))
        jacobian = np.concatenate([estimate_derivative(compute_utility, point, x) for x in batches])
        return compute_utility(point[None])[0], jacobian, identity

    def compute_design_matrix(self, hyperparameters: ParameterValues) -> tuple[Floats, ...]:
        """Return `matrix, basis, offset`: affine utility is (basis @ point + offset) @ matrix."""
        if self._design_cache[0] is not hyperparameters:
            matrix = self.terms.compute_design_matrix(hyperparameters)
            points = np.eye(self.space.coefficient_count + 1)[:, 1:]
            images = self._stack_coefficients(hyperparameters, points)
            self._design_cache[:] = hyperparameters, (matrix, (images[1:] - images[0]).T, images[0])
        return self._design_cache[1]

    def _stack_coefficients(self, hyperparameters: ParameterValues, points: Floats) -> Floats:
        """Map points to the coefficients of the design matrix, of shape (batch, column)."""
        values = self.space.compute_values(hyperparameters, points)
        values = self.terms.center_outside_constant(values)
        return np.hstack([values[name] for name in self.terms.by_name])


def compute_regularization_path(spec: ChoicePosterior, penalties: Floats) -> Iterator[Draw]:
    """Yield the mode for each penalty `c`, warm-starting Newton's method from the previous one.

    Args:
        spec: The posterior at `penalties[0]`, with no free hyperparameters and no user priors.
        penalties: Positive, and best in decreasing order.
    """
    space, terms = spec.space, spec.terms.by_name
    fixed = space.compute_hyperparameters(np.empty(0))
    mean, sd = space.compute_prior_moments(fixed)
    is_penalized = np.concatenate([[terms[x.name].is_penalized] * x.size for x in space.blocks])
    is_penalized &= ~space.is_log
    expansion = exact = spec.expand_log_likelihood(fixed, space.compute_initial_point(fixed))

    def expand_log_likelihood(point: Floats) -> QuadraticExpansion:
        nonlocal exact
        step = point - exact.point
        if step @ exact.information @ step < _MAX_UTILITY_VARIANCE * spec.data.n_choices:
            return spec.expand_log_likelihood(fixed, point, information=exact.information)
        exact = spec.expand_log_likelihood(fixed, point)
        return exact

    for penalty in penalties:
        prior_sd = sd * np.where(is_penalized, np.sqrt(penalties[0] / penalty), 1)
        mode = run_newton(expand_log_likelihood, expansion, mean, prior_sd, _PATH_TOLERANCE)
        expansion = mode.expansion
        draws = space.compute_named_draws(np.empty((1, 0)), mode.point[None])
        yield {name: values[0] for name, values in draws.items()}
