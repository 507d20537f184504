"""Design matrices from formulas, compared with independently computed values."""

import dataclasses
import json
import pickle
from decimal import Decimal

import formulaic
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.interpolate import BSpline

from bayes_gpua.formula.formula import Formula
from tests.formula.helpers import format_rows


def fit_formula(text, frame, **options):
    return Formula.from_frame(text, frame, format_rows, **options)


def reload_formula(formula):
    return Formula.from_dict(json.loads(json.dumps(formula.to_dict(), allow_nan=False)))


@pytest.fixture
def trips():
    rng = np.random.default_rng(0)
    frame = pd.DataFrame(rng.uniform(1, 9, (48, 3)), columns=["price", "time", "income"])
    return frame.assign(
        mode=["train", "car", "bus"] * 16,
        last=["car", "car", "train", "walk"] * 12,
        seats=[10, 2] * 24,
    )


def test_design_matrix_and_column_metadata(trips):
    formula, columns = fit_formula("price + np.log(time) + C(mode) + income:mode", trips)
    dummies = pd.get_dummies(trips["mode"]).to_numpy(float).T
    income = trips["income"].to_numpy()
    assert_array_equal(columns, [trips.price, np.log(trips.time), *dummies, *(income * dummies)])
    assert columns.dtype == np.float64 and columns.flags.c_contiguous
    modes = ("mode[bus]", "mode[car]", "mode[train]")
    assert formula.column_names == (
        "price",
        "np.log(time)",
        *modes,
        *(f"income:{m}" for m in modes),
    )
    assert formula.column_terms == ("price", "np.log(time)", *["mode"] * 3, *["income:mode"] * 3)
    assert formula.is_level == (False, False, *[True] * 6)
    assert formula.is_reference == (False, False, *(True, False, False) * 2)
    assert formula.is_interaction == (*[False] * 5, *[True] * 3)
    assert formula.variables == ("price", "time", "mode", "income")
    assert formula.column_variables[1::4] == (("time",), ("income", "mode"))
    assert formula.levels == {"mode": ("bus", "car", "train")}


def test_categorical_interaction_has_every_level_pair(trips):
    formula, columns = fit_formula("mode:C(seats)", trips)
    pairs = [(mode, seats) for mode in ("bus", "car", "train") for seats in (2, 10)]
    assert formula.column_names == tuple(f"mode[{mode}]:seats[{seats}]" for mode, seats in pairs)
    assert_array_equal(columns, [(trips["mode"] == m) & (trips.seats == s) for m, s in pairs])
    assert formula.is_reference == (True, True, True, False, True, False)


@pytest.mark.parametrize("text", ["", " ", "1", "0", "-1", "price - price"])
def test_empty_formula_has_no_columns(trips, text):
    formula, columns = fit_formula(text, trips)
    assert (
        columns.shape
        == reload_formula(formula).compute_columns(trips, format_rows).shape
        == (0, 48)
    )


@pytest.mark.parametrize(
    "text", ["1 + price", "0 + price", "price - 1", "-1 + price", "~ price", "price +\n `price`"]
)
def test_intercepts_and_duplicate_terms_are_ignored(trips, text):
    assert fit_formula(text, trips)[0].column_names == ("price",)


def test_declared_and_inferred_factor_are_one_term(trips):
    assert fit_formula("mode + C(mode) + mode:C(mode)", trips)[0].column_terms == ("mode",) * 3


def test_term_expansion_matches_formulaic():
    rng = np.random.default_rng(1)
    frame = pd.DataFrame(rng.normal(size=(4, 9)), columns=list("abcdefghi"))
    for _ in range(60):
        sums = [f"({' + '.join(rng.choice(frame.columns, 2, replace=False))})" for _ in range(4)]
        operators = [*rng.choice([" + ", " * ", ":", "**2 + "], 3), ""]
        text = "".join(part + operator for part, operator in zip(sums, operators, strict=True))
        reference = formulaic.model_matrix(f"0 + {text}", frame)
        expected = {frozenset(name.split(":")): reference[name] for name in reference}
        formula, columns = fit_formula(text, frame)
        assert len(columns) == len(expected)
        assert_allclose(
            columns, [expected[frozenset(name.split(":"))] for name in formula.column_names]
        )


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("I(price / income - 2 * time ** -1)", lambda t: t.price / t.income - 2 / t.time),
        ("{price // 2 + price % 2}", lambda t: t.price // 2 + t.price % 2),
        ("sin(2 * np.pi * time)", lambda t: np.sin(2 * np.pi * t.time)),
        ("np.maximum(price - 5, 0)", lambda t: (t.price - 5).clip(lower=0)),
        ("np.where(seats > 2, log(seats - 2), 0)", lambda t: (t.seats > 2) * np.log(8)),
        ("I(3 < price <= 6)", lambda t: t.price.between(3, 6)),
        ("I((price > 3) + (time > 3))", lambda t: 1 * (t.price > 3) + 1 * (t.time > 3)),
        ("I((price > 3) & ~(time > 3))", lambda t: (t.price > 3) & (t.time <= 3)),
        ("I(mode == 'car' or not price > 3)", lambda t: (t["mode"] == "car") | (t.price <= 3)),
        ("I('car' != mode):price", lambda t: (t["mode"] != "car") * t.price),
        ("I(mode not in ['car', 'bus'])", lambda t: t["mode"] == "train"),
        ("I(seats in (2, 3))", lambda t: t.seats == 2),
        ("I(mode == last)", lambda t: t["mode"] == t["last"]),
        ("center(price)", lambda t: t.price - t.price.mean()),
        ("scale(price)", lambda t: (t.price - t.price.mean()) / t.price.std()),
        (
            "I(center(price) * scale(center(time), center=False))",
            lambda t: (t.price - t.price.mean()) * (t.time - t.time.mean()) / t.time.std(),
        ),
    ],
)
def test_expressions_match_pandas(trips, text, expected):
    formula, columns = fit_formula(text, trips)
    assert_allclose(columns, [expected(trips)], atol=1e-12)
    assert_allclose(
        reload_formula(formula).compute_columns(trips[5:6], format_rows), columns[:, 5:6]
    )


