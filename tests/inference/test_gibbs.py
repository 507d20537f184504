"""HMC within Gibbs against numerical integration, its own prior, and NUTS."""

import numpy as np
import pandas as pd
import pytest
from scipy import stats
from scipy.special import log_expit, logsumexp

import bayes_gpua as bg
from bayes_gpua.inference.gibbs.curvature import (
    build_metric,
    compute_coordinates,
    compute_curvatures,
)
from bayes_gpua.inference.gibbs.prior_table import compute_coordinates_of_point
from bayes_gpua.inference.gibbs.transitions import (
    CENTERED,
    NONCENTERED,
    compute_conditional_density,
    compute_conditioning,
    run_sweeps,
)
from bayes_gpua.inference.posterior import SamplerSettings
from bayes_gpua.models.base import prepare_posterior
from bayes_gpua.models.compiled.gibbs_sampler import GibbsSampler
from bayes_gpua.models.compiled.posterior import CompiledPosterior
from bayes_gpua.models.heterogeneity.random_coefficients.posterior import build_joint_sampler

pytestmark = pytest.mark.filterwarnings("ignore::bayes_gpua.FitWarning")

TRIAL_COUNT = 3000
FORMULA = "price + size + brand"
CORRELATED, TRAITS = bg.RandomTastes(correlated=True), bg.RandomTastes(traits="income")


def build_panel(person_count=40, max_task_count=6, *, outside=False, phantoms=False, **roles):
    """Persons with unequal numbers of tasks, of 2 to 4 options."""
    rng, rows = np.random.default_rng(0), []
    for person in range(person_count):
        income, slope = rng.normal(), rng.normal(-1, 0.7)
        for task in range(rng.integers(2, max_task_count + 1)):
            count = rng.integers(2, 5)
            frame = pd.DataFrame({"option": list("abcd")[:count], "price": rng.normal(3, 1, count)})
            frame = frame.assign(size=rng.normal(size=count), brand=rng.choice(list("xyz"), count))
            if outside:
                frame.loc[count] = ["none", 3.0, 0.0, "x"]
            frame["phantom"] = phantoms & (frame["option"] == "c") & (rng.random() < 0.5)
            utility = slope * frame["price"] + frame["size"] - 99 * frame["phantom"]
            chosen = frame.index == np.argmax(utility + rng.gumbel(size=len(frame)))
            identifiers = {"person": person, "task": f"{person}-{task}", "region": person % 2}
            rows.append(frame.assign(chosen=chosen, income=income, **identifiers))
    roles |= {"outside": "none"} if outside else {}
    roles |= {"phantom": "phantom"} if phantoms else {}
    return bg.ChoiceData.from_long(
        pd.concat(rows), task="task", option="option", choice="chosen", person="person", **roles
    )


def build_sampler(model, data):
    posterior = prepare_posterior(model.resolve_defaults(data), data)[0]
    compiled = CompiledPosterior(posterior.pooled, posterior.predictor.deviations, posterior.space)
    return GibbsSampler(compiled, posterior.label_draws), posterior


@pytest.mark.parametrize(
    ("model", "roles"),
    [
        (bg.Logit(FORMULA, tastes=CORRELATED), {"outside": True}),
        (
            bg.Logit(FORMULA, tastes=bg.RandomTastes(["size"], lognormal={"price": -1})),
            {"outside": True},
        ),
        (bg.Logit(FORMULA, tastes=bg.RandomTastes(traits="income")), {"phantoms": True}),
        (bg.MixedLogit(FORMULA, constraints={"price": "decreasing", "brand": list("xyz")}), {}),
        (bg.MixedLogit(FORMULA, priors={"w[size]": 1.0, "w_sd": bg.LogNormal(1, 0.3)}), {}),
        (bg.Logit(FORMULA, tastes=bg.RandomTastes([], lognormal={"price": -1})), {}),
        (bg.ContextLogit(FORMULA, tastes=bg.RandomTastes()), {"group": "region"}),
        (bg.GPUA(FORMULA), {"outside": True, "phantoms": True}),
        (bg.GPUA(FORMULA, xi=1, nest_outside=False), {"outside": True}),
        (bg.GPUA(FORMULA, eta=0.3, xi=1), {"outside": True}),
        (bg.MultiScaleGPUA(FORMULA, scales=[0.5, 1]), {"outside": True}),
    ],
    ids=repr,
)
def test_compiled_posterior_matches_the_model_and_its_gradients(model, roles):
    sampler, rng = build_sampler(model, build_panel(**roles))[0], np.random.default_rng(1)
    assert sampler.posterior.is_applicable()

    state = sampler.draw_initial_state(rng)
    position, coordinates = (
        state.position,
        compute_coordinates(sampler.posterior.model, [state], sampler.is_centered),
    )
    direction = rng.normal(size=len(position))
    for kind in (CENTERED, NONCENTERED):
        given = compute_conditioning(sampler.posterior.model, kind, state, coordinates)
        low, center, high = (
            compute_conditional_density(sampler.posterior.model, given, position + x * direction)
            for x in (0.1 - 1e-6, 0.1, 0.1 + 1e-6)
        )
        assert center[1] @ direction == pytest.approx((high[0] - low[0]) / 2e-6, rel=1e-5)


