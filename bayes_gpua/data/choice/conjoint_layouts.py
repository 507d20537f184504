"""Recognize a conjoint survey's layout, and split a one-file survey into design and responses.

In a one-file survey each respondent becomes one version of the design.
"""

import os
import re
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from bayes_gpua.data.choice import conjoint_columns, conjoint_embedded
from bayes_gpua.data.choice.conjoint_columns import ConjointSurvey, resolve_survey_columns
from bayes_gpua.data.choice.task_index import TaskIndex
from bayes_gpua.data.column_roles import ColumnRoles
from bayes_gpua.errors import ChoiceDataError
from bayes_gpua.io import tables
from bayes_gpua.io.table_reader import read_table
from bayes_gpua.messages import Argument

_SINGLE_CSV_PATTERNS = ["task ?#?", "concept ?#?", "response|answer|choice|chosen"]


def load_survey(design: Any, responses: Any, **columns: Any) -> ConjointSurvey:
    """Read tables or paths. `columns` holds the other arguments of `resolve_survey_columns`."""
    design, responses = (
        read_table(x) if isinstance(x, str | os.PathLike) else x for x in (design, responses)
    )
    if responses is not None:
        return resolve_survey_columns(design, responses, **columns)
    table = tables.convert_to_frame(design)
    if is_embedded := bool(conjoint_embedded.find_fields(table)):
        design, responses, inferred = conjoint_embedded.split_export(table, columns["choices"])
    else:
        design, responses, inferred = _split_single_csv(table, columns["keys"], columns["person"])
    survey = resolve_survey_columns(design, responses, **columns | inferred)
    return replace(survey, is_embedded=is_embedded)


def find_single_csv_columns(table: pd.DataFrame, keys: Sequence[str] | None = None) -> list[str]:
    """Return Sawtooth's person, task, concept and response columns, or an empty list."""
    task, concept, response = (
        [x for x in table if re.fullmatch(pattern, str(x), re.I) and x not in (keys or ())]
        for pattern in _SINGLE_CSV_PATTERNS
    )
    if not keys and task and concept and response:
        keys = [[*conjoint_columns.match_columns(table, "person"), *table][0], task[0], concept[0]]
    elif not keys and conjoint_columns.has_leading_keys(table):
        # Sawtooth defines the layout by position. Level codes and flags distinguish it.
        *codes, flags = (tables.parse_numbers(table[name]) for name in table.columns[3:])
        has_codes = all(tables.is_count(x).all() and 1 in x for x in codes)
        is_design = str(table.columns[0]).lower().startswith("version")
        if has_codes and not is_design and 0 < (flags > 0).mean() <= 0.5:
            keys = list(table.columns[:3])
    names = [*(keys or ()), *(response or table.columns[-1:])]
    return names if len(names) == len(set(names) - {None}) == 4 else []


def _split_single_csv(
    table: pd.DataFrame, keys: Sequence[str] | None, person: str | None
) -> tuple[pd.DataFrame, pd.DataFrame, dict[str, Any]]:
    table = conjoint_columns.strip_attribute_prefixes(table)
    table = tables.require_columns(table, [*(keys or ()), person])
    if not (names := find_single_csv_columns(table, keys)):
        raise ChoiceDataError(
            f"The columns {tables.format_values(table.columns, 8)} are not those of a one-file "
            "survey. If the table is a design, also pass the responses.",
            t"If it holds them, pass {Argument('keys')} with its person, task and concept columns.",
        )
    person, task, concept, response = names = [person or names[0], *names[1:]]
    index = TaskIndex.from_frame(table, ColumnRoles(task, concept, person=person))
    is_constant = table.drop(columns=names[1:]).groupby(person).nunique(dropna=False).max() <= 1
    covariates = list(is_constant.index[is_constant])
    design = table.drop(columns=[response, *covariates])
    if design[task].nunique() > design.groupby(person)[task].nunique().max():
        design[task] = design.groupby(person)[task].rank(method="dense").astype(int)
    tasks = design.assign(_choice=_parse_chosen_concepts(index, table[response]))
    wide = tasks.drop_duplicates([person, task]).pivot(index=person, columns=task, values="_choice")
    choices = {label: f"Task{label}" for label in wide}
    responses = table[[person, *covariates]].drop_duplicates(person)
    inferred = {"keys": names[:3], "person": person, "version": person, "choices": choices}
    return design, responses.join(wide.rename(columns=choices), on=person), inferred


def _parse_chosen_concepts(index: TaskIndex, cells: pd.Series) -> np.ndarray:
    """Return the chosen concept of each row's task, or NaN.

    `cells` flags the chosen row with 1, or has its concept number on the task's first row.
    """
    values = np.where(cells.isna(), 0, tables.parse_numbers(cells))
    is_marked, concept = values != 0, index.frame[index.roles.option]
    is_flag = (values <= 1).all()
    is_valid = values == 1 if is_flag else (values > 0) & ~pd.Index(index.task_of_row).duplicated()
    index.reject_rows(
        is_marked & ~(is_valid & (index.count_by_task(is_marked) == 1)[index.task_of_row]),
        f"Column {cells.name!r} does not mark exactly one concept",
        "Code it as 1 and 0. Best-worst, constant-sum and dual responses need another layout.",
    )
    chosen = (concept if is_flag else cells)[is_marked].set_axis(index.task_of_row[is_marked])
    return chosen.reindex(index.task_of_row).to_numpy()
