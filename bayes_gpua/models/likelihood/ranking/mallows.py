"""The Mallows predictor, and the posterior, whose discrete consensus rules out Newton and NUTS."""

from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import permutations
from threading import Event
from typing import Any, NoReturn

import numpy as np
from scipy.optimize import minimize_scalar

from bayes_gpua.arrays import Arrays, Bools, Floats, Ints, Tensor, compute_offsets
from bayes_gpua.data.ranking.ranking_data import RankingData
from bayes_gpua.errors import ModelError
from bayes_gpua.inference.diagnostics import Note
from bayes_gpua.inference.draws import Draws, split_chains
from bayes_gpua.inference.methods.map_estimation import approximate_posterior
from bayes_gpua.inference.methods.nuts import ChainSampler, build_sampler
from bayes_gpua.inference.parameters import ParameterValues
from bayes_gpua.inference.posterior import SamplerSettings
from bayes_gpua.kernels.kernel import is_symbolic
from bayes_gpua.kernels.ranking import kemeny, mallows
from bayes_gpua.messages import Argument, Message
from bayes_gpua.models.likelihood.ranking.clustering import compute_design_effect_weights
from bayes_gpua.models.likelihood.ranking.connectivity import check_connectivity
from bayes_gpua.models.likelihood.ranking.items import ItemIndex
from bayes_gpua.models.likelihood.ranking.predictor import (
    RankingPosterior,
    UniqueRankingPredictor,
    require_observed_rankings,
)
from bayes_gpua.results.protocols import Draw

_Z_SCORES = np.linspace(-mallows.MAX_Z_SCORE, mallows.MAX_Z_SCORE, 4001)
_MIN_PHI = 1e-9
_MAX_ENUMERATED_ITEM_COUNT = 5
_MAP_CHAIN_COUNT = 4
_MAX_LATENT_ELEMENT_COUNT = 2_000_000
# Latent orders mix slowly, so a ranking is marginalized at up to this multiple of their cost.
_MAX_COST_RATIO = 20
_MAX_MARGINAL_OPERATION_COUNT = 20_000
_NUTS_ARGUMENT = Argument("method", "nuts")

# An order, with its Kemeny distances from the data and from the prior consensus.
type _Candidate = tuple[Ints, float, float]


class MallowsPredictor(UniqueRankingPredictor):
    """Scores and simulates rankings. Where `fixed_phi` is None, each draw supplies φ."""

    def __init__(self, fixed_phi: float | None, items: ItemIndex, data: RankingData) -> None:
        super().__init__(data)
        self.fixed_phi, self.items = fixed_phi, items
        self.item_of_row = items.get_item_indices(unique := self.unique_data)
        self.kernel_data = (self.item_of_row, unique.place_of_row, unique.starts)

    @cached_property
    def operation_counts(self) -> Floats:
        """An upper bound on the operations for each unique ranking's exact probability."""
        data, item_count, sizes = self.unique_data, len(self.items.labels), self.unique_data.sizes
        is_last_tier = data.place_of_row + data.tier_size == sizes[data.ranking_of_row]
        subsets = (2.0 ** np.minimum(data.tier_size, 99) - 1) / data.tier_size * ~is_last_tier
        state_counts = ((item_count - 1) / np.maximum(sizes - 1, 1)) ** (sizes - 1)
        subset_counts = np.add.reduceat(subsets, data.starts[:-1])
        return np.where(sizes == item_count, sizes**2, state_counts * sizes * subset_counts)

    @property
    def cost(self) -> int:
        operation_count = np.minimum(self.operation_counts, mallows.MAX_EXACT_OPERATION_COUNT).sum()
        return int(operation_count / 4) + self.data.n_rankings

    def evaluate_unique(self, values: Draw) -> Tensor:
        if is_symbolic(rank := values["rank"]):
            phi, rank = values["phi"] * np.ones(1), rank.argsort().argsort()
            return mallows.MALLOWS_KERNEL(phi, rank, *self.kernel_data)[0]
        return mallows.compute_log_probabilities(*self._parse_draw(values), *self.kernel_data)

    def simulate(self, draw: Draw, rng: np.random.Generator) -> RankingData:
        data = self.expanded_data
        item = self.items.get_item_indices(data)
        positions = mallows.sample_positions(*self._parse_draw(draw), item, data.starts, rng)
        return data.sorted_by(-positions)

    def _parse_draw(self, draw: Draw) -> tuple[float, Ints]:
        """Return φ and the zero-based consensus ranks."""
        phi = float(draw["phi"] if self.fixed_phi is None else self.fixed_phi)
        if not 0 < phi <= 1:
            raise ModelError(f"phi must be above 0 and at most 1, not {phi}.")
        return phi, np.argsort(np.argsort(draw["rank"], kind="stable"))


