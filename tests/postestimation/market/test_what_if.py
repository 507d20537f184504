from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import bayes_gpua as bg
from tests.postestimation.storage_plans import (
    PLANS,
    generate_tasks,
    get_fit,
    predict_share_draws,
    predict_shares,
    replace_attributes,
)

NEW = {"plan": "plus", "price": 17.0, "storage": 450.0, "support": "mail"}


@pytest.mark.parametrize("kind", ["logit", "gpua none", "mixed none", "log price"])
def test_shares_match_predictions_for_both_choice_sets(kind):
    fit = get_fit(kind)
    answer = bg.what_if(fit, PLANS, add=[NEW], drop="basic", change={"max": {"price": 19}})
    after = replace_attributes(pd.concat([PLANS[1:], pd.DataFrame([NEW])]), "max", price=19)
    table = answer.table
    for name, choice_set in (("before", PLANS), ("after", after)):
        assert_allclose(
            table[name], predict_shares(fit, choice_set).reindex(table.index, fill_value=0)
        )
    change = predict_share_draws(fit, after)["pro"] - predict_share_draws(fit, PLANS)["pro"]
    assert_allclose(
        table.loc["pro", ["change_lower", "change_upper"]], change.quantile([0.025, 0.975])
    )
    assert table["flow"].clip(lower=0).sum() == pytest.approx(1)
    assert list(table.index[:4]) == ["basic", "pro", "max", "plus"]


@pytest.mark.parametrize("kind", ["logit none", "traits"])
def test_missed_is_zero_for_logit(kind):
    answer = bg.what_if(get_fit(kind), PLANS, add=[NEW])
    assert (answer.table[["missed", "missed_lower", "missed_upper"]] == 0).all(axis=None)
    assert answer.moved.estimate == pytest.approx(answer.table.loc["plus", "after"])


def test_no_change_gives_the_base_case_and_predict_takes_the_same_options():
    fit, options = get_fit("mixed none"), PLANS.set_index("plan").to_dict("index")
    answer, expected = bg.what_if(fit, options), predict_shares(fit, PLANS)
    assert_allclose(answer.table["before"], expected[answer.table.index])
    assert_allclose(predict_shares(fit, options), expected)
    assert "base case" in repr(answer) and (answer.table["change"] == 0).all()


def test_missed_equals_departure_from_proportional_substitution():
    answer = bg.what_if(get_fit("gpua"), PLANS, drop="max")
    before, after = (
        predict_shares(get_fit("gpua"), PLANS),
        predict_shares(get_fit("gpua"), PLANS[:2]),
    )
    missed = after["pro"] - before["pro"] / (1 - before["max"])
    assert answer.table.loc["pro", "missed"] == pytest.approx(missed)
    assert answer.missed.estimate == pytest.approx(abs(missed))
    # The difference is under two points, which only the kernel's own form can establish.
    kernel_only = replace(get_fit("gpua").model, transfer=False)
    fit = kernel_only.fit(get_fit("gpua").data, method="map", draws=100, seed=1)
    bounds = bg.what_if(fit, PLANS, drop="max").table.loc["pro", ["missed_lower", "missed_upper"]]
    assert bounds.prod() > 0


def test_traits_are_averaged_over_training_or_given_persons():
    fit, after = get_fit("traits"), replace_attributes(PLANS, "pro", price=12)
    by_income = np.array([predict_shares(fit, after.assign(income=x))["pro"] for x in (1, 2, 3)])

    def simulate_share(options=PLANS, **settings):
        answer = bg.what_if(fit, options, change={"pro": {"price": 12}}, **settings)
        return answer.table.loc["pro", "after"]

    assert simulate_share() == pytest.approx(by_income.mean())
    assert simulate_share(people={"income": 3}) == pytest.approx(by_income[2])
    assert simulate_share(PLANS.assign(income=1)) == pytest.approx(by_income[0])
    weighted = pd.DataFrame({"income": [1, 3], "weight": [3, 1]})
    assert simulate_share(people=weighted) == pytest.approx(by_income @ [0.75, 0, 0.25])


def test_options_default_to_training_tasks():
    fit = get_fit("logit none")
    answer = bg.what_if(fit, change={"slot2": {"price": lambda price: price - 0.5}})
    frame = fit.data.to_frame()
    frame.loc[frame["plan"] == "slot2", "price"] -= 0.5
    assert_allclose(answer.table["after"], predict_shares(fit, frame)[answer.table.index])
    assert not answer.unfamiliar


