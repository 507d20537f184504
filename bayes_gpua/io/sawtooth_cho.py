"""Parse Sawtooth's .cho format into the columns of its single-CSV layout.

Each respondent has a header line (ID, extra variables, attributes, tasks, "none" flag) and, if
there are any, a line of extra variables. Each task has a line with its number of concepts, a line
of level codes per concept, and a line with the chosen concept, which is 0 for a skipped task.
"""

from collections.abc import Iterable
from contextlib import suppress
from typing import Any

import pandas as pd

from bayes_gpua.errors import ChoiceDataError


def parse_cho_lines(lines: Iterable[list[str]]) -> pd.DataFrame:
    """Return one row per concept. The outside option is a last concept with every level 0."""
    stack = [(number, x) for number, x in enumerate(lines, start=1) if any(x)][::-1]

    def pop_numbers(count: int, content: str, dtype: type = int) -> list[Any]:
        line_number, fields = stack.pop() if stack else (0, [])
        with suppress(ValueError):
            if len(numbers := [dtype(x) for x in fields if x]) == count:
                return numbers
        location = f"Line {line_number}" if line_number else "The end of the file"
        raise ChoiceDataError(f"{location} should hold {content} ({count} numbers). Correct it.")

    rows: list[dict[str, Any]] = []
    while stack or not rows:
        person, extra_count, attribute_count, task_count, none_flag = pop_numbers(5, "a header")
        if none_flag not in (0, 1):
            raise ChoiceDataError("For dual response, export the dual-CSV layout instead of .cho.")
        values = pop_numbers(extra_count, "extra variables", float) if extra_count else []
        extras = {f"extra{index}": x for index, x in enumerate(values, start=1)}
        for task in range(1, task_count + 1):
            concept_count, _ = pop_numbers(2, "the number of concepts and the depth")
            concepts = [pop_numbers(attribute_count, "level codes") for _ in range(concept_count)]
            choice = pop_numbers(2, "a choice and its duration", float)[0]
            if choice not in range(concept_count + none_flag + 1):
                raise ChoiceDataError(f"Respondent {person}, task {task} has no option {choice:g}.")
            for concept, codes in enumerate(concepts + [[0] * attribute_count] * none_flag, 1):
                row = {"Respondent": person, "Task": task, "Concept": concept}
                row |= {f"attribute{index}": x for index, x in enumerate(codes, start=1)}
                rows.append(row | {"Response": int(concept == choice) if choice else None} | extras)
    return pd.DataFrame(rows)
