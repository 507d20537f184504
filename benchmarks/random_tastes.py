"""Time and peak memory of random coefficients outside the sampler: "map", LOO and `analyze`.

The camera data are read from `$BAYES_GPUA_DATA/conjoint`. Without it, that case is skipped.
"""

import os
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd

import bayes_gpua as bg
from harness import build_choice_data, measure_call, run_cases, simulate_choices

MAP = {"method": "map", "seed": 1, "progress": False}
CAMERA = "canon + sony + nikon + panasonic + pixels + zoom + video + swivel + wifi + price"


def simulate_panel(person_count):
    """Ten tasks of four options for each person, with five normal random coefficients."""
    frame, formula = simulate_choices(np.full(10 * person_count, 4), 5, tasks_per_person=10)
    truth = {"w": np.linspace(-1, 1, 5), "w_sd": 0.7}
    return bg.MixedLogit(formula).simulate(build_choice_data(frame), **truth, seed=1), formula


def warm_up():
    """Load the compiled kernels and the libraries, which `end_to_end.py` times."""
    data, formula = simulate_panel(30)
    bg.loo(bg.GPUA(formula).fit(data, draws=100, **MAP), by="person")


def time_large_panel():
    measure_call("warm-up", warm_up)
    data, formula = simulate_panel(20_000)
    for model in (bg.MixedLogit, bg.GPUA):
        fit = partial(model(formula).fit, data, **MAP)
        measure_call(f'{model.__name__} by "map", 20,000 persons', fit)


def time_loo_by_person():
    measure_call("warm-up", warm_up)
    data, formula = simulate_panel(2000)
    fit = bg.MixedLogit(formula).fit(data, **MAP)
    measure_call("loo, 2,000 persons", partial(bg.loo, fit, by="person"))


def time_camera():
    if not (directory := os.environ.get("BAYES_GPUA_DATA")):
        return
    measure_call("warm-up", warm_up)
    frame = pd.read_csv(Path(directory, "conjoint", "camera.csv.gz"))
    data = build_choice_data(frame, outside="none")
    fit = measure_call('MixedLogit by "map"', partial(bg.MixedLogit(CAMERA).fit, data, **MAP))
    measure_call("loo by person", partial(bg.loo, fit, by="person"))
    measure_call('analyze by "map"', partial(bg.analyze, data, CAMERA, **MAP))


def time_analyze_command():
    """The whole process, with the report and the saved fits. Run it last, with compiled kernels."""
    if not (directory := os.environ.get("BAYES_GPUA_DATA")):
        return
    file = Path(directory, "conjoint", "camera.csv.gz")
    command = [Path(sys.executable).with_name("bayes-gpua"), "analyze", file, "--formula", CAMERA]
    command += ["--task=task", "--option=option", "--choice=chosen", "--person=person"]
    for method in ("map", "nuts"):
        with tempfile.TemporaryDirectory() as output_directory:
            options = [
                "--outside=none",
                "--seed=1",
                f"--method={method}",
                "--out",
                output_directory,
            ]
            run = partial(subprocess.run, command + options, check=True, capture_output=True)
            measure_call(f"bayes-gpua analyze --method {method}", run)


if __name__ == "__main__":
    run_cases(time_large_panel, time_loo_by_person, time_camera, time_analyze_command)
