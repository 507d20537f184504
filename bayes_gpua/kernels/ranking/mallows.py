"""The Mallows likelihood P(order) = φ^distance / Z, and Markov chains over its posterior.

The likelihood sums over the orders that fit a ranking. A ranking of all the items has a closed
form, even with ties or unranked rows. A ranking of a subset has none, because it depends on the
`gaps`: the numbers of absent items between its items in the consensus. Both methods for it use the
fact that a contiguous range of the consensus is itself Mallows distributed.

A chain updates the consensus by Metropolis moves of one item, and φ by elliptical slice sampling.
Full rankings enter through their pairwise counts. Short rankings of a subset are marginalized
exactly at each step. For each other ranking, the chain samples the voter's latent full order.

`rank` is each item's zero-based position in the consensus. `item` is each row's item index,
`position` the number of rows strictly above it, and `starts` each ranking's first row, followed by
the row count. [k] denotes 1 + φ + ... + φ^(k − 1).
"""

import math
from typing import NamedTuple

import numpy as np
from numpy.random import Generator

from bayes_gpua.arrays import Floats, Ints, Tensor
from bayes_gpua.kernels.kernel import Kernel, Tensors, compile_kernel
from bayes_gpua.kernels.ranking.kemeny import move_item

MAX_EXACT_OPERATION_COUNT = 1_000_000
MAX_Z_SCORE = 8.0  # φ is tabulated on a uniform grid of its prior's z-score, within ± this value.
_PARTICLE_COUNT = 512
_MODULUS = 2**31 - 1  # The modulus of the Lehmer random number generator.


@compile_kernel
def build_phi_tables(phi: float, item_count: int) -> Floats:
    """Tabulate φ^k, [k] and log Z = log [1]···[k] for k items. Shape: (3, item_count + 2)."""
    tables = np.zeros((3, item_count + 2))
    tables[0, 0] = 1
    for k in range(1, item_count + 2):
        tables[0, k] = tables[0, k - 1] * phi
        tables[1, k] = tables[1, k - 1] + tables[0, k - 1]
        tables[2, k] = tables[2, k - 1] + math.log(tables[1, k])
    return tables


@compile_kernel
def compute_log_probability(item: Ints, position: Ints, rank: Ints, tables: Floats) -> float:
    """Compute one ranking's log probability; above `MAX_EXACT_OPERATION_COUNT`, estimate it."""
    row_count, total = len(item), 0.0
    if row_count == len(rank):
        for row in range(row_count):
            total += math.log(tables[1, row - position[row] + 1])
        discordant = 0
        for row in range(row_count):
            for higher_row in range(position[row]):
                discordant += rank[item[higher_row]] > rank[item[row]]
        return total + discordant * math.log(tables[0, 1]) - tables[2, row_count]
    # Sort the rows by consensus rank, and count the absent items that follow each.
    tier, gaps = np.empty(row_count, np.int64), np.zeros(row_count, np.int64)
    tier_sizes = np.zeros(row_count, np.int64)
    for row in range(row_count):
        index, next_rank = 0, len(rank)
        for other in range(row_count):
            if rank[item[other]] < rank[item[row]]:
                index += 1
            elif other != row:
                next_rank = min(next_rank, rank[item[other]])
        tier[index] = position[row]
        gaps[index] = next_rank - rank[item[row]] - 1 if index < row_count - 1 else 0
        tier_sizes[position[row]] += position[row] < position[-1]
    state_count = 1.0
    for row in range(row_count):
        state_count *= gaps[row] + 1
        total += 2.0 ** tier_sizes[row] - 1
    if state_count * total * row_count > MAX_EXACT_OPERATION_COUNT:
        return _marginalize_with_particles(tier, gaps, tables)
    return _marginalize_exactly(tier, gaps, tier_sizes, tables)


