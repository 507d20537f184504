import numpy as np
import pytest
from scipy.special import digamma, logsumexp
from scipy.stats import dirichlet, norm

import bayes_gpua as bg
from bayes_gpua.backends.log_density import LogDensity
from tests.models.panel_helpers import (
    compute_z_scores,
    generate_panel_frame,
    read_long_frame,
    softmax,
)

SHARES, W = np.array([0.5, 0.3, 0.2]), np.array([[1, -1], [-1, 0], [1, 1.5]])
TRUTH = {f"class_share[{t + 1}]": share for t, share in enumerate(SHARES)} | {
    f"w_class[{t + 1}, {name}]": W[t, j] for t in range(3) for j, name in enumerate("xy")
}
MODEL = bg.Logit("x + y", tastes=bg.LatentClasses(3))
CONTEXT_TRUTH = {"class_share[1]": 0.6, "class_share[2]": 0.4, "b_class[1]": 8, "b_class[2]": -4}
CONTEXT_TRUTH |= {"eta": 0.3, "xi": 1, "w_class[1, x]": 1, "w_class[1, y]": -1}
CONTEXT_TRUTH |= {"w_class[2, x]": 1, "w_class[2, y]": 1}


def simulate_panel(persons=300, tasks_per_person=10, seed=0):
    """Choices simulated without the library, and each person's true class."""
    rng, frame = (
        np.random.default_rng(seed + 1000),
        generate_panel_frame(persons, tasks_per_person, seed=seed),
    )
    classes = rng.choice(3, persons, p=SHARES)
    utility = (frame[["x", "y"]].to_numpy() * W[classes[frame["who"]]]).sum(axis=1)
    utility = (utility + rng.gumbel(size=len(frame))).reshape(-1, 3)
    frame["chosen"] = (utility == utility.max(axis=1, keepdims=True)).ravel()
    return read_long_frame(frame, choice="chosen", person="who"), classes


def simulate_context_panel():
    model = bg.GPUA("x + y", features=bg.Linear(), tastes=bg.LatentClasses(2))
    return model.simulate(
        read_long_frame(generate_panel_frame(400, 12), person="who"), CONTEXT_TRUTH, seed=1
    )


def compute_reference_likelihood(data, w):
    """Probabilities (class, task, option), and log-likelihoods (class, person)."""
    probability = softmax((w @ data.frame[["x", "y"]].to_numpy().T).reshape(len(w), -1, 3))
    log_probabilities = np.log(probability.reshape(len(w), -1)) * data.counts
    return probability, log_probabilities.reshape(len(w), len(data.persons), -1).sum(axis=2)


@pytest.fixture(scope="module")
def fit_and_classes():
    data, classes = simulate_panel()
    return MODEL.fit(data, method="map", seed=0, draws=500), classes


def test_variational_bayes_recovers_classes_and_members(fit_and_classes):
    fit, classes = fit_and_classes
    assert compute_z_scores(fit, TRUTH).max() < 3
    membership = fit.idata["optimum"]["membership"].squeeze()
    assert (membership.argmax("class") == classes).mean() > 0.95
    individual = bg.person_tastes(fit)["estimate"].to_numpy().reshape(-1, 2)
    assert np.abs(individual - W[classes]).mean() < 0.15
    mean = fit.summary()["estimate"]
    assert mean["w[y]"] == pytest.approx(
        sum(mean[f"class_share[{t}]"] * mean[f"w_class[{t}, y]"] for t in (1, 2, 3))
    )


@pytest.mark.filterwarnings("ignore::bayes_gpua.FitWarning")
@pytest.mark.parametrize(("persons", "tasks_per_person"), [(150, 8), (2000, 1)])
def test_posterior_mode_is_fixed_point_of_variational_updates(persons, tasks_per_person):
    data, c, class_count = simulate_panel(persons, tasks_per_person)[0], 0.5, 6
    model = bg.Logit("x + y", c=c, tastes=bg.LatentClasses(class_count, starts=2))
    draw = next(model.fit(data, method="map", draws=4).draws("estimate"))
    w, alpha = draw["w_class"], draw["class_share"] * (persons + 1)
    probability, log_probabilities = compute_reference_likelihood(data, w)
    membership = softmax(log_probabilities.T + digamma(alpha)).T
    assert alpha == pytest.approx(1 / class_count + membership.sum(axis=1), abs=0.1)
    x = data.frame[["x", "y"]].to_numpy()
    residuals = (data.counts - probability.reshape(class_count, -1)) * membership[
        :, data.frame["who"]
    ]
    assert residuals @ x == pytest.approx(c * w * x.var(axis=0), abs=0.1)
    assert (alpha > 10).sum() >= 2


