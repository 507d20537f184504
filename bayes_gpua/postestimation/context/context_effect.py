"""The size of a context effect: in relative share, in utility, and by the options' distance."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, cast

import numpy as np
import pandas as pd
from scipy.special import expit

from bayes_gpua import errors
from bayes_gpua.arrays import Floats
from bayes_gpua.data.choice.choice_data import ChoiceData
from bayes_gpua.errors import ModelError, require_known
from bayes_gpua.kernels.layout import TileLayout
from bayes_gpua.kernels.set_relations import compute_relation_columns
from bayes_gpua.messages import Argument
from bayes_gpua.models.choice.multi_scale_gpua import MultiScaleGPUA
from bayes_gpua.models.design.encoder_state import EncoderState
from bayes_gpua.models.design.substitution import remove_substitution
from bayes_gpua.models.design.tailoring import has_within_person_variation
from bayes_gpua.models.design.transfer.terms import TransferState
from bayes_gpua.models.likelihood.pooled_predictor import PooledPredictor
from bayes_gpua.postestimation.answer import (
    Answer,
    build_interval_columns,
    format_extrapolation_lines,
    remove_rounding_error,
)
from bayes_gpua.postestimation.coefficients import GroupCoefficients
from bayes_gpua.postestimation.simulator.market import Market
from bayes_gpua.postestimation.simulator.scenarios import Scenarios
from bayes_gpua.postestimation.simulator.training_summary import TrainingSummary
from bayes_gpua.results.estimate import Estimate
from bayes_gpua.results.fit import Fit, require_fit
from bayes_gpua.results.protocols import Draw

# The target is at (0, 0) and the competitor at (1, 0). Value increases along the second axis only.
# For each effect: the third option's position at distance d, and the valid range of d.
_EFFECT_GEOMETRY = {
    "attraction": (lambda d: (0, -d), 0, np.inf),
    "similarity": (lambda d: (1 - d, 0), 0, 0.5),
    "compromise": (lambda d: (-d, 0), 0.5, np.inf),
}


@dataclass(frozen=True, eq=False, repr=False)
class ContextEffect(Estimate):
    """The within-person change in the relative share target / (target + competitor).

    It excludes `substitution`, the part of the population's change that random utility explains.

    Attributes:
        estimate: The posterior mean of the change or, for "map", its value at the posterior mode.
        sd: Its posterior standard deviation.
        lower: The lower end of its interval.
        upper: The upper end of its interval.
        probability_positive: The fraction of draws in which it is positive.
        level: The probability that each interval covers.
        draws: Its posterior draws.
        total: The change in the population's relative share: the effect plus `substitution`.
        substitution: The change due to tastes that vary between persons or between tasks, which
            make an option draw its share mostly from similar ones.
        before: The population's relative share without the added option.
        after: The population's relative share with the added option.
        question: A description of the estimated quantity.
        unfamiliar: The ways in which either choice set extrapolates from the training data.
        notes: Approximations, and explanations that the data cannot exclude.
        labels: The target, the competitor and the added option.
    """

    total: Estimate
    substitution: Estimate
    before: Estimate
    after: Estimate
    question: str
    unfamiliar: tuple[str, ...] = ()
    notes: tuple[str, ...] = ()
    labels: tuple[Any, ...] = ()

    @property
    def tastes_matter(self) -> bool:
        """Whether taste heterogeneity makes `total` differ from the within-person effect."""
        return not np.allclose(self.total.draws, self.draws)

    def __repr__(self) -> str:
        shares = f"  before: {self.before.estimate:.3f}, after: {self.after.estimate:.3f}"
        lines = [self.question, shares]
        if self.tastes_matter:
            lines.append(f"  effect within a person: {super().__repr__()}")
            lines.append(f"  substitution, which random utility explains: {self.substitution}")
            lines.append(f"  total shift, with differing tastes: {self.total}")
        else:
            lines.append(f"  effect: {super().__repr__()}")
        lines += [*self.notes, *format_extrapolation_lines(self.unfamiliar)]
        return "\n".join(map(errors.escape_control_characters, lines))


def context_effect(
    fit: Fit,
    options: Any = None,
    *,
    target: Any,
    competitor: Any,
    added: Any,
    people: Any = None,
    level: float = 0.95,
) -> ContextEffect:
    """Estimate how adding an option changes the target's share relative to a competitor.

    Args:
        fit: A fit of any choice model.
        options: The choice set, in any form that `what_if` takes. Further options are offered
            both before and after. With several tasks, the effect is averaged over those that
            offer all three options. By default, the three options with their training attributes.
        target: The label of the option whose share is measured.
        competitor: The label of the option that it is compared with.
        added: The label of the option that is added.
        people: Person ids, a segment, a filter or a table of traits, as for `what_if`.
        level: The probability that each interval covers.

    Returns:
        The within-person effect, with the population's effect as `total`.

    Raises:
        ModelError: If the labels are unknown or not distinct, or no task offers all three.
        NotIdentifiedError: If the training data cannot identify a context effect.
        ChoiceDataError: If `options` or `people` lacks a column or has an unknown level.

    Example:
        >>> import bayes_gpua as bg
        >>> fit = bg.GPUA("cpu").fit(bg.datasets.pc(), method="map", seed=1)
        >>> effect = bg.context_effect(fit, target="C", competitor="B", added="D")
        >>> effect.lower > 0  # C gains as the compromise between B and D.
        True
    """
    labels = [target, competitor, added]
    if len(set(labels)) < 3:
        names = [Argument(name, is_bare=True) for name in ("target", "competitor", "added")]
        raise ModelError(t"{names[0]}, {names[1]} and {names[2]} must be three different options.")
    require_identified_context(fit)
    market = Market.from_fit(fit, labels if options is None else options, people)
    market = market.select_tasks_offering(labels).subsample_tasks(2)
    offered = np.ones((2, len(market.labels)), dtype=bool)
    offered[0, market.get_option_index(added)] = False
    scenarios = Scenarios(market, offered)
    # Shape of each: (before or after, task).
    target_rows, competitor_rows = (
        np.flatnonzero(scenarios.option_of_row == market.labels.get_loc(label)).reshape(2, -1)
        for label in (target, competitor)
    )

    def compute_shifts(draw: Draw) -> Floats:
        node_weights, probabilities = scenarios.predictor.compute_node_probabilities(draw)
        weights = node_weights[:, target_rows]
        weights = weights / weights.sum(axis=0) * market.weights
        p_target = probabilities[:, target_rows]
        p_pair = p_target + probabilities[:, competitor_rows] + 1e-300
        within = (weights * p_target / p_pair).sum(axis=(0, 2))
        means = (node_weights * probabilities).sum(axis=0)
        share, rival_share = (means[x] @ market.weights for x in (target_rows, competitor_rows))
        overall = share / (share + rival_share + 1e-300)
        return np.array([within[1] - within[0], overall[1] - overall[0], *overall])

    def compute_effects(draw: Draw) -> Floats:
        within, *population = compute_shifts(draw)
        net_draw = remove_substitution(draw)
        if net_draw is not draw:
            within = compute_shifts(net_draw)[0]
        return np.array([within, population[0] - within, *population])

    estimates, draws = map(remove_rounding_error, scenarios.evaluate_draws(compute_effects))
    within, substitution, total, before, after = (
        Estimate.of(x, y, level) for x, y in zip(estimates, draws.T, strict=True)
    )
    question = format_question(*labels)
    is_fixed = np.bincount(market.option_of_row, minlength=len(market.labels)) == market.task_count
    # Without quotes, the outside option would read "with none on offer".
    if others := [f'"{x}"' for x in market.labels[is_fixed] if x not in labels]:
        question += f", with {errors.format_truncated_list(others)} on offer throughout"
    notes = (*market.notes, *(_list_confounders(market.training) if within.draws.any() else ()))
    reasons = scenarios.flags.get_reasons()
    fields: dict[str, Any] = vars(within) | {"total": total, "before": before, "after": after}
    fields |= {"substitution": substitution, "question": question, "labels": tuple(labels)}
    return ContextEffect(**fields, unfamiliar=reasons, notes=notes)


def format_question(target: Any, competitor: Any, added: Any) -> str:
    return f"Share of {target} against {competitor} when {added} is added"


def _list_confounders(training: TrainingSummary) -> list[str]:
    """List the explanations other than context that the training data cannot exclude."""
    data, state = training.data, training.state
    notes = [state.position_state.note.text] if state.position_state else []
    if not has_within_person_variation(data, state):
        unit = "choice set" if data.is_panel else "choice"
        scope = "for most persons" if data.is_panel else "per person"
        notes.append(f"With one {unit} {scope}, differing tastes could also cause this shift.")
    return notes


def context_strength(fit: Fit, *, level: float = 0.95) -> Estimate:
    """Estimate b times the root-mean-square within-task standard deviation of H1.

    Unlike b, this quantity is in units of utility and is comparable between fits. If it is
    positive, options that resemble other options gain share.

    Args:
        fit: A fit of `GPUA`.
        level: The probability that the interval covers.

    Returns:
        The context strength over the training tasks.

    Raises:
        ModelError: If the model has no context parameter b.
        NotIdentifiedError: If the training data cannot identify a context effect.
    """
    require_identified_context(fit)
    compute_strengths = fit.choice_predictor().compute_context_strengths
    if "b" not in compute_strengths(next(fit.draws())):
        raise ModelError(f"Context strength belongs to GPUA. For {fit.model}, use context_effect.")
    estimate, draws = fit.evaluate(lambda x: compute_strengths(x)["b"], cost=4 * fit.data.n_rows)
    return Estimate.of(float(estimate), draws, level)


def require_identified_context(fit: Fit) -> None:
    require_fit(fit)
    for note in fit.notes:
        if note.kind == "no_context":
            raise errors.NotIdentifiedError(note.text)


class EffectsByDistance(Answer):
    """The result of `effects_by_distance`.

    Attributes:
        table: Columns `estimate, lower, upper, finding`, indexed by `effect` and `distance`.
            `finding` is "found" if the interval is above 0.5, "reversed" if below, or else empty.
        question: A description of the estimated quantity.
        level: The probability that each interval covers.
        unfamiliar: The ways in which the scenarios extrapolate from the training data, if any.
        notes: Assumptions and approximations.
    """

    def _format_findings(self) -> list[str]:
        findings = self.table[self.table["finding"] != ""].reset_index()
        return [
            f"{effect.capitalize()}: {finding} at distance "
            f"{', '.join(f'{d:g}' for d in rows['distance'])}."
            for (effect, finding), rows in findings.groupby(["effect", "finding"], sort=False)
        ] or ["No effect is found at any of these distances."]


def effects_by_distance(
    fit: Fit,
    distances: Sequence[float] = (0.125, 0.25, 0.5, 1.0),
    *,
    group: Any = None,
    level: float = 0.95,
) -> EffectsByDistance:
    """Estimate the target's share against a competitor of equal value, given a third option.

    The third option is dominated by the target (attraction), between the two and near the
    competitor (similarity), or beyond the target (compromise). A share of 0.5 means no effect.
    As in a counterbalanced experiment, the log odds are averaged over both choices of target.

    Args:
        fit: A fit of `MultiScaleGPUA`.
        distances: The distances from the third option to its neighbour. The unit is the typical
            distance between two options of a task, which is also that from target to competitor.
        group: The product group to report. By default, the mean over groups.
        level: The probability that each interval covers.

    Returns:
        The target's relative share for each effect and distance.

    Raises:
        ModelError: If the model is not `MultiScaleGPUA`, a distance is not positive, or `group`
            is unknown.
        NotIdentifiedError: If the training data cannot identify a context effect.
    """
    model, data = fit.model, cast(ChoiceData, fit.data)
    if not isinstance(model, MultiScaleGPUA):
        raise ModelError(f"Distances belong to MultiScaleGPUA. For {model}, use context_effect.")
    if np.ndim(distances) != 1 or not len(distances) or not all(0 < d < np.inf for d in distances):
        raise ModelError(f"distances must be positive numbers, as in [0.2, 1], not {distances}.")
    require_identified_context(fit)
    coefficients = GroupCoefficients(fit, data)
    groups = coefficients.groups
    if group is not None:
        require_known(group, groups, f"There is no group {group!r}.")
    selected = range(len(groups)) if group is None else [groups.index(group)]
    directions = np.zeros((len(groups), len(coefficients.labels.get("contrast1", ()))))
    for index in selected:
        group_data = data if data.groups is None else data.subset(data.group_of_task == index)
        directions[index] = _estimate_value_direction(fit, group_data)
    has_direction = directions.any(axis=1)
    positions = {
        (effect, float(distance)): get_position(float(distance))
        for effect, (get_position, min_distance, max_distance) in _EFFECT_GEOMETRY.items()
        for distance in sorted(set(distances))
        if min_distance <= distance < max_distance and (directions.any() or effect != "attraction")
    }
    likeness_gaps, contrast_gaps = _compute_feature_gaps(model, list(positions.values()))
    transfer = cast(EncoderState, fit.state).transfer_state
    relation_gaps = transfer and _compute_relation_gaps(transfer, list(positions.values()))
    scale_numbers = range(1, len(model.scales) + 1)
    is_included = np.array([has_direction | (effect != "attraction") for effect, _ in positions]).T

    def compute_shares(draw: Draw) -> Floats:
        values = coefficients.compute_values(draw)
        log_odds = np.hstack([values[f"likeness{i}"] for i in scale_numbers]) @ likeness_gaps
        if transfer:
            log_odds += np.einsum("gr,grp->gp", values["relation"], relation_gaps)
        if has_direction.any():
            contrasts = [(values[f"contrast{i}"] * directions).sum(axis=1) for i in scale_numbers]
            log_odds += np.column_stack(contrasts) @ contrast_gaps
        return expit(np.average(log_odds[selected], axis=0, weights=is_included[selected]))

    columns = build_interval_columns("estimate", *fit.evaluate(compute_shares), level)
    rows = pd.MultiIndex.from_tuples(list(positions), names=["effect", "distance"])
    table = pd.DataFrame(columns, rows)
    conditions = [table["lower"] > 0.5, table["upper"] < 0.5]
    table["finding"] = np.select(conditions, ["found", "reversed"], "")
    notes = ["At distances and in directions that no task showed, these are extrapolations."]
    if not has_direction[selected].all():
        notes.append(
            f"Attraction {'leaves out groups' if has_direction.any() else 'is left out'} where the "
            "numeric attributes are collinear or absent, so that no option can be dominated."
        )
    question = "The target's share against an equal competitor, by a third option's distance"
    return EffectsByDistance(question, table, level, notes=tuple(notes))


def _estimate_value_direction(fit: Fit, data: ChoiceData) -> Floats:
    """Regress utility on attributes within tasks. Return unit-norm slopes, or 0 if unidentified.

    This differs from w, because contrast at a wide scale can absorb part of an attribute's slope.
    """
    predictor = cast(PooledPredictor, fit.choice_predictor(data))
    design, is_selected = predictor.design, predictor.design.encoder_state.is_option_column
    # The base class's method reads the population mean coefficients, whatever the tastes.
    build_values = partial(PooledPredictor.build_parameter_values, predictor)
    utility = fit.average(lambda draw: predictor.terms.sum_terms(build_values(draw)), most=100)
    columns = np.concatenate([design.standardized_columns[is_selected], utility])
    joint_covariance = design.compute_within_task_covariance(columns)
    covariance = joint_covariance[:-1, :-1]
    is_numeric = ~np.array(design.encoder_state.attributes.formula.is_level, bool)[is_selected]
    is_numeric &= covariance.diagonal() > 1e-12
    if np.linalg.matrix_rank(covariance[is_numeric][:, is_numeric], 1e-6) < is_numeric.sum():
        return np.zeros(len(covariance))
    slopes = np.linalg.lstsq(covariance, joint_covariance[:-1, -1], rcond=1e-9)[0] * is_numeric
    return slopes / max(float(np.linalg.norm(slopes)), 1e-300)


def _compute_relation_gaps(state: TransferState, positions: list[tuple[float, float]]) -> Floats:
    """Compute target minus competitor in the relational columns. Shape: (group, column, position).

    The options trade off two equally important attributes. Two options of a task of three are
    typically √3 within-task standard deviations apart on each.
    """
    layout, axes = TileLayout.from_sizes(np.array([3])), np.sqrt(3) * np.array([[1, 1], [-1, 1]])
    gaps = [
        compute_relation_columns(
            axes @ x, np.full((2, 2, 1), evidence[:, None, None]), np.ones(3), layout.tiles
        )
        @ [1, -1, 0]
        for evidence in state.orientation.evidence.mean(axis=1).T
        for x in (np.transpose([(0, 0), (1, 0), position]) for position in positions)
    ]
    return np.reshape(gaps, (-1, len(positions), len(gaps[0]))).swapaxes(1, 2)


def _compute_feature_gaps(model: MultiScaleGPUA, positions: list[tuple[float, float]]) -> Floats:
    """Compute target minus competitor in likeness and value contrast. Shape: (2, scale, position).

    Contrast along the first axis, and every shift term, cancels between the two choices of target.
    """
    layout = TileLayout.from_sizes(np.array([3]))
    later, earlier = layout.pair_rows
    gaps = np.empty((2, len(model.scales), len(positions)))
    for column, position in enumerate(positions):
        x = np.array([(0, 0), (1, 0), position], dtype=float).T
        distances = ((x[:, later] - x[:, earlier]) ** 2).sum(axis=0)
        for row, scale in enumerate(model.scales):
            likeness, contrast = model.compute_likeness_and_contrast(x, distances, scale, layout)
            gaps[:, row, column] = likeness[0] - likeness[1], contrast[1, 0] - contrast[1, 1]
    return gaps
