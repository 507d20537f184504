"""Draws of the logit's parameters, over which a Bayesian design averages its D-error."""

from collections.abc import Mapping
from numbers import Real
from typing import Any

import numpy as np
from scipy.linalg import block_diag
from scipy.stats import qmc

from bayes_gpua.arrays import Floats
from bayes_gpua.errors import ChoiceDataError, ModelError
from bayes_gpua.experiments.coding import AttributeCoding
from bayes_gpua.experiments.sampling import ProfileSpace
from bayes_gpua.inference.priors import Normal
from bayes_gpua.io.tables import find_label_indices
from bayes_gpua.messages import Argument
from bayes_gpua.postestimation.market.prohibitions import find_levels
from bayes_gpua.postestimation.simulator.market import Market
from bayes_gpua.postestimation.simulator.scenarios import Scenarios
from bayes_gpua.postestimation.simulator.training_summary import TrainingSummary
from bayes_gpua.results.fit import Fit

_DRAW_COUNT = 128
_PROBE_TASK_COUNT = 200
_MAX_UTILITY = 20
_ARGUMENT = Argument("priors")


def sample_parameters(priors: Any, coding: AttributeCoding, option_count: int) -> Floats:
    """Return draws of shape (draw, parameter): a single one if `priors` has no uncertainty."""
    if isinstance(priors, Fit):
        return _project_fit(priors, coding, option_count)
    if not isinstance(priors := {} if priors is None else priors, Mapping):
        example = Argument("priors", {"price": -0.1, "brand": {"A": 0.5}})
        raise ModelError(t"Pass a pilot fit or the assumed part-worths, as in {example}.")
    for name in priors.keys() - ({"outside"} if coding.has_outside else set()):
        coding.require_attribute(name, _ARGUMENT)
    blocks = [_parse_attribute_prior(name, priors.get(name, {}), coding) for name in coding.levels]
    if coding.has_outside:
        blocks.append((np.ones((1, 1)), [priors.get("outside", 0)]))
    mean, sd = np.transpose([_parse_moments(x) for _, values in blocks for x in values])
    draws = np.tile(mean, (_DRAW_COUNT if sd.any() else 1, 1))
    if sd.any():
        draws[:, sd > 0] += sd[sd > 0] * _sample_normal(int((sd > 0).sum()))
    part_worths = block_diag(*(matrix for matrix, _ in blocks)) @ draws.T
    if (largest := np.abs(part_worths.mean(axis=1)).max()) > _MAX_UTILITY:
        raise ModelError(
            t"{_ARGUMENT} gives a part-worth of {largest:.3g} in log odds, so that every choice is "
            t"certain. A slope is per unit of the levels."
        )
    return np.linalg.lstsq(coding.level_matrix, part_worths)[0].T


def _sample_normal(dimension: int) -> Floats:
    return qmc.MultivariateNormalQMC(np.zeros(dimension), rng=0).random(_DRAW_COUNT)


def _parse_attribute_prior(name: str, prior: Any, coding: AttributeCoding) -> tuple[Floats, list]:
    """Return the matrix from the given values to centered part-worths, and those values."""
    levels = coding.levels[name]
    if not isinstance(prior, Mapping):
        _parse_moments(prior)
        coding.require_numeric(name, _ARGUMENT)
        return np.array(levels, dtype=float)[:, None] - np.mean(levels), [prior]
    indices = find_levels(coding.levels, name, list(prior), _ARGUMENT)
    given = dict(zip(indices, prior.values(), strict=True))
    return np.eye(len(levels)) - 1 / len(levels), [given.get(x, 0) for x in range(len(levels))]


def _parse_moments(value: Any) -> tuple[float, float]:
    mean, sd = (value.mean, value.sd) if isinstance(value, Normal) else (value, 0)
    if not all(isinstance(x, Real) and np.isfinite(float(x)) for x in (mean, sd)):
        raise ModelError(
            t"{_ARGUMENT} needs a number or a Normal for a slope, or a dict of those by level, "
            t"not {value!r}."
        )
    return mean, sd


def _project_fit(fit: Fit, coding: AttributeCoding, option_count: int) -> Floats:
    """Regress each draw's log probabilities in random tasks on the coding.

    This is exact for a logit, and gives the closest pooled logit for any other model.
    """
    training = TrainingSummary.from_fit(fit)
    if missing := [name for name in training.attributes if name not in coding.levels]:
        raise ModelError(t"The pilot fit reads {missing[0]!r}, which the design does not have.")
    shape = _PROBE_TASK_COUNT, option_count
    profiles = ProfileSpace(coding).sample_tasks(shape, np.random.default_rng(0))
    roles, is_outside = training.data.roles, coding.has_outside and training.state.has_outside
    tasks, options = np.indices(shape).reshape(2, -1)
    table = coding.decode_profiles(profiles.reshape(len(tasks), -1))
    table = table.assign(**{roles.task: tasks, roles.option: [f"#{x}" for x in options]})
    try:
        market = Market.from_fit(fit, table).subsample_tasks(1, min_tasks=_PROBE_TASK_COUNT)
        scenarios = Scenarios(
            market, ~market.labels.isin([] if is_outside else [roles.outside])[None]
        )
        predictor = scenarios.predictor
    except ChoiceDataError as error:
        raise ModelError(t"The pilot fit cannot predict the design's levels. {error}") from None
    data = scenarios.data
    codes = [find_label_indices(data.frame[name], x) for name, x in coding.levels.items()]
    x = coding.encode_profiles(np.where(data.is_outside, -1, codes).T)
    x -= (np.add.reduceat(x, data.starts[:-1]) / data.sizes[:, None])[data.task_of_row]
    probabilities = np.array([*map(predictor.compute_probabilities, fit.draws(most=_DRAW_COUNT))])
    return np.linalg.lstsq(x, np.log(probabilities.T + 1e-300))[0].T
