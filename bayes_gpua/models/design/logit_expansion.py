"""The quadratic expansion of the multinomial logit log-likelihood."""

import numpy as np

from bayes_gpua.arrays import Floats
from bayes_gpua.inference.newton import QuadraticExpansion
from bayes_gpua.kernels.indexed_sums import apply_sparse_map
from bayes_gpua.kernels.information import compute_within_task_scatter
from bayes_gpua.kernels.layout import TileLayout
from bayes_gpua.kernels.softmax import MASKED_UTILITY, log_softmax
from bayes_gpua.models.design.choice_design import ChoiceDesign


def expand_logit_likelihood(
    point: Floats,
    utility: Floats,
    jacobian: Floats,
    design: ChoiceDesign,
    counts: Floats | None = None,
    information: Floats | None = None,
) -> QuadraticExpansion:
    """Expand about `point`, given the utility there and its Jacobian, of shape (parameter, row).

    `counts` replaces the design's weighted counts. A given `information` is returned unchanged.
    """
    layout = design.layout
    exposure = design.exposure if counts is None else layout.sum_by_task(counts)[layout.task_of_row]
    counts = design.weighted_counts if counts is None else counts
    masked_utility = utility + MASKED_UTILITY * (1 - design.choosable_mask)
    log_probabilities = log_softmax(masked_utility[None], layout)[0]
    expected = exposure * np.exp(log_probabilities)
    if information is None:
        information = compute_within_task_scatter(jacobian, expected, layout)
    gradient = jacobian @ (counts - expected)
    return QuadraticExpansion(point, float(counts @ log_probabilities), gradient, information)


def center_gradients(gradients: Floats, probabilities: Floats, layout: TileLayout) -> Floats:
    """Convert gradients of the utilities to gradients of the log probabilities."""
    return gradients - compute_task_means(gradients, probabilities, layout)


def compute_task_means(columns: Floats, weights: Floats, layout: TileLayout) -> Floats:
    """Sum `columns` times `weights` within each task, and repeat the sum on the task's rows."""
    task, count = layout.task_of_row, layout.task_count
    means = apply_sparse_map(columns, np.arange(len(task)), task, weights, count)
    return means.take(task, axis=1)
