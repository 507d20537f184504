import numpy as np
import pytest

import bayes_gpua as bg
from tests.postestimation.storage_plans import FORMULA, PLANS, get_coefficients, get_fit

pytestmark = pytest.mark.filterwarnings("ignore:.*collinear")
OPTIONS = ["B", "C", "D"]


def fit_speakers(model_class):
    return model_class("power + price").fit(bg.datasets.speakers(), method="map", draws=20, seed=1)


@pytest.mark.parametrize("model_class", [bg.Logit, bg.GPUA])
def test_changing_one_collinear_attribute_raises(model_class):
    fit = fit_speakers(model_class)
    for function, arguments in (
        (bg.price_curve, {"target": "C", "outside_share": 0.5}),
        (bg.elasticities, {}),
        (bg.willingness_to_pay, {}),
        (bg.part_worths, {}),
        (bg.importances, {}),
        (bg.what_if, {"change": {"C": {"price": 170}}}),
    ):
        with pytest.raises(bg.NotIdentifiedError, match="price is not identified"):
            function(fit, OPTIONS, **arguments)
    assert bg.what_if(fit, OPTIONS, change={"C": {"power": 110, "price": 172}}).moved.estimate > 0


def test_additive_model_flags_only_unidentified_directions():
    fit = fit_speakers(bg.Logit)
    assert not bg.what_if(fit, ["A", "E"], add={"new": {"power": 55, "price": 106}}).unfamiliar
    answer = bg.what_if(fit, ["A", "E"], add={"new": {"power": 55, "price": 130}})
    assert "collinear" in answer.unfamiliar[0]


def test_collinearity_of_other_attributes_omits_only_those():
    frame = get_fit("logit").data.to_frame()
    roles = {"task": "task", "option": "plan"}
    data = bg.ChoiceData.from_long(frame.assign(backup=2 * frame["storage"]), **roles)
    data = data.with_counts(get_fit("logit").data.counts)
    fit = bg.Logit(f"{FORMULA} + backup").fit(data, method="map", draws=20, seed=1)
    options, w = PLANS.assign(backup=2 * PLANS["storage"]), get_coefficients(fit)
    assert (np.diag(bg.elasticities(fit, options).matrix) < 0).all()
    answer = bg.willingness_to_pay(fit, options)
    assert list(answer.table.index) == ["support[mail]", "support[phone]"]
    assert "storage, backup is not identified" in answer.notes[0]
    assert list(bg.part_worths(fit, options).table.index.unique(0)) == ["price", "support"]
    with pytest.raises(bg.NotIdentifiedError, match="storage"):
        bg.willingness_to_pay(fit, options, attributes=["support", "storage"])
    change = {"storage": 600, "backup": 1200}
    actual = bg.willingness_to_pay(fit, options, target="pro", change=change).table["estimate"]
    assert actual.item() == pytest.approx(-(100 * w["storage"] + 200 * w["backup"]) / w["price"])
