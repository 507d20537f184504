"""PSIS-LOO and WAIC: estimates of the expected log predictive density (elpd) of new data."""

import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from math import ceil
from typing import Any, cast

import numpy as np
from arviz_stats import ELPDData, ELPDDataLOO

from bayes_gpua.arrays import Floats
from bayes_gpua.errors import FitWarning, ModelError
from bayes_gpua.evaluation import pointwise
from bayes_gpua.evaluation.cross_validation.scoring import cross_validate
from bayes_gpua.evaluation.cross_validation.splitting import Split, count_choice_sets, splits
from bayes_gpua.evaluation.parallel import map_in_threads
from bayes_gpua.evaluation.pointwise import ObservationIndex, get_observation_name
from bayes_gpua.inference.methods.map_estimation import DEFAULT_DRAW_COUNT
from bayes_gpua.inference.posterior import SamplerSettings
from bayes_gpua.io.tables import format_count
from bayes_gpua.kernels.softmax import log_mean_exp
from bayes_gpua.messages import Argument, Message
from bayes_gpua.models.base import Model
from bayes_gpua.models.choice_model import ChoiceModel
from bayes_gpua.models.validation import require_count
from bayes_gpua.results.batches import PredictionBatches
from bayes_gpua.results.fit import Fit, require_fit
from bayes_gpua.results.protocols import Predictor

MIN_DRAW_COUNT = 100
_MAX_SCREENED_VALUES = 10_000_000  # Draws times units. With more, the posterior is near normal.
_MAX_SET_FOLDS = 10
_MIN_THREADED_COST = 1_000_000  # With fewer utilities for each draw, threads wait for the GIL.
_MAX_WAIC_VARIANCE = 0.4  # The reliability limit of Vehtari, Gelman and Gabry (2017).


@dataclass(kw_only=True, repr=False)
class _CriterionDetails:
    """The fields that `Loo` and `Waic` add to ArviZ's results."""

    is_approximate: bool
    warning_message: str | None
    notes: list[str]
    observation_index: ObservationIndex = field(compare=False)

    def __str__(self) -> str:
        lines = [super().__str__().rstrip(), "", *self.notes, self.warning_message or ""]
        return "\n".join(lines).rstrip()


@dataclass(kw_only=True, repr=False)
class Loo(_CriterionDetails, ELPDDataLOO):
    """The result of `loo`: ArviZ's `ELPDDataLOO`, without the importance weights.

    Attributes:
        elpd: The expected log predictive density, summed over observations.
        se: The standard error of `elpd`.
        p: The effective number of parameters.
        elpd_i: The elpd of each observation.
        pareto_k: Each observation's Pareto k: 0 after a refit, and NaN if it was not smoothed.
        good_k: The highest reliable Pareto k for this number of draws.
        n_samples: The number of draws used.
        n_data_points: The number of observations.
        scale: Always "log".
        warning: Whether some Pareto k is too high.
        warning_message: The reason for `warning`, or None.
        is_approximate: Whether the fit's draws only approximate the posterior.
        notes: The approximations that were applied, such as thinning.
        observation_index: The observations' order, by which `compare` pairs two results.
        observed: Inherited from ArviZ and unset, like those below.
        approx_posterior: Unset: no correction for an approximate posterior is applied.
        log_weights: Unset, to save memory.
        log_jacobian: Unset.
        p_loo_i: Unset.
        influence_pareto_k: Unset.
        n_eff_i: Unset.
    """


