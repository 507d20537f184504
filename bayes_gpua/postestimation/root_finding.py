"""Roots of curves that are tabulated on a shared grid."""

import numpy as np
from scipy.optimize.elementwise import find_root

from bayes_gpua.arrays import Bools, Floats, Ints


def find_sign_changes(curves: Floats) -> Bools:
    """Mark the grid intervals on which each curve changes sign. Shape: (curve, point - 1)."""
    return np.diff(curves > 0, axis=1)


def find_nearest_roots(grid: Floats, curves: Floats, node_count: int = 6) -> Floats:
    """Find each curve's root nearest to 0, on a local interpolating polynomial.

    Args:
        grid: Increasing abscissas, of shape (point,).
        curves: Values, of shape (curve, point).
        node_count: The number of points that the polynomial passes through.

    Returns:
        One root per curve, which is NaN if the curve does not change sign.
    """
    is_bracket = find_sign_changes(curves)
    with np.errstate(all="ignore"):
        secant_roots = grid[:-1] - curves[:, :-1] * np.diff(grid) / np.diff(curves)
    left = np.where(is_bracket, np.abs(secant_roots), np.inf).argmin(axis=1)
    first_node = np.clip(left + 1 - node_count // 2, 0, len(grid) - node_count)
    stencils = first_node[:, None] + np.arange(node_count)
    nodes, values = grid[stencils], np.take_along_axis(curves, stencils, axis=1)
    identity = np.eye(node_count)
    node_gaps = nodes[:, :, None] - nodes[:, None] + identity

    def interpolate_curves(x: Floats, active: Ints) -> Floats:
        # The Lagrange form is exact at the nodes, so rounding cannot invalidate a bracket.
        factors = (x[:, None] - nodes[active])[:, None] / node_gaps[active]
        return (np.where(identity, 1, factors).prod(axis=2) * values[active]).sum(axis=1)

    bracket = grid[left], grid[left + 1]
    result = find_root(interpolate_curves, bracket, args=(np.arange(len(curves)),))
    return np.where(is_bracket.any(axis=1), result.x, np.nan)
