"""`build_design_matrix`, `compute_gpua_utility` and `Choice` inside a user's PyMC model."""

import numpy as np
import pandas as pd
import pymc as pm
import pytensor.tensor as pt
import pytest
from scipy.special import log_softmax

import bayes_gpua as bg
from bayes_gpua.backends.log_density import build_interpreted_function
from tests import reference_gpua
from tests.models.pymc_helpers import INTERPRETED

COLUMNS = ["price", "quality"]
FORMULA = "price + quality"
ROLES = {"task": "task", "option": "option", "count": "count"}
FRAME = reference_gpua.build_ragged_frame(0, task_count=12)


@pytest.fixture(scope="module")
def data():
    """Ragged sets with counts, weights, phantoms and "none"."""
    frame = pd.concat([FRAME, FRAME.drop_duplicates("task").assign(option="none", count=1)])
    task = frame["task"].str[1:].astype(int)
    frame = frame.assign(weight=1 + task % 3, phantom=(frame["count"] == 0) & (task % 2 == 0))
    return bg.ChoiceData.from_long(
        frame, **ROLES, weight="weight", phantom="phantom", outside="none"
    )


def split_rows(data):
    return np.split(np.arange(data.n_rows), data.starts[1:-1])


def compute_reference_utility(value, x, data, eta, xi):
    utility = value.copy()
    for rows in split_rows(data):
        inside = rows[~data.is_outside[rows]]
        utility[inside] = (
            reference_gpua.compute_hat_matrix(x[inside] * np.sqrt(xi), eta, 1) @ value[inside]
        )
    return utility


def compute_reference_log_probabilities(utility, data):
    masked = np.where(data.is_phantom, -np.inf, utility)
    return np.concatenate([log_softmax(masked[rows]) for rows in split_rows(data)])


def build_manual_model(data, formula, declare_parameters):
    x = bg.build_design_matrix(data, formula)
    with pm.Model() as model:
        b, w, eta, xi = declare_parameters(x.shape[1])
        utility = bg.compute_gpua_utility(b + x.to_numpy() @ w, x, data, eta=eta, xi=xi)
        bg.Choice("choice", utility=utility, data=data)
    return model


def declare_learned_parameters(column_count):
    b, w = pm.Normal("b", 0, 5), pm.Normal("w", 0, 1, shape=column_count)
    return b, w, pm.LogNormal("eta", np.log(0.5), 0.5), pm.LogNormal("xi", 0, 0.5)


def test_design_matrix_is_standardized_by_choice_counts():
    data = bg.ChoiceData.from_long(FRAME, **ROLES)
    x = bg.build_design_matrix(data, FORMULA)
    assert x.columns.tolist() == COLUMNS
    assert x.index.equals(data.frame.index)
    np.testing.assert_allclose(x, reference_gpua.standardize_columns(data.frame, COLUMNS)[0])
    first_task = bg.build_design_matrix(data.subset([0]), FORMULA, reference=data)
    np.testing.assert_allclose(first_task, x[: data.sizes[0]])


def test_design_matrix_is_standardized_within_groups():
    frame = FRAME.assign(product=FRAME["task"].str.len())
    data = bg.ChoiceData.from_long(frame, **ROLES, group="product")
    x = bg.build_design_matrix(data, FORMULA).to_numpy()
    for rows in data.frame.groupby("product").indices.values():
        expected = reference_gpua.standardize_columns(data.frame.iloc[rows], COLUMNS)[0]
        np.testing.assert_allclose(x[rows], expected)


@pytest.mark.parametrize("xi", [0.7, [0.3, 2.0]])
def test_utility_matches_equation_6(data, xi):
    x, value = bg.build_design_matrix(data, FORMULA), np.cos(np.arange(data.n_rows))
    actual = bg.compute_gpua_utility(value, x, data, eta=0.2, xi=xi)
    np.testing.assert_allclose(
        actual, compute_reference_utility(value, x.to_numpy(), data, 0.2, xi)
    )


def test_likelihood_and_gradient_in_every_input_match_reference(data):
    def compute_reference(value, x, eta, xi):
        utility = compute_reference_utility(value, x, data, eta, xi)
        is_chosen, weights = data.counts > 0, data.counts * data.weights[data.task_of_row]
        return weights[is_chosen] @ compute_reference_log_probabilities(utility, data)[is_chosen]

    value, x, eta, xi = inputs = [pt.dvector(), pt.dmatrix(), pt.dscalar(), pt.dvector()]
    utility = bg.compute_gpua_utility(value, x, data, eta=eta, xi=xi)
    logp = pm.logp(bg.Choice.dist(utility, data), data.chosen_indices).sum()
    rng, shapes = np.random.default_rng(0), [data.n_rows, (data.n_rows, 2), (), 2]
    point = [rng.uniform(0.2, 2, shape) for shape in shapes]
    total, *gradients = build_interpreted_function(inputs, [logp, *pt.grad(logp, inputs)])(*point)
    assert total == pytest.approx(compute_reference(*point))
    for index, gradient in enumerate(gradients):
        step = 1e-6 * rng.normal(size=shapes[index])
        upper, lower = (
            compute_reference(*point[:index], point[index] + x, *point[index + 1 :])
            for x in (step, -step)
        )
        assert 2 * (gradient * step).sum() == pytest.approx(upper - lower, rel=1e-5)


