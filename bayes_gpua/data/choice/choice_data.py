"""`ChoiceData`: validated choice sets and choices, as a long table with flat index arrays."""

import hashlib
import json
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from html import escape
from typing import TYPE_CHECKING, Any, Self

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from bayes_gpua.arrays import Bools, Floats, Ints, compute_offsets, concatenate_ranges
from bayes_gpua.data import source_rows
from bayes_gpua.data.choice import (
    conjoint,
    conjoint_columns,
    conjoint_layouts,
    long_format,
    wide_format,
)
from bayes_gpua.data.choice.wide_format import OptionColumns, OptionLabels, stack_wide_table
from bayes_gpua.data.column_roles import ColumnRoles, describe_tasks
from bayes_gpua.data.scenarios import adapt_scenario_table, match_attribute_names, number_options
from bayes_gpua.data.source_rows import SourceRows
from bayes_gpua.errors import ChoiceDataError
from bayes_gpua.io import serialization, tables
from bayes_gpua.io.stored_types import register_stored_type
from bayes_gpua.io.tables import TableLike, factorize_column, format_count, format_values
from bayes_gpua.text_formatting import wrap_notebook_html

if TYPE_CHECKING:
    import xarray as xr

_STORED_ARRAYS = ("starts", "counts", "answer_of_task", "is_reversed")


