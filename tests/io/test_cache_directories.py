import os
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from bayes_gpua.io.cache_directories import get_fallback_directory, prepare_versioned_directory

pytestmark = pytest.mark.skipif(os.name != "posix", reason="needs POSIX owners and modes")


@pytest.mark.parametrize("mode", [0o700, 0o777])
def test_fallback_directory_is_reused_only_if_private(tmp_path, monkeypatch, mode):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    (existing := tmp_path / f"bayes-gpua-{os.getuid()}").mkdir()
    existing.chmod(mode)
    directory = get_fallback_directory.__wrapped__()
    assert (directory == existing) == (mode == 0o700)
    assert directory.stat().st_mode & 0o777 == 0o700


def test_only_idle_versions_are_deleted(tmp_path):
    for name in ("bayes_gpua-idle", "bayes_gpua-recent", "bayes_gpua-current", "unrelated"):
        (tmp_path / name).mkdir()
        if name != "bayes_gpua-recent":
            os.utime(tmp_path / name, (0, 0))
    prepare_versioned_directory(tmp_path, "current", max_idle_seconds=3600)
    remaining = sorted(x.name for x in tmp_path.iterdir())
    assert remaining == ["bayes_gpua-current", "bayes_gpua-recent", "unrelated"]


def test_pytensor_imports_without_a_writable_home(tmp_path):
    (home := tmp_path / "home").touch()  # A file is an unwritable directory even for root.
    environment = {k: x for k, x in os.environ.items() if not k.startswith("PYTENSOR")}
    environment |= {"HOME": str(home), "TMPDIR": str(tmp_path)}
    code = "import bayes_gpua.backends, pytensor; print(pytensor.config.base_compiledir)"
    output = subprocess.check_output([sys.executable, "-c", code], env=environment, text=True)
    assert Path(output.strip()).parent == tmp_path.resolve()
