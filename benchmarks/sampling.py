"""NUTS against plain PyMC, pymc-marketing and Biogeme, in smallest bulk ESS per second.

Each tool runs 4 chains on 2 cores with one BLAS thread per chain. Tuning counts and compiling does
not. Our time includes the fit and the whitening that scale the sampler.
"""

import os
import tempfile
import time
import warnings
from unittest import mock

import arviz as az
import numpy as np
from threadpoolctl import threadpool_limits

import bayes_gpua as bg
import plain_pymc
from bayes_gpua.inference.methods import nuts
from harness import ONE_THREAD, SWISSMETRO, run_cases, run_peer

SUPPLIERS = ["pf", "cl", "loc", "wk", "tod", "seas"]


def print_rate(label, ess, seconds, baseline=None):
    rate = ess / seconds
    ratio = f"{rate / baseline:6.1f}×" if baseline else ""
    print(
        f"  {label:<44} ESS {ess:6.0f} in {seconds:6.2f} s: {rate:8.1f} per second {ratio}",
        flush=True,
    )
    return rate


def time_gpua(label, model, data, baseline, seed_count=1):
    """Over several seeds, the mean ESS in the mean time."""
    with warnings.catch_warnings(action="ignore"):
        model.fit(data, draws=10, tune=10, progress=False)
    posterior = model.resolve_defaults(data).build_posterior(data)
    start = time.perf_counter()
    _ = getattr(posterior, "pooled", posterior).posterior_mode
    durations = [time.perf_counter() - start] * seed_count
    sample = nuts.run_nutpie

    def sample_with_timer(*args, **kwargs):
        start = time.perf_counter()
        trace = sample(*args, **kwargs)
        durations.append(time.perf_counter() - start)
        return trace

    start = time.perf_counter()
    with mock.patch.object(nuts, "run_nutpie", sample_with_timer):
        fits = [model.fit(data, seed=1 + x, cores=2, progress=False) for x in range(seed_count)]
    if fits[0].found.sampler != "NUTS":
        durations = [time.perf_counter() - start]
    label += f" (whole fit {(time.perf_counter() - start) / seed_count:.1f} s)"
    ess = np.mean([fit.summary()["ess"].min() for fit in fits])
    print_rate(label, ess, sum(durations) / seed_count, baseline)


def time_plain_pymc(data, features, tunings):
    compiled = plain_pymc.compile_model(*plain_pymc.prepare_swissmetro(data.frame, features))
    rates = []
    for tune in tunings:
        start = time.perf_counter()
        trace = plain_pymc.sample_posterior(compiled, tune)
        seconds = time.perf_counter() - start
        ess = az.summary(trace, kind="diagnostics", round_to="none")["ess_bulk"].min()
        rates.append(print_rate(f"plain PyMC, low rank, {tune} tuning steps", ess, seconds))
    return max(rates)


def compare_swissmetro():
    data = bg.datasets.swissmetro(persons=False)
    baseline = time_plain_pymc(data, lambda x: x, (200, 400, 800))
    fixed = bg.GPUA(SWISSMETRO, features=bg.Linear(), eta=0.1, xi=0.1, c=1)
    time_gpua("η and ξ fixed", fixed, data, baseline)
    # A chain occasionally visits a second, small mode, so average over seeds.
    time_gpua(
        "η and ξ learned", bg.GPUA(SWISSMETRO, features=bg.Linear()), data, baseline, seed_count=10
    )


def compare_fourier():
    data = bg.datasets.swissmetro(persons=False)
    model = bg.GPUA(SWISSMETRO, features=bg.Fourier(gamma=0.1), eta=0.1, xi=0.1, c=1)
    frequencies = np.sqrt(0.1) * np.random.default_rng(0).standard_normal((100, 7)).T

    def compute_fourier_features(x):
        return np.concatenate([np.cos(x @ frequencies), np.sin(x @ frequencies)], axis=-1) / 10

    time_gpua(
        "200 Fourier features", model, data, time_plain_pymc(data, compute_fourier_features, (400,))
    )


def time_pymc_marketing(kind, data):
    """The best rate of pymc-marketing, which needs an older PyMC and so its own environment."""
    wide = data.frame.pivot(index=["id", "chid"], columns="alt", values=SUPPLIERS)
    wide.columns = [f"{name}_{supplier}" for name, supplier in wide.columns]
    wide["choice"] = "s" + data.frame[data.counts > 0].set_index(["id", "chid"])["alt"].astype(str)
    with tempfile.NamedTemporaryFile(suffix=".csv") as file:
        wide.to_csv(file.name)
        return max(print_rate(**run) for run in run_peer("marketing", file.name, kind))


# pymc-marketing always has option constants, so ours get them too.
ELECTRICITY = " + ".join([*SUPPLIERS, "C(alt)"])


def compare_logit():
    data = bg.datasets.electricity()
    time_gpua("Logit", bg.Logit(ELECTRICITY), data, time_pymc_marketing("logit", data))


def compare_mixed_logit():
    data = bg.datasets.electricity()
    model = bg.Logit(ELECTRICITY, tastes=bg.RandomTastes(SUPPLIERS))
    time_gpua("MixedLogit", model, data, time_pymc_marketing("mixed", data))


def compare_biogeme():
    data = bg.datasets.swissmetro(biogeme_sample=True, persons=False)
    wide = data.frame.pivot(index="task", columns="mode", values=["time", "cost"]) / 100
    wide.columns = [f"{name}_{mode}" for name, mode in wide.columns]
    wide["car_offered"] = 1 * wide["time_car"].notna()
    codes = {"train": 1, "swissmetro": 2, "car": 3}
    wide["choice"] = data.frame[data.counts > 0].set_index("task")["mode"].astype(str).map(codes)
    devices = {"XLA_FLAGS": f"--xla_force_host_platform_device_count={max(os.cpu_count(), 4)}"}
    with tempfile.TemporaryDirectory() as directory:
        wide.fillna(0).to_csv(f"{directory}/wide.csv", index=False)
        runs = run_peer(
            "biogeme", "wide.csv", environment=ONE_THREAD | devices, directory=directory
        )
    time_gpua(
        "Logit", bg.Logit("time + cost + C(mode)"), data, max(print_rate(**run) for run in runs)
    )


if __name__ == "__main__":
    with threadpool_limits(1):
        run_cases(
            compare_swissmetro,
            compare_fourier,
            compare_logit,
            compare_mixed_logit,
            compare_biogeme,
        )
