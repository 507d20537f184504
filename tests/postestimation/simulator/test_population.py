import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy.special import softmax

import bayes_gpua as bg
from tests.postestimation.respondents import PRODUCTS, get_fit, predict_for_persons

SOUTH = list(range(100, 180, 4))


@pytest.mark.parametrize("name", ["mixed traits", "classes"])
@pytest.mark.parametrize(
    ("people", "ids"),
    [
        (103, [103]),
        (["101", 104], [101, 104]),
        (pd.Series(SOUTH), SOUTH),
        (pd.DataFrame({"person": SOUTH}), SOUTH),
        ({"region": "south"}, SOUTH),
        ({"region": ["south"], "income": lambda x: x > 1}, [x for x in SOUTH if (x - 100) % 3]),
        ("region == 'south' and income < 2", SOUTH[::3]),
    ],
)
def test_selected_persons_use_their_own_tastes(name, people, ids):
    answer = bg.what_if(get_fit(name), PRODUCTS, people=people)
    expected = predict_for_persons(get_fit(name), PRODUCTS, ids)
    assert_allclose(answer.table["before"], expected[answer.table.index])
    assert "their own tastes" in answer.notes[0]


def test_segment_has_the_coefficients_of_its_class():
    fit = get_fit("classes")
    mode = next(fit.draws("estimate"))
    for index, (w, outside) in enumerate(zip(mode["w_class"], mode["outside_class"], strict=True)):
        expected = softmax([w @ [0, 0, 2, 15], w @ [1, 0, 3, 20], outside])
        people = {"segment": index + 1}
        assert_allclose(bg.what_if(fit, PRODUCTS, people=people).table["before"], expected)
        worth = bg.willingness_to_pay(fit, PRODUCTS, target="ours", people=people)
        assert worth.table.loc["size", "estimate"] == pytest.approx(-w[2] / w[3])


def test_assign_segments_recovers_the_true_classes():
    table = bg.assign_segments(get_fit("classes"))
    assert list(table) == ["person", "segment", "probability[1]", "probability[2]"]
    assert ((table["segment"] == 2) == table["person"].isin(SOUTH)).mean() > 0.95
    with pytest.raises(bg.ModelError, match="LatentClasses"):
        bg.assign_segments(get_fit("mixed"))


@pytest.mark.parametrize("name", ["classes", "interaction"])
def test_importances_of_persons_are_the_mean_of_their_own(name):
    def compute_importances(people):
        return bg.importances(get_fit(name), PRODUCTS, people=people).table["estimate"].sort_index()

    expected = (compute_importances(100) + compute_importances(101)) / 2
    assert_allclose(compute_importances([100, 101]), expected)


def test_within_person_effect_is_zero_for_members_of_different_classes():
    options = PRODUCTS | {"new": {"brand": "c", "size": 4, "price": 10}}
    labels = {"target": "ours", "competitor": "theirs", "added": "new"}
    effect = bg.context_effect(get_fit("classes"), options, people=[100, 101], **labels)
    assert effect.estimate == 0 and abs(effect.total.estimate) > 0.01


@pytest.mark.parametrize(
    ("people", "message"),
    [
        ([7], "no person 7"),
        ([], "selects no training person"),
        ("income > 9", "selects no training person"),
        ("income", "not a condition"),
        ({"region": "sooth"}, "Did you mean 'south'"),
        ({"price": 10}, "describes the person"),
        ({"segment": 0}, "from 1 to 2"),
        (np.ones(80, bool), "not a mask"),
    ],
)
def test_invalid_people_raise_informative_errors(people, message):
    with pytest.raises(bg.BayesGpuaError, match=message):
        bg.what_if(get_fit("classes"), PRODUCTS, people=people)
