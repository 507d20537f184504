import pandas as pd
import pytest

import bayes_gpua as bg


@pytest.fixture(scope="session")
def rieskamp(data_dir):
    return bg.LotteryData.from_wide(
        pd.read_csv(data_dir / "rieskamp2008.csv"),
        options={0: "a", 1: "b"},
        choice="chose_b",
        task="problem",
        person="subject",
        outcome=["x1", "x2"],
        probability=["p1", "p2"],
    )
