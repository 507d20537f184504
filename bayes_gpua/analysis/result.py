"""The result of `analyze`, its decision rule, and the sentences that explain its verdict."""

from collections.abc import Sequence
from dataclasses import dataclass
from html import escape
from textwrap import fill

import pandas as pd

from bayes_gpua import text_formatting
from bayes_gpua.analysis.model_sequence import GP_UA
from bayes_gpua.analysis.recommendation import Recommendation
from bayes_gpua.data.choice.choice_data import ChoiceData
from bayes_gpua.errors import escape_multiline_text, format_truncated_list
from bayes_gpua.evaluation.comparison import is_significant_difference
from bayes_gpua.evaluation.predictive_checks.check import PredictiveCheck
from bayes_gpua.messages import Argument, Message, PythonOnly
from bayes_gpua.postestimation.context.context_effect import ContextEffect
from bayes_gpua.results.estimate import Estimate
from bayes_gpua.results.fit import Fit

_SCORE_COLUMNS = ["standing", "elpd", "elpd_diff", "dse"]
CONTEXT, NO_SIGN, CANNOT_TELL = "context", "no sign", "cannot tell"

_LARGE_STRENGTH = 0.25  # In utility. The PC compromise experiment has about 0.34.
_MIN_CONTROLLED_Z_SCORE = 3.0
_CONTEXT_CHECKS = {"context", "positions"}


@dataclass(frozen=True, eq=False, repr=False)
class Analysis:
    """The result of `analyze`: a verdict on context effects, and the evidence for it.

    Attributes:
        verdict: "context", "no sign" or "cannot tell".
        headline: The verdict as one sentence.
        reasons: Sentences that explain the verdict.
        cautions: Warnings from the fits and from LOO that affect the verdict.
        fits: Every fit by name, including "GP_UA" and "multi-scale GP_UA".
        rival: The name of the best context-free baseline.
        comparison: The table of `compare` for GP_UA and the baselines.
        checks: The result of `ppc` for each of those.
        effect: GP_UA's context effect in one choice set, or None if the data do not identify it.
        line_up: That choice set's options and attributes, if it is a single task.
        strength: GP_UA's `context_strength`, or None if the data do not identify it.
        data: The choices that were analyzed.
        formula: The formula that was passed to `analyze`.
        method: The inference method of the fits.
        seed: Their random seed.
        recommendation: The `name` of the fit that best predicts new choice sets, a `text` that
            explains it, and the candidates' `table`. None with `recommend=False`.
    """

    verdict: str
    headline: str
    reasons: list[str]
    cautions: list[str]
    fits: dict[str, Fit]
    rival: str
    comparison: pd.DataFrame
    checks: dict[str, PredictiveCheck]
    effect: ContextEffect | None
    line_up: pd.DataFrame | None
    strength: Estimate | None
    data: ChoiceData
    formula: str
    method: str
    seed: int | None
    recommendation: Recommendation | None = None

    @property
    def fit(self) -> Fit:
        """The fit of GP_UA."""
        return self.fits[GP_UA]

    @property
    def best(self) -> Fit:
        """The fit with the highest elpd in `comparison`."""
        return self.fits[self.comparison.index[0]]

    @property
    def recommended(self) -> Fit:
        """The fit that best predicts new choice sets, or `best` if there is no recommendation."""
        return self.fits[self.recommendation.name] if self.recommendation else self.best

    def summary(self) -> pd.DataFrame:
        """Summarize the comparison and the predictive checks.

        Returns:
            `comparison`, best first: `standing, elpd, elpd_diff, dse, p, failed_checks`.
        """
        failed = {name: ", ".join(check.failed) or "none" for name, check in self.checks.items()}
        return self.comparison[[*_SCORE_COLUMNS, "p"]].assign(failed_checks=pd.Series(failed))

    def __repr__(self) -> str:
        wrap_text, width = text_formatting.wrap_with_hanging_indent, text_formatting.LINE_WIDTH
        parts = [fill(self.headline, width), "\n".join(wrap_text(f"- {x}") for x in self.reasons)]
        if self.effect is not None:
            parts.append(repr(self.effect))
        if self.line_up is not None:
            parts.append(self.line_up.to_string(index=False, max_rows=12, max_cols=10))
        parts.append(f"{fill(self._caption, width)}\n{self.summary().round(1).to_string()}")
        if self.recommendation is not None:
            table = self.recommendation.table[_SCORE_COLUMNS].round(1)
            parts.append(f"{fill(self.recommendation.text, width)}\n{table.to_string()}")
        if self.cautions:
            parts.append("\n".join(wrap_text(f"Warning: {text}") for text in self.cautions))
        return escape_multiline_text("\n\n".join(parts))

    def _repr_html_(self) -> str:
        reasons = "".join(f"<li>{escape(reason)}</li>" for reason in self.reasons)
        parts = [f"<p><strong>{escape(self.headline)}</strong></p><ul>{reasons}</ul>"]
        if self.effect is not None:
            parts.append(f"<pre>{escape(repr(self.effect))}</pre>")
        if self.line_up is not None:
            parts.append(self.line_up.to_html(index=False, max_rows=12, max_cols=10))
        parts += [f"<p>{escape(self._caption)}</p>", self.summary().round(1).to_html()]
        if self.recommendation is not None:
            table = self.recommendation.table[_SCORE_COLUMNS].round(1)
            parts += [f"<p>{escape(self.recommendation.text)}</p>", table.to_html()]
        parts += [f"<p><strong>Warning:</strong> {escape(text)}</p>" for text in self.cautions]
        return text_formatting.wrap_notebook_html("".join(parts))

    @property
    def _caption(self) -> str:
        caveat = ", from approximate draws" if self.fit.is_approximate else ""
        unit = self.comparison.attrs["by"]
        return f"{self.data.n_choices:,} choices, leaving out one {unit} at a time{caveat}:"


