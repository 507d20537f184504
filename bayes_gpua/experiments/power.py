"""Power analysis: the sample size needed to detect a context effect.

The planned study is simulated from a GP_UA whose context effect has an assumed size.
"""

import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import product
from numbers import Real
from typing import Any, Self

import numpy as np
import pandas as pd
from scipy.stats import binomtest

from bayes_gpua.data.choice.choice_data import ChoiceData
from bayes_gpua.errors import ChoiceDataError, FitWarning, ModelError, NotIdentifiedError
from bayes_gpua.evaluation.parallel import run_jobs
from bayes_gpua.experiments.evaluation import read_design_table
from bayes_gpua.io.tables import convert_to_frame, make_unique_name
from bayes_gpua.models.base import assign_parameter_values
from bayes_gpua.models.choice.gpua import GPUA
from bayes_gpua.models.choice_model import ChoiceModel
from bayes_gpua.models.design.encoder_state import EncoderState
from bayes_gpua.models.features.linear import Linear
from bayes_gpua.models.heterogeneity.tastes import RandomTastes
from bayes_gpua.models.validation import require_count, require_positive
from bayes_gpua.postestimation.answer import Answer
from bayes_gpua.postestimation.context.context_effect import context_effect
from bayes_gpua.postestimation.root_finding import find_nearest_roots
from bayes_gpua.results.fit import Fit
from bayes_gpua.results.protocols import Draw

_MAX_CHOICES = 10_000_000
_MAP_DRAWS = 500
_STRENGTH_GRID = np.linspace(-5, 5, 201)  # In utility. The PC compromise experiment has 0.34.
_SD_PARAMETERS = ("b_sd", "w_sd", "outside_sd")
_POSITIVE_PARAMETERS = ("eta", "xi", "nest_scale")


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Power(Answer):
    """The result of `power`.

    Attributes:
        table: A row for each assumed `effect` and number of `persons`. `choices` is the size of a
            study. `power` is the share of studies that detect the effect, with the Wilson interval
            `lower` to `upper`. `estimate` is their mean estimate, and `margin` the mean half-width
            of their intervals.
        question: A description of the effect.
        level: The probability of each interval.
        unfamiliar: Always empty: a power analysis does not extrapolate from training data.
        notes: How the studies were fitted, and how many of them failed.
        studies: A row for each study: `effect, persons, estimate, lower, upper, detected`.
    """

    studies: pd.DataFrame

    def needed(self, power: float = 0.8) -> pd.Series:
        """Find the required sample size for each effect.

        Args:
            power: The statistical power to reach.

        Returns:
            The smallest simulated number of persons that reaches `power`, as do all larger ones.
            NaN if there is none.

        Raises:
            ModelError: If `power` is not between 0 and 1.
        """
        if not 0 < power < 1:
            raise ModelError(f"power must be a probability such as 0.8, not {power}.")
        is_sufficient = (self.table["power"] >= power)[::-1].groupby("effect").cummin()
        sizes = is_sufficient.index.to_frame()["persons"].where(is_sufficient)
        return sizes.groupby(level="effect").min()

    def _format_findings(self) -> list[str]:
        return [
            f"An effect of {effect:g} reaches 80% power at "
            + ("none of these sizes." if pd.isna(size) else f"{size:,.0f} persons.")
            for effect, size in self.needed().items()
            if effect
        ]

    def _build_display_table(self) -> pd.DataFrame:
        return self.table.round(3)


