"""A quick context-free logit, against which score tests select the control terms."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import numpy as np

from bayes_gpua.arrays import Floats, Ints
from bayes_gpua.inference.newton import Mode, QuadraticExpansion, run_newton
from bayes_gpua.kernels.softmax import MASKED_UTILITY, softmax
from bayes_gpua.models.design.choice_design import ChoiceDesign
from bayes_gpua.models.design.logit_expansion import expand_logit_likelihood
from bayes_gpua.models.design.term import ATTRIBUTE_PRIOR_SD

_CURVE_PRIOR_SD = 0.5


@dataclass(frozen=True, eq=False)
class PreliminaryLogit:
    """A logit of the choices among the inside options.

    Its attributes are signed and ordered by their slopes, so that what is computed from them does
    not depend on the formula's order, or on the direction in which an attribute is counted.

    Attributes:
        design: The tasks, with the outside option masked as a phantom is.
        column_indices: The standardized columns that are its attributes.
        scales: Their signed within-task standard deviations.
        columns: The attributes divided by `scales`, and then the curve. Shape: (column, row).
        prior_sd: That of each column's coefficient.
        mode: The posterior mode.
    """

    design: ChoiceDesign
    column_indices: Ints
    scales: Floats
    columns: Floats
    prior_sd: Floats
    mode: Mode

    @classmethod
    def from_design(cls, design: ChoiceDesign, curve: Floats) -> Self:
        indices = np.flatnonzero(design.encoder_state.is_option_column)
        scales = design.compute_within_task_sd(design.standardized_columns[indices])
        scales = np.where(scales > 1e-9, scales, 1)
        mask = design.inside_mask * design.choosable_mask
        design = replace(design, choosable_mask=mask, counts=design.counts * mask)
        prior_sd = np.repeat([ATTRIBUTE_PRIOR_SD, _CURVE_PRIOR_SD], [len(indices), len(curve)])

        def fit_logit(indices: Ints, scales: Floats) -> Any:
            columns = np.vstack([design.standardized_columns[indices] / scales[:, None], curve])

            def expand_likelihood(point: Floats) -> QuadraticExpansion:
                return expand_logit_likelihood(point, point @ columns, columns, design)

            zero = np.zeros(len(columns))
            mode = run_newton(expand_likelihood, expand_likelihood(zero), zero, prior_sd)
            return cls(design, indices, scales, columns, prior_sd, mode)

        slopes = fit_logit(indices, scales).mode.point[: len(indices)]
        order = np.argsort(-np.abs(slopes), kind="stable")
        return fit_logit(indices[order], np.copysign(scales, slopes)[order])

    @cached_property
    def probabilities(self) -> Floats:
        utility = self.mode.point @ self.columns + MASKED_UTILITY * (1 - self.design.choosable_mask)
        return softmax(utility[None], self.design.layout)[0]

    @property
    def residuals(self) -> Floats:
        return self.design.weighted_counts - self.design.exposure * self.probabilities

    def compute_score(self, added: Floats) -> tuple[Floats, Floats]:
        """Return the score of the `added` columns' coefficients at 0, and its covariance."""
        point, size = np.pad(self.mode.point, (0, len(added))), len(self.columns)
        columns = np.vstack([self.columns, added])
        expansion = expand_logit_likelihood(point, point @ columns, columns, self.design)
        cross = expansion.information[size:, :size] @ self.mode.covariance_factor
        return expansion.gradient[size:], expansion.information[size:, size:] - cross @ cross.T


def fit_linear_trend(design: ChoiceDesign, columns: Floats) -> Floats:
    """Regress `columns` on the standardized attributes within tasks. Shape: (column, attribute).

    A control term subtracts this trend, which belongs to w. Otherwise w would be only a part of
    the slope, and the ridge between the two would be slow to sample.
    """
    x = design.standardized_columns
    covariance, size = design.compute_within_task_covariance(np.vstack([x, columns])), len(x)
    return np.linalg.lstsq(covariance[:size, :size], covariance[:size, size:], rcond=1e-9)[0].T
