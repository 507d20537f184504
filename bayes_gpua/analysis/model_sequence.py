"""The models that `analyze` fits. Each baseline adds one more context-free explanation."""

import re
import sys
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cache, partial
from typing import Any, cast

import numpy as np

from bayes_gpua.backends.nutpie_sampler import import_sampling_libraries
from bayes_gpua.data.choice.choice_data import ChoiceData
from bayes_gpua.errors import FitWarning
from bayes_gpua.evaluation.information_criteria import MIN_DRAW_COUNT, Loo, compute_loo
from bayes_gpua.evaluation.parallel import JobStarter, open_thread_pool
from bayes_gpua.evaluation.predictive_checks.check import PredictiveCheck, ppc
from bayes_gpua.models.choice.gpua import GPUA
from bayes_gpua.models.choice.logit import Logit
from bayes_gpua.models.choice.multi_scale_gpua import MultiScaleGPUA
from bayes_gpua.models.choice_model import ChoiceModel
from bayes_gpua.models.features.smooth import Smooth
from bayes_gpua.models.heterogeneity.tastes import RandomTastes
from bayes_gpua.models.validation import require_count
from bayes_gpua.results.fit import Fit

LOGIT, CURVED, CONSTANTS = "logit", "curved logit", "logit with constants"
MIXED, GP_UA, MULTI_SCALE = "mixed logit", "GP_UA", "multi-scale GP_UA"
BUILT_IN_MODEL_NAMES = (LOGIT, CURVED, CONSTANTS, MIXED, GP_UA, MULTI_SCALE)

_MAX_CONSTANTS = 100
_MIN_OFFERS_PER_CONSTANT = 20
_MIN_CONSTANTS_GAIN = 2.0  # In elpd: half of the smallest significant difference.
_MAX_RANDOM_CONSTANTS = 6
_MAX_CORRELATED_COEFFICIENTS = 4
# With fewer draws, Pareto k is too noisy. The elpd's Monte Carlo error is about √(p / 2 / draws).
_PERSON_LOO_DRAW_RANGE = (200, 1000)
_PERSON_LOO_UTILITY_COUNT = 100_000_000
_LOO_VALUE_COUNT = 1_000_000  # Draws times units.
_MAX_SMOOTHED_UNITS = 1000
_REPLICATED_ROW_COUNT = 4_000_000  # Replications times rows.
_REPLICATION_RANGE = (200, 1000)  # A test at the 1% level needs over 100.
# On fewer rows, threads wait for the GIL. On more, concurrent fits could exhaust the memory.
_THREADED_ROW_COUNTS = range(5000, 1_000_000)


