"""The numba interpreter for the instructions that `tape.py` records. It compiles only once.

An operand is a byte address. A negative one is relative to the workspace, which each call
allocates, so that chains can share a tape.
"""

import math
from enum import IntEnum, auto
from functools import cache
from typing import Any

import numba
import numpy as np
from llvmlite import ir
from numba.extending import intrinsic

from bayes_gpua.arrays import Floats, Ints
from bayes_gpua.backends.c_function import cast_to_pointer, compile_source
from bayes_gpua.kernels.kernel import Kernel, compile_kernel, compile_subroutine

WORKSPACE_ADDRESS = -(2**40)
INSTRUCTION_LENGTH = 8

# `table` holds each input's address and shape, and then each output's address and size.
_KERNEL_SOURCE = """
def call_kernel(base, table):
    arguments = ({arrays})
    try:
        outputs = kernel(*arguments)
    except Exception:
        return 1
{copies}
    return 0
"""
_COPY_SOURCE = """
    values = outputs[{index}].ravel()
    if len(values) != table[{offset} + 1]:
        return 1
    out = carray(cast(table[{offset}] + base), len(values), np.float64)
    for i in range(len(values)):
        out[i] = values[i]
"""


class Opcode(IntEnum):
    """The first field of an instruction. An elementwise one is named as in `pytensor.scalar`."""

    Call = auto()  # Function address, operand table.
    Dot = auto()  # Output, row count, left, right, inner size, column count, transposed operand.
    Take = auto()  # Output, size, input, constant vector, its length.
    SearchSorted = auto()
    Gather = auto()  # Contiguous array, run count, run table, stride.
    ScatterAdd = auto()
    ScatterMax = auto()
    Add = auto()  # Output, size, up to three inputs.
    Sub = auto()
    Mul = auto()
    TrueDiv = auto()
    Abs = auto()
    EQ = auto()
    Erfc = auto()
    Exp = auto()
    Expm1 = auto()
    GE = auto()
    GT = auto()
    IsInf = auto()
    Log = auto()
    Log1p = auto()
    Maximum = auto()
    Minimum = auto()
    Pow = auto()
    Sign = auto()
    Sqrt = auto()
    Switch = auto()
    Tanh = auto()


@cache
def build_kernel_wrapper(
    kernel: Kernel, cache_key: str, input_types: tuple[tuple[np.dtype, int], ...]
) -> Any:
    """Compile a C function that calls `kernel` on inputs of these dtypes and ranks."""
    views, offset = "", 0
    for dtype, ndim in input_types:
        shape = "".join(f"table[{offset + 1 + axis}], " for axis in range(ndim))
        address = f"table[{offset}] + base * (table[{offset}] < 0)"
        views += f"carray(cast({address}), ({shape}), np.{dtype.type.__name__}), "
        offset += 1 + ndim
    indices = range(len(kernel.output_ndims))
    copies = "".join(_COPY_SOURCE.format(index=i, offset=offset + 2 * i) for i in indices)
    source = _KERNEL_SOURCE.format(arrays=views, copies=copies)
    signature = numba.int64(numba.int64, numba.types.CPointer(numba.int64))
    return compile_source(source, "call_kernel", signature, cache_key, {"kernel": kernel.function})


@intrinsic
def _call_kernel_wrapper(_: Any, address: Any, base: Any, table: Any) -> Any:
    """Call the result of `build_kernel_wrapper` by its address, so that it is not linked in."""

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        integer = arguments[0].type
        function_type = ir.FunctionType(integer, [integer, integer.as_pointer()])
        function = builder.inttoptr(arguments[0], function_type.as_pointer())
        pointer = builder.inttoptr(arguments[2], integer.as_pointer())
        return builder.call(function, [arguments[1], pointer])

    return numba.int64(address, base, table), generate_code


@compile_kernel
def run_tape(point: Floats, instructions: Ints, workspace_size: Ints) -> tuple[float, Floats]:
    """Run `instructions` on a workspace that starts with `point` and ends with the outputs."""
    workspace = np.empty(workspace_size[0])
    for i in range(len(point)):
        workspace[i] = point[i]
    base = np.int64(workspace.ctypes.data) - WORKSPACE_ADDRESS
    for index in range(len(instructions)):
        fields = instructions[index]
        if fields[0] >= Opcode.Add:
            _apply_elementwise(base, fields)
        elif fields[0] >= Opcode.Gather:
            _transfer_runs(base, fields)
        elif fields[0] >= Opcode.Take:
            _look_up_table(base, fields)
        elif fields[0] == Opcode.Dot:
            _multiply_matrices(base, fields)
        elif _call_kernel_wrapper(fields[1], base, fields[2]):
            raise ValueError("A kernel raised an exception.")
    return workspace[-len(point) - 1], workspace[-len(point) :]


