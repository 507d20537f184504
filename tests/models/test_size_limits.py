"""Fits that would take many minutes are refused before any optimization."""

import numpy as np
import pandas as pd
import pytest

import bayes_gpua as bg


def build_data(task_count, option_count):
    task, option = np.indices((task_count, option_count)).reshape(2, -1)
    frame = pd.DataFrame({"task": task, "option": option, "person": task // 2})
    frame = frame.assign(chosen=option == 0, x=np.random.default_rng(0).normal(size=len(task)))
    roles = {"task": "task", "option": "option", "choice": "chosen", "person": "person"}
    return bg.ChoiceData.from_long(frame, **roles)


def test_learning_the_kernel_on_many_large_tasks_is_refused():
    with pytest.raises(bg.ModelError, match=r"512,000,000.* limit is 500,000,000"):
        bg.GPUA("x").fit(build_data(8, 400), method="map")


def test_too_many_random_coefficients_are_refused():
    with pytest.raises(bg.ModelError, match=r"151 random coefficients.* limit is 150"):
        bg.MixedLogit("C(option)").fit(build_data(4, 151), method="map")