@dataclass
class ModelSequence:
    """Fits models to one data set with the same `settings`, and evaluates them in background jobs.

    Each job has its own random generator, so the results do not depend on the number of threads.
    """

    data: ChoiceData
    by: str
    refit: bool
    level: float
    settings: dict[str, Any]
    start_job: JobStarter = cache
    fits: dict[str, Fit[Any, Any]] = field(default_factory=dict)
    _jobs: dict[tuple[str, str], Callable[[], Any]] = field(default_factory=dict)

    @contextmanager
    def use_threads(self) -> Iterator[None]:
        """Start jobs in threads, where the data are large enough for kernels to dominate."""
        require_count("cores", cores := self.settings.get("cores"), maximum=4096)
        is_threaded = self.data.n_rows in _THREADED_ROW_COUNTS and not self.refit
        if is_threaded:
            import_sampling_libraries()  # Two threads could each see the other's partial import.
        thread_count = (cores or sys.maxsize) if is_threaded else 1
        with warnings.catch_warnings(), open_thread_pool(thread_count) as self.start_job:
            # Each fit keeps its notes, and the analysis reports those that affect its verdict.
            warnings.filterwarnings("ignore", category=FitWarning, module=re.escape(__name__))
            yield

    def fit_built_in_models(self, formula: str) -> None:
        """Fit the baselines, then a GP_UA that differs from the last of them only in context."""
        data = self.data
        # GP_UA nests the inside options, so the baselines must too, or it could win by that alone.
        shared: dict[str, Any] = {"features": Smooth(), "nest_outside": bool(data.is_outside.any())}
        self.fit_model(LOGIT, Logit(formula))
        self.fit_model(CURVED, Logit(formula, **shared))
        state = self.fits[CURVED].state
        parsed, is_attribute = state.attributes.formula, state.is_main_effect
        random_count = int((is_attribute & state.is_reported).sum())
        full_formula, random_terms = formula, None
        if _can_estimate_constants(data) and data.roles.option not in parsed.variables:
            with_constants = f"{formula} + C(`{data.roles.option}`)"
            self.fit_model(CONSTANTS, Logit(with_constants, **shared))
            if self.get_score(CONSTANTS).elpd > self.get_score(CURVED).elpd + _MIN_CONSTANTS_GAIN:
                full_formula = with_constants
                if len(data.options) <= _MAX_RANDOM_CONSTANTS or not is_attribute.any():
                    random_count += len(data.options)
                else:
                    random_terms = sorted(set(np.array(parsed.column_terms)[is_attribute].tolist()))
        if not random_count:
            # The formula has only interactions, so their coefficients are the random ones.
            random_count, random_terms = len(parsed.column_names), sorted(set(parsed.column_terms))
        correlated = data.is_panel and 1 < random_count <= _MAX_CORRELATED_COEFFICIENTS
        tastes = RandomTastes(random_terms, correlated=correlated)
        mixed = Logit(full_formula, tastes=tastes, **shared)
        if self.settings["method"] == "nuts":  # Its chains already use every core.
            self.fit_model(MIXED, mixed)
        else:
            self.report_progress(f"Fitting {MIXED}")
            get_mixed_fit = self.start_job(partial(self._run_fit, mixed))
        tastes = RandomTastes(random_terms and ["b", *random_terms], correlated=correlated)
        similarity = None if full_formula == formula else formula
        model = GPUA(full_formula, similarity=similarity, tastes=tastes if data.is_panel else None)
        self.start_checks()
        self.report_progress(f"Fitting {GP_UA}")
        gpua_fit = self._run_fit(model)
        if MIXED not in self.fits:
            self.finish_jobs()  # They may be waiting behind the mixed logit.
            self._add_fit(MIXED, get_mixed_fit())
        self._add_fit(GP_UA, gpua_fit)

    def fit_multi_scale_model(self, formula: str) -> None:
        """Fit it with GP_UA's formula and tastes, unless a new set could have an unseen label."""
        gpua, data = cast(GPUA, self.fits[GP_UA].model), self.data
        tastes = cast(Logit, self.fits[MIXED].model).tastes if gpua.tastes else None
        if 2 * np.bincount(data.option_of_row).min() > data.n_tasks:
            model = MultiScaleGPUA(gpua.formula, similarity=gpua.similarity, tastes=tastes)
        else:
            model = MultiScaleGPUA(formula, tastes=tastes)
        self.fit_model(MULTI_SCALE, model)

    def fit_model(self, name: str, model: ChoiceModel) -> None:
        self.report_progress(f"Fitting {name}")
        self._add_fit(name, self._run_fit(model))

    def start_checks(self) -> None:
        """Start the predictive checks of the fits that have none yet."""
        for name, fit in self.fits.items():
            if (name, "check") not in self._jobs:
                self._jobs[name, "check"] = self.start_job(partial(self._run_checks, fit))

    def get_score(self, name: str) -> Loo:
        return self._jobs[name, "score"]()

    def get_check(self, name: str) -> PredictiveCheck:
        return self._jobs[name, "check"]()

    def finish_jobs(self) -> None:
        """Run the waiting jobs from the last, since the other threads start from the first."""
        for job in reversed(self._jobs.values()):
            job()

    def _run_fit(self, model: ChoiceModel) -> Fit[Any, Any]:
        return model.fit(self.data, **self.settings)

    def _add_fit(self, name: str, fit: Fit[Any, Any]) -> None:
        self.fits[name] = fit
        self._jobs[name, "score"] = self.start_job(partial(self._compute_score, fit))

    def _compute_score(self, fit: Fit[Any, Any]) -> Loo:
        data, is_by_person = self.data, self.by == "person"
        # The more units, the less each one's removal matters, and the fewer draws it needs.
        unit_count = len(cast(Any, data.persons)) if is_by_person else data.n_tasks
        draws = _LOO_VALUE_COUNT // unit_count
        if is_by_person:
            affordable = _PERSON_LOO_UTILITY_COUNT // fit.predictor(new_people=True).cost
            draws = min(draws, int(np.clip(affordable, *_PERSON_LOO_DRAW_RANGE)))
        else:
            draws = min(draws, fit.affordable_draws(fit.predictor().cost))
        # From few draws, the Pareto k of nearly uniform importance ratios is only noise.
        min_smoothed_count = _MAX_SMOOTHED_UNITS if unit_count <= _MAX_SMOOTHED_UNITS else 1
        arguments = self.refit, self.settings["seed"], min_smoothed_count
        return compute_loo(fit, self.by, max(draws, MIN_DRAW_COUNT), *arguments)

    def _run_checks(self, fit: Fit[Any, Any]) -> PredictiveCheck:
        count = int(np.clip(_REPLICATED_ROW_COUNT // self.data.n_rows, *_REPLICATION_RANGE))
        return ppc(fit, level=self.level, draws=count, seed=self.settings["seed"])

    def report_progress(self, text: str) -> None:
        if self.settings["progress"]:
            print(text, file=sys.stderr)


def _can_estimate_constants(data: ChoiceData) -> bool:
    """Whether option labels recur often enough for alternative-specific constants."""
    count = len(data.options)
    has_offers = data.n_choices * float(data.sizes.mean()) / count >= _MIN_OFFERS_PER_CONSTANT
    return has_offers and data.n_rows >= 1.5 * count and count <= _MAX_CONSTANTS
