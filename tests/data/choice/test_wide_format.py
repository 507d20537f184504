import numpy as np
import pandas as pd
import pytest

from bayes_gpua import ChoiceData, ChoiceDataError

MODES = ["bus", "red_bus", "car"]


def make_table(name="cost.{}", affixes=MODES, pick=("car", "bus", "red_bus"), **kwargs):
    costs = {
        name.format(affix): [index + 1, index + 4, index + 7] for index, affix in enumerate(affixes)
    }
    return pd.DataFrame({**costs, "pick": list(pick), "income": [10, 20, 30], **kwargs})


def read_choices(frame, options=MODES, **kwargs):
    return ChoiceData.from_wide(frame, options=options, **{"choice": "pick"} | kwargs)


def get_chosen_labels(data):
    return data.options[data.option_of_row[data.counts > 0]].tolist()


@pytest.mark.parametrize(
    ("name", "affixes", "options", "attribute"),
    [
        ("cost.{}", MODES, MODES, "cost"),
        ("unit cost_{}", MODES, MODES, "unit cost"),
        ("{}_CO", ["BUS", "RED_BUS", "CAR"], MODES, "CO"),
        ("pf{}", [1, 2, 3], [1, 2, 3], "pf"),
        ("x1{}", [1, 2, 3], [1, 2, 3], "x1"),
        ("pf{}", [1, 2, 11], [1, 2, 11], "pf"),
        ("pf{}", [1, 2, 3], dict(enumerate(MODES, 1)), "pf"),
        ("p{}", "ABC", ["a", "b", "c"], "p"),
    ],
)
def test_attributes_are_inferred_from_column_names(name, affixes, options, attribute):
    labels = list(options.values() if isinstance(options, dict) else options)
    data = read_choices(make_table(name, affixes, [labels[2], labels[0], labels[1]]), options)
    assert data.frame[attribute].tolist() == list(range(1, 10))
    assert data.frame["option"].tolist() == labels * 3
    assert data.frame["income"].tolist() == [10] * 3 + [20] * 3 + [30] * 3
    assert data.counts.tolist() == [0, 0, 1, 1, 0, 0, 0, 1, 0]


@pytest.mark.parametrize(
    ("pick", "options"),
    [
        ([3, 1, 2], MODES),
        ([2, 0, 1], MODES),
        (["3", "1", "2"], MODES),
        ([3.0, 1.0, 2.0], MODES),
        (["CAR", "bus ", "Red_Bus"], MODES),
        ([5, 9, 7], {9: "bus", 7: "red_bus", 5: "car"}),
    ],
)
def test_choice_codings_are_equivalent(pick, options):
    assert get_chosen_labels(read_choices(make_table(pick=pick), options)) == [
        "car",
        "bus",
        "red_bus",
    ]


@pytest.mark.parametrize(
    ("pick", "outside"),
    [([3, 4, 1], "none"), (["car", None, "bus"], "none"), ([3, 0, 1], 0), ([3, "no", 1], "no")],
)
def test_outside_option_codings_are_equivalent(pick, outside):
    assert get_chosen_labels(read_choices(make_table(pick=pick), outside=outside)) == [
        "car",
        outside,
        "bus",
    ]


def test_options_may_include_outside_option():
    data = read_choices(
        make_table(pick=[0, 3, 1]), dict(enumerate(["none", *MODES])), outside="none"
    )
    assert get_chosen_labels(data) == ["none", "car", "bus"]
    assert data.frame["cost"][~data.is_outside].tolist() == list(range(1, 10))


