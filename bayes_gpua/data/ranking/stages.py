"""Explode rankings into sequential choices: the best item, then the best of the rest, and so on."""

import numpy as np

from bayes_gpua.arrays import compute_offsets, concatenate_ranges
from bayes_gpua.data.choice.choice_data import ChoiceData
from bayes_gpua.data.ranking.ranking_data import RankingData
from bayes_gpua.data.ranking.rows import check_row_count


def explode_rankings(data: RankingData) -> ChoiceData:
    """Return one choice task per stage, linked to its ranking by `answer_of_task`.

    A "worst" response is a choice among all items but the best, with reversed utilities. Tied
    items all count as chosen, which suffices for scaling but is not the likelihood of a tie.
    """
    rows, ends = np.arange(data.n_rows), data.starts[1:][data.ranking_of_row]
    starts_stage = (data.first_of_tier == rows) & ~data.is_unranked & (rows < ends - 1)
    chosen_rows = np.flatnonzero(starts_stage | data.is_worst)
    is_worst, ranking = data.is_worst[chosen_rows], data.ranking_of_row[chosen_rows]
    first_rows = np.where(is_worst, data.first_of_tier[chosen_rows - 1], chosen_rows)
    sizes = ends[chosen_rows] - first_rows
    check_row_count(int(sizes.sum()), "Keep the top positions of each ranking, or fit item worths.")
    offered_rows = concatenate_ranges(first_rows, sizes)
    is_chosen = data.first_of_tier[offered_rows] == np.repeat(chosen_rows, sizes)
    return ChoiceData(
        data.frame.take(offered_rows).reset_index(drop=True),
        data.roles,
        compute_offsets(sizes),
        None if data.counts is None else is_chosen * np.repeat(data.counts[ranking], sizes),
        answer_of_task=ranking,
        is_reversed=is_worst if is_worst.any() else None,
    )
