"""The Plackett-Luce likelihood: successive logit choices among the remaining items.

With Davidson's ties, a stage chooses a set of k items with weight δ_k times the geometric mean of
their worths. The weights of all such sets sum to an elementary symmetric polynomial.

`starts`, `tier_size` and `is_unranked` are as in `RankingData`. `tie_sizes` lists the possible
sizes of a chosen set in ascending order, beginning with 1.
"""

import math

import numpy as np

from bayes_gpua.arrays import Bools, Floats, Ints
from bayes_gpua.kernels.kernel import build_separable_kernel, compile_kernel


@compile_kernel
def _fill_symmetric_sums(utility: Floats, tie_sizes: Ints, roots: Floats, sums: Floats) -> float:
    """Set `sums[c, q, j]` to the elementary symmetric polynomial of degree q in `roots[c, j:]`.

    `roots[c]` is set to exp((utility − maximum) / tie_sizes[c]). Returns the maximum utility.
    """
    length, max_utility = len(utility), utility.max()
    for c, size in enumerate(tie_sizes):
        sums[c, 0, : length + 1] = 1
        sums[c, 1:, length] = 0
        for j in range(length - 1, -1, -1):
            roots[c, j] = math.exp((utility[j] - max_utility) / size)
            for q in range(1, size + 1):
                sums[c, q, j] = sums[c, q, j + 1] + roots[c, j] * sums[c, q - 1, j + 1]
    return max_utility


@compile_kernel
def _score_worst_choice(utility: Floats, gradient: Floats) -> float:
    """Return the last row's log probability under negated utilities, and add to `gradient`."""
    weights = np.exp(utility.min() - utility)
    gradient += weights / weights.sum()
    gradient[-1] -= 1
    return utility.min() - utility[-1] - math.log(weights.sum())


@compile_kernel
def _compute_log_probabilities(
    inputs: Floats,
    ranking_of_input: Ints,
    starts: Ints,
    tier_size: Ints,
    is_unranked: Bools,
    tie_sizes: Ints,
) -> tuple[Floats, Floats]:
    """`inputs` holds each row's utility, then each ranking's log δ for `tie_sizes[1:]`."""
    log_probs, gradient = np.zeros(len(starts) - 1), np.zeros(len(inputs))
    size_count, max_length = len(tie_sizes), (starts[1:] - starts[:-1]).max()
    roots = np.empty((size_count, max_length))
    sums = np.empty((size_count, tie_sizes[-1] + 1, max_length + 1))
    delta, adjoint = np.ones(size_count), np.empty((size_count, tie_sizes[-1] + 1))
    for ranking in range(len(log_probs)):
        first, length = starts[ranking], starts[ranking + 1] - starts[ranking]
        utility, ranking_gradient = inputs[first : first + length], gradient[first : first + length]
        tie_offset = starts[-1] + ranking * (size_count - 1) - 1
        for c in range(1, size_count):
            delta[c] = math.exp(inputs[tie_offset + c])
        max_utility = _fill_symmetric_sums(utility, tie_sizes, roots, sums)
        adjoint[:] = 0
        stage = 0
        for j in range(length):
            set_size = tier_size[first + j]
            if j == stage and is_unranked[first + j]:
                if j + set_size < length:
                    log_probs[ranking] += _score_worst_choice(utility[j:], ranking_gradient[j:])
            elif j == stage and j < length - 1:
                stage, total = j + set_size, 0.0
                for c in range(size_count):
                    total += delta[c] * sums[c, tie_sizes[c], j]
                log_probs[ranking] -= math.log(total)
                for i in range(j, stage):
                    log_probs[ranking] += (utility[i] - max_utility) / set_size
                    ranking_gradient[i] += 1 / set_size
                for c in range(size_count):
                    adjoint[c, tie_sizes[c]] += delta[c] / total
                for c in range(1, size_count):
                    log_probs[ranking] += inputs[tie_offset + c] * (tie_sizes[c] == set_size)
                    size_probability = delta[c] * sums[c, tie_sizes[c], j] / total
                    gradient[tie_offset + c] += (tie_sizes[c] == set_size) - size_probability
            for c in range(size_count):
                for q in range(1, tie_sizes[c] + 1):
                    cotangent = roots[c, j] * adjoint[c, q]
                    ranking_gradient[j] -= cotangent * sums[c, q - 1, j + 1] / tie_sizes[c]
                    adjoint[c, q - 1] += cotangent
    return log_probs, gradient


