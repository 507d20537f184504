"""The distance from a choice set to the nearest of a list of reference sets."""

import numpy as np

from bayes_gpua.arrays import Floats, Ints
from bayes_gpua.kernels.kernel import compile_kernel


@compile_kernel
def compute_nearest_set_distances(
    points: Floats,
    starts: Ints,
    reference_points: Floats,
    reference_starts: Ints,
    min_distance: float,
    skip_same_index: bool,
) -> Floats:
    """Compute each set's smallest directed Hausdorff distance to a reference set.

    That distance is how far the set's most remote option is from any option of the reference, so
    it is 0 for a subset.

    Args:
        points: The options' coordinates, of shape (row, coordinate).
        starts: Set s has the rows from `starts[s]` up to `starts[s + 1]`.
        reference_points: As `points`, for the reference sets.
        reference_starts: As `starts`, for the reference sets.
        min_distance: A lower bound on the result, at which the search stops.
        skip_same_index: Whether to leave out reference s for set s.

    Returns:
        Distances, of shape (set,).
    """
    distances = np.empty(len(starts) - 1)
    for index in range(len(distances)):
        best = np.inf
        for reference in range(len(reference_starts) - 1):
            if skip_same_index and reference == index:
                continue
            farthest = 0.0
            for row in range(starts[index], starts[index + 1]):
                nearest = np.inf
                for other in range(reference_starts[reference], reference_starts[reference + 1]):
                    square = 0.0
                    for axis in range(points.shape[1]):
                        square += (points[row, axis] - reference_points[other, axis]) ** 2
                    nearest = min(nearest, square)
                    if nearest <= max(farthest, min_distance**2):
                        break
                farthest = max(farthest, nearest)
                if farthest >= best:
                    break
            best = min(best, farthest)
            if best <= min_distance**2:
                break
        distances[index] = max(np.sqrt(best), min_distance)
    return distances
