"""Run BlackJAX's NUTS on JAX's default device, with all chains vectorized in one program.

The host calls that program once for each batch of transitions, to collect the draws, update the
mass matrix and the progress bar, and process Ctrl-C. Chains share their step size and mass matrix:
they then build trees of similar depth, and a vectorized transition takes as long as its deepest.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import blackjax
import jax
import jax.numpy as jnp
import numpy as np
from blackjax.adaptation.step_size import dual_averaging_adaptation
from blackjax.mcmc.integrators import IntegratorState, velocity_verlet
from jax import Array
from tqdm import tqdm

from bayes_gpua.arrays import Arrays, Floats
from bayes_gpua.backends.jax_program import compile_program, multiply_vector
from bayes_gpua.errors import ModelError

# Maps a position to its log density and the arrays to store.
type Target = Callable[[Array], tuple[Array, dict[str, Array]]]

_BATCH_SIZE = 25
# The fractions of `tune` after which the mass matrix is updated. The rest adapts the step size.
_WINDOW_ENDS = (0.05, 0.12, 0.25, 0.45, 0.75)
_REGULARIZATION = 0.1  # The weight of the previous mass matrix, in draws.
_MAX_INITIAL_ATTEMPTS = 10
_TRAJECTORY_LENGTH = 1.07 * np.pi  # On a standard normal, a U-turn is detected between π and 2π.
_STATISTIC_TYPES = {
    "diverging": bool,
    "energy": float,
    "n_steps": int,
    "depth": int,
    "step_size": float,
    "maxdepth_reached": bool,
    "acceptance_rate": float,
}


@dataclass(frozen=True)
class NutsOptions:
    """The options that depend on the posterior's geometry.

    Attributes:
        exact_normal_trajectory: Whether to integrate the normal approximation exactly.
        max_step_size: The upper bound on the adapted step size.
        max_depth: The limit on the doublings of a trajectory. Each costs two vectors per chain.
        is_dense: Whether the mass matrix is dense, and otherwise diagonal.
        aligns_step_size: Whether to round the adapted step size with `align_step_size`.
    """

    exact_normal_trajectory: bool = False
    max_step_size: float = np.inf
    max_depth: int = 10
    is_dense: bool = False
    aligns_step_size: bool = False


class Whitening(NamedTuple):
    """The mass matrix, as the map `center + factor @ position`. A diagonal `factor` is a vector."""

    center: Any
    factor: Any

    def __call__(self, position: Any) -> Any:
        scaled = position * self.factor if self.factor.ndim == 1 else position @ self.factor.T
        return self.center + scaled


class SamplerState(NamedTuple):
    """`positions` are whitened, of shape (chain, dimension). `adaptation` is the step size's."""

    positions: Any
    whitening: Whitening
    adaptation: Any
    key: Any


class Batch(NamedTuple):
    """The output of consecutive transitions.

    Attributes:
        trace: The stored arrays, of shape (chain, transition, ...).
        statistics: The sampler's statistics, of shape (chain, transition).
        moments: Sums over the transitions of the positions and gradients, of shape
            (2, chain, dimension), and of their squares or outer products, over the chains too.
        is_finite: Whether each chain's final log density and gradient are finite.
    """

    trace: Any
    statistics: Any
    moments: Any
    is_finite: Any


def run_blackjax(
    target: Target,
    initial_points: Floats,
    options: NutsOptions,
    *,
    draws: int,
    tune: int,
    target_accept: float,
    seed: int,
    progress: bool,
) -> tuple[Arrays, Arrays]:
    """Sample one chain from each of `initial_points`, of shape (chain, dimension).

    Returns:
        The stored arrays and the sampler's statistics, with (chain, draw) as the first axes.
    """
    center = np.zeros(initial_points.shape[1])
    factor = np.eye(len(center)) if options.is_dense else np.ones(len(center))
    adaptation = dual_averaging_adaptation(target_accept)[0](0.2 * len(center) ** -0.25)
    adaptation = jax.tree.map(lambda x: np.asarray(x, float), adaptation)
    state = SamplerState(
        initial_points, Whitening(center, factor), adaptation, jax.random.key(seed)
    )
    batch_size = min(_BATCH_SIZE, draws)
    function = partial(_run_transitions, target, options, batch_size)
    program = compile_program(function, state, 0, target_accept, 0.0)
    with tqdm(total=tune + draws, unit="draw", leave=False, disable=not progress) as bar:
        chains = DeviceChains(program, state, options, batch_size, target_accept, bar)
        return chains.sample(draws, chains.warm_up(tune))


