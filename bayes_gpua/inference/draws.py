"""The output of an inference method: labeled arrays of draws."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import product
from typing import Any

import numpy as np
import pandas as pd

from bayes_gpua.arrays import Arrays, Floats
from bayes_gpua.inference.diagnostics import Note


@dataclass(frozen=True)
class Draws:
    """Arrays by parameter name. The first two axes of each are chain and draw.

    Attributes:
        posterior: The posterior draws.
        dims: The names of each parameter's remaining axes.
        coords: The labels along each of those axes.
        sample_stats: The sampler's statistics, such as `diverging`.
        optimum: The posterior mode, for `method="map"`.
        is_plug_in: Whether point predictions use `optimum`, and do not average over the draws.
        robust: The draws after the sandwich correction, where it applies.
        unlisted: The parameters that the summary omits.
        importance: The `pareto_k` and `ess` of the importance weights, for `method="laplace"`.
        sampler: The Markov chain algorithm, for `method="nuts"`. None in files that predate it.
        notes: Problems that the method detected while it ran.
    """

    posterior: Arrays
    dims: Mapping[str, Sequence[str]]
    coords: Mapping[str, Any]
    sample_stats: Arrays = field(default_factory=dict)
    optimum: Arrays = field(default_factory=dict)
    is_plug_in: bool = True
    robust: Arrays = field(default_factory=dict)
    unlisted: Sequence[str] = ()
    importance: Mapping[str, float] = field(default_factory=dict)
    sampler: str | None = None
    notes: Sequence[Note] = ()

    @property
    def summary_rows(self) -> list[str]:
        return [
            f"{name}[{', '.join(map(str, labels))}]" if labels else name
            for name, dims in self.dims.items()
            if name not in self.unlisted
            for labels in product(*(self.coords[dim] for dim in dims))
        ]

    @cached_property
    def chain_diagnostics(self) -> pd.DataFrame:
        """The bulk `ess` and rank-normalized `r_hat` of each of `summary_rows`."""
        from arviz_stats.base import array_stats

        draws = self.stack_rows(self.posterior)
        ess = array_stats.ess(draws, method="bulk", chain_axis=0, draw_axis=1)
        if len(draws) == 1:  # Compare the two halves of a single chain.
            draws = np.stack(np.split(draws[0, : draws.shape[1] // 2 * 2], 2))
        with np.errstate(invalid="ignore", divide="ignore"):  # A discrete draw may be constant.
            r_hat = array_stats.rhat(draws, chain_axis=0, draw_axis=1)
        return pd.DataFrame({"ess": ess, "r_hat": r_hat}, index=self.summary_rows)

    def stack_rows(self, group: Arrays) -> Floats:
        """Stack a group's `summary_rows` into an array of shape (chain, draw, row)."""
        arrays = [group[name] for name in self.dims if name not in self.unlisted]
        return np.concatenate([x.reshape(*x.shape[:2], -1) for x in arrays], axis=2)

    def concatenate_draws(self, other: Draws) -> Draws:
        """Extend each chain with the same chain of another run."""

        def concatenate_group(first: Arrays, second: Arrays) -> Arrays:
            return {name: np.concatenate([x, second[name]], axis=1) for name, x in first.items()}

        return replace(
            self,
            posterior=concatenate_group(self.posterior, other.posterior),
            sample_stats=concatenate_group(self.sample_stats, other.sample_stats),
            robust=concatenate_group(self.robust, other.robust),
        )


def split_chains(variables: Arrays, chain_count: int) -> Arrays:
    """Reshape each array from (sample, ...) to (chain, draw, ...)."""
    return {name: x.reshape(chain_count, -1, *x.shape[1:]) for name, x in variables.items()}
