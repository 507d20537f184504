"""Post-estimation functions work with a fit of any choice model."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import bayes_gpua as bg
from tests.postestimation.storage_plans import (
    FORMULA,
    PLANS,
    get_fit,
    predict_shares,
    replace_attributes,
)

MODELS = {
    "multi-scale": lambda: bg.MultiScaleGPUA(FORMULA, tastes=None),
    "context logit": lambda: bg.ContextLogit(FORMULA),
    "regret": lambda: bg.RandomRegret(FORMULA),
    "classes": lambda: bg.Logit(FORMULA, tastes=bg.LatentClasses(2)),
}


@pytest.mark.filterwarnings("ignore::bayes_gpua.FitWarning")
@pytest.mark.parametrize("name", MODELS)
def test_results_match_fit_predict_for_any_model(name):
    fit = MODELS[name]().fit(get_fit("mixed none").data, method="map", draws=20, seed=1)
    current = predict_shares(fit, PLANS)
    table = bg.what_if(fit, PLANS, drop="max").table
    assert_allclose(table["before"], current[table.index])
    best = bg.best_line_up(fit, PLANS, k=3, margin=1, extrapolate=True)
    assert best.revenue.estimate == pytest.approx(1 - current["none"])
    worth = bg.willingness_to_pay(fit, PLANS, target="pro", change={"storage": 600})
    restored = replace_attributes(
        PLANS, "pro", storage=600, price=15 + worth.table["estimate"].item()
    )
    assert predict_shares(fit, restored)["pro"] == pytest.approx(current["pro"], rel=1e-3)
    assert bg.importances(fit, PLANS).table["estimate"].sum() == pytest.approx(1)


def test_model_without_attributes_accepts_option_labels():
    fit = bg.CDM().fit(bg.datasets.pc(), method="map", draws=20, seed=1)
    table = bg.what_if(fit, ["A", "B", "C"], add="D", drop="A").table
    assert_allclose(table["after"][1:], fit.predict()["probability"][3:6])
    answer = bg.revenue(fit, list("ABC"), margin=2, outside_share=0.75)
    assert answer.table["estimate"].item() == pytest.approx(0.5)


@pytest.mark.filterwarnings("ignore::bayes_gpua.FitWarning")
def test_what_if_changes_lottery_outcomes():
    rng = np.random.default_rng(0)
    frame = pd.DataFrame({"prize": rng.uniform(5, 50, 400), "odds": rng.uniform(0.1, 0.9, 400)})
    frame = frame.assign(task=np.arange(400) // 2, option=["a", "b"] * 200)
    felt = frame["prize"] * frame["odds"] + rng.gumbel(scale=10, size=400)
    frame["chosen"] = felt == felt.groupby(frame["task"]).transform("max")
    roles = {"task": "task", "option": "option", "choice": "chosen"}
    data = bg.LotteryData.from_long(
        frame, outcome="prize", probability="odds", otherwise=0, **roles
    )
    fit = bg.ExpectedUtility().fit(data, method="map", draws=20, seed=1)
    table = bg.what_if(fit, frame[:2], change={"b": {"prize_1": 40}}).table
    after = frame[:2].assign(prize=[frame["prize"][0], 40])
    assert_allclose(table["after"], fit.predict(after)["probability"])


def test_decoys_and_price_curves_require_one_group():
    fit, home = get_fit("gpua groups"), PLANS.assign(shop="home")
    best = bg.best_decoy(fit, home[:2], target="pro")
    after = pd.concat([home[:2], home[1:2].assign(plan="decoy", **best.attributes)])
    assert best.table.loc["target_share", "estimate"] == pytest.approx(
        predict_shares(fit, after)["pro"]
    )
    with pytest.raises(bg.ModelError, match="one group"):
        bg.price_curve(fit, target="slot0")


@pytest.mark.slow
def test_nuts_estimates_are_posterior_means():
    fit = bg.Logit(FORMULA).fit(get_fit("logit none").data, seed=1, progress=False, cores=1)
    table = bg.what_if(fit, PLANS, drop="max").table
    assert_allclose(table["before"], predict_shares(fit, PLANS)[table.index])
    worth, w = bg.willingness_to_pay(fit, PLANS, target="pro"), [x["w"] for x in fit.draws()]
    assert_allclose(worth.draws, [-x[1:] / x[0] for x in w], rtol=1e-7)
    assert_allclose(worth.table["estimate"], -np.mean(w, axis=0)[1:] / np.mean(w, axis=0)[0])
