"""The multi-scale model: its formula, effect recovery and false-positive rate."""

import numpy as np
import pandas as pd
import pytest
from scipy.special import expit

import bayes_gpua as bg
from bayes_gpua.models.likelihood.pooled_predictor import PooledPredictor
from tests import reference_gpua
from tests.models import null_data
from tests.models.choice_helpers import (
    FAST_FIT_OPTIONS,
    FORMULA,
    compute_task_probabilities,
    draw_logit_counts,
    generate_scenarios,
    get_first_draw,
    read_counts,
    standardize_attributes,
)
from tests.plug_in import make_plug_in

pytestmark = pytest.mark.filterwarnings("ignore::bayes_gpua.FitWarning")


def compute_mean_squared_distance(frame):
    tasks = standardize_attributes(frame)[["price", "quality"]].to_numpy().reshape(-1, 3, 2)
    return ((tasks - np.roll(tasks, 1, axis=1)) ** 2).sum(axis=2).mean()


def test_probabilities_match_reference_formula():
    frame = draw_logit_counts(generate_scenarios(0, 100)).assign(income=lambda x: x["task"] % 7)
    model = bg.MultiScaleGPUA(f"{FORMULA} + income", features=bg.Linear(), scales=[1, 0.3], eta=0.5)
    fit = model.fit(read_counts(frame), **FAST_FIT_OPTIONS)
    (draw, actual), frame = get_first_draw(fit), fit.data.frame
    mean_square, units = (
        compute_mean_squared_distance(frame),
        frame[["price", "quality"]].std(ddof=0).to_numpy(),
    )
    isolated, duplicate = (
        reference_gpua.compute_hat_matrix(np.zeros((n, 1)), 0.5, 1)[0].sum() for n in (1, 2)
    )

    def compute_utility(columns):
        x = columns[:, :2]
        total = x @ (draw["w"] * units)
        for i, scale in enumerate([0.3, 1], 1):
            h = reference_gpua.compute_hat_matrix(x, 0.5, 1 / (scale**2 * mean_square))
            likeness = (h.sum(axis=1) - isolated) / (duplicate - isolated)
            contrast = np.einsum("jk,jkd->jd", h, x[:, None] - x) / (duplicate - isolated)
            total += likeness * (draw[f"likeness{i}"] + columns @ draw[f"shift{i}"])
            total += contrast @ draw[f"contrast{i}"] / (scale * np.sqrt(mean_square))
        return total

    columns = ["price", "quality", "income"]
    np.testing.assert_allclose(
        actual,
        compute_task_probabilities(
            standardize_attributes(frame, columns), compute_utility, columns
        ),
    )


def test_model_reduces_to_logit_as_context_size_vanishes():
    data = read_counts(draw_logit_counts(generate_scenarios(1, 200, sizes=(2, 6))))
    priors = {"context_size": bg.LogNormal(1e-9, 0.01)}
    model = bg.MultiScaleGPUA(FORMULA, features=bg.Linear(), priors=priors)
    actual, logit = (
        make_plug_in(x.fit(data, **FAST_FIT_OPTIONS)).predict()["probability"]
        for x in (model, bg.Logit(FORMULA))
    )
    np.testing.assert_allclose(actual, logit, atol=1e-7)


@pytest.mark.parametrize("tastes", [None, bg.RandomTastes()])
def test_simulate_reads_supplied_size_as_absolute(tastes, monkeypatch):
    monkeypatch.setattr(PooledPredictor, "simulate", lambda self, draw, rng: draw)
    data = read_counts(draw_logit_counts(generate_scenarios(3, 50)))
    model = bg.MultiScaleGPUA(FORMULA, features=bg.Linear(), scales=[0.5, 1], tastes=tastes)
    small, large, doubled = (
        model.simulate(data, context_size=overall, likeness2_size=size, seed=0)
        for overall, size in ((0.01, 0.5), (1.0, 0.5), (1.0, 1.0))
    )
    assert small["likeness2"] == pytest.approx(large["likeness2"])
    assert doubled["likeness2"] == pytest.approx(2 * large["likeness2"])
    # A size that is not supplied still scales with context_size.
    assert large["likeness1"] == pytest.approx(100 * small["likeness1"])


