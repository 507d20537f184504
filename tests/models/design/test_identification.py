"""Unidentified parameters are reported, and errors for invalid arguments give a remedy."""

import numpy as np
import pandas as pd
import pytest

import bayes_gpua as bg
from tests import reference_gpua
from tests.models import null_data

FRAME = reference_gpua.build_ragged_frame(0)


def read_counts(frame, **roles):
    return bg.ChoiceData.from_long(frame, task="task", option="option", count="count", **roles)


def fit_map(model, data):
    return model.fit(data, method="map", seed=0)


def test_collinearity_warns_with_prior_and_raises_without():
    data = read_counts(
        FRAME.assign(total=FRAME["price"] + 2 * FRAME["quality"], other=FRAME.index % 7)
    )
    formula = "price + quality + total + other"
    with pytest.warns(bg.FitWarning, match="^price, quality, total are collinear"):
        summary = fit_map(bg.Logit(formula), data).summary()
    assert summary.loc["w[price]", "lower"] < 0 < summary.loc["w[price]", "upper"]
    with pytest.raises(bg.NotIdentifiedError, match="collinear"):
        fit_map(bg.Logit(formula, c=0), data)


@pytest.mark.parametrize("column", ["winner", "rare"])
def test_separation_warns_with_prior_and_raises_without(column):
    frame = FRAME.assign(noise=np.random.default_rng(0).random(len(FRAME)))
    best = frame.groupby("task")["noise"].transform("max") == frame["noise"]
    frame = frame.assign(
        count=1 * best, winner=frame["noise"], rare=1 * (~best & (frame.index < 9))
    )
    with pytest.warns(bg.FitWarning, match=f"Separation: .*{column}"):
        fit_map(bg.GPUA(f"price + {column}"), read_counts(frame))
    with pytest.raises(bg.NotIdentifiedError, match=f"Separation: .*{column}"):
        fit_map(bg.Logit(f"price + {column}", c=0), read_counts(frame))


def test_unbounded_b_under_flat_prior_is_rejected():
    pc = bg.datasets.pc()
    only_middles = pc.with_counts([0, 50, 0] * 3)
    with pytest.raises(bg.NotIdentifiedError, match="no bound on b"):
        fit_map(bg.GPUA("cpu", features=bg.Linear(), eta=0.1, xi=1, c=1), only_middles)


def test_constant_column_is_rejected():
    with pytest.raises(bg.NotIdentifiedError, match="size is constant"):
        fit_map(bg.GPUA("price + size"), read_counts(FRAME.assign(size=0.1)))


def test_logit_rejects_trait_without_interaction():
    data = read_counts(FRAME.assign(income=FRAME["task"].str[1:].astype(int)))
    with pytest.raises(bg.NotIdentifiedError, match=r"income:C\(option\)"):
        fit_map(bg.Logit("price + income"), data)
    assert len(fit_map(bg.Logit("price + income:brand", c=0), data).summary()) == 3


def test_formula_with_response_column_is_rejected():
    with pytest.raises(bg.FormulaError, match="holds the choices"):
        fit_map(bg.Logit("price + count"), read_counts(FRAME))


def build_pair_tasks():
    return reference_gpua.build_ragged_frame(0, sizes=(2, 3)).rename(
        columns={"price": "x1", "quality": "x2"}
    )


def build_repeated_set():
    return pd.concat(
        [null_data.COMPROMISE_OPTIONS[1:4].assign(task=t, count=[30, 90, 40]) for t in range(3)]
    )


