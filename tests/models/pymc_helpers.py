"""Evaluate PyMC models op by op, since compiling each graph would take seconds."""

import numpy as np
import pytest
from pymc.model.transform.conditioning import remove_value_transforms

from bayes_gpua.backends import log_density

INTERPRETED = {"compile_kwargs": {"mode": log_density._INTERPRETED_MODE}}


def build_logp_function(built, names):
    """Map a draw, by name, to the total log density of the variables in `names`."""
    model = remove_value_transforms(built)
    logp = model.logp([model[name] for name in names])
    function = model.compile_fn(
        logp, inputs=model.value_vars, on_unused_input="ignore", **INTERPRETED["compile_kwargs"]
    )
    return lambda draw: float(function({x.name: draw[x.name] for x in model.free_RVs}))


def assert_built_model_has_sampled_likelihood(model, data):
    """Compare `build` with the graph that NUTS samples, at a random point of the latter."""
    posterior = model.resolve_defaults(data).build_posterior(data)
    sampled = log_density.LogDensity(posterior.build_sampler_model(), compiled=False)
    point = np.random.default_rng(0).normal(0, 0.3, sampled.size)
    draw = {name: x[0] for name, x in sampled.compute_variables(point[None]).items()}
    graph = sampled.model
    likelihood = graph.replace_rvs_by_values([graph["likelihood"]])[0]
    segments = [point[part].reshape(sampled.shapes[name]) for name, part in sampled.slices.items()]
    function = graph.compile_fn(
        likelihood,
        inputs=graph.value_vars,
        point_fn=False,
        on_unused_input="ignore",
        **INTERPRETED["compile_kwargs"],
    )
    actual = build_logp_function(posterior.build_pymc_model(), ["choice"])(draw)
    assert actual == pytest.approx(function(*segments), abs=1e-4)
    return sampled, point
