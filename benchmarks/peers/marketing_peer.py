"""pymc-marketing on the Electricity data. `sampling.py` runs this in its own environment.

Its priors are widened so that it estimates the same coefficients, its per-observation
Deterministics are not stored, and each documented parametrisation is tried.
"""

import json
import sys
import time

import arviz as az
import nutpie
import pandas as pd
from pymc_extras.prior import Prior
from pymc_marketing.customer_choice.mixed_logit import MixedLogit
from pymc_marketing.customer_choice.mnl_logit import MNLogit

ATTRIBUTES = ["pf", "cl", "loc", "wk", "tod", "seas"]


def format_terms(supplier):
    return " + ".join(f"{name}_{supplier}" for name in ATTRIBUTES)


def time_sampling(label, builder, names, adaptation):
    builder.build_model()
    compiled = nutpie.compile_pymc_model(builder.model, var_names=names, freeze_model=True)
    start = time.perf_counter()
    trace = nutpie.sample(
        compiled, chains=4, cores=2, seed=1, adaptation=adaptation, progress_bar=False
    )
    seconds = time.perf_counter() - start
    ess = az.ess(trace, var_names=names)
    min_ess = min(float(ess[name].min()) for name in names)
    print(json.dumps({"label": label, "ess": min_ess, "seconds": seconds}), flush=True)


if __name__ == "__main__":
    wide, kind = pd.read_csv(sys.argv[1]), sys.argv[2]
    if kind == "logit":
        logit = MNLogit(
            wide,
            [f"s{i} ~ {format_terms(i)}" for i in range(1, 5)],
            "choice",
            ATTRIBUTES,
            {"betas": Prior("Normal", mu=0, sigma=10, dims="alt_covariates")},
        )
        time_sampling("MNLogit, low rank", logit, ["betas"], "low_rank")
    for non_centered in (True, False) if kind == "mixed" else ():
        mixed = MixedLogit(
            wide,
            [f"s{i} ~ {format_terms(i)} | | {format_terms(i)}" for i in range(1, 5)],
            "choice",
            ATTRIBUTES,
            {"mu_random": Prior("Normal", mu=0, sigma=10, dims="random_covariates")},
            group_id="id",
            non_centered=non_centered,
        )
        label = f"MixedLogit, {'non-' * non_centered}centred, diagonal"
        time_sampling(label, mixed, ["mu_random", "sigma_random"], "diag")