@dataclass(kw_only=True, repr=False)
class Waic(_CriterionDetails, ELPDData):
    """The result of `waic`: ArviZ's `ELPDData`, on the log scale.

    Attributes:
        elpd: The expected log predictive density, summed over observations.
        se: The standard error of `elpd`.
        p: The effective number of parameters.
        elpd_i: The elpd of each observation.
        n_samples: The number of draws used.
        n_data_points: The number of observations.
        scale: Always "log".
        warning: Whether the posterior variance of some log-likelihood exceeds 0.4.
        warning_message: The reason for `warning`, or None.
        is_approximate: Whether the fit's draws only approximate the posterior.
        notes: The approximations that were applied, such as thinning.
        observation_index: The observations' order, by which `compare` pairs two results.
        observed: Inherited from ArviZ, and None.
        good_k: None: WAIC has no Pareto k.
        pareto_k: None.
    """

    kind = "waic"


def loo(
    fit: Fit,
    *,
    by: str = "choice",
    draws: int | None = None,
    refit: bool = False,
    seed: int | None = 0,
) -> Loo:
    """Estimate leave-one-out cross-validation by Pareto-smoothed importance sampling (PSIS-LOO).

    Args:
        fit: A fit of any model, with at least 100 draws.
        by: "choice" leaves out one choice or ranking, even from aggregated counts. "person" leaves
            out all of one person's choices, and integrates out that person's coefficients.
            "set" leaves out every task with the same options, by refitting on up to 10 folds.
        draws: The number of posterior draws to use. By default all, thinned to no fewer than 400
            where the likelihood is expensive. By "set", it is the number that each refit takes.
        refit: Refit the model without each observation whose Pareto k is too high. By "set", refit
            with the fit's own method instead of "map".
        seed: The random seed of those refits.

    Returns:
        The elpd, its standard error, and the pointwise values and Pareto k diagnostics.

    Raises:
        ModelError: If `by` or `draws` is invalid, if `fit` is not a `Fit` or has too few draws,
            or if its data have only one observation.

    Warns:
        FitWarning: If some Pareto k is too high and `refit` is false.

    Example:
        >>> import bayes_gpua as bg
        >>> fit = bg.Logit("cpu").fit(bg.datasets.pc(), method="map", seed=0)
        >>> bg.loo(fit).n_data_points
        1088
    """
    (result,) = compute_loos([fit], by, draws, refit, seed)
    if result.warning_message:
        warnings.warn(result.warning_message, FitWarning, stacklevel=2)
    return result


def waic(fit: Fit, *, by: str = "choice", draws: int | None = None) -> Waic:
    """Compute the widely applicable information criterion (WAIC), on the log scale.

    Args:
        fit: A fit of any model, with at least 100 draws.
        by: The observation unit, "choice" or "person", as for `loo`.
        draws: The number of posterior draws to use, as for `loo`.

    Returns:
        The elpd, its standard error and the pointwise values.

    Raises:
        ModelError: If `by` or `draws` is invalid, if `fit` is not a `Fit` or has too few draws,
            or if its data have only one observation.

    Warns:
        FitWarning: If the posterior variance of some observation's log-likelihood exceeds 0.4.
    """
    result = compute_waic(fit, by, draws)
    if result.warning_message:
        warnings.warn(result.warning_message, FitWarning, stacklevel=2)
    return result


def compute_loos(
    fits: Sequence[Fit[Any, Any]], by: str, draws: int | None, refit: bool, seed: int | None
) -> list[Loo]:
    """As `loo` on each of `fits`, with the same folds, and without issuing the warning."""
    if by != "set":
        return [compute_loo(fit, by, draws, refit, seed) for fit in fits]
    folds = split_choice_sets(fits, seed)
    return [compute_loo_by_set(fit, folds, draws, refit, seed) for fit in fits]


