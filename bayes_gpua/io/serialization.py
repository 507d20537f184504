"""Serialize labels to JSON and DataFrames to xarray, preserving types without pickle."""

import datetime
import json
from collections.abc import Callable, Iterable
from decimal import Decimal
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
import pyarrow as pa

from bayes_gpua.errors import ChoiceDataError

if TYPE_CHECKING:
    import xarray as xr

# Tag in the file: (type, encoder, decoder). A subclass precedes its base class.
_CODECS: dict[str, tuple[type, Callable[[Any], Any], Callable[[Any], Any]]] = {
    "timestamp": (datetime.datetime, lambda x: x.isoformat(), pd.Timestamp),
    "date": (datetime.date, lambda x: x.isoformat(), datetime.date.fromisoformat),
    "time": (datetime.time, lambda x: x.isoformat(), datetime.time.fromisoformat),
    "timedelta": (datetime.timedelta, lambda x: pd.Timedelta(x).isoformat(), pd.Timedelta),
    "period": (pd.Period, lambda x: [str(x), x.freqstr], lambda x: pd.Period(*x)),
    "decimal": (Decimal, str, Decimal),
    "float": (float, repr, float),
    "bytes": (bytes, bytes.hex, bytes.fromhex),
    "tuple": (tuple, lambda x: serialize_labels(x), lambda x: tuple(deserialize_labels(x))),
    "interval": (
        pd.Interval,
        lambda x: serialize_labels([x.left, x.right, x.closed]),
        lambda x: pd.Interval(*deserialize_labels(x)),
    ),
}


def serialize_label(label: Any) -> Any:
    """Convert a label to a JSON value. A type that JSON lacks becomes `{tag: value}`."""
    if label is None or label is pd.NA or label is pd.NaT:
        return None
    if isinstance(label, np.datetime64 | np.timedelta64):
        label = pd.Index([label])[0]
    elif isinstance(label, np.generic):
        label = label.item()
    if isinstance(label, str | int) or (isinstance(label, float) and np.isfinite(label)):
        return label
    for tag, (label_type, encode, _) in _CODECS.items():
        if isinstance(label, label_type):
            return {tag: encode(label)}
    raise ChoiceDataError(
        f"A {type(label).__name__} cannot be saved as a label. Use text, a number or a date."
    )


def deserialize_label(stored: Any) -> Any:
    if not isinstance(stored, dict):
        return stored
    ((tag, value),) = stored.items()
    return _CODECS[tag][2](value)


def serialize_labels(labels: Iterable[Any]) -> list[Any]:
    return [serialize_label(label) for label in labels]


def deserialize_labels(stored: Iterable[Any]) -> list[Any]:
    return [deserialize_label(label) for label in stored]


def serialize_frame(frame: pd.DataFrame) -> xr.Dataset:
    """Store the columns, without the index, as the bytes of an Arrow IPC file in "table".

    NetCDF itself has no categorical, nullable or mixed types, and restricts variable names.
    """
    import xarray as xr

    columns, metadata = {}, []
    for index, (name, column) in enumerate(frame.reset_index(drop=True).items()):
        entry = {"name": serialize_label(name)}
        if isinstance(column.dtype, pd.CategoricalDtype):
            entry["levels"] = serialize_labels(column.cat.categories)
            entry["ordered"], column = column.cat.ordered, column.cat.codes
        elif column.dtype == object:  # May mix types, as the options 1, 2 and "none" do.
            codes, values = pd.factorize(column)
            entry["values"], column = serialize_labels(values), pd.Series(codes)
        elif isinstance(column.dtype, pd.ArrowDtype):
            entry["arrow"] = True
        columns[str(index)] = column
        metadata.append(entry)
    table = pa.Table.from_pandas(pd.DataFrame(columns), preserve_index=False)
    table = table.replace_schema_metadata(table.schema.metadata | {b"notes": json.dumps(metadata)})
    sink, options = pa.BufferOutputStream(), pa.ipc.IpcWriteOptions(compression="zstd")
    with pa.ipc.new_file(sink, table.schema, options=options) as writer:
        writer.write_table(table)
    return xr.Dataset({"table": ("table_byte", np.frombuffer(sink.getvalue(), dtype=np.uint8))})


def deserialize_frame(dataset: xr.Dataset) -> pd.DataFrame:
    table = pa.ipc.open_file(dataset["table"].to_numpy().tobytes()).read_all()
    table.validate(full=True)
    metadata = json.loads(table.schema.metadata[b"notes"])
    frame = table.to_pandas()
    for key, entry in zip(table.column_names, metadata, strict=True):
        if "levels" in entry:
            levels = pd.Index(deserialize_labels(entry["levels"]), tupleize_cols=False)
            frame[key] = pd.Categorical.from_codes(frame[key], levels, entry["ordered"])
        elif "values" in entry:
            values = pd.Series([*deserialize_labels(entry["values"]), None], dtype=object)
            frame[key] = values.take(frame[key]).reset_index(drop=True)
        elif "arrow" in entry:
            frame[key] = pd.arrays.ArrowExtensionArray(table[key])
    return frame.set_axis(deserialize_labels(entry["name"] for entry in metadata), axis="columns")
