"""Sign and order constraints hold for every person, group and class, in every draw."""

import numpy as np
import pandas as pd
import pymc as pm
import pytest
from scipy.optimize import minimize

import bayes_gpua as bg
from tests.models.panel_helpers import generate_panel_frame, read_long_frame, softmax
from tests.models.pymc_helpers import INTERPRETED

SIZES = ["small", "medium", "large"]
CONSTRAINTS = {"x": "decreasing", "size": SIZES}
FORMULA = "x + y + size"


def simulate_frame(persons=60, tasks=6, options="abc", x_slope=0.3, worths=(0, 1, 0.6)):
    """Choices whose slope of x, and whose order of medium and large, violate `CONSTRAINTS`."""
    frame, rng = generate_panel_frame(persons, tasks, options), np.random.default_rng(1)
    sizes = rng.integers(3, size=len(frame))
    slopes = x_slope + 0.5 * rng.normal(size=persons)[frame["who"]] * (tasks > 1)
    utility = slopes * frame["x"] + frame["y"] + np.take(worths, sizes)
    utility = (utility + rng.gumbel(size=len(frame))).to_numpy().reshape(-1, len(options))
    chosen = (utility == utility.max(axis=1, keepdims=True)).ravel()
    return frame.assign(size=np.take(SIZES, sizes), chosen=chosen, market=frame["who"] % 2)


def read_choices(frame, **roles):
    return read_long_frame(frame, choice="chosen", **roles)


def assert_monotonic_predictions(fit, **columns):
    """In each draw and at each node, a lower x or a larger size is more probable."""
    ladder = [(x, "small") for x in np.linspace(3, -3, 13)] + [(-3, size) for size in SIZES[1:]]
    table = pd.DataFrame(ladder, columns=["x", "size"]).assign(y=0.0, option="a")
    table = pd.concat([table, table.assign(x=0.0, size="small", option="b")])
    table = table.assign(task=table.index, **columns).sort_values(["task", "option"])
    predictor = fit.choice_predictor(fit.read(table, choices=False))
    for draw in fit.draws("posterior", 25):
        probabilities = predictor.compute_node_probabilities(draw)[1][:, ::2]
        assert np.diff(probabilities).min() >= -1e-12


def test_mode_matches_constrained_maximum_likelihood():
    frame = simulate_frame(4000, 1)
    fit = bg.Logit(FORMULA, constraints=CONSTRAINTS).fit(read_choices(frame), method="map", seed=1)
    steps = [frame["size"] != "small", frame["size"] == "large"]
    x = np.column_stack([frame["x"], frame["y"], *steps])

    def compute_loss(w):
        return -np.log(softmax((x @ w).reshape(-1, 3)).ravel()[frame["chosen"]]).sum()

    bounds = [(None, 0), (None, None), (0, None), (0, None)]
    slope, y, medium, large = minimize(compute_loss, np.zeros(4), bounds=bounds).x
    expected = {"x": slope, "y": y, "size[medium]": -large, "size[small]": -medium - large}
    summary = fit.summary().loc[[f"w[{name}]" for name in expected]]
    np.testing.assert_allclose(summary["estimate"], list(expected.values()), atol=0.015)
    assert summary.loc["w[x]", "lower"] > -0.03  # The data exclude a large negative slope.


def test_inactive_constraints_leave_estimates_and_intervals_unchanged():
    data = read_choices(simulate_frame(2000, 1, x_slope=-0.7, worths=(0, 0.7, 1.5)))
    free, constrained = (
        bg.Logit(FORMULA, constraints=x).fit(data, method="map", seed=1).summary()
        for x in ({}, CONSTRAINTS)
    )
    np.testing.assert_allclose(constrained["estimate"], free["estimate"], atol=0.01)
    np.testing.assert_allclose(constrained["sd"], free["sd"], rtol=0.08)


