"""The attributes, levels and ranges of a fit's training data, in the user's columns."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import pandas as pd

from bayes_gpua.arrays import Ints
from bayes_gpua.data.choice.choice_data import ChoiceData
from bayes_gpua.data.ranking.ranking_data import RankingData
from bayes_gpua.errors import ModelError, format_suggestion
from bayes_gpua.io import tables
from bayes_gpua.models.design.encoder_state import EncoderState
from bayes_gpua.models.design.utility_terms import UtilityModel
from bayes_gpua.models.features.linear import Linear
from bayes_gpua.postestimation.simulator.identification import NullSpace
from bayes_gpua.results.fit import Fit, require_fit

_SUMMARY_CACHE: WeakKeyDictionary[Fit, TrainingSummary] = WeakKeyDictionary()


@dataclass(frozen=True, eq=False)
class TrainingSummary:
    """The training data of a choice model, restricted to the columns that it reads."""

    data: ChoiceData
    state: EncoderState
    model: UtilityModel

    @classmethod
    def from_fit(cls, fit: Fit) -> TrainingSummary:
        require_fit(fit)
        if not (isinstance(fit.state, EncoderState) and isinstance(fit.model, UtilityModel)):
            raise ModelError(f"This function needs a model of choices, and {fit.model} is not one.")
        if fit not in _SUMMARY_CACHE:
            data = fit.model.select_required_columns(fit.state, fit.data)
            choices = data.line_ups if isinstance(data, RankingData) else data
            # Scenarios are built from these rows, and would read a MultiIndex as their tasks.
            frame = choices.frame.reset_index(drop=True)
            choices = replace(choices, frame=frame, source=None)
            _SUMMARY_CACHE[fit] = cls(choices, fit.state, fit.model)
        return _SUMMARY_CACHE[fit]

    @cached_property
    def variables(self) -> list[str]:
        """The columns that the model reads: those of its formulas, and a lottery's branches."""
        others = self.data.frame.columns.difference(self.data.roles.columns, sort=False)
        return list(dict.fromkeys([*self.state.variables, *others]))

    @cached_property
    def traits(self) -> list[str]:
        """The person covariates: columns that are constant within every task."""
        data, is_inside = self.data, ~self.data.is_outside
        clusters = data.task_of_row
        if is_inside.sum() == data.n_tasks:
            # With one option per task, a trait must be constant within every person.
            if not data.is_panel or data.person_of_task is None:
                return []
            clusters = data.person_of_task[clusters]
        names = [x for x in self.variables if x not in (data.roles.option, data.roles.group)]
        return [x for x in names if is_constant(data.frame[x][is_inside], clusters[is_inside])]

    @cached_property
    def attributes(self) -> list[str]:
        """The columns that describe an option."""
        return [x for x in self.variables if x not in (*self.traits, self.data.roles.group)]

    @cached_property
    def factors(self) -> set[str]:
        """The categorical columns."""
        encoders = filter(None, (self.state.attributes, self.state.similarity, self.state.traits))
        declared = {name for encoder in encoders for name in encoder.formula.levels}
        distinct = {x: self.get_values(x).drop_duplicates().dropna() for x in self.variables}
        non_numeric = {x for x in distinct if np.isnan(tables.parse_numbers(distinct[x])).any()}
        return non_numeric | declared.intersection(self.variables)

    @property
    def is_linear_logit(self) -> bool:
        """Whether each individual has a logit that is linear in the formula's columns."""
        model = self.model
        is_nested = model.nest_outside and self.state.has_outside
        is_linear = model.is_linear and not self.state.attributes.formula.has_offset
        return is_linear and not (model.has_context or is_nested) and model.features == Linear()

    @property
    def is_additive(self) -> bool:
        """Whether, in addition, utility is a sum of one part-worth per attribute."""
        columns, attributes = self.state.attributes.formula.column_variables, set(self.attributes)
        return self.is_linear_logit and all(len(attributes.intersection(x)) < 2 for x in columns)

    @cached_property
    def null_space(self) -> NullSpace:
        return NullSpace.from_data(self.state.attributes, self.data)

    def has_numeric_levels(self, name: str) -> bool:
        """Return whether `name` is an attribute that the formula reads as `C(name)`, of numbers."""
        levels = self.state.attributes.formula.levels.get(name, ())
        is_numeric = len(levels) > 1 and all(type(x) in (int, float) for x in levels)
        return is_numeric and name in self.attributes

    def require_attribute(self, name: str, argument: str, *, numeric: bool = False) -> None:
        if name in self.traits:
            raise ModelError(
                f"{argument} names {name!r}, which describes the person and not an option. "
                "Set it with people=."
            )
        if name not in self.attributes:
            raise ModelError(
                f"{argument} names {name!r}, which is not an attribute that the model reads.",
                format_suggestion(name, self.attributes),
            )
        if numeric and name in self.factors:
            raise ModelError(
                f"{argument} needs a numeric attribute, and the model reads {name!r} as a factor. "
                "Compare its levels with what_if, or refit with it as a number."
            )

    def get_values(self, name: str, group: Any = None) -> pd.Series:
        """Return a column on the rows of inside options, in one group or in all."""
        rows = ~self.data.is_outside
        if group is not None:
            codes, groups = tables.factorize_column(self.data.frame[self.data.roles.group])
            rows = rows & (codes == tables.find_label_indices([group], groups)[0])
        return self.data.frame[name][rows]

    def get_range(self, name: str, group: Any = None) -> tuple[float, float]:
        numbers = tables.parse_numbers(self.get_values(name, group))
        return float(np.nanmin(numbers)), float(np.nanmax(numbers))

    def get_levels(self, name: str, group: Any = None) -> list[Any]:
        """Return a column's sorted distinct values, with a factor's reference level first."""
        levels = tables.factorize_column(self.get_values(name, group), sort=True)[1].tolist()
        formula = self.state.attributes.formula
        is_reference = dict(zip(formula.column_names, formula.is_reference, strict=True))
        return sorted(levels, key=lambda level: not is_reference.get(f"{name}[{level}]"))

    def get_options(self, labels: Sequence[Any]) -> pd.DataFrame:
        """Return one row per label, with the attributes that the option had in training."""
        data, roles = self.data, self.data.roles
        labels = [label for label in labels if label != roles.outside]
        for label in labels:
            get_label_index(label, data.options)
        columns = [roles.option, *self.attributes, *filter(None, [roles.group])]
        rows = data.frame[roles.option].isin(labels)
        table = data.frame.loc[rows, list(dict.fromkeys(columns))].drop_duplicates()
        if len(table) > len(set(labels)):
            raise ModelError(
                "These options' attributes differ from task to task. Pass a table of their "
                "attributes, or the training data to average over its tasks."
            )
        return table.iloc[pd.Index(table[roles.option]).get_indexer(pd.Index(labels))]


def get_label_index(label: Any, labels: pd.Index) -> int:
    if not pd.api.types.is_hashable(label) or label not in labels:
        raise ModelError(f"There is no option {label!r}. {format_suggestion(label, labels)}")
    return int(labels.get_loc(label))


def is_constant(column: pd.Series, clusters: Ints) -> bool:
    """Return whether `column` has one value within each cluster."""
    codes = tables.factorize_column(column)[0]
    cluster_codes = np.zeros(clusters.max() + 1, dtype=np.int64)
    cluster_codes[clusters] = codes
    return bool((cluster_codes[clusters] == codes).all())