def power(
    model: str | ChoiceModel,
    line_ups: Any,
    *,
    effect: float | Sequence[float],
    target: Any,
    competitor: Any,
    added: Any,
    persons: int | Sequence[int],
    tasks_each: int | None = None,
    options: Any = None,
    parameters: Mapping[str, Any] | None = None,
    repeats: int = 100,
    level: float = 0.95,
    method: str = "map",
    seed: int | None = 0,
    n_jobs: int | None = None,
    **settings: Any,
) -> Power:
    """Estimate by simulation the power of a planned study to detect a context effect.

    Choices are simulated from GP_UA with linear features, with b solved to give the assumed effect.
    A study detects it if the interval of `context_effect` excludes zero and has the effect's sign.
    For an effect of 0 either sign counts, which gives the false-positive rate.

    Args:
        model: The context model that each study fits, or a formula for the default `GPUA`.
        line_ups: The planned choice sets, each once: a long table with `task` and `option`
            columns, a design of `generate_design`, or `ChoiceData`, whose responses, persons and
            weights are ignored.
        effect: The assumed change in target / (target + competitor) when `added` is offered too,
            or several values.
        target: The label of the target option.
        competitor: The label of the competitor.
        added: The label of the added option, such as a decoy.
        persons: The sample size, or several.
        tasks_each: The number of tasks per person. Choice sets are assigned round-robin. By
            default one or, for a design with a `version` column, the tasks of one version.
        options: The choice set in which the effect is measured, as for `context_effect`.
        parameters: Other true values, as for `simulate`: `{"w[price]": -0.1, "w_sd[price]": 0.05,
            "xi": 2}`. By default coefficients are 0 for everyone, and η and ξ are at their prior
            medians.
        repeats: The number of simulated studies for each effect and sample size.
        level: The probability of each interval, in the studies and in the result.
        method: The inference method of each study, as for `model.fit`.
        seed: The random seed.
        n_jobs: The number of studies to run in parallel, as in joblib. It does not affect the
            result.
        **settings: Further arguments of `model.fit`, such as `draws`.

    Returns:
        The power for each effect and sample size, and the result of every study.

    Raises:
        ChoiceDataError: If `line_ups` lacks a column, or has multi-stage responses.
        ModelError: If an argument is invalid, or GP_UA cannot give `effect` for these options.
        NotIdentifiedError: If the choice sets cannot identify a context effect.

    Example:
        >>> import bayes_gpua as bg
        >>> model = bg.GPUA("cpu", features=bg.Linear(), eta=0.1, xi=1)
        >>> roles = {"target": "C", "competitor": "B", "added": "D"}
        >>> result = bg.power(model, bg.datasets.pc(), effect=0.2, persons=2000, repeats=5, **roles)
        >>> result.table["power"].tolist()
        [1.0]
    """
    model = GPUA(model) if isinstance(model, str) else model
    if not (isinstance(model, ChoiceModel) and model.has_context):
        raise ModelError(
            'model must be a formula, or an unfitted model of context such as GPUA("price"), not a '
            f"{type(model).__name__}."
        )
    design = read_study_design(line_ups)
    if tasks_each is None:
        has_versions = not isinstance(line_ups, ChoiceData) and "version" in design.frame.columns
        tasks_each = design.n_tasks // design.frame["version"].nunique() if has_versions else 1
    effects, sizes = _parse_effects(effect), _parse_sizes(persons, tasks_each, design.n_tasks)
    require_count("repeats", repeats or 0, maximum=100_000)
    query = {"target": target, "competitor": competitor, "added": added}
    query |= {"options": options, "level": level}
    settings = {"progress": False, "draws": _MAP_DRAWS if method == "map" else None} | settings
    fit_model: Any = partial(model.fit, method=method, **settings)
    # One fit to equal shares raises any error in the design or the query before the simulation.
    with warnings.catch_warnings(action="ignore", category=FitWarning):
        context_effect(fit_model(design.with_counts(~design.is_phantom), seed=0), **query)
    processes = DataGeneratingProcess.from_effects(model, design, parameters or {}, effects, query)
    entropy = np.random.SeedSequence(seed).entropy

    def run_study(process: DataGeneratingProcess, size: int, repeat: int) -> list[float]:
        # The seed depends only on these, so adding other studies does not change this one.
        rng = np.random.default_rng(np.random.SeedSequence(entropy, spawn_key=(size, repeat)))
        try:
            data = process.simulate_study(size, tasks_each, rng)
            result = context_effect(fit_model(data, seed=int(rng.integers(2**32))), **query)
        except NotIdentifiedError:
            return [np.nan] * 3
        return [result.estimate, result.lower, result.upper]

    jobs = [partial(run_study, *x) for x in product(processes, sizes, range(repeats))]
    conditions = product(effects, np.repeat(sizes, repeats))
    studies = pd.DataFrame(conditions, columns=["effect", "persons"])
    studies[["estimate", "lower", "upper"]] = run_jobs(jobs, n_jobs, "In study {}")
    studies["detected"] = studies.eval("(lower > 0 and effect >= 0) or (upper < 0 and effect <= 0)")
    table = studies.groupby(["effect", "persons"]).apply(_summarize_studies, level)
    table.insert(0, "choices", tasks_each * table.index.get_level_values("persons"))

    notes = [f'Each row is {repeats:,} simulated studies, fitted by method="{method}".']
    if failed_count := int(studies["estimate"].isna().sum()):
        notes.append(f"{failed_count:,} studies could not be fitted, and count as non-detections.")
    if tasks_each == 1:
        notes.append(
            "With one choice per person, taste heterogeneity can produce the same shift. To "
            "separate it from context, raise tasks_each."
        )
    question = f"Power to detect the effect of {added} on {target}'s share against {competitor}"
    return Power(question=question, table=table, level=level, notes=tuple(notes), studies=studies)