class MallowsSampler:
    """Samples the consensus and φ.

    Args:
        counts: Each unique ranking's count, which may be fractional.
        rounding: What to add to a count before it is truncated to a number of latent orders.
    """

    def __init__(self, posterior: MallowsPosterior, counts: Floats, rounding: Any = 0) -> None:
        predictor = posterior.predictor
        data, item_count = predictor.unique_data, len(predictor.items.labels)
        item, is_full = predictor.item_of_row, data.sizes == item_count
        limit = np.minimum(_MAX_COST_RATIO * item_count * data.times, _MAX_MARGINAL_OPERATION_COUNT)
        is_marginal = ~is_full & (predictor.operation_counts <= limit)
        is_latent = ~is_full & ~is_marginal
        counts = np.where(is_latent, np.floor(counts + rounding), counts)
        voters = np.repeat(np.flatnonzero(is_latent), counts[is_latent].astype(np.int64))
        if len(voters) * item_count > _MAX_LATENT_ELEMENT_COUNT:
            raise ModelError(
                f"Mallows would sample a latent full order for each of {len(voters):,} rankings of "
                f"a subset, above its limit of {_MAX_LATENT_ELEMENT_COUNT // item_count:,} for "
                f"{item_count} items. Use PlackettLuce or Thurstone."
            )
        tier = np.full((data.n_rankings, item_count), -1)
        tier[data.ranking_of_row, item] = data.place_of_row
        # The sum over the orders within a tier of k items of a full ranking is Z for k items.
        tier_counts = (counts * is_full)[data.ranking_of_row] / data.tier_size
        normalizer_counts = np.bincount(data.tier_size, tier_counts, item_count + 1).astype(float)
        normalizer_counts[item_count] -= counts[is_full].sum() + len(voters)

        def count_selected_wins(is_selected: Bools | bool) -> Floats:
            return kemeny.count_wins(*predictor.kernel_data, counts * is_selected, item_count)

        self.wins, self.full_wins = count_selected_wins(True), count_selected_wins(is_full)
        marginal_rows = is_marginal[data.ranking_of_row]
        self.target = mallows.ChainTarget(
            margin=self.full_wins - self.full_wins.T,
            prior_margin=posterior.prior_wins - posterior.prior_wins.T,
            normalizer_counts=normalizer_counts,
            phi_grid=posterior.phi_grid,
            item=item[marginal_rows],
            position=data.place_of_row[marginal_rows],
            starts=compute_offsets(data.sizes[is_marginal]),
            counts=counts[is_marginal],
            tier=tier[voters],
        )
        self.sweep_count = 2 if is_marginal.any() else 5 if len(voters) else 20

    def run_chains(
        self, settings: SamplerSettings, rng: np.random.Generator
    ) -> tuple[Ints, Floats]:
        """Return zero-based ranks, of shape (chain, draw, item), and φ, of shape (chain, draw)."""
        from tqdm import tqdm

        assert settings.draws is not None and settings.tune is not None
        ranks = np.empty((settings.chains, settings.draws, len(self.wins)), np.int64)
        phis, steps = np.empty(ranks.shape[:2]), range(-settings.tune, settings.draws)
        total, stop = settings.chains * len(steps), Event()
        progress = tqdm(desc="Sampling", total=total, leave=False, disable=not settings.progress)

        def run_chain(index: int, rng: np.random.Generator) -> None:
            chain = self._initialize_chain(rng)
            for step in steps:
                if stop.is_set():
                    return
                phi = mallows.advance_chain(chain, self.target, self.sweep_count, rng)
                ranks[index, max(step, 0)], phis[index, max(step, 0)] = chain.rank, phi
                progress.update()

        with progress, ThreadPoolExecutor(settings.thread_count) as pool:
            try:
                list(pool.map(run_chain, range(settings.chains), rng.spawn(settings.chains)))
            finally:
                stop.set()  # On Ctrl-C, each chain stops at its next draw.
        return ranks, phis

    def _initialize_chain(self, rng: np.random.Generator) -> mallows.ChainState:
        """Start at a local optimum of a random order, so that R-hat can detect separate modes."""
        voter_count, item_count = self.target.tier.shape
        consensus = kemeny.improve_order(rng.permutation(item_count), self.wins - self.wins.T)
        orders = np.tile(consensus, (voter_count, 1))
        for latent, tier in zip(orders, self.target.tier, strict=True):
            ranked = latent[tier[latent] >= 0]
            latent[tier[latent] >= 0] = ranked[np.argsort(tier[ranked], kind="stable")]
        position = np.tile(np.arange(item_count), voter_count)
        starts = np.arange(voter_count + 1) * item_count
        wins = kemeny.count_wins(orders.ravel(), position, starts, np.ones(voter_count), item_count)
        distance = kemeny.compute_kemeny_distance(consensus, wins + self.full_wins)
        rank, scalars = np.argsort(consensus), np.array([rng.uniform(-1, 1), distance])
        return mallows.ChainState(consensus, rank, orders, np.argsort(orders), scalars)


