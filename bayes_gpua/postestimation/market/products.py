"""Product line optimization: the levels and prices of several products, against competitors."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from numbers import Integral
from typing import Any

import numpy as np
import pandas as pd
from scipy.optimize import linear_sum_assignment

from bayes_gpua.arrays import Bools, Floats, Ints
from bayes_gpua.data.scenarios import is_nested_mapping
from bayes_gpua.errors import ModelError, format_truncated_list
from bayes_gpua.io import tables
from bayes_gpua.models.validation import require_count, require_integer
from bayes_gpua.postestimation.answer import Answer, build_interval_columns, format_estimate
from bayes_gpua.postestimation.market.costs import compute_costs
from bayes_gpua.postestimation.market.part_worths import resolve_levels
from bayes_gpua.postestimation.market.product_space import ProductLineSpace
from bayes_gpua.postestimation.market.prohibitions import Prohibitions
from bayes_gpua.postestimation.market.revenue import RevenueModel
from bayes_gpua.postestimation.market.search import run_search
from bayes_gpua.postestimation.selection import correct_for_selection
from bayes_gpua.postestimation.simulator import extrapolation
from bayes_gpua.postestimation.simulator.additive import Levels
from bayes_gpua.postestimation.simulator.market import Market, convert_to_list
from bayes_gpua.results.estimate import Estimate, require_level
from bayes_gpua.results.fit import Fit
from bayes_gpua.results.protocols import Draw

_MAX_PRODUCT_COUNT = 12
_MAX_LEVEL_COUNT = 300  # Over all attributes. The search tries every pair of levels.
_PRICE_COUNT = 21
# Of millions of lines, the finalists hold the winners of half the estimation error, not of all.
_ERROR_SCALE = 0.5


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class OptimalProducts(Answer):
    """The optimal product line.

    Attributes:
        products: `{label: {attribute: value}}`, which `what_if` takes as options.
        measure: "profit", "revenue" (without costs) or "share".
        value: The measure per visitor, corrected for selection.
        gain: `value` minus that of the current line, or None if `options` has no product of yours.
        probability_better: The probability that `gain` is positive, or None.
        exact: Whether every feasible line was compared. If not, `notes` describes the search.
        table: Each product's attributes, `margin` and `share`, with `_lower` and `_upper`.
        question: A description of the estimated quantity.
        level: The probability that each interval covers.
        unfamiliar: The ways in which the scenarios extrapolate from the training data, if any.
        notes: Assumptions and approximations.
    """

    products: dict[Any, dict[str, Any]]
    measure: str
    value: Estimate
    gain: Estimate | None
    probability_better: float | None
    exact: bool

    def _format_findings(self) -> list[str]:
        lines = [f"{self.measure.capitalize()} per visitor: {format_estimate(self.value)}."]
        if self.gain is not None:
            lines.append(
                f"Gain over the current line: {format_estimate(self.gain)}, which is positive "
                f"with probability {self.probability_better:.2f}."
            )
        return lines


def optimize_products(
    fit: Fit,
    options: Any = None,
    *,
    products: Any,
    levels: Levels | None = None,
    costs: Mapping[str, Any] | None = None,
    prohibited: Any = None,
    keep: Any = None,
    objective: str = "profit",
    price: str = "price",
    outside_share: float | None = None,
    extrapolate: bool = False,
    people: Any = None,
    draws: int = 1000,
    level: float = 0.95,
) -> OptimalProducts:
    """Choose the levels and prices of several distinct products, to maximize profit or share.

    Args:
        fit: A fit of any choice model with attributes.
        options: The current market, as one choice set in any form that `what_if` takes. Options
            in neither `products` nor `keep` are competitors, which do not react.
        products: The labels of your products to design, or a number of new ones. A label that is
            not in `options` is a new product. A mapping fixes or restricts each product's levels,
            as in `{"basic": {"brand": "A", "price": [10, 15]}, "pro": {}}`.
        levels: The levels to try for any attribute, in all products. By default, those of
            `part_worths`, or 21 across the training range for a price with over eight values.
        costs: The cost of one sale, by attribute: a cost for each level, or a cost per unit.
            "base" is that of every product: `{"base": 2, "size": {"S": 0, "L": 3}, "gb": 0.01}`.
        prohibited: Combinations that no product may have, as in
            `[{"brand": "A", "price": [10, 15]}]`.
        keep: Your options that stay as they are. Their sales count.
        objective: "profit", or "share" for your products' total share of visitors.
        price: The name of the price column.
        outside_share: For a fit without an outside option, the assumed share of visitors who
            currently buy nothing. With competitors, the default is 0.
        extrapolate: Whether to consider lines outside the support of the training data.
        people: Person ids, a segment, a filter or a table of traits, as for `what_if`.
        draws: The maximum number of draws.
        level: The probability that each interval covers.

    Returns:
        The best line, its profit or share, and its gain over the current line.

    Raises:
        ModelError: If a label, level, cost or rule is invalid, `options` has several tasks, or no
            line is feasible.
        NotIdentifiedError: If there is no outside option, competitor or `outside_share`, or every
            line extrapolates and `extrapolate` is false.
        ChoiceDataError: If `options` or `people` lacks a column or has an unknown level.
    """
    require_integer("draws", draws, 2)
    require_level(level)
    if objective not in ("profit", "share"):
        raise ModelError(f'objective must be "profit" or "share", not {objective!r}.')
    if objective == "share" and costs is not None:
        raise ModelError('costs= has no effect with objective="share". Leave it out.')
    restrictions = _read_products(products)
    market, is_current = _build_market(fit, options, list(restrictions), price)
    is_owned = market.build_label_mask([*restrictions, *convert_to_list(keep)])
    if market.labels[market.build_label_mask(keep)].isin(list(restrictions)).any():
        raise ModelError("An option is in both products= and keep=. Name it in only one.")
    rivals = [x for x in market.labels[~is_owned] if x != market.training.data.roles.outside]
    if outside_share is None and rivals and not market.training.state.has_outside:
        outside_share = 0
    if outside_share and options is None:
        raise ModelError("outside_share= refers to the current market. Pass that as options=.")
    if objective == "profit":
        market.require_numeric(price, "price=")

    grids, notes = _resolve_grids(market, restrictions, levels or {}, price, extrapolate)
    model = RevenueModel.from_market(market.cross_people(people), 0, rivals, outside_share)
    model = replace(model, reference=is_current.astype(float))
    margin = None if objective == "share" else (price, costs)
    space = _build_space(model, grids, margin, prohibited, extrapolate)
    result = run_search(space, space.model, draws, extrapolate)
    line = _match_current_products(space, result.candidates[0])

    # The current line is scenario 1, if there is one.
    count = 2 if (is_owned & is_current).any() else 1
    lines = np.array([line, space.current[space.option_indices]][:count])
    offered = np.array([np.ones_like(is_current), is_current][:count])
    scenarios = space.build_scenarios(space.model.subsample_tasks(2, True), lines, offered)

    def compute_outcomes(draw: Draw) -> Floats:
        probabilities = scenarios.predict_purchases(draw)
        values = scenarios.compute_revenue(probabilities)
        shares = scenarios.compute_shares(probabilities)[0, space.option_indices]
        return np.array([values[0], values[0] - values[-1], *shares])

    estimates, outcomes = scenarios.evaluate_draws(compute_outcomes, draws)
    (value, correction_notes), (gain, _) = (
        correct_for_selection(
            Estimate.of(x, y, level), result.estimates, result.draws, _ERROR_SCALE
        )
        for x, y in zip(estimates[:2], outcomes.T, strict=False)
    )
    attributes = space.decode_profiles(line).set_axis(pd.Index(list(restrictions), name="product"))
    columns = {} if margin is None else {"margin": space.compute_margins(line)}
    columns |= build_interval_columns("share", estimates[2:], outcomes[:, 2:], level)
    notes += (f"Competitors: {format_truncated_list(rivals, 20)}.",) if rivals else ()
    notes += model.format_assumptions("the current market") + result.notes + correction_notes
    measure = "revenue" if objective == "profit" and not costs else objective
    return OptimalProducts(
        question=f"The products with the highest {measure}",
        table=pd.concat([attributes, pd.DataFrame(columns, attributes.index)], axis=1),
        level=level,
        unfamiliar=scenarios.flags.get_reasons(),
        notes=notes + scenarios.market.notes,
        products=attributes.to_dict("index"),
        measure=measure,
        value=value,
        gain=gain if count == 2 else None,
        probability_better=gain.probability_positive if count == 2 else None,
        exact=result.is_exact,
    )


def _read_products(products: Any) -> dict[Any, Mapping[str, Any]]:
    """Return each product's own restrictions on its levels."""
    if isinstance(products, Integral):
        require_count("products", int(products), maximum=_MAX_PRODUCT_COUNT)
        products = [f"product {index + 1}" for index in range(products)]
    if not isinstance(products, Mapping):
        products = {label: {} for label in convert_to_list(products)}
    if not is_nested_mapping(products) or not 0 < len(products) <= _MAX_PRODUCT_COUNT:
        raise ModelError(
            f"products needs 1 to {_MAX_PRODUCT_COUNT} labels, or a mapping from label to levels "
            'such as {"pro": {"price": [10, 15]}}.'
        )
    return dict(products)