@compile_kernel
def _marginalize_exactly(tier: Ints, gaps: Ints, tier_sizes: Ints, tables: Floats) -> float:
    """Sum over successive selections, where remaining item i has probability φ^i / [pool_size].

    A state is the number of absent items remaining in each gap, and the tier's selected subset.
    """
    row_count, strides = len(tier), np.ones(len(tier) + 1, np.int64)
    for j in range(row_count):
        strides[j + 1] = strides[j] * (gaps[j] + 1)
    probability, remaining, total = np.zeros(strides[row_count]), np.zeros(row_count, np.int64), 0.0
    probability[-1] = 1
    for level in range(row_count):
        if not tier_sizes[level]:
            continue
        table = np.zeros((1 << tier_sizes[level], len(probability)))
        for selected in range(len(table) - 1):
            pool_size, bit = 0, 1
            for j in range(row_count):
                remaining[j] = gaps[j]
                is_unselected = tier[j] > level or (tier[j] == level and not selected & bit)
                pool_size += gaps[j] + is_unselected
                bit <<= tier[j] == level
            for state in range(len(probability) - 1, -1, -1):
                state_mass = table[selected, state] + (0.0 if selected else probability[state])
                scaled_mass = state_mass / tables[1, pool_size]
                index, bit = 0, 1
                for j in range(row_count):
                    if tier[j] == level and not selected & bit:
                        table[selected | bit, state] += scaled_mass * tables[0, index]
                        index += 1
                    index, bit = index + (tier[j] > level), bit << (tier[j] == level)
                    if remaining[j]:
                        absent_weight = tables[0, index] * tables[1, remaining[j]]
                        table[selected, state - strides[j]] += scaled_mass * absent_weight
                        index += remaining[j]
                for j in range(row_count):  # Decrement the mixed-radix counter.
                    if remaining[j]:
                        remaining[j], pool_size = remaining[j] - 1, pool_size - 1
                        break
                    remaining[j], pool_size = gaps[j], pool_size + gaps[j]
        mass = 1e-300
        for state in range(len(probability)):
            mass += table[-1, state]
        for state in range(len(probability)):
            probability[state] = table[-1, state] / mass
        total += math.log(mass)
    return total


@compile_kernel
def _marginalize_with_particles(tier: Ints, gaps: Ints, tables: Floats) -> float:
    """Estimate the sum by sequential Monte Carlo over insertions that agree with the ranking.

    Items are inserted in consensus order, and a particle holds the positions of the ranked ones.
    The estimate is a deterministic function of the arguments.
    """
    positions = np.zeros((len(tier), _PARTICLE_COUNT), np.int64)
    resampled = np.zeros((len(tier), _PARTICLE_COUNT), np.int64)
    low, high = np.empty(_PARTICLE_COUNT, np.int64), np.empty(_PARTICLE_COUNT, np.int64)
    insertion = np.empty(_PARTICLE_COUNT, np.int64)
    cumulative_weight, total, length, random_state = np.empty(_PARTICLE_COUNT), 0.0, 0, np.int64(1)
    for j in range(len(tier)):  # Seed from the arguments, to decorrelate the rankings' errors.
        random_state = (random_state * 48271 + tier[j] * 1009 + gaps[j]) % (_MODULUS - 1) + 1
    for j in range(len(tier)):
        total_weight = 0.0
        for p in range(_PARTICLE_COUNT):
            low[p], high[p] = 0, length
            for i in range(j):
                if tier[i] < tier[j]:
                    low[p] = max(low[p], positions[i, p] + 1)
                elif tier[i] > tier[j]:
                    high[p] = min(high[p], positions[i, p])
            total_weight += tables[0, length - high[p]] * tables[1, high[p] - low[p] + 1] + 1e-300
            cumulative_weight[p] = total_weight
        total += math.log(total_weight / _PARTICLE_COUNT / tables[1, length + 1])
        parent = 0
        for p in range(_PARTICLE_COUNT):
            while cumulative_weight[parent] < (p + 0.5) / _PARTICLE_COUNT * total_weight:
                parent += 1
            for i in range(j):
                resampled[i, p] = positions[i, parent]
            insertion[p] = parent
        positions, resampled = resampled, positions
        for step in range(gaps[j] + 1):
            random_state = random_state * 48271 % _MODULUS
            stride, offset = random_state | 1, random_state / _MODULUS
            for p in range(_PARTICLE_COUNT):
                first, last = (0, length) if step else (low[insertion[p]], high[insertion[p]])
                stratified = (p * stride % _PARTICLE_COUNT / _PARTICLE_COUNT + offset) % 1
                insertion[p] = last - _sample_geometric(stratified, last - first + 1, tables)
            for i in range(j + (step > 0)):
                for p in range(_PARTICLE_COUNT):
                    positions[i, p] += positions[i, p] >= insertion[p]
            for p in range(0 if step else _PARTICLE_COUNT):
                positions[j, p] = insertion[p]
            length += 1
    return total


@compile_kernel
def _sample_geometric(uniform: float, count: int, tables: Floats) -> int:
    """Map `uniform` to an integer k < `count` that has probability φ^k / [count]."""
    k, threshold = 0, uniform * tables[1, count]
    while k < count - 1 and tables[1, k + 1] < threshold:
        k += 1
    return k


@compile_kernel
def compute_log_probabilities(
    phi: float, rank: Ints, item: Ints, position: Ints, starts: Ints
) -> Floats:
    """Compute each ranking's log probability."""
    log_probs, tables = np.empty(len(starts) - 1), build_phi_tables(phi, len(rank))
    for ranking in range(len(log_probs)):
        rows = slice(starts[ranking], starts[ranking + 1])
        log_probs[ranking] = compute_log_probability(item[rows], position[rows], rank, tables)
    return log_probs


