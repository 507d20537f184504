"""Numba functions that evaluate eagerly on arrays and become graph nodes on PyTensor variables.

A model's utility is therefore written once: NUTS compiles it into a graph with its gradient, while
Newton's method and prediction run the same code on NumPy arrays.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar

import numba
import numpy as np

from bayes_gpua.arrays import Tensor
from bayes_gpua.kernels import disk_cache  # noqa: F401  # Registers the cache locator.

# Reassociating sums lets loops vectorize. NaN and infinity keep their IEEE semantics.
compile_kernel = partial(
    numba.njit, cache=True, nogil=True, error_model="numpy", fastmath={"contract", "reassoc", "nsz"}
)
# For a function that only kernels call. Its Python wrapper would take longer to compile than it.
compile_subroutine = compile_kernel(no_cpython_wrapper=True, no_cfunc_wrapper=True)
# numba optimizes a callee again in each caller, so a thin layer over a large one is inlined.
inline_subroutine = compile_kernel(inline="always")

type Tensors = Sequence[Tensor]


def is_symbolic(value: Tensor) -> bool:
    """Return whether `value` is a PyTensor variable, without importing PyTensor."""
    return hasattr(value, "owner")


def get_array_namespace(*values: Tensor) -> Any:
    """Return `pytensor.tensor` if any of `values` is symbolic, and otherwise `numpy`."""
    if any(map(is_symbolic, values)):
        import pytensor.tensor as pt

        return pt
    return np


@dataclass(frozen=True, eq=False)
class Kernel:
    """A numba function from arrays to a tuple of float arrays, with its reverse-mode gradient.

    Only the first output is differentiable; the others are intermediates for `pullback`. An output
    of two or more axes shares its first axis, the batch, with the first input. Scalars are passed
    as arrays of length one.

    Attributes:
        name: Identifies the kernel in graphs, and selects its JAX implementation.
        function: The numba function.
        output_ndims: Each output's number of axes.
        differentiable_input_count: The number of leading inputs that have a gradient.
        pullback: Maps `(inputs, outputs, cotangent)` to the cotangents of those inputs.
    """

    name: str
    function: Any
    output_ndims: tuple[int, ...]
    differentiable_input_count: int = 0
    pullback: Callable[[Tensors, Tensors, Tensor], Tensors] | None = None

    op_class: ClassVar[Any] = None  # The PyTensor op, which `backends.kernel_op` sets on import.

    def __call__(self, *inputs: Tensor) -> Tensors:
        if not any(map(is_symbolic, inputs)):
            return self.function(*map(np.ascontiguousarray, inputs))
        if self.op_class is None:
            raise RuntimeError(
                f"The {self.name} kernel received a PyTensor variable, but no op is registered. "
                "Import bayes_gpua.backends.kernel_op before building the graph."
            )
        return self.op_class(self)(*inputs, return_list=True)


def build_separable_kernel(name: str, function: Any) -> Kernel:
    """Wrap `function(inputs, ranking_of_input, ...) -> (log_probabilities, gradient)`.

    Each of `inputs` affects one ranking, so `gradient[i]`, the derivative of the log probability of
    `ranking_of_input[i]` in `inputs[i]`, holds the whole Jacobian.
    """
    return Kernel(name, function, (1, 1), 1, _pull_back_separable)


def _pull_back_separable(inputs: Tensors, outputs: Tensors, cotangent: Tensor) -> Tensors:
    return [cotangent[inputs[1]] * outputs[1]]
