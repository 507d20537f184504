"""Identification of item parameters from the connectivity of the comparison graph."""

import numpy as np
from scipy.sparse import csr_array
from scipy.sparse.csgraph import connected_components

from bayes_gpua.arrays import Bools, Ints, concatenate_ranges
from bayes_gpua.data.ranking.ranking_data import RankingData
from bayes_gpua.errors import NotIdentifiedError, format_truncated_list
from bayes_gpua.inference.diagnostics import Note

_MAX_LISTED_COUNT = 10


def check_connectivity(data: RankingData, *, has_prior: bool, connect_ties: bool) -> list[Note]:
    """Return a note if the graph is disconnected. Without a prior, require strong connectivity."""
    adjacency = _build_adjacency_matrix(data, connect_ties)
    # SciPy's conversion of a dense matrix to CSR takes longer than a small fit.
    winner, loser = np.nonzero(adjacency)
    offsets = np.searchsorted(winner, np.arange(len(adjacency) + 1)).astype(np.int32)
    graph = csr_array((np.ones(len(loser)), loser.astype(np.int32), offsets), shape=adjacency.shape)
    strong_count, strong_component = connected_components(graph, connection="strong")
    if strong_count == 1:
        return []
    component_count, component = connected_components(graph, connection="weak")
    if component_count > 1:
        largest = np.argsort(-np.bincount(component), kind="stable")[:_MAX_LISTED_COUNT]
        members = [f"({format_truncated_list(data.items[component == i], 4)})" for i in largest]
        text = (
            f"The comparison graph has {component_count:,} disconnected components: "
            f"{format_truncated_list(members)}. Add rankings that compare items of different "
            "components, or fit each component separately."
        )
        if has_prior:
            return [Note("disconnected", f"{text} Only the prior sets their relative positions.")]
        raise NotIdentifiedError(text)
    if has_prior:
        return []
    cause = _describe_separation(data, adjacency, strong_component)
    raise NotIdentifiedError(
        f"The maximum likelihood estimate is not finite: {cause}. Omit c=0, so that a prior "
        "applies, or remove those items."
    )


def _build_adjacency_matrix(data: RankingData, connect_ties: bool) -> Bools:
    """Entry (a, b) is whether some ranking has item a in the tier directly above item b."""
    item, adjacency = data.item_of_row, np.zeros((len(data.items), len(data.items)), bool)
    lower_rows = np.flatnonzero(data.place_of_row)
    previous_rows = data.first_of_tier[lower_rows] - 1
    sizes = data.tier_size[previous_rows]
    upper_rows = concatenate_ranges(data.first_of_tier[previous_rows], sizes)
    adjacency[item[upper_rows], np.repeat(item[lower_rows], sizes)] = True
    if connect_ties and data.tie_sizes:
        is_ranked = ~data.is_unranked
        pair = item[is_ranked], item[data.first_of_tier[is_ranked]]
        adjacency[pair] = adjacency[pair[::-1]] = True
    np.fill_diagonal(adjacency, False)
    return adjacency


def _describe_separation(data: RankingData, adjacency: Bools, component: Ints) -> str:
    clauses = []
    for verb, axis in (("lose", 1), ("win", 0)):
        if len(items := data.items[~adjacency.any(axis=axis)]):
            names = format_truncated_list(items, _MAX_LISTED_COUNT)
            clauses.append(f"{names} only ever {verb}{'s' * (len(items) == 1)}")
    if clauses:
        return ", and ".join(clauses)
    has_outgoing_edge = (adjacency & (component[:, None] != component)).any(axis=1)
    is_sink = component == np.setdiff1d(component, component[has_outgoing_edge])[0]
    return f"{format_truncated_list(data.items[is_sink], _MAX_LISTED_COUNT)} beat only each other"
