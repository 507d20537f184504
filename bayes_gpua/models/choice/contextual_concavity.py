"""The contextual concavity model (Kivetz, Netzer and Srinivasan, 2004)."""

from dataclasses import dataclass

import numpy as np

from bayes_gpua.arrays import Tensor
from bayes_gpua.inference.parameters import FLAT_PRIOR_SD, ParameterValues
from bayes_gpua.io.stored_types import register_stored_type
from bayes_gpua.kernels.kernel import get_array_namespace
from bayes_gpua.models.design.choice_design import ChoiceDesign
from bayes_gpua.models.design.term import Term
from bayes_gpua.models.part_worth_model import PartWorthModel

# The power function has an infinite derivative at zero, so it is linear below this gain.
_MIN_GAIN = 1e-6


@register_stored_type("ContextualConcavity")
@dataclass(frozen=True, repr=False)
class ContextualConcavity(PartWorthModel):
    """Contextual concavity: each attribute's gain over the set's worst option has falling returns.

    Option i's utility is Σ_k (p_ik − min_j p_jk)^c_k, where p_ik is its part-worth on attribute k.
    The summary calls the exponent `concavity`. Below 1 it favors a compromise option; at 1, the
    median of its prior, the model is a logit.

    Args:
        formula: The attributes, as in `"cost + np.log(time) + C(mode)"`.
        features: `Linear()` or `Smooth()`.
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
        ModelError: `features` is `Fourier`, or an argument is invalid.
    """

    def build_terms(self, design: ChoiceDesign) -> list[Term]:
        terms, names = self.features.build_terms(design), self.list_attributes(design)
        x = np.ones((len(names), design.layout.row_count))
        sd = FLAT_PRIOR_SD if self.c == 0 else 0.5
        term = Term("concavity", names, x, sd, prior_median=1.0, is_additive=False, is_context=True)
        return [*terms, term] if names else terms

    def compute_attribute_utility(
        self, part_worths: Tensor, index: int, values: ParameterValues, design: ChoiceDesign
    ) -> Tensor:
        xp, layout = get_array_namespace(part_worths), design.layout
        # Pad to shape (batch, slot, task): a task's first option fills "none" and empty slots.
        slots = np.arange(layout.sizes.max())[:, None]
        slots = slots * (slots < layout.sum_by_task(design.inside_mask))
        padded = part_worths[:, layout.get_row_index(np.arange(layout.task_count), slots)]
        # PyTensor's max would count the gradient once for each tied option. Adding the tied
        # options' mean excess, which is 0, replaces that gradient by their average.
        minimum = -(-padded).max(axis=1)
        excess = padded - minimum[:, None]
        is_tied = np.float64(1) * (excess <= 0)
        minimum = minimum + (excess * is_tied).sum(axis=1) / is_tied.sum(axis=1)
        gain = (part_worths - minimum[:, layout.task_of_row]) * design.inside_mask
        exponent = values["concavity"][:, index, None]
        return gain * xp.exp((exponent - 1) * xp.log(xp.maximum(gain, _MIN_GAIN)))
