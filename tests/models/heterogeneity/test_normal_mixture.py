"""Random coefficients from a mixture of normals."""

import numpy as np
import pandas as pd
import pytest
from scipy.stats import multivariate_normal

import bayes_gpua as bg
from tests.models.panel_helpers import (
    compute_z_scores,
    generate_panel_frame,
    read_long_frame,
    softmax,
)

MODEL = bg.Logit("x + y", tastes=bg.RandomTastes(classes=2))
SHARES, MEANS, WITHIN_SD = np.array([0.7, 0.3]), np.array([[1.5, 0.5], [-1.5, 1.0]]), 0.4
PERSON_COUNT, TASK_COUNT = 150, 10
CLASSES = (np.arange(PERSON_COUNT) >= SHARES[0] * PERSON_COUNT).astype(int)


@pytest.fixture(scope="module")
def frame():
    frame, rng = generate_panel_frame(PERSON_COUNT, TASK_COUNT), np.random.default_rng(1)
    w = rng.normal(MEANS[CLASSES], WITHIN_SD)[frame["who"]]
    utility = (w * frame[["x", "y"]].to_numpy()).sum(axis=1) + rng.gumbel(size=len(frame))
    utility = utility.reshape(-1, 3)
    return frame.assign(chosen=(utility == utility.max(axis=1, keepdims=True)).ravel())


@pytest.fixture(scope="module")
def data(frame):
    return read_long_frame(frame, choice="chosen", person="who")


@pytest.fixture(scope="module")
def fit(data, tmp_path_factory):
    path = tmp_path_factory.mktemp("mixture") / "fit.nc"
    MODEL.fit(data, method="map", seed=1, draws=100).save(path)
    return bg.load(path)


def build_true_parameters():
    shifts = MEANS - SHARES @ MEANS
    covariance = WITHIN_SD**2 * np.eye(2) + (shifts.T * SHARES) @ shifts
    sd = np.sqrt(covariance.diagonal())
    parameters = {"w": SHARES @ MEANS, "w_sd": sd, "class_share": SHARES}
    correlation = np.array([covariance[0, 1] / sd.prod()])
    return parameters | {"taste_correlation": correlation, "class_shift": shifts.ravel()}


def build_grid(shares):
    """Return a fine grid of coefficients, and its probabilities under the true classes."""
    axis = np.linspace(-3.5, 3.5, 57)
    grid = np.stack(np.meshgrid(axis, axis + 0.75), axis=-1).reshape(-1, 2)
    density = shares @ np.array([multivariate_normal(x, WITHIN_SD**2).pdf(grid) for x in MEANS])
    return grid, density / density.sum()


def assert_recovery(fit):
    values = np.concatenate(list(build_true_parameters().values()))
    names = ["w[x]", "w[y]", "w_sd[x]", "w_sd[y]", "class_share[1]", "class_share[2]"]
    names += ["taste_correlation[x, y]", *(f"class_shift[{k}, {x}]" for k in "12" for x in "xy")]
    assert compute_z_scores(fit, dict(zip(names, values, strict=True))).max() < 3
    assert (bg.assign_segments(fit)["segment"] == CLASSES + 1).mean() > 0.97


def test_map_recovers_the_classes(fit):
    assert_recovery(fit)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::bayes_gpua.FitWarning")
def test_nuts_recovers_the_classes(data):
    fit = MODEL.fit(data, seed=1, draws=300, chains=2, progress=False)
    assert_recovery(fit)


def test_person_likelihood_matches_numerical_integration(frame, data, fit):
    grid, weights = build_grid(SHARES)
    utility = (grid @ frame[["x", "y"]].to_numpy().T).reshape(len(grid), -1, 3)
    chosen = softmax(utility).reshape(len(grid), -1)[:, frame["chosen"]]
    expected = np.log(weights @ chosen.reshape(len(grid), PERSON_COUNT, -1).prod(axis=2))
    predictor = MODEL.build_predictor(fit.state, data)
    actual = predictor.compute_log_likelihood(build_true_parameters(), "person")
    np.testing.assert_allclose(np.sort(actual), np.sort(expected), atol=0.12)
    assert actual.sum() == pytest.approx(expected.sum(), abs=1)


@pytest.mark.parametrize("shares", [SHARES, np.array([0.0, 1.0])])
def test_new_individuals_and_segments_match_numerical_integration(frame, fit, shares):
    grid, weights = build_grid(shares)
    table = frame[:30]
    utility = (grid @ table[["x", "y"]].to_numpy().T).reshape(len(grid), -1, 3)
    predictor = MODEL.build_predictor(fit.state, fit.read(table), new_people=True)
    draw = build_true_parameters() | {"class_share": shares, "population_share": SHARES}
    expected = weights @ softmax(utility).reshape(len(grid), -1)
    np.testing.assert_allclose(predictor.compute_probabilities(draw), expected, atol=0.007)


@pytest.mark.filterwarnings("ignore:Pareto k")
def test_loo_prefers_the_mixture_to_one_normal(data, fit):
    model = bg.Logit("x + y", tastes=bg.RandomTastes(correlated=True))
    normal = model.fit(data, method="map", seed=1, draws=100)
    assert bg.loo(fit, by="person").elpd > bg.loo(normal, by="person").elpd + 15
    estimates = [bg.person_tastes(x).query("coefficient == 'w[x]'") for x in (fit, normal)]
    errors = [np.std(x["estimate"] - MEANS[CLASSES, 0]) for x in estimates]
    assert errors[0] < 0.7 * errors[1]


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::bayes_gpua.FitWarning")
def test_built_model_has_the_mixture_and_reads_a_fit(data, fit):
    import pymc as pm

    built, (draw,) = MODEL.build(data), fit.draws(most=1)
    names = ["class_offset", "class_share", "w_sd", "taste_correlation"]
    inputs = {built[name]: draw[name] for name in names}
    shifts = built["class_shift"].eval(inputs, mode="FAST_COMPILE")
    np.testing.assert_allclose(shifts, draw["class_shift"], atol=1e-8)

    correlation, sd = draw["taste_correlation"][0], draw["w_sd"]
    factor = sd[:, None] * np.linalg.cholesky([[1, correlation], [correlation, 1]])
    centers = np.linalg.solve(factor, shifts.reshape(2, 2).T).T
    within = np.eye(2) - centers.T * draw["class_share"] @ centers
    densities = [multivariate_normal(x, within).pdf(draw["taste"]) for x in centers]
    actual = pm.logp(built["taste"], draw["taste"]).eval(inputs, mode="FAST_COMPILE")
    np.testing.assert_allclose(actual, np.log(draw["class_share"] @ densities), atol=1e-5)

    imported = bg.Fit.from_arviz(MODEL, data, fit.idata)
    np.testing.assert_allclose(imported.summary()["sd"], fit.summary()["sd"])


def test_simulate_draws_persons_from_the_classes():
    scenarios = read_long_frame(generate_panel_frame(200, 30), person="who")
    data = MODEL.simulate(scenarios, build_true_parameters(), seed=1)
    slopes = pd.Series(data.counts * data.frame["x"]).groupby(data.frame["who"]).sum()
    assert (slopes > 0).mean() == pytest.approx(SHARES[0], abs=0.1)
    assert (slopes.abs() < 5).mean() < 0.08  # One normal would put a quarter of them there.


def test_one_choice_per_person_is_rejected(frame):
    with pytest.raises(bg.ModelError, match="several choices by each person"):
        MODEL.fit(read_long_frame(frame, choice="chosen"), method="map")
