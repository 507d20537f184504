"""A scalar estimate with its credible interval."""

from dataclasses import dataclass, field

import numpy as np

from bayes_gpua.arrays import Floats
from bayes_gpua.errors import ModelError
from bayes_gpua.messages import Argument


def require_level(level: float) -> None:
    if not 0 < level < 1:
        name = Argument("level", is_bare=True)
        raise ModelError(t"{name} is a probability such as 0.95, not {level}.")


def compute_interval(draws: Floats, level: float) -> Floats:
    """The lower and upper bounds of the equal-tailed interval along the first axis."""
    require_level(level)
    return np.quantile(draws, [(1 - level) / 2, (1 + level) / 2], axis=0)


@dataclass(frozen=True, eq=False)
class Estimate:
    """A scalar quantity with its posterior uncertainty.

    Attributes:
        estimate: The posterior mean, or for a plug-in "map" fit the value at the mode.
        sd: The posterior standard deviation.
        lower: The lower bound of the equal-tailed interval.
        upper: Its upper bound.
        probability_positive: The posterior probability that the quantity exceeds 0.
        level: The probability that the interval covers.
        draws: The quantity's posterior draws.
    """

    estimate: float
    sd: float
    lower: float
    upper: float
    probability_positive: float
    level: float
    draws: Floats = field(repr=False)

    @classmethod
    def of(cls, estimate: float, draws: Floats, level: float = 0.95) -> Estimate:
        """Summarize the draws of a quantity.

        Args:
            estimate: The point estimate.
            draws: The posterior draws.
            level: The probability that the interval covers.

        Returns:
            The estimate, with the standard deviation and interval of the draws.

        Raises:
            ModelError: `level` is not between 0 and 1.
        """
        lower, upper = map(float, compute_interval(draws, level))
        positive = float(np.mean(draws > 0))
        return cls(float(estimate), float(draws.std(ddof=1)), lower, upper, positive, level, draws)

    def __repr__(self) -> str:
        p = self.probability_positive
        probability = "> 0.999" if p > 0.999 else "< 0.001" if p < 0.001 else f"= {p:.3f}"
        return (
            f"{self.estimate:.3g} ({self.level:.0%} interval {self.lower:.3g} to {self.upper:.3g}; "
            f"P(above zero) {probability})"
        )
