"""Each baseline matches its published formula, and recovers parameters simulated from it."""

import numpy as np
import pandas as pd
import pytest

import bayes_gpua as bg
from tests.models.choice_helpers import (
    FAST_FIT_OPTIONS,
    FORMULA,
    compute_task_probabilities,
    covers_true_values,
    draw_counts,
    draw_logit_counts,
    generate_scenarios,
    get_first_draw,
    read_counts,
)


def compute_context_logit_utility(x, w, shifts, center):
    x = x - center
    return x @ (w + shifts @ x.mean(axis=0))


def compute_regret_utility(worths):
    others = [np.delete(worths, i, axis=0) for i in range(len(worths))]
    return [
        -np.log1p(np.exp(rest - individual)).sum()
        for individual, rest in zip(worths, others, strict=True)
    ]


def compute_concavity_utility(worths, powers):
    return ((worths - worths.min(axis=0)) ** powers).sum(axis=1)


def compute_cdm_utility(items, get_pull):
    return [sum(get_pull(i, j) for j in items if j != i) for i in items]


@pytest.fixture(scope="module")
def ragged_data():
    return read_counts(draw_logit_counts(generate_scenarios(0, 150, sizes=(2, 6))))


def test_context_logit_matches_reference_formula(ragged_data):
    draw, actual = get_first_draw(bg.ContextLogit(FORMULA).fit(ragged_data, **FAST_FIT_OPTIONS))
    center = ragged_data.frame[["price", "quality"]].mean().to_numpy()
    shifts = draw["A"].reshape(2, 2)
    reference = compute_task_probabilities(
        ragged_data.frame, lambda x: compute_context_logit_utility(x, draw["w"], shifts, center)
    )
    np.testing.assert_allclose(actual, reference, rtol=1e-9)


@pytest.mark.parametrize("model", [bg.RandomRegret, bg.ContextualConcavity])
def test_part_worth_models_match_reference_formulas_with_factor(model, ragged_data):
    draw, actual = get_first_draw(
        model("price + quality + brand").fit(ragged_data, **FAST_FIT_OPTIONS)
    )
    price, quality, y, z = draw["w"]
    frame = ragged_data.frame
    worths = frame.assign(
        price=price * frame["price"],
        quality=quality * frame["quality"],
        brand=frame["brand"].map({"x": 0, "y": y, "z": z}),
    )
    reference = (
        compute_regret_utility
        if model is bg.RandomRegret
        else lambda p: compute_concavity_utility(p, draw["concavity"])
    )
    expected = compute_task_probabilities(worths, reference, ["price", "quality", "brand"])
    np.testing.assert_allclose(actual, expected, rtol=1e-7)


