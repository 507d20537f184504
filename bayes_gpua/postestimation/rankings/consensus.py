"""The posterior distribution of items' population ranks, and the Kemeny consensus."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol, Self, cast

import numpy as np
import pandas as pd

from bayes_gpua.arrays import Floats
from bayes_gpua.data.ranking.ranking_data import RankingData
from bayes_gpua.errors import ChoiceDataError, ModelError, format_suggestion
from bayes_gpua.io.tables import find_label_indices
from bayes_gpua.kernels.ranking.kemeny import compute_kemeny_distance, count_wins, find_kemeny_order
from bayes_gpua.models.likelihood.ranking.items import ItemIndex
from bayes_gpua.results.estimate import require_level
from bayes_gpua.results.fit import Fit
from bayes_gpua.results.protocols import Draw

_MAX_KEMENY_ITEMS = 1000


class _ItemScoreModel(Protocol):
    """A model whose state is an `ItemIndex`, with one parameter per item."""

    def compute_item_scores(self, draw: Draw) -> Floats: ...


@dataclass(frozen=True, eq=False)
class ItemRanker:
    """Ranks `items` under any draw of a fit. A higher score is better."""

    items: pd.Index
    compute_scores: Callable[[Draw], Floats]
    cost: int

    @classmethod
    def from_fit(cls, fit: Fit, items: Any) -> Self:
        if not isinstance(fit, Fit) or not isinstance(data := fit.data, RankingData):
            raise ModelError("This needs a fit to RankingData, such as PlackettLuce().fit(data).")
        if isinstance(fit.state, ItemIndex):
            indices = np.arange(len(data.items))
            if items is not None:
                indices = fit.state.get_item_indices(_read_choice_set(fit, items))
            score_items = cast(_ItemScoreModel, fit.model).compute_item_scores
            return cls(data.items[indices], lambda draw: score_items(draw)[indices], len(indices))
        if not hasattr(items, "columns"):  # Labels, and not a pandas, Polars or Arrow table.
            constant = [data.roles.option, *data.item_attributes.columns]
            if varying := [name for name in fit.state.variables if name not in constant]:
                raise ModelError(
                    f"An item's {varying[0]!r} differs between rankings, so it has no single rank. "
                    "Pass items=, a table with a row for each item and its attributes."
                )
        choice_set = _read_choice_set(fit, data.items if items is None else items)
        predictor = fit.choice_predictor(choice_set, new_people=True)
        labels = choice_set.options[choice_set.option_of_row]
        return cls(labels, predictor.compute_probabilities, predictor.cost)

    def compute_ranks(self, draw: Draw) -> Floats:
        """Return each item's rank, from 1. Tied items share the lowest of their ranks."""
        negated_scores = -self.compute_scores(draw)
        return 1 + np.searchsorted(np.sort(negated_scores), negated_scores).astype(float)

    def compute_rank_draws(self, fit: Fit) -> Floats:
        """Return ranks of shape (draw, item)."""
        draws = fit.draws(most=fit.affordable_draws(self.cost))
        return np.array([self.compute_ranks(draw) for draw in draws])

    def get_item_index(self, item: Any) -> int:
        if (index := int(find_label_indices([item], self.items)[0])) < 0:
            raise ModelError(f"There is no item {item!r}. {format_suggestion(item, self.items)}")
        return index


def consensus(fit: Fit, items: Any = None, *, level: float = 0.95) -> pd.DataFrame:
    """Aggregate rankings: order the items by posterior mean rank, or by rank at the mode for "map".

    The interval describes uncertainty about an item's population rank, not disagreement between
    persons.

    Args:
        fit: A fit to `RankingData`.
        items: The labels to rank; by default, all. For a model with attributes it may be a table
            of new items, which are ranked by their probability of being ranked first.
        level: The minimum posterior probability of each interval.

    Returns:
        Columns `item, rank, lower, upper`, best item first.

    Raises:
        ChoiceDataError: If `items` has an unknown label or is an invalid table.
        ModelError: If `fit` is not a fit to rankings, `level` is invalid, or `items` is not a
            table although an item's attributes vary between rankings.

    Example:
        >>> import bayes_gpua as bg
        >>> data = bg.RankingData.from_orders({("a", "b", "c"): 30, ("c", "b", "a"): 5})
        >>> fit = bg.PlackettLuce().fit(data, method="map", seed=1)
        >>> bg.consensus(fit)["item"].tolist()
        ['a', 'b', 'c']
    """
    ranker = ItemRanker.from_fit(fit, items)
    require_level(level)
    mean, draws = fit.evaluate(ranker.compute_ranks, cost=ranker.cost)
    order, rank = np.argsort(mean, kind="stable"), np.arange(1, len(mean) + 1)
    tails = [(1 - level) / 2, (1 + level) / 2]
    lower, upper = np.quantile(draws[:, order], tails, axis=0, method="inverted_cdf").astype(int)
    lower, upper = np.minimum(lower, rank), np.maximum(upper, rank)
    return pd.DataFrame({"item": ranker.items[order], "rank": rank, "lower": lower, "upper": upper})