@pytest.mark.filterwarnings("ignore::bayes_gpua.FitWarning")
@pytest.mark.parametrize(
    ("settings", "method"),
    [
        ({"features": bg.Smooth(6)}, "map"),
        ({"c": 0}, "laplace"),
        ({"tastes": bg.LatentClasses(2, starts=1)}, "map"),
        ({"tastes": bg.RandomTastes(correlated=True)}, "map"),
        pytest.param({"tastes": bg.RandomTastes()}, "nuts", marks=pytest.mark.slow),
    ],
)
def test_predictions_are_monotonic_after_loading(settings, method, tmp_path):
    data = read_choices(simulate_frame(), person="who")
    model = bg.Logit(FORMULA, constraints=CONSTRAINTS, **settings)
    model.fit(data, method=method, seed=1, draws=100, progress=False).save(tmp_path / "fit.nc")
    fit = bg.load(tmp_path / "fit.nc")
    assert fit.model == model
    assert_monotonic_predictions(fit, who=3)
    assert_monotonic_predictions(fit, who=-1)


@pytest.mark.parametrize("model_class", [bg.Logit, pytest.param(bg.GPUA, marks=pytest.mark.slow)])
def test_built_model_has_the_prior_of_fit(model_class):
    data = read_choices(simulate_frame(200, 1))
    model = model_class(FORMULA, features=bg.Linear(), constraints=CONSTRAINTS)
    built = pm.draw(model.build(data)["w"], 2000, random_seed=0, **INTERPRETED["compile_kwargs"])
    posterior, rng = model.resolve_defaults(data).build_posterior(data), np.random.default_rng(0)
    sampled = np.array([posterior.sample_prior(rng)[0]["w"] for _ in range(2000)])
    is_constrained = np.array(posterior.labels["w"]) != "y"
    logs = [np.log(-x[:, is_constrained]) for x in (built, sampled)]
    np.testing.assert_allclose(*(np.quantile(x, [0.2, 0.5, 0.8], axis=0) for x in logs), atol=0.2)


def test_no_group_reverses_a_constraint():
    data = read_choices(simulate_frame(400, 1), group="market")
    fit = bg.Logit(FORMULA, constraints=CONSTRAINTS).fit(data, method="map", seed=1)
    upper = bg.group_summary(fit).xs("w[x]", level="parameter")["upper"]
    assert (upper < 0).all()
    assert_monotonic_predictions(fit, market=1)


def test_smooth_features_fit_a_monotonic_curve():
    frame = generate_panel_frame(3000)
    utility = -2.0 * np.maximum(frame["x"], 0).to_numpy().reshape(-1, 3)
    noisy = utility + np.random.default_rng(1).gumbel(size=utility.shape)
    data = read_choices(frame.assign(chosen=(noisy == noisy.max(1, keepdims=True)).ravel()))
    model = bg.Logit("x", features=bg.Smooth(), constraints={"x": "decreasing"})
    fit = model.fit(data, method="map", seed=1, draws=100)
    worths = bg.part_worths(fit, levels={"x": [-1.5, -0.5, 1.5]}).table["estimate"]
    np.testing.assert_allclose(np.diff(worths), [0, -3], atol=0.35)


@pytest.mark.parametrize("nest_outside", [False, True])
def test_person_coefficients_are_ordered_and_reproduce_utilities(nest_outside):
    frame = simulate_frame(30, options="abcn")
    data = read_choices(frame, person="who", outside="n")
    model = bg.MixedLogit(FORMULA, constraints=CONSTRAINTS, nest_outside=nest_outside)
    fit = model.fit(data, method="map", seed=1, draws=20)
    predictor, draw = fit.predictor(), next(fit.draws("posterior"))
    w = pd.DataFrame(predictor.compute_person_coefficients(draw))
    assert (w["w[x]"] < 0).all()
    assert (w["w[size[small]]"] < w["w[size[medium]]"]).all()
    assert (w["w[size[medium]]"] < 0).all()

    w, x = w.iloc[frame["who"]].reset_index(drop=True), frame.join(pd.get_dummies(frame["size"]))
    columns = {"x": "x", "y": "y", "size[small]": "small", "size[medium]": "medium"}
    utility = sum(w[f"w[{label}]"] * x[name] for label, name in columns.items())
    inside = np.log(np.exp(utility.to_numpy().reshape(-1, 4)[:, :3]).sum(axis=1))
    expected = softmax(np.column_stack([draw.get("nest_scale", 1) * inside, w["outside"][::4]]))
    np.testing.assert_allclose(predictor.compute_probabilities(draw)[3::4], expected[:, 1])


