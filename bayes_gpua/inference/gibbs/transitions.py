"""One sweep of the sampler: three Hamiltonian steps, each with its own Metropolis correction.

1. Each person's tastes, given the shared parameters. Persons accept or reject separately.
2. The population's parameters, given each person's coefficients (centered).
3. All shared parameters, given each person's standard normal tastes (non-centered).

Step 2 mixes well where the choices determine a taste, and step 3 where they do not. Alternating
them is the interweaving strategy.
"""

from typing import NamedTuple

import numpy as np

from bayes_gpua.arrays import Floats
from bayes_gpua.inference.gibbs.covariance import compute_rotation, invert_covariance
from bayes_gpua.inference.gibbs.population import (
    HierarchicalLogit,
    Population,
    TasteCoordinates,
    compute_centered_density,
    compute_latent_likelihood,
    compute_noncentered_density,
    compute_shared_values,
    shift_tastes,
    split_identified,
)
from bayes_gpua.kernels.kernel import compile_kernel, compile_subroutine, inline_subroutine
from bayes_gpua.kernels.ldl import factorize_batch, solve_batch
from bayes_gpua.kernels.panel_logit import add_shared_utility

CENTERED, NONCENTERED = 0, 1
# Trajectories last about 2.4, where π/2 would give independent draws. Overshooting the conditional
# mean (overrelaxation) doubles the effective draws per second of the standard deviations.
_NONCENTERED_DURATION = 2.6
_PERSON_LEAPFROG_COUNT = 4
_MAX_PERSON_STEP = 0.65
_MAX_SHARED_STEP = 1.0
_MAX_NONCENTERED_LEAPFROG_COUNT = 12
_MAX_ENERGY_ERROR = 1000.0
_RETRY_STEP_RATIO, _RETRY_LEAPFROG_RATIO = 0.1, 4


class Metric(NamedTuple):
    """The preconditioners, which all chains share.

    Attributes:
        centered_factor: A square root of step 2's conditional covariance, of shape (position,
            direction). The rows of the parameters that the step holds fixed are zero.
        noncentered_factor: The same for step 3.
        coordinates: What step 3 holds fixed.
        person_information: Each person's information on their latent vector, divided by the
            factor by which η and ξ scale each taste. Shape: (taste, taste, person).
        centered_leapfrog_count: The length of step 2's longest trajectories.
    """

    centered_factor: Floats
    noncentered_factor: Floats
    coordinates: TasteCoordinates
    person_information: Floats
    centered_leapfrog_count: float


class ChainState(NamedTuple):
    """The arrays that a sweep updates. `regressors` is (regressor, person), and 0 in padding."""

    position: Floats
    regressors: Floats
    person_steps: Floats
    shared_steps: Floats


@compile_subroutine
def _compute_acceptance(log_ratio: float) -> float:
    return np.exp(min(log_ratio, 0.0)) if np.isfinite(log_ratio) else 0.0


@compile_subroutine
def _draw_jitter(rng: np.random.Generator) -> float:
    """Draw a factor that keeps a trajectory's length from matching a period."""
    return 0.75 + 0.35 * rng.random()


@compile_subroutine
def _add_scaled(out: Floats, scales: Floats, factor: float, addend: Floats) -> None:
    for i in range(len(out)):
        for person in range(len(scales)):
            out[i, person] += factor * scales[person] * addend[i, person]


