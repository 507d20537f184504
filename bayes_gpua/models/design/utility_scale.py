"""The scale of utility (the inverse of the noise), by person and by data source.

It multiplies every additive term. Willingness-to-pay space is the special case in which the price
coefficient is fixed at −1 and the scale is free.
"""

from dataclasses import dataclass
from typing import Self

import numpy as np

from bayes_gpua.data.choice.choice_data import ChoiceData
from bayes_gpua.errors import ChoiceDataError, format_truncated_list
from bayes_gpua.inference.parameters import FLAT_PRIOR_SD
from bayes_gpua.models.design.choice_design import ChoiceDesign
from bayes_gpua.models.design.encoder import FormulaEncoder
from bayes_gpua.models.design.term import Term

_LOG_SCALE_PRIOR_SD = 1.5  # In willingness-to-pay space.
_LOG_RATIO_PRIOR_SD = 1.0


@dataclass(frozen=True)
class UtilityScale:
    """The terms of the scale.

    Attributes:
        terms: `scale`, which may be a random coefficient, and `log_scale`, for the covariates.
        fixed_values: The values that identify the scale, by their names in the summary.
        typical_value: A priori, the utility of one unit of the other terms.
    """

    terms: list[Term]
    fixed_values: dict[str, float]
    typical_value: float

    @classmethod
    def from_design(
        cls, design: ChoiceDesign, numeraire: str | None, *, is_random: bool, is_flat: bool
    ) -> Self:
        """Build the terms. `numeraire` is the price column in willingness-to-pay space."""
        state, terms, fixed_values, typical_value = design.encoder_state, [], {}, 1.0
        if numeraire is not None:
            fixed_values[f"w[{numeraire}]"] = -1.0
            typical_value /= state.attributes.column_units[state.column_names == numeraire].item()
        elif is_random:
            fixed_values["scale"] = 1.0
        if fixed_values:
            ones = np.ones(design.layout.row_count)
            sd = FLAT_PRIOR_SD if is_flat else _LOG_SCALE_PRIOR_SD
            settings = {"prior_sd": sd, "prior_median": typical_value, "is_additive": False}
            terms.append(Term.from_column("scale", ones, **settings))
        if isinstance(state.extra_encoder, FormulaEncoder):
            sd = FLAT_PRIOR_SD if is_flat else _LOG_RATIO_PRIOR_SD
            terms.append(_build_covariate_term(design, state.extra_encoder, sd))
        return cls(terms, fixed_values, typical_value)


def fit_scale_encoder(formula: str, data: ChoiceData) -> FormulaEncoder:
    """Fit the encoder of the scale's covariates, which must be constant within each task."""
    encoder, x = FormulaEncoder.from_data(formula, data, by_group=False)
    x, tasks = x[:, ~data.is_outside], data.task_of_row[~data.is_outside]
    if (is_varying := np.diff(x)[:, np.diff(tasks) == 0].any(axis=1)).any():
        names = dict.fromkeys(np.array(encoder.formula.column_terms)[is_varying])
        raise ChoiceDataError(
            f"scale reads {format_truncated_list(names)}, which differs between the options of a "
            "task. Use a column that describes the task or the person, such as the data source."
        )
    return encoder


def _build_covariate_term(design: ChoiceDesign, encoder: FormulaEncoder, prior_sd: float) -> Term:
    """Build `log_scale`, which is 0 at a factor's reference level and at a number's mean."""
    layout, center, sd = design.layout, encoder.center[0], encoder.scale[0]
    is_indicator = np.isclose(sd**2, center * (1 - center))
    # The outside option's row takes the value of its task.
    sizes = np.maximum(layout.sum_by_task(design.inside_mask), 1)
    x = np.array(
        [(layout.sum_by_task(x) / sizes)[layout.task_of_row] for x in design.extra_columns]
    )
    columns = x * sd[:, None] + (center * is_indicator)[:, None]
    is_used = ~np.array(encoder.formula.is_reference, bool)
    labels = np.array(encoder.formula.column_names)[is_used].tolist()
    basis = np.diag(np.where(is_indicator, 1, 0.5 / sd)[is_used])
    return Term("log_scale", labels, columns[is_used], prior_sd, basis, is_additive=False)
