"""The linear context logit (Tomlinson and Benson, 2021)."""

from dataclasses import dataclass, replace
from itertools import product

import numpy as np

from bayes_gpua.errors import ModelError
from bayes_gpua.io.stored_types import register_stored_type
from bayes_gpua.models.choice_model import ChoiceModel
from bayes_gpua.models.design.choice_design import ChoiceDesign
from bayes_gpua.models.design.term import Term, build_learned_sd

_MAX_COLUMNS = 40


@register_stored_type("ContextLogit")
@dataclass(frozen=True, repr=False)
class ContextLogit(ChoiceModel):
    """The linear context logit: utility is (w + A·m)ᵀx, where m is the choice set's mean of x.

    `A[p | q]` is the change in the coefficient of p per unit of the set's mean of q. Columns are
    centered, so w applies to an average set. Interactions enter through w alone. At most 40
    columns can enter A.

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

    Raises:
        ModelError: An argument has the wrong type or is out of range.
    """

    has_context = True

    def build_terms(self, design: ChoiceDesign) -> list[Term]:
        state, layout = design.encoder_state, design.layout
        # Without a prior, a reference level's column is not identified.
        is_used = state.is_option_column & (state.is_reported | (self.c != 0))
        if is_used.sum() > _MAX_COLUMNS:
            raise ModelError(
                f"ContextLogit has a coefficient for each pair of columns, and takes at most "
                f"{_MAX_COLUMNS} columns, not {is_used.sum()}. Shorten the formula, or use GPUA."
            )
        units = state.attributes.column_units[is_used]
        x = design.standardized_columns[is_used] * units[:, None]
        sizes = np.maximum(layout.sum_by_task(design.inside_mask), 1)
        means = np.array([(layout.sum_by_task(column) / sizes)[layout.task_of_row] for column in x])
        # A constrained coefficient does not depend on the set, which could reverse it.
        names, is_free = state.column_names[is_used], ~state.is_constrained[is_used]
        term = Term(
            "A",
            [f"{p} | {q}" for p, q in product(names[is_free], names)],
            (x[is_free, None] * means).reshape(-1, layout.row_count),
            prior_sd=build_learned_sd("A", 0.3),
            basis=np.diag(1 / np.outer(units[is_free], units).ravel()),
            is_penalized=True,
            is_context=True,
        )
        terms = [replace(term, group_columns=term.to_varying_columns())] if is_free.any() else []
        return self.features.build_terms(design) + terms
