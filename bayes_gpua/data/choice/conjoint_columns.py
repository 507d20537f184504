"""Identify the columns of a conjoint survey's design file and response file."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np
import pandas as pd

from bayes_gpua.errors import ChoiceDataError, format_suggestion
from bayes_gpua.io import tables
from bayes_gpua.io.tables import find_label_indices, format_values
from bayes_gpua.messages import Argument, PythonOnly

type ResponseColumns = Sequence[str] | Mapping[Any, str]  # In task order, or by task.
type HoldoutMode = Literal["include", "exclude", "only"]

# Sawtooth's column names, then those of Qualtrics, then generic ones.
_SAWTOOTH_VERSION = "Version (0 = Fixed Task)"
_DESIGN_KEYS = [(name, "task", "concept") for name in (_SAWTOOTH_VERSION, "version")]
_DESIGN_KEYS += [("question_set", "question", "choice"), ("version", "task", "option")]
_PATTERNS = {
    "version": [r"sys_CBCVersion.*", r"vers_CBCONJOINT", r"version#?"],
    "person": [r"sys_RespNum", r"ResponseId", r"respondent#?", r"id"],
    "choices": [r".*_Random(\d+)", r"C(\d+)", r"(?:task|choice|scenario)[ _]?(\d+)"],
    "fixed": [r".*_Fixed(\d+)"],
}


@dataclass(frozen=True)
class SurveyQuestion:
    """A response column, and the label of its task in the design."""

    column: str
    task: Any
    is_fixed: bool
    dual_response_column: str | None = None


@dataclass(frozen=True)
class ConjointSurvey:
    """Both tables, with their columns identified."""

    design: pd.DataFrame
    keys: tuple[str, str, str]  # The design's version, task and concept columns.
    responses: pd.DataFrame
    person: str
    version: str
    questions: list[SurveyQuestion]  # Those that `holdouts` selects.
    response_columns: list[str]  # Of all questions. The other columns describe the respondent.
    is_embedded: bool = False  # The design holds the levels as shown, instead of their codes.


def resolve_survey_columns(
    design: tables.TableLike,
    responses: tables.TableLike,
    keys: Sequence[str | None] | None,
    person: str | None,
    version: str | None,
    choices: ResponseColumns | None,
    fixed: ResponseColumns | None,
    dual_response: Mapping[str, str] | None,
    holdouts: HoldoutMode,
) -> ConjointSurvey:
    """Infer each column argument that is `None` from the names in Sawtooth or Qualtrics exports."""
    if holdouts not in (modes := ("include", "exclude", "only")):
        cause = t"{Argument('holdouts', holdouts)} is unknown."
        raise ChoiceDataError(cause, format_suggestion(holdouts, modes))
    design, design_keys = _resolve_design_keys(tables.convert_to_frame(design), keys)
    responses = tables.require_columns(tables.convert_to_frame(responses), [version, person])
    versions, tasks = design[design_keys[0]], design[design_keys[1]]
    if choices is None and _has_dual_csv_columns(responses, tasks.nunique()):
        first, second, *choices = responses.columns
        person, version = person or first, version or second
    if (person := person or _find_unique_column(responses, "person")) is None:
        person, responses = "respondent", responses.assign(respondent=np.arange(len(responses)) + 1)
    if len(duplicates := responses[person][responses[person].duplicated()].unique()):
        raise ChoiceDataError(
            t"The responses need one row a person, but {person!r} repeats "
            t"{format_values(duplicates)}. Remove the extra rows, or pass {Argument('person')}."
        )

    is_fixed = np.asarray(versions.isin([0, "0"]))
    if (version := version or _find_unique_column(responses, "version")) is None:
        if versions[~is_fixed].nunique() > 1:
            remedy = t"Pass {Argument('version')}, the column with each respondent's version."
            raise ChoiceDataError("The design has several versions.", remedy)
        version = tables.make_unique_name("version", responses)
        responses = responses.assign(**{version: versions.iloc[np.argmin(is_fixed)]})
    if responses[version].isin([0, "0"]).any():
        is_fixed = np.zeros(len(design), dtype=bool)  # Version 0 is an ordinary version here.

    questions = _build_questions(responses, choices, tasks[~is_fixed], "choices")
    if holdouts != "exclude" or fixed is not None or match_columns(responses, "fixed"):
        questions += _build_questions(responses, fixed, tasks[is_fixed], "fixed")
    questions = _add_dual_response_columns(responses, questions, dual_response)
    selected = [x for x in questions if holdouts != ("exclude" if x.is_fixed else "only")]
    if not selected:
        raise ChoiceDataError("The design has no fixed tasks, which it would list as version 0.")
    columns = [name for x in questions for name in (x.column, x.dual_response_column) if name]
    return ConjointSurvey(design, design_keys, responses, person, version, selected, columns)


def has_leading_keys(table: pd.DataFrame) -> bool:
    """Return whether the columns start with a version or person, a task and a concept number."""
    if (
        table.shape[1] < 4
        or not pd.Index(pd.factorize(table.iloc[:, 0])[0]).is_monotonic_increasing
    ):
        return False
    number = table.groupby(list(table.columns[:2]), dropna=False).cumcount() + 1
    return np.array_equal(tables.parse_numbers(table.iloc[:, 2]), number) and number.max() > 1


def strip_attribute_prefix(name: Any) -> Any:
    """Convert Sawtooth's "Att 1 - Brand" to "Brand"."""
    return re.sub(r"(?i)^Att \d+ - (?=.)", "", name) if isinstance(name, str) else name


def strip_attribute_prefixes(table: pd.DataFrame) -> pd.DataFrame:
    """Strip the prefix of each column whose name stays unique without it."""
    names = table.columns.map(strip_attribute_prefix)
    return table.set_axis(names.where(~names.duplicated(keep=False), table.columns), axis=1)


