"""The ranking models support the same fitting and evaluation functions as the choice models."""

from itertools import combinations, permutations

import numpy as np
import pandas as pd
import pytest

import bayes_gpua as bg
from bayes_gpua.backends.log_density import LogDensity
from tests.models.pymc_helpers import build_logp_function

pytestmark = pytest.mark.filterwarnings("ignore::bayes_gpua.FitWarning")

TEAS = pd.DataFrame({"item": list("abcde"), "price €": [1, 2, 2.5, 4, 6], "b": [0, 2, 1, 3, 3.5]})
FORMULA = "`price €` + b"
TRUTH = {"w": [-0.8, 1.0]}
TASTES = bg.RandomTastes(["b"])
MODELS = [
    bg.PlackettLuce(),
    bg.PlackettLuce(FORMULA),
    bg.PlackettLuce(FORMULA, tastes=TASTES),
    bg.GPUA(FORMULA, eta=0.5, xi=1.0, c=1.0, features=bg.Linear()),
    bg.Thurstone(variances="item"),
    bg.Mallows(),
]


def build_scenarios(repeat_count, size=4, **settings):
    orders = list(combinations("abcde", size)) * repeat_count
    return bg.RankingData.from_orders(orders, partial="subset", **settings).with_attributes(TEAS)


@pytest.fixture(scope="module")
def data():
    simulated = bg.PlackettLuce(FORMULA).simulate(build_scenarios(24), TRUTH, seed=0)
    return simulated.distinct[0]


@pytest.fixture(scope="module", params=MODELS, ids=repr)
def fit(request, data):
    return request.param.fit(data, method="map", draws=200, seed=0)


def test_loo_counts_whole_rankings(fit):
    result, in_sample = bg.loo(fit), fit.score()["log_likelihood"] * 120
    assert result.n_data_points == 120
    assert in_sample - 15 < result.elpd < in_sample + 1
    assert fit.to_arviz().log_likelihood["choice"].shape == (1, 200, 120)


def test_order_probabilities_sum_to_one_and_match_first_choices(fit):
    orders = [list(x) for x in permutations("abde")]
    predictor = fit.predictor(orders)
    probabilities = fit.average(lambda draw: np.exp(predictor.compute_log_likelihood(draw)))
    assert probabilities.sum() == pytest.approx(1, abs=0.002)
    first = fit.predict(list("abde"))["probability"].to_numpy()
    assert first == pytest.approx(probabilities.reshape(4, 6).sum(axis=1), abs=0.003)
    assert len(fit.predict()) == fit.data.n_rows


def test_save_load_preserves_results(fit, tmp_path):
    fit.save(tmp_path / "fit.nc")
    loaded = bg.load(tmp_path / "fit.nc")
    assert loaded.model == fit.model and loaded.data.fingerprint() == fit.data.fingerprint()
    pd.testing.assert_frame_equal(bg.consensus(loaded), bg.consensus(fit))
    pd.testing.assert_series_equal(loaded.score([list("cab")]), fit.score([list("cab")]))
    assert ("b" in loaded.data.frame) == (getattr(fit.model, "formula", None) is not None)


def test_cross_validation_holds_out_whole_rankings(fit):
    result = bg.cross_validate(fit.model, fit.data, folds=3, draws=40)
    assert result.scores["choices"].tolist() == [40, 40, 40]
    assert -np.log(24) < result.log_likelihood < fit.score()["log_likelihood"]
    assert 0 < result.se < 0.2 and result.accuracy > 0.25


@pytest.mark.parametrize(
    "model", [x for x in MODELS if getattr(x, "tastes", 0) != TASTES], ids=repr
)
def test_pymc_model_matches_predictor_likelihood(model, data):
    built = model.build(data)
    draw = next(model.fit(data, method="map", seed=0, draws=8).draws("posterior"))
    total = build_logp_function(built, [built.observed_RVs[0].name])(draw)
    model = model.resolve_defaults(data)
    log_probs = model.build_predictor(
        model.build_posterior(data).state, data
    ).compute_log_likelihood(draw)
    assert total == pytest.approx(log_probs @ data.counts)


@pytest.mark.parametrize("model", [bg.PlackettLuce(), bg.Thurstone(variances="item")], ids=repr)
def test_graph_gradient_matches_finite_differences(model):
    tied = bg.RankingData.from_orders([["a", {"b", "c"}, "d"], ["d", "b"], ["c"]], partial="top")
    density = LogDensity(model.build(tied), compiled=False)
    point, step = np.random.default_rng(0).normal(size=(2, density.size)) * [[1], [1e-5]]
    difference = density(point + step)[0] - density(point - step)[0]
    assert difference == pytest.approx(2 * density(point)[1] @ step, rel=1e-4)


