"""GP_UA (Takahashi and Morimura, 2015), which shrinks the utility of isolated options most."""

from dataclasses import dataclass, replace

import numpy as np
from scipy.spatial.distance import cdist

from bayes_gpua.arrays import Floats, Tensor
from bayes_gpua.data.choice.choice_data import ChoiceData
from bayes_gpua.errors import ModelError
from bayes_gpua.inference.parameters import (
    FLAT_PRIOR_SD,
    Hyperparameter,
    ParameterSpace,
    ParameterValues,
)
from bayes_gpua.inference.posterior import PosteriorSpec
from bayes_gpua.inference.priors import Exponential, LogNormal
from bayes_gpua.io.stored_types import register_stored_type
from bayes_gpua.kernels.kernel import get_array_namespace
from bayes_gpua.kernels.shrinkage import shrink_values
from bayes_gpua.messages import Argument
from bayes_gpua.models.design.choice_design import ChoiceDesign
from bayes_gpua.models.design.controls import build_control_terms
from bayes_gpua.models.design.encoder_state import EncoderState, group_columns_by_attribute
from bayes_gpua.models.design.term import BANDWIDTH_RATIO_PRIOR, Term
from bayes_gpua.models.design.transfer.terms import build_transfer_terms
from bayes_gpua.models.design.utility_terms import UtilityTerms
from bayes_gpua.models.features.smooth import Smooth
from bayes_gpua.models.similarity_model import SimilarityModel
from bayes_gpua.models.validation import require_positive
from bayes_gpua.results.protocols import Draw

_LARGE_TASK_SIZE = 100
_MAX_LARGE_TASK_COST = 500_000_000  # The sum of the cubed sizes of larger tasks: 62 tasks of 200.


