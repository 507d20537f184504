"""Interpret a validated expression on a table's rows, with formulaic's stateful transforms."""

import ast
from functools import reduce
from itertools import compress, pairwise
from typing import Any

import numpy as np
from formulaic.transforms import TRANSFORMS

from bayes_gpua.arrays import Bools, Floats
from bayes_gpua.errors import FormulaError, format_suggestion
from bayes_gpua.formula import allowlist
from bayes_gpua.formula.allowlist import OPERATORS, format_node, get_function_name
from bayes_gpua.formula.variables import FactorizedColumn, VariableTable, format_levels
from bayes_gpua.io.tables import find_label_indices

# What one stateful transform learned in training, in JSON types.
type TransformState = dict[str, Any]

_NULLABLE_KEYS = ("center", "scale", "constraints")
_NDIMS_BY_KEY = {"alpha": (1,), "norms2": (1,), "knots": (1,), "constraints": (0, 2)}


class FactorEvaluator:
    """Evaluates one factor. Without `states` it is in training, and learns them."""

    def __init__(self, table: VariableTable, states: tuple[TransformState, ...] | None = None):
        self.table, self.is_training = table, states is None
        self.learned_states: list[TransformState] = []
        self._saved_states = iter(states or ())

    def compute_levels(self, node: ast.expr) -> FactorizedColumn:
        if isinstance(node, ast.Name) and allowlist.find_variables(node):
            return self.table.read_levels(format_node(node))
        values = np.broadcast_to(self.compute_numbers(node), self.table.row_count)
        is_boolean = isinstance(node, ast.Compare)
        return FactorizedColumn.from_values(values.astype(bool) if is_boolean else values)

    def compute_numbers(self, node: ast.expr) -> Floats:
        """Return finite values, of shape (), (row,) or, for a basis, (column, row)."""
        try:
            with np.errstate(all="ignore"):
                values = self._evaluate_floats(node)
        except OverflowError:
            raise FormulaError(f"{format_node(node)[:200]} holds too large a number.") from None
        if not np.isfinite(values).all():
            require_finite(values, format_node(node), self.table)
        return values

    def _evaluate_floats(self, node: ast.expr) -> Floats:
        # In floats, a huge power overflows immediately and True + True is 2.
        return np.asarray(self._evaluate_node(node), dtype=np.float64)

    def _evaluate_node(self, node: ast.expr) -> Any:
        match node:
            case ast.Constant(value):
                return value
            case ast.Name(identifier):
                name = allowlist.unescape_names(identifier)
                return allowlist.CONSTANTS.get(name) or self.table.read_numbers(name)
            case ast.BinOp(left, op, right):
                return OPERATORS[type(op)](*map(self._evaluate_floats, (left, right)))
            case ast.UnaryOp(op, operand):
                return OPERATORS[type(op)](self._evaluate_floats(operand))
            case ast.BoolOp(op, operands):
                return reduce(OPERATORS[type(op)], map(self.compute_numbers, operands))
            case ast.Compare():
                return self._evaluate_comparison(node)
        assert isinstance(node, ast.Call)
        if (name := format_node(node.func)) in allowlist.FUNCTIONS:
            return allowlist.FUNCTIONS[name][0](*map(self._evaluate_floats, node.args))
        return self._apply_transform(name, node)

    def _evaluate_comparison(self, node: ast.Compare) -> Bools:
        left, op, right = node.left, node.ops[0], node.comparators[0]
        is_negated = isinstance(op, ast.NotEq | ast.NotIn)
        if isinstance(op, ast.In | ast.NotIn):
            return self._test_membership(left, allowlist.parse_literals(right)) ^ is_negated
        if allowlist.is_string(left):
            left, right = right, left
        if allowlist.is_string(right):
            return self._test_membership(left, [allowlist.parse_literal(right)]) ^ is_negated
        is_equality = len(node.ops) == 1 and isinstance(op, ast.Eq | ast.NotEq)
        if is_equality and self._is_text_column(left) and self._is_text_column(right):
            first, second = self.compute_levels(left), self.compute_levels(right)
            return (first.codes == second.recode_levels(first.levels)) ^ is_negated
        # A comparison would mask a NaN, so its operands must be finite.
        pairs = pairwise([self.compute_numbers(x) for x in (node.left, *node.comparators)])
        results = (OPERATORS[type(op)](*pair) for op, pair in zip(node.ops, pairs, strict=True))
        return reduce(np.logical_and, results)

    def _is_text_column(self, node: ast.expr) -> bool:
        variables = allowlist.find_variables(node) if isinstance(node, ast.Name) else ()
        return not all(map(self.table.is_numeric, variables))

    def _test_membership(self, node: ast.expr, members: list[Any]) -> Bools:
        strings = [member for member in members if isinstance(member, str)]
        if not strings:
            return np.isin(self.compute_numbers(node), np.array(members, dtype=np.float64))
        column = self.compute_levels(node)
        if self.table.row_count and not self._is_text_column(node):
            raise FormulaError(
                f"The formula compares {format_node(node)} with the text {format_levels(strings)}, "
                "but it holds numbers. Use the same type in the table and the formula."
            )
        if self.is_training and (absent := [x for x in strings if x not in column.levels]):
            raise FormulaError(
                f"The formula compares {format_node(node)} with {absent[0]!r}, which it never "
                f"holds. {format_suggestion(absent[0], column.levels[:1000])}"
            )
        # A column of mixed types may hold the number 1 where training had the text "1".
        numbers = [level for level in column.levels if not isinstance(level, str)]
        members = [*members, *compress(numbers, find_label_indices(numbers, strings) >= 0)]
        return column.match_levels(members)

    def _apply_transform(self, name: str, node: ast.Call) -> Floats:
        arguments = allowlist.parse_transform_arguments(node)
        x = np.broadcast_to(self.compute_numbers(node.args[0]), self.table.row_count)
        saved = {} if self.is_training else next(self._saved_states)
        state = {key: np.array(v) if isinstance(v, list) else v for key, v in saved.items()}
        if self.is_training and name != "center":
            degree = arguments.get("degree", 1) if name == "poly" else 1
            _require_distinct_values(node, x, min_count=degree + 1)
        if name == "bs" and state and arguments.get("extrapolation", "raise") == "raise":
            self._check_bounds(node, x, saved["lower_bound"], saved["upper_bound"])
        try:
            result = TRANSFORMS[name](x, **arguments, _state=state)
        except Exception as error:  # formulaic raises many types for invalid arguments.
            raise FormulaError(
                f"{format_node(node)} cannot be computed; change its arguments. {error}"
            ) from error
        if self.is_training:
            self.learned_states.append({key: _convert_to_json(v) for key, v in state.items()})
            _check_state(node, self.learned_states[-1])
        if isinstance(result, dict):  # A spline basis, by column.
            return np.array([result[key] for key in result])
        return np.asarray(result).T

    def _check_bounds(self, node: ast.Call, x: Floats, lower: float, upper: float) -> None:
        if (is_outside := (x < lower) | (x > upper)).any():
            raise FormulaError(
                f"{format_node(node)} was fitted between {lower:g} and {upper:g}, and "
                f"{self.table.describe_rows(is_outside)} lie outside. Refit with wider lower_bound="
                ' and upper_bound=, with extrapolation="clip", or with cr(), which is linear there.'
            )


