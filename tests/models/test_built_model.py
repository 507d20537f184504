"""`model.build(data)` under PyMC's own functions, and `Fit.from_arviz`."""

from dataclasses import replace
from functools import cache

import numpy as np
import pymc as pm
import pytest
import xarray as xr
from pytensor.graph import ancestors
from scipy import stats

import bayes_gpua as bg
from bayes_gpua.backends.log_density import LogDensity
from tests.models.pymc_helpers import INTERPRETED, build_logp_function
from tests.models.test_compiled_nuts import CASES, build_panel_data
from tests.results.saved_fits import FORMULA, build_choice_data, build_ranking_data

pytestmark = pytest.mark.filterwarnings("ignore::bayes_gpua.FitWarning")

MAIN_CASES = {
    "gpua": (bg.GPUA("power + price"), bg.datasets.speakers),
    "mixed": (bg.MixedLogit(FORMULA), build_panel_data),
    "ranking": (bg.PlackettLuce(), build_ranking_data),
}
CORRELATED = bg.RandomTastes(lognormal={"price": -1}, correlated=True, traits="income")
OTHER_CASES = [
    *CASES,
    (bg.GPUA(FORMULA, per_attribute=True), lambda: build_choice_data(outside="none")),
    (bg.Logit(f"{FORMULA} + brand", tastes=CORRELATED), build_panel_data),
    (bg.Logit(FORMULA, tastes=bg.LatentClasses(2)), lambda: build_choice_data(outside="none")),
    (bg.MixedLogit(FORMULA), lambda: build_choice_data(person="person", weight="survey_weight")),
    (bg.MixedLogit(FORMULA), lambda: build_choice_data(group="product")),
    (bg.PlackettLuce(), lambda: build_ranking_data(has_ties=True)),
    (bg.GPUA(f"{FORMULA} + brand", constraints={"price": "negative"}), build_panel_data),
    (bg.Logit(FORMULA, priors={"w[quality]": 0.5}), build_choice_data),
    (bg.PlackettLuce("price"), build_ranking_data),
]
parametrize_main_cases = pytest.mark.parametrize("case", MAIN_CASES)


@cache
def prepare_case(case):
    model, build_data = MAIN_CASES[case]
    data = build_data()
    return model, data, model.build(data), model.fit(data, method="map", seed=0, draws=200)


def sample_responses(idata, built):
    options = {"random_seed": 0, "progressbar": False, **INTERPRETED}
    predictive = pm.sample_posterior_predictive(idata, model=built, **options).posterior_predictive
    return predictive[built.observed_RVs[0].name].values[0]


def get_first_draw(fit):
    return next(fit.draws("posterior"))


def compute_fit_log_likelihood(fit, draw):
    predictor = fit.predictor()
    return predictor.compute_log_likelihood(draw) @ predictor.get_observations().multiplicities


@parametrize_main_cases
def test_posterior_predictive_of_a_loaded_fit_matches_its_predictions(case, tmp_path):
    _, data, built, fit = prepare_case(case)
    fit.save(tmp_path / "fit.nc")
    responses = sample_responses(bg.load(tmp_path / "fit.nc").idata, built)
    if case == "ranking":
        worths = np.exp(fit.idata["posterior"]["log_worth"].values[0])
        expected = (worths / worths.sum(axis=1, keepdims=True)).mean(axis=0)
        np.testing.assert_allclose((responses == 1).mean(axis=(0, 1)), expected, atol=0.02)
        return
    rows = responses + np.repeat(data.starts[:-1], data.choosers.astype(int))
    totals = len(rows) * data.choosers[data.task_of_row]
    expected = np.mean(
        [*map(fit.predictor().compute_probabilities, fit.draws("posterior"))], axis=0
    )
    residuals = np.bincount(rows.ravel(), minlength=data.n_rows) - totals * expected
    assert (residuals**2 / (totals * expected)).sum() < stats.chi2(data.n_rows - data.n_tasks).isf(
        1e-3
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "build_data"), OTHER_CASES, ids=[repr(x) for x, _ in OTHER_CASES]
)
def test_every_model_reads_all_its_parameters_from_a_fit(model, build_data):
    data = build_data()
    built, fit = model.build(data), model.fit(data, method="map", seed=0, draws=8)
    (observed,) = built.observed_RVs
    assert {x.name for x in built.free_RVs} <= set(fit.idata["posterior"].data_vars)
    summary_names = {row.partition("[")[0] for row in fit.summary().index}
    assert summary_names <= {x.name for x in ancestors([observed])}
    assert sample_responses(fit.idata, built).shape[1:] == built.rvs_to_values[observed].data.shape
    assert np.isfinite(
        build_logp_function(built, [x.name for x in built.basic_RVs])(get_first_draw(fit))
    )
    imported = bg.Fit.from_arviz(model, data, fit.idata)
    assert imported.summary().index.equals(fit.summary().index)
    assert np.isfinite(imported.score()["log_likelihood"])