@compile_kernel
def sample_positions(phi: float, rank: Ints, item: Ints, starts: Ints, rng: Generator) -> Floats:
    """Sample a full order for each ranking, and return each row's position in it."""
    item_count, row_positions = len(rank), np.empty(len(item))
    positions, tables = np.empty(item_count, np.int64), build_phi_tables(phi, item_count)
    for ranking in range(len(starts) - 1):
        for j in range(item_count):
            positions[j] = j - _sample_geometric(rng.random(), j + 1, tables)
            for i in range(j):
                positions[i] += positions[i] >= positions[j]
        for row in range(starts[ranking], starts[ranking + 1]):
            row_positions[row] = positions[rank[item[row]]]
    return row_positions


@compile_kernel
def _compute_with_derivative(
    phi: Floats, rank: Ints, item: Ints, position: Ints, starts: Ints
) -> tuple[Floats, ...]:
    """Compute each ranking's log probability, and its backward difference quotient in φ."""
    log_probs, step = compute_log_probabilities(phi[0], rank, item, position, starts), 1e-7 * phi[0]
    shifted = compute_log_probabilities(phi[0] - step, rank, item, position, starts)
    return log_probs, (log_probs - shifted) / step


def _pull_back_phi(inputs: Tensors, outputs: Tensors, cotangent: Tensor) -> Tensors:
    return [(cotangent * outputs[1]).sum(keepdims=True)]


MALLOWS_KERNEL = Kernel("mallows", _compute_with_derivative, (1, 1), 1, _pull_back_phi)


class ChainTarget(NamedTuple):
    """The data and the prior that define the posterior."""

    margin: Floats  # In full rankings, the wins of item a over item b minus the losses.
    prior_margin: Floats  # The log prior ratio of a directly above b to a directly below b.
    normalizer_counts: Floats  # The coefficient of log Z for k items in the log-likelihood.
    phi_grid: Floats
    item: Ints  # This and the next three fields describe the short rankings.
    position: Ints
    starts: Ints
    counts: Floats
    tier: Ints  # Shape (voter, item): the item's tier, or −1 if it was not offered.


class ChainState(NamedTuple):
    """One chain's state, which the updates modify in place."""

    order: Ints
    rank: Ints
    latent_order: Ints  # Shape: (voter, position).
    latent_rank: Ints
    scalars: Floats  # The z-score of φ, and the total distance of the full and latent orders.


@compile_kernel
def advance_chain(
    chain: ChainState, target: ChainTarget, sweep_count: int, rng: Generator
) -> float:
    """Run `sweep_count` sweeps over all the variables of `chain`, and return the last φ."""
    phi = 1.0
    for _ in range(sweep_count):
        phi, log_probs = _update_phi(chain, target, rng)
        tables = build_phi_tables(phi, len(chain.order))
        for _ in range(len(chain.order)):
            _update_consensus(chain, target, tables, log_probs, rng)
        for voter in range(len(chain.latent_order)):
            chain.scalars[1] += _update_latent_order(chain, voter, target.tier[voter], tables, rng)
    return phi


@compile_kernel
def _evaluate_phi(
    z_score: float, chain: ChainState, target: ChainTarget
) -> tuple[float, float, Floats]:
    """Return the log-likelihood, φ and the short rankings' log probabilities at `z_score`."""
    grid = target.phi_grid
    point = min(max(z_score / MAX_Z_SCORE / 2 + 0.5, 0.0), 1 - 1e-12) * (len(grid) - 1)
    phi = grid[int(point)] + point % 1 * (grid[int(point) + 1] - grid[int(point)])
    log_probs = compute_log_probabilities(
        phi, chain.rank, target.item, target.position, target.starts
    )
    total, tables = chain.scalars[1] * math.log(phi), build_phi_tables(phi, len(chain.order))
    for k, normalizer_count in enumerate(target.normalizer_counts):
        total += normalizer_count * tables[2, k]
    for ranking, count in enumerate(target.counts):
        total += count * log_probs[ranking]
    return total, phi, log_probs


