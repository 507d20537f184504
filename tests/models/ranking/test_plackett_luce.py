from itertools import combinations, permutations

import numpy as np
import pandas as pd
import pytest

import bayes_gpua as bg
from bayes_gpua import PlackettLuce, RankingData


def compute_deviance(fit):
    return -2 * fit.score()["log_likelihood"] * fit.data.n_choices


def get_estimates(fit):
    return fit.summary()["estimate"]


def enumerate_weak_orders(items):
    if not items:
        yield []
    for size in range(1, len(items) + 1):
        for tier in combinations(items, size):
            for rest in enumerate_weak_orders([x for x in items if x not in tier]):
                yield [set(tier), *rest]


def compute_davidson_probability(order, worth, delta):
    def compute_weight(tier):
        return delta[len(tier)] * np.prod([worth[x] for x in tier]) ** (1 / len(tier))

    probability, remaining = 1.0, set().union(*order)
    for tier in order:
        probability *= compute_weight(tier) / sum(
            compute_weight(x) for k in delta for x in combinations(remaining, k)
        )
        remaining -= tier
    return probability


def test_probability_matches_textbook_example(compute_probabilities):
    data = RankingData.from_orders([[5, 1, 4]])
    assert compute_probabilities(
        PlackettLuce(), data, log_worth=np.log([1, 4, 5])
    ) == pytest.approx(5 / 10 / 5)


def test_top_k_sums_over_the_rest_and_a_subset_ignores_it(compute_probabilities):
    worths = np.log([1, 4, 5, 10])
    top, subset = (
        RankingData.from_orders([[2, 0]], partial=x, items=range(4)) for x in ("top", "subset")
    )
    assert compute_probabilities(PlackettLuce(), top, log_worth=worths) == pytest.approx(
        5 / 20 * 1 / 15
    )
    assert compute_probabilities(PlackettLuce(), subset, log_worth=worths) == pytest.approx(5 / 6)


def test_tie_probabilities_and_simulation_match_davidson(compute_probabilities):
    worth, delta = np.array([1, 2, 0.5, 3]), {1: 1, 2: 0.7, 3: 0.3, 4: 2.0}
    orders, truth = (
        list(enumerate_weak_orders(range(4))),
        {"log_worth": np.log(worth), "tie": [0.7, 0.3, 2]},
    )
    data = RankingData.from_orders(orders)
    actual = compute_probabilities(PlackettLuce(), data, **truth)
    assert actual == pytest.approx([compute_davidson_probability(x, worth, delta) for x in orders])
    assert actual.sum() == pytest.approx(1)
    simulated = (
        PlackettLuce().simulate(data.with_counts(np.full(75, 400.0)), truth, seed=0).distinct[0]
    )
    expected = 30_000 * compute_probabilities(PlackettLuce(), simulated, **truth)
    assert (
        (simulated.counts - expected) ** 2 / expected
    ).sum() < 115  # χ² with 74 degrees of freedom, at p = 0.002.


def test_best_worst_is_two_sequential_choices(compute_probabilities, best_worst):
    data = best_worst([("abcd", *picks) for picks in permutations("abcd", 2)])
    actual = compute_probabilities(PlackettLuce(), data, log_worth=np.log([1, 2, 4, 8]))
    assert actual[0] == pytest.approx(1 / 15 * (1 / 2) / (1 / 2 + 1 / 4 + 1 / 8))
    assert actual.sum() == pytest.approx(1)


def test_nascar_matches_the_published_worths(races):
    actual = get_estimates(PlackettLuce(c=0).fit(races(83), method="map"))
    published = {"PJ Jones": 4.15, "Scott Pruett": 3.62, "Mark Martin": 2.08, "Dick Trickle": -0.31}
    for driver, value in published.items():
        difference = actual[f"log_worth[{driver}]"] - actual["log_worth[Austin Cameron]"]
        assert difference == pytest.approx(value, abs=0.005)


def test_all_87_drivers_need_a_prior(races):
    table = PlackettLuce().fit(races(87), method="map", seed=0).summary()
    assert len(table) == 88 and table["sd"].max() < 1
    losers = "Andy Hillenburg, Gary Bradberry, Jason Hedlesky, Randy Renfrow only ever lose"
    with pytest.raises(bg.NotIdentifiedError, match=losers):
        PlackettLuce(c=0).fit(races(87), method="map")


def test_connectivity_errors_name_the_components():
    orders = [list("ab"), list("ba"), list("cd"), list("dc")]
    disconnected = RankingData.from_orders(orders, partial="subset")
    with pytest.raises(
        bg.NotIdentifiedError, match=r"2 disconnected components: \(a, b\), \(c, d\)"
    ):
        PlackettLuce(c=0).fit(disconnected, method="map")
    with pytest.warns(bg.FitWarning, match="disconnected components"):
        PlackettLuce().fit(disconnected, method="map")
    weakly_connected = RankingData.from_orders([*orders, list("ac")], partial="subset")
    with pytest.raises(bg.NotIdentifiedError, match="c, d beat only each other"):
        PlackettLuce(c=0).fit(weakly_connected, method="map")


