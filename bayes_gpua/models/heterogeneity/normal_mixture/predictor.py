"""Prediction under a mixture of normals: the nodes of one normal, transformed or reweighted."""

from dataclasses import dataclass
from typing import Any

from bayes_gpua.arrays import Floats
from bayes_gpua.inference.parameters import ParameterValues
from bayes_gpua.models.heterogeneity.normal_mixture.distribution import NormalMixture
from bayes_gpua.models.heterogeneity.random_coefficients.conditional import (
    ConditionalLikelihood,
    IndividualModes,
)
from bayes_gpua.models.heterogeneity.random_coefficients.predictor import (
    RandomCoefficientsPredictor,
)
from bayes_gpua.models.heterogeneity.random_coefficients.quadrature import TasteIntegrator
from bayes_gpua.results.protocols import Draw


@dataclass(frozen=True, eq=False)
class ReweightedLikelihood:
    """A conditional likelihood times the ratio of the mixture's density to that of N(0, I)."""

    likelihood: ConditionalLikelihood
    mixture: NormalMixture

    def split_individuals(self, node_count: int) -> list[slice]:
        return self.likelihood.split_individuals(node_count)

    def evaluate(self, points: Floats, first: int = 0) -> Floats:
        return self.likelihood.evaluate(points, first) + self.mixture.compute_log_ratio(points)

    def find_modes(self, start: IndividualModes | None) -> IndividualModes:
        """Find the modes under N(0, I), around which the nodes cover every probable class."""
        return self.likelihood.find_modes(start)


class MixtureIntegrator(TasteIntegrator):
    """Reweights the adaptive nodes. Fixed nodes need `NormalMixture.reweight_nodes`."""

    def bind_values(self, values: ParameterValues) -> Any:
        mixture = NormalMixture.from_values(values, self.deviations)
        return ReweightedLikelihood(super().bind_values(values), mixture)


class NormalMixturePredictor(RandomCoefficientsPredictor):
    """A draw's `taste` follows the mixture, so training persons need no class to be predicted."""

    integrator_class = MixtureIntegrator

    def transform_nodes(self, draw: Draw, z_scores: Floats) -> Floats:
        mixture = NormalMixture.from_values(dict(draw), self.deviations)
        return mixture.transform_standard_normal(z_scores)
