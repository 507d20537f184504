"""The logit likelihood of a panel in which each person has their own coefficients.

Persons are partitioned into blocks of `LANE_COUNT`. A block's *cells* form an array of shape
(option, task, person), padded with masked options and empty tasks. It is therefore one tile of the
other kernels, and a person's coefficients multiply its columns as one SIMD vector.
"""

from typing import Any, NamedTuple

import numba
import numpy as np
from llvmlite import ir
from numba.core import cgutils
from numba.extending import intrinsic

from bayes_gpua.arrays import Floats, Ints
from bayes_gpua.kernels.kernel import compile_kernel, compile_subroutine
from bayes_gpua.kernels.shrinkage import shrink_tiles, shrink_tiles_adjoint
from bayes_gpua.kernels.softmax import fill_residuals, normalize_tile

LANE_COUNT = 32  # The unroll factor of the other kernels' loops, with 512-bit vectors.
DIRECT, TRANSFORMED, INCLUSIVE = range(3)


class LinearPredictor(NamedTuple):
    """Design columns: first those of the tastes, and then those of the shared coefficients.

    Attributes:
        columns: A float32 array of shape (cell // LANE_COUNT, column, LANE_COUNT).
        taste_indices: The taste of each column of the first kind.
        shared_indices: The coefficient of each column of the second.
    """

    columns: np.ndarray
    taste_indices: Ints
    shared_indices: Ints


class PanelDesign(NamedTuple):
    """A panel in the block layout.

    Attributes:
        blocks: Shape (block, 4): the option count, the task count, first cell and first pair.
        counts: The number of choices of each cell.
        squared_distances: Of each pair of a task's options, if utility has a `TRANSFORMED` part.
        predictors: Utility is the `DIRECT` one plus GP_UA's H times the `TRANSFORMED` one. With
            an `INCLUSIVE` one, the last option is the outside option and the others form a nest.
            The `DIRECT` columns are differences from each task's first option.
        is_used: Whether each of `predictors` is part of the model.
    """

    blocks: Ints
    counts: Floats
    squared_distances: Floats
    predictors: tuple[LinearPredictor, ...]
    is_used: np.ndarray


@intrinsic
def _add_dot_products(context: Any, out: Any, left: Any, right: Any, count: Any) -> Any:
    """Add `count` elementwise products of `LANE_COUNT` values to `out`, summing in registers.

    LLVM does not vectorize an outer loop by itself. Each argument is (array, start, stride), in
    units of `LANE_COUNT` values, and no bound is checked.
    """

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        def get_pointer(argument: int, step: Any) -> Any:
            array, start, stride = cgutils.unpack_tuple(builder, arguments[argument])
            kind = signature.args[argument][0]
            vector = ir.VectorType(context.get_value_type(kind.dtype), LANE_COUNT)
            data = builder.bitcast(
                context.make_array(kind)(context, builder, array).data, vector.as_pointer()
            )
            return builder.gep(data, [builder.add(start, builder.mul(stride, step))])

        target = get_pointer(0, arguments[3].type(0))
        total = cgutils.alloca_once_value(builder, builder.load(target, align=8))
        with cgutils.for_range(builder, arguments[3]) as loop:
            loads = [builder.load(get_pointer(i, loop.index), align=4) for i in (1, 2)]
            factors = [builder.fpext(x, ir.VectorType(ir.DoubleType(), LANE_COUNT)) for x in loads]
            product = builder.fmul(*factors, flags=["contract"])
            builder.store(builder.fadd(builder.load(total), product, flags=["contract"]), total)
        builder.store(builder.load(total), target, align=8)

    return numba.void(*map(numba.types.unliteral, (out, left, right)), numba.intp), generate


