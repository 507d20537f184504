import os
import subprocess
import sys

import pytest

import bayes_gpua as bg
from bayes_gpua.cli.output import write_outputs
from bayes_gpua.io.atomic_write import write_atomically

pytestmark = pytest.mark.skipif(os.name != "posix", reason="needs POSIX signals and modes")


@pytest.fixture(params=["unnamed", "named"])
def path(request, tmp_path, monkeypatch):
    """An existing file, to be replaced by each kind of temporary file."""
    if request.param == "named":
        monkeypatch.delattr(os, "O_TMPFILE", raising=False)
    (tmp_path / "old").write_bytes(b"old")
    return tmp_path / "old"


def test_outputs_keep_their_mode_or_get_the_default(path):
    default_mode, new_path = path.stat().st_mode, path.parent / "directory" / "new"
    path.chmod(0o600)
    write_outputs({path: b"a", new_path: b"b"})
    assert (path.read_bytes(), path.stat().st_mode & 0o777) == (b"a", 0o600)
    assert (new_path.read_bytes(), new_path.stat().st_mode) == (b"b", default_mode)


def test_failed_output_leaves_the_others_unchanged(path):
    os.mkfifo(fifo := path.with_name("fifo"))
    with pytest.raises(bg.BayesGpuaError, match="not a regular file"):
        write_outputs({path: b"new", fifo: b"new"})
    assert path.read_bytes() == b"old"
    assert set(path.parent.iterdir()) == {path, fifo}


def test_read_only_file_is_not_replaced(path, monkeypatch):
    path.chmod(0o444)
    if os.getuid() == 0:
        monkeypatch.setattr(os, "access", lambda *_: False)
    with pytest.raises(bg.BayesGpuaError, match="read-only"):
        write_atomically(path, b"new")
    assert path.read_bytes() == b"old"


@pytest.mark.skipif(not hasattr(os, "O_TMPFILE"), reason="needs unnamed files")
def test_killed_write_leaves_no_file(tmp_path):
    code = (
        "import os, pathlib, sys\n"
        "from bayes_gpua.io.atomic_write import write_atomically\n"
        "os.fsync = lambda _: os.kill(os.getpid(), 9)\n"
        "write_atomically(pathlib.Path(sys.argv[1]), b'new')"
    )
    assert subprocess.run([sys.executable, "-c", code, tmp_path / "new"]).returncode == -9
    assert not list(tmp_path.iterdir())
