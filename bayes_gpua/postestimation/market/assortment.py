"""Assortment optimization: the best subset of given candidates."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from itertools import combinations
from math import comb
from typing import Any

import numpy as np

from bayes_gpua.arrays import Bools, Floats, Ints
from bayes_gpua.errors import ModelError, format_truncated_list
from bayes_gpua.models.validation import require_integer
from bayes_gpua.postestimation.answer import format_estimate
from bayes_gpua.postestimation.market.revenue import (
    Revenue,
    RevenueModel,
    RevenueScenarios,
    build_revenue_table,
    compute_probability_best,
    format_assortment,
    get_measure,
)
from bayes_gpua.postestimation.market.search import LISTED_CANDIDATE_COUNT, SearchSpace, run_search
from bayes_gpua.postestimation.selection import correct_for_selection
from bayes_gpua.postestimation.simulator import extrapolation
from bayes_gpua.postestimation.simulator.market import Market, convert_to_list
from bayes_gpua.postestimation.simulator.scenarios import Scenarios
from bayes_gpua.results.estimate import Estimate
from bayes_gpua.results.fit import Fit

_RANDOM_START_COUNT = 500


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class BestLineUp(Revenue):
    """The optimal assortment, and the runners-up.

    Attributes:
        line_up: The labels of the best assortment.
        revenue: Its profit or revenue per visitor, corrected for selection, unlike that in `table`.
        probability_best: The fraction of draws in which it earns most of those compared.
        exact: Whether every assortment was compared, without screening or subsampling tasks.
            If not, `notes` describes the search.
        measure: "revenue" if `margin` is the price, and otherwise "profit".
        question: A description of the estimated quantity.
        table: The ten best assortments, with the columns of `Revenue`.
        level: The probability that each interval covers.
        unfamiliar: The ways in which the scenarios extrapolate from the training data, if any.
        notes: Assumptions and approximations.
    """

    line_up: tuple[Any, ...]
    revenue: Estimate
    probability_best: float
    exact: bool

    def _format_findings(self) -> list[str]:
        return [
            f"{format_assortment(self.line_up)} earns {format_estimate(self.revenue)}, "
            f"and is best with probability {self.probability_best:.2f}."
        ]


def best_line_up(
    fit: Fit,
    options: Any,
    *,
    k: int | Iterable[int],
    margin: Any,
    keep: Any = None,
    rivals: Any = None,
    outside_share: float | None = None,
    current: Any = None,
    extrapolate: bool = False,
    people: Any = None,
    draws: int = 1000,
    level: float = 0.95,
) -> BestLineUp:
    """Optimize an assortment: find the k candidates that maximize expected profit per visitor.

    Args:
        fit: A fit of any choice model.
        options: The candidates, one row each, in any form that `what_if` takes.
        k: The number of your options to offer, or several sizes, as in `range(2, 5)`.
        margin: The earnings per sale: a column name, `{label: number}`, or one number for all.
        keep: Options that must be among the k.
        rivals: Other sellers' options. They are always offered, earn nothing, and do not count
            towards k.
        outside_share: For a fit without an outside option, the assumed share of visitors who buy
            nothing.
        current: The labels of the assortment that `outside_share` refers to. By default, an
            average assortment of the largest size.
        extrapolate: Whether to consider assortments outside the support of the training data.
        people: Person ids, a segment, a filter or a table of traits, as for `what_if`.
        draws: The maximum number of draws.
        level: The probability that each interval covers.

    Returns:
        The best assortment, and a table of the ten best.

    Raises:
        ModelError: If a label, margin, `k` or `outside_share` is invalid, or the tasks of
            `options` offer different candidates.
        NotIdentifiedError: If the fit has no outside option and `outside_share` is None, or every
            assortment extrapolates and `extrapolate` is false.
        ChoiceDataError: If `options` or `people` lacks a column or has an unknown level.

    Example:
        >>> import bayes_gpua as bg
        >>> fit = bg.GPUA("cpu").fit(bg.datasets.pc(), method="map", seed=1)
        >>> margin = {"A": 1, "B": 2, "C": 3, "D": 4}
        >>> bg.best_line_up(fit, list("ABCD"), k=3, margin=margin, outside_share=0.5).line_up
        ('B', 'C', 'D')
    """
    require_integer("draws", draws, 2)
    market = Market.from_fit(fit, options, people)
    if len(market.frame) != market.task_count * len(market.labels):
        raise ModelError("The tasks differ in their options. Give one row for each candidate.")
    model = RevenueModel.from_market(market, margin, rivals, outside_share)
    sizes, is_owned, is_kept = convert_to_list(k), model.is_owned, market.build_label_mask(keep)
    space = _AssortmentSpace.from_masks(is_owned, is_kept, sizes)
    reference, reference_name = space.inclusion_probabilities, "an average assortment"
    if current is not None:
        if outside_share is None:
            raise ModelError("current= only says what outside_share= refers to. Leave it out.")
        if not (is_current := market.build_label_mask(current)).any():
            raise ModelError("current= needs the labels of the options on offer today.")
        reference, reference_name = (is_current | ~is_owned).astype(float), "the current assortment"
    model, notes = replace(model, reference=reference), model.format_assumptions(reference_name)
    if not extrapolate:
        space, exclusion_notes = space.drop_extrapolated_options(model.market)
        notes += exclusion_notes

    result = run_search(space, model, draws, extrapolate)
    model, best = result.model, result.candidates[:LISTED_CANDIDATE_COUNT]
    assortments = [tuple(market.labels[row & is_owned]) for row in best]
    scenarios, names = RevenueScenarios(model, best), map(format_assortment, assortments)
    table, best_draws = build_revenue_table(scenarios, list(names), len(result.draws), level)
    table["probability_best"] = compute_probability_best(result.draws)[: len(best)]
    selected = Estimate.of(table["estimate"].iloc[0], best_draws[:, 0], level)
    revenue, correction_notes = correct_for_selection(selected, result.estimates, result.draws)
    notes += (*result.notes, *correction_notes, *model.market.notes)
    measure = get_measure(market, margin)
    subject = f"the best {' or '.join(map(str, sizes))} of {is_owned.sum()} candidates"
    return BestLineUp(
        question=f"{measure.capitalize()} per visitor from {subject}",
        table=table,
        level=level,
        unfamiliar=scenarios.flags.get_reasons(0),
        notes=notes,
        line_up=assortments[0],
        revenue=revenue,
        probability_best=float(table["probability_best"].iloc[0]),
        exact=result.is_exact,
        measure=measure,
    )


@dataclass(frozen=True, eq=False)
class _AssortmentSpace(SearchSpace):
    """The feasible assortments, each of which is a mask over the market's labels.

    Attributes:
        is_fixed: The options in every assortment: kept ones, rivals' and the outside option.
        free: The indices of the other options.
        sizes: The allowed numbers of free options, in increasing order.
    """

    is_fixed: Bools
    free: Ints
    sizes: list[int]

    noun = "assortment"
    max_cost = 400_000_000

    @classmethod
    def from_masks(cls, is_owned: Bools, is_kept: Bools, sizes: list[int]) -> _AssortmentSpace:
        kept_count, owned_count = int((is_kept & is_owned).sum()), int(is_owned.sum())
        for size in sizes or [0]:
            require_integer("k", size, 1)
            if not kept_count <= size <= owned_count:
                raise ModelError(
                    f"k must lie between the {kept_count} options that keep= names and the "
                    f"{owned_count} candidates, not at {size}."
                )
        free_sizes = sorted({int(size) - kept_count for size in sizes})
        return cls(is_kept | ~is_owned, np.flatnonzero(is_owned & ~is_kept), free_sizes)

    @property
    def count(self) -> int:
        return sum(comb(len(self.free), size) for size in self.sizes)

    @property
    def inclusion_probabilities(self) -> Floats:
        """The probability of each option in a random assortment of the largest size."""
        probabilities = self.is_fixed.astype(float)
        probabilities[self.free] = self.sizes[-1] / max(len(self.free), 1)
        return probabilities

    @property
    def density(self) -> float:
        """The fraction of the options in an assortment of the largest size."""
        return float(self.inclusion_probabilities.mean())

    def build_scenarios(self, model: RevenueModel, candidates: Bools) -> RevenueScenarios:
        return RevenueScenarios(model, candidates)

    def drop_infeasible(self, market: Market, candidates: Bools) -> Bools:
        """Keep the assortments that have an option for sale."""
        is_for_sale = np.bincount(market.option_of_row, ~market.is_choosable) == 0
        return candidates[(candidates & is_for_sale).any(axis=1)]

    def drop_extrapolated_options(self, market: Market) -> tuple[_AssortmentSpace, tuple[str, ...]]:
        """Return the space without options whose attributes extrapolate, and a note on them."""
        market = market.subsample_tasks(1)
        data = Scenarios(market).data
        labels = extrapolation.find_extrapolated_options(market.training, data, market.weights)
        is_dropped = market.build_label_mask(labels)
        names = format_truncated_list(market.labels[is_dropped])
        free = self.free[~is_dropped[self.free]]
        sizes = [size for size in self.sizes if size <= len(free)]
        if (is_dropped & self.is_fixed).any() or not sizes:
            reason = f"no option there had attributes like {names}"
            raise extrapolation.build_extrapolation_error("assortment", (reason,))
        note = f"Excluded, as no training option was like them (see extrapolate=): {names}."
        return _AssortmentSpace(self.is_fixed, free, sizes), (note,) if labels else ()

    def enumerate_candidates(self) -> Bools:
        subsets = (np.array(list(combinations(self.free, size)), int) for size in self.sizes)
        return np.vstack([self._build_masks(indices) for indices in subsets])

    def select_starts(self, rng: np.random.Generator) -> Bools:
        permutations = rng.permuted(np.tile(self.free, (_RANDOM_START_COUNT, 1)), axis=1)
        blocks = zip(np.array_split(permutations, len(self.sizes)), self.sizes, strict=True)
        return np.vstack([self._build_masks(block[:, :size]) for block, size in blocks])

    def find_neighbours(self, candidate: Bools) -> Bools:
        """Find the feasible assortments that swap, add or drop one option."""
        flips = np.eye(len(candidate), dtype=bool)[self.free]
        drops, additions = flips[candidate[self.free]], flips[~candidate[self.free]]
        swaps = (drops[:, None] | additions).reshape(-1, len(candidate))
        neighbours = candidate ^ np.vstack([swaps, flips])
        return neighbours[np.isin(neighbours[:, self.free].sum(axis=1), self.sizes)]

    def _build_masks(self, indices: Ints) -> Bools:
        offered = np.tile(self.is_fixed, (len(indices), 1))
        np.put_along_axis(offered, indices, True, axis=1)
        return offered
