"""Any choice model applied to rankings, as successive choices among the remaining items."""

from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np

from bayes_gpua.arrays import Bools, Floats, compute_offsets
from bayes_gpua.data.choice.choice_data import ChoiceData
from bayes_gpua.data.ranking.ranking_data import RankingData
from bayes_gpua.data.ranking.stages import explode_rankings
from bayes_gpua.errors import ModelError
from bayes_gpua.models.design.utility_terms import UtilityModel
from bayes_gpua.models.features.linear import Linear
from bayes_gpua.models.likelihood.ranking.predictor import RankingPredictor
from bayes_gpua.results.protocols import Draw, ModelState, ObservedData


def convert_to_choices(data: ObservedData, model: UtilityModel) -> ChoiceData:
    """Explode rankings into one choice task for each stage. Other data are returned unchanged."""
    if not isinstance(data, RankingData):
        return data
    if data.tie_sizes:
        raise ModelError(
            f"Some rankings have ties, which {model} does not support. Use PlackettLuce without "
            "tastes, Thurstone or Mallows, or remove those rankings."
        )
    if data.is_worst.any() and not (_is_context_free(model) and isinstance(model.features, Linear)):
        raise ModelError(
            f"{model} does not define the choice of the worst item. For best-worst answers use "
            "PlackettLuce with linear features, which may have tastes."
        )
    return explode_rankings(data)


def sample_rankings_by_worth(
    data: RankingData, log_worth: Floats, rng: np.random.Generator
) -> RankingData:
    """Sample all the stages at once, by sorting on each row's `log_worth` plus Gumbel noise."""
    score = log_worth + rng.gumbel(size=data.n_rows)
    if data.is_worst.any():
        is_best = score == np.maximum.reduceat(score, data.starts[:-1])[data.ranking_of_row]
        score = np.where(is_best, np.inf, log_worth - rng.gumbel(size=data.n_rows))
    return data.sorted_by(score)


class SequentialChoicePredictor(RankingPredictor):
    """Predicts rankings through a choice model's predictor of their stages."""

    def __init__(
        self, model: UtilityModel, state: ModelState, data: RankingData, new_people: bool
    ) -> None:
        super().__init__(data)
        self.model, self.state, self.new_people = model, state, new_people
        self.choice_predictor = self._build_choice_predictor(convert_to_choices(data, model))
        if model.tastes is not None:
            self.compute_person_coefficients = self.choice_predictor.compute_person_coefficients

    @property
    def cost(self) -> int:
        return int(self.choice_predictor.cost)

    def compute_log_probabilities(self, draw: Draw) -> Floats:
        return self.compute_log_likelihood(draw)

    def compute_log_likelihood(self, draw: Draw, by: str = "choice") -> Floats:
        self._get_person_index(by)  # Validates `by` and the data.
        return self.choice_predictor.compute_log_likelihood(draw, by)

    def simulate(self, draw: Draw, rng: np.random.Generator) -> RankingData:
        data, predictor = self.expanded_data, self._first_stage_predictor
        # With one seed for all stages, a new individual has the same tastes throughout a ranking.
        seed = rng.integers(2**63)

        def sample_log_worths(predictor: Any) -> Floats:
            probabilities = predictor.sample_probabilities(draw, np.random.default_rng(seed))
            return np.log(probabilities + 1e-300)

        if _is_context_free(self.model):
            return sample_rankings_by_worth(data, sample_log_worths(predictor), rng)
        score, is_remaining = np.full(data.n_rows, -np.inf), np.ones(data.n_rows, bool)
        for stage in range(data.place_of_row.max()):
            predictor = self._build_stage_predictor(is_remaining) if stage else predictor
            tasks, rows = predictor.data, np.flatnonzero(is_remaining)
            utility = sample_log_worths(predictor) + rng.gumbel(size=len(rows))
            is_best = utility == np.maximum.reduceat(utility, tasks.starts[:-1])[tasks.task_of_row]
            chosen = rows[is_best & (tasks.sizes > 1)[tasks.task_of_row]]
            score[chosen], is_remaining[chosen] = -stage, False
        return data.sorted_by(score)

    @cached_property
    def _first_stage_predictor(self) -> Any:
        return self._build_stage_predictor(np.ones(self.expanded_data.n_rows, bool))

    def _build_stage_predictor(self, is_remaining: Bools) -> Any:
        """Bind the model to the remaining rows of `expanded_data`, with a task for each ranking."""
        data = self.expanded_data
        tasks = replace(
            data.line_ups,
            frame=data.frame[is_remaining].reset_index(drop=True),
            starts=compute_offsets(np.bincount(data.ranking_of_row[is_remaining])),
            answer_of_task=np.arange(data.n_rankings),
            source=None,
        )
        return self._build_choice_predictor(tasks)

    def _build_choice_predictor(self, tasks: ChoiceData) -> Any:
        return self.model.build_predictor(self.state, tasks, new_people=self.new_people)


def _is_context_free(model: UtilityModel) -> bool:
    """Return whether an item's utility is independent of the other remaining items."""
    return model.is_linear and not model.has_context