@pytest.mark.filterwarnings("ignore::bayes_gpua.FitWarning")
@pytest.mark.parametrize(
    "model",
    [
        bg.GPUA(FORMULA, features=bg.Linear(), xi=1, tastes=None, constraints=CONSTRAINTS),
        bg.RandomRegret(FORMULA, tastes=bg.RandomTastes(["size"]), constraints=CONSTRAINTS),
        bg.ContextLogit(FORMULA, constraints=CONSTRAINTS),
    ],
    ids=lambda model: type(model).__name__,
)
def test_context_models_constrain_their_coefficients(model):
    data = read_choices(simulate_frame(30), person="who")
    w = model.fit(data, method="map", seed=1, draws=20).idata.posterior["w"]
    x, medium, small = (w.sel(w_dim=name) for name in ("x", "size[medium]", "size[small]"))
    assert ((x < 0) & (small < medium) & (medium < 0)).all()


@pytest.mark.filterwarnings("ignore::bayes_gpua.FitWarning")
@pytest.mark.parametrize(
    "model_class", [pytest.param(bg.MultiScaleGPUA, marks=pytest.mark.slow), bg.ContextLogit]
)
def test_context_terms_do_not_restore_a_reversed_slope(model_class):
    data = read_choices(simulate_frame(600, 1, x_slope=1.0))
    settings = {"scales": [0.5]} if model_class is bg.MultiScaleGPUA else {}
    model = model_class("x + y", constraints={"x": "decreasing"}, **settings)
    fit = model.fit(data, method="map", seed=1, draws=20)
    worths = bg.part_worths(fit, levels={"x": [-1, 1]}).table.loc["x", "estimate"]
    assert worths.iloc[1] - worths.iloc[0] < 0.05  # The data have 2.


@pytest.mark.parametrize(
    ("formula", "constraints", "row", "sign"),
    [
        ("np.exp(-x)", {"x": "decreasing"}, "w[np.exp(-x)]", 1),
        ("x", {"x": [3, 2, 1]}, "w[x]", -1),
        ("C(code)", {"code": "decreasing"}, "w[code[10]]", -1),
        ("ordered", {"ordered": "increasing"}, "w[ordered[large]]", 1),
        ("is_small", {"is_small": "positive"}, "w[is_small[yes]]", 1),
        ("x:C(market)", {"x:market": "negative"}, "w[x:market[1]]", -1),
    ],
)
def test_constraint_forms(formula, constraints, row, sign):
    frame = simulate_frame(300, 1)
    frame["code"] = frame["size"].map({"small": 2, "medium": 10, "large": 30})
    frame["ordered"] = pd.Categorical(frame["size"], SIZES, ordered=True)
    frame["is_small"] = np.where(frame["size"] == "small", "yes", "no")
    fit = bg.Logit(formula, constraints=constraints).fit(read_choices(frame), method="map", seed=1)
    assert (sign * fit.summary().loc[row, ["lower", "upper"]] > 0).all()


@pytest.mark.parametrize(
    ("formula", "settings", "message"),
    [
        ("x", {"constraints": ["x"]}, "maps each attribute"),
        ("x", {"constraints": {"x": "decrease"}}, "Did you mean 'decreasing'"),
        ("x", {"constraints": {"x": -1}}, "a list of its levels"),
        ("x", {"constraints": {"y": "negative"}}, "not an attribute"),
        ("x", {"constraints": {"x": [1, 3, 2]}}, r"Write C\(x\)"),
        ("x + x:y", {"constraints": {"x": "negative"}}, "several terms"),
        ("I(x**2)", {"constraints": {"x": "negative"}}, "not monotonic"),
        ("bs(x, df=4)", {"constraints": {"x": "negative"}}, "basis of several columns"),
        ("size", {"constraints": {"size": "increasing"}}, "no order"),
        ("size", {"constraints": {"size": ["small", "large"]}}, "each of its levels once"),
        ("x", {"constraints": {"x": "negative"}, "features": bg.Fourier()}, "Fourier"),
        ("x", {"constraints": {"x": "negative"}, "priors": {"w[x]": 1}}, "both a prior"),
        (
            "x",
            {"constraints": {"x": "negative"}, "tastes": bg.RandomTastes(lognormal={"x": 1})},
            "already makes x lognormal",
        ),
    ],
)
def test_invalid_constraints_are_rejected(formula, settings, message):
    with pytest.raises(bg.ModelError, match=message):
        bg.Logit(formula, **settings).fit(read_choices(simulate_frame(10)), method="map")
