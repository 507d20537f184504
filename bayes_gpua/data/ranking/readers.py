"""Read rankings from lists of items, and from long, wide, pairwise and best-worst tables."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from itertools import chain
from typing import Any

import numpy as np
import pandas as pd

from bayes_gpua.arrays import Floats, Ints, compute_offsets, concatenate_ranges
from bayes_gpua.data.choice.long_format import parse_long_table
from bayes_gpua.data.column_roles import ColumnRoles
from bayes_gpua.data.ranking.rows import (
    RankingRows,
    SortedRankings,
    resolve_partial_rankings,
    sort_rankings,
)
from bayes_gpua.errors import ChoiceDataError, format_suggestion
from bayes_gpua.io import tables
from bayes_gpua.io.tables import convert_to_frame, format_values, parse_numbers, require_columns

# A long table, its roles, and the name of its rank column.
type _LongTable = tuple[pd.DataFrame, ColumnRoles, str]

_TIE_TYPES = (set, frozenset, list, tuple)
_FIRST_POSITION_NAME = re.compile(
    r"(rank|choice|place|position|pref[a-z]*)[ _.]?1|(first|1st)([ _.]?(choice|place))?", re.I
)


def read_orders(orders: Any, items: Any, counts: Any, persons: Any) -> tuple[RankingRows, Floats]:
    """Return the rows and each order's count. See `RankingData.from_orders`."""
    if isinstance(orders, Mapping):
        if counts is not None or not all(isinstance(order, tuple) for order in orders):
            raise ChoiceDataError(
                "A mapping must map each order, as a tuple, to its count. For ranks by item, use "
                "from_ranks."
            )
        orders, counts = list(orders), list(orders.values())
    labels, rank, sizes = _flatten_orders(_normalize_orders(orders))
    ranking = np.repeat(np.arange(len(sizes)), sizes)
    frame = pd.DataFrame({"ranking": ranking, "item": _encode_items(labels, items)})
    if persons is not None:
        frame["person"] = _read_order_values(persons, len(sizes), "persons").array.take(ranking)
    roles = ColumnRoles("ranking", "item", person=None if persons is None else "person")
    rows = RankingRows(frame, roles, ranking, rank)

    is_blank = rows.item.codes < 0
    is_gap = np.append(is_blank[:-1] & ~is_blank[1:] & (np.diff(ranking) == 0), False)
    rows.reject_rows(is_gap, "A blank position precedes a filled one", "Fill it in or remove it.")
    rows = rows.select_rows(~is_blank) if is_blank.any() else rows
    rows.reject_rows(
        tables.find_duplicate_pairs(rows.ranking, rows.item.codes, len(rows.item.categories)),
        "An item is repeated",
        "An order lists each item once. If the numbers are ranks, use from_ranks.",
    )
    if counts is None:
        return rows, np.ones(len(sizes))
    return rows, _parse_counts(_read_order_values(counts, len(sizes), "counts"))


def read_long_rankings(
    table: Any,
    roles: ColumnRoles,
    rank: str | None,
    count: str | None,
    partial: str | None,
    items: Any = None,
) -> SortedRankings:
    """See `RankingData.from_long`."""
    rows, counts = _read_rows(table, roles, count, [rank], items)
    if rank is None:
        return *sort_rankings(rows, counts, np.zeros(len(rows.rank), bool))[:-1], None
    rows = _parse_ranks(rows, rank, partial)
    if roles.available is not None:
        # The table states which items were offered, so only a blank rank needs `partial`.
        rows.reject_rows(
            np.isnan(rows.rank) & (partial is None),
            "An available item has no rank",
            'Pass partial="top" if it ranks below the others, or partial="subset" to omit it.',
        )
        partial = "top of shown" if partial in (None, "top") else partial
    return resolve_partial_rankings(rows, counts, partial)


