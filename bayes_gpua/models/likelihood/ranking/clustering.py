"""Design-effect weights, which discount the correlated rankings of one person."""

import numpy as np
import pandas as pd

from bayes_gpua.arrays import Floats
from bayes_gpua.data.ranking.ranking_data import RankingData


def compute_design_effect_weights(data: RankingData) -> Floats:
    """Return each ranking's weight 1 / (1 + (m − 1) ρ), for panel data.

    m is how often its person ranked a typical item, and ρ is the intraclass correlation of an
    item's Borda score. A person who always gives the same ranking has a total weight of 1.
    """
    assert data.person_of_ranking is not None
    ranking = data.ranking_of_row
    sizes, counts = data.sizes[ranking], data.times[ranking]
    scores = (sizes - 2 * data.place_of_row - data.tier_size) / np.maximum(sizes - 1, 1)
    moments = pd.DataFrame({"n": counts, "total": counts * scores, "squares": counts * scores**2})
    cells = moments.groupby([data.person_of_ranking[ranking], data.line_ups.option_of_row]).sum()
    # Sums of squared differences over an item's pairs of scores: within persons, and over all.
    within, overall = (
        x["n"] * x["squares"] - x["total"] ** 2 for x in (cells, cells.groupby(level=1).sum())
    )
    n = cells["n"]
    pair_count = (n.groupby(level=1).sum() ** 2).sum() - (n**2).sum()
    if not pair_count:  # No two persons ranked the same item.
        return np.ones(data.n_rankings)
    within_variance = (within / n).sum() / max((n - 1).clip(lower=0).sum(), 1)
    total_variance = (overall.sum() - within.sum()) / pair_count
    correlation = np.clip(1 - within_variance / max(total_variance, 1e-9), 0, 1)
    repeat_counts = (n**2).groupby(level=0).sum() / n.groupby(level=0).sum()
    return 1 / (1 + (repeat_counts.fillna(1).to_numpy()[data.person_of_ranking] - 1) * correlation)
