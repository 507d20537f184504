"""A mixture of normals with mean 0 and covariance I, as the prior of the standardized tastes.

The means, standard deviations and correlations of the coefficients keep their meaning, and the
mixture adds only their shape. Its density is then near enough to N(0, I) for the integration nodes
of one normal to serve, after reweighting. The classes share one covariance, so the weights vary
along fewer axes than there are classes, however many tastes there are.
"""

from dataclasses import dataclass, replace
from functools import cached_property, reduce
from itertools import product
from typing import Self

import numpy as np
from scipy.special import ndtr, ndtri, softmax

from bayes_gpua.arrays import Floats, Tensor
from bayes_gpua.errors import ModelError
from bayes_gpua.inference.parameters import Hyperparameter, ParameterValues
from bayes_gpua.inference.priors import Exponential, Normal
from bayes_gpua.kernels.kernel import get_array_namespace
from bayes_gpua.models.heterogeneity.random_coefficients.parameterization import TasteDeviations
from bayes_gpua.models.heterogeneity.random_coefficients.quadrature import QuadratureNodes

# A priori, the root-mean-square length of a class's offset, in within-class standard deviations.
_PRIOR_DISTANCE = 2.5


@dataclass(frozen=True, eq=False)
class NormalMixture:
    """The distribution at one draw. `tastes` have the shape (..., taste, point).

    Attributes:
        shares: Shape (class,).
        centers: The class means, of shape (class, taste).
        covariance: The covariance within each class.
        class_count: The length of `shares`, which may be symbolic.
    """

    shares: Tensor
    centers: Tensor
    covariance: Tensor
    class_count: int

    @classmethod
    def from_values(cls, values: ParameterValues, deviations: TasteDeviations) -> Self:
        """Read the parameters. `population_share` is set where `class_share` selects a segment."""
        count, size = deviations.tastes.classes, deviations.taste_count
        shifts, shares = values["class_shift"].reshape((count, size)), values["class_share"]
        factor = deviations.compute_covariance_factor(values)
        centers = get_array_namespace(factor, shifts).linalg.solve(factor, shifts.T).T
        between = _compute_covariance(centers, values.get("population_share", shares))
        return cls(shares / shares.sum(), centers, np.eye(size) - between, count)

    @cached_property
    def natural_parameters(self) -> tuple[Tensor, Tensor, Tensor]:
        """Each class's intercept and slopes in its log density, and the common precision."""
        xp = get_array_namespace(self.covariance)
        precision = xp.linalg.inv(self.covariance)
        slopes = self.centers @ precision
        log_determinant = xp.log(xp.linalg.cholesky(self.covariance).diagonal()).sum()
        intercepts = xp.log(self.shares) - 0.5 * (slopes * self.centers).sum(axis=1)
        return intercepts - log_determinant, slopes, precision

    def compute_offsets(self) -> Floats:
        """Compute the centers in within-class standard deviations. `class_shift` maps them back."""
        return np.linalg.solve(np.linalg.cholesky(self.covariance), self.centers.T).T

    def compute_log_ratio(self, tastes: Tensor) -> Tensor:
        """Compute the log density less that of N(0, I). Shape: (..., point)."""
        logits = self._compute_logits(tastes)
        by_class = [logits[..., index, :] for index in range(self.class_count)]
        quadratic = ((self.natural_parameters[2] @ tastes - tastes) * tastes).sum(axis=-2)
        return reduce(get_array_namespace(logits).logaddexp, by_class) - 0.5 * quadratic

    def reweight_nodes(self, nodes: QuadratureNodes) -> QuadratureNodes:
        """Convert integration nodes for N(0, I) to nodes for this distribution."""
        return replace(nodes, log_weights=nodes.log_weights + self.compute_log_ratio(nodes.points))

    def compute_ratio_gradient(self, tastes: Floats) -> Floats:
        """Differentiate `compute_log_ratio` in `tastes`."""
        _, slopes, precision = self.natural_parameters
        return slopes.T @ self.compute_membership(tastes) - precision @ tastes + tastes

    def compute_membership(self, tastes: Floats) -> Floats:
        """Compute class probabilities given the tastes. Shape: (..., class, point)."""
        return softmax(self._compute_logits(tastes), axis=-2)

    def compute_statistics(self, tastes: Floats, weights: Floats) -> Floats:
        """Compute each individual's expected coefficients of the flattened `natural_parameters`.

        Args:
            tastes: Integration nodes, of shape (individual, taste, node).
            weights: Their posterior probabilities, of shape (individual, node).
        """
        membership = self.compute_membership(tastes) * weights[:, None]
        second_moments = (tastes * weights[:, None]) @ tastes.mT
        parts = membership.sum(axis=2), membership @ tastes.mT, -0.5 * second_moments
        return np.hstack([x.reshape(len(tastes), -1) for x in parts])

    def transform_standard_normal(self, z_scores: Floats) -> Floats:
        """Map N(0, I) to this distribution, so that equally weighted nodes remain so.

        The first coordinate's quantile selects the class, and its remainder is standardized again.
        """
        if np.linalg.eigvalsh(self.covariance)[0] <= 0:
            raise ModelError(
                "class_shift implies more variance between the classes than the standard "
                "deviations and correlations allow in total. Reduce it."
            )
        quantiles, bounds = ndtr(z_scores[..., 0, :]), np.append(0, np.cumsum(self.shares))
        classes = np.searchsorted(bounds[1:-1], quantiles)
        within = (quantiles - bounds[classes]) / (self.shares[classes] + 1e-300)
        z_scores = z_scores.copy()
        z_scores[..., 0, :] = ndtri(within.clip(1e-6, 1 - 1e-6))
        return self.centers[classes].mT + np.linalg.cholesky(self.covariance) @ z_scores

    def _compute_logits(self, tastes: Tensor) -> Tensor:
        intercepts, slopes, _ = self.natural_parameters
        return intercepts[:, None] + slopes @ tastes


def build_mixture_hyperparameters(deviations: TasteDeviations) -> list[Hyperparameter]:
    """Build `class_share`, uniform on the simplex, and `class_shift`, in the data's units."""
    size = deviations.taste_count
    classes = [str(index + 1) for index in range(deviations.tastes.classes)]

    def standardize_offsets(offsets: Tensor, values: ParameterValues) -> Tensor:
        xp, offsets = get_array_namespace(offsets), offsets.reshape((len(classes), size))
        offsets = offsets - values["class_share"] @ offsets
        total = np.eye(size) + _compute_covariance(offsets, values["class_share"])
        centers = xp.linalg.solve(xp.linalg.cholesky(total), offsets.T)
        return (deviations.compute_covariance_factor(values) @ centers).T.ravel()

    labels = [f"{index}, {taste}" for index, taste in product(classes, deviations.labels)]
    prior = Normal(0, _PRIOR_DISTANCE / np.sqrt(size))
    shares = Hyperparameter("class_share", Exponential(1), transform=lambda x, _: x / x.sum())
    shifts = Hyperparameter("class_shift", prior, labels=labels, transform=standardize_offsets)
    return [replace(shares, labels=classes), shifts]


def _compute_covariance(points: Tensor, shares: Tensor) -> Tensor:
    centered = points - shares @ points / shares.sum()
    return (centered.T * shares) @ centered / shares.sum()
