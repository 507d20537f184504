"""The coefficients of each product group and of each person."""

from typing import Protocol, cast, runtime_checkable

import numpy as np
import pandas as pd

from bayes_gpua.arrays import Floats
from bayes_gpua.data.choice.choice_data import ChoiceData
from bayes_gpua.errors import ModelError
from bayes_gpua.inference.diagnostics import find_unidentified_rows
from bayes_gpua.models.design.utility_terms import get_outside_origins
from bayes_gpua.models.likelihood.pooled_predictor import PooledPredictor
from bayes_gpua.postestimation.answer import build_interval_columns
from bayes_gpua.results.estimate import compute_interval
from bayes_gpua.results.fit import Fit
from bayes_gpua.results.protocols import Draw

_MAX_ELEMENT_COUNT = 25_000_000  # Draws × persons × coefficients held in memory.
_MIN_DRAW_COUNT = 400


class GroupCoefficients:
    """Computes every group's coefficients from a draw. Data without groups form one group.

    Attributes:
        labels: The coefficient labels of each term that the summary lists.
        w_columns: The design matrix column of each coefficient in `w`.
        origins: The group means of those columns that `outside` absorbs.
    """

    def __init__(self, fit: Fit, data: ChoiceData) -> None:
        predictor = cast(PooledPredictor, fit.choice_predictor(data.subset([0])))
        terms, self.state = predictor.terms.by_name, predictor.design.encoder_state
        self.groups = self.state.attributes.groups or (None,)
        self.column_names = list(self.state.attributes.formula.column_names)
        self.labels = {name: term.labels or [] for name, term in terms.items() if term.is_listed}
        # Fourier features have no coefficient per attribute.
        if not set(self.labels.get("w", ())) <= set(self.column_names):
            del self.labels["w"]
        self.w_columns = [self.column_names.index(label) for label in self.labels.get("w", ())]
        self.origins = get_outside_origins(predictor.terms.model, self.state)[:, self.w_columns]
        self._loadings = {
            name: self._build_loadings(name, list(terms[f"{name}_group"].labels or ()))
            for name in self.labels
            if f"{name}_group" in terms
        }

    def compute_values(self, draw: Draw) -> dict[str, Floats]:
        """Return one array of shape (group, label) per term. `w` is per within-group sd."""
        values = {name: np.tile(draw[name], (len(self.groups), 1)) for name in self.labels}
        for name, loadings in self._loadings.items():
            deviations = draw[f"{name}_group"].reshape(len(self.groups), -1)
            values[name] = values[name] + deviations @ loadings.T
        if "w" in values:
            values["w"] = values["w"] * self.state.attributes.column_units[self.w_columns]
        return values

    def _build_loadings(self, name: str, deviation_labels: list[str]) -> Floats:
        """Build the map from one group's deviations to a term. Shape: (label, deviation)."""
        first_group = deviation_labels[: len(deviation_labels) // len(self.groups)]
        labels = [label.removeprefix(f"{self.groups[0]}: ") for label in first_group]
        if name != "w":
            return 1.0 * np.equal.outer(self.labels[name] or [name], labels)
        # Every level has a deviation, whereas w holds contrasts with the reference level.
        units = self.state.attributes.column_units
        columns = [self.column_names.index(label) for label in labels]
        rows = np.cumsum(self.state.is_reported)[self.w_columns] - 1
        return self.state.loadings[rows][:, columns] * units[columns] / units[self.w_columns, None]


def group_summary(fit: Fit, *, level: float = 0.95) -> pd.DataFrame:
    """Summarize the coefficients of each product group.

    Args:
        fit: A fit to data that were read with `group=`.
        level: The probability that each interval covers.

    Returns:
        Columns `estimate, lower, upper`, indexed by `group` and `parameter`. `w` is per unit of
        the group's column, and `outside` goes with it. For `GPUA`, `context strength` is the
        group's b times the standard deviation of H1 within its tasks. Unidentified parameters
        are NaN.

    Raises:
        ModelError: If the training data have no groups.
    """
    data = fit.data
    if not isinstance(data, ChoiceData) or data.groups is None:
        raise ModelError("This fit has no groups. Read the data with group=, and fit again.")
    coefficients = GroupCoefficients(fit, data)
    has_strength = "b" in coefficients.labels and all(x.kind != "no_context" for x in fit.notes)
    predictors = [
        fit.choice_predictor(data.subset(data.group_of_task == index))
        for index in range(len(coefficients.groups) if has_strength else 0)
    ]
    scale = coefficients.state.attributes.scale[:, coefficients.w_columns]

    def compute_rows(draw: Draw) -> Floats:
        values = coefficients.compute_values(draw)
        if "w" in values:
            values["w"] = values["w"] / np.where(np.isinf(scale), np.nan, scale)
        if coefficients.origins.any():
            shift = np.nansum(values["w"] * coefficients.origins, axis=1, keepdims=True)
            values["outside"] = values["outside"] + values.get("nest_scale", 1) * shift
        strengths = [
            predictor.compute_context_strengths({**draw, "b": values["b"][index, 0]})["b"]
            for index, predictor in enumerate(predictors)
        ]
        return np.column_stack([*values.values(), *([strengths] if strengths else [])]).ravel()

    names = [
        f"{name}[{label}]" if labels else name
        for name, labels in coefficients.labels.items()
        for label in labels or [""]
    ]
    names += ["context strength"] * has_strength
    index = pd.MultiIndex.from_product([coefficients.groups, names], names=["group", "parameter"])
    estimate, draws = fit.evaluate(compute_rows, most=500 if has_strength else None)
    table = pd.DataFrame(build_interval_columns("estimate", estimate, draws, level), index)
    table.loc[find_unidentified_rows(index.get_level_values(1), fit.notes)] = np.nan
    return table


def compute_shared_means(fit: Fit) -> dict[str, Floats]:
    """Return the mode or else the mean of every parameter but the persons' `taste`."""
    arrays = fit.found.optimum or fit.found.posterior
    return {name: x.mean(axis=(0, 1)) for name, x in arrays.items() if name != "taste"}


@runtime_checkable
class _HeterogeneousPredictor(Protocol):
    def compute_person_coefficients(self, draw: Draw) -> dict[str, Floats]: ...


def person_tastes(fit: Fit, *, level: float = 0.95) -> pd.DataFrame:
    """Estimate each person's coefficients: the individual-level part-worths of hierarchical Bayes.

    The estimate is the posterior mean. It shrinks towards the population mean, more so for a
    person with few choices.

    Args:
        fit: A fit with `tastes=`, to data that were read with `person=`.
        level: The probability that each interval covers.

    Returns:
        Columns `person, coefficient, estimate, sd, lower, upper`. Coefficients have the names and
        units of `fit.summary()`. Those that do not vary between persons are omitted.

    Raises:
        ModelError: If the model has no tastes, or the data have no person column.
    """
    predictor = fit.predictor()
    if not isinstance(predictor, _HeterogeneousPredictor):
        raise ModelError(f"All persons have the same tastes in {fit.model}. Set its tastes=.")
    if (persons := fit.data.persons) is None:
        raise ModelError("The data do not record who chose. Read them with person=, and refit.")
    names = list(predictor.compute_person_coefficients(next(fit.draws("estimate"))))

    def stack_coefficients(draw: Draw) -> Floats:
        return np.column_stack(list(predictor.compute_person_coefficients(draw).values())).ravel()

    max_draws = max(_MAX_ELEMENT_COUNT // (len(persons) * len(names)), _MIN_DRAW_COUNT)
    estimate, draws = fit.evaluate(stack_coefficients, most=max_draws)
    if fit.is_approximate:  # Integrate over the tastes, in place of averaging their draws.
        estimate = stack_coefficients(compute_shared_means(fit))
    lower, upper = compute_interval(draws, level)
    labels = {"person": persons.repeat(len(names)), "coefficient": names * len(persons)}
    sd = draws.std(axis=0, ddof=1)
    table = pd.DataFrame(labels).assign(estimate=estimate, sd=sd, lower=lower, upper=upper)
    table.loc[find_unidentified_rows(names, fit.notes) * len(persons), "estimate":] = np.nan
    return table