@compile_kernel
def _update_phi(chain: ChainState, target: ChainTarget, rng: Generator) -> tuple[float, Floats]:
    current = chain.scalars[0]
    slice_level = _evaluate_phi(current, chain, target)[0] + math.log(1 - rng.random())
    auxiliary = math.sqrt(-2 * math.log(1 - rng.random())) * math.cos(2 * math.pi * rng.random())
    angle = 2 * math.pi * rng.random()
    low, high = angle - 2 * math.pi, angle
    while True:
        chain.scalars[0] = current * math.cos(angle) + auxiliary * math.sin(angle)
        log_likelihood, phi, log_probs = _evaluate_phi(chain.scalars[0], chain, target)
        if log_likelihood >= slice_level or high - low < 1e-12:
            return phi, log_probs
        low, high = (angle, high) if angle < 0 else (low, angle)
        angle = low + (high - low) * rng.random()


@compile_kernel
def _propose_move(item_count: int, rng: Generator) -> tuple[int, int]:
    """Sample a source position and an end position, usually nearby and possibly out of range."""
    source, uniform = int(rng.random() * item_count), 2 * rng.random() - 1
    step_count = 1 + int((item_count - 1) * abs(uniform * uniform * uniform))
    return source, source + step_count if uniform > 0 else source - step_count


@compile_kernel
def _update_consensus(
    chain: ChainState, target: ChainTarget, tables: Floats, log_probs: Floats, rng: Generator
) -> None:
    source, end = _propose_move(len(chain.order), rng)
    if not 0 <= end < len(chain.order):
        return
    delta, log_ratio = _apply_adjacent_swaps(chain, target, source, end)
    log_ratio += delta * math.log(tables[0, 1])
    proposed = log_probs.copy()
    for ranking in range(len(log_probs)):
        item = target.item[target.starts[ranking] : target.starts[ranking + 1]]
        for ranked_item in item:
            if min(source, end) <= chain.rank[ranked_item] <= max(source, end):
                position = target.position[target.starts[ranking] : target.starts[ranking + 1]]
                proposed[ranking] = compute_log_probability(item, position, chain.rank, tables)
                log_ratio += target.counts[ranking] * (proposed[ranking] - log_probs[ranking])
                break
    if math.log(1 - rng.random()) < log_ratio:
        chain.scalars[1] += delta
        for ranking in range(len(log_probs)):
            log_probs[ranking] = proposed[ranking]
    else:
        _apply_adjacent_swaps(chain, target, end, source)


@compile_kernel
def _apply_adjacent_swaps(
    chain: ChainState, target: ChainTarget, source: int, end: int
) -> tuple[float, float]:
    """Move an item from `source` to `end`, and return the changes in distance and in log prior.

    Latent orders are strongly correlated with the consensus and would prevent mixing, so each swaps
    the same two items where its ranking allows. Exchanging `source` and `end` inverts the move.
    """
    delta, log_ratio, order = 0.0, 0.0, chain.order
    for position in range(source, end, 1 if end > source else -1):
        upper = position if end > source else position - 1
        a, b = order[upper], order[upper + 1]
        delta, log_ratio = delta + target.margin[a, b], log_ratio - target.prior_margin[a, b]
        order[upper], order[upper + 1], chain.rank[a], chain.rank[b] = b, a, upper + 1, upper
        for voter in range(len(chain.latent_order)):
            i, j = chain.latent_rank[voter, a], chain.latent_rank[voter, b]
            demoted = target.tier[voter, a if i < j else b]
            promoted = target.tier[voter, b if i < j else a]
            is_allowed = True
            for between in range(min(i, j), max(i, j) + 1 if max(demoted, promoted) >= 0 else 0):
                tier = target.tier[voter, chain.latent_order[voter, between]]
                if 0 <= demoted < tier or 0 <= tier < promoted:
                    is_allowed = False
                    break
            if is_allowed:
                chain.latent_order[voter, i], chain.latent_order[voter, j] = b, a
                chain.latent_rank[voter, a], chain.latent_rank[voter, b] = j, i
            else:
                delta += 1 if i < j else -1
    return delta, log_ratio


@compile_kernel
def _update_latent_order(
    chain: ChainState, voter: int, tier: Ints, tables: Floats, rng: Generator
) -> int:
    """Run one sweep over a voter's latent order, and return the change in its distance."""
    order, rank, total = chain.latent_order[voter], chain.rank, 0
    for _ in range(len(order)):
        source, end = _propose_move(len(order), rng)
        step, item, delta = 1 if end > source else -1, order[source], 0
        is_allowed = 0 <= end < len(order)
        for position in range(source + step, end + step if is_allowed else source, step):
            other = order[position]
            delta += step if rank[item] < rank[other] else -step
            if tier[item] >= 0 and tier[other] >= 0 and tier[item] != tier[other]:
                is_allowed = False
                break
        if is_allowed and (delta <= 0 or rng.random() < tables[0, delta]):
            move_item(order, source, end)
            total += delta
    for position, item in enumerate(order):
        chain.latent_rank[voter, item] = position
    return total
