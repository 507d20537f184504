"""Posterior expectations: evaluate a function of the parameters over a fit's draws."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from bayes_gpua.arrays import Arrays, Floats
from bayes_gpua.inference.draws import Draws
from bayes_gpua.results.protocols import Draw

# A result that would compute more utilities than this uses fewer draws, down to the minimum.
_MAX_UTILITY_COUNT = 500_000_000
_MIN_DRAW_COUNT = 400


class DrawAverager:
    """The methods of `Fit` that need only its draws."""

    found: Draws

    @property
    def n_draws(self) -> int:
        """The number of draws, over all chains."""
        return _count_draws(self.found.posterior)

    def draws(self, kind: str = "interval", most: int | None = None) -> Iterator[Draw]:
        """Iterate over evenly thinned draws, chain after chain.

        Args:
            kind: "posterior" for the model's posterior; "interval" for the draws behind intervals,
                which are cluster-robust where that applies; "estimate" for the draws that a point
                estimate averages over.
            most: The maximum number of draws.

        Yields:
            One draw of every parameter, by name.
        """
        arrays = self._get_arrays(kind)
        total = _count_draws(arrays)
        flat = {name: x.reshape(total, *x.shape[2:]) for name, x in arrays.items()}
        for index in np.linspace(0, total - 1, min(total, most or total)).round().astype(int):
            yield {name: x[index] for name, x in flat.items()}

    def evaluate(
        self, function: Callable[[Draw], Any], *, cost: int = 1, most: int | None = None
    ) -> tuple[Floats, Floats]:
        """Compute the posterior of a function of the parameters.

        Args:
            function: Maps one draw to a number or an array.
            cost: The utilities computed in one call. A high cost thins the draws.
            most: The maximum number of draws, which overrides `cost`.

        Returns:
            The point estimate, and the function's draws along the first axis.
        """
        most = most or self.affordable_draws(cost)
        values = np.array([function(draw) for draw in self.draws("interval", most)])
        if self._get_arrays("estimate") is self._get_arrays("interval"):
            return values.mean(axis=0), values
        return self.average(function, most), values

    def average(self, function: Callable[[Draw], Any], most: int | None = None) -> Floats:
        """Compute only the point estimate of a function, holding one draw's result at a time.

        Args:
            function: Maps one draw to a number or an array.
            most: The maximum number of draws.

        Returns:
            The mean over `draws("estimate")`.
        """
        draw_count = _count_draws(self._get_arrays("estimate"))
        total: Any = sum(np.asarray(function(draw)) for draw in self.draws("estimate", most))
        return total / min(draw_count, most or draw_count)

    def affordable_draws(self, cost: int) -> int:
        """Choose how many draws a computation uses.

        Args:
            cost: The utilities computed for one draw.

        Returns:
            `n_draws`, or fewer where that would exceed 500 million utilities, but at least 400.
        """
        return min(self.n_draws, max(_MAX_UTILITY_COUNT // cost, _MIN_DRAW_COUNT))

    def _get_arrays(self, kind: str) -> Arrays:
        draws = self.found
        estimate = draws.optimum if draws.is_plug_in else draws.robust
        overrides = {"posterior": {}, "interval": draws.robust, "estimate": estimate}
        return overrides[kind] or draws.posterior


def _count_draws(arrays: Arrays) -> int:
    chain_count, draw_count = next(iter(arrays.values())).shape[:2]
    return chain_count * draw_count
