"""The design matrix and GP_UA's utility on the rows of `data.frame`, for a user's PyMC model."""

from typing import Any

import numpy as np
import pandas as pd

from bayes_gpua.arrays import Ints, Tensor
from bayes_gpua.data.choice.choice_data import ChoiceData
from bayes_gpua.errors import ChoiceDataError, ModelError
from bayes_gpua.kernels.kernel import get_array_namespace, is_symbolic
from bayes_gpua.kernels.layout import TileLayout
from bayes_gpua.kernels.shrinkage import OUTSIDE_DISTANCE, shrink_values
from bayes_gpua.models.design.encoder import FormulaEncoder


def build_design_matrix(
    data: ChoiceData, formula: str, *, reference: ChoiceData | None = None
) -> pd.DataFrame:
    """Evaluate a formula as standardized columns, as every model does.

    Each column has mean 0 and standard deviation 1 over the offered options, within each group if
    there are groups. A task counts by its weighted number of choices. A factor has a column for
    every level, so that distances do not depend on a reference level.

    Args:
        data: The choice sets.
        formula: The attributes, as in `"cost + np.log(time) + C(mode)"`.
        reference: The data that give the means, standard deviations and levels. To predict new
            sets, pass the training data. By default, `data`.

    Returns:
        One row per row of `data.frame`, with its index. The outside option's rows are 0.

    Raises:
        ChoiceDataError: `data` or `reference` is not `ChoiceData`, or they do not match.
        FormulaError: The formula cannot be evaluated.
        NotIdentifiedError: A column is constant.

    Example:
        >>> import bayes_gpua as bg
        >>> bg.build_design_matrix(bg.datasets.pc(), "cpu + memory").shape
        (9, 2)
    """
    require_choice_data(data)
    require_choice_data(reference := data if reference is None else reference)
    encoder, columns = FormulaEncoder.from_data(formula, reference)
    if reference is not data:
        columns = encoder.compute_columns(data)
    return pd.DataFrame(columns.T, data.frame.index, list(encoder.formula.column_names))


def compute_gpua_utility(value: Any, x: Any, data: ChoiceData, *, eta: Any, xi: Any) -> Tensor:
    """Compute GP_UA's final utility in each task: u = v − η(ηI + R)⁻¹v, the paper's equation 6.

    R = exp(−ξ · distance² / 2) is the similarity of the task's options, phantoms included. The
    outside option is similar to none, and its utility is its `value`. Each argument but `data` may
    be an array, a pandas object or a PyTensor variable, and the result is differentiable in all.

    Args:
        value: The objective value v, such as `b + x @ w`: one per row of `data.frame`, or a scalar.
        x: The coordinates that distance is measured on, of shape (row, column) or (row,).
        data: The choice sets.
        eta: η, the noise-to-signal ratio: a positive scalar.
        xi: ξ, the inverse squared length scale: a scalar, or one for each column of `x`.

    Returns:
        One utility per row: a PyTensor variable if any argument is one, and otherwise an array.

    Raises:
        ChoiceDataError: `data` is not `ChoiceData`.
        ModelError: An argument has the wrong shape or is not finite, or `eta` or `xi` is out of
            range.

    Example:
        >>> import bayes_gpua as bg
        >>> data = bg.datasets.pc()
        >>> x = bg.build_design_matrix(data, "cpu + memory")
        >>> bg.compute_gpua_utility(1.0, x, data, eta=0.1, xi=1)[:3].round(2).tolist()
        [0.92, 0.98, 0.92]
    """
    require_choice_data(data)
    row_count, is_outside = data.n_rows, data.is_outside
    value = convert_argument("value", value, [(row_count,), ()], data) * np.ones(row_count)
    x = convert_argument("x", x, [(row_count, None), (row_count,)], data)
    x = x[:, None] if x.ndim == 1 else x
    eta = convert_argument("eta", eta, [(), (1,)], data)
    xi = convert_argument("xi", xi, [(), (1,), _get_static_shape(x)[1:]], data)
    if not is_symbolic(eta) and (eta <= 0).any():
        raise ModelError(f"eta must be positive, not {eta}.")
    if not is_symbolic(xi) and (xi < 0).any():
        raise ModelError(f"xi must not be negative, but it is {xi}.")

    layout, rows = build_tile_layout(data)
    later, earlier = (rows[pair] for pair in layout.pair_rows)
    squares = (x[later] - x[earlier]) ** 2
    distances = xi * squares.sum(axis=1) if _get_static_shape(xi) in ((), (1,)) else squares @ xi
    if is_outside.any():
        distances = distances + OUTSIDE_DISTANCE * (is_outside[later] | is_outside[earlier])
    utility = shrink_values(value[rows][None], distances, eta, layout)[0][np.argsort(rows)]
    xp = get_array_namespace(utility)
    return xp.where(is_outside, value, utility) if is_outside.any() else utility


def build_tile_layout(data: ChoiceData) -> tuple[TileLayout, Ints]:
    """Lay the tasks out for the kernels, unmerged. Also returns each layout row's row of `data`."""
    order = np.argsort(data.sizes, kind="stable")
    layout, task = TileLayout.from_sizes(data.sizes[order]), data.task_of_row
    option_index = np.arange(data.n_rows) - data.starts[task]
    return layout, np.argsort(layout.get_row_index(np.argsort(order)[task], option_index))


def require_choice_data(data: object) -> None:
    if not isinstance(data, ChoiceData):
        raise ChoiceDataError(
            f"data must be ChoiceData, not a {type(data).__name__}. Read a table with "
            "ChoiceData.from_long or ChoiceData.from_wide."
        )


def convert_argument(
    name: str, value: Any, shapes: list[tuple[int | None, ...]], data: ChoiceData
) -> Tensor:
    """Return `value` as a float tensor of one of `shapes`, in which None matches any size."""
    if isinstance(value, list | tuple) and any(map(is_symbolic, value)):
        value = get_array_namespace(*value).stack(value)
    if is_symbolic(value):
        from bayes_gpua.backends import kernel_op  # noqa: F401  # Registers the kernels' op.

        value = getattr(value, "values", value).astype("float64")  # `pymc.dims` wraps a tensor.
    elif not np.isfinite(value := np.asarray(value, dtype=float)).all():
        raise ModelError(f"{name} has missing or infinite entries. Replace them with numbers.")
    actual = _get_static_shape(value)
    for shape in (x for x in shapes if len(x) == len(actual)):
        if all(a == b or None in (a, b) for a, b in zip(actual, shape, strict=True)):
            return value
    expected = " or ".join(dict.fromkeys(map(str, shapes))).replace("None", "any")
    raise ModelError(
        f"{name} has the shape {actual}, and needs {expected}. data.frame has {data.n_rows} rows."
    )


def _get_static_shape(value: Tensor) -> tuple[int | None, ...]:
    return value.type.shape if is_symbolic(value) else value.shape