@pytest.mark.parametrize(
    "model",
    [
        bg.RandomRegret("price + size", tastes=bg.RandomTastes()),
        bg.Logit(
            "price + size", tastes=TRAITS, priors={"w_trait": bg.Normal([0, 1e-6], [1, 1e-6])}
        ),
        bg.GPUA("price + size", per_attribute=True, eta=1, xi=1),
        bg.Logit("price + size", tastes=bg.RandomTastes(scale=True)),
        bg.Logit("price + size", tastes=CORRELATED, priors={"taste_correlation": bg.Normal(1, 1)}),
    ],
    ids=repr,
)
def test_other_posteriors_are_left_to_nuts(model):
    assert not build_sampler(model, build_panel())[0].posterior.is_applicable()


def test_posterior_agrees_with_numerical_integration(tmp_path):
    rng, shape = np.random.default_rng(2), (25, 6)
    difference = rng.normal(size=shape)
    is_first = rng.normal(1, 1, (25, 1)) * difference + rng.logistic(size=shape) > 0
    frame = pd.DataFrame({"x.a": difference.ravel(), "x.b": 0.0, "person": np.arange(25).repeat(6)})
    frame["choice"] = np.where(is_first.ravel(), "a", "b")
    data = bg.ChoiceData.from_wide(frame, options=["a", "b"], choice="choice", person="person")
    model = bg.MixedLogit("x", priors={"w": bg.Normal(0, 2), "w_sd": bg.LogNormal(1, 0.7)})

    mean, log_sd = np.meshgrid(np.linspace(-1, 5, 60), np.linspace(-3.5, 2.5, 60))
    nodes = stats.norm.ppf((np.arange(100) + 0.5) / 100)
    slopes = mean[..., None] + np.exp(log_sd)[..., None] * nodes
    log_density = stats.norm.logpdf(mean, 0, 2) + stats.norm.logpdf(log_sd, 0, 0.7)
    for signed in difference * np.where(is_first, 1, -1):
        log_density += logsumexp(log_expit(slopes[..., None] * signed).sum(axis=-1), axis=-1)
    weights = np.exp(log_density - logsumexp(log_density))

    fit = model.fit(data, seed=1, draws=4000, progress=False)
    for row, values in (("w[x]", mean), ("w_sd[x]", np.exp(log_sd))):
        expected = (weights * values).sum()
        sd = np.sqrt((weights * (values - expected) ** 2).sum())
        assert fit.summary().loc[row, "estimate"] == pytest.approx(expected, abs=0.05 * sd)
        assert fit.summary().loc[row, "sd"] == pytest.approx(sd, rel=0.05)
    fit.save(tmp_path / "fit.nc")
    assert "HMC within Gibbs" in repr(bg.load(tmp_path / "fit.nc"))


