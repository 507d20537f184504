"""The disk cache of compiled functions, tested on a copy of the package with one tiny kernel."""

import ast
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import bayes_gpua
from bayes_gpua.kernels.disk_cache import list_compiled_sources

PACKAGE_DIRECTORY = Path(bayes_gpua.__file__).parent
KERNEL_SOURCE = """
from bayes_gpua.kernels.constants import WIDTH
from bayes_gpua.kernels.kernel import compile_kernel

@compile_kernel
def get_width():
    return WIDTH
"""
PROGRAM = (
    "from bayes_gpua.outside_kernels import get_width\n"
    "print(get_width(), len(get_width.stats.cache_hits))"
)


@pytest.fixture
def package(tmp_path):
    path = tmp_path / "site" / "bayes_gpua"
    shutil.copytree(PACKAGE_DIRECTORY, path, ignore=shutil.ignore_patterns("__pycache__"))
    (path / "kernels" / "constants.py").write_text("WIDTH = 8\n")
    (path / "outside_kernels.py").write_text(KERNEL_SOURCE)
    return path


def run_kernel(package, **variables):
    """Return the kernel's result and its number of cache hits, in a new process."""
    environment = {k: x for k, x in os.environ.items() if not k.startswith(("NUMBA", "XDG"))}
    command = [sys.executable, "-c", PROGRAM]
    output = subprocess.check_output(command, cwd=package.parent, env=environment | variables)
    return tuple(map(int, output.split()))


def test_upgrade_of_a_constant_in_another_file_replaces_the_cache(package):
    assert run_kernel(package) == (8, 0)
    assert run_kernel(package) == (8, 1)
    (package / "kernels" / "constants.py").write_text("WIDTH = 16\n")
    assert run_kernel(package) == (16, 0)
    assert len(list(package.rglob("*.nbc"))) == 1


@pytest.mark.skipif(os.name != "posix", reason="needs HOME and TMPDIR")
def test_cache_falls_back_to_the_temporary_directory(package, tmp_path):
    # A file in place of a directory is unwritable even for root.
    for path in (package / "__pycache__", package / "kernels" / "__pycache__", tmp_path / "home"):
        path.touch()
    (temporary := tmp_path / "tmp").mkdir()
    assert run_kernel(package, HOME=str(tmp_path / "home"), TMPDIR=str(temporary)) == (8, 0)
    assert len(list(temporary.rglob("*.nbc"))) == 1


def test_compiled_functions_read_only_names_from_hashed_sources():
    sources = list_compiled_sources()
    for path in PACKAGE_DIRECTORY.rglob("*.py"):
        nodes = list(ast.walk(ast.parse(path.read_text("utf-8"))))
        is_cached = any(isinstance(x, ast.keyword) and x.arg == "cache" for x in nodes)
        assert not is_cached or path in sources
        compiled_names = {
            x.id
            for node in nodes
            if "compile_" in "".join(map(ast.unparse, getattr(node, "decorator_list", [])))
            for statement in node.body
            for x in ast.walk(statement)
            if isinstance(x, ast.Name)
        }
        for node in nodes:
            if isinstance(node, ast.ImportFrom) and node.module.startswith("bayes_gpua."):
                origin = PACKAGE_DIRECTORY.parent / f"{node.module.replace('.', '/')}.py"
                names = compiled_names & {x.asname or x.name for x in node.names}
                assert not names or origin in sources, f"{path.name} inlines {names} from {origin}"
