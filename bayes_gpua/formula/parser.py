"""Parse a formula into terms, each a product of validated factors.

formulaic tokenizes the text, builds its syntax tree, and compares and multiplies terms. The tree
is walked here, to bound the work and to reject operators that users mistake for arithmetic.
"""

import ast
import re
from collections.abc import Iterable
from dataclasses import dataclass
from functools import lru_cache
from itertools import accumulate
from typing import Any

from formulaic.errors import FormulaicError
from formulaic.parser import DefaultFormulaParser, types

from bayes_gpua.errors import FormulaError
from bayes_gpua.formula import allowlist
from bayes_gpua.io.tables import find_label_indices

MAX_CHARACTERS = 10_000
MAX_COLUMNS = 2_000
_MAX_FACTORS_MULTIPLIED = 200_000

_PARSER = DefaultFormulaParser(include_intercept=False)
_STRING_OR_NAME = re.compile(
    r"""(?P<string>"(?:\\.|[^"\\])*"|'(?:\\.|[^'\\])*')"""
    r"|`(?P<quoted>[^`]+)`"
    r"|(?<![\w.])(?P<name>[^\W\d][\w.]*+)(?!\s*\()"
)
_ASSIGNMENT = re.compile(r"\s*=(?!=)")
_KEYWORDS = ("in", "and", "or", "not", "True", "False", "None")

# An ordered set. `a:b` equals `b:a`, and a union keeps the later spelling as its value. The
# order of terms and factors is part of the file format: it indexes the saved encodings.
type _TermSet = dict[types.Term, types.Term]


class FormulaFactor(types.Factor):
    """A column or a validated expression. `node` and `source` exclude the `wrapper` around it.

    `wrapper` is "C", "offset" or None.
    """

    def __init__(self, node: ast.expr, wrapper: str | None) -> None:
        self.node, self.source = node, ast.unparse(node)
        super().__init__(f"{wrapper}({self.source})" if wrapper else self.source)
        self.is_declared_categorical, self.is_offset = wrapper == "C", wrapper == "offset"
        self.is_column = isinstance(node, ast.Name) and not self.is_offset
        self.label = allowlist.unescape_names(self.source if self.is_column else self.expr)
        self.variables = allowlist.find_variables(node)


@dataclass(frozen=True)
class ParsedFormula:
    terms: tuple[tuple[FormulaFactor, ...], ...]  # Without the offsets.
    factors: tuple[FormulaFactor, ...]
    variables: tuple[str, ...]
    # The "reference" and "levels" given in C(), by factor label. They apply in every term.
    contrasts: dict[str, dict[str, Any]]


@lru_cache(maxsize=256)
def parse_formula(text: str) -> ParsedFormula:
    if len(text) > MAX_CHARACTERS:
        raise FormulaError(
            f"The formula has {len(text):,} characters and the limit is {MAX_CHARACTERS:,}. "
            "Use fewer terms or shorter column names."
        )
    expander = _TermExpander()
    try:
        expanded = expander.expand_node(_build_syntax_tree(text))
    except (FormulaicError, SyntaxError, UnicodeError, RecursionError, MemoryError) as error:
        cause = allowlist.unescape_names(str(error).partition("\n")[0])
        raise FormulaError(
            f"The formula {text[:200]!r} cannot be read: {cause.rstrip('.')}. "
            'Join terms with +, as in "price + np.log(time) + C(mode)".'
        ) from None
    terms: tuple[Any, ...] = tuple(term.factors for term in expanded.values() if term.factors)
    factors = tuple(dict.fromkeys(factor for term in terms for factor in term))
    variables = tuple(dict.fromkeys(name for factor in factors for name in factor.variables))
    if any(len(term) > 1 and factor.is_offset for term in terms for factor in term):
        raise FormulaError(
            "An offset has no coefficient, so it cannot be in an interaction. Multiply inside it, "
            "as in offset(price * quantity)."
        )
    terms = tuple(term for term in terms if not term[0].is_offset)
    return ParsedFormula(terms, factors, variables, expander.contrasts)


