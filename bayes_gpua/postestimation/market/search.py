"""Maximize expected earnings over a discrete space, by enumeration, screening or local search."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from itertools import batched
from typing import ClassVar

import numpy as np

from bayes_gpua.arrays import Floats
from bayes_gpua.postestimation.market.revenue import RevenueModel, RevenueScenarios
from bayes_gpua.postestimation.simulator import extrapolation
from bayes_gpua.postestimation.simulator.market import MAX_DRAW_COST, Market

LISTED_CANDIDATE_COUNT = 10
_BATCH_ROW_COUNT = 200_000
_SCREENING_DRAW_COUNT = 32
_MIN_SCREENING_TASK_COUNT = 8
_MIN_SCREENING_PERSON_COUNT = 400  # A person's task has one taste vector, and not 128 nodes.
_FINALIST_COUNT_RANGE = (50, 200)
_BEAM_WIDTH = 4
_MIN_DRAW_COUNT = 400

# Candidates (candidate, ...), their estimates (candidate,) and draws (candidate, draw).
type Scores = tuple[np.ndarray, Floats, Floats]


class SearchSpace(ABC):
    """The feasible candidates. Each is an array, and a batch stacks them on the first axis.

    Attributes:
        noun: The name of a candidate in messages.
        max_cost: The utility evaluations for screening, and again for the final comparison.
        has_new_rows: Whether candidates change attributes, and not only the options offered.
    """

    noun: ClassVar[str]
    max_cost: ClassVar[int]
    has_new_rows: ClassVar[bool] = False

    @property
    @abstractmethod
    def count(self) -> int:
        """The number of candidates, or an upper bound."""

    @property
    def density(self) -> float:
        """The fraction of the market's options that a candidate offers."""
        return 1.0

    @abstractmethod
    def enumerate_candidates(self) -> np.ndarray: ...

    @abstractmethod
    def select_starts(self, rng: np.random.Generator) -> np.ndarray: ...

    @abstractmethod
    def find_neighbours(self, candidate: np.ndarray) -> np.ndarray: ...

    @abstractmethod
    def build_scenarios(self, model: RevenueModel, candidates: np.ndarray) -> RevenueScenarios: ...

    def drop_infeasible(self, market: Market, candidates: np.ndarray) -> np.ndarray:
        return candidates

    def compute_cost(self, market: Market) -> int:
        """Count the utility evaluations for one candidate under one draw."""
        return round(self.density * len(market.frame)) * market.row_cost


@dataclass(frozen=True, eq=False)
class SearchResult:
    """The candidates of the final comparison, best first.

    Attributes:
        model: The model of that comparison, whose tasks may be a sample.
        draws: Each candidate's earnings, of shape (draw, candidate).
        is_exact: Whether every candidate was compared, on all the tasks.
    """

    model: RevenueModel
    candidates: np.ndarray
    estimates: Floats
    draws: Floats
    is_exact: bool
    notes: tuple[str, ...]


