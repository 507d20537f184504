"""`Market`: the choice sets and the population that a simulation averages over."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import numpy as np
import pandas as pd

from bayes_gpua.arrays import Bools, Floats, Ints, compute_offsets, concatenate_ranges
from bayes_gpua.data.choice.choice_data import ChoiceData
from bayes_gpua.data.column_roles import ColumnRoles
from bayes_gpua.errors import ModelError, format_suggestion, format_truncated_list
from bayes_gpua.io import tables
from bayes_gpua.messages import Argument
from bayes_gpua.models.design.tailoring import get_offer_encoder
from bayes_gpua.postestimation.simulator.population import Population, find_first_inside_rows
from bayes_gpua.postestimation.simulator.training_summary import TrainingSummary, get_label_index
from bayes_gpua.results.fit import Fit
from bayes_gpua.results.protocols import ChoicePredictor, Draw

# Costs count utility evaluations. Above this cost per draw, the tasks are subsampled.
MAX_DRAW_COST = 1_250_000
_ROW_OVERHEAD_COST = 4
_MIN_TASK_COUNT = 16
_MAX_TASK_COUNT = 100_000
_EMPTY_POPULATION = Population(pd.DataFrame(index=[0]), np.ones(1))


@dataclass(frozen=True, eq=False)
class Market:
    """Weighted tasks, each of which pairs one choice set with one profile of person traits.

    Attributes:
        frame: One row per option of each task, as in `ChoiceData`.
        labels: The option labels, with the outside option last.
        weights: The weight of each task. They sum to 1.
        phantom_column: The column of `frame` that marks options that cannot be chosen.
        population_size: The number of tasks before subsampling, or None if all are present.
        interpolated: The price column, if the model reads it as a factor with numeric levels.
        population: The individuals that `cross_people` added.
    """

    fit: Fit
    frame: pd.DataFrame
    labels: pd.Index
    option_of_row: Ints
    task_of_row: Ints
    weights: Floats
    phantom_column: str
    population_size: int | None = None
    interpolated: str | None = None
    population: Population = _EMPTY_POPULATION

    @classmethod
    def from_fit(
        cls, fit: Fit, options: Any = None, people: Any = None, price: str = "price"
    ) -> Market:
        """Cross the tasks of `options` (see `read_options`) with the trait profiles of `people`."""
        return cls.from_options(fit, options, price).cross_people(people)

    @classmethod
    def from_individuals(
        cls, fit: Fit, options: Any = None, people: Any = None, group: Any = None
    ) -> Market:
        """Build one task per trait profile or person, for results that ignore the choice set."""
        market = cls.from_options(fit, options).select_group(group)
        if offers := get_offer_encoder(market.training.state):
            # Differences in utility are linear in the mean offer, so its average suffices.
            frame = market.frame.assign(**offers.label_columns(offers.means.mean(axis=1)))
            market = replace(market, frame=frame)
        traits = market.frame.columns.intersection(market.training.traits)
        if people is not None or traits.empty:
            return market.take_tasks(np.zeros(1, dtype=np.int64)).cross_people(people)
        frame = market.frame[traits].take(market.first_inside_rows)
        profiles = frame.groupby(list(traits), dropna=False).ngroup().to_numpy()
        tasks = np.unique(profiles, return_index=True)[1]
        return market.take_tasks(tasks, np.bincount(profiles, market.weights)).cross_people(None)

    @classmethod
    def from_options(cls, fit: Fit, options: Any, price: str = "price") -> Market:
        training, data = TrainingSummary.from_fit(fit), read_options(fit, options)
        frame, roles = data.frame, training.data.roles
        if roles.group is not None and roles.group not in frame.columns:
            group = get_single_group(training.get_values(roles.group))
            frame = frame.assign(**{roles.group: group})
        frame = tables.require_columns(frame, training.attributes)
        phantom_column = roles.phantom or tables.make_unique_name("phantom", training.data.frame)
        frame = frame.assign(**{phantom_column: data.is_phantom})
        if (offers := get_offer_encoder(training.state)) and data.persons is not None:
            # A change to the options must not change the persons to whom they are offered.
            frame = frame.assign(**offers.label_columns(offers.compute_columns(data)))
        # A single choice set keeps the row order of its table.
        order = data.option_of_row if data.n_tasks == 1 else np.arange(len(data.options))
        names = data.options[order].tolist()
        if roles.outside is not None and data.is_outside.any():
            names[-1] = roles.outside  # The table may spell it differently.
        labels = pd.Index(names, dtype=object, tupleize_cols=False)
        option_of_row, weights = np.argsort(order)[data.option_of_row], data.weights * data.choosers
        market = cls(fit, frame, labels, option_of_row, data.task_of_row, weights, phantom_column)
        market = replace(market, interpolated=price if training.has_numeric_levels(price) else None)
        return market.take_tasks(np.flatnonzero(weights > 0))

    @property
    def training(self) -> TrainingSummary:
        return TrainingSummary.from_fit(self.fit)

    @property
    def task_count(self) -> int:
        return len(self.weights)

    @property
    def group(self) -> Any:
        """The product group of all the tasks, or None for a fit without groups."""
        name = self.training.data.roles.group
        return None if name is None else get_single_group(self.frame[name])

    @property
    def notes(self) -> tuple[str, ...]:
        if self.population_size is None:
            return self.population.notes
        return (
            *self.population.notes,
            f"Averaged over a fixed sample of {self.task_count:,} of the {self.population_size:,} "
            "combinations of task and person traits. The intervals exclude that sampling error.",
        )

    @cached_property
    def is_outside(self) -> Bools:
        outside = self.training.data.roles.outside
        is_offered = outside is not None and self.labels[-1] == outside
        return self.option_of_row == (len(self.labels) - 1 if is_offered else -1)

    @cached_property
    def is_choosable(self) -> Bools:
        """The rows that are neither the outside option nor a phantom."""
        return ~self.is_outside & ~self.get_values(self.phantom_column)

    @cached_property
    def starts(self) -> Ints:
        return compute_offsets(np.bincount(self.task_of_row))

    @property
    def first_inside_rows(self) -> Ints:
        return find_first_inside_rows(self.starts, self.is_outside)

    @property
    def person_column(self) -> str | None:
        """The column of person ids, if the individuals have their own tastes."""
        return self.training.data.roles.person if self.population.has_own_tastes else None

    @cached_property
    def row_cost(self) -> int:
        """The cost of one row under one draw, which grows with the number of integration nodes."""
        size = self.starts[1]
        data = self.build_data(self.frame[:size], self.option_of_row[:size], self.starts[:2])
        return self.build_predictor(data).cost // size + _ROW_OVERHEAD_COST

    def build_predictor(self, data: ChoiceData) -> ChoicePredictor:
        """Bind the fit to the result of `build_data`. Pass its draws through `restrict_draw`."""
        return self.fit.choice_predictor(data, new_people=self.person_column is None)

    def restrict_draw(self, draw: Draw) -> Draw:
        """Give the whole population to its latent class, if it has one."""
        if (index := self.population.class_index) is None:
            return draw
        shares = draw["class_share"]
        return {**draw, "class_share": np.eye(len(shares))[index], "population_share": shares}

    def get_option_index(self, label: Any) -> int:
        """Return the index in `labels` of an inside option."""
        if label is not None and label == self.training.data.roles.outside:
            raise ModelError(f"{label!r} is the outside option (buying nothing). Name another.")
        return get_label_index(label, self.labels)

    def build_row_mask(self, label: Any) -> Bools:
        return self.option_of_row == self.get_option_index(label)

    def build_label_mask(self, labels: Any) -> Bools:
        """Mark the given label or labels. Shape: (label,)."""
        indices = [get_label_index(label, self.labels) for label in convert_to_list(labels)]
        return np.isin(np.arange(len(self.labels)), indices)

    def get_numbers(self, name: str) -> Floats:
        return tables.parse_numbers(self.frame[name])

    def get_values(self, name: str) -> np.ndarray:
        """Return a column in a dtype that can hold any new value of the attribute."""
        if name == self.phantom_column:
            return self.frame[name].to_numpy(dtype=bool)
        return (
            self.get_numbers(name) if self.is_numeric(name) else self.frame[name].to_numpy(object)
        )

    def is_numeric(self, name: str) -> bool:
        return name == self.interpolated or name not in self.training.factors

    def require_numeric(self, name: str, argument: str) -> None:
        self.training.require_attribute(name, argument, numeric=name != self.interpolated)

    def replace_values(self, name: str, value: Any, rows: Bools, argument: str) -> np.ndarray:
        """Copy a column, and set `rows` to `value`, which may be a function of the old values."""
        if name != self.phantom_column:
            self.training.require_attribute(name, argument)
        values = self.get_values(name).copy()
        new = np.asarray(value(values[rows]) if callable(value) else value)
        is_number = new.dtype.kind in "biuf" and np.isfinite(new).all()
        has_valid_shape = new.ndim == 0 or (callable(value) and new.shape == (rows.sum(),))
        if not has_valid_shape or not (is_number or values.dtype == object):
            kind = "level" if values.dtype == object else "number"
            raise ModelError(f"{argument} needs one {kind} for {name}, not {value!r}.")
        values[rows] = new.astype(values.dtype)
        return values

    def build_data(self, frame: pd.DataFrame, options: Ints, starts: Ints) -> ChoiceData:
        """Wrap rows with this market's columns as tasks without choices.

        The labels go in a new column. The original option column is then an ordinary attribute,
        so a new option can reuse the alternative-specific constant of a training option.
        """
        task, option = (tables.make_unique_name(name, frame) for name in ("scenario", "label"))
        frame = frame.reset_index(drop=True)
        frame[task] = np.repeat(np.arange(len(starts) - 1), np.diff(starts))
        frame[option] = pd.Categorical.from_codes(options, self.labels)
        data = self.training.data
        group, outside = data.roles.group, data.roles.outside
        roles = ColumnRoles(task, option, group=group, phantom=self.phantom_column, outside=outside)
        roles = replace(roles, person=self.person_column)
        data = replace(
            data, frame=frame, roles=roles, starts=starts, interpolated=self.interpolated
        )
        return replace(data, counts=None, answer_of_task=None)

    def take_tasks(self, tasks: Ints, weights: Floats | None = None) -> Self:
        """Select tasks by index, possibly with repeats, and normalize their weights."""
        sizes = np.diff(self.starts)[tasks]
        rows = concatenate_ranges(self.starts[tasks], sizes)
        weights = self.weights[tasks] if weights is None else weights
        return replace(
            self,
            frame=self.frame.take(rows).reset_index(drop=True),
            option_of_row=self.option_of_row[rows],
            task_of_row=np.repeat(np.arange(len(tasks)), sizes),
            weights=weights / weights.sum(),
        )

    def select_group(self, group: Any) -> Self:
        """Select the tasks of one product group. None suffices if there is only one."""
        if (column := self.training.data.roles.group) is None:
            if group is not None:
                raise ModelError("The training data had no groups.", t"Omit {Argument('group')}.")
            return self
        groups = self.frame[column].take(self.starts[:-1])
        if group is None and groups.nunique() == 1:
            return self
        if not (groups == group).any():
            cause = t"Attribute units differ by group, so name one with {Argument('group')}."
            raise ModelError(cause, format_suggestion(group, groups.unique()))
        return self.take_tasks(np.flatnonzero(groups == group))

    def select_tasks_offering(self, labels: Sequence[Any]) -> Self:
        counts = np.bincount(self.task_of_row, self.build_label_mask(labels)[self.option_of_row])
        if counts.max() < len(labels):
            names = format_truncated_list(labels)
            raise ModelError(f"No task offers {names} together. Pass a table of those options.")
        return self.take_tasks(np.flatnonzero(counts == len(labels)))

    def subsample_tasks(
        self, copy_count: float, max_cost: int = MAX_DRAW_COST, min_tasks: int = _MIN_TASK_COUNT
    ) -> Self:
        """Subsample the tasks so that `copy_count` copies of each cost at most `max_cost`."""
        task_count = max(self._compute_task_budget(copy_count, max_cost), min_tasks)
        if task_count >= self.task_count:
            return self
        sample = self.take_tasks(*_sample_stratified(self.weights, task_count))
        return replace(sample, population_size=self.population_size or self.task_count)

    def mark_focal_rows(self, target: Any, copy_count: int) -> tuple[Self, Bools]:
        """Return tasks with one focal row each, subsampled if necessary, and a mask of those rows.

        The focal row is that of `target`. If `target` is None, each task is repeated once per
        choosable option.
        """
        is_target = True if target is None else self.build_row_mask(target)
        if not len(rows := np.flatnonzero(self.is_choosable & is_target)):
            raise ModelError(f"{target!r} is a phantom, so it has no share. Name another target.")
        weights, size = self.weights[self.task_of_row[rows]], self.population_size
        task_count = max(self._compute_task_budget(copy_count, MAX_DRAW_COST), _MIN_TASK_COUNT)
        if task_count < len(rows):
            # Sorting by label stratifies the sample by option.
            order = np.argsort(self.option_of_row[rows], kind="stable")
            selected, weights = _sample_stratified(weights[order], task_count)
            rows, size = rows[order][selected], size or len(rows)
        market = replace(self.take_tasks(self.task_of_row[rows], weights), population_size=size)
        is_focal = np.zeros(len(market.frame), dtype=bool)
        is_focal[market.starts[:-1] + rows - self.starts[self.task_of_row[rows]]] = True
        return market, is_focal

    def add_option(self, label: Any, source_rows: Ints, values: Mapping[str, Any]) -> Self:
        """Add an option to every task: a copy of its row in `source_rows`, with `values` set."""
        if tables.find_label_indices([label], self.labels, ignore_case=False)[0] >= 0:
            raise ModelError(f"{label!r} is on offer already. Use another label, or change=.")
        index = len(self.labels) - int(self.is_outside.any())
        new_rows = self.frame.take(source_rows).assign(**values)
        options = np.append(self.option_of_row + self.is_outside, np.full(len(new_rows), index))
        tasks = np.append(self.task_of_row, np.arange(self.task_count))
        order = np.lexsort([options > index, tasks])
        return replace(
            self,
            frame=pd.concat([self.frame, new_rows]).take(order).reset_index(drop=True),
            labels=self.labels.insert(index, label),
            option_of_row=options[order],
            task_of_row=tasks[order],
        )

    def cross_people(self, people: Any) -> Self:
        """Repeat every task for every trait profile or person in `people`."""
        return self.cross_population(Population.from_people(self.fit, people, self.frame.columns))

    def cross_population(self, population: Population) -> Self:
        market, offers = self, get_offer_encoder(self.training.state)
        if offers and population.has_own_tastes:  # Their ids then give their own mean offers.
            market = replace(self, frame=self.frame.drop(columns=offers.names, errors="ignore"))
        elif offers and offers.names[0] not in self.frame:
            market = self._cross_profiles(*offers.sample_population())
        market = market._cross_profiles(population.profiles, population.weights)
        return replace(market, population=population)

    def _cross_profiles(self, profiles: pd.DataFrame, profile_weights: Floats) -> Self:
        if profiles.columns.empty:
            return self
        weights = np.outer(profile_weights, self.weights).ravel()
        pairs, size = np.arange(len(weights)), self.population_size
        if len(pairs) > _MAX_TASK_COUNT:
            (pairs, weights), size = _sample_stratified(weights, _MAX_TASK_COUNT), len(pairs)
        profile_of_pair, task_of_pair = np.divmod(pairs, self.task_count)
        market = self.take_tasks(task_of_pair, weights)
        traits = profiles.take(profile_of_pair[market.task_of_row]).reset_index(drop=True)
        frame = market.frame.assign(**traits)
        return replace(market, frame=frame, population_size=size)

    def _compute_task_budget(self, copy_count: float, max_cost: int) -> int:
        return int(max_cost * self.task_count / (copy_count * len(self.frame) * self.row_cost))


def read_options(fit: Fit, options: Any) -> ChoiceData:
    """Read a table, `{label: {attribute: value}}`, training labels, or None (all training)."""
    training = TrainingSummary.from_fit(fit)
    if isinstance(options, list | tuple) and options and all(map(np.isscalar, options)):
        options = training.get_options(options)
    return fit.read(options, choices=False)


def convert_to_list(values: Any) -> list[Any]:
    """Convert None, a scalar or an iterable to a list."""
    if values is None:
        return []
    return list(values) if pd.api.types.is_list_like(values) else [values]


def get_single_group(groups: pd.Series) -> Any:
    if groups.nunique() > 1:
        raise ModelError(
            f"Attribute units differ between groups ({format_truncated_list(groups.unique())}). "
            f"Pass options from one group, with its {groups.name!r} column."
        )
    return groups.iloc[0]


def _sample_stratified(weights: Floats, size: int) -> tuple[Ints, Floats]:
    """Draw one index from each of `size` strata of equal weight. Return indices and counts."""
    cumulative = np.cumsum(weights)
    points = (np.arange(size) + np.random.default_rng(0).random(size)) / size * cumulative[-1]
    indices, counts = np.unique(np.searchsorted(cumulative, points), return_counts=True)
    return indices, counts.astype(float)
