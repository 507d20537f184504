"""Each survey layout gives the choices of a join that is written independently here."""

import csv

import numpy as np
import pandas as pd
import pytest
from scipy.optimize import minimize
from scipy.special import log_softmax

import bayes_gpua as bg
from bayes_gpua import ChoiceData, ChoiceDataError, DataWarning

ATTRIBUTES = ["Brand", "Price"]


def read_rows(path):
    with path.open(newline="") as file:
        header, *rows = csv.reader(file)
    return header, [[int(cell) for cell in row] for row in rows]


def list_tasks(data, attributes):
    """Return (person, profiles, chosen index) for each task. The outside option is `None`."""
    profiles = [tuple(row) for row in data.frame[attributes].to_numpy().tolist()]
    profiles = [None if flag else x for x, flag in zip(profiles, data.is_outside, strict=True)]
    persons = data.persons[data.person_of_task]
    return [
        (person, profiles[start:end], int(data.counts[start:end].argmax()))
        for person, start, end in zip(persons, data.starts[:-1], data.starts[1:], strict=True)
    ]


def group_profiles(design_rows):
    profiles = {}
    for version, task, _, *levels in design_rows:
        profiles.setdefault((version, task), []).append(tuple(levels))
    return profiles


@pytest.fixture(scope="module")
def tasks():
    """60 persons' choices among 3 concepts and "none", with a price coefficient of -0.7."""
    rng, tasks = np.random.default_rng(0), []
    for person in range(101, 161):
        for _ in range(4):
            profiles = [tuple(row) for row in rng.integers(1, 4, (3, 2)).tolist()]
            utility = [3 + 0.3 * brand - 0.7 * price for brand, price in profiles] + [0]
            tasks.append((person, [*profiles, None], int(np.argmax(utility + rng.gumbel(size=4)))))
    return tasks


@pytest.fixture
def single_csv(tasks):
    rows = [
        (person, index % 4 + 1, concept + 1, *(profile or (0, 0)), int(concept == choice))
        for index, (person, profiles, choice) in enumerate(tasks)
        for concept, profile in enumerate(profiles)
    ]
    return pd.DataFrame(rows, columns=["sys_RespNum", "Task", "Concept", *ATTRIBUTES, "Response"])


def test_sawtooth_export_matches_join(data_dir):
    paths = [data_dir / "exports" / f"sawtooth_{name}.csv" for name in ("design", "responses")]
    (header, design), (columns, responses) = map(read_rows, paths)
    profiles, expected = group_profiles(design), []
    for row in responses:
        cells = dict(zip(columns, row, strict=True))
        keys = {f"Random{task}": (row[-1], task) for task in range(1, 16)} | {"Fixed1": (0, 1)}
        for name, key in keys.items():
            expected.append((row[0], [*profiles[key], None], cells[f"InstallerCBC_{name}"] - 1))
    data = ChoiceData.from_design(*paths)
    assert list_tasks(data, [name.split(" - ")[1] for name in header[3:]]) == expected
    assert data.frame["holdout"].sum() == 4 * len(responses)


def test_dual_csv_export_matches_join(data_dir):
    paths = [data_dir / "exports" / f"sawtooth_dual_{name}.csv" for name in ("design", "responses")]
    (header, design), (_, responses) = map(read_rows, paths)
    profiles = group_profiles(design)
    expected = [
        (person, [*profiles[version, task], None], choice - 1)
        for person, version, *choices in responses
        for task, choice in enumerate(choices, start=1)
    ]
    assert list_tasks(ChoiceData.from_design(*map(bg.read_table, paths)), header[3:]) == expected


def test_qualtrics_design_matches_join(data_dir):
    header, design = read_rows(path := data_dir / "exports" / "qualtrics_design.csv")
    profiles = group_profiles(design)
    task_count = max(task for _, task in profiles)
    choices = np.random.default_rng(0).integers(1, 4, (20, task_count))
    responses = pd.DataFrame(choices, columns=range(1, task_count + 1)).add_prefix("C")
    responses["ResponseId"] = responses["vers_CBCONJOINT"] = np.arange(20, 0, -1)
    expected = [(20 - i, profiles[20 - i, j + 1], x - 1) for (i, j), x in np.ndenumerate(choices)]
    assert list_tasks(ChoiceData.from_design(path, responses), header[3:]) == expected


