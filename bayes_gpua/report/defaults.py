"""The products and the price attribute that the report and the simulator show by default."""

import numpy as np
import pandas as pd

from bayes_gpua.errors import ModelError, require_known
from bayes_gpua.io import tables
from bayes_gpua.messages import Argument
from bayes_gpua.postestimation.simulator.training_summary import TrainingSummary, is_constant
from bayes_gpua.results.fit import Fit

MAX_PRODUCT_COUNT = 20
_PRICE_NAMES = ("price", "cost")


def select_products(fit: Fit) -> pd.DataFrame:
    """Return the products of the first of the largest training tasks, without any id or trait."""
    training = TrainingSummary.from_fit(fit)
    data, roles = training.data, training.data.roles
    is_product = ~data.is_outside & ~data.is_phantom
    task = np.bincount(data.task_of_row, is_product).argmax()
    rows = np.flatnonzero(is_product & (data.task_of_row == task))[:MAX_PRODUCT_COUNT]
    columns = [roles.option, *training.attributes, *filter(None, [roles.group])]
    table = data.frame[list(dict.fromkeys(columns))].take(rows)
    # Labels that do not determine the attributes are positions or row ids, and not names.
    is_named = roles.option in training.attributes or (
        len(data.options) < is_product.sum()
        and all(
            is_constant(data.frame[x][is_product], data.option_of_row[is_product])
            for x in training.attributes
        )
    )
    labels = [f"Product {x + 1}" for x in range(len(rows))]
    return table if is_named else table.assign(**{roles.option: labels})


def resolve_price(training: TrainingSummary, price: str | None) -> str | None:
    """Validate `price`. The default is an attribute of numbers named "price" or "cost", if any."""
    names = training.attributes
    indices = tables.find_label_indices(_PRICE_NAMES if price is None else [price], names)
    matches = [names[x] for x in indices if x >= 0]
    numeric = [
        x for x in matches if np.isfinite(tables.parse_numbers(training.get_values(x))).all()
    ]
    if price is not None and not numeric:
        argument = Argument("price", price)
        require_known(next(iter(matches), price), names, t"{argument} is not an attribute.")
        raise ModelError(t"The levels of {argument} must be numbers.")
    return next(iter(numeric), None)
