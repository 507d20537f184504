"""Key numba's disk cache on all compiled sources. This is the only use of numba's internals.

numba checks only a function's own file, so it would reuse machine code that has inlined an old
constant or function from another. Its public hook, NUMBA_CACHE_LOCATOR_CLASSES, would disable
PyTensor's locator, so this one is registered as PyTensor's is.
"""

import re
from functools import cache
from hashlib import sha256
from pathlib import Path
from typing import Any

from numba.core import caching

from bayes_gpua.io.cache_directories import get_fallback_directory, prepare_versioned_directory

_PACKAGE_DIRECTORY = Path(__file__).parents[1]


def list_compiled_sources() -> list[Path]:
    """List `kernels/`, and every other module of the package that compiles a function."""
    pattern, paths = (
        re.compile(rb"compile_(kernel|subroutine)|import numba"),
        _PACKAGE_DIRECTORY.rglob("*.py"),
    )
    return sorted(x for x in paths if x.parent.name == "kernels" or pattern.search(x.read_bytes()))


# Computed on import, so that an upgrade during a session cannot relabel the loaded code.
SOURCE_DIGEST = sha256(b"".join(map(Path.read_bytes, list_compiled_sources()))).hexdigest()[:16]


@cache
def _prepare_cache_directory() -> Path:
    """Use a subdirectory of numba's own choice, which is specific to this installation."""
    for name in ("UserProvided", "InTree", "UserWide"):
        locator_class = getattr(caching, f"{name}CacheLocator")
        if locator := locator_class.from_function(list_compiled_sources, __file__):
            return prepare_versioned_directory(Path(locator.get_cache_path()), SOURCE_DIGEST, 0)
    parent = get_fallback_directory() / locator_class.get_suitable_cache_subpath(__file__)
    return prepare_versioned_directory(parent, SOURCE_DIGEST, 0)


class _PackageLocator(caching.InTreeCacheLocator):
    # A new directory, not a new source stamp: numba would reuse the data files' names, and a
    # process killed between writing the index and the data would leave stale code in use.
    def get_cache_path(self) -> str:
        return str(_prepare_cache_directory())

    @classmethod
    def from_function(cls, function: Any, file: str) -> Any:
        return cls(function, file) if Path(file).is_relative_to(_PACKAGE_DIRECTORY) else None


caching.CacheImpl._locator_classes.insert(0, _PackageLocator)
