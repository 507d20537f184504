"""Type aliases for arrays, and index arithmetic on their segments."""

from collections.abc import Callable
from itertools import accumulate
from typing import Any

import numpy as np
from numpy.typing import NDArray

type Floats = NDArray[np.float64]
type Ints = NDArray[np.int64]
type Bools = NDArray[np.bool_]
type Arrays = dict[str, Any]  # Keyed by variable name.

# A NumPy array or a PyTensor variable: code typed this way evaluates eagerly or builds a graph.
type Tensor = Any

# Maps a point to a log density and its gradient.
type DensityFunction = Callable[[Floats], tuple[float, Floats]]


def build_slices(sizes: list[int]) -> list[slice]:
    """Consecutive slices of the given sizes, starting at 0."""
    return [slice(end - size, end) for size, end in zip(sizes, accumulate(sizes), strict=True)]


def compute_offsets(sizes: Ints) -> Ints:
    """Return the start offsets of consecutive segments, then their total size, as in CSR."""
    return np.concatenate([[0], np.cumsum(sizes)]).astype(np.int64)


def concatenate_ranges(starts: Ints, lengths: Ints) -> Ints:
    """Concatenate `range(start, start + length)` for each pair, without a Python loop."""
    offsets = compute_offsets(lengths)
    return np.arange(offsets[-1]) + np.repeat(starts - offsets[:-1], lengths)
