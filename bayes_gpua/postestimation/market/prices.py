"""Price response: demand and revenue curves, and elasticities."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from bayes_gpua.arrays import Floats
from bayes_gpua.errors import ModelError, format_truncated_list
from bayes_gpua.io.tables import parse_numbers, require_columns
from bayes_gpua.kernels.finite_differences import FINITE_DIFFERENCE_STEP
from bayes_gpua.postestimation.answer import Answer, build_interval_columns, format_estimate
from bayes_gpua.postestimation.market.price_calibration import calibrate_earnings
from bayes_gpua.postestimation.market.revenue import RevenueModel, RevenueScenarios, get_measure
from bayes_gpua.postestimation.selection import correct_for_selection
from bayes_gpua.postestimation.simulator.market import Market, convert_to_list
from bayes_gpua.postestimation.simulator.scenarios import Scenarios, require_row_limit
from bayes_gpua.results.estimate import Estimate, require_level
from bayes_gpua.results.fit import Fit
from bayes_gpua.results.protocols import Draw

_PRICE_COUNT = 41
_SHARES_ONLY_NOTE = 'Shares only: revenue needs "none" in the training data, or outside_share=.'


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class PriceCurve(Answer):
    """A demand curve, and the profit or revenue curve where it is defined.

    Attributes:
        table: One row per price: the target's `share` and your `profit` or `revenue` per
            visitor, each with `_lower` and `_upper`, and `unfamiliar`, which flags extrapolation.
        target: The option whose price varies.
        measure: "profit" with margins, "revenue" without, or None for a curve of shares only.
        best_price: The eligible price with the highest `measure`, or None if there is none.
        best_price_interval: The interval of the best price, which allows for error in the shape
            of the model's price response.
        best_value: The profit or revenue at `best_price`, corrected for selection.
        demand_rises: The fraction of draws in which the share increases with price anywhere.
        question: A description of the estimated quantity.
        level: The probability that each interval covers.
        unfamiliar: The ways in which the scenarios extrapolate from the training data, if any.
        notes: Assumptions and approximations.
    """

    target: Any
    measure: str | None
    best_price: float | None
    best_price_interval: tuple[float, float] | None
    best_value: Estimate | None
    demand_rises: float

    def _format_findings(self) -> list[str]:
        lines = [f"Demand rises with price somewhere in {self.demand_rises:.0%} of draws."]
        if self.best_price_interval is None or self.best_value is None:
            return lines
        is_endpoint = self.best_price in self.table.index[[0, -1]]
        caveat = ", which is the end of the curve: the maximum may lie beyond" * is_endpoint
        lower, upper = self.best_price_interval
        best = f"{self.best_price:.4g} ({lower:.4g} to {upper:.4g})"
        finding = f"{str(self.measure).capitalize()} is highest at {best}{caveat}."
        return [finding, f"There it is {format_estimate(self.best_value)}.", *lines]

    def _build_display_table(self) -> pd.DataFrame:
        return self.table.iloc[:: 1 + (len(self.table) - 1) // 12].rename(index="{:.6g}".format)


class Elasticities(Answer):
    """Own and cross elasticities: the percent change in a share for a 1% increase in an attribute.

    Attributes:
        table: Columns `estimate, lower, upper, probability_positive`, indexed by `share_of` and
            `change_in`. For an option's own price, `probability_positive` is the fraction of
            draws in which demand increases with price.
        question: A description of the estimated quantity.
        level: The probability that each interval covers.
        unfamiliar: The ways in which the scenarios extrapolate from the training data, if any.
        notes: Assumptions and approximations.
    """

    @property
    def matrix(self) -> pd.DataFrame:
        """The estimates, with one row per share and one column per option that changes."""
        rows, columns = map(self.table.index.unique, (0, 1))
        return pd.DataFrame(self.table["estimate"].to_numpy().reshape(len(rows), -1), rows, columns)


def price_curve(
    fit: Fit,
    options: Any = None,
    *,
    target: Any,
    price: str = "price",
    prices: Sequence[float] | None = None,
    margin: Any = None,
    rivals: Any = None,
    outside_share: float | None = None,
    extrapolate: bool = False,
    people: Any = None,
    level: float = 0.95,
) -> PriceCurve:
    """Estimate the target's share and your profit or revenue as the target's price varies.

    Args:
        fit: A fit of any choice model.
        options: The current assortment, in any form that `what_if` takes.
        target: The label of the option whose price varies.
        price: The name of the price column. The part-worths of `C(price)` are interpolated.
        prices: The prices to evaluate. By default, 41 across the training range.
        margin: The current earnings per sale, as for `revenue`. By default, the price. The
            target's margin changes by the same amount as its price.
        rivals: Other sellers' options, which earn nothing. By default, all but the target and
            those with their own number in `margin`. With `[]`, every option is yours.
        outside_share: For a fit without an outside option, the assumed share who currently buy
            nothing. With neither, the curve has shares only.
        extrapolate: Whether the best price may be outside the support of the training data.
        people: Person ids, a segment, a filter or a table of traits, as for `what_if`.
        level: The probability that each interval covers.

    Returns:
        The share and earnings at each price, and the best price.

    Raises:
        ModelError: If a label, column, margin or `outside_share` is invalid, there are fewer than
            two prices, or the tasks span several groups.
        NotIdentifiedError: If `margin` is given without an outside option or `outside_share`,
            or price is collinear with other terms in the training tasks.
        ChoiceDataError: If `options` or `people` lacks a column or has an unknown level.
    """
    market = Market.from_fit(fit, options, people, price).select_tasks_offering([target])
    grid = _build_price_grid(market, price, prices)
    has_revenue = market.training.state.has_outside or margin is not None
    has_revenue |= outside_share is not None
    margin = price if margin is None else margin
    measure = get_measure(market, margin) if has_revenue else None
    rivals = _find_rivals(market, target, margin) if rivals is None else rivals
    model = RevenueModel.from_market(market, margin, rivals, outside_share if has_revenue else 0)
    model = model.subsample_tasks(len(grid), has_new_rows=True)
    market, index = model.market, market.get_option_index(target)
    is_target, current = market.build_row_mask(target), market.get_numbers(price)
    margin_changes = (grid[:, None] - current) * is_target * model.is_owned[index]
    columns = {
        price: np.where(is_target, grid[:, None], current),
        model.margin_column: market.get_numbers(model.margin_column) + margin_changes,
    }
    scenarios = RevenueScenarios(model, None, columns)
    scenarios.require_identified_change(price)

    def compute_outcomes(draw: Draw) -> Floats:
        probabilities = scenarios.predict_purchases(draw)
        share = scenarios.compute_shares(probabilities)[:, index]
        return np.array([share, scenarios.compute_revenue(probabilities)])

    (share, revenue), draws = scenarios.evaluate_draws(compute_outcomes)
    is_extrapolated, best_price, best_value, interval = (
        scenarios.flags.is_extrapolated,
        None,
        None,
        None,
    )
    table = build_interval_columns("share", share, draws[:, 0], level)
    notes: tuple[str, ...] = (_SHARES_ONLY_NOTE,)
    if measure is not None:
        owned = format_truncated_list(market.labels[model.is_owned], 20)
        notes = model.format_assumptions("the current assortment")
        notes += (f"The {measure} counts the sales of {owned}.",)
        table |= build_interval_columns(measure, revenue, draws[:, 1], level)
        if (is_eligible := extrapolate | ~is_extrapolated).any():
            best = np.where(is_eligible, revenue, -np.inf).argmax()
            selected = Estimate.of(revenue[best], draws[:, 1, best], level)
            best_value, correction_notes = correct_for_selection(
                selected, revenue[is_eligible], draws[:, 1, is_eligible]
            )
            curves = [revenue[None], draws[:, 1]]
            if market.training.data.counts is not None:
                curves.append(calibrate_earnings(scenarios, price))
            optima = [grid[np.where(is_eligible, x, -np.inf).argmax(axis=1)] for x in curves]
            interval, interval_notes = _compute_price_interval(grid, optima, level)
            best_price, notes = float(grid[best]), notes + correction_notes + interval_notes
        if not is_eligible.all():
            notes += ("Prices unlike the training data cannot be the best: see extrapolate=.",)
    subject = f"Share of {target}" + (f" and {measure} per visitor" if measure else "")
    return PriceCurve(
        question=f"{subject}, by its {price}",
        table=pd.DataFrame(table | {"unfamiliar": is_extrapolated}, pd.Index(grid, name=price)),
        level=level,
        unfamiliar=scenarios.flags.get_reasons(),
        notes=notes + format_interpolation_notes(market) + market.notes,
        target=target,
        measure=measure,
        best_price=best_price,
        best_price_interval=interval,
        best_value=best_value,
        demand_rises=float((np.diff(draws[:, 0]) > 1e-12).any(axis=1).mean()),
    )


def _find_rivals(market: Market, target: Any, margin: Any) -> list[Any]:
    """Find the options that are not known to be the seller's: those without their own margin."""
    is_owned = market.build_label_mask([target])
    if isinstance(margin, Mapping | pd.Series):
        is_owned |= market.build_label_mask(list(margin.keys()))
    elif isinstance(margin, str) and get_measure(market, margin) == "profit":
        has_margin = np.isfinite(parse_numbers(require_columns(market.frame, [margin])[margin]))
        is_owned |= np.bincount(market.option_of_row, has_margin, len(is_owned)) > 0
    return list(market.labels[~is_owned])