def match_column_case(columns: Iterable[object], text: str) -> str:
    """Rewrite `price` as `Price` in the formula if `columns` has only the latter."""
    variables, names = parse_formula(text).variables, [str(name) for name in columns]
    missing = [name for name in variables if name not in names]
    unused = [name for name in names if name not in variables]
    indices = zip(missing, find_label_indices(missing, unused), strict=True)
    renames = {name: unused[index] for name, index in indices if index >= 0}

    def rename_variable(match: re.Match[str]) -> str:
        name = match["quoted"] or match["name"]
        is_keyword_argument = _ASSIGNMENT.match(text, match.end())
        return match[0] if is_keyword_argument or name not in renames else f"`{renames[name]}`"

    return _STRING_OR_NAME.sub(rename_variable, text)


def check_column_count(column_count: int) -> None:
    if column_count > MAX_COLUMNS:
        raise FormulaError(
            f"The formula produces at least {column_count:,} columns and the limit is "
            f"{MAX_COLUMNS:,}. Use fewer interactions, or merge the rare levels of a factor."
        )


def _build_syntax_tree(text: str) -> Any:
    escaped = _STRING_OR_NAME.sub(_escape_token, " ".join(text.splitlines()))
    if "`" in escaped:
        raise SyntaxError("Its backticks do not enclose a name")
    if max(accumulate((x == "(") - (x == ")") for x in escaped), default=0) > allowlist.MAX_DEPTH:
        raise SyntaxError(f"Its brackets are nested more than {allowlist.MAX_DEPTH} deep")
    try:
        return _PARSER.get_ast(escaped)
    except AttributeError:  # formulaic 1.2 raises this for "(a]".
        raise SyntaxError("Its brackets do not match") from None


def _escape_token(match: re.Match[str]) -> str:
    """Escape the characters of a name or string that formulaic would tokenize as syntax."""
    if match["string"]:
        return re.sub(r"[][(){}`]", lambda x: f"\\x{ord(x[0]):02x}", match["string"])
    name = match["quoted"] or match["name"]
    return name if match["name"] in _KEYWORDS else allowlist.escape_name(name)


def _format_terms(terms: Iterable[Any]) -> str:
    labels = [":".join(factor.label for factor in term.factors) or "1" for term in terms]
    return labels[0] if len(labels) == 1 else f"({' + '.join(labels[:5])})"


