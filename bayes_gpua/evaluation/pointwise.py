"""Pointwise predictive densities, streamed so that draws × observations never are in memory.

A *unit* is a unique observation. With weight w, its log density counts w times, and leaving it out
removes w times its log-likelihood from the log posterior. `ObservationIndex` maps the units back to
every choice, ranking or person of the data.
"""

from collections.abc import Callable, Iterator, Sequence
from math import ceil
from typing import Self

import numpy as np
import pandas as pd
import xarray as xr
from arviz_stats.base import array_stats

from bayes_gpua.arrays import Floats, Ints
from bayes_gpua.data.choice.choice_data import ChoiceData
from bayes_gpua.evaluation.cross_validation.splitting import Split
from bayes_gpua.io.tables import factorize_column, hash_labels
from bayes_gpua.kernels.softmax import log_mean_exp
from bayes_gpua.results.protocols import Observations, ObservedData

# Each call starts a pass over the draws, and yields weighted log-likelihoods of shape (unit,).
type LogLikelihoodStream = Callable[[], Iterator[Floats]]

_MAX_BUFFERED_VALUES = 25_000_000  # Draws times units.
_MIN_SMOOTHED_UNITS = 20_000
_MAX_UNSMOOTHED_RATIO = 2.0  # Importance ratios within this multiple of their mean have no tail.
_MIN_TAIL_LENGTH = 5
_MIN_WEIGHT = 1e-300


class ObservationIndex:
    """Every observation, in an order that depends on the data and not on the model.

    A *unit* is a unique observation, which a predictor computes once. An *entry* is what
    `data.counts` is indexed by: a row of choice data, or a whole ranking.

    Args:
        data: The training data.
        by: "choice", "person" or "set".
        batches: For each prediction batch, its rows in `data` and its units.

    Attributes:
        multiplicities: How many observations each unit represents.
        weights: Each unit's survey weight.
        unit_by_entry: Each entry's unit, or −1 if its count is zero.
        unit_index: Each observation's unit.
        entry_index: One of each observation's entries.
    """

    def __init__(
        self, data: ObservedData, by: str, batches: Sequence[tuple[Ints | slice, Observations]]
    ) -> None:
        assert data.counts is not None
        self.data, self.by, self._counts = data, by, data.counts
        self.dimension = get_observation_name(data, by)
        self.multiplicities = np.concatenate([units.multiplicities for _, units in batches])
        self.weights = np.concatenate([units.weights for _, units in batches])

        unit_by_row, offset = np.full(data.starts[-1], -1), 0
        for rows, units in batches:
            unit_by_row[rows] = np.where(units.index_by_row < 0, -1, offset + units.index_by_row)
            offset += len(units.multiplicities)
        is_choice_data = isinstance(data, ChoiceData)
        self.unit_by_entry = unit_by_row if is_choice_data else unit_by_row[data.starts[:-1]]

        self.entry_index = np.repeat(np.arange(len(data.counts)), data.counts.astype(np.int64))
        self.unit_index = self.unit_by_entry[self.entry_index]
        self._has_multiple_entries = len(self.entry_index) != self.multiplicities.sum()
        if self._has_multiple_entries:
            first_entries = self.entry_index[np.unique(self.unit_index, return_index=True)[1]]
            self.unit_index = np.repeat(np.arange(offset), self.multiplicities)
            self.entry_index = first_entries[self.unit_index]

    @classmethod
    def from_split(cls, split: Split) -> Self:
        """Index the units of `split` that have choices, each as one observation."""
        data, is_chosen = split.rankings or split.data, np.asarray(split.data.counts) > 0
        units, index = np.unique(split.unit_of_row[is_chosen], return_inverse=True)
        index_by_row = np.full(len(is_chosen), -1)
        index_by_row[is_chosen] = index
        if split.rankings is not None:
            index_by_row = index_by_row.repeat(np.diff(data.starts))
        observations = Observations(
            np.ones(len(units), np.int64), np.ones(len(units)), index_by_row
        )
        return cls(data, split.by, [(slice(None), observations)])

    def expand_to_observations(self, values_by_unit: Floats) -> xr.DataArray:
        """Repeat each unit's value by its multiplicity, labelled by person or by position."""
        data, entries, labels = self.data, self.entry_index, np.arange(len(self.unit_index))
        if self.dimension == "person":
            rows = entries if isinstance(data, ChoiceData) else data.starts[entries]
            labels = np.asarray(data.frame[data.roles.person].take(rows))
        return xr.DataArray(values_by_unit[self.unit_index], coords=[(self.dimension, labels)])

    def compute_canonical_order(self) -> Ints:
        """Return an order of the observations that is invariant to the order of the input rows."""
        data, hashes = self.data, {}
        if not isinstance(data, ChoiceData):
            # Reordered rankings have another fingerprint, so only the order of persons can differ.
            return np.argsort(self.entry_index, kind="stable")
        for role in sorted({"person", "task", "option"} & data.roles.column_by_role.keys()):
            codes, labels = factorize_column(data.frame[data.roles.column_by_role[role]])
            hashes[role] = hash_labels(labels)[codes]
        keys = pd.util.hash_pandas_object(pd.DataFrame(hashes), index=False).to_numpy()
        if not self._has_multiple_entries:
            return np.argsort(keys[self.entry_index], kind="stable")
        unit_keys, is_chosen = np.zeros(len(self.weights), np.uint64), self.unit_by_entry >= 0
        np.add.at(unit_keys, self.unit_by_entry[is_chosen], keys[is_chosen])
        return np.argsort(unit_keys[self.unit_index], kind="stable")

    def hold_out_observation(self, unit: int) -> tuple[ObservedData, ObservedData]:
        """Return the data without one observation of `unit`, and that observation alone."""
        if self._has_multiple_entries:
            held_out = self._counts * (self.unit_by_entry == unit) / self.multiplicities[unit]
        else:
            held_out = np.zeros(len(self._counts))
            held_out[self.entry_index[np.argmax(self.unit_index == unit)]] = 1
        # The training data keep emptied tasks, so that the refit knows their factor levels.
        train, test = (self.data.with_counts(x) for x in (self._counts - held_out, held_out))
        if isinstance(test, ChoiceData):
            test = test.subset(np.unique(test.task_of_row[held_out > 0]))
        return train, test


