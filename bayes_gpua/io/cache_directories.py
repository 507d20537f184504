"""Locate the disk caches, also for a read-only installation without a writable home directory."""

import atexit
import os
import shutil
import tempfile
import time
from contextlib import suppress
from functools import cache
from pathlib import Path

from bayes_gpua.io.atomic_write import is_writable_directory, write_atomically


@cache
def get_fallback_directory() -> Path:
    """Return a private temporary directory, which the user's processes share if possible."""
    with suppress(AttributeError, OSError):  # Windows has no `getuid`.
        path = Path(tempfile.gettempdir(), f"bayes-gpua-{os.getuid()}")
        path.mkdir(0o700, exist_ok=True)
        # A cache holds executable code, so another user must not have been able to write to it.
        if (path.lstat().st_uid, path.lstat().st_mode & 0o077) == (os.getuid(), 0):
            return path
    path = Path(tempfile.mkdtemp(prefix="bayes-gpua-"))
    atexit.register(shutil.rmtree, path, ignore_errors=True)
    return path


def prepare_versioned_directory(parent: Path, version: str, max_idle_seconds: float) -> Path:
    """Create the cache of `version`, and delete other versions' after `max_idle_seconds` unused."""
    path = parent / f"bayes_gpua-{version}"
    path.mkdir(parents=True, exist_ok=True)
    with suppress(OSError):  # Another process may delete the same directories.
        os.utime(path)
        for other in set(parent.glob("bayes_gpua-*")) - {path}:
            if time.time() - other.stat().st_mtime >= max_idle_seconds:
                shutil.rmtree(other, ignore_errors=True)
    return path


def redirect_unwritable_caches() -> None:
    """Set the environment of PyTensor and Matplotlib, which read it when they are imported."""
    if os.path.expanduser("~") == "~":  # noqa: PTH111  # PyTensor and ArviZ raise without a home.
        os.environ["HOME"] = str(get_fallback_directory())
    if not is_writable_directory(Path.home() / ".pytensor"):
        settings = get_fallback_directory() / "pytensorrc"
        write_atomically(settings, f"[global]\nbase_compiledir={settings.parent}".encode())
        # Later files and PYTENSOR_FLAGS take precedence, so the user's own setting still applies.
        user_settings = os.environ.get("PYTENSORRC", "~/.pytensorrc")
        os.environ["PYTENSORRC"] = f"{settings}{os.pathsep}{user_settings}"
    if not is_writable_directory(Path.home()):
        os.environ.setdefault("MPLCONFIGDIR", str(get_fallback_directory() / "matplotlib"))
