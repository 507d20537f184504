import pandas as pd
import pytest

from bayes_gpua import ChoiceData, ChoiceDataError, DataWarning, read_table

DESIGN = pd.DataFrame(
    [
        *[(0, 1, 1, 1, 1), (0, 1, 2, 2, 3)],
        *[(1, 1, 1, 1, 2), (1, 1, 2, 2, 1), (1, 2, 1, 2, 3), (1, 2, 2, 1, 1)],
        *[(2, 1, 1, 2, 2), (2, 1, 2, 1, 3), (2, 2, 1, 1, 1), (2, 2, 2, 2, 2)],
    ],
    columns=["Version", "Task", "Concept", "Brand", "Price"],
)
RESPONSES = pd.DataFrame(
    {
        "sys_RespNum": [11, 12],
        "age": [30, 60],
        "CBC_Random1": [1, 2],
        "CBC_Fixed1": [2, 1],
        "CBC_Random2": [2, 1],
        "sys_CBCVersion_CBC": [2, 1],
    }
)
LEVELS = {"Brand": ["Zed", "Acme"], "Price": [10, 15, 40]}
EXPECTED_PROFILES = [
    ("Acme", 15),
    ("Acme", 15),
    ("Acme", 40),
    ("Acme", 10),
    ("Acme", 40),
    ("Zed", 10),
]


def read_survey(design=DESIGN, responses=RESPONSES, **kwargs):
    return ChoiceData.from_design(design, responses, **{"levels": LEVELS} | kwargs)


def get_chosen_profiles(data):
    rows = data.frame[(data.counts > 0) & ~data.is_outside]
    return list(zip(rows["Brand"], rows["Price"], strict=True))


def test_sawtooth_columns_are_inferred():
    data = read_survey()
    assert get_chosen_profiles(data) == EXPECTED_PROFILES
    assert data.tasks.tolist() == ["CBC_Random1", "CBC_Random2", "CBC_Fixed1"] * 2
    assert data.persons.tolist() == [11, 12]
    assert data.frame["age"].tolist() == [30] * 6 + [60] * 6
    assert data.frame["Brand"].cat.categories.tolist() == ["Zed", "Acme"]


def test_fixed_tasks_can_be_held_out():
    assert get_chosen_profiles(read_survey(holdouts="only")) == EXPECTED_PROFILES[2::3]
    assert (
        get_chosen_profiles(read_survey(holdouts="exclude"))
        == EXPECTED_PROFILES[:2] + EXPECTED_PROFILES[3:5]
    )
    assert read_survey().frame["holdout"].tolist() == ([False] * 4 + [True] * 2) * 2


def test_random_tasks_may_be_numbered_after_the_fixed_ones():
    assert (
        get_chosen_profiles(read_survey(DESIGN.assign(Task=DESIGN.Task + (DESIGN.Version > 0))))
        == EXPECTED_PROFILES
    )


def test_qualtrics_columns_are_inferred(tmp_path):
    design = DESIGN[2:].set_axis(["question_set", "question", "choice", "Brand", "Price"], axis=1)
    (tmp_path / "export.csv").write_text(
        "ResponseId,C1,C2,vers_CBCONJOINT\n"
        "Response ID,(1/2) Which?,(2/2) Which?,vers_CBCONJOINT\n"
        + ",".join(['"{""ImportId"":""x""}"'] * 4)
        + "\nR_a,1,2,2\nR_b,2,1,1\nR_c,,,\n"
    )
    with pytest.warns(DataWarning, match=r"2 tasks \(task = C1 of ResponseId R_c"):
        data = read_survey(design, read_table(tmp_path / "export.csv"))
    assert get_chosen_profiles(data) == EXPECTED_PROFILES[:2] + EXPECTED_PROFILES[3:5]


def test_explicit_columns_are_used():
    design = DESIGN[2:6].drop(columns="Version").rename(columns={"Task": "q", "Concept": "card"})
    responses = {"second": [1], "first": [2], "w": [3]}
    data = read_survey(
        design, responses, keys=(None, "q", "card"), choices={2: "second", 1: "first"}, weight="w"
    )
    assert get_chosen_profiles(data) == [("Acme", 40), ("Acme", 10)]