def test_predictions_are_invariant_to_units():
    frame = draw_logit_counts(generate_scenarios(2, 200))
    model = bg.MultiScaleGPUA(FORMULA)
    before, after = (
        make_plug_in(model.fit(read_counts(x), **FAST_FIT_OPTIONS)).predict()["probability"]
        for x in (frame, frame.assign(price=5 - 1000 * frame["price"]))
    )
    np.testing.assert_allclose(before, after, atol=1e-3)


def build_decoy_experiment(advantages, sign=1):
    """A decoy experiment in which each kind of third option adds to its target's utility."""
    positions = {"attraction": (0.82, -0.18), "similarity": (0.125, 0.875), "compromise": (2, -1)}
    rng, tasks = np.random.default_rng(0), []
    for effect, third in positions.items():
        for mirror in (1, -1):
            for offset in rng.normal(0, 0.5, (10, 2)):
                x = np.array([(1, 0), (0, 1), third])[:, ::mirror] + offset
                utility = 2 * x.sum(axis=1) + [advantages.get(effect, 0), 0, 0]
                columns = {"price": sign * x[:, 0], "quality": x[:, 1], "utility": utility}
                tasks.append(pd.DataFrame(columns).assign(task=len(tasks)))
    frame = pd.concat(tasks).reset_index(names="option")
    # Use expected counts, since sampled ones would give false positives among many queries.
    cumulative = np.round(100 * compute_task_probabilities(frame, np.ravel, ["utility"]).cumsum())
    return frame.assign(count=np.diff(cumulative, prepend=0))


@pytest.mark.parametrize("sign", [1, -1])
@pytest.mark.parametrize(
    "advantages",
    [{"attraction": 0.7}, {"compromise": 0.7, "similarity": 0.5}, {"attraction": -0.6}],
    ids=str,
)
def test_effects_by_distance_recovers_simulated_effects(advantages, sign):
    fit = bg.MultiScaleGPUA(FORMULA).fit(
        read_counts(build_decoy_experiment(advantages, sign)), **FAST_FIT_OPTIONS
    )
    table = bg.effects_by_distance(fit, [0.125, 0.18, 1], level=0.99).table
    for probe in [("attraction", 0.18), ("similarity", 0.125), ("compromise", 1)]:
        lead = advantages.get(probe[0], 0)
        assert table.loc[probe, "estimate"] == pytest.approx(expit(lead), abs=0.05)
        assert table.loc[probe, "finding"] == ["", "found", "reversed"][int(np.sign(lead))]


def test_effects_by_distance_matches_direct_predictions():
    frame = build_decoy_experiment({"attraction": 0.7, "compromise": 0.5, "similarity": 0.4})
    fit = make_plug_in(
        bg.MultiScaleGPUA(FORMULA, features=bg.Linear()).fit(read_counts(frame), **FAST_FIT_OPTIONS)
    )
    x, log_probabilities = frame[["price", "quality"]], np.log(fit.predict()["probability"])
    z = standardize_attributes(frame)[["price", "quality"]]
    up = np.linalg.lstsq(z - z.groupby(frame["task"]).transform("mean"), log_probabilities)[0]
    up *= np.sqrt(compute_mean_squared_distance(frame)) / np.linalg.norm(up)

    def compute_log_odds(third, along):
        points = np.array([(-0.5, 0), (0.5, 0), third]) @ [along, up]
        choice_set = pd.DataFrame(points, columns=x.columns) * x.std(ddof=0) + x.mean()
        target, competitor, _ = fit.predict(choice_set)["probability"]
        return np.log(target / competitor)

    table = bg.effects_by_distance(fit, [0.2, 0.8]).table["estimate"]
    thirds = {("attraction", 0.2): (-0.5, -0.2), ("similarity", 0.2): (0.3, 0)}
    for probe, third in (thirds | {("compromise", 0.8): (-1.3, 0)}).items():
        both = [compute_log_odds(third, side * np.array([up[1], -up[0]])) for side in (1, -1)]
        assert table[probe] == pytest.approx(expit(np.mean(both)), abs=1e-6)
    assert len(bg.plot_effects_by_distance(fit).get_legend().get_texts()) == 3


def test_attraction_is_omitted_for_collinear_attributes():
    fit = bg.MultiScaleGPUA("cpu + memory").fit(bg.datasets.pc(), **FAST_FIT_OPTIONS)
    effects = bg.effects_by_distance(fit)
    assert "attraction" not in effects.table.index
    assert "collinear" in repr(effects)


