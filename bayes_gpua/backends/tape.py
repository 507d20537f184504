"""Record a graph as a tape: a list of instructions that needs no compilation.

The graph is evaluated once, which fixes every shape and every value that is independent of the
point. Each other variable is represented by an array of its elements' addresses. An op that only
rearranges elements is applied to those arrays, so it needs no instruction.
"""

from collections.abc import Sequence
from functools import reduce
from typing import Any

import numpy as np
import pytensor.scalar as ps
from pytensor.compile.builders import OpFromGraph
from pytensor.compile.ops import TypeCastingOp
from pytensor.compile.rewriting import inline_ofg_node
from pytensor.graph import Apply, Constant, FunctionGraph
from pytensor.graph.rewriting.basic import MergeOptimizer, dfs_rewriter, node_rewriter
from pytensor.raise_op import CheckAndRaise
from pytensor.tensor import basic, math, subtensor
from pytensor.tensor.blockwise import Blockwise
from pytensor.tensor.elemwise import DimShuffle, Elemwise
from pytensor.tensor.extra_ops import SearchsortedOp
from pytensor.tensor.shape import Reshape, Shape, Shape_i, SpecifyShape

from bayes_gpua.arrays import Floats, Tensor
from bayes_gpua.backends.c_function import (
    CompiledLogDensity,
    bind_kernel,
)
from bayes_gpua.backends.kernel_op import KernelOp
from bayes_gpua.backends.tape_interpreter import (
    INSTRUCTION_LENGTH,
    WORKSPACE_ADDRESS,
    Opcode,
    build_kernel_wrapper,
    run_tape,
)

# Addresses are exact in float64, which every op accepts in place of values.
type Addresses = Floats

# Above this many doubles, the fused loops of a compiled graph repay their compilation.
MAX_WORKSPACE_SIZE = 3_000_000

_ELEMENTWISE_OPCODES = {getattr(ps, x.name): x for x in Opcode if x >= Opcode.Add}
_COPYING_SCALAR_OPS = (ps.Second, ps.Identity, ps.Cast)
_INCREMENT_OPS = (subtensor.IncSubtensor, subtensor.AdvancedIncSubtensor)
_CONCATENATING_OPS = (basic.Join, basic.MakeVector)
# These rearrange the elements of their first input. A view never casts them to its output's dtype.
_VIEW_OPS = (
    *(DimShuffle, TypeCastingOp, CheckAndRaise, Reshape, SpecifyShape, subtensor.Subtensor),
    *(basic.ScalarFromTensor, basic.TensorFromScalar),
)
_REARRANGING_OPS = (*_VIEW_OPS, basic.Alloc, basic.Split, subtensor.AdvancedSubtensor)


class UnsupportedGraphError(Exception):
    """The graph is too large for a tape, or has an op that the interpreter lacks."""


def build_flat_graph(inputs: list[Tensor], outputs: list[Tensor]) -> FunctionGraph:
    """Inline every inner graph, and merge equal nodes."""
    graph = FunctionGraph(inputs, outputs)
    dfs_rewriter(node_rewriter([OpFromGraph])(lambda _, node: inline_ofg_node(node))).rewrite(graph)
    MergeOptimizer().rewrite(graph)
    return graph


def record_density(graph: FunctionGraph, point: Floats, arrays: list[Any]) -> CompiledLogDensity:
    """Record `graph(point, *arrays) -> (value, gradient)`, as a function of the point.

    Raises:
        UnsupportedGraphError: If the graph must be compiled instead.
    """
    tape = _Tape(graph, point, arrays)
    density = bind_kernel(run_tape, np.array(tape.instructions), np.array([tape.size]))
    density.arrays += tape.constants  # Keeps them alive.
    return density


def _list_read_inputs(node: Apply) -> Sequence[Tensor]:
    """List the inputs whose values, and not only shapes, determine the outputs."""
    if isinstance(node.op, Shape | Shape_i):
        return []
    is_second = isinstance(getattr(node.op, "scalar_op", None), ps.Second)
    return node.inputs[1:] if is_second else node.inputs


