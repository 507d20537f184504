"""A linear trend plus a context-free Gaussian process, in a low-rank basis.

Without the process, GP_UA misreads diminishing returns, or one popular option, as context.
"""

from dataclasses import dataclass, replace

import numpy as np
from scipy.linalg import block_diag

from bayes_gpua.arrays import Floats, Ints
from bayes_gpua.io.stored_types import register_stored_type
from bayes_gpua.models.design.choice_design import ChoiceDesign, sample_systematically
from bayes_gpua.models.design.term import Features, Term, TermConstraint, build_learned_sd
from bayes_gpua.models.features.linear import Linear
from bayes_gpua.models.validation import require_count

_UNIVARIATE_KNOTS = 10
_MAX_UNIVARIATE_KNOTS = 600  # Over all attributes. The basis costs the cube of their number.
_JOINT_KNOTS = 96
_MAX_RECURRING_OPTIONS = 400
_MIN_MEAN_EXPOSURE = 50
_SAMPLE_TASKS = 4000
_CHUNK_ROWS = 8192
# Bounds the amplitude of a process that hardly varies within the training sets. The kernels have
# unit variance, so the amplitude is at most about `curve_size`.
_MIN_COLUMN_SCALE = 1.0
_GROUP_COLUMNS = 64  # The total, over all groups, of group-specific basis columns.
# A constrained attribute's curve is a sum of sigmoids, in standard deviations of the attribute.
_SIGMOID_CENTERS = np.array([-1.5, -0.5, 0.5, 1.5])
_SIGMOID_WIDTH = 0.7
_SIGMOID_PRIOR_MEDIAN = 0.02
_MIN_SIGMOID_SCALE = 0.3


@register_stored_type("Bumps", column_indices="columns", length_scale="reach")
@dataclass(frozen=True, eq=False)
class MaternBasis:
    """Matérn-3/2 kernels on some attribute columns, centered at `knots` of shape (knot, column)."""

    column_indices: Ints
    knots: Floats
    length_scale: float

    def evaluate_basis(self, points: Floats) -> Floats:
        """Map points of shape (column, row) to kernel values of shape (knot, row)."""
        squares = (self.knots**2).sum(axis=1)[:, None] + (points**2).sum(axis=0)
        squares -= 2 * self.knots @ points
        distance = np.sqrt(np.maximum(squares, 0) * (3 / self.length_scale**2))
        return (1 + distance) * np.exp(-distance)

    def compute_whitening(self) -> Floats:
        """Compute the matrix under which independent weights give a draw from the process."""
        variances, axes = np.linalg.eigh(self.evaluate_basis(np.ascontiguousarray(self.knots.T)))
        return (axes / np.sqrt(np.maximum(variances, 0) + 1e-8)).T