def read_best_worst(
    table: Any, roles: ColumnRoles, best: str, worst: str, count: str | None
) -> SortedRankings:
    """See `RankingData.from_best_worst`."""
    rows, counts = _read_rows(table, roles, count, [best, worst])
    is_best, is_worst = (_parse_selection(rows, name) for name in (best, worst))
    remedy = "Correct or remove those responses."
    rows.reject_rows(is_best + is_worst > 1, "The same item is best and worst", remedy)
    rank = 1.0 + is_worst - is_best
    rows = rows._replace(frame=rows.frame.drop(columns=[best, worst]), rank=rank)
    return sort_rankings(rows, counts, rank == 1)


def stack_ranks(
    table: Any, items: Sequence[str] | None, person: str | None, count: str | None
) -> _LongTable:
    """Convert a table with one rank column per item to long format."""
    frame = convert_to_frame(pd.DataFrame(table) if isinstance(table, np.ndarray) else table)
    frame = require_columns(frame, [person, count, *([] if items is None else items)])
    if items is None:
        items = [name for name in frame.columns if name not in (person, count)]
        _reject_ambiguous_columns(frame[items])
    ranks = frame[list(items)].to_numpy(dtype=object)
    labels = pd.Categorical.from_codes(np.tile(np.arange(len(items)), len(frame)), items)
    return _build_long_table(frame.drop(columns=list(items)), labels, ranks, person)


def stack_pairs(
    table: Any, winner: str, loser: str, tie: str | None, person: str | None
) -> _LongTable:
    """Convert a table with one row per pairwise comparison to long format."""
    frame = require_columns(convert_to_frame(table), [winner, loser, tie, person])
    ranks = np.tile([1, 2], (len(frame), 1))
    if tie is not None:
        ranks[tables.parse_flags(frame[tie])[0]] = 1
    items = pd.Series(frame[[winner, loser]].to_numpy(dtype=object).ravel()).infer_objects()
    frame = frame.drop(columns=[name for name in (winner, loser, tie) if name is not None])
    return _build_long_table(frame, items.array, ranks, person)


def _build_long_table(
    frame: pd.DataFrame, items: Any, ranks: np.ndarray, person: str | None
) -> _LongTable:
    """`frame` has one row per ranking, `ranks` shape (ranking, item), and `items` is flat."""
    ranking, item, rank = (tables.make_unique_name(x, frame) for x in ("ranking", "item", "rank"))
    indices = np.repeat(np.arange(len(ranks)), ranks.shape[1])
    long = frame.take(indices).reset_index(drop=True)
    has_labels = frame.index.is_unique and frame.index.nlevels == 1
    long[ranking] = frame.index[indices] if has_labels else indices
    long[item], long[rank] = items, ranks.ravel()
    return long.set_axis(frame.index[indices]), ColumnRoles(ranking, item, person=person), rank


def _has_position_columns(columns: Iterable[object]) -> bool:
    """Return whether a column has a name such as "first" or "rank 1"."""
    return any(_FIRST_POSITION_NAME.fullmatch(str(name).strip()) for name in columns)


def _reject_ambiguous_columns(frame: pd.DataFrame) -> None:
    if _has_position_columns(frame.columns):
        raise ChoiceDataError(
            f"Columns such as {format_values(frame.columns, 3)} could be positions or items. If a "
            "cell is the item in that position, use from_orders. If it is that item's rank, list "
            "the columns in items=."
        )
    for name, column in frame.items():
        if len(column) > 3 and (np.diff(parse_numbers(column)) == 1).all():
            raise ChoiceDataError(
                f"Column {name!r} holds consecutive integers, so it may be an identifier. Pass it "
                "as person=, or list the rank columns in items=."
            )


