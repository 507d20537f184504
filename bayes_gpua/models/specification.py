"""How a model, a feature map or a heterogeneity specification appears in an interactive session."""

from dataclasses import fields
from typing import Any, ClassVar


class Specification:
    """A mixin for the frozen dataclasses that users construct."""

    __dataclass_fields__: ClassVar[dict[str, Any]]
    # The methods that users call. All others are hooks for the fitting code.
    _public_methods: ClassVar[tuple[str, ...]] = ()

    def __repr__(self) -> str:
        """The constructor call, without the arguments that are unset or switched off."""
        arguments = [
            f"{item.name}={value!r}" if item.kw_only else repr(value)
            for item in sorted(fields(self), key=lambda item: (bool(item.kw_only), item.name))
            if (value := getattr(self, item.name)) not in (None, {})
            and not (isinstance(value, bool) and value == item.default)
        ]
        return f"{type(self).__name__}({', '.join(arguments)})"

    def __dir__(self) -> list[str]:
        """Limit tab completion to the constructor's arguments and the public methods."""
        return [*dir(object), *(item.name for item in fields(self)), *self._public_methods]
