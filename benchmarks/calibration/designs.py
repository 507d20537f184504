"""The small, fixed designs on which each model is calibrated."""

import numpy as np
import pandas as pd

import bayes_gpua as bg
from tests.evaluation import panels


def build_choice_sets() -> bg.ChoiceData:
    """Seven choice sets of three, each answered by 100 persons."""
    frame = panels.PRODUCTS.loc[panels.SETS.ravel()].reset_index(names="option")
    frame = frame.assign(task=frame.index // 3, count=100 * (frame.index % 3 == 0))
    return bg.ChoiceData.from_long(frame, task="task", option="option", count="count")


def build_panel() -> bg.ChoiceData:
    """20 persons, who each answer 6 random choice sets of three."""
    return panels.simulate_panel(0, persons=20, tasks=6).with_counts(None)


def build_rankings(repeat_count: int = 4) -> bg.RankingData:
    """Of five items: full rankings, rankings of a subset of three, and of the top two."""
    rng = np.random.default_rng(0)
    rows = [
        (ranking, item, position + 1 if position < ranked_count else np.nan)
        for ranking, (shown_count, ranked_count) in enumerate(
            [(5, 5), (3, 3), (5, 2)] * repeat_count
        )
        for position, item in enumerate(rng.permutation(list("abcde"))[:shown_count])
    ]
    frame = pd.DataFrame(rows, columns=["ranking", "item", "rank"])
    roles = {name: name for name in frame.columns}
    return bg.RankingData.from_long(frame, **roles, partial="top of shown")


def build_lotteries() -> bg.LotteryData:
    """30 pairs of two-outcome lotteries, with gains and losses, each answered by 10 persons."""
    rng, row = np.random.default_rng(0), np.arange(120)
    probability = rng.uniform(0.02, 0.98, 60)
    frame = pd.DataFrame(
        {
            "task": row // 4,
            "option": row // 2 % 2,
            "outcome": (rng.normal(0, 25, 30)[row // 4] + rng.normal(0, 35, 120)).round(),
            "probability": np.column_stack([probability, 1 - probability]).ravel(),
            "count": 10 * (row // 2 % 2),
        }
    )
    roles = {name: name for name in frame.columns}
    return bg.LotteryData.from_long(frame, **roles)
