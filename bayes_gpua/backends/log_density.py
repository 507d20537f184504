"""A PyMC model's log density and gradient, as a tape or else as a compiled graph.

Data and sizes are replaced by inputs, so one gradient graph or compilation serves every data set.
"""

from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager, suppress
from threading import RLock
from typing import Any

import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt
from pytensor.compile.mode import NUMBA, Mode
from pytensor.graph import Constant, FunctionGraph, graph_replace, vectorize_graph
from pytensor.graph.rewriting.basic import MergeOptimizer
from pytensor.graph.rewriting.db import RewriteDatabaseQuery
from pytensor.link.numba.linker import NumbaLinker
from pytensor.raise_op import CheckAndRaise

from bayes_gpua.arrays import DensityFunction, Floats, Tensor, build_slices
from bayes_gpua.backends.c_function import (
    CompiledLogDensity,
    compile_c_function,
    use_versioned_cache,
)
from bayes_gpua.backends.kernel_op import KernelOp
from bayes_gpua.backends.tape import UnsupportedGraphError, build_flat_graph, record_density


class _DeferredLinker(NumbaLinker):
    """Returns the numba function and its cache key uncompiled, for `compile_c_function`."""

    def jit_compile(self, converted: tuple[Any, str | None]) -> Any:
        return converted


_COMPILED_MODE = Mode(_DeferredLinker(), NUMBA.provided_optimizer)
_INTERPRETED_MODE = Mode("py", RewriteDatabaseQuery(include=["merge", "local_second_to_alloc"]))
_graph_lock = RLock()
_function_cache: dict[Hashable, Any] = {}


@contextmanager
def use_float64() -> Iterator[None]:
    """Override the user's `floatX`, since the kernels and nutpie need double precision.

    PyTensor's configuration is global, so one thread at a time builds a graph.
    """
    with _graph_lock, pytensor.config.change_flags(floatX="float64"):
        yield


def build_interpreted_function(inputs: list[Tensor], outputs: Tensor) -> Callable[..., Any]:
    """Evaluate a graph op by op, without compiling it."""
    return pytensor.function(inputs, outputs, mode=_INTERPRETED_MODE)


class LogDensity:
    """A model's log density and gradient, as a function of its concatenated free variables.

    With `compiled=False` it is interpreted, which costs a few milliseconds a call.
    """

    def __init__(self, model: pm.Model, *, compiled: bool = True, backend: str = "numba") -> None:
        self.model, self.backend = model, backend
        self.shapes = {rv.name: _get_value_shape(model, rv) for rv in model.free_RVs}
        sizes = [int(np.prod(shape)) for shape in self.shapes.values()]
        self.slices = dict(zip(self.shapes, build_slices(sizes), strict=True))
        self.size = sum(sizes)

        point = pt.dvector("point")
        segments = {}
        for rv in model.free_RVs:
            segment, shape = point[self.slices[rv.name]], self.shapes[rv.name]
            segments[model.rvs_to_values[rv]] = segment.reshape(shape) if shape else segment[0]
        density = graph_replace(model.logp(), segments)
        if backend == "jax":
            from bayes_gpua.backends.jax_backend import JaxLogDensity

            self.function: DensityFunction = JaxLogDensity(density, point)
        else:
            self.function = _build_density_function(density, point, self.size, compiled)

    def __call__(self, point: Floats) -> tuple[float, Floats]:
        value, gradient = self.function(point)
        return float(value), gradient

    @use_float64()
    def compute_variables(self, points: Floats) -> dict[str, Floats]:
        """The free variables and Deterministics at each of many points.

        The points may leave out the last free variables, if no Deterministic reads them.
        """
        model = self.model
        included = [rv for rv in model.free_RVs if self.slices[rv.name].stop <= points.shape[1]]
        named = included + model.deterministics
        batches = [
            points[:, self.slices[x.name]].reshape(-1, *self.shapes[x.name]) for x in included
        ]
        inputs = [pt.tensor(dtype=batch.dtype, shape=batch.shape) for batch in batches]
        pairs = zip(included, inputs, strict=True)
        replacements = {model.rvs_to_values[rv]: x.astype("float64") for rv, x in pairs}
        outputs = vectorize_graph(model.replace_rvs_by_values(named), replacements)
        results = build_interpreted_function(inputs, outputs)(*batches)
        return {item.name: result for item, result in zip(named, results, strict=True)}


def _get_value_shape(model: pm.Model, variable: Tensor) -> tuple[int, ...]:
    shape = model.rvs_to_values[variable].type.shape
    return variable.type.shape if None in shape else shape


