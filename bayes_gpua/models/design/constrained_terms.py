"""Reparameterize a term, its random coefficients and its prior by positive increments."""

from dataclasses import replace

import numpy as np
from scipy.linalg import block_diag

from bayes_gpua.arrays import Tensor
from bayes_gpua.inference.parameters import (
    CoefficientBlock,
    HyperparameterDependent,
    ParameterValues,
    resolve_value,
)
from bayes_gpua.models.design.encoder_state import EncoderState
from bayes_gpua.models.design.term import Term, TermConstraint, VaryingColumns

# The prior of an attribute's scaled increments: the sum of their medians, and each logarithm's
# standard deviation. A single one is between 0.03 and 9 with probability 95%.
_TOTAL_PRIOR_MEDIAN = 0.5
_LOG_PRIOR_SD = 1.5


def constrain_attributes(term: Term, state: EncoderState) -> Term:
    """Attach the increments to the term `w`. Groups share them, so no group can reverse one."""
    if (increments := state.increments) is None or term.name != "w":
        return term
    columns, names = np.isin(state.column_names, term.labels or ()), increments.attribute_names
    constraint = TermConstraint(
        increments.labels,
        increments.contrasts[:, columns],
        increments.loadings[:, columns].T,
        _TOTAL_PRIOR_MEDIAN / np.array([names.count(name) for name in names]),
    )
    varying = term.person_columns and term.person_columns.select_columns(~increments.is_constrained)
    return replace(term, constraint=constraint, group_columns=varying)


def substitute_increments(varying: VaryingColumns, state: EncoderState) -> VaryingColumns:
    """Replace each constrained attribute's columns, in `varying` of `w`, by its increments'."""
    if (increments := state.increments) is None:
        return varying
    free = varying.select_columns(~increments.is_constrained)
    return VaryingColumns(
        [*free.labels, *increments.labels],
        [*free.attribute_names, *increments.attribute_names],
        np.vstack([free.columns, increments.centered_loadings @ varying.columns]),
        np.append(free.is_default, (increments.contrasts != 0) @ varying.is_default),
    )


def constrain_block(
    block: CoefficientBlock, constraint: TermConstraint, column_scale: HyperparameterDependent
) -> CoefficientBlock:
    """Replace the coordinates of the constrained coefficients by the log increments.

    Args:
        block: The block of the term without constraints.
        constraint: The term's increments.
        column_scale: The scale of each increment's column.
    """
    basis = block.basis * ~constraint.contrasts.any(axis=0)[:, None]
    kept, ones = np.flatnonzero(basis.any(axis=0)), np.ones(len(constraint.labels))

    # A product, unlike a concatenation, broadcasts over a batch of hyperparameters.
    placement = block_diag(np.eye(block.size)[:, kept], np.diag(ones))

    def join_settings(
        free: HyperparameterDependent, positive: HyperparameterDependent
    ) -> HyperparameterDependent:
        def compute_setting(values: ParameterValues) -> Tensor:
            free_part = resolve_value(free, values) * np.ones(block.size)
            positive_part = resolve_value(positive, values) * ones
            return free_part @ placement[: block.size] + positive_part @ placement[block.size :]

        return compute_setting if callable(free) or callable(positive) else compute_setting({})

    return replace(
        block,
        basis=np.hstack([basis[:, kept], constraint.basis]),
        sd=join_settings(block.sd, _LOG_PRIOR_SD),
        mean=join_settings(block.mean, np.log(constraint.prior_medians)),
        column_scale=join_settings(block.column_scale, column_scale),
        is_log=np.arange(len(kept) + len(ones)) >= len(kept),
    )