@pytest.mark.parametrize(
    ("frame", "kwargs", "message"),
    [
        (make_table(pick=[1, 2, 2]), {}, "could count the options from 0 or from 1"),
        (make_table(pick=[0, 3, 2]), {"outside": "none"}, "could count the options"),
        (make_table(pick=[0, 3, 2]), {}, r"holds 0, which is none .* 1 task \(task = 0\)"),
        (make_table(pick=["car", "bike", "bus"]), {}, r"holds 'bike'.*\(task = 1\)"),
        (make_table(pick=["car", None, "bus"]), {}, r"no chosen option in 1 task \(task = 1\)"),
        (make_table(pick=["car", None, "none"]), {"outside": "none"}, "blank in 1 task"),
        (make_table(), {"choice": "pik"}, "Did you mean 'pick'"),
        (make_table(cost=1), {}, "already has a column"),
        (make_table(cost_car=1), {}, "both give 'cost'"),
        (make_table(av_bus=1, av_car=1), {"available": "av"}, "no 'av' column for 'red_bus'"),
        (make_table(), {"available": "av"}, "matches no set of columns"),
        (make_table(av=[0, 1, 1]), {"available": {"car": "av"}}, "unavailable option is chosen"),
        (make_table(), {"attributes": {"x": {"cars": "income"}}}, "Did you mean 'car'"),
        (make_table(), {"attributes": {"x": ["income"]}}, "each of the 3 options"),
        (make_table(), {"fill": {"costs": 0}}, "Did you mean 'cost'"),
        (make_table(), {"options": ["bus", "bus"]}, "none repeated"),
        (make_table(), {"options": 3}, "must list the options"),
        (
            make_table(),
            {"options": ["train", "plane"], "choice": None},
            "No column name.*attributes=",
        ),
    ],
)
def test_invalid_input_error_names_cause(frame, kwargs, message):
    with pytest.raises(ChoiceDataError, match=message):
        read_choices(frame, **kwargs)


def test_missing_attribute_is_nan_unless_filled():
    frame = make_table(wait_bus=5, wait_red_bus=6, has_car=[1, 0, 1])
    np.testing.assert_equal(read_choices(frame).frame["wait"][:3].to_numpy(), [5, 6, np.nan])
    assert read_choices(frame, fill={"wait": 0}).frame["wait"][:3].tolist() == [5, 6, 0]
    assert read_choices(frame).frame["has_car"].tolist() == [1, 1, 1, 0, 0, 0, 1, 1, 1]


def test_explicit_attribute_and_availability_columns_are_used():
    frame = make_table(fare=[1, 2, 3], fuel=[4, None, 6], licence=[1, 0, 1])
    data = read_choices(
        frame,
        attributes={"paid": {"bus": "fare", "red_bus": "fare", "car": "fuel"}},
        available={"car": "licence"},
        option="mode",
    )
    assert data.sizes.tolist() == [3, 2, 3]
    assert data.frame["paid"].tolist() == [1, 1, 4, 2, 2, 3, 3, 6]
    assert data.roles.option == "mode"


def test_counts_and_flags_may_be_per_option():
    frame = make_table(n_bus=[1, 0, 0], n_red_bus=[0, 1, 0], n_car=[0, 0, 1], times=[2, 3, 4])
    assert get_chosen_labels(read_choices(frame, choice="n")) == MODES
    assert get_chosen_labels(read_choices(frame, choice=None, count="n")) == MODES
    assert read_choices(frame, count="times").counts.tolist() == [0, 0, 2, 3, 0, 0, 0, 4, 0]


def test_heating_log_likelihood_matches_mlogit(data_dir):
    wide = pd.read_csv(data_dir / "heating_wide.csv")
    options = ["gc", "gr", "ec", "er", "hp"]
    data = ChoiceData.from_wide(wide, options=options, choice="depvar", task="idcase")
    utility = (data.frame[["ic", "oc"]].to_numpy() @ [-0.0062319, -0.0045801]).reshape(-1, 5)
    log_likelihood = data.counts @ utility.ravel() - np.log(np.exp(utility).sum(axis=1)).sum()
    assert log_likelihood == pytest.approx(-1095.237, abs=1e-3)  # mlogit's value


def test_table_may_have_only_availability_columns(data_dir):
    wide = pd.read_csv(data_dir / "SFwork.csv")
    modes = wide.columns[1:].tolist()
    data = ChoiceData.from_wide(wide, options=modes, choice="Choice", available=modes)
    assert data.sizes.tolist() == wide[modes].sum(axis=1).tolist()
    assert get_chosen_labels(data) == [modes[code - 1] for code in wide["Choice"]]
