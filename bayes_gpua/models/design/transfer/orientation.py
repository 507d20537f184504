"""The direction in which each attribute is better, on which the relational context depends."""

from dataclasses import dataclass
from typing import Self

import numpy as np
from scipy.special import chdtr

from bayes_gpua.arrays import Floats
from bayes_gpua.io.stored_types import register_stored_type
from bayes_gpua.kernels.information import compute_within_task_scatter
from bayes_gpua.models.design.choice_design import ChoiceDesign
from bayes_gpua.models.design.encoder_state import group_columns_by_attribute
from bayes_gpua.models.design.term import ATTRIBUTE_PRIOR_SD


@register_stored_type("AttributeOrientation")
@dataclass(frozen=True, eq=False)
class AttributeOrientation:
    """Maps each attribute, numeric or a factor, to one score on which more is better.

    Attributes:
        weights: Shape (group, attribute, column). A score has a within-task sd of 1.
        evidence: Shape (2, attribute, group). The *certainty* is 1 less the p-value of the Wald
            test that the attribute has no effect. The *importance* is that times the tanh of the
            score's slope: a rank on an attribute matters only as far as the attribute does.
    """

    weights: Floats
    evidence: Floats

    @classmethod
    def from_design(cls, design: ChoiceDesign) -> Self:
        """Orient the attributes by one Newton step of each group's linear logit."""
        state, layout = design.encoder_state, design.layout
        names, masks = group_columns_by_attribute(state.attributes, state.is_option_column)
        masks, x = masks[np.argsort(names)], design.standardized_columns
        is_choosable = design.inside_mask * design.choosable_mask
        counts, task = design.weighted_counts * is_choosable, layout.task_of_row
        shares = layout.sum_by_task(counts) / np.maximum(layout.sum_by_task(is_choosable), 1)
        uniform_counts = shares[task] * is_choosable
        within = design.compute_within_task_covariance(x)
        prior_precision = np.diag(within.diagonal() + 1e-9) / ATTRIBUTE_PRIOR_SD**2

        weights, evidence = [], []
        for group in range(len(state.attributes.groups or [None])):
            is_member = design.group_index[task] == group
            information = compute_within_task_scatter(x, uniform_counts * is_member, layout)
            covariance = np.linalg.inv(information + prior_precision)
            slopes = covariance @ (x @ ((counts - uniform_counts) * is_member))
            if state.increments is not None:  # Or else ranks would restore a reversed slope.
                units = state.attributes.column_units
                slopes = state.increments.clip_coefficients(slopes / units) * units
            slopes, blocks = masks * slopes, [np.ix_(mask, mask) for mask in masks > 0]
            wald = [
                slope[mask] @ np.linalg.solve(covariance[block], slope[mask])
                for slope, mask, block in zip(slopes, masks > 0, blocks, strict=True)
            ]
            ranks = [np.linalg.matrix_rank(information[block], rtol=1e-9) for block in blocks]
            certainty = chdtr(np.maximum(ranks, 1), wald).round(9)
            utility_sd = np.sqrt(np.abs(((slopes @ within) * slopes).sum(axis=1)))
            evidence.append([certainty, certainty * np.tanh(utility_sd)])
            # Without evidence, as in scenarios, a numeric attribute keeps its own direction.
            slopes = np.where(certainty[:, None] > 0, slopes, masks * (masks.sum(1) == 1)[:, None])
            weights.append(
                slopes / np.sqrt(((slopes @ within) * slopes).sum(axis=1) + 1e-300)[:, None]
            )
        return cls(np.array(weights), np.stack(evidence, axis=-1))

    def compute_scores(self, design: ChoiceDesign) -> Floats:
        """Return the scores, of shape (attribute, row)."""
        x, group = design.standardized_columns, design.group_index[design.layout.task_of_row]
        if len(self.weights) == 1:
            return self.weights[0] @ x
        scores = np.empty((self.weights.shape[1], len(group)))
        for index in np.unique(group):
            scores[:, group == index] = self.weights[index] @ x[:, group == index]
        return scores