class _TermExpander:
    """Expands formulaic's syntax tree into terms, and collects the arguments of `C()`."""

    def __init__(self) -> None:
        self.contrasts: dict[str, dict[str, Any]] = {}
        self._multiplied_count = 0

    def expand_node(self, node: Any) -> _TermSet:
        # A long sum is left-deep, so its left spine is traversed without recursion.
        operations = []
        while isinstance(node, types.ASTNode):
            symbol, operands = node.operator.symbol, list(node.args)
            if not operands:
                raise FormulaError("A formula cannot use a dot for all columns. Name each one.")
            if len(operands) == 1:  # A prefix +, - or ~ has an empty left operand.
                symbol, operands = "-" if symbol == "-" else "+", [None, *operands]
            if symbol == "~":
                raise FormulaError(
                    "The formula has a left-hand side, but the response is part of the data. "
                    "Keep only what follows the ~."
                )
            node, right = operands
            operations.append((symbol, right))
        terms = {}
        if node is not None:
            term = types.Term([] if node.token == "1" else [self._parse_factor(node)])
            terms[term] = term
        for symbol, right in reversed(operations):
            terms = self._apply_operator(symbol, terms, right)
            check_column_count(len(terms))
        return terms

    def _apply_operator(self, symbol: str, left: _TermSet, node: Any) -> _TermSet:
        if symbol in ("**", "^"):
            return self._expand_power(left, node)
        right = self.expand_node(node)
        if symbol == "+":
            return left | right
        if symbol == "-":
            if absent := [term for term in right.values() if term.factors and term not in left]:
                raise FormulaError(
                    f"A minus sign removes a term, but {_format_terms(absent)} is not there to "
                    "remove. Put arithmetic inside I(), as in I(price - discount)."
                )
            return {key: term for key, term in left.items() if key not in right}
        a, b = _format_terms(left.values()), _format_terms(right.values())
        if symbol not in ("*", ":"):
            raise FormulaError(
                f"The operator {symbol} cannot join {a} and {b}. Write I(a / b) for a ratio, "
                "a + b for two terms, or a:b for an interaction."
            )
        if not left or not right:
            raise FormulaError(f"One side of a {symbol} in the formula has no terms. Remove it.")
        if len(left) == 1 and left.keys() == right.keys():
            raise FormulaError(f"{a}{symbol}{b} reduces to {a}. Write I({a} ** 2) for a square.")
        products = self._multiply_terms(left, right)
        return products if symbol == ":" else left | right | products

    def _expand_power(self, base: _TermSet, node: Any) -> _TermSet:
        """Multiply repeatedly; formulaic's own operator takes time exponential in the power."""
        if len(base) == 1:
            a = _format_terms(base.values())
            raise FormulaError(f"Outside I(), a power of {a} reduces to {a}. Write I({a} ** 2).")
        if not (isinstance(node, types.Token) and re.fullmatch("[1-9]", node.token)):
            raise FormulaError("The order of interactions in (a + b) ** 2 must be from 1 to 9.")
        terms = base
        for _ in range(int(node.token) - 1):
            terms = terms | self._multiply_terms(terms, base)
        return terms

    def _multiply_terms(self, left: _TermSet, right: _TermSet) -> _TermSet:
        products: _TermSet = {}
        for first in left.values():
            for product in (first * second for second in right.values()):
                products.setdefault(product, product)
                self._multiplied_count += len(product.factors)
            check_column_count(len(products))
            if self._multiplied_count > _MAX_FACTORS_MULTIPLIED:
                raise FormulaError("The formula has too many interactions to expand. Use fewer.")
        return products

    def _parse_factor(self, token: types.Token) -> FormulaFactor:
        source = token.token
        if token.kind is types.Token.Kind.NAME:
            source = allowlist.escape_name(allowlist.unescape_names(source))
        node = ast.parse(source, mode="eval").body
        allowlist.check_depth(node)
        call = node if isinstance(node, ast.Call) and ast.unparse(node.func) == "C" else None
        if call and call.args:
            node = call.args[0]
        wrapper = "C" if call else None
        match node:
            case ast.Call(ast.Name("offset"), [argument], []) if not call:
                node, wrapper = argument, "offset"
        allowlist.check_expression(node, is_outermost=not wrapper)
        factor = FormulaFactor(node, wrapper)
        if not factor.variables:
            raise FormulaError(
                f"The term {factor.label} reads no column. Put arithmetic inside I(), as in "
                "I(2 * price), and an unusual column name between backticks."
            )
        for name, value in (_parse_contrasts(call) if call else {}).items():
            if self.contrasts.setdefault(factor.label, {}).setdefault(name, value) != value:
                raise FormulaError(
                    f"The formula sets the {name} of {factor.label} in two ways. Set it once."
                )
        return factor


def _parse_contrasts(call: ast.Call) -> dict[str, Any]:
    """Return the "levels" and "reference" that a call of `C()` specifies."""
    arguments = [("contrasts", node) for node in call.args[1:]]
    contrasts = {}
    for name, node in arguments + [(str(item.arg), item.value) for item in call.keywords]:
        contrast, references = allowlist.get_function_name(node) or allowlist.format_node(node), []
        if isinstance(node, ast.Call):
            references = [*node.args, *(item.value for item in node.keywords)]
        is_treatment = contrast in ("Treatment", "contr.treatment") and len(references) <= 1
        if name == "levels" and isinstance(node, ast.List | ast.Tuple):
            contrasts["levels"] = allowlist.parse_literals(node)
        elif name != "contrasts" or not is_treatment:
            raise FormulaError(
                f"{allowlist.format_node(call)} is not supported: factors have treatment contrasts "
                'only. Write C(mode), C(mode, Treatment("car")) to name the reference level, '
                'or C(mode, levels=["car", "bus"]).'
            )
        elif references:
            contrasts["reference"] = allowlist.parse_literal(references[0])
    return contrasts
