"""A user's own addend to the utility, written as a function of columns and parameters."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from typing import Any

import numpy as np

from bayes_gpua.arrays import Bools, Floats, Ints, Tensor
from bayes_gpua.errors import ModelError, format_suggestion
from bayes_gpua.inference.distributions.conversion import convert_prior
from bayes_gpua.inference.parameters import ParameterValues
from bayes_gpua.inference.priors import convert_to_distribution
from bayes_gpua.io.stored_types import register_stored_type
from bayes_gpua.kernels.kernel import get_array_namespace


@register_stored_type("CustomTerm")
@dataclass(frozen=True, repr=False)
class CustomTerm:
    """A term of your own, for the `custom_terms` of any model that takes a formula.

    Args:
        function: Returns each option's additional utility. An argument that `priors` names is a
            parameter, and any other is a numeric column of the table. All are PyTensor variables,
            for `pm.math`. A column has the shape (task, option), without the "none" option.
        priors: Each parameter's prior, in any form that a model's `priors` takes. A prior with
            several elements makes a vector.

    Raises:
        ModelError: If `priors` names no argument of `function`, no argument is a column, or the
            result does not have one value for each option.

    Example:
        >>> import pymc as pm
        >>> import bayes_gpua as bg
        >>> def reward_fastest(cpu, bonus):
        ...     return bonus * pm.math.eq(cpu, cpu.max(axis=1, keepdims=True))
        >>> bg.CustomTerm(reward_fastest, {"bonus": pm.Normal.dist(0, 1)}).variables
        ['cpu']
    """

    function: Callable[..., Tensor]
    priors: Mapping[str, Any] = field(default_factory=dict, hash=False)

    def __post_init__(self) -> None:
        if not callable(self.function) or not isinstance(self.priors, Mapping):
            raise ModelError("CustomTerm takes a function, and a dict of its parameters' priors.")
        arguments = list(inspect.signature(self.function).parameters)
        for name in self.priors.keys() - set(arguments):
            hint = format_suggestion(name, arguments)
            raise ModelError(f"{self._name} has no argument {name!r} to put a prior on. {hint}")
        priors = {name: convert_prior(name, x) for name, x in self.priors.items()}
        object.__setattr__(self, "priors", priors)
        if not self.variables:
            raise ModelError(f"{self._name} reads no column. Add an argument named after one.")
        _build_graph(self.function, *self._signature)

    @cached_property
    def variables(self) -> list[str]:
        """The columns of the user's table that the term reads."""
        return [x for x in inspect.signature(self.function).parameters if x not in self.priors]

    @cached_property
    def sizes(self) -> dict[str, int]:
        """The number of elements of each parameter."""
        return {name: convert_to_distribution(x).size for name, x in self.priors.items()}

    def _evaluate(self, columns: Sequence[Floats], parameters: Sequence[Tensor]) -> Tensor:
        """Map columns (task, option) and parameters (batch, element) to (batch, task, option)."""
        if get_array_namespace(*parameters) is np:
            return _compile_graph(self.function, *self._signature)(*columns, *parameters)
        return _vectorize_graph(self.function, *self._signature, [*columns, *parameters])

    @property
    def _signature(self) -> tuple[tuple[str, ...], tuple[tuple[str, int], ...]]:
        return tuple(self.variables), tuple(self.sizes.items())

    @property
    def _name(self) -> str:
        return getattr(self.function, "__name__", repr(self.function))

    def __repr__(self) -> str:
        return f"CustomTerm({self._name}, {self.priors})"


class CustomUtility:
    """The sum of `terms` on the rows of one design. `columns` has their variables, by name."""

    def __init__(
        self,
        terms: Sequence[CustomTerm],
        columns: Mapping[str, Floats],
        task_of_row: Ints,
        is_inside: Bools,
    ) -> None:
        rows = np.flatnonzero(is_inside)[np.argsort(task_of_row[is_inside], kind="stable")]
        sizes = np.bincount(task_of_row[rows])[task_of_row[rows]]
        # The function is called once for each number of options, so that it needs no padding.
        blocks = [rows[sizes == size].reshape(-1, size) for size in np.unique(sizes)]
        self.calls = [
            (term, [[columns[name][block] for name in term.variables] for block in blocks])
            for term in terms
        ]
        self.index, self.inside_mask = np.zeros(len(is_inside), np.int64), 1.0 * is_inside
        self.index[np.concatenate([rows[:0], *map(np.ravel, blocks)])] = np.arange(len(rows))

    def compute_utility(self, values: ParameterValues) -> Tensor:
        """Compute the sum, of shape (batch, row)."""
        total = np.zeros((1, len(self.index)))
        for term, blocks in self.calls if self.inside_mask.any() else ():
            parameters = [values[name] for name in term.priors]
            parts = [term._evaluate(columns, parameters) for columns in blocks]
            flat = [part.reshape((part.shape[0], -1)) for part in parts]
            total = total + get_array_namespace(*flat).concatenate(flat, axis=1)[:, self.index]
        return total * self.inside_mask


def _build_graph(
    function: Callable[..., Tensor], variables: Sequence[str], sizes: Sequence[tuple[str, int]]
) -> tuple[list[Tensor], Tensor]:
    """Call `function` on symbolic columns and one value of each parameter."""
    import pytensor.tensor as pt

    from bayes_gpua.backends.graph_internals import rvs_in_graph

    columns = {name: pt.dmatrix(name) for name in variables}
    vectors = {name: pt.dvector(name, shape=(size,)) for name, size in sizes}
    parameters = {name: vectors[name][0] if size == 1 else vectors[name] for name, size in sizes}
    try:
        utility = pt.as_tensor(function(**columns, **parameters))
    except (TypeError, AttributeError, NotImplementedError) as error:
        raise ModelError(
            "A custom term gets PyTensor variables, so write it with pm.math or pytensor.tensor, "
            f"and return its value. It raised {type(error).__name__}: {error}"
        ) from error
    if utility.ndim != 2 or rvs_in_graph(utility):
        raise ModelError(
            "A custom term must return a value of shape (task, option), and create no random "
            "variable. Reduce with axis=1 and keepdims=True, and list every parameter in priors."
        )
    return [*columns.values(), *vectors.values()], utility + pt.zeros_like(columns[variables[0]])


def _vectorize_graph(
    function: Callable[..., Tensor],
    variables: Sequence[str],
    sizes: Sequence[tuple[str, int]],
    arguments: Sequence[Tensor],
) -> Tensor:
    import pytensor.tensor as pt

    from bayes_gpua.backends.graph_internals import vectorize_graph

    inputs, utility = _build_graph(function, variables, sizes)
    utility = vectorize_graph(utility, dict(zip(inputs, map(pt.as_tensor, arguments), strict=True)))
    return pt.atleast_Nd(utility, n=3)


@lru_cache(maxsize=64)
def _compile_graph(
    function: Callable[..., Tensor], variables: Sequence[str], sizes: Sequence[tuple[str, int]]
) -> Callable[..., Floats]:
    import pytensor
    import pytensor.tensor as pt

    inputs = [pt.dmatrix() for _ in variables] + [pt.dmatrix(shape=(None, n)) for _, n in sizes]
    utility = _vectorize_graph(function, variables, sizes, inputs)
    return pytensor.function(inputs, utility, on_unused_input="ignore")