@pytest.mark.parametrize("intervene", [pm.do, pm.observe])
@pytest.mark.parametrize(
    ("case", "names"),
    [("gpua", ["b", "w", "eta", "xi"]), ("mixed", ["w", "w_sd"]), ("ranking", ["log_worth"])],
)
def test_intervention_reaches_the_likelihood(case, names, intervene):
    _, _, built, fit = prepare_case(case)
    draw = get_first_draw(fit)
    changes = {name: 0.5 * draw[name] for name in names}
    actual = build_logp_function(intervene(built, changes), [built.observed_RVs[0].name])(draw)
    assert actual == pytest.approx(compute_fit_log_likelihood(fit, draw | changes))


def test_intervention_on_the_mean_shifts_every_latent_class():
    built = bg.Logit(FORMULA, tastes=bg.LatentClasses(2)).build(build_panel_data())
    draw = {"w_class": np.array([[-0.03, 1], [-0.05, 0]]), "class_share": np.array([0.5, 0.5])}
    actual = build_logp_function(pm.do(built, {"w": np.zeros(2)}), ["choice"])(draw)
    centered = draw | {"w_class": draw["w_class"] - draw["w_class"].mean(axis=0)}
    assert actual == pytest.approx(build_logp_function(built, ["choice"])(centered))


def test_pymc_does_not_assign_nuts_to_the_mallows_consensus():
    built = bg.Mallows().build(build_ranking_data())
    steps = pm.sampling.mcmc.assign_step_methods(built)[1]
    assert {
        step: [built.values_to_rvs[x].name for x in values] for step, values in steps.items()
    } == {pm.Metropolis: ["rank"], pm.NUTS: ["phi"]}


def test_log_prior_is_the_stated_density():
    priors = {"w": bg.Normal([-0.1, 1], [0.2, 3]), "mu": bg.LogNormal(1.5, 0.4)}
    built = bg.NestedLogit(FORMULA, nests={"first": list("abc")}, priors=priors).build(
        build_choice_data()
    )
    actual = build_logp_function(built, ["w", "mu"])(
        {"w": np.array([0.1, 2]), "mu": np.array([2.2])}
    )
    expected = stats.norm([-0.1, 1], [0.2, 3]).logpdf([0.1, 2]).sum()
    assert actual == pytest.approx(expected + stats.lognorm(0.4, scale=1.5).logpdf(2.2))


@pytest.mark.slow
def test_find_map_under_pymc_priors_matches_a_manual_model():
    data, priors = bg.datasets.pc(), {"b": pm.Gamma.dist(3, 1), "eta": pm.Beta.dist(2, 5)}
    x = bg.build_design_matrix(data, "cpu")
    with pm.Model() as manual:
        b, w, eta = pm.Gamma("b", 3, 1), pm.Flat("w"), pm.Beta("eta", 2, 5)
        bg.Choice(
            "choice", bg.compute_gpua_utility(b + w * x["cpu"].values, x, data, eta=eta, xi=1), data
        )
    model = bg.GPUA("cpu", features=bg.Linear(), xi=1, priors=priors | {"w": pm.Laplace.dist(0, 1)})
    built, options = model.build(data), {"jitter": False, "progressbar": False, **INTERPRETED}
    assert "b ~ Gamma" in built.str_repr()
    actual, expected = (
        pm.find_MAP(model=x, return_inferencedata=True, **options).posterior
        for x in (built, manual)
    )
    for name in priors:
        assert actual[name].item() == pytest.approx(expected[name].item(), rel=5e-3)
    logp = build_logp_function(built, list(priors))({"b": 2.0, "eta": 0.3, "w": np.zeros(1)})
    assert logp == pytest.approx(stats.gamma(3).logpdf(2) + stats.beta(2, 5).logpdf(0.3), abs=1e-3)


