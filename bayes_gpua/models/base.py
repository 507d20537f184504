"""The base class of all models, and the path from `Model.fit` to an inference method."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any, ClassVar, Self

import numpy as np
import pandas as pd

from bayes_gpua.arrays import Arrays
from bayes_gpua.backends.blas import limit_blas_threads
from bayes_gpua.errors import ModelError, format_suggestion, format_truncated_list
from bayes_gpua.inference.diagnostics import Note
from bayes_gpua.inference.distributions.conversion import convert_prior
from bayes_gpua.inference.distributions.log_prior import compute_log_priors
from bayes_gpua.inference.draws import Draws
from bayes_gpua.inference.methods.registry import INFERENCE_METHODS
from bayes_gpua.inference.parameters import format_row_names
from bayes_gpua.inference.posterior import PosteriorSpec, SamplerSettings
from bayes_gpua.inference.priors import LogNormal, Prior
from bayes_gpua.messages import Argument
from bayes_gpua.models.specification import Specification
from bayes_gpua.models.validation import require_count
from bayes_gpua.results import arviz_import, display
from bayes_gpua.results.fit import Fit
from bayes_gpua.results.protocols import ObservedData, Predictor

if TYPE_CHECKING:
    import pymc as pm

_BACKENDS = ("numba", "jax")


@dataclass(frozen=True, kw_only=True, repr=False)
class Model(Specification, ABC):
    """An immutable description of a model.

    Args:
        priors: Replacements for default priors, keyed by the names in a fit's summary and stated
            in the units of the data: a continuous PyMC distribution such as
            `pm.HalfNormal.dist(5)`, or a number, which fixes the parameter.

    Raises:
        ModelError: If a prior is not a number or a continuous distribution with fixed parameters.
    """

    priors: Mapping[str, Prior | float] = field(default_factory=dict, hash=False)

    _public_methods: ClassVar[tuple[str, ...]] = ("build", "fit", "simulate")

    def __post_init__(self) -> None:
        priors = {name: convert_prior(name, x) for name, x in dict(self.priors or {}).items()}
        object.__setattr__(self, "priors", priors)

    @abstractmethod
    def build_posterior(self, data: Any) -> PosteriorSpec:
        """Bind the model to training data."""

    @abstractmethod
    def build_predictor(self, state: Any, data: Any, *, new_people: bool = False) -> Predictor:
        """Bind the model, and the `state` that it learned in training, to any data."""

    def resolve_defaults(self, data: Any) -> Self:
        """Return the model with every data-dependent default replaced by its value."""
        return self

    def resolve_simulation_defaults(self, scenarios: Any) -> Self:
        """Return the model that `simulate` draws from."""
        return self.resolve_defaults(scenarios)

    def select_required_columns(self, state: Any, data: Any) -> Any:
        """Return the part of the training data that a saved fit needs."""
        return data.keep(state.variables)

    def add_prior_draws(self, state: Any, draws: Draws) -> Draws:
        """Add the parameters that predictions need and the training likelihood does not read."""
        return draws

    def compute_draw_shifts(self, state: Any, draws: Mapping[str, Any]) -> Arrays:
        """Return, by name, each constant in `draws` less its value on centered columns."""
        return {}

    def describe_prior(
        self, data: ObservedData, draws: Arrays, count: int, rng: np.random.Generator
    ) -> tuple[Arrays, Arrays]:
        """Return `count` draws from the prior, and the log prior at each row of `draws`."""
        with limit_blas_threads():
            posterior = self.build_posterior(data)
            if posterior.may_adapt_prior(draws):
                posterior = posterior.adapt_prior(posterior.check_data())
            samples = [posterior.sample_prior(rng)[0] for _ in range(count)]
            prior = {name: np.array([x[name] for x in samples]) for name in samples[0]}
            return prior, compute_log_priors(posterior.space, draws)

    def build(self, data: ObservedData, *, name: str = "") -> pm.Model:
        """Build the PyMC model, for any PyMC function or for additional terms.

        Args:
            data: The training data.
            name: A prefix for every variable and dimension, as in `"pc::b"`. Inside the context of
                another model, the variables are added to that model.

        Returns:
            A model with a random variable for each parameter in a fit's draws, and the observed
            variable `choice` or `ranking`.

        Raises:
            ChoiceDataError: If `data` has no responses, or is of the wrong type.
            FormulaError: If the formula cannot be evaluated on `data`.
            ModelError: If `priors` names an unknown parameter.
            NotIdentifiedError: If the data do not bound a parameter that has a flat prior.
        """
        return prepare_posterior(self.resolve_defaults(data), data)[0].build_pymc_model(name)

    def fit(
        self,
        data: ObservedData,
        *,
        method: str = "nuts",
        seed: int | None = None,
        draws: int | None = None,
        tune: int | None = None,
        chains: int = 4,
        cores: int | None = None,
        target_accept: float | None = None,
        progress: bool = True,
        backend: str = "numba",
    ) -> Fit:
        """Fit the model. Each identification or convergence problem issues a `FitWarning`.

        Args:
            data: The training data.
            method: "nuts" samples the posterior. "map" finds the posterior mode, with
                hyperparameters chosen by Laplace evidence and intervals from a normal
                approximation. "laplace" corrects that approximation by importance sampling.
            seed: The random seed.
            draws: The draws per chain, or in total for "map" and "laplace". By default, NUTS
                repeats a run that diverges or has too few effective draws, up to a limit; "map"
                takes 2,000, or as few as 500 where they would exceed 250 MB.
            tune: The number of warm-up draws per chain.
            chains: The number of independent chains.
            cores: The number of chains that run in parallel. By default, one per CPU core.
            target_accept: The target acceptance rate. Nearer 1, NUTS takes smaller steps and
                diverges less.
            progress: Whether to show a progress bar.
            backend: "numba" or "jax": the library that runs NUTS. "jax" runs all chains at once
                on JAX's default device, which may be a GPU, and ignores `cores`.

        Returns:
            The fit, with its draws and notes.

        Raises:
            ChoiceDataError: If `data` has no responses, or is of the wrong type.
            FormulaError: If the formula cannot be evaluated on `data`.
            ModelError: If an argument is invalid, `method` does not support the model, or the
                draws would take more than 4 GB.
            NotIdentifiedError: If the data do not bound a parameter that has a flat prior.

        Example:
            >>> import bayes_gpua as bg
            >>> fit = bg.Logit("cpu").fit(bg.datasets.pc(), method="map", seed=1)
            >>> fit.summary().index.tolist()
            ['w[cpu]']
        """
        _require_method(method, backend)
        require_count("draws", draws, minimum=4, maximum=1_000_000)
        require_count("tune", tune, minimum=10, maximum=1_000_000)
        require_count("chains", chains, maximum=256)
        require_count("cores", cores, maximum=4096)
        if target_accept is not None and not 0 < target_accept < 1:
            argument = Argument("target_accept", is_bare=True)
            raise ModelError(t"{argument} must lie between 0 and 1, not {target_accept}.")
        settings = SamplerSettings(draws, tune, chains, cores, target_accept, progress, backend)
        rng = np.random.default_rng(seed)
        fit = fit_posterior(self.resolve_defaults(data), data, method, settings, rng)
        display.issue_warnings(fit.notes)
        return fit

    def import_draws(self, data: ObservedData, idata: Any, name: str, seed: int | None) -> Fit:
        """Implement `Fit.from_arviz`: complete the draws as `fit` completes those of NUTS."""
        import pymc as pm

        # A child stream, since the sandwich noise must be independent of draws from this seed.
        model, (rng,) = self.resolve_defaults(data), np.random.default_rng(seed).spawn(1)
        posterior, notes = prepare_posterior(model, data)
        with pm.Model(model=None):  # Keeps the variables out of the caller's model.
            arrays = arviz_import.read_parameters(idata, posterior.build_pymc_model(name))
        robust, statistics = (
            posterior.compute_robust_draws(arrays, rng),
            arviz_import.read_sample_stats(idata),
        )
        draws = posterior.label_draws(arrays, sample_stats=statistics, robust=robust)
        draws = posterior.build_postprocessor()(draws, rng)
        notes += posterior.check_estimates(draws)
        return Fit.of(model, posterior.state, data, draws, "nuts", notes)

    def simulate(
        self,
        scenarios: ObservedData,
        parameters: Mapping[str, Any] | None = None,
        *,
        seed: int | None = None,
        **named: Any,
    ) -> Any:
        """Simulate responses from given parameter values, or from the prior.

        Args:
            scenarios: The tasks. They also determine the scaling, as training data would.
            parameters: Values keyed by the names in a fit's summary, as in
                `{"b": 5, "w[price]": -1}` or `{"w": {"price": -1}}`. The other parameters are
                drawn from the prior, conditional on any hyperparameters given here.
            seed: The random seed.
            **named: Parameter values as keywords, as in `b=5`.

        Returns:
            `scenarios` with new responses: as many per task as it has, or else one.

        Raises:
            ModelError: If a name is unknown, or a parameter with a flat prior has no value.

        Example:
            >>> import bayes_gpua as bg
            >>> int(bg.Logit("cpu").simulate(bg.datasets.pc(), {"w[cpu]": 0.01}, seed=1).n_choices)
            1088
        """
        model, rng = self.resolve_simulation_defaults(scenarios), np.random.default_rng(seed)
        posterior, values = model.build_posterior(scenarios), {**(parameters or {}), **named}
        # Condition on the given hyperparameters by making their priors degenerate.
        point_masses = {
            item.name: LogNormal(value, 1e-9)
            for item in posterior.space.free_hyperparameters
            if item.labels is None
            and posterior.is_differentiable
            and isinstance(value := values.get(item.name), float | int)
            and value > 0
        }
        if point_masses:
            priors = {**model.priors, **point_masses}
            posterior = replace(model, priors=priors).build_posterior(scenarios)
            # A given value is on the summary's scale, so it must skip the prior's transform.
            items = posterior.space.hyperparameters
            items = [replace(x, transform=None) if x.name in point_masses else x for x in items]
            posterior = replace(posterior, space=replace(posterior.space, hyperparameters=items))
        draw, flat_names = posterior.sample_prior(rng)
        assigned = assign_parameter_values(draw, model, posterior, values)
        if missing := format_truncated_list([name for name in flat_names if name not in assigned]):
            raise ModelError(
                f"{missing} has a flat prior, which cannot be sampled. Give its value."
            )
        predictor = model.build_predictor(posterior.state, scenarios, new_people=True)
        return predictor.simulate(draw, rng)


def fit_posterior(
    model: Model,
    data: ObservedData,
    method: str,
    settings: SamplerSettings,
    rng: np.random.Generator,
) -> Fit:
    """Run data → posterior specification → inference method → `Fit`, for a resolved `model`."""
    with limit_blas_threads():
        posterior, notes = prepare_posterior(model, data)
        if not posterior.is_differentiable and (method == "laplace" or settings.backend == "jax"):
            argument = 'method="laplace"' if method == "laplace" else 'backend="jax"'
            raise ModelError(
                f"{argument} needs a differentiable posterior, and {type(model).__name__} has a "
                "discrete parameter. Omit that argument."
            )
        posterior.require_method(method)
        draws = INFERENCE_METHODS[method](posterior, settings, rng)
        notes += [*posterior.check_estimates(draws), *draws.notes]
        return Fit.of(model, posterior.state, data, draws, method, notes)


def prepare_posterior(model: Model, data: ObservedData) -> tuple[PosteriorSpec, list[Note]]:
    """Build and validate the specification. Returns it with the notes on identification."""
    posterior = model.build_posterior(data)
    notes, space = posterior.check_data(), posterior.space
    known = [
        x for name, rows in space.labels.items() for x in (name, *format_row_names(name, rows))
    ]
    for name in model.priors.keys() - set(known):
        raise ModelError(f"This model takes no prior on {name!r}. {format_suggestion(name, known)}")
    return posterior.adapt_prior(notes), notes


def _require_method(method: str, backend: str) -> None:
    methods = tuple(INFERENCE_METHODS)
    for kind, name, known in (("method", method, methods), ("backend", backend, _BACKENDS)):
        if name not in known:
            raise ModelError(f"There is no {kind} {name!r}. {format_suggestion(name, known)}")
    if backend == "jax" and method != "nuts":
        raise ModelError(f'backend="jax" supports only NUTS, not method="{method}". Omit one.')
    if backend == "jax" and not (find_spec("jax") and find_spec("blackjax")):
        raise ModelError(
            'backend="jax" needs JAX and BlackJAX. In your clone, run: pip install ".[jax]"'
        )


def assign_parameter_values(
    draw: dict[str, Any], model: Model, posterior: PosteriorSpec, values: Mapping[str, Any]
) -> set[str]:
    """Write `values` into `draw`, and return the names of the fully assigned parameters."""
    labels, old_shifts = posterior.labels, model.compute_draw_shifts(posterior.state, draw)
    targets: dict[str, tuple[str, Any]] = {name: (name, ...) for name in labels}
    targets |= {f"{k}[{x}]": (k, i) for k in labels for i, x in enumerate(labels[k] or ())}
    is_assigned = {name: np.zeros(np.shape(draw[name]), bool) for name in labels}
    for key, value in values.items():
        is_labeled = isinstance(value, Mapping | pd.Series)
        entries = {f"{key}[{x}]": v for x, v in value.items()} if is_labeled else {key: value}
        for entry, number in entries.items():
            if entry not in targets:
                suggestion = format_suggestion(entry, targets)
                raise ModelError(f"The model has no free parameter {entry!r}. {suggestion}")
            name, index = targets[entry]
            draw[name] = np.array(draw[name], dtype=float)
            if np.size(number) not in (1, draw[name][index].size):
                expected = format_truncated_list(labels[name] or [name])
                raise ModelError(f"{entry} needs a value for each of {expected}.")
            draw[name][index] = np.ravel(number) if np.ndim(number) > 1 else number
            is_assigned[name][index] = True
    if any(block.shift for block in posterior.space.blocks):
        # The default prior is on the centered constant, so a drawn one follows the given slopes.
        for name, shift in model.compute_draw_shifts(posterior.state, draw).items():
            draw[name] = draw[name] + ~is_assigned[name] * (shift - old_shifts[name])
    return {name for name, mask in is_assigned.items() if mask.all()}
