"""`generate_design` and `evaluate_design`, against enumeration, literal formulas and fits."""

from itertools import combinations, product

import numpy as np
import pandas as pd
import pytest

import bayes_gpua as bg
from benchmarks.conjoint_design import (
    COMPROMISE,
    CONTEXT_LEVELS,
    EFFECT,
    TASTES,
    build_context_design,
    generate_random_design,
)

LEVELS = {"brand": ["B", "A", "C"], "price": [10, 20, 30, 40], "warranty": [0, 1]}
SHAPE = {"task_count": 8, "option_count": 3, "seed": 1}
QUERY = {role: role for role in COMPROMISE} | {"options": COMPROMISE, "effect": EFFECT}


def compute_d_error(design, coefficients):
    """The textbook formula, for effects-coded `brand`, linear `price` and a "none" constant."""
    brand, information = design["brand"], 0
    columns = [1.0 * (brand == x) - (brand == "C") for x in "AB"]
    columns += [(design["price"].astype(float) - 25).fillna(0), brand.isna()]
    for _, rows in pd.concat(columns, axis=1).groupby([design["version"], design["task"]]):
        x = rows.to_numpy(dtype=float)
        p = np.exp(x @ coefficients) / np.exp(x @ coefficients).sum()
        information += x.T @ (np.diag(p) - np.outer(p, p)) @ x
    return np.linalg.det(information / design["version"].nunique()) ** (-1 / 4)


def simulate_responses(design, person_count, compute_utility):
    rng = np.random.default_rng(0)
    persons = pd.DataFrame({"id": range(person_count)})
    persons["version"] = persons["id"] % design["version"].max() + 1
    rows = persons.merge(design)
    rows["utility"] = compute_utility(rows) + rng.gumbel(size=len(rows))
    tasks = rows.loc[rows.groupby(["id", "task"])["utility"].idxmax()]
    wide = tasks.pivot(index="id", columns="task", values="option").add_prefix("task")
    return persons.join(wide, on="id")


def test_d_error_matches_textbook_formula():
    levels = {name: LEVELS[name] for name in ("brand", "price")}
    design = bg.generate_design(levels, version_count=2, outside=True, **SHAPE)
    priors = {"brand": {"A": 0.9}, "price": -0.05, "outside": 0.4}
    result = bg.evaluate_design(design, priors=priors, numeric=["price"])
    assert result.d_error == pytest.approx(compute_d_error(design, [0.6, -0.3, -0.05, 0.4]))


def test_balance_and_overlap_are_counted():
    design = {"task": [1, 1, 2, 2, 3, 3], "option": [1, 2] * 3, "brand": list("ABAABA")}
    result = bg.evaluate_design(design)
    assert result.attributes.loc["brand"].tolist() == pytest.approx([0.5, 1 / 3])
    assert result.levels["count"].tolist() == [4, 2]


@pytest.mark.parametrize("priors", [None, {"a": 0.8, "b": -0.5}])
def test_search_finds_enumerated_optimum(priors):
    levels = {"a": [0, 1, 2], "b": [0, 1]}
    design = bg.generate_design(levels, task_count=3, option_count=2, priors=priors, seed=1)
    profiles = np.array(list(product(*levels.values())))
    x = np.column_stack([profiles[:, 0] == 1, profiles[:, 0] == 2, profiles[:, 1]]) * 1.0
    utility = profiles @ list((priors or {"a": 0, "b": 0}).values())

    def compute_determinant(pairs):
        first, second = np.transpose(pairs)
        p, d = 1 / (1 + np.exp(utility[first] - utility[second])), x[first] - x[second]
        return np.linalg.det(d.T * p * (1 - p) @ d)

    best = max(map(compute_determinant, combinations(combinations(range(6), 2), 3)))
    pairs = (2 * design["a"] + design["b"]).to_numpy().reshape(3, 2)
    assert compute_determinant(pairs) == pytest.approx(best)


def test_design_beats_random_balanced_designs():
    rng = np.random.default_rng(0)
    designs = [generate_random_design(LEVELS, (1, 20, 3), rng) for _ in range(50)]
    result = bg.evaluate_design(bg.generate_design(LEVELS, task_count=20, option_count=3, seed=1))
    assert result.d_error < 0.9 * min(bg.evaluate_design(x).d_error for x in designs)
    assert result.attributes["balance"].min() > 0.8


@pytest.mark.parametrize("context", [False, True])
def test_versions_differ_and_obey_prohibitions(context):
    prohibited = [{"brand": "A", "price": [10, 20]}, {"price": 40, "warranty": 0}]
    settings = {"version_count": 5, "prohibited": prohibited, "context": context, **SHAPE}
    design = bg.generate_design(LEVELS, **settings)
    assert len(design) == 5 * 8 * 3
    assert design.query("(brand == 'A' and price < 30) or (price == 40 and warranty == 0)").empty
    assert not design.drop(columns="option").duplicated().any()
    assert len(design.drop(columns=["version", "task", "option"]).drop_duplicates()) > 12
    assert design.equals(bg.generate_design(LEVELS, **settings))