def has_ascending_numbers(names: Sequence[Any]) -> bool:
    """Return whether the numbers within `names` ascend, as in Q2, Q10 but not in Q10, Q2."""
    numbers = [[int(digits) for digits in re.findall(r"\d+", str(name))] for name in names]
    return numbers == sorted(numbers)


def _has_dual_csv_columns(responses: pd.DataFrame, task_count: int) -> bool:
    """Sawtooth's dual-CSV layout defines the columns by position: ID, version, then responses."""
    names = list(responses.columns)
    expected = {"person": names[:1], "version": names[1:2], "choices": names[2:], "fixed": []}
    named = {role: list(x) for role in expected if (x := match_columns(responses, role))}
    if "choices" in named and "version" not in named:
        return False  # With a single version, the first two columns may be covariates.
    is_complete = len(names) == 2 + task_count and responses[names[0]].is_unique
    return is_complete and expected | named == expected and has_ascending_numbers(names[2:])


def _resolve_design_keys(
    design: pd.DataFrame, keys: Sequence[str | None] | None
) -> tuple[pd.DataFrame, tuple[str, str, str]]:
    if keys is None:
        matches = (find_label_indices(names, design.columns) for names in _DESIGN_KEYS)
        keys = next((list(design.columns[x]) for x in matches if (x >= 0).all()), ())
        keys = keys or (list(design.columns[:3]) if has_leading_keys(design) else ())
        design = strip_attribute_prefixes(design) if _SAWTOOTH_VERSION in keys else design
    if len(keys) != 3 or keys[1] is None or keys[2] is None:
        raise ChoiceDataError(
            t"Pass {Argument('keys')} with the design's version, task and concept columns. "
            t"It has {format_values(design.columns, 8)}.",
            PythonOnly("The first is None if there is one version."),
        )
    design = tables.require_columns(design, keys)
    names = (keys[0] or tables.make_unique_name("version", design), keys[1], keys[2])
    if keys[0] is None:
        design = design.assign(**{names[0]: 1})
    is_invalid = design.duplicated(list(names)) | design[list(names)].isna().any(axis=1)
    # A mistyped version would otherwise remove its concept from the task.
    row_counts = design.groupby(names[0])[names[0]].transform("size")
    is_invalid |= (row_counts == 1) & (row_counts.max() > 2) & ~design[names[0]].isin([0, "0"])
    if is_invalid.any():
        raise ChoiceDataError(
            f"Each row of the design needs a unique {format_values(names)}, but they are mistyped, "
            f"blank or repeated in the rows with index {format_values(design.index[is_invalid])}."
        )
    return design, names


def match_columns(responses: pd.DataFrame, argument: str) -> dict[str, re.Match[str]]:
    """Return the matches of the first of the argument's patterns that matches any column."""
    for pattern in _PATTERNS[argument]:
        if matches := {x: m for x in responses if (m := re.fullmatch(pattern, str(x), re.I))}:
            return matches
    return {}


def _find_unique_column(responses: pd.DataFrame, argument: str) -> str | None:
    if len(matches := match_columns(responses, argument)) > 1:
        cause = f"The {argument} column could be any of {format_values(matches)}."
        raise ChoiceDataError(cause, t"Pass {Argument(argument)}.")
    return next(iter(matches), None)


def _build_questions(
    responses: pd.DataFrame, columns: ResponseColumns | None, tasks: pd.Series, argument: str
) -> list[SurveyQuestion]:
    """Pair the response columns of `argument`, "choices" or "fixed", with the design's tasks."""
    labels, is_fixed = tasks.drop_duplicates().sort_values().tolist(), argument == "fixed"
    if columns is None:
        matches = match_columns(responses, argument)
        columns = sorted(matches, key=lambda name: int(matches[name][1]))
    if not isinstance(columns, Mapping):
        if isinstance(columns, str) or len(columns) != len(labels):
            raise ChoiceDataError(
                f"The design has {len(labels)} {'fixed tasks' if is_fixed else 'tasks a version'} "
                f"({format_values(labels, 30)}), but their response columns are {columns!r}.",
                t"Pass {Argument(argument)} with the columns in task order, or keyed by task.",
                t"To ignore them, pass {Argument('holdouts', 'exclude')}." if is_fixed else "",
            )
        columns = dict(zip(labels, columns, strict=True))
    indices = tables.require_label_indices(columns, labels, "The design has no task")
    names = [tables.resolve_column_name(responses, name) for name in columns.values()]
    return [SurveyQuestion(x, labels[i], is_fixed) for x, i in zip(names, indices, strict=True)]


def _add_dual_response_columns(
    responses: pd.DataFrame, questions: list[SurveyQuestion], mapping: Mapping[str, str] | None
) -> list[SurveyQuestion]:
    columns = [question.column for question in questions]
    if mapping is None:
        names = [re.sub(r"(?i)_?none$", "_none", str(name)) for name in responses.columns]
        indices = find_label_indices([f"{column}_none" for column in columns], names)
        mapping = {x: responses.columns[i] for x, i in zip(columns, indices, strict=True) if i >= 0}
    if not isinstance(mapping, Mapping) or (find_label_indices(mapping, columns) < 0).any():
        raise ChoiceDataError(
            t"{Argument('dual_response')} must map choice columns to the columns that say whether "
            t"the person would buy, as in {Argument('dual_response', {columns[0]: 'buy1'})}."
        )
    questions = list(questions)
    for index, name in zip(find_label_indices(mapping, columns), mapping.values(), strict=True):
        name = tables.resolve_column_name(responses, name)
        questions[index] = replace(questions[index], dual_response_column=name)
    return questions
