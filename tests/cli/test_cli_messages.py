"""No message that a command can print may name a Python argument as plain text.

Mark an argument with `Argument`, and other Python names with `PythonOnly`. Add a function to
`PYTHON_ONLY` if no command can reach its messages.
"""

import ast
import re
from html.parser import HTMLParser
from pathlib import Path

import pytest

import bayes_gpua

PACKAGE_DIRECTORY = Path(bayes_gpua.__file__).parent
PYTHON_SYNTAX = re.compile(
    r"""(?<!")\b[a-z_]+=(?=[\s.,;:)"'\[{\d]|True|False|None|$)|--[a-z-]+\("""
    r"|\b(pd|bg|pm)\.\w|\bfrom_[a-z]+\b|\w\(\)|\b(or|is) None\b"
)
# Prefixes of "module path:function".
PYTHON_ONLY = (
    *("experiments", "plots/", "backends/", "text_formatting", "postestimation/market/"),
    *("postestimation/rankings/", "postestimation/coefficients", "postestimation/context/decoys"),
    *("postestimation/context/low_rank", "evaluation/cross_validation/", "evaluation/target_"),
    # The commands neither read nor fit rankings and lotteries, nor fit latent classes.
    *("data/ranking/readers", "data/ranking/rows.py:resolve_partial", "models/ranking/"),
    *("models/likelihood/ranking/connectivity", "models/likelihood/ranking/predictor.py:require"),
    *("data/lottery/lottery_data.py:from_design", "models/design/lottery_encoder"),
    "models/heterogeneity/latent_classes/posterior",
    *("models/likelihood/parts", "results/arviz_import"),  # For PyMC users.
    # The commands take no priors, lognormal signs or custom terms.
    *("inference/distributions/", "inference/priors.py:require_positive", "models/custom_term"),
    "io/stored_types.py:get_function_tag",
    "models/heterogeneity/random_coefficients/parameterization.py:_build_correlations",
    "models/heterogeneity/random_coefficients/parameterization.py:_find_lognormal_signs",
    # A formula has the same syntax in both interfaces.
    *("formula/parser", "formula/evaluator.py:_check_bounds", "formula/formula.py:_fit_encoding"),
    # These validate arguments that the commands set themselves.
    *("analysis/workflow.py:analyze", "analysis/workflow.py:_validate", "models/base.py:_require"),
    "data/choice/wide_format.py:_parse_option_labels",
    "evaluation/comparison.py:compare",
    "evaluation/predictive_checks/statistics.py:_build_group_check",
    "models/choice_model.py:build_training_design",
    "models/design/prior_scaling.py:_collect_user_priors",
    "models/heterogeneity/random_coefficients/parameterization.py:_check_names",
    "postestimation/simulator/extrapolation.py:build_extrapolation_error",
    "postestimation/simulator/market.py:add_option",
    "postestimation/simulator/scenarios.py:__init__",
    "postestimation/simulator/training_summary.py:require_attribute",
    "postestimation/simulator/population",
)


def iterate_plain_texts(node, function=""):
    """Yield each string literal outside docstrings and `PythonOnly`, with its function's name."""
    match node:
        case ast.Expr(value=ast.Constant()):
            return
        case ast.Call(func=ast.Name(id="PythonOnly"), args=[_, *children]):
            pass
        case ast.Constant(value=str(text)):
            yield function, text
            return
        case ast.JoinedStr(values=parts) | ast.TemplateStr(values=parts):
            yield function, "".join(x.value if isinstance(x, ast.Constant) else "{}" for x in parts)
            children = [x for x in parts if not isinstance(x, ast.Constant)]
        case _:
            children = ast.iter_child_nodes(node)
    for child in children:
        is_function = isinstance(node, ast.FunctionDef)
        yield from iterate_plain_texts(child, node.name if is_function else function)


def iterate_modules():
    for path in sorted(PACKAGE_DIRECTORY.rglob("*.py")):
        yield path.relative_to(PACKAGE_DIRECTORY).as_posix(), ast.parse(path.read_text("utf-8"))


def test_no_message_names_a_python_argument():
    offending = [
        f"{name}:{function}: {text}"
        for name, tree in iterate_modules()
        for function, text in iterate_plain_texts(tree)
        if " " in text and PYTHON_SYNTAX.search(text)
        if function != "__post_init__" and not f"{name}:{function}".startswith(PYTHON_ONLY)
    ]
    assert not offending, "\n".join(offending)


def test_no_f_string_flattens_a_marked_argument():
    for name, tree in iterate_modules():
        for node in ast.walk(tree):
            if isinstance(node, ast.JoinedStr):
                assert not re.search(r"\{(Argument|PythonOnly)\(", ast.unparse(node)), name


@pytest.mark.parametrize("text", ["Pass refit=True", "--keys(version, task)", "use from_wide"])
def test_pattern_detects_python_syntax(text):
    assert PYTHON_SYNTAX.search(text)


def test_output_and_report_name_no_python_argument(survey):
    texts, parser = [survey.result.output], HTMLParser()
    parser.handle_data = texts.append
    parser.feed((survey.directory / "report.html").read_text("utf-8"))
    assert not [x for x in texts if PYTHON_SYNTAX.search(x)]
