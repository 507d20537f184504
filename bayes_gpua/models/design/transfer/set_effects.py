"""Random effects of the options of each recurring choice set: the context that no other term has.

An effect's variance is inversely proportional to its set's number of choices, as under a
quasi-likelihood, so the sets keep their relative weights in the other terms' estimates.
"""

from dataclasses import dataclass
from typing import Self

import numpy as np
from scipy.spatial.distance import cdist

from bayes_gpua.arrays import Floats
from bayes_gpua.inference.parameters import Hyperparameter
from bayes_gpua.inference.priors import LogNormal
from bayes_gpua.io.stored_types import register_stored_type
from bayes_gpua.models.design.choice_design import ChoiceDesign
from bayes_gpua.models.design.term import Term

# A higher median widens the training sets' intervals. With a lighter tail, a large lack of fit goes
# into b and the curve instead, which then extrapolate far too strongly.
SET_EFFECT_SD = Hyperparameter("set_effect_size", LogNormal(0.03, 1.0), is_in_likelihood=False)
_MIN_CHOICES_PER_SET = 30
_MAX_OPTION_COUNT = 150
_CATEGORY_DISTANCE = 100.0  # Separates groups, and sets of different sizes.


@register_stored_type("SetEffectBasis")
@dataclass(frozen=True, eq=False)
class SetEffectBasis:
    """One Gaussian basis function for each option of each recurring set.

    Attributes:
        centers: Each option with a summary of its set, of shape (option, coordinate).
        amplitudes: The relative prior standard deviations, whose mean square over choices is 1.
        length_scale: The distance from its center at which a function has fallen to 1/e.
    """

    centers: Floats
    amplitudes: Floats
    length_scale: float

    @classmethod
    def from_design(cls, design: ChoiceDesign, scores: Floats, length_scale: float) -> Self | None:
        """Return None unless a few recurring sets hold most of the choices."""
        layout, counts = design.layout, design.layout.sum_by_task(design.counts)
        _, first, index = np.unique(design.set_hashes, return_index=True, return_inverse=True)
        set_counts = np.bincount(index, counts)
        is_recurring = set_counts >= _MIN_CHOICES_PER_SET
        is_center = np.isin(layout.task_of_row, first[is_recurring]) & (design.inside_mask > 0)
        is_majority = 2 * set_counts[is_recurring].sum() > counts.sum()
        if not (is_majority and 0 < is_center.sum() <= _MAX_OPTION_COUNT):
            return None
        center_counts = set_counts[index[layout.task_of_row[is_center]]]
        centers = _embed_options(design, scores)[is_center]
        order = np.lexsort(centers.round(9).T)  # Unlike the hashes, independent of the units.
        return cls(
            centers[order], np.sqrt(center_counts.mean() / center_counts[order]), length_scale
        )

    def build_term(self, design: ChoiceDesign, scores: Floats) -> Term:
        squares = cdist(self.centers, _embed_options(design, scores), "sqeuclidean")
        # The cutoff keeps subnormal numbers, which are slow, out of the design matrix.
        squares = np.where(squares < 36 * self.length_scale**2, squares, np.inf)
        columns = np.exp(-squares / self.length_scale**2) * design.inside_mask
        return Term(
            "set_effect",
            [str(i + 1) for i in range(len(columns))],
            self.amplitudes[:, None] * columns,
            SET_EFFECT_SD,
            is_context=True,
            is_listed=False,
            is_standardized=False,
        )


def _embed_options(design: ChoiceDesign, scores: Floats) -> Floats:
    """Return each row's scores, their mean and sd in its set, its set's size and its group."""
    layout, mask, task = design.layout, design.inside_mask, design.layout.task_of_row
    sizes = np.maximum(layout.sum_by_task(mask), 1)

    def average_by_set(columns: Floats) -> Floats:
        return np.array([(layout.sum_by_task(x * mask) / sizes)[task] for x in columns])

    scores = scores / np.sqrt(len(scores))
    means = average_by_set(scores)
    sds = np.sqrt(average_by_set((scores - means) ** 2))
    categories = _CATEGORY_DISTANCE * np.array([sizes, design.group_index])[:, task]
    return np.vstack([scores, means, sds, categories]).T
