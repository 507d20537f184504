"""Coordinate exchange (Meyer and Nachtsheim, 1995) for Bayesian D-efficient choice designs.

Many versions are improved at once, as a batch. Each maximizes the mean log determinant of its own
information, since a respondent sees only one.
"""

import numpy as np
from scipy.special import expit, logsumexp

from bayes_gpua.arrays import Floats, Ints
from bayes_gpua.experiments.coding import compute_information_factors, sum_information
from bayes_gpua.experiments.sampling import ProfileSpace

_MAX_SWEEP_COUNT = 6
# A weak prior keeps the information invertible in a version with fewer choices than parameters.
_PART_WORTH_SD = 10.0
_MIN_GAIN = 1e-9


def improve_versions(versions: Ints, space: ProfileSpace, draws: Floats) -> Floats:
    """Improve `versions` in place, and return the mean log determinant of each.

    Args:
        versions: Profiles of shape (version, task, option, attribute).
        space: The allowed profiles.
        draws: Each version's parameter draws, of shape (version, draw, parameter).
    """
    coding, is_active = space.coding, np.ones(len(versions), dtype=bool)
    x = coding.encode_profiles(coding.append_outside(versions)[0])
    utility = np.einsum("vtok,vdk->vdto", x, draws)
    information = sum_information(compute_information_factors(x[:, None], utility)[0])
    information += coding.build_prior_precision(_PART_WORTH_SD)
    for _ in range(_MAX_SWEEP_COUNT):
        batch, matrices = versions[is_active], information[is_active]
        for task in batch.swapaxes(0, 1):
            matrices -= _compute_task_information(task, space, draws[is_active])
            covariance = np.linalg.inv(matrices)
            for option in range(task.shape[1]):
                _improve_option(task, option, space, draws[is_active], covariance)
            matrices += _compute_task_information(task, space, draws[is_active])
        is_changed = (batch != versions[is_active]).any(axis=(1, 2, 3))
        versions[is_active], information[is_active] = batch, matrices
        is_active[is_active] = is_changed
        if not is_active.any():
            break
    return np.linalg.slogdet(information)[1].mean(axis=1)


def _compute_task_information(task: Ints, space: ProfileSpace, draws: Floats) -> Floats:
    x = space.coding.encode_profiles(space.coding.append_outside(task)[0])
    factors = compute_information_factors(x[:, None], draws @ x.mT)[0]
    return factors.mT @ factors


def _improve_option(
    task: Ints, option: int, space: ProfileSpace, draws: Floats, covariance: Floats
) -> None:
    """Give each attribute of one option its best level, in place.

    With p the option's probability and d its difference from the mean of the other options, the
    task's information is (1 − p)(UᵀU + p ddᵀ), where UᵀU is that of the other options alone. In the
    eigenbasis of U A Uᵀ, the determinant lemma needs no factorization for each candidate.

    Args:
        task: Profiles of shape (version, option, attribute).
        covariance: A, the inverse information of the other tasks, for each version and draw.
    """
    coding, others = space.coding, np.delete(task, option, axis=1)
    other_x = coding.encode_profiles(coding.append_outside(others)[0])
    other_utility = draws @ other_x.mT
    factors, mean = compute_information_factors(other_x[:, None], other_utility)
    inclusive_value = logsumexp(other_utility, axis=-1)[..., None]
    loadings = factors @ covariance
    eigenvalues, eigenvectors = np.linalg.eigh(loadings @ factors.mT)
    loadings, eigenvalues = loadings.mT @ eigenvectors, eigenvalues[..., None, :]

    profile, versions = task[:, option], np.arange(len(task))
    for attribute, level_count in enumerate(coding.level_counts):
        candidates = np.repeat(profile[:, None], level_count, axis=1)
        candidates[..., attribute] = range(level_count)
        x = coding.encode_profiles(candidates)
        log_odds, d = draws @ x.mT - inclusive_value, x[:, None] - mean
        p, q = expit(log_odds), expit(-log_odds)
        scales = 1 + q[..., None] * eigenvalues
        variance = np.vecdot(d @ covariance, d) - q * ((d @ loadings) ** 2 / scales).sum(axis=-1)
        gain = np.log(scales.prod(axis=-1) * (1 + p * q * np.maximum(variance, 0))).mean(axis=1)
        gain[versions, profile[:, attribute]] += _MIN_GAIN
        is_duplicate = (candidates[:, :, None] == others[:, None]).all(axis=-1).any(axis=-1)
        gain[is_duplicate | space.prohibitions.match_profiles(candidates)] = -np.inf
        profile[:, attribute] = gain.argmax(axis=1)