def require_finite(values: Floats, name: str, table: VariableTable) -> None:
    if not (is_finite := np.isfinite(values)).all():
        rows = np.broadcast_to(~np.atleast_2d(is_finite).all(axis=0), table.row_count)
        raise FormulaError(
            f"{name} is not a finite number in {table.describe_rows(rows.copy())}. Check for a "
            "log of zero or less, a division by zero or an overflow, and correct the values or "
            "the term (np.log1p allows zeros)."
        )


def check_states(node: ast.expr, states: tuple[TransformState, ...]) -> None:
    """Reject saved `states` that the expression's transforms cannot have produced."""
    for call, state in zip(_find_stateful_calls(node), states, strict=True):
        _check_state(call, state)


def _check_state(call: ast.Call, state: TransformState) -> None:
    is_raw = allowlist.parse_transform_arguments(call).get("raw")
    if state.keys() != (set() if is_raw else allowlist.STATE_KEYS[format_node(call.func)]):
        raise FormulaError(f"The state of {format_node(call)} has unexpected keys.")
    for key, value in state.items():
        array = np.array(0 if value is None and key in _NULLABLE_KEYS else value)
        if (
            array.dtype.kind not in "bif"
            or array.size > allowlist.MAX_SPLINE_SIZE + 2 * allowlist.MAX_DEGREE + 2
            or array.ndim not in _NDIMS_BY_KEY.get(key, (0,))
            or not np.isfinite(array).all()
        ):
            raise FormulaError(
                f"{format_node(call)} overflows: its {key} is out of range. Rescale the column."
            )


def _find_stateful_calls(node: ast.AST) -> list[Any]:
    """Return the calls in evaluation order: left to right, inner before outer."""
    calls = [call for child in ast.iter_child_nodes(node) for call in _find_stateful_calls(child)]
    return [*calls, node] if get_function_name(node) in allowlist.STATE_KEYS else calls


def _require_distinct_values(node: ast.Call, x: Floats, min_count: int) -> None:
    # With too few values, formulaic divides by rounding error and returns noise.
    if len(np.unique(x[:1000])) < min_count and (count := len(np.unique(x))) < min_count:
        raise FormulaError(
            f"{format_node(node)} needs at least {min_count} different values and has {count}. "
            "Use a simpler term, or remove it."
        )


def _convert_to_json(value: Any) -> Any:
    if isinstance(value, dict):  # The coefficients of poly(), keyed 0, 1, 2, ...
        value = [value[index] for index in range(len(value))]
    return np.asarray(value).tolist()