def _normalize_orders(orders: Any) -> Any:
    """Return `orders` as an array of shape (order, position), or as a list of sequences."""
    if hasattr(orders, "columns"):  # A pandas, Polars or Arrow table.
        frame = convert_to_frame(orders)
        is_numeric = all(map(pd.api.types.is_numeric_dtype, frame.dtypes))
        if is_numeric and not _has_position_columns(frame.columns):
            raise ChoiceDataError(
                "A table of numbers can hold ranks or orders. If a cell is the rank of its "
                "column's item, use from_ranks. If it is the item in its column's position, pass "
                "table.to_numpy()."
            )
        return frame.to_numpy()
    if isinstance(orders, np.ndarray) and orders.ndim == 2:
        return orders
    orders = list(orders) if pd.api.types.is_list_like(orders) else [orders]
    for order_type in set(map(type, orders)):
        if not issubclass(order_type, list | tuple | range | np.ndarray | pd.Index):
            raise ChoiceDataError(
                f"Each order must be a list of items, best first, not a {order_type.__name__}, as "
                'in [["a", "b", "c"], ["b", {"a", "c"}]]. For ranks by item, use from_ranks.'
            )
    return orders


def _flatten_orders(orders: Any) -> tuple[pd.Series, Floats, Ints]:
    """Return each entry's label and rank, and each order's number of entries."""
    entries: Any
    if isinstance(orders, np.ndarray):
        sizes, entries = np.full(len(orders), orders.shape[1]), orders.ravel()
    else:
        sizes = np.fromiter(map(len, orders), np.int64, len(orders))
        entries = list(chain.from_iterable(orders))
    if not sizes.sum():
        raise ChoiceDataError("There are no orders. Give at least one list of items.")
    rank = concatenate_ranges(np.ones_like(sizes), sizes).astype(float)
    if isinstance(entries, list) and any(issubclass(x, _TIE_TYPES) for x in {*map(type, entries)}):
        tiers = [entry if isinstance(entry, _TIE_TYPES) else [entry] for entry in entries]
        tier_sizes = np.fromiter(map(len, tiers), np.int64, len(tiers))
        sizes = np.diff(compute_offsets(tier_sizes)[compute_offsets(sizes)])
        entries, rank = list(chain.from_iterable(tiers)), np.repeat(rank, tier_sizes)
        if any(isinstance(entry, _TIE_TYPES) for entry in entries):
            raise ChoiceDataError('A tie contains another tie. Flatten it, as in {"a", "b", "c"}.')
    return pd.Series(entries), rank, sizes


def _encode_items(labels: pd.Series, items: Any) -> pd.Categorical:
    """Encode `labels` with `items` as the categories; by default, the sorted distinct labels."""
    codes, observed = tables.factorize_column(labels, sort=True)
    observed = pd.Index(observed.tolist(), tupleize_cols=False)  # The dtype after a save and load.
    if observed.dtype.kind == "f" and (observed % 1 == 0).all():
        observed = observed.astype(np.int64)  # Blanks coerce integer identifiers to floats.
    if items is None:
        return pd.Categorical.from_codes(codes, observed)
    items = pd.Index(list(items))
    if items.has_duplicates or items.hasnans:
        raise ChoiceDataError("items= has a blank or repeated label. List each item once.")
    indices = tables.find_label_indices(observed, items)
    if len(unknown := observed[indices < 0]):
        raise ChoiceDataError(
            f"The rankings hold {format_values(unknown)}, which is not among the items. "
            + format_suggestion(unknown[0], items)
        )
    return pd.Categorical.from_codes(np.append(indices, -1)[codes], items)


def _read_order_values(values: Any, order_count: int, name: str) -> pd.Series:
    column = pd.Series(list(values) if pd.api.types.is_list_like(values) else [], name=name)
    if len(column) != order_count or column.isna().any():
        raise ChoiceDataError(f"{name}= needs a value for each of the {order_count:,} orders.")
    return column


def _parse_counts(column: pd.Series) -> Floats:
    counts = parse_numbers(column)
    if (is_invalid := ~tables.is_count(counts)).any():
        raise ChoiceDataError(
            f"{column.name!r} holds {format_values(column[is_invalid].unique())}. A count must be "
            "a whole number, 0 or more."
        )
    return counts


