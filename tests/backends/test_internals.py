"""The undocumented parts of other libraries that `bayes_gpua.backends` relies on.

If one of these tests fails after an upgrade, adapt the module that it names, and then raise the
library's version cap in pyproject.toml.
"""

import ast
import dataclasses
import inspect
import pkgutil
from pathlib import Path

import numpy as np
import pytest

import bayes_gpua
from bayes_gpua.backends.nutpie_sampler import run_nutpie

PACKAGE_DIRECTORY = Path(bayes_gpua.__file__).parent
INTERNAL_MODULES = (
    "pytensor.link",
    "pytensor.compile",
    "pytensor.graph",
    "pymc.logprob",
    "nutpie.",
)


def list_internal_imports():
    for path in sorted(PACKAGE_DIRECTORY.rglob("*.py")):
        for node in ast.walk(ast.parse(path.read_text("utf-8"))):
            if isinstance(node, ast.ImportFrom) and node.module.startswith(INTERNAL_MODULES):
                yield from ((path, f"{node.module}:{alias.name}") for alias in node.names)


def test_only_the_backends_import_internals():
    assert {path.parent.name for path, _ in list_internal_imports()} == {"backends"}


def test_every_imported_internal_exists():
    for path, name in list_internal_imports():
        try:
            pkgutil.resolve_name(name)
        except (ImportError, AttributeError) as error:
            pytest.fail(f"backends/{path.name} imports {name}, which has moved: {error}")


def test_nutpie_model_has_the_fields_that_c_function_fills():
    from nutpie.compile_pymc import CompiledPyMCModel

    from bayes_gpua.backends.c_function import CompiledLogDensity

    source = inspect.getsource(CompiledLogDensity.build_nutpie_model)
    required = [
        x.name for x in dataclasses.fields(CompiledPyMCModel) if x.default is dataclasses.MISSING
    ]
    missing = [name for name in required if f" {name}=" not in source]
    assert not missing, "nutpie's CompiledPyMCModel has new fields: adapt backends/c_function.py"


def test_numba_linker_passes_a_function_and_its_cache_key():
    import pytensor
    import pytensor.tensor as pt

    from bayes_gpua.backends.log_density import _COMPILED_MODE

    point = pt.dvector()
    function, cache_key = pytensor.function([point], point * 3, mode=_COMPILED_MODE).vm.jit_fn
    message = "PyTensor's NumbaLinker has changed: adapt backends/log_density.py"
    assert callable(function), message
    assert isinstance(cache_key, str), message


def test_numba_uses_the_package_cache_locator():
    from bayes_gpua.kernels.disk_cache import SOURCE_DIGEST
    from bayes_gpua.kernels.elementary import exp

    message = "numba's cache locators have changed: adapt kernels/disk_cache.py"
    assert exp.stats.cache_path.endswith(SOURCE_DIGEST), message


def test_pytensor_caches_graphs_by_kernel_version():
    import numba
    from pytensor.link.numba.cache import compile_numba_function_src

    from bayes_gpua.backends.c_function import SOURCE_DIGEST, use_versioned_cache

    with use_versioned_cache():
        function = compile_numba_function_src("def f(): pass", "f", cache_key="key")
        path = numba.njit(cache=True)(function).stats.cache_path
    message = "PyTensor's NUMBA_CACHE_PATH has changed: adapt backends/log_density.py"
    assert str(path).endswith(SOURCE_DIGEST), message


def compute_normal_density(point):
    return -point @ point / 2, -point


def sample_normal(expand=None, **options):
    settings = {"draws": 50, "tune": 50, "chains": 1, "seed": 0, "progress_bar": False}
    return run_nutpie(compute_normal_density, np.zeros(3), 0.5, expand, **settings, **options)


def test_nutpie_has_exact_normal_trajectories():
    _, statistics = sample_normal(exact_normal_trajectory=True, max_step_size=1.25)
    # Exact steps have no energy error on a standard normal, so the step size reaches its limit.
    assert statistics["step_size"].mean() == pytest.approx(1.25, rel=0.1), (
        "nutpie's unlisted sampler options have changed: adapt inference/methods/nuts.py"
    )


def test_nan_draws_raise_a_model_error():
    with pytest.raises(bayes_gpua.ModelError, match="NaN draws"):
        sample_normal(lambda point: {"point": point * np.nan})
