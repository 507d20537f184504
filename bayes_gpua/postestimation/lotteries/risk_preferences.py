"""The value function, weighting function and certainty equivalents of a prospect-theory fit."""

from collections.abc import Callable
from itertools import product
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from bayes_gpua.arrays import Floats
from bayes_gpua.data.source_rows import align_with_table
from bayes_gpua.errors import ModelError
from bayes_gpua.models.design import lottery_encoder
from bayes_gpua.models.lottery.prospect_theory import ProspectTheory
from bayes_gpua.postestimation.answer import build_interval_columns
from bayes_gpua.results.fit import Fit
from bayes_gpua.results.protocols import Draw


def value_curve(fit: Fit, amounts: ArrayLike | None = None, *, level: float = 0.95) -> pd.DataFrame:
    """Evaluate the value function, on the scale where a gain of the model's `unit` has value 1.

    Args:
        fit: A fit of `ProspectTheory`. With `RandomTastes`, the median parameters are used.
        amounts: Sure gains and losses, relative to the reference point. By default, a grid over
            the range of the training data.
        level: The probability of each credible interval.

    Returns:
        Columns `amount, estimate, lower, upper`.

    Raises:
        ModelError: If `fit` is of another model, or `amounts` or `level` is invalid.
        NotIdentifiedError: If `amounts` has losses, or gains, that the fit cannot value.
    """
    model, encoder, data = unpack_lottery_fit(fit)
    if amounts is None:
        observed = lottery_encoder.compute_relative_outcomes(data, model.use_reference)
        limits = [min(observed.min(), 0), max(observed.max(), 0)]
        amounts = np.unique(np.outer(limits, np.linspace(0, 1, 60) ** 2)) + 0.0  # No -0.0.
    amounts = _validate_grid("amounts", amounts)
    table = encoder.encode_lotteries(amounts[None], np.ones((1, len(amounts))))
    curve = _summarize_curve(fit, lambda *x: model.compute_prospect_values(*x)[0], table, level)
    return pd.DataFrame({"amount": amounts, **curve})


def weighting_curve(
    fit: Fit, probabilities: ArrayLike | None = None, *, level: float = 0.95
) -> pd.DataFrame:
    """Evaluate the probability weighting functions.

    Args:
        fit: A fit of `ProspectTheory`. With `RandomTastes`, the median parameters are used.
        probabilities: The points at which to evaluate. By default, 101 from 0 to 1.
        level: The probability of each credible interval.

    Returns:
        Columns `side, probability, estimate, lower, upper`. `side` is "gains" or "losses"; a side
        appears only if the training data had uncertain outcomes of that sign.

    Raises:
        ModelError: If `fit` is of another model or has only sure outcomes, or if `probabilities`
            or `level` is invalid.
    """
    model, encoder, data = unpack_lottery_fit(fit)
    if probabilities is None:
        probabilities = (1 - np.cos(np.linspace(0, np.pi, 101))) / 2  # Dense near 0 and 1.
    grid = _validate_grid("probabilities", probabilities, 0, 1)
    amounts = lottery_encoder.compute_relative_outcomes(data, model.use_reference)
    observed = lottery_encoder.find_outcome_kinds(amounts, data.probabilities)
    if not (sides := [side for side in ("gains", "losses") if f"uncertain {side}" in observed]):
        raise ModelError("Every training outcome is sure, so the fit has no weighting function.")
    result = pd.DataFrame(product(sides, grid), columns=["side", "probability"])
    signs = np.where(result["side"] == "gains", 1, -1)
    table = encoder.encode_lotteries(encoder.unit * signs[None], np.tile(grid, len(sides))[None])

    def compute_weights(draw: Draw, table: Floats) -> Floats:
        sure_values = np.where(signs > 0, 1, -model.resolve_parameters(draw)["loss_aversion"])
        return model.compute_prospect_values(draw, table)[0] / sure_values + 0.0

    return result.assign(**_summarize_curve(fit, compute_weights, table, level))


def certainty_equivalents(fit: Fit, data: Any = None, *, level: float = 0.95) -> pd.DataFrame:
    """Compute the sure amount that has the same value as each lottery.

    Args:
        fit: A fit of `ProspectTheory`. With `RandomTastes`, the median parameters are used.
        data: Lotteries, as `LotteryData` or a table. By default, the training data.
        level: The probability of each credible interval.

    Returns:
        Columns `task, option, expected_value, estimate, lower, upper`, on the outcomes' scale.

    Raises:
        ChoiceDataError: If `data` is invalid.
        ModelError: If `fit` is of another model, or `level` is invalid.
        NotIdentifiedError: If a lottery depends on a parameter that the fit did not estimate.
    """
    model, encoder, data = unpack_lottery_fit(fit, data)
    # A panel repeats few distinct lotteries.
    table, inverse = np.unique(encoder.compute_columns(data), axis=1, return_inverse=True)
    columns = _summarize_curve(
        fit, lambda *x: encoder.unit * model.compute_certainty_equivalents(*x), table, level
    )
    columns = {k: x[inverse] + model.use_reference * data.references for k, x in columns.items()}
    expected_values = (data.outcomes * data.probabilities).sum(axis=0)
    result = data.labels().assign(expected_value=expected_values, **columns)
    return align_with_table(result, data, is_kept=~data.is_outside)


def unpack_lottery_fit(
    fit: Any, data: Any = None
) -> tuple[ProspectTheory, lottery_encoder.LotteryEncoder, Any]:
    """Return the model, its encoder, and `data` (by default the training data) as lotteries."""
    if not isinstance(fit.model, ProspectTheory):
        raise ModelError(f"This needs a fit of ProspectTheory, not of {type(fit.model).__name__}.")
    return fit.model, fit.state.extra_encoder, fit.read(data, choices=False)


def _validate_grid(name: str, values: Any, lower: float = -np.inf, upper: float = np.inf) -> Floats:
    grid = np.array(values, dtype=float).ravel()
    if not len(grid) or not (np.isfinite(grid) & (grid >= lower) & (grid <= upper)).all():
        raise ModelError(f"{name} must be finite numbers between {lower} and {upper}.")
    return grid


def _summarize_curve(
    fit: Fit, compute_curve: Callable[[Draw, Floats], Floats], table: Floats, level: float
) -> dict[str, Floats]:
    # The curves of all draws are held in memory at once, so a point is charged as 25 utilities.
    result = fit.evaluate(lambda draw: compute_curve(draw, table), cost=25 * table.shape[1])
    return build_interval_columns("estimate", *result, level)
