"""The file format of a fit: NetCDF, with arrays as variables and everything else as JSON.

Format 2 adds a SHA-256 digest of the content and structured messages to format 1, and states
`outside` on the user's columns.
"""

import hashlib
import json
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import fields, is_dataclass
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol, runtime_checkable

import numpy as np

from bayes_gpua.errors import FitFileError
from bayes_gpua.inference.diagnostics import Note
from bayes_gpua.inference.draws import Draws
from bayes_gpua.io.serialization import deserialize_label, serialize_label
from bayes_gpua.io.stored_types import (
    get_function_by_tag,
    get_function_tag,
    get_type_by_class,
    get_type_by_tag,
)
from bayes_gpua.results.arviz_export import GROUP_BY_FIELD, build_tree
from bayes_gpua.results.migrations import migrate_format_1_draws
from bayes_gpua.results.protocols import ModelState, ObservedData, PredictiveModel

if TYPE_CHECKING:
    import xarray as xr

FORMAT_VERSION = 2


@runtime_checkable
class _DictConvertible(Protocol):
    """A class that defines its own JSON form, and restores it with `from_dict`."""

    def to_dict(self) -> dict[str, Any]: ...

    @classmethod
    def from_dict(cls, content: dict[str, Any]) -> Any: ...


def encode_fit(
    model: PredictiveModel,
    state: ModelState,
    data: ObservedData,
    draws: Draws,
    method: str,
    notes: Sequence[Note],
) -> memoryview:
    import xarray as xr

    description = {
        "model": model,
        "state": state,
        "method": method,
        "notes": notes,
        "labels": {"dims": draws.dims, "coords": draws.coords, "unlisted": draws.unlisted},
        "importance": draws.importance,
        "data": get_type_by_class(type(data)).tag,
        "is_plug_in": draws.is_plug_in,
        "sampler": draws.sampler,
    }
    # A variable, since HDF5 limits the size of an attribute.
    text = np.frombuffer(json.dumps(_encode_value(description)).encode(), dtype=np.uint8)
    tree = build_tree(draws).assign(
        training_data=xr.DataTree(data.to_dataset()),
        description=xr.DataTree(xr.Dataset({"json": ("byte", text)})),
    )
    tree.attrs = {"bayes_gpua_format": FORMAT_VERSION, "sha256": compute_digest(tree)}
    # HDF5 crashes after a failed write, so it writes to memory. Its finalizers swallow Ctrl-C,
    # which Python delivers to the main thread only.
    with ThreadPoolExecutor(1) as executor:
        return executor.submit(tree.to_netcdf, engine="h5netcdf").result()


def read_fit(path: str | PathLike[str]) -> tuple[Any, ...]:
    """The arguments of `Fit`. Only classes with a registered tag are constructed."""
    import xarray as xr

    tree = xr.load_datatree(Path(path).expanduser(), engine="h5netcdf", phony_dims="access")
    version = tree.attrs["bayes_gpua_format"]
    if version > FORMAT_VERSION:
        raise FitFileError(
            f"{path} has format {version}, and this release reads up to {FORMAT_VERSION}. "
            "Upgrade bayes-gpua."
        )
    if version != 1 and tree.attrs["sha256"] != compute_digest(tree):
        raise ValueError("the content does not match its SHA-256 digest")
    stored = _decode_value(json.loads(tree["description"]["json"].to_numpy().tobytes()))
    arrays: dict[str, Any] = {
        name: {key: x.to_numpy() for key, x in tree[group].data_vars.items()}
        for name, group in GROUP_BY_FIELD.items()
        if group in tree
    }
    if version == 1:
        for name in arrays.keys() - {"sample_stats"}:
            arrays[name] = migrate_format_1_draws(stored["model"], stored["state"], arrays[name])
    data = get_type_by_tag(stored["data"]).cls.from_dataset(tree["training_data"].to_dataset())
    arrays["is_plug_in"] = stored.get("is_plug_in", True)
    arrays["sampler"] = stored.get("sampler")
    draws = Draws(**arrays, **stored["labels"], importance=stored["importance"])
    return stored["model"], stored["state"], data, draws, stored["method"], stored["notes"]


def compute_digest(tree: xr.DataTree) -> str:
    """Hash all that loading reads. HDF5's own checksums do not cover its chunk index."""
    digest = hashlib.sha256()
    for group, node in sorted(tree.children.items()):
        digest.update(json.dumps([group, node.attrs], sort_keys=True, default=str).encode())
        for name in sorted(map(str, node.data_vars)):
            values = node[name].to_numpy()
            digest.update(f"{name}{values.dtype.name}{values.shape}".encode())
            digest.update(np.ascontiguousarray(values))
    return digest.hexdigest()


def _encode_value(value: Any) -> Any:
    """Convert to JSON in which every container is tagged with its type."""
    if isinstance(value, np.ndarray):
        return {"array": value.ravel().tolist(), "dtype": value.dtype.name, "shape": value.shape}
    if isinstance(value, list | tuple):
        return {"list" if isinstance(value, list) else "tuple": list(map(_encode_value, value))}
    if isinstance(value, Mapping):
        return {"dict": [[_encode_value(key), _encode_value(x)] for key, x in value.items()]}
    if isinstance(value, _DictConvertible):
        return {"class": get_type_by_class(type(value)).tag, "own": value.to_dict()}
    if is_dataclass(value):
        entry = get_type_by_class(type(value))
        tags = {x.name: entry.field_tags.get(x.name, x.name) for x in fields(value)}
        arguments = {tag: _encode_value(getattr(value, name)) for name, tag in tags.items()}
        return {"class": entry.tag, "fields": arguments}
    if callable(value):
        return {"function": get_function_tag(value)}
    return {"label": serialize_label(value)}


def _decode_value(stored: Any) -> Any:
    match stored:
        case {"array": values, "dtype": "float64" | "int64" | "bool" as dtype, "shape": shape}:
            return np.array(values, dtype=dtype).reshape(shape)
        case {"list": items}:
            return list(map(_decode_value, items))
        case {"tuple": items}:
            return tuple(map(_decode_value, items))
        case {"dict": pairs}:
            return {_decode_value(key): _decode_value(x) for key, x in pairs}
        case {"function": tag}:
            return get_function_by_tag(tag)
        case {"class": tag, "own": content}:
            return get_type_by_tag(tag).cls.from_dict(content)
        case {"class": tag, "fields": arguments}:
            entry = get_type_by_tag(tag)
            names = {tag: name for name, tag in entry.field_tags.items()}
            return entry.cls(**{names.get(k, k): _decode_value(x) for k, x in arguments.items()})
    return deserialize_label(stored["label"])
