"""Select choice sets that separate context effects from taste heterogeneity.

The criterion is the posterior variance of `context_effect` in GP_UA, linearized at the assumed
part-worths. Each respondent's own part-worths are nuisance parameters, so the information that
remains is mostly within a person, where tastes cannot produce it.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from scipy.linalg import block_diag
from scipy.special import expit, softmax

from bayes_gpua.arrays import Floats, Ints
from bayes_gpua.data.choice.choice_data import ChoiceData
from bayes_gpua.data.scenarios import is_nested_mapping
from bayes_gpua.errors import ModelError
from bayes_gpua.experiments.coding import (
    AttributeCoding,
    compute_information_factors,
    sum_information,
)
from bayes_gpua.experiments.sampling import ProfileSpace
from bayes_gpua.inference.parameters import Hyperparameter
from bayes_gpua.messages import Argument
from bayes_gpua.models.choice.gpua import GPUA
from bayes_gpua.postestimation.market.prohibitions import find_levels

_SWEEP_COUNT = 2
_MIN_CANDIDATE_COUNT = 100
_EFFECT_COUNT = 4000
_RANDOM_SET_COUNT = 2000
_MAX_EVALUATION_COUNT = 600_000
_PERSON_COUNT = 300  # The assumed sample size, if there are fewer versions.
_PART_WORTH_SD = 2.0
_TASTE_SD = 1.0  # Of a respondent's part-worths around the mean.
_CONTEXT_STRENGTH = 0.2  # The within-task sd of the utility that each column of b adds.
# About what the discrepancy adds, in squared log odds, to an effect in a set that was not shown.
_DISCREPANCY_VARIANCE = 0.04
_ROLES = ("target", "competitor", "added")
_ARGUMENT = Argument("context")


def select_context_sets(
    shape: tuple[int, int, int],
    space: ProfileSpace,
    parameters: Floats,
    context: Any,
    rng: np.random.Generator,
) -> Ints:
    """Minimize the mean variance of the effects times the D-error, by exchanging whole tasks.

    Args:
        shape: The numbers of versions, tasks and options.
        parameters: The assumed parameters of the logit.
        context: True for a sample of plausible effects, or the options of one effect.

    Returns:
        Profiles of shape (*shape, attribute).
    """
    (version_count, task_count, option_count), coding = shape, space.coding
    fixed = _parse_effect_sets(context, space, option_count)
    sample = _sample_effect_sets(space, parameters, option_count, rng)
    effects = fixed[None] if len(fixed) else sample
    random_sets = space.sample_tasks((_RANDOM_SET_COUNT, option_count), rng)
    candidates = np.concatenate([fixed, sample[:, 1], random_sets])
    pool, pool_index = _find_distinct_sets(candidates)
    if not len(fixed) < task_count <= len(pool):
        argument = Argument("task_count", is_bare=True)
        bounds = f"from {len(fixed) + 1} to {len(pool):,}, the number of different choice sets"
        raise ModelError(t"With {_ARGUMENT}, {argument} must be {bounds}.")

    profiles, is_offered = coding.append_outside(np.concatenate([pool, *effects]))
    x = coding.encode_profiles(profiles)
    utility = np.where(is_offered, x @ parameters, -np.inf)
    columns = _compute_context_columns(profiles, utility, coding)
    gaps = columns[len(pool) :, 0] - columns[len(pool) :, 1]
    contrasts = gaps[1::2] - gaps[::2]
    # The parameters are a respondent's deviations, the mean part-worths and the context terms.
    x = np.concatenate([x, x, columns], axis=-1)[: len(pool)]
    is_sampled = np.arange(len(candidates)) < len(effects) * (not len(fixed))
    search = _TaskExchange(
        factors=compute_information_factors(x, utility[: len(pool)])[0],
        taste_precision=coding.build_prior_precision(_TASTE_SD),
        shared_precision=block_diag(
            coding.build_prior_precision(_PART_WORTH_SD), np.eye(columns.shape[-1])
        ),
        contrast_moments=contrasts.T @ contrasts / len(effects),
        discrepancies=np.bincount(pool_index, is_sampled) * _DISCREPANCY_VARIANCE / len(effects),
    )
    free, size = np.arange(len(fixed), len(pool)), task_count - len(fixed)
    starts = (rng.choice(free, size, replace=False) for _ in range(version_count))
    versions = np.array([[*range(len(fixed)), *tasks] for tasks in starts])
    search.improve_versions(versions, len(fixed), rng)
    return pool[versions]


@dataclass(frozen=True, eq=False)
class _TaskExchange:
    """The criterion, for versions that hold indices of candidate sets.

    Attributes:
        factors: Each set's information factor, of shape (set, option, parameter).
        taste_precision: The prior precision of the first parameters, which are one respondent's.
        shared_precision: That of the other parameters, which all respondents share.
        contrast_moments: The mean outer product of the effects' gradients in the last parameters.
        discrepancies: What each set adds to the mean variance if no version shows it.
    """

    factors: Floats
    taste_precision: Floats
    shared_precision: Floats
    contrast_moments: Floats
    discrepancies: Floats

    def improve_versions(self, versions: Ints, fixed_count: int, rng: np.random.Generator) -> None:
        """Exchange each task after the first `fixed_count` of its version, in place."""
        set_count, persons = len(self.factors), max(_PERSON_COUNT / len(versions), 1)
        budget = _MAX_EVALUATION_COUNT // (_SWEEP_COUNT * versions.size)
        # Each exchange sees a part of the sets, so that the versions differ.
        candidate_count = min(max(budget, _MIN_CANDIDATE_COUNT), set_count // 2)
        counts = np.bincount(versions.ravel(), minlength=set_count)
        # Divided by `persons`, so that one respondent stands for all who answer that version.
        shared = self.shared_precision / persons + sum(map(self._marginalize_tastes, versions))
        for tasks in [*versions] * _SWEEP_COUNT:
            shared -= self._marginalize_tastes(tasks)
            precision = block_diag(self.taste_precision, shared)
            for index in range(fixed_count, len(tasks)):
                others = np.delete(tasks, index)
                counts[tasks[index]] -= 1
                candidates = np.append(rng.integers(set_count, size=candidate_count), tasks[index])
                candidates = candidates[~np.isin(candidates, others)]
                covariance = np.linalg.inv(precision + sum_information(self.factors[others]))
                variance, log_d_error = self._compute_losses(candidates, covariance)
                missing = self.discrepancies * (counts == 0)
                variance = variance / persons + missing.sum() - missing[candidates]
                tasks[index] = candidates[(np.log(variance) + log_d_error / len(versions)).argmin()]
                counts[tasks[index]] += 1
            shared += self._marginalize_tastes(tasks)

    def _marginalize_tastes(self, tasks: Ints) -> Floats:
        """Compute one respondent's information on the shared parameters: a Schur complement."""
        size, information = len(self.taste_precision), sum_information(self.factors[tasks])
        own, cross = information[:size, :size] + self.taste_precision, information[:size, size:]
        return information[size:, size:] - cross.T @ np.linalg.solve(own, cross)

    def _compute_losses(self, candidates: Ints, covariance: Floats) -> tuple[Floats, Floats]:
        """Compute the effects' mean variance and the change in log D-error, for each candidate."""
        factors, moments = self.factors[candidates], self.contrast_moments
        loadings, context = factors @ covariance, slice(-len(moments), None)
        gram = np.eye(factors.shape[1]) + loadings @ factors.mT
        scatter = loadings[..., context] @ moments @ loadings[..., context].mT
        variance = np.vdot(moments, covariance[context, context])
        variance -= np.linalg.trace(np.linalg.solve(gram, scatter))
        return variance.clip(1e-12), -np.linalg.slogdet(gram)[1] / len(self.taste_precision)


