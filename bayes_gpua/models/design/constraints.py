"""Sign and order constraints (monotonicity), expressed as positive increments.

A constrained attribute's coefficients are a sum of increments: one for each slope, or for each
pair of adjacent levels. Inference uses their logarithms, so every draw satisfies the constraints.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, Self

import numpy as np
import pandas as pd

from bayes_gpua.arrays import Bools, Floats, Ints
from bayes_gpua.errors import ModelError, format_suggestion, format_truncated_list, require_known
from bayes_gpua.formula.formula import Formula
from bayes_gpua.io.stored_types import register_stored_type
from bayes_gpua.io.tables import find_label_indices, format_values, parse_numbers
from bayes_gpua.messages import Argument, PythonOnly

type Constraint = str | Sequence[Any]

_SIGNS = {"increasing": 1, "decreasing": -1, "positive": 1, "negative": -1}
_ARGUMENT = Argument("constraints", is_bare=True)


@register_stored_type("Increments")
@dataclass(frozen=True, eq=False)
class Increments:
    """The positive parameters of the constrained attributes.

    Attributes:
        labels: One for each increment: `price`, or `room[balcony > inside]`.
        attribute_names: The formula term of each increment.
        contrasts: Each increment as a combination of the formula's coefficients, of shape
            (increment, column).
        loadings: The combination of the formula's columns that each increment multiplies, of the
            same shape. A factor's reference level has the loading 0.
        is_continuous: Whether each increment is the slope of a column with over two values.
    """

    labels: tuple[str, ...]
    attribute_names: tuple[str, ...]
    contrasts: Floats
    loadings: Floats
    is_continuous: Bools

    @classmethod
    def from_constraints(
        cls,
        constraints: Mapping[str, Constraint],
        formula: Formula,
        is_reported: Bools,
        frame: pd.DataFrame,
    ) -> Self:
        """Resolve `constraints` against a formula and the training rows of the inside options."""
        terms = {name: find_only_term(name, formula, _ARGUMENT) for name in constraints}
        if len(set(terms.values())) < len(terms):
            raise ModelError(t"{_ARGUMENT} names one attribute twice: {format_values(terms)}.")
        x, names = formula.compute_columns(frame, str), np.array(formula.column_names)
        identity, rows = np.eye(len(names)), list[tuple[Any, ...]]()
        for name, term in terms.items():
            columns = np.flatnonzero(np.array(formula.column_terms) == term)
            if term in formula.levels:
                order = _order_levels(term, constraints[name], formula, columns, frame)
                levels, columns = [formula.levels[term][i] for i in order], columns[order]
                reference = np.array(formula.is_reference)[columns].argmax()
                for index, (worse, better) in enumerate(pairwise(levels), 1):
                    contrast = identity[columns[index]] - identity[columns[index - 1]]
                    loading = identity[columns[index:]].sum(axis=0)
                    loading[columns] -= loading[columns[reference]]
                    rows.append((f"{term}[{better} > {worse}]", term, contrast, loading, False))
                continue
            if not is_reported[columns].all():
                raise ModelError(
                    f"The coefficients of {term} are differences from a reference level, so they "
                    "have no sign to constrain. Remove the term that they are collinear with."
                )
            sign = _resolve_sign(name, constraints[name])
            if name != term:
                sign *= _find_direction(name, term, x[columns], frame)
            for j in columns:
                is_continuous = not formula.is_interaction[j] and len(np.unique(x[j])) > 2
                rows.append((str(names[j]), term, *[sign * identity[j]] * 2, is_continuous))
        labels, attribute_names, *arrays = zip(*rows, strict=True)
        return cls(labels, attribute_names, *map(np.array, arrays))

    @property
    def is_constrained(self) -> Bools:
        """Whether each column of the formula belongs to a constrained attribute."""
        return self.contrasts.any(axis=0)

    @property
    def centered_loadings(self) -> Floats:
        """`loadings` with mean 0 over a factor's levels, so that its reference has no effect."""
        names = np.array(self.attribute_names)
        is_factor = np.count_nonzero(self.contrasts, axis=1)[:, None] > 1
        masks = (names[:, None] == names) @ (self.contrasts != 0) * is_factor
        totals = self.loadings.sum(axis=1, keepdims=True)
        return self.loadings - masks * totals / np.maximum(masks.sum(axis=1, keepdims=True), 1)

    def clip_coefficients(self, coefficients: Floats) -> Floats:
        """Set each negative increment to 0, in a vector with one coefficient for each column."""
        increments = np.maximum(self.contrasts @ coefficients, 0)
        return coefficients * ~self.is_constrained + increments @ self.centered_loadings


