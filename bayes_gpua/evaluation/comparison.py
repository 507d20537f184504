"""Rank fits by their expected log predictive density (elpd)."""

import warnings
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import arviz_stats
import numpy as np
import pandas as pd
import xarray as xr

from bayes_gpua.arrays import Floats
from bayes_gpua.data.ranking.ranking_data import RankingData
from bayes_gpua.errors import FitWarning, ModelError, require_known
from bayes_gpua.evaluation.information_criteria import compute_loos, compute_waic
from bayes_gpua.models.ranking.plackett_luce import PlackettLuce
from bayes_gpua.results.fit import Fit, require_fit

# Below this, the standard error of an elpd difference is unreliable (Sivula et al., 2025).
_MIN_ELPD_DIFFERENCE = 4.0
_MIN_Z_SCORE = 2.0


def compare(
    fits: Mapping[str, Fit],
    *,
    by: str | None = None,
    criterion: str = "loo",
    draws: int | None = None,
    refit: bool = False,
    seed: int | None = 0,
) -> pd.DataFrame:
    """Compare fits to the same data by LOO or WAIC.

    Args:
        fits: Two or more fits, by name.
        by: The observation unit, as for `loo`. By default "person" for panel data, in which one
            person's choices are not independent, and otherwise "choice".
        criterion: "loo" or "waic".
        draws: The number of posterior draws to use from each fit, as for `loo`.
        refit: Refit without each observation whose Pareto k is too high, as for `loo`.
        seed: The random seed of those refits.

    Returns:
        ArviZ's comparison table, best first, with two more columns. `standing` is "best",
        "within error" or "worse", and `approximate` marks fits whose draws only approximate the
        posterior. The table's `attrs` hold `by`, `criterion` and `notes`.

    Raises:
        ModelError: If an argument is invalid, if a fit has fewer than 100 draws, or if the fits
            differ in their data, survey weights or treatment of ties.

    Warns:
        FitWarning: For each fit whose criterion is unreliable.

    Example:
        >>> import bayes_gpua as bg
        >>> models = {"logit": bg.Logit("cpu"), "GP_UA": bg.GPUA("cpu")}
        >>> data = bg.datasets.pc()
        >>> fits = {name: x.fit(data, method="map", seed=0) for name, x in models.items()}
        >>> bg.compare(fits)["standing"].to_dict()
        {'GP_UA': 'best', 'logit': 'worse'}
    """
    if not isinstance(fits, Mapping) or len(fits) < 2:
        raise ModelError('fits must map two or more names to fits: {"GP_UA": one, "logit": other}.')
    require_known(criterion, ("loo", "waic"), f"There is no criterion {criterion!r}.")
    if refit and criterion != "loo":
        raise ModelError(f'refit=True requires criterion="loo", not {criterion!r}.')
    _require_comparable_fits(fits)
    by = by or ("person" if next(iter(fits.values())).data.is_panel else "choice")
    results: dict[str, Any]
    if criterion == "loo":
        scores = compute_loos(list(fits.values()), by, draws, refit, seed)
        results = dict(zip(fits, scores, strict=True))
    else:
        results = {name: compute_waic(fit, by, draws) for name, fit in fits.items()}
    table = build_comparison_table(results)
    for name, result in results.items():
        if result.warning_message:
            warnings.warn(f"{name}: " + result.warning_message, FitWarning, stacklevel=2)
    return table


def is_significant_difference(difference: float, standard_error: float) -> bool:
    return bool(abs(difference) > max(_MIN_Z_SCORE * standard_error, _MIN_ELPD_DIFFERENCE))


def build_comparison_table(results: Mapping[str, Any]) -> pd.DataFrame:
    """Build the table that `compare` returns, from each fit's `Loo` or `Waic`."""
    # Stacking exponentiates the elpd, which underflows for a person with many choices. A shift
    # common to all models changes neither their stacking weights nor their differences.
    elpd = _align_pointwise_elpd(results)
    shifted = {
        name: replace(result, elpd_i=xr.DataArray(values))
        for (name, result), values in zip(results.items(), elpd - elpd.max(axis=0), strict=True)
    }
    table = arviz_stats.compare(shifted, round_to="none")
    is_worse = [is_significant_difference(*x) for x in table[["elpd_diff", "dse"]].to_numpy()[1:]]
    table.insert(1, "standing", ["best", *("worse" if x else "within error" for x in is_worse)])
    table["approximate"] = [results[name].is_approximate for name in table.index]
    first, notes = next(iter(results.values())), []
    for name, result in results.items():
        notes += [f"{name}: " + text for text in (*result.notes, result.warning_message) if text]
    table.attrs = {"by": first.observation_index.by, "criterion": first.kind, "notes": notes}
    return table


def _align_pointwise_elpd(results: Mapping[str, Any]) -> Floats:
    """Pair the observations, whatever the order of the input rows. Shape: (model, observation)."""
    is_same_object = len({id(x.observation_index.data) for x in results.values()}) == 1
    elpd, weights = [], []
    for name, result in results.items():
        index = result.observation_index
        order = slice(None) if is_same_object else index.compute_canonical_order()
        elpd.append(result.elpd_i.to_numpy()[order])
        weights.append(index.weights[index.unit_index][order])
        if len(elpd[-1]) != len(elpd[0]) or not np.allclose(weights[-1], weights[0]):
            raise ModelError(
                f"{next(iter(results))!r} and {name!r} differ in their survey weights or their "
                "observations, so their scores cannot be compared. Fit both to one data object."
            )
    return np.array(elpd)


def _require_comparable_fits(fits: Mapping[str, Fit]) -> None:
    for fit in fits.values():
        require_fit(fit)
    (first_name, first), *others = fits.items()
    models_ties = {isinstance(x.model, PlackettLuce) and bool(x.model.ties) for x in fits.values()}
    if isinstance(first.data, RankingData) and first.data.tie_sizes and len(models_ties) > 1:
        raise ModelError(
            "PlackettLuce models the probability of a tie, while Thurstone and Mallows condition "
            "on it, so their scores cannot be compared. Compare them on rankings without ties."
        )
    for name, fit in others:
        if fit.data is not first.data and fit.data.fingerprint() != first.data.fingerprint():
            order = ", or are in another order" if isinstance(fit.data, RankingData) else ""
            raise ModelError(
                f"{first_name!r} and {name!r} were fitted to different data "
                f"({first.data.n_choices:,} and {fit.data.n_choices:,} choices; the tasks, persons "
                f"or responses differ{order}), so their scores cannot be compared. "
                "Fit both to the same data."
            )
