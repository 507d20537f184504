from itertools import combinations, permutations

import numpy as np
import pandas as pd
import pytest
from scipy.stats import kendalltau

import bayes_gpua as bg
from bayes_gpua import Mallows, RankingData
from bayes_gpua.kernels.ranking import kemeny, mallows
from bayes_gpua.models.likelihood.ranking import mallows as mallows_likelihood

RANKS = np.array(list(permutations(range(5))))
PAIRS = np.array([RANKS[:, a] < RANKS[:, b] for a, b in combinations(range(5), 2)])
DISTANCES = (PAIRS[:, :, None] != PAIRS[:, None]).sum(axis=0)
PARTIAL = [
    [0, 1, 2, 3, 4],
    [1, {0, 2}, {3, 4}],
    [4, 0],
    [2, 1, 3],
    [{0, 3}, 1],
    [3, {1, 4}, 2],
    [0, {2, 4}],
]


def enumerate_probabilities(order, phi):
    """Compute an order's probability under each consensus, summed over its completions."""
    tiers = [x if isinstance(x, set) else {x} for x in order]
    is_consistent = np.ones(len(RANKS), bool)
    for upper, lower in combinations(tiers, 2):
        is_consistent &= RANKS[:, list(upper)].max(axis=1) < RANKS[:, list(lower)].min(axis=1)
    return (phi ** DISTANCES[is_consistent]).sum(axis=0) / (phi ** DISTANCES[0]).sum()


def test_three_items_match_closed_form(compute_probabilities):
    data, phi = RankingData.from_orders(permutations("abc")), 0.3
    z = 1 + 2 * phi + 2 * phi**2 + phi**3
    expected = phi ** np.array([0, 1, 1, 2, 2, 3]) / z
    assert compute_probabilities(Mallows(phi=phi), data, rank=[1, 2, 3]) == pytest.approx(expected)


@pytest.mark.parametrize("phi", [0.01, 0.6, 1.0])
def test_partial_rankings_sum_over_their_completions(compute_probabilities, phi):
    data = RankingData.from_orders(PARTIAL, partial="subset")
    expected = np.array([enumerate_probabilities(order, phi) for order in PARTIAL])
    for index in range(0, 120, 7):
        result = compute_probabilities(Mallows(), data, rank=RANKS[index], phi=phi)
        assert result == pytest.approx(expected[:, index], rel=1e-9)


def test_subset_probability_depends_on_absent_items(compute_probabilities):
    data = RankingData.from_orders([[0, 1], [0, 4]], partial="subset", items=range(5))
    adjacent, distant = compute_probabilities(Mallows(phi=0.5), data, rank=range(5))
    assert adjacent == pytest.approx(1 / 1.5)
    assert distant > 0.88


def test_particles_estimate_the_exact_sum():
    rng, errors = np.random.default_rng(0), []
    for _ in range(20):
        tier, gaps = rng.permutation(6), np.append(rng.integers(6, size=5), 0)
        tables = mallows.build_phi_tables(0.8, 40)
        exact = mallows._marginalize_exactly(tier, gaps, np.array([1] * 5 + [0]), tables)
        errors.append(mallows._marginalize_with_particles(tier, gaps, tables) - exact)
    assert np.std(errors) < 0.15 and abs(np.mean(errors)) < 0.06