def _build_market(fit: Fit, options: Any, labels: list[Any], price: str) -> tuple[Market, Bools]:
    """Build one choice set with every product. Return it, and the mask of the current options."""
    market = Market.from_options(fit, options, price)
    if options is None:
        # The first training option stands in for the first product, until the search sets it.
        row, roles = market.frame.take(market.first_inside_rows[:1]), market.training.data.roles
        row = row[[*market.training.attributes, *filter(None, [market.group and roles.group])]]
        market = Market.from_options(fit, row.assign(**{roles.option: labels[0]}), price)
        current = list(market.labels[1:])
    elif market.task_count > 1:
        raise ModelError("options= must be one choice set, with one row for each option.")
    else:
        current = list(market.labels)
    for label in labels:
        if label not in market.labels:
            values = {market.phantom_column: False}
            market = market.add_option(label, market.first_inside_rows, values)
        market.get_option_index(label)  # Rejects the outside option.
    return market, market.labels.isin(current)


def _resolve_grids(
    market: Market, restrictions: Mapping[Any, Any], given: Levels, price: str, extrapolate: bool
) -> tuple[dict[Any, Levels], tuple[str, ...]]:
    """Return the levels to try for each product, and notes on those that were excluded."""
    training, group, notes = market.training, market.group, dict[str, None]()
    shared, option = dict(resolve_levels(market, given)), training.data.roles.option
    is_default_price = price in shared and price not in given and price not in training.factors
    if is_default_price and shared[price] != training.get_levels(price, group):
        shared[price] = np.linspace(*training.get_range(price, group), _PRICE_COUNT).tolist()
    grids: dict[Any, Levels] = {}
    for label, own in restrictions.items():
        grid = shared | ({option: [label]} if option in shared and option not in given else {})
        for name, values in own.items():
            training.require_attribute(name, "products=")
            grid[name] = convert_to_list(values) or grid[name]
        for name in filter(market.is_numeric, grid):
            numbers = tables.parse_numbers(pd.Series(grid[name]))
            if not np.isfinite(numbers).all():
                raise ModelError(f"The levels of {name} must be numbers, not {grid[name]!r:.200}.")
            is_beyond = extrapolation.is_beyond_range(numbers, *training.get_range(name, group))
            is_beyond &= not (extrapolate or is_beyond.all())
            if is_beyond.any():
                notes[f"Levels of {name} outside its training range need extrapolate=True."] = None
            grid[name] = numbers[~is_beyond].tolist()
        grids[label] = grid
    return grids, tuple(notes)


