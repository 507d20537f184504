"""Bind a model with random coefficients to `inference/gibbs/`, and name the draws."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from bayes_gpua.arrays import Arrays, Bools
from bayes_gpua.inference.draws import Draws, split_chains
from bayes_gpua.inference.gibbs.chains import Chains
from bayes_gpua.inference.gibbs.transitions import ChainState
from bayes_gpua.inference.posterior import SamplerSettings
from bayes_gpua.models.compiled.posterior import CompiledPosterior


@dataclass(frozen=True, eq=False)
class GibbsSampler:
    """HMC within Gibbs, for a utility that is linear in each person's coefficients."""

    posterior: CompiledPosterior
    label_draws: Callable[..., Draws]

    def sample_chains(self, settings: SamplerSettings, rng: np.random.Generator) -> Draws:
        rngs, lanes = rng.spawn(settings.chains), self.posterior.layout.lane_of_person
        states = [self.draw_initial_state(x) for x in rngs]
        chains = Chains(self.posterior.model, self.is_centered, lanes, states, rngs, settings)
        chains.warm_up()
        return chains.sample(self._label_trace)

    @cached_property
    def is_centered(self) -> Bools:
        """Which entries of a position affect the likelihood only through the tastes."""
        population = self.posterior.model.population
        mask = np.zeros(self.posterior.space.hyperparameter_count, bool)
        mask[population.sd_indices] = mask[population.slope_indices] = True
        mask[population.correlation_indices] = True
        return np.append(mask, self.posterior.utility.is_absorbed & (population.nest_map == 0))

    def draw_initial_state(self, rng: np.random.Generator) -> ChainState:
        posterior = self.posterior
        step_sizes = np.full(posterior.lane_count, 0.3), np.full(2, 0.2)
        return ChainState(posterior.draw_position(rng), posterior.draw_regressors(rng), *step_sizes)

    def _label_trace(self, trace: Arrays) -> Draws:
        positions = trace["position"]
        named = self.posterior.name_parameters(np.concatenate(positions))
        named = split_chains(named, len(positions))
        if self.posterior.pooled.data.persons is not None:
            named["taste"] = trace["taste"]
        statistics = {name: trace[name] for name in ("diverging", "acceptance_rate")}
        return self.label_draws(named, sample_stats=statistics, sampler="HMC within Gibbs")
