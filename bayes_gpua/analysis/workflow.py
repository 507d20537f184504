"""`analyze`: fit the models, compare and check them, and reach a verdict on context."""

from collections.abc import Mapping
from typing import Any

from bayes_gpua.analysis.choice_sets import ObservedChoiceSets, build_choice_set_table
from bayes_gpua.analysis.model_sequence import (
    BUILT_IN_MODEL_NAMES,
    CURVED,
    GP_UA,
    MULTI_SCALE,
    ModelSequence,
)
from bayes_gpua.analysis.recommendation import recommend_model
from bayes_gpua.analysis.result import Analysis, VerdictEvidence, decide_verdict
from bayes_gpua.data.choice.choice_data import ChoiceData
from bayes_gpua.errors import ChoiceDataError, ModelError, require_known
from bayes_gpua.evaluation.comparison import build_comparison_table
from bayes_gpua.messages import Argument, Message
from bayes_gpua.models.choice_model import ChoiceModel
from bayes_gpua.models.design.controls import CONTROL_DESCRIPTIONS
from bayes_gpua.models.design.tailoring import has_within_person_variation
from bayes_gpua.postestimation.context.context_effect import context_effect, context_strength
from bayes_gpua.results.estimate import require_level

_MIN_PERSONS = 10  # To estimate the standard error of an elpd difference.
_MAX_R_HAT = 1.1
_FORMULA_NOTES = ("collinear", "separation", "no_data")
_QUERY_ROLES = ("target", "competitor", "added")


def analyze(
    data: ChoiceData,
    formula: str,
    *,
    method: str = "nuts",
    seed: int | None = None,
    progress: bool = True,
    rivals: Mapping[str, ChoiceModel] | None = None,
    effect: Mapping[str, Any] | None = None,
    level: float = 0.95,
    refit: bool = False,
    recommend: bool = True,
    **settings: Any,
) -> Analysis:
    """Test for context effects by comparing GP_UA with context-free baselines.

    The baselines are a logit, a logit with smooth features, one with alternative-specific
    constants where labels recur, and a mixed logit. Each gets LOO and predictive checks. All of
    them, and `MultiScaleGPUA`, are then candidates for predicting new choice sets.

    Args:
        data: The choices.
        formula: The options' attributes, as in `"price + storage"`.
        method: The inference method: "nuts", "laplace" or "map".
        seed: The random seed of the fits and the checks.
        progress: Whether to show progress.
        rivals: Additional context-free baseline models, by name.
        effect: The headline effect, as arguments of `context_effect`: `target`, `competitor`,
            `added` and optionally `options`. By default it is that of a typical choice set.
        level: The probability of each interval. A higher one makes a verdict of "context" stricter.
        refit: Refit without each observation whose Pareto k is too high, as for `loo`.
        recommend: Whether to fit the multi-scale model, and recommend a model for new choice sets.
        **settings: Further arguments of each model's `fit`, such as `draws`.

    Returns:
        The verdict and its reasons, with every fit, the comparison, the checks and the
        recommendation.

    Raises:
        ChoiceDataError: If `data` is not `ChoiceData` with choices, or does not match `formula`.
        ModelError: If an argument is invalid, or if `method` is "laplace" and persons made several
            choices.

    Example:
        >>> import bayes_gpua as bg
        >>> data = bg.datasets.pc()
        >>> result = bg.analyze(data, "cpu + memory", method="map", seed=1, progress=False)
        >>> result.verdict, result.comparison.index[0]
        ('cannot tell', 'GP_UA')
    """
    if not isinstance(data, ChoiceData):
        raise ChoiceDataError(
            f"analyze needs ChoiceData, not a {type(data).__name__}. Read a table with "
            "ChoiceData.from_long or ChoiceData.from_wide."
        )
    # Validate everything first, since fitting can take minutes.
    require_level(level)
    _validate_baselines(rivals := dict(rivals or {}))
    if effect is not None:
        _validate_query(data, effect)
    if method == "laplace" and data.is_linked:
        raise ModelError(
            "Persons chose more than once, so the analysis needs random coefficients, which "
            'the method "laplace" cannot check. Use "nuts", or "map" for an approximation.'
        )
    person_count = 0 if data.persons is None else len(data.persons)
    by = "person" if data.is_panel and person_count >= _MIN_PERSONS else "choice"
    settings |= {"method": method, "seed": seed, "progress": progress}
    sequence, cautions = ModelSequence(data, by, refit, level, settings), list[str]()
    with sequence.use_threads():
        sequence.fit_built_in_models(formula)
        for name, model in rivals.items():
            sequence.fit_model(name, model)
        sequence.start_checks()
        fits, gpua = dict(sequence.fits), sequence.fits[GP_UA]
        unidentified = next((note.text for note in gpua.notes if note.kind == "no_context"), None)
        choice_sets = ObservedChoiceSets(gpua)
        query = None if unidentified else effect or choice_sets.select_typical_query()
        get_effect = sequence.start_job(
            lambda: context_effect(gpua, **query, level=level) if query else None
        )
        get_strength = sequence.start_job(
            lambda: None if unidentified else context_strength(gpua, level=level)
        )
        if recommend and unidentified is None:
            try:
                sequence.fit_multi_scale_model(formula)
            except ModelError as error:  # It has more coefficients, so it reaches a limit first.
                cautions.append(Message(t"{MULTI_SCALE} was not fitted: {error}"))
        strength, headline_effect = get_strength(), get_effect()
        sequence.finish_jobs()
    comparison = build_comparison_table({name: sequence.get_score(name) for name in fits})
    checks = {name: sequence.get_check(name) for name in fits}

    baseline = comparison.index.drop(GP_UA)[0]
    # The table's differences are from the best fit, which is one of these two.
    pair = comparison.loc[[GP_UA, baseline]]
    evidence = VerdictEvidence(
        baseline,
        elpd_difference=float(pair["elpd"].iloc[0] - pair["elpd"].iloc[1]),
        standard_error=float(pair["dse"].max()),
        unit=by,
        strength=strength,
        effect=headline_effect,
        unidentified_reason=unidentified,
        confounding_reason=_explain_confounding(choice_sets),
        controls=[x for name, x in CONTROL_DESCRIPTIONS.items() if name in gpua.found.posterior],
        unconverged_fits=[x for x in fits if fits[x].summary()["r_hat"].max() > _MAX_R_HAT],
        failed_checks=checks[GP_UA].failed,
        baseline_failed_checks=checks[baseline].failed,
        high_pareto_k_fits=[x for x in pair.index if "pareto_k" in {n.kind for n in fits[x].notes}],
    )
    recommendation = recommend_model(sequence) if recommend else None
    decisive = [GP_UA, baseline, *([recommendation.name] if recommendation else [])]
    cautions += _collect_cautions(sequence, decisive)
    if data.is_panel and by == "choice":
        cautions.append(
            f"With under {_MIN_PERSONS} persons, the comparison is of these persons' further "
            "choices, and may not generalize to new individuals."
        )
    return Analysis(
        *decide_verdict(evidence),
        cautions=cautions,
        fits=sequence.fits,
        rival=baseline,
        comparison=comparison,
        checks=checks,
        effect=headline_effect,
        line_up=build_choice_set_table(gpua, query.get("options")) if query else None,
        strength=strength,
        data=data,
        formula=formula,
        method=method,
        seed=seed,
        recommendation=recommendation,
    )


