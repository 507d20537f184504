"""Fits under PyMC priors agree with SciPy's optimizer and with numerical integration."""

import numpy as np
import pymc as pm
import pytest
from scipy import stats
from scipy.optimize import minimize
from scipy.special import softmax

import bayes_gpua as bg
from tests.results import saved_fits

FORMULA = "price + quality"
DATA, PANEL = saved_fits.build_choice_data(), saved_fits.build_choice_data(person="person")
COLUMNS = DATA.frame[["price", "quality"]].to_numpy()
PAIRS = bg.RankingData.from_orders({("a", "b"): 7, ("b", "a"): 3})
COVARIANCE = np.array([[1e-4, 5e-4], [5e-4, 1e-2]])
MAP_OPTIONS = {"method": "map", "seed": 0, "draws": 200}


def compute_logit_likelihood(w):
    utility = np.asarray(w) @ COLUMNS.T
    by_task = utility.reshape(*utility.shape[:-1], -1, 3)
    return utility @ DATA.counts - np.logaddexp.reduce(by_task, axis=-1).sum(axis=-1)


def find_mode(log_posterior, start, bounds=None):
    options = {"xatol": 1e-9, "fatol": 1e-12}
    return minimize(
        lambda x: -log_posterior(x), start, method="Nelder-Mead", bounds=bounds, options=options
    ).x


@pytest.mark.parametrize(
    ("distribution", "expected", "bounds"),
    [
        (pm.StudentT.dist(3, sigma=0.05), stats.t(3, 0, 0.05), None),
        (pm.Cauchy.dist(0, 1e3), stats.cauchy(0, 1e3), None),
        (pm.Laplace.dist(0, 0.02), stats.laplace(0, 0.02), None),
        (pm.Uniform.dist(-100, 300), stats.uniform(-100, 400), None),
        (pm.HalfNormal.dist(5), stats.halfnorm(0, 5), [(0, 9)] * 2),
        (pm.Gamma.dist(3, 10), stats.gamma(3, scale=0.1), [(1e-9, 9)] * 2),
        (bg.Exponential(2), stats.expon(0, 2), [(0, 9)] * 2),
        (pm.MvNormal.dist([0, 1], COVARIANCE), stats.multivariate_normal([0, 1], COVARIANCE), None),
        (pm.MvStudentT.dist(3, scale=COVARIANCE), stats.multivariate_t(None, COVARIANCE, 3), None),
    ],
)
def test_map_is_mode_in_user_parameter(distribution, expected, bounds):
    fit = bg.Logit(FORMULA, priors={"w": distribution}).fit(DATA, **MAP_OPTIONS)
    mode = find_mode(
        lambda w: compute_logit_likelihood(w) + expected.logpdf(w).sum(), [0.01, 0.1], bounds
    )
    np.testing.assert_allclose(fit.summary()["estimate"], mode, atol=2e-5, rtol=1e-4)


@pytest.mark.parametrize("method", ["map", "laplace", pytest.param("nuts", marks=pytest.mark.slow)])
def test_posterior_against_bound_matches_quadrature(method):
    priors = {"w[price]": pm.HalfNormal.dist(1), "w[quality]": pm.StudentT.dist(3, sigma=0.1)}
    fit = bg.Logit(FORMULA, priors=priors).fit(DATA, method=method, seed=0, progress=False)
    draws = fit.idata["posterior"]["w"].to_numpy().reshape(-1, 2)
    axes = (np.arange(0.5, 150) * 4 * draws[:, 0].std() / 50, np.linspace(-1, 2, 100))
    grid = np.dstack(np.meshgrid(*axes)).reshape(-1, 2)
    log_prior = stats.halfnorm.logpdf(grid[:, 0]) + stats.t.logpdf(grid[:, 1], 3, 0, 0.1)
    weights = softmax(compute_logit_likelihood(grid) + log_prior)
    mean = weights @ grid
    sd = np.sqrt(weights @ (grid - mean) ** 2)
    assert draws[:, 0].min() > 0
    tolerance = 0.6 if method == "map" else 0.1
    np.testing.assert_allclose(draws.mean(axis=0) / sd, mean / sd, atol=tolerance)
    if method != "map":
        np.testing.assert_allclose(draws.std(axis=0), sd, rtol=0.1)


def test_gpua_mode_under_half_normal_matches_literal_objective():
    data = bg.datasets.pc()
    x = data.frame["cpu"].to_numpy(float)
    weights = data.choosers[data.task_of_row]
    x = (x - np.average(x, weights=weights)) / np.sqrt(np.cov(x, fweights=weights, ddof=0))
    x = x.reshape(3, 3)
    kernels = np.exp(-((x[:, None] - x[:, :, None]) ** 2) / 2) / 0.1
    shrinkage = kernels @ np.linalg.inv(np.eye(3) + kernels)

    def compute_log_posterior(parameters):
        b, w = parameters
        utility = (shrinkage @ (b + w * x)[..., None])[..., 0]
        log_likelihood = np.log(softmax(utility, axis=1)).ravel() @ data.counts
        return log_likelihood - w**2 / 2 + stats.halfnorm.logpdf(b, 0, 5)

    settings = {"features": bg.Linear(), "eta": 0.1, "xi": 1, "c": 1}
    model = bg.GPUA("cpu", priors={"b": pm.HalfNormal.dist(5)}, **settings)
    actual = model.fit(data, **MAP_OPTIONS).summary().loc["b", "estimate"]
    assert actual == pytest.approx(find_mode(compute_log_posterior, [5, 0])[0], rel=1e-5)


