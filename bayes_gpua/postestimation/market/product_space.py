"""The feasible product lines of `optimize_products`.

A *profile* holds one level index per attribute. A *line* holds one profile per product.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import combinations, product
from math import comb, prod
from typing import Any

import numpy as np
import pandas as pd

from bayes_gpua.arrays import Bools, Floats, Ints
from bayes_gpua.errors import ModelError
from bayes_gpua.postestimation.market.prohibitions import Prohibitions
from bayes_gpua.postestimation.market.revenue import RevenueModel, RevenueScenarios
from bayes_gpua.postestimation.market.search import SearchSpace
from bayes_gpua.postestimation.simulator.additive import AdditiveUtility
from bayes_gpua.postestimation.simulator.market import Market

_MAX_LISTED_PROFILE_COUNT = 50_000
_RANDOM_START_COUNT = 500
_EXCHANGE_START_COUNT = 40
_EXCHANGE_RESULT_COUNT = 150
_INDIVIDUAL_COUNT = 2048
_MAX_EXCHANGE_DRAW_COUNT = 64
_MAX_PAIR_MOVE_COST = (
    200  # Of one line. Above it, the local search changes one attribute at a time.
)


@dataclass(frozen=True, eq=False)
class ProductLineSpace(SearchSpace):
    """Lines of distinct products, each with allowed levels and no prohibited combination.

    Attributes:
        levels: Each attribute's values: first a training option's, then all others in use.
        current: The profile of each of the market's inside options. Shape: (option, attribute).
        option_indices: Each product's index among the market's labels.
        allowed: For each product and attribute, the level indices to search.
        level_margins: Each attribute's contribution to a product's margin, by level.
        extrapolate: Whether a profile may separate attributes that were collinear in training.
    """

    model: RevenueModel
    levels: Mapping[str, np.ndarray]
    current: Ints
    option_indices: Ints
    allowed: Sequence[tuple[tuple[int, ...], ...]]
    prohibitions: Prohibitions
    level_margins: Sequence[Floats]
    extrapolate: bool

    noun = "product line"
    max_cost = 20_000_000
    has_new_rows = True

    @cached_property
    def classes(self) -> list[list[int]]:
        """The groups of products that can be permuted without changing the line."""
        training = self.model.market.training
        model, has_positions = training.model, training.state.position_state is not None
        ignores_labels = not model.has_context or model.uses_distances or model.compares_part_worths
        ignores_labels &= not has_positions
        keys: Sequence[Any] = self.allowed if ignores_labels else range(len(self.allowed))
        return [[i for i, x in enumerate(keys) if x == key] for key in dict.fromkeys(keys)]

    @cached_property
    def count(self) -> int:
        def count_profiles(index: int) -> int:
            size = prod(map(len, self.allowed[index]))
            return size if size > _MAX_LISTED_PROFILE_COUNT else len(self._list_profiles(index))

        return prod(comb(count_profiles(members[0]), len(members)) for members in self.classes)

    def enumerate_candidates(self) -> Ints:
        subsets = (combinations(self._list_profiles(x[0]), len(x)) for x in self.classes)
        lines = np.array([sum(parts, ()) for parts in product(*subsets)], dtype=np.int64)
        lines = lines.reshape(-1, len(self.allowed), len(self.levels))
        return self._require_lines(lines[:, np.argsort(np.concatenate(self.classes))])

    def select_starts(self, rng: np.random.Generator) -> Ints:
        """Sample lines. For an additive model, improve them by a fast exchange algorithm."""
        size, profiles = _MAX_LISTED_PROFILE_COUNT, []
        for allowed in self.allowed:
            sample = np.column_stack([rng.choice(indices, size) for indices in allowed])
            sample = sample[self._is_allowed_profile(sample)]
            profiles.append(np.resize(sample, (size * (len(sample) > 0), len(allowed))))
        count = min(*map(len, profiles), 20 * _RANDOM_START_COUNT)
        lines = self._require_lines(np.stack([x[:count] for x in profiles], axis=1))
        if self._additive_utility is None:
            return lines[:_RANDOM_START_COUNT]
        exchange = _ProfileExchange(self, self._additive_utility)
        results = [exchange.optimize_line(line) for line in lines[:_EXCHANGE_START_COUNT]]
        lines, values = map(np.concatenate, zip(*results, strict=True))
        lines, indices = np.unique(self._sort_products(lines), axis=0, return_index=True)
        return lines[np.argsort(-values[indices])[:_EXCHANGE_RESULT_COUNT]]

    def find_neighbours(self, candidate: Ints) -> Ints:
        has_pairs = self.compute_cost(self.model.market) <= _MAX_PAIR_MOVE_COST
        lines = [self.vary_product(candidate, x, has_pairs) for x in range(len(candidate))]
        return self._sort_products(np.concatenate(lines))

    def vary_product(self, line: Ints, index: int, has_pairs: bool) -> Ints:
        """List the feasible lines that change at most one or two attributes of product `index`."""
        moves = self._moves[index][int(has_pairs)]
        lines = np.repeat(line[None], len(moves), axis=0)
        lines[:, index] = np.where(moves < 0, line[index], moves)
        # A move that sets an attribute to its present level repeats a smaller move.
        lines = lines[(moves != line[index]).all(axis=1)]
        return lines[self._is_allowed_profile(lines[:, index]) & self._is_distinct(lines)]

    def build_scenarios(
        self, model: RevenueModel, candidates: Ints, offered: Bools | None = None
    ) -> RevenueScenarios:
        market = model.market
        product_of_label = np.full(len(market.labels), -1)
        product_of_label[self.option_indices] = np.arange(len(self.option_indices))
        products = product_of_label[market.option_of_row]
        values = {x: v[candidates[..., i]] for i, (x, v) in enumerate(self.levels.items())}
        values[model.margin_column] = self.compute_margins(candidates)
        columns = {
            name: np.where(products < 0, market.get_values(name), x[:, products])
            for name, x in values.items()
        }
        return RevenueScenarios(model, offered, columns)

    def compute_margins(self, profiles: Ints) -> Floats:
        return np.sum([x[profiles[..., i]] for i, x in enumerate(self.level_margins)], axis=0)

    def decode_profiles(self, profiles: Ints) -> pd.DataFrame:
        return pd.DataFrame({x: v[profiles[:, i]] for i, (x, v) in enumerate(self.levels.items())})

    @cached_property
    def _moves(self) -> list[tuple[Ints, Ints]]:
        """For each product, the changes of up to one and two attributes. −1 keeps a level."""
        result = []
        for allowed in self.allowed:
            singles = [(i, x) for i, xs in enumerate(allowed) if len(xs) > 1 for x in xs]
            pairs = [pair for pair in combinations(singles, 2) if pair[0][0] != pair[1][0]]
            moves = np.full((1 + len(singles) + len(pairs), len(allowed)), -1)
            for move, changes in zip(moves[1:], [*zip(singles), *pairs], strict=True):
                for attribute, level in changes:
                    move[attribute] = level
            result.append((moves[: 1 + len(singles)], moves))
        return result

    @cached_property
    def _additive_utility(self) -> AdditiveUtility | None:
        market: Market = self.model.market
        if not market.training.is_additive:
            return None
        market = market.subsample_tasks(sum(map(len, self.levels.values())) / len(market.labels))
        return AdditiveUtility(market, {name: list(x) for name, x in self.levels.items()})

    @cached_property
    def _null_components(self) -> list[Floats]:
        """Each level's offset from the first in the unidentified directions, by attribute."""
        if (utility := self._additive_utility) is None or self.extrapolate:
            return []
        null_space = self.model.market.training.null_space
        components = null_space.compute_components(utility.predictor.data.subset([0])).T
        components = components[: utility.counts.sum()] - components[0]
        return np.split(components, utility.starts[1:]) if np.abs(components).sum() > 1e-6 else []

    def _list_profiles(self, index: int) -> Ints:
        profiles = np.array(list(product(*self.allowed[index])), dtype=np.int64)
        return profiles[self._is_allowed_profile(profiles)]

    def _is_allowed_profile(self, profiles: Ints) -> Bools:
        is_allowed = ~self.prohibitions.match_profiles(profiles)
        if components := self._null_components:
            offsets = np.sum([x[profiles[:, i]] for i, x in enumerate(components)], axis=0)
            is_allowed &= self.model.market.training.null_space.is_negligible(offsets.T)
        return is_allowed

    def _is_distinct(self, lines: Ints) -> Bools:
        """Exclude clones, to which a logit would give a share that real buyers would not."""
        is_kept = self.model.is_owned[: len(self.current)].copy()
        is_kept[self.option_indices] = False
        later, earlier = np.tril_indices(lines.shape[1], -1)
        has_clone = (lines[:, later] == lines[:, earlier]).all(axis=2).any(axis=1)
        return ~has_clone & (lines[:, :, None] != self.current[is_kept]).any(axis=3).all(
            axis=(1, 2)
        )

    def _sort_products(self, lines: Ints) -> Ints:
        lines = lines.copy()
        for members in self.classes:
            profiles = lines[:, members]
            order = np.lexsort(np.moveaxis(profiles, 2, 0), axis=1)
            lines[:, members] = np.take_along_axis(profiles, order[..., None], axis=1)
        return lines

    def _require_lines(self, lines: Ints) -> Ints:
        if not len(lines := lines[self._is_distinct(lines)]):
            raise ModelError(
                "No line of distinct products is feasible. Allow more levels, prohibit fewer "
                "combinations, or use fewer products. Attributes that were collinear in training "
                "can only change together."
            )
        return self._sort_products(lines)


