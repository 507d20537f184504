"""A compiled log density as a C function, which nutpie's threads call without the GIL.

Through Python, chains wait for the GIL at every gradient, which on a small model takes longer than
the gradient itself.
"""

import ctypes
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from typing import Any

import numba
import numpy as np
from numba.extending import intrinsic
from pytensor.link.numba import cache as numba_cache
from pytensor.link.numba.cache import compile_numba_function_src, hash_from_pickle_dump

from bayes_gpua.arrays import Floats
from bayes_gpua.io.cache_directories import prepare_versioned_directory
from bayes_gpua.kernels.disk_cache import SOURCE_DIGEST

_DOUBLE_POINTER = numba.types.CPointer(numba.float64)
_INT_POINTER = numba.types.CPointer(numba.int64)
_PYTENSOR_CACHE_PATH = numba_cache.NUMBA_CACHE_PATH
_MAX_IDLE_SECONDS = 7 * 24 * 3600  # Other installations may share PyTensor's cache.
_kernel_cache: dict[tuple[Any, Any], Any] = {}

# `table` holds each array's address and shape. nutpie treats a positive status as a divergence.
_SOURCE = """
def compute_density(size, point, gradient, value, table):
    arguments = (carray(point, (size,)), {arguments})
    try:
        value[0], derivatives = density(*arguments)
    except Exception:
        return 1
    out, total = carray(gradient, (size,)), value[0]
    for i in range(size):
        out[i] = derivatives[i]
        total += derivatives[i]
    return 0 if np.isfinite(total) else 2
"""


@intrinsic
def cast_to_pointer(_: Any, address: Any) -> Any:
    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.inttoptr(arguments[0], context.get_value_type(numba.types.voidptr))

    return numba.types.voidptr(address), generate_code


@contextmanager
def use_versioned_cache() -> Iterator[None]:
    """Cache graphs by kernel version, since PyTensor would never delete the obsolete ones."""
    path = prepare_versioned_directory(_PYTENSOR_CACHE_PATH, SOURCE_DIGEST, _MAX_IDLE_SECONDS)
    numba_cache.NUMBA_CACHE_PATH = path
    try:
        yield
    finally:
        numba_cache.NUMBA_CACHE_PATH = _PYTENSOR_CACHE_PATH


def bind_kernel(kernel: Any, *arguments: Any) -> CompiledLogDensity:
    """Compile the package's own `kernel(point, *arguments)` once, and bind it to `arguments`."""
    if (key := (kernel, numba.typeof(arguments))) not in _kernel_cache:
        with use_versioned_cache():
            _kernel_cache[key] = compile_c_function(kernel, kernel.__name__, arguments)
    return CompiledLogDensity(_kernel_cache[key], arguments)


def _list_arrays(value: Any) -> list[np.ndarray]:
    if isinstance(value, tuple | list):
        return [array for item in value for array in _list_arrays(item)]
    return [np.require(value, requirements="C")]


def compile_c_function(density: Any, cache_key: str | None, arguments: Sequence[Any]) -> Any:
    """Compile a numba `density(point, *arguments)`, for any arguments of these types.

    An argument is an array, a float, or a tuple or named tuple of arguments.
    """
    names, offset = {"density": density}, 0

    def format_argument(value: Any) -> str:
        nonlocal offset
        if isinstance(value, tuple):
            names[(name := type(value).__name__)] = type(value)
            items = "".join(f"{format_argument(item)}, " for item in value)
            return f"({items})" if name == "tuple" else f"{name}({items})"
        array, start = np.asarray(value), offset
        offset += 1 + array.ndim
        shape = "".join(f"table[{index}], " for index in range(start + 1, offset))
        view = f"carray(cast(table[{start}]), ({shape}), np.{array.dtype.type.__name__})"
        return f"{view}.item()" if isinstance(value, float) else view

    source = _SOURCE.format(arguments=", ".join(map(format_argument, arguments)))
    signature = numba.int64(numba.int64, *[_DOUBLE_POINTER] * 3, _INT_POINTER)
    return compile_source(source, "compute_density", signature, cache_key, names)


def compile_source(
    source: str, name: str, signature: Any, cache_key: str | None, names: dict[str, Any]
) -> Any:
    """Compile the function `name` of `source`, whose globals are `names`, to a C function."""
    names = names | {"carray": numba.carray, "cast": cast_to_pointer, "np": np}
    names["__name__"] = __name__  # numba's cache imports the function's module by this name.
    cache_key = cache_key and hash_from_pickle_dump((SOURCE_DIGEST, cache_key, source))
    function = compile_numba_function_src(source, name, names, cache_key=cache_key)
    return numba.cfunc(signature, cache=cache_key is not None)(function)


class CompiledLogDensity:
    """A function from `compile_c_function`, bound to its arguments."""

    def __init__(self, function: Any, arguments: Sequence[Any]) -> None:
        self.function, self.arrays = function, _list_arrays(arguments)
        self.table = np.array([n for x in self.arrays for n in (x.ctypes.data, *x.shape)], np.int64)
        signature = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_int64, *[ctypes.c_void_p] * 4)
        self._call, self._table_address = signature(function.address), self.table.ctypes.data

    def __call__(self, point: Floats) -> tuple[float, Floats]:
        point, out = np.ascontiguousarray(point, dtype=float), np.empty(len(point) + 1)
        start = out.ctypes.data
        if self._call(len(point), point.ctypes.data, start + 8, start, self._table_address) == 1:
            out[:] = np.nan
        return out[0], out[1:]

    def build_nutpie_model(self, size: int, draw_initial_point: Callable[[int], Floats]) -> Any:
        """A model for `nutpie.sample` whose one variable, "point", is the point itself."""
        from nutpie.compile_pymc import CompiledPyMCModel

        return CompiledPyMCModel(
            dims={},
            compiled_logp_func=self.function,
            compiled_expand_func=_compile_copy_function(),
            initial_point_func=draw_initial_point,
            shared_data={},
            shared_var_keys={},
            user_data=self.table,
            n_expanded=size,
            shape_info=(["point"], [slice(size)], [(size,)]),
            logp_func=self,  # Keeps the arrays alive.
            expand_func=None,
            _n_dim=size,
            _shapes={"point": (size,)},
            _coords={},
        )


def _copy_point(size: int, _: int, point: Any, out: Any, table: Any) -> int:
    for i in range(size):
        out[i] = point[i]
    return 0


@cache
def _compile_copy_function() -> Any:
    signature = numba.int64(*[numba.int64] * 2, *[_DOUBLE_POINTER] * 2, _INT_POINTER)
    return numba.cfunc(signature, cache=True)(_copy_point)
