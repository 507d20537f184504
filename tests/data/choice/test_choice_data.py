import tracemalloc
from dataclasses import replace

import narwhals as nw
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

from bayes_gpua import ChoiceData, ChoiceDataError, datasets
from bayes_gpua.messages import format_for_cli

ROWS = [
    ("ann", 17, "a", 1, 0),
    ("ann", 17, "b", 2, 1),
    ("ann", 4, "a", 3, 1),
    ("ann", 4, "b", 4, 0),
    ("ann", 4, "c", 5, 0),
    ("007", 988, "b", 6, 0),
    ("007", 988, "c", 7, 1),
]


def make_table():
    return pd.DataFrame(ROWS, columns=["who", "task", "plan", "price", "chosen"])


def read_choices(frame, **roles):
    defaults = {"task": "task", "option": "plan", "choice": "chosen", "person": "who"}
    return ChoiceData.from_long(frame, **defaults | roles)


def get_choice_sets(data):
    """Decode the arrays to {(person, task): {option: (price, count)}}."""
    result = {}
    for t in range(data.n_tasks):
        rows = range(data.starts[t], data.starts[t + 1])
        result[data.persons[data.person_of_task[t]], data.tasks[t]] = {
            data.options[data.option_of_row[row]]: (
                None if data.is_outside[row] else data.frame["price"].iloc[row],
                data.counts[row],
            )
            for row in rows
        }
    return result


EXPECTED_CHOICE_SETS = {
    ("ann", 17): {"a": (1, 0), "b": (2, 1)},
    ("ann", 4): {"a": (3, 1), "b": (4, 0), "c": (5, 0)},
    ("007", 988): {"b": (6, 0), "c": (7, 1)},
}


def test_from_long_builds_index_arrays():
    data = read_choices(make_table())
    assert get_choice_sets(data) == EXPECTED_CHOICE_SETS
    assert data.starts.tolist() == [0, 2, 5, 7]
    assert data.task_of_row.tolist() == [0, 0, 1, 1, 1, 2, 2]
    assert (data.n_tasks, data.n_rows, data.n_choices, data.is_panel) == (3, 7, 3, True)
    assert data.weights.tolist() == [1, 1, 1]
    assert data.groups is None and not data.is_outside.any() and not data.is_phantom.any()


@given(st.permutations(range(len(ROWS))))
def test_from_long_is_invariant_to_row_order(order):
    data = read_choices(make_table().iloc[order])
    assert get_choice_sets(data) == EXPECTED_CHOICE_SETS
    assert data.options.tolist() == ["a", "b", "c"]
    assert data.persons.tolist() == ["007", "ann"]
    assert data.fingerprint() == read_choices(make_table()).fingerprint()


def test_input_frame_and_data_do_not_share_mutations():
    frame = make_table()
    data = read_choices(frame, outside="none")
    pd.testing.assert_frame_equal(frame, make_table())
    data = read_choices(frame)
    frame.loc[0, "price"] = 99
    assert get_choice_sets(data) == EXPECTED_CHOICE_SETS


def test_task_numbers_may_restart_for_each_person():
    frame = make_table().replace({"task": {988: 17}})
    assert read_choices(frame).tasks.tolist() == [17, 4, 17]
    with pytest.raises(ChoiceDataError, match=r"repeated in 1 task \(task = 17\)\.\n.*person="):
        read_choices(frame, person=None)


@pytest.mark.parametrize(
    "chosen",
    [
        [False, True, True, False, False, False, True],
        ["no", "Yes ", "YES", "No", "no", "no", "yes"],
        ["FALSE", "TRUE", "TRUE", "FALSE", "FALSE", "FALSE", "TRUE"],
        [0.0, 1.0, 1.0, 0.0, 0.0, 0.0, 1.0],
        [None, 1, 1, None, None, None, 1],
        pd.array([0, 1, 1, 0, 0, 0, 1], dtype="Int8"),
        list("bbaaacc"),
        list("BBAAACC"),
        [None, "b", "a", None, None, None, "c"],
        pd.Categorical(list("bbaaacc")),
    ],
)
def test_choice_codings_are_equivalent(chosen):
    assert get_choice_sets(read_choices(make_table().assign(chosen=chosen))) == EXPECTED_CHOICE_SETS


@pytest.mark.parametrize(
    ("chosen", "counts"),
    [([1, 0, 0, 1], [1, 0, 0, 1]), ([1, 1, 0, 0], [0, 1, 1, 0]), ([0, 0, 0, 0], [1, 0, 1, 0])],
)
def test_binary_option_labels_are_distinguished_from_flags(chosen, counts):
    frame = {"task": [1, 1, 2, 2], "plan": [0, 1, 0, 1], "chosen": chosen}
    assert read_choices(frame, person=None).counts.tolist() == counts


