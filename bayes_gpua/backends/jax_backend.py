"""A log density on JAX's default device, which may be a GPU, with each kernel in `jax.numpy`.

Each implementation has the inputs and outputs of its kernel. Index arrays arrive as NumPy
constants, so they can determine shapes. Gradients come from JAX's automatic differentiation, which
makes these an independent check of the numba kernels.
"""

import warnings
from collections.abc import Callable, Iterator
from itertools import chain, combinations, islice, permutations, product
from math import factorial, prod
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import pytensor.tensor as pt
from jax import Array
from jax.scipy.stats import norm
from pytensor.compile.mode import JAX
from pytensor.graph import Apply, Constant, FunctionGraph
from pytensor.link.jax.dispatch import jax_funcify
from pytensor.link.jax.dispatch.shape import JAXShapeTuple
from pytensor.tensor.basic import MakeVector
from pytensor.tensor.elemwise import DimShuffle

from bayes_gpua.arrays import Bools, Floats, Ints, Tensor
from bayes_gpua.backends.jax_program import enable_float64, multiply_vector
from bayes_gpua.errors import ModelError
from bayes_gpua.kernels.layout import TileLayout

type Outputs = tuple[Array, ...]

_MAX_RUN_COUNT = 8  # Each run of tiles compiles to its own code, so more runs use indexing.
_MAX_UNROLLED_SIZE = 5
_MAX_ORDER_COUNT = 720
_GRID_HALF_WIDTH = 7.0  # Of Thurstone's grid, in standard deviations.
_BASE_CELL_COUNT = 128  # Of the coarser grid, times the square root of the item count.


class JaxLogDensity:
    """A graph's log density. `compute_value` is the JAX function of a point, for the sampler."""

    def __init__(self, density: Tensor, point: Tensor) -> None:
        enable_float64()
        graph = FunctionGraph([point], [density], clone=True)
        JAX.optimizer.rewrite(graph)
        _pack_scalars(graph)
        with warnings.catch_warnings():
            # PyMC's checks that each scale is positive, which the default back end also leaves out.
            warnings.filterwarnings("ignore", "Skipping .* as JAX tracing would remove it")
            self.compute_value = jax_funcify(graph, squeeze_output=True)
        self._compute_with_gradient = jax.jit(jax.value_and_grad(self.compute_value))

    def __call__(self, point: Floats) -> tuple[float, Floats]:
        value, gradient = self._compute_with_gradient(point)
        return float(value), np.array(gradient)


def _pack_scalars(graph: FunctionGraph) -> None:
    """Move data-dependent scalars into one array, since JAX compiles scalars into the program."""
    inputs = dict.fromkeys(item for node in graph.toposort() for item in node.inputs)
    constants = [x for x in inputs if isinstance(x, pt.TensorConstant) and not x.ndim]
    scalars = [
        x for x in constants if x.dtype == "float64" and not (2 * x.data.item()).is_integer()
    ]
    packed = pt.constant(np.array([x.data for x in scalars]))
    for index, scalar in enumerate(scalars):
        graph.replace(scalar, packed[index])


def _split_tiles(values: Array, tiles: Ints, extents: Ints) -> list[Array]:
    """Split the last axis into runs of equal tiles, each of shape (..., tile, extent, task).

    `extents` is each tile's number of entries for one task. Unlike indexing, this needs neither a
    gather nor, in the gradient, a scatter.
    """
    starts = _find_tile_runs(tiles)
    shapes = np.column_stack(
        [np.diff(starts, append=len(tiles)), extents[starts], tiles[starts, 1]]
    )
    parts = jnp.split(values, shapes.prod(axis=1).cumsum()[:-1], axis=-1)
    return [x.reshape(*x.shape[:-1], *shape) for x, shape in zip(parts, shapes, strict=True)]


def _find_tile_runs(tiles: Ints) -> Ints:
    """The index of the first tile of each run of tiles with one shape."""
    return np.flatnonzero(np.diff(tiles[:, :2], axis=0, prepend=0).any(axis=1))


def _join_tiles(parts: list[Array]) -> Array:
    return jnp.concatenate([jax.lax.collapse(x, x.ndim - 3) for x in parts], axis=-1)