def test_default_prior_beside_a_pymc_prior_follows_the_hyperparameters():
    model = bg.GPUA(FORMULA, features=bg.Linear(), priors={"w_sd[price]": pm.HalfNormal.dist(1)})
    data = build_panel_data().subset(np.arange(24))
    space = model.resolve_defaults(data).build_posterior(data).space
    z_scores = np.zeros(space.hyperparameter_count)
    z_scores[0] = 2  # Of eta.
    draw = space.compute_hyperparameters(z_scores) | {
        "b": 0.0,
        "w": np.zeros(2),
        "taste": np.zeros((4, 3)),
    }
    compute_logp, (price, quality) = build_logp_function(model.build(data), ["w_sd"]), draw["w_sd"]
    expected = stats.halfnorm.logpdf(price) + stats.expon(scale=quality / np.log(2)).logpdf(quality)
    assert compute_logp(draw) == pytest.approx(expected, abs=1e-3)
    assert compute_logp(draw | {"w_sd": np.array([-0.1, quality])}) == -np.inf


def test_log_prior_of_centered_worths_is_a_zero_sum_normal():
    _, _, built, fit = prepare_case("ranking")
    draw = get_first_draw(fit)
    covariance = draw["spread"] ** 2 * (np.eye(4) - 1 / 4)
    expected = stats.multivariate_normal(cov=covariance, allow_singular=True).logpdf(
        draw["log_worth"]
    )
    assert build_logp_function(built, ["log_worth"])(draw) == pytest.approx(expected)


def test_whitened_density_is_the_density_of_the_parameters_times_the_jacobian():
    built = bg.GPUA(FORMULA, features=bg.Linear()).build(build_choice_data())
    density, names = LogDensity(built, compiled=False), [x.name for x in built.free_RVs]
    point = np.random.default_rng(0).normal(size=density.size)
    variables = density.compute_variables(point + 1e-7 * np.eye(density.size + 1, density.size))
    stacked = np.column_stack([variables[name] for name in names])
    log_jacobian = np.linalg.slogdet((stacked[:-1] - stacked[-1]) / 1e-7)[1]
    logp = build_logp_function(built, [*names, "choice"])({k: x[-1] for k, x in variables.items()})
    assert density(point)[0] == pytest.approx(logp + log_jacobian, abs=1e-4)


@pytest.mark.slow
@parametrize_main_cases
def test_prior_predictive_has_the_priors_of_fit(case):
    model, data, built, _ = prepare_case(case)
    prior = pm.sample_prior_predictive(300, model=built, random_seed=0, **INTERPRETED).prior
    posterior, rng = model.resolve_defaults(data).build_posterior(data), np.random.default_rng(0)
    draws = [posterior.sample_prior(rng)[0] for _ in range(300)]
    for name in posterior.labels:
        expected = [np.ravel(draw[name])[0] for draw in draws]
        assert stats.ks_2samp(prior[name].values.reshape(300, -1)[:, 0], expected).pvalue > 1e-3


