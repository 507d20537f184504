"""Export individual-level part-worths (hierarchical Bayes utilities) to a spreadsheet."""

from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from scipy.linalg import qr

from bayes_gpua.arrays import Bools, Floats
from bayes_gpua.errors import ModelError
from bayes_gpua.io.atomic_write import write_atomically
from bayes_gpua.io.table_writer import encode_table
from bayes_gpua.messages import Argument
from bayes_gpua.models.heterogeneity.random_coefficients.predictor import (
    RandomCoefficientsPredictor,
)
from bayes_gpua.models.likelihood.ranking.sequential_choice import convert_to_choices
from bayes_gpua.postestimation.coefficients import compute_shared_means
from bayes_gpua.postestimation.simulator import population
from bayes_gpua.postestimation.simulator.additive import ProductUtility
from bayes_gpua.postestimation.simulator.market import Market
from bayes_gpua.postestimation.simulator.training_summary import TrainingSummary
from bayes_gpua.results.fit import Fit
from bayes_gpua.results.protocols import Draw

_SCALES = ("raw", "zero-centered")
_PRODUCTS_PER_COLUMN = 20
_MAX_RLH_DRAW_COUNT = 400


def export_part_worths(
    fit: Fit, path: str | PathLike[str] | None = None, *, scale: str = "raw", group: Any = None
) -> pd.DataFrame:
    """Export each person's posterior mean part-worths, as CSV or Excel.

    On the raw scale, a product's utility is the sum of its levels' part-worths and of each slope
    times its attribute. That of "none" is `outside`. A logit of those gives the person's shares.

    Args:
        fit: A fit of a logit with `Linear()` features, to data that were read with `person=`.
        path: A .csv or .xlsx file to write or replace. With None, the table is only returned.
        scale: "raw", or "zero-centered" for zero-centered differences: each person's values are
            rescaled so that the attributes' ranges average 100. They do not predict shares.
        group: For a fit with product groups, the group whose part-worths and persons to export.

    Returns:
        One row per person: `person`, `rlh` (the root likelihood), one column per level or slope,
        and, where the fit has them, `outside`, `segment` and `weight`.

    Raises:
        ModelError: If the model's utility is not a sum of part-worths, the data have no person
            column, or `scale` or `group` is invalid.
        BayesGpuaError: If `path` has another suffix, or cannot be written.
    """
    training = TrainingSummary.from_fit(fit)
    if scale not in _SCALES:
        name = Argument("scale", is_bare=True)
        raise ModelError(t'{name} must be "raw" or "zero-centered", not {scale!r}.')
    if not training.is_linear_logit:
        raise ModelError(
            f"The utility of {fit.model} is not a sum of part-worths, so a spreadsheet could not "
            "reproduce its shares. Export a mixed logit or a latent class logit."
        )
    if (persons := training.data.persons) is None:
        remedy = t"Read them with {Argument('person')}, and refit."
        raise ModelError("The data do not record who chose.", remedy)

    table = _compute_part_worths(fit, group, scale)
    table.insert(0, "rlh", _compute_root_likelihoods(fit), allow_duplicates=True)
    table.insert(0, "person", persons, allow_duplicates=True)
    data, extras = training.data, {}
    assert data.person_of_task is not None
    if population.has_memberships(fit):
        extras["segment"] = population.assign_segments(fit)["segment"]
    if data.roles.weight is not None:
        extras["weight"] = pd.Series(data.weights).groupby(data.person_of_task).mean()
    table = pd.concat([table, pd.DataFrame(extras, table.index)], axis=1)
    if group is not None:
        is_in_group = data.frame[data.roles.group].to_numpy()[data.starts[:-1]] == group
        table = table.take(np.unique(data.person_of_task[is_in_group])).reset_index(drop=True)
    if path is not None:
        path = Path(path).expanduser().resolve()
        write_atomically(path, encode_table(table, path.suffix))
    return table


