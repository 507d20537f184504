"""The individuals whom a simulation averages over: the meaning of `people=`."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from bayes_gpua.arrays import Bools, Floats, Ints
from bayes_gpua.errors import ModelError
from bayes_gpua.formula.row_filter import evaluate_filter
from bayes_gpua.io import tables
from bayes_gpua.postestimation.simulator.training_summary import TrainingSummary, is_constant
from bayes_gpua.results.fit import Fit, require_fit

_SEGMENT_KEY = "segment"


@dataclass(frozen=True, eq=False)
class Population:
    """Weighted profiles of person traits.

    Attributes:
        profiles: The distinct profiles.
        weights: The weight of each profile.
        has_own_tastes: Whether the profiles are training persons, with their ids and tastes.
        class_index: The latent class of all the individuals, or None.
        notes: A description of the population, unless it is the default.
    """

    profiles: pd.DataFrame
    weights: Floats
    has_own_tastes: bool = False
    class_index: int | None = None
    notes: tuple[str, ...] = ()

    @classmethod
    def from_people(cls, fit: Fit, people: Any, given: pd.Index) -> Population:
        """Read `people=`. New individuals may omit the traits in `given`, the options' columns."""
        training = TrainingSummary.from_fit(fit)
        data, missing = training.data, [name for name in training.traits if name not in given]
        if people is None:
            return cls(*_merge_profiles(_get_task_rows(training, missing), _weight_tasks(training)))
        if isinstance(people, pd.Series) and people.index.isin(training.traits).any():
            people = dict(people)
        if _describes_new_individuals(fit, people, missing):
            return cls(*_merge_profiles(*_read_new_individuals(training, people, missing)))

        columns: list[Any] = training.traits
        weights, class_index = _weight_tasks(training), None
        if isinstance(people, Mapping) and (class_index := _find_class(fit, people)) is not None:
            people = {name: x for name, x in people.items() if name != _SEGMENT_KEY}
            if data.person_of_task is not None:
                weights = weights * compute_memberships(fit)[data.person_of_task, class_index]
        weights = weights * _select_tasks(fit, people)
        if not len(tasks := np.flatnonzero(weights)):
            raise ModelError(f"people= selects no training person: {people!r:.200}. Widen it.")
        has_tastes = _has_own_tastes(training) and class_index is None
        if class_index is not None:
            note = f"For members of segment {class_index + 1}."
        elif data.person_of_task is None:
            note = f"For the choosers of {tables.format_count(len(tasks), 'training task')}."
        else:
            columns = [*columns, data.roles.person] if has_tastes else columns
            persons = tables.format_count(len(np.unique(data.person_of_task[tasks])), "person")
            tastes = "their own" if has_tastes else "the population's"
            note = f"For {persons} in the training data, with {tastes} tastes."
        frame = _get_task_rows(training, columns).take(tasks)
        return cls(*_merge_profiles(frame, weights[tasks]), has_tastes, class_index, (note,))

    @classmethod
    def from_all_persons(cls, fit: Fit) -> Population:
        """Build one equally weighted profile for each of the training persons, in their order."""
        training = TrainingSummary.from_fit(fit)
        assert training.data.person_of_task is not None
        tasks = np.unique(training.data.person_of_task, return_index=True)[1]
        frame = _get_task_rows(training, [*training.traits, training.data.roles.person])
        return cls(frame.take(tasks), np.ones(len(tasks)), _has_own_tastes(training))


def assign_segments(fit: Fit) -> pd.DataFrame:
    """Assign each person to their most probable latent class (segment).

    Args:
        fit: A fit with `tastes=LatentClasses(...)`, to data that were read with `person=`.

    Returns:
        One row per person: `person`, `segment`, which counts from 1 as the summary does, and the
        membership probabilities `probability[1]`, `probability[2]`, ...

    Raises:
        ModelError: If the model has no latent classes, or the data have no person column.
    """
    require_fit(fit)
    if not has_memberships(fit):
        raise ModelError(
            "Segments need tastes=LatentClasses(n) or RandomTastes(classes=n), and data read with "
            "person=. Refit with both."
        )
    memberships = compute_memberships(fit)
    columns = {f"probability[{index}]": x for index, x in enumerate(memberships.T, start=1)}
    return pd.DataFrame(
        {"person": fit.data.persons, _SEGMENT_KEY: memberships.argmax(axis=1) + 1, **columns}
    )


def has_memberships(fit: Fit) -> bool:
    return "membership" in fit.found.posterior


def compute_memberships(fit: Fit) -> Floats:
    """Compute the posterior class probabilities, of shape (person, class)."""
    return (fit.found.optimum or fit.found.posterior)["membership"].mean(axis=(0, 1))


def _has_own_tastes(training: TrainingSummary) -> bool:
    return training.model.tastes is not None and training.state.is_panel


def _find_class(fit: Fit, people: Mapping[str, Any]) -> int | None:
    """Return the index of the class in `{"segment": 2}`, if the fit has classes."""
    if _SEGMENT_KEY not in people or "class_share" not in fit.found.posterior:
        return None
    if _SEGMENT_KEY in _find_person_columns(fit):
        raise ModelError(
            "In people=, 'segment' could be a latent class or the data's column. Pass the ids "
            'from assign_segments(fit), or filter the column with text such as "segment == 1".'
        )
    numbers = range(1, fit.found.posterior["class_share"].shape[-1] + 1)
    if not np.isscalar(number := people[_SEGMENT_KEY]) or number not in numbers:
        raise ModelError(f"people= needs one segment from 1 to {numbers[-1]}, not {number!r}.")
    return numbers.index(people[_SEGMENT_KEY])


