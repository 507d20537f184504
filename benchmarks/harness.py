"""Shared benchmark code: simulated choices, timing, and virtual environments for other tools."""

import json
import os
import re
import subprocess
import sys
import time
import warnings
from pathlib import Path

import numpy as np
import pandas as pd

BENCHMARK_DIRECTORY = Path(__file__).parent
SWISSMETRO = "cost + time + headway + seats + C(mode)"
ONE_THREAD = {**os.environ, "OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}
ENVIRONMENTS = {
    "plain": ["--editable", BENCHMARK_DIRECTORY.parent],
    "marketing": ["pymc-marketing==1.3.*", "nutpie"],
    "biogeme": ["biogeme", "nutpie", "numba>=0.65"],
    "xlogit": ["xlogit", "pandas", "pyarrow"],
}


def simulate_choices(sizes, attribute_count, seed=0, tasks_per_person=None):
    """A long table of logit choices among tasks of these sizes, and its formula."""
    rng, task = np.random.default_rng(seed), np.repeat(np.arange(len(sizes)), sizes)
    starts, names = np.cumsum(sizes) - sizes, [f"x{i}" for i in range(attribute_count)]
    x = rng.standard_normal((attribute_count, len(task)))
    coefficients = rng.choice([-1, 1], attribute_count) * np.linspace(0.5, 1.5, attribute_count)
    coefficients[0] = -1
    utility = 1.5 * coefficients @ x / np.sqrt(attribute_count) + rng.gumbel(size=len(task))
    columns = {
        "task": task,
        "option": np.arange(len(task)) - starts[task],
        "chosen": utility == np.maximum.reduceat(utility, starts)[task],
        **({"person": task // tasks_per_person} if tasks_per_person else {}),
    }
    return pd.DataFrame(columns | dict(zip(names, x, strict=True)), copy=False), " + ".join(names)


def build_choice_data(frame, **kwargs):
    import bayes_gpua as bg

    roles = {"task": "task", "option": "option", "choice": "chosen"}
    return bg.ChoiceData.from_long(
        frame, **roles, person="person" if "person" in frame else None, **kwargs
    )


def read_conjoint(name):
    frame = pd.read_csv(Path(os.environ["BAYES_GPUA_DATA"], "conjoint", f"{name}.csv.gz"))
    if name == "camera":
        frame["brand"] = frame[["canon", "sony", "nikon", "panasonic"]].idxmax(axis=1)
    return frame


def compute_min_ess(draws):
    """The smallest bulk or tail ESS. Tail ESS is not inflated by negative autocorrelation."""
    from arviz_stats.base import array_stats

    axes = {"chain_axis": 0, "draw_axis": 1}
    bulk = array_stats.ess(draws, method="bulk", **axes)
    return min(bulk.min(), array_stats.ess(draws, method="tail", prob=0.95, **axes).min())


def measure_call(label, function):
    """Call `function`, and print its time and the process's peak memory. Requires Linux."""
    Path("/proc/self/clear_refs").write_text("5")
    start, cpu = time.perf_counter(), time.process_time()
    with warnings.catch_warnings(action="ignore"):
        result = function()
    seconds, cpu = time.perf_counter() - start, time.process_time() - cpu
    peak = int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1]) / 2**20
    print(f"  {label:<44} {seconds:8.2f} s ({cpu:6.1f} of CPU) {peak:6.2f} GB", flush=True)
    return result


def get_interpreter(name):
    """The interpreter of one of `ENVIRONMENTS`, which is set up on first use."""
    python = BENCHMARK_DIRECTORY / ".envs" / name / "bin" / "python"
    if not python.exists():
        subprocess.run([sys.executable, "-m", "venv", python.parents[1]], check=True)
        subprocess.run([python, "-m", "pip", "install", "-q", *ENVIRONMENTS[name]], check=True)
    return python


def run_peer(name, *arguments, environment=ONE_THREAD, directory=None):
    """Run `peers/name_peer.py` in that library's own environment, and read its lines of JSON."""
    python = get_interpreter(name)
    command = [
        python,
        "-W",
        "ignore",
        BENCHMARK_DIRECTORY / "peers" / f"{name}_peer.py",
        *map(str, arguments),
    ]
    process = subprocess.run(
        command, stdout=subprocess.PIPE, check=True, env=environment, cwd=directory, text=True
    )
    return [json.loads(line) for line in process.stdout.splitlines() if line.startswith("{")]


def run_cases(*cases):
    """Run the functions named on the command line, or each of them in a process of its own."""
    by_name = {case.__name__: case for case in cases}
    for name in sys.argv[1:]:
        print(name, flush=True)
        by_name[name]()
    for name in () if sys.argv[1:] else by_name:
        subprocess.run([sys.executable, sys.argv[0], name], check=True)
