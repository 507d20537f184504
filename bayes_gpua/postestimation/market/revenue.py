"""Expected revenue per visitor, including visitors who buy nothing."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from numbers import Real
from typing import Any, Self

import numpy as np
import pandas as pd

from bayes_gpua.arrays import Bools, Floats
from bayes_gpua.errors import ModelError, NotIdentifiedError, format_truncated_list
from bayes_gpua.io.tables import make_unique_name, parse_numbers, require_columns
from bayes_gpua.postestimation.answer import Answer, build_interval_columns, remove_rounding_error
from bayes_gpua.postestimation.simulator.market import Market, get_single_group, read_options
from bayes_gpua.postestimation.simulator.scenarios import Columns, ScenarioPredictor, Scenarios
from bayes_gpua.postestimation.simulator.training_summary import TrainingSummary
from bayes_gpua.results.fit import Fit
from bayes_gpua.results.protocols import Draw

_MAX_OPPONENT_COUNT = 4


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Revenue(Answer):
    """The expected profit or revenue per visitor of each assortment.

    Attributes:
        table: One row per assortment. `estimate, lower, upper` are its revenue. `difference`, with
            its own interval, subtracts the first row's. `probability_best` is the probability
            that it earns most, `share` is the share of visitors who buy one of your options, and
            `unfamiliar` flags extrapolation.
        measure: "revenue" if `margin` is the price, and otherwise "profit".
        question: A description of the estimated quantity.
        level: The probability that each interval covers.
        unfamiliar: The ways in which the scenarios extrapolate from the training data, if any.
        notes: Assumptions and approximations.
    """

    measure: str

    def _build_display_table(self) -> pd.DataFrame:
        return self.table if self.unfamiliar else self.table.drop(columns="unfamiliar")


def revenue(
    fit: Fit,
    options: Any,
    *,
    margin: Any,
    line_ups: Mapping[Any, Sequence[Any]] | Sequence[Sequence[Any]] | None = None,
    rivals: Any = None,
    outside_share: float | None = None,
    people: Any = None,
    level: float = 0.95,
) -> Revenue:
    """Estimate each assortment's profit per visitor, and the probability that it earns most.

    Args:
        fit: A fit of any choice model.
        options: The options, in any form that `what_if` takes. Without `line_ups`, each task is
            one assortment.
        margin: The earnings per sale: a column name, `{label: number}`, or one number for all.
        line_ups: The assortments, as lists of labels from `options`, in a list or by name.
        rivals: Other sellers' options. They earn nothing, and are added to each of `line_ups`.
        outside_share: For a fit without an outside option, the assumed share of visitors who buy
            nothing from the first assortment.
        people: Person ids, a segment, a filter or a table of traits, as for `what_if`.
        level: The probability that each interval covers.

    Returns:
        A table with one row per assortment.

    Raises:
        ModelError: If a label, margin or `outside_share` is invalid, or the tasks to compare
            differ in their group or person traits.
        NotIdentifiedError: If the fit has no outside option and `outside_share` is None.
        ChoiceDataError: If `options` or `people` lacks a column or has an unknown level.
    """
    if line_ups is None:
        names, scenarios = _convert_tasks(fit, options, margin, rivals, outside_share, people)
    else:
        lists = list(line_ups.values() if isinstance(line_ups, Mapping) else line_ups)
        if not lists or not all(map(pd.api.types.is_list_like, lists)):
            raise ModelError('line_ups holds lists of labels, as in [["basic"], ["basic", "pro"]].')
        names = list(line_ups if isinstance(line_ups, Mapping) else map(format_assortment, lists))
        market = Market.from_fit(fit, options, people)
        model = RevenueModel.from_market(market, margin, rivals, outside_share)
        offered = np.array([market.build_label_mask(x) | ~model.is_owned for x in lists])
        model = replace(model, reference=offered[0] * 1.0).subsample_tasks(len(lists))
        scenarios = RevenueScenarios(model, offered)
    table = build_revenue_table(scenarios, names, None, level)[0]
    notes = scenarios.model.format_assumptions("the first assortment") + scenarios.market.notes
    measure, reasons = get_measure(scenarios.market, margin), scenarios.flags.get_reasons()
    question = f"{measure.capitalize()} per visitor"
    return Revenue(question, table, level, reasons, notes, measure=measure)


def get_measure(market: Market, margin: Any) -> str:
    """Return "revenue" if the margin is a price, which is an attribute, and otherwise "profit"."""
    is_price = isinstance(margin, str) and margin in ("price", *market.training.attributes)
    return "revenue" if is_price else "profit"


def build_revenue_table(
    scenarios: RevenueScenarios, names: Sequence[Any], max_draws: int | None, level: float
) -> tuple[pd.DataFrame, Floats]:
    """Return the table of a `Revenue`, and the revenue draws of shape (draw, scenario)."""

    def compute_outcomes(draw: Draw) -> Floats:
        probabilities = scenarios.predict_purchases(draw)
        owned_share = scenarios.compute_shares(probabilities) @ scenarios.model.is_owned
        return np.array([scenarios.compute_revenue(probabilities), owned_share])

    (estimates, share), outcome_draws = scenarios.evaluate_draws(compute_outcomes, max_draws)
    draws = outcome_draws[:, 0]
    differences = [remove_rounding_error(x - x[..., :1]) for x in (estimates, draws)]
    table = {
        **build_interval_columns("estimate", estimates, draws, level),
        **build_interval_columns("difference", differences[0], differences[1], level),
        "probability_best": compute_probability_best(draws),
        "share": share,
        "unfamiliar": scenarios.flags.is_extrapolated,
    }
    return pd.DataFrame(table, pd.Index(names, name="line_up")), draws


def compute_probability_best(draws: Floats) -> Floats:
    """Compute the fraction of draws in which each column is largest. Ties are split equally."""
    is_best = np.isclose(draws, draws.max(axis=1, keepdims=True), rtol=1e-10, atol=0)
    return (1 / is_best.sum(axis=1)) @ is_best / len(draws)


def format_assortment(labels: Sequence[Any]) -> str:
    return " + ".join(map(str, labels))


def _convert_tasks(
    fit: Fit, options: Any, margin: Any, rivals: Any, outside_share: float | None, people: Any
) -> tuple[list[Any], RevenueScenarios]:
    """Express each task as a scenario of one market, which has the first row of every label."""
    training, data = TrainingSummary.from_fit(fit), read_options(fit, options)
    roles, is_inside = training.data.roles, ~data.is_outside
    frame, labels = data.frame[is_inside], data.options[data.option_of_row[is_inside]]
    if roles.group in frame.columns:
        get_single_group(frame[roles.group])
    if varying := [x for x in training.traits if x in frame.columns and frame[x].nunique() > 1]:
        raise ModelError(
            f"The tasks differ in {varying[0]}, so they are not assortments for the same people. "
            "Drop that column, or pass line_ups= to average over the tasks."
        )
    is_first, is_phantom = ~labels.duplicated(), data.is_phantom[is_inside]
    first_rows = frame[is_first].assign(**{roles.option: labels[is_first], roles.task: 0})
    market = Market.from_fit(fit, first_rows.drop(columns=[roles.person], errors="ignore"), people)
    indices, tasks = market.labels.get_indexer(labels), data.task_of_row[is_inside]
    row_indices = np.zeros((data.n_tasks, len(market.labels)), dtype=np.int64)
    row_indices[:, indices[is_first]] = np.flatnonzero(is_first)
    row_indices[tasks, indices] = np.arange(len(frame))
    offered = np.zeros(row_indices.shape, dtype=bool)
    offered[tasks, indices] = True
    offered[:, market.option_of_row[market.is_outside]] = True

    phantoms = is_phantom[row_indices[0, market.option_of_row]] & ~market.is_outside
    market = replace(market, frame=market.frame.assign(**{market.phantom_column: phantoms}))
    model = RevenueModel.from_market(market, margin, rivals, outside_share)
    model = replace(model, reference=1.0 * offered[0])
    model = model.subsample_tasks(data.n_tasks, has_new_rows=True)
    market, is_earning = model.market, model.is_owned[indices] & ~is_phantom
    values = {name: frame[name].to_numpy() for name in training.attributes}
    values[model.margin_column] = _read_margins(frame, labels, is_earning, margin)
    values[market.phantom_column] = is_phantom
    rows = row_indices[:, market.option_of_row]
    columns = {
        name: np.where(market.is_outside, market.frame[name].to_numpy(), column[rows])
        for name, column in values.items()
    }
    names = [format_assortment(labels)] if data.n_tasks == 1 else list(data.tasks)
    return names, RevenueScenarios(model, offered, columns)


@dataclass(frozen=True, eq=False)
class RevenueModel:
    """A market with a margin on each row.

    Attributes:
        is_owned: Which options earn their margin, unlike rivals'. Shape: (label,).
        outside_share: The assumed share who buy nothing, if training had no outside option.
        reference: Each option's weight in the assortment that `outside_share` refers to.
    """

    market: Market
    margin_column: str
    is_owned: Bools
    outside_share: float | None
    reference: Floats

    @classmethod
    def from_market(cls, market: Market, margin: Any, rivals: Any, outside_share: Any) -> Self:
        """Validate the user's arguments. The reference assortment has every option."""
        _validate_outside_share(market, outside_share)
        is_owned = ~market.build_label_mask(rivals)
        is_owned[market.option_of_row[market.is_outside]] = False
        if isinstance(margin, Mapping | pd.Series):
            market.build_label_mask(list(margin.keys()))  # Rejects unknown labels.
        is_earning = is_owned[market.option_of_row] & market.is_choosable
        labels = market.labels[market.option_of_row]
        margins = _read_margins(market.frame, labels, is_earning, margin)
        column = make_unique_name("margin", market.frame)
        market = replace(market, frame=market.frame.assign(**{column: margins}))
        return cls(market, column, is_owned, outside_share, np.ones(len(is_owned)))

    def subsample_tasks(self, copy_count: float, has_new_rows: bool = False, **limits: int) -> Self:
        if has_new_rows and self.outside_share:
            copy_count *= 1 + 2 * _MAX_OPPONENT_COUNT  # Each new row also enters binary choices.
        return replace(self, market=self.market.subsample_tasks(copy_count, **limits))

    def format_assumptions(self, reference_name: str) -> tuple[str, ...]:
        if self.outside_share is None:
            return ()
        if self.outside_share == 0:
            return ("Assumption, not from the data: every visitor buys, whatever is on offer.",)
        return (
            f"Assumption, not from the data: {100 * self.outside_share:g}% of visitors buy nothing "
            f"from {reference_name}. For others, the odds of buying scale with the options' total "
            "worth, as in a logit. The intervals take this as certain.",
        )


