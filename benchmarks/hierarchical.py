"""Hierarchical Bayes against R's bayesm, and the convergence of default fits to real panels.

    BAYES_GPUA_DATA=DIRECTORY python benchmarks/hierarchical.py [compare_camera ...]

It needs `Rscript` with the package bayesm, and the long tables in `conjoint/` of that directory.
A rate is the smallest bulk or tail ESS of the population's means and standard deviations, per
second. Each tool gets two cores, and its time is that of the whole fit, less compiling.
"""

import subprocess
import time
import warnings
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pandas as pd

import bayes_gpua as bg
from harness import (
    BENCHMARK_DIRECTORY,
    ONE_THREAD,
    SWISSMETRO,
    build_choice_data,
    compute_min_ess,
    measure_call,
    read_conjoint,
    run_cases,
)

BAYESM_ITERATIONS = 20_000  # The first fifth is discarded.
CAMERA = "brand + pixels + zoom + video + swivel + wifi + price"


def fit_default(label, model, data):
    with warnings.catch_warnings(action="ignore"):
        model.fit(data, draws=4, tune=10, chains=1, progress=False)
    start = time.perf_counter()
    fit = measure_call(label, lambda: model.fit(data, seed=1, progress=False))
    seconds, summary = time.perf_counter() - start, fit.summary()
    print(
        f"    {fit.found.sampler}: {fit.found.sample_stats['diverging'].sum()} divergent, smallest "
        f"ESS {summary['ess'].min():.0f}, largest R-hat {summary['r_hat'].max():.3f}"
    )
    return fit, seconds


def run_bayesm(table):
    """Run two chains at once. Returns draws of shape (chain, draw, mean or sd), and the time."""
    with TemporaryDirectory() as directory:
        table.to_csv(path := Path(directory, "data.csv"), index=False)
        command = ["Rscript", BENCHMARK_DIRECTORY / "peers" / "bayesm_peer.R", path]
        start, prefixes = time.perf_counter(), [Path(directory, seed) for seed in "12"]
        commands = [[*command, x, str(BAYESM_ITERATIONS), x.name] for x in prefixes]
        for process in [subprocess.Popen(x, env=ONE_THREAD) for x in commands]:
            process.wait()
        seconds = time.perf_counter() - start
        draws = np.array([pd.read_csv(f"{prefix}.csv") for prefix in prefixes])
    return draws[:, draws.shape[1] // 5 :], seconds


def compare_with_bayesm(name, excluded):
    """Both tools get the same dummy-coded columns, with "none" as a row of zeros."""
    frame = read_conjoint(name)
    x = pd.get_dummies(frame.iloc[:, 4:].drop(columns=excluded), drop_first=True, dtype=float)
    x = x.rename(columns=lambda name: "".join(filter(str.isalnum, name)))
    x = x.assign(price=x["price"] / x["price"].std() if name == "cruise" else x["price"])
    model = bg.Logit(" + ".join(x), tastes=bg.RandomTastes(correlated=True))
    fit, seconds = fit_default("bayes-gpua", model, build_choice_data(frame.iloc[:, :4].join(x)))
    draws = np.concatenate([fit.found.posterior[name] for name in ("w", "w_sd")], axis=2)
    peer_draws, peer_seconds = run_bayesm(frame[["person", "chosen"]].join(x))
    rates = []
    for label, values, duration in (
        ("bayes-gpua", draws, seconds),
        ("bayesm", peer_draws, peer_seconds),
    ):
        rates.append((ess := compute_min_ess(values)) / duration)
        print(f"  {label:<12} ESS {ess:5.0f} in {duration:5.1f} s: {rates[-1]:6.2f} per second")
    differences = np.abs(draws.mean(axis=(0, 1)) - peer_draws.mean(axis=(0, 1)))
    means, sds = (x.max() for x in np.split(differences / draws.std(axis=(0, 1)), 2))
    print(f"  {x.shape[1]} tastes, ratio {rates[0] / rates[1]:.0f}×. The largest differences, in")
    print(f"  posterior sds: {means:.1f} among the means, and {sds:.1f} among the sds")


def compare_camera():
    compare_with_bayesm("camera", ["brand"])


def compare_cruise():
    compare_with_bayesm("cruise", [])


def compare_cars():
    compare_with_bayesm("cars_us", ["weights"])


def time_camera_with_none():
    data = build_choice_data(read_conjoint("camera"), outside="none")
    for label, lognormal in (("normal price", {}), ("lognormal price", {"price": -1})):
        tastes = bg.RandomTastes(correlated=True, lognormal=lognormal)
        fit_default(label, bg.Logit(CAMERA, tastes=tastes), data)
    fit_default("default GPUA", bg.GPUA(CAMERA), data)


def time_swissmetro():
    fit_default("default GPUA", bg.GPUA(SWISSMETRO), bg.datasets.swissmetro())


def time_other_panels():
    for name, formula, roles in (
        ("cruise", "destination + line + C(days) + room + amenities + price", {}),
        ("ice_cream", "price + brand + flavor + size", {"outside": "none"}),
        ("margarine", "price + C(option)", {}),
    ):
        fit_default(name, bg.MixedLogit(formula), build_choice_data(read_conjoint(name), **roles))


if __name__ == "__main__":
    run_cases(
        compare_camera,
        compare_cruise,
        compare_cars,
        time_camera_with_none,
        time_swissmetro,
        time_other_panels,
    )