def build_equidistant_tasks():
    angles = np.arange(12)[:, None] * np.pi / 6 + np.arange(3) * 2 * np.pi / 3
    columns = {
        "x1": np.cos(angles).ravel(),
        "x2": np.sin(angles).ravel(),
        "count": np.arange(36) % 5 + 9,
    }
    frame = pd.DataFrame(columns).assign(task=np.arange(36) // 3, option=list("abc") * 12)
    return frame.assign(count=[10, 11, 12] * 12)


@pytest.mark.parametrize(
    ("frame", "reason"),
    [
        (build_pair_tasks, "more than two"),
        (build_repeated_set, "same choice set"),
        (build_equidistant_tasks, "equally far"),
    ],
)
@pytest.mark.parametrize("features", [bg.Smooth(), bg.Linear()])
def test_uninformative_choice_sets_leave_context_unidentified(frame, reason, features):
    data = read_counts(frame())
    with pytest.warns(bg.FitWarning, match=reason):
        result = fit_map(bg.GPUA("x1 + x2", features=features), data)
    assert result.summary().loc["b"].isna().all()
    assert np.isfinite(result.predict(null_data.COMPROMISE_OPTIONS)["probability"]).all()
    with pytest.raises(bg.NotIdentifiedError, match=reason):
        bg.context_effect(result, **null_data.CONTEXT_QUERY)
    with pytest.raises(bg.NotIdentifiedError, match=reason):
        bg.context_strength(result)
    with pytest.raises(bg.NotIdentifiedError, match=reason):
        fit_map(bg.GPUA("x1 + x2", features=bg.Linear(), eta=0.1, xi=1, c=1), data)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: bg.GPUA("price", eta=0), "eta must be a number above 0"),
        (lambda: bg.GPUA("price", c=-1), "c must be"),
        (lambda: bg.GPUA("price", features="linear"), r"Linear\(\)"),
        (lambda: bg.Logit("price", tastes="random"), r"RandomTastes\(\)"),
        (lambda: bg.Logit("price", priors={"w": "flat"}), "bg.Normal"),
        (
            lambda: fit_map(
                bg.Logit("price", priors={"w[prize]": bg.Normal(0, 1)}), read_counts(FRAME)
            ),
            r"mean 'w\[price",
        ),
        (
            lambda: fit_map(bg.GPUA("price", priors={"eta": bg.Normal(0, 1)}), read_counts(FRAME)),
            "positive",
        ),
        (
            lambda: fit_map(
                bg.MixedLogit("price", tastes=bg.RandomTastes("prize")), read_counts(FRAME)
            ),
            "mean 'price'",
        ),
        (lambda: bg.Logit("price").fit(read_counts(FRAME), method="nut"), "mean 'nuts'"),
        (lambda: bg.Logit("price").fit(FRAME), "from_long"),
        (lambda: bg.Logit("price").fit(read_counts(FRAME).with_counts(None)), "no choices"),
    ],
)
def test_invalid_arguments_raise_errors_with_remedies(call, message):
    with pytest.raises(bg.BayesGpuaError, match=message):
        call()


def test_user_priors_are_in_data_units():
    priors = {
        "w[price]": bg.Normal(0.5, 1e-5),
        "w[brand[y]]": bg.Normal(2, 1e-4),
        "b": bg.Normal(7, 1e-3),
    }
    summary = (
        fit_map(bg.GPUA("price + brand", priors=priors), read_counts(FRAME))
        .summary()
        .loc[list(priors)]
    )
    np.testing.assert_allclose(summary["estimate"], [0.5, 2, 7], rtol=1e-3)
    np.testing.assert_allclose(summary["sd"], [1e-5, 1e-4, 1e-3], rtol=0.02)


def build_job_frame(empty_cell):
    rng = np.random.default_rng(0)
    job = rng.choice(["cook", "pilot"], len(FRAME))
    school = rng.choice(["degree", "primary"], len(FRAME))
    is_empty = (job == empty_cell[0]) & (school == empty_cell[1])
    return FRAME.assign(
        job=np.where(is_empty, {"cook": "pilot"}.get(empty_cell[0], "cook"), job), school=school
    )


@pytest.mark.parametrize(
    "model",
    [
        bg.Logit("job*school"),
        bg.Logit("job*school", c=0),
        bg.Logit("job*school", tastes=bg.LatentClasses(2)),
        bg.GPUA("job*school", features=bg.Linear(), eta=0.1, xi=1),
    ],
)
def test_empty_interaction_cell_has_no_estimate(model):
    with pytest.warns(bg.FitWarning) as caught:
        summary = fit_map(model, read_counts(build_job_frame(("pilot", "primary")))).summary()
    assert any("no estimate of w[job[pilot]:school[primary]]" in str(x.message) for x in caught)
    assert (summary["estimate"].isna() == summary.index.str.contains(":")).all()


def test_empty_reference_cell_blanks_confounded_coefficients():
    with pytest.warns(bg.FitWarning) as caught:
        fit = fit_map(bg.Logit("job*school"), read_counts(build_job_frame(("cook", "primary"))))
    assert any("never have job[cook]:school[primary]" in str(x.message) for x in caught)
    assert fit.summary()["estimate"].isna().tolist() == [False, True, True]


def test_slope_of_free_option_has_no_estimate():
    data = read_counts(FRAME.assign(price=FRAME["price"] * (FRAME["option"] != "c")))
    with pytest.warns(bg.FitWarning, match=r"no estimate of w\[price:option\[c\]\]"):
        estimates = fit_map(bg.Logit("price:C(option)", c=0), data).summary()["estimate"]
    assert estimates.index[estimates.isna()].tolist() == ["w[price:option[c]]"]


@pytest.mark.parametrize("trait", ["income", "C(income)", "income*age"])
def test_star_interaction_with_trait_matches_explicit_formula(trait):
    number = FRAME["task"].str[1:].astype(int)
    data = read_counts(FRAME.assign(income=number % 3, age=number % 5))
    with pytest.warns(bg.FitWarning, match="no estimate of w.income.* cancels"):
        actual = fit_map(bg.Logit(f"price*{trait}", c=0), data).summary()["estimate"].dropna()
    expected = fit_map(bg.Logit(f"price + price:({trait})", c=0), data).summary()["estimate"]
    pd.testing.assert_series_equal(actual, expected)
