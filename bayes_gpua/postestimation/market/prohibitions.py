"""Prohibited combinations of levels, for a study's design and for product optimization."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from bayes_gpua.arrays import Bools, Ints
from bayes_gpua.errors import ModelError, require_known
from bayes_gpua.io.tables import find_label_indices
from bayes_gpua.messages import Argument
from bayes_gpua.postestimation.simulator.market import convert_to_list

type LevelLists = Mapping[str, Collection[Any]]


@dataclass(frozen=True, eq=False)
class Prohibitions:
    """The parsed argument `prohibited`.

    Attributes:
        rules: For each prohibition, the level indices of each attribute index that it names.
    """

    rules: tuple[dict[int, Ints], ...] = ()

    @classmethod
    def from_combinations(cls, prohibited: Any, levels: LevelLists) -> Self:
        argument, names, rules = Argument("prohibited"), list(levels), []
        for rule in (
            [prohibited] if isinstance(prohibited, Mapping) else convert_to_list(prohibited)
        ):
            if not (isinstance(rule, Mapping) and rule):
                example = Argument("prohibited", [{"brand": "A", "price": [10, 20]}])
                raise ModelError(t"{rule!r} is not a combination of levels, as in {example}.")
            indices = {name: find_levels(levels, name, x, argument) for name, x in rule.items()}
            rules.append({names.index(name): x for name, x in indices.items()})
        return cls(tuple(rules))

    def match_profiles(self, profiles: Ints) -> Bools:
        """Mark the prohibited ones among level indices of shape (..., attribute)."""
        result = np.zeros(profiles.shape[:-1], dtype=bool)
        for rule in self.rules:
            result |= np.all([np.isin(profiles[..., i], x) for i, x in rule.items()], axis=0)
        return result


def find_levels(levels: LevelLists, name: str, values: Any, argument: Argument) -> Ints:
    """Return the index of each of `values` among `levels[name]`. `argument` is for errors."""
    require_known(name, levels, t"{argument} names {name!r}, which is not an attribute.")
    indices = find_label_indices(values := convert_to_list(values), levels[name])
    for value in np.array(values, dtype=object)[indices < 0]:
        require_known(value, levels[name], t"In {argument}, {name} has no {value!r}.")
    return indices
