"""Replace a file's content completely or not at all."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from secrets import token_hex

from bayes_gpua.errors import BayesGpuaError

type Content = bytes | memoryview


def write_atomically(path: Path, content: Content, error_type: type = BayesGpuaError) -> None:
    with stage_file(path, content, error_type):
        pass


@contextmanager
def stage_file(path: Path, content: Content, error_type: type = BayesGpuaError) -> Iterator[None]:
    """Write `content` to a temporary file, which replaces `path` if the block succeeds.

    An existing file keeps its mode. A new one gets the directory's default permissions, which
    `tempfile` would not give it.
    """
    if not is_replaceable(path):
        raise error_type(f"{path} is read-only, or is not a regular file. Give another path.")
    temporary_path = path.with_name(f".saving-{token_hex(8)}")
    mode = path.stat().st_mode & 0o777 if path.exists() else 0o666

    def open_descriptor(name: str, flags: int) -> int:
        # On Linux the file is unnamed until it is complete, so a killed process leaves nothing.
        if Path("/proc/self/fd").is_dir():
            with suppress(AttributeError, OSError):
                return os.open(path.parent, os.O_TMPFILE | os.O_WRONLY, mode)
        return os.open(name, flags, mode)

    try:
        with open(temporary_path, "xb", opener=open_descriptor) as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
            yield
            if not temporary_path.exists():
                os.link(f"/proc/self/fd/{file.fileno()}", temporary_path, follow_symlinks=True)
        if path.exists():
            shutil.copymode(path, temporary_path)
        temporary_path.replace(path)
    except OSError as error:
        raise error_type(
            f"Cannot write {path}: {error.strerror or error}. Give a file in a writable directory "
            f"with {len(content) / 1e6:,.1f} MB free. Any existing file is unchanged."
        ) from error
    finally:
        with suppress(OSError):
            temporary_path.unlink()


def is_replaceable(path: Path) -> bool:
    """Whether `path` is absent or a writable regular file. A rename would not check that."""
    return not path.exists() or (path.is_file() and os.access(path, os.W_OK))


def is_writable_directory(path: Path) -> bool:
    """Whether files can be created in `path`, once it and its missing parents are created."""
    ancestor = next(x for x in (path, *path.absolute().parents) if x.exists())
    return ancestor.is_dir() and os.access(ancestor, os.W_OK | os.X_OK)