def compute_log_softmax(utility: Array, tiles: Ints) -> Outputs:
    if len(_find_tile_runs(tiles)) <= _MAX_RUN_COUNT:
        parts = _split_tiles(utility, tiles, tiles[:, 0])
        log_probability = _join_tiles([jax.nn.log_softmax(x, axis=-2) for x in parts])
    else:
        layout = TileLayout(tiles)
        task = layout.task_of_row
        maximum, log_total = _split_log_sum_exp(utility.T, task, layout.task_count)
        log_probability = (utility.T - maximum[task] - log_total[task]).T
    return log_probability, jnp.exp(log_probability)


def _split_log_sum_exp(values: Array, segment: Ints, segment_count: int) -> Outputs:
    """Return each segment's maximum, and its log-sum-exp minus that maximum."""
    maximum = jax.ops.segment_max(jax.lax.stop_gradient(values), segment, segment_count)
    total = jax.ops.segment_sum(jnp.exp(values - maximum[segment]), segment, segment_count)
    return maximum, jnp.log(total)


def pull_back_log_softmax(cotangent: Array, probability: Array, tiles: Ints) -> Outputs:
    return jax.vjp(lambda x: compute_log_softmax(x, tiles)[0], jnp.log(probability))[1](cotangent)


def compute_log_likelihood(
    offset: Array, coefficients: Array, design: Array, counts: Array, tiles: Ints
) -> Outputs:
    def compute_total(offset: Array, coefficients: Array) -> Array:
        utility = multiply_vector(coefficients, design)[None] + (offset if offset.size else 0)
        return (compute_log_softmax(utility, tiles)[0][0] * counts).sum()

    value, gradients = jax.value_and_grad(compute_total, (0, 1))(offset, coefficients)
    return value[None], *gradients


def shrink_values(value: Array, distance: Array, eta: Array, tiles: Ints) -> Outputs:
    """The factors are left empty: only numba's adjoint reads them."""
    similarity = jnp.exp(-distance / 2)
    return _solve_shrinkage(value, similarity, eta, tiles), similarity, jnp.empty(0), jnp.empty(0)


def pull_back_shrinkage(
    cotangent: Array, value: Array, _: Array, similarity: Array, *rest: Any
) -> Outputs:
    eta, tiles = rest[-2:]
    pull_back = jax.vjp(lambda v, s, e: _solve_shrinkage(v, s, e, tiles), value, similarity, eta)[1]
    value_gradient, similarity_gradient, eta_gradient = pull_back(cotangent)
    return value_gradient, -similarity / 2 * similarity_gradient, eta_gradient