@dataclass(frozen=True, eq=False, kw_only=True)
class MallowsPosterior(RankingPosterior):
    """The joint posterior of the consensus, as each item's `rank`, and of `phi`."""

    predictor: MallowsPredictor
    prior_order: Ints
    prior_phi: float

    is_differentiable = False

    @property
    def item_count(self) -> int:
        return len(self.state.labels)

    @cached_property
    def phi_grid(self) -> Floats:
        phis = self.space.compute_hyperparameters(_Z_SCORES[:, None])["phi"]
        phis = np.ravel(phis) * np.ones(len(_Z_SCORES))
        return np.clip(phis, _MIN_PHI, 1)

    @cached_property
    def prior_wins(self) -> Floats:
        """Pseudo-counts: an order's log prior is minus its Kemeny distance from them."""
        order, wins = self.prior_order, np.zeros((self.item_count, self.item_count))
        wins[np.ix_(order, order)] = -np.log(self.prior_phi) * np.triu(np.ones(len(order)), 1)
        return wins

    def check_data(self) -> list[Note]:
        require_observed_rankings(data := self.predictor.data)
        return check_connectivity(data, has_prior=True, connect_ties=True)

    @cached_property
    def sampler(self) -> MallowsSampler:
        return MallowsSampler(self, self.predictor.unique_data.times)

    def sample_clustered(self, settings: SamplerSettings, rng: np.random.Generator) -> Arrays:
        """Sample `Draws.robust` for panel data, from the likelihood with design-effect weights."""
        if not (data := self.predictor.data).is_panel:
            return {}
        weights = data.times * compute_design_effect_weights(data)
        counts = np.bincount(self.predictor.unique_index, weights).astype(float)
        # A latent order has no fractional weight, so each chain rounds the counts at random.
        chains = [
            MallowsSampler(self, counts, rounding).run_chains(replace(settings, chains=1), rng)
            for rounding in rng.random((settings.chains, len(counts)))
        ]
        return self.name_draws(*map(np.concatenate, zip(*chains, strict=True)))

    def compute_robust_draws(self, posterior: Arrays, rng: np.random.Generator) -> Arrays:
        chain_count, draw_count = posterior["rank"].shape[:2]
        settings = SamplerSettings(draws=draw_count, chains=chain_count)
        return self.sample_clustered(settings.apply_defaults(**self.sampler_defaults), rng)

    @property
    def sampler_defaults(self) -> dict[str, Any]:
        return {"draws": 1000, "tune": 300}

    def sample_prior(self, rng: np.random.Generator) -> tuple[Arrays, list[str]]:
        order, indices = rng.permutation(self.item_count), np.arange(len(self.prior_order))
        starts = np.array([0, len(indices)])
        positions = mallows.sample_positions(self.prior_phi, indices, indices, starts, rng)
        order[np.isin(order, self.prior_order)] = self.prior_order[np.argsort(positions)]
        phi = np.interp(rng.normal(), _Z_SCORES, self.phi_grid)
        return self.name_draws(np.argsort(order), phi), []

    def declare_named_parameters(self) -> ParameterValues:
        """Declare the consensus as the ranks of normal scores, which Metropolis steps update."""
        import pymc as pm
        from pytensor.gradient import undefined_grad

        from bayes_gpua.inference import named_variables as named

        def compute_ranks(scores: Tensor) -> Tensor:
            scores = undefined_grad(scores) if is_symbolic(scores) else scores
            return 1.0 + (scores[:, :, None] > scores[:, None]).sum(axis=2)

        dims = named.declare_dims({"rank_dim": self.state.names})
        mapping = named.build_standard_map(compute_ranks, self.item_count)
        rank = named.declare_normal_function("rank", mapping, dims)
        if self.prior_wins.any():
            pm.Potential("prior_consensus", -(self.prior_wins * (rank[:, None] > rank)).sum())
        # This equals φ. It connects the likelihood to the undefined gradient, without which PyMC
        # would choose NUTS for a discontinuous density.
        phi = pm.math.minimum(named.declare_hyperparameters(self.space)["phi"], rank.max())
        return {"phi": phi, "rank": rank}

    def expand_log_likelihood(self, *_: Any) -> NoReturn:
        raise ModelError("The consensus is discrete, so Mallows has no Laplace approximation.")

    def name_draws(self, ranks: Ints, phis: Any) -> Arrays:
        return {"rank": ranks + 1.0} | ({"phi": phis} if self.predictor.fixed_phi is None else {})

    def find_mode(self, rank_draws: Ints) -> tuple[Ints, float, list[Note]]:
        """Return the ranks and φ of the joint posterior mode, and a note if it is not proven."""
        is_full = bool((self.predictor.unique_data.sizes == self.item_count).all())
        if self.item_count <= _MAX_ENUMERATED_ITEM_COUNT:
            orders, is_proven = [np.array(x) for x in permutations(range(self.item_count))], True
        else:
            orders, is_proven = self._find_kemeny_orders()
            is_proven &= is_full
        ranks = [np.argsort(order) for order in orders]
        if is_proven:
            modes = [(rank, self._optimize_phi(rank)) for rank in ranks]
            return *max(modes, key=lambda mode: self._compute_log_posterior(*mode)), []
        ranks += [np.array(x) for x, _ in Counter(map(tuple, rank_draws)).most_common(2)]
        ranks.append(np.argsort(np.argsort(rank_draws.mean(axis=0))))
        phi = self._optimize_phi(ranks[-1])
        rank = self._improve_ranks(
            max(ranks, key=lambda x: self._compute_log_posterior(x, phi)), phi
        )
        cause = "some rankings are of subsets"
        if is_full:
            cause = f"over {kemeny.MAX_EXACT_ITEM_COUNT} items have conflicting pairwise majorities"
        text = Message(
            f"The consensus comes from a local search, and is not proven best: {cause}.",
            t"{_NUTS_ARGUMENT} averages over the orders instead.",
        )
        return rank, self._optimize_phi(rank), [Note("not_proven", text)]

    def _find_kemeny_orders(self) -> tuple[list[Ints], bool]:
        """Return the orders optimal for some weighting of data and prior, and if all are exact."""
        wins, prior, exactness = self.sampler.wins, self.prior_wins, []

        def solve_weighted(data_weight: float, prior_weight: float) -> _Candidate:
            order, is_exact = kemeny.find_kemeny_order(data_weight * wins + prior_weight * prior)
            exactness.append(is_exact)
            data_distance = kemeny.compute_kemeny_distance(order, wins)
            return order, data_distance, kemeny.compute_kemeny_distance(order, prior)

        def search_between(a: _Candidate, b: _Candidate) -> list[Ints]:
            data_weight, prior_weight = a[2] - b[2], b[1] - a[1]  # At these weights a and b tie.
            if min(data_weight, prior_weight) <= 1e-9:
                return []
            c = solve_weighted(data_weight, prior_weight)
            if data_weight * (c[1] - a[1]) + prior_weight * (c[2] - a[2]) > -1e-9:
                return []
            return [*search_between(a, c), c[0], *search_between(c, b)]

        by_data = solve_weighted(1, 0)
        if not prior.any():
            return [by_data[0]], all(exactness)
        by_prior = solve_weighted(1, (wins.sum() + 1) / prior.max())
        return [by_data[0], *search_between(by_data, by_prior), by_prior[0]], all(exactness)

    def _improve_ranks(self, rank: Ints, phi: float) -> Ints:
        """Swap adjacent items until no swap increases the log posterior."""
        best, position, attempt_count = self._compute_log_posterior(rank, phi), 0, 0
        while attempt_count < self.item_count - 1:
            swapped = rank + (rank == position) - (rank == position + 1)
            if (log_posterior := self._compute_log_posterior(swapped, phi)) > best + 1e-9:
                rank, best, attempt_count = swapped, log_posterior, 0
            position, attempt_count = (position + 1) % (self.item_count - 1), attempt_count + 1
        return rank

    def _optimize_phi(self, rank: Ints) -> float:
        if self.predictor.fixed_phi is not None:
            return float(self.predictor.fixed_phi)
        result = minimize_scalar(
            lambda log_phi: -self._compute_log_posterior(rank, np.exp(log_phi)),
            bounds=np.log([self.phi_grid.min(), self.phi_grid.max()]),
        )
        return float(np.exp(result.x))

    def _compute_log_posterior(self, rank: Ints, phi: float) -> float:
        """Omits the default prior on φ, which is flat in 1 / (1 + φ)."""
        log_probs = mallows.compute_log_probabilities(phi, rank, *self.predictor.kernel_data)
        log_prior = -kemeny.compute_kemeny_distance(np.argsort(rank), self.prior_wins)
        for item in self.space.free_hyperparameters:
            log_prior += 0 if item.transform else float(item.prior.compute_log_density(phi))
        return float(self.predictor.unique_data.times @ log_probs) + log_prior


