"""The parameters of random coefficients, their default priors, and each chooser's coefficients.

The parameterization is non-centered: a chooser's coefficients are a function of standard normals.
"""

from collections.abc import Mapping
from dataclasses import replace
from itertools import product
from typing import Any

import numpy as np
from scipy.special import polygamma

from bayes_gpua.arrays import Floats, Tensor, build_slices
from bayes_gpua.errors import ChoiceDataError, ModelError, format_suggestion, format_truncated_list
from bayes_gpua.inference.diagnostics import Note
from bayes_gpua.inference.distributions.link import PriorLink
from bayes_gpua.inference.parameters import (
    CoefficientBlock,
    Hyperparameter,
    ParameterSpace,
    ParameterValues,
    bypass_transform,
    format_row_names,
    override_priors,
    resolve_value,
)
from bayes_gpua.inference.priors import (
    Exponential,
    Normal,
    convert_to_distribution,
    select_row_priors,
)
from bayes_gpua.kernels.kernel import get_array_namespace
from bayes_gpua.messages import Argument, Message
from bayes_gpua.models.design.prior_scaling import find_free_column
from bayes_gpua.models.design.term import Term
from bayes_gpua.models.design.utility_terms import UtilityTerms
from bayes_gpua.models.likelihood.choice_posterior import ChoicePosterior

_LKJ_SHAPE = 2.0
_SOFTPLUS_SHARPNESS = 20.0  # Of the link that keeps a lognormal taste's median from changing sign.


