"""Generate the design of a choice-based conjoint study."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd

from bayes_gpua.arrays import Floats, Ints
from bayes_gpua.backends.blas import limit_blas_threads
from bayes_gpua.errors import ModelError
from bayes_gpua.experiments.coding import (
    KEY_COLUMNS,
    AttributeCoding,
    compute_information_factors,
    sum_information,
)
from bayes_gpua.experiments.context_sets import select_context_sets
from bayes_gpua.experiments.coordinate_exchange import improve_versions
from bayes_gpua.experiments.priors import sample_parameters
from bayes_gpua.experiments.sampling import ProfileSpace
from bayes_gpua.messages import Argument
from bayes_gpua.models.validation import require_count
from bayes_gpua.postestimation.market.prohibitions import Prohibitions
from bayes_gpua.results.fit import Fit

_MAX_LEVEL_COUNT = 5_000_000  # Versions × tasks × options × levels.
_MIN_START_COUNT = 32
# Versions × draws. With many versions each takes a few prior draws, and different ones.
_TOTAL_DRAW_COUNT = 512
_MIN_DRAW_COUNT = 8
_MAX_BATCH_VALUES = 4_000_000


def generate_design(
    levels: Mapping[str, Sequence[Any]],
    *,
    task_count: int,
    option_count: int,
    version_count: int = 1,
    outside: bool = False,
    prohibited: Sequence[Mapping[str, Any]] | None = None,
    priors: Fit | Mapping[str, Any] | None = None,
    numeric: Collection[str] = (),
    context: bool | Mapping[str, Mapping[str, Any]] = False,
    seed: int | None = None,
) -> pd.DataFrame:
    """Generate a Bayesian D-efficient design for a main-effects logit, or one that tests context.

    Args:
        levels: The levels of each attribute, as in `{"brand": ["A", "B"], "price": [10, 20, 30]}`.
        task_count: The number of tasks in each version.
        option_count: The number of products in each task.
        version_count: The number of versions (blocks). A respondent answers one.
        outside: Whether each task ends with a "none" option, as a row with blank attributes.
        prohibited: Combinations that no product may have: `[{"brand": "A", "price": [10, 20]}]`.
        priors: A pilot fit, or assumed utilities: a slope or part-worths for any attribute, as in
            `{"price": Normal(-0.1, 0.03), "brand": {"A": 0.5}}`, and for "outside" its utility
            relative to the average product. By default, all are 0.
        numeric: Attributes to treat as linear. Their inner levels will then be rare.
        context: Select the tasks to separate context effects from taste heterogeneity. True covers
            context in general. For one effect, give the levels of its three options, as in
            `{"target": {...}, "competitor": {...}, "added": {...}}`: each version then also shows
            the target and the competitor alone, and with the added option.
        seed: The random seed.

    Returns:
        One row per option, with `version`, `task` and `option`, which count from 1, and each
        attribute's level. `ChoiceData.from_design`, `evaluate_design` and `power` read it.

    Raises:
        ModelError: If an argument is invalid, or versions × tasks × options × levels exceeds
            5 million.
        NotIdentifiedError: If the tasks are too few, or the prohibitions too many, to estimate
            every part-worth.

    Example:
        >>> import bayes_gpua as bg
        >>> levels = {"brand": ["A", "B", "C"], "price": [10, 20, 30]}
        >>> bg.generate_design(levels, task_count=6, option_count=3, seed=1).columns.tolist()
        ['version', 'task', 'option', 'brand', 'price']
    """
    require_count("task_count", task_count or 0, maximum=500)
    require_count("option_count", option_count or 0, minimum=1 if outside else 2, maximum=30)
    require_count("version_count", version_count or 0, maximum=2000)
    coding = AttributeCoding.from_levels(levels, numeric, bool(outside))
    shape = version_count, task_count, option_count
    if (size := np.prod(shape) * coding.level_counts.sum()) > _MAX_LEVEL_COUNT:
        raise ModelError(
            t"Versions × tasks × options × levels is {size:,}, and the limit is "
            t"{_MAX_LEVEL_COUNT:,}. Lower {Argument('version_count', is_bare=True)}."
        )
    space = ProfileSpace(coding, Prohibitions.from_combinations(prohibited, coding.levels))
    rng = np.random.default_rng(seed)
    with limit_blas_threads():
        draws = sample_parameters(priors, coding, option_count)
        if context is False or context is None:
            versions = _search_efficient_versions(shape, space, draws, rng)
        else:
            versions = select_context_sets(shape, space, draws.mean(axis=0), context, rng)
    profiles, is_offered = coding.append_outside(_shuffle_versions(versions, rng))
    utility = np.where(is_offered, 0, -np.inf)
    factors = compute_information_factors(coding.encode_profiles(profiles), utility)[0]
    coding.require_identified(
        sum_information(factors).sum(axis=0),
        t"Raise {Argument('task_count', is_bare=True)} or {Argument('version_count', is_bare=True)}"
        t", or prohibit fewer combinations.",
    )
    version, task, _ = np.nonzero(is_offered)
    keys = np.column_stack([version + 1, task + 1, is_offered.cumsum(axis=2)[is_offered]])
    return pd.DataFrame(keys, columns=KEY_COLUMNS).join(
        coding.decode_profiles(profiles[is_offered])
    )


def _search_efficient_versions(
    shape: tuple[int, int, int], space: ProfileSpace, draws: Floats, rng: np.random.Generator
) -> Ints:
    """Improve random starts by coordinate exchange, and keep the best."""
    (version_count, task_count, option_count), size = shape, space.coding.parameter_count
    draw_count = min(len(draws), max(_TOTAL_DRAW_COUNT // version_count, _MIN_DRAW_COUNT))
    start_count = max(version_count, min(_MIN_START_COUNT, _TOTAL_DRAW_COUNT // 2 // draw_count))
    # Starts that compete with each other need the same draws.
    offsets = draw_count * np.arange(start_count)[:, None] * (start_count == version_count)
    indices = (offsets + np.arange(draw_count)) % len(draws)
    versions = space.sample_tasks((start_count, task_count, option_count), rng)
    value_count = indices.size * size * (size + task_count * option_count)
    batch_count = min(1 + value_count // _MAX_BATCH_VALUES, start_count)
    batches = zip(*(np.array_split(x, batch_count) for x in (versions, indices)), strict=True)
    scores = np.concatenate([improve_versions(batch, space, draws[x]) for batch, x in batches])
    return versions[np.sort(np.argsort(-scores, kind="stable")[:version_count])]


def _shuffle_versions(versions: Ints, rng: np.random.Generator) -> Ints:
    """Shuffle the tasks and their options, so that no level is tied to a position."""
    for axis in (1, 2):
        shape = versions.shape[: axis + 1] + (1,) * (3 - axis)
        versions = np.take_along_axis(versions, rng.random(shape).argsort(axis=axis), axis)
    return versions