@build_sampler.register
def _build_metropolis_sampler(posterior: MallowsPosterior, backend: str) -> ChainSampler:
    return lambda settings, rng: posterior.label_draws(
        posterior.name_draws(*posterior.sampler.run_chains(settings, rng)),
        robust=posterior.sample_clustered(settings, rng),
        sampler="Metropolis",
    )


@approximate_posterior.register
def _approximate_consensus(
    posterior: MallowsPosterior, draw_count: int, rng: np.random.Generator
) -> Draws:
    """Take the draws from short Markov chains, and search for the mode."""
    settings = SamplerSettings(-(-draw_count // _MAP_CHAIN_COUNT), 200, _MAP_CHAIN_COUNT)
    ranks, phis = posterior.sampler.run_chains(settings, rng)
    within, between = ranks.var(axis=1).mean(axis=0), ranks.mean(axis=1).var(axis=0)
    ranks, phis = ranks.reshape(-1, posterior.item_count)[:draw_count], phis.ravel()[:draw_count]
    rank, phi, notes = posterior.find_mode(ranks)
    if draw_count >= 400 and (between > 0.2 * within + 0.01).any():
        remedy = t"Use {_NUTS_ARGUMENT} with more {Argument('draws')}."
        text = Message("The Markov chains that give the intervals disagree.", remedy)
        notes.insert(0, Note("r_hat", text))
    optimum = split_chains(posterior.name_draws(rank[None], np.array([phi])), 1)
    draws = split_chains(posterior.name_draws(ranks, phis), 1)
    clustered = posterior.sample_clustered(settings, rng)
    robust = {name: np.concatenate(x)[None, :draw_count] for name, x in clustered.items()}
    return posterior.label_draws(draws, optimum=optimum, robust=robust, notes=notes)
