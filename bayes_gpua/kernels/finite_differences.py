"""Derivatives by finite differences."""

from collections.abc import Callable
from typing import Any

import numpy as np

from bayes_gpua.arrays import Floats

FINITE_DIFFERENCE_STEP = 1e-5


def estimate_derivative(
    function: Callable[[Any], Any],
    point: Floats | float,
    direction: Floats | float = 1.0,
    step: float = FINITE_DIFFERENCE_STEP,
    *,
    value: Any = None,
) -> Floats:
    """Estimate a directional derivative. A batched `function` may take a batch of directions.

    Given `value`, which is `function(point)`, the difference is one-sided. Otherwise it is central.
    """
    forward = function(point + step * direction)
    if value is None:
        return (forward - function(point - step * direction)) / (2 * step)
    return (forward - value) / step


def estimate_jacobian(
    function: Callable[[Floats], Any],
    point: Floats,
    value: Any,
    step: float = FINITE_DIFFERENCE_STEP,
) -> Floats:
    """Estimate the forward derivative in each coordinate. Shape: (len(point), *value.shape)."""
    rows = [estimate_derivative(function, point, x, step, value=value) for x in np.eye(len(point))]
    return np.reshape(rows, (len(point), *np.shape(value)))


def estimate_batched_jacobian(
    function: Callable[[Floats], Floats], points: Floats, step: float = FINITE_DIFFERENCE_STEP
) -> tuple[Floats, Floats]:
    """Return the value and its forward derivative in each row of `points`, from one call."""
    values = function(points + step * np.eye(len(points) + 1, len(points), -1)[:, :, None])
    return values[0], (values[1:] - values[0]) / step