def test_ambiguous_choice_coding_raises():
    frame = {"task": [1, 1, 2, 2], "plan": [0, 1, 0, 1], "chosen": [0, 0, 0, 0]}
    with pytest.raises(ChoiceDataError, match="could flag the chosen row or name"):
        read_choices(frame, person=None, outside="none")


@pytest.mark.parametrize(
    ("columns", "roles", "message"),
    [
        ({"chosen": [0, 0, 1, 0, 0, 0, 0]}, {}, r"(?s)no chosen .* 2 tasks .*17.*988.*outside="),
        ({"chosen": [0, 1, 1, 1, 0, 0, 1]}, {}, r"More than one .* \(task = 4 of who ann\)"),
        ({"chosen": [2, 1, 1, 2, 2, 2, 1]}, {}, "holds 2, but it must"),
        ({"chosen": list("bbaabcc")}, {}, "names more than one chosen option.*task = 4"),
        ({"chosen": list("ccaaacc")}, {}, "has no row in 1 task .task = 17"),
        ({"chosen": None}, {}, "blank throughout"),
        ({"plan": list("ababbbc")}, {}, "repeated in 1 task .task = 4"),
        ({"task": [17, None, 4, 4, 4, 9, 9]}, {}, "'task' is blank in the rows with index 1"),
        ({"on": [1, 0, 1, 1, 1, 1, 1]}, {"available": "on"}, "unavailable .* .task = 17"),
        ({"on": [0, 0, 1, 1, 1, 1, 1]}, {"available": "on"}, "No option is available"),
        ({"on": [None, 1, 1, 1, 1, 1, 1]}, {"available": "on"}, "'on' is blank in 1 task"),
        ({"on": [2, 1, 1, 1, 1, 1, 1]}, {"available": "on"}, "'on' holds 2"),
        ({"out": [0, 1, 0, 0, 0, 0, 0]}, {"phantom": "out"}, "phantom option is chosen"),
        ({"w": [1, 2, 1, 1, 1, 1, 1]}, {"weight": "w"}, "'w' differs between options"),
        ({"w": [-1, -1, 1, 1, 1, 1, 1]}, {"weight": "w"}, "not a positive number"),
        ({"g": [None, None, 1, 1, 1, 1, 1]}, {"group": "g"}, "'g' is blank"),
        ({"n": [0.4, 0.6, 1, 0, 0, 0, 1]}, {"choice": None, "count": "n"}, "whole number"),
        ({"n": 1}, {"choice": None, "count": "n", "outside": "none"}, "how many chose 'none'"),
        ({}, {"choice": "choosen"}, "no column 'choosen'. Did you mean 'chosen'"),
        ({}, {"choice": "plan"}, "both option= and choice="),
        ({}, {"task": ["who", "task"]}, "name of one column"),
    ],
)
def test_invalid_column_error_names_cause(columns, roles, message):
    with pytest.raises(ChoiceDataError, match=message):
        read_choices(make_table().assign(**columns), **roles)


@pytest.mark.parametrize(
    ("frame", "message"),
    [
        ("choices.csv", "read_table"),
        (make_table().head(0), "no rows"),
        (make_table().rename(columns={"price": "plan"}), "more than one column named 'plan'"),
        ({"who": 1, "task": 1, "plan": range(1001), "chosen": 0}, "1,001 options.*1,000"),
    ],
)
def test_invalid_table_raises(frame, message):
    with pytest.raises(ChoiceDataError, match=message):
        read_choices(frame)


@pytest.mark.parametrize(
    "convert",
    [
        pl.from_pandas,
        lambda frame: pl.from_pandas(frame).lazy(),
        lambda frame: pl.from_pandas(frame).cast({"plan": pl.Categorical}),
        pa.Table.from_pandas,
        pa.RecordBatch.from_pandas,
        lambda frame: frame.to_dict("records"),
        lambda frame: nw.from_native(frame).lazy(),
        lambda frame: frame.convert_dtypes(),
        lambda frame: frame.convert_dtypes(dtype_backend="pyarrow"),
        lambda frame: frame.astype("category"),
        lambda frame: frame.astype(object),
        lambda frame: frame.set_index(["who", "task"]),
        lambda frame: frame.set_axis([0] * 7),
        lambda frame: frame.rename(columns={"task": "TASK", "chosen": "Chosen "}),
    ],
)
@pytest.mark.parametrize("outside", [None, "none"])
def test_frame_libraries_and_dtypes_are_equivalent(convert, outside):
    data = read_choices(convert(make_table()), outside=outside)
    assert get_choice_sets(data) == {
        k: v | ({"none": (None, 0)} if outside else {}) for k, v in EXPECTED_CHOICE_SETS.items()
    }
    assert data.fingerprint() == read_choices(make_table(), outside=outside).fingerprint()


