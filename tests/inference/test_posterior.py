"""The posterior specification is immutable, and the table of methods is an extension point."""

import gc
import weakref
from dataclasses import FrozenInstanceError

import numpy as np
import pandas as pd
import pytest

import bayes_gpua as bg
from bayes_gpua.inference.draws import split_chains
from bayes_gpua.inference.methods.map_estimation import approximate_posterior
from bayes_gpua.inference.methods.registry import INFERENCE_METHODS
from bayes_gpua.models.likelihood.choice_posterior import ChoicePosterior


def simulate_panel(coefficient):
    rng, rows = np.random.default_rng(0), np.arange(800)
    x = rng.normal(size=(400, 2))
    utility = coefficient * x + rng.gumbel(size=x.shape)
    frame = pd.DataFrame({"task": rows // 2, "option": rows % 2, "person": rows // 20})
    frame["x"], frame["y"] = x.ravel(), (utility == utility.max(axis=1, keepdims=True)).ravel()
    return bg.ChoiceData.from_long(frame, task="task", option="option", choice="y", person="person")


def test_adapt_prior_returns_new_specification():
    posterior = bg.Logit("x").build_posterior(simulate_panel(40))
    sd = posterior.space.compute_prior_moments({})[1]
    adapted = posterior.adapt_prior(posterior.check_data())
    assert (adapted.space.compute_prior_moments({})[1] > sd).all()
    assert (posterior.space.compute_prior_moments({})[1] == sd).all()
    with pytest.raises(FrozenInstanceError):
        posterior.space = adapted.space


@pytest.mark.parametrize("tastes", [None, bg.RandomTastes(), bg.LatentClasses(2)], ids=repr)
def test_inference_does_not_change_specification(tastes):
    posterior = bg.Logit("x", tastes=tastes).build_posterior(simulate_panel(1))
    first, second = (approximate_posterior(posterior, 50, np.random.default_rng(0)) for _ in "12")
    np.testing.assert_equal(first.posterior, second.posterior)


def test_specification_is_freed_without_garbage_collection(monkeypatch):
    references = []
    monkeypatch.setattr(
        ChoicePosterior,
        "check_estimates",
        lambda self, _: references.append(weakref.ref(self)) or [],
    )
    gc.disable()
    try:
        bg.Logit("x").fit(simulate_panel(1), method="map")
        assert references[0]() is None
    finally:
        gc.enable()


def test_new_method_needs_only_one_table_row(monkeypatch):
    def run_point_mass(posterior, settings, rng):
        best = posterior.posterior_mode
        z_scores, points = (
            np.tile(x, (settings.draws, 1)) for x in (best.z_scores, best.mode.point)
        )
        return posterior.label_draws(
            split_chains(posterior.space.compute_named_draws(z_scores, points), 1)
        )

    monkeypatch.setitem(INFERENCE_METHODS, "point_mass", run_point_mass)
    model, data = bg.Logit("x"), simulate_panel(1)
    summary = model.fit(data, method="point_mass", draws=10).summary()
    expected = model.fit(data, method="map").summary()
    np.testing.assert_allclose(summary["estimate"], expected["estimate"])
