"""Run the chains: warm up, then sample with as much thinning as convergence needs."""

from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
from tqdm import tqdm

from bayes_gpua.arrays import Arrays, Bools, Ints
from bayes_gpua.inference.diagnostics import MAX_R_HAT, MIN_ESS
from bayes_gpua.inference.draws import Draws
from bayes_gpua.inference.gibbs.curvature import (
    Curvatures,
    build_metric,
    compute_coordinates,
    compute_curvatures,
)
from bayes_gpua.inference.gibbs.population import HierarchicalLogit, TasteCoordinates
from bayes_gpua.inference.gibbs.transitions import ChainState, Metric, run_sweeps
from bayes_gpua.inference.posterior import SamplerSettings

# The number of sweeps of each warm-up window per tuning draw, and its step-size learning rate.
_WINDOWS = ((0.05, 0.5), (0.1, 0.5), (0.25, 0.3), (0.4, 0.2), (0.5, 0.15), (0.4, 0.15), (0.3, 0.03))
_DISCARDED_WINDOW_COUNT = 4  # Their curvatures are measured far from the posterior.
_MAX_THINNING = 32
_FULL_DRAW_COUNT = 4000  # With fewer draws, the criteria for convergence loosen in proportion.
_CELLS_PER_CALL = 4_000_000  # Ctrl-C and the progress bar are processed between calls.


@dataclass(eq=False)
class Chains:
    """Parallel chains. Each has its own generator, so the draws do not depend on the thread count.

    Attributes:
        is_centered: Which entries of a position the centered step may update.
        lane_of_person: Each person's index on the last axis of a state's regressors.
    """

    model: HierarchicalLogit
    is_centered: Bools
    lane_of_person: Ints
    states: list[ChainState]
    rngs: list[np.random.Generator]
    settings: SamplerSettings
    metric: Metric = field(init=False)

    def warm_up(self) -> None:
        """Adapt the step sizes, and the metric that all chains share."""
        counts = [max(round(share * (self.settings.tune or 0)), 1) for share, _ in _WINDOWS]
        history: list[Curvatures] = []
        with self._open_progress_bar("Tuning", sum(counts)) as progress:
            for index, (count, (_, rate)) in enumerate(zip(counts, _WINDOWS, strict=True)):
                if index <= _DISCARDED_WINDOW_COUNT:
                    history = []
                    coordinates = compute_coordinates(self.model, self.states, self.is_centered)
                history += self._map_chains(partial(self._compute_curvatures, coordinates))
                self.metric = build_metric(
                    history, self.is_centered, coordinates, self.model.population
                )
                for sweeps in self._split_range(range(count), 1):
                    self._map_chains(partial(self._advance_chain, len(sweeps), rate))
                    progress.update(len(sweeps))

    def sample(self, label_trace: Callable[[Arrays], Draws]) -> Draws:
        """Sample, and extend the chains while their diagnostics fail.

        A sweep is cheap and its draws are correlated, so an extension keeps the number of draws
        and multiplies the number of sweeps between them.
        """
        shape = (len(self.states), self.settings.draws or 0)
        trace: Arrays = {
            "position": np.empty((*shape, len(self.is_centered))),
            "taste": np.empty(
                (*shape, len(self.lane_of_person), len(self.metric.person_information)), np.float32
            ),
            "acceptance_rate": np.empty(shape),
            "diverging": np.empty(shape, bool),
        }
        thinning, kept_count, fraction = 1, 0, min(shape[0] * shape[1] / _FULL_DRAW_COUNT, 1)
        while True:
            self._fill_trace(trace, range(kept_count, shape[1]), thinning)
            draws = label_trace(trace)
            ess, r_hat = (
                draws.chain_diagnostics["ess"].min(),
                draws.chain_diagnostics["r_hat"].max(),
            )
            shortfall = fraction * max(MIN_ESS / ess, (r_hat - 1) / (MAX_R_HAT - 1))
            factor = int(min(np.nan_to_num(1 + shortfall), 4, _MAX_THINNING // thinning))
            if factor < 2:
                return draws
            thinning, kept_count = thinning * factor, shape[1] // factor
            stop = kept_count * factor
            for name, array in trace.items():
                groups = array[:, :stop].reshape(shape[0], kept_count, factor, *array.shape[2:])
                array[:, :kept_count] = (
                    groups.any(axis=2) if name == "diverging" else groups[:, :, -1]
                )

    def _fill_trace(self, trace: Arrays, indices: range, thinning: int) -> None:
        def fill_draws(draws: range, chain: int) -> None:
            position, regressors, _, _ = self.states[chain]
            for draw in draws:
                statistics = self._advance_chain(thinning, 0.0, chain)
                tastes = regressors[-trace["taste"].shape[3] :, self.lane_of_person].T
                for array, value in zip(
                    trace.values(), (position, tastes, *statistics), strict=True
                ):
                    array[chain, draw] = value

        with self._open_progress_bar("Sampling", len(indices) * thinning) as progress:
            for draws in self._split_range(indices, thinning):
                self._map_chains(partial(fill_draws, draws))
                progress.update(len(draws) * thinning)

    def _compute_curvatures(self, coordinates: TasteCoordinates, chain: int) -> Curvatures:
        return compute_curvatures(self.model, self.states[chain], self.is_centered, coordinates)

    def _advance_chain(self, sweep_count: int, rate: float, chain: int) -> tuple[float, int]:
        arguments = (sweep_count, self.settings.target_accept, rate, self.rngs[chain])
        return run_sweeps(self.model, self.metric, self.states[chain], *arguments)

    def _split_range(self, indices: range, sweeps_per_index: int) -> Iterator[range]:
        size = max(_CELLS_PER_CALL // (len(self.model.design.counts) + 5000) // sweeps_per_index, 1)
        return (indices[start : start + size] for start in range(0, len(indices), size))

    def _map_chains[T](self, function: Callable[[int], T]) -> list[T]:
        with ThreadPoolExecutor(self.settings.thread_count) as executor:
            return list(executor.map(function, range(len(self.states))))

    def _open_progress_bar(self, label: str, total: int) -> Any:
        return tqdm(
            desc=label, total=total, unit="sweep", leave=False, disable=not self.settings.progress
        )
