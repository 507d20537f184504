"""Context models on choice sets that were not in training."""

import numpy as np
import pandas as pd
import pytest
from scipy.special import softmax
from scipy.stats import kstest

import bayes_gpua as bg
from bayes_gpua.kernels.set_distances import compute_nearest_set_distances
from bayes_gpua.kernels.set_relations import RELATION_LABELS
from bayes_gpua.models.design.transfer.orientation import AttributeOrientation
from bayes_gpua.models.design.transfer.terms import build_transfer_terms

pytestmark = pytest.mark.filterwarnings("ignore::bayes_gpua.FitWarning")
FORMULA = "quality + price"


def simulate_dominance_effect(seed, task_count=600, size=3):
    """A linear logit, with a bonus for each option that an option dominates."""
    rng = np.random.default_rng(seed)
    x = rng.uniform(0, 4, (task_count, size, 2)).round(1)
    scores = x * [1, -1]
    dominated_count = (scores[:, :, None] > scores[:, None]).all(axis=3).sum(axis=2)
    shares = softmax(0.5 * scores.sum(axis=2) + 0.8 * dominated_count, axis=1)
    task, option = np.indices((task_count, size)).reshape(2, -1)
    columns = {"quality": x[..., 0].ravel(), "price": x[..., 1].ravel(), "share": shares.ravel()}
    return pd.DataFrame(columns).assign(
        task=task, option=option, count=rng.multinomial(5, shares).ravel()
    )


def read_counts(frame, **roles):
    return bg.ChoiceData.from_long(frame, task="task", option="option", count="count", **roles)


def compute_columns(fit, frame, **roles):
    """Each term's columns on `frame`, in its row order, with the linear trends added back."""
    design = fit.predictor(
        bg.ChoiceData.from_long(frame, task="task", option="option", **roles)
    ).design
    columns = {term.name: term.columns for term in build_transfer_terms(design)}
    trends = fit.state.transfer_state.trend @ design.standardized_columns * design.inside_mask
    columns["relation"] = columns["relation"] + trends[:-1]
    columns["assimilation"] = columns["assimilation"] + trends[-1:]
    return {name: x[:, design.design_row_index] for name, x in columns.items()}


@pytest.fixture(scope="module")
def fit():
    data = read_counts(simulate_dominance_effect(0))
    return bg.GPUA(FORMULA).fit(data, method="map", draws=200, seed=0)


DECOY_SET = pd.DataFrame(
    {"task": 0, "option": [*"abc"], "quality": [4.0, 3.0, 0.0], "price": [3.0, 4.0, 0.0]}
)


def test_relation_columns_match_their_definitions(fit):
    columns = dict(zip(RELATION_LABELS, compute_columns(fit, DECOY_SET)["relation"], strict=True))
    importance = fit.state.transfer_state.orientation.evidence[1, ::-1, 0]  # Quality, then price.
    expected = {
        "dominates": [0.5, 0, 0],
        "dominated": [0, 1, 0],
        "middle": [0.375, 0.375, 0],  # The mean of 4r(1 − r), where r is 0, 3/4 or 1.
        "range": np.array([[0.5, 0.25, -0.5], [-0.25, -0.5, 0.5]]).T @ importance / 2,
        "rank": np.array([[1, 0, -1], [0, -1, 1]]).T @ importance / 2,
    }
    for label, values in expected.items():
        np.testing.assert_allclose(columns[label], values, atol=1e-3, err_msg=label)


def test_assimilation_is_the_pull_of_the_papers_h(fit):
    frame, state = fit.data.frame, fit.state
    x = DECOY_SET[["quality", "price"]].to_numpy()
    squares = (((x[:, None] - x) / frame[["quality", "price"]].std(ddof=0).to_numpy()) ** 2).sum(2)
    similarity = np.exp(-0.5 * np.log(2) * squares / state.decile_squared_distance)
    h = np.eye(3) - 0.1 * np.linalg.inv(0.1 * np.eye(3) + similarity)
    deviations = frame[["quality", "price"]] - frame.groupby("task")[
        ["quality", "price"]
    ].transform("mean")
    importance = state.transfer_state.orientation.evidence[1, ::-1, 0]
    value = x / deviations.std(ddof=0).to_numpy() @ (importance * [1, -1])
    expected = (h * (value - value[:, None])).sum(axis=1)
    np.testing.assert_allclose(compute_columns(fit, DECOY_SET)["assimilation"][0], expected, 1e-6)


