"""Gradients a second under plain `pm.sample`, for GP_UA with η and ξ learned on Swissmetro.

The same model is written with this library's parts, and with `pytensor.tensor.linalg.solve` on
tasks padded to one size. The time is CPU time in the sampler, without compilation.
"""

import time
from unittest.mock import patch

import numpy as np
import nutpie
import pymc as pm
import pytensor.tensor as pt

import bayes_gpua as bg
from harness import SWISSMETRO


def declare_with_parts(value, x, data, eta, xi):
    utility = bg.compute_gpua_utility(value, x, data, eta=eta, xi=xi)
    bg.Choice("choice", utility=utility, data=data)


def declare_with_solve(value, x, data, eta, xi):
    slots = np.arange(data.sizes.max())
    is_offered = slots < data.sizes[:, None]
    rows = data.starts[:-1, None] + slots * is_offered
    distances = ((x[rows][:, :, None] - x[rows][:, None]) ** 2).sum(axis=-1)
    similarity = pt.exp(-xi * distances / 2) * (is_offered[:, :, None] & is_offered[:, None])
    solution = pt.linalg.solve(eta * np.eye(len(slots)) + similarity, value[rows], b_ndim=1)
    utility = value[rows] - eta * solution - 1e9 * ~is_offered
    pm.Categorical("choice", logit_p=utility, observed=data.chosen_indices)


def build_model(declare_likelihood, data):
    x = bg.build_design_matrix(data, SWISSMETRO).to_numpy()
    with pm.Model() as model:
        b = pm.HalfNormal("b", 10)
        w = pm.StudentT("w", nu=4, mu=0, sigma=1, shape=x.shape[1])
        eta, xi = pm.LogNormal("eta", -2, 1), pm.LogNormal("xi", 0, 1)
        declare_likelihood(b + x @ w, x, data, eta, xi)
    return model


def measure_gradient_rate(model, draws):
    """Return gradients per CPU second. A depth limit keeps the slow model's run short."""
    seconds, sample = [], nutpie.sample

    def sample_and_time(*arguments, **options):
        start = time.process_time()
        trace = sample(*arguments, **options)
        seconds.append(time.process_time() - start)
        return trace

    options = {"chains": 1, "random_seed": 1, "quiet": True, "discard_tuned_samples": False}
    with patch.object(nutpie, "sample", sample_and_time):
        idata = pm.sample(draws, tune=draws, model=model, nuts={"maxdepth": 4}, **options)
    steps = (idata[x]["n_steps"].sum().item() for x in ("warmup_sample_stats", "sample_stats"))
    return sum(steps) / seconds[0]


if __name__ == "__main__":
    data = bg.datasets.swissmetro()
    parts, solve = (build_model(x, data) for x in (declare_with_parts, declare_with_solve))
    log_densities = [x.compile_logp(mode="FAST_COMPILE")(x.initial_point()) for x in (parts, solve)]
    np.testing.assert_allclose(*log_densities)
    rates = measure_gradient_rate(parts, 300), measure_gradient_rate(solve, 20)
    print(f"parts: {rates[0]:,.0f}/s, solve: {rates[1]:,.1f}/s, ratio: {rates[0] / rates[1]:.1f}")
