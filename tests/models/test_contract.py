"""Every choice model supports fitting, prediction, evaluation, simulation and saving."""

import numpy as np
import pytest
from matplotlib import pyplot as plt

import bayes_gpua as bg
from tests import reference_gpua
from tests.models.pymc_helpers import assert_built_model_has_sampled_likelihood
from tests.models.test_compiled_nuts import build_two_class_data

FORMULA = "price + quality"
MODELS = [
    bg.Logit(FORMULA),
    bg.Logit(FORMULA, features=bg.Fourier(10)),
    bg.Logit(FORMULA, tastes=bg.LatentClasses(2)),
    bg.MixedLogit(FORMULA),
    bg.NestedLogit(FORMULA, nests={"first": list("abc")}),
    bg.GPUA(FORMULA),
    bg.GPUA(FORMULA, tastes=None, per_attribute=True),
    bg.MultiScaleGPUA(FORMULA, tastes=None),
    bg.ContextLogit(FORMULA),
    bg.RandomRegret(FORMULA),
    bg.RandomRegret(FORMULA, tastes=bg.RandomTastes("price")),
    bg.ContextualConcavity(FORMULA),
    bg.CDM(FORMULA),
    bg.CDM(FORMULA, rank=1),
]
pytestmark = [
    pytest.mark.parametrize("model", MODELS, ids=repr),
    pytest.mark.filterwarnings("ignore:Pareto k"),
]


@pytest.fixture(scope="module")
def data():
    frame = reference_gpua.build_ragged_frame(0, task_count=120, sizes=(2, 5))
    frame = frame.assign(person=frame["task"].str[1:].astype(int) // 4, secret="not for the file")
    return bg.ChoiceData.from_long(
        frame, task="task", option="option", count="count", person="person"
    )


def test_model_supports_the_full_workflow(model, data, tmp_path):
    fit = model.fit(data, method="map", seed=0, draws=200)
    summary = fit.summary()
    assert list(summary.columns) == ["estimate", "sd", "lower", "upper", "ess", "r_hat"]
    assert np.isfinite(summary[["estimate", "sd"]]).all(axis=None)
    assert repr(fit.model) in repr(fit)

    shares = fit.predict()
    np.testing.assert_allclose(shares.groupby("task")["probability"].sum(), 1)
    assert (shares["lower"] <= shares["upper"]).all()
    # One task alone gets the probabilities that it had among all the others.
    alone = fit.predict(data.subset([0]))
    np.testing.assert_allclose(alone["probability"], shares["probability"][: len(alone)], atol=1e-9)
    uniform_log_likelihood = np.average(-np.log(data.sizes[data.task_of_row]), weights=data.counts)
    assert fit.score()["log_likelihood"] > uniform_log_likelihood + 0.1

    tree = fit.to_arviz()
    assert tree["log_likelihood"]["choice"].shape == (1, 200, data.n_choices)
    assert tree["posterior_predictive"]["choice"].shape == (1, 200, data.n_choices)
    assert bg.loo(fit).n_data_points == data.n_choices
    assert model.simulate(data, seed=0).n_choices == data.n_choices

    fit.save(tmp_path / "fit.nc")
    loaded = bg.load(tmp_path / "fit.nc")
    assert loaded.model == fit.model
    assert loaded.summary().equals(summary)
    assert loaded.predict().equals(shares)
    assert "secret" not in loaded.data.frame

    options = data.frame.drop_duplicates("option")[["option", "price", "quality"]][:3]
    target, competitor, added = options["option"]
    effect = bg.context_effect(loaded, options, target=target, competitor=competitor, added=added)
    assert -1 < effect.lower <= effect.upper < 1
    plt.close(bg.plot_context_effect(effect).figure)


def test_built_model_has_the_sampled_density(model, data):
    sampled, point = assert_built_model_has_sampled_likelihood(model, data)
    direction, gradient = np.random.default_rng(1).normal(0, 0.3, sampled.size), sampled(point)[1]
    derivative = (
        sampled(point + 1e-6 * direction)[0] - sampled(point - 1e-6 * direction)[0]
    ) / 2e-6
    assert gradient @ direction == pytest.approx(derivative, rel=1e-4, abs=1e-5)


@pytest.mark.slow
def test_nuts_agrees_with_the_posterior_mode(model, data):
    if isinstance(model.tastes, bg.LatentClasses):
        data = build_two_class_data()
    sampled = model.fit(data, seed=1, progress=False)
    assert sampled.idata["sample_stats"]["diverging"].sum() == 0
    shares = sampled.predict(new_people=True)
    optimum = model.fit(data, method="map", seed=1).predict(new_people=True)["probability"]
    assert optimum.between(shares["lower"], shares["upper"]).mean() > 0.95