def _validate_baselines(models: Mapping[str, ChoiceModel]) -> None:
    for name, model in models.items():
        if name in BUILT_IN_MODEL_NAMES:
            raise ModelError(f"analyze has a built-in model {name!r}. Rename the one in rivals=.")
        if not isinstance(model, ChoiceModel) or model.has_context:
            raise ModelError(
                f"rivals[{name!r}] must be a choice model without context, not {model!r}. "
                "To compare context models with each other, use compare."
            )


def _validate_query(data: ChoiceData, query: Mapping[str, Any]) -> None:
    if query.keys() - {"options"} != set(_QUERY_ROLES):
        raise ModelError("effect= takes target, competitor and added, and optionally options.")
    if query.get("options") is not None:
        data = data.like(query["options"], choices=False)
    for label in (query[role] for role in _QUERY_ROLES):
        require_known(label, data.options, f"There is no option {label!r}.")


def _explain_confounding(choice_sets: ObservedChoiceSets) -> str | None:
    """Explain why taste heterogeneity could account for the effect, if it could."""
    if has_within_person_variation(choice_sets.data, choice_sets.fit.state):
        return None
    cause, remedy = "One choice per person cannot rule out tastes", t""
    if choice_sets.data.is_panel:
        cause = "Most persons saw only one choice set, which cannot rule out tastes"
    elif choice_sets.data.persons is None:
        cause = "These data name no persons, and one choice per person cannot rule out tastes"
        remedy = t"If they did, read the data with {Argument('person')}."
    return Message(
        f"{cause}: people who differ, each unaffected by context, can shift the shares in the same "
        "way, or hide a shift. To tell, have each person choose from several choice sets.",
        remedy,
    )


def _collect_cautions(sequence: ModelSequence, decisive: list[str]) -> list[str]:
    """Collect the notes on the formula, on the `decisive` fits, and on any fit's convergence."""
    # Later models may add constants, whose collinearity with the attributes is harmless.
    cautions = [note.text for note in sequence.fits[CURVED].notes if note.kind in _FORMULA_NOTES]
    for name, fit in sequence.fits.items():
        is_decisive = name in decisive
        for note in fit.notes:
            is_reported = note.kind in (*_FORMULA_NOTES, "no_context")
            if note.kind in ("r_hat", "pareto_k") or (is_decisive and not is_reported):
                cautions.append(f"{name}: " + note.text)
        if name in decisive[:2] and (message := sequence.get_score(name).warning_message):
            cautions.append(f"{name}: " + message)
    return cautions
