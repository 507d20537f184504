"""`LotteryData`: choices between lotteries. A *branch* is one outcome with its probability."""

import json
from collections.abc import Iterable, Sequence
from dataclasses import astuple, dataclass, field, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, Self

import numpy as np
import pandas as pd

from bayes_gpua.arrays import Bools, Floats
from bayes_gpua.data.choice.choice_data import ChoiceData
from bayes_gpua.data.choice.task_index import TaskIndex
from bayes_gpua.data.column_roles import ColumnRoles
from bayes_gpua.data.scenarios import adapt_scenario_table
from bayes_gpua.errors import ChoiceDataError
from bayes_gpua.io import tables
from bayes_gpua.io.serialization import deserialize_label, serialize_label
from bayes_gpua.io.stored_types import register_stored_type
from bayes_gpua.messages import Argument, Message

if TYPE_CHECKING:
    import xarray as xr

MAX_OUTCOMES = 1_000
MAX_CELLS = 50_000_000  # The option count times the largest branch count.
# Allows only rounding error: a missing 1% of probability may be what an experiment studies.
_PROBABILITY_TOLERANCE = 1e-6


@dataclass(frozen=True)
class BranchColumns:
    """The lottery columns of a table with one row per option. The field order is stored in files.

    Attributes:
        outcomes: The outcome column of each branch.
        probabilities: The probability column of each branch; `None` is the residual probability.
        reference: The column of reference points.
        otherwise: The outcome of an extra branch that has the residual probability.
        stacked: The user's outcome and probability columns, if their table has a row per outcome.
    """

    outcomes: tuple[str, ...]
    probabilities: tuple[str | None, ...]
    reference: str | None = None
    otherwise: float | None = None
    stacked: tuple[str, str] | None = None

    def __post_init__(self) -> None:
        residual_count = self.probabilities.count(None) + (self.otherwise is not None)
        if not self.outcomes or len(self.outcomes) != len(self.probabilities) or residual_count > 1:
            raise ChoiceDataError(
                "outcome= and probability= must list as many columns as each other. Only one "
                "outcome can take the residual probability: by a None, or by otherwise=."
            )
        if self.otherwise is not None and not np.isfinite(self.otherwise):
            raise ChoiceDataError(f"otherwise= must be an amount such as 0, not {self.otherwise}.")

    @classmethod
    def from_arguments(cls, outcome: Any, probability: Any, reference: Any, otherwise: Any) -> Self:
        outcomes, probabilities = (
            tuple(x) if pd.api.types.is_list_like(x) else (x,) for x in (outcome, probability)
        )
        if otherwise is not None:
            otherwise = float(tables.parse_numbers(pd.Series([otherwise]))[0])
        return cls(outcomes, probabilities, reference, otherwise)

    @property
    def columns(self) -> list[str]:
        return [x for x in (*self.outcomes, *self.probabilities, self.reference) if x is not None]

    def format_column(self, name: str | None) -> str:
        """Return "Column 'x'", with the name that the column has in the user's table."""
        if self.stacked and name in (*self.outcomes, *self.probabilities):
            name = self.stacked[name in self.probabilities]
        return f"Column {name!r}"


