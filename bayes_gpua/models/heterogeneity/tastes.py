"""Specifications of preference heterogeneity: the values of the `tastes` argument."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import ClassVar

import numpy as np

from bayes_gpua.errors import ModelError
from bayes_gpua.inference.posterior import PosteriorSpec
from bayes_gpua.io.stored_types import register_stored_type
from bayes_gpua.messages import Argument
from bayes_gpua.models.design.term import VaryingColumns
from bayes_gpua.models.heterogeneity.latent_classes.posterior import LatentClassPosterior
from bayes_gpua.models.heterogeneity.latent_classes.predictor import LatentClassPredictor
from bayes_gpua.models.heterogeneity.normal_mixture.posterior import (
    HierarchicalMixturePosterior,
    PanelMixturePosterior,
)
from bayes_gpua.models.heterogeneity.normal_mixture.predictor import NormalMixturePredictor
from bayes_gpua.models.heterogeneity.random_coefficients.posterior import (
    CrossSectionalPosterior,
    HierarchicalPosterior,
    PanelPosterior,
    RandomCoefficientPosterior,
)
from bayes_gpua.models.heterogeneity.random_coefficients.predictor import (
    RandomCoefficientsPredictor,
)
from bayes_gpua.models.likelihood.choice_posterior import ChoicePosterior
from bayes_gpua.models.likelihood.pooled_predictor import PooledPredictor
from bayes_gpua.models.specification import Specification
from bayes_gpua.models.validation import require_count, require_positive


class Tastes(Specification, ABC):
    """How coefficients differ between persons."""

    predictor_class: ClassVar[type[PooledPredictor]]
    traits: str | None = None  # A formula of person covariates, for `design.trait_columns`.
    scale: bool = False  # Whether each person has their own scale of utility.

    def select_columns(self, varying: VaryingColumns) -> VaryingColumns | None:
        """Select those of a term's `person_columns` that get random coefficients, if any."""
        return None

    @abstractmethod
    def build_posterior(self, pooled: ChoicePosterior) -> PosteriorSpec:
        """Extend the posterior of the model without heterogeneity."""