@pytest.fixture(scope="module")
def study(tmp_path_factory):
    """A design with "none", through a CSV file and `from_design`, and its logit fit."""
    design = bg.generate_design(LEVELS, version_count=4, outside=True, **SHAPE)
    design.to_csv(path := tmp_path_factory.mktemp("design") / "design.csv", index=False)
    responses = simulate_responses(
        design, 1000, lambda x: ((x["brand"] == "A") - 0.05 * x["price"]).astype(float).fillna(-1)
    )
    data = bg.ChoiceData.from_design(path, responses, levels=LEVELS)
    return design, bg.Logit("brand + price + warranty").fit(data, method="map", seed=1)


def test_from_design_reads_design_and_errors_are_as_expected(study):
    design, fit = study
    summary = fit.summary().loc[["w[brand[A]]", "w[price]", "outside"]]
    assert (np.abs(summary["estimate"] - [1, -0.05, -1]) < 3 * summary["sd"]).all()
    result = bg.evaluate_design(design, priors=fit, numeric=["price"], persons=1000)
    errors = result.levels["standard_error"]
    assert errors["price", 40] / 15 == pytest.approx(summary.loc["w[price]", "sd"], rel=0.15)
    priors = {"brand": {"A": 1}, "price": -0.05, "outside": -1 + 1.25 - 1 / 3}
    expected = bg.evaluate_design(design, priors=priors, numeric=["price"])
    assert result.d_error == pytest.approx(expected.d_error, rel=0.03)


def test_pilot_fit_lowers_d_error(study):
    design, fit = study
    tailored = bg.generate_design(LEVELS, version_count=4, outside=True, priors=fit, **SHAPE)
    errors = [bg.evaluate_design(x, priors=fit).d_error for x in (tailored, design)]
    assert errors[0] < 0.97 * errors[1]


def test_context_design_shows_each_respondent_the_effect():
    design = bg.generate_design(CONTEXT_LEVELS, version_count=3, context=COMPROMISE, **SHAPE)
    profiles = design["quality"].astype(str) + "," + design["price"].astype(str)
    sets = profiles.groupby([design["version"], design["task"]]).agg(lambda x: " ".join(sorted(x)))
    for expected in ("2,20 3,30", "2,20 3,30 4,40"):
        assert (sets == expected).groupby("version").sum().tolist() == [1, 1, 1]


def test_general_context_design_favors_trade_offs():
    """A set with a dominant option is chosen from too predictably to show context."""

    def compute_trade_off_share(design):
        utility = 0.6 * design["quality"] - 0.06 * design["price"]
        return (np.diff(np.sort(utility.to_numpy().reshape(-1, 3)))[:, 1] < 0.01).mean()

    designs = [build_context_design(name, 20) for name in ("general", "random")]
    assert compute_trade_off_share(designs[0]) > 1.5 * compute_trade_off_share(designs[1])


@pytest.mark.slow
@pytest.mark.parametrize(("name", "max_ratio"), [("one-effect", 0.4), ("general", 0.65)])
def test_context_design_lowers_the_variance_of_the_effect(name, max_ratio):
    designs = [build_context_design(x, 150) for x in (name, "random")]
    settings = {"persons": 150, "parameters": TASTES, "repeats": 3, **QUERY}
    tables = [bg.power("quality + price", x, **settings).table.iloc[0] for x in designs]
    assert tables[0]["choices"] == 150 * 8
    assert tables[0]["margin"] ** 2 < max_ratio * tables[1]["margin"] ** 2


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"levels": {"brand": ["A", "A"]}}, "none blank or repeated"),
        ({"levels": {"task": [1, 2]}}, "key column"),
        ({"levels": {"brand": ["A", "B"]}}, "3 different products"),
        ({"task_count": 1}, "cannot separate the effects"),
        ({"version_count": 2000, "task_count": 500}, "limit is 5,000,000"),
        ({"prohibited": [{"brand": "Z"}]}, "brand has no 'Z'"),
        ({"prohibited": [{"brand": "A"}]}, "effects of brand"),
        ({"prohibited": [("brand", "A")]}, "not a combination of levels"),
        ({"priors": {"prize": -1}}, "Did you mean 'price'"),
        ({"priors": {"brand": 1}}, "levels are not numbers"),
        ({"priors": {"price": -5}}, "per unit"),
        ({"context": True, "option_count": 2}, "third option"),
        ({"context": {"target": {}}}, "target, competitor, added"),
    ],
)
def test_invalid_arguments_are_rejected(settings, message):
    with pytest.raises(bg.ModelError, match=message):
        bg.generate_design(**{"levels": LEVELS, **SHAPE} | settings)