def _parse_effect_sets(context: Any, space: ProfileSpace, option_count: int) -> Ints:
    """Return the choice set without and with the added option, or no set for True."""
    coding = space.coding
    if option_count < 3:
        argument = Argument("option_count", is_bare=True)
        raise ModelError(t"Context needs a third option. Raise {argument} to at least 3.")
    sets = np.full((2, option_count, len(coding.levels)), -1)
    if context is True:
        return sets[:0]
    if not is_nested_mapping(context) or set(context) != set(_ROLES):
        raise ModelError(t"{_ARGUMENT} must be True, or give the levels of {', '.join(_ROLES)}.")
    for profile, role in zip(sets[1], _ROLES, strict=False):
        for name, value in context[role].items():
            index = find_levels(coding.levels, name, [value], _ARGUMENT)[0]
            profile[list(coding.levels).index(name)] = index
        if (profile < 0).any():
            name = list(coding.levels)[profile.argmin()]
            raise ModelError(t"In {_ARGUMENT}, {role} has no {name}. Give every attribute.")
    if (
        len(np.unique(sets[1, :3], axis=0)) < 3
        or space.prohibitions.match_profiles(sets[1, :3]).any()
    ):
        raise ModelError(t"The options of {_ARGUMENT} must be different, and not prohibited.")
    sets[0, :2] = sets[1, :2]
    return sets