@compile_subroutine
def _view_floats(base: int, address: int, size: int) -> Floats:
    return numba.carray(cast_to_pointer(address + base * (address < 0)), size, np.float64)


@compile_subroutine
def _transfer_runs(base: int, fields: Ints) -> None:
    """Gather into a contiguous array, or scatter from it. A run is an address and a length."""
    opcode, address, stride = fields[0], fields[1], fields[4]
    runs = numba.carray(cast_to_pointer(fields[3]), (fields[2], 2), np.int64)
    for run in range(len(runs)):
        size = runs[run, 1]
        dense = _view_floats(base, address, size)
        strided = _view_floats(base, runs[run, 0], 1 + stride * (size - 1))
        address += 8 * size
        if opcode == Opcode.ScatterAdd and stride == 0:
            total = 0.0
            for i in range(size):
                total += dense[i]
            strided[0] += total
        elif opcode == Opcode.ScatterAdd:
            for i in range(size):
                strided[np.uint64(i * stride)] += dense[i]
        elif opcode == Opcode.ScatterMax:
            for i in range(size):
                strided[i * stride] = np.maximum(strided[i * stride], dense[i])
        elif stride == 0:
            value = strided[0]
            for i in range(size):
                dense[i] = value
        else:
            for i in range(size):
                dense[i] = strided[np.uint64(i * stride)]


@compile_subroutine
def _look_up_table(base: int, fields: Ints) -> None:
    out, x = _view_floats(base, fields[1], fields[2]), _view_floats(base, fields[3], fields[2])
    table = _view_floats(base, fields[4], fields[5])
    for i in range(len(out)):
        if fields[0] == Opcode.Take:
            out[i] = table[int(x[i])] if -len(table) <= x[i] < len(table) else np.nan
            continue
        lower, upper = 0, len(table)
        while lower < upper:
            middle = (lower + upper) // 2
            lower, upper = (middle + 1, upper) if table[middle] < x[i] else (lower, middle)
        out[i] = lower


@compile_subroutine
def _multiply_matrices(base: int, fields: Ints) -> None:
    _, out_address, m, left_address, right_address, k, n, transposed = fields
    out = _view_floats(base, out_address, m * n).reshape(m, n)
    left, right = _view_floats(base, left_address, m * k), _view_floats(base, right_address, k * n)
    if transposed == 1:
        np.dot(left.reshape(k, m).T, right.reshape(k, n), out)
    elif transposed == 2:
        np.dot(left.reshape(m, k), right.reshape(n, k).T, out)
    else:
        np.dot(left.reshape(m, k), right.reshape(k, n), out)


@compile_subroutine
def _apply_elementwise(base: int, fields: Ints) -> None:
    """Arithmetic has a loop for each opcode, so that it vectorizes."""
    opcode, size = fields[0], fields[2]
    out, x = _view_floats(base, fields[1], size), _view_floats(base, fields[3], size)
    y, z = _view_floats(base, fields[4], size), _view_floats(base, fields[5], size)
    if opcode == Opcode.Add:
        for i in range(size):
            out[i] = x[i] + y[i]
    elif opcode == Opcode.Sub:
        for i in range(size):
            out[i] = x[i] - y[i]
    elif opcode == Opcode.Mul:
        for i in range(size):
            out[i] = x[i] * y[i]
    elif opcode == Opcode.TrueDiv:
        for i in range(size):
            out[i] = x[i] / y[i]
    else:
        for i in range(size):
            out[i] = _apply_function(opcode, x[i], y[i], z[i])


@compile_subroutine
def _apply_function(opcode: int, x: float, y: float, z: float) -> float:
    if opcode == Opcode.Exp:
        return math.exp(x)
    if opcode == Opcode.Log:
        return math.log(x)
    if opcode == Opcode.Sqrt:
        return math.sqrt(x)
    if opcode == Opcode.Abs:
        return abs(x)
    if opcode == Opcode.EQ:
        return 1.0 * (x == y)
    if opcode == Opcode.Erfc:
        return math.erfc(x)
    if opcode == Opcode.Expm1:
        return math.expm1(x)
    if opcode == Opcode.GE:
        return 1.0 * (x >= y)
    if opcode == Opcode.GT:
        return 1.0 * (x > y)
    if opcode == Opcode.IsInf:
        return 1.0 * math.isinf(x)
    if opcode == Opcode.Log1p:
        return math.log1p(x)
    if opcode == Opcode.Maximum:
        return np.maximum(x, y)
    if opcode == Opcode.Minimum:
        return np.minimum(x, y)
    if opcode == Opcode.Pow:
        return x**y
    if opcode == Opcode.Sign:
        return np.sign(x)
    if opcode == Opcode.Switch:
        return y if x else z
    return math.tanh(x)