def _compute_part_worths(fit: Fit, group: Any, scale: str) -> pd.DataFrame:
    """Regress each person's mean utilities on the design columns of some products.

    The regression is exact. It includes whatever the model does to a person's coefficients, and
    folds the interactions with their traits into the attributes' own columns.
    """
    market = Market.from_options(fit, None).select_group(group).take_tasks(np.zeros(1, np.int64))
    market = market.cross_population(population.Population.from_all_persons(fit))
    training, formula = market.training, market.training.state.attributes.formula
    is_exported = np.array([set(x) <= set(training.attributes) for x in formula.column_variables])
    is_main_level = np.logical_and(formula.is_level, np.logical_not(formula.is_interaction))
    is_free = is_exported & training.state.is_reported
    products, columns = _select_products(market, is_free)
    utilities = _average_utilities(ProductUtility(market, products))

    design = np.vstack([columns[is_free], np.ones(len(products))]).T
    norms, inside = np.linalg.norm(design, axis=0) + 1e-300, utilities[:, : len(products)]
    solution = np.linalg.lstsq(design / norms, inside.T)[0] / norms[:, None]
    if not np.allclose(design @ solution, inside.T, atol=1e-6):
        raise ModelError(
            "An interaction with a trait has no attribute column to export it in. Add the "
            "attribute by itself to the formula, as in price + income:price, and refit."
        )
    worths, constant = np.zeros((len(utilities), len(columns))), solution[-1]
    worths[:, is_free] = solution[:-1].T
    terms = np.array(formula.column_terms)
    for term in np.unique(terms[is_main_level & is_exported]):
        mean = worths[:, terms == term].mean(axis=1)
        worths[:, terms == term] -= mean[:, None]
        constant = constant + mean
    outside, factor = utilities[:, -1] - constant, np.ones(len(utilities))
    if scale != "raw":
        ranges = []
        for name in training.attributes:
            is_own = np.array([x == (name,) for x in formula.column_variables])
            values = _tabulate_attribute(market, products[:1], name, is_own) @ worths[:, is_own].T
            ranges.append(np.ptp(values, axis=0))
            outside = outside - values.mean(axis=0)
        factor = 100 / np.maximum(np.mean(ranges, axis=0), 1e-300)
    table = pd.DataFrame(worths * factor[:, None], columns=formula.column_names)
    table = table.loc[:, is_exported & (is_free | is_main_level)]
    if training.state.has_outside:
        table.insert(table.shape[1], "outside", outside * factor, allow_duplicates=True)
    return table


def _select_products(market: Market, is_free: Bools) -> tuple[pd.DataFrame, Floats]:
    """Select products that span the free design columns. Return them, and all their columns."""
    training, rng = market.training, np.random.default_rng(0)
    count = _PRODUCTS_PER_COLUMN * len(is_free)
    # Independent values separate attributes that were collinear in training.
    candidates = {
        name: rng.permutation(np.resize(training.get_values(name, market.group).unique(), count))
        for name in training.attributes
    }
    products = pd.DataFrame(candidates)
    columns = _compute_raw_columns(market, products)
    design = np.vstack([columns[is_free], np.ones(count)])
    design /= np.linalg.norm(design, axis=1, keepdims=True) + 1e-300
    # The surplus products test whether the regression is exact.
    selected = qr(design, mode="r", pivoting=True)[1][: len(design) + 4]
    return products.take(selected), columns[:, selected]


def _tabulate_attribute(market: Market, base: pd.DataFrame, name: str, is_own: Bools) -> Floats:
    """Compute the columns `is_own` at the attribute's training values. Shape: (value, column)."""
    values = market.training.get_levels(name, market.group)
    values = [values[int(x)] for x in np.unique(np.linspace(0, len(values) - 1, 1000).round())]
    products = base.take([0] * len(values)).assign(**{name: values})
    return _compute_raw_columns(market, products)[is_own].T


def _compute_raw_columns(market: Market, products: pd.DataFrame) -> Floats:
    frame = market.frame.take(market.first_inside_rows[:1].repeat(len(products)))
    frame = frame.assign(**{name: column.to_numpy() for name, column in products.items()})
    formula = market.training.state.attributes.formula
    return formula.compute_columns(frame, lambda _: "a combination of the training values")


def _average_utilities(utility: ProductUtility) -> Floats:
    """Compute the posterior mean utilities, of shape (person, option)."""
    fit = utility.market.fit

    def average_nodes(draw: Draw) -> Floats:
        weights, utilities = utility.compute_utilities(draw)
        return np.einsum("np,npo->po", weights / weights.sum(axis=0), utilities)

    predictor = fit.predictor() if fit.is_approximate and utility.market.person_column else None
    predictor = getattr(predictor, "choice_predictor", predictor)
    if not isinstance(predictor, RandomCoefficientsPredictor):
        return fit.average(average_nodes, fit.affordable_draws(utility.predictor.cost))
    # As in `person_tastes`, quadrature avoids the noise of a few draws of the tastes.
    draw, total = compute_shared_means(fit), np.zeros(())
    values = predictor.build_parameter_values(draw)
    for nodes, weights in predictor.integrator.iterate_posterior_nodes(values):
        for z_scores, weight in zip(nodes, weights, strict=True):
            total = total + weight[:, None] * average_nodes(draw | {"taste": z_scores.T})
    return total


def _compute_root_likelihoods(fit: Fit) -> Floats:
    """Average over the draws the geometric mean probability of each person's choices."""
    data = convert_to_choices(fit.data, TrainingSummary.from_fit(fit).model)
    assert data.counts is not None and data.person_of_task is not None
    predictor, rows = fit.choice_predictor(data), np.flatnonzero(data.counts)
    persons, counts = data.person_of_task[data.task_of_row[rows]], data.counts[rows]
    totals = np.bincount(data.person_of_task, data.choosers)

    def compute_root_likelihood(draw: Draw) -> Floats:
        log_likelihoods = counts * np.log(predictor.compute_probabilities(draw)[rows] + 1e-300)
        sums = np.bincount(persons, log_likelihoods, len(totals))
        return np.exp(sums / np.where(totals > 0, totals, np.nan))

    return fit.average(compute_root_likelihood, _MAX_RLH_DRAW_COUNT)
