"""Saving and loading: identical results, no code from the file, and no loss on failure."""

import json
import os
import signal
import subprocess
import sys
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import h5py
import numpy as np
import pytest
import xarray as xr

import bayes_gpua as bg
from bayes_gpua.results.storage import compute_digest
from tests import reference_gpua
from tests.results import saved_fits

posix_only = pytest.mark.skipif(os.name != "posix", reason="needs POSIX signals and modes")


@pytest.fixture(scope="module")
def fit():
    frame = reference_gpua.build_ragged_frame(0).rename(
        columns={"price": "prix €.net", "quality": "b", "brand": "chain"}
    )
    data = bg.ChoiceData.from_long(frame, task="task", option="option", count="count")
    return bg.GPUA("np.log(`prix €.net`) + scale(b) + chain").fit(
        data, method="map", seed=0, draws=100
    )


@pytest.fixture
def path(fit, tmp_path):
    fit.save(tmp_path / "fit.nc")
    return tmp_path / "fit.nc"


def rewrite_description(path, old, new):
    tree = xr.load_datatree(path, engine="h5netcdf")
    text = tree["description"]["json"].to_numpy().tobytes()
    assert old in text
    changed = np.frombuffer(text.replace(old, new), dtype=np.uint8)
    tree["description"] = xr.DataTree(xr.Dataset({"json": ("byte", changed)}))
    tree.attrs["sha256"] = compute_digest(tree)
    tree.to_netcdf(path, engine="h5netcdf")


def test_another_process_predicts_the_same(fit, path):
    code = (
        "import sys, bayes_gpua as bg; print(bg.load(sys.argv[1]).predict().probability.tolist())"
    )
    printed = subprocess.run([sys.executable, "-c", code, path], capture_output=True, check=True)
    np.testing.assert_allclose(json.loads(printed.stdout), fit.predict()["probability"], rtol=1e-12)


def test_format_1_fit_has_the_published_estimates():
    """The file holds GPUA("cpu + memory", features=Linear(), eta=0.1, xi=1, c=1) on the PC data."""
    old = bg.load(Path(__file__).with_name("format_1.nc"))
    assert old.summary().loc["b", "estimate"] == pytest.approx(13.6625, abs=1e-4)
    assert old.score()["log_likelihood"] * 1088 == pytest.approx(-1107.7135, abs=1e-4)


def test_control_characters_in_labels_are_escaped():
    orders = bg.RankingData.from_orders([["a\x1b[2J", "b"], ["b", "a\x1b[2J"]])
    assert "a\\x1b[2J" in repr(bg.PlackettLuce().fit(orders, method="map"))
    frame = bg.datasets.pc().frame.astype({"option": str}).replace({"option": {"C": "C\x1b[2J"}})
    data = bg.ChoiceData.from_long(frame, task="set", option="option", count="count")
    analysis = bg.analyze(data, "cpu", method="map", draws=200, seed=0, progress=False)
    for shown in (repr(analysis), repr(analysis.checks["logit"])):
        assert "C\\x1b[2J" in shown
        assert "\x1b" not in shown


def test_draws_that_would_not_fit_in_memory_are_refused():
    orders = bg.RankingData.from_orders([range(2000), range(2000)[::-1]])
    with pytest.raises(bg.ModelError, match=r"16\.0 GB.*fewer draws="):
        bg.PlackettLuce(c=1).fit(orders, method="map", draws=1_000_000)


def test_newer_format_is_rejected(path):
    with h5py.File(path, "r+") as file:
        file.attrs["bayes_gpua_format"] = 99
    with pytest.raises(bg.FitFileError, match=r"format 99.*Upgrade"):
        bg.load(path)


@pytest.mark.parametrize("damage", ["truncated", "one bit", "other file", "missing"])
def test_damaged_file_is_rejected(fit, path, damage):
    content = bytearray(path.read_bytes())
    content[content.index(fit.found.posterior["b"].tobytes()[:64]) + 3] ^= 1
    path.write_bytes({"truncated": content[:5000], "one bit": content}.get(damage, b"a,b\n1,2\n"))
    with pytest.raises(bg.FitFileError, match=r"damaged|no file"):
        bg.load(path.with_name("other.nc") if damage == "missing" else path)