def _evaluate_node(node: Apply, inputs: list[Any]) -> list[Any]:
    if isinstance(getattr(node.op, "scalar_op", None), _COPYING_SCALAR_OPS):
        # `perform` would call these in Python for each element.
        return [np.broadcast_arrays(*inputs)[-1].astype(node.out.dtype, copy=False)]
    storage: list[list[Any]] = [[None] for _ in node.outputs]
    node.op.prepare_node(node, None, None, "py")
    node.op.perform(node, inputs, storage)
    return [slot[0] for slot in storage]


def _is_contiguous(addresses: Addresses) -> bool:
    return bool((np.diff(addresses.ravel()) == 8).all())


class _Tape:
    """The instructions that compute a graph's outputs, and the `constants` that they address."""

    def __init__(self, graph: FunctionGraph, point: Floats, arrays: list[Any]) -> None:
        self.instructions: list[list[int]] = []
        self.constants: list[np.ndarray] = []
        self.size = 0
        self._values = {x: x.data for x in graph.variables if isinstance(x, Constant)}
        self._values |= dict(zip(graph.inputs, [point, *arrays], strict=True))
        self._addresses = {graph.inputs[0]: self._allocate(point.shape)}

        nodes, required = graph.toposort(), set(graph.outputs)
        for node in reversed(nodes):
            if not required.isdisjoint(node.outputs):
                required.update(_list_read_inputs(node))
        for node in nodes:
            with np.errstate(all="ignore"):
                results = _evaluate_node(node, [self._values[x] for x in node.inputs])
            self._values |= dict(zip(node.outputs, results, strict=True))
            if any(x in self._addresses for x in _list_read_inputs(node)):
                instruction_count, size = len(self.instructions), self.size
                pairs = zip(node.outputs, self._record_node(node), strict=True)
                self._addresses |= {x: np.asarray(y) for x, y in pairs if np.size(y)}
                # Only its shape is read, and recording it has verified that this is constant.
                if required.isdisjoint(node.outputs):
                    self.instructions, self.size = self.instructions[:instruction_count], size
        self._copy(np.concatenate([self._get_addresses(x).ravel() for x in graph.outputs]))

    def _record_node(self, node: Apply) -> list[Addresses]:
        op, inputs = node.op, node.inputs
        output_shape = np.shape(self._values[node.outputs[0]])
        if isinstance(op, KernelOp):
            return self._record_kernel(node)
        if isinstance(op, Elemwise) and len(node.outputs) == 1:
            return [self._record_elementwise(node, output_shape)]
        if isinstance(op.core_op if isinstance(op, Blockwise) else op, math.Dot):
            return [self._record_product(inputs[0], inputs[1], output_shape)]
        if isinstance(op, math.Sum | math.Max):
            return [self._record_reduction(node, output_shape)]
        if opcode := self._match_lookup(node):
            output, table = self._allocate(output_shape), self._values[inputs[0]]
            starts = map(self._make_contiguous, (output, self._addresses[inputs[1]]))
            self._append(
                opcode, next(starts), output.size, *starts, self._retain(table), len(table)
            )
            return [output]

        count = len(inputs) if isinstance(op, _CONCATENATING_OPS) else 1
        count += isinstance(op, _INCREMENT_OPS)
        is_known = isinstance(op, (*_REARRANGING_OPS, *_CONCATENATING_OPS, *_INCREMENT_OPS))
        is_cast = node.outputs[0].dtype != "float64" and not isinstance(op, _VIEW_OPS)
        if not is_known or is_cast or any(x in self._addresses for x in inputs[count:]):
            raise UnsupportedGraphError(str(op))
        operands = [*map(self._get_addresses, inputs[:count])]
        settings = [self._values[x] for x in inputs[count:]]
        if not isinstance(op, _INCREMENT_OPS) or op.set_instead_of_inc:
            return _evaluate_node(node, operands + settings)
        if getattr(op, "ignore_duplicates", False):
            raise UnsupportedGraphError(str(op))
        output = self._copy(operands[0])
        targets = output[subtensor.unflatten_index_variables(settings, op.idx_list)]
        self._scatter(Opcode.ScatterAdd, operands[1], np.asarray(targets))
        return [output]

    def _match_lookup(self, node: Apply) -> Opcode | None:
        """Match a search or an index into a constant vector, as a tabulated prior has."""
        op, (table, *others) = node.op, node.inputs
        if len(others) != 1 or table in self._addresses or table.type.ndim != 1:
            return None
        if isinstance(op, SearchsortedOp) and op.side == "left":
            return Opcode.SearchSorted
        is_index = isinstance(op, subtensor.Subtensor | subtensor.AdvancedSubtensor)
        is_index = is_index and op.idx_list == (0,) and others[0].dtype != "bool"
        return Opcode.Take if is_index else None

    def _record_elementwise(self, node: Apply, output_shape: tuple[int, ...]) -> Addresses:
        scalar_op, is_float = node.op.scalar_op, node.out.dtype == "float64"
        if isinstance(scalar_op, _COPYING_SCALAR_OPS) and is_float:
            return np.broadcast_to(self._get_addresses(node.inputs[-1]), output_shape)

        def apply(opcode: Opcode, *operands: Addresses) -> Addresses:
            output = self._allocate(output_shape)
            starts = [self._make_contiguous(np.broadcast_to(x, output_shape)) for x in operands]
            if output.size:  # The interpreter reads three operands, whatever the opcode.
                self._append(opcode, output.flat[0], output.size, *(starts * 3)[:3])
            return output

        inputs = node.inputs
        if isinstance(scalar_op, ps.Mul):  # A scalar term's column is all ones.
            inputs = [x for x in inputs if x in self._addresses or np.any(self._values[x] != 1)]
        operands = [self._get_addresses(x, output_shape) for x in inputs]
        exponent = None if node.inputs[-1] in self._addresses else self._values[node.inputs[-1]]
        match scalar_op:
            case ps.Neg():
                return apply(Opcode.Mul, operands[0], self._store(np.full(output_shape, -1.0)))
            case ps.Pow() if np.all(exponent == 1):
                return np.broadcast_to(operands[0], output_shape)
            case ps.Pow() | ps.Sqr() if len(operands) == 1 or np.all(exponent == 2):
                return apply(Opcode.Mul, operands[0], operands[0])
            case ps.LE() | ps.LT():
                return apply(Opcode.GE if scalar_op == ps.le else Opcode.GT, *operands[::-1])
            case ps.AND() if node.out.dtype == "bool":
                return apply(Opcode.Mul, *operands)
            case ps.Clip():
                return apply(Opcode.Minimum, apply(Opcode.Maximum, *operands[:2]), operands[2])
            case ps.Switch():
                return apply(Opcode.Switch, *operands)
        if type(scalar_op) not in _ELEMENTWISE_OPCODES:
            raise UnsupportedGraphError(str(node.op))
        opcode = _ELEMENTWISE_OPCODES[type(scalar_op)]
        if scalar_op.nin == 1:
            return apply(opcode, *operands)
        return np.broadcast_to(reduce(lambda x, y: apply(opcode, x, y), operands), output_shape)

    def _record_reduction(self, node: Apply, output_shape: tuple[int, ...]) -> Addresses:
        operand, is_sum = self._get_addresses(node.inputs[0]), isinstance(node.op, math.Sum)
        if operand.size == np.prod(output_shape):
            return operand.reshape(output_shape)
        output = self._copy(self._store(np.full(output_shape, 0 if is_sum else -np.inf)))
        axes = tuple(range(operand.ndim)) if node.op.axis is None else node.op.axis
        targets = np.broadcast_to(np.expand_dims(output, axes), operand.shape)
        self._scatter(Opcode.ScatterAdd if is_sum else Opcode.ScatterMax, operand, targets)
        return output

    def _record_product(self, x: Tensor, y: Tensor, output_shape: tuple[int, ...]) -> Addresses:
        """Record a matrix product for each batch index. A constant is read without a copy."""
        output, batch_shape = self._allocate(output_shape), output_shape[:-2]
        arrays = [self._addresses.get(item, self._values[item]) for item in (x, y)]
        for index in np.ndindex(batch_shape if output.size else 0):
            matrices = [np.broadcast_to(a, batch_shape + a.shape[-2:])[index] for a in arrays]
            (m, k), n, starts, transposed = matrices[0].shape, matrices[1].shape[1], [], 0
            for position, (item, matrix) in enumerate(zip((x, y), matrices, strict=True), 1):
                is_constant = item not in self._addresses
                is_transposed = (
                    matrix.flags.f_contiguous if is_constant else _is_contiguous(matrix.T)
                )
                if is_transposed and min(matrix.shape) > 1 and not transposed:
                    matrix, transposed = matrix.T, position
                starts.append(
                    self._retain(matrix) if is_constant else self._make_contiguous(matrix)
                )
            self._append(Opcode.Dot, output[index].flat[0], m, *starts, k, n, transposed)
        return output

    def _record_kernel(self, node: Apply) -> list[Addresses]:
        inputs, table = [np.ascontiguousarray(self._values[x]) for x in node.inputs], []
        for item, array in zip(node.inputs, inputs, strict=True):
            if item not in self._addresses:
                table += [self._retain(array, array.dtype), *array.shape]
            elif item.dtype == "float64":
                table += [self._make_contiguous(self._addresses[item]), *array.shape]
            else:
                raise UnsupportedGraphError(str(node.op))
        outputs = [self._allocate(self._values[x].shape) for x in node.outputs]
        table += [n for x in outputs for n in (self._make_contiguous(x), x.size)]
        signature = tuple((x.dtype, x.ndim) for x in inputs)
        wrapper = build_kernel_wrapper(node.op.kernel, node.op.cache_key, signature)
        self._append(Opcode.Call, wrapper.address, self._retain(table, np.int64))
        return outputs

    def _append(self, *fields: float) -> None:
        self.instructions.append([*map(int, fields), *[0] * (INSTRUCTION_LENGTH - len(fields))])

    def _allocate(self, array_shape: tuple[int, ...]) -> Addresses:
        start, self.size = self.size, self.size + int(np.prod(array_shape))
        if self.size > MAX_WORKSPACE_SIZE:
            raise UnsupportedGraphError(f"The workspace exceeds {MAX_WORKSPACE_SIZE:,} doubles.")
        return np.asarray(WORKSPACE_ADDRESS + 8.0 * np.arange(start, self.size)).reshape(
            array_shape
        )

    def _retain(self, array: Any, dtype: Any = np.float64) -> int:
        """Keep a C-ordered version of `array` alive, and return its address."""
        self.constants.append(np.ascontiguousarray(array, dtype))
        return self.constants[-1].ctypes.data

    def _store(self, array: Any) -> Addresses:
        return (self._retain(array) + 8.0 * np.arange(np.size(array))).reshape(np.shape(array))

    def _get_addresses(self, variable: Tensor, array_shape: Any = None) -> Addresses:
        """A constant is stored, after broadcasting to `array_shape` if that is given."""
        if variable in self._addresses:
            return self._addresses[variable]
        value = self._values[variable]
        return self._store(value if array_shape is None else np.broadcast_to(value, array_shape))

    def _make_contiguous(self, addresses: Addresses) -> float:
        """Return the address of the elements in C order, copying them if necessary."""
        contiguous = addresses if _is_contiguous(addresses) else self._copy(addresses)
        return contiguous.flat[0] if contiguous.size else WORKSPACE_ADDRESS

    def _copy(self, addresses: Addresses) -> Addresses:
        output = self._allocate(addresses.shape)
        self._append_transfer(Opcode.Gather, self._make_contiguous(output), addresses)
        return output

    def _scatter(self, opcode: Opcode, source: Addresses, targets: Addresses) -> None:
        start = self._make_contiguous(np.broadcast_to(source, targets.shape))
        self._append_transfer(opcode, start, targets)

    def _append_transfer(self, opcode: Opcode, start: float, addresses: Addresses) -> None:
        """Split `addresses` into runs with one stride: the median one."""
        flat = addresses.ravel()
        if not flat.size:
            return
        steps = np.diff(flat)
        stride = max(np.sort(steps)[len(steps) // 2], 0) // 8 if len(steps) else 0
        bounds = np.r_[0, np.flatnonzero(steps != 8 * stride) + 1, len(flat)]
        runs = np.column_stack([flat[bounds[:-1]], np.diff(bounds)])
        self._append(opcode, start, len(runs), self._retain(runs, np.int64), stride)