@pytest.mark.filterwarnings("ignore::bayes_gpua.FitWarning")
def test_regret_uses_group_and_person_coefficients():
    frame = draw_logit_counts(generate_scenarios(1, 120))
    frame = frame.assign(shop=frame["task"] % 2, person=frame["task"] // 6)
    model = bg.RandomRegret(FORMULA, tastes=bg.RandomTastes())
    fit = model.fit(read_counts(frame, group="shop", person="person"), **FAST_FIT_OPTIONS)
    (draw, actual), frame = get_first_draw(fit), fit.data.frame
    x = frame[["price", "quality"]] / frame.groupby("shop")[["price", "quality"]].transform(
        "std", 0
    )
    w = draw["w"] + draw["w_group"].reshape(2, 2)[frame["shop"]]
    w = w + draw["w_sd"] * draw["taste"][frame["person"]]
    np.testing.assert_allclose(
        actual, compute_task_probabilities(frame.assign(**x * w), compute_regret_utility), rtol=1e-6
    )


@pytest.mark.parametrize("rank", [None, 2])
def test_cdm_matches_reference_formula(rank, ragged_data):
    fit = bg.CDM(rank=rank).fit(ragged_data, **FAST_FIT_OPTIONS)
    draw, actual = get_first_draw(fit)
    named = {
        name: pd.Series(draw[name], fit.found.coords[f"{name}_dim"])
        for name in (["pull"] if rank is None else ["target", "context"])
    }

    def get_pull(i, j):
        if rank is None:
            return named["pull"][f"{i} | {j}"]
        return sum(named["target"][f"{i}, {k}"] * named["context"][f"{j}, {k}"] for k in (1, 2))

    reference = compute_task_probabilities(
        ragged_data.frame, lambda items: compute_cdm_utility(items[:, 0], get_pull), ["option"]
    )
    np.testing.assert_allclose(actual, reference, rtol=1e-9)


W, SHIFTS, CENTER = np.array([-0.05, 0.8]), np.array([[0, 0.02], [-0.01, 0.3]]), np.array([100, 3])
SLOPES = {"w[price]": -0.05, "w[quality]": 0.8}


@pytest.mark.parametrize("c", [None, 0])
@pytest.mark.parametrize(
    ("model", "utility", "context_parameters"),
    [
        (
            bg.ContextLogit,
            lambda x: compute_context_logit_utility(x, W, SHIFTS, CENTER),
            {"A[price | quality]": 0.02, "A[quality | price]": -0.01, "A[quality | quality]": 0.3},
        ),
        (bg.RandomRegret, lambda x: compute_regret_utility(x * W), {}),
        (
            bg.ContextualConcavity,
            lambda x: compute_concavity_utility(x * W, [0.5, 1.3]),
            {"concavity[price]": 0.5, "concavity[quality]": 1.3},
        ),
    ],
)
def test_map_recovers_simulated_parameters(model, utility, context_parameters, c):
    frame = generate_scenarios(2, 400, sizes=(2, 6), choosers=20)
    frame[["price", "quality"]] += CENTER - frame[["price", "quality"]].mean()
    fit = model(FORMULA, c=c).fit(
        read_counts(draw_counts(frame, compute_task_probabilities(frame, utility))),
        **FAST_FIT_OPTIONS,
    )
    true_values = SLOPES | context_parameters
    assert covers_true_values(fit, true_values)
    assert (fit.summary()["sd"][list(true_values)] < 0.3 * np.abs(list(true_values.values()))).all()


@pytest.mark.parametrize("rank", [None, 1])
def test_cdm_recovers_probabilities_that_violate_iia(rank):
    frame = generate_scenarios(3, 300, sizes=(2, 5), choosers=100)
    target, context = (
        dict(zip("abcdef", x, strict=True)) for x in np.random.default_rng(0).normal(size=(2, 6))
    )
    truth = compute_task_probabilities(
        frame,
        lambda x: compute_cdm_utility(x[:, 0], lambda i, j: target[i] * context[j]),
        ["option"],
    )
    data = read_counts(draw_counts(frame, truth).assign(truth=truth))

    def compute_prediction_error(model):
        return (
            model.fit(data, **FAST_FIT_OPTIONS).predict()["probability"] - data.frame["truth"]
        ).std()

    assert (
        compute_prediction_error(bg.CDM(rank=rank))
        < 0.015
        < 0.04
        < compute_prediction_error(bg.Logit("C(option)"))
    )


@pytest.mark.parametrize(
    "model",
    [bg.ContextLogit(FORMULA), bg.RandomRegret(FORMULA), bg.ContextualConcavity(FORMULA), bg.CDM()],
    ids=repr,
)
def test_outside_option_provides_no_context(model):
    frame = generate_scenarios(4, 150, sizes=(2, 5), choosers=3).replace({"option": {"f": "none"}})
    frame = frame[frame.groupby("task")["option"].transform(lambda x: (x != "none").sum()) > 1]
    fit = model.fit(read_counts(draw_logit_counts(frame), outside="none"), **FAST_FIT_OPTIONS)
    draw, offered = next(fit.draws()), fit.data.frame[~fit.data.is_outside]
    with_none = fit.choice_predictor().compute_probabilities(draw)[~fit.data.is_outside]
    among_buyers = with_none / pd.Series(with_none).groupby(offered["task"].values).transform("sum")
    alone = fit.choice_predictor(read_counts(offered.assign(count=1))).compute_probabilities(draw)
    np.testing.assert_allclose(among_buyers, alone, rtol=1e-7)


def test_unsupported_settings_and_data_are_rejected(ragged_data):
    with pytest.raises(bg.ModelError, match="attribute by attribute"):
        bg.RandomRegret(FORMULA, features=bg.Fourier())
    with pytest.raises(bg.ModelError, match="rank"):
        bg.CDM(rank=0)
    with pytest.raises(bg.ChoiceDataError, match="training had no new"):
        bg.CDM().fit(ragged_data, **FAST_FIT_OPTIONS).predict(
            pd.DataFrame({"option": ["a", "new"]})
        )
    many = generate_scenarios(0, 300).assign(option=np.arange(900) % 600)
    with pytest.raises(bg.ModelError, match="600 options at rank 2"):
        bg.CDM().fit(read_counts(many), **FAST_FIT_OPTIONS)
    with pytest.raises(bg.ModelError, match="at most 40 columns"):
        bg.ContextLogit("C(kind)").fit(
            read_counts(many.assign(kind=np.arange(900) % 50)), **FAST_FIT_OPTIONS
        )
