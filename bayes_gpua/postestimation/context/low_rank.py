"""Low-rank approximation of the posterior draws of a smooth map.

A few fully evaluated draws (snapshots) span the map's posterior variation. Every other draw is
evaluated only at pivot positions, and is reconstructed by least squares in the snapshot basis.
This is the discrete empirical interpolation method, with pivots from a QR decomposition.
"""

from collections.abc import Callable

import numpy as np
from scipy.linalg import qr

from bayes_gpua.arrays import Floats, Ints
from bayes_gpua.results.fit import Fit
from bayes_gpua.results.protocols import Draw

# The result has shape (quantity, position). The first quantity determines pivots and error.
type MapFunction = Callable[[Draw], Floats]

_INITIAL_SNAPSHOT_COUNT = 48
_VALIDATION_COUNT = 8
# In posterior standard deviations. An error of this size changes an interval's width by about 3%.
_TOLERANCE = 0.25


def approximate_draws(
    fit: Fit, compute_map: MapFunction, restrict_map: Callable[[Ints], MapFunction], draw_count: int
) -> tuple[Floats, Floats, str] | None:
    """Approximate `fit.evaluate(compute_map)`.

    Args:
        restrict_map: Given position indices, returns `compute_map` for those positions only.

    Returns:
        The estimate, the draws and a note on the error, or None if there would be little speedup.
    """
    # With the posterior mode among the snapshots, the estimate of a "map" fit is exact.
    snapshots, snapshot_count = [compute_map(next(fit.draws("estimate")))], _INITIAL_SNAPSHOT_COUNT
    order = np.random.default_rng(0).permutation(draw_count)
    draws = list(fit.draws("interval", draw_count))
    while 3 * snapshot_count <= min(draw_count, snapshots[0].shape[1]):
        snapshots += [compute_map(draws[index]) for index in order[len(snapshots) : snapshot_count]]
        basis, validation = np.split(np.array(snapshots), [-_VALIDATION_COUNT])
        pivots = _select_pivots(basis[:, 0])
        residuals = (_reconstruct_maps(basis, pivots, validation[..., pivots]) - validation)[:, 0]
        posterior_sd = basis[:, 0].std(axis=0) + 1e-9
        error = float(np.quantile(np.sqrt((residuals**2).mean(axis=0)) / posterior_sd, 0.95))
        if error <= _TOLERANCE:
            estimate, values = fit.evaluate(restrict_map(pivots), most=draw_count)
            maps = _reconstruct_maps(np.array(snapshots), pivots, np.array([estimate, *values]))
            note = (
                f"Low-rank approximation: the {draw_count:,} draws were reconstructed from "
                f"{len(pivots)} positions and {len(snapshots)} full maps. The held-out error was "
                f"under {error:.2f} posterior sd at 95% of positions. exact=True disables this."
            )
            return maps[0], maps[1:], note
        snapshot_count *= 2
    return None


def _select_pivots(snapshots: Floats) -> Ints:
    """Select the least redundant columns of `snapshots`, which has shape (snapshot, position)."""
    centred = snapshots - snapshots.mean(axis=0)
    pivots = qr(centred / (centred.std(axis=0) + 1e-9), mode="r", pivoting=True)[1]
    return np.sort(pivots[: len(snapshots) + _VALIDATION_COUNT])


def _reconstruct_maps(snapshots: Floats, pivots: Ints, values: Floats) -> Floats:
    """Fit combinations of the snapshots to `values`, of shape (draw, quantity, pivot)."""
    mean = snapshots.mean(axis=0)
    basis = (snapshots - mean)[..., pivots].reshape(len(snapshots), -1)
    targets = (values - mean[:, pivots]).reshape(len(values), -1)
    scale = basis.std(axis=0) + 1e-9
    coefficients = (targets / scale) @ np.linalg.pinv(basis / scale, rtol=1e-6)
    return mean + np.tensordot(coefficients, snapshots - mean, 1)