def test_draws_follow_the_probabilities(data):
    utility, scenarios = np.cos(np.arange(data.n_rows)), data.with_counts(None)
    with pm.Model() as model:
        choice = bg.Choice("choice", utility, scenarios)
    assert model.free_RVs == [choice]
    rows = pm.draw(choice, 2000, random_seed=0, **INTERPRETED["compile_kwargs"]) + data.starts[:-1]
    shares = np.bincount(rows.ravel(), minlength=data.n_rows) / 2000
    np.testing.assert_allclose(
        shares, np.exp(compute_reference_log_probabilities(utility, data)), atol=0.04
    )
    assert not shares[data.is_phantom].any()


def test_index_outside_the_task_has_zero_probability(data):
    indices = np.r_[-1, 99, data.chosen_indices[2:]]
    logp = pm.logp(bg.Choice.dist(np.zeros(data.n_rows), data), indices).eval(
        **INTERPRETED["compile_kwargs"]
    )
    assert np.isinf(logp).tolist() == [True, True] + [False] * (data.n_choices - 2)


def test_two_studies_share_a_model():
    with pm.Model() as model:
        b = pm.Normal("b")
        for name, data in {"pc": bg.datasets.pc(), "speakers": bg.datasets.speakers()}.items():
            x = pm.Data(f"{name}_x", bg.build_design_matrix(data, data.frame.columns[2]))
            bg.Choice(name, bg.compute_gpua_utility(b, x, data, eta=0.1, xi=[b**2]), data)
    assert [len(model.coords[f"{x}_observation"]) for x in ("pc", "speakers")] == [1088, 972]


def test_find_map_gives_the_published_convex_fit():
    model = build_manual_model(
        bg.datasets.pc(), "cpu + memory", lambda n: (pm.Flat("b"), pm.Normal("w", shape=n), 0.1, 1)
    )
    mode = pm.find_MAP(
        model=model, jitter=False, return_inferencedata=True, progressbar=False, **INTERPRETED
    )
    actual = [mode.posterior["b"].item(), *mode.posterior["w"].values.ravel()]
    np.testing.assert_allclose(actual, [13.6625, 0.21749, -0.21749], rtol=1e-3)


@pytest.mark.slow
def test_jax_matches_numba(data):
    model = build_manual_model(data, FORMULA, declare_learned_parameters)
    point = {x.name: np.full(x.type.shape, 0.3) for x in model.value_vars}
    actual, expected = (model.compile_dlogp(mode=x)(point) for x in ("JAX", "FAST_COMPILE"))
    np.testing.assert_allclose(actual, expected)


@pytest.mark.slow
def test_nuts_agrees_with_gpua_under_the_same_priors():
    data = bg.ChoiceData.from_long(reference_gpua.build_ragged_frame(1, task_count=60), **ROLES)
    scales = reference_gpua.standardize_columns(data.frame, COLUMNS)[1]
    priors = {"b": bg.Normal(0, 5), "w": bg.Normal(0, 1 / scales)}
    priors |= {"eta": bg.LogNormal(0.5, 0.5), "xi": bg.LogNormal(1, 0.5)}
    model = bg.GPUA(FORMULA, features=bg.Linear(), priors=priors)
    expected = model.fit(data, seed=1, progress=False).summary()
    manual = build_manual_model(data, FORMULA, declare_learned_parameters)
    posterior = pm.sample(
        model=manual, chains=4, cores=1, random_seed=1, progressbar=False
    ).posterior
    draws = np.dstack([posterior["b"], posterior["w"] / scales, posterior["eta"], posterior["xi"]])
    np.testing.assert_allclose(
        (draws.mean(axis=(0, 1)) - expected["estimate"]) / expected["sd"], 0, atol=0.12
    )
    np.testing.assert_allclose(draws.std(axis=(0, 1)), expected["sd"], rtol=0.12)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"value": np.ones((9, 1))}, r"value has the shape \(9, 1\), and needs \(9,\)"),
        ({"x": np.ones((2, 9))}, r"x has the shape \(2, 9\), and needs \(9, any\)"),
        ({"x": np.full(9, np.nan)}, "x has missing"),
        ({"eta": 0}, "eta must be positive"),
        ({"xi": [1, 2]}, r"xi has the shape \(2,\)"),
        ({"xi": -1}, "xi must not be negative"),
        ({"data": FRAME}, "must be ChoiceData"),
    ],
)
def test_invalid_argument_is_named(arguments, message):
    defaults = {"value": 1, "x": np.arange(9), "data": bg.datasets.pc(), "eta": 1, "xi": 1}
    with pytest.raises(bg.BayesGpuaError, match=message):
        bg.compute_gpua_utility(**defaults | arguments)
