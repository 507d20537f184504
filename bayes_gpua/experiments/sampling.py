"""Random choice sets of the products that a design may show."""

from dataclasses import dataclass, field

import numpy as np

from bayes_gpua.arrays import Ints
from bayes_gpua.errors import ModelError
from bayes_gpua.experiments.coding import AttributeCoding
from bayes_gpua.messages import Argument
from bayes_gpua.postestimation.market.prohibitions import Prohibitions

_POOL_SIZE = 20_000


@dataclass(frozen=True, eq=False)
class ProfileSpace:
    """The profiles that a design may show."""

    coding: AttributeCoding
    prohibitions: Prohibitions = field(default_factory=Prohibitions)

    def sample_tasks(self, shape: tuple[int, ...], rng: np.random.Generator) -> Ints:
        """Sample allowed profiles, distinct within each task. Shape: (*shape, attribute)."""
        counts, option_count = self.coding.level_counts, shape[-1]
        pool = np.unique(rng.integers(counts, size=(_POOL_SIZE, len(counts))), axis=0)
        pool = pool[~self.prohibitions.match_profiles(pool)]
        if len(pool) < option_count:
            raise ModelError(
                t"A task needs {option_count} different products, and only {len(pool)} are "
                t"allowed. Lower {Argument('option_count', is_bare=True)}, or allow more levels."
            )
        task_count = int(np.prod(shape[:-1]))
        indices = [rng.choice(len(pool), option_count, replace=False) for _ in range(task_count)]
        return pool[np.reshape(indices, shape)]