@parametrize_main_cases
def test_named_submodels_have_their_own_variables_and_coordinates(case):
    model, data, built, fit = prepare_case(case)
    with pm.Model() as joint:
        model.build(data, name="first")
        with pm.Model("second"):
            bg.Logit("cpu").build(bg.datasets.pc())
    assert {x.name for x in joint.free_RVs} == {
        "second::w",
        *(f"first::{x.name}" for x in built.free_RVs),
    }
    assert all("::" in dim for dim in joint.coords)
    posterior = fit.idata["posterior"].to_dataset()
    names = {*posterior.data_vars, *posterior.dims} - {"chain", "draw"}
    idata = xr.DataTree.from_dict(
        {"posterior": posterior.rename({x: f"first::{x}" for x in names})}
    )
    imported = bg.Fit.from_arviz(model, data, idata, name="first")
    assert imported.found.stack_rows(imported.found.posterior) == pytest.approx(
        fit.found.stack_rows(fit.found.posterior)
    )


@parametrize_main_cases
def test_imported_fit_predicts_new_sets(case):
    model, data, _, fit = prepare_case(case)
    imported, scenarios = bg.Fit.from_arviz(model, data, fit.idata), fit.read(None, choices=False)
    table = scenarios.frame[1:3].drop(columns=[scenarios.roles.task])
    averaged = replace(fit, found=replace(fit.found, is_plug_in=False))
    np.testing.assert_allclose(
        imported.predict(table)["probability"], averaged.predict(table)["probability"], atol=0.02
    )


@pytest.mark.parametrize(
    "model",
    [
        bg.GPUA(f"{FORMULA} + brand", features=bg.Linear(), tastes=None),
        bg.NestedLogit(FORMULA, nests={"a": list("abc")}),
    ],
    ids=repr,
)
def test_imported_draws_of_a_pooled_panel_are_clustered_by_person(model):
    data = build_choice_data(person="person", outside="none")
    data = data.subset(np.repeat(np.arange(40), 4))
    fit = model.fit(data, method="map", seed=0, draws=300)
    actual = bg.Fit.from_arviz(model, data, fit.idata).summary()["sd"]
    np.testing.assert_allclose(actual, fit.summary()["sd"], rtol=0.15)
    assert actual["w[price]"] > 1.3 * fit.idata["posterior"]["w"][..., 0].std()


def test_imported_intervention_is_constant():
    model, data, _, fit = prepare_case("gpua")
    groups = {"posterior": fit.idata["posterior"].to_dataset().drop_vars("b")}
    idata = xr.DataTree.from_dict(groups | {"constant_data": xr.Dataset({"b": 0.0})})
    assert bg.Fit.from_arviz(model, data, idata).summary().loc[
        "b", ["estimate", "sd"]
    ].tolist() == [0, 0]


def test_draws_of_another_model_are_rejected():
    model, data, built, fit = prepare_case("gpua")
    for arguments, message in [
        ((bg.Logit("power"), data, fit.idata), "draws of w do not have this model's coordinates"),
        ((bg.MixedLogit("power"), data, fit.idata), "no draws of w_sd"),
        ((model, data, fit.idata.isel(draw=[0])), "1 draws"),
        ((model, data, {"b": [1.0]}), "DataTree with a posterior group"),
        ((built, data, fit.idata), "not a Model"),
    ]:
        with pytest.raises(bg.ModelError, match=message):
            bg.Fit.from_arviz(*arguments)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("case", "sampler"), [("gpua", "nutpie"), ("mixed", "numpyro"), ("ranking", "pymc")]
)
def test_pymc_samplers_agree_with_fit(case, sampler):
    if sampler == "numpyro":
        pytest.importorskip("numpyro")
        pytest.importorskip("jax").devices()  # Or PyMC would start 100 CPU devices.
    model, data, built, _ = prepare_case(case)
    options = {"chains": 2, "cores": 1, "random_seed": 1, "progressbar": False}
    options |= {"nuts": {"chain_method": "vectorized"}} if sampler == "numpyro" else {}
    idata = pm.sample(
        1000, tune=500, model=built, nuts_sampler=sampler, target_accept=0.9, **options
    )
    actual = bg.Fit.from_arviz(model, data, idata).summary()
    expected = model.fit(data, seed=1, progress=False).summary()
    np.testing.assert_allclose(
        (actual["estimate"] - expected["estimate"]) / expected["sd"], 0, atol=0.25
    )
    assert actual["ess"].min() > 100
