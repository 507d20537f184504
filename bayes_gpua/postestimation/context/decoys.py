"""Map and optimize the position of a decoy in attribute space."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from bayes_gpua.arrays import Bools, Floats, Ints
from bayes_gpua.errors import ModelError
from bayes_gpua.models.validation import require_integer
from bayes_gpua.postestimation.answer import Answer, build_interval_columns, remove_rounding_error
from bayes_gpua.postestimation.context.context_effect import require_identified_context
from bayes_gpua.postestimation.context.low_rank import MapFunction, approximate_draws
from bayes_gpua.postestimation.selection import correct_for_selection
from bayes_gpua.postestimation.simulator.extrapolation import build_extrapolation_error
from bayes_gpua.postestimation.simulator.market import Market
from bayes_gpua.postestimation.simulator.scenarios import Scenarios, require_row_limit
from bayes_gpua.results.estimate import Estimate
from bayes_gpua.results.fit import Fit
from bayes_gpua.results.protocols import Draw

type Bounds = Mapping[str, tuple[float, float]]
_MAX_EXACT_COST = 100_000_000  # Utility evaluations over all draws.
_MIN_TASK_COUNT = 8
_SEARCH_POINT_COUNT = 1024
_SEARCH_DRAW_COUNT = 64
# The candidates and draws over which the correction for selection repeats the search.
_BOOTSTRAP_POINT_COUNT = 256
_BOOTSTRAP_DRAW_COUNT = 400
_SEARCH_RADII = (0.1, 0.03, 0.01, 0.003)  # Of each refinement, as a fraction of the bounds.


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Decoy(Answer):
    """One decoy and its effect.

    Attributes:
        table: Columns `estimate, lower, upper` for `effect`, `target_share` and `decoy_share`.
        attributes: The decoy's value of each varied attribute.
        effect: The change in the target's share, which is relative to the competitor if given.
            It is corrected for selection by the search, unlike the two shares in `table`.
        question: A description of the estimated quantity.
        level: The probability that each interval covers.
        unfamiliar: The ways in which the scenarios extrapolate from the training data, if any.
        notes: Assumptions and approximations.
    """

    attributes: dict[str, float]
    effect: Estimate

    @property
    def position(self) -> str:
        """The attributes as text, such as "price = 12, storage = 50"."""
        return ", ".join(f"{name} = {value:.4g}" for name, value in self.attributes.items())

    def _format_findings(self) -> list[str]:
        caveat = "" if self.effect.estimate > 0 else " No decoy here is expected to help."
        return [f"The best decoy has {self.position}. Its effect is {self.effect}.{caveat}"]


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class DecoyMap(Answer):
    """The effect of a decoy at each position of a grid.

    Attributes:
        table: Indexed by the two attributes. The columns are the effect's `estimate, lower,
            upper, probability_positive`; the absolute `target_share` and `decoy_share`;
            `unfamiliar`, which flags extrapolation; and `eligible`, which marks the positions
            that `best_decoy` would consider.
        best: The best eligible position, or None if there is none.
        options: The positions of the other options.
        measure: A description of the effect.
        unfamiliar_baseline: The ways in which the choice set without a decoy extrapolates from
            the training data. It is the baseline of every effect, so this concerns all positions.
        question: A description of the estimated quantity.
        level: The probability that each interval covers.
        unfamiliar: The ways in which the scenarios extrapolate from the training data, if any.
        notes: Assumptions and approximations.
    """

    best: Decoy | None
    options: pd.DataFrame
    measure: str
    unfamiliar_baseline: tuple[str, ...]

    def _format_findings(self) -> list[str]:
        flags = self.table["unfamiliar"]
        summary = f"Positions unlike the training data: {flags.sum():,} of {len(flags):,}."
        if self.best is None:
            return [summary, "No position qualifies as a decoy: see extrapolate= and max_share=."]
        return [summary, *self.best._format_findings()]

    def _build_display_table(self) -> pd.DataFrame:
        ranked = self.table.sort_values(["eligible", "estimate"], ascending=False).head()
        return ranked.drop(columns="unfamiliar").reset_index().set_axis(range(1, len(ranked) + 1))


def decoy_map(
    fit: Fit,
    options: Any = None,
    *,
    target: Any,
    competitor: Any = None,
    x: str | None = None,
    y: str | None = None,
    bounds: Bounds | None = None,
    points: int = 50,
    like: Any = None,
    phantom: bool = False,
    max_share: float | None = None,
    extrapolate: bool = False,
    people: Any = None,
    draws: int = 1000,
    exact: bool = False,
    level: float = 0.95,
) -> DecoyMap:
    """Estimate the effect of an added option on the target's share, over a grid of two attributes.

    Args:
        fit: A fit of any choice model.
        options: The choice set without the decoy, in any form that `what_if` takes. By default,
            the target and the competitor with their training attributes.
        target: The label of the option that the decoy should help.
        competitor: If given, the effect is on the population's target / (target + competitor).
            Otherwise it is on the target's share of all choices.
        x: The horizontal attribute. By default, the first of two in `bounds` or in the model.
        y: The vertical attribute. By default, the other one.
        bounds: Attribute ranges, as in `{"price": (10, 30)}`. By default, the training ranges.
        points: The number of grid points on each axis.
        like: The option whose other attributes the decoy copies. By default, the target.
        phantom: Whether the decoy is shown but cannot be chosen.
        max_share: The largest eligible share of the decoy. By default, the target's share.
        extrapolate: Whether positions outside the support of the training data are eligible.
        people: Person ids, a segment, a filter or a table of traits, as for `what_if`.
        draws: The maximum number of draws.
        exact: Whether to evaluate every position under every draw. Otherwise an expensive map, as
            with random tastes, uses a low-rank approximation.
        level: The probability that each interval covers.

    Returns:
        The effect at each position, and the best eligible position.

    Raises:
        ModelError: If a label, attribute or bound is invalid, or the grid is too large.
        NotIdentifiedError: If the training data cannot identify a context effect.
        ChoiceDataError: If `options` or `people` lacks a column or has an unknown level.
    """
    require_integer("points", points, 2)
    require_integer("draws", draws, 2)
    require_row_limit(points**2)
    setup = _DecoyMarket(fit, options, people, target, competitor, like, phantom, max_share)
    bounds = _validate_bounds(bounds)
    names = _resolve_axes(x, y, bounds, setup.numeric_attributes)
    axes = [np.linspace(low, high, points) for low, high in setup.resolve_bounds(names, bounds)]
    grid = pd.MultiIndex.from_product(axes, names=names)
    market = setup.market.subsample_tasks(len(grid), min_tasks=_MIN_TASK_COUNT)
    scenarios = _DecoyScenarios(setup, market, grid.to_frame(index=False))

    def restrict_map(indices: Ints) -> MapFunction:
        return _DecoyScenarios(setup, market, scenarios.positions.take(indices)).compute_outcomes

    draws, result, compute_map = min(draws, fit.n_draws), None, scenarios.compute_outcomes
    if not exact and scenarios.cost * draws > _MAX_EXACT_COST:
        result = approximate_draws(fit, compute_map, restrict_map, draws)
    estimates, samples, *notes = result or scenarios.evaluate_draws(compute_map, draws)
    effect, effect_draws = map(remove_rounding_error, (estimates[0], samples[:, 0]))
    is_extrapolated = scenarios.flags.is_extrapolated[1:]
    table = build_interval_columns("estimate", effect, effect_draws, level) | {
        "probability_positive": (effect_draws > 0).mean(axis=0),
        "target_share": estimates[1],
        "decoy_share": estimates[2],
        "unfamiliar": is_extrapolated,
        "eligible": setup.is_within_share_limit(estimates) & (extrapolate | ~is_extrapolated),
    }
    eligible, best = np.flatnonzero(table["eligible"]), None
    if len(eligible):
        index = int(eligible[effect[eligible].argmax()])
        candidates = effect[eligible], effect_draws[:, eligible]
        best = _build_decoy(scenarios, index, estimates, samples, candidates, level)
    return DecoyMap(
        question=f"{setup.effect_description} when a decoy is added, by its {' and '.join(names)}",
        table=pd.DataFrame(table, grid),
        level=level,
        unfamiliar=scenarios.flags.get_reasons(slice(1, None)) + scenarios.baseline_reasons,
        notes=(*notes, *market.notes),
        best=best,
        options=setup.compute_option_positions(names),
        measure=setup.effect_description,
        unfamiliar_baseline=scenarios.baseline_reasons,
    )


def best_decoy(
    fit: Fit,
    options: Any = None,
    *,
    target: Any,
    competitor: Any = None,
    bounds: Bounds | None = None,
    like: Any = None,
    phantom: bool = False,
    max_share: float | None = None,
    extrapolate: bool = False,
    people: Any = None,
    level: float = 0.95,
) -> Decoy:
    """Search for the added option that maximizes the target's share.

    The search evaluates a Sobol sequence and the training options, then refines the best points.

    Args:
        fit: A fit of any choice model.
        options: The choice set without the decoy, in any form that `what_if` takes. By default,
            the target and the competitor with their training attributes.
        target: The label of the option that the decoy should help.
        competitor: If given, the effect is on the population's target / (target + competitor),
            which is the `total` of `context_effect`. Otherwise it is on the share of all choices.
        bounds: The attributes to vary, as in `{"price": (10, 30)}`. By default, every numeric
            attribute over its training range.
        like: The option whose other attributes the decoy copies. By default, the target.
        phantom: Whether the decoy is shown but cannot be chosen.
        max_share: The largest allowed share of the decoy. By default, the target's share.
        extrapolate: Whether to consider positions outside the support of the training data.
        people: Person ids, a segment, a filter or a table of traits, as for `what_if`.
        level: The probability that each interval covers.

    Returns:
        The best decoy. Its effect is negative if no decoy helps.

    Raises:
        ModelError: If a label, attribute or bound is invalid, or every decoy exceeds `max_share`.
        NotIdentifiedError: If the training data cannot identify a context effect, or every
            position extrapolates and `extrapolate` is false.
        ChoiceDataError: If `options` or `people` lacks a column or has an unknown level.

    Example:
        >>> import bayes_gpua as bg
        >>> fit = bg.GPUA("cpu").fit(bg.datasets.pc(), method="map", seed=1)
        >>> decoy = bg.best_decoy(fit, target="C", competitor="B")
        >>> decoy.attributes["cpu"] > 350  # It is more extreme than C.
        True
    """
    from scipy.stats import qmc  # The import takes a second.

    setup = _DecoyMarket(fit, options, people, target, competitor, like, phantom, max_share)
    bounds = _validate_bounds(bounds)
    if not (names := list(bounds or setup.numeric_attributes)):
        raise ModelError("The model has no numeric attribute to vary. Try options with what_if.")
    low, high = setup.resolve_bounds(names, bounds).T
    sobol = qmc.Sobol(len(names), rng=0).random(_SEARCH_POINT_COUNT)
    # With collinear attributes, the training options may be the only points that are in support.
    observed = setup.get_training_positions(names)
    observed = observed[((observed >= low) & (observed <= high)).all(axis=1)]
    positions = np.vstack([low + sobol * (high - low), observed[:: 1 + len(observed) // 256]])
    market = setup.market.subsample_tasks(len(positions), min_tasks=_MIN_TASK_COUNT)
    for radius in (*_SEARCH_RADII, 0):
        scenarios = _DecoyScenarios(setup, market, pd.DataFrame(positions, columns=names))
        estimates = fit.average(scenarios.compute_outcomes, _SEARCH_DRAW_COUNT)
        if not (is_eligible := extrapolate | ~scenarios.flags.is_extrapolated[1:]).any():
            reasons = scenarios.flags.get_reasons(slice(1, None))
            raise build_extrapolation_error("decoy within these bounds", reasons)
        eligible = np.flatnonzero(is_eligible & setup.is_within_share_limit(estimates))
        if not len(eligible):
            raise ModelError(
                "Every candidate takes too much share to be a decoy. Widen bounds= towards worse "
                "options, or raise max_share=."
            )
        if radius == _SEARCH_RADII[0]:
            starts = positions[eligible[:_BOOTSTRAP_POINT_COUNT]]
        best = positions[eligible[np.argsort(-estimates[0, eligible], kind="stable")[:4]]]
        neighbours = best[:, None] + (2 * sobol[:64] - 1) * radius * (high - low)
        positions = np.vstack([best, *neighbours]).clip(low, high)
    scenarios = _DecoyScenarios(setup, market, pd.DataFrame([best[0], *starts], columns=names))
    effects = scenarios.evaluate_draws(
        lambda draw: scenarios.compute_outcomes(draw)[0], _BOOTSTRAP_DRAW_COUNT
    )
    market = setup.market.subsample_tasks(8)
    scenarios = _DecoyScenarios(setup, market, pd.DataFrame(best[:1], columns=names))
    estimates, draws = scenarios.evaluate_draws(scenarios.compute_outcomes)
    return _build_decoy(scenarios, 0, estimates, draws, effects, level)


def _validate_bounds(bounds: Bounds | None) -> Bounds:
    if not isinstance(bounds, Mapping | None):
        raise ModelError('bounds maps attributes to ranges, as in {"price": (10, 30)}.')
    return bounds or {}


def _resolve_axes(x: str | None, y: str | None, bounds: Bounds, numeric: list[str]) -> list[str]:
    given = [name for name in (x, y) if name is not None]
    defaults = [name for name in (bounds if len(bounds) > 1 else numeric) if name not in given]
    if len(given) < 2 and len(given) + len(defaults) != 2:
        raise ModelError(f"Name the map's two attributes with x= and y=, from {numeric}.")
    names = [defaults.pop(0) if name is None else name for name in (x, y)]
    if names[0] == names[1] or set(bounds) - set(names):
        raise ModelError("x and y must be two different attributes, and bounds= name no other.")
    return names


def _build_decoy(
    scenarios: _DecoyScenarios,
    index: int,
    estimates: Floats,
    draws: Floats,
    candidates: tuple[Floats, Floats],
    level: float,
) -> Decoy:
    """Build the result for one position from the estimates and draws of `compute_outcomes`.

    Args:
        candidates: The estimates and draws of the effects among which the position was selected.
    """
    estimates, draws = map(remove_rounding_error, (estimates[:, index], draws[..., index]))
    columns = build_interval_columns("estimate", estimates, draws, level)
    selected = Estimate.of(estimates[0], draws[:, 0], level)
    effect, notes = correct_for_selection(selected, *candidates)
    notes += scenarios.market.notes
    if estimates[2] > 0.9 * (scenarios.setup.max_share or estimates[1]):
        notes += ("This decoy's share is within 10% of its limit. See max_share=.",)
    question = f"{scenarios.setup.effect_description} when a decoy is added"
    table = pd.DataFrame(columns, ["effect", "target_share", "decoy_share"])
    reasons = scenarios.flags.get_reasons(index + 1) + scenarios.baseline_reasons
    position = scenarios.positions.iloc[index].to_dict()
    table.loc["effect"] = effect.estimate, effect.lower, effect.upper
    return Decoy(question, table, level, reasons, notes, attributes=position, effect=effect)


class _DecoyMarket:
    """A market with an added option `label`, whose attributes a search varies."""

    def __init__(
        self,
        fit: Fit,
        options: Any,
        people: Any,
        target: Any,
        competitor: Any,
        like: Any,
        phantom: bool,
        max_share: float | None,
    ) -> None:
        if target == competitor:
            raise ModelError("target and competitor must be two different options.")
        if options is None and competitor is None:
            raise ModelError("Pass options=, the choice set that the decoy joins, or competitor=.")
        if max_share is not None and not 0 < max_share <= 1:
            raise ModelError(f"max_share is a share such as 0.05, not {max_share}.")
        like = target if like is None else like
        labels = list(dict.fromkeys(x for x in (target, competitor, like) if x is not None))
        market = Market.from_fit(fit, labels if options is None else options, people)
        market = market.select_tasks_offering(labels)
        require_identified_context(fit)
        if not market.is_choosable[market.build_row_mask(target)].any():
            raise ModelError(f"{target!r} is a phantom, so it has no share. Name another target.")
        self.label, self.target, self.competitor = "decoy", target, competitor
        while self.label in market.labels:
            self.label += "_"
        source_rows = np.flatnonzero(market.build_row_mask(like))
        self.market = market.add_option(self.label, source_rows, {market.phantom_column: phantom})
        self.max_share, training = max_share, market.training
        self.numeric_attributes = [x for x in training.attributes if x not in training.factors]
        against = "" if competitor is None else f" against {competitor}"
        self.effect_description = f"Change in the share of {target}{against}"

    def resolve_bounds(self, names: list[str], bounds: Bounds) -> Floats:
        """Return each attribute's bounds, by default its training range. Shape: (attribute, 2)."""
        training, rows = self.market.training, []
        for name in names:
            training.require_attribute(name, "A decoy's position", numeric=True)
            pair = np.asarray(bounds.get(name, training.get_range(name, self.market.group)))
            is_valid = pair.shape == (2,) and pair.dtype.kind in "iuf" and np.isfinite(pair).all()
            if not is_valid or pair[0] >= pair[1]:
                raise ModelError(f"bounds needs (lowest, highest) for {name}, not {pair.tolist()}.")
            rows.append(pair)
        return np.array(rows, dtype=float)

    def get_training_positions(self, names: list[str]) -> Floats:
        columns = [self.market.training.get_values(name, self.market.group) for name in names]
        return pd.concat(columns, axis=1).drop_duplicates().to_numpy(dtype=float)

    def compute_option_positions(self, names: list[str]) -> pd.DataFrame:
        """Average the attributes of the options other than the decoy over the tasks."""
        market = self.market
        rows = ~market.is_outside & ~market.build_row_mask(self.label)
        labels = market.labels[market.option_of_row[rows]]
        return market.frame[names][rows].astype(float).groupby(labels, sort=False).mean()

    def is_within_share_limit(self, outcomes: Floats) -> Bools:
        _, target_share, decoy_share = outcomes
        return decoy_share <= (self.max_share or target_share)


class _DecoyScenarios(Scenarios):
    """Scenario 0 has no decoy, and scenario i + 1 has it at row i of `positions`.

    Args:
        market: `setup.market`, or a subsample of its tasks.
    """

    def __init__(self, setup: _DecoyMarket, market: Market, positions: pd.DataFrame) -> None:
        require_row_limit(len(positions) * len(market.frame))
        self.setup, self.positions = setup, positions
        self._target, self._decoy = map(market.get_option_index, (setup.target, setup.label))
        competitor = setup.competitor
        self._competitor = None if competitor is None else market.labels.get_loc(competitor)
        offered = np.ones((len(positions) + 1, len(market.labels)), dtype=bool)
        offered[0, self._decoy] = False
        is_decoy = market.build_row_mask(setup.label)
        columns = {
            name: np.where(is_decoy, np.append(0, values)[:, None], market.get_numbers(name))
            for name, values in positions.items()
        }
        super().__init__(market, offered, columns)

    @property
    def baseline_reasons(self) -> tuple[str, ...]:
        """The ways in which the choice set without the decoy extrapolates."""
        return tuple(f"without the decoy, {reason}" for reason in self.flags.get_reasons(0))

    def compute_outcomes(self, draw: Draw) -> Floats:
        """Compute the effect, the target's share and the decoy's share. Shape: (3, position)."""
        shares = self.predict_shares(draw)
        target_share = measured_share = shares[:, self._target]
        if self._competitor is not None:
            measured_share = target_share / (target_share + shares[:, self._competitor] + 1e-300)
        effect = remove_rounding_error(measured_share[1:] - measured_share[0])
        return np.array([effect, target_share[1:], shares[1:, self._decoy]])
