import numpy as np
import pandas as pd
import pytest

import bayes_gpua as bg
from tests.models.panel_helpers import generate_panel_frame, read_long_frame

LOGIT = bg.Logit("x + y")


def test_choice_set_identity_ignores_option_order_and_covariates():
    rng = np.random.default_rng(0)
    frame = generate_panel_frame(120).assign(age=lambda rows: rows["task"], gaze=rng.random(360))
    shown = rng.permuted(np.arange(120)[:, None] % 6 + np.arange(3), axis=1)
    frame["x"] = shown.ravel()
    data = bg.Logit("x").simulate(read_long_frame(frame), w=0.5, seed=0)
    result = bg.cross_validate(bg.Logit("x + age:x"), data, by="set", folds=6)
    assert [set(split.test.tasks % 6) for split in result.splits].count({0}) == 1
    assert result.scores["choices"].tolist() == [20] * 6


def test_scores_match_separate_fits_to_training_sets():
    frame = generate_panel_frame(200).assign(weight=lambda rows: 1 + rows["task"] % 3)
    # A penalty on standardized columns makes the fit depend on which rows determine the scaling.
    frame.loc[0, "x"], model = 40, bg.Logit("x + y", c=20)
    data = LOGIT.simulate(read_long_frame(frame, weight="weight"), w=1, seed=0)
    result = bg.cross_validate(model, data, folds=3, draws=4)
    for fold, split in enumerate(result.splits):
        expected = model.fit(split.train, method="map", draws=4).score(split.test)
        assert result.scores.loc[fold, expected.index].tolist() == pytest.approx(expected.tolist())


def test_held_out_persons_are_new_individuals(panel):
    model = bg.Logit("x + y", tastes=bg.LatentClasses(2, starts=2))
    new_individuals, known = (
        bg.cross_validate(model, panel, by=by, folds=2, draws=4) for by in ("person", "task")
    )
    assert known.log_likelihood > new_individuals.log_likelihood + 0.2
    with pytest.raises(bg.ModelError, match="different choices"):
        known.difference(new_individuals)


def test_standard_error_is_clustered_by_person(panel):
    for data, model in ((bg.datasets.pc(), bg.Logit("cpu")), (panel, LOGIT)):
        result = bg.cross_validate(model, data, draws=4)
        rows = result.predictions.loc[lambda x: x.index.repeat(x["count"].astype(int))]
        logs = np.log(rows["probability"])
        assert result.log_likelihood == pytest.approx(logs.mean())
        units = logs if data.persons is None else logs.groupby(rows["task"] // 8).mean()
        assert result.se == pytest.approx(units.sem(), rel=0.01)


def test_gpua_outperforms_logit_on_held_out_pc_data():
    data, model = (
        bg.datasets.pc(),
        bg.GPUA("cpu + memory", eta=0.1, xi=1, c=1, features=bg.Linear()),
    )
    with pytest.warns(bg.FitWarning, match="In a training set.*collinear") as caught:
        gpua = bg.cross_validate(model, data)
    assert len(caught) == 1
    difference = gpua.difference(bg.cross_validate(bg.Logit("cpu"), data))
    assert difference["log_likelihood"] > 4 * difference["se"] > 0


@pytest.mark.slow
def test_result_is_independent_of_n_jobs(panel):
    model = bg.MixedLogit("x + y")
    one, two = (bg.cross_validate(model, panel, folds=2, draws=8, n_jobs=n) for n in (1, 2))
    pd.testing.assert_frame_equal(one.predictions, two.predictions, check_exact=True)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"by": "persons"}, "Did you mean 'person'"),
        ({"by": "person"}, "identify no persons"),
        ({"by": "set"}, "3 choice sets, too few"),
        ({"folds": 1}, "whole number from 2"),
        ({"folds": []}, "what splits returned"),
        ({"test_share": 20}, "such as 0.2"),
        ({"n_jobs": 0}, "number of processes"),
        ({"by": "set", "folds": 3}, "With fold . held out: .*levels of option"),
    ],
)
def test_invalid_arguments_raise(settings, message):
    with pytest.raises(bg.BayesGpuaError, match=message):
        bg.cross_validate(bg.Logit("C(option)"), bg.datasets.pc(), **settings)


def test_fit_or_scenarios_as_input_raise(panel):
    with pytest.raises(bg.ModelError, match="not fitted yet"):
        bg.cross_validate(LOGIT.fit(panel, method="map", draws=4), panel)
    with pytest.raises(bg.ChoiceDataError, match="with choices"):
        bg.cross_validate(LOGIT, panel.with_counts(None))