class _ProfileExchange:
    """Redesigns one product at a time, for a fixed sample of individuals with additive utilities.

    Its results are approximate, and are only the starts of the search.
    """

    def __init__(self, space: ProductLineSpace, utility: AdditiveUtility) -> None:
        model, fit, self.space, self.starts = space.model, utility.market.fit, space, utility.starts
        node_count = 2 ** int(np.log2(max(_INDIVIDUAL_COUNT / utility.market.task_count, 128)))
        size = len(utility.compute_part_worths(next(fit.draws()), node_count)[0])
        draw_count = np.clip(_INDIVIDUAL_COUNT // size, 1, _MAX_EXCHANGE_DRAW_COUNT)
        draws = fit.draws("estimate", draw_count)
        weights, worths, outside = zip(
            *(utility.compute_part_worths(draw, node_count) for draw in draws), strict=True
        )
        self.weights, self.part_worths = np.concatenate(weights), np.concatenate(worths).T.copy()
        market, inside = model.market, slice(len(space.current))
        is_choosable = np.bincount(market.option_of_row, market.is_choosable) > 0
        current = self._compute_worths(space.current) * is_choosable[inside, None]
        share = model.outside_share or 0
        outside_worth = share / (1 - share) * model.reference[inside] @ current
        if outside[0] is not None:
            outside_worth = np.exp(np.concatenate(outside).clip(-300, 300))
        # Each individual's total worth of the options that stay fixed, and margin times worth.
        current[space.option_indices] = 0
        self.total = outside_worth + current.sum(axis=0)
        self.earnings = model.is_owned[inside] * space.compute_margins(space.current) @ current

    def optimize_line(self, line: Ints) -> tuple[Ints, Floats]:
        """Return a local optimum with its neighbours, and their values."""
        best_value, results = -np.inf, list[tuple[Ints, Floats]]()
        index = 0
        while len(results) < len(line):
            lines = self.space.vary_product(line, index, has_pairs=True)
            values = self._compute_values(lines, index)
            if values.max() > best_value + 1e-9 * abs(values.max()):
                line, best_value, results = lines[values.argmax()], values.max(), []
            else:
                results.append((lines, values))
            index = (index + 1) % len(line)
        lines, values = map(np.concatenate, zip(*results, strict=True))
        best = np.argsort(-values)[:_EXCHANGE_RESULT_COUNT]
        return lines[best], values[best]

    def _compute_values(self, lines: Ints, index: int) -> Floats:
        """Compute the earnings of lines that differ only in product `index`."""
        others = np.delete(lines[0], index, axis=0)
        worths = self._compute_worths(others)
        earnings = self.earnings + self.space.compute_margins(others) @ worths
        total = self.total + worths.sum(axis=0) + 1e-300
        shares = self._compute_worths(lines[:, index])
        shares /= shares + total
        # The product's share earns its margin, and displaces the mean earnings of the rest.
        displaced = self.weights * earnings / total
        margins = self.space.compute_margins(lines[:, index])
        return displaced.sum() + margins * (shares @ self.weights) - shares @ displaced

    def _compute_worths(self, profiles: Ints) -> Floats:
        """Compute exp(utility), of shape (profile, individual)."""
        indicators = np.zeros((len(profiles), len(self.part_worths)))
        np.put_along_axis(indicators, profiles + self.starts, 1, axis=1)
        utilities = indicators @ self.part_worths
        return np.exp(np.minimum(utilities, 300, out=utilities), out=utilities)
