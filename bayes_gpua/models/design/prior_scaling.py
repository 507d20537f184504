"""The priors of coefficients, made independent of units and hyperparameters by column scales.

On the same data, GP_UA's b is 6 at η = 1 and 104 at η = 0.01, so a fixed prior on b would erase
the effect. Priors are therefore placed on a coefficient times its *column scale*: the within-task
standard deviation of its column after the model's transform. Where the scale depends on learned
hyperparameters, it is tabulated on a grid and interpolated.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property, partial, reduce
from itertools import product

import numpy as np

from bayes_gpua.arrays import Floats, Tensor
from bayes_gpua.errors import ModelError
from bayes_gpua.inference.distributions.link import attach_priors
from bayes_gpua.inference.parameters import (
    FLAT_PRIOR_SD,
    CoefficientBlock,
    Hyperparameter,
    HyperparameterDependent,
    ParameterSpace,
    ParameterValues,
    resolve_value,
)
from bayes_gpua.inference.priors import (
    LogNormal,
    Normal,
    Prior,
    require_positive_support,
    select_row_priors,
)
from bayes_gpua.kernels.kernel import get_array_namespace
from bayes_gpua.models.design.constrained_terms import constrain_block
from bayes_gpua.models.design.term import Term
from bayes_gpua.models.design.utility_terms import UtilityTerms

_GRID = np.linspace(-5, 5, 17)  # In prior standard deviations of a hyperparameter.
_GRID_BANDWIDTH = 0.7 * (_GRID[1] - _GRID[0])
# Where the columns are expensive, they are measured at these z-scores and splined onto `_GRID`.
_COARSE_GRID = np.array([-5, -2.5, -0.8, 0.8, 2.5, 5])
_MAX_FINE_GRID_COST = 1_000_000  # In columns times rows times options per task.
_SAMPLE_TASKS = 1000
_SAMPLER_FLOOR = 0.03  # As a fraction of the prior's floor.
_MIN_RETAINED_FRACTION = 0.03  # Relative to the other columns: the subsample can miss a rare one.


@dataclass(frozen=True)
class ColumnScale:
    """Column scales, as arrays or as functions of the hyperparameters.

    Attributes:
        actual: Scales the sampler's coordinates, which the likelihood then determines well.
        floored: Scales the prior. Its floor bounds a coefficient whose column has no variance.
    """

    actual: HyperparameterDependent
    floored: HyperparameterDependent


class PriorScaling:
    """Computes the column scales of a model's terms on the training design."""

    def __init__(self, terms: UtilityTerms, hyperparameters: list[Hyperparameter]) -> None:
        self.terms, names = terms, {h.name for h in terms.hyperparameters}
        self.space = ParameterSpace([h for h in hyperparameters if h.name in names])

    def compute_column_scale(
        self, term: Term, basis: Floats | None = None, *, is_pooled: bool = False
    ) -> ColumnScale:
        """Compute the scale of each column, or with `is_pooled` their Euclidean norm.

        The columns are `basis.T @ term.columns` or, without `basis`, those of `person_columns`.
        """

        def get_columns(source: Term) -> Floats:
            varying = source.person_columns if basis is None else None
            return (varying or source).columns

        def measure_columns(statistic: Callable[[Floats], Floats], source: Term) -> Floats:
            x, split = get_columns(source), design.split_into_blocks
            if np.array_equal(mixing, np.diag(mixing.diagonal())):
                return np.abs(mixing.diagonal()) * np.concatenate([*map(statistic, split(x))])
            return np.concatenate([statistic(block @ x) for block in split(mixing)])

        def pool_variances(variances: Floats) -> Floats:
            return np.sqrt(variances.sum(keepdims=True) if is_pooled else variances)

        terms, design, model = self.terms, self.terms.design, self.terms.model
        mixing = np.eye(len(get_columns(term))) if basis is None else basis.T
        if not (term.is_additive and term.is_standardized):
            return ColumnScale(np.ones(len(mixing)), np.ones(len(mixing)))
        compute_sd = partial(design.compute_within_task_sd, include_outside=not term.is_transformed)
        raw_sd = measure_columns(compute_sd, term)
        if not term.is_transformed:
            scale = np.hypot(pool_variances(raw_sd**2), term.min_column_scale)
            scale = np.where(scale > 1e-12, scale, 1) * terms.scale.typical_value
            return ColumnScale(scale, scale)
        rms = measure_columns(lambda x: np.sqrt(design.compute_mean(x**2)), term)
        is_varying = raw_sd > 1e-9 * rms
        # Such a column bypasses the transform: see `UtilityTerms._exclude_traits_from_nest`.
        is_bypassed = (raw_sd < 1e-9 * rms) & (terms.has_outside_nest and not term.is_context)
        if terms.is_transform_learned:
            sample = self.sample_terms.design
            columns = mixing @ get_columns(self.sample_terms.by_name[term.name])

        def compute_scales(values: ParameterValues) -> list[Floats]:
            if terms.is_transform_learned:
                sd = sample.compute_within_task_sd(model.transform_utility(columns, values, sample))
            else:
                transformed = next(x for x in terms.constant_terms if x.name == term.name)
                sd = measure_columns(compute_sd, transformed)
            # The transform adds variance to a nearly constant column, so cap the ratio at 1.
            retained = np.linalg.norm(np.minimum(sd[is_varying] / raw_sd[is_varying], 1))
            model_floor = rms * model.compute_min_column_scale(values, design)
            floor = np.hypot(_MIN_RETAINED_FRACTION * retained * raw_sd, model_floor)
            sd = np.where(is_bypassed, rms / 2, sd)
            return [pool_variances(sd**2 + x**2 + 1e-300) for x in (_SAMPLER_FLOOR * floor, floor)]

        # Factorizing a task's similarity matrix costs as much as a column for each option.
        sizes = (sample if terms.is_transform_learned else design).layout.sizes
        is_expensive = (len(mixing) + sizes) @ sizes**2 > _MAX_FINE_GRID_COST
        return self._tabulate_scales(compute_scales, _COARSE_GRID if is_expensive else _GRID)

    def _tabulate_scales(
        self, compute: Callable[[ParameterValues], list[Floats]], knots: Floats
    ) -> ColumnScale:
        # A vector hyperparameter only adjusts a scalar one, so it stays at its prior median.
        free = self.space.free_hyperparameters
        axes = {
            f"{h.name}_z": sum(earlier.size for earlier in free[:index])
            for index, h in enumerate(free)
            if h.labels is None and h.is_in_likelihood
        }
        grid = np.zeros((len(knots) ** len(axes), self.space.hyperparameter_count))
        grid[:, list(axes.values())] = list(product(knots, repeat=len(axes)))
        table = np.array([compute(self.space.compute_hyperparameters(z)) for z in grid])
        if not axes:
            return ColumnScale(table[0, 1], table[0, 1])
        log_table = np.log(table).reshape(*[len(knots)] * len(axes), 2, -1)
        for axis in range(0 if knots is _GRID else len(axes)):
            from scipy.interpolate import PchipInterpolator

            log_table = PchipInterpolator(knots, log_table, axis)(_GRID)
        log_table = log_table.reshape(-1, *table.shape[1:])
        return ColumnScale(*(_build_interpolator(list(axes), log_table[:, i]) for i in (0, 1)))

    @cached_property
    def sample_terms(self) -> UtilityTerms:
        """The terms on a reweighted subsample of the tasks."""
        return UtilityTerms(self.terms.model, self.terms.design.subsample_tasks(_SAMPLE_TASKS))


