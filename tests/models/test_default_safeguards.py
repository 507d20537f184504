"""The defaults' safeguards against spurious context effects and overconfident intervals."""

import numpy as np
import pandas as pd
import pytest
from scipy.special import expit, logsumexp, softmax

import bayes_gpua as bg
from bayes_gpua.inference.draws import Draws
from bayes_gpua.models.base import prepare_posterior
from tests.models.panel_helpers import compute_z_scores, generate_panel_frame, read_long_frame
from tests.models.pymc_helpers import assert_built_model_has_sampled_likelihood
from tests.plug_in import make_plug_in

FAST_FIT_OPTIONS = {"method": "map", "seed": 0, "draws": 400}
FIXED = {"features": bg.Linear(), "eta": 0.3, "xi": 1.0}


def draw_choices(frame, value, is_purchase=True, **roles):
    """Draw a logit choice from each consecutive three rows."""
    noisy = np.reshape(value + np.random.default_rng(9).gumbel(size=len(frame)), (-1, 3))
    chosen = (noisy == noisy.max(axis=1, keepdims=True)) & np.reshape(is_purchase, (-1, 1))
    return read_long_frame(frame.assign(chosen=chosen.ravel()), choice="chosen", **roles)


def list_notes(model, data):
    posterior, notes = prepare_posterior(model, data)
    return [*notes, *posterior.check_estimates(Draws({}, {}, {}))]


def collect_notes(model, data):
    return {note.kind: note.text for note in list_notes(model.resolve_defaults(data), data)}


def test_smooth_features_fit_an_intercept_per_recurring_option():
    rng = np.random.default_rng(0)
    products = pd.DataFrame(rng.normal(size=(80, 2)), columns=["x", "y"])
    utilities = products["x"] + rng.normal(size=80)
    product_index = rng.random((4000, 80)).argsort(axis=1)[:, :3].ravel()
    frame = generate_panel_frame(4000).assign(
        **products.take(product_index).reset_index(drop=True), product=product_index
    )
    data, model = (
        draw_choices(frame, utilities.to_numpy()[product_index]),
        bg.GPUA("x + y", eta=0.3, xi=1.0),
    )
    fit, constants = (x.fit(data, **FAST_FIT_OPTIONS) for x in (model, bg.Logit("C(product)")))
    truth = softmax(utilities.to_numpy()[product_index].reshape(-1, 3), axis=1).ravel()
    actual, best = ((x.predict()["probability"] - truth).std() for x in (fit, constants))
    assert actual < 1.15 * best
    strength = bg.context_strength(fit)
    assert strength.lower < 0 < strength.upper
    assert (
        "popularity_size"
        not in model.resolve_defaults(data)
        .build_posterior(read_long_frame(generate_panel_frame(300)))
        .labels
    )


def test_trait_changes_purchase_probability_but_not_inside_shares():
    frame, rng = generate_panel_frame(2000), np.random.default_rng(1)
    frame["income"] = rng.normal(size=2000)[frame["task"]]
    worth = (frame["x"] + 1.5 * frame["income"]).to_numpy()
    is_purchase = rng.random(2000) < expit(logsumexp(worth.reshape(-1, 3), axis=1) - 1)
    data = draw_choices(frame, worth, is_purchase, outside="none")
    fit = make_plug_in(bg.GPUA("x + y + income", **FIXED).fit(data, **FAST_FIT_OPTIONS))
    summary = fit.summary()["estimate"]
    assert summary["w[income]"] * summary["nest_scale"] == pytest.approx(1.5, abs=0.2)
    choice_set = pd.DataFrame({"x": [0, 0.1, 2], "y": [0, 0, -1]}, index=list("abc"))
    poor, rich = (
        fit.predict(choice_set.assign(income=x))["probability"].to_numpy() for x in (-1, 1)
    )
    assert poor[-1] > rich[-1] + 0.4
    assert poor[:3] / poor[:3].sum() == pytest.approx(rich[:3] / rich[:3].sum())


def test_trait_by_option_interaction_is_invariant_to_reference_level():
    frame = generate_panel_frame(400).assign(age=lambda x: x["task"] % 7)
    value = (frame["x"] + 0.4 * frame["age"] * (frame["option"] == "b")).to_numpy()
    model = bg.GPUA("x + y + age:C(option)", **FIXED)
    one, other = (
        make_plug_in(
            model.fit(
                draw_choices(frame.assign(option=list(labels) * 400), value), **FAST_FIT_OPTIONS
            )
        )
        for labels in ("abc", "cab")
    )
    assert one.summary().index.str.contains("age").sum() == 2
    assert one.predict()["probability"].to_numpy() == pytest.approx(other.predict()["probability"])


