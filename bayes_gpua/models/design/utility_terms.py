"""A utility function: the hooks by which a model defines it, and its evaluation on a design."""

from collections.abc import Iterator, Mapping, Sequence
from copy import copy
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, ClassVar

import numpy as np

from bayes_gpua.arrays import Arrays, Floats, Tensor
from bayes_gpua.errors import ModelError
from bayes_gpua.inference.diagnostics import Note
from bayes_gpua.inference.parameters import FLAT_PRIOR_SD, Hyperparameter, ParameterValues
from bayes_gpua.inference.priors import convert_to_distribution, select_row_priors
from bayes_gpua.kernels.indexed_sums import apply_person_coefficients
from bayes_gpua.kernels.kernel import get_array_namespace
from bayes_gpua.kernels.softmax import MASKED_UTILITY, log_softmax, log_sum_exp, softmax
from bayes_gpua.messages import Argument
from bayes_gpua.models.base import Model
from bayes_gpua.models.custom_term import CustomTerm, CustomUtility
from bayes_gpua.models.design.choice_design import ChoiceDesign
from bayes_gpua.models.design.constrained_terms import constrain_attributes, substitute_increments
from bayes_gpua.models.design.constraints import Constraint
from bayes_gpua.models.design.encoder_state import EncoderState
from bayes_gpua.models.design.logit_expansion import center_gradients, compute_task_means
from bayes_gpua.models.design.term import ATTRIBUTE_PRIOR_SD, Features, Term, build_learned_sd
from bayes_gpua.models.design.utility_scale import UtilityScale

_RESERVED_SUFFIXES = ("_sd", "_trait", "_size", "_group", "_class", "_deviation", "_z")
_MAX_DEVIATIONS = 500
_MAX_GROUP_CELLS = 100_000_000


@dataclass(frozen=True, kw_only=True, repr=False)
class UtilityModel(Model):
    """The part of `ChoiceModel` that the likelihood reads: its settings, flags and hooks."""

    features: Features
    tastes: Any = None  # A `heterogeneity.tastes.Tastes`, which is a layer above this one.
    c: float | None = None
    nest_outside: bool = False
    constraints: Mapping[str, Constraint] = field(default_factory=dict, hash=False)
    scale: str | None = None
    custom_terms: Sequence[CustomTerm] | None = None

    is_linear: ClassVar[bool] = True
    has_context: ClassVar[bool] = False
    uses_distances: ClassVar[bool] = False
    transforms_features: ClassVar[bool] = False
    has_symmetric_transform: ClassVar[bool] = False
    uses_utility_in_inclusive_value: ClassVar[bool] = False
    compares_part_worths: ClassVar[bool] = False
    tastes_target_accept: ClassVar[float] = 0.8

    @property
    def numeraire(self) -> str | None:
        """The column whose coefficient is fixed at −1, in willingness-to-pay space."""
        return None

    def build_terms(self, design: ChoiceDesign) -> list[Term]:
        """Build the terms of the utility. Group and outside-option terms are added afterwards.

        Args:
            design: The training design, or that of the data to predict.

        Returns:
            The terms; by default, those of `features`.
        """
        return self.features.build_terms(design)

    def build_hyperparameters(self, design: ChoiceDesign) -> list[Hyperparameter]:
        """Build the hyperparameters that `transform_utility` or `compute_utility` reads.

        Args:
            design: The training design, or that of the data to predict.

        Returns:
            The hyperparameters; by default, none.
        """
        return []

    def transform_utility(self, x: Tensor, values: ParameterValues, design: ChoiceDesign) -> Tensor:
        """Apply the linear operator that the terms marked `is_transformed` pass through.

        Args:
            x: Utilities or design columns, of shape (batch, row).
            values: The hyperparameters, by name.
            design: The design that `x` belongs to.

        Returns:
            An array or PyTensor variable of the shape of `x`; by default, `x` itself.
        """
        return x

    def compute_min_column_scale(self, values: ParameterValues, design: ChoiceDesign) -> float:
        """Bound the scale of a transformed constant column from below, and so its prior variance.

        Args:
            values: The hyperparameters, by name.
            design: The training design.

        Returns:
            The lower bound; by default, 0.
        """
        return 0.0

    def compute_utility(
        self, terms: UtilityTerms, values: ParameterValues, design: ChoiceDesign
    ) -> Tensor:
        """Compute the utilities. A model that overrides this must set `is_linear` to False.

        Args:
            terms: The model's terms on `design`.
            values: Parameters by name, as arrays or PyTensor variables. Coefficients have the
                shape (batch, label).
            design: The design to evaluate.

        Returns:
            Utilities of shape (batch, row); by default, the sum of the additive terms.
        """
        return terms.sum_terms(values)

    def check_identification(self, design: ChoiceDesign) -> list[Note]:
        """Check that the data identify the parameters that are specific to this model.

        Args:
            design: The training design.

        Returns:
            One note, which `fit` issues as a warning, for each problem.
        """
        return []

    def compute_draw_shifts(self, state: EncoderState, draws: Mapping[str, Any]) -> Arrays:
        suffix = "_class" if "outside_class" in draws else ""
        if f"outside{suffix}" not in draws or not get_outside_origin(self, state).any():
            return {}
        origin = get_outside_origin(self, state)[state.is_reported]
        w = np.reshape(draws[f"w{suffix}"], (*np.shape(draws[f"outside{suffix}"]), -1))
        shifts = {f"outside{suffix}": w @ origin * draws.get(f"nest_scale{suffix}", 1)}
        if suffix and "outside" in draws:
            shifts["outside"] = (draws["class_share"] * shifts["outside_class"]).sum(axis=-1)
        return shifts


