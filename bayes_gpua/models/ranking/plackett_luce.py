"""The Plackett-Luce model: a ranking is successive logit choices among the remaining items."""

import re
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass, replace
from typing import Any, Self

import numpy as np
from scipy.linalg import block_diag

from bayes_gpua.arrays import Floats, Tensor
from bayes_gpua.data.ranking.ranking_data import RankingData
from bayes_gpua.data.ranking.stages import explode_rankings
from bayes_gpua.errors import ModelError, format_truncated_list
from bayes_gpua.inference.diagnostics import Note
from bayes_gpua.inference.distributions.link import attach_priors
from bayes_gpua.inference.parameters import (
    FLAT_PRIOR_SD,
    CoefficientBlock,
    ParameterSpace,
    resolve_value,
)
from bayes_gpua.inference.posterior import PosteriorSpec
from bayes_gpua.inference.priors import (
    LogNormal,
    convert_to_distribution,
    require_positive_support,
    select_row_priors,
)
from bayes_gpua.io.stored_types import register_stored_type
from bayes_gpua.kernels.kernel import get_array_namespace
from bayes_gpua.kernels.ranking import plackett_luce as kernel
from bayes_gpua.models.choice_model import ChoiceModel
from bayes_gpua.models.design.choice_design import ChoiceDesign
from bayes_gpua.models.design.prior_scaling import apply_exp_link
from bayes_gpua.models.design.utility_terms import UtilityTerms
from bayes_gpua.models.features.linear import Linear
from bayes_gpua.models.likelihood.choice_posterior import ChoicePosterior
from bayes_gpua.models.likelihood.ranking.items import (
    ItemIndex,
    build_centered_block,
    build_item_prior_scale,
)
from bayes_gpua.models.likelihood.ranking.predictor import FirstChoicePredictor, require_rankings
from bayes_gpua.models.likelihood.ranking.random_utility import (
    RandomUtilityPosterior,
    RandomUtilityPredictor,
    SparseLinearMap,
)
from bayes_gpua.models.likelihood.ranking.sequential_choice import sample_rankings_by_worth
from bayes_gpua.models.validation import require_count
from bayes_gpua.results.protocols import Draw

_MAX_TIE_SIZE = 20


