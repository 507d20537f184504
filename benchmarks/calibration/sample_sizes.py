"""The default model's power to detect a context effect, by sample size."""

from functools import partial
from itertools import product

import pandas as pd

import bayes_gpua as bg
from benchmarks.calibration.cache import Runner

DATA_SET_COUNT = 50
_BATCH_SIZE = 10
_QUERY = {"target": "C", "competitor": "B", "added": "D"}
# The utility difference between adjacent options has a standard deviation of 0.5 across persons.
_TASTES = {"tasks_each": 3, "parameters": {"w_sd[cpu]": 0.01}}
CELLS = [
    *product(["one choice per person"], [0.025, 0.05, 0.1], [150, 600, 2400]),
    *product(["three per person, heterogeneous tastes"], [0.05, 0.1], [150, 600]),
]


def run_batch(kind: str, effect: float, choice_count: int, seed: int) -> dict[str, int]:
    settings = {"tasks_each": 1} if kind.startswith("one") else _TASTES
    result = bg.power(
        "cpu + memory",
        bg.datasets.pc(),
        effect=effect,
        persons=choice_count // settings["tasks_each"],
        repeats=_BATCH_SIZE,
        seed=seed,
        **_QUERY,
        **settings,
    )
    return {"detected": int(result.studies["detected"].sum())}


def build_table(runner: Runner) -> pd.DataFrame:
    rows = []
    for cell in CELLS:
        if runner.is_selected(study := "sample sizes: {}, {}, {}".format(*cell)):
            results = runner.run_study(
                study, partial(run_batch, *cell), DATA_SET_COUNT // _BATCH_SIZE
            )["detected"]
            rows.append((*cell, _BATCH_SIZE * len(results), results.mean() / _BATCH_SIZE))
    return pd.DataFrame(rows, columns=["study", "effect", "choices", "data sets", "power"])
