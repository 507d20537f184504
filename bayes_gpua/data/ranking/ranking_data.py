"""`RankingData`: validated rankings, stored as flat arrays with one row per offered item."""

import hashlib
import json
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, Self

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from bayes_gpua.arrays import Bools, Floats, Ints, compute_offsets, concatenate_ranges
from bayes_gpua.data.choice.choice_data import ChoiceData
from bayes_gpua.data.column_roles import ColumnRoles
from bayes_gpua.data.ranking import readers
from bayes_gpua.data.ranking.rows import check_row_count, resolve_partial_rankings
from bayes_gpua.data.scenarios import match_attribute_names
from bayes_gpua.data.source_rows import SourceRows, attach_source, take_frame_rows
from bayes_gpua.errors import ChoiceDataError
from bayes_gpua.io import tables
from bayes_gpua.io.serialization import deserialize_label, serialize_label
from bayes_gpua.io.stored_types import register_stored_type
from bayes_gpua.io.tables import find_label_indices, format_count, format_values, make_unique_name

if TYPE_CHECKING:
    import xarray as xr

_STORED_ARRAYS = ("place_of_row", "is_unranked", "counts")


@register_stored_type("RankingData")
@dataclass(frozen=True, eq=False, repr=False)
class RankingData:
    """Rankings: complete, top-k, of a subset, with ties, pairwise, or best-worst (MaxDiff).

    Construct one with a `from_` method or `read_preflib`; the constructor validates nothing. If
    some items are not ranked, `partial` must state why: "top" if they rank below the ranked
    items, or "subset" if they were not offered.

    Attributes:
        frame: One row per offered item of each ranking, best first, with its attributes.
        roles: The columns that identify the ranking (`task`), the item (`option`) and the person.
        starts: Row offsets: ranking r has rows `starts[r]` to `starts[r + 1]`, exclusive.
        place_of_row: Each row's zero-based position: the number of rows that its ranking places
            strictly above it. Rows of equal position form a *tier*.
        is_unranked: Whether each row is in a tier whose internal order is unobserved. Any other
            tier of several rows is a tie.
        counts: The frequency of each ranking, or `None` for choice sets without responses.
        reading: The reader's arguments, which `like` reuses.
        source: The rows' origin in the long table that was read, whose index `frame` keeps.

    Example:
        >>> import bayes_gpua as bg
        >>> data = bg.RankingData.from_orders([["a", "b", "c"], ["b", {"a", "c"}]])
        >>> data.n_rankings, data.tie_sizes
        (2, (2,))
    """

    frame: pd.DataFrame
    roles: ColumnRoles
    starts: Ints
    place_of_row: Ints
    is_unranked: Bools
    counts: Floats | None
    reading: Mapping[str, Any] = field(default_factory=dict)
    source: SourceRows | None = None

    @classmethod
    def from_orders(
        cls,
        orders: Any,
        *,
        partial: str | None = None,
        items: Iterable[Any] | None = None,
        counts: ArrayLike | None = None,
        persons: ArrayLike | None = None,
    ) -> Self:
        """Read lists of items, best first, such as `[["a", "b", "c"], ["b", {"a", "c"}]]`.

        Args:
            orders: Lists, in which a set is a tie; a table or array with one column per position;
                or a mapping from each order, as a tuple, to its count.
            partial: "top" if omitted items rank below the others; "subset" if they were not
                offered.
            items: All item labels, needed only if some appear in no order.
            counts: The frequency of each order.
            persons: The person who gave each order.

        Returns:
            The validated rankings.

        Raises:
            ChoiceDataError: If an order repeats an item, has a gap or an unknown item, or is
                incomplete while `partial` is None, or if `counts` or `persons` is invalid.
        """
        rows, frequencies = readers.read_orders(orders, items, counts, persons)
        rankings = resolve_partial_rankings(rows, frequencies, partial)
        return cls(*rankings, {"partial": partial})._reset_index()

    @classmethod
    def from_long(
        cls,
        frame: Any,
        *,
        ranking: str,
        item: str,
        rank: str | None = None,
        partial: str | None = None,
        items: Iterable[Any] | None = None,
        person: str | None = None,
        count: str | None = None,
        available: str | None = None,
    ) -> Self:
        """Read a table with one row per item of each ranking. Other columns are attributes.

        Args:
            frame: A pandas, Polars or Arrow table, with rows in any order.
            ranking: The column that identifies the ranking. It may restart for each `person`.
            item: The column of item labels.
            rank: The column of ranks: 1 for the best, equal for a tie, and blank if unranked.
                Without it, the rows are choice sets to simulate.
            partial: "top", "subset", or "top of shown": items with a blank rank are below the
                ranked ones, and items without a row were not offered.
            items: All item labels, needed only if some have no row.
            person: The column that identifies the person.
            count: The column of each ranking's frequency.
            available: The column that flags the offered rows.

        Returns:
            The validated rankings.

        Raises:
            ChoiceDataError: If a column is missing, a rank or count is invalid, an item is
                repeated, or a ranking is incomplete while `partial` is None.
        """
        roles = ColumnRoles(ranking, item, person=person, available=available)
        reading = {"rank": rank, "partial": partial, "count": count, "available": available}
        frame = tables.convert_to_frame(frame)
        rankings = readers.read_long_rankings(frame, roles, rank, count, partial, items)
        return attach_source(cls(*rankings, reading), frame)

    @classmethod
    def from_ranks(
        cls,
        frame: Any,
        *,
        items: Sequence[str] | None = None,
        partial: str | None = None,
        person: str | None = None,
        count: str | None = None,
    ) -> Self:
        """Read a wide table with one row per ranking, in which each item's column holds its rank.

        Args:
            frame: A pandas, Polars or Arrow table, or a two-dimensional array.
            items: The rank columns. By default, all but `person` and `count`.
            partial: "top" or "subset": the meaning of a blank rank.
            person: The column that identifies the person.
            count: The column of each ranking's frequency.

        Returns:
            The validated rankings.

        Raises:
            ChoiceDataError: If a rank is invalid, a rank is blank while `partial` is None, or the
                default `items` appear to include positions or identifiers.
        """
        long, roles, rank = readers.stack_ranks(frame, items, person, count)
        rankings = readers.read_long_rankings(long, roles, rank, count, partial)
        return cls(*rankings, {"partial": partial})._reset_index()

    @classmethod
    def from_pairs(
        cls,
        frame: Any,
        *,
        winner: str,
        loser: str,
        tie: str | None = None,
        person: str | None = None,
        count: str | None = None,
    ) -> Self:
        """Read a table with one row per pairwise comparison.

        Args:
            frame: A pandas, Polars or Arrow table.
            winner: The column that labels the preferred item.
            loser: The column that labels the other item.
            tie: The column that flags ties.
            person: The column that identifies the person.
            count: The column of each comparison's frequency.

        Returns:
            One ranking of two items per row.

        Raises:
            ChoiceDataError: If a column is missing or invalid, or an item is compared with itself.
        """
        long, roles, rank = readers.stack_pairs(frame, winner, loser, tie, person)
        rankings = readers.read_long_rankings(long, roles, rank, count, "subset")
        return cls(*rankings, {"partial": "subset"})._reset_index()

    @classmethod
    def from_best_worst(
        cls,
        frame: Any,
        *,
        ranking: str,
        item: str,
        best: str,
        worst: str,
        person: str | None = None,
        count: str | None = None,
    ) -> Self:
        """Read best-worst (MaxDiff) responses, with one row per item shown in each question.

        Args:
            frame: A pandas, Polars or Arrow table.
            ranking: The column that identifies the question. It may restart for each `person`.
            item: The column of item labels.
            best: The column that flags the best item's row, or holds that item's label.
            worst: The same for the worst item.
            person: The column that identifies the person.
            count: The column of each response's frequency.

        Returns:
            One ranking per question, with the other items unranked between the best and the worst.

        Raises:
            ChoiceDataError: If a column is missing, or a question lacks exactly one best item and
                one different worst item.
        """
        frame, roles = tables.convert_to_frame(frame), ColumnRoles(ranking, item, person=person)
        rankings = readers.read_best_worst(frame, roles, best, worst, count)
        return attach_source(cls(*rankings, {"best": best, "worst": worst, "count": count}), frame)

    def with_attributes(self, table: Any) -> Self:
        """Join item attributes to the rankings.

        Args:
            table: One row per item, labelled by the item column or by the index.

        Returns:
            A copy with the table's columns added.

        Raises:
            ChoiceDataError: If an item lacks exactly one row, or a column already exists.
        """
        name = self.roles.option
        table = tables.match_column_names(tables.convert_to_frame(table), [name])
        table = table.set_index(name) if name in table.columns else table
        if isinstance(table.index, pd.RangeIndex) and table.index.name is None:
            raise ChoiceDataError(f"The table needs a column {name!r} that labels the items.")
        indices = find_label_indices(self.items, table.index)
        repeated = table.index[table.index.duplicated()]
        if invalid := format_values([*repeated, *self.items[indices < 0]]):
            raise ChoiceDataError(f"The table needs exactly one row for item {invalid}.")
        if duplicates := format_values(table.columns.intersection(self.frame.columns)):
            raise ChoiceDataError(f"The rankings already have {duplicates}. Drop or rename it.")
        attributes = table.take(indices[self.item_of_row]).set_axis(self.frame.index)
        return replace(self, frame=pd.concat([self.frame, attributes], axis="columns"))

    def like(self, table: Any, *, choices: bool = True) -> Any:
        """Read new data with the arguments that these rankings were read with.

        Args:
            table: Lists of items, a table with the same columns, or a data object.
            choices: Whether to read responses. If False, a flat list of items is one choice set.

        Returns:
            `RankingData`; or, if `choices` is False, the choice sets as `ChoiceData`, in which to
            predict the top-ranked item.

        Raises:
            ChoiceDataError: If `table` is invalid, or is a table of responses while these
                rankings did not come from `from_long` or `from_best_worst`.
        """
        if isinstance(table, RankingData):
            table = match_attribute_names(self.frame.columns, table)
            return table if choices else table.line_ups
        is_sequence = isinstance(table, list | tuple | np.ndarray | pd.Index)
        is_list = is_sequence and not any(isinstance(entry, Mapping) for entry in table[:1])
        if not choices or isinstance(table, ChoiceData):
            table = self._build_choice_set(table) if is_list else table
            roles = replace(self.roles, available=self.reading.get("available"))
            return replace(self.subset([0]).line_ups, roles=roles).like(table, choices=choices)
        if is_list:
            data = self.from_orders(table, partial=self.reading.get("partial"), items=self.items)
            frame = data.frame.set_axis([self.roles.task, self.roles.option], axis="columns")
            data = replace(data, frame=frame, roles=replace(self.roles, person=None))
            return data.with_attributes(self.item_attributes)
        if not (self.reading.get("rank") or self.reading.get("best")):
            raise ChoiceDataError("Read the new table into RankingData, as for the training data.")
        frame = tables.convert_to_frame(table)
        arguments = {"person": self.roles.person, **self.reading}
        for role in ("person", "count", "available"):
            if find_label_indices([arguments.get(role)], frame.columns)[0] < 0:
                arguments.pop(role, None)
        if arguments.get("partial") == "top":
            arguments["items"] = self.items
        read_rankings: Any = self.from_best_worst if "best" in arguments else self.from_long
        return read_rankings(frame, ranking=self.roles.task, item=self.roles.option, **arguments)

    @cached_property
    def line_ups(self) -> ChoiceData:
        """The choice set of each ranking, as `ChoiceData` without responses."""
        return ChoiceData(self.frame, self.roles, self.starts, source=self.source)

    @cached_property
    def items(self) -> pd.Index:
        """All item labels, including those that appear in no ranking."""
        return self.frame[self.roles.option].cat.categories

    @cached_property
    def item_of_row(self) -> Ints:
        """Each row's index into `items`."""
        return self.frame[self.roles.option].cat.codes.to_numpy(dtype=np.int64)

    @cached_property
    def item_attributes(self) -> pd.DataFrame:
        """One row per item, with the attribute columns that are constant within every item."""
        by_item = self.frame.drop(columns=self.roles.columns).groupby(self.item_of_row)
        table = by_item.first().loc[:, by_item.nunique(dropna=False).max() == 1]
        return table.reindex(range(len(self.items))).set_axis(self.items.rename(self.roles.option))

    @property
    def n_rankings(self) -> int:
        """The number of stored rankings, ignoring `counts`."""
        return len(self.starts) - 1

    @property
    def n_rows(self) -> int:
        """The number of offered items, summed over rankings."""
        return len(self.place_of_row)

    @property
    def n_choices(self) -> int:
        """The number of responses: the sum of `counts`."""
        return 0 if self.counts is None else int(self.counts.sum())

    @property
    def times(self) -> Floats:
        """Each ranking's frequency: `counts`, or ones if there are no responses."""
        return np.ones(self.n_rankings) if self.counts is None else self.counts

    @property
    def sizes(self) -> Ints:
        """The number of offered items in each ranking."""
        return self.line_ups.sizes

    @property
    def ranking_of_row(self) -> Ints:
        """Each row's ranking index."""
        return self.line_ups.task_of_row

    @cached_property
    def first_of_tier(self) -> Ints:
        """For each row, the index of the first row of its tier."""
        return self.starts[self.ranking_of_row] + self.place_of_row

    @cached_property
    def tier_size(self) -> Ints:
        """For each row, the number of rows in its tier."""
        return np.bincount(self.first_of_tier)[self.first_of_tier]

    @cached_property
    def tie_sizes(self) -> tuple[int, ...]:
        """The distinct sizes of the observed ties, in increasing order."""
        return tuple(np.unique(self.tier_size[(self.tier_size > 1) & ~self.is_unranked]).tolist())

    @cached_property
    def is_worst(self) -> Bools:
        """Whether each row is a "worst" response: a ranked row below an unranked tier."""
        return np.append(False, self.is_unranked[:-1]) & ~self.is_unranked & (self.place_of_row > 0)

    @property
    def persons(self) -> pd.Index | None:
        """The distinct person labels, sorted, or `None` without a person column."""
        return self.line_ups.persons

    @property
    def person_of_ranking(self) -> Ints | None:
        """Each ranking's index into `persons`."""
        return self.line_ups.person_of_task

    @property
    def is_panel(self) -> bool:
        """Whether any person gave more than one ranking."""
        person = self.person_of_ranking
        return person is not None and bool(np.bincount(person, self.times).max() > 1)

    @cached_property
    def distinct(self) -> tuple[RankingData, Ints]:
        """The unique rankings with counts summed over persons, and each ranking's index there."""
        keys = self._hash_rankings(pd.util.hash_array(np.arange(1, len(self.items) + 1)))
        _, indices, inverse = np.unique(keys, return_index=True, return_inverse=True)
        if len(indices) == self.n_rankings:
            return self, np.arange(self.n_rankings)
        return replace(self.subset(indices), counts=np.bincount(inverse, self.times)), inverse

    def subset(self, rankings: ArrayLike) -> Self:
        """Select rankings.

        Args:
            rankings: Indices, or a boolean mask.

        Returns:
            The selected rankings, with `items` unchanged.

        Raises:
            ChoiceDataError: If the selection is empty.
        """
        indices = np.arange(self.n_rankings)[np.asarray(rankings)] if np.size(rankings) else []
        if len(indices) == 0:
            raise ChoiceDataError("The subset has no rankings. Select at least one.")
        rows = concatenate_ranges(self.starts[indices], self.sizes[indices])
        return replace(
            take_frame_rows(self, rows),
            starts=compute_offsets(self.sizes[indices]),
            place_of_row=self.place_of_row[rows],
            is_unranked=self.is_unranked[rows],
            counts=None if self.counts is None else self.counts[indices],
        )

    def with_counts(self, counts: Floats) -> Self:
        """Replace the frequencies of the rankings.

        Args:
            counts: One frequency per ranking.

        Returns:
            A copy with these counts, without the rankings whose count is 0.

        Raises:
            ChoiceDataError: If every count is 0.
        """
        return replace(self, counts=counts).subset(counts > 0)

    def one_each(self) -> Self:
        """Disaggregate the data, repeating each ranking by its count.

        Returns:
            A copy in which every count is 1.

        Raises:
            ChoiceDataError: If the result would exceed 20 million rows.
        """
        if (self.times == 1).all():
            return replace(self, counts=self.times)
        check_row_count(int(self.times @ self.sizes), "Use a sample of the rankings.")
        data = self.subset(np.repeat(np.arange(self.n_rankings), self.times.astype(np.int64)))
        data = data._reset_index()
        frame, roles = data.frame.copy(deep=False), data.roles
        if roles.task == roles.person:
            roles = replace(roles, task=make_unique_name("ranking", frame))
        frame[roles.task] = data.ranking_of_row
        return replace(data, frame=frame, roles=roles, counts=np.ones(data.n_rankings))

    def sorted_by(self, score: Floats) -> Self:
        """Reorder the items of each ranking, keeping its tier structure.

        Args:
            score: One value per row; the highest ranks first.

        Returns:
            A copy with the new responses.
        """
        order = np.lexsort([-score, self.ranking_of_row])
        return take_frame_rows(self, order)

    def keep(self, columns: Iterable[str]) -> Self:
        """Select attribute columns.

        Args:
            columns: The columns to keep, in addition to those in `roles`.

        Returns:
            A copy without the other columns.
        """
        return replace(self, frame=self.line_ups.keep(columns).frame)

    def to_frame(self) -> pd.DataFrame:
        """Convert the data to a long table.

        Returns:
            `frame` with, if there are responses, a `rank` (blank if unranked) and a `count`.
        """
        frame = self.frame.copy(deep=False)
        if self.counts is not None:
            rank = pd.Series(self.place_of_row + 1, frame.index, "Int64").mask(self.is_unranked)
            frame[make_unique_name("rank", frame)] = rank
            frame[make_unique_name("count", frame)] = self.counts.astype(int)[self.ranking_of_row]
        return frame

    def fingerprint(self) -> str:
        """Hash the rankings, counts and persons in order, ignoring attributes.

        Returns:
            A SHA-256 digest in hexadecimal.
        """
        parts = [self._hash_rankings(tables.hash_labels(self.items)), self.times]
        if self.persons is not None:
            parts.append(tables.hash_labels(self.persons)[self.person_of_ranking])
        return hashlib.sha256(b"".join(part.tobytes() for part in parts)).hexdigest()

    def to_dataset(self) -> xr.Dataset:
        """Serialize the data.

        Returns:
            A Dataset that can be written to NetCDF and read by `from_dataset`.
        """
        dataset = self.line_ups.to_dataset()
        for name in _STORED_ARRAYS:
            if (values := vars(self)[name]) is not None:
                dataset[f"ranking_{name}"] = (f"ranking_{name}_index", values)
        reading = {name: serialize_label(value) for name, value in self.reading.items()}
        return dataset.assign_attrs(reading=json.dumps(reading))

    @classmethod
    def from_dataset(cls, dataset: xr.Dataset) -> Self:
        """Deserialize rankings.

        Args:
            dataset: The result of `to_dataset`.

        Returns:
            The rankings.
        """
        base, stored = ChoiceData.from_dataset(dataset), json.loads(dataset.attrs["reading"])
        arrays: dict[str, Any] = {name: dataset.get(f"ranking_{name}") for name in _STORED_ARRAYS}
        arrays = {name: x if x is None else x.to_numpy() for name, x in arrays.items()}
        reading = {name: deserialize_label(value) for name, value in stored.items()}
        arrays |= {"reading": reading, "source": base.source}
        return cls(base.frame, base.roles, base.starts, **arrays)

    def __repr__(self) -> str:
        total = format_count(int(self.times.sum()), "ranking" if self.n_choices else "choice set")
        unranked = "between the best and the worst" if self.is_worst.any() else "below the top"
        attributes = self.frame.columns.difference(self.roles.columns, sort=False)
        details = {
            "items": format_values(self.items, 10),
            "unranked items": self.is_unranked.any() and unranked,
            "ties": self.tie_sizes and f"of up to {max(self.tie_sizes)} items",
            "persons": self.persons is not None and f"{len(self.persons):,}",
            "columns": format_values(attributes, 20),
        }
        size = tables.format_range(self.sizes)
        if self.is_unranked.any() and not self.is_worst.any():
            top = tables.format_range(np.bincount(self.ranking_of_row, ~self.is_unranked))
            is_complete = (self.sizes == len(self.items)).all()
            size = f"the top {top}" if is_complete else f"the top {top} of {size}"
        title = f"RankingData: {total} of {size} out of {format_count(len(self.items), 'item')}"
        return "\n".join([title, *(f"  {name}: {text}" for name, text in details.items() if text)])

    def _reset_index(self) -> Self:
        return replace(self, frame=self.frame.reset_index(drop=True), source=None)

    def _hash_rankings(self, item_hashes: np.ndarray) -> np.ndarray:
        tier_codes = (2 * self.place_of_row + self.is_unranked).astype(np.uint64)
        hashes = pd.util.hash_array(item_hashes[self.item_of_row] + tier_codes, categorize=False)
        return np.add.reduceat(hashes, self.starts[:-1])

    def _build_choice_set(self, labels: Any) -> pd.DataFrame:
        table = self.item_attributes
        indices = zip(labels, find_label_indices(labels, table.index), strict=True)
        return table.reindex([x if i < 0 else table.index[i] for x, i in indices]).reset_index()
