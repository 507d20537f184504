"""Estimate the sampler's metric from the curvature of each conditional density."""

from typing import NamedTuple

import numpy as np

from bayes_gpua.arrays import Bools, Floats
from bayes_gpua.inference.gibbs.population import (
    HierarchicalLogit,
    Population,
    TasteCoordinates,
    compute_person_coefficients,
    compute_shared_values,
)
from bayes_gpua.inference.gibbs.transitions import (
    CENTERED,
    NONCENTERED,
    ChainState,
    Metric,
    compute_conditional_density,
    compute_conditioning,
)
from bayes_gpua.kernels.panel_logit import compute_panel_likelihood

_STEP = 1e-5
_MIN_PRECISION = 0.05  # The prior alone gives about 1.
_CENTERED_LEAPFROG_COUNT = 5.0
# Correlations of an unidentified taste form a long, curved ridge. These steps read no data.
_RIDGE_LEAPFROG_COUNT = 50.0


class Curvatures(NamedTuple):
    """The negative Hessians at one state. `persons` is as `Metric.person_information`."""

    centered: Floats
    noncentered: Floats
    persons: Floats


def compute_curvatures(
    model: HierarchicalLogit, state: ChainState, is_centered: Bools, coordinates: TasteCoordinates
) -> Curvatures:
    return Curvatures(
        _compute_precision(model, state, CENTERED, is_centered, coordinates),
        _compute_precision(model, state, NONCENTERED, np.ones_like(is_centered), coordinates),
        _compute_person_information(model, state),
    )


def compute_coordinates(
    model: HierarchicalLogit, states: list[ChainState], is_centered: Bools
) -> TasteCoordinates:
    """Order the tastes' principal axes by information, and regress them on the coefficients."""
    size, first = len(model.population.sd_indices), len(is_centered) - len(model.table.information)
    # A taste's mean needs a shift only to follow a shared coefficient that it is correlated with.
    indices, samples = (
        np.arange(first, first if is_centered[first:].all() else len(is_centered)),
        [],
    )
    for state in states:
        units, position = _compute_units(model, state), state.position
        factor = (
            compute_shared_values(model.table, model.population, position).matrix[:, -size:] / units
        )
        points = [position, *(position + _STEP * np.eye(len(position))[indices])]
        gradients = np.array([units * _compute_latent_gradient(model, state, x) for x in points])
        information, cross = (
            _compute_person_information(model, state),
            (gradients[1:] - gradients[0]) / _STEP,
        )
        samples.append((factor @ factor.T, information, cross, units))
    covariance, information, cross, units = (np.mean(x, axis=0) for x in zip(*samples, strict=True))
    factor, information = np.linalg.cholesky(covariance), _clip_eigenvalues(information)
    factor = factor @ np.linalg.eigh(-factor.T @ information.sum(axis=2) @ factor)[1]
    shifts = np.linalg.solve(np.eye(size) + factor.T @ information.T @ factor, factor.T @ cross.T).T
    shifts = np.ascontiguousarray(shifts).reshape(len(indices), information[0].size)
    return TasteCoordinates(np.ascontiguousarray(np.linalg.inv(units * factor)), indices, shifts)


def build_metric(
    history: list[Curvatures],
    is_centered: Bools,
    coordinates: TasteCoordinates,
    population: Population,
) -> Metric:
    """Average over states, which also damps the directions in which a ridge is curved."""
    centered, noncentered, persons = (np.mean(x, axis=0) for x in zip(*history, strict=True))
    # A mean that the non-centered step moves farther would only put a funnel in the centered one.
    covariance_indices = np.append(population.sd_indices, population.correlation_indices)
    is_updated = centered.diagonal() < noncentered.diagonal()[is_centered]
    is_updated |= np.isin(np.flatnonzero(is_centered), covariance_indices)
    factors = np.zeros((len(is_centered), is_updated.sum())), _invert_root(noncentered)
    factors[0][np.flatnonzero(is_centered)[is_updated]] = _invert_root(
        centered[is_updated][:, is_updated]
    )
    has_ridge = len(population.identified) < len(population.sd_indices) < len(covariance_indices)
    leapfrog_count = _RIDGE_LEAPFROG_COUNT if has_ridge else _CENTERED_LEAPFROG_COUNT
    return Metric(*factors, coordinates, _clip_eigenvalues(persons), leapfrog_count)


def _invert_root(precision: Floats) -> Floats:
    return np.ascontiguousarray(np.linalg.inv(np.linalg.cholesky(precision)).T)


def _compute_precision(
    model: HierarchicalLogit,
    state: ChainState,
    kind: int,
    mask: Bools,
    coordinates: TasteCoordinates,
) -> Floats:
    """Differentiate the gradient on `mask`, and make the eigenvalues positive."""
    position, given = state.position, compute_conditioning(model, kind, state, coordinates)
    points = [position, *(position + _STEP * np.eye(len(mask))[mask])]
    base, *gradients = (compute_conditional_density(model, given, x)[1] for x in points)
    matrix = np.nan_to_num(base - gradients)[:, mask] / _STEP
    eigenvalues, axes = np.linalg.eigh((matrix + matrix.T) / 2)
    return axes * np.maximum(np.abs(eigenvalues), _MIN_PRECISION) @ axes.T


def _clip_eigenvalues(information: Floats) -> Floats:
    eigenvalues, axes = np.linalg.eigh(information.T)
    return np.ascontiguousarray((axes * np.maximum(eigenvalues, 0)[:, None] @ axes.mT).T)


def _compute_units(model: HierarchicalLogit, state: ChainState) -> Floats:
    """Compute the factor by which η and ξ scale each taste. Shape: (taste, 1)."""
    surface = compute_shared_values(model.table, model.population, state.position).priors.surface
    return np.exp(surface[0, model.population.sd_indices, None])


def _compute_latent_gradient(
    model: HierarchicalLogit, state: ChainState, position: Floats, change: Floats | float = 0.0
) -> Floats:
    """Compute the likelihood's gradient in the latent vectors, after a `change` of those.

    The link is linearized before the change, so differences give the Gauss-Newton information.
    """
    values = compute_shared_values(model.table, model.population, position)
    tastes = compute_person_coefficients(model.population, values.matrix @ state.regressors)
    slopes = np.where(model.population.lognormal_signs[:, None], tastes, 1)
    arguments = (tastes + change * slopes, values.priors.coefficients, values.scalars)
    return slopes * compute_panel_likelihood(model.design, model.offsets, *arguments)[1]


def _compute_person_information(model: HierarchicalLogit, state: ChainState) -> Floats:
    """Differentiate in one taste of all persons at once, since persons are independent."""
    units = _compute_units(model, state)
    changes = [0.0, *(_STEP * np.eye(len(units))[..., None] * units)]
    base, *gradients = (_compute_latent_gradient(model, state, state.position, x) for x in changes)
    return units * (base - gradients) / _STEP
