"""PYTENSOR_FLAGS=floatX=float32 changes no fit, and gives `build` single-precision variables."""

import numpy as np
import pytensor
import pytest

import bayes_gpua as bg
from bayes_gpua.backends.log_density import build_interpreted_function
from tests.models.test_compiled_nuts import CASES, FORMULA, build_panel_data

pytestmark = pytest.mark.filterwarnings("ignore::bayes_gpua.FitWarning")


def evaluate_built_model(model, data, dtype):
    with pytensor.config.change_flags(floatX=dtype):
        built = model.build(data)
        # PyMC's samplers reject any other dtype.
        assert {x.dtype for x in built.continuous_value_vars} == {dtype}
        function = build_interpreted_function(built.value_vars, [built.logp(), built.dlogp()])
        sizes = [np.shape(x) for x in built.initial_point().values()]
        values = zip(sizes, built.value_vars, strict=True)
        return np.hstack(function(*[np.full(size, 0.25, x.dtype) for size, x in values]))


DIFFERENTIABLE_CASES = [x for x in CASES if not isinstance(x[0], bg.Mallows)]


@pytest.mark.parametrize(
    ("model", "build_data"), DIFFERENTIABLE_CASES, ids=[repr(x) for x, _ in DIFFERENTIABLE_CASES]
)
def test_built_model_has_the_same_density_and_gradient(model, build_data):
    actual, expected = (
        evaluate_built_model(model, build_data(), x) for x in ("float32", "float64")
    )
    np.testing.assert_allclose(actual, expected, rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize("method", ["nuts", "map"])
def test_fit_is_identical(method):
    def compute_summary():
        settings = {"seed": 1, "draws": 50, "tune": 50, "chains": 1, "progress": False}
        return bg.MixedLogit(FORMULA).fit(build_panel_data(), method=method, **settings).summary()

    with pytensor.config.change_flags(floatX="float32"):
        actual = compute_summary()
    np.testing.assert_array_equal(actual["estimate"], compute_summary()["estimate"])