@dataclass(eq=False)
class DeviceChains:
    """Calls the compiled `_run_transitions`, and holds the state between the calls."""

    program: Callable[..., tuple[SamplerState, Batch]]
    state: SamplerState
    options: NutsOptions
    batch_size: int
    target_accept: float
    progress_bar: Any

    def warm_up(self, tune: int) -> float:
        """Adapt the mass matrix, and return the adapted step size."""
        self.progress_bar.set_description("Tuning")
        self._find_finite_positions()
        ends = [*(round(fraction * tune) for fraction in _WINDOW_ENDS), tune]
        for index, count in enumerate(np.diff(ends, prepend=0).tolist()):
            moments = [jax.device_get(x.moments) for _, x in self._run_batches(count, 0.0)]
            if count >= 4 and index < len(_WINDOW_ENDS):
                sums, products = (np.sum(x, axis=0) for x in zip(*moments, strict=True))
                self.state = update_whitening(self.state, sums, products, count)
        step_size = np.exp(float(self.state.adaptation.log_step_size_avg))
        step_size = float(min(step_size, self.options.max_step_size))
        return align_step_size(step_size) if self.options.aligns_step_size else step_size

    def sample(self, draw_count: int, step_size: float) -> tuple[Arrays, Arrays]:
        """Copy each batch to the host, so that the device never holds more than one."""
        self.progress_bar.set_description("Sampling")
        groups: tuple[Arrays, Arrays] = ({}, {})
        for indices, batch in self._run_batches(draw_count, step_size):
            for group, arrays in zip(groups, (batch.trace, batch.statistics), strict=True):
                for name, array in jax.device_get(arrays).items():
                    if name not in group:
                        shape = (len(array), draw_count, *array.shape[2:])
                        group[name] = np.empty(shape, array.dtype)
                    group[name][:, indices.start : indices.stop] = array[:, : len(indices)]
        return groups

    def _run_batches(self, count: int, step_size: float) -> Iterator[tuple[range, Batch]]:
        for start in range(0, count, self.batch_size):
            indices = range(start, min(start + self.batch_size, count))
            self.state, batch = self.program(
                self.state, len(indices), self.target_accept, step_size
            )
            yield indices, batch
            self.progress_bar.update(len(indices))

    def _find_finite_positions(self) -> None:
        """Move each chain whose density is not finite towards the origin, which is the mode."""
        for _ in range(_MAX_INITIAL_ATTEMPTS):
            is_finite = np.asarray(
                self.program(self.state, 0, self.target_accept, 0.0)[1].is_finite
            )
            if is_finite.all():
                return
            positions = self.state.positions * np.where(is_finite, 1, 0.5)[:, None]
            self.state = self.state._replace(positions=positions)
        raise ModelError(
            "The log density is not finite near the posterior mode, so NUTS cannot start. "
            "Rescale extreme columns, or give narrower priors."
        )


