"""Map the rows of a data object back to the user's long table, so that results align with it."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

from bayes_gpua.arrays import Bools, Ints
from bayes_gpua.io.tables import require_columns

_LABEL_ROLES = ("person", "task", "option")


@dataclass(frozen=True, eq=False)
class SourceRows:
    """The origin of each row of a data object.

    Attributes:
        index: The table's index.
        positions: Each row's position in the table. Rows that the reader added count down from -1.
        dropped: The labels of the table's other rows, such as unavailable ones, by position.
        is_scenario: Whether the table was read only to be predicted.
    """

    index: pd.Index
    positions: Ints
    dropped: pd.DataFrame | None = None
    is_scenario: bool = False


def take_frame_rows(data: Any, rows: Ints) -> Any:
    """Select rows of a data object's `frame` and `source`. The caller updates its other arrays."""
    if data.source is None:
        return replace(data, frame=data.frame.take(rows).reset_index(drop=True))
    source = replace(data.source, positions=data.source.positions[rows], dropped=None)
    return replace(data, frame=data.frame.take(rows), source=source)


def take_index_labels(index: pd.Index, positions: Ints) -> pd.Index:
    """Like `index.take`, but a negative position gets a negative label that `index` lacks."""
    if (lowest := positions.min()) < 0:
        offset = min(index.min(), 0) if index.dtype.kind in "if" else 0
        added = pd.Index(np.arange(lowest, 0) + offset)
        added = pd.MultiIndex.from_arrays([added] * index.nlevels) if index.nlevels > 1 else added
        index = index.append(added.set_names(index.names))
    return index.take(positions)


def attach_source(data: Any, table: pd.DataFrame, *, is_scenario: bool = False) -> Any:
    """Give `data`, whose frame is indexed by position in `table`, the index of `table`."""
    positions = data.frame.index.to_numpy()
    # pandas cannot group by a name that is both an index level and a column.
    names = [None if x in {*data.frame, *_LABEL_ROLES} else x for x in table.index.names]
    columns = {role: x for role, x in data.roles.column_by_role.items() if role in _LABEL_ROLES}
    rows = np.flatnonzero(np.bincount(positions[positions >= 0], minlength=len(table)) == 0)
    labels = require_columns(table.take(rows), columns.values())
    dropped = pd.DataFrame({role: labels[x].array for role, x in columns.items()}, index=rows)
    source = SourceRows(table.index.set_names(names), positions, dropped, is_scenario)
    frame = data.frame.set_axis(take_index_labels(source.index, positions))
    return replace(data, frame=frame, source=source)


def align_with_table(
    result: pd.DataFrame, data: Any, *, fill: float = np.nan, is_kept: Bools | slice = slice(None)
) -> pd.DataFrame:
    """Give `result`, which has the rows of `data`, those of its table where necessary.

    That is so for scenarios, and where pandas cannot align by label because the index has
    duplicates. A dropped row has `fill` in each column of values. `is_kept` selects rows of `data`.
    """
    result, source = result[is_kept], data.source
    if source is None or not (source.is_scenario or source.index.has_duplicates):
        return result
    positions = source.positions[is_kept]
    if source.dropped is not None and len(source.dropped):
        dropped = source.dropped.reindex(columns=result.columns, fill_value=fill)
        result = pd.concat([result, dropped], ignore_index=True)
        positions = np.append(positions, dropped.index)
    # An added row stays behind its predecessor.
    order = np.argsort(pd.Series(positions).mask(positions < 0).ffill().to_numpy(), kind="stable")
    return result.take(order).set_axis(take_index_labels(source.index, positions[order]))
