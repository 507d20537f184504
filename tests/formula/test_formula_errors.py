"""Invalid formulas, invalid tables and tampered files are rejected with a cause and a remedy."""

import re

import numpy as np
import pandas as pd
import pytest

from bayes_gpua.errors import FormulaError
from bayes_gpua.formula.formula import Formula
from tests.formula.helpers import format_rows

TRIPS = pd.DataFrame(
    {
        "price": [3.0, 0.0, 5.0, 8.0],
        "time": [1, 2, 3, 4],
        "mode": ["car", "bus", "car", "train"],
        "wait (min)": [1, 2, 1, 2],
    }
)


def fit_formula(text, frame=TRIPS, **options):
    return Formula.from_frame(text, frame, format_rows, **options)[0]


def expect_formula_error(*phrases):
    return pytest.raises(FormulaError, match="(?s)" + ".*".join(map(re.escape, phrases)))


@pytest.mark.parametrize(
    ("text", "phrases"),
    [
        ("np.log(Pirce)", ["'Pirce'", "Did you mean 'price'"]),
        ("np.lg(price)", ["np.lg", "Did you mean 'np.log'"]),
        ("price + wait (min)", ["backticks: `wait (min)`"]),
        ("np.log(wait (min))", ["backticks: `wait (min)`"]),
        ("chosen ~ price", ["left-hand side"]),
        ("price +", ["cannot be read"]),
        ("np.log(price", ["cannot be read"]),
        ("(price]", ["brackets"]),
        ("C(``)", ["backticks"]),
        ("price, time", ["cannot be read"]),
        (".", ["Name each"]),
        (["price"], ["A formula is text"]),
        ("price ** 2", ["I(price ** 2)"]),
        ("price ^ 2", ["I(price ** 2)"]),
        ("price * price", ["I(price ** 2)"]),
        ("I(price ^ 2)", ["**"]),
        ("price / time", ["I(a / b)"]),
        ("price | time", ["cannot join"]),
        ("price - time", ["time is not there", "I("]),
        ("-price", ["price is not there"]),
        ("2 * price", ["I(2 * price)"]),
        ("price:(0)", ["no terms"]),
        ("I(price > 1 & time < 3)", ["brackets"]),
        ("np.log(price)", ["np.log(price)", "rows [1]"]),
        ("scale(1 / price)", ["1 / price", "rows [1]"]),
        ("I(sqrt(price - 4) > 1)", ["sqrt(price - 4)", "rows [0, 1]"]),
        ("I(price * 1e200):I(time * 1e200)", ["not a finite number", "rows [0, 2, 3]"]),
        ("scale(price * 1e200)", ["overflows"]),
        ("np.log(mode)", ["'mode' should hold numbers"]),
        ("np.log(price, 2)", ["1 unnamed argument"]),
        ("scale(time * 0 + 0.1)", ["at least 2 different values"]),
        ("poly(time, 4)", ["at least 5 different values"]),
        ("poly(time, degre=2)", ["Did you mean 'degree'"]),
        ("cr(time)", ["cr(time) cannot be computed"]),
        ("I(2 * poly(time, 2))", ["several columns"]),
        ("I(mode == 'Car')", ["'Car'", "Did you mean 'car'"]),
        ("I(time == '1')", ["holds numbers"]),
        ("C(mode, contr.sum)", ["treatment contrasts only"]),
        ("C(mode, Helmert())", ["treatment contrasts only"]),
        ("C(mode, Treatment('bus', 'car'))", ["treatment contrasts only"]),
        ("C(mode, Treatment('ship'))", ["'ship'", "'bus', 'car', 'train'"]),
        ("C(mode, Treatment('bus')) + time:C(mode, Treatment('car'))", ["two ways"]),
        ("C(mode, levels=['bus', 'car'])", ["'train'", "rows [3]"]),
    ],
)
def test_invalid_formula_raises_with_a_remedy(text, phrases):
    with expect_formula_error(*phrases):
        fit_formula(text)


