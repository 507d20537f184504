"""Small random experiments, and helpers to compare a model with a per-task reference formula."""

import numpy as np
import pandas as pd
from scipy.special import softmax

import bayes_gpua as bg

FORMULA = "price + quality"
FAST_FIT_OPTIONS = {"method": "map", "draws": 200, "seed": 0}


def read_counts(frame, **roles):
    return bg.ChoiceData.from_long(frame, task="task", option="option", count="count", **roles)


def generate_scenarios(seed, task_count, sizes=(3, 4), choosers=1):
    """Scenarios with placeholder counts. `z1` and `z2` are the attributes without units."""
    rng = np.random.default_rng(seed)
    size = rng.integers(*sizes, task_count)
    frame = pd.DataFrame({"task": np.repeat(np.arange(task_count), size)})
    frame["option"] = np.concatenate([rng.permutation(list("abcdef"))[:n] for n in size])
    frame[["z1", "z2"]] = rng.normal(size=(len(frame), 2))
    frame["brand"] = rng.choice(list("xyz"), len(frame))
    frame["count"] = choosers * ~frame["task"].duplicated()
    return frame.assign(price=100 + 20 * frame["z1"], quality=3 + frame["z2"])


def compute_task_probabilities(frame, utility, columns=("price", "quality")):
    """Each row's probability, where `utility` maps one task's columns to its utilities."""
    values, probabilities = frame[list(columns)].to_numpy(), np.empty(len(frame))
    for rows in frame.groupby("task").indices.values():
        probabilities[rows] = softmax(utility(values[rows]))
    return probabilities


def draw_counts(frame, probabilities, seed=0):
    rng, counts = np.random.default_rng(seed), frame["count"].to_numpy().copy()
    for rows in frame.groupby("task").indices.values():
        counts[rows] = rng.multinomial(counts[rows].sum(), probabilities[rows])
    return frame.assign(count=counts)


def draw_logit_counts(frame, seed=0):
    return draw_counts(
        frame, compute_task_probabilities(frame, lambda z: z @ [-0.8, 0.6], ["z1", "z2"]), seed
    )


def get_first_draw(fit):
    """One posterior draw, and the probabilities that the package computes from it."""
    draw = next(fit.draws("posterior"))
    return draw, fit.choice_predictor().compute_probabilities(draw)


def standardize_attributes(frame, columns=("price", "quality")):
    """Valid only for designs in which every task has the same number of choosers."""
    x = frame[list(columns)]
    return frame.assign(**(x - x.mean()) / x.std(ddof=0))


def covers_true_values(fit, true_values, width=3):
    rows = fit.summary().loc[list(true_values)]
    return (abs(rows["estimate"] - pd.Series(true_values)) < width * rows["sd"]).all()
