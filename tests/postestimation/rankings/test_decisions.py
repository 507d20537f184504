import pandas as pd
import pytest
from matplotlib.figure import Figure
from scipy.stats import beta

import bayes_gpua as bg


def build_votes(first, second):
    return bg.RankingData.from_orders({("a", "b"): first, ("b", "a"): second})


def test_condorcet_prior_overturns_the_majority():
    model = bg.Mallows(phi=1 / 0.6 - 1, prior_consensus=["b", "a"], prior_phi=0.2 / 0.8)
    fit = model.fit(build_votes(10, 8), method="map", draws=4000, seed=0)
    decision = bg.decide(fit)
    assert (decision.mle, decision.map, decision.bayes) == ("a", "b", "b")
    odds = 0.2 / 0.8 * (0.6 / 0.4) ** 2
    assert bg.probability_best(fit)["a"] == pytest.approx(odds / (1 + odds), abs=0.025)
    assert fit.predict(["a", "b"])["probability"].tolist() == pytest.approx([0.4, 0.6])


def test_bayes_and_mle_actions_differ_for_two_more_wins():
    fit = bg.Mallows().fit(build_votes(10, 4), method="map", draws=8000, seed=0)

    def compute_loss(bet, truth):
        probability = truth.probability(["a", "b"]) ** 2
        return 1 - probability if bet == "yes" else probability

    decision = bg.decide(fit, compute_loss, ["yes", "no"])
    assert (decision.bayes, decision.mle) == ("no", "yes")
    assert decision.losses.loc["no", "bayes"] == pytest.approx(0.485, abs=0.005)
    assert decision.losses.loc["no", "mle"] == pytest.approx(0.510, abs=0.0005)
    assert bg.probability_beats(fit, "a", "b") == pytest.approx(beta(11, 5).sf(0.5), abs=0.01)


def test_rarely_ranked_item_leads_only_under_maximum_likelihood(races):
    fit = bg.PlackettLuce().fit(races(83), method="map", draws=400, seed=0)
    decision = bg.decide(fit, lambda driver, truth: truth.rank[driver])
    assert (decision.bayes, decision.mle) == ("Mark Martin", "PJ Jones")
    width = bg.consensus(fit).set_index("item").eval("upper - lower")
    assert width["PJ Jones"] > 3 * width["Mark Martin"]


def test_nonexistent_mle_is_explained():
    decision = bg.decide(bg.PlackettLuce().fit(build_votes(3, 0), method="map", seed=0))
    assert (decision.bayes, decision.mle) == ("a", None)
    assert "b only ever loses" in repr(decision)


def test_consensus_is_best_first_with_intervals():
    data = bg.RankingData.from_orders(
        {("z", "x", "y"): 30, ("z", "y", "x"): 28, ("x", "z", "y"): 2}
    )
    fit = bg.Thurstone().fit(data, method="map", seed=0)
    assert bg.consensus(fit).to_dict("list") == {
        "item": ["z", "x", "y"],
        "rank": [1, 2, 3],
        "lower": [1, 2, 2],
        "upper": [1, 3, 3],
    }
    assert bg.consensus(fit, ["y", "z"])["item"].tolist() == ["z", "y"]
    assert bg.probability_beats(fit, "x", "y") + bg.probability_beats(fit, "y", "x") == 1
    with pytest.raises(bg.ModelError, match="no item 'w'"):
        bg.probability_beats(fit, "x", "w")


def test_new_items_are_ranked_by_their_attributes():
    data = build_votes(30, 10).with_attributes({"item": ["a", "b"], "price": [1, 2]})
    fit = bg.PlackettLuce("price").fit(data, method="map", seed=0)
    assert bg.consensus(fit)["item"].tolist() == ["a", "b"]
    new = pd.DataFrame({"item": ["expensive", "cheap", "duplicate"], "price": [3, 0.5, 0.5]})
    assert bg.probability_best(fit, new)["cheap"] == pytest.approx(0.5, abs=0.01)


def test_plot_consensus_escapes_labels():
    data = bg.RankingData.from_orders({("$5 or $6", "_b"): 30, ("_b", "$5 or $6"): 10})
    ax = Figure().subplots()
    assert bg.plot_consensus(bg.PlackettLuce().fit(data, method="map"), ax=ax) is ax
    assert [x.get_text() for x in ax.get_yticklabels()] == [r"\$5 or \$6", " _b"]
