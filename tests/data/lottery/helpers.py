"""Lottery tables for the tests of lottery data and of prospect theory."""

import numpy as np
import pandas as pd

import bayes_gpua as bg


def generate_gambles(task_count, seed=0, low=-100, high=100, person_count=1):
    """Return one row per outcome of `task_count` pairs of lotteries with one to three outcomes."""
    rng, rows = np.random.default_rng(seed), []
    for task in range(task_count):
        center = rng.uniform(low, high) / 2
        for option in "ab":
            for p in rng.dirichlet(np.full(rng.integers(1, 4), 0.7)):
                x = np.clip(round(center + rng.normal(0, 35)), low, high)
                rows.append((task % person_count, task, option, float(x), p))
    return pd.DataFrame(rows, columns=["person", "task", "option", "x", "p"])


def read_lotteries(table, **arguments):
    columns = {"task": "task", "option": "option", "outcome": "x", "probability": "p"}
    return bg.LotteryData.from_long(table, **(columns | arguments))