def get_observation_name(data: ObservedData, by: str) -> str:
    """Return the noun for one observation, which also names the pointwise dimension."""
    return by if by == "set" or (by == "person" and data.persons is not None) else "observation"


class PointwiseMoments:
    """Each unit's statistics from one pass over the draws.

    Attributes:
        lppd: The log pointwise predictive density, in sample.
        variance: The posterior variance of the log-likelihood.
        elpd: The leave-one-out log density, by importance sampling without smoothing.
        max_ratio: The largest importance ratio divided by the mean ratio.
    """

    def __init__(self, stream: LogLikelihoodStream, weights: Floats) -> None:
        log_sum, log_ratio_sum, log_product_sum, log_max = np.full((4, len(weights)), -np.inf)
        mean, sum_of_squares = np.zeros((2, len(weights)))
        divisor, count = np.maximum(weights, _MIN_WEIGHT), 0
        for count, log_likelihood in enumerate(stream(), 1):
            unweighted = log_likelihood / divisor
            np.logaddexp(log_sum, unweighted, out=log_sum)
            np.logaddexp(log_ratio_sum, -log_likelihood, out=log_ratio_sum)
            np.logaddexp(log_product_sum, unweighted - log_likelihood, out=log_product_sum)
            np.maximum(log_max, -log_likelihood, out=log_max)
            deviation = log_likelihood - mean  # Welford's algorithm.
            mean += deviation / count
            sum_of_squares += deviation * (log_likelihood - mean)
        self.lppd = weights * (log_sum - np.log(count))
        self.variance = sum_of_squares / count
        self.elpd = weights * (log_product_sum - log_ratio_sum)
        self.max_ratio = count * np.exp(log_max - log_ratio_sum)


def compute_waic_terms(stream: LogLikelihoodStream, weights: Floats) -> tuple[Floats, Floats]:
    """Return each unit's in-sample log density and the variance of its log-likelihood."""
    moments = PointwiseMoments(stream, weights)
    return moments.lppd, moments.variance


def compute_psis_loo(
    stream: LogLikelihoodStream,
    weights: Floats,
    draw_count: int,
    r_eff: float,
    batch_count: int,
    min_count: int | None = None,
) -> tuple[Floats, Floats, Floats]:
    """Return each unit's in-sample log density, leave-one-out log density and Pareto k.

    Beyond `min_count` units, divided among `batch_count` batches, those with nearly uniform
    importance ratios are not smoothed, and their k is NaN. `r_eff` is the draws' relative ESS.
    """
    lppd, elpd, pareto_k = np.full((3, len(weights)), np.nan)
    smoothed_units = np.arange(len(weights))
    min_count = ceil((min_count or _MIN_SMOOTHED_UNITS) / batch_count)
    if len(weights) > min_count:
        moments = PointwiseMoments(stream, weights)
        lppd, elpd = moments.lppd, moments.elpd
        smoothed_count = max(min_count, int((moments.max_ratio > _MAX_UNSMOOTHED_RATIO).sum()))
        smoothed_units = np.argsort(-moments.max_ratio)[:smoothed_count]
    block_size = max(_MAX_BUFFERED_VALUES // draw_count, 1)
    for block in np.array_split(smoothed_units, ceil(len(smoothed_units) / block_size)):
        buffer = np.fromiter((x[block] for x in stream()), (float, (len(block),)), draw_count)
        for unit, log_likelihood in zip(block, buffer.T, strict=True):
            log_weights, pareto_k[unit] = _smooth_importance_ratios(log_likelihood, r_eff)
            weight = weights[unit]
            unweighted = log_likelihood / max(weight, _MIN_WEIGHT)
            lppd[unit] = weight * log_mean_exp(unweighted)
            elpd[unit] = weight * (log_mean_exp(unweighted + log_weights) + np.log(draw_count))
    return lppd, elpd, pareto_k


def _smooth_importance_ratios(log_likelihood: Floats, r_eff: float) -> tuple[Floats, float]:
    """Return the normalized log importance weights and Pareto k."""
    if np.ptp(np.partition(log_likelihood, _MIN_TAIL_LENGTH - 1)[:_MIN_TAIL_LENGTH]) < 1e-12:
        # The ratios are bounded, as in a task with one option. ArviZ rejects a constant tail.
        return -log_likelihood - log_mean_exp(-log_likelihood) - np.log(len(log_likelihood)), 0.0
    log_weights, pareto_k = array_stats.psislw(log_likelihood, r_eff=r_eff)
    return log_weights, float(np.nan_to_num(pareto_k, posinf=np.inf))
