"""Join a conjoint design to the responses, as a long table. See `ChoiceData.from_design`."""

import warnings
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from bayes_gpua.arrays import Bools, Ints
from bayes_gpua.data.choice.conjoint_columns import ConjointSurvey, strip_attribute_prefix
from bayes_gpua.data.column_roles import ColumnRoles, describe_tasks
from bayes_gpua.errors import ChoiceDataError, DataWarning
from bayes_gpua.io import tables
from bayes_gpua.io.tables import factorize_column, find_label_indices, format_values
from bayes_gpua.messages import Argument

type AttributeLevels = Mapping[str, Sequence[Any] | Mapping[Any, Any]]

_MIN_OUTSIDE_SHARE = 0.01  # A rarer response after the last concept may be a typing error.
_MIN_OUTSIDE_ROW_COUNT = 10  # If 0 is a level, fewer all-zero concepts may be last by chance.


def parse_conjoint_survey(
    survey: ConjointSurvey,
    levels: AttributeLevels,
    numeric: Collection[str],
    outside: Any,
    skipped: Collection[Any],
    weight: str | None,
) -> tuple[pd.DataFrame, ColumnRoles, Ints | None]:
    """Return the long table, its roles and, with dual response, each task's observation index.

    The steps share a table `tasks`, with one row per answered task and these columns:
    `respondent` and `question` (indices into the survey), `choice_set` and `choice` (the codes
    `_choice_set` and `_concept` of `concepts`, with -1 for the outside option), `has_outside`
    and, with dual response, `observation` and `stage` (0 or 1).
    """
    is_outside_row = _find_outside_rows(survey)
    concepts = _decode_design(survey, ~is_outside_row, levels, numeric)
    is_dual = any(question.dual_response_column for question in survey.questions)
    if outside is None and (is_dual or is_outside_row.any() or _has_outside_code(survey, skipped)):
        outside = "none"
    version, task, concept = survey.keys
    concepts["_choice_set"], sets = pd.MultiIndex.from_frame(concepts[[version, task]]).factorize()
    concepts["_concept"], concept_labels = factorize_column(concepts[concept])

    tasks = _list_answered_tasks(survey, skipped)
    tasks["choice_set"] = _find_choice_sets(survey, tasks, sets)
    outside_sets = pd.MultiIndex.from_frame(survey.design.loc[is_outside_row, [version, task]])
    tasks["has_outside"] = outside_sets.empty or sets.isin(outside_sets)[tasks["choice_set"]]
    tasks["choice"] = _parse_choices(survey, tasks, concepts, concept_labels, outside)
    tasks = _split_stages(survey, tasks, skipped) if is_dual else tasks
    long, roles = _build_long_table(survey, concepts, tasks, outside, weight)
    return long, roles, tasks["observation"].to_numpy() if is_dual else None


def _find_outside_rows(survey: ConjointSurvey) -> Bools:
    """Mark Sawtooth's outside option: a task's last concept, with every level 0 or blank."""
    design, (version, task, concept) = survey.design, survey.keys
    by_task, names = design.groupby([version, task]), design.columns.difference(survey.keys)
    is_last = (design[concept] == by_task[concept].transform("max")).to_numpy()
    is_blank = design[names].isna().all(axis=1).to_numpy()
    if is_blank.any() and is_last[is_blank].all():
        return is_blank
    is_zero = np.array([(tables.parse_numbers(design[x]) == 0) | design[x].isna() for x in names])
    if not is_zero.any():
        return np.zeros(len(design), dtype=bool)
    # A column that is constant within tasks, such as a duration, does not describe the concepts.
    is_zero = is_zero[by_task[names].nunique(dropna=False).max().to_numpy() > 1]
    is_empty = is_zero.all(axis=0) & is_zero.any(axis=0)
    is_frequent = is_empty.sum() >= min(is_last.sum(), _MIN_OUTSIDE_ROW_COUNT)
    is_coded_from_one = len(is_zero) > 1 and not is_zero[:, ~is_empty].any()
    return is_empty & (is_last[is_empty].all() and (is_frequent or is_coded_from_one))


def _has_outside_code(survey: ConjointSurvey, skipped: Collection[Any]) -> bool:
    """Return whether several persons use the code after the last concept, in any task."""
    # With embedded attributes the author chose the codes, and this one may mean "don't know".
    if survey.is_embedded:
        return False
    code = tables.parse_numbers(survey.design[survey.keys[2]]).max() + 1
    cells = _flatten_responses(survey, survey.response_columns, skipped)
    is_code = (tables.parse_numbers(cells) == code).reshape(len(survey.responses), -1)
    return is_code.any(axis=1).sum() > 1 and is_code.sum() >= _MIN_OUTSIDE_SHARE * cells.count()