def test_codes_are_factors_unless_declared_otherwise():
    assert read_survey(levels=None).frame["Price"].dtype == "category"
    assert read_survey(levels=None, numeric=["Price"]).frame["Price"].dtype == "int64"
    assert read_survey().frame["Price"].dtype == "int64"


@pytest.mark.parametrize(("code", "skipped"), [(None, ()), (-99, [-99]), (" ", ())])
def test_skipped_task_is_dropped_with_warning(code, skipped):
    with pytest.warns(DataWarning, match=r"1 task \(task = CBC_Random1 of sys_RespNum 11\)"):
        data = read_survey(responses=RESPONSES.assign(CBC_Random1=[code, 2]), skipped=skipped)
    assert get_chosen_profiles(data) == EXPECTED_PROFILES[1:]


def test_outside_code_is_concept_count_plus_one():
    responses = RESPONSES.assign(CBC_Random1=[3, 2])
    data = read_survey(responses=responses, outside="none")
    assert data.counts[data.is_outside].tolist() == [1, 0, 0, 0, 0, 0]
    assert get_chosen_profiles(data) == EXPECTED_PROFILES[1:]
    rows = DESIGN.query("Concept == 1").assign(Concept=3, Brand=0, Price=0)
    assert read_survey(pd.concat([DESIGN, rows]), responses).fingerprint() == data.fingerprint()


@pytest.mark.parametrize(("yes", "no"), [(1, 2), ("Yes", "No"), (1, 0)])
def test_dual_response_expands_to_stages(yes, no):
    responses = RESPONSES.assign(CBC_Random1_none=[yes, no], CBC_Random2_none=[None, yes])
    data = read_survey(responses=responses, holdouts="exclude")
    # Would buy; not asked; would not buy, which is two stages; would buy.
    assert data.sizes.tolist() == [3, 2, 2, 3, 3]
    assert data.counts.tolist() == [1, 0, 0, 0, 1, 0, 1, 0, 0, 1, 1, 0, 0]
    assert data.answer_of_task.tolist() == [0, 1, 2, 2, 3]


@pytest.mark.parametrize(
    ("columns", "kwargs", "message"),
    [
        ({"CBC_Random1": [3, 2]}, {}, r"(?s)response 3 is not one .*sys_RespNum 11.*outside="),
        ({"CBC_Random1": [0, 2]}, {"outside": "none"}, "skipped="),
        ({"sys_CBCVersion_CBC": [9, 1]}, {}, "design lacks 2 tasks.* is 9"),
        ({"sys_CBCVersion_CBC": [None, 1]}, {}, "design lacks 2 tasks"),
        ({"sys_CBCVersion_B": 1}, {}, "Pass version="),
        ({"sys_RespNum": 1}, {}, "one row a person"),
        ({"B_Random1": 1}, {}, "design has 2 tasks a version"),
        ({"CBC_Random1_none": 5}, {}, "dual-response columns hold 5"),
        ({"Price": 1}, {}, "both have a column 'Price'"),
        ({}, {"levels": {"Price": [10, 15]}}, "has the code 3"),
        ({}, {"levels": {"Prize": [1]}}, "Did you mean 'Price'"),
        ({}, {"holdouts": "excluded"}, "Did you mean 'exclude'"),
        ({}, {"design": pd.concat([DESIGN, DESIGN[:1]])}, "blank or repeated"),
        ({}, {"design": DESIGN.assign(Version=[*DESIGN.Version[:-1], 22])}, "mistyped.*index 9"),
        ({}, {"design": DESIGN.drop(columns="Task")}, "Pass keys="),
    ],
)
def test_invalid_input_error_names_cause(columns, kwargs, message):
    with pytest.raises(ChoiceDataError, match=message):
        read_survey(responses=RESPONSES.assign(**columns), **kwargs)


def test_outside_code_is_inferred_from_excluded_tasks_too():
    data = read_survey(responses=RESPONSES.assign(CBC_Random1=3), holdouts="only")
    assert data.is_outside.tolist() == [False, False, True] * 2
    with pytest.warns(DataWarning, match="2 tasks"):
        data = read_survey(responses=RESPONSES.assign(CBC_Random1=3), skipped=[3])
    assert not data.is_outside.any()
