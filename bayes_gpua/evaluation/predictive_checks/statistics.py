"""The test statistics of the posterior predictive checks.

For choices, the responses are weighted counts, summed within cells of rows. For rankings, they are
`RankingData`.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import combinations

import numpy as np
import pandas as pd

from bayes_gpua.arrays import Floats, Ints
from bayes_gpua.data.choice.choice_data import ChoiceData
from bayes_gpua.data.ranking.ranking_data import RankingData
from bayes_gpua.errors import ModelError, format_truncated_list, require_known
from bayes_gpua.evaluation.geometry import compute_centroid_distances, get_attribute_coordinates
from bayes_gpua.io.tables import require_columns
from bayes_gpua.kernels.ranking.kemeny import count_wins
from bayes_gpua.models.design.encoder_state import EncoderState
from bayes_gpua.models.ranking.plackett_luce import PlackettLuce
from bayes_gpua.results.batches import PredictionBatches
from bayes_gpua.results.fit import Fit
from bayes_gpua.results.protocols import Draw

# The weighted number of choices in each cell, by the name of the check that defines the cells.
type CellTotals = dict[str, Floats]

_MAX_CHOICE_SETS = 100
_MAX_CELLS = 2000
_MAX_CONTRASTS = 200
_MAX_PAIRED_SET_SIZE = 20
_MIN_PAIR_CHOICES = 20
_BIN_COUNT = 10
_CALIBRATION_DRAW_RANGE = (4, 32)  # Larger data have a narrower posterior, and need fewer.
_CALIBRATION_UTILITIES = 10_000_000
_SIMULATION_COST = 64  # Of drawing and tallying a row's choices, in utilities.
_MAX_PAIRED_ITEMS = 30
_MAX_GROUPS = 2000


@dataclass(frozen=True, eq=False)
class CheckStatistic[Responses]:
    """A vector of test statistics, computed on the observed and on the replicated responses.

    Attributes:
        name: The key in `PredictiveCheck.tables`.
        labels: A row for each element of the vector.
        compute_values: Maps responses to the vector, with NaN where a statistic is undefined.
    """

    name: str
    labels: pd.DataFrame
    compute_values: Callable[[Responses], Floats]


@dataclass(frozen=True, eq=False)
class CheckSpecification[Responses]:
    """The observed responses, a simulator of one replication for each draw, and the statistics."""

    observed: Responses
    simulate_replications: Callable[[Sequence[Draw], np.random.Generator], Iterable[Responses]]
    statistics: Sequence[CheckStatistic[Responses]]
    cost: int
    notes: Sequence[str] = ()


def build_choice_checks(fit: Fit[ChoiceData], by: Sequence[str]) -> CheckSpecification[CellTotals]:
    # New individuals: a known person's coefficients were fitted to the choices being checked.
    data, counts = fit.data, np.asarray(fit.data.counts)
    batches = PredictionBatches(partial(fit.choice_predictor, new_people=True), data)
    probabilities, distances = np.zeros(data.n_rows), np.full(data.n_rows, np.nan)
    draw_count = int(np.clip(_CALIBRATION_UTILITIES // batches.cost, *_CALIBRATION_DRAW_RANGE))
    for rows, predictor in batches:
        probabilities[rows] = fit.average(predictor.approximate_probabilities, draw_count)
        if isinstance(fit.state, EncoderState):
            coordinates = get_attribute_coordinates(fit.state, predictor.data)
            distances[rows] = compute_centroid_distances(predictor.data, coordinates)
    builder = _ShareCheckBuilder(data)
    choice_sets = _FrequentChoiceSets(data, builder.notes)
    statistics = [
        builder.add_share_check("sets", choice_sets.labels, choice_sets.cell_by_row),
        builder.add_column_check("options", {"option": data.roles.option}),
        builder.add_calibration_check(probabilities),
        choice_sets.build_context_check(counts),
        builder.add_position_check(distances),
    ]
    if by:
        statistics.append(builder.add_column_check("groups", {column: column for column in by}))
    all_rows = np.arange(data.n_rows)

    def simulate_replications(draws: Sequence[Draw], rng: np.random.Generator) -> list[CellTotals]:
        replications = [builder.create_totals() for _ in draws]
        for rows, predictor in batches:
            batch_rows = all_rows[rows]
            for totals, draw in zip(replications, draws, strict=True):
                builder.accumulate_counts(totals, batch_rows, predictor.simulate_counts(draw, rng))
        return replications

    observed = builder.create_totals()
    builder.accumulate_counts(observed, all_rows, counts)
    cost = _SIMULATION_COST * data.n_rows + batches.cost * (data.persons is None)
    return CheckSpecification(observed, simulate_replications, statistics, cost, builder.notes)


def _sum_by_cell(values: Floats, cell_by_row: Ints, cell_count: int) -> Floats:
    """Sum `values` within each cell, omitting the rows whose cell is −1."""
    return np.bincount(cell_by_row + 1, values, cell_count + 1)[1:].astype(float)


class _ShareCheckBuilder:
    """Builds checks of the share chosen out of those offered, within any partition of the rows."""

    def __init__(self, data: ChoiceData) -> None:
        self.data, self.weights = data, data.weights[data.task_of_row]
        self.offered = data.choosers[data.task_of_row] * ~data.is_phantom
        self.notes: list[str] = []
        self._partitions: dict[str, tuple[np.ndarray, int]] = {}

    def create_totals(self) -> CellTotals:
        return {name: np.zeros(count) for name, (_, count) in self._partitions.items()}

    def accumulate_counts(self, totals: CellTotals, rows: Ints, counts: Floats) -> None:
        """Add the `counts` of these `rows`, weighted, to the `totals` of every partition."""
        chosen = np.flatnonzero(counts)
        rows, weighted = rows[chosen], counts[chosen] * self.weights[rows[chosen]]
        for name, (cell_by_row, cell_count) in self._partitions.items():
            totals[name] += _sum_by_cell(weighted, cell_by_row[rows], cell_count)

    def add_share_check(self, name: str, labels: pd.DataFrame, cell_by_row: Ints) -> CheckStatistic:
        self._partitions[name] = cell_by_row.astype(np.int32), len(labels)
        exposure = _sum_by_cell(self.offered * self.weights, cell_by_row, len(labels))
        offered = _sum_by_cell(self.offered, cell_by_row, len(labels)).astype(np.int64)
        mask = exposure > 0
        labels = labels.assign(offered=offered)[mask]
        return CheckStatistic(name, labels, lambda totals: totals[name][mask] / exposure[mask])

    def add_column_check(self, name: str, column_by_label: dict[str, str]) -> CheckStatistic:
        """Add a check with a cell for each combination of the columns' values."""
        frame, columns = self.data.frame, list(column_by_label.values())
        for column in columns:
            require_known(column, frame.columns, f"The fit's data have no column {column!r}.")
        groups = frame.groupby(columns, dropna=False)
        labels = groups.size().index.to_frame(index=False).set_axis(list(column_by_label), axis=1)
        cells = groups.ngroup().to_numpy()
        if not set(columns) <= set(self.data.roles.columns):
            cells = np.where(self.data.is_outside, -1, cells)  # It has no attribute values.
        if len(labels) > _MAX_CELLS:
            kept = np.sort(np.argsort(-_sum_by_cell(self.offered, cells, len(labels)))[:_MAX_CELLS])
            self.notes.append(f"`{name}` has the {_MAX_CELLS:,} most frequent of {len(labels):,}.")
            labels, cells = labels.iloc[kept], pd.Index(kept).get_indexer(cells)
        return self.add_share_check(name, labels, cells)

    def add_calibration_check(self, probabilities: Floats) -> CheckStatistic:
        bins = np.minimum((probabilities * _BIN_COUNT).astype(np.int64), _BIN_COUNT - 1)
        sum_by_bin = partial(_sum_by_cell, cell_by_row=bins, cell_count=_BIN_COUNT)
        exposure = self.offered * self.weights
        predicted = sum_by_bin(probabilities * exposure) / np.maximum(sum_by_bin(exposure), 1e-300)
        return self.add_share_check("calibration", pd.DataFrame({"predicted": predicted}), bins)

    def add_position_check(self, distances: Floats) -> CheckStatistic:
        """Add a check that detects context effects even if no option occurs in two tasks."""
        starts, task = self.data.starts[:-1], self.data.task_of_row
        cells = np.full(self.data.n_rows, -1)
        for index, extremum in enumerate([np.fmin, np.fmax]):
            cells[distances == extremum.reduceat(distances, starts)[task]] = index
        labels = pd.DataFrame({"position": ["most central", "most outlying"]})
        return self.add_share_check("positions", labels, cells)