@register_stored_type("Curve", matern_bases="bumps", smooth_column_count="n_smooth")
@dataclass(frozen=True, eq=False)
class SmoothBasis:
    """The nonlinear design columns: `weights` times the Matérn bases and the attributes, stacked.

    The first `smooth_column_count` columns form the term `curve`, and the rest `popularity`.
    """

    matern_bases: tuple[MaternBasis, ...]
    weights: Floats
    smooth_column_count: int

    def evaluate_basis(self, x: Floats) -> Floats:
        chunks = np.array_split(x, 1 + x.shape[1] // _CHUNK_ROWS, axis=1)
        return np.hstack([self.weights @ _stack_bases(self.matern_bases, part) for part in chunks])


@register_stored_type("Smooth")
@dataclass(frozen=True)
class Smooth(Features):
    """Features with a linear trend plus a context-free Gaussian process of learned amplitude.

    The process is the sum of a Matérn-3/2 component on each attribute and one on all attributes
    jointly. If at most 400 distinct options recur, a further term gives each a random intercept.
    An attribute in the model's `constraints` is left out of both, and gets a monotonic curve.

    Args:
        components: The rank of the process: how many of its principal components of within-task
            variation are kept, at most 1,000.

    Raises:
        ModelError: `components` is out of range.
    """

    components: int = 32

    def __post_init__(self) -> None:
        require_count("components", self.components, maximum=1000)

    def fit_state(self, design: ChoiceDesign) -> SmoothBasis | None:
        sample = design.subsample_tasks(_SAMPLE_TASKS)
        x, exposure = sample.standardized_columns, sample.inside_exposure
        is_free = ~sample.encoder_state.is_constrained
        indices = np.flatnonzero(sample.encoder_state.is_main_effect & is_free)
        if not len(indices):
            return None
        option_count = len(_find_distinct_points(x[indices][:, exposure > 0])[0])
        max_option_count = min(_MAX_RECURRING_OPTIONS, exposure.sum() / _MIN_MEAN_EXPOSURE)
        is_recurring = option_count <= max_option_count
        knot_count = _MAX_RECURRING_OPTIONS if is_recurring else _JOINT_KNOTS
        bases = _build_matern_bases(sample, indices, max(knot_count, 2 * self.components))

        # The univariate components together have the same prior variance as the joint one.
        univariate = [basis.compute_whitening() / np.sqrt(len(bases) - 1) for basis in bases[:-1]]
        process = block_diag(*univariate, bases[-1].compute_whitening(), np.empty((0, len(x))))
        covariance = sample.compute_within_task_covariance(_stack_bases(bases, x))
        # Project out the linear trend, which belongs to w.
        linear = np.flatnonzero(is_free) - len(x)
        inverse = np.linalg.pinv(covariance[np.ix_(linear, linear)], rtol=1e-10, hermitian=True)
        process[:, linear] -= process @ covariance[:, linear] @ inverse
        variances, axes = np.linalg.eigh(process @ covariance @ process.T)
        nonzero = np.flatnonzero(variances > max(1e-7 * variances[-1], 1e-10))[::-1]
        leading, trailing = np.split(nonzero, [self.components])
        weights = axes[:, leading].T @ process
        if is_recurring and len(trailing):
            # Popularity is not smooth, so these components get nearly equal prior variances.
            sd = np.sqrt(variances[trailing] + np.median(variances[trailing]))
            weights = np.vstack([weights, (axes[:, trailing] / sd).T @ process])
        return SmoothBasis(bases, weights, len(leading)) if len(weights) else None

    def build_terms(self, design: ChoiceDesign) -> list[Term]:
        terms, state = Linear().build_terms(design), design.encoder_state
        terms += _build_monotonic_terms(design)
        if (basis := state.feature_state) is None:
            return terms
        columns = basis.evaluate_basis(design.standardized_columns) * design.inside_mask
        smooth, rough = np.split(columns, [basis.smooth_column_count])
        curve = _build_basis_term("curve", smooth, 0.3)
        count_per_group = max(2, _GROUP_COLUMNS // len(state.attributes.groups or [None]))
        terms.append(replace(curve, group_columns=curve.to_varying_columns(count_per_group)))
        return [*terms, _build_basis_term("popularity", rough, 0.1)] if len(rough) else terms


def _build_basis_term(name: str, columns: Floats, median_sd: float) -> Term:
    labels = [str(i + 1) for i in range(len(columns))]
    sd = build_learned_sd(name, median_sd)
    return Term(name, labels, columns, sd, is_listed=False, min_column_scale=_MIN_COLUMN_SCALE)


def _build_monotonic_terms(design: ChoiceDesign) -> list[Term]:
    """Build sigmoids of each constrained numeric attribute, with the sign of its constraint."""
    increments = design.encoder_state.increments
    if increments is None or not increments.is_continuous.any():
        return []
    x = increments.loadings[increments.is_continuous] @ design.standardized_columns
    columns = np.vstack(np.tanh((x[:, None] - _SIGMOID_CENTERS[:, None]) / _SIGMOID_WIDTH))
    labels, identity = [str(i + 1) for i in range(len(columns))], np.eye(len(columns))
    medians = np.full(len(columns), _SIGMOID_PRIOR_MEDIAN)
    term = Term("monotonic_curve", labels, columns * design.inside_mask, is_listed=False)
    constraint = TermConstraint(labels, identity, identity, medians)
    return [replace(term, constraint=constraint, min_column_scale=_MIN_SIGMOID_SCALE)]


def _build_matern_bases(
    design: ChoiceDesign, indices: Ints, joint_knot_count: int
) -> tuple[MaternBasis, ...]:
    """Build a basis for each numeric column among `indices`, and lastly one for all jointly."""
    is_level, exposure = design.encoder_state.attributes.formula.is_level, design.inside_exposure
    x, weights = design.standardized_columns[:, exposure > 0], exposure[exposure > 0]
    numeric = [i for i in indices if not is_level[i]]
    knot_count = int(np.clip(_MAX_UNIVARIATE_KNOTS // max(len(numeric), 1), 3, _UNIVARIATE_KNOTS))
    settings = [(np.array([i]), knot_count, 1.5) for i in numeric]
    settings.append((indices, joint_knot_count, np.sqrt(len(indices))))
    bases = []
    for columns, max_count, length_scale in settings:
        points, point_index = _find_distinct_points(x[columns])
        if len(points) > max_count:
            points = _select_knots(points, np.bincount(point_index, weights), max_count)
        if len(points) > 2 or len(columns) == len(indices):
            bases.append(MaternBasis(columns, points, float(length_scale)))
    return tuple(bases)


def _find_distinct_points(x: Floats) -> tuple[Floats, Ints]:
    """Return the sorted distinct columns of `x`, as rows, and each column's index among them."""
    # NumPy sorts a vector twenty times faster than the rows of a matrix.
    rounded = x[0].round(9) if len(x) == 1 else x.T.round(9)
    points, indices = np.unique(rounded, axis=0, return_inverse=True)
    return points.reshape(-1, len(x)), indices


def _select_knots(points: Floats, weights: Floats, count: int) -> Floats:
    """Select knots that follow the options' distribution, invariantly to each attribute's sign."""
    if points.shape[1] > 1:
        return points[sample_systematically((points**2).sum(axis=1), weights, count)[0]]
    cdf = (np.cumsum(weights) - weights / 2) / weights.sum()
    return np.unique(np.interp((np.arange(count) + 0.5) / count, cdf, points[:, 0]))[:, None]


def _stack_bases(bases: tuple[MaternBasis, ...], x: Floats) -> Floats:
    return np.concatenate([*[basis.evaluate_basis(x[basis.column_indices]) for basis in bases], x])