@compile_subroutine
def _factorize_masses(
    information: Floats, units: Floats, precision: Floats
) -> tuple[Floats, Floats]:
    """Factorize each person's mass matrix: the prior's `precision` plus their information."""
    size, person_count = information.shape[1:]
    entries, pivots = (
        np.empty((size * (size - 1) // 2, person_count)),
        np.empty((size, person_count)),
    )
    for i in range(size):
        for j in range(i + 1):
            out, scale = (
                pivots[i] if i == j else entries[i * (i - 1) // 2 + j],
                1 / (units[i] * units[j]),
            )
            for person in range(person_count):
                out[person] = precision[i, j] + scale * information[i, j, person]
    lower = np.empty(entries.shape)
    factorize_batch(entries, lower, pivots, np.empty(pivots.shape))
    return lower, pivots


@inline_subroutine
def _update_persons(
    model: HierarchicalLogit, metric: Metric, state: ChainState, rng: np.random.Generator
) -> Floats:
    """Run step 1, and return each person's acceptance probability."""
    values = compute_shared_values(model.table, model.population, state.position)
    size, count = len(values.matrix), state.regressors.shape[1]
    covariates, tastes = state.regressors[:-size], state.regressors[-size:]
    factor, mean = values.matrix[:, -size:].copy(), values.matrix[:, :-size].copy() @ covariates
    offsets = add_shared_utility(model.design, model.offsets, values.priors.coefficients)
    precision, units = invert_covariance(factor)[0], np.empty(size)
    for i, index in enumerate(model.population.sd_indices):
        units[i] = np.exp(values.priors.surface[0, index])
    lower, inverse_pivots = _factorize_masses(metric.person_information, units, precision)

    momentum, velocity = np.empty((size, count)), np.empty((size, count))
    energy_error, steps = np.zeros(count), np.empty(count)
    for person in range(count):
        steps[person] = state.person_steps[person] * _draw_jitter(rng)
    for i in range(size):
        for person in range(count):
            noise = rng.standard_normal()
            energy_error[person] -= 0.5 * noise**2
            momentum[i, person] = velocity[i, person] = noise / np.sqrt(inverse_pivots[i, person])
        for j in range(i):
            for person in range(count):
                momentum[i, person] += lower[i * (i - 1) // 2 + j, person] * velocity[j, person]

    deviation = factor @ tastes
    for leapfrog in range(_PERSON_LEAPFROG_COUNT + 1):
        log_likelihood, gradient, _, _ = compute_latent_likelihood(
            model.design, offsets, model.population, mean + deviation, np.empty(0), values.scalars
        )
        prior_force = precision @ deviation
        is_end = leapfrog in (0, _PERSON_LEAPFROG_COUNT)
        _add_scaled(momentum, steps, 0.5 if is_end else 1.0, gradient)
        _add_scaled(momentum, steps, -0.5 if is_end else -1.0, prior_force)
        solve_batch(lower, inverse_pivots, momentum, velocity)
        if is_end:
            sign = 1.0 if leapfrog else -1.0
            for i in range(size):
                for person in range(count):
                    kinetic = momentum[i, person] * velocity[i, person] * (leapfrog > 0)
                    potential = deviation[i, person] * prior_force[i, person]
                    energy_error[person] += 0.5 * (kinetic + sign * potential)
            for person in range(count):
                energy_error[person] -= sign * log_likelihood[person]
        if leapfrog < _PERSON_LEAPFROG_COUNT:
            _add_scaled(deviation, steps, 1.0, velocity)

    proposal, acceptance = factor.T @ prior_force, np.empty(count)
    for person in range(count):
        acceptance[person] = _compute_acceptance(-energy_error[person])
        if rng.random() < acceptance[person] * covariates[0, person]:
            for i in range(size):
                tastes[i, person] = proposal[i, person]
    return acceptance


class Conditioning(NamedTuple):
    """What step 2 or 3 holds fixed. `fixed` is step 2's scatter matrix, or step 3's regressors."""

    kind: int
    anchor: Floats
    fixed: Floats
    coordinates: TasteCoordinates


@compile_kernel
def compute_conditioning(
    model: HierarchicalLogit, kind: int, state: ChainState, coordinates: TasteCoordinates
) -> Conditioning:
    anchor = compute_shared_values(model.table, model.population, state.position).matrix
    if kind == CENTERED:
        return Conditioning(kind, anchor, state.regressors @ state.regressors.T, coordinates)
    rotated = compute_rotation(coordinates.basis, anchor)[0].T @ state.regressors
    return Conditioning(
        kind, anchor, shift_tastes(coordinates, state.position, rotated, -1.0), coordinates
    )


@compile_kernel
def compute_conditional_density(
    model: HierarchicalLogit, given: Conditioning, position: Floats
) -> tuple[float, Floats]:
    (table, population, design, offsets), (kind, anchor, fixed, coordinates) = model, given
    if kind == CENTERED:
        return compute_centered_density(table, population, position, anchor, fixed)
    return compute_noncentered_density(
        table, population, position, design, offsets, coordinates, fixed
    )


@inline_subroutine
def _integrate_trajectory(
    model: HierarchicalLogit,
    given: Conditioning,
    factor: Floats,
    position: Floats,
    momentum: Floats,
    step: float,
    leapfrog_count: int,
) -> float:
    """Update `position` and `momentum`, and return the energy error: infinite on divergence."""
    initial_energy, error = 0.0, np.inf
    for leapfrog in range(leapfrog_count + 1):
        log_density, gradient = compute_conditional_density(model, given, position)
        force, energy = gradient @ factor, -log_density
        for i in range(len(momentum)):
            momentum[i] += 0.5 * step * force[i] * (leapfrog > 0)
            energy += 0.5 * momentum[i] ** 2
            momentum[i] += 0.5 * step * force[i] * (leapfrog < leapfrog_count)
        initial_energy = initial_energy if leapfrog else energy
        error = energy - initial_energy
        if not np.isfinite(error):
            break
        if leapfrog < leapfrog_count:
            for i, velocity in enumerate(factor @ momentum):
                position[i] += step * velocity
    return error if abs(error) < _MAX_ENERGY_ERROR else np.inf


@inline_subroutine
def _update_shared(
    model: HierarchicalLogit, metric: Metric, state: ChainState, kind: int, rng: np.random.Generator
) -> tuple[float, bool]:
    """Run step 2 or 3. Return the first acceptance rate, and whether every attempt diverged.

    A divergent trajectory is repeated with shorter steps. That is delayed rejection, which stays
    reversible if the long steps also diverge from the new end point.
    """
    factor = metric.centered_factor if kind == CENTERED else metric.noncentered_factor
    given, step = (
        compute_conditioning(model, kind, state, metric.coordinates),
        state.shared_steps[kind],
    )
    length = (
        metric.centered_leapfrog_count
        if kind == CENTERED
        else min(_NONCENTERED_DURATION / step, _MAX_NONCENTERED_LEAPFROG_COUNT)
    )
    step, count = step * _draw_jitter(rng), 1 + int(length * _draw_jitter(rng))
    start_momentum = np.empty(factor.shape[1])
    for i in range(len(start_momentum)):
        start_momentum[i] = rng.standard_normal()
    errors, proposal, momentum = np.full(3, np.inf), state.position, start_momentum
    for stage in range(3):  # The trajectory, its repetition, and the check of reversibility.
        if stage < 2:
            position, momentum = state.position.copy(), start_momentum.copy()
            proposal = position
        else:
            position = proposal.copy()
        ratios = (_RETRY_STEP_RATIO, _RETRY_LEAPFROG_RATIO) if stage == 1 else (1.0 - stage, 1)
        errors[stage] = _integrate_trajectory(
            model, given, factor, position, momentum, step * ratios[0], count * ratios[1]
        )
        if np.isfinite(errors[stage]) != (stage == 1):
            break
    error = min(errors[0], errors[1])
    if rng.random() < _compute_acceptance(-error) and errors[2] == np.inf:
        for i in range(len(proposal)):
            state.position[i] = proposal[i]
        matrix = compute_shared_values(model.table, model.population, proposal).matrix
        if kind == CENTERED:
            tastes = _restore_tastes(model.population, matrix, given.anchor, state.regressors, rng)
        else:
            rotation = compute_rotation(metric.coordinates.basis, matrix)[0][-len(matrix) :]
            tastes = rotation @ shift_tastes(metric.coordinates, proposal, given.fixed, 1.0)
        first = len(state.regressors) - len(tastes)
        for i in range(len(tastes)):
            for person in range(tastes.shape[1]):
                state.regressors[first + i, person] = tastes[i, person]
    return _compute_acceptance(-errors[0]), error == np.inf


@compile_subroutine
def _restore_tastes(
    population: Population,
    matrix: Floats,
    anchor: Floats,
    regressors: Floats,
    rng: np.random.Generator,
) -> Floats:
    """Draw tastes whose identified latent vectors under `matrix` equal those under `anchor`."""
    residual_map, factor = split_identified(population, matrix, anchor)
    noise = np.zeros((len(matrix), regressors.shape[1]))
    for i in range(len(noise) if len(factor) < len(noise) else 0):
        for person in range(noise.shape[1]):
            noise[i, person] = rng.standard_normal() * regressors[0, person]
    inverse = factor.T @ invert_covariance(factor)[0]
    return noise + inverse @ (residual_map @ regressors - factor @ noise)


@compile_kernel
def run_sweeps(
    model: HierarchicalLogit,
    metric: Metric,
    state: ChainState,
    sweep_count: int,
    target_accept: float,
    learning_rate: float,
    rng: np.random.Generator,
) -> tuple[float, int]:
    """Advance `state`, and adapt its step sizes at `learning_rate`.

    Returns:
        The mean acceptance probability of step 3, and how often it diverged. Step 2 may diverge
        where a standard deviation is near zero, which is harmless: step 3 is efficient there.
    """
    total, divergence_count = 0.0, 0
    for _ in range(sweep_count):
        acceptance = _update_persons(model, metric, state, rng)
        for person in range(len(acceptance) if learning_rate else 0):
            change = np.exp(learning_rate * (acceptance[person] - target_accept))
            state.person_steps[person] = min(state.person_steps[person] * change, _MAX_PERSON_STEP)
        for kind in range(2):
            probability, has_diverged = _update_shared(model, metric, state, kind, rng)
            change = np.exp(learning_rate * (probability - target_accept))
            state.shared_steps[kind] = min(state.shared_steps[kind] * change, _MAX_SHARED_STEP)
            if kind == NONCENTERED:
                total, divergence_count = total + probability, divergence_count + has_diverged
    return total / sweep_count, divergence_count
