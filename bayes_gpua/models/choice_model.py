"""The base class of every choice model, and the library's extension point."""

from dataclasses import KW_ONLY, dataclass, field, replace
from typing import Any

from bayes_gpua.data.choice.choice_data import ChoiceData
from bayes_gpua.data.ranking.ranking_data import RankingData
from bayes_gpua.errors import ChoiceDataError, ModelError
from bayes_gpua.inference.posterior import PosteriorSpec
from bayes_gpua.messages import Argument
from bayes_gpua.models.compiled import samplers  # noqa: F401  # Registers the samplers.
from bayes_gpua.models.custom_term import CustomTerm
from bayes_gpua.models.design.choice_design import ChoiceDesign, add_training_statistics
from bayes_gpua.models.design.constraints import Increments, validate_constraints
from bayes_gpua.models.design.encoder import FormulaEncoder
from bayes_gpua.models.design.encoder_state import EncoderState
from bayes_gpua.models.design.identification import reject_undeclared_outside_option
from bayes_gpua.models.design.term import Features
from bayes_gpua.models.design.utility_scale import fit_scale_encoder
from bayes_gpua.models.design.utility_terms import UtilityModel, UtilityTerms
from bayes_gpua.models.features.linear import Linear
from bayes_gpua.models.heterogeneity.tastes import Tastes
from bayes_gpua.models.likelihood.choice_posterior import ChoicePosterior
from bayes_gpua.models.likelihood.pooled_predictor import PooledPredictor
from bayes_gpua.models.likelihood.ranking import sequential_choice
from bayes_gpua.models.validation import require_positive


