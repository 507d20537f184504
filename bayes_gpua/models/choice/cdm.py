"""The context-dependent random utility model (Seshadri, Peysakhovich and Ugander, 2019)."""

from dataclasses import KW_ONLY, dataclass, replace
from itertools import permutations, product
from typing import Any, Self

import numpy as np

from bayes_gpua.arrays import Ints, Tensor
from bayes_gpua.data.choice.choice_data import ChoiceData
from bayes_gpua.errors import ChoiceDataError, ModelError, format_truncated_list
from bayes_gpua.inference.parameters import ParameterValues
from bayes_gpua.io.stored_types import register_stored_type
from bayes_gpua.io.tables import find_label_indices
from bayes_gpua.kernels.indexed_sums import apply_sparse_map
from bayes_gpua.models.choice_model import ChoiceModel
from bayes_gpua.models.design.choice_design import ChoiceDesign
from bayes_gpua.models.design.term import Term, build_learned_sd
from bayes_gpua.models.design.utility_terms import UtilityTerms
from bayes_gpua.models.validation import require_count

_MAX_FULL_RANK_OPTIONS = 20
_MAX_COEFFICIENTS = 2000


@register_stored_type("CDM")
@dataclass(frozen=True, repr=False)
class CDM(ChoiceModel):
    """The context-dependent model: each other option j adds `pull[i | j]` to option i's utility.

    The model identifies options by label, so it cannot predict new ones.

    Args:
        formula: Attributes that enter as in a logit. The default has none.
        rank: Factorizes each pull as the inner product of a `target` and a `context` embedding of
            this length, at most 50. None is full rank for up to 20 options, and rank 2 for more.
        features: The map from attributes to value: `Linear()` (the default), `Smooth()` or
            `Fourier()`.
        tastes: Preference heterogeneity: None, `RandomTastes()` or `LatentClasses(n)`.
        c: A ridge penalty, c‖w‖² / 2 on standardized columns, in place of the default prior on the
            coefficients. 0 is no penalty.
        nest_outside: Whether the options other than "none" form a nest, so that context affects
            which option is chosen and not whether any is.
        constraints: Signs and orders that hold for everyone, by attribute: "increasing",
            "decreasing", "positive", "negative", or a list of levels from worst to best.
        scale: A formula of task or person covariates, such as `"C(source)"`, whose coefficients
            `log_scale` multiply the utility by their exponential.
        custom_terms: Functions of your own that add to the utility, each a `CustomTerm`.
        priors: Priors that replace the defaults, by their names in the summary and in the data's
            units.

    Raises:
        ModelError: An argument has the wrong type or is out of range.
    """

    formula: str = "0"
    _: KW_ONLY
    rank: int | None = None

    has_context = True

    def __post_init__(self) -> None:
        super().__post_init__()
        require_count("rank", self.rank, maximum=50)

    @property
    def is_linear(self) -> bool:  # type: ignore[override]
        return self.rank is None and not self.custom_terms

    def resolve_defaults(self, data: Any) -> Self:
        is_large = isinstance(data, ChoiceData) and len(data.options) > _MAX_FULL_RANK_OPTIONS
        return replace(self, rank=2) if is_large and self.rank is None else self

    def build_terms(self, design: ChoiceDesign) -> list[Term]:
        options, row_count = design.encoder_state.inside_options, design.layout.row_count
        option_index, (rows, other_rows) = _index_options(design), _list_ordered_pairs(design)
        terms, sd = self.features.build_terms(design), build_learned_sd("pull", 0.5)
        if self.rank is None:
            labels = [f"{i} | {j}" for i, j in permutations(options, 2)]
            i, j = option_index[rows], option_index[other_rows]
            columns = np.zeros((len(labels), row_count))
            columns[i * (len(options) - 1) + j - (j > i), rows] = 1
            return [*terms, Term("pull", labels, columns, sd, is_penalized=True, is_context=True)]

        labels = [f"{option}, {k + 1}" for k, option in product(range(self.rank), options)]
        if 2 * len(labels) > _MAX_COEFFICIENTS:
            raise ModelError(
                f"{len(options):,} options at rank {self.rank} need over {_MAX_COEFFICIENTS:,} "
                "coefficients. Lower the rank, or describe the options by attributes with GPUA."
            )
        unused = np.broadcast_to(0.0, (len(labels), row_count))
        term = Term("", labels, unused, sd, is_context=True, is_additive=False, is_listed=False)
        starts = np.random.default_rng(0).normal(0, 0.3, (2, len(labels)))
        context = replace(term, name="context", initial_values=starts[1])
        return [*terms, replace(term, name="target", initial_values=starts[0]), context]

    def compute_utility(
        self, terms: UtilityTerms, values: ParameterValues, design: ChoiceDesign
    ) -> Tensor:
        utility = terms.sum_terms(values)
        if self.rank is None:
            return utility
        option_index, (rows, other_rows) = _index_options(design), _list_ordered_pairs(design)
        option_count, ones = len(design.encoder_state.inside_options), np.ones(len(rows))
        for dimension in range(self.rank):
            index = dimension * option_count + option_index * (option_index < option_count)
            context = apply_sparse_map(values["context"], index[other_rows], rows, ones, len(index))
            utility = utility + values["target"][:, index] * context
        return utility


def _index_options(design: ChoiceDesign) -> Ints:
    """Return each row's index among the training options."""
    state = design.encoder_state
    indices = find_label_indices(design.options, state.options, ignore_case=False)
    if len(unseen := design.options[indices < 0]):
        raise ChoiceDataError(
            f"CDM identifies options by label, and training had no {format_truncated_list(unseen)}"
            ". To predict new options from their attributes, use GPUA or ContextLogit."
        )
    return indices[design.option_index]


def _list_ordered_pairs(design: ChoiceDesign) -> tuple[Ints, Ints]:
    """Return the rows of every ordered pair of inside options that share a task."""
    later, earlier = design.layout.pair_rows
    is_inside = design.inside_mask[later] * design.inside_mask[earlier] > 0
    later, earlier = later[is_inside], earlier[is_inside]
    return np.r_[later, earlier], np.r_[earlier, later]
