"""Cross-validation: fit a model to each training set, and score it on the test set."""

import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from bayes_gpua.arrays import Floats
from bayes_gpua.data.ranking.ranking_data import RankingData
from bayes_gpua.errors import FitWarning, ModelError
from bayes_gpua.evaluation.cross_validation.grid_search import MIN_PROBABILITY, GridSearch
from bayes_gpua.evaluation.cross_validation.splitting import Split, resolve_splits
from bayes_gpua.evaluation.parallel import run_jobs
from bayes_gpua.models.base import Model
from bayes_gpua.models.choice_model import ChoiceModel
from bayes_gpua.results.fit import Fit
from bayes_gpua.results.prediction import compute_hits, compute_log_predictive_density
from bayes_gpua.results.protocols import ObservedData

_FIRST_CHOICE_DRAWS = 50


@dataclass(frozen=True, eq=False, repr=False)
class CrossValidation:
    """The result of `cross_validate`. Means are over held-out choices, with survey weights.

    Attributes:
        splits: The folds.
        models: Each fold's model, with its defaults resolved or its grid search completed.
        predictions: A row for each held-out option of each fold: `fold`, `row` (its index in the
            data), `task`, `option`, `count` (held-out choices), `weight`, `probability`, and
            `credit` (1 for the most probable option, divided among ties). For rankings, a row for
            each ranking, with its first item as `option`, and also `log_probability`.
    """

    splits: Sequence[Split]
    models: Sequence[Model]
    predictions: pd.DataFrame

    @property
    def by(self) -> str:
        """The unit that was held out whole: "person", "set" or "task"."""
        return self.splits[0].by

    @property
    def log_likelihood(self) -> float:
        """The mean log probability of a held-out choice or ranking."""
        return float(np.average(self._log_probabilities, weights=self._weights))

    @property
    def se(self) -> float:
        """The standard error of `log_likelihood`, clustered by person or choice set."""
        return self._compute_standard_error(self._log_probabilities)

    @property
    def accuracy(self) -> float:
        """The hit rate: how often the most probable option was chosen. Ties share the credit."""
        return float(np.average(self.predictions["credit"], weights=self._weights))

    @property
    def scores(self) -> pd.DataFrame:
        """A row for each fold: `choices, log_likelihood, accuracy`."""
        table, weights = self.predictions, self._weights
        sum_by_fold = partial(np.bincount, table["fold"])
        columns = {
            "choices": sum_by_fold(table["count"]).astype(int),
            "log_likelihood": sum_by_fold(self._log_probabilities * weights) / sum_by_fold(weights),
            "accuracy": sum_by_fold(table["credit"] * weights) / sum_by_fold(weights),
        }
        return pd.DataFrame(columns).rename_axis("fold")

    def difference(self, other: CrossValidation) -> pd.Series:
        """Compute the paired difference in held-out log-likelihood.

        Args:
            other: Another result on the same data and folds.

        Returns:
            `log_likelihood`, this result's less that of `other`, and its standard error `se`.

        Raises:
            ModelError: If the two results held out different choices.
        """
        keys = ["fold", "task", "option", "count", "weight"]
        if not self.predictions[keys].equals(other.predictions[keys]):
            raise ModelError(
                "These results held out different choices. Give both the same data, by, folds "
                "and seed."
            )
        se = self._compute_standard_error(self._log_probabilities - other._log_probabilities)
        return pd.Series({"log_likelihood": self.log_likelihood - other.log_likelihood, "se": se})

    def sum_by_unit(self) -> Floats:
        """Total the weighted held-out log-likelihood over each unit of `by`.

        Returns:
            One value for each unit that was held out.
        """
        unit = self.splits[0].unit_of_row[self.predictions["row"]]
        return pd.Series(self._weights * self._log_probabilities).groupby(unit).sum().to_numpy()

    def __repr__(self) -> str:
        return (
            f"Held out by {self.by}, {len(self.splits)} folds: log-likelihood per choice "
            f"{self.log_likelihood:.4f} (se {self.se:.4f}), accuracy {self.accuracy:.1%}"
        )

    @property
    def _log_probabilities(self) -> Floats:
        if "log_probability" in self.predictions:  # A long ranking's probability can underflow.
            return self.predictions["log_probability"].to_numpy()
        return np.log(np.maximum(self.predictions["probability"].to_numpy(), MIN_PROBABILITY))

    @property
    def _weights(self) -> Floats:
        return (self.predictions["count"] * self.predictions["weight"]).to_numpy()

    def _compute_standard_error(self, values: Floats) -> float:
        """Return the cluster-robust standard error of the weighted mean of `values`."""
        data, cluster, weights = self.splits[0].data, self.splits[0].unit_of_row, self._weights
        if self.by == "task" and data.person_of_task is not None:
            cluster = data.person_of_task[data.task_of_row]
        # A row of aggregated counts represents that many identical, independent clusters.
        max_count = np.asarray(data.counts) if self.by == "task" and data.persons is None else 1
        held_out = np.minimum(sum(split.held_out_counts for split in self.splits), max_count)
        multiplicities = np.zeros(cluster.max() + 1)
        np.maximum.at(multiplicities, cluster, held_out)
        if (count := multiplicities.sum()) < 2:
            return np.nan
        residuals = weights * (values - np.average(values, weights=weights))
        totals = np.bincount(cluster[self.predictions["row"]], residuals, len(multiplicities))
        variance = (totals**2 / np.maximum(multiplicities, 1)).sum() * count / (count - 1)
        return float(np.sqrt(variance) / weights.sum())


