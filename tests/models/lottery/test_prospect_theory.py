import itertools

import matplotlib
import numpy as np
import pandas as pd
import pytest
from scipy.optimize import minimize

import bayes_gpua as bg
from bayes_gpua.backends.log_density import LogDensity
from bayes_gpua.inference.methods import nuts
from bayes_gpua.models.heterogeneity.random_coefficients import posterior as taste_posterior
from tests.data.lottery.helpers import generate_gambles, read_lotteries

matplotlib.use("Agg")

TRUTH = {"alpha": 0.75, "loss_aversion": 2.0, "gamma": 0.6, "delta": 0.8, "sensitivity": 5.0}
TK_1992 = {"alpha": 0.88, "loss_aversion": 2.25, "gamma": 0.61, "delta": 0.69}


def compute_weight(p, shape, weighting, elevation=1.0):
    if p < 1e-14 or p > 1 - 1e-14 or weighting == "linear":
        return float(round(p)) if weighting != "linear" else p
    if weighting == "prelec":
        return np.exp(-elevation * (-np.log(p)) ** shape)
    return p**shape / (p**shape + (1 - p) ** shape) ** (1 / shape)


def compute_reference_value(lottery, model):
    """Compute a lottery's value from the definition, one outcome estimates a time."""
    total = 0.0
    for x in {x for x, _ in lottery} - {0}:
        shape = model.gamma if x > 0 else model.delta
        probability = sum(p for y, p in lottery if y == x)
        tail = sum(p for y, p in lottery if y / x > 1) if model.cumulative else 0
        ends = [
            compute_weight(p, shape, model.weighting, model.elevation)
            for p in (tail, tail + probability)
        ]
        value = x**model.alpha if x > 0 else -model.loss_aversion * (-x) ** model.beta
        total += (ends[1] - ends[0]) * value
    return total


@pytest.fixture(scope="module")
def choices():
    return bg.ProspectTheory().simulate(read_lotteries(generate_gambles(3000)), TRUTH, seed=1)


@pytest.fixture(scope="module")
def fit(choices):
    return bg.ProspectTheory().fit(choices, method="map", seed=1, draws=400)


@pytest.mark.parametrize("cumulative", [True, False])
@pytest.mark.parametrize(
    "curve",
    [
        {"weighting": "tversky-kahneman", "gamma": 0.6, "delta": 1.4},
        {"weighting": "prelec", "gamma": 0.5, "delta": 0.8, "elevation": 1.3},
        {"weighting": "linear"},
    ],
)
def test_value_matches_reference_implementation(cumulative, curve):
    rng, rows = np.random.default_rng(0), []
    for task in range(300):
        # Few distinct amounts, so that ties, zeros and impossible outcomes all occur.
        shares = rng.multinomial(10, rng.dirichlet(np.ones(rng.integers(1, 9)))) / 10
        reference = 10.0 * rng.integers(-1, 2)
        rows += [(task, "a", 10.0 * rng.integers(-4, 5), p, reference) for p in shares]
    table = pd.DataFrame(rows, columns=["task", "option", "x", "p", "r"])
    model = bg.ProspectTheory(cumulative=cumulative, alpha=0.8, beta=1.1, loss_aversion=2, **curve)
    expected = [
        compute_reference_value(list(zip(t.x - t.r, t.p, strict=True)), model)
        for _, t in table.groupby("task")
    ]
    result = model.evaluate(read_lotteries(table, reference="r"))
    np.testing.assert_allclose(result["value"], expected, rtol=1e-10, atol=1e-10)


def test_insurance_preference_reverses_with_the_reference_point():
    offer = pd.DataFrame(
        {"option": ["buy", "no", "no"], "x": [-15, 0, -1000], "p": [1, 0.99, 0.01]}
    )
    frames = [offer.assign(task="as losses", r=0), offer.assign(task="as gains", r=-1000)]
    data = read_lotteries(pd.concat(frames), reference="r")

    def evaluate_model(model):
        return model.evaluate(data).pivot(index="task", columns="option", values="value")

    result = evaluate_model(bg.ProspectTheory(cumulative=False, **{**TK_1992, "alpha": 0.6}))
    rare, likely = compute_weight(0.01, 0.69, "tk"), compute_weight(0.99, 0.61, "tk")
    np.testing.assert_allclose(result.loc["as losses"], [-2.25 * 15**0.6, -2.25 * rare * 1000**0.6])
    np.testing.assert_allclose(result.loc["as gains"], [985**0.6, likely * 1000**0.6])
    assert result.idxmax(axis=1).to_dict() == {"as losses": "no", "as gains": "buy"}
    plain = evaluate_model(bg.ExpectedUtility(alpha=0.6))
    np.testing.assert_array_equal(plain.loc["as losses"], plain.loc["as gains"])