@dataclass(frozen=True, repr=False)
class ChoiceModel(UtilityModel):
    """A model in which the choice probabilities are the softmax of a utility.

    A subclass defines the utility, and inherits fitting, heterogeneity, prediction and simulation.
    It overrides `build_terms` for a utility that is linear in its coefficients; also
    `build_hyperparameters` and `transform_utility` for a linear operator with hyperparameters; or
    `compute_utility` for anything else.

    Args:
        formula: The attributes, as in `"cost + np.log(time) + C(mode)"`.
        features: The map from attributes to value: `Linear()` (the default), `Smooth()` or
            `Fourier()`.
        tastes: Preference heterogeneity: None, `RandomTastes()` or `LatentClasses(n)`.
        c: A ridge penalty, c‖w‖² / 2 on standardized columns, in place of the default prior on the
            coefficients. 0 is no penalty.
        nest_outside: Whether the options other than "none" form a nest, so that context affects
            which option is chosen and not whether any is.
        constraints: Signs and orders that hold for everyone, by attribute: "increasing",
            "decreasing", "positive", "negative", or a list of levels from worst to best.
        scale: A formula of task or person covariates, such as `"C(source)"`, whose coefficients
            `log_scale` multiply the utility by their exponential.
        custom_terms: Functions of your own that add to the utility, each a `CustomTerm`.
        priors: Priors that replace the defaults, by their names in the summary and in the data's
            units.

    Attributes:
        is_linear: Whether `compute_utility` is the sum of the terms.
        has_context: Whether the odds between two options can depend on the rest of the choice set.
        uses_distances: Whether context acts through the distances between options.
        transforms_features: Whether the term `w` passes through `transform_utility`, where even
            a task-constant column has an effect.
        has_symmetric_transform: Whether `transform_utility` is a symmetric matrix, which allows a
            faster search over its hyperparameters on large data.
        uses_utility_in_inclusive_value: Whether the outside nest's inclusive value uses the whole
            utility, or only its context-free terms.
        compares_part_worths: Whether main effects act only through differences between options.
        tastes_target_accept: The default `target_accept` with many persons' random coefficients.

    Raises:
        ModelError: An argument has the wrong type or is out of range.
    """

    formula: str
    _: KW_ONLY
    features: Features = field(default_factory=Linear)

    def __post_init__(self) -> None:
        super().__post_init__()
        require_positive("c", self.c, allow_zero=True)
        if not isinstance(self.features, Features):
            raise ModelError(
                f"features must be Linear(), Smooth() or Fourier(), not {self.features!r}."
            )
        if not (isinstance(self.tastes, Tastes) or self.tastes in (None, type(self).tastes)):
            raise ModelError(
                f"tastes must be None, RandomTastes() or LatentClasses(n), not {self.tastes!r}."
            )
        self._validate_custom_terms()
        object.__setattr__(self, "constraints", validate_constraints(self.constraints or {}))
        if self.constraints and self.features.mixes_columns:
            raise ModelError(
                "constraints needs a coefficient for each attribute, and Fourier features mix the "
                "attributes. Use Linear() or Smooth()."
            )

    def _validate_custom_terms(self) -> None:
        given = self.custom_terms or ()
        terms = tuple(given) if isinstance(given, list | tuple) else (given,)
        if not all(isinstance(term, CustomTerm) for term in terms):
            raise ModelError(f"custom_terms must list CustomTerm(function, priors), not {given!r}.")
        object.__setattr__(self, "custom_terms", terms or None)
        if terms and self.is_linear:
            object.__setattr__(self, "is_linear", False)

    @property
    def similarity_formula(self) -> str | None:
        """The formula of `design.coordinates`, or None if they are the attributes."""
        return None

    def fit_extra_encoder(self, data: Any) -> Any:
        """Fit an encoder whose `compute_columns(data)` become `design.extra_columns`."""
        return None if self.scale is None else fit_scale_encoder(self.scale, data)

    def build_training_design(self, data: ChoiceData) -> ChoiceDesign:
        """Fit the encoders and the feature map to `data`, and build its design matrix."""
        if not isinstance(data, ChoiceData):
            raise ChoiceDataError(
                f"{type(self).__name__} needs ChoiceData, not a {type(data).__name__}. Read a "
                "table with ChoiceData.from_long or ChoiceData.from_wide."
            )
        attributes, x = FormulaEncoder.from_data(self.formula, data, allow_offset=True)
        reject_undeclared_outside_option(data, set(attributes.formula.variables), x)
        similarity = traits = None
        if self.similarity_formula is not None:
            similarity = FormulaEncoder.from_data(self.similarity_formula, data)[0]
        if self.tastes is not None and self.tastes.traits is not None:
            traits = FormulaEncoder.from_data(self.tastes.traits, data, by_group=False)[0]
        persons = self.tastes and (() if data.persons is None else tuple(data.persons))
        options, has_outside = tuple(data.options), bool(data.is_outside.any())
        extra_encoder = self.fit_extra_encoder(data)
        custom_variables = [name for term in self.custom_terms or () for name in term.variables]
        state = EncoderState(
            attributes,
            similarity,
            traits,
            options,
            persons,
            has_outside,
            data.is_panel,
            extra_encoder,
            custom_variables=tuple(dict.fromkeys(custom_variables)),
            has_centered_tastes=self.nest_outside or self.has_context or not has_outside,
        )
        design = ChoiceDesign.from_data(data, state, x)
        design = add_training_statistics(design, self.transforms_features)
        if self.constraints:
            state, frame = design.encoder_state, data.frame[~data.is_outside]
            arguments = (self.constraints, attributes.formula, state.is_reported, frame)
            state = replace(state, increments=Increments.from_constraints(*arguments))
            design = replace(design, encoder_state=state)
        state = replace(design.encoder_state, feature_state=self.features.fit_state(design))
        return design.replace_state(state)

    def build_posterior(self, data: Any) -> PosteriorSpec:
        data = sequential_choice.convert_to_choices(data, self)
        return self.build_design_posterior(self.build_training_design(data), data)

    def build_design_posterior(self, design: ChoiceDesign, data: ChoiceData) -> PosteriorSpec:
        """Specify the posterior on a training design that is already built."""
        pooled = ChoicePosterior.from_terms(UtilityTerms(self, design), data)
        return pooled if self.tastes is None else self.tastes.build_posterior(pooled)

    def build_predictor(self, state: EncoderState, data: Any, *, new_people: bool = False) -> Any:
        if isinstance(data, RankingData):
            return sequential_choice.SequentialChoicePredictor(self, state, data, new_people)
        return self.build_design_predictor(ChoiceDesign.from_data(data, state), data, new_people)

    def build_design_predictor(
        self, design: ChoiceDesign, data: ChoiceData, new_people: bool
    ) -> PooledPredictor:
        """Build a predictor on a design of `data` that is already built."""
        if data.is_outside.any() and not design.encoder_state.has_outside:
            raise ChoiceDataError(
                'These tasks have a "none" option and the training data had none, so its share '
                "is unknown. Fit to data that has one.",
                t"Or omit {Argument('outside')}.",
            )
        predictor_class = PooledPredictor if self.tastes is None else self.tastes.predictor_class
        return predictor_class(UtilityTerms(self, design), data, new_people)
