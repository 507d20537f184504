from itertools import product

import numpy as np
import pandas as pd
import pytest

import bayes_gpua as bg
from bayes_gpua.postestimation.simulator.extrapolation import detect_extrapolation
from bayes_gpua.postestimation.simulator.training_summary import TrainingSummary
from tests.postestimation.storage_plans import PLANS, generate_tasks, get_fit, predict_shares


def get_reasons(fit, table):
    return " ".join(
        detect_extrapolation(
            TrainingSummary.from_fit(fit), fit.read(table, choices=False), np.ones(1)
        ).get_reasons()
    )


def flag_tasks(fit, data):
    return detect_extrapolation(TrainingSummary.from_fit(fit), data, np.ones(1)).is_extrapolated


@pytest.fixture(scope="module")
def pc_fit():
    with pytest.warns(bg.FitWarning):
        return bg.GPUA("cpu + memory").fit(bg.datasets.pc(), method="map", draws=20, seed=1)


@pytest.mark.parametrize("kind", ["logit none", "groups", "traits"])
def test_training_and_held_out_tasks_are_rarely_flagged(kind):
    fit = get_fit(kind)
    assert not flag_tasks(fit, fit.data).any()
    half = fit.model.fit(fit.data.subset(np.arange(450)), method="map", draws=4)
    assert flag_tasks(half, fit.data.subset(np.arange(450, 900))).mean() < 0.05


@pytest.mark.parametrize(
    ("cpu", "memory_offset", "expected_text"),
    [
        ([275, 325, 375], 0, ""),
        ([400, 450, 500], 0, "cpu is outside its training range of 250 to 450"),
        ([300, 350, 400], [0, 0, -10], "combines attributes"),
        ([300, 350, 355], 0, "distance"),
        ([250, 300, 450], 0, "distance"),
        ([300, 350], 0, "a set of 2, where training had sets of 3"),
    ],
)
def test_each_extrapolation_reason_is_reported(pc_fit, cpu, memory_offset, expected_text):
    table = pd.DataFrame({"cpu": cpu, "memory": 352 - 0.64 * np.array(cpu) + memory_offset})
    assert (
        expected_text in get_reasons(pc_fit, table)
        if expected_text
        else not get_reasons(pc_fit, table)
    )


def test_interpolated_levels_pass_and_prohibited_pairs_are_flagged():
    cells = pd.DataFrame(product("abc", [10, 20, 30], [1, 2]), columns=["brand", "price", "size"])
    cells = cells[(cells["brand"] != "a") | (cells["price"] != 20)]
    frame = cells.sample(900, replace=True, random_state=0)
    frame = frame.assign(task=np.arange(900) // 3, option=np.arange(900) % 3)
    model = bg.Logit("brand + price + size")
    data = model.simulate(bg.ChoiceData.from_long(frame, task="task", option="option"), w=0, seed=1)
    fit = bg.Logit(model.formula, features=bg.Smooth()).fit(data, method="map", draws=4)
    table = pd.DataFrame({"brand": list("abc"), "price": [10, 15, 26], "size": [1, 1.5, 2]})
    assert not get_reasons(fit, table)
    assert "combines" in get_reasons(fit, table.assign(price=20, size=1))
    additive_fit = model.fit(data, method="map", draws=4)
    assert not get_reasons(additive_fit, table.assign(price=20, size=1))
    assert "training range" in get_reasons(additive_fit, table.assign(price=[10, 20, 40]))


def test_additive_logit_predicts_new_combinations_of_camera_levels(data_dir):
    frame = pd.read_csv(data_dir / "conjoint" / "camera.csv.gz")
    roles = {"person": "person", "task": "task", "option": "option", "choice": "chosen"}
    data = bg.ChoiceData.from_long(frame, outside="none", **roles)
    is_holdout = data.frame["task"].to_numpy()[data.starts[:-1]] > 14
    model = bg.Logit("sony + nikon + panasonic + pixels + zoom + video + swivel + wifi + price")
    fit = model.fit(data.subset(~is_holdout), method="map", draws=50, seed=1)
    assert not flag_tasks(fit, data.subset(is_holdout)).any()
    options = frame.query("person == 1 and task == 16").drop(columns=["person", "chosen"])
    assert bg.price_curve(fit, options, target=options["option"].iloc[0]).best_price is not None
    assert not bg.best_line_up(fit, options, k=2, margin="price").unfamiliar


def test_market_is_flagged_only_above_weight_tolerance():
    frame = generate_tasks(200).to_frame()
    for outlier_count, expected in ((4, False), (40, True)):
        with_outliers = frame.assign(price=frame["price"].mask(frame["task"] < outlier_count, 90))
        answer = bg.what_if(get_fit("logit"), with_outliers, change={"slot0": {"support": "mail"}})
        assert bool(answer.unfamiliar) == expected


def test_context_effect_reports_extrapolation(pc_fit):
    effect = bg.context_effect(pc_fit, target="C", competitor="B", added="D")
    assert effect.unfamiliar == ("a set of 2, where training had sets of 3",)
    assert "Unlike the training data" in repr(effect)
    arguments = {"target": "pro", "competitor": "basic", "added": "max"}
    assert bg.context_effect(get_fit("gpua"), PLANS, **arguments).unfamiliar == ()


def test_context_effect_averages_over_person_traits():
    fit, arguments = get_fit("traits"), {"target": "pro", "competitor": "basic", "added": "max"}
    effect = bg.context_effect(fit, PLANS, **arguments)
    after = predict_shares(fit, pd.concat([PLANS.assign(task=x, income=x) for x in (1, 2, 3)]))
    assert effect.after.estimate == pytest.approx(after["pro"] / (after["pro"] + after["basic"]))
    assert effect.estimate == 0 != effect.total.estimate