def test_reproduces_fourfold_pattern_of_risk_attitudes():
    table = pd.DataFrame(itertools.product([100, -100], [0.05, 0.95]), columns=["x", "p"])
    data = read_lotteries(table.assign(task=range(4), option="a"), otherwise=0)
    sure = bg.ProspectTheory(**TK_1992).evaluate(data)["certainty_equivalent"]
    assert list(sure > table.x * table.p) == [True, False, False, True]


def test_recovers_simulated_parameters(fit):
    summary, truth = fit.summary(), pd.Series(TRUTH)
    assert list(summary.index) == list(TRUTH)
    assert (abs(summary["estimate"] - truth) < 3 * summary["sd"]).all()
    assert (summary["sd"] < 0.1 * truth).all()


@pytest.mark.parametrize("factor", [1e-4, 1e7])
def test_fit_is_invariant_to_the_currency(factor):
    table, model = generate_gambles(60), bg.ProspectTheory(beta=None)
    data = model.simulate(read_lotteries(table), TRUTH, beta=0.9, seed=1)
    other = read_lotteries(table.assign(x=table.x * factor)).with_counts(data.counts)
    first, second = (model.fit(x, method="map", seed=1).summary() for x in (data, other))
    pd.testing.assert_frame_equal(first, second, rtol=1e-4)


@pytest.mark.parametrize("tastes", [None, bg.RandomTastes(["alpha", "delta"])])
@pytest.mark.parametrize("curve", [{}, {"weighting": "prelec", "elevation": None}])
def test_gradient_matches_finite_differences_at_zero_and_sure_outcomes(curve, tastes):
    edges = pd.DataFrame(
        {"option": list("aabbc"), "x": [0, 50, -20, 90, 0], "p": [0.5, 0.5, 1, 0, 1]}
    )
    table = pd.concat([generate_gambles(30, person_count=3), edges.assign(task=99, person=0)])
    model = bg.ProspectTheory("C(option)", beta=None, tastes=tastes, **curve)
    data = bg.ProspectTheory().simulate(read_lotteries(table, person="person"), TRUTH, seed=1)
    density = LogDensity(model.build(data), compiled=False)
    point = np.random.default_rng(0).normal(0, 0.5, density.size)
    steps = 1e-6 * np.eye(density.size)
    gradient = [(density(point + step)[0] - density(point - step)[0]) / 2e-6 for step in steps]
    np.testing.assert_allclose(density(point)[1], gradient, rtol=1e-5, atol=1e-6, equal_nan=False)


def test_unidentified_parameters_are_omitted_and_block_prediction():
    table = generate_gambles(200, low=0)
    data = bg.ProspectTheory().simulate(
        read_lotteries(table), alpha=0.8, gamma=0.6, sensitivity=5, seed=1
    )
    fit = bg.ProspectTheory().fit(data, method="map")
    assert list(fit.summary().index) == ["alpha", "gamma", "sensitivity"]
    losses = table.head(20).assign(x=-table.x, p=table.p).query("task < 3")
    with pytest.raises(bg.NotIdentifiedError, match=r"losses.*loss_aversion is unknown"):
        fit.predict(losses)
    fixed_fit = bg.ProspectTheory(loss_aversion=2, delta="gamma").fit(data, method="map")
    assert len(fixed_fit.predict(losses)) == 6


def test_warns_when_no_task_mixes_gains_and_losses():
    table = generate_gambles(100, low=0)
    table["x"] *= np.where(table.task % 2, 1, -1)
    data = bg.ProspectTheory().simulate(read_lotteries(table), TRUTH, seed=1)
    with pytest.warns(bg.FitWarning, match="No task has both a gain and a loss"):
        bg.ProspectTheory().fit(data, method="map")


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"weighting": "prelek"}, "Did you mean 'prelec'"),
        ({"alpha": -1}, "alpha must be a number above 0"),
        ({"beta": "gamma"}, "beta must be a number"),
        ({"elevation": None}, "Only weighting"),
        ({"weighting": "linear", "gamma": 0.5}, "has no gamma"),
    ],
)
def test_invalid_argument_raises_model_error(settings, message):
    with pytest.raises(bg.ModelError, match=message):
        bg.ProspectTheory(**settings)


def test_wrong_data_or_fit_type_is_rejected(choices):
    with pytest.raises(bg.ChoiceDataError, match="needs LotteryData"):
        bg.ProspectTheory().fit(bg.datasets.pc(), method="map")
    with pytest.raises(bg.ModelError, match="needs a fit of ProspectTheory"):
        bg.value_curve(bg.Logit("cpu").fit(bg.datasets.pc(), method="map"))
    with pytest.raises(bg.ModelError, match="no value for loss_aversion"):
        bg.ExpectedUtility(alpha=1, loss_aversion=None).evaluate(choices)


