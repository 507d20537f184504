"""Predictors of rankings, where an observation is a whole ranking or a person."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NoReturn

import numpy as np

from bayes_gpua.arrays import Floats, Ints, Tensor, compute_offsets, concatenate_ranges
from bayes_gpua.data.choice.choice_data import ChoiceData
from bayes_gpua.data.ranking.ranking_data import RankingData
from bayes_gpua.data.ranking.rows import check_row_count
from bayes_gpua.errors import ChoiceDataError
from bayes_gpua.inference.parameters import ParameterValues
from bayes_gpua.inference.posterior import PosteriorSpec
from bayes_gpua.models.validation import require_observation_unit
from bayes_gpua.results.protocols import Draw, Observations, ObservedData, Predictor


class RankingPredictor(ABC):
    """The base of every `Predictor` that is bound to `RankingData`."""

    def __init__(self, data: RankingData) -> None:
        self.data = data

    @property
    def cost(self) -> int:
        return self.data.n_rows

    @abstractmethod
    def compute_log_probabilities(self, draw: Draw) -> Floats:
        """Compute the log probability of each ranking in `data`."""

    @abstractmethod
    def simulate(self, draw: Draw, rng: np.random.Generator) -> RankingData:
        """Sample a new order for each ranking in `expanded_data`."""

    def get_observations(self, by: str = "choice") -> Observations:
        data, person = self.data, self._get_person_index(by)
        if person is None:
            counts, index = data.times.astype(np.int64), np.arange(data.n_rankings)
        else:
            counts, index = np.ones(person.max() + 1, np.int64), person
        return Observations(counts, np.ones(len(counts)), index[data.ranking_of_row])

    def compute_log_likelihood(self, draw: Draw, by: str = "choice") -> Floats:
        log_probs, person = self.compute_log_probabilities(draw), self._get_person_index(by)
        if person is None:
            return log_probs
        return np.bincount(person, self.data.times * log_probs).astype(float)

    @cached_property
    def expanded_data(self) -> RankingData:
        """`data` with each ranking repeated by its count."""
        return self.data.one_each()

    def _get_person_index(self, by: str) -> Ints | None:
        require_observation_unit(by)
        require_observed_rankings(self.data)
        return self.data.person_of_ranking if by == "person" else None


class UniqueRankingPredictor(RankingPredictor):
    """Evaluates each ranking of `unique_data` once. `unique_index` maps those of `data` to them."""

    def __init__(self, data: RankingData, *, deduplicate: bool = True) -> None:
        super().__init__(data)
        self.unique_data, self.unique_index = (
            data.distinct if deduplicate else (data, np.arange(data.n_rankings))
        )

    @abstractmethod
    def evaluate_unique(self, values: Draw) -> Tensor:
        """Compute each unique ranking's log probability, from arrays or PyTensor variables."""

    def compute_log_probabilities(self, draw: Draw) -> Floats:
        return self.evaluate_unique(draw)[self.unique_index]

    @property
    def expanded_unique_index(self) -> Ints:
        """For each ranking of `expanded_data`, its index in `unique_data`."""
        return np.repeat(self.unique_index, self.data.times.astype(np.int64))


@dataclass(frozen=True, eq=False, kw_only=True)
class RankingPosterior(PosteriorSpec):
    """A posterior whose likelihood is that of `predictor`."""

    predictor: UniqueRankingPredictor

    def compute_log_likelihood(self, values: ParameterValues) -> Tensor:
        return (self.predictor.evaluate_unique(values) * self.predictor.unique_data.times).sum()

    def declare_observations(self, values: ParameterValues) -> None:
        """Add the observed variable `ranking`, with a row of ranks for each observation."""
        from bayes_gpua.inference.named_variables import declare_dims, declare_responses

        predictor, observed = self.predictor, _tabulate_ranks(self.predictor.expanded_data)

        def compute_log_likelihoods(values: ParameterValues) -> Tensor:
            return predictor.evaluate_unique(values)[predictor.expanded_unique_index]

        def draw_rankings(values: Draw, rng: np.random.Generator) -> Ints:
            draw = {name: np.ravel(x) if np.size(x) > 1 else x for name, x in values.items()}
            return _tabulate_ranks(predictor.simulate(draw, rng))

        items = predictor.data.items
        is_complete = predictor.data.sizes.min() == len(items)
        slots = [str(x) for x in items] if is_complete else range(observed.shape[1])
        dims = declare_dims({"observation": range(len(observed)), "offered_item": slots})
        declare_responses("ranking", observed, dims, values, compute_log_likelihoods, draw_rankings)