def test_options_can_be_a_dict_or_labels_from_training():
    with pytest.warns(bg.FitWarning):
        fit = bg.Logit("cpu + memory").fit(bg.datasets.pc(), method="map", draws=50, seed=1)
    by_label = {"C": {"cpu": 350, "memory": 128}, "B": {"cpu": 300, "memory": 160}}
    one = bg.what_if(fit, by_label, add={"D": {"cpu": 400, "memory": 96}})
    pd.testing.assert_frame_equal(one.table, bg.what_if(fit, ["C", "B"], add="D").table)
    # A task is weighted by its choice count: 356 of the 1,088 were shown A.
    share = fit.predict()["probability"][0] * 356 / 1088
    assert bg.what_if(fit, drop="A").table.loc["A", "before"] == pytest.approx(share)


def test_new_option_can_reuse_alternative_specific_constant():
    data = get_fit("logit").data
    fit = bg.Logit("price + C(plan)").fit(data, method="map", draws=20, seed=1)
    options = {"slot0": {"price": 10}, "slot1": {"price": 12}}
    table = bg.what_if(fit, options, add={"twin": {"price": 12, "plan": "slot1"}}).table
    assert table.loc["twin", "after"] == pytest.approx(table.loc["slot1", "after"])
    with pytest.raises(bg.FormulaError, match="no coefficient"):
        bg.what_if(fit, options, add={"twin": {"price": 12}})


def test_phantom_has_zero_share_and_retains_context():
    fit = get_fit("gpua")
    answer = bg.what_if(fit, PLANS, change={"max": {"phantom": True}})
    before = predict_shares(fit, PLANS)
    assert answer.table.loc["max", "after"] == 0
    assert answer.table.loc["pro", "after"] == pytest.approx(before["pro"] / (1 - before["max"]))
    assert "phantom" in answer.unfamiliar[0]


def test_what_if_uses_and_requires_group_column():
    fit = get_fit("groups")
    for shop in ("home", "office"):
        table = bg.what_if(fit, PLANS.assign(shop=shop), add=[NEW]).table
        after = pd.concat([PLANS, pd.DataFrame([NEW])]).assign(shop=shop)
        assert_allclose(table["after"], predict_shares(fit, after)[table.index])
    with pytest.raises(bg.ModelError, match="'shop' column"):
        bg.what_if(fit, PLANS, drop="max")


def test_large_market_is_subsampled_with_note():
    fit, many = get_fit("mixed none"), generate_tasks(3000, outside="none")
    answer = bg.what_if(fit, many, drop="slot0")
    predictor = fit.choice_predictor(many, new_people=True)
    truth = fit.average(predictor.compute_probabilities)[many.is_outside].mean()
    assert answer.table.loc["none", "before"] == pytest.approx(truth, abs=0.015)
    assert "of the 3,000" in answer.notes[0]


def test_save_load_preserves_what_if_table(tmp_path):
    get_fit("traits").save(tmp_path / "fit.nc")
    fits = get_fit("traits"), bg.load(tmp_path / "fit.nc")
    pd.testing.assert_frame_equal(*(bg.what_if(fit, PLANS, drop="max").table for fit in fits))


def test_display_escapes_html_and_control_characters():
    options = PLANS.assign(plan=["<b>x</b>", "\x1b[31mred", "max"])
    answer = bg.what_if(get_fit("logit"), options, drop=["<b>x</b>", "\x1b[31mred"])
    assert "<b>" not in answer._repr_html_()
    assert "\x1b" not in repr(answer)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"drop": "maxx"}, "Did you mean 'max'"),
        ({"drop": ["basic", "pro", "max"]}, "nothing to choose"),
        ({"change": {"price": 12}}, "maps options to new attributes"),
        ({"change": {"pro": {"prize": 12}}}, "Did you mean 'price'"),
        ({"change": {"pro": {"price": "12"}}}, "one number for price"),
        ({"change": {"pro": {"income": 2}}}, "people="),
        ({"change": {"pro": {"price": 12}}, "drop": "pro"}, "Do only one"),
        ({"add": {"plus": {"price": 12}}}, "no storage, support"),
        ({"add": [NEW | {"plan": "pro"}]}, "on offer already"),
        ({"drop": "max", "people": {"age": 3}}, "no column 'income'"),
    ],
)
def test_invalid_arguments_raise_informative_errors(settings, message):
    with pytest.raises(bg.BayesGpuaError, match=message):
        bg.what_if(get_fit("traits"), PLANS, **settings)