def _compute_price_interval(
    grid: Floats, optima: list[Floats], level: float
) -> tuple[tuple[float, float], tuple[str, ...]]:
    """Span the intervals of the best prices: the estimate's, the posterior's and the calibrated."""
    require_level(level)
    quantiles = [(1 - level) / 2, (1 + level) / 2]
    bounds = np.array([np.quantile(x, quantiles, method="nearest") for x in optima])
    # The optimum can lie on either side of a grid point, up to half of the step.
    edges = np.concatenate([grid[:1], (grid[1:] + grid[:-1]) / 2, grid[-1:]])
    lower, upper = (
        edges[grid.searchsorted(bounds.min())],
        edges[grid.searchsorted(bounds.max()) + 1],
    )
    note = (
        f"The training choices put the best price at {bounds[-1, 0]:.4g} to {bounds[-1, 1]:.4g} if "
        "the price response may depart from the model's. Refit with a lognormal price coefficient, "
        "or with price as levels."
    )
    is_consistent = bounds[-1, 0] <= optima[0][0] <= bounds[-1, 1]
    return (float(lower), float(upper)), () if is_consistent else (note,)


def elasticities(
    fit: Fit, options: Any = None, *, price: str = "price", people: Any = None, level: float = 0.95
) -> Elasticities:
    """Estimate the percent change in each option's share for a 1% increase in each option's price.

    Args:
        fit: A fit of any choice model.
        options: The choice set, in any form that `what_if` takes. With several tasks or persons,
            the results are the elasticities of the aggregate shares.
        price: The attribute that increases, which can be any numeric one.
        people: Person ids, a segment, a filter or a table of traits, as for `what_if`.
        level: The probability that each interval covers.

    Returns:
        The own and cross elasticities. `matrix` has them as a matrix.

    Raises:
        ModelError: If `price` is not a numeric attribute, or there are too many options.
        NotIdentifiedError: If `price` is collinear with other terms in the training tasks.
        ChoiceDataError: If `options` or `people` lacks a column or has an unknown level.

    Example:
        >>> import bayes_gpua as bg
        >>> fit = bg.Logit("cpu").fit(bg.datasets.pc(), method="map", seed=1)
        >>> bg.elasticities(fit, ["A", "B", "C"], price="cpu").matrix.shape
        (3, 3)
    """
    market = Market.from_fit(fit, options, people, price)
    market.require_numeric(price, "price=")
    market = market.subsample_tasks(2 * len(market.labels))
    changed = np.unique(market.option_of_row[~market.is_outside])
    choosable = np.unique(market.option_of_row[market.is_choosable | market.is_outside])
    require_row_limit(2 * len(changed) * len(market.frame))
    # Both sides of a central difference in log price are scenarios, built once for all draws.
    steps = FINITE_DIFFERENCE_STEP * (market.option_of_row == changed[:, None])
    prices = market.get_numbers(price) * np.exp(np.vstack([steps, -steps]))
    scenarios = Scenarios(market, columns={price: prices})
    scenarios.require_identified_change(price)

    def compute_elasticities(draw: Draw) -> Floats:
        upper, lower = np.split(np.log(scenarios.predict_shares(draw)[:, choosable] + 1e-300), 2)
        return ((upper - lower).T.ravel() / (2 * FINITE_DIFFERENCE_STEP)).round(9) + 0.0

    estimates, draws = scenarios.evaluate_draws(compute_elasticities)
    table = build_interval_columns("estimate", estimates, draws, level)
    table["probability_positive"] = (draws > 0).mean(axis=0)
    labels = [market.labels[choosable], market.labels[changed]]
    index = pd.MultiIndex.from_product(labels, names=["share_of", "change_in"])
    question = f"Percent change in share for a 1% rise in {price}"
    reasons, notes = Scenarios(market).flags.get_reasons(), get_identification_warnings(fit)
    notes = format_interpolation_notes(market) + market.notes + notes
    return Elasticities(question, pd.DataFrame(table, index), level, reasons, notes)


