"""Every model samples by the default method, through the compiled density."""

import numpy as np
import pytest

import bayes_gpua as bg
from bayes_gpua.backends import log_density
from tests.results.saved_fits import (
    FORMULA,
    build_choice_data,
    build_lottery_data,
    build_ranking_data,
)


def build_panel_data():
    return build_choice_data(person="person")


def build_two_class_data():
    """With only one true class, the posterior of two is multimodal."""
    slopes = {"w_class[1, price]": -0.05, "w_class[2, price]": 0.05}
    slopes |= {"w_class[1, quality]": 1.0, "w_class[2, quality]": -1.0}
    model = bg.Logit(FORMULA, tastes=bg.LatentClasses(2))
    return model.simulate(build_panel_data(), slopes, class_share=[0.7, 0.3], seed=0)


CASES = [
    (bg.Logit(FORMULA), build_choice_data),
    (bg.Logit(FORMULA, tastes=bg.LatentClasses(2)), build_two_class_data),
    (bg.MixedLogit(FORMULA), build_panel_data),
    (bg.NestedLogit(FORMULA, nests={"first": list("abc")}), build_choice_data),
    (bg.GPUA(FORMULA), build_panel_data),
    (bg.MultiScaleGPUA(FORMULA, scales=[0.25, 1]), build_choice_data),
    (bg.ContextLogit(FORMULA), build_choice_data),
    (bg.RandomRegret(FORMULA, tastes=bg.RandomTastes()), build_panel_data),
    (bg.ContextualConcavity(FORMULA), build_choice_data),
    (bg.CDM(FORMULA), build_choice_data),
    (bg.PlackettLuce(), build_ranking_data),
    (bg.Thurstone(), build_ranking_data),
    (bg.Mallows(), build_ranking_data),
    (bg.ProspectTheory(), build_lottery_data),
    (bg.ExpectedUtility(), build_lottery_data),
]


@pytest.fixture
def compiled_densities(monkeypatch):
    """Each density that a fit compiles."""
    densities, initialize = [], log_density.LogDensity.__init__

    def initialize_and_record(self, model, *, compiled=True, **options):
        initialize(self, model, compiled=compiled, **options)
        if compiled:
            densities.append(self)

    monkeypatch.setattr(log_density.LogDensity, "__init__", initialize_and_record)
    return densities


@pytest.mark.filterwarnings("ignore::bayes_gpua.FitWarning")
@pytest.mark.parametrize(("model", "build_data"), CASES, ids=[repr(x) for x, _ in CASES])
def test_short_run_agrees_with_the_mode_and_the_interpreter(model, build_data, compiled_densities):
    data = build_data()
    fit = model.fit(data, seed=1, draws=150, tune=200, chains=2, progress=False)
    shares = fit.predict(new_people=True)
    at_mode = model.fit(data, method="map", seed=1, draws=100).predict(new_people=True)
    assert fit.method == "nuts"
    assert fit.summary()["r_hat"].median() < 1.1
    assert at_mode["probability"].between(shares["lower"], shares["upper"]).mean() > 0.9

    is_linear = isinstance(model, bg.ChoiceModel) and model.is_linear
    assert bool(compiled_densities) or is_linear or fit.found.sampler != "NUTS"
    for density in compiled_densities[:1]:
        point = np.random.default_rng(0).normal(0, 0.3, density.size)
        expected = log_density.LogDensity(density.model, compiled=False)(point)
        for actual, reference in zip(density(point), expected, strict=True):
            np.testing.assert_allclose(actual, reference, rtol=1e-6, atol=1e-6)