@pytest.mark.parametrize("model_class", [bg.PlackettLuce, bg.Thurstone])
def test_item_prior_applies_to_reported_parameter(model_class):
    name, link = (
        ("log_worth", stats.logistic)
        if model_class is bg.PlackettLuce
        else ("utility", stats.norm(0, 2**0.5))
    )
    priors = {f"{name}[a]": pm.Gamma.dist(2, 4), f"{name}[b]": 0}
    actual = model_class(priors=priors).fit(PAIRS, **MAP_OPTIONS).summary()["estimate"]
    expected = find_mode(
        lambda x: 7 * link.logcdf(x) + 3 * link.logsf(x) + stats.gamma.logpdf(x, 2, scale=0.25),
        [0.5],
    )
    np.testing.assert_allclose(actual, [*expected, 0], atol=1e-4)


def test_mallows_prior_gives_conditional_mode():
    model = bg.Mallows(priors={"phi": pm.Beta.dist(2, 5)})
    actual = model.fit(PAIRS, **MAP_OPTIONS).summary().loc["phi", "estimate"]
    expected = find_mode(lambda x: np.log(x**3 / (1 + x) ** 10 * stats.beta.pdf(x, 2, 5)), [0.5])
    assert actual == pytest.approx(expected[0], rel=1e-3)


BOUNDED = pm.Uniform.dist(0.2, 0.3)


@pytest.mark.parametrize(
    ("model_class", "data", "names", "settings"),
    [
        (bg.GPUA, DATA, ["b", "eta"], {"features": bg.Linear()}),
        (bg.MixedLogit, PANEL, ["w[quality]", "w_sd[quality]"], {}),
        (
            bg.Logit,
            PANEL,
            ["w[quality]", "taste_correlation[price, quality]"],
            {"tastes": bg.RandomTastes(correlated=True, lognormal={"price": -1, "quality": 1})},
        ),
        (bg.Logit, PANEL, ["w[quality]"], {"tastes": bg.LatentClasses(2)}),
        (bg.Logit, DATA, ["w[quality]"], {"constraints": {"price": "decreasing"}}),
        (bg.PlackettLuce, saved_fits.build_ranking_data(has_ties=True), ["w[price]", "tie"], {}),
        (bg.ProspectTheory, saved_fits.build_lottery_data(), ["alpha"], {}),
    ],
)
@pytest.mark.filterwarnings("ignore::bayes_gpua.FitWarning")
def test_bounded_prior_holds_in_every_draw_and_survives_save_load(
    model_class, data, names, settings, tmp_path
):
    formula = {bg.ProspectTheory: "", bg.PlackettLuce: "price"}.get(model_class, FORMULA)
    model = model_class(formula, priors=dict.fromkeys(names, BOUNDED), **settings)
    fit = model.fit(data, **MAP_OPTIONS)
    assert "not_converged" not in [note.kind for note in fit.notes]
    table = fit.summary(0.999).loc[names, ["estimate", "lower", "upper"]].to_numpy()
    assert ((table >= 0.2) & (table <= 0.3)).all()
    fit.save(tmp_path / "fit.nc")
    assert bg.load(tmp_path / "fit.nc").model == fit.model


def test_lkj_prior_has_beta_marginals():
    priors, tastes = {"taste_correlation": pm.LKJCorr.dist(3, 4)}, bg.RandomTastes(correlated=True)
    model = bg.Logit(FORMULA + " + I(price * quality)", tastes=tastes, priors=priors)
    posterior, rng = model.build_posterior(PANEL), np.random.default_rng(0)
    draws = np.array([posterior.sample_prior(rng)[0]["taste_correlation"] for _ in range(600)])
    assert stats.kstest((draws + 1) / 2, stats.beta(4.5, 4.5).cdf).pvalue.min() > 0.01


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"priors": {"w_sd": pm.StudentT.dist(3)}}, "is positive"),
        ({"priors": {"w": pm.Dirichlet.dist([1, 1, 1])}}, "3 elements"),
        ({"priors": {"w": pm.Dirichlet.dist([1, 1]), "w[price]": 0}}, "joint prior"),
        (
            {"priors": {"w": BOUNDED}, "tastes": bg.RandomTastes(lognormal={"price": -1})},
            "allows the other sign",
        ),
        (
            {
                "priors": {"taste_correlation": pm.HalfNormal.dist(1)},
                "tastes": bg.RandomTastes(correlated=True),
            },
            "within −1 and 1",
        ),
    ],
)
def test_prior_that_does_not_fit_parameter_is_rejected(settings, message):
    with pytest.raises(bg.ModelError, match=message):
        bg.MixedLogit(FORMULA, **settings).fit(PANEL, **MAP_OPTIONS)
