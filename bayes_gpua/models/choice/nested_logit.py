"""The nested logit."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from bayes_gpua.arrays import Floats, Tensor
from bayes_gpua.errors import (
    ModelError,
    NotIdentifiedError,
    format_suggestion,
    format_truncated_list,
)
from bayes_gpua.inference.diagnostics import Note
from bayes_gpua.inference.parameters import FLAT_PRIOR_SD, ParameterValues
from bayes_gpua.io.stored_types import register_stored_type
from bayes_gpua.io.tables import find_label_indices, match_training_labels, normalize_label
from bayes_gpua.kernels.softmax import log_sum_exp
from bayes_gpua.models.choice_model import ChoiceModel
from bayes_gpua.models.design.choice_design import ChoiceDesign
from bayes_gpua.models.design.term import Term
from bayes_gpua.models.design.utility_terms import UtilityTerms


@register_stored_type("NestedLogit")
@dataclass(frozen=True, kw_only=True, repr=False)
class NestedLogit(ChoiceModel):
    """The nested logit: options in one nest are closer substitutes for each other.

    Within a nest, utilities are multiplied by its scale parameter `mu`. At 1 this is the logit.

    Args:
        formula: The attributes, as in `"cost + np.log(time) + C(mode)"`.
        nests: The option labels in each nest, as in `{"rail": ["train", "tram"]}`. Any other
            option, and "none", is in no nest.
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
        ModelError: A nest has fewer than two options, an option is listed twice, or another
            argument is invalid.
    """

    nests: Mapping[str, Sequence[Any]] = field(default_factory=dict, hash=False)

    is_linear = False
    has_context = True
    uses_utility_in_inclusive_value = True

    def __post_init__(self) -> None:
        super().__post_init__()
        nests = self.nests.values() if isinstance(self.nests, Mapping) else []
        if not nests or any(np.ndim(nest) != 1 or len(nest) < 2 for nest in nests):
            raise ModelError(
                'nests lists two or more options for each nest, as in {"rail": ["train", "tram"]}, '
                f"not {self.nests!r}."
            )
        object.__setattr__(self, "nests", {str(k): tuple(v) for k, v in self.nests.items()})
        labels = [normalize_label(label) for nest in nests for label in nest]
        if repeated := format_truncated_list({x for x in labels if labels.count(x) > 1}):
            raise ModelError(f"nests lists {repeated} twice. Give each option one nest.")

    def build_terms(self, design: ChoiceDesign) -> list[Term]:
        options = design.encoder_state.inside_options
        labels = [label for nest in self.nests.values() for label in nest]
        if (indices := find_label_indices(labels, options, ignore_case=False)).min() < 0:
            label = labels[indices.argmin()]
            raise ModelError(
                f"No option {label!r} can be nested. {format_suggestion(label, options)}"
            )
        masks, sd = self._build_nest_masks(design), FLAT_PRIOR_SD if self.c == 0 else 0.7
        mu = Term("mu", list(self.nests), masks, sd, prior_median=1.4, is_additive=False)
        return [*self.features.build_terms(design), mu]

    def compute_utility(
        self, terms: UtilityTerms, values: ParameterValues, design: ChoiceDesign
    ) -> Tensor:
        """Add the log probability of each option within its nest to the nest's inclusive value."""
        masks = terms.by_name["mu"].columns
        mu = terms.evaluate_term("mu", values) + (1 - masks.sum(axis=0))
        scaled = mu * terms.sum_terms(values)
        logsum = sum(log_sum_exp(scaled, x * design.choosable_mask, design.layout) for x in masks)
        return scaled + (1 / mu - 1) * logsum

    def check_identification(self, design: ChoiceDesign) -> list[Note]:
        offered_mask = design.choosable_mask * (design.exposure > 0)
        task_sizes, notes = design.layout.sum_by_task(offered_mask), []
        for name, mask in zip(self.nests, self._build_nest_masks(design), strict=True):
            nest_sizes = design.layout.sum_by_task(mask * offered_mask)
            if not ((nest_sizes > 1) & (nest_sizes < task_sizes)).any():
                text = (
                    f"No task offers two options of the nest {name} and one outside it, so its mu "
                    "is weakly identified. Drop the nest, or change its options."
                )
                if self.c == 0:
                    raise NotIdentifiedError(text)
                notes.append(Note("nest", text))
        return notes

    def _build_nest_masks(self, design: ChoiceDesign) -> Floats:
        """Build the membership indicators, of shape (nest, row)."""
        options = design.encoder_state.options
        indices = match_training_labels(design.options, options, "option")[design.option_index]
        members = (find_label_indices(x, options, ignore_case=False) for x in self.nests.values())
        return 1.0 * np.array([np.isin(indices, nest) for nest in members])