def test_unavailable_rows_are_dropped_without_validation():
    extra = pd.DataFrame([("ann", 17, "c", "-", None, "no")], columns=[*make_table().columns, "on"])
    data = read_choices(pd.concat([make_table().assign(on="yes"), extra]), available="on")
    assert get_choice_sets(data) == EXPECTED_CHOICE_SETS
    assert data.frame["price"].dtype.kind == "i"


def test_counts_are_parsed_and_weights_are_normalized():
    frame = make_table().assign(n=[3, 1, 0, 2, 0, 1, 1], w=[10, 10, 20, 20, 20, 40, 40])
    data = read_choices(frame, choice=None, count="n", weight="w")
    assert data.n_choices == 8
    assert data.weights.tolist() == [0.5, 1, 2]
    assert data.subset([0, 2]).weights.tolist() == [0.5, 2]
    assert read_choices(frame, count="w").counts.tolist() == [0, 10, 20, 0, 0, 0, 40]


@pytest.mark.parametrize("placeholder", [None, "-", 0])
@pytest.mark.parametrize("explicit_tasks", [[], [4], [17, 4, 988]])
def test_explicit_and_implicit_outside_rows_are_equivalent(explicit_tasks, placeholder):
    frame = make_table().assign(chosen=[0, 1, 0, 0, 0, 0, 1])
    if placeholder == "-":
        frame = frame.astype({"price": str})
    who = {17: "ann", 4: "ann", 988: "007"}
    rows = [(who[task], task, "None", placeholder, task == 4) for task in explicit_tasks]
    if rows:
        frame = pd.concat([pd.DataFrame(rows, columns=frame.columns), frame])
    else:
        frame = frame.astype({"price": int})
    data = read_choices(frame, outside="None")
    expected = {key: options | {"None": (None, 0)} for key, options in EXPECTED_CHOICE_SETS.items()}
    expected["ann", 4] |= {"a": (3, 0), "None": (None, 1)}
    assert get_choice_sets(data) == expected
    assert data.options.tolist() == ["a", "b", "c", "None"]
    assert data.frame["price"].dtype.kind in "if" and data.frame["price"].notna().all()
    assert data.to_frame()["price"].isna().tolist() == data.is_outside.tolist()


@pytest.mark.parametrize("outside_code", ["none", None])
def test_label_or_blank_selects_outside_option(outside_code):
    data = read_choices(
        make_table().assign(chosen=["b", "b", *[outside_code] * 3, "c", "c"]), outside="none"
    )
    assert data.counts[data.is_outside].tolist() == [0, 1, 0]


@pytest.mark.parametrize(
    "chosen", [["none"] * 2 + [None] * 3 + ["c"] * 2, [0, 0, None, None, None, 0, 1]]
)
def test_skipped_task_is_not_read_as_outside_choice(chosen):
    with pytest.raises(ChoiceDataError, match=r"blank in 1 task \(task = 4"):
        read_choices(make_table().assign(chosen=chosen), outside="none")


@pytest.mark.parametrize("outside", ["none", 0, -1000])
def test_adding_outside_option_preserves_dtypes(outside):
    frame = make_table().assign(
        plan=np.int8([1, 2, 1, 2, 3, 2, 3]), big=True, size=pd.Categorical(list("SLSLLSL"))
    )
    data = read_choices(frame, outside=outside)
    assert data.options.tolist() == [1, 2, 3, outside]
    assert data.is_outside.sum() == 3
    kept = ["price", "big", "size"]
    inside_rows = data.frame[~data.is_outside].reset_index()
    pd.testing.assert_frame_equal(inside_rows[kept], frame[kept])


def test_unavailable_outside_option_gives_forced_choice():
    none = pd.DataFrame([("ann", 17, "none", None, 0, 0)], columns=[*make_table().columns, "on"])
    data = read_choices(
        pd.concat([make_table().assign(on=1), none]), available="on", outside="none"
    )
    assert data.sizes.tolist() == [2, 4, 3]
    assert data.like(data.to_frame()).fingerprint() == data.fingerprint()


def test_phantoms_remain_in_choice_set():
    data = read_choices(
        make_table().assign(out=[0, 0, 0, 0, 1, 0, 0]), phantom="out", outside="none"
    )
    assert np.flatnonzero(data.is_phantom).tolist() == [5]
    with pytest.raises(ChoiceDataError, match="0 for phantoms"):
        data.with_counts(data.is_phantom)


