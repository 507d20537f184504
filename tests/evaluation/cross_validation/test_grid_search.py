import numpy as np
import pytest

import bayes_gpua as bg

LOGIT = bg.Logit("x + y")


@pytest.mark.parametrize(
    ("model", "grid"),
    [
        (
            bg.GPUA("x + y", features=bg.Fourier(15), tastes=None),
            {"c": [0.01, 100, 1], "eta": [0.001, 1], ("gamma", "xi"): [0.1, 3]},
        ),
        (bg.Logit("x + y", tastes=bg.LatentClasses(2, starts=1)), {"c": [0.1, 10]}),
        (bg.NestedLogit("x + y", nests={"n": ["a", "b"]}), {"c": [None, 0, 1, 30]}),
        (bg.Logit("x", features=bg.Smooth(4)), {"formula": ["x", "x + y"], "c": [1, 30]}),
    ],
)
def test_grid_scores_match_separate_fits(panel, model, grid):
    search = bg.GridSearch(model, grid, folds=2)
    scores = search.scores(panel)
    assert scores["log_likelihood"].is_monotonic_decreasing
    for setting in scores.astype(object).where(scores.notna(), None).to_dict("records"):
        actual = setting.pop("log_likelihood")
        separate = bg.cross_validate(search.at(setting), panel, folds=2, draws=4)
        assert actual == pytest.approx(separate.log_likelihood, abs=2e-4)


def test_nested_search_ignores_test_choices(panel):
    search = bg.GridSearch(LOGIT, {"c": np.geomspace(0.1, 1000, 30)})
    split = bg.splits(panel)[0]
    shifted_counts = np.roll(panel.counts.reshape(-1, 3), 1, axis=1).ravel()
    is_held_out = np.isin(np.arange(panel.n_rows), split.test_rows)
    other = panel.with_counts(np.where(is_held_out, shifted_counts, panel.counts))
    first, second = (
        bg.cross_validate(search, data, folds=bg.splits(data)[:1], draws=4)
        for data in (panel, other)
    )
    assert first.models == second.models
    assert first.predictions["probability"].equals(second.predictions["probability"])
    assert first.log_likelihood != second.log_likelihood


@pytest.mark.parametrize(
    ("grid", "message"),
    [
        ({}, "list of values"),
        ({"c": 1}, "list of values"),
        ({"c": [1, -1]}, "at least 0"),
        ({"gamma": [1]}, "take 'gamma'"),
        ({"c": range(20_000)}, "20,000 settings"),
    ],
)
def test_invalid_grid_raises_at_construction(grid, message):
    with pytest.raises(bg.ModelError, match=message):
        bg.GridSearch(LOGIT, grid)


def test_settings_that_differ_in_hyperparameters_share_a_design(panel, monkeypatch):
    designs, build_design = [], bg.GPUA.build_training_design

    def record_design(model, data):
        designs.append(model)
        return build_design(model, data)

    monkeypatch.setattr(bg.GPUA, "build_training_design", record_design)
    model = bg.GPUA("x + y", features=bg.Linear(), tastes=None)
    bg.GridSearch(model, {"c": [1, 10], "eta": [0.1, 1], "xi": [1, 2]}, folds=2).scores(panel)
    assert len(designs) == 1 + 2  # One for all the data, and one for each fold.
