"""A model's parameters, and the map to them from the coordinates that inference uses.

*Hyperparameters* are few, and each is a function of a standard normal coordinate, its *z-score*.
*Coefficients* may be many, and are normal given the hyperparameters. Inference uses *scaled
coefficients*: each is multiplied by the scale of its design matrix column, so that 1 is one unit
of utility whatever the units of the data. A vector of scaled coefficients is called a `point`.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from bayes_gpua.arrays import Bools, Floats, Tensor, build_slices
from bayes_gpua.inference.priors import (
    IndependentPriors,
    Prior,
    convert_to_distribution,
    require_positive_support,
    select_row_priors,
)
from bayes_gpua.kernels.kernel import get_array_namespace

# Parameters by name, in the units of the data. Coefficients have shape (batch, label).
type ParameterValues = dict[str, Tensor]
# A number, an array, or a function of the hyperparameters that returns one.
type HyperparameterDependent = Tensor | Callable[[ParameterValues], Tensor]

# The standard deviation of a flat prior. It changes an estimate by about one part in 10¹².
FLAT_PRIOR_SD = 1e6
_BATCH_SIZE = 500


def is_flat_prior(sd: Floats) -> Bools:
    """Test for flat priors, allowing for a column scale that has narrowed them."""
    return sd > FLAT_PRIOR_SD / 100


def resolve_value(value: HyperparameterDependent, hyperparameters: ParameterValues) -> Tensor:
    return value(hyperparameters) if callable(value) else value


@dataclass(frozen=True)
class Hyperparameter:
    """A scalar hyperparameter or, with `labels`, a vector whose entries share a prior.

    Attributes:
        name: Its name in the summary.
        prior: The prior of each entry.
        fixed_value: A value to use instead of learning one.
        labels: The labels of a vector's entries.
        is_in_likelihood: False if it only scales a prior, so a change needs no pass over the data.
        transform: Applied to the prior's draw. It may read the preceding hyperparameters.
        is_transform_batched: Whether `transform` accepts a batch of draws, one in each row.
    """

    name: str
    prior: Prior
    fixed_value: float | None = None
    labels: Sequence[str] | None = None
    is_in_likelihood: bool = True
    transform: Callable[[Tensor, ParameterValues], Tensor] | None = None
    is_transform_batched: bool = False

    @property
    def size(self) -> int:
        return 1 if self.labels is None else len(self.labels)


@dataclass(frozen=True)
class CoefficientBlock:
    """Coefficients = link(point / column_scale) @ basis.T + offset, with point ~ Normal(mean, sd).

    `basis` has shape (label, scaled coefficient), and `labels=None` makes a scalar.
    `initial_point` starts the optimizer where the prior mean is a saddle point. `shift` computes
    a further addend from the other blocks' coefficients. Where the mask `is_log` is set, the point
    holds the logarithm of a scaled coefficient.
    """

    name: str
    labels: Sequence[str] | None
    basis: Floats
    sd: HyperparameterDependent
    mean: HyperparameterDependent = 0.0
    column_scale: HyperparameterDependent = 1.0
    link: Callable[[Tensor], Tensor] | None = None
    initial_point: Floats | None = None
    is_in_summary: bool = True
    offset: Floats | float = 0.0
    shift: Callable[[ParameterValues], Tensor] | None = None
    is_log: Bools | None = None

    @property
    def size(self) -> int:
        return self.basis.shape[1]

    @property
    def row_names(self) -> list[str]:
        return format_row_names(self.name, self.labels)


@dataclass(frozen=True)
class ParameterSpace:
    hyperparameters: Sequence[Hyperparameter] = ()
    blocks: Sequence[CoefficientBlock] = ()

    @cached_property
    def free_hyperparameters(self) -> list[Hyperparameter]:
        return [x for x in self.hyperparameters if x.fixed_value is None]

    @cached_property
    def hyperparameter_slices(self) -> list[tuple[Hyperparameter, slice]]:
        """Each free hyperparameter, with its indices in the vector of z-scores."""
        free = self.free_hyperparameters
        return list(zip(free, build_slices([x.size for x in free]), strict=True))

    @cached_property
    def is_in_likelihood(self) -> Bools:
        """Whether the likelihood depends on each z-score."""
        free = self.free_hyperparameters
        return np.array([x.is_in_likelihood for x in free for _ in range(x.size)], dtype=bool)

    @cached_property
    def is_log(self) -> Bools:
        """Whether each coordinate of a point is the logarithm of a scaled coefficient."""
        masks = [np.zeros(x.size, bool) if x.is_log is None else x.is_log for x in self.blocks]
        return np.concatenate(masks or [np.zeros(0, bool)])

    @property
    def accepts_batches(self) -> bool:
        """Whether `compute_hyperparameters` accepts a matrix of z-scores."""
        return all(x.is_transform_batched for x in self.free_hyperparameters if x.transform)

    @property
    def hyperparameter_count(self) -> int:
        return len(self.is_in_likelihood)

    @property
    def coefficient_count(self) -> int:
        return sum(block.size for block in self.blocks)

    @cached_property
    def block_slices(self) -> list[slice]:
        """The indices of each block in a point."""
        return build_slices([block.size for block in self.blocks])

    @property
    def labels(self) -> dict[str, Sequence[str] | None]:
        """Every parameter that a fit reports, with its labels."""
        items: list[CoefficientBlock | Hyperparameter] = [*self.blocks, *self.free_hyperparameters]
        return {item.name: item.labels for item in items}

    def compute_hyperparameters(self, z_scores: Tensor) -> ParameterValues:
        """Return each hyperparameter by name, and its z-score under `{name}_z`.

        For a batch of `z_scores`, one in each row, a scalar has the shape (batch, 1).
        """
        values: ParameterValues = {
            x.name: float(x.fixed_value) for x in self.hyperparameters if x.fixed_value is not None
        }
        for item, indices in self.hyperparameter_slices:
            is_scalar = item.labels is None and z_scores.ndim == 1
            z_score = z_scores[indices.start] if is_scalar else z_scores[..., indices]
            values[f"{item.name}_z"] = z_score
            value = item.prior.transform_standard_normal(z_score)
            values[item.name] = value if item.transform is None else item.transform(value, values)
        return values

    def compute_prior_moments(self, hyperparameters: ParameterValues) -> tuple[Tensor, Tensor]:
        """Return the prior mean and standard deviation of every scaled coefficient."""

        def concatenate_blocks(values: list[HyperparameterDependent]) -> Tensor:
            pairs = zip(values, self.blocks, strict=True)
            arrays = [resolve_value(x, hyperparameters) * np.ones(block.size) for x, block in pairs]
            return get_array_namespace(*arrays).concatenate(arrays or [np.empty(0)])

        mean = concatenate_blocks([block.mean for block in self.blocks])
        return mean, concatenate_blocks([block.sd for block in self.blocks])

    def compute_initial_point(self, hyperparameters: ParameterValues) -> Floats:
        point = self.compute_prior_moments(hyperparameters)[0].copy()
        for block, indices in zip(self.blocks, self.block_slices, strict=True):
            if block.initial_point is not None:
                point[indices] = block.initial_point
        return point

    def compute_values(self, hyperparameters: ParameterValues, points: Tensor) -> ParameterValues:
        """Return all parameters by name, for `points` of shape (batch, scaled coefficient)."""
        values = dict(hyperparameters)
        for block, indices in zip(self.blocks, self.block_slices, strict=True):
            scaled = points[:, indices]
            if (is_log := block.is_log) is not None:
                exponential = get_array_namespace(scaled).exp(scaled * (1.0 * is_log))
                scaled = exponential * (1.0 * is_log) + scaled * (1.0 - is_log)
            free = scaled / resolve_value(block.column_scale, hyperparameters)
            values[block.name] = (free if block.link is None else block.link(free)) @ block.basis.T
            if np.any(block.offset):
                values[block.name] += block.offset
        return values | {x.name: values[x.name] + x.shift(values) for x in self.blocks if x.shift}

    def compute_named_draws(self, z_scores: Floats, points: Floats) -> dict[str, Floats]:
        """Return the draws by name. Both arguments have one row per draw."""
        named = {
            name: np.empty((len(points),) if labels is None else (len(points), len(labels)))
            for name, labels in self.labels.items()
        }
        groups = group_equal_rows(z_scores)
        if is_batched := self.accepts_batches and len(groups) > 1:
            groups = np.array_split(np.arange(len(points)), 1 + len(points) // _BATCH_SIZE)
        for rows in groups:
            hyperparameters = self.compute_hyperparameters(
                z_scores[rows if is_batched else rows[0]]
            )
            values = self.compute_values(hyperparameters, points[rows])
            for name, draws in named.items():
                draws[rows] = np.reshape(values[name], (-1, *draws.shape[1:]))
        return named


def group_equal_rows(matrix: Floats) -> list[np.ndarray]:
    """Return the indices of each run of consecutive equal rows."""
    changes = np.flatnonzero(np.diff(matrix, axis=0).any(axis=1)) + 1
    return np.split(np.arange(len(matrix)), changes)


def format_row_names(name: str, labels: Sequence[str] | None) -> list[str]:
    """Return a parameter's row names in the summary."""
    return [name] if labels is None else [f"{name}[{label}]" for label in labels]


