"""Evaluate the design of a choice-based conjoint study before it is fielded."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from bayes_gpua.arrays import Bools
from bayes_gpua.errors import ChoiceDataError, escape_multiline_text
from bayes_gpua.experiments.coding import (
    KEY_COLUMNS,
    AttributeCoding,
    compute_information_factors,
    sum_information,
)
from bayes_gpua.experiments.priors import sample_parameters
from bayes_gpua.io import tables
from bayes_gpua.models.validation import require_count
from bayes_gpua.results.fit import Fit


@dataclass(frozen=True, eq=False, repr=False)
class DesignEvaluation:
    """The result of `evaluate_design`.

    Attributes:
        d_error: det(I)^(−1/K), with I the mean Fisher information of one version and K the number
            of effects-coded parameters, averaged over the priors. Lower is better.
        attributes: For each attribute, `balance` is the count of its rarest level divided by that
            of its most frequent, and `overlap` is the share of tasks that repeat one of its levels.
        levels: For each level, its `count` and the expected `standard_error` of its centered
            part-worth in a pooled logit.
        persons: The number of respondents that the standard errors assume.
    """

    d_error: float
    attributes: pd.DataFrame
    levels: pd.DataFrame
    persons: int

    def __repr__(self) -> str:
        attributes, levels = (x.round(3).to_string() for x in (self.attributes, self.levels))
        parts = [f"D-error: {self.d_error:.4g}", attributes, f"With {self.persons:,} respondents:"]
        return escape_multiline_text("\n\n".join(parts) + f"\n{levels}")


def evaluate_design(
    design: tables.TableLike,
    *,
    priors: Fit | Mapping[str, Any] | None = None,
    numeric: Collection[str] = (),
    persons: int = 300,
) -> DesignEvaluation:
    """Compute a design's D-error, level balance, overlap and expected standard errors.

    Args:
        design: A table like that of `generate_design`. `version` is optional, and every column
            other than `version`, `task` and `option` is an attribute.
        priors: A pilot fit or assumed utilities, as for `generate_design`. By default, all are 0.
        numeric: Attributes to treat as linear.
        persons: The number of respondents, divided equally among the versions.

    Returns:
        The measures, for a main-effects logit.

    Raises:
        ChoiceDataError: If `design` lacks a key column, repeats a key or has a blank level.
        ModelError: If `priors`, `numeric` or `persons` is invalid.
        NotIdentifiedError: If the design cannot estimate every part-worth.

    Example:
        >>> import bayes_gpua as bg
        >>> design = {"task": [1, 1], "option": [1, 2], "brand": ["A", "B"]}
        >>> bg.evaluate_design(design, persons=100).levels["standard_error"].round(3).tolist()
        [0.1, 0.1]
    """
    require_count("persons", persons or 0, maximum=10**9)
    frame, is_outside = read_design_table(design)
    products = frame[~is_outside].drop(columns=KEY_COLUMNS)
    factors = {name: tables.factorize_column(x, sort=True) for name, x in products.items()}
    levels = {name: labels.tolist() for name, (_, labels) in factors.items()}
    coding = AttributeCoding.from_levels(levels, numeric, bool(is_outside.any()))
    by_task = frame.groupby(KEY_COLUMNS[:2], sort=False)
    task, position = by_task.ngroup().to_numpy(), by_task.cumcount().to_numpy()
    profiles = np.full((by_task.ngroups, position.max() + 1, len(levels)), -1)
    profiles[task[~is_outside], position[~is_outside]] = np.transpose(
        [x for x, _ in factors.values()]
    )
    mask = np.full(profiles.shape[:2], -np.inf)
    mask[task, position] = 0

    x = coding.encode_profiles(profiles)
    draws = sample_parameters(priors, coding, int(np.bincount(task[~is_outside]).max()))
    information = [sum_information(compute_information_factors(x, x @ w + mask)[0]) for w in draws]
    matrices = np.array(information) / frame["version"].nunique()
    coding.require_identified(matrices.mean(axis=0), "Add tasks in which they vary independently.")
    d_error = np.exp(-np.linalg.slogdet(matrices)[1] / coding.parameter_count).mean()
    rows = np.vstack(coding.level_rows)
    errors = np.sqrt(np.vecdot(rows @ np.linalg.inv(matrices), rows) / persons).mean(axis=0)

    pairs = [(name, level) for name, values in levels.items() for level in values]
    index = pd.MultiIndex.from_tuples(pairs, names=["attribute", "level"])
    counts = pd.Series(np.concatenate([np.bincount(codes) for codes, _ in factors.values()]), index)
    by_attribute, ordered = counts.groupby("attribute", sort=False), np.sort(profiles, axis=1)
    is_repeated = (ordered[:, 1:] == ordered[:, :-1]) & (ordered[:, 1:] >= 0)
    attributes = (by_attribute.min() / by_attribute.max()).to_frame("balance")
    attributes["overlap"] = is_repeated.any(axis=1).mean(axis=0)
    table = pd.DataFrame({"count": counts, "standard_error": errors})
    return DesignEvaluation(float(d_error), attributes, table, persons)


def read_design_table(design: tables.TableLike) -> tuple[pd.DataFrame, Bools]:
    """Return the validated table with its key columns, and the mask of the outside option."""
    frame = tables.match_column_names(tables.convert_to_frame(design), KEY_COLUMNS)
    frame = tables.require_columns(frame, KEY_COLUMNS[1:])
    frame = frame.assign(version=frame.get("version", 1))
    keys, is_blank = frame[KEY_COLUMNS], frame.drop(columns=KEY_COLUMNS).isna()
    is_outside = is_blank.all(axis=1)
    for is_invalid, cause in (
        (
            keys.duplicated() | keys.isna().any(axis=1),
            "a blank or repeated key",
        ),
        (
            is_blank.any(axis=1) & ~is_outside,
            "a blank level beside levels that are not blank",
        ),
    ):
        if is_invalid.any():
            rows = tables.format_values(frame.index[is_invalid])
            raise ChoiceDataError(f"The design's rows with index {rows} have {cause}.")
    return frame, is_outside.to_numpy()
