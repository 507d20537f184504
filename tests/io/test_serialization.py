import datetime
import json
from dataclasses import replace
from decimal import Decimal

import numpy as np
import pandas as pd
import pytest
import xarray as xr

from bayes_gpua import ChoiceData, ChoiceDataError
from bayes_gpua.io import serialization

DAYS = pd.date_range("2024-03-30", periods=4, tz="Europe/Paris")
COLUMNS = {
    "007": ["007", "7", None, ""],
    "prix (€) / kg.": [1.5, np.nan, np.inf, 0],
    "chain": np.int8([1, 2, 3, 4]),
    "draw": [True, False, True, True],
    "b": pd.Categorical(list("LSLS"), ["S", "M", "L"], ordered=True),
    3: pd.Categorical([3, 1, None, 2], [3, 2, 1]),
    "bands": pd.cut([1, 2, 3, 4], 2),
    "nullable": pd.array([2**60 + 1, None, 3, 4], dtype="Int64"),
    "maybe": pd.array([True, None, False, True], dtype="boolean"),
    "words": pd.array(["é", None, "", "x"], dtype="string"),
    "arrow": pd.array([1, None, 3, 4], dtype="int32[pyarrow]"),
    "arrow text": pd.Series(list("abcd")).convert_dtypes(dtype_backend="pyarrow"),
    "mixed": [1, "1", None, 2.5],
    "when": DAYS,
    "day": DAYS.date,
    "month": pd.period_range("2024-01", periods=4, freq="M"),
    "wait": pd.to_timedelta([1, 2, 3, None], unit="s"),
}


def round_trip_netcdf(dataset, directory):
    dataset.to_netcdf(directory / "data.nc", engine="h5netcdf")
    return xr.load_dataset(directory / "data.nc", engine="h5netcdf")


def test_frame_round_trip_preserves_names_and_dtypes(tmp_path):
    frame = pd.DataFrame(COLUMNS)
    saved = round_trip_netcdf(serialization.serialize_frame(frame), tmp_path)
    pd.testing.assert_frame_equal(serialization.deserialize_frame(saved), frame)


@pytest.mark.parametrize(
    "label",
    [
        *["007", 7, 7.5, True, None, float("inf"), b"x", Decimal("1.10"), ("a", (1, 2))],
        *[DAYS[0], datetime.date(2024, 1, 2), pd.Timedelta("90s"), pd.Interval(0, 1, "left")],
    ],
)
def test_label_round_trip_preserves_value_and_type(label):
    restored = serialization.deserialize_label(
        json.loads(json.dumps(serialization.serialize_label(label), allow_nan=False))
    )
    assert restored == label and type(restored) is type(label)


def test_unsupported_label_type_raises():
    with pytest.raises(ChoiceDataError, match="set cannot be saved"):
        serialization.serialize_label({1})


@pytest.mark.parametrize("choice", ["draw", None])
def test_choice_data_round_trip_preserves_content(choice, tmp_path):
    frame = pd.DataFrame(COLUMNS).assign(task=DAYS[[0, 0, 1, 2]], who="007")
    data = ChoiceData.from_long(
        frame, task="task", option="chain", choice=choice, person="who", outside="none"
    )
    data = replace(data, answer_of_task=np.array([0, 0, 1]))
    restored = ChoiceData.from_dataset(round_trip_netcdf(data.to_dataset(), tmp_path))
    pd.testing.assert_frame_equal(restored.frame, data.frame)
    assert restored.roles == data.roles and restored.fingerprint() == data.fingerprint()
    assert restored.options.tolist() == [1, 2, 3, 4, "none"]
    assert restored.answer_of_task.tolist() == [0, 0, 1]