def cross_validate(
    model: Model | GridSearch,
    data: ObservedData,
    *,
    by: str | None = None,
    folds: int | Sequence[Split] = 5,
    test_share: float | None = None,
    method: str = "map",
    seed: int | None = 0,
    n_jobs: int | None = None,
    **settings: Any,
) -> CrossValidation:
    """Estimate a model's out-of-sample log-likelihood and accuracy by K-fold cross-validation.

    Args:
        model: An unfitted model, or a `GridSearch` for nested cross-validation.
        data: The choices or rankings. A ranking is never divided.
        by: "person", "set" or "task", as for `splits`. Two choice sets are the same if they agree
            on the columns that the model reads.
        folds: The number of folds, or the result of `splits`.
        test_share: The share that each independent split holds out, as for `splits`.
        method: The inference method: "map", "laplace" or "nuts".
        seed: The random seed of the folds and the fits.
        n_jobs: The number of folds to run in parallel, as in joblib. It does not affect the result.
        **settings: Further arguments of `model.fit`, such as `draws`.

    Returns:
        The held-out predictions and their scores.

    Raises:
        ModelError: If an argument is invalid, or if the data have fewer units than `folds`.
        ChoiceDataError: If `data` has no choices, or a factor level occurs only in a test set.

    Warns:
        FitWarning: Once for each kind of note that the training fits have.

    Example:
        >>> import bayes_gpua as bg
        >>> result = bg.cross_validate(bg.Logit("cpu"), bg.datasets.pc())
        >>> round(result.log_likelihood, 1)
        -1.1
    """
    columns = None
    if isinstance(data, RankingData) and isinstance(model, Model):
        # Resolved on all the data, so that every fold has a parameter for every tie size.
        model = model.resolve_defaults(data)
    elif isinstance(data, RankingData) or not isinstance(model, ChoiceModel | GridSearch):
        raise ModelError(
            f'model must be a choice model that is not fitted yet, such as GPUA("price"), not a '
            f"{type(model).__name__}. The model of a fit is fit.model."
        )
    elif by == "set" and isinstance(model, GridSearch):
        columns = model.training_scene(data).encoder_state.variables
    elif by == "set" and isinstance(model, ChoiceModel):
        columns = model.resolve_defaults(data).build_training_design(data).encoder_state.variables
    folds = resolve_splits(data, folds, by=by, test_share=test_share, seed=seed, attributes=columns)
    seeds = np.random.SeedSequence(seed).generate_state(len(folds)).tolist()
    fit_model = partial(model.fit, method=method, **{"progress": False, **settings})
    jobs = [partial(_run_fold, fit_model, *job) for job in zip(folds, seeds, strict=True)]
    models, tables, notes = zip(*run_jobs(jobs, n_jobs, "With fold {} held out"), strict=True)
    for text in {note.kind: note.text for fold in notes for note in fold}.values():
        warnings.warn("In a training set: " + text, FitWarning, stacklevel=2)
    predictions = pd.concat(dict(enumerate(tables)), names=["fold"]).reset_index(level="fold")
    return CrossValidation(folds, models, predictions.reset_index(drop=True))


def _run_fold(fit_model: Callable[..., Fit], split: Split, seed: int) -> tuple[Any, ...]:
    """Return the fit's model, its predictions for the test set, and its notes."""
    fit = fit_model(split.train, seed=seed)
    predict = _predict_choices if split.rankings is None else _predict_rankings
    return fit.model, pd.DataFrame(predict(fit, split)), fit.notes


def _predict_choices(fit: Fit, split: Split) -> dict[str, Any]:
    test, rows = split.test, split.test_rows
    predictor = fit.choice_predictor(test, new_people=split.by == "person")
    probability = fit.average(predictor.compute_probabilities, fit.affordable_draws(predictor.cost))
    return {
        "row": rows,
        "task": test.frame[test.roles.task],
        "option": test.frame[test.roles.option],
        "count": split.held_out_counts[rows],
        "weight": split.data.weights[split.data.task_of_row[rows]],
        "probability": probability,
        "credit": compute_hits(test, probability),
    }


def _predict_rankings(fit: Fit, split: Split) -> dict[str, Any]:
    test, rows, new_people = split.test, split.test_rows, split.by == "person"
    predictor = fit.predictor(test, new_people=new_people)
    density = compute_log_predictive_density(fit, predictor, fit.affordable_draws(predictor.cost))
    first_choices = fit.choice_predictor(test.line_ups, new_people=new_people)
    probability = fit.average(first_choices.compute_probabilities, _FIRST_CHOICE_DRAWS)
    hits = compute_hits(test.line_ups, probability) * (test.place_of_row == 0) / test.tier_size
    return {
        "row": rows,
        "task": test.line_ups.tasks,
        "option": test.items[test.item_of_row[test.starts[:-1]]],
        "count": split.held_out_counts[rows],
        "weight": 1.0,
        "probability": np.exp(density),
        "log_probability": density,
        "credit": np.add.reduceat(hits, test.starts[:-1]),
    }