@pytest.mark.parametrize(
    "text",
    [
        "standardize(price)",
        "scale(price, center=2, scale=4)",
        "poly(price, 3)",
        "poly(price, degree=2, raw=True)",
        "poly(center(np.log(price)), 2)",
        "bs(price, df=5)",
        "bs(price, knots=[3, 5], degree=1, include_intercept=True, extrapolation='clip')",
        "cr(price, df=4)",
        "cr(price, df=4, constraints='center')",
        "cc(price, df=3, lower_bound=-1, upper_bound=10)",
    ],
)
def test_serialization_preserves_transform_state(trips, text):
    formula, columns = fit_formula(text, trips)
    reference = formulaic.model_matrix(f"0 + {text}", trips, ensure_full_rank=False)
    assert_allclose(columns, reference.to_numpy().T, atol=1e-12)
    new = pd.DataFrame({"price": [4.0, 4.5]})
    expected = reference.model_spec.get_model_matrix(new).to_numpy().T
    for copy in (reload_formula(formula), pickle.loads(pickle.dumps(formula))):
        assert copy == formula and hash(copy) == hash(formula)
        assert_allclose(copy.compute_columns(new, format_rows), expected, atol=1e-12)


def test_b_splines_match_scipy(trips):
    knots = [0] * 4 + [4, 6] + [10] * 4
    expected = BSpline.design_matrix(trips.price, knots, 3).toarray().T[1:]
    formula, columns = fit_formula("bs(price, knots=[4, 6], lower_bound=0, upper_bound=10)", trips)
    assert_allclose(columns, expected, atol=1e-12)
    assert not any(formula.is_reference)


def test_partition_of_unity_basis_has_a_reference_column(trips):
    formula, columns = fit_formula("cr(price, df=3)", trips)
    assert_allclose(columns.sum(axis=0), 1)
    assert formula.is_reference == (True, False, False)
    assert not any(formula.is_level)


@pytest.mark.parametrize(
    "factor",
    [
        'C(mode, Treatment("car"))',
        "C(mode, contr.treatment('car'))",
        "C(mode, contrasts=contr.treatment(base='car'))",
        "C(mode, Treatment(reference='car'))",
        "C(mode, levels=['car', 'tram', 'bus', 'train'])",
    ],
)
def test_reference_level_applies_to_every_term(trips, factor):
    formula = reload_formula(fit_formula(f"income:mode + {factor}", trips)[0])
    references = np.array(formula.column_names)[list(formula.is_reference)]
    assert references.tolist() == ["income:mode[car]", "mode[car]"]


@pytest.mark.parametrize(
    ("values", "levels"),
    [
        (pd.Series([10, 2, 10]), (2, 10)),
        (pd.Series([10, 2, 10], dtype="Int64"), (2, 10)),
        (pd.Series([2.5, 1.0, 2.5]), (1, 2.5)),
        (pd.Series([True, False, True]), (False, True)),
        (pd.Series(["007", "002", "007"]), ("002", "007")),
        (pd.Series(["none", np.int64(3), "none"], dtype=object), (3, "none")),
        (pd.Series(["b", "a", "b"], dtype="large_string[pyarrow]"), ("a", "b")),
        (pd.Categorical(["hi", "lo", "hi"], ["unused", "lo", "hi"]), ("lo", "hi")),
        (pd.cut([15, 7, 15], [5, 10, 20]), ("(5, 10]", "(10, 20]")),
    ],
)
def test_levels_preserve_type_and_order(values, levels):
    frame = pd.DataFrame({"x": values})
    formula = reload_formula(fit_formula("x", frame, categorical=["x"])[0])
    assert repr(formula.levels) == repr({"x": levels})
    assert_array_equal(formula.compute_columns(frame, format_rows), [[0, 1, 0], [1, 0, 1]])
    assert_array_equal(formula.compute_columns(frame[:1], format_rows), [[0], [1]])
    assert formula.compute_columns(frame[:0], format_rows).shape == (2, 0)


