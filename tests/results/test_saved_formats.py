"""Fits saved by each release open with the same draws and predictions. See saved_fits.py."""

import json
from dataclasses import replace
from pathlib import Path
from zipfile import ZipFile

import numpy as np
import pandas as pd
import pytest
import xarray as xr

import bayes_gpua as bg
from tests.results.saved_fits import compute_results


def list_samples(archive_path):
    with ZipFile(archive_path) as archive:
        names = [name.removesuffix(".nc") for name in archive.namelist() if name.endswith(".nc")]
    return [pytest.param((archive_path, name), id=f"{archive_path.stem}-{name}") for name in names]


ARCHIVE_PATHS = sorted(Path(__file__).parent.glob("format_*.zip"))


@pytest.fixture(params=[sample for path in ARCHIVE_PATHS for sample in list_samples(path)])
def sample(request, tmp_path):
    """The path of a saved fit, and the results that its own release computed from it."""
    archive_path, name = request.param
    with ZipFile(archive_path) as archive:
        return archive.extract(f"{name}.nc", tmp_path), json.loads(archive.read(f"{name}.json"))


def read_description(path):
    tree = xr.load_datatree(path, engine="h5netcdf")
    return json.loads(tree["description"]["json"].to_numpy().tobytes())


def assert_contains(actual, expected):
    """Compare JSON values. `actual` may have the fields that later formats added."""
    if isinstance(expected, dict):
        for key, value in expected.items():
            assert_contains(actual[key], value)
    elif isinstance(expected, list):
        for pair in zip(actual[: len(expected)], expected, strict=True):
            assert_contains(*pair)
    else:
        assert actual == expected


def center_outside_constant(fit):
    """Subtract nest_scale · w · (the mean of the user's columns) from every draw of `outside`."""
    offered = fit.data.frame[~fit.data.is_outside]
    means = pd.get_dummies(offered, prefix_sep="[").mean(numeric_only=True)
    means = means[[label.removesuffix("]") for label in fit.found.coords["w_dim"]]].to_numpy(float)
    posterior, optimum = (
        x | {"outside": x["outside"] - x["nest_scale"] * (x["w"] @ means)}
        for x in (fit.found.posterior, fit.found.optimum)
    )
    return replace(fit, found=replace(fit.found, posterior=posterior, optimum=optimum))


def test_saved_fit_gives_the_results_of_its_release(sample):
    path, expected = sample
    fit = bg.load(path)
    actual = compute_results(fit)
    if "outside" in fit.found.posterior:
        # Format 1 stated this constant on centered columns. Predictions are unchanged.
        numbers = compute_results(center_outside_constant(fit))["numbers"]
        for name in ("summary", "posterior/outside", "optimum/outside"):
            assert actual["numbers"][name] != numbers[name]
            actual["numbers"][name] = numbers[name]
    actual_numbers, expected_numbers = actual.pop("numbers"), expected.pop("numbers")
    assert actual == expected
    assert actual_numbers.keys() == expected_numbers.keys()
    for name, values in expected_numbers.items():
        # Format 1's release integrated over 128 nodes, and did not correct their error.
        is_integrated = name == "prediction_for_new_people" and "RandomTastes" in actual["model"]
        atol = 0.002 if is_integrated else 1e-8
        np.testing.assert_allclose(actual_numbers[name], values, 1e-6, atol, err_msg=name)


def test_saving_again_writes_the_same_tags_and_values(sample, tmp_path):
    path, _ = sample
    bg.load(path).save(tmp_path / "copy.nc")
    assert_contains(read_description(tmp_path / "copy.nc"), read_description(path))
