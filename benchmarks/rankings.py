"""Plackett-Luce against choix, and the accuracy and cost of Thurstone's recursion.

Run with `pip install -e '.[benchmarks]'` and then `python benchmarks/rankings.py`. The NASCAR rows
need BAYES_GPUA_DATA. Times are the best of several runs, after a first that compiles.
"""

import argparse
import os
import time
from contextlib import suppress
from functools import partial
from itertools import permutations
from pathlib import Path

import choix
import numpy as np
import pandas as pd
from scipy.special import gammaln

import bayes_gpua as bg

# Each method stops as soon as every log worth is this close to the maximum likelihood estimate.
ACCURACY = 1e-6


def measure_best_time(function, budget=1.0):
    times = []
    while sum(times) < budget or len(times) < 2:
        start = CLOCK()
        function()
        times.append(CLOCK() - start)
    return min(times)


def load_nascar():
    table = pd.read_csv(Path(os.environ["BAYES_GPUA_DATA"]) / "nascar2002.csv")
    table = table.query("driver_id <= 83").sort_values(["race", "position"])
    return [(race["driver_id"] - 1).tolist() for _, race in table.groupby("race")]


def simulate_rankings(ranking_count=100_000, size=10, item_count=1000):
    rng = np.random.default_rng(0)
    shown = np.array([rng.choice(item_count, size, replace=False) for _ in range(ranking_count)])
    utility = rng.normal(size=item_count)[shown] + rng.gumbel(size=shown.shape)
    return np.take_along_axis(shown, np.argsort(-utility), axis=1).tolist()


def compute_gradient(orders, log_worth):
    """The gradient by the textbook formula, to show that the reference is the maximum."""
    gradient = np.zeros(len(log_worth))
    for size in set(map(len, orders)):
        items = np.array([order for order in orders if len(order) == size])
        worth = np.exp(log_worth)[items]
        remaining_worth = worth[:, ::-1].cumsum(axis=1)[:, ::-1]
        np.add.at(gradient, items, 1 - worth * (1 / remaining_worth).cumsum(axis=1))
    return gradient


def time_until_converged(step, reference, timeout):
    """The time that one of choix's iterations takes to reach the accuracy, and no longer."""
    params, elapsed = None, 0.0
    while elapsed < timeout:
        start = CLOCK()
        params = step(params)
        elapsed += CLOCK() - start
        if np.abs(params - params.mean() - reference).max() < ACCURACY:
            return elapsed
    return np.inf


def time_choix(orders, reference):
    """A method that has taken longer than the best so far is stopped, and shown as inf."""
    n = len(reference)

    def run_spectral_step(params):
        return choix.lsr_rankings(n, orders, initial_params=params)

    def run_mm_step(params):
        from choix.mm import _mm_rankings  # mm_rankings cannot take a single step.

        wins, denominators = _mm_rankings(n, orders, np.zeros(n) if params is None else params)
        return choix.utils.log_transform(wins / denominators)

    times, repeats = {}, 5 if len(orders) < 1000 else 1
    for name, step in {"choix ilsr": run_spectral_step, "choix mm": run_mm_step}.items():
        limit = min(times.values(), default=np.inf) * (10 if repeats > 1 else 1)
        times[name] = min(time_until_converged(step, reference, limit) for _ in range(repeats))
    # choix's general optimiser is far slower, and would take hours on the large set.
    if repeats > 1:
        start = CLOCK()
        with suppress(RuntimeError):
            result = choix.opt_rankings(n, orders, alpha=1e-9, tol=ACCURACY)
            is_close = np.abs(result - result.mean() - reference).max() < 10 * ACCURACY
            times["choix opt"] = CLOCK() - start if is_close else np.inf
    return times


def compare_plackett_luce(name, orders):
    model = bg.PlackettLuce(c=0)

    def fit(**settings):
        data = bg.RankingData.from_orders(orders, partial="subset")
        return model.fit(data, method="map", seed=0, **settings)

    estimate = fit(draws=4).summary()["estimate"].to_numpy()
    max_gradient = np.abs(compute_gradient(orders, estimate)).max()
    print(f"\n{name}: largest gradient at our estimate {max_gradient:.0e}")
    baseline_times = time_choix(orders, estimate)
    for method, seconds in baseline_times.items():
        print(f"  {method:<42}{seconds:9.4f} s")
    gpua_times = {
        "read and fit, estimate alone (draws=4)": measure_best_time(lambda: fit(draws=4)),
        "read and fit, with 2,000 Laplace draws": measure_best_time(fit),
    }
    for method, seconds in gpua_times.items():
        ratio = min(baseline_times.values()) / seconds
        print(f"  {method:<42}{seconds:9.4f} s {ratio:6.1f} times as fast")


def build_thurstone_predictor(orders):
    data, model = bg.RankingData.from_orders(orders), bg.Thurstone()
    return model.build_predictor(model.build_posterior(data).state, data)


def check_thurstone():
    rng, mean = np.random.default_rng(0), np.array([1.0, 0.4, 0.0, -0.5, -0.9])
    orders = np.array(list(permutations(range(5))))
    exact = np.exp(build_thurstone_predictor(orders).compute_log_likelihood({"utility": mean}))
    print(f"\nThurstone, all 120 orders of 5 items: their sum less 1 is {exact.sum() - 1:.0e}")
    print("  Monte Carlo draws   rms difference   Monte Carlo's own error")
    code = 5 ** np.arange(5)
    for draw_count in (10**4, 10**5, 10**6, 10**7):
        counts = np.zeros(5**5)
        for _ in range(10):
            sampled_orders = np.argsort(-rng.normal(mean, size=(draw_count // 10, 5)))
            counts += np.bincount(sampled_orders @ code, minlength=5**5)
        difference = np.sqrt(np.mean((counts[orders @ code] / draw_count - exact) ** 2))
        standard_error = np.sqrt(np.mean(exact * (1 - exact) / draw_count))
        print(f"  {draw_count:>17,}{difference:17.1e}{standard_error:26.1e}")
    print("  items   µs an item, with gradient   error in log probability, for equal items")
    for size in (4, 16, 64, 256, 1024):
        utility = rng.normal(size=size)
        predictor = build_thurstone_predictor(
            np.argsort(-rng.normal(utility, size=(4096 // size, size)))
        )
        evaluate = partial(predictor.compute_log_likelihood, {"utility": utility})
        seconds = measure_best_time(evaluate, 0.2)
        error = predictor.compute_log_likelihood({"utility": 0 * utility})[0] + gammaln(size + 1)
        print(f"  {size:5}{1e6 * seconds / predictor.unique_data.n_rows:28.2f}{error:44.0e}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cpu", action="store_true", help="time the processor, not the clock")
    CLOCK = time.process_time if parser.parse_args().cpu else time.perf_counter
    if "BAYES_GPUA_DATA" in os.environ:
        compare_plackett_luce("NASCAR, 36 races of 83 drivers", load_nascar())
    compare_plackett_luce("100,000 rankings of 10 out of 1,000 items", simulate_rankings())
    check_thurstone()