@pytest.mark.parametrize(
    ("values", "phrases"),
    [
        ([1.0, np.nan, 2.0], ["'x' is blank", "rows [1]"]),
        (pd.array([1, None, 2], "Int64"), ["'x' is blank", "rows [1]"]),
        (pd.array([True, None, False], "bool[pyarrow]"), ["'x' is blank", "rows [1]"]),
        (pd.array([1, pd.NA, None], object), ["'x' is blank", "rows [1, 2]"]),
        (pd.Categorical([1, None, 2]), ["'x' is blank", "rows [1]"]),
        (["a", None, "b"], ["'x' is blank", "rows [1]"]),
        (["a", " ", ""], ["'x' is blank", "rows [1, 2]"]),
        ([None, None], ["'x' is blank", "rows [0, 1]"]),
        ([1.0, np.inf], ["'x' is infinite", "rows [1]"]),
        (["$1,200", "$900"], ["'$1,200'", "rows [0, 1]", "C(x)"]),
        (pd.Categorical(["$1,200", "$900"]), ["'$1,200'"]),
        (["1.200,50 €", "9,90 €"], ["should hold numbers"]),
        (["CHF 1'200.-", "CHF 900.-"], ["should hold numbers"]),
        (["5%", "10 %"], ["should hold numbers"]),
        (["10", "20", "free", "10"], ["'free'", "rows [2]"]),
        ([10, 20.5, "n/a"], ["'n/a'", "rows [2]"]),
        (["10", "10", "10", "?", "tbc"], ["'?', 'tbc'", "rows [3, 4]"]),
        (["10", "20"], ["stored as text", "pd.to_numeric"]),
        ([f"user{n}" for n in range(300)], ["300 different labels", "C(x)"]),
        (pd.date_range("2020-01-01", periods=2), ["dates"]),
        ([[1], [2]], ["lists"]),
        (np.array([]), ["no rows"]),
    ],
)
def test_invalid_column_raises_with_its_rows(values, phrases):
    with expect_formula_error(*phrases):
        fit_formula("x", pd.DataFrame({"x": values}))


def test_declared_factor_skips_amount_and_identifier_checks():
    frame = pd.DataFrame({"x": [f"${n}" for n in range(300)]})
    assert (
        len(fit_formula("C(x)", frame).column_names)
        == len(fit_formula("x", frame, categorical=["x"]).column_names)
        == 300
    )


def test_labels_with_digits_are_categorical():
    assert fit_formula("x", pd.DataFrame({"x": ["16GB", "1st", "A4"]})).levels == {
        "x": ("16GB", "1st", "A4")
    }


def test_duplicate_column_names_are_rejected():
    with expect_formula_error("several columns named 'price'"):
        fit_formula("price", pd.concat([TRIPS, TRIPS], axis=1))
    with expect_formula_error("several columns named 'x[1]'"):
        fit_formula("C(x)", pd.DataFrame({"x": [1, "1"]}))


@pytest.mark.parametrize(
    ("text", "new", "phrases"),
    [
        ("mode", {"mode": ["car", "trian"]}, ["'trian'", "rows [1]", "Did you mean 'train'"]),
        ("C(time)", {"time": ["1.5"]}, ["not in the training data", "'1.5'"]),
        ("price", {"price": ["3", "5"]}, ["'price'", "stored as text"]),
        ("price", {"price": [3, "free"]}, ["'free'", "rows [1]"]),
        ("price", {"Price": [3]}, ["Did you mean 'Price'"]),
        ("I(time == 1)", {"time": ["1"]}, ["stored as text"]),
        ("bs(time, df=3)", {"time": [2, 9]}, ["between 1 and 4", "rows [1]", "clip"]),
    ],
)
def test_new_rows_inconsistent_with_training_are_rejected(text, new, phrases):
    formula = fit_formula(text)
    with expect_formula_error(*phrases):
        formula.compute_columns(pd.DataFrame(new), format_rows)


@pytest.mark.parametrize(
    "template",
    [
        "open('PATH', 'w')",
        "I(price + len(open('PATH', 'w').name))",
        "np.savetxt('PATH', price)",
        "price.to_csv('PATH')",
        "I(price).tofile('PATH')",
        "{__import__('pathlib').Path('PATH').touch()}",
        "C(mode, Treatment(open('PATH', 'w')))",
        "C(mode, levels=[open('PATH', 'w')])",
        "poly(price, degree=open('PATH', 'w'))",
        "I([open('PATH', 'w') for x in price])",
        "I((lambda: open('PATH', 'w'))())",
        "I(f'{price}')",
        "I((price + 1).__class__)",
        "I(price[0])",
        "I(*price)",
        "scale(price, **price)",
        "scale(price, _state=1)",
        "np.log(price, out=time)",
        "I('a' * 99999999999 == mode)",
        "I(time << 99999999999)",
        "poly(price, 1000000000)",
        "bs(price, df=1000000000)",
        "lag(price)",
    ],
)
def test_allowlist_applies_to_fitting_and_loading(template, tmp_path):
    text = template.replace("PATH", str(tmp_path / "created"))
    with pytest.raises(FormulaError):
        fit_formula(text)
    with pytest.raises(FormulaError):
        Formula.from_dict(fit_formula("price").to_dict() | {"text": text})
    assert not list(tmp_path.iterdir())