def validate_constraints(constraints: Any) -> dict[str, Constraint]:
    """Check the form of `constraints=`, and return a copy with each list of levels as a tuple."""
    if not isinstance(constraints, Mapping):
        raise ModelError(
            'constraints maps each attribute to its constraint, as in {"price": "decreasing"}, '
            f"not {constraints!r}."
        )
    result: dict[str, Constraint] = {}
    for name, value in constraints.items():
        if isinstance(value, str):
            require_known(value, _SIGNS, f"There is no constraint {value!r}, given for {name}.")
            result[name] = value
        elif np.ndim(value) == 1 and len(value) > 1:
            result[name] = tuple(pd.Series(value, dtype=object).tolist())
        else:
            raise ModelError(
                f"The constraint on {name} must be {format_values(_SIGNS)}, or a list of its "
                f"levels from worst to best, not {value!r}."
            )
    return result


def find_only_term(name: str, formula: Formula, argument: Argument) -> str:
    """Find the one term that is named `name` or reads that variable. `argument` is for errors."""
    variables = dict(zip(formula.column_terms, map(set, formula.column_variables), strict=True))
    if name not in (known := [*variables, *formula.variables]):
        cause = t"{argument} names {name!r}, which is not an attribute of the formula."
        raise ModelError(cause, format_suggestion(name, known))
    required = variables.get(name, {name})
    term, *others = terms = [x for x in variables if required <= variables[x]]
    if others:
        raise ModelError(
            t"{argument} names {name!r}, which is in several terms "
            t"({format_truncated_list(terms)}) whose sum could have either sign. Keep one term.",
            PythonOnly("RandomTastes(traits=) lets its coefficient depend on the person."),
        )
    columns = np.flatnonzero(np.array(formula.column_terms) == term)
    if len(columns) > 1 and not formula.is_level[columns[0]]:
        raise ModelError(
            t"{argument} names {name!r}, which enters as {term}: a basis of several columns.",
            "Use one column, or a factor.",
        )
    if name != term and (formula.is_level[columns[0]] or variables[term] != required):
        raise ModelError(t"{name} enters the formula as {term}. Name {term!r} in {argument}.")
    return term


def _resolve_sign(name: str, constraint: Constraint) -> int:
    if isinstance(constraint, str):
        return _SIGNS[constraint]
    signs = set(np.sign(np.diff(parse_numbers(pd.Series(constraint)))))
    if signs not in ({1}, {-1}):
        raise ModelError(
            t"{_ARGUMENT} orders the levels of {name}, which the formula reads as a number.",
            f'Write C({name}) in the formula, or use "increasing" or "decreasing".',
        )
    return int(signs.pop())


def _find_direction(name: str, term: str, x: Floats, frame: pd.DataFrame) -> int:
    """Return 1 if the transformed column `x` increases with the variable `name`, or else −1."""
    changes = np.diff(x[0, np.argsort(parse_numbers(frame[name]))])
    if changes.min() < 0 < changes.max():
        raise ModelError(
            f"{term} is not monotonic in {name}.",
            t"To constrain the sign of its coefficient, name {term!r} in {_ARGUMENT}.",
        )
    return 1 if changes.max() > 0 else -1


def _order_levels(
    name: str, constraint: Constraint, formula: Formula, columns: Ints, frame: pd.DataFrame
) -> Ints:
    """Return the indices of a factor's levels, from worst to best."""
    levels = formula.levels[name]
    if not isinstance(constraint, str):
        order = find_label_indices(constraint, levels)
        if sorted(order) != list(range(len(levels))):
            raise ModelError(
                f"The constraint on {name} must list each of its levels once, from worst to best: "
                f"{format_values(levels, 20)}. It has {format_values(constraint, 20)}."
            )
        return order
    keys = parse_numbers(pd.Series(levels))
    if name in frame and getattr(dtype := frame[name].dtype, "ordered", False):
        keys = find_label_indices(levels, dtype.categories).astype(float)
    elif np.isnan(keys).any() and len(levels) == 2 and constraint in ("positive", "negative"):
        keys = 1.0 - np.array(formula.is_reference)[columns]
    if np.isnan(keys).any():
        raise ModelError(
            f"The levels of {name} have no order, so {constraint!r} is ambiguous. List them from "
            f"worst to best: {format_values(levels, 20)}."
        )
    return np.argsort(_SIGNS[constraint] * keys)