def update_whitening(
    state: SamplerState, sums: Floats, products: Floats, count: int
) -> SamplerState:
    """Minimize the Fisher divergence from a standard normal, given `count` transitions' moments.

    The covariance is the geometric mean of the positions' covariance and the inverse of the
    gradients'. That is exact for a normal density even from few draws. Covariances are within
    chains, since chains may be in different modes.
    """
    (center, factor), positions = state.whitening, np.asarray(state.positions)
    position_mean, gradient_mean = sums.mean(axis=1) / count
    center, factor = np.asarray(center), np.asarray(factor)
    if factor.ndim == 1:
        variances = np.maximum(products - (sums**2).sum(axis=1) / count, 0) + _REGULARIZATION
        scale = (variances[0] / variances[1]) ** 0.25
        shift = position_mean + scale**2 * gradient_mean
        positions, new_factor = (positions - shift) / scale, factor * scale
    else:
        scatters = products - sums.mT @ sums / count + _REGULARIZATION * np.eye(len(factor))
        root = _raise_matrix(scatters[1], 0.5)
        scale = np.linalg.solve(root, _raise_matrix(root @ scatters[0] @ root, 0.25))
        shift = position_mean + scale @ scale.T @ gradient_mean
        positions, new_factor = np.linalg.solve(scale, (positions - shift).T).T, factor @ scale
    whitening = jax.device_put(Whitening(Whitening(center, factor)(shift), new_factor))
    return state._replace(positions=positions, whitening=whitening)


def _raise_matrix(matrix: Floats, exponent: float) -> Floats:
    values, vectors = np.linalg.eigh(matrix)
    return vectors * np.maximum(values, 1e-14 * values.max()) ** exponent @ vectors.T


def align_step_size(step_size: float) -> float:
    """Round `step_size` down, so that 2ᵏ − 1 steps just pass half an orbit of a standard normal.

    In many dimensions every trajectory turns there. A longer step needs as many doublings, and one
    whose trajectories end just before π and just after 2π never detects the U-turn.
    """
    depth = np.ceil(np.log2(_TRAJECTORY_LENGTH / step_size + 1))
    return float(_TRAJECTORY_LENGTH / (2**depth - 1))


def build_exact_normal_integrator(
    compute_density: Callable[[Array], Array], _: Any
) -> Callable[[IntegratorState, Array], IntegratorState]:
    """Split the Hamiltonian into a standard normal's, whose flow is a rotation, and the rest."""

    def integrate_step(state: IntegratorState, step_size: Array) -> IntegratorState:
        momentum = state.momentum + step_size / 2 * (state.logdensity_grad + state.position)
        cos, sin = jnp.cos(step_size), jnp.sin(step_size)
        position = cos * state.position + sin * momentum
        momentum = cos * momentum - sin * state.position
        value, gradient = jax.value_and_grad(compute_density)(position)
        momentum += step_size / 2 * (gradient + position)
        return IntegratorState(position, momentum, value, gradient)

    return integrate_step