def test_is_panel_requires_repeated_observations():
    data = read_choices(make_table())
    assert not data.subset([0, 2]).is_panel
    assert not replace(data, answer_of_task=np.array([0, 0, 1])).is_panel
    assert not read_choices(make_table(), person=None).is_panel


def test_subset_selects_tasks_by_index_or_mask():
    data = replace(read_choices(make_table()), answer_of_task=np.array([5, 6, 7]))
    subset = data.subset([2, 0])
    assert get_choice_sets(subset) == {
        key: EXPECTED_CHOICE_SETS[key] for key in [("007", 988), ("ann", 17)]
    }
    assert subset.answer_of_task.tolist() == [7, 5]
    assert data.subset(np.array([False, True, False])).persons.tolist() == ["ann"]
    with pytest.raises(ChoiceDataError, match="no tasks"):
        data.subset([False] * 3)


@pytest.mark.parametrize("counts", [[1, 0, 0, 0, 1, 1, 0], [2, 5, 0, 0, 1, 1, 0], None])
def test_with_counts_round_trips_through_to_frame(counts):
    data = read_choices(make_table()).with_counts(counts)
    reparsed = data.like(data.to_frame())
    assert (reparsed.counts is None) if counts is None else reparsed.counts.tolist() == counts
    assert data.fingerprint() != read_choices(make_table()).fingerprint()


def test_keep_drops_columns_and_preserves_fingerprint():
    data = read_choices(make_table().assign(email="private"))
    assert data.keep(["price"]).frame.columns.tolist() == make_table().columns.tolist()
    assert data.keep([]).fingerprint() == data.fingerprint()


@pytest.mark.parametrize(
    ("scenarios", "tasks", "options"),
    [
        (pd.DataFrame({"price": [1, 2]}, index=["x", "y"]), [0], ["x", "y"]),
        ({"Plan": ["x", "y"], "PRICE": [1, 2]}, [0], ["x", "y"]),
        ({"task": [5, 5, 6], "price": [1, 2, 3]}, [5, 6], [0, 1]),
        ({"task": [5, 6], "option": ["x", "x"], "price": 1, "chosen": None}, [5, 6], ["x"]),
        (pd.DataFrame({"price": 1}, index=[[5, 5, 6], list("xyx")]), [5, 6], ["x", "y"]),
    ],
)
def test_scenarios_need_only_attributes(scenarios, tasks, options):
    trained = read_choices(make_table().assign(w=2), outside="none", weight="w")
    data = trained.like(scenarios)
    assert data.counts is None and data.persons is None and "price" in data.frame
    assert data.tasks.tolist() == tasks
    assert data.options.tolist() == [*options, "none"]


def test_like_reads_or_ignores_choices():
    data = read_choices(make_table())
    assert get_choice_sets(data.like(make_table())) == EXPECTED_CHOICE_SETS
    assert data.like(make_table().query("plan != 'b'"), choices=False).sizes.tolist() == [1, 2, 1]
    assert data.like(data) is data
    assert (
        read_choices(make_table(), outside="none").like(data.with_counts(None)).is_outside.sum()
        == 3
    )


def test_error_marks_arguments_but_not_labels():
    frame = make_table().assign(task=[" person=1"] * 2 + [4] * 5, chosen=[0, 0, 1, 0, 0, 0, 1])
    with pytest.raises(ChoiceDataError, match='pass outside="none"') as error:
        read_choices(frame)
    text = format_for_cli(error.value, {"outside": "--outside", "person": "--person"})
    assert 'pass --outside "none"' in text and " person=1" in text


def test_describe_rows_lists_task_labels():
    data = read_choices(make_table(), person=None)
    assert data.describe_rows(data.frame["plan"] == "c") == "2 tasks (task = 4, 988)"


def test_repr_escapes_labels():
    assert repr(datasets.pc()).startswith("ChoiceData: 1,088 choices, 3 tasks of 3 options")
    data = read_choices(make_table().replace({"plan": {"a": "<b>\x1b[31m"}}))
    assert "<b>" not in data._repr_html_() and "&lt;b&gt;" in data._repr_html_()
    assert "\x1b" not in repr(data)


def test_sorted_table_is_not_copied():
    rows = np.arange(200_000)
    frame = pd.DataFrame({"task": rows // 4, "option": rows % 4, "chosen": rows % 4 == 1})
    tracemalloc.start()
    data = ChoiceData.from_long(frame, task="task", option="option", choice="chosen")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 50 * len(frame)

    labels = data.labels()
    labels.loc[0, "task"] = frame.loc[1, "task"] = -1
    assert data.frame["task"][:2].tolist() == [0, 0]
