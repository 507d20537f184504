"""The linear feature map."""

from dataclasses import dataclass

import numpy as np

from bayes_gpua.io.stored_types import register_stored_type
from bayes_gpua.models.design.choice_design import ChoiceDesign
from bayes_gpua.models.design.term import ATTRIBUTE_PRIOR_SD, Features, Term, VaryingColumns

_TRAIT_PRIOR_SD = 0.5


@register_stored_type("Linear")
@dataclass(frozen=True)
class Linear(Features):
    """Features under which value is a weighted sum of the formula's columns.

    Example:
        >>> import bayes_gpua as bg
        >>> bg.GPUA("cpu + memory", features=bg.Linear()).features
        Linear()
    """

    def build_terms(self, design: ChoiceDesign) -> list[Term]:
        state = design.encoder_state
        is_reported, units = (
            state.is_reported,
            state.attributes.column_units[state.is_reported, None],
        )
        if not is_reported.any():
            return []
        columns = design.centered_columns
        if (~is_reported & state.is_interaction).any():
            # Dropping a trait's reference level would leave a constant that context acts on.
            columns = np.linalg.pinv(state.loadings).T @ design.standardized_columns * units
        elif not is_reported.all():
            columns = columns[is_reported]
        # Without an outside option, a trait can only shift the context parameter b.
        is_shift = state.is_trait & (not state.has_outside)
        term = Term(
            "w",
            state.column_names[is_reported].tolist(),
            columns,
            prior_sd=np.where(is_shift, _TRAIT_PRIOR_SD, ATTRIBUTE_PRIOR_SD),
            basis=state.loadings / units,
            is_penalized=True,
            person_columns=build_varying_attributes(design),
            is_task_constant=state.is_trait[is_reported],
        )
        return [term]


def build_varying_attributes(design: ChoiceDesign) -> VaryingColumns:
    """Offer every attribute column for random coefficients, with the main effects as default.

    Every level of a factor varies, except the reference of a two-level factor, which is redundant
    on centered columns.
    """
    state, formula = design.encoder_state, design.encoder_state.attributes.formula
    attributes = np.array(formula.column_terms, dtype=str)
    is_binary = (attributes[:, None] == attributes).sum(axis=1) == 2
    is_redundant = ~state.is_reported & is_binary & state.has_centered_tastes
    is_default = state.is_main_effect & ~is_redundant
    columns = design.centered_columns
    return VaryingColumns(formula.column_names, formula.column_terms, columns, is_default)
