"""Lint the docstrings of the public API: `Args`, `Returns` and `Raises`.

Ruff cannot tell which names the package exports, so this check starts from `bayes_gpua.__all__`.
"""

import inspect
import re
import sys
from annotationlib import Format

import bayes_gpua as bg
from bayes_gpua.models.specification import Specification


def list_public_callables():
    """Yield each exported function and class, and the methods that users call, by name."""
    for module in (bg, bg.datasets):
        for name in module.__all__:
            item = getattr(module, name)
            if inspect.isfunction(item) or inspect.isclass(item):
                yield name, item
            if inspect.isclass(item):
                # A model's other methods serve the fitting code.
                members = item._public_methods if issubclass(item, Specification) else dir(item)
                for member in members:
                    method = getattr(item, member)
                    is_ours = str(getattr(method, "__module__", "")).startswith("bayes_gpua")
                    if is_ours and callable(method) and not member.startswith("_"):
                        yield method.__qualname__, method


def list_faults(item):
    # A method that overrides another inherits its docstring, but a class needs its own.
    docstring = inspect.cleandoc(
        (item.__doc__ if inspect.isclass(item) else inspect.getdoc(item)) or ""
    )
    if not docstring:
        yield "has no docstring"
    if inspect.isclass(item) and issubclass(item, BaseException):
        return
    signature = inspect.signature(item, annotation_format=Format.STRING)
    for name in signature.parameters:
        is_private = name in ("self", "cls") or name.startswith("_")
        if not is_private and not re.search(rf"^ +\*{{0,2}}{name}:", docstring, re.MULTILINE):
            yield f"does not document {name} under Args or Attributes"
    if inspect.isclass(item):
        return
    if signature.return_annotation != "None" and not re.search("Returns:|Yields:", docstring):
        yield "has no Returns"
    if re.search(r"^ +(raise|require_\w+\()", inspect.getsource(item), re.MULTILINE) and (
        "Raises:" not in docstring
    ):
        yield "has no Raises"


if __name__ == "__main__":
    items = dict(list_public_callables())
    faults = [f"{name} {fault}" for name, item in items.items() for fault in list_faults(item)]
    print(*faults, f"{len(items)} public docstrings, {len(faults)} faults", sep="\n")
    sys.exit(bool(faults))