@pytest.mark.parametrize(
    ("model", "roles", "step"),
    [
        (
            bg.Logit(
                FORMULA,
                tastes=bg.RandomTastes(["price", "brand"], correlated=True, traits="income"),
            ),
            {},
            0.4,
        ),
        pytest.param(
            bg.Logit("price + size", tastes=bg.RandomTastes(lognormal={"price": -1})),
            {},
            3.0,
            marks=pytest.mark.slow,
        ),
        pytest.param(bg.GPUA(FORMULA), {"outside": True}, 0.2, marks=pytest.mark.slow),
    ],
    ids=["unidentified covariance", "delayed rejection", "nested GPUA"],
)
def test_sweeps_preserve_the_prior(model, roles, step):
    """A prior draw is a posterior draw given choices simulated from it, and so is a successor."""
    sampler, posterior = build_sampler(model, build_panel(4, 3, **roles))
    rng, space, layout = np.random.default_rng(3), posterior.space, sampler.posterior.layout
    state, task = sampler.draw_initial_state(rng), posterior.pooled.design.layout.task_of_row
    coordinates = compute_coordinates(sampler.posterior.model, [state], sampler.is_centered)
    curvatures = compute_curvatures(
        sampler.posterior.model, state, sampler.is_centered, coordinates
    )
    metric = build_metric(
        [curvatures], sampler.is_centered, coordinates, sampler.posterior.model.population
    )
    metric = metric._replace(centered_leapfrog_count=5.0)
    state.shared_steps[:], samples = step, []
    tastes = state.regressors[-sampler.posterior.deviations.taste_count :, :4]
    for _ in range(TRIAL_COUNT):
        z_scores = rng.standard_normal(space.hyperparameter_count)
        mean, sd = sampler.posterior.space.compute_prior_moments(
            space.compute_hyperparameters(z_scores)
        )
        table, point = sampler.posterior.model.table, rng.normal(mean, sd)
        state.position[:] = np.append(
            z_scores, compute_coordinates_of_point(table, point, mean, sd)
        )
        tastes[:] = rng.standard_normal(tastes.shape)
        values = sampler.posterior.compute_values(state.position, state.regressors)
        noisy = posterior.pooled.terms.compute_utility(values)[0] + rng.gumbel(size=len(task))
        is_chosen = noisy == np.where(task[:, None] == task, noisy, -np.inf).max(axis=1)
        sampler.posterior.model.design.counts[:] = layout.scatter_rows(1.0 * is_chosen)
        run_sweeps(sampler.posterior.model, metric, state, 6, 0.8, 0.0, rng)
        samples.append([z_scores[0], *state.position[: len(z_scores)], *tastes[:, 0]])
    start, *ends = np.transpose(samples)
    assert abs(np.corrcoef(start, ends[0])[0, 1]) < 0.7
    assert np.abs(np.mean(ends, axis=1)).max() < 4 / np.sqrt(TRIAL_COUNT)
    assert np.abs(np.var(ends, axis=1) - 1).max() < 4 * np.sqrt(2 / TRIAL_COUNT)


def test_draws_do_not_depend_on_the_thread_count():
    model, data = bg.Logit(FORMULA, tastes=CORRELATED), build_panel()
    one, two = (model.fit(data, seed=1, draws=100, cores=x, progress=False) for x in (1, 2))
    assert one.idata["posterior"]["taste"].shape == (4, 100, 40, 5)
    assert one.idata["posterior"].equals(two.idata["posterior"])


@pytest.mark.slow
def test_default_gpua_agrees_with_nuts():
    sampler, posterior = build_sampler(bg.GPUA(FORMULA), build_panel(60, 10, outside=True))
    settings = SamplerSettings(1000, 400, target_accept=0.95)
    samplers = (sampler.sample_chains, build_joint_sampler(posterior, "numba"))
    gibbs, nuts = (sample(settings, np.random.default_rng(4)) for sample in samplers)
    ranks = stats.rankdata(
        np.concatenate([x.stack_rows(x.posterior) for x in (gibbs, nuts)]).reshape(8000, -1), axis=0
    )
    variance = (1 / gibbs.chain_diagnostics["ess"] + 1 / nuts.chain_diagnostics["ess"]) / 12
    difference = (ranks[:4000].mean(axis=0) - ranks[4000:].mean(axis=0)) / 8000
    assert (np.abs(difference) < 4 * np.sqrt(variance)).all()
    tastes = [x.posterior["taste"].mean(axis=(0, 1)) for x in (gibbs, nuts)]
    assert np.abs(tastes[0] - tastes[1]).mean() < 0.04