def test_surplus_classes_get_near_zero_shares(fit_and_classes):
    fit = bg.Logit("x + y", tastes=bg.LatentClasses(16)).fit(
        fit_and_classes[0].data, method="map", seed=0, draws=400
    )
    assert compute_z_scores(fit, TRUTH).max() < 3
    shares = next(fit.draws("estimate"))["class_share"]
    assert shares[3:].sum() < 0.02


def test_predictions_use_membership_for_training_persons_and_shares_otherwise(fit_and_classes):
    fit = fit_and_classes[0]
    data, draw = fit.data, next(fit.draws("estimate"))
    probability, log_probabilities = compute_reference_likelihood(data, draw["w_class"])
    probability, shares = probability.reshape(3, -1), draw["class_share"]
    posterior = softmax(log_probabilities.T + np.log(shares))[data.frame["who"]].T
    known, new_individuals = (posterior * probability).sum(axis=0), shares @ probability
    assert fit.predict()["probability"].to_numpy() == pytest.approx(known)
    assert fit.predict(new_people=True)["probability"].to_numpy() == pytest.approx(new_individuals)
    assert fit.score()["log_likelihood"] == pytest.approx(np.log(known[data.counts > 0]).mean())
    by_person = logsumexp(log_probabilities.T + np.log(shares), axis=1)
    assert fit.predictor().compute_log_likelihood(draw, "person") == pytest.approx(by_person)

    some_new = data.frame.assign(who=data.frame["who"].where(lambda x: x < 100, lambda x: -x))
    expected = np.where(data.frame["who"] < 100, known, new_individuals)
    assert fit.predict(some_new)["probability"].to_numpy() == pytest.approx(expected)


def test_a_simulated_person_keeps_one_class():
    scenarios = read_long_frame(generate_panel_frame(400, 5), person="who")
    model = bg.Logit("x", tastes=bg.LatentClasses(2))
    data = model.simulate(scenarios, class_share=[0.7, 0.3], w_class=[1e4, -1e4], seed=0)
    frame = data.frame
    chose_maximum = frame["x"].eq(frame.groupby("task")["x"].transform("max"))[data.counts > 0]
    by_person = chose_maximum.groupby(frame["who"]).mean()
    assert set(by_person) == {0, 1}
    assert by_person.mean() == pytest.approx(0.7, abs=0.06)


def test_gpua_classes_differ_in_b():
    fit = bg.GPUA("x + y", tastes=bg.LatentClasses(2), transfer=False).fit(
        simulate_context_panel(), method="map", seed=0
    )
    assert compute_z_scores(fit, CONTEXT_TRUTH).max() < 3
    rows = fit.summary()
    assert rows.loc["b_class[2]", "upper"] < 0 < rows.loc["b_class[1]", "lower"]
    assert bg.context_strength(fit).lower > 0


def test_classes_are_recovered_with_nonlinear_utility():
    model = bg.NestedLogit("x + y", nests={"n": ["a", "b"]}, tastes=bg.LatentClasses(2, starts=2))
    truth = {name: x for name, x in CONTEXT_TRUTH.items() if "w_" in name or "share" in name}
    truth |= {"mu_class[1, n]": 2, "mu_class[2, n]": 1, "outside_class[1]": 0}
    truth |= {"outside_class[2]": 1}
    data = model.simulate(
        read_long_frame(generate_panel_frame(250, 10), person="who", outside="none"), truth, seed=0
    )
    assert compute_z_scores(model.fit(data, method="map", seed=0), truth).max() < 3


def test_classes_give_zero_within_person_context_effect(fit_and_classes):
    options = generate_panel_frame(1).assign(x=[1.0, -1, 1.5], y=[0.0, 0, 0])[["option", "x", "y"]]
    effect = bg.context_effect(fit_and_classes[0], options, target="a", competitor="b", added="c")
    assert effect.estimate == 0
    assert effect.total.upper < 0


def test_save_load_preserves_predictions(fit_and_classes, tmp_path):
    fit = fit_and_classes[0]
    fit.save(tmp_path / "fit.nc")
    loaded = bg.load(tmp_path / "fit.nc")
    assert loaded.model == fit.model
    assert loaded.summary().equals(fit.summary())
    assert loaded.predict().equals(fit.predict())