@register_stored_type("ChoiceData")
@dataclass(frozen=True, eq=False, repr=False)
class ChoiceData:
    """Choice tasks, the choice set of each, and the number of people who chose each option.

    Create it with `from_long`, `from_wide` or `from_design`. The constructor does not validate.

    Attributes:
        frame: One row per shown option, with each task's rows adjacent. A row of the outside
            option holds a copy of another option's attributes, so mask it with `is_outside`.
        roles: The names of the task, option, choice and other role columns.
        starts: Row offsets, of shape (task + 1,). Task `t` has rows `starts[t]:starts[t + 1]`.
        counts: The number of choosers on each row, or `None` for scenarios.
        answer_of_task: An observation index for each task. Tasks that share one are stages of
            one observation, such as a ranking. With `None`, every choice is an observation.
        is_reversed: Marks the tasks in which the worst option is chosen instead of the best.
        source: The rows' origin in the long table that was read, whose index `frame` keeps.
        interpolated: A factor with numeric levels, such as `C(price)`, whose part-worths are
            interpolated in these scenarios.

    Example:
        >>> import bayes_gpua as bg
        >>> data = bg.datasets.pc()
        >>> data.n_tasks, data.n_rows, data.n_choices
        (3, 9, 1088)
    """

    frame: pd.DataFrame
    roles: ColumnRoles
    starts: Ints
    counts: Floats | None = None
    answer_of_task: Ints | None = None
    is_reversed: Bools | None = field(default=None, kw_only=True)
    source: SourceRows | None = field(default=None, kw_only=True)
    interpolated: str | None = field(default=None, kw_only=True)

    @classmethod
    def from_long(
        cls,
        frame: TableLike,
        *,
        task: str,
        option: str | None = None,
        choice: str | None = None,
        count: str | None = None,
        person: str | None = None,
        available: str | None = None,
        outside: Any = None,
        group: str | None = None,
        weight: str | None = None,
        phantom: str | None = None,
    ) -> Self:
        """Read a long table, which has one row per option of each task.

        Args:
            frame: A pandas, Polars or Arrow table, or a dict of columns. Rows may be in any order.
            task: The column that identifies the choice situation. It may restart for each person.
            option: The column of option (alternative) labels, unique within a task. By default,
                each task's rows are numbered from 1, in a new column "option".
            choice: The column that flags the chosen row (1/0, True/False, yes/no) or holds the
                chosen option's label.
            count: The column with the number of choosers of each row. Without `count` and
                `choice`, the tasks are scenarios to predict.
            person: The column that identifies the decision maker, for panel data.
            available: The column that flags the available options. Other rows are dropped.
            outside: The label of the outside ("none of these") option. It is added to each task
                that has no row for it, and is chosen there if no other option is. It may also be
                the name of a column that flags the outside option's rows.
            group: The column with the task's product category.
            weight: The column with the task's survey weight, which is rescaled to mean 1.
            phantom: The column that flags options that were shown but could not be chosen.

        Returns:
            The validated data, with tasks in order of first appearance.

        Raises:
            ChoiceDataError: If a column is missing or invalid, an option repeats within a task,
                or a task has no valid choice. The message lists the affected tasks.

        Example:
            >>> import bayes_gpua as bg
            >>> table = {
            ...     "visit": [1, 1, 2, 2],
            ...     "plan": ["basic", "pro", "basic", "pro"],
            ...     "price": [5, 9, 6, 8],
            ...     "bought": [1, 0, 0, 1],
            ... }
            >>> bg.ChoiceData.from_long(table, task="visit", option="plan", choice="bought")
            ChoiceData: 2 choices, 2 tasks of 2 options
              options: 'basic', 'pro'
              columns: 'price'
        """
        frame = tables.convert_to_frame(frame)
        name = tables.make_unique_name("option", frame) if option is None else option
        others = choice, count, person, group, weight, available, phantom, outside
        roles = ColumnRoles(task, name, *others, numbers_options=option is None)
        return _read_long_table(number_options(frame, roles), roles)

    @classmethod
    def from_wide(
        cls,
        frame: TableLike,
        *,
        options: OptionLabels,
        choice: str | None = None,
        attributes: Mapping[str, OptionColumns] | None = None,
        fill: Any = None,
        task: str | None = None,
        option: str | None = None,
        count: str | OptionColumns | None = None,
        person: str | None = None,
        available: str | OptionColumns | None = None,
        outside: Any = None,
        group: str | None = None,
        weight: str | None = None,
        phantom: str | OptionColumns | None = None,
    ) -> Self:
        """Read a wide table: one row per task, with columns like `cost.car`, `CAR_CO` or `pf1`.

        A column whose name contains no option label is repeated for every option.

        Args:
            frame: A pandas, Polars or Arrow table, or a dict of columns.
            options: The option labels in order, or a mapping from choice code to label.
            choice: The column with the chosen option's label, code, or 0- or 1-based position.
            attributes: Each option's column, for attributes that cannot be inferred from the
                column names, as in `{"cost": {"car": "fuel", "bus": "fare"}}`.
            fill: The value of an attribute for options that have no column for it, or a mapping
                from attribute to value. The default is a missing value, which formulas reject.
            task: The column that identifies the task. The default is the table's index.
            option: The name of the new column of option labels. The default is "option".
            count: The numbers of choosers, specified like `available`. With `choice`, it may be
                one column with the number of people whom each task represents.
            person: The column that identifies the decision maker, for panel data.
            available: The availability flags: an attribute name ("AV" for `CAR_AV`), or each
                option's column as a list or mapping.
            outside: The label of the outside ("none of these") option.
            group: The column with the task's product category.
            weight: The column with the task's survey weight, which is rescaled to mean 1.
            phantom: The flags of options shown but not selectable, specified like `available`.

        Returns:
            The validated data, in long format.

        Raises:
            ChoiceDataError: If the columns cannot be assigned to options, the choice coding is
                unknown or ambiguous, or a check of `from_long` fails.

        Example:
            >>> import bayes_gpua as bg
            >>> trips = {"cost.bus": [2, 3], "cost.car": [6, 5], "mode": ["car", "bus"]}
            >>> data = bg.ChoiceData.from_wide(trips, options=["bus", "car"], choice="mode")
            >>> data.frame["cost"].tolist()
            [2, 6, 3, 5]
        """
        roles: dict[str, Any] = {"task": task, "person": person, "group": group, "weight": weight}
        roles |= {"choice": choice, "count": count, "available": available, "phantom": phantom}
        roles |= {"option": option, "outside": outside}
        frame, long_roles = stack_wide_table(frame, options, attributes, fill, **roles)
        return cls(*long_format.parse_long_table(frame, long_roles))

    @classmethod
    def from_design(
        cls,
        design: TableLike,
        responses: TableLike | None = None,
        *,
        levels: conjoint.AttributeLevels | None = None,
        numeric: Collection[str] = (),
        outside: Any = None,
        holdouts: conjoint_columns.HoldoutMode = "include",
        skipped: Collection[Any] = (),
        weight: str | None = None,
        keys: Sequence[str | None] | None = None,
        person: str | None = None,
        version: str | None = None,
        choices: conjoint_columns.ResponseColumns | None = None,
        fixed: conjoint_columns.ResponseColumns | None = None,
        dual_response: Mapping[str, str] | None = None,
    ) -> Self:
        """Read a choice-based conjoint (CBC) survey from its design and its responses.

        For Sawtooth and Qualtrics exports, the arguments from `keys` on are inferred.

        Args:
            design: A table or a path. It has one row per concept, with its version, task, concept
                number and level codes. Without `responses`, it is the whole survey: Sawtooth's
                single-CSV or .cho layout, or a Qualtrics export with embedded attributes.
            responses: A table or a path. It has one row per respondent, with the version and each
                task's chosen concept.
            levels: The labels or values of each attribute's levels: a list that starts at code 1,
                or a mapping from code. An omitted attribute is categorical.
            numeric: The attributes that `design` holds as quantities instead of level codes.
            outside: A label for the outside option, whose code is the number of concepts plus 1.
                If the survey is found to have one, the default is "none".
            holdouts: "include" or "exclude" the fixed tasks (version 0), or keep "only" those.
            skipped: Codes that mean no response. Such tasks, and blank ones, are dropped with a
                `DataWarning`.
            weight: The column of `responses` with survey weights.
            keys: The version, task and concept columns of `design`. The first may be `None`.
                In the single-CSV layout, the first is the person.
            person: The column of `responses` with respondent IDs.
            version: The column of `responses` with each respondent's design version.
            choices: The response columns of the random tasks, in task order or keyed by task.
            fixed: The response columns of the fixed tasks, in the same form.
            dual_response: For each response column, the column that says whether the respondent
                would buy the chosen concept: 1 or 2, or yes or no.

        Returns:
            The validated data. The column `holdout` flags the fixed tasks.

        Raises:
            ChoiceDataError: If a column cannot be identified, a version or level code is
                undefined, or a response is not one of its task's concepts.
        """
        columns: dict[str, Any] = {"keys": keys, "person": person, "version": version}
        columns |= {"choices": choices, "fixed": fixed, "dual_response": dual_response}
        survey = conjoint_layouts.load_survey(design, responses, holdouts=holdouts, **columns)
        frame, roles, answer_of_task = conjoint.parse_conjoint_survey(
            survey, levels or {}, numeric, outside, skipped, weight
        )
        return cls(*long_format.parse_long_table(frame, roles), answer_of_task)

    def like(self, table: TableLike, *, choices: bool = True) -> ChoiceData:
        """Parse scenarios or new choices with this data's column roles.

        Args:
            table: A long table or a `ChoiceData`. Any role column may be absent. Without the task
                column the table is one task; without the option column its index gives the labels.
            choices: Whether to read a plain table's choice or count column. Prediction ignores it.

        Returns:
            The new data, with this data's column spelling and outside option.

        Raises:
            ChoiceDataError: If the table fails a check of `from_long`.
        """
        if not isinstance(table, ChoiceData):
            wide_format.reject_wide_table(table := tables.convert_to_frame(table), self)
            frame, roles = adapt_scenario_table(table, self.frame.columns, self.roles, choices)
            return _read_long_table(frame, roles, is_scenario=not choices)
        table = match_attribute_names(self.frame.columns, table)
        if table.roles.outside is not None or (outside := self.roles.outside) is None:
            return table
        if table.counts is not None and tables.find_label_indices([outside], table.options)[0] < 0:
            return table  # Forced choices.
        return _read_long_table(table.frame, replace(table.roles, outside=outside))

    @property
    def n_tasks(self) -> int:
        """The number of tasks. With counts, a task represents many choices."""
        return len(self.starts) - 1

    @property
    def n_rows(self) -> int:
        """The number of shown options, summed over tasks."""
        return len(self.frame)

    @cached_property
    def n_choices(self) -> int:
        """The number of observed choices, which is 0 for scenarios."""
        return 0 if self.counts is None else int(self.counts.sum())

    @cached_property
    def sizes(self) -> Ints:
        """The size of each task's choice set, of shape (task,)."""
        return np.diff(self.starts)

    @cached_property
    def choosers(self) -> Floats:
        """The number of choices in each task, of shape (task,). A scenario counts as 1."""
        if self.counts is None:
            return np.ones(self.n_tasks)
        return np.add.reduceat(self.counts, self.starts[:-1])

    @property
    def chosen_indices(self) -> Ints:
        """For each choice, the chosen option's index within its task, of shape (choice,)."""
        counts = 0 if self.counts is None else self.counts.astype(np.int64)
        return np.repeat(np.arange(self.n_rows) - self.starts[self.task_of_row], counts)

    @cached_property
    def task_of_row(self) -> Ints:
        """Each row's task index."""
        return np.repeat(np.arange(self.n_tasks), self.sizes)

    @cached_property
    def tasks(self) -> pd.Index:
        """Each task's label. Labels repeat if the numbering restarts for each person."""
        return pd.Index(self._get_task_values(self.roles.task))

    @property
    def options(self) -> pd.Index:
        """The unique option labels, sorted or in category order, with the outside option last."""
        return self._option_factor[1]

    @property
    def option_of_row(self) -> Ints:
        """Each row's index in `options`."""
        return self._option_factor[0]

    @property
    def persons(self) -> pd.Index | None:
        """The sorted unique person labels, or `None` without a person column."""
        return self._person_factor[1]

    @property
    def person_of_task(self) -> Ints | None:
        """Each task's index in `persons`."""
        return self._person_factor[0]

    @property
    def groups(self) -> pd.Index | None:
        """The sorted unique product groups, or `None` without a group column."""
        return self._group_factor[1]

    @property
    def group_of_task(self) -> Ints | None:
        """Each task's index in `groups`."""
        return self._group_factor[0]

    @cached_property
    def is_outside(self) -> Bools:
        """The mask of the outside option's rows."""
        has_outside = self.roles.outside is not None and self.options[-1] == self.roles.outside
        return self.option_of_row == (len(self.options) - 1 if has_outside else -1)

    @cached_property
    def is_phantom(self) -> Bools:
        """The mask of the rows that were shown but could not be chosen."""
        if self.roles.phantom is None:
            return np.zeros(self.n_rows, dtype=bool)
        return self.frame[self.roles.phantom].to_numpy(dtype=bool)

    @cached_property
    def weights(self) -> Floats:
        """Each task's survey weight, scaled so that the mean over choices is 1."""
        if self.roles.weight is None:
            return np.ones(self.n_tasks)
        weights = tables.parse_numbers(self._get_task_values(self.roles.weight))
        return weights / np.average(weights, weights=self.choosers if self.n_choices else None)

    @cached_property
    def is_panel(self) -> bool:
        """Whether any person has more than one observation."""
        if self.person_of_task is None:
            return False
        tasks = self._select_first_stages(np.arange(self.n_tasks))
        return bool(np.bincount(self.person_of_task[tasks], self.choosers[tasks]).max() > 1)

    @property
    def is_linked(self) -> bool:
        """Whether several choices share a chooser: in a panel, or as stages of one observation."""
        return self.is_panel or self.answer_of_task is not None

    def subset(self, tasks: ArrayLike) -> Self:
        """Select tasks.

        Args:
            tasks: Task indices, or a boolean mask of shape (task,).

        Returns:
            The selected tasks, in the given order.

        Raises:
            ChoiceDataError: If no task is selected.
        """
        indices = np.arange(self.n_tasks)[np.asarray(tasks)] if np.size(tasks) else np.array([])
        if len(indices) == 0:
            raise ChoiceDataError("The subset has no tasks. Select at least one.")
        rows = concatenate_ranges(self.starts[indices], self.sizes[indices])
        return replace(
            source_rows.take_frame_rows(self, rows),
            starts=compute_offsets(self.sizes[indices]),
            counts=None if self.counts is None else self.counts[rows],
            answer_of_task=None if self.answer_of_task is None else self.answer_of_task[indices],
            is_reversed=None if self.is_reversed is None else self.is_reversed[indices],
        )

    def with_counts(self, counts: ArrayLike | None) -> Self:
        """Replace the observed choices.

        Args:
            counts: The number of choosers on each row, or `None` to make the tasks scenarios.

        Returns:
            The same tasks with the new counts.

        Raises:
            ChoiceDataError: If `counts` has the wrong shape, a value is not a non-negative
                integer, or a phantom is chosen.
        """
        new = None if counts is None else np.array(counts, dtype=float)
        if new is not None:
            is_valid = new.shape == (self.n_rows,) and tables.is_count(new).all()
            if not is_valid or new[self.is_phantom].any():
                raise ChoiceDataError(
                    f"counts must be {self.n_rows:,} non-negative whole numbers, 0 for phantoms."
                )
        frame, roles = long_format.write_response_columns(self.frame, self.roles, self.starts, new)
        return replace(self, frame=frame, roles=roles, counts=new)

    def keep(self, columns: Iterable[str]) -> Self:
        """Select columns.

        Args:
            columns: The columns to keep in addition to the role columns.

        Returns:
            The same tasks without the other columns.

        Raises:
            ChoiceDataError: If a column does not exist.
        """
        selected = {*columns, *self.roles.columns}
        frame = tables.require_columns(self.frame, selected)
        return replace(self, frame=frame[[name for name in frame.columns if name in selected]])

    def to_frame(self) -> pd.DataFrame:
        """Export the data as a long table.

        Returns:
            One row per option, with the current choices or counts. The outside option's
            attributes are missing values.
        """
        frame, roles, starts = self.frame, self.roles, self.starts
        frame, roles = long_format.write_response_columns(frame, roles, starts, self.counts)
        if roles.outside is None:
            return frame
        return long_format.write_outside_rows(frame, roles, starts, self.is_outside)

    def labels(self) -> pd.DataFrame:
        """Get the labels that identify each row.

        Returns:
            The columns `task` and `option`, preceded by `person` if task labels repeat.
        """
        needs_person = self.roles.person is not None and not self.tasks.is_unique
        roles = ("person", "task", "option") if needs_person else ("task", "option")
        columns = {role: self.frame[self.roles.column_by_role[role]] for role in roles}
        return pd.DataFrame(columns, copy=False)

    def describe_rows(self, rows: ArrayLike) -> str:
        """Describe the tasks that contain some rows, for an error message.

        Args:
            rows: Row indices, or a boolean mask of shape (row,).

        Returns:
            Text such as "3 tasks (task = 17, 204, 988)".
        """
        tasks = self._select_first_stages(np.unique(self.task_of_row[np.asarray(rows)]))
        return describe_tasks(self.frame, self.roles, self.starts[tasks])

    def fingerprint(self) -> str:
        """Hash the persons, tasks, options and choices.

        Returns:
            A SHA-256 hex digest that is independent of the row order and the attributes.
        """
        columns = {"phantom": self.is_phantom, "count": self.counts}
        for role in ("person", "task", "option"):
            if role in self.roles.column_by_role:
                codes, labels = factorize_column(self.frame[self.roles.column_by_role[role]])
                columns[role] = tables.hash_labels(labels)[codes]
        row_hashes = pd.util.hash_pandas_object(pd.DataFrame(columns), index=False)
        return hashlib.sha256(np.sort(row_hashes.to_numpy()).tobytes()).hexdigest()

    def to_dataset(self) -> xr.Dataset:
        """Serialize the data.

        Returns:
            An xarray Dataset that can be written to NetCDF.

        Raises:
            ChoiceDataError: If a label has a type that only pickle could store.
        """
        dataset = serialization.serialize_frame(self.frame)
        for name in _STORED_ARRAYS:
            if (values := vars(self)[name]) is not None:
                dataset[name] = (f"{name}_index", values)
        # Any other index may hold personal data that the model does not read.
        if self.source is not None and self.source.index.dtype.kind == "i":
            dataset["source_labels"] = ("source_row", self.source.index.to_numpy(np.int64))
            dataset["source_positions"] = ("row", self.source.positions)
        roles = {role: serialization.serialize_label(x) for role, x in vars(self.roles).items()}
        return dataset.assign_attrs(roles=json.dumps(roles))

    @classmethod
    def from_dataset(cls, dataset: xr.Dataset) -> Self:
        """Deserialize the data.

        Args:
            dataset: The result of `to_dataset`.

        Returns:
            The data, with its original column names and types.
        """
        stored = json.loads(dataset.attrs["roles"])
        roles = {role: serialization.deserialize_label(name) for role, name in stored.items()}
        arrays: Any = {x: dataset[x].to_numpy() for x in _STORED_ARRAYS if x in dataset}
        frame, source = serialization.deserialize_frame(dataset), None
        if "source_labels" in dataset:
            index = pd.Index(dataset["source_labels"].to_numpy())
            source = SourceRows(index, dataset["source_positions"].to_numpy())
            frame = frame.set_axis(source_rows.take_index_labels(index, source.positions))
        return cls(frame, ColumnRoles(**roles), **arrays, source=source)

    def __repr__(self) -> str:
        roles = self.roles
        details = {
            "options": format_values(self.options, 10),
            '"none" option': roles.outside is not None and repr(roles.outside),
            "persons": self.persons is not None and f"{len(self.persons):,}",
            "groups": self.groups is not None and format_values(self.groups),
            "weights": roles.weight is not None and repr(roles.weight),
            "phantoms": self.is_phantom.any() and f"{self.is_phantom.sum():,} rows",
            "columns": format_values(self.frame.columns.difference(roles.columns, sort=False), 20),
        }
        choices = "scenarios" if self.counts is None else format_count(self.n_choices, "choice")
        tasks = f"{format_count(self.n_tasks, 'task')} of {tables.format_range(self.sizes)} options"
        lines = [f"  {name}: {value}" for name, value in details.items() if value]
        return "\n".join([f"ChoiceData: {choices}, {tasks}", *lines])

    def _repr_html_(self) -> str:
        head = self.subset(np.arange(min(self.n_tasks, 3))).to_frame()
        table = head.to_html(index=False, max_rows=12, max_cols=20, na_rep="")
        return wrap_notebook_html(f"<pre>{escape(repr(self))}</pre>{table}")

    def _select_first_stages(self, tasks: Ints) -> Ints:
        """Keep the first of the given tasks for each observation."""
        if self.answer_of_task is None:
            return tasks
        return np.sort(tasks[np.unique(self.answer_of_task[tasks], return_index=True)[1]])

    def _get_task_values(self, name: str) -> pd.Series:
        return self.frame[name].take(self.starts[:-1])

    def _factorize_tasks(self, name: str | None) -> tuple[Ints, pd.Index] | tuple[None, None]:
        return (None, None) if name is None else factorize_column(self._get_task_values(name), True)

    @cached_property
    def _person_factor(self) -> tuple[Ints, pd.Index] | tuple[None, None]:
        return self._factorize_tasks(self.roles.person)

    @cached_property
    def _group_factor(self) -> tuple[Ints, pd.Index] | tuple[None, None]:
        return self._factorize_tasks(self.roles.group)

    @cached_property
    def _option_factor(self) -> tuple[Ints, pd.Index]:
        codes, labels = factorize_column(self.frame[self.roles.option], sort=True)
        if self.roles.outside is None:
            return codes, labels
        order = np.argsort([label == self.roles.outside for label in labels], kind="stable")
        return np.argsort(order)[codes], labels[order]


def _read_long_table(frame: pd.DataFrame, roles: ColumnRoles, is_scenario: bool = False) -> Any:
    data = ChoiceData(*long_format.parse_long_table(frame, roles, index_by_position=True))
    return source_rows.attach_source(data, frame, is_scenario=is_scenario)
