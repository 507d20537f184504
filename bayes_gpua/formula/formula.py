"""`Formula`: builds design matrices with the levels and transform states learned in training."""

import ast
import json
import re
from collections import Counter
from collections.abc import Collection
from dataclasses import asdict, dataclass, field
from functools import cached_property
from itertools import product
from math import prod
from typing import Any, NamedTuple, Self

import numpy as np
import pandas as pd

from bayes_gpua.arrays import Floats, Ints
from bayes_gpua.errors import FormulaError, format_suggestion
from bayes_gpua.formula import allowlist, evaluator, parser
from bayes_gpua.formula.parser import FormulaFactor, check_column_count, parse_formula
from bayes_gpua.formula.variables import (
    FactorizedColumn,
    Level,
    RowFormatter,
    VariableTable,
    format_levels,
    quote_variable,
)
from bayes_gpua.io.stored_types import register_stored_type
from bayes_gpua.io.tables import find_label_indices

MAX_MATRIX_SIZE = 1_000_000_000
MAX_NAME_LENGTH = 20_000

# Numbers of shape (column, row), or each row's level index, of shape (row,).
type FactorValues = Floats | Ints


@dataclass(frozen=True)
class FactorEncoding:
    """How one factor maps to columns. The field names are keys of the file format.

    Attributes:
        width: The number of columns.
        levels: The level of each column, or None for a numeric factor.
        reference: The index of the column to drop if the columns are collinear with a constant.
        states: The state of each stateful transform, in evaluation order.
    """

    width: int
    levels: tuple[Level, ...] | None
    reference: int | None
    states: tuple[evaluator.TransformState, ...]

    def compute_values(self, factor: FormulaFactor, table: VariableTable) -> FactorValues:
        interpreter = evaluator.FactorEvaluator(table, self.states)
        if self.levels is not None:
            cause = "were not in the training data, so they have no coefficient"
            column = interpreter.compute_levels(factor.node)
            return _encode_levels(factor, column, self.levels, table, cause)
        columns = np.atleast_2d(interpreter.compute_numbers(factor.node))
        if len(columns) != self.width:
            raise FormulaError(f"The saved encoding of {factor.label} is damaged. Refit the model.")
        return columns

    def interpolate_levels(self, factor: FormulaFactor, table: VariableTable) -> Floats:
        """Weight the two numeric levels around each value. Shape: (level, row).

        Beyond the levels, the slope is that from the lowest to the highest, which is far more
        precise than that of the last segment.
        """
        levels, x = np.array(self.levels, dtype=float), table.read_numbers(factor.label)
        order = np.argsort(levels)
        weights = np.array([np.interp(x, levels[order], y[order]) for y in np.eye(len(levels))])
        excess = (x - np.clip(x, levels.min(), levels.max())) / np.ptp(levels)
        weights[order[[0, -1]]] += [-excess, excess]
        return weights

    def get_column_names(self, factor: FormulaFactor) -> list[str]:
        if self.levels is not None:
            return [f"{factor.label}[{level}]" for level in self.levels]
        if allowlist.get_function_name(factor.node) in allowlist.BASIS_TRANSFORMS:
            return [f"{factor.label}[{index + 1}]" for index in range(self.width)]
        return [factor.label]

    def check_consistency(self, factor: FormulaFactor) -> None:
        """Raise ValueError unless training on `factor` could have produced this encoding."""
        evaluator.check_states(factor.node, self.states)
        if type(self.width) is not int or self.width < 1:
            raise ValueError(f"{factor.label} has no columns")
        check_column_count(self.width)
        if self.levels is None:
            is_valid = not factor.is_declared_categorical and self.reference in (None, 0)
        else:
            is_valid = (
                (factor.is_declared_categorical or factor.is_column)
                and all(type(level) in (str, int, float, bool) for level in self.levels)
                and len(set(self.levels)) == self.width
                and self.reference in range(self.width)
            )
        if not is_valid or len(self.get_column_names(factor)) != self.width:
            raise ValueError(f"the encoding of {factor.label} does not match the formula")