@pytest.mark.parametrize("tasks_per_person", [1, 4])
def test_sampled_density_matches_mixture_posterior(tasks_per_person):
    data = simulate_panel(60, tasks_per_person)[0]
    density = LogDensity(bg.Logit("x + y", c=2, tastes=MODEL.tastes).build(data), compiled=False)
    points = np.random.default_rng(0).normal(size=(4, density.size))
    named, spread = density.compute_variables(points), data.frame[["x", "y"]].std(ddof=0).to_numpy()
    gaps = []
    for point, w, shares in zip(points, named["w_class"], named["class_share"], strict=True):
        expected = logsumexp(
            compute_reference_likelihood(data, w)[1].T + np.log(shares), axis=1
        ).sum()
        expected += norm.logpdf(w * spread, scale=0.5**0.5).sum()
        # The sum of logs is the Jacobian from log odds to shares.
        expected += dirichlet.logpdf(shares, [1 / 3] * 3) + np.log(shares).sum()
        gaps.append(density(point)[0] - expected)
    assert np.ptp(gaps) < 1e-7


def test_relabeling_undoes_label_switching(fit_and_classes):
    fit, rng = fit_and_classes[0], np.random.default_rng(0)
    names = ["class_share", "w_class"]
    draws = {name: fit.found.posterior[name][:, :50] for name in names}
    order = rng.permuted(np.tile(np.arange(3), (50, 1)), axis=1)
    shuffled = {name: x[:, np.arange(50)[:, None], order] for name, x in draws.items()}
    result = MODEL.build_posterior(fit.data).predictor.relabel_classes(
        shuffled, next(fit.draws("estimate")), rng
    )
    for name in names:
        np.testing.assert_array_equal(result[name], draws[name])
    assert (
        result["membership"].mean(axis=(0, 1)).argmax(axis=1) == fit_and_classes[1]
    ).mean() > 0.95


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(3))
def test_nuts_recovers_classes_and_agrees_with_the_normal_approximation(seed):
    data, classes = simulate_panel(seed=seed)
    fit = MODEL.fit(data, seed=seed, progress=False)
    assert not fit.notes
    assert compute_z_scores(fit, TRUTH).max() < 3.5
    membership = fit.idata["posterior"]["membership"].mean(["chain", "draw"])
    assert (membership.argmax("class") == classes).mean() > 0.95
    ratio = MODEL.fit(data, method="map", seed=0).summary()["sd"] / fit.summary()["sd"]
    assert ratio.to_numpy() == pytest.approx(1, abs=0.12)


@pytest.mark.slow
def test_nuts_recovers_gpua_classes():
    fit = bg.GPUA("x + y", tastes=bg.LatentClasses(2), transfer=False).fit(
        simulate_context_panel(), seed=0, progress=False
    )
    assert not fit.notes
    assert compute_z_scores(fit, CONTEXT_TRUTH).max() < 3


def test_one_choice_per_person_warns():
    with pytest.warns(bg.FitWarning, match="Each person chose once"):
        bg.Logit("cpu", tastes=bg.LatentClasses(2)).fit(bg.datasets.pc(), method="map", draws=4)


def test_maximum_likelihood_rejects_empty_classes(fit_and_classes):
    data = fit_and_classes[0].data
    exact = bg.Logit("x + y", c=0, tastes=bg.LatentClasses(3))
    assert compute_z_scores(exact.fit(data, method="map", seed=0), TRUTH).max() < 3
    with pytest.raises(bg.ModelError, match="no posterior"):
        exact.fit(data)
    with pytest.raises(bg.NotIdentifiedError, match="fewer classes"):
        bg.Logit("x + y", c=0, tastes=bg.LatentClasses(16, starts=1)).fit(data, method="map")


@pytest.mark.parametrize(
    "settings",
    [{"classes": x} for x in (1, 2.5, None, 1000)]
    + [{"classes": 2} | x for x in ({"starts": 0}, {"concentration": 0}, {"seed": -1})],
)
def test_invalid_settings_are_rejected(settings):
    with pytest.raises(bg.ModelError, match="must be"):
        bg.LatentClasses(**settings)


def test_too_many_coefficients_are_rejected(fit_and_classes):
    model = bg.Logit("x + y", features=bg.Fourier(), tastes=bg.LatentClasses(100))
    with pytest.raises(bg.ModelError, match="over the limit"):
        model.fit(fit_and_classes[0].data)