@register_stored_type("PlackettLuce")
@dataclass(frozen=True, repr=False)
class PlackettLuce(ChoiceModel):
    """The Plackett-Luce model (rank-ordered or exploded logit). On pairs it is Bradley-Terry.

    In best-worst (MaxDiff) answers, the worst item is a second choice among the remaining items,
    with negated utilities.

    Args:
        formula: The attributes that determine an item's log worth. Without a formula, each item
            has a `log_worth`, centered on zero, and the default prior learns their `spread`.
        ties: The tie sizes that can occur, from 2 to 20; by default, those in the data. Each has a
            `tie` parameter, Davidson's δ.
        features: The map from attributes to value. Any but `Linear()` needs a formula and no ties.
        tastes: Preference heterogeneity: `RandomTastes()` (random coefficients) or
            `LatentClasses(n)`. It cannot be combined with ties.
        c: The penalty c‖w‖² / 2 on the standardized coefficients or the log worths, which replaces
            the default prior. With 0 the fit is maximum likelihood.
        nest_outside: Has no effect, since rankings have no outside option.
        constraints: Signs and orders of attributes, as for `Logit`. It needs a formula and no ties.
        scale: Covariates of the scale of utility, as for `Logit`. It needs a formula and no ties.
        custom_terms: Functions of your own that add to the utility, each a `CustomTerm`.
        priors: Replaces default priors, by the names in a fit's summary.

    Raises:
        ModelError: If an argument is out of range, or `ties`, `features` and `tastes` are combined
            in an unsupported way.

    Example:
        >>> import bayes_gpua as bg
        >>> data = bg.RankingData.from_orders({("a", "b"): 30, ("b", "a"): 10})
        >>> fit = bg.PlackettLuce(c=0).fit(data, method="map", seed=1)
        >>> fit.predict(["a", "b"])["probability"].round(2).tolist()
        [0.75, 0.25]
    """

    formula: Any = None
    _: KW_ONLY
    ties: Sequence[int] | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.ties is not None:
            sizes = np.unique(self.ties).tolist()
            for size in sizes:
                require_count("Each size in ties", size, minimum=2, maximum=_MAX_TIE_SIZE)
            object.__setattr__(self, "ties", tuple(sizes))
        is_given = {"features": self.features != Linear(), "constraints": self.constraints}
        for name, value in (
            is_given | {"scale": self.scale, "custom_terms": self.custom_terms}
        ).items():
            if value and (self.ties or self.formula is None):
                raise ModelError(f"{name}= needs a formula, and rankings without ties. Omit it.")
        if self.ties and self.tastes is not None:
            raise ModelError("Ties cannot be combined with tastes=. Remove the ties or the tastes.")

    def __repr__(self) -> str:
        return re.sub(r"features=Linear\(\), |(, )?features=Linear\(\)", "", super().__repr__())

    def resolve_defaults(self, data: Any) -> Self:
        require_rankings(self, data)
        if max(data.tie_sizes, default=0) > _MAX_TIE_SIZE:
            raise ModelError(
                f"{max(data.tie_sizes)} items are tied, above the limit of {_MAX_TIE_SIZE}. If "
                'they are unranked, leave their ranks blank and read the data with partial="top".'
            )
        model = replace(self, ties=data.tie_sizes or None) if self.ties is None else self
        if self.formula is None and self.tastes is not None:
            name = data.roles.option
            return replace(model, formula=f"C({name if name.isidentifier() else f'`{name}`'})")
        return model

    def build_posterior(self, data: RankingData) -> PosteriorSpec:
        if self.formula is not None and not self.ties:
            return super().build_posterior(data)
        if self.formula is not None:
            return _TiedFormulaPosterior.from_data(self, data)
        items, scale = ItemIndex.from_data(data), build_item_prior_scale(self.c, self.priors)
        hyperparameters, worths = build_centered_block("log_worth", items, scale, self.priors)
        if self.c == 0 and not self.priors:
            initial = _estimate_initial_log_worths(data, items)
            worths = replace(worths, initial_point=initial[:-1] - initial[-1])
        space = ParameterSpace(hyperparameters, [worths, *_build_tie_blocks(self)])
        predictor = _PlackettLucePredictor(self, items, data)
        return RandomUtilityPosterior(space=space, state=items, predictor=predictor)

    def build_predictor(self, state: Any, data: Any, *, new_people: bool = False) -> Any:
        if isinstance(data, RankingData) and (self.ties or self.formula is None):
            return _PlackettLucePredictor(self, state, data)
        if self.formula is not None:
            return super().build_predictor(state, data, new_people=new_people)
        item = state.get_item_indices(data)
        return FirstChoicePredictor(data, lambda draw: draw["log_worth"][item], data.n_rows)

    def compute_item_scores(self, draw: Draw) -> Floats:
        """Return a score for each item that is higher for a better item."""
        return draw["log_worth"]


def _estimate_initial_log_worths(data: RankingData, items: ItemIndex) -> Floats:
    """Return log(wins / wins expected under equal worths), from which Newton does not overshoot."""
    item, ranking = items.get_item_indices(data), data.ranking_of_row
    size, counts, is_ranked = data.sizes[ranking], data.times[ranking], ~data.is_unranked
    harmonic = np.append(0, np.cumsum(1 / np.arange(1, size.max() + 1)))
    expected = harmonic[size] - harmonic[size - data.place_of_row - is_ranked]
    totals = [np.bincount(item, counts * x, len(items.labels)) + 0.5 for x in (is_ranked, expected)]
    return np.log(totals[0] / totals[1])


