"""`similarity=`, and a length scale for each attribute."""

import numpy as np
import pytest

import bayes_gpua as bg
from bayes_gpua.models.features.fourier import _compute_frequency_weights
from tests.models.choice_helpers import (
    FAST_FIT_OPTIONS,
    FORMULA,
    compute_task_probabilities,
    draw_counts,
    draw_logit_counts,
    generate_scenarios,
    get_first_draw,
    read_counts,
    standardize_attributes,
)
from tests.reference_gpua import compute_hat_matrix


def draw_gpua_counts(frame, scale_factors):
    def compute_utility(z):
        return compute_hat_matrix(z * scale_factors, 0.3, 1) @ (10 + z @ [-0.8, 0.6])

    return draw_counts(frame, compute_task_probabilities(frame, compute_utility, ["z1", "z2"]))


def test_factor_levels_share_one_length_scale():
    model = bg.GPUA("price + quality + brand", features=bg.Linear(), per_attribute=True, eta=0.3)
    fit = model.fit(
        read_counts(draw_logit_counts(generate_scenarios(0, 80, sizes=(2, 6)))), **FAST_FIT_OPTIONS
    )
    (draw, actual), frame = get_first_draw(fit), fit.data.frame
    columns = ["price", "quality", "x", "y", "z"]
    frame = frame.assign(**{level: 1.0 * (frame["brand"] == level) for level in "xyz"})
    slopes = np.insert(draw["w"], 2, 0) * frame[columns].std(ddof=0).to_numpy()
    scale_factors = np.sqrt(draw["xi_ratio"][[0, 1, 2, 2, 2]])

    def compute_utility(x):
        return compute_hat_matrix(x * scale_factors, 0.3, draw["xi"]) @ (draw["b"] + x @ slopes)

    np.testing.assert_allclose(
        actual,
        compute_task_probabilities(
            standardize_attributes(frame, columns), compute_utility, columns
        ),
    )
    assert np.prod(draw["xi_ratio"]) == pytest.approx(1)


def test_similarity_is_measured_on_the_named_columns_alone():
    model = bg.GPUA("price", similarity="quality", features=bg.Linear(), eta=0.3, xi=2)
    fit = model.fit(
        read_counts(draw_logit_counts(generate_scenarios(1, 80, sizes=(2, 6)))), **FAST_FIT_OPTIONS
    )
    (draw, actual), frame = get_first_draw(fit), fit.data.frame
    slope = draw["w"][0] * frame["price"].std(ddof=0)
    expected = compute_task_probabilities(
        standardize_attributes(frame),
        lambda x: compute_hat_matrix(x[:, 1:], 0.3, 2) @ (draw["b"] + slope * x[:, 0]),
    )
    np.testing.assert_allclose(actual, expected)


def test_gpua_recovers_unequal_length_scales():
    data = read_counts(draw_gpua_counts(generate_scenarios(2, 300, choosers=20), [2, 0.5]))
    fit = bg.GPUA(FORMULA, features=bg.Linear(), per_attribute=True).fit(data, **FAST_FIT_OPTIONS)
    row = fit.summary(0.99).loc["xi_ratio[price]"]
    assert 2 < row["lower"] < 4 < row["upper"] < 8


def test_per_attribute_scales_do_not_overfit_equal_scales():
    noise = {f"n{i}": lambda x, i=i: np.random.default_rng(i).normal(size=len(x)) for i in range(4)}
    formula, columns = " + ".join(["z1", "z2", *noise]), ["z1", "z2", *noise]

    def simulate_choices(seed, task_count):
        frame = generate_scenarios(seed, task_count).assign(**noise)
        probabilities = compute_task_probabilities(
            frame, lambda z: compute_hat_matrix(z, 0.3, 0.3) @ (5 + z[:, 0] - z[:, 1]), columns
        )
        return read_counts(draw_counts(frame, probabilities))

    train, test = simulate_choices(3, 300), simulate_choices(4, 3000)
    for settings in (
        lambda per_attribute: {"features": bg.Linear(), "per_attribute": per_attribute},
        lambda per_attribute: {"features": bg.Fourier(30, per_attribute=per_attribute)},
    ):
        shared, per_attribute = (
            bg.GPUA(formula, eta=0.3, **settings(x)).fit(train, **FAST_FIT_OPTIONS).score(test)
            for x in (False, True)
        )
        assert per_attribute["log_likelihood"] > shared["log_likelihood"] - 0.01


def test_reweighted_frequencies_give_the_rescaled_kernel():
    frequencies, ratios = np.random.default_rng(0).normal(size=(2, 100_000)), np.array([1.6, 0.2])
    variances = _compute_frequency_weights(frequencies**2, {"gamma_ratio": ratios}) ** 2
    for gap in np.array([(1, 0), (0, 1), (0.7, -2)]):
        kernel = np.mean(variances * np.cos(gap @ frequencies))
        assert kernel == pytest.approx(np.exp(-ratios @ gap**2 / 2), abs=0.01)


def test_fourier_identifies_the_nonlinear_attribute():
    def simulate_choices(seed):
        frame = generate_scenarios(seed, 400, choosers=3)
        return read_counts(
            draw_counts(
                frame,
                compute_task_probabilities(frame, lambda z: 1.5 * np.sin(2 * z[:, 0]), ["z1"]),
            )
        )

    shared, per_attribute = (
        bg.Logit(FORMULA, features=bg.Fourier(50, per_attribute=x)).fit(
            simulate_choices(5), **FAST_FIT_OPTIONS
        )
        for x in (False, True)
    )
    ratios = per_attribute.summary()["estimate"]
    assert ratios["gamma_ratio[price]"] > 10 * ratios["gamma_ratio[quality]"]
    scores = [fit.score(simulate_choices(6))["log_likelihood"] for fit in (shared, per_attribute)]
    assert scores[1] > scores[0]