def get_outside_origins(model: UtilityModel, state: EncoderState) -> Floats:
    """Return the column means that `outside` absorbs by centering, of shape (group, column).

    They are zero where the utility depends on the centered column itself.
    """
    is_linear = np.full(len(state.is_trait), state.has_outside and not model.features.mixes_columns)
    if not model.nest_outside:
        is_linear &= ~(state.is_option_column & model.compares_part_worths)
        is_linear &= not model.transforms_features
    return state.attributes.center * is_linear


def get_outside_origin(model: UtilityModel, state: EncoderState) -> Floats:
    """Return the origin of the shared `outside`: zero with groups, which have no common unit."""
    return get_outside_origins(model, state)[0] * (state.attributes.groups is None)


class UtilityTerms:
    """A model's terms on one design, evaluated on NumPy arrays or on PyTensor variables.

    Utilities have the shape (batch, row). With random coefficients, `values["<term>_deviation"]`
    holds each chooser's deviations from the mean, of shape (batch, person column, chooser). If
    `values["is_one_chooser"]` is set, the first chooser's deviations apply to every task.

    `values["outside"]` refers to the user's columns, while the terms' columns are centered.
    """

    def __init__(self, model: UtilityModel, design: ChoiceDesign) -> None:
        self.model, self.design = model, design
        terms, state = model.build_terms(design), design.encoder_state
        self.origin = get_outside_origin(model, state)
        if has_outside := state.has_outside:
            terms += build_outside_terms(model, design, self.origin[state.is_reported])
        is_random = model.tastes is not None and model.tastes.scale
        self.scale = UtilityScale.from_design(
            design, model.numeraire, is_random=is_random, is_flat=model.c == 0
        )
        custom_priors = {k: x for term in model.custom_terms or () for k, x in term.priors.items()}
        self.priors = {**custom_priors, **model.priors, **self.scale.fixed_values}
        if state.attributes.formula.has_offset:
            terms.append(Term("offset", None, design.raw_columns[-1:], is_listed=False))
            self.priors["offset"] = 1.0
        terms = [_exclude_fixed_coefficients(term, self.priors) for term in terms]
        terms = [constrain_attributes(term, state) for term in terms] + self.scale.terms
        terms += build_group_terms(terms, design)
        hypers = model.build_hyperparameters(design) + model.features.build_hyperparameters(design)
        reserved_names = [x.name for x in terms] + [x.name for x in hypers]
        terms += _build_custom_parameters(model, design, reserved_names)
        self.by_name = {term.name: self._select_person_columns(term) for term in terms}
        fixed = {h.name: float(h.fixed_value) for h in hypers if h.fixed_value is not None}
        self.hyperparameters, self.fixed_hyperparameters = hypers, fixed
        self.is_transform_learned = any(h.is_in_likelihood for h in hypers if h.name not in fixed)
        self.has_outside_nest = model.nest_outside and has_outside
        self.is_linear = model.is_linear and not (self.has_outside_nest or self.scale.terms)

        additive = [term for term in self.by_name.values() if term.is_additive]
        self.context_free_terms = [term for term in additive if not term.is_context]
        additive = [self._exclude_traits_from_nest(term) for term in additive]
        dependent = [term for term in additive if term.is_transformed and self.is_transform_learned]
        self.hyperparameter_dependent_terms = dependent
        self.constant_terms = self._precompute_terms([x for x in additive if x not in dependent])

    def compute_utility(self, values: ParameterValues) -> Tensor:
        """Compute the input of the softmax, in which phantoms are masked."""
        return self._mask_phantoms(self.compute_unmasked_utility(values))

    def compute_unmasked_utility(self, values: ParameterValues) -> Tensor:
        values = self.center_outside_constant(values)
        if self.scale.terms:
            values = values | {"utility_scale": self._compute_scale(values)}
        utility = self.model.compute_utility(self, values, self.design)
        return self._apply_outside_nest(utility, values) if self.has_outside_nest else utility

    def center_outside_constant(self, values: ParameterValues) -> ParameterValues:
        """Convert `values["outside"]` to the constant that goes with the centered columns."""
        has_outside = self.design.encoder_state.has_outside
        shift = self.by_name["outside"].prior_shift if has_outside else None
        return values if shift is None else values | {"outside": values["outside"] - shift(values)}

    def sum_terms(self, values: ParameterValues) -> Tensor:
        """Sum the additive terms, after transforming those marked `is_transformed`."""
        constant = self._evaluate_terms(self.constant_terms, values) + self._evaluate_custom(values)
        return _sum_tensors(constant + self._evaluate_dependent_terms(values))

    def compute_inclusive_utility(self, utility: Tensor, values: ParameterValues) -> Tensor:
        """Compute the utility in the nest's inclusive value, given that within the nest."""
        if self.model.uses_utility_in_inclusive_value:
            return utility
        parts = self._evaluate_terms(self.context_free_terms, values)
        return _sum_tensors(parts + self._evaluate_custom(values))

    def split_tasks(self, max_row_count: int) -> Iterator[tuple[slice, UtilityTerms]]:
        """Yield ranges of whole tiles' rows, and views of the terms on them, to bound memory."""
        layout = self.design.layout
        block_count = min(len(layout.tiles), 1 + layout.row_count // max_row_count)
        if block_count == 1 or not self.model.is_linear:
            yield slice(None), self
            return
        for tiles in np.array_split(layout.tiles, block_count):
            rows = slice(tiles[0, 2], tiles[-1, 2] + tiles[-1, 0] * tiles[-1, 1])
            block = copy(self)
            block.design = self.design.select_tasks(tiles[0, 3] + np.arange(tiles[:, 1].sum()))
            block.by_name = {name: x.select_rows(rows) for name, x in self.by_name.items()}
            for name in ("constant_terms", "hyperparameter_dependent_terms", "context_free_terms"):
                setattr(block, name, [term.select_rows(rows) for term in getattr(self, name)])
            yield rows, block

    def evaluate_term(self, name: str, values: ParameterValues) -> Tensor:
        """Evaluate one untransformed term, including its group and person deviations."""
        terms = [self.by_name[x] for x in (name, f"{name}_group") if x in self.by_name]
        return _sum_tensors(self._evaluate_terms(terms, values))

    def compute_design_matrix(self, hyperparameters: ParameterValues) -> Floats:
        """Compute a linear model's transformed columns, in the order of `by_name`."""
        if not (dependent := self.hyperparameter_dependent_terms):
            return self.constant_design_matrix
        matrix = self.model.transform_utility(self._dependent_columns, hyperparameters, self.design)
        terms = self.constant_terms + _rebind_terms(dependent, matrix)
        columns = {term.name: term.columns for term in terms}
        return np.concatenate([columns[name] for name in self.by_name])

    def differentiate_nested_utility(self, values: ParameterValues) -> tuple[Floats, Floats]:
        """Return the utility under the outside nest, and its Jacobian in `by_name`'s coefficients.

        This is the chain rule for a sum of terms, at one draw of centered `values`.
        """
        layout, mask = self.design.layout, self.design.inside_mask * self.design.choosable_mask
        dependent = self.hyperparameter_dependent_terms
        transformed = [
            replace(x, columns=self.model.transform_utility(x.columns, values, self.design))
            for x in dependent
        ]
        within, scale = self.constant_terms + transformed, values["nest_scale"].item()
        inclusive = (
            within if self.model.uses_utility_in_inclusive_value else self.context_free_terms
        )
        utility, value = (
            _sum_tensors(self._evaluate_terms(x, values)) for x in (within, inclusive)
        )
        shares, weights = (
            softmax(x + MASKED_UTILITY * (1 - mask), layout)[0] for x in (utility, value)
        )
        jacobians = {x.name: center_gradients(x.columns, shares, layout) for x in within}
        for term in inclusive:
            jacobians[term.name] += compute_task_means(term.columns, scale * weights, layout)
        jacobians = {
            name: self.by_name[name].columns if name.startswith("outside") else x * mask
            for name, x in jacobians.items()
        }
        jacobians["nest_scale"] = log_sum_exp(value, mask, layout)
        jacobian = np.concatenate([jacobians[name] for name in self.by_name])
        return self._apply_outside_nest(utility, values)[0], jacobian

    @cached_property
    def constant_design_matrix(self) -> Floats:
        return self._stack_columns(self.constant_terms)

    def compute_offset(self, values: ParameterValues) -> Tensor | None:
        """Compute a linear model's utility less its coefficients times `constant_design_matrix`."""
        parts = [x for term in self.constant_terms for x in self._evaluate_deviations(term, values)]
        parts += self._evaluate_dependent_terms(values)
        if not self.design.choosable_mask.all():
            parts.append(self._mask_phantoms(np.zeros((1, 1))))
        return _sum_tensors(parts) if parts else None

    @cached_property
    def _dependent_columns(self) -> Floats:
        return self._stack_columns(self.hyperparameter_dependent_terms)

    def _stack_columns(self, terms: list[Term]) -> Floats:
        blocks = [term.columns for term in terms] or [self.design.centered_columns[:0]]
        return blocks[0] if len(blocks) == 1 else np.concatenate(blocks)

    def _select_person_columns(self, term: Term) -> Term:
        tastes, columns = self.model.tastes, term.person_columns
        is_uncentered = term.name == "w" and not self.design.encoder_state.has_centered_tastes
        if tastes and columns and is_uncentered:
            outside_rows = np.outer(self.origin, 1 - self.design.inside_mask)
            columns = replace(columns, columns=columns.columns - outside_rows)
        if tastes and columns and term.name == "w":
            columns = substitute_increments(columns, self.design.encoder_state)
        return replace(term, person_columns=tastes and columns and tastes.select_columns(columns))

    def _exclude_traits_from_nest(self, term: Term) -> Term:
        """Zero the trait columns, which under the outside nest act only on the inclusive value."""
        if self.has_outside_nest and term.is_transformed and term.is_task_constant is not None:
            return replace(term, columns=term.columns * ~term.is_task_constant[:, None])
        return term

    def _precompute_terms(self, terms: list[Term]) -> list[Term]:
        """Apply a transform with fixed hyperparameters once, in place, to save memory."""
        if not any(term.is_transformed for term in terms):
            return terms

        def transform_columns(columns: Floats) -> Floats:
            return self.model.transform_utility(columns, self.fixed_hyperparameters, self.design)

        self.constant_design_matrix = np.concatenate([term.columns for term in terms])
        results = []
        for term in _rebind_terms(terms, self.constant_design_matrix):
            varying = term.person_columns
            if term.is_transformed:
                for block in self.design.split_into_blocks(term.columns):
                    block[:] = transform_columns(block)
                varying = varying and replace(varying, columns=transform_columns(varying.columns))
            results.append(replace(term, person_columns=varying))
        return results

    def _evaluate_terms(self, terms: list[Term], values: ParameterValues) -> list[Tensor]:
        results, coefficients = [], [values[term.name] for term in terms]
        is_batch = all(isinstance(x, np.ndarray) and len(x) > 1 for x in coefficients)
        if is_batch and len(terms) > 1 and "utility_scale" not in values:
            # One matrix product, in place of a temporary array of the batch's size for each term.
            means = np.hstack(coefficients) @ self._stack_columns(terms)
            return [means, *(x for term in terms for x in self._evaluate_deviations(term, values))]
        for term in terms:
            mean = _multiply_columns(values[term.name], term.columns)
            total = _sum_tensors([mean, *self._evaluate_deviations(term, values)])
            is_scaled = term.is_additive and "utility_scale" in values
            results.append(total * values["utility_scale"] if is_scaled else total)
        return results

    def _evaluate_custom(self, values: ParameterValues) -> list[Tensor]:
        if not self.model.custom_terms:
            return []
        return [self._custom_utility.compute_utility(values) * values.get("utility_scale", 1)]

    @cached_property
    def _custom_utility(self) -> CustomUtility:
        design, terms = self.design, self.model.custom_terms or ()
        columns = dict(zip(design.encoder_state.custom_variables, design.raw_columns, strict=False))
        return CustomUtility(terms, columns, design.layout.task_of_row, design.inside_mask > 0)

    def _compute_scale(self, values: ParameterValues) -> Tensor:
        """Compute the factor on every additive term, of shape (batch, row)."""
        scale = self.evaluate_term("scale", values) if "scale" in self.by_name else 1.0
        if "log_scale" not in self.by_name:
            return scale
        log_scale = self.evaluate_term("log_scale", values)
        return scale * get_array_namespace(log_scale).exp(log_scale)

    def _evaluate_dependent_terms(self, values: ParameterValues) -> list[Tensor]:
        if parts := self._evaluate_terms(self.hyperparameter_dependent_terms, values):
            return [self.model.transform_utility(_sum_tensors(parts), values, self.design)]
        return []

    def _evaluate_deviations(self, term: Term, values: ParameterValues) -> list[Tensor]:
        deviations, design = values.get(f"{term.name}_deviation"), self.design
        if deviations is None or term.person_columns is None:
            return []
        columns = term.person_columns.columns
        if values.get("is_one_chooser"):
            return [_multiply_columns(deviations[:, :, 0], columns)]
        return [apply_person_coefficients(deviations, columns, design.chooser_index, design.layout)]

    def _mask_phantoms(self, utility: Tensor) -> Tensor:
        mask = self.design.choosable_mask
        return utility if mask.all() else utility + MASKED_UTILITY * (1 - mask)

    def _apply_outside_nest(self, utility: Tensor, values: ParameterValues) -> Tensor:
        """Nest the inside options, so that context changes which is bought but not whether."""
        mask, layout = self.design.inside_mask * self.design.choosable_mask, self.design.layout
        log_share = log_softmax(utility + MASKED_UTILITY * (1 - mask), layout) * mask
        utility = self.compute_inclusive_utility(utility, values)
        inclusive = self.evaluate_term("nest_scale", values) * log_sum_exp(utility, mask, layout)
        return log_share + inclusive + self.evaluate_term("outside", values)


def _multiply_columns(coefficients: Tensor, columns: Floats) -> Tensor:
    return coefficients * columns if len(columns) == 1 else coefficients @ columns


def _sum_tensors(parts: list[Tensor]) -> Tensor:
    """Sum without an initial zero, which would cost a copy or a graph node."""
    if len(parts) > 2 and all(isinstance(x, np.ndarray) for x in parts):
        parts = sorted(parts, key=np.size)  # Broadcast over the batch axis last.
    return sum(parts[1:], parts[0]) if parts else 0.0


def _build_custom_parameters(
    model: UtilityModel, design: ChoiceDesign, reserved_names: Sequence[str]
) -> list[Term]:
    """Build a term, with no column of its own, for each parameter of the custom terms."""
    terms: list[Term] = []
    for name, given in (x for term in model.custom_terms or () for x in term.priors.items()):
        if name in (*reserved_names, *(x.name for x in terms)) or name.endswith(_RESERVED_SUFFIXES):
            raise ModelError(
                f"A custom term has the parameter {name!r}, which is the model's own, another "
                f"term's, or ends in one of {', '.join(_RESERVED_SUFFIXES)}. Rename it."
            )
        prior = convert_to_distribution(given)
        z_scores = np.outer([-1, 0, 1], np.ones(prior.size))
        lower, median, upper = prior.transform_standard_normal(z_scores)
        # A vague prior's median may saturate the likelihood, but 0 may be far outside a narrow one.
        start = np.where(np.abs(median) > upper - lower, median, 0)
        labels = None if prior.size == 1 else [*map(str, range(prior.size))]
        columns = np.zeros((prior.size, design.layout.row_count))
        terms.append(Term(name, labels, columns, is_additive=False, initial_values=start))
    return terms


def _exclude_fixed_coefficients(term: Term, priors: Mapping[str, Any]) -> Term:
    """Keep a coefficient that `priors` fixes from varying by person or group by default."""
    if not priors or (varying := term.person_columns) is None:
        return term
    is_fixed = [isinstance(x, float) for x in select_row_priors(priors, term.name, term.row_names)]
    labels = np.array(term.labels or [term.name])
    # A reference level has no row, and varies only if another level of its factor does.
    is_free = np.isin(varying.labels, labels[np.logical_not(is_fixed)])
    attributes = np.array(varying.attribute_names)
    is_free |= ~np.isin(varying.labels, labels) & np.isin(attributes, attributes[is_free])
    varying = replace(varying, is_default=varying.is_default & is_free)
    return replace(term, person_columns=varying) if any(is_fixed) else term


def _rebind_terms(terms: list[Term], matrix: Floats) -> list[Term]:
    """Replace the terms' columns with consecutive views of `matrix`."""
    blocks = np.split(matrix, np.cumsum([len(term.columns) for term in terms])[:-1])
    return [replace(term, columns=block) for term, block in zip(terms, blocks, strict=True)]


def build_group_terms(terms: list[Term], design: ChoiceDesign) -> list[Term]:
    """Build each group's partially pooled deviations from the shared coefficients."""
    groups, row_count = design.encoder_state.attributes.groups or (), design.layout.row_count
    if len(groups) < 2:
        return []
    is_member = np.arange(len(groups))[:, None] == design.group_index[design.layout.task_of_row]
    group_terms = []
    for term in terms:
        varying, name = term.group_columns or term.person_columns, f"{term.name}_group"
        if varying is None or term.prior_median is not None or not varying.is_default.any():
            continue
        varying = varying.select_columns(varying.is_default)
        labels = [f"{group}: {label}" for group in groups for label in varying.labels]
        if len(labels) > _MAX_DEVIATIONS or len(labels) * row_count > _MAX_GROUP_CELLS:
            raise ModelError(
                f"{len(groups):,} groups of {len(varying.labels)} coefficients on {row_count:,} "
                f"rows exceed the limit of {_MAX_DEVIATIONS} coefficients and {_MAX_GROUP_CELLS:,} "
                "coefficients times rows.",
                t"Merge groups, or convert the attributes to common units and omit "
                t"{Argument('group')}.",
            )
        sd = build_learned_sd(name, 0.3)
        if term.group_columns and isinstance(term.prior_sd, Hyperparameter):
            sd = replace(term.prior_sd, name=term.prior_sd.name.replace("_size", "_group_size"))
        deviations = Term(
            name,
            labels,
            (is_member[:, None] * varying.columns).reshape(-1, row_count),
            prior_sd=sd,
            is_standardized=term.is_standardized,
            min_column_scale=term.min_column_scale,
            is_transformed=term.is_transformed,
            is_context=term.is_context,
            is_additive=term.is_additive,
            is_listed=False,
        )
        group_terms.append(deviations)
    return group_terms


def build_outside_terms(model: UtilityModel, design: ChoiceDesign, origin: Floats) -> list[Term]:
    """Build the outside option's constant, and the scale of the nest of inside options."""

    def compute_shift(values: ParameterValues) -> Tensor:
        mean = values["w"] @ origin[:, None] if origin.any() else np.zeros((1, 1))
        return (mean + offset_center) * (values["nest_scale"] if model.nest_outside else 1)

    offset_center = design.encoder_state.attributes.offset_center
    constant_sd, scale_sd = (FLAT_PRIOR_SD,) * 2 if model.c == 0 else (ATTRIBUTE_PRIOR_SD, 0.7)
    constant = Term.from_column("outside", 1 - design.inside_mask, prior_sd=constant_sd)
    constant = replace(
        constant, prior_shift=compute_shift if origin.any() or offset_center else None
    )
    ones = np.ones_like(constant.columns)
    scale = Term("nest_scale", None, ones, scale_sd, prior_median=0.7, is_additive=False)
    return [constant, scale] if model.nest_outside else [constant]
