"""What an inference method receives: an immutable specification of a posterior, and settings."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, ClassVar, Self

import joblib
import numpy as np

from bayes_gpua.arrays import Arrays, Floats, Tensor
from bayes_gpua.backends.nutpie_sampler import import_sampling_libraries
from bayes_gpua.errors import ModelError, NotIdentifiedError, format_truncated_list
from bayes_gpua.inference.diagnostics import Note
from bayes_gpua.inference.draws import Draws, split_chains
from bayes_gpua.inference.evidence import ConditionalMode, LaplaceEvidence
from bayes_gpua.inference.newton import MODE_TOLERANCE, QuadraticExpansion
from bayes_gpua.inference.parameters import (
    FLAT_PRIOR_SD,
    ParameterSpace,
    ParameterValues,
    is_flat_prior,
    resolve_value,
)
from bayes_gpua.inference.resampling import sample_moment_matched_normal
from bayes_gpua.messages import Argument

if TYPE_CHECKING:
    import pymc as pm

    from bayes_gpua.backends.log_density import LogDensity

type Postprocessor = Callable[[Draws, np.random.Generator], Draws]

MAX_DRAW_BYTES = 4_000_000_000


@dataclass(frozen=True)
class SamplerSettings:
    """The arguments of `Model.fit`. None selects the default of the method or the posterior."""

    draws: int | None = None
    tune: int | None = None
    chains: int = 4
    cores: int | None = None
    target_accept: float | None = None
    progress: bool = False
    backend: str = "numba"
    max_runs: int = 4  # The limit on the NUTS runs that are concatenated when `draws` is None.

    @property
    def thread_count(self) -> int:
        return self.cores or min(self.chains, joblib.cpu_count())

    def apply_defaults(self, **defaults: Any) -> SamplerSettings:
        return replace(self, **{k: v for k, v in defaults.items() if getattr(self, k) is None})


@dataclass(frozen=True, eq=False, kw_only=True)
class PosteriorSpec(ABC):
    """A model bound to its training data. Cached properties are pure functions of the fields.

    A `point` is a vector of scaled coefficients, and `points` has shape (batch, coefficient).

    Attributes:
        space: The parameters and their priors.
        state: What prediction needs besides the draws: encoding, scaling and labels.
    """

    space: ParameterSpace
    state: Any

    is_differentiable: ClassVar[bool] = True

    def expand_log_likelihood(
        self, hyperparameters: ParameterValues, point: Floats
    ) -> QuadraticExpansion:
        """Compute the log-likelihood, with its gradient and information matrix, at `point`.

        Only the default `evidence` and `posterior_mode` need this.
        """
        raise NotImplementedError(f"{type(self).__name__} has no quadratic expansion.")

    @abstractmethod
    def compute_log_likelihood(self, values: ParameterValues) -> Tensor:
        """Compute the total log-likelihood, on NumPy arrays or as a PyTensor graph."""

    @abstractmethod
    def declare_observations(self, values: ParameterValues) -> None:
        """Add the observed variable to the current PyMC model, given `declare_named_parameters`."""

    def compute_batch_log_likelihood(
        self, hyperparameters: ParameterValues, points: Floats
    ) -> Floats:
        values = (self.space.compute_values(hyperparameters, x[None]) for x in points)
        return np.array([self.compute_log_likelihood(x) for x in values])

    def compute_score_covariance(
        self, hyperparameters: ParameterValues, point: Floats
    ) -> Floats | None:
        """Compute Σ ssᵀ over the scores s of independent clusters, or None if none are needed."""
        return None

    def check_data(self) -> list[Note]:
        """Return the identification problems of the data, and raise on those that prevent a fit."""
        return []

    def adapt_prior(self, notes: Sequence[Note]) -> Self:
        """Return a specification whose default priors suit the data, given `check_data()`."""
        return self

    def may_adapt_prior(self, draws: Arrays) -> bool:
        """Test from a fit's `draws` whether `adapt_prior`, which needs a mode, may have acted.

        It widens the prior of a coefficient `w` that is two standard deviations from zero.
        """
        medians = self.space.compute_hyperparameters(np.zeros(self.space.hyperparameter_count))
        for block in self.space.blocks:
            if block.name == "w" and draws["w"].shape[1:] == block.basis.shape[:1]:
                sd, scale = (resolve_value(x, medians) for x in (block.sd, block.column_scale))
                prior_sd = np.linalg.norm(block.basis * sd / scale, axis=1)
                return bool((np.abs(draws["w"].mean(axis=0) - block.offset) > prior_sd).any())
        return False

    def check_estimates(self, draws: Draws) -> list[Note]:
        """Return the problems that only the fitted values reveal."""
        return []

    def require_method(self, method: str) -> None:  # noqa: B027
        """Raise `ModelError` if `method` would give wrong results on this posterior."""

    def require_memory(self, draw_count: int) -> int:
        """Return the size of `draw_count` draws in bytes, or raise if it is over the limit."""
        if (size := draw_count * self.bytes_per_draw) > MAX_DRAW_BYTES:
            raise ModelError(
                f"{draw_count:,} draws of this model take {size / 1e9:,.1f} GB, and the limit is "
                f"{MAX_DRAW_BYTES / 1e9:g} GB.",
                t"Ask for fewer {Argument('draws')}, or fit a sample of the persons.",
            )
        return size

    @property
    def evidence(self) -> LaplaceEvidence:
        return LaplaceEvidence(self.space, self.expand_log_likelihood)

    @cached_property
    def posterior_mode(self) -> ConditionalMode:
        """The mode and its normal approximation, which also whitens the PyMC model."""
        best = self.evidence.maximize()
        is_unbounded = (best.mode.covariance_factor**2).sum(axis=1) > FLAT_PRIOR_SD
        is_unbounded &= is_flat_prior(self.space.compute_prior_moments(best.hyperparameters)[1])
        names = [
            name
            for block, indices in zip(self.space.blocks, self.space.block_slices, strict=True)
            for name, loading in zip(block.row_names, block.basis, strict=True)
            if loading[is_unbounded[indices]].any()
        ]
        if names or best.log_posterior == -np.inf:
            raise NotIdentifiedError(
                f"The data put no bound on {format_truncated_list(names) or 'the coefficients'}: "
                "a linear combination of them has no effect, or predicts the choices perfectly.",
                t"Omit {Argument('c')} so that the default priors apply, or simplify the formula.",
            )
        return best

    @property
    def has_converged(self) -> bool:
        """Whether the mode is verified: by its gradient or, at a kink, by the points around it."""
        best, mode = self.posterior_mode, self.posterior_mode.mode
        if mode.is_stationary or not best.has_converged:
            return best.has_converged
        steps = np.vstack([np.eye(len(mode.point)), mode.covariance_factor.T])
        steps /= np.linalg.norm(steps @ mode.precision_factor, axis=1, keepdims=True)
        steps /= np.abs(steps).max(axis=1, keepdims=True, initial=1)
        points = mode.point + np.vstack([length * steps for length in (1, -1, 0.2, -0.2)])
        mean, sd = self.space.compute_prior_moments(best.hyperparameters)
        log_posteriors = self.compute_batch_log_likelihood(best.hyperparameters, points)
        log_posteriors -= 0.5 * (((points - mean) / sd) ** 2).sum(axis=1)
        return not (log_posteriors > mode.log_posterior + MODE_TOLERANCE).any()

    def declare_parameters(self) -> ParameterValues:
        """Add the sampler's free variables, and the parameters as Deterministics."""
        from bayes_gpua.inference.pymc_variables import declare_deterministic, declare_point

        hyperparameters, point = declare_point(self.space, self.posterior_mode)
        values = self.space.compute_values(hyperparameters, point[None, :])
        for block in self.space.blocks:
            declare_deterministic(block.name, values[block.name][0], block.labels)
        return values

    def build_sampler_model(self) -> pm.Model:
        """Build the model that NUTS samples, in which the likelihood is one `pm.Potential`."""
        import pymc as pm

        with pm.Model(model=None) as model:
            pm.Potential("likelihood", self.compute_log_likelihood(self.declare_parameters()))
        return model

    def declare_named_parameters(self) -> ParameterValues:
        """Add each parameter to the current PyMC model as a random variable of the same name."""
        from bayes_gpua.inference import named_variables

        hyperparameters = named_variables.declare_hyperparameters(self.space)
        return named_variables.declare_coefficients(
            self.space, hyperparameters, self.posterior_mode
        )

    def build_pymc_model(self, name: str = "") -> pm.Model:
        """Build the model that `Model.build` returns, inside the current model if any."""
        import pymc as pm

        unread = [f"{x.name}_z" for x in self.space.hyperparameters]
        unread += [x.name for x in self.space.hyperparameters if not x.is_in_likelihood]
        current = pm.Model.get_context(error_if_none=False)
        with pm.Model(name) if name or current is None else current as model:
            values = self.declare_named_parameters()
            self.declare_observations({k: x for k, x in values.items() if k not in unread})
        return model

    def compile_density(self, backend: str = "numba", *, compiled: bool = True) -> LogDensity:
        import_sampling_libraries()
        from bayes_gpua.backends.log_density import LogDensity, use_float64

        with use_float64():
            return LogDensity(self.build_sampler_model(), backend=backend, compiled=compiled)

    def locate_mode(self, density: LogDensity) -> Floats:
        """Return the mode in the coordinates of `density`, where whitened coefficients are 0."""
        z_scores = self.posterior_mode.z_scores
        return np.pad(z_scores, (0, density.size - len(z_scores)))

    def build_postprocessor(self) -> Postprocessor:
        """Return the function that completes a sampler's draws, as by relabeling classes."""
        return lambda draws, rng: draws

    def sample_prior(self, rng: np.random.Generator) -> tuple[Arrays, list[str]]:
        """Return one draw from the prior, and the names of the parameters with a flat prior."""
        space = self.space
        z_scores = rng.standard_normal(space.hyperparameter_count)
        mean, sd = space.compute_prior_moments(space.compute_hyperparameters(z_scores))
        draws = space.compute_named_draws(z_scores[None], np.atleast_2d(rng.normal(mean, sd)))
        blocks = zip(space.blocks, space.block_slices, strict=True)
        flat_names = [block.name for block, indices in blocks if is_flat_prior(sd[indices]).any()]
        return {name: x[0] for name, x in draws.items()}, flat_names

    def build_draws(
        self, z_scores: Floats, points: Floats, rng: np.random.Generator, chain_count: int = 1
    ) -> Draws:
        """Convert samples, one in each row, to `chain_count` consecutive chains of named draws."""
        named = self.space.compute_named_draws(z_scores, points)
        robust = self.apply_sandwich_correction(z_scores, points, rng)
        named, robust = (split_chains(x, chain_count) for x in (named, robust))
        return self.label_draws(named, robust=robust)

    def apply_sandwich_correction(
        self, z_scores: Floats, points: Floats, rng: np.random.Generator
    ) -> Arrays:
        """Add the noise that turns the covariance of `points` into the sandwich covariance.

        This allows for dependence that the likelihood ignores. Directions in which the sandwich is
        narrower stay unchanged. Returns the draws by name, or nothing if there is no dependence.
        """
        best = self.posterior_mode
        score_covariance = self.compute_score_covariance(best.hyperparameters, best.mode.point)
        if score_covariance is None:
            return {}
        factor, information = best.mode.covariance_factor, best.mode.expansion.information
        excess, axes = np.linalg.eigh(factor.T @ (score_covariance - information) @ factor)
        noise_factor = factor @ axes * np.sqrt(np.maximum(excess, 0))
        noise = sample_moment_matched_normal(len(points), points.shape[1], rng)
        if len(points) > 4 * points.shape[1]:
            # Sample correlation between the noise and the draws would bias the standard errors.
            centered = points - points.mean(axis=0)
            noise -= centered @ np.linalg.lstsq(centered, noise, rcond=None)[0]
            noise /= noise.std(axis=0, ddof=1)
        return self.space.compute_named_draws(z_scores, points + noise @ noise_factor.T)

    def compute_robust_draws(self, posterior: Arrays, rng: np.random.Generator) -> Arrays:
        """Apply the sandwich correction to named draws, of shape (chain, draw, ...)."""
        from bayes_gpua.inference.named_variables import find_sampler_coordinates

        best = self.posterior_mode
        if self.compute_score_covariance(best.hyperparameters, best.mode.point) is None:
            return {}
        flat = {name: np.concatenate(x) for name, x in posterior.items()}
        robust = self.apply_sandwich_correction(
            *find_sampler_coordinates(self.space, flat, best), rng
        )
        # `pm.do` may have fixed a block, which then has no sampling error.
        blocks = {
            x.name: robust[x.name] for x in self.space.blocks if np.ptp(flat[x.name], axis=0).any()
        }
        return posterior | split_chains(blocks, len(next(iter(posterior.values()))))

    def label_draws(self, posterior: Arrays, **groups: Any) -> Draws:
        """Attach dimensions and coordinates. `groups` are the other fields of `Draws`."""
        vectors = {name: x for name, x in self.space.labels.items() if x is not None}
        return Draws(
            posterior,
            dims={name: [f"{name}_dim"] if name in vectors else [] for name in self.space.labels},
            coords={f"{name}_dim": list(labels) for name, labels in vectors.items()},
            unlisted=[block.name for block in self.space.blocks if not block.is_in_summary],
            **groups,
        )

    @property
    def labels(self) -> Mapping[str, Sequence[str] | None]:
        """The parameters that `sample_prior` returns, with their labels."""
        return self.space.labels

    @property
    def bytes_per_draw(self) -> int:
        return 8 * sum(1 if x is None else len(x) for x in self.labels.values())

    @property
    def averages_predictions(self) -> bool:
        """Whether `"map"` predicts by averaging over its draws, and not from the mode."""
        return False

    @property
    def is_whitened(self) -> bool:
        """Whether the PyMC model's posterior is close to a standard normal."""
        return not self.space.hyperparameter_count

    @property
    def supports_slice_sampling(self) -> bool:
        """Whether elliptical slice sampling mixes well enough to replace NUTS if that diverges."""
        return False

    @property
    def sampler_defaults(self) -> dict[str, Any]:
        return {"draws": 1000, "tune": 150 if self.is_whitened else 500, "target_accept": 0.95}
