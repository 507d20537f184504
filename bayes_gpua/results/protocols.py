"""The interfaces through which a `Fit` uses its model."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol, runtime_checkable

import numpy as np

from bayes_gpua.arrays import Arrays, Floats, Ints
from bayes_gpua.data.choice.choice_data import ChoiceData
from bayes_gpua.data.ranking.ranking_data import RankingData
from bayes_gpua.inference.draws import Draws

# One draw of every parameter, by the names and in the units of the posterior.
type Draw = Mapping[str, Any]
# `LotteryData` is a subclass of `ChoiceData`.
type ObservedData = ChoiceData | RankingData


class ModelState(Protocol):
    """What a model learned from its training data, apart from the parameters."""

    @property
    def variables(self) -> Sequence[str]:
        """The columns of the user's table that the model reads."""


@dataclass(frozen=True, eq=False)
class Observations:
    """The unique observations of a data set. Identical ones are computed once.

    Attributes:
        multiplicities: How many observations each unique one represents.
        weights: The survey weight of each unique observation.
        index_by_row: For each row of the data, the unique observation of those who chose it, or −1.
    """

    multiplicities: Ints
    weights: Floats
    index_by_row: Ints


class Predictor(Protocol):
    """A model bound to one data set."""

    @property
    def cost(self) -> int:
        """The approximate number of utilities computed for one draw."""

    def get_observations(self, by: str = "choice") -> Observations:
        """The observations, by "choice" (for rankings, the whole ranking) or by "person"."""

    def compute_log_likelihood(self, draw: Draw, by: str = "choice") -> Floats:
        """One weighted value a unique observation. By person, tastes are integrated out."""

    def simulate(self, draw: Draw, rng: np.random.Generator) -> Any:
        """The data with simulated responses."""


@runtime_checkable
class ChoicePredictor(Predictor, Protocol):
    """A predictor of choices, whose results have one entry for each row of the data."""

    def compute_probabilities(self, draw: Draw) -> Floats:
        """The probability that each option is chosen, averaged over unknown tastes."""

    def approximate_probabilities(self, draw: Draw) -> Floats:
        """The same, without the costly correction of their integration error."""

    def compute_node_probabilities(self, draw: Draw) -> tuple[Floats, Floats]:
        """The weights and probabilities at the integration nodes of `compute_probabilities`.

        Shapes: (node, row or 1) and (node, row). A node has the same tastes in every task.
        """

    def simulate_counts(self, draw: Draw, rng: np.random.Generator) -> Floats:
        """How many chose each option in one replication."""

    def compute_context_strengths(self, draw: Draw) -> dict[str, float]:
        """Each scalar context parameter times the within-task sd of its column."""


class PredictiveModel(Protocol):
    """The part of `Model` that a fit and the functions of a fit use."""

    def build_predictor(self, state: Any, data: Any, *, new_people: bool = False) -> Predictor: ...

    def add_prior_draws(self, state: Any, draws: Draws) -> Draws: ...

    def compute_draw_shifts(self, state: Any, draws: Draw) -> dict[str, Floats]: ...

    def describe_prior(
        self, data: Any, draws: Arrays, count: int, rng: np.random.Generator
    ) -> tuple[Arrays, Arrays]: ...

    def select_required_columns(self, state: Any, data: Any) -> Any: ...

    def import_draws(self, data: Any, idata: Any, name: str, seed: int | None) -> Any: ...

    def fit(self, data: Any, *, method: str, seed: int | None, progress: bool) -> Any: ...