@pytest.mark.parametrize("tastes", [None, bg.RandomTastes(["y"]), bg.LatentClasses(2)], ids=repr)
def test_default_prior_widens_for_near_deterministic_choices(tastes):
    frame = generate_panel_frame(100, 10)
    data = draw_choices(frame, (20 * frame["x"] + 4 * frame["y"]).to_numpy(), person="who")
    free = bg.Logit("x + y", c=0).fit(data, **FAST_FIT_OPTIONS).summary().loc["w[x]"]
    result = bg.Logit("x + y", tastes=tastes).fit(data, **FAST_FIT_OPTIONS).summary().loc["w[x]"]
    assert result["estimate"] > free["estimate"] - 0.4 * free["sd"]


def test_default_prior_widens_for_tied_rankings():
    scenarios = bg.RankingData.from_long(generate_panel_frame(600), ranking="task", item="option")
    data = bg.PlackettLuce("x", ties=[2]).simulate(scenarios, w=20.0, tie=0.3, seed=0)
    free, result = (
        bg.PlackettLuce("x", c=c).fit(data, **FAST_FIT_OPTIONS).summary() for c in (0, None)
    )
    assert (abs(result["estimate"] - free["estimate"]) < 0.4 * free["sd"]).all()


def test_default_prior_widens_in_grid_search():
    frame = generate_panel_frame(1000)
    data, model = draw_choices(frame, 20 * frame["x"].to_numpy()), bg.Logit("x")
    result = bg.GridSearch(model, {"formula": ["x"]}).scores(data)["log_likelihood"].item()
    assert result == pytest.approx(bg.cross_validate(model, data, folds=3, draws=4).log_likelihood)


def simulate_weighted_panel(persons, tasks_per_person, spread=0.0):
    """Choices without and with weights, whose effective sample size is 38% of the actual one."""
    frame = generate_panel_frame(persons, tasks_per_person).assign(
        weight=lambda x: 1 + 9.0 * (x["who"] % 5 == 0)
    )
    slope = np.random.default_rng(1).normal(1, spread, persons)[frame["who"]]
    value = slope * frame["x"].to_numpy()
    return [draw_choices(frame, value, person="who", weight=name) for name in (None, "weight")]


@pytest.mark.parametrize("tastes", [bg.RandomTastes(), bg.LatentClasses(2)], ids=repr)
def test_unequal_weights_widen_intervals_under_heterogeneity(tastes):
    fits = [
        bg.Logit("x", tastes=tastes).fit(data, **FAST_FIT_OPTIONS)
        for data in simulate_weighted_panel(300, 8, 1.0)
    ]
    plain, wider = (fit.summary().loc["w[x]", "sd"] for fit in fits)
    assert wider / plain == pytest.approx(0.377**-0.5, rel=0.2)


@pytest.mark.parametrize("tastes", [bg.RandomTastes(), bg.LatentClasses(2)], ids=repr)
def test_built_and_sampled_models_apply_the_same_weights(tastes):
    data = simulate_weighted_panel(60, 1)[1]
    assert_built_model_has_sampled_likelihood(bg.Logit("x", tastes=tastes), data)


@pytest.mark.parametrize("criterion", [bg.loo, bg.waic])
def test_weights_do_not_penalize_heterogeneity_in_information_criteria(criterion):
    """With zero variance the mixed logit equals the logit, and must have the same score."""
    data = simulate_weighted_panel(200, 4)[1]
    models = [bg.Logit("x"), bg.MixedLogit("x", priors={"w_sd": bg.LogNormal(1e-3, 1e-3)})]
    pooled, mixed = (
        criterion(model.fit(data, **FAST_FIT_OPTIONS), by="person") for model in models
    )
    assert mixed.p == pytest.approx(pooled.p, rel=0.1)
    assert mixed.elpd == pytest.approx(pooled.elpd, abs=0.3)


@pytest.mark.filterwarnings("ignore:Pareto k")
def test_person_weight_does_not_change_pointwise_loo():
    plain, data = simulate_weighted_panel(60, 10, 1.0)
    before, after = (
        bg.loo(bg.MixedLogit("x").fit(x, **FAST_FIT_OPTIONS)).elpd_i for x in (plain, data)
    )
    gaps = (after / data.weights - before).to_numpy()
    assert abs(gaps[data.weights > 1].mean()) < 0.02