def compute_loo(
    fit: Fit,
    by: str,
    draws: int | None,
    refit: bool,
    seed: int | None,
    min_smoothed_count: int | None = None,
) -> Loo:
    """As `loo` by choice or by person, without issuing the warning."""
    likelihood = _PointwiseLogLikelihood(fit, by, draws)
    r_eff = 1.0 if fit.found.optimum else fit.summary()["ess"].mean() / likelihood.draw_count
    compute_terms = partial(
        pointwise.compute_psis_loo,
        draw_count=likelihood.draw_count,
        r_eff=float(np.fmin(r_eff, 1)),
        batch_count=len(likelihood.batches),
        min_count=min_smoothed_count,
    )
    index, (lppd, elpd, pareto_k) = likelihood.reduce_over_draws(compute_terms)
    lppd, elpd = lppd / likelihood.scale, elpd / likelihood.scale
    if np.isnan(pareto_k).any():
        likelihood.notes.append(
            f"The importance ratios of {_count_observations(index, np.isnan(pareto_k))} are "
            "nearly uniform, so they were not smoothed and have no Pareto k."
        )
    good_k, message = min(1 - 1 / np.log10(likelihood.draw_count), 0.7), None
    unreliable = np.flatnonzero(pareto_k > good_k).tolist()
    affected = _count_observations(index, unreliable)
    if len(unreliable) and refit:
        elpd[unreliable] = [likelihood.refit_without_unit(index, x, seed) for x in unreliable]
        pareto_k[unreliable] = 0  # ArviZ's convention for refitted observations.
        likelihood.notes.append(f"The model was fitted again for {affected} with a high Pareto k.")
    elif len(unreliable):
        message = Message(
            f"Pareto k is above {good_k:.2f} for {affected} of {len(index.unit_index):,}, so LOO "
            "may overestimate this model's elpd.",
            t"Pass {Argument('refit', True)} for exact values, at the cost of "
            t"{format_count(len(unreliable), 'more fit')}.",
        )
    fields = likelihood.build_result_fields(index, lppd, elpd, message, ddof=1)
    return Loo(**fields, good_k=good_k, pareto_k=index.expand_to_observations(pareto_k))


def split_choice_sets(
    fits: Sequence[Fit[Any, Any]], seed: int | None, max_fold_count: int = _MAX_SET_FOLDS
) -> list[Split]:
    """Split the fits' data into folds of whole choice sets, as any of their columns define them."""
    for fit in fits:
        require_fit(fit)
    data, variables = fits[0].data, {name for fit in fits for name in fit.state.variables}
    attributes = sorted(variables & {*data.frame}) or None
    if (set_count := count_choice_sets(data, attributes)) < 2:
        remedy = t"Use {Argument('by', 'choice')}."
        raise ModelError("The data have only one choice set, so none can be left out.", remedy)
    fold_count = min(set_count, max_fold_count)
    return splits(data, by="set", folds=fold_count, seed=seed, attributes=attributes)


def compute_loo_by_set(
    fit: Fit, folds: Sequence[Split], draws: int | None, refit: bool, seed: int | None
) -> Loo:
    """Refit the model on `folds`, since PSIS cannot approximate leaving out a whole choice set."""
    require_count("draws", draws, minimum=MIN_DRAW_COUNT, maximum=256_000_000)
    data, method = folds[0].rankings or folds[0].data, fit.method if refit else "map"
    # NUTS counts the draws of each of its chains.
    per_chain = draws and ceil(draws / SamplerSettings.chains) if method == "nuts" else draws
    model = cast(Model, fit.model)
    validation = cross_validate(model, data, folds=folds, method=method, seed=seed, draws=per_chain)
    index, elpd = ObservationIndex.from_split(folds[0]), validation.sum_by_unit()
    return Loo(
        elpd=elpd.sum(),
        se=np.sqrt(len(elpd) * elpd.var(ddof=1)),
        p=(fit.score()["log_likelihood"] - validation.log_likelihood) * data.n_choices,
        n_samples=draws or (DEFAULT_DRAW_COUNT if method == "map" else fit.n_draws),
        n_data_points=len(elpd),
        scale="log",
        warning=False,
        good_k=0.7,
        elpd_i=index.expand_to_observations(elpd),
        pareto_k=index.expand_to_observations(np.zeros(len(elpd))),
        is_approximate=method != "nuts",
        warning_message=None,
        notes=[f'Refitted by "{method}" on {len(folds)} folds of whole choice sets.'],
        observation_index=index,
    )


