"""The fused kernels for affine utilities, against evaluation through the terms."""

from copy import copy
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

import bayes_gpua as bg
from bayes_gpua.models.heterogeneity.random_coefficients import conditional, marginal_likelihood
from bayes_gpua.models.heterogeneity.random_coefficients.quadrature import get_standard_nodes

CORRELATED = bg.RandomTastes(correlated=True, traits="age")
MODELS = {
    "logit": bg.Logit("x + y", tastes=CORRELATED),
    "nested logit": bg.Logit("x + y", tastes=bg.RandomTastes(), nest_outside=True),
    "GP_UA": bg.GPUA("x + y", features=bg.Linear()),
    "GP_UA with random b": bg.GPUA("x + y", eta=0.3, xi=1, tastes=bg.RandomTastes(["b"])),
}


@pytest.fixture(scope="module")
def data():
    """A weighted panel with sets of several sizes, phantoms, and "none" in only some tasks."""
    rng = np.random.default_rng(0)
    sizes = rng.integers(2, 6, 120)
    task = np.repeat(np.arange(len(sizes)), sizes)
    position, person = np.arange(len(task)) - (sizes.cumsum() - sizes)[task], task % 17
    is_phantom = (position == 3) & (task % 2 == 0)
    utility = rng.gumbel(size=len(task)) - 100 * is_phantom
    frame = pd.DataFrame(rng.normal(size=(len(task), 2)), columns=["x", "y"]).assign(
        task=task,
        person=person,
        option=np.where((position == 0) & (task % 3 > 0), "none", position.astype(str)),
        chosen=utility == pd.Series(utility).groupby(task).transform("max"),
        phantom=is_phantom,
        age=person % 5,
        weight=1 + person % 3,
    )
    roles = {name: name for name in ("task", "option", "person", "weight", "phantom")}
    return bg.ChoiceData.from_long(frame, **roles, choice="chosen", outside="none")


def build_marginal(model, data):
    marginal = model.resolve_defaults(data).build_posterior(data).marginal
    size = marginal.space.hyperparameter_count + marginal.space.coefficient_count
    return marginal, np.random.default_rng(1).normal(0, 0.5, size)


@pytest.mark.parametrize("name", MODELS)
def test_fused_kernels_match_general_evaluation(name, data):
    fused, point = build_marginal(MODELS[name], data)
    general = replace(fused, integrator=copy(fused.integrator))
    assert fused.integrator.is_affine
    general.integrator.is_affine = False
    values = fused.compute_values(point)
    actual, expected = (x.integrator.bind_values(values) for x in (fused, general))

    modes = actual.find_modes(None)
    reference = expected.find_modes(modes)
    assert (reference.tastes == modes.tastes).all()  # They already meet its tolerance.
    modes = actual.find_modes(actual.find_modes(modes))
    reference = expected.find_modes(modes)
    if name == "logit":  # In a nest, the kernel's information is observed.
        np.testing.assert_allclose(modes.precision, reference.precision, rtol=1e-3, atol=1e-4)

    nodes = fused.integrator.build_adaptive_nodes(modes, 32)
    points = nodes.points.T
    np.testing.assert_allclose(actual.evaluate(points), expected.evaluate(points), rtol=1e-5)
    for fused_gradient, gradient in zip(
        fused.compute_gradients(point, actual, nodes),
        general.compute_gradients(point, expected, nodes),
        strict=True,
    ):
        np.testing.assert_allclose(fused_gradient, gradient, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("name", MODELS)
def test_fused_probabilities_match_general_evaluation(name, data):
    marginal, point = build_marginal(MODELS[name], data)
    choices, values = marginal.integrator, marginal.compute_values(point)
    nodes = get_standard_nodes(48, choices.deviations.taste_count)
    tastes = nodes[..., None].repeat(choices.deviations.chooser_count, axis=2)
    expected = np.exp(choices.compute_log_probabilities(values, tastes)).mean(axis=0)
    actual = choices.average_affine_probabilities(values, nodes.T)
    np.testing.assert_allclose(actual, expected, atol=1e-12)


@pytest.mark.parametrize("name", MODELS)
def test_person_design_is_independent_of_block_size(name, data, monkeypatch):
    marginal, point = build_marginal(MODELS[name], data)
    values = marginal.compute_values(point)
    expected = marginal.integrator.compute_person_design(values)[0]
    monkeypatch.setattr(conditional, "_CACHE_CELLS", 100)
    actual = build_marginal(MODELS[name], data)[0].integrator.compute_person_design(values)[0]
    np.testing.assert_allclose(actual, expected, atol=1e-6)


def test_information_is_independent_of_block_size(data, monkeypatch):
    marginal, point = build_marginal(bg.GPUA("x + y"), data)
    modes = marginal.integrator.find_modes(marginal.compute_values(point), None)
    expected = marginal.compute_information(point, modes)
    monkeypatch.setattr(marginal_likelihood, "_MAX_JACOBIAN_CELLS", 1000)
    for actual, whole in zip(marginal.compute_information(point, modes), expected, strict=True):
        np.testing.assert_allclose(actual, whole, atol=1e-5)


def test_person_without_choices_keeps_the_prior(data):
    is_first = data.person_of_task[data.task_of_row] == 3
    marginal, point = build_marginal(
        MODELS["nested logit"], data.with_counts(data.counts * ~is_first)
    )
    likelihood = marginal.integrator.bind_values(marginal.compute_values(point))
    modes = likelihood.find_modes(None)
    assert not modes.tastes[:, 3].any()
    assert (modes.precision[3] == np.eye(3)).all()
    nodes = marginal.integrator.build_adaptive_nodes(modes, 32)
    assert not marginal.compute_gradients(point, likelihood, nodes)[1][..., 3].any()


def test_lognormal_tastes_are_not_affine(data):
    model = bg.Logit("x + y", tastes=bg.RandomTastes(lognormal={"x": 1}))
    assert not build_marginal(model, data)[0].integrator.is_affine


def test_mode_is_independent_of_the_node_budget(data, monkeypatch):
    """On large data, the bias of fewer nodes would be several posterior standard deviations."""
    model = bg.MixedLogit("x + y")
    expected = model.build_posterior(data).joint_mode.point
    monkeypatch.setattr(marginal_likelihood, "_NODE_CELLS", 1)
    np.testing.assert_array_equal(model.build_posterior(data).joint_mode.point, expected)