SUM = "(" + " + ".join(f"x{n}" for n in range(60)) + ")"


@pytest.mark.parametrize(
    ("text", "phrase"),
    [
        ("price + " * 2000 + "time", "limit is 10,000"),
        (f"{SUM} ** 9", "limit is 2,000"),
        (f"{SUM} ** 999999999999", "from 1 to 9"),
        (" * ".join(f"x{n}" for n in range(40)), "limit is 2,000"),
        (f"{SUM} ** 2" + ":1" * 4000, "too many interactions"),
        ("I(" + "-" * 100 + "price)", "60 deep"),
        ("I(" + "-" * 9000 + "price)", "cannot be read"),
        ("time+(" * 1400 + "price" + ")" * 1400, "cannot be read"),
        ("I(price * 9 ** 9 ** 9 ** 9)", "not a finite number"),
        ("I(price * " + "9" * 400 + ")", "too large"),
    ],
    ids=range(10),
)
def test_formula_size_limits_are_enforced(text, phrase):
    with expect_formula_error(phrase):
        fit_formula(text)


def test_long_formula_within_the_limits_is_accepted():
    names = [f"x{n}" for n in range(1500)]
    frame = pd.DataFrame(np.ones((2, 1500)), columns=names)
    assert fit_formula("+".join(names), frame).column_names == tuple(names)


def test_oversized_matrix_is_rejected_before_allocation():
    frame = pd.DataFrame({"a": np.arange(1_000_000) % 1500, "b": np.arange(1_000_000) % 2})
    with expect_formula_error("12.0 GB"):
        fit_formula("C(a)", frame)
    with expect_formula_error("3,000 columns", "limit is 2,000"):
        fit_formula("C(a):C(b)", frame[:1500])
    with expect_formula_error("Shorten the labels"):
        fit_formula("x", pd.DataFrame({"x": ["a" * 30_000]}))


@pytest.mark.parametrize(
    ("factor", "change"),
    [
        (0, {"levels": ["bus", "bus", "car"]}),
        (0, {"levels": [["bus"], "car", "train"]}),
        (0, {"levels": None}),
        (0, {"reference": 7}),
        (0, {"width": 10**12}),
        (1, {"width": "3"}),
        (1, {"states": []}),
        (1, {"states": [{}]}),
        (1, {"states": [{"lower_bound": 0, "upper_bound": 1, "knots": [0] * 10_000}]}),
        (1, {"states": [{"lower_bound": "a", "upper_bound": 1, "knots": [0, 1]}]}),
        (1, {"states": [{"lower_bound": np.nan, "upper_bound": 1, "knots": [0, 1]}]}),
    ],
)
def test_tampered_encoding_is_rejected(factor, change):
    saved = fit_formula("mode + bs(time, df=3)").to_dict()
    saved["factors"][factor] |= change
    with expect_formula_error("damaged"):
        Formula.from_dict(saved)


@pytest.mark.parametrize(
    "saved", [None, [], {}, {"text": 1, "factors": []}, {"text": "price", "factors": []}]
)
def test_malformed_saved_formula_is_rejected(saved):
    with expect_formula_error("damaged"):
        Formula.from_dict(saved)


def test_random_text_round_trips_or_raises_formula_error():
    rng = np.random.default_rng(0)
    tokens = "price time mode C( I( poly( scale( np.log( ) ) ( + + - * : ** , 0 1 2 . ` ' ~ { } ["
    tokens = [*tokens.split(), "]", " in ", "==", "%", "\\", " ", "|", "=", "None"]
    accepted_count = 0
    for _ in range(4000):
        try:
            formula = fit_formula("".join(rng.choice(tokens, rng.integers(1, 7))))
        except FormulaError:
            continue
        assert Formula.from_dict(formula.to_dict()).column_names == formula.column_names
        accepted_count += 1
    assert accepted_count > 50
