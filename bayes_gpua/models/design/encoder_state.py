"""The state that a choice model derives from its training data and reuses in prediction."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from bayes_gpua.arrays import Bools, Floats
from bayes_gpua.io.stored_types import register_stored_type
from bayes_gpua.models.design.constraints import Increments
from bayes_gpua.models.design.encoder import FormulaEncoder


@register_stored_type(
    "Coding",
    extra_encoder="extras",
    mean_squared_distance="typical_distance",
    decile_squared_distance="near_distance",
    feature_state="features",
)
@dataclass(frozen=True, eq=False)
class EncoderState:
    """Everything that prediction needs besides a draw of the parameters.

    Attributes:
        attributes: Encodes the model's formula.
        similarity: Encodes the columns that distance is measured on. None uses `attributes`.
        traits: Encodes the person covariates that shift the means of random coefficients.
        options: The training option labels. The outside option, if any, is last.
        persons: The training person labels, or None for a model without heterogeneity.
        has_outside: Whether the training data have an outside ("none") option.
        is_panel: Whether a training person made more than one choice.
        extra_encoder: The result of the model's `fit_extra_encoder`, or a `MeanOfferEncoder`.
        mean_squared_distance: The mean squared distance between two options of a task.
        decile_squared_distance: The first decile of the nonzero squared distances.
        is_trait: For each attribute column, whether it is constant within every task.
        is_reported: For each attribute column, False if it is a redundant reference level.
        loadings: Each column as a combination of the reported ones, of shape (reported, column).
        has_centered_tastes: Whether random slopes multiply centered columns. If not, they multiply
            the user's columns, which are zero for the outside option.
        feature_state: The result of the feature map's `fit_state`.
        transfer_state: The `TransferState` of a context model that has those terms.
        increments: The model's `constraints`, resolved against `attributes`.
        substitution_state: The `SubstitutionState` of a context model that has that control term.
        position_state: Likewise its `PositionState`.
        custom_variables: The columns that the model's custom terms read.
    """

    attributes: FormulaEncoder
    similarity: FormulaEncoder | None
    traits: FormulaEncoder | None
    options: tuple[Any, ...]
    persons: tuple[Any, ...] | None
    has_outside: bool
    is_panel: bool
    extra_encoder: Any = None
    mean_squared_distance: float = 1.0
    decile_squared_distance: float = 1.0
    is_trait: Bools = field(default_factory=lambda: np.zeros(0, bool))
    is_reported: Bools = field(default_factory=lambda: np.zeros(0, bool))
    loadings: Floats = field(default_factory=lambda: np.zeros((0, 0)))
    has_centered_tastes: bool = True
    feature_state: Any = None
    transfer_state: Any = None
    increments: Increments | None = None
    substitution_state: Any = None
    position_state: Any = None
    custom_variables: tuple[str, ...] = ()

    @property
    def variables(self) -> list[str]:
        """The columns of the user's table that the model reads."""
        candidates = (self.attributes, self.similarity, self.traits, self.extra_encoder)
        encoders = [x for x in candidates if isinstance(x, FormulaEncoder)]
        names = [name for x in encoders for name in x.formula.variables]
        return list(dict.fromkeys([*names, *self.custom_variables]))

    @property
    def inside_options(self) -> tuple[Any, ...]:
        return self.options[:-1] if self.has_outside else self.options

    @property
    def column_names(self) -> np.ndarray:
        return np.array(self.attributes.formula.column_names, dtype=str)

    @property
    def is_interaction(self) -> Bools:
        return np.array(self.attributes.formula.is_interaction, bool)

    @property
    def is_main_effect(self) -> Bools:
        """The columns that vary within tasks and are not interactions."""
        return ~self.is_trait & ~self.is_interaction

    @property
    def is_constrained(self) -> Bools:
        increments = self.increments
        return increments.is_constrained if increments else np.zeros(len(self.is_trait), bool)

    @property
    def is_option_column(self) -> Bools:
        """The columns that describe an option: the main effects or, if none, the interactions."""
        return self.is_main_effect if self.is_main_effect.any() else ~self.is_trait


def group_columns_by_attribute(
    encoder: FormulaEncoder, is_used: Bools | None = None
) -> tuple[list[str], Floats]:
    """Return the formula's terms and their column indicators, of shape (attribute, column).

    A factor is one attribute, whatever its number of levels.
    """
    terms = np.array(encoder.formula.column_terms, dtype=str)
    names = list(dict.fromkeys((terms if is_used is None else terms[is_used]).tolist()))
    return names, 1.0 * (np.array(names, dtype=str)[:, None] == terms)


def compute_reference_coding(covariance: Floats, is_reference: Bools) -> tuple[Bools, Floats]:
    """Drop each reference level that is linearly dependent on the other columns.

    Priors are placed on all levels, so that no result depends on the choice of reference. The
    loadings convert those coefficients to the differences that the summary reports.

    Returns:
        `is_reported` and `loadings`, as in `EncoderState`.
    """
    is_kept = ~is_reference
    tolerance = 1e-9 * max(covariance.diagonal().max(initial=0), 1e-300)

    def regress_on_kept(columns: Bools | int) -> Floats:
        inverse = np.linalg.pinv(covariance[np.ix_(is_kept, is_kept)], rtol=1e-11, hermitian=True)
        return inverse @ covariance[is_kept][:, columns]

    for column in np.flatnonzero(is_reference)[::-1]:
        explained = covariance[column, is_kept] @ regress_on_kept(column)
        is_kept[column] = covariance[column, column] - explained > tolerance
    loadings = np.eye(len(is_kept))[is_kept]
    if not is_kept.all():
        weights = regress_on_kept(~is_kept)
        loadings[:, ~is_kept] = np.where(np.abs(weights) > 1e-8, weights, 0)
    return is_kept, loadings
