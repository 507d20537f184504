"""ArviZ's functions give meaningful results on `Fit.to_arviz()`."""

import arviz as az
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pymc as pm
import pytest
from scipy import stats

import bayes_gpua as bg
from tests.results import saved_fits

FORMULA = "price + quality"
DATA, PANEL = saved_fits.build_choice_data(), saved_fits.build_choice_data(person="person")
RANKINGS = saved_fits.build_ranking_data()
CASES = {
    "gpua": (bg.GPUA("power", tastes=None), bg.datasets.speakers()),
    "mixed_logit": (bg.MixedLogit(FORMULA), PANEL),
    "plackett_luce": (bg.PlackettLuce(), RANKINGS),
}

pytestmark = pytest.mark.filterwarnings("ignore::bayes_gpua.FitWarning")


def fit_map(model, data):
    return model.fit(data, method="map", seed=0, draws=200)


@pytest.fixture(scope="module", params=CASES)
def exported(request):
    fit = fit_map(*CASES[request.param])
    yield fit, fit.to_arviz(responses="indicator")
    plt.close("all")


def test_arviz_summary_equals_fit_summary(exported):
    fit, tree = exported
    actual, expected = az.summary(tree, kind="stats", round_to="none"), fit.summary()
    np.testing.assert_allclose(actual.loc[expected.index, "sd"], expected["sd"], rtol=1e-9)


def test_posterior_has_every_variable_of_the_built_model(exported):
    fit, tree = exported
    assert {x.name for x in fit.model.build(fit.data).free_RVs} <= set(tree["posterior"].data_vars)


def test_prior_functions_cover_summary_rows(exported):
    fit, tree = exported
    sensitivity = az.psense_summary(tree).loc[fit.summary().index]
    assert np.isfinite(sensitivity[["prior", "likelihood"]]).all(axis=None)
    assert set(tree["posterior"].data_vars) - set(tree["prior"].data_vars) <= {
        "taste",
        "discrepancy",
    }
    az.plot_prior_posterior(tree, var_names=list(tree["posterior"].data_vars)[:1])


def test_calibration_plot_has_probabilities_on_both_axes(exported):
    fit, tree = exported
    chosen, observed = tree["posterior_predictive"]["chosen"], tree["observed_data"]["chosen"]
    assert observed.sum() == fit.data.n_choices == chosen[0, 0].sum()
    shares = [x.groupby("option").mean(...) for x in (chosen, observed)]
    np.testing.assert_allclose(*shares, atol=0.12)
    line = az.plot_ppc_pava(tree).viz["lines"]["chosen"].item()
    assert ((line.get_xydata() >= 0) & (line.get_xydata() <= 1)).all()


def test_pooled_panel_is_clustered_and_loo_uses_model_draws():
    frame = DATA.frame.reset_index(drop=True)
    copies = [frame.assign(person=frame["task"], task=frame["task"] + 1000 * i) for i in range(4)]
    roles = {"task": "task", "option": "option", "choice": "chosen", "person": "person"}
    fit = fit_map(bg.Logit(FORMULA), bg.ChoiceData.from_long(pd.concat(copies), **roles))
    tree = fit.to_arviz()
    clustered, naive = (
        tree[x]["w"].std(["chain", "draw"]) for x in ("posterior", "model_posterior")
    )
    np.testing.assert_allclose(clustered / naive, 2, rtol=0.2)  # Four copies of each choice.
    np.testing.assert_allclose(clustered, fit.summary()["sd"], rtol=0.01)
    assert az.loo(tree).elpd == pytest.approx(bg.loo(fit).elpd, abs=0.05)
    imported = bg.Fit.from_arviz(fit.model, fit.data, tree)
    np.testing.assert_allclose(imported.summary()["sd"], clustered, rtol=0.05)


def test_log_prior_equals_scipy_density():
    priors = {
        "w[price]": pm.StudentT.dist(3, sigma=0.1),
        "w[quality]": bg.Normal(1, 2),
        "w_sd": pm.HalfNormal.dist(1),
    }
    tree = fit_map(bg.MixedLogit(FORMULA, priors=priors), PANEL).to_arviz()
    w, sd = (tree["posterior"][name].to_numpy() for name in ("w", "w_sd"))
    expected = stats.t.logpdf(w[..., 0], 3, 0, 0.1) + stats.norm.logpdf(w[..., 1], 1, 2)
    np.testing.assert_allclose(tree["log_prior"]["w"], expected, atol=1e-4)
    expected = stats.halfnorm.logpdf(sd).sum(axis=-1)
    np.testing.assert_allclose(tree["log_prior"]["w_sd"], expected, atol=1e-4)
    assert stats.kstest(tree["prior"]["w_sd"][0, :, 0], stats.halfnorm.cdf).pvalue > 0.01


@pytest.mark.parametrize(
    ("model", "data", "name"),
    [
        (bg.Logit("price + brand"), saved_fits.build_choice_data(outside="none"), "w"),
        (bg.Logit(FORMULA, constraints={"price": "decreasing"}), DATA, "w"),
        (bg.MixedLogit(FORMULA), PANEL, "w_sd"),
        (bg.ProspectTheory(), saved_fits.build_lottery_data(), "alpha"),
        (bg.Mallows(), RANKINGS, "phi"),
    ],
)
@pytest.mark.slow
def test_default_log_prior_is_density_of_prior_draws(model, data, name):
    """Weighted by the reciprocal of the density, the prior's draws are uniform in a box."""
    model, rng = model.resolve_defaults(data), np.random.default_rng(0)
    posterior = model.build_posterior(data)
    samples = [posterior.sample_prior(rng)[0] for _ in range(3000)]
    draws = {key: np.array([x[key] for x in samples]) for key in samples[0]}
    x, log_prior = draws[name].reshape(3000, -1), model.describe_prior(data, draws, 1, rng)[1][name]
    lower, upper = np.quantile(x, [0.1, 0.9], axis=0)
    is_inside = ((x > lower) & (x < upper)).all(axis=1)
    is_lower = x[:, 0] < (lower[0] + upper[0]) / 2
    weights = np.exp(log_prior[is_inside].min() - log_prior[is_inside])
    assert weights @ is_lower[is_inside] / weights.sum() == pytest.approx(0.5, abs=0.05)


def test_power_scaling_flags_prior_data_conflict():
    priors = {"w[quality]": pm.Laplace.dist(-1, 0.05)}
    table = az.psense_summary(fit_map(bg.Logit(FORMULA, priors=priors), DATA).to_arviz())
    assert "conflict" in table.loc["w[quality]", "diagnosis"]
    assert az.psense_summary(fit_map(bg.Logit(FORMULA), DATA).to_arviz())["prior"].max() < 0.05


def test_latent_classes_have_prior_of_every_summary_row():
    tree = fit_map(bg.Logit(FORMULA, tastes=bg.LatentClasses(2)), PANEL).to_arviz()
    assert set(tree["posterior"].data_vars) - set(tree["prior"].data_vars) <= {"membership"}
    assert np.isfinite(tree["log_prior"]["w"]).all()