def _sample_effect_sets(
    space: ProfileSpace, parameters: Floats, option_count: int, rng: np.random.Generator
) -> Ints:
    """Sample attraction, similarity and compromise effects: an added option close to the target.

    Returns:
        Shape (effect, without or with the added option, option, attribute). The target and the
        competitor are the first two options, and the added one is the last.
    """
    coding, sets = space.coding, space.sample_tasks((4 * _EFFECT_COUNT, option_count), rng)
    target, added = sets[:, 0], sets[:, -1].copy()
    for index, (name, levels) in enumerate(coding.levels.items()):
        if coding.has_numeric_levels(name):
            order, steps = np.argsort(levels), rng.choice([-1, 1], len(sets))
            added[:, index] = order.take(order.argsort()[target[:, index]] + steps, mode="clip")
    added = np.where(rng.random(added.shape) < 2 / (1 + added.shape[1]), added, target)
    is_valid = ~space.prohibitions.match_profiles(added) & (added[:, None] != sets[:, :-1]).any(
        2
    ).all(1)
    sets[is_valid, -1] = added[is_valid]

    worths = [x[sets[:, :2, i]] @ parameters for i, x in enumerate(coding.level_rows)]
    gaps, is_equal = (np.array(worths) @ [1, -1]).T, sets[:, 0] == sets[:, 1]
    is_dominant = (is_equal | (gaps > 1e-9)).all(axis=1) | (is_equal | (gaps < -1e-9)).all(axis=1)
    # The variance of a share is that of its log odds times this square.
    weights = (expit(gaps.sum(axis=1)) * expit(-gaps.sum(axis=1))) ** 2
    weights *= np.where(is_valid & ~is_dominant, 1, 1e-6)  # One attribute allows no trade-off.
    sets = rng.choice(sets, _EFFECT_COUNT, p=weights / weights.sum())[:, None].repeat(2, axis=1)
    sets[:, 0, -1] = -1
    return sets


def _find_distinct_sets(sets: Ints) -> tuple[Ints, Ints]:
    """Return the sets that differ in more than order, as first seen, and each input's index."""
    codes = np.unique(sets.reshape(-1, sets.shape[2]), axis=0, return_inverse=True)[1]
    keys = np.sort(codes.reshape(len(sets), -1), axis=1)
    _, first, inverse = np.unique(keys, axis=0, return_index=True, return_inverse=True)
    return sets[np.sort(first)], first.argsort().argsort()[inverse]


def _compute_context_columns(profiles: Ints, utility: Floats, coding: AttributeCoding) -> Floats:
    """Compute the default GP_UA's context columns, that of b at three quantiles of ξ's prior.

    Returns:
        Shape (set, option, column), scaled so that the coefficients are standard normal a priori.
    """
    is_product = profiles[..., 0] >= 0
    levels = coding.decode_profiles(profiles[is_product])
    # The expected choices tell the model which levels are better, as dominance requires.
    counts = 100 * softmax(np.where(is_product, utility, -np.inf), axis=1)[is_product]
    frame = pd.DataFrame({f"x{index}": levels[name] for index, name in enumerate(levels)})
    model = GPUA(" + ".join(frame), tastes=None, controls=False)
    frame["task"], frame["count"] = np.nonzero(is_product)[0], counts.round()
    design = model.build_training_design(ChoiceData.from_long(frame, task="task", count="count"))
    eta, xi = (x.prior.transform_standard_normal for x in model.build_hyperparameters(design))
    blocks = []
    for term in model.build_terms(design):
        if term.is_context and term.is_transformed:
            settings = ({"eta": eta(0.0), "xi": xi(z)} for z in (-1.0, 0.0, 1.0))
            rows = np.concatenate(
                [model.transform_utility(term.columns, x, design) for x in settings]
            )
            sd = design.compute_within_task_sd(rows).clip(1e-6)
            blocks.append(rows * _CONTEXT_STRENGTH / sd[:, None])
        elif term.is_context and term.is_listed:
            scale = term.prior_sd
            if isinstance(scale, Hyperparameter):
                scale = scale.prior.transform_standard_normal(0.0)
            blocks.append(term.columns * scale)
    rows = np.concatenate(blocks)[:, design.design_row_index]
    columns = np.zeros((*is_product.shape, len(rows)))
    columns[is_product] = rows.T
    # The products are a nest: context changes which one is chosen, and not whether any is.
    means = columns.sum(axis=1) / is_product.sum(axis=1, keepdims=True)
    return (columns - means[:, None]) * is_product[..., None]
