"""The time of each hot gradient, against one core's memory and arithmetic bounds.

    BAYES_GPUA_DATA=DIRECTORY python benchmarks/roofline.py

The bound is the longer of two times. One is that of reading the data once, at the rate measured on
an array of the same size. The other is that of the multiply-adds, at the rate of a large matrix
product, plus the exponentials and logarithms, at their rates in a vectorized loop.
"""

import timeit
from functools import cache
from time import process_time

import numba
import numpy as np
import pandas as pd
from threadpoolctl import threadpool_limits

import bayes_gpua as bg
from bayes_gpua.backends.c_function import CompiledLogDensity, bind_kernel, compile_c_function
from bayes_gpua.inference.gibbs.population import compute_pooled_density
from bayes_gpua.kernels import elementary, panel_logit, shrinkage, softmax
from bayes_gpua.models.compiled.posterior import CompiledPosterior
from bayes_gpua.models.heterogeneity.random_coefficients.parameterization import TasteDeviations
from harness import SWISSMETRO, build_choice_data, read_conjoint, simulate_choices

CAMERA = "canon + sony + nikon + panasonic + pixels + zoom + video + swivel + wifi + price"


def measure_microseconds(function):
    function()
    timer = timeit.Timer(function, timer=process_time)
    repeats = 1 + int(0.05 / max(timer.timeit(1), 1e-6))
    return 1e6 * min(timer.repeat(5, repeats)) / repeats


@numba.njit(error_model="numpy")
def apply_repeatedly(function, values, out):
    for _ in range(100):
        for i in range(len(values)):
            out[i] = function(values[i])


@cache
def measure_unit_costs():
    """The microseconds of one multiply-add, one exponential and one logarithm."""
    square, values = np.ones((1000, 1000)), np.linspace(1, 5, 1024)
    costs, out = [measure_microseconds(lambda: square @ square[::-1].copy()) / 1e9], values.copy()
    for function in (elementary.exp, elementary.log):
        duration = measure_microseconds(lambda f=function: apply_repeatedly(f, values, out))
        costs.append(duration / (100 * len(values)))
    return np.array(costs)


def compare_with_bound(density, point, layout, direct_count, transformed_count=0):
    """Count the work without padding. A direct column is zero for each task's first option."""
    sizes, has_transform = layout.sizes, transformed_count > 0
    pair_count = has_transform * (sizes @ (sizes - 1) // 2)
    entry_count = direct_count * (sizes - 1).sum() + transformed_count * sizes.sum()
    # H takes one factorization, a forward and a backward solve, and each pair's derivative.
    solve_count = has_transform * (sizes**3 / 6 + 2 * sizes**2).sum() + 3 * pair_count
    counts = [2 * entry_count + solve_count, sizes.sum() + pair_count, len(sizes)]
    stream = np.ones(entry_count // 2 + sizes.sum() + pair_count)  # Entries are float32.
    row = {
        "gradient": measure_microseconds(lambda: density(point)),
        "memory": measure_microseconds(lambda: stream @ stream),
        "arithmetic": measure_unit_costs() @ counts,
    }
    row["ratio"] = row["gradient"] / max(row["memory"], row["arithmetic"])
    return row | profile_stages(layout, pair_count)


def profile_stages(layout, pair_count):
    """Time the softmax and H alone, each with its gradient, on tasks of the same sizes."""
    values, eta = np.ones((1, layout.row_count)), np.ones(1)
    no_columns = (np.empty(0), np.empty((0, layout.row_count), np.float32), None)
    distances = np.ones(pair_count)

    def evaluate_softmax():
        softmax.compute_logit_log_likelihood(*no_columns, values[0], layout)

    def apply_transform():
        outputs = shrinkage.shrink_tiles(values, distances, eta, layout.tiles)
        shrinkage.shrink_tiles_adjoint(values, values, *outputs, eta, layout.tiles)

    transform_time = measure_microseconds(apply_transform) if pair_count else 0
    return {"softmax alone": measure_microseconds(evaluate_softmax), "H alone": transform_time}


def build_posterior(model, data):
    return model.resolve_defaults(data).build_posterior(data)


def measure_pooled(model, data):
    """The whole log density that NUTS calls, with the priors."""
    posterior = build_posterior(model, data)
    compiled = CompiledPosterior(posterior, TasteDeviations(posterior.terms), posterior.space)
    origin = compiled.draw_position(np.random.default_rng(0), 0)
    density = bind_kernel(compute_pooled_density, compiled.model, origin, np.eye(len(origin)))
    counts = [len(x.shared_indices) for x in compiled.model.design.predictors[:2]]
    return compare_with_bound(density, 0 * origin, posterior.design.layout, *counts)


@numba.njit
def evaluate_persons(tastes, design, offsets):
    by_taste = tastes.reshape(-1, panel_logit.LANE_COUNT * len(design.blocks))
    results = panel_logit.compute_panel_likelihood(
        design, offsets, by_taste, tastes[:0], np.ones(3)
    )
    return results[0].sum(), results[1].ravel()


def measure_persons(model, data):
    """The gradient in every person's tastes: one leapfrog step of hierarchical Bayes."""
    posterior = build_posterior(model, data)
    deviations = posterior.predictor.deviations
    compiled = CompiledPosterior(posterior.pooled, deviations, posterior.space)
    arguments = (compiled.model.design, compiled.model.offsets)
    density = CompiledLogDensity(compile_c_function(evaluate_persons, None, arguments), arguments)
    point = np.random.default_rng(0).normal(0, 0.5, deviations.taste_count * compiled.lane_count)
    counts = [len(x.taste_indices) for x in compiled.model.design.predictors[:2]]
    return compare_with_bound(density, point, posterior.pooled.design.layout, *counts)


def measure_graph(model, data):
    """The density of a model with fixed η and ξ on data too large for the panel kernel."""
    posterior = build_posterior(model, data)
    density = posterior.compile_density()
    return compare_with_bound(
        density, np.zeros(density.size), posterior.design.layout, density.size
    )


def main():
    pooled, camera = (
        bg.datasets.swissmetro(persons=False),
        build_choice_data(read_conjoint("camera")),
    )
    fixed = {"features": bg.Linear(), "eta": 0.1, "xi": 0.1, "c": 1}
    frame, formula = simulate_choices(np.full(1_000_000, 4), 10)
    rows = {
        "Swissmetro pooled, default GPUA": measure_pooled(bg.GPUA(SWISSMETRO), pooled),
        "Swissmetro pooled, fixed linear GPUA": measure_pooled(
            bg.GPUA(SWISSMETRO, **fixed), pooled
        ),
        "camera persons, MixedLogit": measure_persons(bg.MixedLogit(CAMERA), camera),
        "Swissmetro persons, default GPUA": measure_persons(
            bg.GPUA(SWISSMETRO), bg.datasets.swissmetro()
        ),
        "a million tasks, fixed linear GPUA": measure_graph(
            bg.GPUA(formula, **fixed), build_choice_data(frame)
        ),
    }
    costs = ", ".join(f"{1000 * x:.3g}" for x in measure_unit_costs())
    print(f"Nanoseconds of a multiply-add, an exponential and a logarithm: {costs}. Times in µs:")
    print(pd.DataFrame(rows).T.round(1).to_string())


if __name__ == "__main__":
    with threadpool_limits(1):
        main()
