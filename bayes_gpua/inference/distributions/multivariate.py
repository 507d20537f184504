"""Joint priors of a vector parameter. Their methods take the vector on the last axis."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy.special import gammaln

from bayes_gpua.arrays import Floats, Tensor
from bayes_gpua.inference.priors import IndependentPriors, Prior
from bayes_gpua.io.stored_types import register_stored_type
from bayes_gpua.kernels.kernel import get_array_namespace


@dataclass(frozen=True, eq=False, repr=False)
class JointPrior(Prior):
    name: str

    is_joint = True

    @property
    def is_bounded(self) -> bool:
        return bool(np.isfinite(self.support).any())

    def __repr__(self) -> str:
        return f"<{self.name} of {self.size} elements>"


@register_stored_type("EllipticalPrior")
@dataclass(frozen=True, eq=False, repr=False)
class EllipticalPrior(JointPrior):
    """mean + factor · x, where x is standard normal or, given `nu`, multivariate Student t.

    Attributes:
        innovations: For a Student t, independent t's with nu, nu + 1, ... degrees of freedom.
    """

    mean: Floats
    factor: Floats
    nu: float | None = None
    innovations: IndependentPriors | None = None

    @property
    def size(self) -> int:
        return len(self.mean)

    @property
    def support(self) -> tuple[float, float]:
        return -np.inf, np.inf

    def transform_standard_normal(self, z: Tensor) -> Tensor:
        if self.nu and self.innovations:
            # Each element is a Student t given the earlier ones, whose squares set its scale.
            t, xp = self.innovations.transform_standard_normal(z), get_array_namespace(z)
            degrees = self.nu + np.arange(self.size)
            growth = xp.exp(_sum_earlier_elements(xp.log1p(t**2 / degrees), self.size))
            z = t * xp.sqrt(growth * self.nu / degrees)
        return self.mean + z @ self.factor.T

    def compute_log_density(self, value: Tensor) -> Tensor:
        inverse, rank, log_determinant = self._decomposition
        distance = (((value - self.mean) @ inverse.T) ** 2).sum(axis=-1)
        if (nu := self.nu) is None:
            return -0.5 * (distance + rank * np.log(2 * np.pi)) - log_determinant
        constant = gammaln((nu + rank) / 2) - gammaln(nu / 2) - rank / 2 * np.log(nu * np.pi)
        log_kernel = -(nu + rank) / 2 * get_array_namespace(value).log1p(distance / nu)
        return log_kernel + constant - log_determinant

    @cached_property
    def _decomposition(self) -> tuple[Floats, int, float]:
        """The pseudo-inverse, rank and log pseudo-determinant: a zero-sum normal is singular."""
        rank = int(np.linalg.matrix_rank(self.factor, rtol=1e-14))
        log_determinant = np.log(np.linalg.svdvals(self.factor)[:rank]).sum()
        return np.linalg.pinv(self.factor, rtol=1e-14), rank, float(log_determinant)


@register_stored_type("DirichletPrior")
@dataclass(frozen=True, eq=False, repr=False)
class DirichletPrior(JointPrior):
    """A Dirichlet by stick breaking. The last z-score has no effect.

    Attributes:
        remainders: For each element but the last, the Beta fraction that it leaves to later ones.
    """

    concentrations: Floats
    remainders: IndependentPriors

    @property
    def size(self) -> int:
        return len(self.concentrations)

    @property
    def support(self) -> tuple[float, float]:
        return 0.0, 1.0

    def transform_standard_normal(self, z: Tensor) -> Tensor:
        xp, padding = get_array_namespace(z), np.eye(self.size - 1, self.size)
        remainders = self.remainders.transform_standard_normal(z @ padding.T)
        available = xp.exp(_sum_earlier_elements(xp.log(remainders) @ padding, self.size))
        return available * (1 - remainders @ padding)

    def compute_log_density(self, value: Tensor) -> Tensor:
        a = self.concentrations
        log_kernel = ((a - 1) * get_array_namespace(value).log(value)).sum(axis=-1)
        return log_kernel + gammaln(a.sum()) - gammaln(a).sum()


def _sum_earlier_elements(x: Tensor, size: int) -> Tensor:
    return x @ np.triu(np.ones((size, size)), 1)