def _decode_design(
    survey: ConjointSurvey, row_mask: Bools, levels: AttributeLevels, numeric: Collection[str]
) -> pd.DataFrame:
    """Return the marked concepts with decoded levels."""
    design = survey.design[row_mask].reset_index(drop=True)
    attributes = [name for name in design.columns if name not in survey.keys]
    numeric = [numeric] if isinstance(numeric, str) else list(numeric)
    for name in [*levels, *numeric]:
        short_name, *short_names = map(strip_attribute_prefix, [name, *attributes])
        if (index := find_label_indices([name], attributes)[0]) < 0:
            prefix = "The design has no attribute"
            index = tables.require_label_indices([short_name], short_names, prefix)[0]
        design = design.rename(columns={attributes[index]: name})
    for name in design.columns.difference([*survey.keys, *numeric]):
        if name in levels or not (survey.is_embedded and design[name].dtype.kind in "iuf"):
            design[name] = _decode_levels(design[name], levels.get(name))
    return design


def _decode_levels(column: pd.Series, levels: Sequence[Any] | Mapping[Any, Any] | None) -> Any:
    """Return a numeric column if every level is a number, and otherwise a categorical one."""
    if levels is None:
        return column.astype("category")
    if not isinstance(levels, Mapping):
        levels = dict(enumerate(levels, start=1))
    codes, level_codes = factorize_column(column)
    indices = find_label_indices(level_codes, levels)
    if (indices < 0).any() and (find_label_indices(level_codes, levels.values()) >= 0).all():
        # The design holds the levels instead of their codes, as that of `generate_design` does.
        indices = find_label_indices(level_codes, levels.values())
    if (indices < 0).any():
        raise ChoiceDataError(
            t"Attribute {column.name!r} has the code {format_values(level_codes[indices < 0])}, "
            t"which {Argument('levels')} does not define. A list starts at code 1; a mapping can "
            t"define any code, as in {{0: 'not shown', 1: ...}}."
        )
    values = pd.Series(list(levels.values()))
    if values.dtype.kind not in "iuf":
        values = values.astype(pd.CategoricalDtype(values.dropna().unique()))
    return values.reindex(np.append(indices, -1)[codes]).array


def _list_answered_tasks(survey: ConjointSurvey, skipped: Collection[Any]) -> pd.DataFrame:
    cells = _flatten_responses(survey, [question.column for question in survey.questions], skipped)
    respondent, question = np.divmod(np.arange(len(cells)), len(survey.questions))
    tasks = pd.DataFrame({"respondent": respondent, "question": question, "choice": cells})
    is_blank = cells.isna().to_numpy()
    if is_blank.all():
        raise ChoiceDataError(t"No task was answered. Check the columns in {Argument('choices')}.")
    if is_blank.any():
        message = f"Dropped as unanswered: {_describe_marked_tasks(survey, tasks, is_blank)}."
        warnings.warn(message, DataWarning, stacklevel=4)
    return tasks[~is_blank].reset_index(drop=True)


def _flatten_responses(
    survey: ConjointSurvey, columns: list[Any], skipped: Collection[Any]
) -> pd.Series:
    """Return the cells of `columns` in row-major order, with NaN where there is no response."""
    cells = pd.Series(survey.responses.reindex(columns=columns).to_numpy(dtype=object).ravel())
    codes, values = factorize_column(cells)
    skip_codes = {"", *map(tables.normalize_label, np.ravel(np.array(skipped, dtype=object)))}
    is_skipped = [tables.normalize_label(value) in skip_codes for value in values]
    return cells.mask(np.array([*is_skipped, True])[codes])


def _find_choice_sets(survey: ConjointSurvey, tasks: pd.DataFrame, sets: pd.MultiIndex) -> Ints:
    """Return each task's index in `sets`, the design's unique (version, task) pairs."""
    versions, assigned = sets.get_level_values(0).unique(), survey.responses[survey.version]
    codes, labels = factorize_column(assigned)
    version = np.append(find_label_indices(labels, versions), -1)[codes][tasks["respondent"]]
    is_fixed = np.array([question.is_fixed for question in survey.questions])[tasks["question"]]
    version = np.where(is_fixed, find_label_indices([0], versions)[0], version)
    task_labels = pd.Index([question.task for question in survey.questions])[tasks["question"]]
    indices = sets.get_indexer(pd.MultiIndex.from_arrays([versions[version], task_labels]))
    if (is_missing := (version < 0) | (indices < 0)).any():
        unknown = format_values(assigned.iloc[tasks["respondent"][is_missing]].unique())
        raise ChoiceDataError(
            f"The design lacks {_describe_marked_tasks(survey, tasks, is_missing)}, whose "
            f"{survey.version!r} is {unknown}.\nExport the fielded design with all its versions."
        )
    return indices


