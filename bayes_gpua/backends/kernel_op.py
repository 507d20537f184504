"""The PyTensor op that wraps any `Kernel`."""

from hashlib import sha256
from pathlib import Path
from typing import Any

import numpy as np
import pytensor.tensor as pt
from pytensor.compile import optdb
from pytensor.gradient import disconnected_type
from pytensor.graph import Apply, Op
from pytensor.graph.rewriting.basic import dfs_rewriter, node_rewriter
from pytensor.link.numba.cache import compile_numba_function_src
from pytensor.link.numba.dispatch.basic import numba_njit, register_funcify_and_cache_key

from bayes_gpua.arrays import Tensor
from bayes_gpua.kernels.disk_cache import SOURCE_DIGEST
from bayes_gpua.kernels.kernel import Kernel, Tensors


class KernelOp(Op):
    __props__ = ("kernel",)

    def __init__(self, kernel: Kernel) -> None:
        self.kernel = kernel

    def __str__(self) -> str:
        return self.kernel.name

    @property
    def cache_key(self) -> str:
        module = Path(self.kernel.function.__code__.co_filename)  # It may be outside the package.
        digest = sha256(SOURCE_DIGEST.encode() + module.read_bytes()).hexdigest()
        return f"{self.kernel.function.__name__}_{digest}"

    def make_node(self, *inputs: Tensor) -> Apply:
        tensors = [pt.as_tensor(item) for item in inputs]
        tensors = [x.astype("float64") if x.dtype == "float32" else x for x in tensors]
        batch = 1 if tensors[0].type.shape[0] == 1 else None
        shapes = [
            (batch, *[None] * (ndim - 1)) if ndim > 1 else (None,)
            for ndim in self.kernel.output_ndims
        ]
        return Apply(self, tensors, [pt.tensor(dtype="float64", shape=shape) for shape in shapes])

    def perform(self, node: Apply, inputs: Tensors, storage: list[list[Any]]) -> None:
        for slot, output in zip(storage, self.kernel(*inputs), strict=True):
            slot[0] = output

    def connection_pattern(self, node: Apply) -> list[list[bool]]:
        pattern = np.zeros((len(node.inputs), len(node.outputs)), bool)
        pattern[: self.kernel.differentiable_input_count, 0] = True
        return pattern.tolist()

    def pullback(self, inputs: Tensors, outputs: Tensors, cotangents: Tensors) -> list[Tensor]:
        if self.kernel.pullback is None:
            raise NotImplementedError(f"{self} has no gradient.")
        gradients = self.kernel.pullback(inputs, outputs, cotangents[0])
        gradients = [
            pt.specify_shape(gradient, [1 if size == 1 else None for size in item.type.shape])
            for item, gradient in zip(inputs, gradients, strict=False)
        ]
        return gradients + [disconnected_type() for _ in inputs[len(gradients) :]]


Kernel.op_class = KernelOp


@register_funcify_and_cache_key(KernelOp)
def _convert_to_numba(op: KernelOp, node: Apply, **_: Any) -> tuple[Any, str]:
    names = [f"x{i}" for i in range(len(node.inputs))]
    arguments = ", ".join(f"np.ascontiguousarray({name})" for name in names)
    unwrap = "[0]" if len(node.outputs) == 1 else ""
    source = f"def call({', '.join(names)}): return kernel({arguments}){unwrap}"
    call = compile_numba_function_src(source, "call", {"np": np, "kernel": op.kernel.function})
    # One op without a key would turn off the disk cache for the whole graph.
    return numba_njit(call), op.cache_key


@node_rewriter([KernelOp])
def _prepare_for_jax(_: Any, node: Apply) -> list[Tensor] | None:
    """Runs only on graphs compiled for JAX, so that no other graph imports it."""
    from bayes_gpua.backends import jax_backend

    jax_backend.jax_funcify.register(KernelOp, jax_backend.convert_to_jax)
    return jax_backend.make_shapes_static(node)


optdb.register("bayes_gpua_kernels", dfs_rewriter(_prepare_for_jax), "jax", position=100)
