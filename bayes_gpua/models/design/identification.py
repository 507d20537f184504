"""Identification checks on the training design, which run before a model is fitted."""

from itertools import compress

import numpy as np

from bayes_gpua.arrays import Bools, Floats, Ints
from bayes_gpua.data.choice.choice_data import ChoiceData
from bayes_gpua.errors import ChoiceDataError, NotIdentifiedError, format_truncated_list
from bayes_gpua.inference.diagnostics import Note
from bayes_gpua.inference.newton import QuadraticExpansion, run_newton
from bayes_gpua.inference.parameters import format_row_names
from bayes_gpua.io.tables import parse_numbers
from bayes_gpua.kernels.information import compute_within_task_scatter, compute_within_task_sd
from bayes_gpua.messages import Argument
from bayes_gpua.models.design.choice_design import ChoiceDesign
from bayes_gpua.models.design.encoder_state import EncoderState
from bayes_gpua.models.design.logit_expansion import expand_logit_likelihood
from bayes_gpua.models.design.utility_terms import UtilityTerms

_SAMPLE_TASKS = 2000


def reject_undeclared_outside_option(data: ChoiceData, variables: set[str], x: Floats) -> None:
    """Raise if every task has one all-zero row to which the formula gives no constant.

    That is Sawtooth's "none". Fitted as a product with price 0, it reverses the slopes. Zeros are
    not suspect in a binary task or among signed differences, where they are the reference, nor
    if there is only one choice set.

    Args:
        data: The training data.
        variables: The names of the table's columns that the formula reads.
        x: The design matrix, of shape (column, row).
    """
    frame, is_inside = data.frame, ~data.is_outside
    names = [name for name in frame if name in variables]
    names = [name for name in names if frame[name].iloc[: data.starts[1]].nunique() > 1]
    is_zero = is_inside & np.all([parse_numbers(frame[name]) == 0 for name in names], axis=0)
    counts = np.add.reduceat(np.array([is_zero, is_inside], int), data.starts[:-1], axis=1)
    if (counts[0] != 1).any() or counts[1].min() < 3 or data.roles.option in variables:
        return
    numbers = {name: parse_numbers(frame[name]) for name in frame.drop(columns=data.roles.columns)}
    zeros = [name for name, v in numbers.items() if not v[is_zero].any() and v.min() >= 0 < v.max()]
    basis = np.vstack([x, np.ones(data.n_rows)])[:, is_inside].T
    residual = is_zero[is_inside] - basis @ np.linalg.lstsq(basis, is_zero[is_inside])[0]
    is_constant_set = np.unique(basis, axis=0).shape[0] <= counts[1].max()
    if len(zeros) > 1 and np.abs(residual).max() > 1e-6 and not is_constant_set:
        label = data.options.tolist()[data.option_of_row[is_zero.argmax()]]
        raise ChoiceDataError(
            f"One option of every task, such as {label!r}, is 0 in {format_truncated_list(zeros)}.",
            t'If it means "none", as in Sawtooth files, pass {Argument("outside", label)}.',
            f"If it is a product, give it a constant: add C({data.roles.option}) to the formula.",
        )


def reject_task_constant_attributes(design: ChoiceDesign, option_column: str) -> None:
    """Raise if a task-constant column, which cancels in the softmax, is in no interaction."""
    state = design.encoder_state
    is_cancelled = state.is_trait & ~state.is_interaction
    is_cancelled &= ~_find_columns_within(state, ~state.is_trait)
    if is_cancelled.any() and not state.has_outside:
        names = list(dict.fromkeys(np.array(state.attributes.formula.column_terms)[is_cancelled]))
        raise NotIdentifiedError(
            f"{format_truncated_list(names)} is the same for every option of a task, so it cannot "
            "affect the choice. Interact it with a column that varies within tasks, as in "
            f"{names[0]}:C({option_column})."
        )


def find_inert_columns(terms: UtilityTerms) -> Bools:
    """Mark the attribute columns whose coefficient in `w` has no effect on the likelihood."""
    model, design, state = terms.model, terms.design, terms.design.encoder_state
    if model.transforms_features:
        is_inert = _find_constant_columns(design)
    else:
        weights = design.exposure * (1 if model.has_context else design.choosable_mask)
        sd = compute_within_task_sd(design.centered_columns, weights, design.layout)
        is_inert = sd < 1e-10 * state.attributes.column_units
    labels = terms.by_name["w"].labels if "w" in terms.by_name else ()
    return is_inert & np.isin(state.column_names, labels or ())


