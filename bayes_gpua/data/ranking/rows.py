"""Sort the rows of rankings into tiers, after resolving what an unranked item means."""

import warnings
from typing import NamedTuple

import numpy as np
import pandas as pd

from bayes_gpua.arrays import Bools, Floats, Ints, compute_offsets
from bayes_gpua.data.column_roles import ColumnRoles, describe_tasks
from bayes_gpua.errors import ChoiceDataError, DataWarning, format_suggestion
from bayes_gpua.io.tables import format_count

MAX_ITEMS = 5_000
MAX_ROWS = 20_000_000
PARTIAL_MODES = ("top", "subset", "top of shown")

# The leading fields of `RankingData`: frame, roles, starts, place_of_row, is_unranked and counts.
type SortedRankings = tuple[pd.DataFrame, ColumnRoles, Ints, Ints, Bools, Floats | None]


class RankingRows(NamedTuple):
    """One row per item of each ranking. A ranking's rows are contiguous, but not yet sorted."""

    frame: pd.DataFrame  # Indexed by position in the input. Its item column is categorical.
    roles: ColumnRoles
    ranking: Ints  # Each row's ranking index.
    rank: Floats  # Lower is better; NaN if unranked.

    @property
    def item(self) -> pd.Categorical:
        return self.frame[self.roles.option].array

    def select_rows(self, rows: Ints | Bools) -> RankingRows:
        return RankingRows(self.frame.iloc[rows], self.roles, self.ranking[rows], self.rank[rows])

    def describe_rows(self, mask: Bools) -> str:
        """Return text such as "3 rankings (race = 4, 9, 17)"."""
        first_rows = np.flatnonzero(mask)[np.unique(self.ranking[mask], return_index=True)[1]]
        return describe_tasks(self.frame, self.roles, first_rows).replace("task", "ranking", 1)

    def reject_rows(self, mask: Bools, problem: str, remedy: str) -> None:
        if mask.any():
            raise ChoiceDataError(f"{problem} in {self.describe_rows(mask)}.\n{remedy}")


def resolve_partial_rankings(
    rows: RankingRows, counts: Floats, partial: str | None
) -> SortedRankings:
    """Sort rankings that may omit items, as `partial` specifies. `counts` has shape (ranking,)."""
    if partial is not None and partial not in PARTIAL_MODES:
        suggestion = format_suggestion(partial, PARTIAL_MODES)
        raise ChoiceDataError(f"There is no partial={partial!r}. {suggestion}")
    item_count, is_blank = len(rows.item.categories), np.isnan(rows.rank)
    ranked_counts = np.bincount(rows.ranking[~is_blank], minlength=len(counts))
    is_partial = (ranked_counts < item_count) & (ranked_counts > 0) & (counts > 0)
    lacks_rows = is_partial & (np.bincount(rows.ranking, minlength=len(counts)) < item_count)
    # With both absent rows and blank ranks, "top" could refer to either.
    is_ambiguous = lacks_rows.any() and is_blank.any()
    if partial is None or (partial == "top" and is_ambiguous):
        remedy = 'Pass partial="top" if all the others rank below the ranked ones, '
        remedy += 'or partial="subset" if they were not offered.'
        if is_ambiguous:
            remedy += ' For "top", first remove the rows with a blank rank; if only those rank '
            remedy += 'below, pass partial="top of shown".'
        problem = f"Not all {item_count:,} items are ranked"
        rows.reject_rows(is_partial[rows.ranking], problem, remedy)
    if partial == "subset":
        return sort_rankings(rows, counts, is_blank, is_kept=~is_blank)
    if partial == "top" and lacks_rows.any():
        rows = _append_omitted_items(rows, lacks_rows)
    is_blank = np.isnan(rows.rank)
    rows = rows._replace(rank=np.where(is_blank, np.inf, rows.rank))
    return sort_rankings(rows, counts, is_blank)