class TasteDeviations:
    """The random coefficients ("tastes") of one model on one design.

    Attributes:
        terms: The terms that have random coefficients, by name.
        varying: Each of those terms' random columns.
        slices: Each of those terms' range on the taste axis.
        labels: One for each taste.
        traits: The centered person covariates, of shape (trait, chooser).
        median_selectors: For each term, a matrix of shape (label, taste) that maps its
            coefficients to the median of each lognormal taste.
    """

    def __init__(self, terms: UtilityTerms) -> None:
        self.design, self.tastes = terms.design, terms.model.tastes
        self.is_scaled = bool(terms.scale.terms)
        self.varying = {k: x.person_columns for k, x in terms.by_name.items() if x.person_columns}
        self.terms = {name: terms.by_name[name] for name in self.varying}
        self.labels = [label for varying in self.varying.values() for label in varying.labels]
        sizes = [len(varying.labels) for varying in self.varying.values()]
        self.slices = dict(zip(self.varying, build_slices(sizes), strict=True))
        self.taste_count, self.chooser_count = sum(sizes), int(self.design.chooser_index.max()) + 1
        if self.tastes is not None:
            self._check_names(terms)
        self.trait_names, self.traits = self._collect_traits()
        self.median_selectors = {k: self._build_median_selector(x) for k, x in self.terms.items()}

    @property
    def is_elementwise(self) -> bool:
        """Whether each coefficient is `mean + deviation`, or `median * exp(deviation)`.

        `deviation` is then that taste's entry of trait slopes plus covariance factor times z, with
        z standard normal.
        """
        return not (self.is_scaled or (self.tastes and self.tastes.classes))

    @property
    def is_linear(self) -> bool:
        """Whether `add_deviations` is affine in the z-scores."""
        return not (self.is_scaled or any(x.any() for x in self.median_selectors.values()))

    def add_deviations(self, values: ParameterValues, z_scores: Tensor) -> ParameterValues:
        """Add each `<term>_deviation` to `values`, from `z_scores` (batch, taste, chooser)."""
        xp, values = get_array_namespace(z_scores, *values.values()), dict(values)
        if "taste_correlation" in values:
            z_scores = self._factor_correlations(values["taste_correlation"]) @ z_scores
        for name, part in self.slices.items():
            deviation = xp.atleast_1d(values[f"{name}_sd"])[:, None] * z_scores[:, part]
            if self.trait_names:
                slopes = values[f"{name}_trait"].reshape((part.stop - part.start, len(self.traits)))
                deviation = deviation + slopes @ self.traits
            if (is_lognormal := self.median_selectors[name].any(axis=0)[:, None] * 1.0).any():
                median = (values[name] @ self.median_selectors[name])[:, :, None]
                lognormal_part = median * xp.expm1(deviation * is_lognormal)
                deviation = lognormal_part + deviation * (1 - is_lognormal)
            values[f"{name}_deviation"] = deviation
        return values

    def compute_covariance_factor(self, values: ParameterValues) -> Tensor:
        """Compute the Cholesky factor of the covariance; for lognormal tastes, of their logs."""
        xp = get_array_namespace(*values.values())
        sd = xp.concatenate([xp.atleast_1d(values[f"{name}_sd"]) for name in self.slices])
        if "taste_correlation" not in values:
            return xp.diag(sd)
        return sd[:, None] * self._factor_correlations(values["taste_correlation"])

    def _factor_correlations(self, correlations: Tensor) -> Tensor:
        xp = get_array_namespace(correlations)
        lower = _build_lower_triangle(correlations, self.taste_count)
        return xp.linalg.cholesky(lower + lower.T + (1 + 1e-10) * np.eye(self.taste_count))

    def _build_median_selector(self, term: Term) -> Floats:
        varying = self.varying[term.name]
        labels = np.array(varying.labels)
        is_lognormal = np.isin(labels, list(self.tastes.lognormal)) | bool(term.prior_median)
        selector = (np.array(term.labels or [term.name])[:, None] == labels) * is_lognormal
        is_level = labels != np.array(varying.attribute_names)
        if (is_invalid := is_lognormal & (is_level | ~selector.any(axis=0))).any():
            raise ModelError(
                f"{format_truncated_list(labels[is_invalid])} cannot be lognormal: that requires a "
                "numeric column with its own coefficient. Use Linear or Smooth features, and a "
                "0/1 column for a factor's level."
            )
        selector = selector.astype(float)
        if term.constraint is not None:
            if names := set(term.constraint.labels) & self.tastes.lognormal.keys():
                raise ModelError(
                    f"constraints already makes {format_truncated_list(sorted(names))} lognormal. "
                    "Omit it from lognormal."
                )
            selector += term.constraint.contrasts.T @ self.match_increments(term.name)
        return selector

    def match_increments(self, name: str) -> Floats:
        """Mark the taste of each increment of the term `name`. Shape: (increment, taste)."""
        constraint = self.terms[name].constraint
        labels = np.array(constraint.labels if constraint else (), dtype=str)
        return 1.0 * np.equal.outer(labels, np.array(self.varying[name].labels))

    def _check_names(self, terms: UtilityTerms) -> None:
        attributes = {name for varying in self.varying.values() for name in varying.attribute_names}
        unknown = {*(self.tastes.coefficients or ())} - attributes | self.tastes.lognormal.keys()
        for name in sorted(unknown - set(self.labels)):
            scalars = [x for x, term in terms.by_name.items() if term.labels is None]
            hint = format_suggestion(name, [*scalars, *self.design.encoder_state.column_names])
            raise ModelError(f"RandomTastes names {name!r}, which is not a coefficient. {hint}")
        if not self.labels:
            raise ModelError(
                "RandomTastes has no coefficient to vary. Name one, or use tastes=None."
            )

    def _collect_traits(self) -> tuple[list[str], Floats]:
        design, encoder = self.design, self.design.encoder_state.traits
        if encoder is None:
            return [], np.empty((0, self.chooser_count))
        is_used = ~np.array(encoder.formula.is_reference, bool)
        names = np.array(encoder.formula.column_names)[is_used]
        by_task = (design.trait_columns * encoder.column_units[:, None])[is_used]
        traits = np.zeros((len(names), self.chooser_count))
        traits[:, design.chooser_index] = by_task
        if (is_varying := (traits[:, design.chooser_index] != by_task).any(axis=1)).any():
            raise ChoiceDataError(
                f"{format_truncated_list(names[is_varying])} changes between one person's tasks, "
                "so it is not a trait. Put it in the model's formula, as an interaction."
            )
        return names.tolist(), traits


