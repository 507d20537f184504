"""The Kemeny consensus: the order that contradicts the fewest pairwise preferences."""

import numpy as np

from bayes_gpua.arrays import Floats, Ints
from bayes_gpua.kernels.kernel import compile_kernel

MAX_EXACT_ITEM_COUNT = 22
_RESTART_COUNT = 30


def find_kemeny_order(wins: Floats) -> tuple[Ints, bool]:
    """Find the order of minimum Kemeny distance.

    The order splits into independent blocks at each boundary that no pairwise majority contradicts.
    Blocks of up to `MAX_EXACT_ITEM_COUNT` items are solved exactly, and others by local search.

    Args:
        wins: `wins[a, b]` counts the rankings with item a above item b.

    Returns:
        The item indices, best first, and whether that order is proven optimal.
    """
    margin, rng = wins - wins.T, np.random.default_rng(0)
    order = improve_order(np.argsort(-margin.sum(axis=1), kind="stable"), margin)
    later, earlier = np.nonzero(np.tril(margin[np.ix_(order, order)] > 0))
    last_conflict = np.arange(len(order))
    np.maximum.at(last_conflict, earlier, later)
    is_block_end = np.maximum.accumulate(last_conflict) == np.arange(len(order))
    blocks = np.split(order, np.flatnonzero(is_block_end)[:-1] + 1)
    for block in blocks:
        block_margin = margin[np.ix_(block, block)]
        if len(block) > MAX_EXACT_ITEM_COUNT:
            restarts = [rng.permutation(len(block)) for _ in range(_RESTART_COUNT)]
            orders = [np.arange(len(block)), *(improve_order(x, block_margin) for x in restarts)]
            block[:] = block[min(orders, key=lambda x: compute_kemeny_distance(x, block_margin))]
        elif len(block) > 2:
            block[:] = block[_solve_by_dynamic_programming(block_margin)]
    return order, max(map(len, blocks)) <= MAX_EXACT_ITEM_COUNT


def compute_kemeny_distance(order: Ints, wins: Floats) -> float:
    """Sum the pairwise preferences in `wins` that `order` contradicts."""
    return float(np.tril(wins[np.ix_(order, order)], -1).sum())


@compile_kernel
def count_wins(item: Ints, position: Ints, starts: Ints, counts: Floats, item_count: int) -> Floats:
    """Count how often each item is ranked strictly above each other item.

    Args:
        item: Each row's item index. A ranking's rows are sorted best first.
        position: The number of rows ranked strictly above each row.
        starts: Each ranking's first row, followed by the row count.
        counts: Each ranking's frequency.
        item_count: The number of items.

    Returns:
        Counts, of shape (higher item, lower item).
    """
    wins = np.zeros((item_count, item_count))
    for ranking in range(len(counts)):
        for row in range(starts[ranking], starts[ranking + 1]):
            for higher_row in range(starts[ranking], starts[ranking] + position[row]):
                wins[item[higher_row], item[row]] += counts[ranking]
    return wins


@compile_kernel
def move_item(order: Ints, source: int, target: int) -> None:
    """Move `order[source]` to index `target` in place, shifting the entries between them."""
    entry, step = order[source], 1 if target > source else -1
    for index in range(source, target, step):
        order[index] = order[index + step]
    order[target] = entry


@compile_kernel
def improve_order(order: Ints, margin: Floats) -> Ints:
    """Move single items of `order` in place until no move reduces the Kemeny distance."""
    has_moved = True
    while has_moved:
        has_moved = False
        for source in range(len(order)):
            max_gain, target = 1e-9, source
            for step in (-1, 1):
                gain = 0.0
                for index in range(source + step, len(order) if step > 0 else -1, step):
                    gain -= step * margin[order[source], order[index]]
                    if gain > max_gain:
                        max_gain, target = gain, index
            if target != source:
                move_item(order, source, target)
                has_moved = True
    return order


@compile_kernel
def _solve_by_dynamic_programming(margin: Floats) -> Ints:
    """Find the optimal order by recursion on the last item of each subset of items."""
    item_count, half = len(margin), (len(margin) + 1) // 2
    # An item's margin over a subset is the sum of two lookups, one for each half of the items.
    lookup = np.zeros((2, 1 << half, item_count))
    for other in range(item_count):
        side, bit = other // half, 1 << (other % half)
        for mask in range(bit):
            for item in range(item_count):
                lookup[side, bit + mask, item] = lookup[side, mask, item] + margin[item, other]
    min_cost, last_item = np.zeros(1 << item_count), np.zeros(1 << item_count, np.int8)
    for subset in range(1, 1 << item_count):
        low, high, best_cost = subset & ((1 << half) - 1), subset >> half, np.inf
        for item in range(item_count):
            if subset >> item & 1:
                cost = min_cost[subset - (1 << item)] + lookup[0, low, item] + lookup[1, high, item]
                if cost <= best_cost:
                    best_cost, last_item[subset] = cost, item
        min_cost[subset] = best_cost
    order, subset = np.empty(item_count, np.int64), (1 << item_count) - 1
    for position in range(item_count - 1, -1, -1):
        order[position] = last_item[subset]
        subset -= 1 << order[position]
    return order