@use_versioned_cache()
def _build_density_function(
    density: Tensor, point: Tensor, size: int, compiled: bool
) -> DensityFunction:
    density, inputs, structure = _lift_constants(density, point)
    arrays = list(inputs.values())
    if compiled:
        if (structure, "graph") not in _function_cache:
            outputs = [density, pt.grad(density, point)]
            _function_cache[structure, "graph"] = build_flat_graph([point, *inputs], outputs)
        with suppress(UnsupportedGraphError):
            return record_density(_function_cache[structure, "graph"], np.zeros(size), arrays)
    if (structure, compiled) not in _function_cache:
        function = pytensor.function(
            [point, *inputs],
            [density, pt.grad(density, point)],
            mode=_COMPILED_MODE if compiled else _INTERPRETED_MODE,
            on_unused_input="ignore",
            trust_input=True,
        )
        if compiled:
            numba_function, key = function.vm.jit_fn
            function = compile_c_function(numba_function, key, arrays)
        _function_cache[structure, compiled] = function
    function = _function_cache[structure, compiled]
    return CompiledLogDensity(function, arrays) if compiled else lambda x: function(x, *arrays)


def _restore_broadcastable_axes(rebuilt: Tensor, old: Tensor) -> Tensor:
    """A slice whose bounds became inputs loses the static length of 1 that broadcasting needs."""
    unit_axes = [axis for axis, size in enumerate(getattr(old.type, "shape", ())) if size == 1]
    lost = [axis for axis in unit_axes if rebuilt.type.shape[axis] != 1]
    return pt.specify_broadcastable(rebuilt, *lost) if lost else rebuilt


def _lift_constants(output: Tensor, point: Tensor) -> tuple[Tensor, dict[Tensor, Any], Hashable]:
    """Rebuild a graph with its data as inputs. Return it, their values and its structure."""
    graph = FunctionGraph([point], [output], copy_inputs=False)
    MergeOptimizer().rewrite(graph)
    inputs: dict[Tensor, Any] = {}
    rebuilt: dict[Tensor, Tensor] = {point: point}
    node_ids: dict[Tensor, Hashable] = {point: "point"}
    structure = []

    def create_input(data: Any) -> Tensor:
        # An index table, such as the tiles, never broadcasts: one row is no special structure.
        broadcasts = data.dtype.kind != "i" or data.ndim != 2
        shape = [1 if n == 1 and broadcasts else None for n in data.shape]
        variable = pt.tensor(dtype=data.dtype, shape=shape)
        inputs[variable] = np.require(data, requirements=["C", "W"])
        return variable

    def replace_constant(constant: Tensor, is_data: bool) -> tuple[Tensor, Hashable]:
        data = np.asarray(constant.data)
        # Small round numbers belong to the formulas, and graph rewrites match on them.
        is_round = (data.dtype.kind != "f" and data.size == 1 and data.max() <= 1) or (
            data.dtype.kind == "f" and data.size == 1 and data.item() in (0, 0.5, -0.5, 1, -1, 2)
        )
        if data.dtype == object or (is_round and not is_data):
            return constant, constant.signature()
        if not isinstance(constant.type, pt.TensorType):
            return pt.scalar_from_tensor(create_input(data)), constant.type
        if data.dtype.kind == "i" and data.ndim == 1 and 0 < data.size <= 3 and not is_data:
            # A shape, whose entries of 1 mark the broadcastable axes.
            sizes = [pt.constant(n) if n <= 1 else create_input(np.array(n)) for n in data]
            return pt.stack(sizes), (data.dtype, *np.minimum(data, 2))
        return (variable := create_input(data)), variable.type

    for node in graph.toposort():
        is_check = isinstance(node.op, CheckAndRaise)
        operands = node.inputs[:1] if is_check else node.inputs
        for item in operands:
            if isinstance(item, Constant) and item not in rebuilt:
                is_data = any(isinstance(client.op, KernelOp) for client, _ in graph.clients[item])
                rebuilt[item], kind = replace_constant(item, is_data)
                node_ids[item] = (len(node_ids), kind)
        new_inputs = [rebuilt[item] for item in operands]
        outputs = new_inputs if is_check else node.op.make_node(*new_inputs).outputs
        for old, new_output in zip(node.outputs, outputs, strict=True):
            rebuilt[old] = _restore_broadcastable_axes(new_output, old)
            node_ids[old] = len(node_ids)
        types = [rebuilt[old].type for old in node.outputs]
        structure.append((node.op, *[node_ids[item] for item in operands], *types))
    return rebuilt[graph.outputs[0]], inputs, tuple(structure)