@register_stored_type("LotteryData")
@dataclass(frozen=True, eq=False, repr=False)
class LotteryData(ChoiceData):
    """`ChoiceData` whose options are lotteries. Construct one with a `from_` method.

    Attributes:
        frame: One row per offered lottery, grouped by task.
        roles: The columns that identify the task, the option, the person and so on.
        starts: Row offsets: task t has rows `starts[t]` to `starts[t + 1]`, exclusive.
        counts: How many chose each row, or `None` for scenarios without responses.
        answer_of_task: As in `ChoiceData`; `None` unless tasks are stages of rankings.
        is_reversed: As in `ChoiceData`; always `None` for lotteries.
        source: As in `ChoiceData`.
        interpolated: As in `ChoiceData`.
        branches: The columns of `frame` that hold outcomes, probabilities and reference points.

    Example:
        >>> import bayes_gpua as bg
        >>> table = {"task": [1, 1], "option": ["sure", "bet"], "x": [40, 100], "p": [1, 0.5]}
        >>> data = bg.LotteryData.from_long(
        ...     table, task="task", option="option", outcome="x", probability="p", otherwise=0
        ... )
        >>> (data.outcomes * data.probabilities).sum(axis=0).tolist()
        [40.0, 50.0]
    """

    branches: BranchColumns = field(kw_only=True)

    @classmethod
    def from_long(  # type: ignore[override]
        cls,
        frame: Any,
        *,
        task: str,
        option: str | None = None,
        outcome: str | Sequence[str],
        probability: str | Sequence[str | None],
        reference: str | None = None,
        otherwise: float | None = None,
        **roles: Any,
    ) -> Self:
        """Read a table with one row per outcome, or one row per option.

        Args:
            frame: A pandas, Polars or Arrow table.
            task: The column that identifies the choice task.
            option: The column of option labels. It is required if each outcome has a row.
            outcome: The column of amounts, if each outcome has a row. A list of columns, if each
                option has a row; a lottery with fewer outcomes leaves the extra columns blank.
            probability: The corresponding column or columns of probabilities. A `None` in a list
                gives that outcome the residual probability.
            reference: The column of each task's reference point, above which an outcome is a gain.
                By default the reference point is 0.
            otherwise: An additional outcome that has each lottery's residual probability.
            **roles: `choice`, `person` and the other arguments of `ChoiceData.from_long`.

        Returns:
            The validated lotteries.

        Raises:
            ChoiceDataError: If the choice data are invalid, an amount is blank or not numeric, or
                a lottery's probabilities do not sum to 1.
        """
        branches = BranchColumns.from_arguments(outcome, probability, reference, otherwise)
        if isinstance(outcome, str) and isinstance(probability, str):
            if option is None:
                raise ChoiceDataError(t"Pass {Argument('option')}, to group outcomes by lottery.")
            branches = replace(branches, stacked=(outcome, probability))
            frame, branches = _unstack_outcomes(frame, ColumnRoles(task, option, **roles), branches)
        data = ChoiceData.from_long(frame, task=task, option=option, **roles)
        return cls._from_choice_data(data, branches)

    @classmethod
    def from_wide(  # type: ignore[override]
        cls,
        frame: Any,
        *,
        outcome: str | Sequence[str],
        probability: str | Sequence[str | None],
        reference: str | None = None,
        otherwise: float | None = None,
        **layout: Any,
    ) -> Self:
        """Read a table with one row per task, and columns such as `a_x1`, `a_p1` and `b_x1`.

        Args:
            frame: A pandas, Polars or Arrow table.
            outcome: The attributes that hold amounts, as in `["x1", "x2"]`.
            probability: The corresponding attributes of probabilities, as in `from_long`.
            reference: The column of each task's reference point. By default it is 0.
            otherwise: An additional outcome that has each lottery's residual probability.
            **layout: `options`, `choice` and the other arguments of `ChoiceData.from_wide`.

        Returns:
            The validated lotteries.

        Raises:
            ChoiceDataError: As `from_long` does.
        """
        branches = BranchColumns.from_arguments(outcome, probability, reference, otherwise)
        return cls._from_choice_data(ChoiceData.from_wide(frame, **layout), branches)

    @classmethod
    def from_design(  # type: ignore[override]
        cls,
        design: Any,
        responses: Any = None,
        *,
        outcome: str | Sequence[str],
        probability: str | Sequence[str | None],
        reference: str | None = None,
        otherwise: float | None = None,
        **survey: Any,
    ) -> Self:
        """Read a conjoint survey of lotteries from its design and response tables.

        Args:
            design: The design table, as for `ChoiceData.from_design`.
            responses: The response table, with one row per respondent. A one-file survey has none.
            outcome: The attributes that hold amounts.
            probability: The corresponding attributes of probabilities, as in `from_long`.
            reference: The attribute that holds each task's reference point. By default it is 0.
            otherwise: An additional outcome that has each lottery's residual probability.
            **survey: The other arguments of `ChoiceData.from_design`. `levels` or `numeric` must
                cover each of the attributes above.

        Returns:
            The validated lotteries.

        Raises:
            ChoiceDataError: As `from_long` does, or if one of those attributes holds level codes.
        """
        branches = BranchColumns.from_arguments(outcome, probability, reference, otherwise)
        data = ChoiceData.from_design(design, responses, **survey)
        frame = tables.require_columns(data.frame, branches.columns)[branches.columns]
        if len(coded := frame.select_dtypes("category").columns):
            raise ChoiceDataError(
                f"Attribute {coded[0]!r} holds level codes. Give their amounts with levels=, or "
                "name it in numeric=."
            )
        return cls._from_choice_data(data, branches)

    @property
    def outcomes(self) -> Floats:
        """The amounts, of shape (branch, row)."""
        return self._branch_arrays[0]

    @property
    def probabilities(self) -> Floats:
        """The probabilities, of shape (branch, row). An unused branch has 0."""
        return self._branch_arrays[1]

    @cached_property
    def references(self) -> Floats:
        """The reference point of each row's task."""
        if (name := self.branches.reference) is None:
            return np.zeros(self.n_rows)
        values, remedy = self._parse_column(name), "Give each task one reference point."
        lowest, highest = (
            ufunc.reduceat(values, self.starts[:-1])[self.task_of_row]
            for ufunc in (np.fmin, np.fmax)
        )
        self._reject_rows(np.isnan(lowest), f"Column {name!r} is blank", remedy)
        self._reject_rows(lowest != highest, f"Column {name!r} differs between options", remedy)
        return lowest

    def like(self, table: Any, *, choices: bool = True) -> LotteryData:
        """Read new lotteries with the column names of these.

        Args:
            table: A table in the original long layout or in that of `to_frame`, or a data object.
            choices: Whether to read responses too.

        Returns:
            The validated lotteries.

        Raises:
            ChoiceDataError: As `from_long` does.
        """
        branches = table.branches if isinstance(table, LotteryData) else self.branches
        if not isinstance(table, ChoiceData):
            table, stacked = tables.convert_to_frame(table), branches.stacked or ()
            if (tables.find_label_indices(stacked, table.columns) >= 0).any():
                table = tables.match_column_names(table, [*stacked, *self.roles.columns])
                table, roles = adapt_scenario_table(table, self.frame.columns, self.roles, choices)
                table, branches = _unstack_outcomes(table, roles, branches)
        return self._from_choice_data(super().like(table, choices=choices), branches)

    def keep(self, columns: Iterable[str]) -> Self:
        """Select attribute columns.

        Args:
            columns: The columns to keep, in addition to those in `roles` and `branches`.

        Returns:
            A copy without the other columns.
        """
        return super().keep([*columns, *self.branches.columns])

    def to_dataset(self) -> xr.Dataset:
        """Serialize the data.

        Returns:
            A Dataset that can be written to NetCDF and read by `from_dataset`.
        """
        stored = json.dumps(serialize_label(astuple(self.branches)))
        return super().to_dataset().assign_attrs(branches=stored)

    @classmethod
    def from_dataset(cls, dataset: xr.Dataset) -> Self:
        """Deserialize lotteries.

        Args:
            dataset: The result of `to_dataset`.

        Returns:
            The lotteries.
        """
        branches = BranchColumns(*deserialize_label(json.loads(dataset.attrs["branches"])))
        return cls._from_choice_data(ChoiceData.from_dataset(dataset), branches)

    def __repr__(self) -> str:
        max_count = int((self.probabilities > 0).sum(axis=0).max())
        text = super().__repr__().replace("ChoiceData", "LotteryData", 1)
        return f"{text}\n  outcomes: up to {max_count} per option"

    @classmethod
    def _from_choice_data(cls, data: ChoiceData, branches: BranchColumns) -> Self:
        frame = tables.require_columns(data.frame, branches.columns)
        arrays = data.starts, data.counts, data.answer_of_task
        lotteries = cls(frame, data.roles, *arrays, branches=branches, source=data.source)
        _ = lotteries.outcomes, lotteries.references  # Validates the cells eagerly.
        return lotteries

    @cached_property
    def _branch_arrays(self) -> tuple[Floats, Floats]:
        """The validated outcomes and probabilities."""
        branches, reject_rows = self.branches, self._reject_rows
        outcomes = np.array([self._parse_column(name) for name in branches.outcomes])
        probabilities = np.array([self._parse_column(name) for name in branches.probabilities])
        for name, x, p in zip(branches.probabilities, outcomes, probabilities, strict=True):
            if name is not None:
                column = branches.format_column(name)
                is_blank = np.isnan(p) & ~np.isnan(x)
                remedy = "Fill it in; a sure outcome has probability 1."
                reject_rows(is_blank, f"{column} is blank beside an outcome", remedy)
                is_invalid = (p < 0) | (p > 1 + _PROBABILITY_TOLERANCE)
                problem = f"{column} is not between 0 and 1"
                reject_rows(is_invalid, problem, "Divide percentages by 100.")
        probabilities = np.nan_to_num(probabilities)
        residual = 1 - probabilities.sum(axis=0)
        problem, remedy = "An option's probabilities sum to", "Correct them, with all their digits."
        advice = Message(remedy, t"If task numbers restart, pass {Argument('person')}.")
        reject_rows(residual < -_PROBABILITY_TOLERANCE, f"{problem} more than 1", advice)
        residual[residual < _PROBABILITY_TOLERANCE] = 0
        if None in branches.probabilities:
            probabilities[branches.probabilities.index(None)] = residual
        elif branches.otherwise is None:
            advice = Message(remedy, t"If the rest pays nothing, pass {Argument('otherwise', 0)}.")
            reject_rows(residual > 0, f"{problem} less than 1", advice)
        remedy = "Fill it in, or mark those options unavailable."
        for name, x, p in zip(branches.outcomes, outcomes, probabilities, strict=True):
            reject_rows(np.isnan(x) & (p > 0), f"{branches.format_column(name)} is blank", remedy)
        if branches.otherwise is not None:
            reject_rows(np.isnan(outcomes).all(axis=0), "An option has no outcome", remedy)
            outcomes = np.vstack([outcomes, np.full(self.n_rows, branches.otherwise)])
            probabilities = np.vstack([probabilities, residual])
        probabilities[:, self.is_outside] = 0
        totals = np.where(self.is_outside, 1, probabilities.sum(axis=0))
        return np.where(probabilities > 0, outcomes, 0), probabilities / totals

    def _parse_column(self, name: str | None) -> Floats:
        """Return a column's numbers, with NaN for blanks, and reject any other text."""
        if name is None:
            return np.full(self.n_rows, np.nan)
        values = tables.parse_numbers(column := self.frame[name])
        is_invalid = ~np.isfinite(values) & column.notna().to_numpy()
        invalid = tables.format_values(column[is_invalid].unique())
        problem = f"{self.branches.format_column(name)} should hold numbers but has {invalid}"
        remedy = "Correct these values, with no currency signs, % or thousands separators."
        self._reject_rows(is_invalid, problem, remedy)
        return values

    def _reject_rows(self, mask: Bools, problem: str, remedy: str) -> None:
        if (mask := mask & ~self.is_outside).any():
            raise ChoiceDataError(f"{problem} in {self.describe_rows(mask)}.\n", remedy)