@register_stored_type("RandomTastes")
@dataclass(frozen=True, repr=False)
class RandomTastes(Tastes):
    """Random coefficients (hierarchical Bayes), drawn once per person and kept in all tasks.

    Args:
        coefficients: The random coefficients: a column such as `"price"`, a whole factor, one
            level such as `"mode[car]"`, or a scalar parameter such as `"b"`. None selects all but
            those of interactions and traits.
        lognormal: The sign of each coefficient that is lognormal, as in `{"price": -1}`. The
            summary then shows its median, and the standard deviation of its logarithm.
        correlated: Whether to learn the correlation matrix of the random coefficients.
        traits: A formula of person covariates that shift each coefficient's mean.
        scale: Whether each person's utility has a lognormal scale with median 1 (scale
            heterogeneity), so that some persons choose more consistently than others.
        classes: Makes the distribution a mixture of this many normals, from 2 to 10, with their
            own means and a common covariance. It implies `correlated`. None is one normal.

    Raises:
        ModelError: `lognormal` is not a mapping from names to 1 or -1, or `classes` is out of
            range.

    Example:
        >>> import bayes_gpua as bg
        >>> model = bg.Logit("cpu", tastes=bg.RandomTastes(["cpu"]))
        >>> list(model.fit(bg.datasets.pc(), method="map", seed=1).summary().index)
        ['w[cpu]', 'w_sd[cpu]']
    """

    coefficients: Sequence[str] | None = None
    _: KW_ONLY
    lognormal: Mapping[str, int] = field(default_factory=dict, hash=False)
    correlated: bool = False
    traits: str | None = None
    scale: bool = False
    classes: int | None = None

    def __post_init__(self) -> None:
        require_count("classes", self.classes, minimum=2, maximum=10)
        if self.classes is not None:
            object.__setattr__(self, "correlated", True)
        if self.coefficients is not None:
            names = [self.coefficients] if isinstance(self.coefficients, str) else self.coefficients
            object.__setattr__(self, "coefficients", tuple(names))
        if not isinstance(self.lognormal, Mapping) or set(self.lognormal.values()) - {1, -1}:
            raise ModelError(
                f'lognormal maps each name to its sign, as in {{"price": -1}}, '
                f"not {self.lognormal!r}."
            )
        object.__setattr__(self, "lognormal", dict(self.lognormal))

    @property
    def predictor_class(self) -> type[RandomCoefficientsPredictor]:  # type: ignore[override]
        return NormalMixturePredictor if self.classes else RandomCoefficientsPredictor

    def select_columns(self, varying: VaryingColumns) -> VaryingColumns | None:
        names = [*(self.coefficients or ()), *self.lognormal, *["scale"] * self.scale]
        is_random = np.isin(varying.labels, names) | np.isin(varying.attribute_names, names)
        is_random |= varying.is_default & (self.coefficients is None)
        return varying.select_columns(is_random) if is_random.any() else None

    def build_posterior(self, pooled: ChoicePosterior) -> RandomCoefficientPosterior:
        predictor = self.predictor_class(pooled.terms, pooled.data, new_people=True)
        # Scenarios have no observations to inspect, and `simulate` reads only the prior.
        if not (pooled.data.is_linked and pooled.data.n_choices):
            if self.classes and pooled.data.n_choices:
                raise ModelError(
                    "A mixture of normals needs several choices by each person, not one.",
                    t"Read the data with {Argument('person')}, or omit {Argument('classes')}.",
                )
            if not self.classes:
                return CrossSectionalPosterior.from_pooled(pooled, predictor)
            return PanelMixturePosterior.from_pooled(pooled, predictor)
        persons = predictor.get_observations("person")
        # With sampled tastes, a weight or a count would act as more data on that person's tastes.
        if np.allclose([persons.multiplicities, persons.weights], 1):
            hierarchical = HierarchicalMixturePosterior if self.classes else HierarchicalPosterior
            return hierarchical.from_pooled(pooled, predictor)
        panel = PanelMixturePosterior if self.classes else PanelPosterior
        return panel.from_pooled(pooled, predictor)


@register_stored_type("LatentClasses")
@dataclass(frozen=True, repr=False)
class LatentClasses(Tastes):
    """A finite mixture: each person belongs to one class, with its own coefficients, in all tasks.

    Hyperparameters are shared by the classes.

    Args:
        classes: The maximum number of classes, from 2 to 256. A class that the data do not
            support gets a share near zero.
        concentration: The parameter of the symmetric Dirichlet prior on the class shares. None
            uses 1 / `classes`, as in the paper.
        starts: The number of random restarts of variational Bayes. The best is kept, and also
            initializes NUTS.
        seed: The random seed of those restarts.

    Raises:
        ModelError: An argument is out of range.

    Example:
        >>> import bayes_gpua as bg
        >>> bg.Logit("cpu", tastes=bg.LatentClasses(3)).tastes
        LatentClasses(3, seed=0, starts=8)
    """

    classes: int
    _: KW_ONLY
    concentration: float | None = None
    starts: int = 8
    seed: int = 0

    predictor_class = LatentClassPredictor

    def __post_init__(self) -> None:
        if None in (self.classes, self.starts, self.seed):
            raise ModelError("classes, starts and seed must be whole numbers, not None.")
        require_count("classes", self.classes, minimum=2, maximum=256)
        require_count("starts", self.starts, maximum=10_000)
        require_count("seed", self.seed, minimum=0, maximum=2**63)
        require_positive("concentration", self.concentration)

    def build_posterior(self, pooled: ChoicePosterior) -> LatentClassPosterior:
        predictor = LatentClassPredictor(pooled.terms, pooled.data, new_people=True)
        return LatentClassPosterior.from_pooled(pooled, predictor)
