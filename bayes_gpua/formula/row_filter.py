"""Select a table's rows with a condition in the formula language."""

import numpy as np
import pandas as pd

from bayes_gpua.arrays import Bools
from bayes_gpua.errors import FormulaError
from bayes_gpua.formula.formula import Formula
from bayes_gpua.io.tables import format_count


def evaluate_filter(text: str, frame: pd.DataFrame) -> Bools:
    """Mark the rows that satisfy a condition such as `income > 40 and region == 'north'`."""
    _, columns = Formula.from_frame(
        f"I({text})", frame, lambda mask: format_count(int(np.sum(mask)), "row")
    )
    if len(columns) != 1 or not np.isin(columns, [0, 1]).all():
        raise FormulaError(f'The filter {text!r} is not a condition such as "income > 40".')
    return columns[0] == 1
