"""The figures on designs in docs/conjoint.md: time, D-error, and the power of a context design."""

import argparse
import time
import warnings

import numpy as np
import pandas as pd
from scipy.stats import norm

import bayes_gpua as bg

LEVELS = {
    "brand": list("ABCD"),
    "price": [10, 20, 30, 40, 50],
    "storage": [1, 2, 3],
    "color": ["red", "green", "blue"],
    "warranty": [0, 1],
    "delivery": ["store", "post", "express"],
}
PRIORS = {"price": bg.Normal(-0.05, 0.015), "storage": bg.Normal(0.4, 0.2)}

CONTEXT_LEVELS = {"quality": [1, 2, 3, 4, 5], "price": [10, 20, 30, 40, 50]}
SLOPES = {"quality": 0.6, "price": -0.06}
TASTES = {"w": SLOPES, "w_sd": {"quality": 0.3, "price": 0.03}}
COMPROMISE = {
    "target": {"quality": 3, "price": 30},
    "competitor": {"quality": 2, "price": 20},
    "added": {"quality": 4, "price": 40},
}
EFFECT = 0.08


def generate_random_design(levels, shape, rng):
    """Shuffle each attribute's levels, equally frequent, over the rows of each version."""
    keys = np.indices(shape).reshape(3, -1) + 1
    design = pd.DataFrame(keys.T, columns=["version", "task", "option"])
    for name, values in levels.items():
        column = np.resize(values, shape[1] * shape[2])
        design[name] = np.concatenate([rng.permutation(column) for _ in range(shape[0])])
    return design


def measure_efficiency():
    rng = np.random.default_rng(0)
    random_designs = [generate_random_design(LEVELS, (1, 20, 3), rng) for _ in range(500)]
    for name, priors in {"no priors": None, "priors": PRIORS}.items():
        for version_count in (300, 1):
            start = time.process_time()
            design = bg.generate_design(
                LEVELS,
                task_count=20,
                option_count=3,
                version_count=version_count,
                priors=priors,
                seed=1,
            )
            print(f"{name}, {version_count} versions: {time.process_time() - start:.1f} s of CPU")
        error = bg.evaluate_design(design, priors=priors).d_error
        best = min(bg.evaluate_design(x, priors=priors).d_error for x in random_designs)
        print(f"{name}: D-error {error:.4f}, {1 - error / best:.0%} below the best random design")


def build_context_design(name, version_count):
    if name == "random":
        shape = version_count, 8, 3
        return generate_random_design(CONTEXT_LEVELS, shape, np.random.default_rng(0))
    settings = {"task_count": 8, "option_count": 3, "version_count": version_count, "seed": 1}
    context = True if name == "general" else COMPROMISE
    return bg.generate_design(CONTEXT_LEVELS, context=context, priors=SLOPES, **settings)


def measure_power(name, persons, version_count, repeats):
    start, design = time.process_time(), build_context_design(name, version_count or persons)
    query = {role: role for role in COMPROMISE} | {"options": COMPROMISE, "effect": EFFECT}
    settings = {"persons": persons, "parameters": TASTES, "repeats": repeats}
    result = bg.power("quality + price", design, **settings, **query)
    # With normal estimates, the power follows from their mean and sd and the mean margin.
    row, sd = result.table.iloc[0], result.studies["estimate"].std()
    table = result.table.assign(sd=sd, normal_power=norm.sf(row["margin"], row["estimate"], sd))
    print(f"\n{name} ({time.process_time() - start:.0f} s of CPU)\n{table.round(3).to_string()}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("study", choices=["efficiency", "power"])
    parser.add_argument(
        "--cases",
        nargs="+",
        default=["general:250", "random:500", "one-effect:100"],
        help="Each is DESIGN:PERSONS.",
    )
    parser.add_argument("--versions", type=int, help="By default, one for each respondent.")
    parser.add_argument("--repeats", type=int, default=60)
    arguments = parser.parse_args()
    warnings.simplefilter("ignore", bg.FitWarning)
    if arguments.study == "efficiency":
        measure_efficiency()
    else:
        for name, persons in (case.split(":") for case in arguments.cases):
            measure_power(name, int(persons), arguments.versions, arguments.repeats)