@pytest.mark.parametrize("max_operation_count", [0, 40, 10**9], ids=["latent", "mixed", "marginal"])
def test_chain_matches_enumeration(monkeypatch, max_operation_count):
    monkeypatch.setattr(mallows_likelihood, "_MAX_MARGINAL_OPERATION_COUNT", max_operation_count)
    counts, p = [1, 2, 3, 2, 1, 2, 2], np.linspace(0.5, 1, 201)[1::2]
    data = RankingData.from_orders(PARTIAL, partial="subset", counts=counts)
    joint = np.array(
        [
            np.prod(
                [
                    enumerate_probabilities(x, phi) ** n
                    for x, n in zip(PARTIAL, counts, strict=True)
                ],
                axis=0,
            )
            for phi in 1 / p - 1
        ]
    )
    joint *= 0.4 ** (RANKS[:, 4] > RANKS[:, 1])
    joint /= joint.sum()
    model = Mallows(prior_consensus=[4, 1], prior_phi=0.4)
    result = model.fit(data, method="map", draws=8000, seed=0).found
    ranks, positions = result.posterior["rank"][0] - 1, np.arange(5)
    expected = np.einsum("o,oip->ip", joint.sum(axis=0), RANKS[:, :, None] == positions)
    assert (ranks[:, :, None] == positions).mean(axis=0) == pytest.approx(expected, abs=0.025)
    assert result.posterior["phi"].mean() == pytest.approx(
        joint.sum(axis=1) @ (1 / p - 1), abs=0.012
    )
    assert (result.optimum["rank"][0, 0] - 1 == RANKS[joint.max(axis=0).argmax()]).all()


def test_simulated_frequencies_match_probabilities(compute_probabilities):
    scenarios = RankingData.from_orders(
        [[0, 2, 4]], partial="subset", items=range(5), counts=[20_000]
    )
    truth = {"rank": [2, 5, 1, 4, 3], "phi": 0.6}
    simulated = Mallows().simulate(scenarios, truth, seed=0).distinct[0]
    assert simulated.counts / 20_000 == pytest.approx(
        compute_probabilities(Mallows(), simulated, **truth), abs=0.01
    )


def test_kemeny_matches_enumeration():
    rng, orders = np.random.default_rng(0), np.array(list(permutations(range(7))))
    for _ in range(20):
        wins = rng.integers(4, size=(7, 7)).astype(float)
        min_distance = sum(
            wins[orders[:, b], orders[:, a]] for a, b in combinations(range(7), 2)
        ).min()
        order, is_exact = kemeny.find_kemeny_order(wins)
        assert is_exact and kemeny.compute_kemeny_distance(order, wins) == min_distance


def test_kemeny_matches_integer_program_on_sixteen_items():
    from scipy.optimize import LinearConstraint, milp

    orders = np.random.default_rng(1).permuted(np.tile(range(16), (9, 1)), axis=1)
    ranks, pairs = np.argsort(orders), {x: i for i, x in enumerate(combinations(range(16), 2))}
    above = np.array([(ranks[:, a] < ranks[:, b]).sum() for a, b in pairs])
    triangles = np.zeros((560, len(pairs)))
    for constraint, (a, b, c) in zip(triangles, combinations(range(16), 3), strict=True):
        constraint[[pairs[a, b], pairs[b, c], pairs[a, c]]] = 1, 1, -1
    best = milp(
        9 - 2 * above, integrality=1, bounds=(0, 1), constraints=LinearConstraint(triangles, 0, 1)
    )
    result = bg.kemeny(RankingData.from_orders(orders))
    assert result.is_exact and result.distance == round(best.fun) + above.sum()


def test_unproven_consensus_warns():
    data = RankingData.from_orders(
        np.random.default_rng(0).permuted(np.tile(range(40), (9, 1)), axis=1)
    )
    assert not bg.kemeny(data).is_exact
    with pytest.warns(bg.FitWarning, match="not proven best"):
        Mallows().fit(data, method="map", draws=20, seed=0)


def test_mode_under_a_prior_matches_enumeration():
    rng, orders = np.random.default_rng(3), np.array(list(permutations(range(6))))
    votes = np.argsort(np.arange(6) + 2 * rng.normal(size=(7, 6)))
    model = Mallows(prior_consensus=[5, 3, 1, 4, 2, 0], prior_phi=0.45)
    result = model.fit(RankingData.from_orders(votes), method="map", draws=4).found.optimum

    def compute_distances(others):
        ranks, other_ranks = np.argsort(orders)[:, None], np.argsort(others)
        pairs = combinations(range(6), 2)
        return sum(
            (ranks[..., a] < ranks[..., b]) != (other_ranks[:, a] < other_ranks[:, b])
            for a, b in pairs
        )

    phi = np.linspace(0.01, 1, 200)[:, None]
    log_z = np.log(np.cumsum(phi ** np.arange(6), axis=1)).sum(axis=1, keepdims=True)
    log_posteriors = compute_distances(votes).sum(axis=1) * np.log(phi) - 7 * log_z
    log_posteriors += compute_distances([model.prior_consensus])[:, 0] * np.log(0.45)
    assert (np.argsort(result["rank"][0, 0]) == orders[log_posteriors.max(axis=0).argmax()]).all()


