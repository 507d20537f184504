"""The utility that a GP_UA chooser infers along one attribute (the paper's equation 5)."""

from typing import Any

import numpy as np
import pandas as pd
from scipy.interpolate import make_interp_spline

from bayes_gpua.arrays import Floats
from bayes_gpua.data.choice.choice_data import ChoiceData
from bayes_gpua.errors import ModelError, require_known
from bayes_gpua.models.choice.gpua import GPUA
from bayes_gpua.postestimation.simulator.training_summary import TrainingSummary
from bayes_gpua.results.fit import Fit
from bayes_gpua.results.protocols import Draw

_MAX_SET_COUNT = 6
_POINT_COUNT = 101


def perceived_utility(
    fit: Fit, along: str, sets: Any = None, *, sigma: float = 0.3
) -> pd.DataFrame:
    """Compute the chooser's posterior mean and standard deviation of utility along an attribute.

    The other attributes are interpolated linearly between the options of each choice set. The
    standard deviation is the chooser's uncertainty, not that of the fit: the parameters are fixed
    at one central draw, for the average person.

    Args:
        fit: A fit of `GPUA`.
        along: The name of a numeric attribute.
        sets: Up to six tasks, as data or a long table. By default, the three most frequent
            training tasks.
        sigma: The chooser's noise level. It does not affect choice, so it cannot be estimated.

    Returns:
        Columns `task, option, value, mean, sd`. `option` is missing between the options.

    Raises:
        ModelError: If the model is not `GPUA`, `along` is not numeric, or there are over six sets.
    """
    if not isinstance(fit.model, GPUA):
        raise ModelError(f"Perceived utility belongs to GPUA, and this is a fit of {fit.model}.")
    training, data = TrainingSummary.from_fit(fit), fit.read(sets, choices=False)
    if sets is None:
        data = data.subset(np.sort(np.argsort(-data.choosers, kind="stable")[:3]))
    names = [x for x in training.state.variables if x != data.roles.option]
    names = [x for x in names if pd.api.types.is_numeric_dtype(training.data.frame[x])]
    require_known(along, names, f"{along!r} is no numeric attribute.")
    if data.n_tasks > _MAX_SET_COUNT:
        raise ModelError(f"sets has {data.n_tasks:,} tasks. Pass up to {_MAX_SET_COUNT}.")

    offered, draw, curves = data.frame[~data.is_outside], _select_central_draw(fit), []
    grid = np.linspace(offered[along].min(), offered[along].max(), _POINT_COUNT)
    for index in range(data.n_tasks):
        task = data.subset([index])
        options = task.frame[~task.is_outside]
        path = _interpolate_options(options, along, grid, offered[names].astype(float))
        points = pd.concat([options, path], ignore_index=True)
        points[data.roles.task] = np.arange(len(points))
        queries = ChoiceData(points, data.roles, np.arange(len(points) + 1))
        mean, variance = fit.model.compute_perceived_utility(training.state, task, queries, draw)
        curve = {
            "task": data.tasks[index],
            "option": [*options[data.roles.option], *[None] * len(path)],
            "value": points[along].astype(float),
            "mean": mean,
            "sd": sigma * np.sqrt(variance),
        }
        curves.append(pd.DataFrame(curve).sort_values("value"))
    return pd.concat(curves, ignore_index=True)


def _select_central_draw(fit: Fit) -> Draw:
    """Return the posterior mode, or else the draw whose ranks are nearest the medians.

    The posterior of b and η is a curved ridge, which need not contain their means.
    """
    draws = list(fit.draws("estimate", 1000))
    names = [name for name in ("b", "eta", "xi", "w") if name in draws[0]]
    table = pd.DataFrame([np.hstack([draw[name] for name in names]) for draw in draws])
    return draws[((table.rank(pct=True) - 0.5) ** 2).sum(axis=1).argmin()]


def _interpolate_options(
    options: pd.DataFrame, along: str, grid: Floats, numeric: pd.DataFrame
) -> pd.DataFrame:
    """Interpolate the columns of `numeric` within its range. Factors copy the nearest option."""
    nearest = np.abs(grid[:, None] - options[along].to_numpy(float)).argmin(axis=1)
    path = options.iloc[nearest].reset_index(drop=True)
    knots = options[numeric.columns].astype(float).groupby(along, as_index=False).mean()
    if len(knots) > 1:
        values = make_interp_spline(knots[along], knots[numeric.columns], k=1)(grid)
        path[numeric.columns] = np.clip(values, numeric.min().to_numpy(), numeric.max().to_numpy())
    return path.assign(**{along: grid})
