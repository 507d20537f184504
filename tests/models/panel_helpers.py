"""Random panel designs with the attributes x and y."""

import numpy as np
import pandas as pd

import bayes_gpua as bg


def generate_panel_frame(persons, tasks_per_person=1, options="abc", seed=0):
    """Tasks whose options have random attributes x and y."""
    task_count = persons * tasks_per_person
    attributes = np.random.default_rng(seed).normal(size=(task_count * len(options), 2))
    task = np.repeat(np.arange(task_count), len(options))
    return pd.DataFrame(attributes, columns=["x", "y"]).assign(
        task=task, option=list(options) * task_count, who=task // tasks_per_person
    )


def read_long_frame(frame, **roles):
    return bg.ChoiceData.from_long(frame, task="task", option="option", **roles)


def softmax(utility):
    odds = np.exp(utility - utility.max(axis=-1, keepdims=True))
    return odds / odds.sum(axis=-1, keepdims=True)


def compute_z_scores(fit, truth):
    rows = fit.summary().loc[list(truth)]
    return ((rows["estimate"] - pd.Series(truth)) / rows["sd"]).abs()
