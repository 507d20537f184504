"""Hierarchical Bayes for 20,000 persons × 10 tasks: `backend="jax"`, NumPyro and the CPU sampler.

    python benchmarks/gpu.py [time_jax time_numpyro time_cpu time_jax_gpua]

It needs the `jax` extra, NumPyro, and JAX's build for the GPU. A rate is the smallest bulk or tail
ESS of the population's means and standard deviations, per second of tuning and sampling. The whole
fit also finds the posterior mode on the CPU, and compiles.
"""

import json
import subprocess
import sys
import time
from contextlib import ExitStack
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory
from unittest.mock import patch

import numpy as np
import pandas as pd

import bayes_gpua as bg
from harness import (
    BENCHMARK_DIRECTORY,
    build_choice_data,
    compute_min_ess,
    measure_call,
    run_cases,
    simulate_choices,
)

SHAPE = (20_000, 10, 4, 5)  # Person, task, option, attribute.
MEANS, SDS = np.array([-1, 0.8, 0.5, -0.5, 0.3]), np.array([0.5, 0.8, 0.3, 1, 0.6])
NAMES = [f"x{i}" for i in range(SHAPE[3])]
# Centering (0 to 1), bits of precision, chains, tuning draws, draws and maximum tree depth.
NUMPYRO_SETTINGS = [
    (0, 32, 4, 250, 1000, 6),
    (0, 32, 4, 250, 1000, 10),
    (0, 32, 16, 100, 500, 6),
    (0.5, 32, 4, 250, 1000, 7),
    (0, 64, 4, 250, 1000, 6),
]


@cache
def simulate_panel():
    rng = np.random.default_rng(0)
    x, tastes = rng.standard_normal(SHAPE), rng.normal(MEANS, SDS, SHAPE[::3])
    return x, (np.einsum("ptoa,pa->pto", x, tastes) + rng.gumbel(size=SHAPE[:3])).argmax(axis=2)


def build_panel_data():
    x, choice = simulate_panel()
    task, option = np.divmod(np.arange(np.prod(SHAPE[:3])), SHAPE[2])
    frame = pd.DataFrame(x.reshape(len(task), -1), columns=NAMES)
    chosen = option == choice.ravel()[task]
    return build_choice_data(
        frame.assign(task=task, option=option, person=task // SHAPE[1], chosen=chosen)
    )


def print_rate(draws, seconds, divergent_count):
    from arviz_stats.base import array_stats

    ess, r_hat = compute_min_ess(draws), array_stats.rhat(draws, chain_axis=0, draw_axis=1).max()
    print(f"    ESS {ess:.0f} in {seconds:.1f} s: {ess / seconds:.1f} per second")
    print(f"    R-hat {r_hat:.3f}, {divergent_count} divergent")
    print(f"    posterior means {draws.mean(axis=(0, 1)).round(4).tolist()}", flush=True)


def time_fit(model, chains_class, **settings):
    """Fit, and time the `warm_up` and `sample` methods of `chains_class`."""
    data, seconds = build_panel_data(), np.zeros(2)

    def add_timer(method):
        def call_method(*arguments):
            start = np.array([time.perf_counter(), time.process_time()])
            result = method(*arguments)
            seconds[:] += [time.perf_counter(), time.process_time()] - start
            return result

        return call_method

    with ExitStack() as stack:
        for name in ("warm_up", "sample"):
            stack.enter_context(
                patch.object(chains_class, name, add_timer(getattr(chains_class, name)))
            )
        found = measure_call(
            f"{settings}", lambda: model.fit(data, seed=1, progress=False, **settings).found
        )
    draws = np.concatenate([found.posterior[name] for name in ("w", "w_sd")], axis=2)
    print(f"    {found.sampler}: {seconds[1]:.1f} s of CPU in tuning and sampling")
    print_rate(draws, seconds[0], found.sample_stats["diverging"].sum())


def time_jax(model_class=bg.MixedLogit):
    from bayes_gpua.backends.jax_sampler import DeviceChains

    for settings in ({}, {"chains": 16, "draws": 500, "tune": 100}):
        time_fit(model_class(" + ".join(NAMES)), DeviceChains, backend="jax", **settings)


def time_jax_gpua():
    time_jax(bg.GPUA)


def time_cpu():
    from bayes_gpua.inference.gibbs.chains import Chains

    frame, formula = simulate_choices(np.full(300, 4), SHAPE[3], tasks_per_person=SHAPE[1])
    model = bg.MixedLogit(formula)
    measure_call("compiling", lambda: model.fit(build_choice_data(frame), progress=False))
    time_fit(model, Chains, cores=2)


def time_numpyro():
    x, choice = simulate_panel()
    with TemporaryDirectory() as directory:
        np.savez(path := Path(directory, "panel.npz"), x=x, choice=choice)
        for settings in NUMPYRO_SETTINGS:
            script = BENCHMARK_DIRECTORY / "peers" / "numpyro_peer.py"
            command = [sys.executable, script, path, *map(str, settings)]
            result = json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)
            print(f"  {settings}: {result['steps']:.0f} steps for each draw")
            print_rate(np.array(result["draws"]), result["seconds"], result["divergent"])


if __name__ == "__main__":
    run_cases(time_jax, time_numpyro, time_cpu, time_jax_gpua)
