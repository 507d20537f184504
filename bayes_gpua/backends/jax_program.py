"""Compile a JAX function with its data as arguments, so that JAX's disk cache serves other data."""

from collections.abc import Callable
from typing import Any

import jax
import pytensor
from jax import Array
from jax.experimental.compilation_cache import compilation_cache

from bayes_gpua.io.cache_directories import prepare_versioned_directory

_MAX_IDLE_SECONDS = 7 * 24 * 3600
_MAX_UNROLLED_ROWS = 16


def enable_float64() -> None:
    """Turn on double precision for the whole process, as PyTensor's JAX mode also does."""
    jax.config.update("jax_enable_x64", True)


def compile_program(function: Callable[..., Any], *examples: Any) -> Callable[..., Any]:
    """Compile `function` for arguments like `examples`.

    The arrays that it closes over are copied to the device once, and become hidden arguments. The
    compiled program then depends only on their shapes.
    """
    _enable_disk_cache()
    traced, shapes = jax.make_jaxpr(function, return_shape=True)(*examples)
    data, output_structure = jax.device_put(traced.consts), jax.tree.structure(shapes)

    def run_program(data: list[Array], *arguments: Any) -> Any:
        outputs = jax.core.eval_jaxpr(traced.jaxpr, data, *jax.tree.leaves(arguments))
        return jax.tree.unflatten(output_structure, outputs)

    compiled = jax.jit(run_program).lower(data, *examples).compile()
    return lambda *arguments: compiled(data, *arguments)


def _enable_disk_cache() -> None:
    """Use a directory beside PyTensor's cache, unless the user has configured one."""
    if jax.config.jax_compilation_cache_dir is None:
        parent = pytensor.config.base_compiledir / "jax"
        path = prepare_versioned_directory(parent, jax.__version__, _MAX_IDLE_SECONDS)
        compilation_cache.set_cache_dir(str(path))
        compilation_cache.reset_cache()  # JAX reads the setting only at its first compilation.


def multiply_vector(vector: Array, matrix: Array) -> Array:
    """Compute `vector @ matrix`. With few rows, a fused sum is faster than a call of BLAS."""
    if len(vector) > _MAX_UNROLLED_ROWS:
        return vector @ matrix
    return (vector[:, None] * matrix).sum(axis=0)