def _parse_effects(effect: Any) -> list[float]:
    effects = np.ravel(effect).tolist()
    if not effects or not all(isinstance(x, Real) and -1 < float(x) < 1 for x in effects):
        raise ModelError(
            f"effect is a change in share between -1 and 1, as 0.05 for 5 points, not {effect!r}."
        )
    return sorted(set(map(float, effects)))


def _parse_sizes(persons: Any, tasks_each: int, set_count: int) -> list[int]:
    require_count("tasks_each", tasks_each or 0, maximum=10_000)
    sizes = np.ravel(persons).tolist() or [0]
    for size in sizes:
        require_count("persons", size or 0, minimum=2, maximum=_MAX_CHOICES // tasks_each)
    if min(sizes) * tasks_each < set_count:
        raise ModelError(
            f"{min(sizes):,} persons with tasks_each={tasks_each} cannot cover {set_count:,} "
            "choice sets. Raise persons or tasks_each, or give fewer line_ups."
        )
    return sorted(set(sizes))


def _summarize_studies(studies: pd.DataFrame, level: float) -> pd.Series:
    test = binomtest(int(studies["detected"].sum()), len(studies))
    lower, upper = test.proportion_ci(level, "wilson")
    row = {"power": test.statistic, "lower": lower, "upper": upper}
    margin = (studies["upper"] - studies["lower"]).mean() / 2
    return pd.Series(row | {"estimate": studies["estimate"].mean(), "margin": margin})


def read_study_design(line_ups: Any) -> ChoiceData:
    """Return the planned choice sets, without responses, persons or weights."""
    if not isinstance(line_ups, ChoiceData):
        frame = convert_to_frame(line_ups)
        if not {"task", "option"} <= set(frame.columns):
            raise ChoiceDataError(
                'line_ups needs a row for each option of each choice set, with the columns "task" '
                'and "option". For other names, read it with ChoiceData.from_long first.'
            )
        if "version" not in frame.columns:
            return ChoiceData.from_long(frame, task="task", option="option")
        frame, is_outside = read_design_table(frame)
        frame["task"] = frame.groupby(["version", "task"]).ngroup()
        frame["option"] = frame["option"].astype(object).mask(is_outside, "none")
        frame, outside = frame.sort_values("task"), "none" if is_outside.any() else None
        return ChoiceData.from_long(frame, task="task", option="option", outside=outside)
    if line_ups.answer_of_task is not None:
        raise ChoiceDataError("line_ups has multi-stage responses. Give one task per choice set.")
    design = line_ups.with_counts(None)
    return replace(design, roles=replace(design.roles, person=None, weight=None))


def _assign_tasks(design: ChoiceData, person_count: int, tasks_each: int) -> ChoiceData:
    """Assign the choice sets to persons round-robin."""
    indices = np.arange(person_count * tasks_each) % design.n_tasks
    if tasks_each == 1:
        # Aggregated: a placeholder count on each set's first available option gives its size.
        rows = np.where(design.is_phantom, design.n_rows, np.arange(design.n_rows))
        first_rows = np.minimum.reduceat(rows, design.starts[:-1])
        return design.with_counts(np.bincount(first_rows[indices], minlength=design.n_rows))
    tasks = design.subset(indices)
    task, person = (make_unique_name(name, design.frame) for name in ("trial", "person"))
    frame = tasks.frame.assign(**{task: tasks.task_of_row, person: tasks.task_of_row // tasks_each})
    return replace(tasks, frame=frame, roles=replace(tasks.roles, task=task, person=person))


@dataclass(frozen=True)
class DataGeneratingProcess:
    """A GP_UA with linear features, scaled on the study design, and its true parameters."""

    model: GPUA
    state: EncoderState
    design: ChoiceData
    parameters: Draw

    @classmethod
    def from_effects(
        cls,
        analysis_model: ChoiceModel,
        design: ChoiceData,
        parameters: Mapping[str, Any],
        effects: list[float],
        query: Mapping[str, Any],
    ) -> list[Self]:
        """For each effect, solve `context_effect(**query) == effect` for the b nearest to zero."""
        if "b" in parameters:
            raise ModelError("b follows from effect=. Leave it out of parameters=.")
        has_tastes = any(str(name).startswith(_SD_PARAMETERS) for name in parameters)
        model = GPUA(
            analysis_model.formula,
            features=Linear(),
            similarity=analysis_model.similarity_formula,
            tastes=RandomTastes() if has_tastes else None,
        )
        posterior = model.build_posterior(design)
        space, state = posterior.space, posterior.state
        z_scores = np.zeros(space.hyperparameter_count)
        prior_mean, _ = space.compute_prior_moments(space.compute_hyperparameters(z_scores))
        medians = space.compute_named_draws(z_scores[None], prior_mean[None])
        draw = {name: x[0] * (name not in _SD_PARAMETERS) for name, x in medians.items()}
        assign_parameter_values(draw, model, posterior, parameters)
        for name, values in draw.items():
            if not np.isfinite(values).all():
                raise ModelError(f"parameters= must give {name} as finite numbers, not {values}.")
            if name in (*_SD_PARAMETERS, *_POSITIVE_PARAMETERS):
                require_positive(name, float(values.min()), allow_zero=name in _SD_PARAMETERS)

        # Each candidate for b is one draw of a synthetic fit, which `context_effect` evaluates.
        per_b = model.build_predictor(state, design).compute_context_strengths(draw | {"b": 1.0})
        grid = _STRENGTH_GRID / max(per_b["b"], 1e-12)
        draws = {name: np.full((1, len(grid), *x.shape), x) for name, x in draw.items()}
        samples = posterior.label_draws(draws | {"b": grid[None]})
        curve = context_effect(Fit(model, state, design, samples, "map", []), **query).draws
        roots = find_nearest_roots(grid, curve - np.array(effects)[:, None])
        if np.isnan(roots).any():
            raise ModelError(
                f"GP_UA cannot give an effect of {effects[np.isnan(roots).argmax()]:g} here: these "
                f"options allow {curve.min():.3f} to {curve.max():.3f}. The effect is a change in "
                "target / (target + competitor). Assume a smaller one, or give xi in parameters=."
            )
        return [cls(model, state, design, draw | {"b": b}) for b in roots]

    def simulate_study(self, size: int, tasks_each: int, rng: np.random.Generator) -> ChoiceData:
        """Simulate the choices of `size` new individuals."""
        tasks = _assign_tasks(self.design, size, tasks_each)
        predictor = self.model.build_predictor(self.state, tasks, new_people=True)
        return predictor.simulate(self.parameters, rng)
