"""Time a 50 × 50 decoy map over 1,000 draws, and the best 4 of 20 candidates.

Run with `python benchmarks/postestimation.py`. Their time does not depend on how the draws
were made, so the fits are by MAP. Each query runs once, after a small one has loaded the
compiled kernels.
"""

import time

import numpy as np
import pandas as pd

import bayes_gpua as bg

FORMULA = "price + storage"


def simulate_plans(plan_count: int, seed: int) -> pd.DataFrame:
    rng = np.random.default_rng(seed)
    price, storage = rng.uniform(5, 25, plan_count), rng.uniform(100, 1000, plan_count)
    return pd.DataFrame({"price": price, "storage": storage, "margin": price - storage / 200})


def simulate_choices() -> bg.ChoiceData:
    sizes = np.random.default_rng(0).integers(2, 6, 1000)
    frame = simulate_plans(sizes.sum(), 1).assign(task=np.repeat(np.arange(len(sizes)), sizes))
    frame = frame.assign(plan=frame.groupby("task").cumcount(), person=frame["task"] // 10)
    tasks = bg.ChoiceData.from_long(frame, task="task", option="plan", person="person", outside=-1)
    true_model = bg.GPUA(FORMULA, features=bg.Linear(), eta=0.3, xi=1, tastes=None)
    return true_model.simulate(tasks, b=6, w=[-0.2, 0.004], outside=1, nest_scale=0.8, seed=2)


def time_call(name: str, function):
    wall, cpu = time.perf_counter(), time.process_time()
    result = function()
    wall, cpu = time.perf_counter() - wall, time.process_time() - cpu
    print(f"  {name}: {wall:.2f} s ({cpu:.2f} s of CPU)")
    return result


def time_queries(fit: bg.Fit) -> None:
    pair = {"basic": {"price": 9, "storage": 250}, "pro": {"price": 16, "storage": 700}}
    bg.what_if(fit, pair, drop="pro")
    time_call("decoy map", lambda: bg.decoy_map(fit, pair, target="pro", points=50, draws=1000))
    best = time_call(
        "4 of 20", lambda: bg.best_line_up(fit, simulate_plans(20, 3), k=4, margin="margin")
    )
    print(*(f"    {note}" for note in best.notes), sep="\n")


if __name__ == "__main__":
    data = simulate_choices()
    for name, tastes in (("GP_UA", None), ("GP_UA with random tastes", bg.RandomTastes())):
        print(name)
        time_queries(bg.GPUA(FORMULA, tastes=tastes).fit(data, method="map", draws=1000, seed=1))
