import os
from pathlib import Path

import pandas as pd
import pytest
from hypothesis import settings

import bayes_gpua as bg

settings.register_profile("quick", max_examples=25, deadline=None, derandomize=True, database=None)
settings.load_profile("quick")


@pytest.fixture(scope="session")
def data_dir():
    """The directory of public data sets that are not part of the package."""
    directory = os.environ.get("BAYES_GPUA_DATA")
    if not directory or not Path(directory).is_dir():
        pytest.skip("BAYES_GPUA_DATA does not name a directory of public data sets")
    return Path(directory)


@pytest.fixture(scope="session")
def races(data_dir):
    """A function that reads the 2002 NASCAR season, restricted to drivers up to an ID."""
    table = pd.read_csv(data_dir / "nascar2002.csv")
    return lambda max_driver_id: bg.RankingData.from_long(
        table[table["driver_id"] <= max_driver_id],
        ranking="race",
        item="driver",
        rank="position",
        partial="subset",
    )


@pytest.fixture(scope="session")
def netflix(data_dir):
    return bg.read_preflib(data_dir / "preflib" / "netflix.soc")


@pytest.fixture(scope="session")
def dots(data_dir):
    return bg.read_preflib(data_dir / "preflib" / "legacy_dots1.soc")


@pytest.fixture(scope="session")
def best_worst():
    """A function that builds `RankingData` from (items shown, best, worst) tuples."""

    def build_best_worst_data(answers, persons=None):
        rows = [
            {"q": q, "item": item, "best": best, "worst": worst, "who": persons and persons[q]}
            for q, (shown, best, worst) in enumerate(answers)
            for item in shown
        ]
        return bg.RankingData.from_best_worst(
            rows, ranking="q", item="item", best="best", worst="worst", person=persons and "who"
        )

    return build_best_worst_data