def test_curves_and_certainty_equivalents_match_the_estimates(fit):
    estimates, unit = fit.summary()["estimate"], fit.model.unit
    values = bg.value_curve(fit, [-2 * unit, 0, unit])
    np.testing.assert_allclose(
        values["estimate"], [-estimates.loss_aversion * 2**estimates.alpha, 0, 1]
    )
    weights = bg.weighting_curve(fit, [0, 0.1, 1])
    expected = [
        compute_weight(p, estimates[name], "tk") for name in ("gamma", "delta") for p in (0, 0.1, 1)
    ]
    np.testing.assert_allclose(weights["estimate"], expected)
    assert weights["lower"][1] < weights["estimate"][1] < weights["upper"][1]

    offer = {"option": ["sure", "bet", "bet"], "x": [-30, 100, 0], "p": [1, 0.1, 0.9]}
    sure = bg.certainty_equivalents(fit, offer)
    np.testing.assert_allclose(sure["estimate"], [-30, 100 * expected[1] ** (1 / estimates.alpha)])
    np.testing.assert_allclose(sure["expected_value"], [-30, 10])


def test_plots_draw_curves_with_intervals(fit):
    value, weighting = bg.plot_value_curve(fit), bg.plot_weighting_curve(fit)
    assert (len(value.collections), len(weighting.collections)) == (1, 2)
    np.testing.assert_allclose(value.lines[2].get_ydata(), bg.value_curve(fit)["estimate"])
    matplotlib.pyplot.close("all")


def test_save_load_preserves_predictions_and_drops_unused_columns(tmp_path):
    table = generate_gambles(80, person_count=8).assign(r=5, email="x@example.org")
    data = read_lotteries(table, person="person", reference="r", outside="neither")
    data = bg.ProspectTheory().simulate(data, TRUTH, outside=0, seed=1)
    model = bg.ProspectTheory(tastes=bg.RandomTastes("alpha"))
    fit = model.fit(data, method="map", seed=1, draws=50)
    fit.save(tmp_path / "fit.nc")
    loaded = bg.load(tmp_path / "fit.nc")
    assert "email" not in loaded.data.frame
    pd.testing.assert_frame_equal(loaded.predict(table), fit.predict())


def test_compare_prefers_prospect_theory_under_probability_weighting(choices, fit):
    baseline = bg.ExpectedUtility().fit(choices, method="map")
    assert list(baseline.summary().index) == ["alpha", "sensitivity"]
    table = bg.compare({"prospect": fit, "utility": baseline})
    assert table["standing"].to_dict() == {"prospect": "best", "utility": "worse"}
    assert bg.ppc(fit, draws=200).passed


def test_rieskamp_individual_maximum_likelihood_matches_published_fit(rieskamp):
    model, names = bg.ProspectTheory(unit=1), list(TRUTH)
    bounds = [(1e-4, 1), (1e-4, 10), (1e-4, 1), (1e-4, 1), (1e-4, 10)]
    best = []
    for person in range(30):
        data = rieskamp.subset(rieskamp.person_of_task == person)
        predictor = model.build_predictor(model.build_training_design(data).encoder_state, data)

        def compute_deviance(log_parameters, predictor=predictor):
            draw = dict(zip(names, np.exp(log_parameters), strict=True))
            return (
                -2
                * predictor.compute_log_likelihood(draw)
                @ predictor.get_observations().multiplicities
            )

        # Near-random choosers have several local optima.
        starts = np.log(
            [[0.8, 1.2, 0.7, 0.7, 0.2], [0.9, 0.7, 0.8, 0.8, 0.02], [0.1, 1, 0.3, 0.3, 2]]
        )
        fits = [minimize(compute_deviance, start, bounds=np.log(bounds)) for start in starts]
        best.append(min(fits, key=lambda fit: fit.fun))
    total, means = sum(x.fun for x in best), np.exp([x.x for x in best]).mean(axis=0)
    # Farrell and Lewandowsky (2018), chapter 10.
    assert total == pytest.approx(5378.41, abs=0.01)
    np.testing.assert_allclose(means[:3], [0.81, 1.10, 0.68], atol=0.01)
    # One person's loss aversion is 0, so their delta is unidentified within its bounds.
    assert means[3] == pytest.approx(0.72, abs=1 / 30)


@pytest.mark.parametrize(
    ("model", "target_accept", "expected"),
    [
        (bg.ProspectTheory(tastes=bg.RandomTastes()), None, 0.95),
        (bg.ExpectedUtility(tastes=bg.RandomTastes()), 0.7, 0.7),
        (bg.MixedLogit("x_1"), None, 0.8),
    ],
)
def test_random_risk_parameters_raise_default_target_accept(
    model, target_accept, expected, monkeypatch
):
    def interrupt_sampling(settings, rng):
        raise InterruptedError(settings.target_accept)

    monkeypatch.setattr(nuts, "build_sampler", lambda posterior, backend: interrupt_sampling)
    monkeypatch.setattr(taste_posterior, "_MANY_TASTES", 1)
    tasks = read_lotteries(generate_gambles(120, person_count=6), person="person")
    data = bg.ProspectTheory().simulate(tasks, TRUTH, seed=1)
    with pytest.raises(InterruptedError) as raised:
        model.fit(data, target_accept=target_accept)
    assert raised.value.args == (expected,)
