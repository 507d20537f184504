"""Control terms: context-free explanations of shifting shares, added where the data call for them.

`substitution` allows for tastes that vary by task, `position` for screen positions and `tailoring`
for choice sets that depend on the person. Context effects are measured net of all three.
"""

from dataclasses import replace

from bayes_gpua.arrays import Floats
from bayes_gpua.data.choice.choice_data import ChoiceData
from bayes_gpua.models.design.choice_design import ChoiceDesign
from bayes_gpua.models.design.position import PositionState
from bayes_gpua.models.design.preliminary_logit import PreliminaryLogit
from bayes_gpua.models.design.substitution import SubstitutionState
from bayes_gpua.models.design.tailoring import MeanOfferEncoder, get_offer_encoder
from bayes_gpua.models.design.term import Term
from bayes_gpua.models.design.utility_terms import UtilityModel

CONTROL_DESCRIPTIONS = {
    "substitution": "substitution between similar options",
    "position": "screen positions",
    "tailoring": "choice sets tailored to each person",
}
_SAMPLE_TASKS = 4000
_CURVE_COLUMN_COUNT = 8


def add_control_states(model: UtilityModel, design: ChoiceDesign, data: ChoiceData) -> ChoiceDesign:
    """Select the control terms for the training `design`, and return it with their states."""
    state, sample = design.encoder_state, design.subsample_tasks(_SAMPLE_TASKS)
    # Pairs alone reveal no context effect, so there is none to protect.
    sizes = sample.layout.sum_by_task(sample.inside_mask)[sample.layout.task_of_row]
    if not (state.is_option_column.any() and (sample.counts * sample.inside_mask)[sizes > 2].any()):
        return design
    logit = PreliminaryLogit.from_design(
        sample, _get_curve(model.features.build_terms(sample), sample)
    )
    # With one choice per person, random coefficients or classes already vary by task.
    if model.tastes is None or data.is_panel:
        substitution = SubstitutionState.from_logit(logit, model.tastes is not None)
        state = replace(state, substitution_state=substitution)
    if data.roles.option not in state.attributes.formula.variables:
        state = replace(state, position_state=PositionState.from_logit(logit, sample))
    # Tailoring is a correlation of tastes with offers, so a model without tastes has none.
    if model.tastes is not None and (encoder := MeanOfferEncoder.from_data(data, state)):
        tailored = ChoiceDesign.from_data(data, replace(state, extra_encoder=encoder))
        if (encoder := encoder.select_columns(tailored)).trends:
            return replace(tailored, encoder_state=replace(state, extra_encoder=encoder))
    return design.replace_state(state)


def build_control_terms(design: ChoiceDesign, feature_terms: list[Term]) -> list[Term]:
    state = design.encoder_state
    terms = [x.build_term(design) for x in (state.position_state, get_offer_encoder(state)) if x]
    if state.substitution_state is not None:
        terms.append(state.substitution_state.build_term(design, _get_curve(feature_terms, design)))
    return terms


def _get_curve(terms: list[Term], design: ChoiceDesign) -> Floats:
    curves = (term.columns[:_CURVE_COLUMN_COUNT] for term in terms if term.name == "curve")
    return next(curves, design.centered_columns[:0])