def _parse_choices(
    survey: ConjointSurvey,
    tasks: pd.DataFrame,
    concepts: pd.DataFrame,
    concept_labels: pd.Index,
    outside: Any,
) -> Ints:
    """Return the code of each task's chosen concept, or -1 for the outside option."""
    codes, values = factorize_column(tasks["choice"])
    choice = find_label_indices(values, concept_labels)[codes]
    offered = pd.MultiIndex.from_frame(concepts[["_choice_set", "_concept"]])
    is_concept = pd.MultiIndex.from_arrays([tasks["choice_set"], choice]).isin(offered)
    # Sawtooth and Qualtrics both code "none" as the number of concepts plus 1.
    outside_code = np.bincount(concepts["_choice_set"])[tasks["choice_set"]] + 1
    is_outside = tables.parse_numbers(values.to_series())[codes] == outside_code
    is_outside |= (find_label_indices(values, [outside]) == 0)[codes]
    is_outside &= tasks["has_outside"].to_numpy() & (outside is not None)
    if (is_invalid := ~is_concept & ~is_outside).any():
        raise ChoiceDataError(
            f"The response {format_values(values[np.unique(codes[is_invalid])])} is not one of "
            f"the concepts in {_describe_marked_tasks(survey, tasks, is_invalid)}.\n",
            t'If it means "none of these", pass a label for that option as {Argument("outside")}.',
            t"If it means no response, list it in {Argument('skipped')}.",
            "Export responses as numbers.",
        )
    return np.where(is_concept, choice, -1)


def _split_stages(
    survey: ConjointSurvey, tasks: pd.DataFrame, skipped: Collection[Any]
) -> pd.DataFrame:
    """Expand dual responses to choice tasks.

    "Would buy" is one choice among the concepts and the outside option. "Would not buy" is a
    choice among the concepts alone, followed by a choice of the outside option over all of them.
    """
    columns = [question.dual_response_column for question in survey.questions]
    cells = tasks["respondent"] * len(columns) + tasks["question"]
    codes, values = factorize_column(_flatten_responses(survey, columns, skipped).take(cells))
    texts = [tables.normalize_label(value) for value in values]
    flags = tables.parse_boolean_labels("no" if x == "2" and "0" not in texts else x for x in texts)
    if np.isnan(flags).any():
        raise ChoiceDataError(
            f"The dual-response columns hold {format_values(values)}. Code them 1 for would buy "
            "and 2 for would not, or as yes and no."
        )
    would_buy, chose_concept = np.append(flags, np.nan)[codes], tasks["choice"] >= 0
    tasks = tasks.assign(observation=tasks.index, has_outside=(would_buy == 1) | ~chose_concept)
    declined = tasks[(would_buy == 0) & chose_concept].assign(choice=-1, has_outside=True)
    stages = pd.concat([tasks.assign(stage=0), declined.assign(stage=1)])
    return stages.sort_values("observation", kind="stable", ignore_index=True)


def _build_long_table(
    survey: ConjointSurvey,
    concepts: pd.DataFrame,
    tasks: pd.DataFrame,
    outside: Any,
    weight: str | None,
) -> tuple[pd.DataFrame, ColumnRoles]:
    version, task, concept = survey.keys
    design_rows = pd.DataFrame({"choice_set": concepts["_choice_set"], "row": concepts.index})
    rows = tasks.reset_index(names="task").merge(design_rows, on="choice_set")
    long = concepts.take(rows["row"]).reset_index(drop=True)
    is_chosen = long["_concept"] == rows["choice"]
    long = long.drop(columns=["_choice_set", "_concept", version, task])
    covariates = survey.responses.drop(columns=survey.response_columns)
    if len(duplicates := covariates.columns.intersection(long.columns)):
        raise ChoiceDataError(
            f"The design and the responses both have a column {format_values(duplicates)}. Rename "
            "or drop the one in the responses."
        )
    long = long.join(covariates.take(rows["respondent"]).reset_index(drop=True))
    task, choice = tables.make_unique_name("task", long), tables.make_unique_name("chosen", long)
    available = None if outside is None else tables.make_unique_name("available", long)
    long[task], long[choice] = _get_task_labels(survey, tasks)[rows["task"]], is_chosen
    is_fixed = np.array([question.is_fixed for question in survey.questions])
    long[tables.make_unique_name("holdout", long)] = is_fixed[rows["question"]]
    if outside is not None:
        outside_rows = long[~rows["task"].duplicated()].copy()
        outside_rows[concept], outside_rows[choice] = outside, (tasks["choice"] < 0).to_numpy()
        long[available], outside_rows[available] = True, tasks["has_outside"].to_numpy()
        long = pd.concat([long, outside_rows], ignore_index=True)
    roles = ColumnRoles(task, concept, choice, person=survey.person, weight=weight)
    return long, replace(roles, available=available, outside=outside)


def _get_task_labels(survey: ConjointSurvey, tasks: pd.DataFrame) -> pd.Index:
    """Label each task by the column that holds its response."""
    names = [name for x in survey.questions for name in (x.column, x.dual_response_column)]
    return pd.Index(names)[2 * tasks["question"] + tasks.get("stage", 0)]


def _describe_marked_tasks(survey: ConjointSurvey, tasks: pd.DataFrame, task_mask: Bools) -> str:
    persons = survey.responses[survey.person].to_numpy()[tasks["respondent"]]
    frame = pd.DataFrame({survey.person: persons, "task": _get_task_labels(survey, tasks)})
    roles = ColumnRoles("task", "option", person=survey.person)
    return describe_tasks(frame, roles, np.flatnonzero(task_mask))
