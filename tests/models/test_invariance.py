"""Invariance of fitted probabilities to labels, units, row order and weights."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from scipy.special import softmax

import bayes_gpua as bg
from tests import reference_gpua

FORMULA = "price + quality + brand"
MODELS = {
    "default": bg.GPUA(FORMULA),
    "paper": bg.GPUA(FORMULA, features=bg.Linear(), eta=0.1, xi=0.5, c=1),
    "logit": bg.Logit(FORMULA),
}


def shuffle_rows(frame, rng):
    return frame.sample(frac=1, random_state=rng)


def relabel_options(frame, rng):
    options = dict(zip("abcdefgh", rng.permutation(8), strict=True))
    return frame.assign(task=frame["task"].str[::-1], option=frame["option"].map(options))


def change_reference_level(frame, rng):
    return frame.assign(brand=frame["brand"].map({"x": "zz", "y": "y", "z": "a"}))


def change_units(frame, rng):
    return frame.assign(price=frame["price"] * 1e6 + 5e7, quality=frame["quality"] * -1e-3)


def expand_counts(frame, rng):
    tasks = []
    for task, rows in frame.groupby("task"):
        for number, chosen in enumerate(rows.index.repeat(rows["count"])):
            tasks.append(rows.assign(task=f"{task}/{number}", count=1 * (rows.index == chosen)))
    return pd.concat(tasks)


def fit_probabilities(model, frame):
    """Return the fitted probabilities, indexed by the original table's rows."""
    data = bg.ChoiceData.from_long(frame.reset_index(), task="task", option="option", count="count")
    predicted = model.fit(data, method="map", seed=0, draws=10).predict()["probability"]
    return predicted.groupby(data.frame["index"]).mean()


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize(
    "change", [shuffle_rows, relabel_options, change_reference_level, change_units, expand_counts]
)
@settings(max_examples=2, phases=[Phase.generate])
@given(seed=st.integers(0, 1000))
def test_probabilities_are_invariant_to_data_representation(name, change, seed):
    frame = reference_gpua.build_ragged_frame(seed, task_count=60)
    changed = change(frame, np.random.default_rng(seed))
    np.testing.assert_allclose(
        fit_probabilities(MODELS[name], changed), fit_probabilities(MODELS[name], frame), atol=2e-5
    )


def test_renaming_levels_changes_fourier_fit_within_seed_noise():
    frame = reference_gpua.build_ragged_frame(0, task_count=100)
    model, reseeded = (
        bg.GPUA(FORMULA, features=bg.Fourier(seed=seed), eta=0.1, xi=0.5, c=1) for seed in (0, 1)
    )
    base = fit_probabilities(model, frame)
    noise = (fit_probabilities(reseeded, frame) - base).std()
    assert (
        fit_probabilities(model, change_reference_level(frame, None)) - base
    ).std() < 1.5 * noise


def test_weights_match_repeated_rows_without_adding_precision():
    frame = reference_gpua.build_ragged_frame(3)
    repeat_counts = 1 + 2 * frame["task"].str.endswith(("1", "2", "3"))
    columns = {"task": "task", "option": "option", "count": "count"}
    weighted, heavier, repeated = (
        bg.Logit(FORMULA, c=0).fit(data, method="map", seed=0).summary()
        for data in (
            bg.ChoiceData.from_long(frame.assign(w=repeat_counts), weight="w", **columns),
            bg.ChoiceData.from_long(frame.assign(w=1000 * repeat_counts), weight="w", **columns),
            bg.ChoiceData.from_long(frame.assign(count=frame["count"] * repeat_counts), **columns),
        )
    )
    np.testing.assert_allclose(weighted["estimate"], repeated["estimate"], rtol=1e-6)
    np.testing.assert_allclose(weighted["sd"], heavier["sd"], rtol=1e-6)
    assert (weighted["sd"] > 1.2 * repeated["sd"]).all()


def test_gpua_converges_to_logit_as_eta_vanishes():
    data = bg.ChoiceData.from_long(
        reference_gpua.build_ragged_frame(0), task="task", option="option", count="count"
    )
    w = np.array([-0.04, 0.6])
    logit = data.frame.groupby("task", sort=False)[["price", "quality"]].apply(
        lambda x: softmax(x @ w)
    )
    errors = []
    for eta in (1e-2, 1e-6, 1e-10):
        fit = bg.GPUA("price + quality", features=bg.Linear(), eta=eta, xi=1).fit(
            data, method="map"
        )
        predicted = fit.predictor().compute_probabilities({"b": 5.0, "w": w})
        errors.append(np.abs(predicted - np.concatenate(logit.tolist())).max())
    assert errors[0] > 1e-2 > errors[1] > 1e-6 > errors[2]


@pytest.mark.parametrize(("eta", "xi"), [(1, 1), (0.001, 1), (0.01, 0.1)])
def test_default_prior_on_b_matches_flat_prior(eta, xi):
    default, flat = (
        bg.GPUA("cpu + memory", features=bg.Linear(), eta=eta, xi=xi, c=c)
        .fit(bg.datasets.pc(), method="map")
        .summary()["estimate"]["b"]
        for c in (None, 1e-3)
    )
    assert default == pytest.approx(flat, rel=0.02)


def test_default_prior_bounds_b_where_training_options_are_all_dissimilar():
    """A flat prior gives b = 14,500 here, and so a duplicate 630 units of utility."""
    model = bg.GPUA("cpu + memory", features=bg.Linear(), eta=0.1, xi=10)
    b = model.fit(bg.datasets.pc(), method="map", seed=0).summary().loc["b", "upper"]
    assert b * (2 / 2.1 - 1 / 1.1) < 6
