"""The base class of the models that compare options one attribute at a time."""

from abc import abstractmethod
from dataclasses import dataclass

import numpy as np

from bayes_gpua.arrays import Tensor
from bayes_gpua.errors import ModelError
from bayes_gpua.inference.parameters import ParameterValues
from bayes_gpua.models.choice_model import ChoiceModel
from bayes_gpua.models.design.choice_design import ChoiceDesign
from bayes_gpua.models.design.encoder_state import group_columns_by_attribute
from bayes_gpua.models.design.utility_terms import UtilityTerms


@dataclass(frozen=True, kw_only=True, repr=False)
class PartWorthModel(ChoiceModel):
    """Utility compares each attribute's part-worth with those of the other options in the task.

    A factor is one attribute, so its reference level has no effect. Interactions enter as in a
    logit. Comparisons do not measure a choice set's overall value, so "none" is nested by default.
    """

    nest_outside: bool = True

    is_linear = False
    has_context = True
    compares_part_worths = True

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.features.mixes_columns:
            raise ModelError(
                f"{type(self).__name__} compares options attribute by attribute, and Fourier "
                "features mix the attributes. Use Linear() or Smooth()."
            )

    @abstractmethod
    def compute_attribute_utility(
        self, part_worths: Tensor, index: int, values: ParameterValues, design: ChoiceDesign
    ) -> Tensor:
        """Map the part-worths of attribute `index` to its utility, both of shape (batch, row)."""

    def compute_utility(
        self, terms: UtilityTerms, values: ParameterValues, design: ChoiceDesign
    ) -> Tensor:
        utility = terms.sum_terms(values)
        for index, attribute in enumerate(self.list_attributes(design)):
            part_worths = terms.evaluate_term("w", _mask_other_attributes(attribute, terms, values))
            compared = self.compute_attribute_utility(part_worths, index, values, design)
            utility = utility + compared - part_worths
        return utility

    def list_attributes(self, design: ChoiceDesign) -> list[str]:
        state = design.encoder_state
        return group_columns_by_attribute(state.attributes, state.is_option_column)[0]


def _mask_other_attributes(
    attribute: str, terms: UtilityTerms, values: ParameterValues
) -> ParameterValues:
    """Zero the shared, group and person coefficients of every attribute but `attribute`."""
    state, w = terms.design.encoder_state, terms.by_name["w"]
    names = state.column_names[np.array(state.attributes.formula.column_terms) == attribute]
    masks = {"w": np.isin(w.labels or [], names)}
    if "w_group" in values:
        labels = [f"{group}: {name}" for group in state.attributes.groups or () for name in names]
        masks["w_group"] = np.isin(terms.by_name["w_group"].labels or [], labels)
    if "w_deviation" in values and w.person_columns:
        masks["w_deviation"] = np.equal(w.person_columns.attribute_names, attribute)[:, None]
    return values | {name: values[name] * mask for name, mask in masks.items()}