def override_priors(
    hyperparameters: Sequence[Hyperparameter], priors: Mapping[str, Prior | float]
) -> list[Hyperparameter]:
    """Replace the default prior of each hyperparameter, or element of one, that `priors` names."""
    result = []
    for item in hyperparameters:
        row_names = format_row_names(item.name, item.labels)
        given = select_row_priors(priors, item.name, row_names)
        if all(x is None for x in given):
            result.append(item)
            continue
        defaults, elements = select_row_priors({item.name: item.prior}, item.name, row_names), []
        for name, prior, default in zip(row_names, given, defaults, strict=True):
            # A fixed parameter stays in the draws, where predictors read it.
            elements.append(default if prior is None else convert_to_distribution(prior))
            if default.support[0] >= 0:
                require_positive_support(name, prior)
        is_shared = elements[0].is_joint or all(x == elements[0] for x in elements)
        item = replace(item, prior=elements[0] if is_shared else IndependentPriors(tuple(elements)))
        is_fixed = all(isinstance(x, float | int) for x in given)
        result.append(replace(item, transform=None) if is_fixed else item)
    return result


def bypass_transform(item: Hyperparameter, priors: Mapping[str, Any]) -> Hyperparameter:
    """Apply an elementwise `transform` only to the elements that keep their default prior."""
    given = select_row_priors(priors, item.name, format_row_names(item.name, item.labels))
    is_default, transform = np.array([x is None for x in given], float), item.transform
    if transform is None or is_default.all():
        return item

    def transform_defaults(value: Tensor, values: ParameterValues) -> Tensor:
        return is_default * transform(value, values) + (1 - is_default) * value

    return replace(item, transform=transform_defaults if is_default.any() else None)