def test_consensus_recovers_the_dots_order(dots):
    fit = Mallows().fit(dots, seed=0, progress=False)
    assert not fit.notes
    assert (
        bg.consensus(fit)["item"].tolist() == bg.kemeny(dots).order == ["200", "203", "206", "209"]
    )


def test_consensus_approximates_the_potato_order(data_dir):
    data = RankingData.from_ranks(pd.read_csv(data_dir / "potato_visual.csv"))
    table = bg.consensus(Mallows().fit(data, method="map", seed=0))
    truth = pd.read_csv(data_dir / "potato_true_ranking.csv").iloc[0][table["item"]].to_numpy()
    assert kendalltau(truth, table["rank"]).statistic > 0.9
    assert (truth[:4] == [1, 2, 3, 4]).all()


@pytest.mark.parametrize(
    "settings",
    [
        {"phi": 1.5},
        {"prior_phi": 0.5},
        {"prior_consensus": ["a", "a"]},
        {"prior_consensus": ["a", "z"]},
        {"priors": {"phi": bg.Normal(0, 1)}},
    ],
)
def test_invalid_settings_raise(settings):
    with pytest.raises(bg.ModelError, match=r"phi|prior_consensus"):
        Mallows(**settings).fit(RankingData.from_orders([["a", "b"]]))


def simulate_panel(seed, *, person_sd, worths=(0, 0, 0, 0), size=4):
    """30 persons each give 10 rankings of `size` items, around their own utilities."""
    rng, item_count = np.random.default_rng(seed), len(worths)
    utilities = np.repeat(rng.normal(worths, person_sd, (30, item_count)), 10, axis=0)
    orders = np.argsort(-utilities - rng.gumbel(size=utilities.shape))
    orders = [x[np.sort(rng.permutation(item_count)[:size])].tolist() for x in orders]
    return RankingData.from_orders(orders, persons=np.arange(300) // 10, partial="subset")


@pytest.mark.parametrize("method", ["map", "nuts"])
def test_identical_repeats_count_as_one_ranking(method):
    orders = [["a", "b"]] * 4 + [["b", "a"]] * 2
    data = RankingData.from_orders(orders, counts=[30, 9, 9, 9, 9, 2], persons=range(6))
    fit = Mallows(phi=0.5).fit(data, method=method, draws=2000, seed=0)
    assert bg.probability_best(fit)["a"] == pytest.approx(1 / (1 + 0.5**2), abs=0.03)


@pytest.mark.filterwarnings("ignore::bayes_gpua.FitWarning")
@pytest.mark.parametrize(
    ("item_count", "size"), [(4, 4), pytest.param(8, 6, marks=pytest.mark.slow)]
)
def test_repeated_rankings_of_equal_items_have_no_confident_winner(item_count, size):
    probabilities = []
    for seed in range(10 if item_count == size else 3):
        data = simulate_panel(seed, person_sd=3, worths=np.zeros(item_count), size=size)
        fit = Mallows().fit(data, method="map", draws=200, seed=seed)
        probabilities.append(bg.probability_best(fit).max())
    assert max(probabilities) < 0.95


def test_independent_repeats_keep_their_information():
    data = simulate_panel(0, person_sd=0, worths=(1.5, 1, 0.5, 0))
    fit = Mallows().fit(data, method="map", draws=1000, seed=0)
    independent_sd = fit.found.posterior["phi"].std()
    assert fit.summary().loc["phi", "sd"] == pytest.approx(independent_sd, rel=0.2)