def _run_transitions(
    target: Target,
    options: NutsOptions,
    batch_size: int,
    state: SamplerState,
    count: Array,
    target_accept: Array,
    fixed_step_size: Array,
) -> tuple[SamplerState, Batch]:
    """Run `count` ≤ `batch_size` transitions. If `fixed_step_size` is 0, use the adapted one."""
    is_exact = options.exact_normal_trajectory
    kernel = blackjax.nuts.build_kernel(
        build_exact_normal_integrator if is_exact else velocity_verlet
    )
    update_adaptation = dual_averaging_adaptation(target_accept)[1]
    chain_count, size = state.positions.shape

    @jax.jit  # Traced once for its three uses.
    def evaluate_target(position: Array) -> tuple[Array, dict[str, Array]]:
        return target(state.whitening(position))

    def compute_density(position: Array) -> Array:
        return evaluate_target(position)[0]

    def advance_chain(key: Array, chain: Any, step_size: Array) -> tuple[Any, Any]:
        arguments = (compute_density, step_size, jnp.ones(size), options.max_depth)
        chain, info = kernel(key, chain, *arguments)
        depth, has_stopped = info.num_trajectory_expansions, info.is_turning | info.is_divergent
        statistics = {
            "diverging": info.is_divergent,
            "energy": info.energy,
            "n_steps": info.num_integration_steps,
            "depth": depth,
            "step_size": step_size,
            "maxdepth_reached": ~has_stopped,
            "acceptance_rate": info.acceptance_rate,
        }
        return chain, (evaluate_target(chain.position)[1], statistics)

    def advance_chains(index: Array, carry: Any) -> Any:
        chains, adaptation, key, buffers, (sums, products) = carry
        adapted = jnp.minimum(jnp.exp(adaptation.log_step_size), options.max_step_size)
        step_size = jnp.where(fixed_step_size > 0, fixed_step_size, adapted)
        keys = jax.random.split(key, chain_count + 1)
        chains, outputs = jax.vmap(advance_chain, (0, 0, None))(keys[1:], chains, step_size)
        adaptation = update_adaptation(adaptation, outputs[1]["acceptance_rate"].mean())
        buffers = jax.tree.map(lambda x, y: x.at[:, index].set(y), buffers, outputs)
        pair = jnp.stack([chains.position, chains.logdensity_grad])
        products += pair.mT @ pair if options.is_dense else (pair**2).sum(axis=1)
        return chains, adaptation, keys[0], buffers, (sums + pair, products)

    chains = jax.vmap(lambda x: blackjax.nuts.init(x, compute_density))(state.positions)
    trace = jax.eval_shape(evaluate_target, state.positions[0])[1]
    statistics = {name: jax.ShapeDtypeStruct((), x) for name, x in _STATISTIC_TYPES.items()}
    buffers = jax.tree.map(
        lambda x: jnp.zeros((chain_count, batch_size, *x.shape), x.dtype), (trace, statistics)
    )
    moments = jnp.zeros((2, chain_count, size)), jnp.zeros((2, *state.whitening.factor.shape))
    carry = (chains, state.adaptation, state.key, buffers, moments)
    chains, adaptation, key, buffers, moments = jax.lax.fori_loop(0, count, advance_chains, carry)
    is_finite = jnp.isfinite(chains.logdensity + chains.logdensity_grad.sum(axis=1))
    new_state = SamplerState(chains.position, state.whitening, adaptation, key)
    return new_state, Batch(buffers[0], buffers[1], moments, is_finite)


def build_target(density: Any, mode: Floats, preconditioner: Any = None) -> Target:
    """Center a `JaxLogDensity` at `mode`, or else apply an `ArrowheadPreconditioner` to it."""
    if preconditioner is not None:
        return _build_arrowhead_target(density.compute_value, preconditioner)
    return lambda position: (density.compute_value(mode + position), {"point": mode + position})


def _build_arrowhead_target(
    compute_density: Callable[[Array], Array], preconditioner: Any
) -> Target:
    origin, shared_factor, mean_jacobian, base_factors, scale_indices, jacobian = preconditioner
    shared_count, group_count = len(shared_factor), base_factors.shape[1]
    size = mean_jacobian.shape[1] // group_count
    # Groups lie on the last axis, so that neighboring GPU threads read neighboring addresses.
    center = origin[shared_count:].reshape(group_count, size).T.copy()
    mean_jacobian = mean_jacobian.reshape(-1, group_count, size).mT.reshape(shared_count, -1)
    mean_jacobian, jacobian = mean_jacobian.astype(float), jacobian.astype(float)

    def evaluate_target(position: Array) -> tuple[Array, dict[str, Array]]:
        whitened, standard = jnp.split(position, [shared_count])
        change, standard = shared_factor @ whitened, standard.reshape(size, group_count)
        factors = multiply_vector(change[scale_indices], jacobian).reshape(-1, group_count)
        rows = jnp.split(factors + base_factors, np.cumsum(np.arange(size, 1, -1)))
        deviations = [
            jnp.exp(row[0]) * standard[i] + (row[1:] * standard[i + 1 :]).sum(axis=0)
            for i, row in enumerate(rows)
        ]
        shift = multiply_vector(whitened, mean_jacobian).reshape(size, group_count)
        shared = origin[:shared_count] + change
        latent = (center + shift + jnp.stack(deviations)).T.ravel()
        value = compute_density(jnp.append(shared, latent)) + sum(row[0].sum() for row in rows)
        return value, {"shared": shared, "latent": latent.astype(jnp.float32)}

    return evaluate_target
