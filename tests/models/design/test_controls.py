"""The control terms remove false context effects, and leave other fits unchanged."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

import bayes_gpua as bg
from bayes_gpua.models.design.controls import CONTROL_DESCRIPTIONS
from tests.models import null_data
from tests.models.null_data import CONTEXT_QUERY

pytestmark = pytest.mark.filterwarnings("ignore::bayes_gpua.FitWarning")


def simulate_data(name):
    return getattr(null_data, f"simulate_{name}")(np.random.default_rng(0))


def fit_model(data, formula="x1 + x2", **settings):
    return bg.GPUA(formula, **settings).fit(data, method="map", draws=200, seed=0)


def build_terms(data, formula="x1 + x2"):
    model = bg.GPUA(formula).resolve_defaults(data)
    design = model.build_training_design(data)
    return design, {term.name: term for term in model.build_terms(design)}


@pytest.fixture(scope="module")
def tailored_fit():
    return fit_model(simulate_data("tailored_sets"))


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("two_segments", {"substitution"}),
        ("task_tastes", {"substitution"}),
        ("middle_position", {"position"}),
        ("tailored_sets", {"tailoring"}),
        ("option_loyalty", set()),
        ("concave_fixed_sets", set()),
    ],
)
def test_terms_are_selected_by_the_data(name, expected):
    assert CONTROL_DESCRIPTIONS.keys() & build_terms(simulate_data(name))[1].keys() == expected


def test_kivetz_data_need_no_controls():
    for data, formula in ((bg.datasets.pc(), "cpu"), (bg.datasets.speakers(), "power")):
        assert CONTROL_DESCRIPTIONS.keys().isdisjoint(build_terms(data, formula)[1])


@pytest.mark.parametrize("name", ["two_segments", "one_repeat"])
def test_shift_due_to_tastes_is_reported_as_substitution(name):
    data = simulate_data(name)
    effect = bg.context_effect(fit_model(data), **CONTEXT_QUERY)
    # Half of the persons have the slope 1 on B, C, D = 2, 3, 4, and half have −1.
    expected = 1 / (1 + np.cosh(1)) - 0.5
    assert effect.lower < 0 < effect.upper
    assert effect.total.estimate == pytest.approx(expected, abs=0.04)
    assert effect.substitution.lower < expected < effect.substitution.upper
    assert np.allclose(effect.draws + effect.substitution.draws, effect.total.draws)
    assert "differing tastes could also cause" in repr(effect)
    assert bg.context_effect(fit_model(data, controls=False), **CONTEXT_QUERY).upper < 0


def test_substitution_is_invariant_to_order_units_and_signs():
    data = simulate_data("trade_off_tastes")
    changed = replace(data, frame=data.frame.assign(x1=5 - 100 * data.frame["x1"]))
    columns = [
        terms["substitution"].columns[0, design.design_row_index]
        for design, terms in (build_terms(data), build_terms(changed, "x2 + x1"))
    ]
    assert np.allclose(*columns, atol=1e-5)


def test_preferred_middle_position_is_not_a_compromise_effect():
    data = simulate_data("middle_position")
    with pytest.warns(bg.FitWarning, match="screen position cannot be told apart"):
        fit = fit_model(data)
    effect, position = bg.context_effect(fit, **CONTEXT_QUERY), fit.found.posterior["position"][0]
    assert effect.lower < 0 < effect.upper
    assert "screen position" in repr(effect)
    assert np.mean(position @ [-0.5, 1, -0.5]) == pytest.approx(0.6, abs=0.25)
    assert bg.context_effect(fit_model(data, controls=False), **CONTEXT_QUERY).lower > 0


def test_tailored_sets_are_not_a_compromise_effect(tailored_fit):
    effect = bg.context_effect(tailored_fit, **CONTEXT_QUERY)
    assert effect.lower < 0 < effect.upper
    assert (
        bg.context_effect(fit_model(tailored_fit.data, controls=False), **CONTEXT_QUERY).lower > 0
    )


def test_market_of_tailored_fit_is_the_training_population(tailored_fit):
    options = pd.DataFrame({"option": list("ACE"), "x1": [1.5, 3, 4.5], "x2": [4.5, 3, 1.5]})
    odds = np.exp(-((options["x1"].to_numpy() - np.linspace(1, 5, 101)[:, None]) ** 2))
    expected = (odds / odds.sum(axis=1, keepdims=True)).mean(axis=0)
    shares = bg.what_if(tailored_fit, options, drop="C").table["before"]
    assert shares.to_numpy() == pytest.approx(expected, abs=0.1)


def test_new_person_prediction_is_independent_of_other_tasks(tailored_fit, tmp_path):
    frame = tailored_fit.data.frame[["task", "option", "x1", "x2"]].assign(person="new")
    frame = frame[frame["task"] % 100 == 0]
    tailored_fit.save(tmp_path / "fit.nc")
    together = tailored_fit.predict(frame)["probability"]
    alone = bg.load(tmp_path / "fit.nc").predict(frame[:3])["probability"]
    assert np.allclose(alone, together[:3])


def test_control_columns_are_orthogonal_to_attributes(tailored_fit):
    # Its task mean differs between persons, and its squared distance is linear in it.
    frame = tailored_fit.data.frame
    data = replace(tailored_fit.data, frame=frame.assign(flag=1.0 * (frame["x1"] > 3)))
    design, terms = build_terms(data, "x1 + x2 + flag")
    columns = np.vstack([design.standardized_columns, terms["tailoring"].columns])
    covariance = design.compute_within_task_covariance(columns)
    assert np.allclose(covariance[:3, 3:], 0)
    assert covariance.diagonal().min() > 1e-3


def test_simulation_has_no_controls():
    data, values = simulate_data("two_segments"), {"b": 0, "w": [0, 0]}
    simulated = (
        bg.GPUA("x1 + x2", controls=x).simulate(data, values, seed=0) for x in (None, False)
    )
    assert np.array_equal(*(x.counts for x in simulated))
