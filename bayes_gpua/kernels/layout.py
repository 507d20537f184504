"""The memory layout of choice tasks of any size in flat arrays, without padding.

Tasks are sorted by size and partitioned into tiles of equal-sized tasks. A tile's rows form a
matrix of shape (option, task), and its pairs of options one of shape (pair, task), so the innermost
loop of every kernel runs over tasks and vectorizes.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from bayes_gpua.arrays import Floats, Ints

TILE_WIDTH = 256
_MIN_TILE_WIDTH = 32
_TILE_ELEMENT_COUNT = 16_384  # A tile's similarity matrices should fit in the CPU cache.


@dataclass(frozen=True)
class TileLayout:
    """The assignment of rows, and of pairs of rows, to tasks.

    Attributes:
        tiles: Shape (tile, 5), with the columns `size` (options per task), `width` (task count),
            first row, first task and first pair.
    """

    tiles: Ints

    @classmethod
    def from_sizes(cls, sorted_sizes: Ints) -> TileLayout:
        """Build the layout of tasks whose option counts are `sorted_sizes`, in ascending order."""
        shapes = []
        for size, count in zip(*np.unique(sorted_sizes, return_counts=True), strict=True):
            width = int(np.clip(_TILE_ELEMENT_COUNT // size**2, _MIN_TILE_WIDTH, TILE_WIDTH))
            shapes += [(size, min(width, count - offset)) for offset in range(0, count, width)]
        size, width = np.array(shapes, dtype=np.int64).T
        extents = np.stack([size * width, width, size * (size - 1) // 2 * width])
        return cls(np.column_stack([size, width, *(extents.cumsum(axis=1) - extents)]))

    @cached_property
    def sizes(self) -> Ints:
        """Each task's option count."""
        return np.repeat(self.tiles[:, 0], self.tiles[:, 1])

    @property
    def task_count(self) -> int:
        return len(self.sizes)

    @property
    def row_count(self) -> int:
        return len(self.task_of_row)

    @cached_property
    def task_of_row(self) -> Ints:
        """Each row's task index."""
        return np.concatenate(
            [np.tile(np.arange(task, task + width), size) for size, width, _, task, _ in self.tiles]
        )

    def get_row_index(self, task: Ints, option_index: Ints | int) -> Ints:
        """Return the row of the option at zero-based `option_index` in each `task`."""
        _, width, first_row, first_task, _ = self.tiles.T
        stride = np.repeat(width, width)
        return task + np.repeat(first_row - first_task, width)[task] + option_index * stride[task]

    @cached_property
    def pair_rows(self) -> tuple[Ints, Ints]:
        """The later and the earlier row of every pair of options in the same task."""
        later: list[Ints] = []
        earlier: list[Ints] = []
        for size, width, row, _, _ in self.tiles:
            for options, rows in zip(np.tril_indices(size, -1), (later, earlier), strict=True):
                rows.append((row + options[:, None] * width + np.arange(width)).ravel())
        return np.concatenate(later), np.concatenate(earlier)

    def sum_by_task(self, values: Floats) -> Floats:
        """Sum `values`, of shape (row,), within each task."""
        return np.bincount(self.task_of_row, values, self.task_count).astype(float, copy=False)
