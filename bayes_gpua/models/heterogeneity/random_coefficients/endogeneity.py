"""Detect attributes that are correlated with the random coefficients, as in an adaptive design.

The model assumes that they are independent. If they are not, predictions for new individuals
combine coefficients and options that never occur together.
"""

import numpy as np
from scipy.special import fdtrc

from bayes_gpua.arrays import Floats
from bayes_gpua.errors import format_truncated_list
from bayes_gpua.inference.diagnostics import Note
from bayes_gpua.messages import Message, PythonOnly
from bayes_gpua.models.design.choice_design import ChoiceDesign

_MAX_R_SQUARED = 0.2  # For comparison, Swissmetro's trip attributes reach 0.1.
_SIGNIFICANCE_LEVEL = 1e-4


def check_endogeneity(design: ChoiceDesign, tastes: Floats) -> list[Note]:
    """F-test each attribute's person means against the mean `tastes`, of shape (taste, person)."""
    state, person_count, names = design.encoder_state, tastes.shape[1], []
    person, exposure = design.chooser_index_by_row, design.inside_exposure
    x = design.standardized_columns
    totals = np.maximum(np.bincount(person, exposure, person_count), 1e-300)
    for index in np.flatnonzero(state.is_option_column):
        means = np.bincount(person, exposure * x[index], person_count) / totals
        if person_count < 4 or means.std() < 1e-6:
            continue
        with np.errstate(all="ignore"):
            r_squared = np.nan_to_num(np.corrcoef(means, tastes)[0, 1:] ** 2).max()
            p_value = fdtrc(1, person_count - 2, (person_count - 2) * r_squared / (1 - r_squared))
        if r_squared > _MAX_R_SQUARED and p_value < _SIGNIFICANCE_LEVEL:
            names.append(state.column_names[index])
    text = Message(
        f"Persons' tastes are correlated with the {format_truncated_list(names)} that they were "
        "offered, as in an adaptive design, so predictions for new people will be poor.",
        PythonOnly(
            "Add each person's mean of it as a column, and name that in RandomTastes(traits=)."
        ),
    )
    return [Note("tailored", text)] if names else []
