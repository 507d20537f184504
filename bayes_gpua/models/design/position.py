"""Screen positions. If options are shown sorted, a liking for the middle mimics compromise."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from scipy.special import chdtrc

from bayes_gpua.arrays import Floats
from bayes_gpua.inference.diagnostics import Note
from bayes_gpua.io.stored_types import register_stored_type
from bayes_gpua.io.tables import find_label_indices
from bayes_gpua.models.design.choice_design import ChoiceDesign
from bayes_gpua.models.design.preliminary_logit import PreliminaryLogit, fit_linear_trend
from bayes_gpua.models.design.term import Term

_SIGNIFICANCE_LEVEL = 0.1
_SAMPLE_TASKS = 1000
# The share of sorted tasks that is required in the labels' own order, and in any other order.
_MIN_SORTED_SHARE = 0.5
_MIN_REORDERED_SHARE = 0.9


@register_stored_type("PositionState")
@dataclass(frozen=True, eq=False)
class PositionState:
    """Option labels that behave as screen positions.

    Attributes:
        labels: The labels that get constants.
        attribute: The column by which the tasks are sorted.
        sorted_share: The share of the choices among three or more options that were so sorted.
        trend: The result of `fit_linear_trend` for the labels' indicators.
    """

    labels: tuple[Any, ...]
    attribute: str
    sorted_share: float
    trend: Floats

    @classmethod
    def from_logit(cls, logit: PreliminaryLogit, design: ChoiceDesign) -> Self | None:
        """Return None unless the labels are sorted positions, and `logit` misses their shares.

        Unsorted positions do not mimic context, and labels such as "target" would absorb it.
        """
        labels = design.encoder_state.inside_options
        if len(labels) > design.layout.sum_by_task(design.inside_mask).max():
            return None
        indicators = 1.0 * (design.option_index == np.arange(len(labels))[:, None])
        score, covariance = logit.compute_score(indicators)
        statistic = score @ np.linalg.pinv(covariance, rtol=1e-9, hermitian=True) @ score
        if not chdtrc(len(labels) - 1, statistic) < _SIGNIFICANCE_LEVEL:
            return None
        sample = design.subsample_tasks(_SAMPLE_TASKS)
        for index in logit.column_indices:
            x = design.standardized_columns[index]
            means = indicators @ (x * design.exposure) / (indicators @ design.exposure + 1e-300)
            for key, min_share in (
                (sample.option_index, _MIN_SORTED_SHARE),
                (np.append(means, 0)[sample.option_index], _MIN_REORDERED_SHARE),
            ):
                share = _compute_sorted_share(sample, sample.standardized_columns[index], key)
                if share > min_share:
                    name = str(design.encoder_state.column_names[index])
                    return cls(labels, name, share, fit_linear_trend(design, indicators))
        return None

    @property
    def note(self) -> Note:
        text = (
            f"The option labels follow the order of {self.attribute} in {self.sorted_share:.0%} of "
            "the tasks, where a preferred screen position cannot be told apart from a context "
            "effect. Each label has a constant, `position`, which context effects exclude. "
            "Randomize the positions or, if the labels are not positions, label options by product."
        )
        return Note("position", text)

    def build_term(self, design: ChoiceDesign) -> Term:
        """Build the constants. A label that training did not have gets 0, their prior mean."""
        index = find_label_indices(design.options, self.labels, ignore_case=False)
        columns = 1.0 * (index[design.option_index] == np.arange(len(self.labels))[:, None])
        columns -= self.trend @ design.standardized_columns
        return Term("position", [*map(str, self.labels)], columns, 1.0, is_standardized=False)


def _compute_sorted_share(design: ChoiceDesign, x: Floats, key: np.ndarray) -> float:
    """Return the share of the choices among three or more in which `x` is monotone in `key`."""
    layout, (first, second) = design.layout, design.layout.pair_rows
    signs = np.sign((x[first] - x[second]).round(9)) * np.sign(key[first] - key[second])
    signs *= design.inside_mask[first] * design.inside_mask[second]
    rising, falling = (
        np.bincount(layout.task_of_row[first], signs == s, layout.task_count) for s in (1, -1)
    )
    weights = layout.sum_by_task(design.weighted_counts) * (
        layout.sum_by_task(design.inside_mask) > 2
    )
    # Three ordered pairs exclude the tasks that are monotone only through ties.
    totals = [weights @ ((a > 2) & (b == 0)) for a, b in ((rising, falling), (falling, rising))]
    return float(max(totals) / (weights.sum() + 1e-300))
