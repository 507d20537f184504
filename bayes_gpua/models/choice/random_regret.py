"""Random regret minimization (Chorus, 2010)."""

from dataclasses import dataclass

import numpy as np

from bayes_gpua.arrays import Tensor
from bayes_gpua.inference.parameters import ParameterValues
from bayes_gpua.io.stored_types import register_stored_type
from bayes_gpua.kernels.indexed_sums import apply_sparse_map
from bayes_gpua.kernels.kernel import get_array_namespace
from bayes_gpua.models.design.choice_design import ChoiceDesign
from bayes_gpua.models.part_worth_model import PartWorthModel


@register_stored_type("RandomRegret")
@dataclass(frozen=True, repr=False)
class RandomRegret(PartWorthModel):
    """Random regret minimization: a disadvantage on an attribute outweighs an equal advantage.

    Option i's utility is −Σ_j Σ_k log(1 + exp(w_k(x_jk − x_ik))), over the other options j of the
    task and the attributes k.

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

    def compute_attribute_utility(
        self, part_worths: Tensor, index: int, values: ParameterValues, design: ChoiceDesign
    ) -> Tensor:
        (later, earlier), row_count = design.layout.pair_rows, design.layout.row_count
        mask = design.inside_mask[later] * design.inside_mask[earlier]
        rows, pairs = np.concatenate([later, earlier]), np.tile(np.arange(len(later)), 2)
        xp, signs = get_array_namespace(part_worths), np.concatenate([mask, -mask])
        difference = apply_sparse_map(part_worths, rows, pairs, signs, len(later))
        # A pair's two regrets are `even` ∓ difference / 2. Subtracting log 2 makes them zero for
        # a tie, so that the outside option does not gain from the size of the set.
        even = xp.logaddexp(difference / 2, -difference / 2) - np.log(2)
        odd = apply_sparse_map(difference, pairs, rows, signs / 2, row_count)
        return odd - apply_sparse_map(even, pairs, rows, np.abs(signs), row_count)
