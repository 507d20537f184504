"""Large data are scored one batch at a time, which must change no result."""

import numpy as np
import pandas as pd
import pytest

import bayes_gpua as bg
from bayes_gpua.results import batches
from tests.evaluation import panels


@pytest.fixture(scope="module", params=["pooled", "tastes"])
def fit(request):
    data = panels.simulate_panel(0, *next(zip(panels.DESIGNS, panels.TASTES, strict=False)))
    # Persons' tasks are scattered through the table.
    data = data.subset(np.random.default_rng(0).permutation(data.n_tasks))
    model = bg.MixedLogit if request.param == "tastes" else bg.Logit
    return model(panels.FORMULA).fit(data, method="map", draws=100, seed=0)


def compute_whole_and_batched(monkeypatch, function):
    whole = function()
    monkeypatch.setattr(batches, "_MAX_BATCH_TASKS", 100)
    return whole, function()


@pytest.mark.filterwarnings("ignore::bayes_gpua.FitWarning")
@pytest.mark.parametrize("criterion", [bg.loo, bg.waic])
@pytest.mark.parametrize("by", ["choice", "person"])
def test_batching_preserves_information_criteria(fit, monkeypatch, criterion, by):
    monkeypatch.setattr("bayes_gpua.evaluation.information_criteria._MAX_SCREENED_VALUES", 0)
    whole, batched = compute_whole_and_batched(monkeypatch, lambda: criterion(fit, by=by).elpd_i)
    assert whole.indexes[whole.dims[0]].equals(batched.indexes[batched.dims[0]])
    # Integrating a person's tastes out uses nodes that depend on their index in the batch.
    is_integrated = by == "person" and fit.model.tastes is not None
    np.testing.assert_allclose(batched, whole, atol=0.05 if is_integrated else 1e-9)


def test_batching_preserves_scores_and_predictions(fit, monkeypatch):
    whole, batched = compute_whole_and_batched(monkeypatch, lambda: (fit.score(), fit.predict()))
    pd.testing.assert_series_equal(whole[0], batched[0])
    pd.testing.assert_frame_equal(whole[1], batched[1])


def test_batching_preserves_predictive_checks(fit, monkeypatch):
    whole, batched = compute_whole_and_batched(monkeypatch, lambda: bg.ppc(fit, draws=400))
    assert whole.tables.keys() == batched.tables.keys()
    for name, table in whole.tables.items():
        np.testing.assert_allclose(batched[name]["observed"], table["observed"])
        width = table["upper"] - table["lower"] + 1e-9
        assert (
            (batched[name]["replicated"] - table["replicated"]).abs() < 0.15 * width + 0.01
        ).all()


def test_no_person_is_split(fit, monkeypatch):
    monkeypatch.setattr(batches, "_MAX_BATCH_TASKS", 100)
    persons = [set(x.data.persons) for _, x in batches.PredictionBatches(fit.predictor, fit.data)]
    assert len(persons) == 5
    assert sum(map(len, persons)) == len(set.union(*persons)) == len(fit.data.persons)


def test_an_average_over_more_estimates_than_draws_is_still_a_mean(fit):
    few = fit.model.fit(fit.data, method="map", draws=8, seed=0)
    assert few.average(lambda draw: 1.0) == 1


def test_one_person_with_most_tasks_keeps_the_rows_in_order(fit, monkeypatch):
    roles, frame = fit.data.roles, fit.data.frame.copy()
    frame[roles.task] = fit.data.task_of_row
    frame[roles.person] = 1 * (fit.data.task_of_row < 10)
    whole, batched = compute_whole_and_batched(monkeypatch, lambda: fit.predict(frame))
    pd.testing.assert_frame_equal(whole, batched)
