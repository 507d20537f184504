"""Each kernel against NumPy, and each gradient against finite differences."""

import numpy as np
import pytensor.tensor as pt
import pytest
from scipy.optimize import approx_fprime
from scipy.special import log_softmax as scipy_log_softmax

from bayes_gpua.backends.log_density import build_interpreted_function
from bayes_gpua.inference.arrowhead import ArrowheadPreconditioner
from bayes_gpua.kernels import elementary
from bayes_gpua.kernels.indexed_sums import apply_person_coefficients, apply_sparse_map
from bayes_gpua.kernels.information import compute_within_task_scatter
from bayes_gpua.kernels.layout import TileLayout
from bayes_gpua.kernels.shrinkage import shrink_values
from bayes_gpua.kernels.softmax import (
    build_differenced_design,
    compute_logit_log_likelihood,
    log_softmax,
)

RNG = np.random.default_rng(0)
LAYOUT = TileLayout.from_sizes(np.array([1, 2, 2, 3, 3, 3, 6]))
ROW_COUNT, PAIR_COUNT = LAYOUT.row_count, len(LAYOUT.pair_rows[0])
DESIGN, COUNTS = RNG.normal(size=(3, ROW_COUNT)), RNG.integers(3, size=ROW_COUNT).astype(float)
PERSON = RNG.integers(4, size=LAYOUT.task_count)
INDEX = RNG.integers(5, size=(2, ROW_COUNT))
DIFFERENCED_DESIGN = build_differenced_design(DESIGN, LAYOUT)


def split_rows_by_task(layout):
    return [np.flatnonzero(layout.task_of_row == task) for task in range(layout.task_count)]


def test_exp_and_log_match_numpy():
    x = RNG.uniform(-200, 200, 2000)
    np.testing.assert_allclose([elementary.exp(a) for a in x], np.exp(x), rtol=1e-15)
    y = 1 + np.exp(x / 10)
    np.testing.assert_allclose([elementary.log(a) for a in y], np.log(y), rtol=1e-14)
    assert elementary.exp(-1e30) == 0
    assert np.isnan(elementary.exp(np.nan))


def test_layout_has_no_padding():
    layout = TileLayout.from_sizes(np.array([3] * 1000 + [200]))
    assert layout.row_count == 3200
    assert len(layout.pair_rows[0]) == 3000 + 200 * 199 // 2


def test_kernels_match_per_task_reference_across_tiles():
    layout = TileLayout.from_sizes(np.array([1] * 3 + [3] * 600 + [30] * 40))
    x, value = RNG.normal(size=(2, 2, layout.row_count))
    weight = RNG.random(layout.row_count)
    later, earlier = layout.pair_rows
    utility = shrink_values(value, ((x[:, later] - x[:, earlier]) ** 2).sum(axis=0), 0.3, layout)
    log_probs, scatter = log_softmax(500 * value, layout), 0
    for rows in split_rows_by_task(layout):
        kernel = np.exp(-((x[:, rows, None] - x[:, None, rows]) ** 2).sum(axis=0) / 2) / 0.3
        expected = value[:, rows] @ np.linalg.solve(np.eye(len(rows)) + kernel, kernel)
        np.testing.assert_allclose(utility[:, rows], expected, atol=1e-12)
        expected = scipy_log_softmax(500 * value[:, rows], axis=1)
        np.testing.assert_allclose(log_probs[:, rows], expected, atol=1e-11)
        centered = x[:, rows] - np.average(x[:, rows], axis=1, weights=weight[rows])[:, None]
        scatter += (centered * weight[rows]) @ centered.T
    np.testing.assert_allclose(compute_within_task_scatter(x, weight, layout), scatter)
    total = compute_logit_log_likelihood(
        np.array([0.5, -2]), build_differenced_design(x, layout), value[:1], weight, layout
    )
    assert total == pytest.approx(weight @ log_softmax([[0.5, -2]] @ x + value[:1], layout)[0])


@pytest.mark.parametrize(
    ("function", "size"),
    [
        (
            lambda p: shrink_values(
                p[: 2 * ROW_COUNT].reshape((2, ROW_COUNT)),
                p[-PAIR_COUNT - 1 : -1] + 2,
                p[-1],
                LAYOUT,
            ),
            2 * ROW_COUNT + PAIR_COUNT + 1,
        ),
        (lambda p: log_softmax(p.reshape((2, ROW_COUNT)), LAYOUT), 2 * ROW_COUNT),
        (
            lambda p: compute_logit_log_likelihood(
                p[:3], DIFFERENCED_DESIGN, p[None, 3:], COUNTS, LAYOUT
            ),
            3 + ROW_COUNT,
        ),
        (lambda p: apply_person_coefficients(p.reshape((2, 3, 4)), DESIGN, PERSON, LAYOUT), 24),
        (lambda p: apply_sparse_map(p.reshape((2, 5)), *INDEX, COUNTS, 6), 10),
    ],
    ids=["shrink", "log_softmax", "log_likelihood", "person_dot", "sparse_sum"],
)
def test_gradients_match_finite_differences(function, size):
    point, symbol = np.random.default_rng(1).uniform(0.5, 1.5, size), pt.dvector()
    gradient = build_interpreted_function(
        [symbol], pt.grad(pt.sin(function(symbol)).sum(), symbol)
    )(point)
    expected = approx_fprime(point, lambda p: np.sin(function(p)).sum(), 1e-7)
    np.testing.assert_allclose(gradient, expected, atol=1e-4)


def test_arrowhead_preconditioner_is_a_change_of_variables():
    rng = np.random.default_rng(2)
    factors = np.triu(rng.uniform(0.5, 1, (3, 2, 2)))
    derivatives = {1: 0.2 * np.triu(rng.normal(size=(3, 2, 2)))}
    preconditioner = ArrowheadPreconditioner.from_factors(
        rng.normal(size=8),
        np.tril(rng.random((2, 2))),
        rng.normal(size=(3, 2, 2)),
        factors,
        derivatives,
    )
    density = preconditioner.transform_density(lambda x: (-np.cosh(x).sum(), -np.sinh(x)))

    def estimate_jacobian(function, point):
        """Central differences, with a step well above the map's single-precision rounding error."""
        steps = 0.01 * np.eye(8)
        return np.array([function(point + x) - function(point - x) for x in steps]) / 0.02

    def compute_expected(point):
        return (
            -np.cosh(preconditioner(point)).sum()
            + np.linalg.slogdet(estimate_jacobian(preconditioner, point))[1]
        )

    a, b = 0.3 * rng.normal(size=(2, 8))
    assert density(a)[0] - density(b)[0] == pytest.approx(
        compute_expected(a) - compute_expected(b), abs=1e-4
    )
    np.testing.assert_allclose(
        density(a)[1], estimate_jacobian(lambda x: density(x)[0], a), atol=1e-3
    )


def test_shrinking_a_large_batch_equals_shrinking_each_vector():
    rng, layout = np.random.default_rng(0), TileLayout.from_sizes(np.array([1, 2, 5, 5, 5]))
    later, earlier = layout.pair_rows
    x, values = rng.normal(size=layout.row_count), rng.normal(size=(20, layout.row_count))
    arguments = ((x[later] - x[earlier]) ** 2, 0.3, layout)
    expected = np.concatenate([shrink_values(value[None], *arguments) for value in values])
    np.testing.assert_allclose(shrink_values(values, *arguments), expected, atol=1e-12)