def _find_person_columns(fit: Fit) -> list[str]:
    """Find the training columns, whether the model reads them or not, that describe a person."""
    data = fit.read(None, choices=False)
    rows, clusters = ~data.is_outside, data.task_of_row
    clusters = clusters if data.person_of_task is None else data.person_of_task[clusters]
    return [name for name, x in data.frame.items() if is_constant(x[rows], clusters[rows])]


def _describes_new_individuals(fit: Fit, people: Any, required: list[str]) -> bool:
    """Distinguish a record or table of traits from ids and filters."""
    training = TrainingSummary.from_fit(fit)
    roles, traits = training.data.roles, training.traits
    if isinstance(people, Mapping):
        is_class = _find_class(fit, people) is not None
        if is_class or not traits or any(map(callable, people.values())):
            return False
        keys, columns = set(people), {*_find_person_columns(fit)} - {roles.weight}
        is_partial = keys <= columns and not keys.issuperset(required)
        return not is_partial and keys.isdisjoint(columns.difference(traits))
    if isinstance(people, pd.DataFrame) and people.columns.intersection(traits).empty:
        return people.columns.intersection([roles.person, "person"]).empty
    if isinstance(people, list):
        return any(isinstance(x, Mapping) for x in people)
    return hasattr(people, "columns")


def _select_tasks(fit: Fit, people: Any) -> Bools:
    """Mark the training tasks of the persons whom ids or a filter select."""
    data = fit.read(None, choices=False)
    persons = pd.Index([]) if data.persons is None else data.persons
    is_condition = isinstance(people, str) and tables.find_label_indices([people], persons)[0] < 0
    if is_condition or isinstance(people, Mapping):
        rows = find_first_inside_rows(data.starts, data.is_outside)
        frame = data.frame[_find_person_columns(fit)].take(rows)
        return evaluate_filter(people, frame) if is_condition else _match_columns(frame, people)
    if data.person_of_task is None:
        raise ModelError("people= lists ids, and the data have none. Read them with person=.")
    if isinstance(people, pd.DataFrame):
        people = people[data.roles.person if data.roles.person in people else "person"]
    ids = list(people) if pd.api.types.is_list_like(people) else [people]
    if any(isinstance(x, bool | np.bool_) for x in ids):
        raise ModelError("people= takes ids, not a mask. Pass fit.data.persons[mask].")
    indices = tables.require_label_indices(ids, persons, "The training data have no person")
    return np.isin(data.person_of_task, indices)


def _match_columns(frame: pd.DataFrame, conditions: Mapping[str, Any]) -> Bools:
    """Mark the rows where each column has the value, one of the values, or satisfies a function."""
    is_selected = np.ones(len(frame), dtype=bool)
    for name, condition in conditions.items():
        prefix = "people= needs a column that describes the person, and the fit has no"
        column = frame.iloc[:, tables.require_label_indices([name], frame.columns, prefix)[0]]
        if callable(condition):
            is_selected &= np.asarray(condition(column), dtype=bool)
            continue
        codes, levels = tables.factorize_column(column)
        values = list(condition) if pd.api.types.is_list_like(condition) else [condition]
        prefix = f"No training person has the {name}"
        is_selected &= np.isin(codes, tables.require_label_indices(values, levels, prefix))
    return is_selected


def _read_new_individuals(
    training: TrainingSummary, people: Any, required: list[str]
) -> tuple[pd.DataFrame, Floats]:
    if not training.traits:
        raise ModelError(
            "A table in people= has no effect, because the model reads no trait of a person. "
            "Pass ids or a filter, or refit with a term such as income:price."
        )
    if isinstance(people, Mapping) and all(map(np.isscalar, people.values())):
        people = [dict(people)]
    frame = tables.match_column_names(tables.convert_to_frame(people), training.data.frame.columns)
    frame = tables.require_columns(frame, required)
    weights, column = np.ones(len(frame)), training.data.roles.weight or "weight"
    if column in frame.columns and column not in training.variables:
        weights = tables.parse_numbers(frame[column])
        if not (np.isfinite(weights) & (weights > 0)).all():
            raise ModelError(f"people= needs a positive number in every row of {column!r}.")
    return frame[[name for name in training.traits if name in frame.columns]], weights


def find_first_inside_rows(starts: Ints, is_outside: Bools) -> Ints:
    """Find each task's first row that is not the outside option's."""
    return starts[:-1] + (is_outside[starts[:-1]] & (np.diff(starts) > 1))


def _get_task_rows(training: TrainingSummary, columns: list[Any]) -> pd.DataFrame:
    rows = find_first_inside_rows(training.data.starts, training.data.is_outside)
    return training.data.frame[list(dict.fromkeys(columns))].take(rows)


def _weight_tasks(training: TrainingSummary) -> Floats:
    """Weight the tasks so that each person counts once, whatever their number of choices."""
    data = training.data
    weights = data.weights * data.choosers
    if data.person_of_task is None:
        return weights
    choice_counts = np.bincount(data.person_of_task, data.choosers)
    return weights / np.maximum(choice_counts, 1)[data.person_of_task]


def _merge_profiles(frame: pd.DataFrame, weights: Floats) -> tuple[pd.DataFrame, Floats]:
    """Return the distinct rows, sorted by the last column first, and their total weights."""
    if frame.columns.empty:
        return pd.DataFrame(index=[0]), np.ones(1)
    profiles = frame.groupby(list(frame.columns[::-1]), dropna=False).ngroup().to_numpy()
    return frame.take(np.unique(profiles, return_index=True)[1]), np.bincount(profiles, weights)