def _fit_encoding(
    factor: FormulaFactor, table: VariableTable, contrasts: dict[str, Any], is_declared: bool
) -> tuple[FactorEncoding, FactorValues]:
    """Return a factor's encoding and training values. `is_declared` forces it to be categorical."""
    interpreter, name = evaluator.FactorEvaluator(table), factor.label
    categories = table.get_categories(name) if factor.is_column else None
    if not is_declared and categories is None and (not factor.is_column or table.is_numeric(name)):
        columns = np.atleast_2d(interpreter.compute_numbers(factor.node))
        reference = 0 if _is_partition_of_unity(factor.node) else None
        states = tuple(interpreter.learned_states)
        return FactorEncoding(len(columns), None, reference, states), columns
    column = interpreter.compute_levels(factor.node)
    if not is_declared:
        table.check_undeclared_factor(name, column)
    check_column_count(len(column.levels))
    order = contrasts.get("levels") or categories
    order = order or sorted(column.levels, key=lambda level: (isinstance(level, str), level))
    observed = {level: level for level in column.levels}
    levels = tuple(observed[level] for level in dict.fromkeys(order) if level in observed)
    codes = _encode_levels(factor, column, levels, table, "are missing from levels=", "List them.")
    if (base := contrasts.get("reference", levels[0])) not in levels:
        raise FormulaError(
            f"The reference level {base!r} is not among the levels of {name}: "
            f"{format_levels(levels)}. Name one of those."
        )
    states = tuple(interpreter.learned_states)
    return FactorEncoding(len(levels), levels, levels.index(base), states), codes


def _is_partition_of_unity(node: ast.expr) -> bool:
    """Return whether `node` is a spline basis whose columns sum to 1, as indicators do."""
    name = allowlist.get_function_name(node)
    if not isinstance(node, ast.Call) or name not in ("bs", "cr", "cc"):
        return False
    arguments = allowlist.parse_transform_arguments(node)
    return bool(arguments.get("include_intercept", name != "bs" and "constraints" not in arguments))


def _encode_levels(
    factor: FormulaFactor,
    column: FactorizedColumn,
    levels: tuple[Level, ...],
    table: VariableTable,
    cause: str,
    remedy: str | None = None,
) -> Ints:
    """Return each row's index into `levels`. `cause` and `remedy` explain an unknown level."""
    codes = find_label_indices(column.levels, levels, ignore_case=False)[column.codes]
    if (codes < 0).any():
        unknown = [column.levels[code] for code in np.unique(column.codes[codes < 0])]
        raise FormulaError(
            f"These levels of {factor.label} {cause}: {format_levels(unknown)}, in "
            f"{table.describe_rows(codes < 0)}. {remedy or format_suggestion(unknown[0], levels)}"
        )
    return codes


class _DesignColumn(NamedTuple):
    """One column of the design matrix: the product of column `indices[i]` of each `factors[i]`."""

    name: str
    factors: tuple[FormulaFactor, ...]
    indices: tuple[int, ...]