def _build_space(
    model: RevenueModel,
    grids: Mapping[Any, Levels],
    margin: tuple[str, Any] | None,
    prohibited: Any,
    extrapolate: bool,
) -> ProductLineSpace:
    """Index every level. `margin` holds the price column and the costs, or is None for share."""
    market, training = model.market, model.market.training
    rows = np.flatnonzero(market.task_of_row == 0)
    rows = rows[np.argsort(market.option_of_row[rows])][: len(rows) - market.is_outside.any()]
    levels, current, allowed = {}, [], []
    for name in training.attributes:
        reference, values = training.get_values(name, market.group), market.get_values(name)
        parts = [reference[:1], values[rows], *(grid[name] for grid in grids.values())]
        stacked = np.concatenate([np.array(part, dtype=values.dtype) for part in parts])
        codes, levels[name] = pd.factorize(stacked, use_na_sentinel=False)
        _, row_codes, *grid_codes = np.split(codes, np.cumsum([len(x) for x in parts])[:-1])
        current.append(row_codes)
        allowed.append([tuple(np.unique(x).tolist()) for x in grid_codes])
    if (count := max(sum(map(len, x)) for x in zip(*allowed, strict=True))) > _MAX_LEVEL_COUNT:
        raise ModelError(
            f"A product has {count:,} levels to try, and the limit is {_MAX_LEVEL_COUNT}. Use "
            "coarser grids in levels=."
        )
    indices = np.array([market.get_option_index(label) for label in grids])
    profiles, is_owned = np.column_stack(current), model.is_owned[: len(rows)]
    is_costed = is_owned & (model.reference[: len(rows)] > 0)
    used = [np.unique([*x[is_costed], *sum(y, ())]) for x, y in zip(current, allowed, strict=True)]
    margins = _compute_level_margins(levels, used, margin)
    # A rule may also name a training level that is not searched.
    known = {name: dict.fromkeys([*x, *training.get_levels(name)]) for name, x in levels.items()}
    rules = Prohibitions.from_combinations(prohibited, known)
    by_product = list(zip(*allowed, strict=True))
    space = ProductLineSpace(
        model, levels, profiles, indices, by_product, rules, margins, extrapolate
    )
    row_margins = np.append(space.compute_margins(profiles) * is_owned, 0)[market.option_of_row]
    market = replace(market, frame=market.frame.assign(**{model.margin_column: row_margins}))
    return replace(space, model=replace(model, market=market))


def _compute_level_margins(
    levels: Mapping[str, np.ndarray], used: list[Ints], margin: tuple[str, Any] | None
) -> list[Floats]:
    """Split the margin into one term per attribute. Only the `used` levels need a cost."""
    margins = [np.zeros(len(values)) for values in levels.values()]
    if margin is None:
        return [margins[0] + 1, *margins[1:]]
    price, costs = margin
    base = pd.DataFrame({x: v[i[:1]] for (x, v), i in zip(levels.items(), used, strict=True)})
    for index, (name, values) in enumerate(levels.items()):
        table = base.take([0] * len(used[index])).assign(**{name: values[used[index]]})
        amounts = table[price].to_numpy() - compute_costs(costs, table)
        margins[index][used[index]] = amounts - (amounts[0] if index else 0)
    return margins


def _match_current_products(space: ProductLineSpace, line: Ints) -> Ints:
    """Give interchangeable profiles the labels of the current products that they resemble."""
    line = line.copy()
    for members in space.classes:
        current = space.current[space.option_indices[members]]
        differences = (current[:, None] != line[members]).sum(axis=2)
        line[members] = line[members][linear_sum_assignment(differences)[1]]
    return line