def _build_interpolator(axis_names: list[str], log_scales: Floats) -> HyperparameterDependent:
    """Interpolate `log_scales`, of shape (grid point, column), with normalized Gaussian weights.

    The result is a bounded, differentiable function of the z-scores named in `axis_names`.
    """
    # Subtract the smoother's bias in advance (Tukey's twicing).
    smoother = reduce(np.kron, [np.array([*map(_compute_grid_weights, _GRID)])] * len(axis_names))
    corrected = 2 * log_scales - smoother @ log_scales

    def interpolate_scales(values: ParameterValues) -> Tensor:
        weights = reduce(_multiply_outer, [_compute_grid_weights(values[x]) for x in axis_names])
        return get_array_namespace(weights).exp(weights @ corrected)

    return interpolate_scales


def _multiply_outer(left: Tensor, right: Tensor) -> Tensor:
    product = left[..., None] * right[..., None, :]
    return product.ravel() if left.ndim == 1 else product.reshape(len(left), -1)


def _compute_grid_weights(z_score: Tensor) -> Tensor:
    weights = get_array_namespace(z_score).exp(-0.5 * ((z_score - _GRID) / _GRID_BANDWIDTH) ** 2)
    return weights / weights.sum(axis=-1, keepdims=True)


def build_coefficient_block(
    term: Term, scaling: PriorScaling, c: float | None, priors: Mapping[str, Prior | float]
) -> CoefficientBlock:
    """Build the block of `term`. `priors` overrides the ridge penalty `c`, and `c` the default."""
    basis = np.eye(len(term.columns)) if term.basis is None else term.basis
    penalty = c if term.is_penalized else None
    user_priors = _collect_user_priors(term, priors)

    # Drop a reference level's column if no prior identifies it, or if a user's prior refers to
    # a difference from it.
    free_index = np.array([find_free_column(basis, row) for row in range(len(basis))], dtype=int)
    is_kept = ~basis[slice(None) if penalty == 0 else list(user_priors)].any(axis=0)
    is_kept[free_index] = True
    basis, free_index = basis[:, is_kept], np.cumsum(is_kept)[free_index] - 1

    learned = term.prior_sd if isinstance(term.prior_sd, Hyperparameter) else None
    scale = scaling.compute_column_scale(term, basis, is_pooled=learned is not None)
    # Each standard deviation is `fixed_sd`, or `learned`, or `raw_sd` times the column scale.
    fixed_sd, raw_sd, mean = np.zeros((3, is_kept.sum()))
    if penalty is None and not isinstance(term.prior_sd, Hyperparameter):
        fixed_sd += np.broadcast_to(term.prior_sd, is_kept.shape)[is_kept]
    elif penalty == 0:
        fixed_sd += FLAT_PRIOR_SD
    elif penalty is not None:
        raw_sd += penalty**-0.5
    is_learned = np.full(is_kept.sum(), learned is not None and penalty is None)
    mean += term.prior_mean if term.prior_median is None else np.log(term.prior_median)
    offset, is_fixed = np.zeros(len(basis)), np.zeros(is_kept.sum(), bool)
    linked_priors = {}
    for row, prior in user_priors.items():
        column, unit = free_index[row], basis[row, free_index[row]]
        fixed_sd[column], raw_sd[column], is_learned[column] = 0, 0, False
        if not isinstance(prior, Prior):
            # The coordinate remains, with a standard normal prior and no effect.
            offset[row], is_fixed[column], fixed_sd[column] = prior, True, 1
        elif isinstance(prior, Normal) and term.prior_median is None:
            mean[column], raw_sd[column] = prior.mean / unit, prior.sd / unit
        elif isinstance(prior, LogNormal) and term.prior_median is not None:
            mean[column], raw_sd[column] = np.log(prior.median), prior.sd
        else:
            linked_priors[row] = prior

    def compute_sd(values: ParameterValues) -> Tensor:
        sd = fixed_sd
        if learned and is_learned.any():
            sd = sd + is_learned * values[learned.name]
        if callable(scale.actual):
            sd = sd * scale.actual(values) / resolve_value(scale.floored, values)
        if raw_sd.any():
            sd = sd + raw_sd * resolve_value(scale.actual, values)
        return sd if term.relative_prior_sd is None else sd * term.relative_prior_sd(values)

    is_sd_dependent = is_learned.any() or callable(scale.actual) or term.relative_prior_sd
    block = CoefficientBlock(
        term.name,
        term.labels,
        basis * ~is_fixed,
        sd=compute_sd if is_sd_dependent else compute_sd({}),
        mean=multiply_setting(mean, scale.actual) if mean.any() else 0.0,
        column_scale=scale.actual,
        link=None if term.prior_median is None else apply_exp_link,
        initial_point=term.initial_values,
        is_in_summary=term.is_listed,
        offset=offset,
        shift=None if user_priors else term.prior_shift,
    )
    if (constraint := term.constraint) is not None:
        if names := [term.row_names[x] for x in user_priors if constraint.contrasts[:, x].any()]:
            raise ModelError(f"{names[0]} has both a prior and a constraint. Omit one of them.")
        increment_scale = scaling.compute_column_scale(term, constraint.basis)
        block = constrain_block(block, constraint, increment_scale.floored)
    by_column = {find_free_column(block.basis, row): x for row, x in linked_priors.items()}
    medians = scaling.space.compute_hyperparameters(np.zeros(scaling.space.hyperparameter_count))
    return attach_priors(block, by_column, block.basis.max(axis=0), medians)


def find_free_column(basis: Floats, row: int) -> int:
    """Find the first column of `basis` that loads positively on `row`, and on no other row."""
    return int(np.flatnonzero((basis[row] > 0) & (np.count_nonzero(basis, axis=0) == 1))[0])


def multiply_setting(factor: Floats, setting: HyperparameterDependent) -> HyperparameterDependent:
    return (lambda values: factor * setting(values)) if callable(setting) else factor * setting


def apply_exp_link(value: Tensor) -> Tensor:
    return get_array_namespace(value).exp(value)


def _collect_user_priors(
    term: Term, priors: Mapping[str, Prior | float]
) -> dict[int, Prior | float]:
    row_priors = select_row_priors(priors, term.name, term.row_names)
    if term.prior_median is not None:
        for name, prior in zip(term.row_names, row_priors, strict=True):
            require_positive_support(name, prior)
    return {row: prior for row, prior in enumerate(row_priors) if prior is not None}