@register_stored_type("Formula")
@dataclass(frozen=True)
class Formula:
    """A fitted formula. Its design matrix has no intercept, and a column for every level."""

    text: str
    # One for each factor of `text`, in order of first appearance.
    _encodings: tuple[FactorEncoding, ...] = field(repr=False, hash=False)

    @classmethod
    def from_frame(
        cls,
        text: str,
        frame: pd.DataFrame,
        describe_rows: RowFormatter,
        *,
        categorical: Collection[str] = (),
    ) -> tuple[Self, Floats]:
        """Fit the formula to `frame`, and return it with the design matrix, of shape (column, row).

        Columns named in `categorical` are treated as categorical even if they are numeric.
        """
        if not isinstance(text, str):
            raise FormulaError(f'A formula is text, such as "price + C(mode)", not {text!r}.')
        try:
            text = parser.match_column_case(frame.columns, text)
            parsed = parse_formula(text)
            table = VariableTable(frame, parsed.variables, describe_rows)
        except FormulaError as error:
            raise FormulaError(t"{error}{_suggest_backticks(text, frame)}") from None
        if parsed.factors and not len(frame):
            raise FormulaError("The table has no rows, so the formula cannot be fitted.")
        encodings, values, column_count = [], {}, 0
        for factor in parsed.factors:
            is_listed = factor.is_column and factor.label in map(str, categorical)
            is_declared = is_listed or factor.is_declared_categorical
            contrasts = parsed.contrasts.get(factor.label, {})
            encoding, values[factor] = _fit_encoding(factor, table, contrasts, is_declared)
            encodings.append(encoding)
            column_count += encoding.width
            _check_matrix_size(column_count, table.row_count)
        formula = cls(text, tuple(encodings))
        return formula, formula._assemble_matrix(values, table)

    def compute_columns(
        self, frame: pd.DataFrame, describe_rows: RowFormatter, interpolated: str | None = None
    ) -> Floats:
        """Return the design matrix of new rows, of shape (column, row).

        `interpolated` names a factor with numeric levels, which may then take any number.
        """
        table = VariableTable(frame, self.variables, describe_rows)
        _check_matrix_size(len(self._columns), table.row_count)
        if not table.row_count:
            return np.empty((len(self._columns), 0))
        values = {
            factor: encoding.interpolate_levels(factor, table)
            if encoding.levels and factor.label == interpolated
            else encoding.compute_values(factor, table)
            for factor, encoding in self._by_factor.items()
        }
        return self._assemble_matrix(values, table)

    def compute_offset(self, frame: pd.DataFrame, describe_rows: RowFormatter) -> Floats:
        """Return the sum of the `offset()` terms, of shape (row,)."""
        table = VariableTable(frame, self.variables, describe_rows)
        factors = [x for x in self._by_factor if x.is_offset and table.row_count]
        offsets = (self._by_factor[x].compute_values(x, table)[0] for x in factors)
        return sum(offsets, np.zeros(table.row_count))

    @property
    def has_offset(self) -> bool:
        return any(factor.is_offset for factor in self._by_factor)

    @cached_property
    def column_names(self) -> tuple[str, ...]:
        """Each column's name: `price`, `mode[car]`, `income:mode[car]`."""
        return tuple(column.name for column in self._columns)

    @cached_property
    def column_terms(self) -> tuple[str, ...]:
        """Each column's term: `price`, `mode`, `income:mode`."""
        return tuple(":".join(x.label for x in column.factors) for column in self._columns)

    @cached_property
    def column_variables(self) -> tuple[tuple[str, ...], ...]:
        """The table columns that each design column reads."""
        return tuple(
            tuple(dict.fromkeys(name for factor in column.factors for name in factor.variables))
            for column in self._columns
        )

    @cached_property
    def is_level(self) -> tuple[bool, ...]:
        """Whether each column involves a level of a categorical factor."""
        return tuple(any(self._by_factor[x].levels for x in c.factors) for c in self._columns)

    @cached_property
    def is_reference(self) -> tuple[bool, ...]:
        """Whether each column involves a reference level, or the first spline of a full basis."""
        return tuple(
            any(self._by_factor[x].reference == i for x, i in zip(factors, indices, strict=True))
            for _, factors, indices in self._columns
        )

    @cached_property
    def is_interaction(self) -> tuple[bool, ...]:
        """Whether each column is a product of several factors."""
        return tuple(len(column.factors) > 1 for column in self._columns)

    @property
    def variables(self) -> tuple[str, ...]:
        """The table columns that the formula reads."""
        return parse_formula(self.text).variables

    @property
    def levels(self) -> dict[str, tuple[Level, ...]]:
        """The levels of each categorical factor, in column order."""
        return {factor.label: x.levels for factor, x in self._by_factor.items() if x.levels}

    def to_dict(self) -> dict[str, Any]:
        """Serialize the formula to JSON types."""
        factors = [asdict(encoding) for encoding in self._encodings]
        return json.loads(json.dumps({"text": self.text, "factors": factors}))

    @classmethod
    def from_dict(cls, saved: dict[str, Any]) -> Self:
        """Deserialize the output of `to_dict`, validating it as untrusted input."""
        try:
            encodings = []
            for entry in saved["factors"]:
                levels = None if entry["levels"] is None else tuple(entry["levels"])
                states = tuple(map(dict, entry["states"]))
                encodings.append(FactorEncoding(entry["width"], levels, entry["reference"], states))
            formula = cls(saved["text"], tuple(encodings))
            for factor, encoding in formula._by_factor.items():
                encoding.check_consistency(factor)
            _ = formula._columns  # Checks the limits and the uniqueness of names.
        except (AttributeError, KeyError, TypeError, ValueError) as error:
            raise FormulaError(
                f"The saved formula is damaged or not allowed; fit the model again. Cause: {error}"
            ) from None
        return formula

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.text, self._encodings)

    @cached_property
    def _by_factor(self) -> dict[FormulaFactor, FactorEncoding]:
        return dict(zip(parse_formula(self.text).factors, self._encodings, strict=True))

    @cached_property
    def _columns(self) -> list[_DesignColumn]:
        # Only the encodings show whether `mode` and `C(mode)` are duplicates.
        terms: dict[frozenset[tuple[str, bool]], tuple[FormulaFactor, ...]] = {}
        for term in parse_formula(self.text).terms:
            distinct = {(x.source, self._by_factor[x].levels is None): x for x in term}
            terms.setdefault(frozenset(distinct), tuple(distinct.values()))
        check_column_count(sum(prod(self._by_factor[x].width for x in t) for t in terms.values()))
        columns = [column for term in terms.values() for column in self._expand_term(term)]
        counts = Counter(column.name for column in columns)
        if duplicates := [name for name, count in counts.items() if count > 1]:
            raise FormulaError(
                f"The formula produces several columns named {format_levels(duplicates)}. Rename "
                "one of them, or store a factor's levels all as numbers or all as text."
            )
        return columns

    def _expand_term(self, term: tuple[FormulaFactor, ...]) -> list[_DesignColumn]:
        names = [self._by_factor[factor].get_column_names(factor) for factor in term]
        if sum(max(map(len, factor_names)) for factor_names in names) > MAX_NAME_LENGTH:
            raise FormulaError(
                f"The columns of {':'.join(x.label for x in term)} would have names of over "
                f"{MAX_NAME_LENGTH:,} characters. Shorten the labels of its levels."
            )
        combinations = zip(product(*names), np.ndindex(*map(len, names)), strict=True)
        return [_DesignColumn(":".join(parts), term, indices) for parts, indices in combinations]

    def _assemble_matrix(self, values: dict[Any, FactorValues], table: VariableTable) -> Floats:
        _check_matrix_size(len(self._columns), table.row_count)
        matrix = np.empty((len(self._columns), table.row_count))
        for target, (name, factors, indices) in zip(matrix, self._columns, strict=True):
            target[:], *others = (
                values[factor] == index if values[factor].ndim == 1 else values[factor][index]
                for factor, index in zip(factors, indices, strict=True)
            )
            if others:
                with np.errstate(all="ignore"):
                    for other in others:
                        target *= other
                evaluator.require_finite(target, name, table)
        return matrix


def _check_matrix_size(column_count: int, row_count: int) -> None:
    if (size := column_count * row_count) > MAX_MATRIX_SIZE:
        raise FormulaError(
            f"The design matrix has at least {column_count:,} columns of {row_count:,} rows, "
            f"which need {8e-9 * size:,.1f} GB; the limit is {8e-9 * MAX_MATRIX_SIZE:g} GB. "
            "Use fewer levels or interactions, or a sample of the tasks."
        )


def _suggest_backticks(text: str, frame: pd.DataFrame) -> str:
    unquoted = re.sub("`[^`]*`", "", text)
    for name in sorted(map(str, frame.columns), key=len, reverse=True):
        if name.strip() and quote_variable(name) != name and name in unquoted:
            return f" Write the column {name!r} between backticks: `{name}`."
    return ""
