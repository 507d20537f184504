"""The expressions allowed in one factor of a formula, such as `np.log(time + 1)`.

A formula may come from a saved fit, so it never reaches `eval`, which formulaic's materializer
uses. Its syntax tree is validated against the tables here and interpreted by `evaluator`.
"""

import ast
import inspect
import keyword
import re
from collections.abc import Callable
from typing import Any

import numpy as np
from formulaic.transforms import TRANSFORMS

from bayes_gpua.errors import FormulaError, format_suggestion

MAX_DEPTH = 60
MAX_DEGREE = 10
MAX_SPLINE_SIZE = 50

_NUMPY_BY_ARITY = {
    1: "log log2 log10 log1p exp exp2 expm1 sqrt cbrt square abs sign floor ceil round"
    " sin cos tanh arcsinh",
    2: "minimum maximum power",
    3: "clip where",
}
# Name -> (function, argument count).
FUNCTIONS: dict[str, tuple[Callable[..., Any], int]] = {"I": (np.asarray, 1)} | {
    prefix + name: (getattr(np, name), arity)
    for arity, names in _NUMPY_BY_ARITY.items()
    for name in names.split()
    for prefix in ("np.", "")
}
CONSTANTS = {"np.pi": np.pi, "np.e": np.e}
OPERATORS: dict[type, Callable[..., Any]] = {
    ast.Add: np.add,
    ast.Sub: np.subtract,
    ast.Mult: np.multiply,
    ast.Div: np.divide,
    ast.FloorDiv: np.floor_divide,
    ast.Mod: np.mod,
    ast.Pow: np.power,
    ast.UAdd: np.positive,
    ast.USub: np.negative,
    ast.Lt: np.less,
    ast.LtE: np.less_equal,
    ast.Gt: np.greater,
    ast.GtE: np.greater_equal,
    ast.Eq: np.equal,
    ast.NotEq: np.not_equal,
    **dict.fromkeys((ast.And, ast.BitAnd), np.logical_and),
    **dict.fromkeys((ast.Or, ast.BitOr), np.logical_or),
    **dict.fromkeys((ast.Not, ast.Invert), np.logical_not),
}
_SPLINE_STATE = {"lower_bound", "upper_bound", "knots"}
# formulaic's stateful transforms, each with the keys of the state that it learns in training.
STATE_KEYS = {
    **{name: {"ddof", "center", "scale"} for name in ("center", "scale", "standardize")},
    "poly": {"alpha", "norms2"},
    "bs": _SPLINE_STATE,
    **dict.fromkeys(("cr", "cc"), _SPLINE_STATE | {"constraints", "cyclic"}),
}
BASIS_TRANSFORMS = ("poly", "bs", "cr", "cc")

_ESCAPED_NAME = re.compile(r"\b_q_((?:[0-9a-f]{2})+)\b")


def escape_name(column: str) -> str:
    """Convert any column name to an ASCII identifier, reversibly."""
    is_plain = column.isascii() and column.isidentifier() and not keyword.iskeyword(column)
    return column if is_plain and "_q_" not in column else f"_q_{column.encode().hex()}"


def unescape_names(source: str) -> str:
    return _ESCAPED_NAME.sub(lambda match: bytes.fromhex(match[1]).decode(), source)


def format_node(node: ast.AST) -> str:
    return unescape_names(ast.unparse(node))


def get_function_name(node: ast.AST) -> str | None:
    return format_node(node.func) if isinstance(node, ast.Call) else None


def is_string(node: ast.AST) -> bool:
    return isinstance(node, ast.Constant) and isinstance(node.value, str)


def find_variables(node: ast.AST) -> tuple[str, ...]:
    """Return the table columns that a validated expression reads, in order of appearance."""
    if isinstance(node, ast.Name):
        return () if format_node(node) in CONSTANTS else (format_node(node),)
    children = node.args if isinstance(node, ast.Call) else ast.iter_child_nodes(node)
    return tuple(dict.fromkeys(name for child in children for name in find_variables(child)))


def check_depth(node: ast.AST, depth: int = 0) -> None:
    if depth > MAX_DEPTH:
        raise FormulaError(
            f"An expression in the formula is nested more than {MAX_DEPTH} deep. "
            "Compute it as a column of the table."
        )
    for child in ast.iter_child_nodes(node):
        check_depth(child, depth + 1)