def check_attribute_identification(terms: UtilityTerms) -> list[Note]:
    """Report the coefficients that the data do not determine."""
    design, state, priors = terms.design, terms.design.encoder_state, terms.model.priors
    rows = np.array(format_row_names("w", state.column_names.tolist()), dtype=str)
    is_free = np.array([not isinstance(priors.get(x, priors.get("w")), float) for x in rows], bool)
    is_inert, is_empty = find_inert_columns(terms) & is_free, _find_constant_columns(design)
    is_collinear, notes = _check_collinearity_and_separation(terms, is_free & ~is_inert)
    # An empty cell at a reference level leaves other coefficients of its interaction collinear.
    is_confounded = is_collinear & _find_columns_within(state, is_empty)
    causes = {
        "the column is constant in the data, as for levels that never occur together or a price "
        "that is always 0": is_inert & is_empty,
        "the column is the same for every available option of a task, so it cancels. If a*b "
        "added it, write a + a:b": is_inert & ~is_empty,
        f"the data never have {format_truncated_list(state.column_names[is_empty])}": is_confounded,
    }
    for cause, mask in causes.items():
        if names := tuple(rows[mask].tolist()):
            text = f"There is no estimate of {format_truncated_list(names)}: {cause}."
            notes.append(Note("no_data", text, names))
    return notes


def _find_constant_columns(design: ChoiceDesign) -> Bools:
    """Mark the columns that have one value in all the tasks with choices."""
    x, units = design.centered_columns, design.encoder_state.attributes.column_units
    return np.einsum("ij,ij,j->i", x, x, design.exposure) < 1e-20 * units**2 * design.exposure.sum()


def _find_columns_within(state: EncoderState, mask: Bools) -> Bools:
    """Mark the columns that read only variables of one of the columns in `mask`."""
    variables = [*map(frozenset, state.attributes.formula.column_variables)]
    supersets = set(compress(variables, mask))
    return np.array([any(x <= superset for superset in supersets) for x in variables], bool)


def _check_collinearity_and_separation(
    terms: UtilityTerms, is_free: Bools
) -> tuple[Bools, list[Note]]:
    """Return the collinear columns and the notes. With `c=0`, raise `NotIdentifiedError`."""
    design, state = terms.design, terms.design.encoder_state
    # With an outside option, traits and its constant affect the probability of a purchase.
    is_used = is_free & state.is_reported & (state.has_outside | ~state.is_trait)
    if not design.choosable_mask.all():
        # A column that varies only on phantoms keeps its prior, and affects no prediction.
        is_used &= _compute_covariance(design, design.standardized_columns).diagonal() > 1e-20
    has_constant = state.has_outside and not isinstance(terms.model.priors.get("outside"), float)
    names = np.array([*state.column_names[is_used], *['"none"'] * has_constant])
    # Whatever a subsample identifies, the full design does too.
    sample = design.subsample_tasks(_SAMPLE_TASKS)
    if not len(names) or not np.any(_find_unidentified_columns(sample, is_used, has_constant)):
        return np.zeros_like(is_used), []
    is_collinear, is_separating = _find_unidentified_columns(design, is_used, has_constant)
    texts = {}
    if is_collinear.any():
        texts["collinear"] = (
            f"{format_truncated_list(names[is_collinear])} are collinear within every task, so "
            "their separate coefficients are not identified. Drop one, or add tasks in which they "
            "vary independently."
        )
    if is_separating.any():
        texts["separation"] = (
            f"Separation: {format_truncated_list(names[is_separating])} can predict some choices "
            "perfectly, so the likelihood has no finite maximum. Add choices, or merge rare levels."
        )
    if texts and terms.model.c == 0:
        remedy = t"Or omit {Argument('c', 0)}, so that a prior applies."
        raise NotIdentifiedError(next(iter(texts.values())), remedy)
    notes = [Note(kind, f"{x} Only the prior bounds these estimates.") for kind, x in texts.items()]
    return np.isin(state.column_names, names[is_collinear]), notes