@dataclass(frozen=True)
class VerdictEvidence:
    """The inputs of the decision rule.

    Attributes:
        baseline: The name of the best context-free model.
        elpd_difference: GP_UA's elpd less the baseline's.
        standard_error: That of `elpd_difference`.
        unit: The observation unit of LOO: "person" or "choice".
        strength: GP_UA's context strength, or None if the data do not identify it.
        effect: GP_UA's headline context effect, if there is one.
        unidentified_reason: Why `strength` is None.
        confounding_reason: Why taste heterogeneity cannot be ruled out, if it cannot.
        controls: Descriptions of the control terms of GP_UA, which the baselines lack.
        unconverged_fits: The fits with a high R-hat.
        failed_checks: The predictive checks that GP_UA failed.
        baseline_failed_checks: Those that the baseline failed.
        high_pareto_k_fits: Which of GP_UA and the baseline failed the check of "laplace".
    """

    baseline: str
    elpd_difference: float
    standard_error: float
    unit: str
    strength: Estimate | None
    effect: Estimate | None = None
    unidentified_reason: str | None = None
    confounding_reason: str | None = None
    controls: Sequence[str] = ()
    unconverged_fits: Sequence[str] = ()
    failed_checks: Sequence[str] = ()
    baseline_failed_checks: Sequence[str] = ()
    high_pareto_k_fits: Sequence[str] = ()

    @property
    def is_significant(self) -> bool:
        return is_significant_difference(self.elpd_difference, self.standard_error)


def decide_verdict(evidence: VerdictEvidence) -> tuple[str, str, list[str]]:
    """Return the verdict, a headline sentence and the reasons."""
    if (strength := evidence.strength) is None:
        headline = "Cannot tell: these data cannot reveal context."
        return CANNOT_TELL, headline, [evidence.unidentified_reason or ""]
    verdict, finding, *advice = _apply_decision_rule(evidence, strength)
    prefix = "No sign of context" if verdict == NO_SIGN else verdict.capitalize()
    reasons = [
        _describe_comparison(evidence),
        _describe_strength(strength),
        _describe_checks(evidence),
        evidence.confounding_reason
        or "Persons chose from several choice sets, and both GP_UA and the mixed logit let their "
        "tastes differ, so the effect is measured within a person.",
    ]
    return verdict, f"{prefix}: {finding}.", [*reasons, *advice]


