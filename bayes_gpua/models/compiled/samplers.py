"""Register the compiled samplers. A posterior that they do not reproduce is sampled as a graph."""

import numpy as np
from scipy.linalg import block_diag

from bayes_gpua.inference.draws import Draws, split_chains
from bayes_gpua.inference.gibbs.population import compute_pooled_density
from bayes_gpua.inference.gibbs.prior_table import compute_coordinate_units
from bayes_gpua.inference.methods import nuts
from bayes_gpua.inference.posterior import PosteriorSpec, SamplerSettings
from bayes_gpua.models.compiled.gibbs_sampler import GibbsSampler
from bayes_gpua.models.compiled.posterior import CompiledPosterior
from bayes_gpua.models.heterogeneity.random_coefficients.parameterization import TasteDeviations
from bayes_gpua.models.heterogeneity.random_coefficients.posterior import (
    HierarchicalPosterior,
    build_joint_sampler,
)
from bayes_gpua.models.likelihood.choice_posterior import ChoicePosterior

# Above this, converting the design takes more memory than the graph, whose compilation is then
# a small part of the fit.
_MAX_POOLED_CELLS = 25_000_000


@nuts.build_sampler.register
def _select_panel_sampler(posterior: HierarchicalPosterior, backend: str) -> nuts.ChainSampler:
    compiled = CompiledPosterior(posterior.pooled, posterior.predictor.deviations, posterior.space)
    if backend == "numba" and compiled.is_applicable():
        return GibbsSampler(compiled, posterior.label_draws).sample_chains
    return build_joint_sampler(posterior, backend)


@nuts.build_sampler.register
def _select_pooled_sampler(posterior: ChoicePosterior, backend: str) -> nuts.ChainSampler:
    compiled = CompiledPosterior(posterior, TasteDeviations(posterior.terms), posterior.space)
    cell_count = posterior.space.coefficient_count * posterior.design.layout.row_count
    if backend == "numba" and cell_count <= _MAX_POOLED_CELLS and compiled.is_applicable():
        return build_pooled_sampler(compiled)
    return nuts.build_sampler.dispatch(PosteriorSpec)(posterior, backend)


def build_pooled_sampler(compiled: CompiledPosterior) -> nuts.ChainSampler:
    """Run NUTS on the compiled density, with the coefficients whitened at the mode."""
    from bayes_gpua.backends.c_function import bind_kernel

    posterior, best = compiled.pooled, compiled.pooled.posterior_mode
    size, origin = len(best.z_scores), compiled.draw_position(np.random.default_rng(0), 0)
    prior_sd = posterior.space.compute_prior_moments(best.hyperparameters)[1]
    units = compute_coordinate_units(compiled.model.table, prior_sd)
    factor = block_diag(np.eye(size), best.mode.covariance_factor / units[:, None])
    density = bind_kernel(compute_pooled_density, compiled.model, origin, factor)
    geometry: nuts.PosteriorGeometry = "normal" if posterior.is_whitened else "unknown"

    def sample_chains(settings: SamplerSettings, rng: np.random.Generator) -> Draws:
        trace, statistics = nuts.sample_density(density, 0 * origin, settings, rng, geometry)
        positions = origin + np.concatenate(trace["point"]) @ factor.T
        points = compiled.compute_model_points(positions)
        corrected = posterior.apply_sandwich_correction(positions[:, :size], points, rng)
        named, robust = (
            split_chains(x, settings.chains)
            for x in (compiled.name_parameters(positions), corrected)
        )
        return posterior.label_draws(named, sample_stats=statistics, robust=robust, sampler="NUTS")

    return sample_chains