class _FrequentChoiceSets:
    """The most frequent choice sets, identified by option labels. A cell is an option in a set.

    Attributes:
        labels: The `set` and `option` of each cell.
        cell_by_row: Each row's cell, or −1 for a phantom and in a less frequent set.
    """

    def __init__(self, data: ChoiceData, notes: list[str]) -> None:
        codes = 2 * data.option_of_row + data.is_phantom
        keys = np.add.reduceat(pd.util.hash_array(codes + 1), data.starts[:-1])
        _, first_tasks, set_by_task = np.unique(keys, return_index=True, return_inverse=True)
        choices = np.bincount(set_by_task, data.choosers)
        kept = np.lexsort([first_tasks, -choices])[:_MAX_CHOICE_SETS]
        kept = kept[np.argsort(first_tasks[kept])]
        if len(kept) < len(choices):
            notes.append(
                f"`sets` and `context` cover the {len(kept)} most frequent of {len(choices):,} "
                f"choice sets, with {choices[kept].sum() / choices.sum():.0%} of the choices."
            )
        names, members, options = [], [], data.options
        for task in first_tasks[kept]:
            shown = np.sort(codes[data.starts[task] : data.starts[task + 1]])
            labels = [f"({options[x // 2]})" if x % 2 else options[x // 2] for x in shown]
            names.append(format_truncated_list(labels, 12))
            members.append(shown[shown % 2 == 0] // 2)
        set_by_cell = np.repeat(np.arange(len(kept)), list(map(len, members)))
        option_by_cell = np.concatenate(members)
        cell_keys = pd.Index(kept[set_by_cell] * len(options) + option_by_cell)
        row_keys = set_by_task[data.task_of_row] * len(options) + data.option_of_row
        self.cell_by_row = cell_keys.get_indexer(row_keys)
        columns = {"set": np.array(names)[set_by_cell], "option": options[option_by_cell]}
        self.labels = pd.DataFrame(columns)
        self._set_by_cell, self._option_by_cell, self._notes = set_by_cell, option_by_cell, notes

    def build_context_check(self, counts: Floats) -> CheckStatistic[CellTotals]:
        """Check how target / (target + competitor) differs between sets, from the `sets` totals."""
        cells = self._select_contrasts(_sum_by_cell(counts, self.cell_by_row, len(self.labels)))
        options, sets = self.labels["option"].array, self.labels["set"].array
        labels = {"target": options[cells[0]], "competitor": options[cells[1]]}
        labels |= {"set": sets[cells[0]], "against": sets[cells[2]]}

        def compute_differences(totals: CellTotals) -> Floats:
            target, competitor, reference_target, reference_competitor = totals["sets"][cells]
            with np.errstate(invalid="ignore"):
                share = target / (target + competitor)
                return share - reference_target / (reference_target + reference_competitor)

        return CheckStatistic("context", pd.DataFrame(labels), compute_differences)

    def _select_contrasts(self, choices: Floats) -> Ints:
        """Return the cells of a pair in one set and in its reference set. Shape: (4, contrast)."""
        cells_by_pair = defaultdict(list)
        for index in np.unique(self._set_by_cell):
            cells = np.flatnonzero(self._set_by_cell == index).tolist()
            for a, b in combinations(cells if len(cells) <= _MAX_PAIRED_SET_SIZE else [], 2):
                if choices[a] + choices[b] >= _MIN_PAIR_CHOICES:
                    cells_by_pair[self._option_by_cell[a], self._option_by_cell[b]].append((a, b))
        # A pair's reference set is the one in which it was chosen most often.
        contrasts = []
        for cell_pairs in cells_by_pair.values():
            reference, *others = sorted(cell_pairs, key=lambda x: -choices[x[0]] - choices[x[1]])
            contrasts += [(*pair, *reference) for pair in others]
        if len(contrasts) > _MAX_CONTRASTS:
            self._notes.append(
                f"`context` holds the {_MAX_CONTRASTS} most precise of {len(contrasts):,} shifts."
            )
            contrasts.sort(key=lambda x: -choices[x[0]] - choices[x[1]])
        return np.array(contrasts[:_MAX_CONTRASTS], dtype=np.int64).reshape(-1, 4).T


def build_ranking_checks(fit: Fit[RankingData], by: Sequence[str]) -> CheckSpecification:
    data, predictor = fit.data, fit.predictor(new_people=True)
    items = pd.DataFrame({"item": data.items})
    statistics = [
        CheckStatistic("ranks", items, partial(_average_by_item, _compute_midranks)),
        CheckStatistic("first", items, partial(_average_by_item, _compute_first_shares)),
        CheckStatistic("disagreement", items, _compute_rank_sd),
        _build_pair_check(data),
    ]
    if data.tie_sizes and isinstance(fit.model, PlackettLuce) and fit.model.ties:
        statistics.append(CheckStatistic("ties", items, partial(_average_by_item, _flag_ties)))
    if by:
        statistics.append(_build_group_check(data, list(by)))
    cost = 100 * int(data.times @ data.sizes)
    return CheckSpecification(
        data, lambda draws, rng: (predictor.simulate(x, rng) for x in draws), statistics, cost
    )


def _compute_midranks(data: RankingData) -> Floats:
    return data.place_of_row + (data.tier_size + 1) / 2


def _compute_first_shares(data: RankingData) -> Floats:
    return (data.place_of_row == 0) / data.tier_size


def _flag_ties(data: RankingData) -> Floats:
    return ((data.tier_size > 1) & ~data.is_unranked).astype(float)


def _compute_rank_sd(data: RankingData) -> Floats:
    mean = _average_by_item(_compute_midranks, data)[data.item_of_row]
    return np.sqrt(_average_by_item(lambda x: (_compute_midranks(x) - mean) ** 2, data))


def _average_by_item(compute_values: Callable[[RankingData], Floats], data: RankingData) -> Floats:
    return _average_by_group(data, compute_values(data), data.item_of_row, len(data.items))


def _average_by_group(data: RankingData, values: Floats, group: Ints, size: int) -> Floats:
    counts = data.times[data.ranking_of_row]
    with np.errstate(invalid="ignore"):
        return np.bincount(group, counts * values, size) / np.bincount(group, counts, size)


def _build_pair_check(data: RankingData) -> CheckStatistic[RankingData]:
    """Check how often one item is ranked above another, among the most frequent items."""
    offered = np.bincount(data.item_of_row, data.times[data.ranking_of_row], len(data.items))
    frequent = np.sort(np.argsort(-offered, kind="stable")[:_MAX_PAIRED_ITEMS])
    codes = np.full(len(data.items), len(frequent))  # All other items share the last code.
    codes[frequent] = np.arange(len(frequent))

    def count_pair_wins(rankings: RankingData) -> Floats:
        rows = codes[rankings.item_of_row], rankings.place_of_row
        return count_wins(*rows, rankings.starts, rankings.times, len(frequent) + 1)[:-1, :-1]

    observed_wins = count_pair_wins(data)
    a, b = np.nonzero(np.triu(observed_wins + observed_wins.T, 1))

    def compute_win_shares(rankings: RankingData) -> Floats:
        wins = count_pair_wins(rankings)
        with np.errstate(invalid="ignore"):
            return wins[a, b] / (wins[a, b] + wins[b, a])

    labels = pd.DataFrame({"item": data.items[frequent[a]], "above": data.items[frequent[b]]})
    return CheckStatistic("pairs", labels, compute_win_shares)


def _build_group_check(data: RankingData, columns: list[str]) -> CheckStatistic[RankingData]:
    """Check the mean rank for each combination of the columns' values."""
    groups = require_columns(data.frame, columns).groupby(columns, dropna=False)
    labels = groups.size().index.to_frame(index=False)
    if len(labels) > _MAX_GROUPS or data.roles.task in columns:
        raise ModelError(
            f"by={columns} must make at most {_MAX_GROUPS:,} groups, each of which spans rankings. "
            "Name columns with fewer values."
        )

    def compute_mean_ranks(rankings: RankingData) -> Floats:
        frame = require_columns(rankings.frame, columns)
        group = frame.groupby(columns, dropna=False).ngroup().to_numpy()
        return _average_by_group(rankings, _compute_midranks(rankings), group, len(labels))

    return CheckStatistic("groups", labels, compute_mean_ranks)