def check_expression(node: ast.AST, is_outermost: bool = False) -> None:
    """Reject anything but columns, numbers, and the allowed operators and functions."""
    operands: list[ast.expr]
    match node:
        case ast.Name() | ast.Constant(value=int() | float()):
            operands = []
        case ast.BinOp(op=ast.BitXor()):
            raise FormulaError(f"In {format_node(node)}, write a power with ** instead of ^.")
        case ast.BinOp(left, op, right) if type(op) in OPERATORS:
            operands = [left, right]
        case ast.UnaryOp(operand=operand):
            operands = [operand]
        case ast.BoolOp(values=values):
            operands = values
        case ast.Compare(left, _, rights) if any(map(_is_bitwise_operation, [left, *rights])):
            raise FormulaError(
                f"In {format_node(node)}, & and | bind more tightly than a comparison. Put each "
                "comparison in brackets, as in I((price > 1) & (time < 2))."
            )
        case ast.Compare(left, [ast.In() | ast.NotIn()], [ast.List() | ast.Tuple() as members]):
            parse_literals(members)
            operands = [left]
        case ast.Compare(left, [ast.Eq() | ast.NotEq()], [right]):
            operands = [left] if is_string(right) else [right] if is_string(left) else [left, right]
        case ast.Compare(left, ops, rights) if all(type(op) in OPERATORS for op in ops):
            operands = [left, *rights]
        case ast.Call():
            operands = _check_call(node, is_outermost)
        case _:
            raise FormulaError(
                f"A formula cannot contain {format_node(node)}: only columns, numbers, arithmetic, "
                "comparisons and the listed transforms. Compute it as a column of the table."
            )
    for operand in operands:
        check_expression(operand)


def _is_bitwise_operation(node: ast.expr) -> bool:
    return isinstance(node, ast.BinOp) and isinstance(node.op, ast.BitAnd | ast.BitOr)


def _check_call(node: ast.Call, is_outermost: bool) -> list[ast.expr]:
    """Validate a call, and return its arguments that are expressions."""
    name = format_node(node.func)
    if name in FUNCTIONS:
        arity = FUNCTIONS[name][1]
        if len(node.args) != arity or node.keywords:
            raise FormulaError(f"In {format_node(node)}, {name} takes {arity} unnamed argument(s).")
        return node.args
    if name == "offset":
        raise FormulaError(
            f"{format_node(node)} must be a term by itself, with one unnamed argument. Put any "
            "arithmetic inside it, as in offset(-0.5 * price)."
        )
    if name in (*BASIS_TRANSFORMS, "C") and not is_outermost:
        raise FormulaError(
            f"{format_node(node)} produces several columns, so it cannot be nested in another "
            "expression. Make it a separate term, or an interaction with a colon."
        )
    if name not in STATE_KEYS:
        suggestion = format_suggestion(name, ["C", "offset", *STATE_KEYS, *FUNCTIONS])
        raise FormulaError(
            f"A formula cannot call {name}. {suggestion} "
            "Anything else can be computed as a column of the table."
        )
    parse_transform_arguments(node)
    return node.args[:1]


def parse_literal(node: ast.expr) -> int | float | str:
    match node:
        case ast.Constant(value=int() | float() | str() as value):
            return value
        case ast.UnaryOp(ast.USub(), ast.Constant(value=int() | float() as number)):
            return -number
    raise FormulaError(f"Write a literal number or quoted string instead of {format_node(node)}.")


def parse_literals(node: ast.expr) -> Any:
    """Parse one literal, or a flat list of literals."""
    if isinstance(node, ast.List | ast.Tuple):
        return [parse_literal(item) for item in node.elts]
    return parse_literal(node)


def parse_transform_arguments(node: ast.Call) -> dict[str, Any]:
    """Return a stateful transform's validated arguments by name, without its data argument."""
    source, signature = format_node(node), inspect.signature(TRANSFORMS[format_node(node.func)])
    names = [name for name in signature.parameters if name not in ("_state", "cyclic")][1:]
    arguments = dict(zip(names, map(parse_literals, node.args[1:]), strict=False))
    arguments |= {str(item.arg): parse_literals(item.value) for item in node.keywords}
    if not node.args or len(arguments) != len(node.args) - 1 + len(node.keywords):
        raise FormulaError(f"In {source}, pass a column first and then each argument once.")
    for name, value in arguments.items():
        if name not in names:
            raise FormulaError(f"{source} has no argument {name}. {format_suggestion(name, names)}")
        is_valid, expected = _validate_argument(name, value)
        if not is_valid:
            raise FormulaError(f"In {source}, {name} must be {expected}.")
    return arguments


def _validate_argument(name: str, value: Any) -> tuple[bool, str]:
    """Return whether `value` is valid, and a description of the valid values."""
    match name:
        case "degree" | "df":
            limit = MAX_DEGREE if name == "degree" else MAX_SPLINE_SIZE
            return type(value) is int and 1 <= value <= limit, f"an integer from 1 to {limit}"
        case "knots":
            is_numeric = isinstance(value, list) and not any(isinstance(x, str) for x in value)
            is_valid = is_numeric and len(value) <= MAX_SPLINE_SIZE and value == sorted(value)
            return is_valid, f"an increasing list of at most {MAX_SPLINE_SIZE} numbers"
        case "constraints":
            return value == "center", '"center"'
        case "extrapolation":
            modes = ("raise", "clip", "zero", "extend")
            return value in modes, f"one of {modes}"
    return isinstance(value, int | float), "one number, True or False"