def _build_lower_triangle(entries: Tensor, size: int) -> Tensor:
    """Fill the strict lower triangle of a zero matrix with `entries`, in row-major order."""
    indices = np.zeros((size, size), np.int64)
    indices[np.tril_indices(size, -1)] = 1 + np.arange(size * (size - 1) // 2)
    return get_array_namespace(entries).concatenate([np.zeros(1), entries])[indices]


def build_taste_space(pooled: ChoicePosterior, deviations: TasteDeviations) -> ParameterSpace:
    """Extend the pooled parameter space with standard deviations, trait slopes and correlations."""
    priors = pooled.terms.model.priors
    added = [x for name in deviations.terms for x in _build_scales(name, pooled, deviations)]
    # A user's prior is already in the user's units.
    added = [bypass_transform(x, priors) for x in added]
    if deviations.tastes.correlated and deviations.taste_count > 1:
        added.append(_build_correlations(deviations.labels, priors))
    blocks = [_constrain_signs(block, deviations) for block in pooled.space.blocks]
    return ParameterSpace([*pooled.space.hyperparameters, *override_priors(added, priors)], blocks)


def check_lognormal_signs(pooled: ChoicePosterior, deviations: TasteDeviations) -> list[Note]:
    """Report lognormal tastes whose pooled estimate is 3 standard errors on the wrong side of 0."""
    if not deviations.tastes.lognormal:
        return []
    mode, names = pooled.posterior_mode.mode, []
    z_scores = mode.point / np.sqrt(mode.covariance.diagonal())
    for block, part in zip(pooled.space.blocks, pooled.space.block_slices, strict=True):
        signs = _find_lognormal_signs(block, deviations)
        names += [name for name, (i, sign) in signs.items() if sign * z_scores[part][i] < -3]
    text = Message(
        f"The data give {format_truncated_list(names)} the opposite sign to that of its lognormal "
        "distribution, so its coefficient is constrained to near zero.",
        t"Change the sign in {Argument('lognormal')}, or let it be normal.",
    )
    return [Note("wrong_sign", text)] if names else []


def _build_scales(
    name: str, pooled: ChoicePosterior, deviations: TasteDeviations
) -> list[Hyperparameter]:
    """Build a term's standard deviations and trait slopes, with priors on the utility scale."""
    term, labels = deviations.terms[name], deviations.varying[name].labels
    column_scale = pooled.prior_scaling.compute_column_scale(term).floored
    is_lognormal = 1.0 * deviations.median_selectors[name].any(axis=0)
    trait_scale = 1 / np.maximum(deviations.traits.std(axis=1), 1e-300)

    def compute_unit(values: ParameterValues) -> Tensor:
        return (1 - is_lognormal) / resolve_value(column_scale, values) + 0.7 * is_lognormal

    def rescale_sd(sd: Tensor, values: ParameterValues) -> Tensor:
        is_scalar = term.labels is None and not sd.ndim
        return sd * (compute_unit(values)[0] if is_scalar else compute_unit(values))

    def rescale_slopes(slopes: Tensor, values: ParameterValues) -> Tensor:
        return slopes * (compute_unit(values) @ np.kron(np.eye(len(labels)), trait_scale))

    prior = Exponential(0.5 if term.is_context else 1.0)
    sd = Hyperparameter(
        f"{name}_sd",
        prior,
        labels=term.labels and labels,
        transform=rescale_sd,
        is_transform_batched=True,
    )
    pairs = [f"{taste}: {trait}" for taste, trait in product(labels, deviations.trait_names)]
    slopes = Hyperparameter(
        f"{name}_trait",
        Normal(0, 1),
        labels=pairs,
        transform=rescale_slopes,
        is_transform_batched=True,
    )
    return [sd, slopes] if pairs else [sd]


def compute_partial_correlation_sds(size: int) -> Floats:
    """Compute the sd of atanh of each partial correlation under LKJ(2), in row-major order."""
    columns = np.tril_indices(size, -1)[1]
    return np.sqrt(polygamma(1, _LKJ_SHAPE + (size - 2 - columns) / 2) / 2)


def _build_correlations(labels: list[str], priors: Mapping[str, Any]) -> Hyperparameter:
    """Approximate LKJ(2): partial correlations are tanh of normals with the matching variances.

    A user's prior within −1 and 1 is that of the partial correlation itself.
    """
    size = len(labels)
    rows, columns = np.tril_indices(size, -1)
    sd = compute_partial_correlation_sds(size)
    exclusive_cumsum = np.triu(np.ones((size, size)), 1)

    pairs = [f"{labels[i]}, {labels[j]}" for i, j in zip(columns, rows, strict=True)]
    name = "taste_correlation"
    given = select_row_priors({name: Normal(0, 1), **priors}, name, format_row_names(name, pairs))
    given = list(map(convert_to_distribution, given))
    is_partial = 1.0 * (np.abs([x.support for x in given]) <= 1).all(axis=1)
    if not all(is_partial + [isinstance(x, Normal) for x in given]):
        raise ModelError(f"The prior on {name} must be pm.LKJCorr, or lie within −1 and 1.")

    def map_z_scores(z_scores: Tensor, values: ParameterValues) -> Tensor:
        if z_scores.ndim > 1:
            return np.array([map_z_scores(row, values) for row in z_scores])
        xp, entries = get_array_namespace(z_scores), z_scores * is_partial
        partial = _build_lower_triangle(entries + xp.tanh((z_scores - entries) * sd), size)
        factor = (partial + np.eye(size)) * xp.exp(0.5 * xp.log1p(-(partial**2)) @ exclusive_cumsum)
        return (factor @ factor.T).ravel()[rows * size + columns]

    return Hyperparameter(
        name, Normal(0, 1), labels=pairs, transform=map_z_scores, is_transform_batched=True
    )


def _find_lognormal_signs(
    block: CoefficientBlock, deviations: TasteDeviations
) -> dict[str, tuple[int, int]]:
    """Map each label in `lognormal=` to its free column and sign, unless a link sets that sign."""
    prior_link = block.link if isinstance(block.link, PriorLink) else None
    is_positive = block.link if prior_link is None else prior_link.default_link
    signs, labels = deviations.tastes.lognormal, [] if is_positive else block.labels or [block.name]
    rows = {label: row for row, label in enumerate(labels) if label in signs}
    rows = {label: row for label, row in rows.items() if block.basis[row].any()}  # Not fixed.
    result = {x: (find_free_column(block.basis, row), signs[x]) for x, row in rows.items()}
    for prior, columns in prior_link.groups if prior_link else ():
        for label in [x for x in result if result[x][0] in columns]:
            if (result.pop(label)[1] * np.array(prior.support) < 0).any():
                raise ModelError(
                    f"{label} is lognormal with the sign {signs[label]:+}, but its prior {prior} "
                    "allows the other sign. Bound the prior at 0 with pm.Truncated.dist."
                )
    return result


def _constrain_signs(block: CoefficientBlock, deviations: TasteDeviations) -> CoefficientBlock:
    signs = np.zeros(block.size)
    for column, sign in _find_lognormal_signs(block, deviations).values():
        signs[column] = sign

    def apply_softplus(x: Tensor) -> Tensor:
        softplus = get_array_namespace(x).logaddexp(0.0, _SOFTPLUS_SHARPNESS * signs * x)
        return signs * (softplus / _SOFTPLUS_SHARPNESS) + (1 - np.abs(signs)) * x

    if not (signs.any() and block.name in deviations.terms):
        return block
    if isinstance(block.link, PriorLink):
        return replace(block, link=replace(block.link, default_link=apply_softplus))
    return replace(block, link=apply_softplus)