def format_interpolation_notes(market: Market) -> tuple[str, ...]:
    note = f"The part-worths of {market.interpolated} are interpolated linearly between its levels."
    return (note,) if market.interpolated else ()


def get_identification_warnings(fit: Fit) -> tuple[str, ...]:
    """Return the fit's notes that make the effect of a single attribute unreliable."""
    kinds = ("collinear", "separation", "no_data")
    return tuple(f"Warning: {x.text}" for x in fit.notes if x.kind in kinds)


def _build_price_grid(market: Market, price: str, prices: Sequence[float] | None) -> Floats:
    training, group = market.training, market.group
    training.require_attribute(price, "price=")
    if prices is None and market.is_numeric(price):
        grid = np.linspace(*training.get_range(price, group), _PRICE_COUNT)
        levels = np.array(training.get_levels(price, group) if market.interpolated else [], float)
        # The optimum is often at a kink, so the levels replace the grid points that equal them.
        return np.union1d(grid[~np.isclose(grid[:, None], levels).any(axis=1)], levels)
    values = training.get_levels(price, group) if prices is None else convert_to_list(prices)
    grid = np.unique(parse_numbers(pd.Series(values)))
    if len(grid) < 2 or not np.isfinite(grid).all():
        raise ModelError(f"A curve needs two or more numbers for {price}. Pass them as prices=.")
    return grid