def _solve_shrinkage(value: Array, similarity: Array, eta: Array, tiles: Ints) -> Array:
    """u = v − η(ηI + R)⁻¹v, for all the tasks of one run of tiles at once."""
    sizes, parts = tiles[:, 0], []
    similarities = _split_tiles(similarity, tiles, sizes * (sizes - 1) // 2)
    for part, pairs in zip(_split_tiles(value, tiles, sizes), similarities, strict=True):
        if (size := part.shape[2]) <= _MAX_UNROLLED_SIZE:
            parts.append(_solve_unrolled(pairs, 1 + eta, part))
        else:
            lower = jnp.zeros((*pairs.shape[::2], size, size))
            lower = lower.at[..., *np.tril_indices(size, -1)].set(pairs.mT)
            matrix = lower + lower.mT + (1 + eta) * jnp.eye(size)
            parts.append(jnp.linalg.solve(matrix, part.transpose(1, 3, 2, 0)).transpose(3, 0, 2, 1))
    return value - eta * _join_tiles(parts)


def _solve_unrolled(pairs: Array, diagonal: Array, values: Array) -> Array:
    """Symmetric Gaussian elimination in elementwise operations, which XLA fuses over the tasks."""
    entries, solution = iter(jnp.unstack(pairs, axis=1)), list(jnp.unstack(values, axis=2))
    size = len(solution)
    lower = [[*islice(entries, i), diagonal] for i in range(size)]
    for k, i in combinations(range(size), 2):
        ratio = lower[i][k] / lower[k][k]
        solution[i] -= ratio * solution[k]
        for j in range(k + 1, i + 1):
            lower[i][j] -= ratio * lower[j][k]
    for k in reversed(range(size)):
        known = sum(lower[i][k] * solution[i] for i in range(k + 1, size))
        solution[k] = (solution[k] - known) / lower[k][k]
    return jnp.stack(solution, axis=2)


def apply_sparse_map(
    values: Array, source: Ints, target: Ints, weight: Array, length: Ints
) -> Outputs:
    return (jnp.zeros((len(values), length[0])).at[:, target].add(weight * values[:, source]),)


def apply_person_coefficients(
    coefficients: Array, columns: Array, person: Ints, tiles: Ints
) -> Outputs:
    if len(_find_tile_runs(tiles)) > _MAX_RUN_COUNT:
        return ((coefficients[..., person[TileLayout(tiles).task_of_row]] * columns).sum(axis=1),)
    by_task = _split_tiles(_expand_persons(coefficients, person), tiles, np.ones(len(tiles), int))
    pairs = zip(by_task, _split_tiles(columns, tiles, tiles[:, 0]), strict=True)
    return (_join_tiles([(x * y).sum(axis=1) for x, y in pairs]),)


def _expand_persons(values: Array, person: Ints) -> Array:
    """Compute `values[..., person]`, by broadcasting if the panel is sorted and balanced."""
    task_count = len(person) // values.shape[-1]
    if np.array_equal(person, np.arange(values.shape[-1]).repeat(task_count)):
        return jnp.repeat(values, task_count, axis=-1)
    return values[..., person]


def pull_back_person_coefficients(cotangent: Array, shape: Ints, *rest: Any) -> Outputs:
    zeros = jnp.zeros(tuple(shape))
    return jax.vjp(lambda x: apply_person_coefficients(x, *rest)[0], zeros)[1](cotangent)


def compute_prospect_values(parameters: Array, table: Array, flags: Ints) -> Outputs:
    # Shapes: (branch, 1, row), to broadcast against parameters of shape (batch, row).
    fields = table.reshape(-1, 6, 1, table.shape[1]).swapaxes(0, 1)
    sign, log_magnitude, is_cumulated, probability, log_probability, log_auxiliary = fields

    def compute_values(parameters: Array) -> Array:
        alpha, beta, aversion, gamma, delta, elevation = parameters.swapaxes(0, 1)
        shape = jnp.where(sign > 0, gamma, delta)
        if flags[0]:  # Prelec's weighting, and otherwise Tversky and Kahneman's.
            log_weight = -elevation * jnp.exp(jnp.minimum(shape * log_auxiliary, 100))
        else:
            both = jnp.logaddexp(shape * log_probability, shape * log_auxiliary)
            log_weight = shape * log_probability - both / shape
        weight = jnp.where((probability > 0) & (probability < 1), jnp.exp(log_weight), probability)
        magnitude = jnp.exp(jnp.minimum(jnp.where(sign > 0, alpha, beta) * log_magnitude, 100))
        value = jnp.where(sign < 0, -aversion, sign) * magnitude
        return (value * (weight - is_cumulated * jnp.roll(weight, 1, axis=0))).sum(axis=0)

    return _differentiate_separable(compute_values, parameters)


def _differentiate_separable(function: Callable[[Array], Array], point: Array) -> Outputs:
    """Values and their derivatives, where each input affects exactly one value."""
    values, pull_back = jax.vjp(function, point)
    return values, pull_back(jnp.ones_like(values))[0]


def compute_plackett_luce(
    inputs: Array, _: Ints, starts: Ints, tier_size: Ints, is_unranked: Bools, sizes: Ints
) -> Outputs:
    def compute_log_probabilities(inputs: Array) -> Array:
        ties = inputs[starts[-1] :].reshape(len(starts) - 1, len(sizes) - 1)
        log_delta, out = jnp.pad(ties, ((0, 0), (1, 0))), jnp.zeros(len(ties))
        for rankings, rows in _group_by_length(starts):
            values = _sum_stages(
                inputs[rows], log_delta[rankings], tier_size[rows], is_unranked[rows], sizes
            )
            out = out.at[rankings].set(values)
        return out

    return _differentiate_separable(compute_log_probabilities, inputs)


def _sum_stages(
    utility: Array, log_delta: Array, tier: Ints, unranked: Bools, sizes: Ints
) -> Array:
    """Shapes: (ranking, position), but log_delta (ranking, size of tie)."""
    length = utility.shape[1]
    utility -= jax.lax.stop_gradient(utility.max(axis=1, keepdims=True))
    total = jnp.zeros_like(utility)
    for size, delta in zip(sizes, jnp.exp(log_delta).T, strict=True):
        # Elementary symmetric polynomials of the roots, over the items from each position on.
        roots, after = jnp.exp(utility / size), jnp.ones_like(utility)
        for _ in range(size):
            sums = jax.lax.cumsum(roots * after, axis=1, reverse=True)
            after = jnp.pad(sums[:, 1:], ((0, 0), (0, 1)))
        total += delta[:, None] * sums

    tier_starts = _find_tier_starts(tier)
    is_remaining = np.logical_or.accumulate(unranked, axis=1)
    is_chosen = ~is_remaining & (tier_starts < length - 1)
    tie = jnp.take_along_axis(log_delta, np.searchsorted(sizes, tier * is_chosen), axis=1)
    stage = tie - jnp.log(jnp.take_along_axis(total, tier_starts, axis=1))
    best = (is_chosen / tier * (utility + stage)).sum(axis=1)
    # A ranked row after the unranked ones was chosen from them as the worst.
    has_worst = is_remaining[:, -1] & ~unranked[:, -1]
    is_candidate = is_remaining | ~has_worst[:, None]
    return best + has_worst * jax.nn.log_softmax(-utility, where=is_candidate)[:, -1]


def compute_thurstone(inputs: Array, _: Ints, starts: Ints, tier_size: Ints) -> Outputs:
    def compute_log_probabilities(inputs: Array) -> Array:
        mean, log_sd = jnp.pad(inputs, (0, 2 * starts[-1] - len(inputs))).reshape(2, -1)
        out = jnp.zeros(len(starts) - 1)
        for rankings, rows in _group_by_length(starts):
            ranking_index, orders = _list_strict_orders(rows, tier_size)
            is_last = np.arange(rows.shape[1]) < tier_size[orders[:, :1]]
            values = _integrate_order(mean[orders], jnp.exp(log_sd[orders]), is_last)
            maximum, log_total = _split_log_sum_exp(values, ranking_index, len(rankings))
            out = out.at[rankings].set(maximum + log_total)
        return out

    return _differentiate_separable(compute_log_probabilities, inputs)


def _integrate_order(mean: Array, sd: Array, is_last: Bools) -> Array:
    """The log probability that utilities increase along axis 1, in any order where `is_last`."""
    low = jax.lax.stop_gradient((mean - _GRID_HALF_WIDTH * sd).min(axis=1, keepdims=True))
    high = jax.lax.stop_gradient((mean + _GRID_HALF_WIDTH * sd).max(axis=1, keepdims=True))

    def integrate_on_grid(cell_count: int) -> Array:
        step = (high - low) / cell_count
        grid = low + step * np.arange(cell_count + 1)

        def add_item(log_cdf: Array, item: Outputs) -> tuple[Array, None]:
            """`log_cdf` is the log probability that the items so far are ordered below a point."""
            center, width, is_unordered = (x[:, None] for x in item)
            density = log_cdf + norm.logpdf(grid, center, width)
            # Each cell's integral, exact where the log density is linear across it.
            change = jnp.sqrt(jnp.diff(density) ** 2 + 1e-10)
            maximum = (density[:, 1:] + density[:, :-1] + change) / 2
            cells = jnp.hstack([density[:, :1], maximum + jnp.log(-jnp.expm1(-change) / change)])
            log_integral = _accumulate_logs(cells) + jnp.log(step)
            log_product = log_cdf + norm.logcdf(grid, center, width)
            return jnp.where(is_unordered, log_product, log_integral), None

        items = (mean.T, sd.T, is_last.T)
        return jax.lax.scan(jax.checkpoint(add_item), jnp.zeros_like(grid), items)[0][:, -1]

    # The error falls with the square of the step, so two grids cancel most of it.
    cell_count = int(_BASE_CELL_COUNT * mean.shape[1] ** 0.5)
    return (4 * integrate_on_grid(2 * cell_count) - integrate_on_grid(cell_count)) / 3


@jax.custom_vjp
def _accumulate_logs(values: Array) -> Array:
    """`cumlogsumexp` on the last axis. JAX's own gradient of it takes seconds to compile."""
    return jax.lax.cumlogsumexp(values, axis=values.ndim - 1)


def _pull_back_accumulation(residuals: Outputs, cotangent: Array) -> Outputs:
    values, totals = residuals
    log_parts = jnp.log(jnp.maximum(jnp.stack([cotangent, -cotangent]), 0)) - totals
    sums = jax.lax.cumlogsumexp(log_parts, axis=values.ndim, reverse=True)
    positive, negative = jnp.exp(values + sums)
    return (positive - negative,)


_accumulate_logs.defvjp(lambda x: (y := _accumulate_logs(x), (x, y)), _pull_back_accumulation)


def _list_strict_orders(rows: Ints, tier_size: Ints) -> tuple[Ints, Ints]:
    """Each order that breaks the ties above the last tier: its ranking and rows, worst first."""
    ranking_index, orders = [], []
    for index, tier_starts in enumerate(_find_tier_starts(tier_size[rows])):
        *tiers, last = np.split(rows[index], np.unique(tier_starts)[1:])
        if (order_count := prod(factorial(len(tier)) for tier in tiers)) > _MAX_ORDER_COUNT:
            raise ModelError(
                f"A ranking's ties allow {order_count:,} orders, and under JAX Thurstone has a "
                f"limit of {_MAX_ORDER_COUNT}. Use the default back end, numba."
            )
        for tier_orders in product(*map(permutations, tiers)):
            orders.append([*chain(*tier_orders), *last][::-1])
        ranking_index += [index] * order_count
    return np.array(ranking_index), np.array(orders)


def _group_by_length(starts: Ints) -> Iterator[tuple[Ints, Ints]]:
    """The rankings of each length, and their rows, of shape (ranking, position)."""
    lengths = np.diff(starts)
    for length in np.unique(lengths):
        rankings = np.flatnonzero(lengths == length)
        yield rankings, starts[rankings, None] + np.arange(length)


def _find_tier_starts(tier_size: Ints) -> Ints:
    """The position at which each position's tier starts. Shape: (ranking, position)."""
    tier_index = np.floor(np.cumsum(1 / tier_size, axis=1) - 0.5 / tier_size)  # A tier sums to 1.
    is_tier_start = np.diff(tier_index, prepend=-1) > 0
    return np.maximum.accumulate(is_tier_start * np.arange(tier_size.shape[1]), axis=1)


# By `Kernel.name`.
_IMPLEMENTATIONS: dict[str, Callable[..., Outputs]] = {
    "log_softmax": compute_log_softmax,
    "log_softmax_adjoint": pull_back_log_softmax,
    "log_likelihood": compute_log_likelihood,
    "shrink": shrink_values,
    "shrink_adjoint": pull_back_shrinkage,
    "sparse_sum": apply_sparse_map,
    "person_dot": apply_person_coefficients,
    "person_dot_adjoint": pull_back_person_coefficients,
    "prospect": compute_prospect_values,
    "plackett_luce": compute_plackett_luce,
    "thurstone": compute_thurstone,
}


def make_shapes_static(node: Apply) -> list[Tensor] | None:
    """Pass shapes to a kernel as tuples, since JAX would trace an array of them."""
    inputs = [_convert_to_tuple(item) if item.dtype == "int64" else item for item in node.inputs]
    return None if inputs == node.inputs else node.clone_with_new_inputs(inputs, False).outputs


def _convert_to_tuple(item: Tensor) -> Tensor:
    op = item.owner and item.owner.op
    is_listed = isinstance(op, MakeVector) or (isinstance(op, DimShuffle) and not op.input_ndim)
    return JAXShapeTuple()(*item.owner.inputs) if is_listed else item


def convert_to_jax(op: Any, node: Apply, **_: Any) -> Callable[..., Any]:
    if str(op) not in _IMPLEMENTATIONS:
        raise ModelError(
            f"This model's {op} kernel has no JAX version. Use the default back end, numba."
        )
    implementation = _IMPLEMENTATIONS[str(op)]
    indices = {
        index: item.data
        for index, item in enumerate(node.inputs)
        if isinstance(item, Constant) and item.data.dtype.kind != "f"
    }

    def call_kernel(*inputs: Any) -> Any:
        outputs = implementation(*[indices.get(index, item) for index, item in enumerate(inputs)])
        return outputs[0] if len(outputs) == 1 else outputs

    return call_kernel
