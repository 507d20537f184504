"""Register models under stable tags, and load saved fits."""

import pkgutil
from collections.abc import Callable
from importlib import import_module
from os import PathLike
from pathlib import Path
from typing import Any

from bayes_gpua.errors import FitFileError, ModelError
from bayes_gpua.io.stored_types import register_stored_function, register_stored_type
from bayes_gpua.results.fit import Fit
from bayes_gpua.results.storage import read_fit

_BUILT_IN_PACKAGES = ("choice", "ranking", "lottery", "features", "heterogeneity")


def register_model[T: type](tag: str) -> Callable[[T], T]:
    """Let the fits of your own model class be loaded.

    Args:
        tag: The name that saved fits use for the class. It must contain a dot, as in
            "my_project.centrist", so that it never equals a built-in tag.

    Returns:
        A class decorator, to apply above `@dataclass`.

    Raises:
        ModelError: `tag` is not a string with a dot.
    """
    return register_stored_type(_require_tag(tag))


def register_term[T: Callable[..., Any]](tag: str) -> Callable[[T], T]:
    """Let a fit with your own `CustomTerm` be saved and loaded. The file holds only the tag.

    Args:
        tag: The name that saved fits use for the term's function. It must contain a dot, as in
            "my_project.loss".

    Returns:
        A function decorator.

    Raises:
        ModelError: `tag` is not a string with a dot.
    """
    return register_stored_function(_require_tag(tag))


def _require_tag(tag: str) -> str:
    if not isinstance(tag, str) or "." not in tag:
        raise ModelError(f'tag must be a name with a dot, as in "my_project.model", not {tag!r}.')
    return tag


def load(path: str | PathLike[str]) -> Fit:
    """Open a saved fit. Nothing in the file is run as code.

    Args:
        path: A file that `fit.save` wrote, in this or any earlier release.

    Returns:
        The fit, with its draws and the data columns that its model reads.

    Raises:
        FitFileError: The file is missing or damaged, has a newer format, or holds a model class
            that is not registered.
    """
    if not Path(path).expanduser().is_file():
        raise FitFileError(f"There is no file {path}. Give the path of a saved fit.")
    _import_built_in_models()
    try:
        return Fit(*read_fit(path))
    except FitFileError:
        raise
    # HDF5, JSON and the stored classes each fail in their own way on a damaged file.
    except Exception as error:
        raise FitFileError(
            f"{path} is damaged, or is not a saved fit ({type(error).__name__}: {error}). "
            "Copy it again, or refit and save."
        ) from error


def _import_built_in_models() -> None:
    """Each class registers its tag when its module is imported."""
    for name in _BUILT_IN_PACKAGES:
        package = import_module(f"{__package__}.{name}")
        for module in pkgutil.walk_packages(package.__path__, f"{package.__name__}."):
            import_module(module.name)