def probability_best(fit: Fit, items: Any = None) -> pd.Series:
    """Compute the posterior probability that each item has population rank 1.

    For the probability that an item is first in one new ranking, use `fit.predict`.

    Args:
        fit: A fit to `RankingData`.
        items: The items to compare, as for `consensus`.

    Returns:
        Probabilities indexed by item, in decreasing order. Tied items share a draw equally.

    Raises:
        ChoiceDataError: If `items` has an unknown label or is an invalid table.
        ModelError: If `fit` is not a fit to rankings, or `items` is not one set of items.
    """
    ranker = ItemRanker.from_fit(fit, items)
    is_best = ranker.compute_rank_draws(fit) == 1
    probabilities = (is_best / is_best.sum(axis=1, keepdims=True)).mean(axis=0)
    result = pd.Series(probabilities, ranker.items.rename("item"), name="probability")
    return result.sort_values(ascending=False, kind="stable")


def probability_beats(fit: Fit, item: Any, other: Any, items: Any = None) -> float:
    """Compute the posterior probability that `item` has a better population rank than `other`.

    For the probability that it wins one new comparison, use `fit.predict([item, other])`.

    Args:
        fit: A fit to `RankingData`.
        item: One item's label.
        other: The label of the item to compare it with.
        items: The set within which to rank them, as for `consensus`.

    Returns:
        The probability, with a tie counted as one half.

    Raises:
        ChoiceDataError: If `items` has an unknown label or is an invalid table.
        ModelError: If `fit` is not a fit to rankings, or `item` or `other` is unknown.
    """
    ranker = ItemRanker.from_fit(fit, items)
    first, second = ranker.get_item_index(item), ranker.get_item_index(other)
    ranks = ranker.compute_rank_draws(fit)
    return float(np.mean(np.sign(ranks[:, second] - ranks[:, first]) + 1) / 2)


@dataclass(frozen=True)
class Kemeny:
    """The result of `kemeny`.

    Attributes:
        order: The items, best first.
        distance: The number of observed pairwise preferences that `order` contradicts.
        is_exact: Whether `order` is proven optimal, though others may tie with it. If False, it
            is the best result of a heuristic search.
    """

    order: list[Any]
    distance: int
    is_exact: bool


def kemeny(data: RankingData) -> Kemeny:
    """Find the Kemeny consensus: the order that contradicts the fewest pairwise preferences.

    It is the maximum likelihood order under `Mallows`, unless some rankings are of subsets.

    Args:
        data: Rankings with responses.

    Returns:
        The order, its distance from the data, and whether it is proven optimal.

    Raises:
        ChoiceDataError: If `data` is not `RankingData` with responses.
        ModelError: If there are more than 1,000 items.
    """
    if not isinstance(data, RankingData) or data.counts is None:
        raise ChoiceDataError("kemeny needs RankingData with responses. For a fit, use consensus.")
    if (item_count := len(data.items)) > _MAX_KEMENY_ITEMS:
        raise ModelError(
            f"There are {item_count:,} items, over kemeny's limit of {_MAX_KEMENY_ITEMS:,}. Use "
            "the consensus of a PlackettLuce fit."
        )
    wins = count_wins(data.item_of_row, data.place_of_row, data.starts, data.counts, item_count)
    order, is_exact = find_kemeny_order(wins)
    return Kemeny(data.items[order].tolist(), round(compute_kemeny_distance(order, wins)), is_exact)


def _read_choice_set(fit: Fit, items: Any) -> Any:
    if (data := fit.read(items, choices=False)).n_tasks > 1:
        raise ModelError(f"items= holds {data.n_tasks:,} choice sets. Give one, a row per item.")
    return data