def test_training_levels_apply_to_any_new_dtype(trips):
    formula, _ = fit_formula("mode + C(seats)", trips)
    new = pd.DataFrame({"mode": pd.Categorical(["car"], ["ship", "car"]), "seats": [10.0]})
    assert_array_equal(formula.compute_columns(new, format_rows).T, [[0, 1, 0, 0, 1]])


def test_numeric_categoricals_and_declared_conditions_are_factors():
    frame = pd.DataFrame({"x": pd.Categorical([1, 4])})
    formula, columns = fit_formula("x + sqrt(x) + C(x > 2)", frame)
    assert formula.column_names == ("x[1]", "x[4]", "sqrt(x)", "C(x > 2)[False]", "C(x > 2)[True]")
    assert_array_equal(columns, [[1, 0], [0, 1], [1, 2], [1, 0], [0, 1]])


@pytest.mark.parametrize(
    "values",
    [
        *(
            pd.Series([1, 0, 1]).astype(dtype)
            for dtype in ["uint8", "float32", "Int64", "Float64", "bool", "boolean", "object"]
        ),
        *(pd.Series([1, 0, 1]).astype(f"{name}[pyarrow]") for name in ["int8", "double", "bool"]),
        pd.Series([Decimal(1), Decimal(0), Decimal(1)]),
        pd.Series([1, 0.0, np.float32(1)], dtype=object),
        pd.Series([True, 0, 1.0], dtype=object),
    ],
    ids=lambda values: str(values.dtype),
)
def test_every_numeric_dtype_is_read_as_numbers(values):
    formula, columns = fit_formula("x + I(-x * 300)", pd.DataFrame({"x": values}))
    assert not any(formula.is_level)
    assert_array_equal(columns, [[1, 0, 1], [-300, 0, -300]])


PLAIN_NAMES = [
    "b",
    "C",
    "I",
    "np",
    "center",
    "log",
    "chain",
    "class",
    "lambda",
    "cost.car",
    "coût",
    "µg",
    "价格",
    "_q_61",
]
QUOTED_NAMES = ["travel time", "price ($)", "a:b", "2020", "1", "it's", 'say "x', "a\\", "in", "~"]


@pytest.mark.parametrize(
    ("name", "source"),
    [(name, name) for name in PLAIN_NAMES] + [(name, f"`{name}`") for name in QUOTED_NAMES],
)
def test_any_column_name_is_supported(name, source):
    frame = pd.DataFrame({name: [1, 3]})
    formula = reload_formula(
        fit_formula(f"{source} + np.log({source}) + center({source})", frame)[0]
    )
    assert formula.column_names == (name, f"np.log({name})", f"center({name})")
    assert formula.variables == (name,)
    assert_allclose(formula.compute_columns(frame, format_rows), [[1, 3], np.log([1, 3]), [-1, 1]])
    assert fit_formula(f"C({source})", frame)[0].column_names == (f"{name}[1]", f"{name}[3]")


@pytest.mark.parametrize("level", ["z (own", "z`s", "z's", "z}", "z ~ 1", "zü"])
def test_any_level_can_be_quoted(level):
    frame = pd.DataFrame({"x": ["a", level]})
    formula, columns = fit_formula(f'C(x, Treatment("{level}")) + I(x == "{level}")', frame)
    assert formula.is_reference == (False, True, False)
    assert_array_equal(columns, [[1, 0], [0, 1], [0, 1]])


def test_mutating_results_leaves_formula_and_frame_unchanged(trips):
    before = trips.copy()
    formula, columns = fit_formula("price + poly(time, 2) + mode", trips)
    expected = columns.copy()
    columns[:] = 0
    formula.levels.clear()
    formula.to_dict()["factors"][1]["states"][0]["alpha"][0] = 0
    with pytest.raises(dataclasses.FrozenInstanceError):
        formula.text = "time"
    pd.testing.assert_frame_equal(trips, before)
    assert_array_equal(formula.compute_columns(trips, format_rows), expected)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("price:time + time:price", ["time:price"]),
        ("price:time + income", ["price:time", "income"]),
        ("(price + time) ** 2", ["price", "time", "price:time"]),
        ("price:1 + time - price", ["time"]),
    ],
)
def test_term_order_and_spelling_match_saved_fits(trips, text, expected):
    """A saved fit's encodings are indexed by this order, which differs from formulaic's."""
    assert list(fit_formula(text, trips)[0].column_names) == expected
