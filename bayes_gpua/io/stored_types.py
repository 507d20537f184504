"""The stable tags by which a saved fit names classes and fields, apart from their Python names."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from bayes_gpua.errors import FitFileError
from bayes_gpua.messages import Message, PythonOnly


@dataclass(frozen=True)
class StoredType:
    """A class that a file may hold. `field_tags` has each field whose tag is not its name."""

    tag: str
    cls: Any
    field_tags: Mapping[str, str]


# Loading constructs these classes and no others.
_STORED_TYPES = {"Message": StoredType("Message", Message, {})}
_STORED_FUNCTIONS: dict[str, Callable[..., Any]] = {}


def register_stored_type[T: type](tag: str, **field_tags: str) -> Callable[[T], T]:
    """A class decorator. Tags never change: to rename a field, pass `new_name="old_name"`."""

    def register(cls: T) -> T:
        _STORED_TYPES[tag] = StoredType(tag, cls, field_tags)
        return cls

    return register


def register_stored_function[T: Callable[..., Any]](tag: str) -> Callable[[T], T]:
    def register(function: T) -> T:
        _STORED_FUNCTIONS[tag] = function
        return function

    return register


def get_function_tag(function: Callable[..., Any]) -> str:
    for tag, registered in _STORED_FUNCTIONS.items():
        if registered is function:
            return tag
    name = getattr(function, "__name__", "function")
    raise FitFileError(
        f"A saved fit holds no code, so it needs a tag for the custom term {name}. Call "
        f'bg.register_term("my_project.{name}")({name}), here and before loading.'
    )


def get_function_by_tag(tag: str) -> Callable[..., Any]:
    if tag not in _STORED_FUNCTIONS:
        raise FitFileError(
            f"The fit has the custom term {tag!r}, and a file holds no code.",
            PythonOnly(
                f"Define its function under @bg.register_term({tag!r}) first.",
                "Load the fit in the Python program that defines it.",
            ),
        )
    return _STORED_FUNCTIONS[tag]


def get_type_by_class(cls: type) -> StoredType:
    """An unregistered class gets its qualified name, which no built-in tag can equal."""
    default = StoredType(f"{cls.__module__}.{cls.__qualname__}", cls, {})
    return next((entry for entry in _STORED_TYPES.values() if entry.cls is cls), default)


def get_type_by_tag(tag: str) -> StoredType:
    if tag not in _STORED_TYPES:
        raise FitFileError(
            f"The file holds a {tag!r}, which is not part of this release. Upgrade bayes-gpua.",
            PythonOnly(
                f"If the model is your own, define it under @bg.register_model({tag!r}) first.",
                "If the model is your own, load the fit in the Python program that defines it.",
            ),
        )
    return _STORED_TYPES[tag]
