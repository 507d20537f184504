"""Convert an entry of `priors=`, such as `pm.HalfNormal.dist(5)`, to a `Prior` or a number."""

from collections.abc import Callable, Sequence
from functools import partial
from numbers import Real
from typing import Any

import numpy as np

from bayes_gpua.arrays import Floats, Tensor
from bayes_gpua.errors import ModelError
from bayes_gpua.inference.distributions.multivariate import DirichletPrior, EllipticalPrior
from bayes_gpua.inference.distributions.quantile_table import QuantileTable
from bayes_gpua.inference.parameters import FLAT_PRIOR_SD
from bayes_gpua.inference.priors import IndependentPriors, Normal, Prior
from bayes_gpua.kernels.kernel import is_symbolic

_MAX_TABLE_COUNT = 100
_PROBE_POINTS = np.outer([1, -1], 10.0 ** np.arange(-12, 12, 0.25)).ravel()


def convert_prior(name: str, prior: Any) -> Prior | float:
    """Validate the entry of `priors=` for the parameter `name`."""
    if isinstance(prior, Real) and np.isfinite(float(prior)):
        return float(prior)
    if isinstance(prior, Prior):
        return prior
    if not (is_symbolic(prior) and prior.owner):
        raise ModelError(
            f"The prior on {name} must be a number, a PyMC distribution such as "
            f"pm.HalfNormal.dist(5), or one such as bg.Normal(0, 1), not {prior!r}."
        )
    from bayes_gpua.backends.graph_internals import ParameterValueError
    from bayes_gpua.backends.log_density import use_float64

    try:
        with use_float64():
            return _convert_distribution(prior, is_correlation=name == "taste_correlation")
    except ModelError as error:
        raise ModelError(f"The prior on {name} cannot be used: {error}") from None
    except (NotImplementedError, RuntimeError) as error:
        raise ModelError(
            f"PyMC cannot derive the density of the prior on {name}: {error}"
        ) from None
    except ParameterValueError as error:
        requirement = str(error).partition("\n")[0]
        raise ModelError(f"The prior on {name} is invalid: it needs {requirement}.") from None


def _convert_distribution(distribution: Tensor, *, is_correlation: bool) -> Prior:
    import pymc as pm

    from bayes_gpua.backends.graph_internals import constant_fold

    op, parameters = distribution.owner.op, distribution.owner.inputs[2:]  # After rng and size.
    name = getattr(op, "_print_name", ["Derived distribution"])[0]
    if not distribution.dtype.startswith("float") or isinstance(op, pm.Censored):
        raise ModelError(f"{name} has point masses. Use a continuous distribution.")
    if isinstance(op, pm.LKJCorr) and is_correlation:
        return _convert_lkj(*_evaluate_graphs(parameters))
    shape = tuple(map(int, _evaluate_graphs(constant_fold(tuple(distribution.shape), False))))
    if len(shape) > 1:
        raise ModelError(f"it has the shape {shape}. Give a scalar or a vector.")
    if isinstance(op, pm.Normal):
        return Normal(*(np.broadcast_to(x, shape).tolist() for x in _evaluate_graphs(parameters)))
    if isinstance(op, pm.Flat):
        return Normal(0, FLAT_PRIOR_SD)
    if isinstance(op, pm.HalfFlat):
        return _tabulate_elements("HalfFlat", pm.HalfNormal.dist(FLAT_PRIOR_SD), ())
    if isinstance(op, pm.ZeroSumNormal):
        sigma, size = _evaluate_graphs(parameters)[0].item(), shape[0]
        return EllipticalPrior(name, np.zeros(size), sigma * (np.eye(size) - 1 / size))
    if isinstance(op, pm.MvStudentT):
        nu, mean, scale = _evaluate_graphs(parameters)
        innovations = _tabulate_each(pm.StudentT, nu + np.arange(shape[0]))
        mean, factor = mean + np.zeros(shape), _factor_matrix(scale)
        return EllipticalPrior(name, mean, factor, float(nu), innovations)
    if isinstance(op, pm.Dirichlet):
        a = _evaluate_graphs(parameters)[0].astype(float)
        return DirichletPrior(name, a, _tabulate_each(pm.Beta, a.sum() - a.cumsum()[:-1], a[:-1]))
    if getattr(op, "ndim_supp", 0):
        return _convert_multivariate_normal(name, distribution, shape[0])
    return _tabulate_elements(name, distribution, shape)