@register_stored_type("GPUA")
@dataclass(frozen=True, kw_only=True, repr=False)
class GPUA(SimilarityModel):
    """The Gaussian process uncertainty aversion model of compromise and attraction effects.

    Utility is H(b + Φw), where Φ holds the options' features, H = I − η(ηI + R)⁻¹, and
    R = exp(−ξ · distance² / 2) is the similarity matrix of the task's options. With `eta`, `xi`
    and `c` all given, and `Linear` or `Fourier` features, the posterior is exactly the paper's
    objective, and has no tastes by default. With `transfer`, H applies to b alone, and the
    coefficient `assimilation` estimates its effect on Φw.

    Args:
        formula: The attributes, as in `"cost + np.log(time) + C(mode)"`.
        eta: η, the noise-to-signal ratio. A larger value shrinks an isolated option's utility
            more. None learns it.
        xi: ξ, the kernel's inverse squared length scale on standardized columns. None learns it.
        per_attribute: Whether to learn a ξ for each attribute (automatic relevance
            determination), as `xi_ratio` times the shared one.
        similarity: A formula of the columns that distance is measured on. None uses `formula`.
        features: The map from attributes to value: `Smooth()` (the default), `Linear()` or
            `Fourier()`.
        tastes: Preference heterogeneity: None, `RandomTastes()` or `LatentClasses(n)`. "auto" uses
            random coefficients if persons who chose more than once made a fifth of the choices.
        c: A ridge penalty, c‖w‖² / 2 on standardized columns, in place of the default prior on the
            coefficients. 0 is no penalty.
        transfer: Whether to add the terms for choice sets that were not in training: relational
            context, such as dominance, and a discrepancy. None adds them with `Smooth` features.
        controls: Whether to add, where the data call for them, terms for what else mimics context:
            tastes that vary by task, screen positions, and choice sets tailored to each person.
            None adds them with `Smooth` features.
        nest_outside: Whether the options other than "none" form a nest, so that context affects
            which option is chosen and not whether any is.
        constraints: Signs and orders that hold for everyone, by attribute: "increasing",
            "decreasing", "positive", "negative", or a list of levels from worst to best.
        scale: A formula of task or person covariates, such as `"C(source)"`, whose coefficients
            `log_scale` multiply the utility by their exponential.
        custom_terms: Functions of your own that add to the utility, each a `CustomTerm`.
        priors: Priors that replace the defaults, by their names in the summary and in the data's
            units.

    Raises:
        ModelError: An argument has the wrong type or is out of range.

    Example:
        >>> import bayes_gpua as bg
        >>> model = bg.GPUA("cpu", features=bg.Linear(), eta=0.1, xi=1, c=1)
        >>> fit = model.fit(bg.datasets.pc(), method="map", seed=1)
        >>> bool(bg.context_effect(fit, target="C", competitor="B", added="D").lower > 0)
        True
    """

    eta: float | None = None
    xi: float | None = None
    per_attribute: bool = False

    transforms_features = True
    has_symmetric_transform = True

    def __post_init__(self) -> None:
        super().__post_init__()
        require_positive("eta", self.eta)
        require_positive("xi", self.xi)

    def build_design_posterior(self, design: ChoiceDesign, data: ChoiceData) -> PosteriorSpec:
        sizes = design.layout.sizes[design.layout.sizes > _LARGE_TASK_SIZE]
        is_learned = None in (self.eta, self.xi) or self.per_attribute
        if is_learned and data.n_choices and (cost := (sizes**3.0).sum()) > _MAX_LARGE_TASK_COST:
            raise ModelError(
                f"{len(sizes):,} tasks have over {_LARGE_TASK_SIZE} options, and the cubes of "
                f"their sizes sum to {cost:,.0f}. Where GPUA learns its kernel, the limit is "
                f"{_MAX_LARGE_TASK_COST:,}. Fit a sample of the tasks.",
                t"Or give {Argument('eta')} and {Argument('xi')}, or use MultiScaleGPUA.",
            )
        return super().build_design_posterior(design, data)

    def build_hyperparameters(self, design: ChoiceDesign) -> list[Hyperparameter]:
        eta = Hyperparameter("eta", LogNormal(0.1, 1.5), self.eta)
        # This gives the similarity ρ of two close options the density 2ρ. A heavier tail would
        # reach bandwidths at which R is nearly the identity, where b diverges.
        xi_prior = Exponential(1 / design.encoder_state.decile_squared_distance)
        xi = Hyperparameter("xi", xi_prior, self.xi)
        if not self.per_attribute:
            return [eta, xi]
        ratios = Hyperparameter("xi_ratio", BANDWIDTH_RATIO_PRIOR, transform=_normalize_ratios)
        return [eta, xi, replace(ratios, labels=_group_coordinates(design)[0])]

    def build_terms(self, design: ChoiceDesign) -> list[Term]:
        sd = FLAT_PRIOR_SD if self._is_paper_objective and self.tastes is None else 1.0
        b = Term.from_column("b", design.inside_mask, prior_sd=sd, is_context=True)
        terms = self.features.build_terms(design)
        terms += build_transfer_terms(design) + build_control_terms(design, terms)
        if design.encoder_state.transfer_state is None:
            terms = [replace(term, is_transformed=term.name == "w") for term in terms]
        else:  # The term `assimilation` stands for the effect of H on w.
            terms = [self._shift_b_by_traits(term, design) for term in terms]
        return [replace(b, is_transformed=True), *terms]

    def transform_utility(self, x: Tensor, values: ParameterValues, design: ChoiceDesign) -> Tensor:
        """Multiply each task's values by its matrix H."""
        if self.per_attribute:
            ratios = values["xi_ratio"] @ _group_coordinates(design)[1]
            distances = ratios @ design.squared_differences
        else:
            distances = design.squared_distances
        return shrink_values(x, values["xi"] * distances, values["eta"], design.layout)

    def compute_min_column_scale(self, values: ParameterValues, design: ChoiceDesign) -> float:
        """Return the scale of H1 in a set of three with a duplicate, which is about the largest.

        The prior then bounds the effect of b in any set, whatever the spacings in training.
        """
        eta = values["eta"]
        return 0.47 * (2 / (2 + eta) - 1 / (1 + eta))

    def compute_perceived_utility(
        self, state: EncoderState, task: ChoiceData, queries: ChoiceData, draw: Draw
    ) -> tuple[Floats, Floats]:
        """Compute the chooser's posterior over utility given one task: the paper's equation 5.

        Returns:
            The mean, and the variance divided by σ², for each row of `queries`.
        """
        offered, queried = self.build_predictor(state, task), self.build_predictor(state, queries)
        values, is_inside = offered.build_parameter_values(draw), offered.design.inside_mask > 0
        options, points = offered.design.coordinates.T[is_inside], queried.design.coordinates.T
        xi = np.full(options.shape[1], values["xi"])
        if self.per_attribute:
            xi *= values["xi_ratio"] @ _group_coordinates(offered.design)[1]
        kernel, cross_kernel = (
            np.exp(-cdist(options, x, "sqeuclidean", w=xi) / 2) / values["eta"]
            for x in (options, points)
        )
        weights = np.linalg.solve(np.eye(len(options)) + kernel, cross_kernel)
        prior_mean = _sum_raw_terms(offered.terms, values, is_transformed=True)
        for term in self.features.build_terms(offered.design) if state.transfer_state else ():
            if _has_shifting_traits(term, offered.design):
                prior_mean += (values[term.name][0] * term.is_task_constant) @ term.columns
        mean = prior_mean[is_inside] @ weights
        mean += _sum_raw_terms(queried.terms, values, is_transformed=False)
        variance = 1 + 1 / values["eta"] - (cross_kernel * weights).sum(axis=0)
        return mean[queried.design.design_row_index], variance[queried.design.design_row_index]

    def _shift_b_by_traits(self, term: Term, design: ChoiceDesign) -> Term:
        """Multiply the traits in `w`, which would cancel, by b's column at the median η and ξ."""
        if not _has_shifting_traits(term, design):
            return term
        space = ParameterSpace(self.build_hyperparameters(design))
        medians = space.compute_hyperparameters(np.zeros(space.hyperparameter_count))
        likeness = self.transform_utility(design.inside_mask[None], medians, design)
        likeness -= 1 / (1 + medians["eta"])
        # As for b, the prior must bound the effect in sets where the column varies more.
        sd = design.compute_within_task_sd(likeness)[0] + 1e-6
        ratio = sd / np.hypot(sd, self.compute_min_column_scale(medians, design))
        return replace(
            term,
            columns=term.columns * np.where(np.c_[term.is_task_constant], likeness, 1),
            prior_sd=term.prior_sd * np.where(design.encoder_state.is_trait, ratio, 1),
        )

    @property
    def _is_paper_objective(self) -> bool:
        is_fixed = None not in (self.eta, self.xi, self.c) and not self.per_attribute
        return is_fixed and not isinstance(self.features, Smooth)