def test_ranking_fit_matches_exploded_choices(data):
    rows = [
        (f"{r}.{stage}", item, item == order[stage], n)
        for r, n in enumerate(data.counts)
        for order in [data.frame["item"][data.ranking_of_row == r].tolist()]
        for stage in range(3)
        for item in order[stage:]
    ]
    table = pd.DataFrame(rows, columns=["task", "item", "chosen", "n"]).merge(TEAS)
    choices = bg.ChoiceData.from_long(table, task="task", option="item", choice="chosen", count="n")
    for model in (bg.Logit(FORMULA), MODELS[3]):
        by_ranking, by_choice = (model.fit(x, method="map").summary() for x in (data, choices))
        assert by_ranking["estimate"].to_numpy() == pytest.approx(by_choice["estimate"].to_numpy())


@pytest.mark.parametrize("layout", ["persons", "expanded", "counts", "best-worst"])
def test_tastes_are_constant_within_a_ranking(layout, best_worst):
    model, persons = bg.PlackettLuce(FORMULA, tastes=TASTES), np.repeat(range(150), 5).tolist()
    scenarios = build_scenarios(150, persons=persons if layout == "persons" else None)
    if layout == "best-worst":
        answers = [(x, x[0], x[1]) for x in combinations("abcde", 4)] * 150
        scenarios = best_worst(answers, persons).with_attributes(TEAS)
    data = model.simulate(scenarios, TRUTH, w_sd=1.0, seed=0)
    fit = model.fit(
        data.distinct[0] if layout == "counts" else data, method="map", draws=200, seed=0
    )
    table = fit.summary()
    assert (np.abs(table["estimate"] - [-0.8, 1, 1]) < 3 * table["sd"]).all()
    assert table["sd"].max() < 0.2
    assert fit.predictor().get_observations().multiplicities.sum() == 750
    if data.is_panel:
        assert (
            len(bg.person_tastes(fit))
            == len(fit.predictor().get_observations("person").multiplicities)
            == 150
        )


def test_context_is_simulated_stage_by_stage():
    model, truth = MODELS[3], {"b": 6.0, "w": [-0.5, 0.5]}
    scenarios = bg.RankingData.from_orders([list("abde")], counts=[20_000]).with_attributes(TEAS)
    simulated = model.simulate(scenarios, truth, seed=0).distinct[0]
    model = model.resolve_defaults(scenarios)
    predictor = model.build_predictor(model.build_posterior(scenarios).state, simulated)
    expected = np.exp(predictor.compute_log_likelihood(truth))
    assert simulated.counts / 20_000 == pytest.approx(expected, abs=0.008)


def test_context_postestimation_accepts_rankings(data):
    fit = bg.GPUA(FORMULA).fit(data, method="map", draws=200, seed=0)
    effect = bg.context_effect(fit, target="b", competitor="a", added="d")
    assert effect.lower < 0 < effect.upper
    strength = bg.context_strength(fit)
    assert strength.lower < 0 < strength.upper
    assert bg.perceived_utility(fit, "b")["task"].nunique() == 3
    with pytest.raises(bg.ModelError, match="For rankings, use context_effect"):
        bg.target_shares(fit, target="b", competitor="a")


def test_ppc_and_compare_select_the_true_model():
    true_model, truth = (
        bg.Thurstone(variances="item"),
        {"utility": 0, "log_sd": [1.5, -0.5, -0.5, -0.5]},
    )
    data = true_model.simulate(bg.RankingData.from_orders([range(4)], counts=[300]), truth, seed=0)
    models = {"true": true_model, "Plackett-Luce": bg.PlackettLuce(), "Mallows": bg.Mallows()}
    fits = {name: x.fit(data, method="map", draws=200, seed=0) for name, x in models.items()}
    assert bg.compare(fits)["standing"].to_dict() == {
        "true": "best",
        "Plackett-Luce": "worse",
        "Mallows": "worse",
    }
    for name, fit in fits.items():
        check = bg.ppc(fit, draws=200, by="item")
        assert check.passed if name == "true" else "disagreement" in check.failed


def test_unsupported_data_raise(best_worst):
    tied = bg.RankingData.from_orders([["a", {"b", "c"}], list("cba")]).with_attributes(TEAS)
    with pytest.raises(bg.ModelError, match="ties"):
        bg.GPUA("b").fit(tied)
    with pytest.raises(bg.ModelError, match="worst item"):
        bg.GPUA("b").fit(best_worst([("abcd", "a", "b")]).with_attributes(TEAS))
    fits = {repr(x): x.fit(tied, method="map") for x in (bg.PlackettLuce(), bg.Thurstone())}
    with pytest.raises(bg.ModelError, match="condition on it"):
        bg.compare(fits)
    with pytest.raises(bg.ChoiceDataError, match="had no item 'z'"):
        fits["PlackettLuce()"].predict(["a", "z"])
    with pytest.raises(bg.ChoiceDataError, match="needs RankingData"):
        bg.Thurstone().fit([["a", "b"]])


@pytest.mark.slow
@pytest.mark.parametrize("model", MODELS[:1] + MODELS[2:3] + MODELS[4:], ids=repr)
def test_sampling_agrees_with_the_optimum(model, data):
    fit = model.fit(data, seed=0, progress=False)
    sampled, mode = fit.summary(), model.fit(data, method="map", seed=0).summary()
    assert not fit.notes
    assert (np.abs(sampled["estimate"] - mode["estimate"]) <= 1.2 * sampled["sd"] + 1e-9).all()
