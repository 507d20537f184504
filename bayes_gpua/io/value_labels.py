"""Apply the value labels of an SPSS or Stata variable, without turning a quantity into a factor."""

import re
import warnings
from collections import Counter
from typing import Any

import pandas as pd

from bayes_gpua.errors import DataWarning
from bayes_gpua.io.tables import normalize_label
from bayes_gpua.io.type_inference import TextColumn
from bayes_gpua.messages import Argument, Message

_MISSING_CODE = re.compile(r"9+[78]?|88+|77+")


def apply_value_labels(column: pd.Series, labels: dict[Any, str]) -> pd.Series:
    """Return a factor in the order of its codes if most codes are labelled, and else numbers."""
    codes = sorted(column.dropna().unique())
    unlabelled = [code for code in codes if code not in labels]
    if unlabelled and column.dtype.kind in "if":
        missing = {x: labels[x] for x in codes if x in labels and _is_missing_code(x, unlabelled)}
        if len(codes) - len(missing) <= 2 * len(unlabelled):
            if missing:
                listed = ", ".join(f"{x:g} ({label!r})" for x, label in missing.items())
                cause = f"In column {column.name!r}, {listed} was read as missing."
                remedy = t"To keep the codes, pass {Argument('value_labels', False)}."
                warnings.warn(Message(cause, remedy), DataWarning, stacklevel=4)
            return column.mask(column.isin(missing))
    if len(unlabelled) == len(codes):
        return column
    texts = pd.Series([labels.get(code) or normalize_label(code) for code in codes], codes)
    # Labels such as "$10" are a quantity, unless the decimal mark is ambiguous.
    numbers = TextColumn(column.name, texts)
    if numbers.has_numbers and len({x.tobytes() for x in numbers.numbers.values()}) == 1:
        return column.map(pd.Series(next(iter(numbers.numbers.values()))[numbers.codes], codes))
    label_counts = Counter([*labels.values(), *texts[unlabelled]])
    names = [f"{x} ({normalize_label(i)})" if label_counts[x] > 1 else x for i, x in texts.items()]
    return column.astype(pd.CategoricalDtype(codes, ordered=True)).cat.rename_categories(names)


def _is_missing_code(code: float, values: list[float]) -> bool:
    """Recognize the usual codes for no answer, except at the end of the sorted scale `values`."""
    is_usual = code < 0 <= values[0] or _MISSING_CODE.fullmatch(normalize_label(code))
    return bool(is_usual) and code != values[-1] + 1
