"""The base class of the models in which context acts through distances between options."""

from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np

from bayes_gpua.data.choice.choice_data import ChoiceData
from bayes_gpua.data.ranking.ranking_data import RankingData
from bayes_gpua.inference.diagnostics import Note
from bayes_gpua.inference.draws import Draws
from bayes_gpua.models.choice_model import ChoiceModel
from bayes_gpua.models.design.choice_design import ChoiceDesign
from bayes_gpua.models.design.controls import add_control_states
from bayes_gpua.models.design.encoder_state import EncoderState
from bayes_gpua.models.design.term import Features
from bayes_gpua.models.design.transfer.terms import TransferState, add_discrepancy_draws
from bayes_gpua.models.features.smooth import Smooth
from bayes_gpua.models.heterogeneity.tastes import RandomTastes

# The share of the choices that persons with several must make, for random coefficients by default.
_MIN_REPEATED_SHARE = 0.2


@dataclass(frozen=True, kw_only=True, repr=False)
class SimilarityModel(ChoiceModel):
    """Defaults to nonlinear value and random coefficients, since either can mimic context."""

    similarity: str | None = None
    features: Features = field(default_factory=Smooth)
    tastes: Any = "auto"
    nest_outside: bool = True
    transfer: bool | None = None
    controls: bool | None = None

    has_context = True
    uses_distances = True

    @property
    def similarity_formula(self) -> str | None:
        return self.similarity

    def build_training_design(self, data: ChoiceData) -> ChoiceDesign:
        design = super().build_training_design(data)
        if self._is_enabled(self.controls) and data.counts is not None:
            design = add_control_states(self, design, data)
        state = design.encoder_state
        if not (self._is_enabled(self.transfer) and state.is_option_column.any()):
            return design
        lognormal_names = list(getattr(self.tastes, "lognormal", ()))
        is_signed = state.is_constrained | np.isin(state.column_names, lognormal_names)
        transfer_state = TransferState.from_design(
            design, is_signed, has_assimilation=self.transforms_features
        )
        state = replace(state, transfer_state=transfer_state)
        return design.replace_state(state, is_training=True)

    def add_prior_draws(self, state: EncoderState, draws: Draws) -> Draws:
        return draws if state.transfer_state is None else add_discrepancy_draws(draws)

    def check_identification(self, design: ChoiceDesign) -> list[Note]:
        position = design.encoder_state.position_state
        return [position.note] if position else []

    def resolve_simulation_defaults(self, scenarios: Any) -> Self:
        # Controls are selected from the responses, which a simulation replaces.
        return replace(self.resolve_defaults(scenarios), controls=bool(self.controls))

    def resolve_defaults(self, data: Any) -> Self:
        if self.tastes != "auto":
            return self
        is_panel = isinstance(data, ChoiceData | RankingData) and data.is_panel
        if is_panel and isinstance(data, ChoiceData) and data.answer_of_task is None:
            counts = np.bincount(np.asarray(data.person_of_task), data.choosers)
            is_panel = bool(counts[counts > 1].sum() >= _MIN_REPEATED_SHARE * counts.sum())
        has_tastes = is_panel and not self._is_paper_objective
        return replace(self, tastes=RandomTastes() if has_tastes else None)

    def _is_enabled(self, setting: bool | None) -> bool:
        return isinstance(self.features, Smooth) if setting is None else setting

    @property
    def _is_paper_objective(self) -> bool:
        """Whether the arguments specify the paper's convex objective, which has no tastes."""
        return False