def _has_shifting_traits(term: Term, design: ChoiceDesign) -> bool:
    """Whether `term` has traits of a person, which without an outside option only shift b."""
    is_trait = term.is_task_constant
    return is_trait is not None and bool(is_trait.any()) and not design.encoder_state.has_outside


def _group_coordinates(design: ChoiceDesign) -> tuple[list[str], Floats]:
    state = design.encoder_state
    if state.similarity is not None:
        return group_columns_by_attribute(state.similarity)
    return group_columns_by_attribute(state.attributes, ~state.is_trait)


def _normalize_ratios(ratios: Tensor, _: ParameterValues) -> Tensor:
    """Scale to a geometric mean of 1, so that ξ alone sets the overall bandwidth."""
    xp = get_array_namespace(ratios)
    return ratios / xp.exp(xp.log(ratios).mean())


def _sum_raw_terms(terms: UtilityTerms, values: ParameterValues, *, is_transformed: bool) -> Floats:
    """Sum the terms inside H, or those outside it, without applying H."""
    raw = [x for x in terms.by_name.values() if x.is_transformed == is_transformed]
    zeros = np.zeros(terms.design.layout.row_count)
    return sum(
        (values[x.name][0] @ x.columns for x in raw if x.is_additive and x.is_standardized), zeros
    )