def test_cho_export_matches_fixed_width_parse(data_dir):
    path = data_dir / "exports" / "sawtooth_training.cho"
    expected = []
    for record in np.array(path.read_text().split(), dtype=int).reshape(600, -1):
        for task in record[6:].reshape(15, 28).tolist():
            profiles = [tuple(task[start : start + 6]) for start in range(2, 26, 6)]
            expected.append((record[0], profiles, task[26] - 1))
    attributes = [f"attribute{number}" for number in range(1, 7)]
    for source in (path, bg.read_table(path)):
        assert list_tasks(ChoiceData.from_design(source), attributes) == expected


CHO = "7 0 2 2 1\n2 1\n1 2\n2 1\n3 9\n3 1\n1 1\n2 0\n2 2\n2 14\n8 0 2 1 1\n2 1\n2 2\n1 1\n0 0\n"


def test_cho_reads_none_flag_and_skipped_task(tmp_path):
    (path := tmp_path / "study.cho").write_text(CHO)
    with pytest.warns(DataWarning, match=r"task = Task1 of Respondent 8"):
        data = ChoiceData.from_design(path)
    assert list_tasks(data, ["attribute1", "attribute2"]) == [
        (7, [(1, 2), (2, 1), None], 2),
        (7, [(1, 1), (2, 0), (2, 2), None], 1),
    ]


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("7 0 2 2 1", "7 0 2 2 2", "dual response"),
        ("8 0", "7 0", "blank or repeated"),
        ("3 9", "4 9", "Respondent 7, task 1 has no option 4"),
        ("2 0\n", "2\n", "Line 8 should hold level codes"),
        ("0 0\n", "", "end of the file should hold a choice"),
    ],
)
def test_invalid_cho_error_names_line(tmp_path, old, new, message):
    (path := tmp_path / "study.cho").write_text(CHO.replace(old, new))
    with pytest.raises(ChoiceDataError, match=message):
        ChoiceData.from_design(path)


def code_concept_on_first_row(table):
    chosen = np.repeat(table["Concept"][table["Response"] == 1].to_numpy(), 4)
    return table.assign(Response=chosen * (table["Concept"] == 1))


@pytest.mark.parametrize(
    "transform",
    [
        lambda x: x,
        lambda x: x.set_axis(["case", "set", "card", *ATTRIBUTES, "y"], axis=1),
        lambda x: x.rename(columns={"Brand": "Att 1 - Brand", "Price": "Att 2 - Price"}),
        lambda x: x.assign(age=x["sys_RespNum"] - 80, seconds=x["Task"] + 5),
        lambda x: x.assign(Response=x["Response"] == 1),
        lambda x: x.assign(Brand=x["Brand"].replace(0, np.nan)),
        code_concept_on_first_row,
    ],
)
def test_single_csv_reads_zero_row_as_outside_option(tasks, single_csv, transform):
    assert list_tasks(ChoiceData.from_design(transform(single_csv)), ATTRIBUTES) == tasks


def test_single_csv_task_without_zero_row_is_forced_choice(tasks, single_csv):
    is_forced = (single_csv["Task"] == 1) & (single_csv["Concept"] == 4)
    data = ChoiceData.from_design(single_csv[~is_forced | (single_csv["Response"] == 1)])
    expected = [
        (person, profiles[:3] if index % 4 == 0 and choice < 3 else profiles, choice)
        for index, (person, profiles, choice) in enumerate(tasks)
    ]
    assert list_tasks(data, ATTRIBUTES) == expected


@pytest.mark.parametrize(
    "response", [[1, 0, 0, 1], [1, -1, 0, 0], [7, 3, 0, 0], [0, 2, 0, 0], [0.5, 0.5, 0, 0]]
)
def test_single_csv_rejects_other_response_types(single_csv, response):
    with pytest.raises(ChoiceDataError, match="does not mark exactly one concept"):
        ChoiceData.from_design(single_csv.assign(Response=np.tile(response, 240)))


