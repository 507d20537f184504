"""Willingness to pay: the price increase that offsets the share gained by an attribute change."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from scipy.special import logit

from bayes_gpua.arrays import Bools, Floats
from bayes_gpua.errors import FormulaError, ModelError, NotIdentifiedError, format_truncated_list
from bayes_gpua.postestimation.answer import Answer
from bayes_gpua.postestimation.market.prices import (
    format_interpolation_notes,
    get_identification_warnings,
)
from bayes_gpua.postestimation.root_finding import find_nearest_roots, find_sign_changes
from bayes_gpua.postestimation.simulator.market import Market, convert_to_list
from bayes_gpua.postestimation.simulator.scenarios import Scenarios, format_collinearity_notes
from bayes_gpua.results.estimate import compute_interval
from bayes_gpua.results.fit import Fit
from bayes_gpua.results.protocols import Draw

# The price shifts on each side of zero, as multiples of the training range.
_SHIFTS = np.append(np.sinh(np.arange(1, 14) / 4) / np.sinh(13 / 4), [1.4, 2, 3, 5, 10, 30, 100])
_UNIFORM_SHIFT_COUNT = 41  # Further shifts within one range, where interpolation is linear.
_MAX_KINK_COUNT = 100
_RELATIVE_STEP = 0.01  # The change in a numeric attribute, as a fraction of its training range.
_FINITE_INFINITY = 1e300  # Replaces infinity, between which quantiles cannot interpolate.


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class WillingnessToPay(Answer):
    """The compensating price change for each attribute change.

    Attributes:
        table: One row per change. `estimate, lower, upper` are in units of price, and
            `unfamiliar` flags extrapolation. `demand_rises` is the fraction of draws in which the
            share increases with price somewhere between the current and the compensating price.
            `not_unique` is the fraction in which several prices restore the share (the nearest is
            used) or none does (the result is infinite).
        draws: The posterior draws, with one column per row of `table`.
        question: A description of the estimated quantity.
        level: The probability that each interval covers.
        unfamiliar: The ways in which the scenarios extrapolate from the training data, if any.
        notes: Assumptions and approximations.
    """

    draws: pd.DataFrame


@dataclass(frozen=True)
class _AttributeChange:
    """Attribute values before and after. With a `step`, the result is divided by it."""

    name: str
    before: Mapping[str, Any]
    after: Mapping[str, Any]
    step: float | None = None


def willingness_to_pay(
    fit: Fit,
    options: Any = None,
    *,
    price: str = "price",
    attributes: Any = None,
    change: Mapping[str, Any] | None = None,
    target: Any = None,
    people: Any = None,
    level: float = 0.95,
) -> WillingnessToPay:
    """Estimate the price increase that restores an option's share after an attribute change.

    For a linear logit, this is minus the ratio of the attribute's coefficient to that of price.
    With context effects or tastes, it depends on the choice set.

    Args:
        fit: A fit of any choice model.
        options: The choice set, in any form that `what_if` takes.
        price: The name of the price column. The part-worths of `C(price)` are interpolated.
        attributes: The attributes to value; by default, all. A numeric attribute is valued per
            unit at the margin, a binary one from 0 to 1, and a level against the reference level.
        change: One change to value instead, as in `{"storage": 500, "support": "phone"}`.
        target: The option that changes. By default, each option in turn, and their mean share is
            restored.
        people: Person ids, a segment, a filter or a table of traits, as for `what_if`.
        level: The probability that each interval covers.

    Returns:
        The willingness to pay for each change, with its draws.

    Raises:
        ModelError: If `price` is not numeric, a label or attribute is invalid, both `attributes`
            and `change` are given, or the tasks span several groups.
        NotIdentifiedError: If price or a named attribute is collinear with other terms in the
            training tasks. By default, other collinear attributes are omitted, with a note.
        ChoiceDataError: If `options` or `people` lacks a column or has an unknown level.
    """
    market = Market.from_fit(fit, options, people, price)
    market.require_numeric(price, "price=")
    changes = _resolve_changes(market, price, attributes, change)
    market, is_focal = market.mark_focal_rows(target, len(changes) * (len(_SHIFTS) + 1))
    low, high = market.training.get_range(price, market.group)
    shifts = _build_price_shifts(market, price, is_focal, low, high)
    prices = market.get_numbers(price) + np.quantile(shifts, [[0.45], [0.55]]) * is_focal
    Scenarios(market, columns={price: prices}).require_identified_change(price)
    omitted = [
        item.name
        for item in changes
        if not _build_scenarios(market, is_focal, item, price, np.zeros(1)).is_change_identified
    ]
    notes = format_collinearity_notes(omitted)
    if not (changes := [x for x in changes if x.name not in omitted]) or (
        omitted and attributes is not None
    ):
        raise NotIdentifiedError(*notes)

    max_draws = fit.affordable_draws(len(changes) * len(shifts) * len(is_focal) * market.row_cost)
    rows, draws, reasons = [], [], dict[str, None]()
    for item in changes:
        scenarios, step = _build_scenarios(market, is_focal, item, price, shifts), item.step or 1.0
        gains = _evaluate_gains(scenarios, is_focal, max_draws)
        # A polynomial would overshoot at the kinks of an interpolated price.
        roots = find_nearest_roots(shifts, gains, 2 if market.interpolated else 6)
        flags = _build_scenarios(market, is_focal, item, price, np.nan_to_num(roots[:1])).flags
        reasons |= dict.fromkeys(flags.get_reasons())
        # Without a root, the value exceeds every shift, and has the sign of the gain at shift 0.
        unbounded = _FINITE_INFINITY * np.sign(gains[:, shifts == 0].ravel())
        values = np.where(np.isnan(roots), unbounded, roots / step)
        lower, upper = _restore_infinities(compute_interval(values[1:], level))
        values = _restore_infinities(values)
        row = {"estimate": values[0], "lower": lower, "upper": upper}
        row |= _compute_diagnostics(shifts, gains[1:], values[1:] * step, high - low)
        rows.append(row | {"unfamiliar": flags.is_extrapolated.any()})
        draws.append(values[1:])
    names = pd.Index([item.name for item in changes], name="change")
    notes += format_interpolation_notes(market) + market.notes + get_identification_warnings(fit)
    if per_unit := [item.name for item in changes if item.step]:
        notes = (f"For one more unit: {format_truncated_list(per_unit, 20)}.", *notes)
    subject = "an option" if target is None else target
    question = f"The rise in {price} that leaves the share of {subject} unchanged"
    table, samples = pd.DataFrame(rows, names), pd.DataFrame(np.column_stack(draws), columns=names)
    return WillingnessToPay(question, table, level, tuple(reasons), notes, draws=samples)


def _resolve_changes(
    market: Market, price: str, attributes: Any, change: Mapping[str, Any] | None
) -> list[_AttributeChange]:
    training, group = market.training, market.group
    if change is not None and (attributes is not None or not isinstance(change, Mapping)):
        raise ModelError('Give either attributes=, or one change= such as {"storage": 500}.')
    names = change or convert_to_list(attributes) or [x for x in training.attributes if x != price]
    if price in names or not names:
        raise ModelError(f"Name an attribute other than {price}, which is the unit of the result.")
    if change:
        parts = (x if callable(value) else f"{x} = {value}" for x, value in change.items())
        return [_AttributeChange(", ".join(parts), {}, change)]
    changes = []
    for name in names:
        training.require_attribute(name, "attributes=")
        first, *others = levels = training.get_levels(name, group)
        if name in training.factors:
            changes += [_AttributeChange(f"{name}[{x}]", {name: first}, {name: x}) for x in others]
        elif levels == [0, 1]:
            changes.append(_AttributeChange(name, {name: 0}, {name: 1}))
        else:
            step = _RELATIVE_STEP * (float(levels[-1] - first) or 1.0)
            changes.append(_AttributeChange(name, {}, {name: lambda x, step=step: x + step}, step))
    return changes


def _build_price_shifts(
    market: Market, price: str, is_focal: Bools, low: float, high: float
) -> Floats:
    """Build an increasing grid of price shifts within the domain of the formula."""
    increases, prices = _SHIFTS * (high - low or 1.0), market.get_numbers(price)
    state, min_price, decreases = market.training.state, prices[is_focal].min(), -increases

    def is_in_domain(shift: float) -> bool:
        data = Scenarios(market, columns={price: (prices + shift * is_focal)[None]}).data
        try:
            for encoder in filter(None, (state.attributes, state.similarity)):
                encoder.compute_columns(data)
        except FormulaError:
            return False
        return True

    if not is_in_domain(increases[-1]):  # A spline is defined only on the training range.
        steps = np.linspace(0, 1 - 1e-9, len(increases))
        decreases, increases = steps * (low - min_price), steps * (high - prices[is_focal].max())
    elif not is_in_domain(decreases[-1]):  # A logarithm is defined only above zero.
        decreases = min_price * np.expm1(-np.minimum(increases / max(min_price, 1e-300), 12))
    shifts = np.unique(np.concatenate([decreases, [0], increases]))
    if market.interpolated:
        levels = np.array(market.training.get_levels(price, market.group), dtype=float)
        kinks = np.unique(np.subtract.outer(levels, np.unique(prices[is_focal])))
        uniform = np.linspace(-1, 1, _UNIFORM_SHIFT_COUNT) * (high - low)
        shifts = np.concatenate([shifts, uniform, kinks if len(kinks) <= _MAX_KINK_COUNT else []])
        shifts = shifts[np.unique((shifts / (high - low)).round(9), return_index=True)[1]]
    if len(shifts) < len(increases):
        raise ModelError(f"The formula allows no change in {price}. Pass options= and target=.")
    return shifts


def _build_scenarios(
    market: Market, is_focal: Bools, change: _AttributeChange, price: str, shifts: Floats
) -> Scenarios:
    """Build one scenario before the change, and one after it for each price shift."""
    columns = {price: market.get_numbers(price) + np.append(0, shifts)[:, None] * is_focal}
    for name, value in change.after.items():
        after = market.replace_values(name, value, is_focal, "change")
        before = market.get_values(name)
        if name in change.before:
            before = market.replace_values(name, change.before[name], is_focal, "change")
        columns[name] = np.array([before, *[after] * len(shifts)])
    return Scenarios(market, columns=columns)


def _evaluate_gains(scenarios: Scenarios, is_focal: Bools, max_draws: int) -> Floats:
    """Compute the change in the focal share's log odds, which is linear in price for a logit.

    Returns:
        The estimate, followed by the draws. Shape: (1 + draw, shift).
    """
    rows = np.flatnonzero(is_focal[scenarios.source_rows]).reshape(scenarios.count, -1)

    def compute_gains(draw: Draw) -> Floats:
        shares = scenarios.predictor.compute_probabilities(draw)[rows] @ scenarios.market.weights
        log_odds = logit(shares.clip(1e-300, 1 - 1e-15))
        return log_odds[1:] - log_odds[0]

    return np.vstack(scenarios.evaluate_draws(compute_gains, max_draws))


def _compute_diagnostics(
    shifts: Floats, gains: Floats, roots: Floats, price_range: float
) -> dict[str, float]:
    """Compute `demand_rises`, and `not_unique` from the roots within max(|root|, price_range)."""
    left, right, roots = shifts[:-1], shifts[1:], roots[:, None]
    radius = np.maximum(np.abs(roots), price_range)
    root_counts = (find_sign_changes(gains) & (right > -radius) & (left < radius)).sum(axis=1)
    is_between = (right >= np.minimum(roots, 0)) & (left <= np.maximum(roots, 0))
    is_between &= np.isfinite(roots) | ((right > -price_range) & (left < price_range))
    is_rising = ((np.diff(gains) > 1e-12) & is_between).any(axis=1)
    return {"demand_rises": is_rising.mean(), "not_unique": (root_counts != 1).mean()}


def _restore_infinities(values: Floats) -> Floats:
    return np.where(np.abs(values) > 1e100, np.copysign(np.inf, values), values)
