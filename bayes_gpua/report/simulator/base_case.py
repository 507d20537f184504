"""The simulator's base case: its products, their attributes, costs and the segments."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import pandas as pd

from bayes_gpua.arrays import Bools, Floats, Ints
from bayes_gpua.errors import ModelError
from bayes_gpua.io import tables
from bayes_gpua.messages import Argument
from bayes_gpua.postestimation.market.costs import compute_costs
from bayes_gpua.postestimation.market.part_worths import resolve_levels
from bayes_gpua.postestimation.simulator.market import Market
from bayes_gpua.postestimation.simulator.training_summary import TrainingSummary
from bayes_gpua.report.defaults import MAX_PRODUCT_COUNT, resolve_price, select_products
from bayes_gpua.results.fit import Fit

_MAX_LEVEL_COUNT = 200
_MAX_SEGMENT_COUNT = 20
_MIN_CLASS_SHARE = 0.01


@dataclass(frozen=True, eq=False)
class BaseCase:
    """The products that the page opens with.

    Attributes:
        market: One task of those products, without persons.
        levels: The levels that the page offers for each attribute. Numbers are sorted.
        profiles: Each product's level indices, of shape (product, attribute).
        is_owned: Which products earn their margin.
        price: The price attribute, or None.
        costs: The cost of each attribute's levels, or None if no costs were given.
    """

    market: Market
    levels: dict[str, list[Any]]
    profiles: Ints
    is_owned: Bools
    price: str | None
    costs: dict[str, Floats] | None

    @classmethod
    def from_fit(
        cls, fit: Fit, options: Any, levels: Any, price: str | None, costs: Any, rivals: Any
    ) -> Self:
        price = resolve_price(TrainingSummary.from_fit(fit), price)
        options = select_products(fit) if options is None else options
        market = Market.from_options(fit, options, price or "price")
        if market.task_count > 1 or (~market.is_outside).sum() > MAX_PRODUCT_COUNT:
            raise ModelError(
                t"{Argument('options')} must be one choice set of at most {MAX_PRODUCT_COUNT} "
                t"products, with one row for each."
            )
        offered, profiles = {}, []
        for name, values in resolve_levels(market, levels or {}).items():
            current = market.get_values(name)[~market.is_outside].tolist()
            for label, value in zip(market.labels, current, strict=False):
                if pd.isna(value) or (market.is_numeric(name) and np.isinf(value)):
                    raise ModelError(f"The product {label!r} has no valid {name}. Give a value.")
            is_new = tables.find_label_indices(current, values, ignore_case=False) < 0
            values = [*values, *dict.fromkeys(np.array(current, dtype=object)[is_new])]
            if len(values) > _MAX_LEVEL_COUNT:
                raise ModelError(
                    t"{name} has {len(values):,} levels, and the limit is {_MAX_LEVEL_COUNT}. "
                    t"Select some with {Argument('levels')}."
                )
            offered[name] = sorted(values, key=float) if has_numbers(values) else values
            profiles.append(tables.find_label_indices(current, offered[name], ignore_case=False))
        is_owned = ~market.build_label_mask(rivals)[: len(profiles[0])]
        if costs is not None and price is None:
            raise ModelError(t"Profit needs the price attribute. Name it with {Argument('price')}.")
        level_costs = None if costs is None else _tabulate_costs(costs, offered)
        return cls(market, offered, np.transpose(profiles), is_owned, price, level_costs)

    def compute_margins(self, profiles: Ints) -> Floats:
        """Compute price less cost for profiles of shape (..., product, attribute). Rivals get 0."""
        margins = np.zeros(profiles.shape[:-1])
        for index, (name, values) in enumerate(self.levels.items()):
            margins += (
                np.array(values, dtype=float)[profiles[..., index]] if name == self.price else 0
            )
            margins -= self.costs[name][profiles[..., index]] if self.costs else 0
        return margins * self.is_owned


def has_numbers(values: list[Any]) -> bool:
    return bool(np.isfinite(tables.parse_numbers(pd.Series(values, dtype=object))).all())


def resolve_segments(fit: Fit, segments: Any) -> dict[str, Any]:
    """Map each segment's name to its `people` argument, with the whole sample first."""
    training, argument = TrainingSummary.from_fit(fit), Argument("segments")
    shares = fit.found.posterior.get("class_share")
    has_own_tastes = training.model.tastes and training.state.is_panel and shares is None
    if segments is None:
        sizes = [] if shares is None else shares.mean(axis=(0, 1))
        numbers = [x for x, size in enumerate(sizes, start=1) if size >= _MIN_CLASS_SHARE]
        segments = {f"Segment {x}": {"segment": x} for x in numbers[:_MAX_SEGMENT_COUNT]}
    elif isinstance(segments, str):
        data = fit.read(None, choices=False)
        name = tables.resolve_column_name(data.frame, segments)
        if name == data.roles.person:
            raise ModelError(t"{argument} names the ids, which the page must not contain.")
        values = tables.factorize_column(data.frame[name][~data.is_outside], sort=True)[1]
        segments = {
            f"{name}: {tables.normalize_label(x)}": {name: lambda y, x=x: y == x} for x in values
        }
    if not isinstance(segments, Mapping) or len(segments) > _MAX_SEGMENT_COUNT:
        raise ModelError(
            t"{argument} must give at most {_MAX_SEGMENT_COUNT} segments: a column that describes "
            t"the person, or each segment's name and members."
        )
    everyone = training.data.persons if has_own_tastes else None
    return {"All respondents": everyone} | {str(name): x for name, x in segments.items()}


def _tabulate_costs(costs: Any, levels: dict[str, list[Any]]) -> dict[str, Floats]:
    """Split the costs by attribute, so that a product's is the sum over its levels."""
    first = {name: values[0] for name, values in levels.items()}
    totals = {k: compute_costs(costs, pd.DataFrame(first | {k: x})) for k, x in levels.items()}
    return {name: x - x[0] * (1 - 1 / len(levels)) for name, x in totals.items()}