def test_design_without_responses_is_rejected(single_csv):
    with pytest.raises(ChoiceDataError, match="also pass the responses"):
        ChoiceData.from_design(single_csv.drop(columns="Response"))


def test_zero_row_of_long_table_is_not_fitted_as_product(single_csv):
    roles = {"task": "Task", "option": "Concept", "choice": "Response", "person": "sys_RespNum"}

    def fit_price(data, formula="Brand + Price"):
        fit = bg.Logit(formula, c=0).fit(data, method="map", seed=1, draws=20)
        return fit.summary().loc["w[Price]", "estimate"]

    shuffled = single_csv.sample(frac=1, random_state=0)
    for table, outside in ((single_csv, None), (single_csv, "none"), (shuffled, None)):
        with pytest.raises(ChoiceDataError, match=r"Sawtooth.*outside=4"):
            fit_price(ChoiceData.from_long(table, **roles, outside=outside))
    blank = single_csv.assign(Price=single_csv["Price"].replace(0, np.nan))
    with pytest.raises(bg.FormulaError, match=r"blank.*outside="):
        fit_price(ChoiceData.from_long(blank, **roles))
    table = single_csv.assign(constant=1 * (single_csv["Concept"] < 4))
    x, y = table[["Price", "Brand", "constant"]].to_numpy(), table["Response"].to_numpy()
    optimum = minimize(lambda w: -log_softmax((x @ w).reshape(-1, 4), 1).ravel() @ y, [0, 0, 0])
    estimates = [
        fit_price(ChoiceData.from_long(table, **roles), "Brand + Price + constant"),
        fit_price(ChoiceData.from_long(single_csv, **roles, outside=4)),
        fit_price(ChoiceData.from_design(single_csv, numeric=ATTRIBUTES)),
    ]
    assert estimates == pytest.approx([optimum.x[0]] * 3, abs=1e-3)


@pytest.fixture
def two_files(single_csv):
    design = single_csv.drop(columns="Response").rename(columns={"sys_RespNum": "Version"})
    chosen = single_csv[single_csv["Response"] == 1]
    responses = chosen.pivot(index="sys_RespNum", columns="Task", values="Concept").add_prefix("Q")
    responses.insert(0, "block", responses.index)
    return design, responses.reset_index(names="case")


def test_dual_csv_columns_are_identified_by_position(tasks, two_files):
    design, responses = two_files
    design = design.set_axis(["block", "set", "card", *ATTRIBUTES], axis=1)
    for concepts in (design, design[design["card"] < 4]):
        assert list_tasks(ChoiceData.from_design(concepts, responses), ATTRIBUTES) == tasks
    with pytest.raises(ChoiceDataError, match="Pass version="):
        ChoiceData.from_design(design, responses[["case", "block", "Q2", "Q1", "Q3", "Q4"]])


def test_zero_row_in_some_tasks_is_not_product(tasks, two_files):
    design, responses = two_files
    design = design[(design["Concept"] < 4) | (design["Task"] > 1)]
    data = ChoiceData.from_design(design, responses.assign(Q1=1))
    assert data.sizes.tolist() == [3, 4, 4, 4] * 60
    assert data.is_outside.sum() == 180


def test_dummy_coded_zero_row_stays_product(two_files):
    design, responses = two_files
    design = design[design["Concept"] < 4]
    design = design.assign(**{name: design[name] % 2 for name in ATTRIBUTES})
    assert not ChoiceData.from_design(design, responses.replace(4, 1)).is_outside.any()


@pytest.mark.parametrize("name", ["Price", "Att 2 - Price"])
@pytest.mark.parametrize("version", ["Version", "Version (0 = Fixed Task)"])
def test_levels_accept_name_with_or_without_prefix(two_files, name, version):
    design = two_files[0].rename(columns={"Version": version, "Price": "Att 2 - Price"})
    data = ChoiceData.from_design(design, two_files[1], levels={name: [10, 25, 40]})
    assert set(data.frame[name]) == {10, 25, 40}


