from dataclasses import replace

import numpy as np
import pytest

import bayes_gpua as bg
from tests.models.panel_helpers import generate_panel_frame, read_long_frame

LOGIT = bg.Logit("x + y")


@pytest.mark.parametrize("by", ["task", "person", "set"])
def test_every_choice_is_held_out_once(panel, by):
    folds = bg.splits(panel, by=by, folds=7)
    np.testing.assert_array_equal(sum(split.held_out_counts for split in folds), panel.counts)
    for split in folds:
        assert not set(split.train.tasks) & set(split.test.tasks)
        assert split.train.n_choices + split.test.n_choices == panel.n_choices
        assert split.test.frame["x"].tolist() == panel.frame["x"][split.test_rows].tolist()


def test_persons_are_held_out_whole_by_default(panel):
    for split in bg.splits(panel):
        assert len(split.test.persons) == 8
        assert not set(split.train.persons) & set(split.test.persons)


def test_aggregated_counts_are_split_hypergeometrically():
    data = bg.datasets.pc()
    folds = bg.splits(data, folds=4)
    assert [split.test.n_choices for split in folds] == [272] * 4
    for split in folds:
        np.testing.assert_array_equal(split.train.counts + split.test.counts, data.counts)
    held_out = np.array([x.held_out_counts for x in bg.splits(data, folds=2000, test_share=0.25)])
    share = data.counts / 1088
    assert held_out.mean(axis=0) == pytest.approx(272 * share, rel=0.02)
    assert held_out.var(axis=0) == pytest.approx(272 * share * (1 - share) * 0.75, rel=0.15)


@pytest.mark.parametrize("by", ["task", "set"])
def test_stages_of_one_response_share_a_fold(by):
    data = LOGIT.simulate(read_long_frame(generate_panel_frame(60)), seed=0)
    multiplicities = np.repeat(np.arange(30) % 4 + 1, 2)
    data = data.with_counts(data.counts * multiplicities[data.task_of_row])
    data = replace(data, answer_of_task=np.arange(60) // 2)
    for split in bg.splits(data, by=by):
        held_out = split.held_out_counts.reshape(30, 2, 3).sum(axis=2)
        np.testing.assert_array_equal(held_out[:, 0], held_out[:, 1])