def check_context_identification(
    design: ChoiceDesign, parameter_names: tuple[str, ...], uses_distances: bool
) -> list[Note]:
    """Report if the choice sets cannot identify the context parameters `parameter_names`."""
    state, layout = design.encoder_state, design.layout
    has_choices = layout.sum_by_task(design.weighted_counts) > 0
    # Fingerprint each choice set by a random projection. Traits do not distinguish choice sets.
    is_used = state.is_option_column if state.is_interaction.all() else state.is_main_effect
    direction = is_used * np.random.default_rng(0).standard_normal(len(is_used))
    projection = direction / state.attributes.column_units @ design.centered_columns
    keys = np.sin(projection if is_used.any() else 1 + design.option_index)
    fingerprints = layout.sum_by_task(keys * design.inside_mask)[has_choices]
    group, sample = design.group_index[has_choices], design.subsample_tasks(_SAMPLE_TASKS)
    if layout.sum_by_task(design.inside_mask)[has_choices].max() < 3:
        reason = "no task offers more than two options"
    elif _is_constant_within(group, fingerprints):
        scope = "every task of a group" if group.any() else "every task"
        reason = f"{scope} offers the same choice set, so context is confounded with popularity"
    elif uses_distances and _is_equidistant(sample) and _is_equidistant(design):
        reason = "the options of each task are all equally far apart"
    else:
        return []
    text = (
        f"These data cannot reveal context: {reason}. Offer the same options in different "
        "choice sets, some with three or more options."
    )
    return [Note("no_context", text, parameter_names)]


def _is_equidistant(design: ChoiceDesign) -> bool:
    later, earlier = design.layout.pair_rows
    is_used = design.inside_exposure[later] * design.inside_mask[earlier] > 0
    tasks = design.layout.task_of_row[later[is_used]]
    return _is_constant_within(tasks, design.squared_distances[is_used], tolerance=1e-6)


def _is_constant_within(labels: Ints, values: Floats, tolerance: float = 1e-10) -> bool:
    last_values = np.zeros(labels.max(initial=0) + 1)
    last_values[labels] = values
    return bool(np.allclose(values, last_values[labels], rtol=tolerance, atol=1e-9))


def _compute_covariance(design: ChoiceDesign, columns: Floats) -> Floats:
    """Compute the within-task covariance over all choosable rows, the outside option included."""
    weights = design.exposure * design.choosable_mask
    return compute_within_task_scatter(columns, weights, design.layout) / weights.sum()


def _find_unidentified_columns(
    design: ChoiceDesign, is_used: Bools, has_constant: bool
) -> tuple[Bools, Bools]:
    """Mark the columns involved in collinearity, and those involved in separation."""
    x = design.standardized_columns[is_used]
    if has_constant:
        x = np.vstack([x, 1 - design.inside_mask])
    elif design.encoder_state.has_outside:  # A fixed constant refers to the uncentered columns.
        encoder = design.encoder_state.attributes
        x += np.outer((encoder.center[0] / encoder.scale[0])[is_used], design.inside_mask)
    covariance = _compute_covariance(design, x)
    sd = np.sqrt(np.maximum(covariance.diagonal(), 1e-24))
    eigenvalues, eigenvectors = np.linalg.eigh(covariance / np.outer(sd, sd))
    has_variance = eigenvalues > 1e-9
    is_collinear = (np.abs(eigenvectors[:, ~has_variance]) > 1e-4).any(axis=1)
    if not has_variance.any():
        return is_collinear, np.zeros_like(is_collinear)

    whitening = eigenvectors[:, has_variance] / np.sqrt(eigenvalues[has_variance])
    whitened = (whitening.T / sd) @ x

    def expand_likelihood(point: Floats) -> QuadraticExpansion:
        return expand_logit_likelihood(point, point @ whitened, whitened, design)

    zero = np.zeros(len(whitened))
    mode = run_newton(expand_likelihood, expand_likelihood(zero), zero, zero + 1e5, tolerance=1e-9)
    information, directions = np.linalg.eigh(mode.expansion.information)
    flat = directions[:, information < 1e-2]
    # Low information is not sufficient: under separation, extrapolating loses no likelihood.
    extrapolated = mode.point + 3 * flat @ (flat.T @ mode.point)
    if not flat.size or expand_likelihood(extrapolated).value < mode.expansion.value - 1e-3:
        return is_collinear, np.zeros_like(is_collinear)
    loadings = np.abs(whitening @ flat)
    return is_collinear, (loadings > 0.05 * loadings.max(axis=0)).any(axis=1)