def build_embedded_export(columns, labels=(1, 2), prefix="F", separator="-"):
    """Return an export whose row order differs by respondent, and its tasks."""
    rng, rows, tasks = np.random.default_rng(0), [], []
    levels = {"Party": ["Left", "None"], "Age": ["35", "70"], "Income": ["$900", "$1,200"]}
    for person in range(30):
        row = {"ResponseId": f"R_{person}", "gender": person % 2 + 1, "Age": 20 + person}
        order = rng.permutation(list(levels)).tolist()
        for task, column in enumerate(columns, start=1):
            profiles = [{x: levels[x][rng.integers(2)] for x in levels} for _ in range(2)]
            for index, name in enumerate(order, start=1):
                row[f"{prefix}-{task}-{index}".replace("-", separator)] = name
                for number, profile in enumerate(profiles, start=1):
                    row[f"{prefix}-{task}-{number}-{index}".replace("-", separator)] = profile[name]
            choice = int(rng.integers(2))
            row[column] = labels[choice]
            incomes = {"$900": 900, "$1,200": 1200}
            profiles = [(x["Party"], int(x["Age"]), incomes[x["Income"]]) for x in profiles]
            tasks.append((row["ResponseId"], profiles, choice))
        rows.append(row)
    return pd.DataFrame(rows), tasks


EMBEDDED_ATTRIBUTES = ["Party", "Age", "Income"]


@pytest.mark.parametrize(
    ("columns", "options"),
    [
        ([f"choice{task}" for task in range(1, 12)], {}),
        (["Q4.2", "Q4.3"], {"labels": ["Community A", "Community B"], "prefix": "K"}),
        (["Q7", "Q12"], {"labels": ["候选人Ａ", "候选人Ｂ"], "separator": "_"}),
        (["1_Q5", "2_Q5"], {"labels": ["Candidate 1", "Candidate 2"], "separator": "."}),
    ],
)
def test_embedded_attributes_match_generated_tasks(tmp_path, columns, options):
    table, expected = build_embedded_export(columns, **options)
    table.assign(**{"Q9.1": table[columns[0]]}).to_csv(path := tmp_path / "export.csv", index=False)
    data = ChoiceData.from_design(path)
    assert list_tasks(data, EMBEDDED_ATTRIBUTES) == expected
    assert data.frame["Age"].dtype == "int64"
    assert data.frame["Age_"].max() == 49


def test_embedded_choice_columns_are_announced_or_requested():
    table, expected = build_embedded_export(["Q2.3", "Q2.10"])
    with pytest.warns(DataWarning, match=r"inferred to be in 'Q2.3', 'Q2.10'"):
        assert list_tasks(ChoiceData.from_design(table), EMBEDDED_ATTRIBUTES) == expected
    table = table.rename(columns={"gender": "Q2.1"})
    with pytest.raises(ChoiceDataError, match=r"ambiguous.*'Q2.1', 'Q2.3', 'Q2.10'.*choices="):
        ChoiceData.from_design(table)
    data = ChoiceData.from_design(table, choices=["Q2.3", "Q2.10"])
    assert list_tasks(data, EMBEDDED_ATTRIBUTES) == expected


@pytest.mark.parametrize("response", ["Neither A nor B", 3])
def test_embedded_other_response_requires_outside(response):
    labels = (1, 2) if response == 3 else ("Plan A", "Plan B")
    table, _ = build_embedded_export(["choice1", "choice2"], labels)
    table.loc[:4, "choice1"] = response
    with pytest.raises(ChoiceDataError, match="outside="):
        ChoiceData.from_design(table)
    data = ChoiceData.from_design(table, outside=response)
    assert data.counts[data.is_outside].sum() == 5


def test_embedded_respondent_without_attributes_is_dropped():
    table, expected = build_embedded_export(["choice1", "choice2"])
    table.loc[0, table.columns.str.startswith("F-")] = np.nan
    with pytest.warns(DataWarning, match="2 tasks.*R_0"):
        assert list_tasks(ChoiceData.from_design(table), EMBEDDED_ATTRIBUTES) == expected[2:]
    table.loc[1, "F-1-2"] = table.loc[1, "F-1-1"]
    with pytest.raises(ChoiceDataError, match=r"repeats within a task.*rows 2\."):
        ChoiceData.from_design(table)
