"""Write output files atomically, and overwrite them only on request."""

import os
from collections.abc import Mapping
from contextlib import ExitStack
from pathlib import Path

from bayes_gpua.errors import BayesGpuaError
from bayes_gpua.io.atomic_write import Content, is_replaceable, is_writable_directory, stage_file


def check_output_paths(outputs: list[Path], inputs: list[Path], *, overwrite: bool) -> None:
    """Raise unless every output may be written. Call it before fitting, and again after."""
    for path in outputs:
        if not is_writable_directory(path.parent):
            raise BayesGpuaError(f"{path.parent} is not a writable directory. Change --out.")
        if not is_replaceable(path):
            raise BayesGpuaError(f"{path} is read-only, or is not a file. Change --out.")
        if path.exists() and any(x.exists() and path.samefile(x) for x in inputs):
            raise BayesGpuaError(f"{path} is an input of this command. Change --out.")
        if os.path.lexists(path) and not overwrite:
            raise BayesGpuaError(f"{path} exists. Change --out, or pass --overwrite to replace it.")


def write_outputs(contents: Mapping[Path, Content]) -> None:
    """Replace the files only once all of them have been written."""
    with ExitStack() as stack:
        for path, content in contents.items():
            path.parent.mkdir(parents=True, exist_ok=True)
            stack.enter_context(stage_file(path, content))


def require_suffix(path: Path, *suffixes: str) -> None:
    if path.suffix.lower() not in suffixes:
        raise BayesGpuaError(f"--out must end in {' or '.join(suffixes)}, and {path} does not.")


def get_stem(path: Path) -> str:
    return path.name.removesuffix(".gz").rsplit(".", 1)[0]


def get_fit_path(path: Path) -> Path:
    """Resolve the output directory of `analyze` to its GP_UA fit."""
    # The name is a literal because importing it from `analysis` would import ArviZ.
    return path / get_fit_filename("GP_UA") if path.is_dir() else path


def get_fit_filename(model_name: str) -> str:
    """Return, for example, `mixed-logit.nc` for "mixed logit"."""
    return f"{model_name.lower().replace(' ', '-')}.nc"