class RevenueScenarios(Scenarios):
    """Scenarios of a `RevenueModel`'s market."""

    def __init__(
        self, model: RevenueModel, offered: Bools | None, columns: Columns | None = None
    ) -> None:
        super().__init__(model.market, offered, columns)
        self.model, self._outside = model, None
        if share := model.outside_share:
            self._outside = CalibratedOutsideOption(self, share, model.reference, bool(columns))
        self._margins = self.row_weights * parse_numbers(self.data.frame[model.margin_column])

    def predict_purchases(self, draw: Draw) -> Floats:
        """Compute the probability that a visitor buys the option of each row."""
        return (self._outside or self.predictor).compute_probabilities(draw)

    def compute_revenue(self, probabilities: Floats) -> Floats:
        """Compute the revenue per visitor. Shape: (scenario,)."""
        starts = self.data.starts[: -1 : self.market.task_count]
        return np.add.reduceat(probabilities * self._margins, starts)

    def predict_revenue(self, draw: Draw) -> Floats:
        return self.compute_revenue(self.predict_purchases(draw))


class CalibratedOutsideOption:
    """An outside option with an assumed share, for a fit to forced choices.

    At each integration node, the odds of buying are proportional to the total worth on offer. An
    option's worth is the geometric mean of its odds in binary choices against a few fixed
    opponents, which any model can predict. For a logit, this equals an outside-option constant.

    Args:
        share: The probability of buying nothing from the reference assortment.
        reference: Each option's weight in that assortment. Shape: (label,).
        has_new_rows: Whether the scenarios change attributes as well as the options offered.
    """

    def __init__(
        self, scenarios: Scenarios, share: float, reference: Floats, has_new_rows: bool
    ) -> None:
        market, data = scenarios.market, scenarios.data
        self.scenarios, self.worth_of_row = scenarios, scenarios.source_rows
        self.reference = share / (1 - share) * reference[market.option_of_row] * market.is_choosable

        frame, source_rows = market.frame, np.arange(len(market.frame))
        if has_new_rows:
            self.worth_of_row = len(frame) + np.arange(data.n_rows)
            frame = pd.concat([frame, data.frame[frame.columns]])
            source_rows = np.append(source_rows, scenarios.source_rows)
        tasks, sizes = market.task_of_row[source_rows], np.diff(market.starts)
        self.opponent_count = min(_MAX_OPPONENT_COUNT, int(sizes.max()))
        offsets = np.arange(self.opponent_count)[:, None] * sizes[tasks] // self.opponent_count
        opponents = market.starts[tasks] + offsets
        focal = np.broadcast_to(np.arange(len(frame)), opponents.shape)

        # An option can face a variant of itself. The design merges equal pairs, so each pair
        # needs a canonical order.
        contents = frame[[*market.training.attributes, market.phantom_column]]
        keys = pd.util.hash_pandas_object(contents, index=False).to_numpy()
        is_swapped = (keys[focal] > keys[opponents]).ravel()
        rows = np.column_stack([focal.ravel(), opponents.ravel()])
        rows = np.where(is_swapped[:, None], rows[:, ::-1], rows).ravel()
        frame = frame.take(rows).assign(**{market.phantom_column: False})
        starts = np.arange(0, len(rows) + 1, 2)
        pairs = market.build_data(frame, market.option_of_row[source_rows[rows]], starts)
        self.signs = np.where(is_swapped, -1.0, 1.0)
        self.pair_predictor = ScenarioPredictor(market, pairs)

    def compute_probabilities(self, draw: Draw) -> Floats:
        market, data = self.scenarios.market, self.scenarios.data
        log_p = np.log(self.pair_predictor.compute_node_probabilities(draw)[1] + 1e-300)
        log_odds = (log_p[:, ::2] - log_p[:, 1::2]) * self.signs
        log_worth = log_odds.reshape(len(log_odds), self.opponent_count, -1).mean(axis=1)
        worth = np.exp(log_worth.clip(-300, 300))  # Shape: (node, row).
        reference_worth = worth[:, : len(self.reference)] * self.reference
        offered_worth = worth[:, self.worth_of_row] * ~data.is_phantom
        outside = np.add.reduceat(reference_worth, market.starts[:-1], axis=1)
        inside = np.add.reduceat(offered_worth, data.starts[:-1], axis=1)
        purchase_rate = inside / (inside + np.tile(outside, self.scenarios.count))
        weights, probabilities = self.scenarios.predictor.compute_node_probabilities(draw)
        return (weights * probabilities * purchase_rate[:, data.task_of_row]).sum(axis=0)