class _PlackettLucePredictor(RandomUtilityPredictor):
    """Serves item worths, and a formula with ties. A formula without ties is a choice model."""

    def __init__(self, model: PlackettLuce, state: Any, data: RankingData) -> None:
        # Equal orders can differ in their attributes.
        super().__init__(data, deduplicate=isinstance(state, ItemIndex))
        ties, unique = model.ties or (), self.unique_data
        self.kernel, self.tie_sizes = kernel.PLACKETT_LUCE_KERNEL, np.array([1, *ties])
        self.kernel_data = (unique.starts, unique.tier_size, unique.is_unranked, self.tie_sizes)
        if unknown := set(data.tie_sizes) - set(self.tie_sizes):
            raise ModelError(
                f"The rankings have ties of {format_truncated_list(sorted(unknown))} items, for "
                f"which {model} has no parameter. Fit it with ties={sorted({*unknown, *ties})}."
            )
        if isinstance(state, ItemIndex):
            self.parameter_names, item = ["log_worth"], state.get_item_indices(unique)
            input_map = SparseLinearMap.from_indices(item, unique.ranking_of_row, len(state.labels))
        else:
            terms = UtilityTerms(model, design := ChoiceDesign.from_data(data.line_ups, state))
            self.parameter_names = list(terms.by_name)
            columns = terms.constant_design_matrix[:, design.design_row_index]
            input_map = SparseLinearMap.from_design_matrix(columns, data.ranking_of_row)
        if ties:
            ranking, tie = np.divmod(np.arange(unique.n_rankings * len(ties)), len(ties))
            tie_map = SparseLinearMap.from_indices(tie, ranking, len(ties))
            input_map = input_map.concatenate_map(tie_map)
        self.input_map = input_map

    def select_parameters(self, values: Draw) -> list[Tensor]:
        ties = [values["tie"]] if len(self.tie_sizes) > 1 else []
        log_ties = [get_array_namespace(tie).log(tie) for tie in ties]
        return [values[name] for name in self.parameter_names] + log_ties

    def compute_information(self, parameters: Floats, gradient: Floats) -> Floats:
        data = self.unique_data
        if len(self.tie_sizes) > 1 or data.is_worst.any():
            return super().compute_information(parameters, gradient)
        return kernel.compute_worth_information(
            parameters, self.input_map.source, data.starts, data.is_unranked, data.times
        )

    def simulate(self, draw: Draw, rng: np.random.Generator) -> RankingData:
        data, utility = self.expanded_data, self.compute_inputs(draw)[self.unique_row_index]
        if len(self.tie_sizes) == 1 or data.is_worst.any():
            return sample_rankings_by_worth(data, utility, rng)
        ranked_counts = np.add.reduceat(~data.is_unranked, data.starts[:-1], dtype=np.int64)
        delta, ranking = np.append(1.0, draw["tie"]), data.ranking_of_row
        sampled = kernel.sample_positions_with_ties(
            utility, data.starts, ranked_counts, self.tie_sizes, delta, rng
        )
        position = sampled[np.lexsort([sampled, ranking])]
        is_remaining = position == data.sizes[ranking]
        remaining_count = np.bincount(ranking[is_remaining], minlength=data.n_rankings)[ranking]
        return replace(
            data.sorted_by(-sampled),
            place_of_row=position - is_remaining * remaining_count,
            is_unranked=is_remaining & (remaining_count > 1),
        )


@dataclass(frozen=True, eq=False, kw_only=True)
class _TiedFormulaPosterior(RandomUtilityPosterior):
    """Davidson's likelihood, with the encoding, priors and checks of the formula without ties."""

    untied: ChoicePosterior

    @classmethod
    def from_data(cls, model: PlackettLuce, data: RankingData) -> Self:
        stages = explode_rankings(data)
        terms = UtilityTerms(model, model.build_training_design(stages))
        untied = ChoicePosterior.from_terms(terms, stages)
        if not any(block.is_in_summary for block in untied.space.blocks):
            untied.check_data()
        space = ParameterSpace([], [*untied.space.blocks, *_build_tie_blocks(model)])
        basis = block_diag(*[x.basis / resolve_value(x.column_scale, {}) for x in space.blocks])
        predictor = _PlackettLucePredictor(model, untied.state, data)
        offset = np.hstack([np.zeros(len(x.basis)) + x.offset for x in space.blocks])
        return cls(
            space=space,
            state=untied.state,
            predictor=predictor,
            basis=basis,
            offset=offset,
            untied=untied,
        )

    def check_data(self) -> list[Note]:
        return self.untied.check_data()

    def adapt_prior(self, notes: Sequence[Note]) -> Self:
        blocks = [*self.untied.adapt_prior(notes).space.blocks, self.space.blocks[-1]]
        return replace(self, space=ParameterSpace([], blocks))


def _build_tie_blocks(model: PlackettLuce) -> list[CoefficientBlock]:
    if not model.ties:
        return []
    # The number of possible sets grows quickly with the size, so a large tie's δ can be tiny.
    sd = np.array([FLAT_PRIOR_SD if model.c == 0 else 3.0 * (size - 1) for size in model.ties])
    mean, others = np.zeros(len(sd)), {}
    priors = select_row_priors(model.priors, "tie", [f"tie[{size}]" for size in model.ties])
    for index, prior in enumerate(priors):
        require_positive_support("tie", prior)
        if isinstance(prior, LogNormal):
            mean[index], sd[index] = np.log(prior.median), prior.sd
        elif prior is not None:
            others[index] = convert_to_distribution(prior)
    labels = None if model.ties == (2,) else [str(size) for size in model.ties]
    block = CoefficientBlock("tie", labels, np.eye(len(sd)), sd, mean, link=apply_exp_link)
    return [attach_priors(block, others)]
