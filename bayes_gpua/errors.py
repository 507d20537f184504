"""The exception and warning classes, and helpers that format their messages."""

import re
from collections.abc import Collection, Iterable
from difflib import get_close_matches

from bayes_gpua.messages import Message, MessageSource

# Control characters, bidirectional overrides, and the code points that XML forbids.
_CONTROL_CHARACTERS = re.compile(
    r"[\x00-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff\ufffe\uffff]"
)


class BayesGpuaError(ValueError):
    """Base class of the errors for invalid data or arguments, as opposed to library bugs.

    Args:
        cause: What is invalid, as a string or a template string.
        *remedies: Sentences that say how to correct it. The command line omits those that name
            an argument for which it has no option.
    """

    def __init__(self, cause: MessageSource = "", *remedies: MessageSource) -> None:
        super().__init__(Message(cause, *remedies))

    def __str__(self) -> str:
        return escape_multiline_text(super().__str__())


class ChoiceDataError(BayesGpuaError):
    """A table of choices, rankings or lotteries is invalid or cannot be read."""


class FormulaError(ChoiceDataError):
    """A formula is malformed or does not match the table's columns."""


class ModelError(BayesGpuaError):
    """An argument of a model, or of a function of a fit, is invalid."""


class NotIdentifiedError(ModelError):
    """The data do not identify the requested parameter or effect."""


class FitFileError(BayesGpuaError):
    """A fit cannot be saved to a file or loaded from one."""


class DataWarning(UserWarning):
    """A table was read, but some of its rows were dropped or its labels normalized."""


class FitWarning(UserWarning):
    """A result was computed, but a diagnostic indicates that it is unreliable."""


def escape_control_characters(label: object) -> str:
    r"""Replace each character that a terminal would interpret by its escape, such as `\x1b`."""
    return _CONTROL_CHARACTERS.sub(lambda match: repr(match[0])[1:-1], str(label))


def escape_multiline_text(text: str) -> str:
    """Escape every control character except the newline."""
    return "\n".join(map(escape_control_characters, text.split("\n")))


def format_truncated_list(items: Iterable[object], max_count: int = 5) -> str:
    """Join the first `max_count` items with commas, and append the count of the rest."""
    items = list(items)
    text = ", ".join(map(escape_control_characters, items[:max_count]))
    return text if len(items) <= max_count else f"{text} and {len(items) - max_count:,} more"


def format_suggestion(name: object, known: Iterable[object]) -> str:
    """Suggest the closest matches to `name` in `known`, or else list `known`."""
    by_lowercase = {str(item).lower(): repr(str(item)) for item in known}
    if matches := get_close_matches(str(name).lower(), by_lowercase):
        return f"Did you mean {' or '.join(by_lowercase[item] for item in matches)}?"
    choices = format_truncated_list(by_lowercase.values(), 12)
    return f"Choose from {choices or 'nothing: there are none'}."


def require_known(name: object, known: Collection[object], message: MessageSource) -> None:
    """Raise `ModelError` with `message` and a suggestion, unless `name` is in `known`."""
    if name not in known:
        raise ModelError(message, format_suggestion(name, known))