def _read_margins(frame: pd.DataFrame, labels: pd.Index, is_earning: Bools, margin: Any) -> Floats:
    """Read each row's margin from a column name, a mapping by label or one number."""
    if isinstance(margin, str):
        margins = parse_numbers(require_columns(frame, [margin])[margin])
    elif isinstance(margin, Real):
        margins = np.full(len(frame), float(margin))
    elif isinstance(margin, Mapping | pd.Series):
        margins = parse_numbers(pd.Series(labels.map(dict(margin.items()))))
    else:
        raise ModelError(
            'margin is a column such as "margin" or "price", a mapping from option to number, or '
            f"one number, not a {type(margin).__name__}."
        )
    if (is_missing := is_earning & ~np.isfinite(margins)).any():
        raise ModelError(
            f"margin has no number for {format_truncated_list(labels[is_missing].unique())}. Give "
            "one for each of your options, and list other sellers' in rivals=."
        )
    return np.where(is_earning, margins, 0)


def _validate_outside_share(market: Market, outside_share: float | None) -> None:
    if market.training.state.has_outside:
        if outside_share is not None:
            raise ModelError(
                'The training data had a "none" option, so the fit predicts who buys nothing. '
                "Leave out outside_share=."
            )
    elif outside_share is None:
        raise NotIdentifiedError(
            'The training data had no "none" option, so they do not identify the share who buy '
            "nothing, and the most expensive assortment would always earn most. Assume that share, "
            "as in outside_share=0.6, or fit to data read with outside=."
        )
    elif not (isinstance(outside_share, Real) and 0 <= outside_share < 1):
        raise ModelError(f"outside_share is a share such as 0.6, not {outside_share!r}.")