def _tabulate_ranks(data: RankingData) -> Ints:
    """Return each offered item's rank from 1, in item order, with 0 if unranked and as padding."""
    ranking, ranks = data.ranking_of_row, np.zeros((data.n_rankings, data.sizes.max()), np.int64)
    by_item = np.lexsort([data.item_of_row, ranking])
    slots = np.arange(data.n_rows) - data.starts[ranking]
    ranks[ranking, slots] = ((data.place_of_row + 1) * ~data.is_unranked)[by_item]
    return ranks


@dataclass(frozen=True, eq=False)
class FirstChoicePredictor:
    """A `ChoicePredictor` of the item that is ranked first in each choice set, given no tie."""

    data: ChoiceData
    compute_log_weights: Callable[[Draw], Floats]
    cost: int

    def compute_probabilities(self, draw: Draw) -> Floats:
        starts, task = self.data.starts[:-1], self.data.task_of_row
        log_weights = self.compute_log_weights(draw)
        weights = np.exp(log_weights - np.maximum.reduceat(log_weights, starts)[task])
        return weights / np.add.reduceat(weights, starts)[task]

    def approximate_probabilities(self, draw: Draw) -> Floats:
        return self.compute_probabilities(draw)

    def compute_node_probabilities(self, draw: Draw) -> tuple[Floats, Floats]:
        return np.ones((1, 1)), self.compute_probabilities(draw)[None]

    def compute_context_strengths(self, draw: Draw) -> dict[str, float]:
        return {}

    def _reject_choice_data(self, *_: Any, **__: Any) -> NoReturn:
        raise ChoiceDataError("This model scores and simulates rankings only. Pass RankingData.")

    get_observations = compute_log_likelihood = simulate = simulate_counts = _reject_choice_data


def bind_predictor(
    factory: Callable[[RankingData], RankingPredictor], data: ObservedData
) -> Predictor:
    """Apply `factory` to rankings, or use it to predict the first choice in each choice set."""
    if isinstance(data, RankingData):
        return factory(data)
    predictor = factory(_build_first_choice_rankings(data))
    return FirstChoicePredictor(data, predictor.compute_log_probabilities, predictor.cost)


def _build_first_choice_rankings(data: ChoiceData) -> RankingData:
    """For each row, build the ranking in which it is first and the rest of its task is unranked."""
    task, rows = data.task_of_row, np.arange(data.n_rows)
    sizes = data.sizes[task]
    check_row_count(int(sizes.sum()), "Predict for fewer choice sets at a time.")
    starts, position = compute_offsets(sizes), concatenate_ranges(np.zeros_like(sizes), sizes)
    first_row, task_size = np.repeat(data.starts[task], sizes), np.repeat(sizes, sizes)
    rotated_rows = first_row + (np.repeat(rows, sizes) - first_row + position) % task_size
    frame = data.frame[[data.roles.option]].astype("category").take(rotated_rows)
    is_unranked = (position > 0) & (task_size > 2)
    return RankingData(frame, data.roles, starts, np.minimum(position, 1), is_unranked, None)


def require_rankings(model: object, data: object) -> None:
    if not isinstance(data, RankingData):
        raise ChoiceDataError(
            f"{type(model).__name__} needs RankingData, not a {type(data).__name__}. Use "
            "RankingData.from_orders, .from_long or .from_ranks, or read_preflib."
        )


def require_observed_rankings(data: RankingData) -> None:
    if data.counts is None:
        raise ChoiceDataError("The data hold choice sets but no rankings. Read them with rank=.")
