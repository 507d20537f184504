"""Indexed sums: sparse linear maps, and utilities with person-specific coefficients."""

import numpy as np

from bayes_gpua.arrays import Floats, Ints, Tensor
from bayes_gpua.kernels.kernel import Kernel, Tensors, compile_kernel
from bayes_gpua.kernels.layout import TILE_WIDTH, TileLayout


def apply_sparse_map(
    values: Tensor, source: Ints, target: Ints, weight: Floats, length: int
) -> Tensor:
    """Compute `out[:, target[i]] += weight[i] * values[:, source[i]]`, differentiably in `values`.

    Depending on the indices, this is a gather, a scatter or a segment sum.

    Args:
        values: The input, of shape (batch, input).
        source: Each nonzero entry's input index.
        target: Each nonzero entry's output index.
        weight: Each nonzero entry's value.
        length: The size of the output's last axis.

    Returns:
        `out`, of shape (batch, length).
    """
    return _SPARSE_MAP_KERNEL(values, source, target, weight, np.array([length]))[0]


def apply_person_coefficients(
    coefficients: Tensor, columns: Floats, person: Ints, layout: TileLayout
) -> Tensor:
    """Compute each row's dot product with the coefficients of its task's person.

    Args:
        coefficients: Shape (batch, column, person). The result is differentiable in these.
        columns: The design matrix, of shape (column, row).
        person: Each task's person index.
        layout: The assignment of rows to tasks.

    Returns:
        Utilities, of shape (batch, row).
    """
    return _PERSON_KERNEL(coefficients, columns, person, layout.tiles)[0]


def sum_products_by_person(left: Floats, right: Floats, person: Ints, layout: TileLayout) -> Floats:
    """Sum `left[i] * right[j]` over each person's rows. Shape: (i, j, person)."""
    shape = np.array([len(left), len(right), person.max() + 1])
    return _PERSON_ADJOINT_KERNEL(left, shape, right, person, layout.tiles)[0]


@compile_kernel
def _apply_sparse_map(
    values: Floats, source: Ints, target: Ints, weight: Floats, length: Ints
) -> tuple[Floats]:
    out = np.zeros((len(values), length[0]))
    for batch_index in range(len(values)):
        for i in range(len(source)):
            out[batch_index, target[i]] += weight[i] * values[batch_index, source[i]]
    return (out,)


@compile_kernel
def _apply_person_coefficients(
    coefficients: Floats, columns: Floats, person: Ints, tiles: Ints
) -> tuple[Floats]:
    out, by_task = np.zeros((len(coefficients), columns.shape[1])), np.empty(TILE_WIDTH)
    for tile in range(len(tiles)):
        size, width, row, task, _ = tiles[tile]
        rows, tile_person = slice(row, row + size * width), person[task : task + width]
        for batch_index in range(len(out)):
            total = out[batch_index, rows].reshape(size, width)
            for column in range(len(columns)):
                x = columns[column, rows].reshape(size, width)
                by_person = coefficients[batch_index, column]
                for t in range(width):
                    by_task[t] = by_person[np.uint64(tile_person[t])]
                for j in range(size):
                    for t in range(width):
                        total[j, t] += by_task[t] * x[j, t]
    return (out,)


@compile_kernel
def _apply_person_adjoint(
    cotangent: Floats, shape: Ints, columns: Floats, person: Ints, tiles: Ints
) -> tuple[Floats]:
    out, by_task = np.zeros((shape[0], shape[1], shape[2])), np.empty(TILE_WIDTH)
    for tile in range(len(tiles)):
        size, width, row, task, _ = tiles[tile]
        rows, tile_person = slice(row, row + size * width), person[task : task + width]
        for batch_index in range(len(out)):
            tile_cotangent = cotangent[batch_index, rows].reshape(size, width)
            for column in range(len(columns)):
                x, by_person = columns[column, rows].reshape(size, width), out[batch_index, column]
                for t in range(width):
                    by_task[t] = tile_cotangent[0, t] * x[0, t]
                for j in range(1, size):
                    for t in range(width):
                        by_task[t] += tile_cotangent[j, t] * x[j, t]
                for t in range(width):
                    by_person[np.uint64(tile_person[t])] += by_task[t]
    return (out,)


def _pull_back_sparse_map(inputs: Tensors, outputs: Tensors, cotangent: Tensor) -> Tensors:
    values, source, target, weight, _ = inputs
    return _SPARSE_MAP_KERNEL(cotangent, target, source, weight, values.shape[1:])


def _pull_back_person_dot(inputs: Tensors, outputs: Tensors, cotangent: Tensor) -> Tensors:
    return _PERSON_ADJOINT_KERNEL(cotangent, inputs[0].shape, *inputs[1:])


_SPARSE_MAP_KERNEL = Kernel("sparse_sum", _apply_sparse_map, (2,), 1, _pull_back_sparse_map)
_PERSON_ADJOINT_KERNEL = Kernel("person_dot_adjoint", _apply_person_adjoint, (3,))
_PERSON_KERNEL = Kernel("person_dot", _apply_person_coefficients, (2,), 1, _pull_back_person_dot)