def test_w_is_the_slope_of_a_logit_and_a_near_decoy_has_no_effect():
    """With w inside H, the decoy's effect was below 0 by 0.8 standard deviations on average."""
    options = pd.DataFrame({"option": [*"BCD"], "x1": [2, 4, 3.5], "x2": [4, 2, 1.5]})
    z_scores, slopes = [], []
    for rng in np.random.default_rng(0).spawn(3):
        x = rng.uniform(0.5, 5.5, (300, 3, 2))
        # Expected counts have no sampling noise, so what remains is bias.
        counts = (1000 * softmax(1.2 * x.sum(axis=2), axis=1)).round().ravel()
        frame = pd.DataFrame({"x1": x[..., 0].ravel(), "x2": x[..., 1].ravel(), "count": counts})
        data = read_counts(frame.assign(task=frame.index // 3, option=frame.index % 3))
        fit = bg.GPUA("x1 + x2").fit(data, method="map", draws=400, seed=0)
        effect = bg.context_effect(fit, options, target="C", competitor="B", added="D")
        z_scores.append(effect.estimate / effect.sd)
        slopes.append(fit.summary().loc["w[x1]", "estimate"])
    assert abs(np.mean(z_scores)) < 0.3
    np.testing.assert_allclose(slopes, 1.2, rtol=0.01)


def test_phantom_is_context_and_outside_option_is_not():
    frame = simulate_dominance_effect(1, 100)
    outside = frame.drop_duplicates("task").assign(option="none", count=1)
    data = read_counts(pd.concat([frame, outside], ignore_index=True), outside="none")
    fit = bg.GPUA(FORMULA).fit(data, method="map", draws=4, seed=0)
    columns = compute_columns(fit, DECOY_SET.assign(p=[0, 1, 0]), phantom="p", outside="none")
    columns = columns["relation"]
    np.testing.assert_allclose(columns[0], [0.5, 0, 0, 0], atol=1e-3)
    np.testing.assert_allclose(columns[2], [0.375, 0.375, 0, 0], atol=1e-3)
    assert not columns[:, 3].any()


def test_relations_predict_a_dominance_effect_that_the_kernel_misses(fit):
    assert fit.summary().loc["relation[dominates]", "lower"] > 0
    test = simulate_dominance_effect(2, 100)
    without = bg.GPUA(FORMULA, transfer=False).fit(fit.data, method="map", draws=200, seed=0)
    errors = [np.abs(x.predict(test)["probability"] - test["share"]).mean() for x in (fit, without)]
    assert errors[0] < 0.6 * errors[1]


def test_columns_do_not_depend_on_units_direction_or_term_order(fit):
    def convert(frame):
        return frame.assign(price=100 - 37 * frame["price"])

    data = read_counts(convert(simulate_dominance_effect(0)))
    other = bg.GPUA("price + quality").fit(data, method="map", draws=4, seed=0)
    distant = DECOY_SET.assign(quality=3 * DECOY_SET["quality"])
    actual, expected = compute_columns(other, convert(distant)), compute_columns(fit, distant)
    assert expected["discrepancy"].any()
    for name, columns in expected.items():
        np.testing.assert_allclose(actual[name], columns, atol=1e-8)


def test_discrepancy_is_zero_on_training_sets_and_grows_with_distance():
    fit = bg.GPUA("cpu + memory").fit(bg.datasets.pc(), method="map", draws=4, seed=0)
    cpu = np.array([[300, 350, 400], [300, 350, 405], [300, 350, 440]]).ravel()
    sets = pd.DataFrame({"task": np.arange(9) // 3, "option": [*"BCD"] * 3, "cpu": cpu})
    columns = compute_columns(fit, sets.assign(memory=[160, 128, 96] * 3))["discrepancy"]
    training, near, far = np.linalg.norm(columns[:, ::3], axis=0)
    assert training < 1e-9 < near < far / 4


def test_no_training_set_has_a_discrepancy_when_the_references_are_a_sample():
    frame = simulate_dominance_effect(4, 12_000)
    model = bg.GPUA(FORMULA, tastes=None)
    posterior = model.build_posterior(read_counts(frame))
    assert len(posterior.state.transfer_state.references[0].points) <= 3000
    assert "discrepancy" not in posterior.labels
    assert "discrepancy" not in model.build_predictor(posterior.state, posterior.data).terms.by_name


def test_set_of_another_group_has_a_discrepancy():
    sets = [DECOY_SET, DECOY_SET.assign(quality=[4.0, 0.0, 3.0])]
    frame = pd.concat([x.assign(task=i, group=i, count=[30, 10, 20]) for i, x in enumerate(sets)])
    fit = bg.GPUA(FORMULA).fit(read_counts(frame, group="group"), method="map", draws=4, seed=0)
    assert "discrepancy" not in compute_columns(fit, sets[0].assign(group=0), group="group")
    assert compute_columns(fit, sets[0].assign(group=1), group="group")["discrepancy"].any()


@pytest.mark.parametrize("tastes", [None, bg.LatentClasses(2, starts=1)])
def test_discrepancy_has_its_prior_variance_and_reaches_predictions(tastes):
    model = bg.GPUA("cpu", features=bg.Linear(), eta=0.1, xi=1, transfer=True, tastes=tastes)
    fit = model.fit(bg.datasets.pc(), method="map", draws=400, seed=0)
    draws = fit.found.posterior
    variances = (0.85 * draws["relation_size"]) ** 2 + draws["set_effect_size"] ** 2
    squares = (draws["discrepancy"] ** 2).sum(axis=2)
    assert np.mean(squares / variances) / 2 == pytest.approx(1, rel=0.01)
    task = pd.DataFrame({"task": 0, "option": [*"ABC"], "cpu": [250, 330, 450]})
    predictor, draw = fit.choice_predictor(fit.read(task, choices=False)), next(fit.draws())
    utility, baseline = (
        predictor.terms.compute_utility(predictor.build_parameter_values(x))
        for x in (draw, {name: x for name, x in draw.items() if name != "discrepancy"})
    )
    expected = draw["discrepancy"] @ predictor.terms.by_name["discrepancy"].columns
    assert expected.all()
    np.testing.assert_allclose(utility - baseline - expected, 0, atol=1e-9)


def test_set_effects_fit_a_set_that_no_shared_term_explains():
    """Nine sets follow a logit, except that the first two options of one have swapped shares."""
    rng, (task, option) = np.random.default_rng(0), np.indices((9, 3)).reshape(2, -1)
    x = np.array([[0, 3, middle] for middle in np.linspace(0.5, 2.5, 9)])
    shares = softmax(0.4 * x, axis=1)
    shares[4, :2] = shares[4, 1::-1]
    counts = rng.multinomial(1000, shares).ravel()
    frame = pd.DataFrame({"task": task, "option": option, "x": x.ravel(), "count": counts})
    fit = bg.MultiScaleGPUA("x").fit(read_counts(frame), method="map", draws=200, seed=0)
    np.testing.assert_allclose(fit.predict()["probability"], shares.ravel(), atol=0.04)
    assert fit.summary().loc["set_effect_size", "lower"] > 0.1


def test_certainty_of_an_irrelevant_factor_is_uniform():
    certainties = []
    for seed in range(30):
        frame = simulate_dominance_effect(seed, 100)
        frame["brand"] = np.random.default_rng(seed + 100).choice([*"abcdefgh"], len(frame))
        design = bg.Logit("brand").build_training_design(
            read_counts(frame.assign(count=frame["option"] == frame["task"] % 3))
        )
        certainties.append(AttributeOrientation.from_design(design).evidence[0, 0, 0])
    assert kstest(certainties, "uniform").pvalue > 0.05


def test_nearest_set_distance_matches_enumeration():
    rng = np.random.default_rng(0)
    sets, references = ([rng.normal(size=(n, 2)) for n in rng.integers(2, 5, 8)] for _ in range(2))
    expected = [
        min(np.linalg.norm(x[:, None] - y, axis=2).min(axis=1).max() for y in references)
        for x in sets
    ]
    arrays = [(np.vstack(x), np.cumsum([0, *map(len, x)])) for x in (sets, references)]
    actual = compute_nearest_set_distances(*arrays[0], *arrays[1], 0.5, False)
    np.testing.assert_allclose(actual, np.maximum(expected, 0.5))


@pytest.mark.parametrize("model_class", [bg.GPUA, bg.MultiScaleGPUA])
def test_interval_covers_the_share_in_an_unseen_compromise_set(model_class, data_dir):
    frame = pd.read_csv(data_dir / "held_out_sets" / "noguchi2014.csv.gz")
    is_held_out = frame.groupby("task")["x1"].transform("min") == -1
    data = bg.ChoiceData.from_long(
        frame[~is_held_out], task="task", option="option", choice="chosen"
    )
    fit = model_class("x1 + x2").fit(data, method="map", draws=400, seed=0)
    task = pd.DataFrame({"task": 0, "option": [0, 1, 2], "x1": [-1, 0, 1], "x2": [2, 1, 0]})
    share = fit.predict(task).iloc[0]
    assert share["lower"] < frame.loc[frame["x1"] == -1, "chosen"].mean() < share["upper"]
    assert share["probability"] < 0.5  # Observed: 0.18. An unbounded prior gives 1.00.


@pytest.mark.parametrize(("c", "is_plug_in"), [(None, False), (1, True), (0, True)])
def test_map_predictions_average_over_draws_unless_the_fit_is_a_point_estimate(c, is_plug_in):
    frame = simulate_dominance_effect(3, 5)
    fit = bg.Logit("price", c=c).fit(read_counts(frame), method="map", draws=200, seed=0)
    slopes = fit.idata["optimum" if is_plug_in else "posterior"]["w"].to_numpy().reshape(-1, 1, 1)
    expected = softmax(slopes * frame["price"].to_numpy().reshape(-1, 3), axis=2).mean(axis=0)
    np.testing.assert_allclose(fit.predict()["probability"], expected.ravel(), rtol=1e-9)


def test_phantom_in_scenarios_does_not_orient_the_attributes():
    scenarios = DECOY_SET.assign(p=[0, 1, 0])
    data = bg.ChoiceData.from_long(scenarios, task="task", option="option", phantom="p")
    state = bg.GPUA(FORMULA, tastes=None).build_training_design(data).encoder_state
    assert not state.transfer_state.orientation.evidence.any()


def test_prior_bounds_a_traits_shift_after_training_on_equidistant_options():
    rng, angles = np.random.default_rng(0), 2 * np.pi * np.arange(3) / 3
    angles = (angles + rng.uniform(0, 7, (300, 1)) + rng.normal(0, 0.01, (300, 3))).ravel()
    frame = pd.DataFrame({"quality": np.cos(angles), "price": np.sin(angles)})
    frame = frame.assign(task=frame.index // 3, option=frame.index % 3)
    counts = rng.multinomial(1, [1 / 3] * 3, 300).ravel()
    frame = frame.assign(age=rng.normal(size=300).repeat(3), count=counts)
    fit = bg.GPUA(f"{FORMULA} + age").fit(read_counts(frame), method="map", draws=400, seed=0)
    decoy_set = DECOY_SET.assign(quality=[1, 0.95, -1], price=[0, 0.05, 0])
    young, old = (
        fit.choice_predictor(fit.read(decoy_set.assign(age=x), choices=False)) for x in (0, 1)
    )
    shifts = [
        np.ptp(np.log(old.compute_probabilities(x) / young.compute_probabilities(x)))
        for x in fit.draws()
    ]
    assert np.mean(shifts) < 1.5


def test_simulate_refuses_assimilation_without_responses():
    scenarios = read_counts(simulate_dominance_effect(0, 20)).with_counts(None)
    with pytest.raises(bg.ModelError, match="no free parameter 'assimilation'"):
        bg.GPUA(FORMULA).simulate(scenarios, assimilation=1.5, seed=0)
