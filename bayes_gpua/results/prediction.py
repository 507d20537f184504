"""Predicted probabilities and their scores."""

import numpy as np
import pandas as pd

from bayes_gpua.arrays import Floats
from bayes_gpua.data.choice.choice_data import ChoiceData
from bayes_gpua.data.source_rows import align_with_table
from bayes_gpua.results.averaging import DrawAverager
from bayes_gpua.results.batches import PredictionBatches
from bayes_gpua.results.estimate import compute_interval
from bayes_gpua.results.protocols import ChoicePredictor, Predictor

# An interval needs every draw of a row in memory. This limits draws times rows.
_MAX_BATCH_VALUES = 20_000_000


def predict_probabilities(
    fit: DrawAverager, batches: PredictionBatches, level: float
) -> pd.DataFrame:
    data, draw_count = batches.data, fit.affordable_draws(batches.cost)
    columns = np.empty((3, data.n_rows))
    for rows, predictor in batches.split_evenly(1 + draw_count * data.n_rows // _MAX_BATCH_VALUES):
        estimate, draws = fit.evaluate(predictor.compute_probabilities, most=draw_count)
        columns[0, rows], columns[1:, rows] = estimate, compute_interval(draws, level)
    result = data.labels().assign(probability=columns[0], lower=columns[1], upper=columns[2])
    return align_with_table(result, data, fill=0.0)


def score_predictions(fit: DrawAverager, batches: PredictionBatches) -> pd.Series:
    data, draw_count = batches.data, fit.affordable_draws(batches.cost)
    predicts_choices = batches.whole is None or isinstance(batches.whole, ChoicePredictor)
    log_densities, weights, probability = [], [], np.zeros(data.n_rows)
    for rows, predictor in batches:
        observations = predictor.get_observations()
        log_densities.append(compute_log_predictive_density(fit, predictor, draw_count))
        weights.append(observations.multiplicities * observations.weights)
        if predicts_choices:
            probability[rows] = fit.average(predictor.compute_probabilities, draw_count)
    mean = np.average(np.concatenate(log_densities), weights=np.concatenate(weights))
    accuracy = np.nan
    if predicts_choices:
        weighted_counts = data.counts * data.weights[data.task_of_row]
        accuracy = np.average(compute_hits(data, probability), weights=weighted_counts)
    return pd.Series({"log_likelihood": mean, "accuracy": accuracy})


def compute_log_predictive_density(
    fit: DrawAverager, predictor: Predictor, max_draws: int
) -> Floats:
    """The log of each unique observation's unweighted likelihood, averaged over draws."""
    weights = np.maximum(predictor.get_observations().weights, 1e-300)
    total, draws = np.full(len(weights), -np.inf), list(fit.draws("estimate", max_draws))
    for draw in draws:
        total = np.logaddexp(total, predictor.compute_log_likelihood(draw) / weights)
    return total - np.log(len(draws))


def compute_hits(data: ChoiceData, probability: Floats) -> Floats:
    """1 for each task's most probable option and 0 for the others. Tied options share the 1."""
    starts = data.starts[:-1]
    is_max = probability >= np.maximum.reduceat(probability, starts)[data.task_of_row] - 1e-12
    return is_max / np.add.reduceat(is_max.astype(float), starts)[data.task_of_row]