def run_search(
    space: SearchSpace, model: RevenueModel, max_draws: int, extrapolate: bool
) -> SearchResult:
    """Compare all candidates if that is affordable, and otherwise the finalists of a screening."""
    draw_count, search = min(max_draws, model.market.fit.n_draws), _Search(space, extrapolate)
    cost = space.count * space.compute_cost(model.market) * draw_count
    if is_exhaustive := cost <= space.max_cost:
        candidates = space.enumerate_candidates()
        method = f"Exact: all {{:,}} {space.noun}s were compared."
    else:
        candidates, method = search.select_finalists(model)
        max_cost = max(space.max_cost // _MIN_DRAW_COUNT, MAX_DRAW_COST * space.has_new_rows)
        copy_count = len(candidates) * space.density
        model = model.subsample_tasks(copy_count, space.has_new_rows, max_cost=max_cost)
        draw_budget = space.max_cost // (len(candidates) * space.compute_cost(model.market))
        draw_count = min(draw_count, max(draw_budget, _MIN_DRAW_COUNT))
    candidates, estimates, draws = search.score_candidates(model, candidates, draw_count)
    order = np.argsort(-estimates, kind="stable")
    is_exact = is_exhaustive and model.market.population_size is None
    notes = (method.format(len(candidates)), *search.notes)
    return SearchResult(model, candidates[order], estimates[order], draws[order].T, is_exact, notes)


class _Search:
    """Scores candidates, and records those that it skips because they extrapolate."""

    def __init__(self, space: SearchSpace, extrapolate: bool) -> None:
        self.space, self.extrapolate = space, extrapolate
        self.skipped_count, self.reasons = 0, dict[str, None]()

    @property
    def notes(self) -> tuple[str, ...]:
        note = f"{self.skipped_count:,} {self.space.noun}s were excluded as unlike the training "
        note += f"data (see extrapolate=): {'; '.join(self.reasons)}."
        return (note,) if self.skipped_count else ()

    def score_candidates(
        self,
        model: RevenueModel,
        candidates: np.ndarray,
        draw_count: int,
        *,
        allow_empty: bool = False,
    ) -> Scores:
        """Score the candidates that are feasible and, if required, within the training support."""
        space, market = self.space, model.market
        candidates = space.drop_infeasible(market, candidates)
        row_limit = int(_BATCH_ROW_COUNT // (space.density * len(market.frame)))
        batch_size = 1 + min(row_limit, MAX_DRAW_COST // space.compute_cost(market))
        scores = [(candidates[:0], np.empty(0), np.empty((0, draw_count)))]
        for batch in map(np.array, batched(candidates, batch_size, strict=False)):
            scenarios = space.build_scenarios(model, batch)
            if not self.extrapolate and (flags := scenarios.flags).is_extrapolated.any():
                self.skipped_count += int(flags.is_extrapolated.sum())
                self.reasons |= dict.fromkeys(flags.get_reasons())
                if not len(batch := batch[~flags.is_extrapolated]):
                    continue
                scenarios = space.build_scenarios(model, batch)
            estimates, draws = scenarios.evaluate_draws(scenarios.predict_revenue, draw_count)
            scores.append((batch, estimates, draws.T))
        if len(scores) == 1 and not allow_empty:
            subject = f"{space.noun} tried"
            raise extrapolation.build_extrapolation_error(subject, tuple(self.reasons))
        return _concatenate_scores(*scores)

    def select_finalists(self, model: RevenueModel) -> tuple[np.ndarray, str]:
        """Screen on a few draws. Return the finalists, and a note with a field for their count."""
        space, market = self.space, model.market
        draw_count = min(_SCREENING_DRAW_COUNT, market.fit.n_draws)
        limit = np.clip(MAX_DRAW_COST // space.compute_cost(market), *_FINALIST_COUNT_RANGE)
        copy_count = min(space.count, 10**9) * space.density * draw_count
        is_personal = market.person_column is not None
        min_tasks = _MIN_SCREENING_PERSON_COUNT if is_personal else _MIN_SCREENING_TASK_COUNT
        limits = {"max_cost": space.max_cost // 2, "min_tasks": min_tasks}
        model = model.subsample_tasks(copy_count, space.has_new_rows, **limits)
        if space.count * space.compute_cost(model.market) * draw_count <= space.max_cost:
            candidates = space.enumerate_candidates()
            candidates, estimates, draws = self.score_candidates(model, candidates, draw_count)
            method = f"all {len(candidates):,} {space.noun}s were screened on {draw_count} draws"
        else:
            candidates, estimates, draws = self._run_local_search(model, draw_count)
            method = (
                f"a better {space.noun} may exist. A local search screened {len(candidates):,} of "
                f"the {space.count:,}, on {draw_count} draws"
            )
        if model.market.population_size:
            method += f" and {model.market.task_count} combinations of task and person traits"
        # A candidate can be best in some draw if its gap to the best is few standard deviations.
        gap_sd = (draws - draws[estimates.argmax()]).std(axis=1) + 1e-300
        z_scores = (estimates.max() - estimates) / gap_sd
        z_scores[np.argsort(-estimates)[:LISTED_CANDIDATE_COUNT]] = -1
        finalists = np.sort(np.argsort(z_scores)[:limit])
        coverage = np.isin(draws.argmax(axis=0), finalists).mean()
        return candidates[finalists], (
            f"Not exact: {method}. The final comparison is among {{:,}} finalists, which included "
            f"the best in {coverage:.0%} of those draws."
        )

    def _run_local_search(self, model: RevenueModel, draw_count: int) -> Scores:
        """From the starts, score the neighbours of the best candidates until none is new."""
        starts = np.unique(self.space.select_starts(np.random.default_rng(0)), axis=0)
        visited = {row.tobytes() for row in starts}
        scores = self.score_candidates(model, starts, draw_count)
        while True:
            beam = scores[0][np.argsort(-scores[1])[:_BEAM_WIDTH]]
            neighbours = {row.tobytes(): row for x in beam for row in self.space.find_neighbours(x)}
            if not (unvisited := [row for key, row in neighbours.items() if key not in visited]):
                return scores
            visited |= neighbours.keys()
            new = self.score_candidates(model, np.array(unvisited), draw_count, allow_empty=True)
            scores = _concatenate_scores(scores, new)


def _concatenate_scores(*scores: Scores) -> Scores:
    candidates, estimates, draws = map(np.concatenate, zip(*scores, strict=True))
    return candidates, estimates, draws
