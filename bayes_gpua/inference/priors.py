"""The distributions that `priors=` accepts and a saved fit can store.

Each is a transform of a standard normal, so every hyperparameter has the same geometry for the
optimizer and the sampler. `distributions/` converts a PyMC distribution to the same form.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, fields
from functools import cached_property
from typing import Any, ClassVar

import numpy as np
import scipy.special

from bayes_gpua.arrays import Ints, Tensor
from bayes_gpua.errors import ModelError, format_truncated_list
from bayes_gpua.io.stored_types import register_stored_type
from bayes_gpua.kernels.kernel import get_array_namespace, is_symbolic


class Prior(ABC):
    """A continuous distribution, as a differentiable function of standard normal z-scores."""

    __dataclass_fields__: ClassVar[dict[str, Any]]
    is_joint: ClassVar[bool] = False  # Whether the elements on the last axis are dependent.

    @abstractmethod
    def transform_standard_normal(self, z: Tensor) -> Tensor:
        """Map a standard normal value to the same quantile of this prior.

        Args:
            z: A number, an array or a PyTensor variable.

        Returns:
            The quantile, with the shape of `z`.
        """

    @abstractmethod
    def compute_log_density(self, value: Tensor) -> Tensor:
        """Compute the normalized log density.

        Args:
            value: An array or a PyTensor variable, inside the support.

        Returns:
            The log density of each element or, for a joint prior, of each vector.
        """

    @property
    def elements(self) -> Sequence[Prior]:
        """The prior of each element. A single one applies to every element of a parameter."""
        return [self]

    @property
    def size(self) -> int:
        """The number of elements."""
        return len(self.elements)

    @property
    def support(self) -> tuple[float, float]:
        """The range of all elements, less the tails beyond a z-score of 8."""
        ends = [x.transform_standard_normal(np.array([-8.0, 8.0])) for x in self.elements]
        return float(np.min(ends)), float(np.max(ends))

    @property
    def is_bounded(self) -> bool:
        """Whether the support has an end, which the quantiles of some element approach."""
        z_scores = np.array([[-8.0, 8.0], [-7.0, 7.0], [-1.0, 1.0]])
        quantiles = np.array([x.transform_standard_normal(z_scores) for x in self.elements])
        outer, inner = np.abs(np.diff(quantiles, axis=1)).swapaxes(0, 1)
        return bool((outer < 0.01 * inner).any())

    @property
    def is_degenerate(self) -> bool:
        """Whether the prior stands for a number, as `convert_to_distribution` makes it."""
        lower, upper = self.support
        return upper - lower < 1e-8 * (abs(lower + upper) or 2) < np.inf

    def __eq__(self, other: Any) -> bool:
        return type(self) is type(other) and all(
            np.array_equal(getattr(self, x.name), getattr(other, x.name)) for x in fields(self)
        )

    def __hash__(self) -> int:
        return hash(type(self))


class _ParametricPrior(Prior):
    """Each argument is a number, or a sequence with one for each element of a vector parameter."""

    @property
    def elements(self) -> Sequence[Prior]:
        """The prior of each element. A single one applies to every element of a parameter."""
        arguments = np.column_stack(np.broadcast_arrays(*vars(self).values())).tolist()
        return [type(self)(*x) for x in arguments]


@register_stored_type("Normal")
@dataclass(frozen=True)
class Normal(_ParametricPrior):
    """A normal prior.

    Args:
        mean: The mean, in the units that the summary uses for the parameter.
        sd: The standard deviation. For a vector parameter, either may list a value per element.

    Raises:
        ModelError: If `mean` or `sd` is not finite, or `sd` is not positive.

    Example:
        >>> import bayes_gpua as bg
        >>> bg.Logit("cpu", priors={"w[cpu]": bg.Normal(0, 0.1)}).priors
        {'w[cpu]': Normal(mean=0, sd=0.1)}
    """

    mean: float
    sd: float

    def __post_init__(self) -> None:
        _validate_arguments(self, "a finite mean and sd > 0", lambda mean, sd: sd > 0)

    def transform_standard_normal(self, z: Tensor) -> Tensor:
        return np.asarray(self.mean) + np.asarray(self.sd) * z

    def compute_log_density(self, value: Tensor) -> Tensor:
        z = (value - np.asarray(self.mean)) / np.asarray(self.sd)
        return compute_normal_log_density(z) - np.log(self.sd)


@register_stored_type("LogNormal")
@dataclass(frozen=True)
class LogNormal(_ParametricPrior):
    """A lognormal prior, for a positive parameter.

    Args:
        median: The median, in the units that the summary uses for the parameter.
        sd: The standard deviation of the parameter's logarithm.

    Raises:
        ModelError: If `median` or `sd` is not positive and finite.
    """

    median: float
    sd: float

    def __post_init__(self) -> None:
        _validate_arguments(self, "median > 0 and sd > 0", lambda *both: np.minimum(*both) > 0)

    def transform_standard_normal(self, z: Tensor) -> Tensor:
        return np.asarray(self.median) * get_array_namespace(z).exp(np.asarray(self.sd) * z)

    def compute_log_density(self, value: Tensor) -> Tensor:
        log_value = get_array_namespace(value).log(value)
        return Normal(np.log(self.median), self.sd).compute_log_density(log_value) - log_value


@register_stored_type("Exponential")
@dataclass(frozen=True)
class Exponential(_ParametricPrior):
    """An exponential prior, for a positive parameter that may be near zero.

    Args:
        mean: The mean, which is the reciprocal of the rate.

    Raises:
        ModelError: If `mean` is not positive and finite.
    """

    mean: float

    def __post_init__(self) -> None:
        _validate_arguments(self, "mean > 0", lambda mean: mean > 0)

    def transform_standard_normal(self, z: Tensor) -> Tensor:
        return -np.asarray(self.mean) * get_array_namespace(z).log(_compute_normal_cdf(-z))

    def compute_log_density(self, value: Tensor) -> Tensor:
        return -value / np.asarray(self.mean) - np.log(self.mean)


@register_stored_type("Uniform")
@dataclass(frozen=True)
class Uniform(_ParametricPrior):
    """A uniform prior on an interval.

    Args:
        lower: The lower bound.
        upper: The upper bound.

    Raises:
        ModelError: If a bound is not finite, or `lower` is not less than `upper`.
    """

    lower: float
    upper: float

    def __post_init__(self) -> None:
        _validate_arguments(self, "finite bounds with lower < upper", np.less)

    def transform_standard_normal(self, z: Tensor) -> Tensor:
        return np.asarray(self.lower) + np.subtract(self.upper, self.lower) * _compute_normal_cdf(z)

    def compute_log_density(self, value: Tensor) -> Tensor:
        return 0 * value - np.log(np.subtract(self.upper, self.lower))


@register_stored_type("IndependentPriors")
@dataclass(frozen=True, repr=False)
class IndependentPriors(Prior):
    """A scalar prior of any kind for each element on the last axis."""

    priors: tuple[Prior, ...]

    @property
    def elements(self) -> Sequence[Prior]:
        return self.priors

    def transform_standard_normal(self, z: Tensor) -> Tensor:
        return self._apply_by_prior(lambda prior, x: prior.transform_standard_normal(x), z)

    def compute_log_density(self, value: Tensor) -> Tensor:
        return self._apply_by_prior(lambda prior, x: prior.compute_log_density(x), value)

    def _apply_by_prior(self, function: Callable[[Prior, Tensor], Tensor], x: Tensor) -> Tensor:
        if len(self._groups) == 1:
            return function(self.priors[0], x)
        parts = [function(prior, x[..., indices]) for prior, indices in self._groups]
        order = np.argsort(np.concatenate([indices for _, indices in self._groups]))
        return get_array_namespace(x).concatenate(parts, axis=-1)[..., order]

    @cached_property
    def _groups(self) -> list[tuple[Prior, Ints]]:
        return group_equal_priors(dict(enumerate(self.priors)))

    def __repr__(self) -> str:
        return f"[{format_truncated_list(map(repr, self.priors))}]"


def group_equal_priors(priors: Mapping[int, Prior]) -> list[tuple[Prior, Ints]]:
    """Return each distinct prior with its keys, so that it is evaluated once for all of them."""
    groups: dict[Prior, list[int]] = {}
    for index, prior in priors.items():
        groups.setdefault(prior, []).append(index)
    return [(prior, np.array(indices)) for prior, indices in groups.items()]


def convert_to_distribution(prior: Prior | float) -> Prior:
    """Replace a number by a normal whose standard deviation is negligible."""
    return prior if isinstance(prior, Prior) else Normal(prior, 1e-9 * (abs(prior) or 1))


def require_positive_support(name: str, prior: Prior | float | None) -> None:
    if prior is not None and convert_to_distribution(prior).support[0] < 0:
        raise ModelError(
            f"{name} is positive, but its prior {prior} is not. Use a LogNormal or a HalfNormal, "
            "or pm.Truncated.dist(..., lower=0)."
        )


def compute_normal_log_density(z: Tensor) -> Tensor:
    return -0.5 * (z**2 + np.log(2 * np.pi))


def _compute_normal_cdf(z: Tensor) -> Tensor:
    special = get_array_namespace(z) if is_symbolic(z) else scipy.special
    return 0.5 * special.erfc(-z * 0.5**0.5)


def select_row_priors(priors: Mapping[str, Any], name: str, row_names: Sequence[str]) -> list[Any]:
    """Return each row's scalar entry of `priors`: its own, or that of `name`, or None.

    Every row of a joint prior has the whole prior.
    """
    shared = _split_prior(priors.get(name), name, row_names)
    is_joint = getattr(priors.get(name), "is_joint", False)
    if is_joint and (rows := [row for row in row_names if row in priors and row != name]):
        raise ModelError(f"{name} has a joint prior, so {rows[0]} cannot have its own. Omit one.")
    pairs = zip(row_names, shared, strict=True)
    return [_split_prior(priors[row], row, [row])[0] if row in priors else x for row, x in pairs]


def _split_prior(prior: Any, name: str, row_names: Sequence[str]) -> list[Any]:
    if not isinstance(prior, Prior):
        return [prior] * len(row_names)
    if prior.size != len(row_names) and (prior.size > 1 or prior.is_joint):
        raise ModelError(
            f"The prior on {name} has {prior.size} elements. Give one, or one for each of "
            f"{format_truncated_list(row_names)}."
        )
    return [*prior.elements] * (len(row_names) // len(prior.elements))


def _validate_arguments(prior: Prior, requirement: str, is_valid: Callable[..., Any]) -> None:
    """Check the arguments, and store sequences as tuples so that `prior` stays hashable."""
    try:
        arrays = np.array(np.broadcast_arrays(*vars(prior).values()))
        is_accepted = arrays.ndim < 3 and arrays.size and np.isfinite(arrays).all()
    except TypeError, ValueError:
        is_accepted, requirement = False, "numbers, or sequences of numbers of one length"
    if not (is_accepted and np.all(is_valid(*arrays))):
        raise ModelError(f"{prior} is not a distribution: it needs {requirement}.")
    for name, array in zip(vars(prior), arrays, strict=True):
        if array.ndim:
            object.__setattr__(
                prior, name, tuple(array.tolist()) if array.size > 1 else array.item()
            )