PLACKETT_LUCE_KERNEL = build_separable_kernel("plackett_luce", _compute_log_probabilities)


@compile_kernel
def compute_worth_information(
    log_worth: Floats, item: Ints, starts: Ints, is_unranked: Bools, counts: Floats
) -> Floats:
    """Compute the negative Hessian of the log-likelihood, without ties or best-worst answers.

    Args:
        log_worth: Each item's log worth.
        item: Each row's item index.
        starts: Each ranking's first row, followed by the row count.
        is_unranked: Whether each row is unranked.
        counts: Each ranking's frequency.

    Returns:
        The information in `log_worth`, of shape (item, item).
    """
    worth = np.exp(log_worth - log_worth.max())
    pair_information = np.zeros((len(worth), len(worth)))
    max_length = (starts[1:] - starts[:-1]).max()
    row_worth, remaining_worth = np.empty(max_length), np.zeros(max_length + 1)
    for ranking in range(len(counts)):
        items = item[starts[ranking] : starts[ranking + 1]]
        length, stage_weight = len(items), 0.0
        remaining_worth[length] = 0
        for j in range(length - 1, -1, -1):
            row_worth[j] = worth[items[j]]
            remaining_worth[j] = remaining_worth[j + 1] + row_worth[j]
        for j in range(length - 1):
            if not is_unranked[starts[ranking] + j]:
                stage_weight += counts[ranking] / remaining_worth[j] ** 2
            item_information, scale = pair_information[items[j]], stage_weight * row_worth[j]
            for i in range(j + 1, length):
                item_information[np.uint64(items[i])] += scale * row_worth[i]
    information = -(pair_information + pair_information.T)
    for i in range(len(worth)):
        information[i, i] = -information[i].sum()
    return information


@compile_kernel
def sample_positions_with_ties(
    utility: Floats,
    starts: Ints,
    ranked_counts: Ints,
    tie_sizes: Ints,
    delta: Floats,
    rng: np.random.Generator,
) -> Ints:
    """Sample rankings from Davidson's model.

    Args:
        utility: Each row's log worth.
        starts: Each ranking's first row, followed by the row count.
        ranked_counts: Each ranking is sampled until this many of its rows have a position.
        tie_sizes: The possible sizes of a chosen set.
        delta: Davidson's δ for each of `tie_sizes`.
        rng: The random number generator.

    Returns:
        Each row's zero-based position, or its ranking's length if the row is unranked.
    """
    position, max_length = np.empty(len(utility), np.int64), (starts[1:] - starts[:-1]).max()
    roots = np.empty((len(tie_sizes), max_length))
    sums = np.empty((len(tie_sizes), tie_sizes[-1] + 1, max_length + 1))
    for ranking in range(len(ranked_counts)):
        remaining = np.arange(starts[ranking], starts[ranking + 1])
        length = len(remaining)
        position[remaining] = length
        while length - len(remaining) < ranked_counts[ranking]:
            _fill_symmetric_sums(utility[remaining], tie_sizes, roots, sums)
            weights = np.array([delta[c] * sums[c, tie_sizes[c], 0] for c in range(len(tie_sizes))])
            c = np.searchsorted(np.cumsum(weights), rng.random() * weights.sum())
            degree = tie_sizes[c]
            for j, row in enumerate(remaining):
                if degree and rng.random() * sums[c, degree, j] >= sums[c, degree, j + 1]:
                    position[row], degree = length - len(remaining), degree - 1
            remaining = remaining[position[remaining] == length]
    return position