def compute_waic(fit: Fit, by: str, draws: int | None) -> Waic:
    """As `waic`, without issuing the warning."""
    if by == "set":
        raise ModelError(t"WAIC does not support {Argument('by', by)}.", "Use LOO, which refits.")
    likelihood, message = _PointwiseLogLikelihood(fit, by, draws), None
    index, (lppd, variance) = likelihood.reduce_over_draws(pointwise.compute_waic_terms)
    if (is_unreliable := variance > _MAX_WAIC_VARIANCE).any():
        message = (
            f"The log-likelihood's variance is above {_MAX_WAIC_VARIANCE} for "
            f"{_count_observations(index, is_unreliable)}, so WAIC is unreliable. Use loo."
        )
    lppd, elpd = lppd / likelihood.scale, (lppd - variance) / likelihood.scale
    return Waic(**likelihood.build_result_fields(index, lppd, elpd, message, ddof=0), good_k=None)


def _count_observations(index: ObservationIndex, units: np.ndarray | list[int]) -> str:
    return format_count(int(index.multiplicities[units].sum()), index.dimension)


class _PointwiseLogLikelihood:
    """A fit's log-likelihood by draw and unit (unique observation), computed on demand.

    Attributes:
        scale: Each unit's weight in the posterior divided by its survey weight.
        draw_count: The number of draws after thinning and screening.
    """

    def __init__(self, fit: Fit, by: str, draws: int | None) -> None:
        require_fit(fit)
        require_count("draws", draws, minimum=MIN_DRAW_COUNT, maximum=256_000_000)
        if fit.n_draws < MIN_DRAW_COUNT:
            cause = f"LOO and WAIC need {MIN_DRAW_COUNT} draws and the fit has {fit.n_draws}."
            raise ModelError(cause, t"Refit with more {Argument('draws', is_bare=True)}.")
        self.fit, self.by, self.is_by_person = fit, by, by == "person"
        bind_predictor = partial(fit.predictor, new_people=self.is_by_person)
        self.batches = PredictionBatches(bind_predictor, fit.data)
        self.draw_count = min(draws or fit.affordable_draws(self.batches.cost), fit.n_draws)
        self.scale: Floats | float = 1.0
        self._screened: Floats | None = None
        self.notes: list[str] = []
        if self.draw_count < fit.n_draws:
            thinned = f"Thinned to {self.draw_count:,} of the {fit.n_draws:,} draws."
            self.notes.append(Message(thinned, t"{Argument('draws')} sets their number."))
        if fit.is_approximate:
            method = Argument("method", fit.method)
            self.notes.append(Message(t"Approximate: {method} only approximates the posterior."))
        self.notes += [note.text for note in fit.notes if note.kind == "pareto_k"]

        # Only large, unweighted data are batched, and they need none of the remaining steps.
        if (predictor := self.batches.whole) is None:
            return
        multiplicities = predictor.get_observations(by).multiplicities
        if multiplicities.sum() < 2:
            name = get_observation_name(fit.data, by)
            remedy = t"Use {Argument('by', 'choice')}." if name == "person" else ""
            raise ModelError(f"The data have only one {name}, so none can be left out.", remedy)
        self.scale = self._compute_weight_scale(predictor)
        if fit.found.optimum and self.draw_count * len(multiplicities) <= _MAX_SCREENED_VALUES:
            self._discard_outlying_draws(predictor)

    def reduce_over_draws(
        self, reduce: Callable[[pointwise.LogLikelihoodStream, Floats], Sequence[Floats]]
    ) -> tuple[ObservationIndex, Floats]:
        """Apply `reduce` to each batch's stream and weights. Result shape: (statistic, unit)."""
        results, batch_units = [], []
        for rows, predictor in self.batches:
            units = predictor.get_observations(self.by)
            stream = partial(self._stream_log_likelihood, predictor)
            results.append(reduce(stream, self.scale * units.weights))
            batch_units.append((rows, units))
        return ObservationIndex(self.fit.data, self.by, batch_units), np.hstack(results)

    def refit_without_unit(self, index: ObservationIndex, unit: int, seed: int | None) -> float:
        """Return the weighted log density of one observation under a fit that excludes it."""
        train, test = index.hold_out_observation(unit)
        with warnings.catch_warnings(action="ignore", category=FitWarning):
            refit = self.fit.model.fit(train, method=self.fit.method, seed=seed, progress=False)
        reported = {note.kind for note in self.fit.notes}
        self.notes += ["In a refit: " + x.text for x in refit.notes if x.kind not in reported]
        predictor = refit.predictor(test, new_people=self.is_by_person)
        values = [predictor.compute_log_likelihood(x, self.by)[0] for x in refit.draws("posterior")]
        return index.weights[unit] * log_mean_exp(np.array(values))

    def build_result_fields(
        self, index: ObservationIndex, lppd: Floats, elpd: Floats, message: str | None, ddof: int
    ) -> dict[str, Any]:
        """Return the fields of both criteria. `ddof` follows ArviZ 1's LOO and ArviZ 0's WAIC."""
        elpd_i = index.expand_to_observations(elpd)
        return {
            "elpd": float(elpd_i.sum()),
            "se": float(np.sqrt(elpd_i.size * elpd_i.var(ddof=ddof))),
            "p": float(index.multiplicities @ (lppd - elpd)),
            "n_samples": self.draw_count,
            "n_data_points": elpd_i.size,
            "scale": "log",
            "warning": message is not None,
            "elpd_i": elpd_i,
            "is_approximate": self.fit.is_approximate,
            "warning_message": message,
            "notes": list(dict.fromkeys(self.notes)),
            "observation_index": index,
        }

    def _stream_log_likelihood(self, predictor: Predictor) -> Iterator[Floats]:
        """For each draw, yield each unit's contribution to the log posterior."""
        if self._screened is not None:
            return iter(self._screened)
        draws = self.fit.draws("posterior", self.draw_count)
        is_costly = isinstance(self.fit.model, ChoiceModel) and predictor.cost > _MIN_THREADED_COST
        return (map_in_threads if is_costly else map)(
            lambda draw: self.scale * predictor.compute_log_likelihood(draw, self.by), draws
        )

    def _compute_weight_scale(self, predictor: Any) -> Floats | float:
        """Return `scale`, which differs from 1 only for weighted data and a model with tastes.

        Such a model rescales the weights to sum to their effective sample size, and counts each
        choice once, whatever its weight, when it estimates a person's coefficients.
        """
        model, weights = self.fit.model, predictor.get_observations(self.by).weights
        if not isinstance(model, ChoiceModel) or model.tastes is None or np.allclose(weights, 1):
            return 1.0
        if not self.is_by_person and self.fit.data.is_panel:
            return 1 / np.where(weights > 0, weights, 1)
        return predictor.get_observations("person").efficiency

    def _discard_outlying_draws(self, predictor: Predictor) -> None:
        """Discard draws of very low likelihood, whose importance ratios would dominate the rest.

        A normal approximation to a non-normal posterior produces them. An exact posterior's
        log-likelihood varies as half a chi-square, and under 0.1% of its draws would be discarded.
        """
        values = np.array(list(self._stream_log_likelihood(predictor)))
        multiplicities = predictor.get_observations(self.by).multiplicities
        totals = np.nan_to_num(values @ multiplicities, nan=-np.inf)
        median, upper = np.quantile(totals, [0.5, 0.84])
        self._screened = values[totals > median - 4 * (upper - median) - 6]
        if count := self.draw_count - len(self._screened):
            self.notes.append(f"Left out {format_count(count, 'draw')} of negligible likelihood.")
        self.draw_count = len(self._screened)