def test_population_uncertainty_does_not_inflate_person_intervals():
    frame = generate_panel_frame(20, 400)
    slope = np.linspace(-1.5, 1.5, 20)[frame["who"]]
    data = draw_choices(frame, slope * frame["x"].to_numpy(), person="who")
    individual = bg.person_tastes(bg.MixedLogit("x").fit(data, **FAST_FIT_OPTIONS))
    parts = (data.subset(data.person_of_task == person) for person in range(20))
    alone = [
        bg.Logit("x").fit(part, **FAST_FIT_OPTIONS).found.posterior["w"].std() for part in parts
    ]
    # The population mean has three times the standard error, which cancels to first order.
    assert (individual["sd"] / alone).between(0.9, 1.5).all()


def test_wrong_lognormal_sign_is_reported():
    data = simulate_weighted_panel(50, 6)[0]
    right, wrong = (bg.Logit("x", tastes=bg.RandomTastes(lognormal={"x": x})) for x in (1, -1))
    assert not collect_notes(right, data)
    assert "give x the opposite sign" in collect_notes(wrong, data)["wrong_sign"]


def test_outside_option_is_checked_for_collinearity_and_separation():
    frame = generate_panel_frame(200).assign(
        age=lambda x: x["task"] % 7, months=lambda x: 12 * x["age"]
    )
    value, is_purchase = frame["x"].to_numpy(), np.arange(200) % 3 > 0
    notes = collect_notes(
        bg.Logit("x + age + months"), draw_choices(frame, value, is_purchase, outside="none")
    )
    assert notes["collinear"].startswith("age, months are")
    notes = collect_notes(bg.Logit("x"), draw_choices(frame, value, outside="none"))
    assert notes["separation"].startswith('Separation: "none"')


def test_low_information_is_not_reported_as_separation():
    """All choices are deterministic but two, which contradict each other."""
    gaps = np.array([*np.linspace(50, 100, 20), 1, -1])
    frame = generate_panel_frame(22, options="ab").assign(x=np.outer(gaps, [1, 0]).ravel())
    frame["chosen"] = frame["option"] == "a"
    assert not collect_notes(bg.Logit("x"), read_long_frame(frame, choice="chosen"))
    assert "separation" in collect_notes(
        bg.Logit("x"), read_long_frame(frame[:-2], choice="chosen")
    )


def test_one_choice_set_per_group_does_not_identify_context():
    frame = generate_panel_frame(2).assign(kind=lambda x: x["task"], count=[10, 20, 30, 25, 15, 20])
    notes = collect_notes(bg.GPUA("x"), read_long_frame(frame, count="count", group="kind"))
    assert "every task of a group offers the same choice set" in notes["no_context"]


def test_group_count_is_limited_and_group_units_are_displayed():
    frame = generate_panel_frame(600).assign(
        few=lambda x: x["task"] % 2, many=lambda x: x["task"] % 300
    )
    value, model = frame["x"].to_numpy(), bg.Logit("x + y")
    fit = model.fit(draw_choices(frame, value, group="few"), **FAST_FIT_OPTIONS)
    assert "per standard deviation in a group" in repr(fit)
    with pytest.raises(bg.ModelError, match=r"300 groups of 2 coefficients .* Merge groups"):
        model.fit(draw_choices(frame, value, group="many"), **FAST_FIT_OPTIONS)


def test_simulate_draws_coefficients_given_supplied_hyperparameters():
    scenarios, truth = read_long_frame(generate_panel_frame(3000)), {"w[x]": 1.0, "w[y]": -0.5}
    data = bg.Logit("x + y", features=bg.Smooth()).simulate(
        scenarios, truth, curve_size=1e-6, seed=0
    )
    plain = bg.Logit("x + y").fit(data, **FAST_FIT_OPTIONS)
    assert compute_z_scores(plain, truth).max() < 3
    curved = bg.Logit("x + y", features=bg.Smooth()).simulate(
        scenarios, truth, curve_size=9.0, seed=0
    )
    gain = bg.Logit("x + y", features=bg.Smooth()).fit(curved, **FAST_FIT_OPTIONS).score().iloc[0]
    assert gain > -0.4 > plain.score().iloc[0]