def iterate_null_results(truth, seeds):
    """For each data set: the held-out loss relative to a logit, and the false-positive rate."""
    for seed in seeds:
        rng = np.random.default_rng(seed)
        train, tests = truth(rng), [truth(rng) for _ in range(5)]
        features = bg.Linear() if truth is null_data.simulate_linear else bg.Smooth()
        actual, logit = (
            model.fit(train, method="map", draws=500, seed=seed)
            for model in (bg.MultiScaleGPUA("x1 + x2"), bg.Logit("x1 + x2", features=features))
        )
        loss = np.mean([(logit.score(x) - actual.score(x))["log_likelihood"] for x in tests])
        yield loss, (bg.effects_by_distance(actual).table["finding"] != "").mean()


@pytest.mark.parametrize(
    "truth",
    [
        null_data.simulate_linear,
        null_data.simulate_concave,
        null_data.simulate_concave_fixed_sets,
        null_data.simulate_popular_option,
    ],
)
@pytest.mark.slow
def test_null_data_give_few_false_positives(truth):
    losses, result = np.array(list(iterate_null_results(truth, range(20)))).T
    print(f"\n{truth.__name__}: loss {losses.mean():.4f}, at most {losses.max():.4f};", end=" ")
    print(f"{result.mean():.1%} of queries report an effect, in {(result > 0).sum()} data sets")
    assert losses.mean() <= 0.003
    assert result.mean() <= 0.05


def test_default_tastes_depend_on_panel_structure():
    frame = draw_logit_counts(generate_scenarios(3, 60)).assign(person=lambda x: x["task"] // 6)
    model = bg.MultiScaleGPUA(FORMULA)
    assert model.resolve_defaults(read_counts(frame)).tastes is None
    panel = read_counts(frame, person="person")
    assert model.resolve_defaults(panel).tastes == bg.RandomTastes()
    named = bg.MultiScaleGPUA(FORMULA, tastes=bg.RandomTastes(["likeness2"]), scales=[0.2, 1])
    assert "likeness2_sd" in named.fit(panel, **FAST_FIT_OPTIONS).summary().index
    classes = bg.MultiScaleGPUA(FORMULA, tastes=bg.LatentClasses(2, starts=1), scales=[0.5])
    assert (
        "attraction" in bg.effects_by_distance(classes.fit(panel, **FAST_FIT_OPTIONS)).table.index
    )


@pytest.mark.parametrize(
    "settings", [{"scales": []}, {"scales": 1}, {"scales": [-1]}, {"scales": [None]}, {"eta": None}]
)
def test_invalid_settings_are_rejected(settings):
    with pytest.raises(bg.ModelError):
        bg.MultiScaleGPUA(FORMULA, **settings)


def test_invalid_distance_queries_are_rejected():
    data = read_counts(draw_logit_counts(generate_scenarios(4, 50)))
    with pytest.raises(bg.ModelError, match="belong to MultiScaleGPUA"):
        bg.effects_by_distance(bg.Logit(FORMULA).fit(data, **FAST_FIT_OPTIONS))
    fit = bg.MultiScaleGPUA(FORMULA).fit(data, **FAST_FIT_OPTIONS)
    with pytest.raises(bg.ModelError, match="positive"):
        bg.effects_by_distance(fit, [0])
    with pytest.raises(bg.ModelError, match="no group"):
        bg.effects_by_distance(fit, group="tea")
    pairs = bg.MultiScaleGPUA(FORMULA).fit(
        read_counts(draw_logit_counts(generate_scenarios(4, 50, (2, 3)))), **FAST_FIT_OPTIONS
    )
    with pytest.raises(bg.NotIdentifiedError, match="more than two"):
        bg.effects_by_distance(pairs)


@pytest.mark.slow
def test_nuts_agrees_with_posterior_mode():
    data, model = (
        read_counts(build_decoy_experiment({"attraction": 0.7})),
        bg.MultiScaleGPUA(FORMULA),
    )
    sampled = model.fit(data, seed=0, chains=2, draws=500, progress=False)
    print(sampled.notes, sampled.summary()[["ess", "r_hat"]].describe())
    tables = [
        bg.effects_by_distance(x, [0.18, 1]).table
        for x in (sampled, model.fit(data, **FAST_FIT_OPTIONS))
    ]
    np.testing.assert_allclose(tables[0]["estimate"], tables[1]["estimate"], atol=0.02)
    assert sampled.summary()["r_hat"].max() < 1.05