def _read_rows(
    table: Any, roles: ColumnRoles, count: str | None, responses: list[Any], items: Any = None
) -> tuple[RankingRows, Floats]:
    """Return the available rows, ranked in table order, and each ranking's count."""
    names = [name for name in (*responses, count) if name is not None]
    frame = require_columns(convert_to_frame(table), [*roles.columns, *names])
    if len({*names} - {*roles.columns}) < len(names):
        raise ChoiceDataError(f"One of {format_values(names)} is given twice. Use one column each.")
    if roles.available is not None and responses[0] is not None:
        is_available, is_blank = tables.parse_flags(frame[roles.available])
        is_ranked = parse_numbers(frame[responses[0]]) > 0
        if len(invalid := frame[roles.task][~is_available & ~is_blank & is_ranked].unique()):
            raise ChoiceDataError(
                f"An unavailable item is ranked where {roles.task} = {format_values(invalid)}. "
                f"Leave its rank blank, or correct column {roles.available!r}."
            )
    frame, roles, starts, _ = parse_long_table(frame, roles, index_by_position=True)
    frame = frame.drop(columns=[] if roles.available is None else [roles.available])
    frame[roles.option] = _encode_items(frame[roles.option], items)
    ranking = np.repeat(np.arange(len(starts) - 1), np.diff(starts))
    rank = np.arange(len(frame), dtype=float)
    rows = RankingRows(frame, replace(roles, available=None), ranking, rank)
    if count is None:
        return rows, np.ones(len(starts) - 1)
    counts = _parse_counts(frame[count])
    problem, remedy = f"Column {count!r} differs between items", "Give each ranking one count."
    rows.reject_rows(counts != counts[starts[:-1]][ranking], problem, remedy)
    return rows._replace(frame=frame.drop(columns=count)), counts[starts[:-1]]


def _parse_ranks(rows: RankingRows, name: str, partial: str | None) -> RankingRows:
    column, item_count = rows.frame[name], len(rows.item.categories)
    rank = parse_numbers(column)

    def reject_ranks(mask: np.ndarray, problem: str, remedy: str) -> None:
        problem = f"A rank is {format_values(column[mask].unique(), 3)}{problem}"
        rows.reject_rows(mask, problem, f"Leave unranked items blank. {remedy}")

    is_text = np.isnan(rank) & column.notna().to_numpy()
    is_text[is_text] = column[is_text].astype(str).str.strip() != ""
    reject_ranks(is_text, ", not a number,", "If the cells name items, use from_orders.")
    reject_ranks(rank < 1, "", "Ranks count from 1, the best. Add 1 if they count from 0.")
    remedy = "Convert scores, times or ranks among more items to ranks with pandas' rank()."
    reject_ranks(rank > item_count, f", with only {item_count:,} items,", remedy)
    if partial in ("top", "top of shown"):
        rows.reject_rows(
            rank > np.bincount(rows.ranking, ~np.isnan(rank))[rows.ranking],
            "The ranks skip a position, so the unranked items cannot all be below them,",
            'Close the gap, or use partial="subset". For a best and a worst, use from_best_worst.',
        )
    return rows._replace(frame=rows.frame.drop(columns=name), rank=rank)


def _parse_selection(rows: RankingRows, name: str) -> Ints:
    """Return 1 for the row that column `name` flags or labels in each ranking, and 0 elsewhere."""
    try:
        counts = parse_long_table(rows.frame, replace(rows.roles, choice=name)).counts
    except ChoiceDataError as error:
        # The remedy for choice data names arguments that `from_best_worst` lacks.
        problem = str(error).partition("\n")[0]
        raise ChoiceDataError(
            f"{problem}\nColumn {name!r} must flag or name exactly one item of each question. "
            "Remove the questions that were skipped."
        ) from None
    return np.asarray(counts, dtype=np.int64)
