"""Biogeme's Bayesian logit on its Swissmetro sample. `sampling.py` runs this in its environment.

Each of its sampling strategies is tried, with the optional outputs off. Only the call to the
sampler is timed. That call also compiles, so the time of a run of ten draws is subtracted.
"""

import json
import sys
import time
from unittest import mock

import arviz as az
import pandas as pd
from biogeme import biogeme
from biogeme.database import Database
from biogeme.expressions import Beta, Variable
from biogeme.models import loglogit

NAMES = ["asc_train", "asc_car", "b_time", "b_cost"]


def estimate_model(strategy, draws, warmup):
    asc_train, asc_car, b_time, b_cost = (Beta(name, 0, None, None, 0) for name in NAMES)
    constants = {"train": asc_train, "swissmetro": 0, "car": asc_car}
    utilities = {
        code: constant + b_time * Variable(f"time_{mode}") + b_cost * Variable(f"cost_{mode}")
        for code, (mode, constant) in enumerate(constants.items(), 1)
    }
    offered = {1: 1, 2: 1, 3: Variable("car_offered")}
    extras = ["calculate_likelihood", "calculate_waic", "calculate_loo", "sample_from_prior"]
    files = ["generate_html", "generate_yaml", "generate_netcdf", "save_iterations"]
    model = biogeme.BIOGEME(
        Database("swissmetro", pd.read_csv(sys.argv[1])),
        loglogit(utilities, offered, Variable("choice")),
        mcmc_sampling_strategy=strategy,
        bayesian_draws=draws,
        warmup=warmup,
        chains=4,
        target_accept=0.8,
        **dict.fromkeys(extras + files, False),
    )
    sample, measurement = biogeme.run_sampling, {}

    def sample_with_timer(**settings):
        start = time.perf_counter()
        result = sample(**settings)
        measurement.update(seconds=time.perf_counter() - start, trace=result[0])
        return result

    with mock.patch.object(biogeme, "run_sampling", sample_with_timer):
        model.bayesian_estimation()
    return measurement


if __name__ == "__main__":
    for strategy in ("pymc", "numpyro-parallel"):
        compile_seconds = min(estimate_model(strategy, 10, 10)["seconds"] for _ in range(2))
        measurement = estimate_model(strategy, 1000, 400)
        ess = az.ess(measurement["trace"], var_names=NAMES)
        line = {
            "ess": min(float(ess[x]) for x in NAMES),
            "seconds": measurement["seconds"] - compile_seconds,
        }
        print("\n" + json.dumps({"label": f"Biogeme, {strategy}", **line}), flush=True)
