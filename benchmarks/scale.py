"""Time and peak memory as the data grow, and the logit's maximum likelihood fit against xlogit."""

import os
import tempfile
import time
from functools import partial

import numpy as np

import bayes_gpua as bg
from harness import (
    ONE_THREAD,
    build_choice_data,
    measure_call,
    run_cases,
    run_peer,
    simulate_choices,
)


def build_fixed_model(formula):
    return bg.GPUA(formula, features=bg.Linear(), eta=0.1, xi=0.1, c=1)


def warm_up():
    """Load the compiled kernels and the libraries, which `end_to_end.py` times."""
    frame, formula = simulate_choices(np.full(300, 4), 10)
    fit = build_fixed_model(formula).fit(build_choice_data(frame), draws=500, progress=False)
    bg.loo(fit), bg.ppc(fit)


def time_workflow(task_count):
    frame, formula = simulate_choices(np.full(300, 4), 10)
    build_fixed_model(formula).fit(build_choice_data(frame), method="map")
    frame, formula = simulate_choices(np.full(task_count, 4), 10)
    data, model = (
        measure_call("from_long", partial(build_choice_data, frame)),
        build_fixed_model(formula),
    )
    del frame
    measure_call('fit by "map"', lambda: model.fit(data, method="map", seed=1))
    measure_call("loading PyMC and ArviZ", warm_up)
    measure_call('fit by "laplace"', lambda: model.fit(data, method="laplace", seed=1))
    fit = measure_call("fit by NUTS", lambda: model.fit(data, seed=1, progress=False))
    print(f"    smallest ESS {fit.summary()['ess'].min():.0f}")
    for function in (bg.loo, bg.waic, bg.Fit.predict, bg.Fit.score, bg.ppc):
        measure_call(function.__name__, partial(function, fit))


def time_100k_tasks():
    time_workflow(100_000)


def time_1m_tasks():
    time_workflow(1_000_000)


def fit_and_predict(frame, formula):
    return build_fixed_model(formula).fit(build_choice_data(frame), method="map").predict()


def time_one_large_task():
    measure_call("warm-up", warm_up)
    for label, extra in (("100,000 tasks of 3", []), ("and one of 200", [200])):
        frame, formula = simulate_choices(np.array([3] * 100_000 + extra), 10)
        measure_call(label, partial(fit_and_predict, frame, formula))


def time_map_fit(label, model, data):
    def fit_or_refuse():
        try:
            model.fit(data, method="map", seed=1)
        except bg.ModelError as error:
            print(f"    refused: {error}")

    measure_call(label, fit_or_refuse)


def warm_up_map():
    frame, formula = simulate_choices(np.full(300, 4), 2)
    bg.GPUA(formula).fit(build_choice_data(frame), method="map")


def time_many_columns():
    warm_up_map()
    for label, features, task_count, max_size, attribute_count in [
        ("GPUA, 200 attributes", bg.Smooth(), 2000, 50, 200),
        ("GPUA, 200 Fourier features", bg.Fourier(), 10_000, 8, 6),
    ]:
        sizes = np.random.default_rng(1).integers(2, max_size + 1, task_count)
        frame, formula = simulate_choices(sizes, attribute_count, seed=1)
        time_map_fit(label, bg.GPUA(formula, features=features), build_choice_data(frame))


def time_ten_times_the_tasks():
    warm_up_map()
    for build_model, task_counts in [
        (bg.GPUA, (10_000, 100_000)),
        (build_fixed_model, (100_000, 1_000_000)),
    ]:
        for task_count in task_counts:
            frame, formula = simulate_choices(np.full(task_count, 4), 10)
            frame["weight"] = np.random.default_rng(0).lognormal(0, 0.5, task_count)[frame["task"]]
            for weight in (None, "weight"):
                label = f"{build_model.__name__}, {task_count:,}{', weighted' if weight else ''}"
                time_map_fit(label, build_model(formula), build_choice_data(frame, weight=weight))


def time_size_limits():
    warm_up_map()
    frame, formula = simulate_choices(np.full(500, 200), 5)
    data = build_choice_data(frame)
    time_map_fit("GPUA, 500 tasks of 200 options", bg.GPUA(formula), data)
    time_map_fit("with eta and xi fixed", bg.GPUA(formula, eta=0.1, xi=1), data)
    frame, formula = simulate_choices(np.full(2000, 4), 1, tasks_per_person=10)
    data = build_choice_data(frame.assign(brand=np.random.default_rng(0).integers(500, size=8000)))
    time_map_fit("MixedLogit, 500 levels", bg.MixedLogit(f"{formula} + C(brand)"), data)


def compare_with_xlogit():
    """From a table in memory to estimates with standard errors, the best of up to three runs."""
    for task_count, size, attribute_count in [
        (100_000, 4, 10),
        (100_000, 10, 30),
        (1_000_000, 4, 10),
    ]:
        frame, formula = simulate_choices(np.full(task_count, size), attribute_count)
        times = []
        for _ in range(3):
            start = time.perf_counter()
            fit = bg.Logit(formula, c=0).fit(build_choice_data(frame), method="map")
            summary = fit.summary()
            times.append(time.perf_counter() - start)
        with tempfile.NamedTemporaryFile(suffix=".parquet") as file:
            frame.to_parquet(file.name)
            runs = [
                run_peer("xlogit", file.name, environment=x)[0] for x in (ONE_THREAD, os.environ)
            ]
        peer = min(runs, key=lambda run: run["seconds"])
        print(
            f"  {task_count:,} tasks of {size} options, {attribute_count} attributes: "
            f"{min(times):.2f} s "
            f"against {peer['seconds']:.2f} s, {peer['seconds'] / min(times):.1f}×; "
            f"estimates within {np.abs(summary['estimate'] - peer['estimates']).max():.0e}",
            flush=True,
        )


if __name__ == "__main__":
    run_cases(
        time_100k_tasks,
        time_1m_tasks,
        time_one_large_task,
        time_many_columns,
        time_ten_times_the_tasks,
        time_size_limits,
        compare_with_xlogit,
    )