@compile_subroutine
def _add_utility(
    predictor: LinearPredictor,
    tastes: Floats,
    shared: Floats,
    block: int,
    start: int,
    utility: Floats,
) -> None:
    """Add to `utility`, whose first cell is `start`. Either kind of coefficient may be empty."""
    columns, taste_indices, shared_indices = predictor
    stride, taste_count = columns.shape[1], len(taste_indices)
    first, last = 0 if tastes.size else taste_count, stride if shared.size else taste_count
    coefficients = np.empty((stride, LANE_COUNT))
    for column in range(first, taste_count):
        source = tastes[taste_indices[column], block * LANE_COUNT :]
        for lane in range(LANE_COUNT):
            coefficients[column, lane] = source[lane]
    for column in range(taste_count, last):
        coefficients[column] = shared[shared_indices[column - taste_count]]
    for row in range(len(utility) // LANE_COUNT):
        left = (columns, (start // LANE_COUNT + row) * stride + first, 1)
        _add_dot_products((utility, row, 0), left, (coefficients, first, 1), last - first)


@compile_subroutine
def _add_gradient(
    predictor: LinearPredictor,
    d_tastes: Floats,
    d_shared: Floats,
    block: int,
    start: int,
    d_utility: Floats,
) -> None:
    """The adjoint of `_add_utility`. `d_shared` has a row of partial sums for each coefficient."""
    columns, taste_indices, shared_indices = predictor
    stride, taste_count = columns.shape[1], len(taste_indices)
    for column in range(stride if d_shared.size else taste_count):
        if column < taste_count:
            out = (d_tastes, taste_indices[column] * d_tastes.shape[1] // LANE_COUNT + block, 0)
        else:
            out = (d_shared, shared_indices[column - taste_count], 0)
        left = (columns, start // LANE_COUNT * stride + column, stride)
        _add_dot_products(out, left, (d_utility, 0, 1), len(d_utility) // LANE_COUNT)


@compile_subroutine
def add_shared_utility(design: PanelDesign, offsets: Floats, shared: Floats) -> Floats:
    """Return `offsets` plus the shared coefficients' part of each linear predictor."""
    total = np.empty(offsets.shape)
    for kind in range(len(total)):
        if design.is_used[kind]:
            for cell in range(total.shape[1]):
                total[kind, cell] = offsets[kind, cell]
            _add_utility(
                design.predictors[kind], total[:0], shared, np.int64(0), np.int64(0), total[kind]
            )
    return total


@compile_subroutine
def _evaluate_logit(
    utility: Floats, counts: Floats, work: Floats, block: int, log_likelihood: Floats
) -> None:
    """Add each person's log-likelihood, and overwrite `utility` (option, width) by its gradient."""
    probability = work[0, : utility.size].reshape(utility.shape)
    normalize_tile(utility, probability, work[1])
    row_count = utility.size // LANE_COUNT
    _add_dot_products((log_likelihood, block, 0), (counts, 0, 1), (utility, 0, 1), row_count)
    fill_residuals(counts, probability, utility, work[1])


@compile_subroutine
def _evaluate_nest(
    utility: Floats, counts: Floats, scale: float, work: Floats, block: int, log_likelihood: Floats
) -> float:
    """As `_evaluate_logit`, for the nest against the last option. Returns d / d`scale`."""
    size, width = len(utility) - 1, utility.shape[1]
    inside, probability = utility[:size], np.empty((size, width))
    value, binary, binary_counts = np.zeros(width), np.empty((2, width)), np.zeros((2, width))
    for t in range(width):
        value[t] = inside[0, t]
    normalize_tile(inside, probability, work[1])
    for t in range(width):
        value[t] -= inside[0, t]
        binary[0, t], binary[1, t] = scale * value[t], utility[size, t]
    for j in range(size + 1):
        for t in range(width):
            binary_counts[j // size, t] += counts[j, t]
    _evaluate_logit(binary, binary_counts, work, block, log_likelihood)
    for j in range(size):
        for t in range(width):
            inside[j, t] = scale * binary[0, t] * probability[j, t]
    d_scale = 0.0
    for t in range(width):
        utility[size, t] = binary[1, t]
        d_scale += binary[0, t] * value[t]
    return d_scale


@compile_kernel
def compute_panel_likelihood(
    design: PanelDesign, offsets: Floats, tastes: Floats, shared: Floats, scalars: Floats
) -> tuple[Floats, Floats, Floats, Floats]:
    """Compute each person's log-likelihood, and the gradient of their sum.

    Args:
        design: The panel.
        offsets: The constant part of each linear predictor, of shape (predictor, cell).
        tastes: Each person's coefficients, of shape (taste, person).
        shared: The shared coefficients. If it is empty, `offsets` includes their part.
        scalars: η, ξ and the scale of the nest.

    Returns:
        The log-likelihoods, and the gradients in `tastes`, `shared` and `scalars`.
    """
    log_likelihood, d_tastes = np.zeros(tastes.shape[1]), np.zeros(tastes.shape)
    d_shared, d_scalars, eta = np.zeros((len(shared), LANE_COUNT)), np.zeros(3), scalars[:1]
    max_cell_count = 0
    for size, task_count, _, _ in design.blocks:
        max_cell_count = max(max_cell_count, (size + 1) * task_count * LANE_COUNT)
    utilities, work = np.empty((3, max_cell_count)), np.empty((2, max_cell_count))
    for block in range(len(design.blocks)):
        size, task_count, start, pair = design.blocks[block]
        width = task_count * LANE_COUNT
        count = size * width
        for kind in range(3):
            if design.is_used[kind]:
                offset, skip = offsets[kind, start:], width if kind == DIRECT else 0
                for cell in range(count):
                    utilities[kind, cell] = offset[cell]
                predictor, part = design.predictors[kind], utilities[kind, skip:count]
                _add_utility(predictor, tastes, shared, block, start + skip, part)
        utility, value = utilities[DIRECT, :count], utilities[TRANSFORMED, :count].reshape(1, count)
        counts = design.counts[start : start + count].reshape(size, width)
        if design.is_used[TRANSFORMED]:
            tiles = np.zeros((1, 5), np.int64)
            tiles[0, 0], tiles[0, 1] = size, width
            distances = design.squared_distances[pair : pair + (size - 1) * count // 2]
            shrinkage = shrink_tiles(value, scalars[1] * distances, eta, tiles)
            for cell in range(count):
                utility[cell] += shrinkage[0][0, cell]
        inside_count = size - int(design.is_used[INCLUSIVE])
        inside = utility.reshape(size, width)[:inside_count]
        _evaluate_logit(inside, counts[:inside_count], work, block, log_likelihood)
        if design.is_used[INCLUSIVE]:
            utility[inside.size :] = 0
            inclusive = utilities[INCLUSIVE, :count].reshape(size, width)
            d_scalars[2] += _evaluate_nest(
                inclusive, counts, scalars[2], work, block, log_likelihood
            )
        if design.is_used[TRANSFORMED]:
            cotangent = utility.reshape(1, count)
            d_value, d_distance, d_eta = shrink_tiles_adjoint(
                cotangent, value, *shrinkage, eta, tiles
            )
            for cell in range(count):
                value[0, cell] = d_value[0, cell]
            d_scalars[0] += d_eta[0]
            d_scalars[1] += d_distance @ distances
        for kind in range(3):
            if design.is_used[kind]:
                skip = width if kind == DIRECT else 0
                predictor, part = design.predictors[kind], utilities[kind, skip:count]
                _add_gradient(predictor, d_tastes, d_shared, block, start + skip, part)
    return log_likelihood, d_tastes, d_shared @ np.ones(LANE_COUNT), d_scalars