def test_a_file_can_name_only_known_classes_and_transforms(fit, path, tmp_path):
    rewrite_description(path, b'"class": "Smooth"', b'"class": "Path"')
    with pytest.raises(bg.FitFileError, match="not part of this release"):
        bg.load(path)
    fit.save(path)
    rewrite_description(path, b"scale(b)", f"open('{tmp_path / 'ran'}', 'w')".encode())
    with pytest.raises(bg.FitFileError, match="not allowed"):
        bg.load(path)
    assert not (tmp_path / "ran").exists()


def test_interrupted_save_preserves_the_old_file(fit, path, monkeypatch):
    def raise_interrupt(_):
        raise KeyboardInterrupt

    path.write_bytes(b"old")
    monkeypatch.setattr(os, "fsync", raise_interrupt)
    with pytest.raises(KeyboardInterrupt):
        fit.save(path)
    assert path.read_bytes() == b"old"
    assert list(path.parent.iterdir()) == [path]


@posix_only
def test_sigint_during_serialization_propagates(fit, path, monkeypatch):
    to_netcdf = xr.DataTree.to_netcdf

    def serialize_and_suppress_interrupt(tree, **options):
        """Like h5py's finalizers, which cannot propagate an exception."""
        with suppress(KeyboardInterrupt):
            signal.raise_signal(signal.SIGINT)
        return to_netcdf(tree, **options)

    path.write_bytes(b"old")
    monkeypatch.setattr(xr.DataTree, "to_netcdf", serialize_and_suppress_interrupt)
    # A background shell job inherits an ignored SIGINT.
    previous_handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            fit.save(path)
    finally:
        signal.signal(signal.SIGINT, previous_handler)
    assert path.read_bytes() == b"old"


@posix_only
def test_failed_write_names_the_cause_and_preserves_the_old_file(fit, path):
    import resource

    content, limits = path.read_bytes(), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (10_000, limits[1]))
    try:
        with pytest.raises(bg.FitFileError, match=r"File too large.*MB free"):
            fit.save(path)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert path.read_bytes() == content
    assert list(path.parent.iterdir()) == [path]


@posix_only
@pytest.mark.parametrize("mode", [0o600, 0o666])
def test_save_preserves_the_mode_of_an_existing_file(fit, path, mode):
    path.with_name("plain").touch()
    assert path.stat().st_mode == path.with_name("plain").stat().st_mode
    path.chmod(mode)
    fit.save(path)
    assert path.stat().st_mode & 0o777 == mode


def test_changed_values_fail_the_digest(path):
    with h5py.File(path, "r+") as file:
        file["posterior/b"][0, :2] = file["posterior/b"][0, :2][::-1]
    with pytest.raises(bg.FitFileError, match="SHA-256"):
        bg.load(path)


@pytest.mark.parametrize(
    ("base", "data"),
    [
        (bg.GPUA, saved_fits.build_choice_data()),
        (bg.Logit, saved_fits.build_choice_data(person="person")),
        (bg.PlackettLuce, saved_fits.build_ranking_data()),
    ],
)
def test_custom_model_loads_only_when_registered(base, data, tmp_path):
    @dataclass(frozen=True, repr=False)
    class Logit(base):
        """Its name must not make it load as the built-in class."""

    tastes = bg.RandomTastes() if base is bg.Logit else None
    model = Logit() if base is bg.PlackettLuce else Logit(saved_fits.FORMULA, tastes=tastes)
    fit = model.fit(data, method="map", seed=0, draws=20)
    fit.save(tmp_path / "fit.nc")
    with pytest.raises(bg.FitFileError, match="register_model"):
        bg.load(tmp_path / "fit.nc")
    with pytest.raises(bg.ModelError, match="dot"):
        bg.register_model("Logit")
    bg.register_model(f"tests.custom_{base.__name__}")(Logit)
    fit.save(tmp_path / "fit.nc")
    assert bg.load(tmp_path / "fit.nc").model == fit.model


def test_labels_stay_text_in_a_notebook():
    frame = reference_gpua.build_ragged_frame(0).replace({"brand": {"y": "<script>y"}})
    data = bg.ChoiceData.from_long(frame, task="task", option="option", count="count")
    page = bg.Logit("C(brand, contr.treatment('x'))").fit(data, method="map")._repr_html_()
    assert "&lt;script&gt;y" in page
    assert "<script>" not in page