def _tabulate_elements(name: str, distribution: Tensor, shape: tuple[int, ...]) -> Prior:
    """Tabulate each distinct element of a univariate distribution once."""
    import pymc as pm
    import pytensor.tensor as pt

    value = pt.tensor(dtype="float64", shape=(None, *shape))
    function = _compile_graph([value], pm.logp(distribution, value, warn_rvs=False))
    centers = np.ravel(_compute_interior_point(distribution))

    def evaluate_elements(x: Floats) -> Floats:
        with np.errstate(all="ignore"):
            return function(np.multiply.outer(x, np.ones(shape))).reshape(len(x), -1)

    def evaluate_element(index: int, x: Floats) -> Floats:
        return evaluate_elements(x)[:, index]

    probes = evaluate_elements(np.r_[_PROBE_POINTS, np.unique(centers)]).T
    keys = [x.tobytes() for x in probes]
    indices = {key: index for index, key in enumerate(keys)}
    _require_table_count(len(indices))
    tables = {
        key: QuantileTable.from_log_density(name, partial(evaluate_element, index), centers[index])
        for key, index in indices.items()
    }
    return IndependentPriors(tuple(map(tables.__getitem__, keys))) if shape else tables[keys[0]]


def _tabulate_each(family: Any, *parameters: Floats) -> IndependentPriors:
    """Tabulate one scalar distribution of `family` for each set of `parameters`."""
    _require_table_count(len(parameters[0]))
    distributions = [family.dist(*map(float, x)) for x in zip(*parameters, strict=True)]
    tables = [_tabulate_elements(family.__name__, x, ()) for x in distributions]
    return IndependentPriors(tuple(tables))


def _convert_lkj(size: Floats, eta: Floats) -> IndependentPriors:
    """Return the priors of the partial correlations, which LKJ makes independent Betas."""
    import pymc as pm

    shapes = eta + (size - 2 - np.arange(int(size) - 1)) / 2
    tables = [
        QuantileTable("LKJCorr", x.z_scores, 2 * x.quantiles - 1, x.log_densities - np.log(2))
        for x in _tabulate_each(pm.Beta, shapes, shapes).elements
        if isinstance(x, QuantileTable)
    ]
    return IndependentPriors(tuple(tables[i] for i in np.tril_indices(int(size), -1)[1]))


def _convert_multivariate_normal(name: str, distribution: Tensor, size: int) -> EllipticalPrior:
    """Read the mean and precision from the gradient, which also covers a random walk or an AR."""
    import pymc as pm
    import pytensor.tensor as pt

    value = pt.tensor(dtype="float64", shape=(size,))
    log_density = pm.logp(distribution, value, warn_rvs=False).sum()
    center = _compute_interior_point(distribution)
    _compile_graph([value], log_density)(center)  # Checks the parameters.
    compute_gradient = _compile_graph([value], pt.grad(log_density, value))
    with np.errstate(all="ignore"):
        gradient, step = compute_gradient(center), np.random.default_rng(0).normal(0, 3, size)
        precision = gradient - np.array([compute_gradient(center + x) for x in np.eye(size)])
        error = np.abs(gradient - step @ precision - compute_gradient(center + step))
    if not (error <= 1e-6 * np.abs(step) @ np.abs(precision)).all():
        raise ModelError(
            f"{name} is multivariate, and is not a normal, an MvStudentT or a Dirichlet. Use one "
            "of those, or write the model in PyMC with bg.Choice."
        )
    factor = np.linalg.inv(_factor_matrix(precision)).T
    return EllipticalPrior(name, center + factor @ (factor.T @ gradient), factor)


def _factor_matrix(matrix: Floats) -> Floats:
    try:
        return np.linalg.cholesky(matrix)
    except np.linalg.LinAlgError:
        raise ModelError("its covariance matrix must be positive definite.") from None


def _require_table_count(count: int) -> None:
    if count > _MAX_TABLE_COUNT:
        raise ModelError(
            f"it has {count} different elements, and the limit is {_MAX_TABLE_COUNT}. Use a "
            "normal distribution, or the same parameters for every element."
        )


def _compute_interior_point(distribution: Tensor) -> Floats:
    import pymc as pm

    from bayes_gpua.backends.graph_internals import constant_fold, support_point

    try:
        (point,) = _evaluate_graphs(constant_fold([support_point(distribution)], False))
    except NotImplementedError:  # An expression, such as -pm.HalfNormal.dist(1).
        point = pm.draw(distribution, random_seed=0, mode="FAST_COMPILE")
    return np.nan_to_num(np.asarray(point, dtype=float), posinf=1)


def _evaluate_graphs(graphs: Sequence[Any]) -> list[Floats]:
    import pytensor.tensor as pt

    return [np.asarray(x) for x in _compile_graph([], list(map(pt.as_tensor, graphs)))()]


def _compile_graph(inputs: list[Tensor], outputs: Any) -> Callable[..., Any]:
    from bayes_gpua.backends.graph_internals import rvs_in_graph
    from bayes_gpua.backends.log_density import build_interpreted_function

    if rvs_in_graph(outputs):
        raise ModelError(
            "its parameters are random. Give numbers, or write the hierarchical model in PyMC "
            "with bg.Choice."
        )
    return build_interpreted_function(inputs, outputs)