def sort_rankings(
    rows: RankingRows, counts: Floats, is_unranked: Bools, is_kept: Bools | bool = True
) -> SortedRankings:
    """Sort each ranking, best first. Its unranked rows share one rank, which locates their tier."""
    if (item_count := len(rows.item.categories)) > MAX_ITEMS:
        raise ChoiceDataError(
            f"There are {item_count:,} items, over the limit of {MAX_ITEMS:,}. Check that "
            f"{rows.roles.option!r} labels the items, and keep those that are ranked most often."
        )
    is_kept = is_kept & (counts > 0)[rows.ranking]
    has_comparison = np.bincount(rows.ranking, is_kept, len(counts)) > 1
    has_comparison &= np.bincount(rows.ranking, is_kept & ~is_unranked, len(counts)) > 0
    if not has_comparison.any():
        raise ChoiceDataError("No ranking compares two items. Check the ranks and the counts.")
    if (is_dropped := ~has_comparison & (counts > 0)).any():
        mask, total = is_dropped[rows.ranking], format_count(int(is_dropped.sum()), "ranking")
        dropped = rows.describe_rows(mask) if mask.any() else total
        message = f"Dropped {dropped} in which no two items are compared."
        warnings.warn(message, DataWarning, stacklevel=5)
    order = np.flatnonzero(is_kept & has_comparison[rows.ranking])
    ranking, rank = rows.ranking[order], rows.rank[order]
    if ((rank[1:] <= rank[:-1]) & (ranking[1:] <= ranking[:-1])).any():
        order = order[np.lexsort([rows.item.codes[order], rank, ranking])]
    rows, is_unranked = rows.select_rows(order), is_unranked[order]

    starts = compute_offsets(np.bincount(rows.ranking, minlength=len(counts))[has_comparison])
    is_tier_start = np.append(True, (rows.rank[1:] != rows.rank[:-1]) | (np.diff(rows.ranking) > 0))
    tier = is_tier_start.cumsum() - 1
    positions = np.flatnonzero(is_tier_start)[tier] - np.repeat(starts[:-1], np.diff(starts))
    is_unranked &= np.bincount(tier)[tier] > 1  # A single unranked item has a known position.
    return rows.frame, rows.roles, starts, positions, is_unranked, counts[has_comparison]


def check_row_count(row_count: int, remedy: str) -> None:
    if row_count > MAX_ROWS:
        raise ChoiceDataError(
            f"This needs {row_count:,} rows, one for each item of each ranking or choice, over the "
            f"limit of {MAX_ROWS:,}. {remedy}"
        )


def _append_omitted_items(rows: RankingRows, lacks_rows: Bools) -> RankingRows:
    """Add an unranked row for each item that a ranking flagged in `lacks_rows` omits."""
    frame, item_count = rows.frame, len(rows.item.categories)
    remedy = "Merge equal rankings into counts, or drop rare items."
    check_row_count(len(lacks_rows) * item_count, remedy)
    is_missing = np.tile(lacks_rows[:, None], item_count)
    is_missing[rows.ranking, rows.item.codes] = False
    new_ranking, new_item = np.nonzero(is_missing)
    # Grouping by ranking and then by item: one row of the group of each existing and new row.
    representatives = []
    for groups, new_groups in ((rows.ranking, new_ranking), (rows.item.codes, new_item)):
        row_by_group = np.full(max(is_missing.shape), -1)
        row_by_group[groups] = np.arange(len(groups))
        representatives.append((row_by_group[groups], row_by_group[new_groups]))
    columns = {rows.roles.option: pd.Categorical.from_codes(new_item, dtype=rows.item.dtype)}
    for name in frame.columns.drop(rows.roles.option):
        # A column is copied if it is constant within rankings or within items; else it is blank.
        codes = pd.factorize(frame[name])[0]
        sources = (new for old, new in representatives if (codes == codes[old]).all())
        source = next(sources, np.full(len(new_item), -1))
        columns[name] = pd.Series(frame[name].array.take(source, allow_fill=True))
    frame = pd.concat([frame, pd.DataFrame(columns).set_axis(-1 - np.arange(len(new_item)))])
    ranking = np.append(rows.ranking, new_ranking)
    rank = np.append(rows.rank, np.full(len(new_item), np.nan))
    order = np.argsort(ranking, kind="stable")
    return RankingRows(frame, rows.roles, ranking, rank).select_rows(order)
