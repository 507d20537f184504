"""Structured text for errors, warnings and notes, rendered for Python or for the command line.

A message marks each argument that it names, so the command can print `--person` where Python
prints `person=`, and can omit a remedy that only Python offers.
"""

import json
from collections.abc import Iterator, Mapping
from dataclasses import asdict, dataclass
from string.templatelib import Template, convert
from typing import Any, Self


@dataclass(frozen=True)
class Argument:
    """A reference to an argument: `outside="none"` in Python, `--outside "none"` in a shell.

    Attributes:
        name: The Python parameter.
        value: A value to suggest: a string, number, `True`, list or dict. `None` suggests none.
        is_bare: Omit the `=` in Python, as in "draws must be positive".
    """

    name: str
    value: Any = None
    is_bare: bool = False

    def __str__(self) -> str:
        if self.value is None:
            return self.name if self.is_bare else f"{self.name}="
        return f"{self.name}={_format_literal(self.value)}"

    def format_option(self, flag: str) -> str:
        """Format the argument as the option `flag`, in the syntax that the command parses."""
        match self.value:
            case None | True:
                return flag
            case dict():
                value = ",".join(f"{key}={item}" for key, item in self.value.items())
            case list() | tuple():
                value = ",".join(map(str, self.value))
            case _:
                value = self.value
        return f"{flag} {_format_literal(value)}"


@dataclass(frozen=True)
class PythonOnly:
    """Text that names a Python class or function. The command prints `cli_text` instead."""

    text: str
    cli_text: str = ""

    def __str__(self) -> str:
        return self.text


@dataclass(frozen=True)
class _Remedy:
    """Parts that the command omits unless it has an option for each of their arguments."""

    parts: tuple[Part, ...]

    def __str__(self) -> str:
        return "".join(map(str, self.parts))


type Part = str | Argument | PythonOnly | _Remedy
type MessageSource = str | Template | PythonOnly | BaseException


class Message(str):
    """A string in Python's spelling that retains its structure in `parts`.

    Interpolation in a template string and `+` preserve the structure. An f-string and the
    methods of `str` return plain text.

    Args:
        cause: What happened. A template string may interpolate `Argument`, `PythonOnly`,
            other messages, exceptions and ordinary values.
        *remedies: Sentences that follow `cause`, separated by a space unless they have their
            own whitespace. Empty ones are skipped.

    Example:
        >>> message = Message("Task 3 repeats.", t"Pass {Argument('person')}.")
        >>> message
        'Task 3 repeats. Pass person=.'
        >>> format_for_cli(message, {"person": "--person"})
        'Task 3 repeats. Pass --person.'
        >>> format_for_cli(message, {})
        'Task 3 repeats.'
    """

    parts: tuple[Part, ...]

    def __new__(cls, cause: MessageSource = "", *remedies: MessageSource) -> Self:
        """Flatten `cause` and `remedies` into parts."""
        parts = list(_iterate_parts(cause))
        for source in remedies:
            remedy = tuple(_iterate_parts(source))
            if text := "".join(map(str, remedy)):
                previous = "".join(map(str, parts))
                has_separator = not previous or previous[-1].isspace() or text[0].isspace()
                parts.append(_Remedy(remedy if has_separator else (" ", *remedy)))
        return cls._from_parts(*parts)

    def __add__(self, other: str) -> Self:
        return self._from_parts(*self.parts, *_iterate_parts(other))

    def __radd__(self, other: str) -> Self:
        return self._from_parts(*_iterate_parts(other), *self.parts)

    @classmethod
    def _from_parts(cls, *parts: Part) -> Self:
        message = super().__new__(cls, "".join(map(str, parts)))
        message.parts = parts
        return message

    def to_dict(self) -> dict[str, Any]:
        """Return `parts` as lists, dicts and strings, for a saved fit."""
        return {"parts": [_encode_part(part) for part in self.parts]}

    @classmethod
    def from_dict(cls, content: dict[str, Any]) -> Self:
        """Restore a message from the result of `to_dict`."""
        return cls._from_parts(*map(_decode_part, content["parts"]))


def format_for_cli(message: MessageSource, flags: Mapping[str, str]) -> str:
    """Render a message, or the message of an exception or warning, for the command line.

    Args:
        message: Plain text is returned unchanged.
        flags: The command's option for each Python argument that it exposes.
    """

    def format_part(part: Part) -> str:
        match part:
            case Argument(name):
                return part.format_option(flags.get(name, name))
            case PythonOnly():
                return part.cli_text
            case _Remedy(parts):
                is_available = all(x.name in flags for x in parts if isinstance(x, Argument))
                text = "".join(map(format_part, parts))
                return text if is_available and text.strip() else ""
        return part

    parts = tuple(_iterate_parts(message))
    text = "".join(map(format_part, parts))
    return text.rstrip() if parts and not isinstance(parts[-1], str) else text


def _iterate_parts(source: object) -> Iterator[Part]:
    match source:
        case (Message() as message) | BaseException(args=(Message() as message,)):
            yield from message.parts
        case Argument() | PythonOnly():
            yield source
        case Template():
            for item in source:
                if isinstance(item, str):
                    yield item
                elif item.conversion or item.format_spec:
                    yield format(convert(item.value, item.conversion), item.format_spec)
                else:
                    yield from _iterate_parts(item.value)
        case _:
            yield format(source)


def _format_literal(value: object) -> str:
    return json.dumps(value, ensure_ascii=False) if isinstance(value, str) else repr(value)


def _encode_part(part: Part) -> Any:
    if isinstance(part, _Remedy):
        return [_encode_part(item) for item in part.parts]
    return part if isinstance(part, str) else asdict(part)


def _decode_part(item: Any) -> Part:
    match item:
        case list():
            return _Remedy(tuple(map(_decode_part, item)))
        case {"name": name, "value": value, "is_bare": is_bare}:
            return Argument(str(name), value, is_bare)
        case {"text": text, "cli_text": cli_text}:
            return PythonOnly(str(text), str(cli_text))
    return str(item)