@pytest.mark.parametrize(("c", "tolerance"), [(0, 0.002), (None, 0.01)])
def test_netflix_matches_the_published_fit(netflix, c, tolerance):
    """The published fit has a weak prior, intermediate between these two."""
    fit = PlackettLuce(c=c).fit(netflix, method="map")
    actual = get_estimates(fit).to_numpy()[:4]
    assert actual - actual[0] == pytest.approx([0, 0.671, -0.314, -0.431], abs=tolerance)
    assert compute_deviance(fit) == pytest.approx(3493.5, abs=0.1)


def test_pudding_matches_davidson(data_dir):
    table = pd.read_csv(data_dir / "pudding.csv")
    orders = [x for i, j in table[["i", "j"]].to_numpy() for x in ([i, j], [j, i], [{i, j}])]
    counts = table[["w_ij", "w_ji", "t_ij"]].to_numpy().ravel()
    data = RankingData.from_orders(orders, counts=counts, partial="subset")
    fit = PlackettLuce(c=0).fit(data, method="map")
    worths = np.exp(get_estimates(fit).to_numpy()[:6])
    published = [0.139, 0.173, 0.162, 0.165, 0.159, 0.202]
    assert worths / worths.sum() == pytest.approx(published, abs=0.0005)
    assert get_estimates(fit)["tie"] == pytest.approx(0.747, abs=0.0005)
    assert compute_deviance(fit) == pytest.approx(1619.4, abs=0.05)


@pytest.mark.parametrize("kind", ["top", "tied", "best-worst"])
def test_worths_and_a_factor_give_the_same_fit(kind, best_worst):
    shape = {"top": ["a", "b"], "tied": ["a", {"b", "c"}, "d", "e"]}
    if kind in shape:
        scenarios = RankingData.from_orders(
            [shape[kind]], counts=[400], items="abcde", partial="top"
        )
    else:
        scenarios = best_worst([(x, x[0], x[1]) for x in combinations("abcde", 4)])
        scenarios = scenarios.with_counts(np.full(5, 80.0))
    truth = {"log_worth": [1, 0.5, 0, -0.5, -1]} | ({"tie": 0.4} if kind == "tied" else {})
    data = PlackettLuce().simulate(scenarios, truth, seed=1)
    worths, factor = (
        PlackettLuce(x, c=0).fit(data, method="map", seed=0) for x in (None, "C(item)")
    )
    assert compute_deviance(worths) == pytest.approx(compute_deviance(factor))
    actual, draws = get_estimates(worths).to_numpy(), worths.idata.posterior["log_worth"].values[0]
    assert actual[1:5] - actual[0] == pytest.approx(get_estimates(factor)[:4].to_numpy(), abs=1e-5)
    errors = factor.summary()["sd"][:4].to_numpy()
    assert (draws[:, 1:] - draws[:, :1]).std(axis=0) == pytest.approx(errors, rel=0.01)
    assert actual == pytest.approx(np.hstack(list(truth.values())), abs=0.25)


def test_repeated_rankings_by_one_person_keep_standard_errors():
    orders = np.random.default_rng(0).permuted(np.tile(range(4), (200, 1)), axis=1)
    once = RankingData.from_orders(orders)
    repeated = RankingData.from_orders(orders, counts=[9] * 200, persons=range(200))
    errors = [
        PlackettLuce(c=0).fit(x, method="map", seed=0).summary()["sd"] for x in (once, repeated)
    ]
    assert errors[1].to_numpy() == pytest.approx(errors[0].to_numpy(), rel=0.15)


def test_priors_and_penalty_are_applied():
    data = RankingData.from_orders({("a", "b"): 7, ("b", "a"): 1})
    half = get_estimates(PlackettLuce(c=2).fit(data, method="map"))["log_worth[a]"]
    assert 7 - 8 / (1 + np.exp(-2 * half)) == pytest.approx(2 * half)
    priors = {"log_worth[a]": bg.Normal(-1, 0.001), "log_worth": bg.Normal(1, 0.001)}
    estimates = get_estimates(PlackettLuce(priors=priors).fit(data, method="map"))
    assert estimates.to_numpy() == pytest.approx([-1, 1], abs=1e-3)


def test_thousand_items_allocate_no_dense_design_matrix():
    import tracemalloc

    rng = np.random.default_rng(0)
    truth, shown = (
        rng.normal(size=1000),
        (rng.integers(1000, size=(20_000, 1)) + rng.integers(1, 100, (20_000, 10)).cumsum(axis=1))
        % 1000,
    )
    orders = np.take_along_axis(shown, np.argsort(-truth[shown] - rng.gumbel(size=shown.shape)), 1)
    tracemalloc.start()
    data = RankingData.from_orders(orders, partial="subset")
    fit = PlackettLuce(c=0).fit(data, method="map", draws=10)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 200e6  # A column for each item would take 1,600 MB.
    assert np.corrcoef(get_estimates(fit), truth)[0, 1] > 0.99
