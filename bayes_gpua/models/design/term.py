"""Utility terms: named blocks of coefficients, with their design columns and priors."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import compress
from typing import Any, Self

import numpy as np

from bayes_gpua.arrays import Bools, Floats, Tensor
from bayes_gpua.inference.parameters import Hyperparameter, ParameterValues, format_row_names
from bayes_gpua.inference.priors import LogNormal
from bayes_gpua.models.design.choice_design import ChoiceDesign
from bayes_gpua.models.specification import Specification

# The default prior standard deviation, in units of the within-task standard deviation of utility.
ATTRIBUTE_PRIOR_SD = 3.0
# An attribute's length scale is within a factor of 2.7 of the shared one with probability 95%.
BANDWIDTH_RATIO_PRIOR = LogNormal(1.0, 1.0)


@dataclass(frozen=True, eq=False)
class VaryingColumns:
    """The columns whose coefficients may differ between persons or groups.

    Attributes:
        labels: One for each column.
        attribute_names: The formula term of each column: `mode` for `mode[car]`.
        columns: Shape (label, row).
        is_default: Which columns vary unless the user names others.
    """

    labels: Sequence[str]
    attribute_names: Sequence[str]
    columns: Floats
    is_default: Bools

    def select_columns(self, mask: Bools) -> VaryingColumns:
        labels, names = (list(compress(x, mask)) for x in (self.labels, self.attribute_names))
        return VaryingColumns(labels, names, self.columns[mask], self.is_default[mask])


@dataclass(frozen=True, eq=False)
class TermConstraint:
    """Restricts some of a term's coefficients to a sum of positive increments.

    Attributes:
        labels: One for each increment.
        contrasts: Maps coefficients to increments. Shape: (increment, coefficient).
        basis: Maps increments to coefficients. Shape: (coefficient, increment).
        prior_medians: The median of each scaled increment's lognormal prior.
    """

    labels: Sequence[str]
    contrasts: Floats
    basis: Floats
    prior_medians: Floats


@dataclass(frozen=True, eq=False)
class Term:
    """A block of coefficients, the design columns that they multiply, and their prior.

    A `ChoiceModel` returns these from `build_terms`. Priors are scale-free: `prior_sd` refers to
    a coefficient times its *column scale*, the column's within-task standard deviation.

    Attributes:
        name: The parameter's name in the summary and in `priors=`.
        labels: One for each coefficient, or None for a scalar.
        columns: The design columns in the user's units, of shape (label, row).
        prior_sd: The prior standard deviation of each scaled coefficient. A `Hyperparameter`
            makes it learned, and then refers to the scale of all the columns together.
        basis: Shape (label, free). The prior is placed on the columns `basis.T @ columns`.
        is_penalized: Whether the model's ridge penalty `c`, if given, replaces the prior.
        is_transformed: Whether the term passes through the model's `transform_utility`.
        is_context: Whether the term is a context effect, and no part of context-free utility.
        is_additive: False for a parameter that `compute_utility` reads with `evaluate_term`.
        prior_median: Makes the coefficients positive with a lognormal prior, whose log has the
            standard deviation `prior_sd`.
        is_listed: Whether the summary lists the coefficients.
        is_estimated: False for a term that the training design lacks. Its coefficients are shared
            by all latent classes, and are 0 in a draw that omits them, such as the mode.
        person_columns: The columns that may have random coefficients.
        is_task_constant: Which columns are constant within every task.
        initial_values: Scaled coefficients to start from, where zero is a saddle point.
        group_columns: The columns that may differ between groups. None uses `person_columns`.
        is_standardized: Whether the prior refers to the column scale. If False it refers to the
            coefficient itself, which suits bounded columns without units.
        min_column_scale: A lower bound on the column scale, for columns that may not vary.
        relative_prior_sd: Maps the hyperparameters to a factor on each prior standard deviation.
        prior_mean: The mean of each coefficient's default prior, on the coefficient's own scale.
        prior_shift: Maps the other terms' coefficients to the location of the default prior.
        constraint: Replaces the parameterization and the prior of the coefficients that it covers.
    """

    name: str
    labels: Sequence[str] | None
    columns: Floats
    prior_sd: float | Floats | Hyperparameter = ATTRIBUTE_PRIOR_SD
    basis: Floats | None = None
    is_penalized: bool = False
    is_transformed: bool = False
    is_context: bool = False
    is_additive: bool = True
    prior_median: float | None = None
    is_listed: bool = True
    is_estimated: bool = True
    person_columns: VaryingColumns | None = None
    is_task_constant: Bools | None = None
    initial_values: Floats | None = None
    group_columns: VaryingColumns | None = None
    is_standardized: bool = True
    min_column_scale: float = 0.0
    relative_prior_sd: Callable[[ParameterValues], Tensor] | None = None
    prior_shift: Callable[[ParameterValues], Tensor] | None = None
    constraint: TermConstraint | None = None
    prior_mean: float = 0.0

    @classmethod
    def from_column(cls, name: str, column: Floats, **settings: Any) -> Self:
        """Build a term with one coefficient, which is random by default under `RandomTastes`.

        Args:
            name: The coefficient's name.
            column: Its design column, of shape (row,).
            **settings: Any other attribute of `Term`.

        Returns:
            The term.
        """
        term = cls(name, None, column[None], **settings)
        return replace(term, person_columns=term.to_varying_columns())

    @property
    def row_names(self) -> list[str]:
        """The coefficients' names in the summary, such as `w[price]`."""
        return format_row_names(self.name, self.labels)

    def select_rows(self, rows: slice) -> Self:
        """Restrict the columns, and those of the random coefficients, to some design rows.

        Args:
            rows: The range of rows.

        Returns:
            A term whose columns are views of this one's.
        """
        varying = self.person_columns
        varying = varying and replace(varying, columns=varying.columns[:, rows])
        return replace(self, columns=self.columns[:, rows], person_columns=varying)

    def to_varying_columns(self, max_count: int | None = None) -> VaryingColumns:
        """Convert the term's columns to a value for `person_columns` or `group_columns`.

        Args:
            max_count: Use only this many leading columns. None uses all.

        Returns:
            The columns, each varying by default.
        """
        labels = [self.name] if self.labels is None else self.labels[:max_count]
        return VaryingColumns(labels, labels, self.columns[:max_count], np.ones(len(labels), bool))


class Features(Specification, ABC):
    """A feature map from attribute columns to utility terms. `features/` implements it."""

    # Whether the features make columns interact, so that a trait has an effect by itself.
    mixes_columns = False

    def fit_state(self, design: ChoiceDesign) -> Any:
        """Derive `encoder_state.feature_state` from the training design."""
        return None

    def build_hyperparameters(self, design: ChoiceDesign) -> list[Hyperparameter]:
        """Build the hyperparameters that the terms' `relative_prior_sd` reads."""
        return []

    @abstractmethod
    def build_terms(self, design: ChoiceDesign) -> list[Term]:
        """Build the term `w`, on which context may act, and any context-free terms."""


def build_learned_sd(term_name: str, median: float) -> Hyperparameter:
    """Build the hyperparameter `<term_name>_size`, for use as that term's `prior_sd`."""
    return Hyperparameter(f"{term_name}_size", LogNormal(median, 1.0), is_in_likelihood=False)