def _unstack_outcomes(
    table: Any, roles: ColumnRoles, branches: BranchColumns
) -> tuple[pd.DataFrame, BranchColumns]:
    """Pivot from one row per outcome to one per option, with columns `x_1`, `x_2`, ..."""
    stacked, required = list(branches.stacked or ()), [*roles.columns, branches.reference]
    table = tables.convert_to_frame(table)
    frame = tables.require_columns(table, [*required, *stacked])
    index = TaskIndex.from_frame(frame, roles)
    lottery = pd.factorize(index.task_of_row * len(index.options) + index.option_of_row)[0]
    branch = pd.Series(lottery).groupby(lottery).cumcount().to_numpy()
    first_rows, branch_count = np.flatnonzero(branch == 0), int(branch.max()) + 1
    if branch_count > MAX_OUTCOMES or branch_count * len(first_rows) > MAX_CELLS:
        raise ChoiceDataError(
            f"{len(first_rows):,} options have up to {branch_count:,} outcomes. The limits are "
            f"{MAX_OUTCOMES:,} outcomes, and {MAX_CELLS:,} for the product. Check the task, option "
            "and person columns, or merge outcomes that are nearly equal."
        )
    columns = {}
    for name in frame.columns.drop(stacked):
        # A value may appear on only one of an option's rows.
        codes, source_rows = tables.factorize_column(frame[name])[0], first_rows.copy()
        source_rows[lottery[codes >= 0]] = np.flatnonzero(codes >= 0)
        is_different = (codes >= 0) & (codes != codes[source_rows][lottery])
        index.reject_rows(
            is_different & (name in required),
            f"Column {name!r} differs between the outcomes of one option",
            "Give it one value per option.",
            t"If task numbers restart for each person, pass {Argument('person')}.",
        )
        if not is_different.any():  # Otherwise it describes outcomes, not options, and is dropped.
            columns[name] = frame[name].take(source_rows).reset_index(drop=True)
    rows_by_branch = np.full((branch_count, len(first_rows)), -1)
    rows_by_branch[branch, lottery] = np.arange(len(frame))
    names: list[tuple[str, ...]] = []
    for name in stacked:
        suffixes, values = range(1, branch_count + 1), frame[name].reset_index(drop=True)
        names.append(tuple(tables.make_unique_name(f"{name}_{k}", frame) for k in suffixes))
        for new_name, rows in zip(names[-1], rows_by_branch, strict=True):
            columns[new_name] = values.reindex(rows).reset_index(drop=True)
    lotteries = pd.DataFrame(columns).set_axis(table.index[first_rows])
    return lotteries, replace(branches, outcomes=names[0], probabilities=names[1])
