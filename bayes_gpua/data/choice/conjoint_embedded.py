"""Split a Qualtrics export with embedded attributes into a design and its responses.

`F-task-row` holds an attribute's name and `F-task-profile-row` its level, as the Conjoint Survey
Design Tool writes them. R and SPSS replace the hyphens by points and underscores.
"""

import re
import warnings
from collections import defaultdict
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import numpy as np
import pandas as pd

from bayes_gpua.data.choice import conjoint_columns
from bayes_gpua.errors import ChoiceDataError, DataWarning
from bayes_gpua.io import tables
from bayes_gpua.io.type_inference import infer_column_types
from bayes_gpua.messages import Argument, Message

type Fields = dict[tuple[int, ...], str]  # The column of each (task, row) or (task, profile, row).

_KEYS = ["export_row", "_task", "profile"]


def find_fields(table: pd.DataFrame) -> Fields:
    """Return the columns of the prefix that has attribute names and levels, if there is one."""
    groups: dict[str, Fields] = defaultdict(dict)
    for name in table.columns:
        if match := re.fullmatch(r"(.+?)([-._])(\d+(?:\2\d+){1,2})", str(name)):
            groups[match[1]][tuple(map(int, match[3].split(match[2])))] = name
    prefixes = [key for key, x in groups.items() if {(1, 1), (1, 1, 1), (1, 2, 1)} <= x.keys()]
    if len(prefixes) > 1:
        raise ChoiceDataError(f"The prefixes {prefixes} are separate experiments. Keep only one.")
    return groups[prefixes[0]] if prefixes else {}


def split_export(
    table: pd.DataFrame, choices: conjoint_columns.ResponseColumns | None
) -> tuple[pd.DataFrame, pd.DataFrame, dict[str, Any]]:
    """Return the design, the responses, and the column arguments that join them."""
    table = table.set_axis(pd.RangeIndex(1, len(table) + 1))
    design = _build_design(table, fields := find_fields(table))
    responses = table.drop(columns=list(fields.values()))
    tasks = sorted(set(design["_task"]))
    choices = choices or _infer_choice_columns(responses, len(tasks), design["profile"].max())
    # `resolve_survey_columns` rejects a list of the wrong length.
    pairs = choices.items() if isinstance(choices, Mapping) else zip(tasks, choices, strict=False)
    for task, name in pairs:
        name = tables.resolve_column_name(responses, name)
        is_shown = responses.index.isin(design["export_row"][design["_task"].map(str) == str(task)])
        responses[name] = _parse_profile_labels(responses[name])[0].where(is_shown)
    responses = responses.rename(columns={x: f"{x}_" for x in design}).reset_index(names=_KEYS[0])
    return design, responses, {"keys": _KEYS, "version": _KEYS[0], "choices": choices}


def _build_design(table: pd.DataFrame, fields: Fields) -> pd.DataFrame:
    texts = {key: _convert_to_text(table[name]) for key, name in fields.items()}
    cells = pd.concat(
        pd.DataFrame({"name": texts.get((task, row), ""), "level": levels}, table.index).assign(
            export_row=table.index, _task=task, profile=profile[0]
        )
        for (task, *profile, row), levels in texts.items()
        if profile
    )
    cells = cells[cells["level"] != ""]
    is_invalid = (cells["name"] == "") | cells.duplicated([*_KEYS, "name"])
    if cells.empty or is_invalid.any():
        rows = tables.format_values(cells["export_row"][is_invalid].unique()) or "1 and below"
        cause = f"An attribute's name is missing, or repeats within a task, in data rows {rows}."
        raise ChoiceDataError(cause, "Export all embedded data, or remove those respondents.")
    design = cells.pivot(index=_KEYS, columns="name", values="level").rename_axis(columns=None)
    for name in design:
        # An ambiguous number stays text, which a formula rejects as a numeric attribute.
        with suppress(ChoiceDataError):
            typed = infer_column_types({name: design[name].fillna("")}, None, True, ())
            design[name] = typed[name].set_axis(design.index)
    return design.reset_index()


def _convert_to_text(column: pd.Series) -> np.ndarray:
    codes, labels = tables.factorize_column(column)
    return np.array([*map(tables.normalize_label, labels), ""], dtype=object)[codes]


def _parse_profile_labels(column: pd.Series) -> tuple[pd.Series, str]:
    """Convert "Plan B", "B" or "Plan 2" to 2. Also return the text before the letter or number."""
    texts = pd.Series(_convert_to_text(column), column.index, dtype="str").str.lower()
    parts = texts.str.normalize("NFKC").str.extract(r"^(.*[^a-z0-9.-]|)([a-z]|[0-9]+)$").dropna()
    stem = "" if parts.empty else parts[0].mode()[0]
    # Another stem, as in "Neither A nor B", does not name a profile.
    suffixes = parts[1][parts[0] == stem].items()
    codes = {i: int(x) if x.isdigit() else ord(x) - ord("a") + 1 for i, x in suffixes}
    cells = column.astype(object).mask(texts == "").to_dict()
    return pd.Series(cells | codes, dtype=object), stem


def _infer_choice_columns(table: pd.DataFrame, task_count: int, profile_count: int) -> list[str]:
    """Find the only set of `task_count` similar columns whose values mostly name a profile."""
    if len(matches := conjoint_columns.match_columns(table, "choices")) == task_count:
        return sorted(matches, key=lambda name: int(matches[name][1]))
    stems = {}
    for name in table:
        cells, stem = _parse_profile_labels(table[name])
        profiles = cells[cells.isin(range(1, profile_count + 1))]
        if profiles.nunique() > 1 and 2 * len(profiles) >= cells.count():
            stems[name] = stem
    # The names may differ in their last number, in all their numbers, or arbitrarily.
    for pattern in (r"\d+(?=\D*$)", r"\d+", r".+"):
        groups = defaultdict(list)
        for name, stem in stems.items():
            groups[stem, re.sub(pattern, "#", str(name))].append(name)
        complete = [names for names in groups.values() if len(names) == task_count]
        if len(complete) == 1 and conjoint_columns.has_ascending_numbers(names := complete[0]):
            if not stems[names[0]]:  # Bare numbers could be the answers to any question.
                cause = f"The choices were inferred to be in {tables.format_values(names, 30)}."
                message = Message(cause, t"If they are not, pass {Argument('choices')}.")
                warnings.warn(message, DataWarning, stacklevel=5)
            return names
    raise ChoiceDataError(
        f"The choice columns are ambiguous. Candidates: {tables.format_values(stems, 30) or None}.",
        t"Pass {Argument('choices')} with one column for each of the {task_count} tasks, in order.",
    )