def _apply_decision_rule(evidence: VerdictEvidence, strength: Estimate) -> tuple[str, ...]:
    """Return the verdict, the finding behind it, and any advice."""
    advice: str
    if names := format_truncated_list(evidence.unconverged_fits):
        remedy = t"Raise {Argument('tune')} and {Argument('draws')}."
        advice = Message(f"The chains of {names} disagree.", remedy)
        return CANNOT_TELL, "the sampler did not converge", advice
    if names := format_truncated_list(evidence.high_pareto_k_fits):
        advice = Message(f"Pareto k is too high for {names}.", t"Use {Argument('method', 'nuts')}.")
        return CANNOT_TELL, "the Laplace approximation failed its check", advice
    predicts_better = evidence.elpd_difference > 0 and evidence.is_significant
    if evidence.confounding_reason and (predicts_better or _excludes_zero(strength)):
        return CANNOT_TELL, (
            f"shares {'' if predicts_better else 'seem to '}depend on the choice set, as context "
            "would make them, but differing tastes cannot be ruled out"
        )
    if predicts_better and evidence.controls:
        # The control terms gain elpd without any context, so the estimates must stand alone.
        estimates = filter(None, (strength, evidence.effect))
        if not any(abs(x.estimate) > _MIN_CONTROLLED_Z_SCORE * x.sd for x in estimates):
            cause = format_truncated_list(evidence.controls)
            return CANNOT_TELL, f"shares depend on the choice set, but {cause} can explain that"
    if predicts_better:
        if _excludes_zero(strength) or _excludes_zero(evidence.effect):
            return CONTEXT, "what else is on offer changes how a person chooses"
        advice = Message("People may react in opposite ways.", PythonOnly("See person_tastes."))
        return CANNOT_TELL, "GP_UA predicts best, but finds no effect that people share", advice
    if _excludes_zero(strength):
        advice = Message(
            "Tastes that are not normally distributed can produce this. Collect more choices.",
            t"You can also add a logit with LatentClasses to {Argument('rivals')}.",
        )
        return CANNOT_TELL, "there is a hint of context, but no significant gain in elpd", advice
    if _CONTEXT_CHECKS.intersection(evidence.baseline_failed_checks):
        advice = Message(
            "Another context model may explain them.",
            PythonOnly("Try one, such as MultiScaleGPUA, with compare."),
        )
        return CANNOT_TELL, "shares shift between sets in a way that no model here explains", advice
    if max(-strength.lower, strength.upper) > _LARGE_STRENGTH:
        advice = "Collect more choices, over more varied choice sets."
        return CANNOT_TELL, "these data fit both no context and a large effect", advice
    return NO_SIGN, "a model without it does as well"


def _describe_comparison(evidence: VerdictEvidence) -> str:
    difference = evidence.elpd_difference
    held_out = "new persons' choices" if evidence.unit == "person" else "new choices"
    return (
        f"GP_UA predicts {held_out} {'better' if difference > 0 else 'worse'} than the best model "
        f"without context ({evidence.baseline}), by {abs(difference):.1f} ± "
        f"{evidence.standard_error:.1f} in elpd. That is "
        f"{'beyond' if evidence.is_significant else 'within'} its error."
    )


def _describe_strength(strength: Estimate) -> str:
    meaning = "which includes zero"
    if _excludes_zero(strength):
        meaning = f"so options that resemble others {'gain' if strength.lower > 0 else 'lose'}"
    return (
        f"The context strength is {strength.estimate:.2f} ({strength.level:.0%} interval "
        f"{strength.lower:.2f} to {strength.upper:.2f}), {meaning}."
    )


def _describe_checks(evidence: VerdictEvidence) -> str:
    gpua, baseline = (
        f"fails on {format_truncated_list(failed, 9)}" if failed else "passes"
        for failed in (evidence.failed_checks, evidence.baseline_failed_checks)
    )
    caution = " So GP_UA is misspecified too: treat its figures with care." * (gpua != "passes")
    return f"In the predictive checks GP_UA {gpua}; that baseline {baseline}.{caution}"


def _excludes_zero(estimate: Estimate | None) -> bool:
    return estimate is not None and (estimate.lower > 0 or estimate.upper < 0)
