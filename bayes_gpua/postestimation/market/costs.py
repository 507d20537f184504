"""The unit cost of a product, from the costs of its attributes' levels."""

from collections.abc import Mapping
from numbers import Real
from typing import Any

import numpy as np
import pandas as pd

from bayes_gpua.arrays import Floats
from bayes_gpua.errors import ModelError, format_suggestion
from bayes_gpua.io import tables
from bayes_gpua.messages import Argument

_BASE_KEY = "base"


def compute_costs(costs: Any, products: pd.DataFrame) -> Floats:
    """Compute the cost of each row of a table of attributes.

    Args:
        costs: For each attribute, a cost by level or a cost per unit. The key "base" is the cost
            of every product, unless an attribute has that name.
    """
    argument, total = Argument("costs", is_bare=True), np.zeros(len(products))
    if not isinstance(costs := {} if costs is None else costs, Mapping):
        example = Argument("costs", {"base": 2, "storage": 0.005})
        raise ModelError(t"{argument} maps attributes to their costs, as in {example}.")
    for name, cost in costs.items():
        if name not in (*products.columns, _BASE_KEY):
            cause = t"{argument} names {name!r}, which is not an attribute."
            raise ModelError(cause, format_suggestion(name, [*products.columns, _BASE_KEY]))
        values = products[name] if name in products.columns else pd.Series(1.0, products.index)
        if isinstance(cost, Mapping | pd.Series):
            by_level, (codes, levels) = dict(cost.items()), tables.factorize_column(values)
            indices = tables.find_label_indices(levels, by_level)
            numbers = tables.parse_numbers(pd.Series([*by_level.values(), np.nan]))
            amounts = numbers[np.maximum(indices, -1)][codes]
        else:
            unit_cost = float(cost) if isinstance(cost, Real) else np.nan
            amounts = tables.parse_numbers(values) * unit_cost
        if (is_missing := ~np.isfinite(amounts)).any():
            levels_text = tables.format_values(values[is_missing].unique())
            raise ModelError(
                t"{argument} has no number for {name} at {levels_text}. Give a cost for each "
                t"level, or one cost per unit of a numeric attribute."
            )
        total += amounts
    return total
