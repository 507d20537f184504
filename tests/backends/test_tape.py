"""A tape against PyTensor's own evaluation, at a point other than the one that recorded it."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
from pytensor.gradient import disconnected_grad

from bayes_gpua.backends import tape
from bayes_gpua.backends.log_density import LogDensity, build_interpreted_function

SIZE = 12
MATRIX = np.random.default_rng(0).normal(size=(4, 5))
EXPRESSIONS = {
    "arithmetic": lambda x: -x * x[::-1] / (2 + x**2) - x[3] + (3 + x) ** x[0] + pt.sqr(x),
    "functions": lambda x: pt.log1p(pt.erfc(x)) + pt.log(pt.sqrt(pt.exp(x))) * pt.tanh(pt.expm1(x)),
    "comparisons": lambda x: pt.switch(x < 0.1, abs(x), pt.maximum(x, 0.3)) * (x <= x[2]),
    "minimum": lambda x: pt.minimum(x, x[::-1] / 2) * (x > 0),
    "products": lambda x: pt.dot(MATRIX.T, x.reshape((3, 4)).T) @ x[:9].reshape((3, 3)).T,
    "batched product": lambda x: x.reshape((3, 1, 4)) @ MATRIX,
    "empty product": lambda x: x[:0] @ MATRIX[:0] + x[:5],
    "reductions": lambda x: x.reshape((3, 4)).sum(axis=0) * x.reshape((4, 3)).max(axis=1),
    "repeated indices": lambda x: x[[5, 0, 5, 7]] * x[1:8:2],
    "increments": lambda x: (x**2)[[1, 1, 4]].inc(x[:3])[2:5].set(x[0]),
    "concatenation": lambda x: pt.concatenate([x[:4], MATRIX[:, 0], pt.stack([x[7], 2.0])]),
    "lookup": lambda x: pt.take(MATRIX[0], search_knots(x)) * pt.clip(x, -0.2, 0.3),
    "scalar lookup": lambda x: pt.take(MATRIX[0], search_knots(x)[3]) * x,
    "inner graphs": lambda x: pt.special.log_softmax(x.reshape((3, 4)), axis=1).ravel(),
    "shape of a variable": lambda x: pt.logaddexp(x, 1) * pt.ones_like(pt.exp(x)) / x.shape[0],
}


def search_knots(x):
    return pt.searchsorted(np.array([-0.4, 0, 0.2, 0.4]), disconnected_grad(x))


def build_outputs(expression):
    point = pt.dvector()
    values = expression(point).ravel()
    density = (values * pt.arange(1, 1 + values.size)).sum()
    return point, [density, pt.grad(density, point)]


def record_expression(expression):
    point, outputs = build_outputs(expression)
    return tape.record_density(tape.build_flat_graph([point], outputs), np.zeros(SIZE), [])


@pytest.mark.parametrize("expression", EXPRESSIONS.values(), ids=EXPRESSIONS)
def test_value_and_gradient_match_pytensor(expression):
    point, outputs = build_outputs(expression)
    graph = tape.build_flat_graph([point], outputs)
    sample = np.random.default_rng(1).normal(0, 0.5, SIZE)
    expected = build_interpreted_function(graph.inputs, graph.outputs)(sample)
    actual = tape.record_density(graph, np.zeros(SIZE), [])(sample)
    np.testing.assert_allclose(np.hstack(actual), np.hstack(expected), rtol=1e-12, atol=1e-12)


@pytest.mark.parametrize("expression", [lambda x: x[x > 0], lambda x: x * x[x > 0].size])
def test_shape_that_depends_on_the_point_is_rejected(expression):
    with pytest.raises(tape.UnsupportedGraphError):
        record_expression(expression)


def test_threads_share_a_tape():
    density = record_expression(lambda x: pt.exp(x[:, None] * np.linspace(0, 1, 2000)))
    points = np.random.default_rng(0).normal(size=(100, SIZE))
    with ThreadPoolExecutor(4) as pool:
        actual = [*pool.map(lambda x: density(x)[0], points)]
    assert actual == pytest.approx([density(x)[0] for x in points], rel=1e-12)


@pytest.mark.slow
def test_graph_over_the_workspace_limit_is_compiled(monkeypatch):
    monkeypatch.setattr(tape, "MAX_WORKSPACE_SIZE", 0)
    with pm.Model() as model:
        pm.Normal("x", [1.0, 2.0], 2.0)
    np.testing.assert_allclose(LogDensity(model)(np.zeros(2))[1], [0.25, 0.5])
