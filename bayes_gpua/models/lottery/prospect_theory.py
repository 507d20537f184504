"""Prospect theory (Kahneman and Tversky, 1979 and 1992), and expected utility as a special case."""

from dataclasses import KW_ONLY, dataclass, replace
from typing import Any, ClassVar, Self

import numpy as np
import pandas as pd

from bayes_gpua.arrays import Floats, Tensor
from bayes_gpua.data.lottery.lottery_data import LotteryData
from bayes_gpua.data.source_rows import align_with_table
from bayes_gpua.errors import ModelError, format_suggestion
from bayes_gpua.inference.diagnostics import Note
from bayes_gpua.inference.parameters import FLAT_PRIOR_SD, ParameterValues
from bayes_gpua.io.stored_types import register_stored_type
from bayes_gpua.kernels import prospect
from bayes_gpua.messages import Argument, Message
from bayes_gpua.models.choice_model import ChoiceModel
from bayes_gpua.models.design import lottery_encoder
from bayes_gpua.models.design.choice_design import ChoiceDesign
from bayes_gpua.models.design.term import Term
from bayes_gpua.models.design.utility_terms import UtilityTerms
from bayes_gpua.models.validation import require_positive
from bayes_gpua.results.protocols import Draw

WEIGHTINGS = ("tversky-kahneman", "prelec", "linear")

# The median and the log-scale standard deviation of each lognormal prior. None depends on the
# currency, and the medians describe an expected-value maximizer.
_PRIORS = {
    **dict.fromkeys(("alpha", "beta"), (1.0, 0.7)),
    "loss_aversion": (1.0, 0.8),
    **dict.fromkeys(("gamma", "delta", "elevation"), (1.0, 0.5)),
    "sensitivity": (4.0, 1.5),
}
_ALLOWED_TIES = {"beta": "alpha", "delta": "gamma"}
_PARAMETERS_BY_OUTCOME_KIND = {
    "gains": ("alpha", "loss_aversion"),
    "losses": ("beta", "loss_aversion"),
    "uncertain gains": ("gamma", "elevation"),
    "uncertain losses": ("delta", "elevation"),
}


@register_stored_type("ProspectTheory")
@dataclass(frozen=True, repr=False)
class ProspectTheory(ChoiceModel):
    """Prospect theory with a logit choice rule, cumulative by default.

    Utility is sensitivity · Σ decision weight · v((outcome − reference) / unit), where v(x) is xᵅ
    for a gain and −λ(−x)ᵝ for a loss. A number fixes a parameter, and `None` estimates it.

    Args:
        formula: Attributes other than the lottery, such as `"C(side)"`.
        cumulative: Use rank-dependent decision weights, cumulated from the largest gain and the
            largest loss (1992). If False, weight each outcome's probability separately (1979).
        weighting: The probability weighting function: "tversky-kahneman", "prelec", or "linear"
            for none.
        alpha: The exponent of the value function for gains.
        beta: The exponent for losses. "alpha" constrains it to equal `alpha`.
        loss_aversion: λ, the magnitude of the value of losing one `unit`, relative to gaining it.
        gamma: The curvature of the weighting function for gains. Below 1, extreme outcomes of
            small probability are overweighted.
        delta: The curvature for losses. "gamma" constrains it to equal `gamma`.
        elevation: Prelec's second parameter, in exp(−elevation · (−log p)ᵞ).
        sensitivity: The inverse temperature: the change in log odds for a gain of one `unit`.
        unit: The amount whose value is 1. By default, the geometric mean magnitude of the
            training gains and losses.
        use_reference: If False, value outcomes as stated, ignoring the task's reference point.
        features: How the attributes in `formula` map to utility.
        tastes: `RandomTastes` or `LatentClasses` for heterogeneity between persons.
        c: 0 removes the priors, for maximum likelihood. A positive value is a ridge penalty on
            the standardized coefficients of `formula`.
        nest_outside: Must be False: the outside option is a sure 0 plus a constant.
        constraints: Signs and orders that hold for everyone, by attribute: "increasing",
            "decreasing", "positive", "negative", or a list of levels from worst to best.
        scale: Must be None: `sensitivity` is the scale.
        custom_terms: Functions of your own that add to the utility, each a `CustomTerm`.
        priors: Priors that replace the defaults, by parameter name.

    Raises:
        ModelError: If a parameter is not positive, `weighting` is unknown or has no such
            parameter, or `nest_outside` is True.

    Example:
        >>> import bayes_gpua as bg
        >>> table = {"task": [1, 1], "option": ["sure", "bet"], "x": [40, 100], "p": [1, 0.5]}
        >>> data = bg.LotteryData.from_long(
        ...     table, task="task", option="option", outcome="x", probability="p", otherwise=0
        ... )
        >>> model = bg.ProspectTheory(alpha=0.88, gamma=0.61)
        >>> model.evaluate(data)["certainty_equivalent"].round(1).tolist()
        [40.0, 37.4]
    """

    formula: str = ""
    _: KW_ONLY
    cumulative: bool = True
    weighting: str = WEIGHTINGS[0]
    alpha: float | None = None
    beta: float | str | None = "alpha"
    loss_aversion: float | None = None
    gamma: float | None = None
    delta: float | str | None = None
    elevation: float | None = 1.0
    sensitivity: float | None = None
    unit: float | None = None
    use_reference: bool = True

    is_linear: ClassVar[bool] = False
    # Near-random choosers leave their curvature unidentified, which makes the posterior funnel.
    tastes_target_accept: ClassVar[float] = 0.95

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.weighting not in WEIGHTINGS:
            suggestion = format_suggestion(self.weighting, WEIGHTINGS)
            raise ModelError(f"There is no weighting {self.weighting!r}. {suggestion}")
        for name in (*_PRIORS, "unit"):
            if vars(self)[name] != _ALLOWED_TIES.get(name):
                require_positive(name, vars(self)[name])
        if self.elevation != 1 and self.weighting != "prelec":
            raise ModelError('Only weighting="prelec" has an elevation. Pass that too.')
        if self.weighting == "linear" and {self.gamma, self.delta} - {None, 1, "gamma"}:
            raise ModelError('weighting="linear" has no gamma or delta. Omit them.')
        if self.nest_outside:
            raise ModelError("Omit nest_outside: a lottery's outside option is a sure 0.")
        if self.scale is not None or (self.tastes is not None and self.tastes.scale):
            raise ModelError("Omit scale: sensitivity is the scale, and tastes lets it vary.")

    def resolve_defaults(self, data: Any) -> Self:
        unit = self.unit or lottery_encoder.compute_default_unit(data, self.use_reference)
        return replace(self, unit=unit)

    def fit_extra_encoder(self, data: LotteryData) -> lottery_encoder.LotteryEncoder:
        """Free only the parameters on which some training lottery depends."""
        amounts = lottery_encoder.compute_relative_outcomes(data, self.use_reference)
        observed = lottery_encoder.find_outcome_kinds(amounts, data.probabilities)
        required = {
            kind: [x for x in map(self._resolve_setting, names) if isinstance(x, str)]
            for kind, names in _PARAMETERS_BY_OUTCOME_KIND.items()
        }
        free = {self._resolve_setting("sensitivity"), *(x for k in observed for x in required[k])}
        if not {"gains", "losses"} <= observed:
            free.discard("loss_aversion")  # With one sign, it is confounded with sensitivity.
        missing = {kind: tuple(x for x in required[kind] if x not in free) for kind in required}
        return lottery_encoder.LotteryEncoder(
            float(self.unit or lottery_encoder.compute_default_unit(data, self.use_reference)),
            self.cumulative,
            self.weighting == "prelec",
            self.use_reference,
            tuple(name for name in _PRIORS if name in free),
            {kind: names for kind, names in missing.items() if names and kind not in observed},
        )

    def build_terms(self, design: ChoiceDesign) -> list[Term]:
        ones, terms = np.ones(design.layout.row_count), []
        for name in design.encoder_state.extra_encoder.free_parameters:
            median, sd = _PRIORS[name][0], FLAT_PRIOR_SD if self.c == 0 else _PRIORS[name][1]
            term = Term.from_column(name, ones, prior_median=median, prior_sd=sd, is_additive=False)
            if name == "sensitivity":  # Start where utilities differ by about 1, in any `unit`.
                values = self.compute_prospect_values({}, design.extra_columns)
                spread = design.compute_within_task_sd(values, include_outside=True)
                term = replace(term, initial_values=-np.log(np.where(spread > 0, spread, 1)))
            terms.append(term)
        return terms + self.features.build_terms(design)

    def compute_utility(
        self, terms: UtilityTerms, values: ParameterValues, design: ChoiceDesign
    ) -> Tensor:
        names = design.encoder_state.extra_encoder.free_parameters
        draw = {name: terms.evaluate_term(name, values) for name in names}
        sensitivity = self.resolve_parameters(draw)["sensitivity"]
        utility = sensitivity * self.compute_prospect_values(draw, design.extra_columns)
        return utility + terms.sum_terms(values)

    def check_identification(self, design: ChoiceDesign) -> list[Note]:
        signs, layout = prospect.get_outcome_signs(design.extra_columns), design.layout
        has_gain, has_loss = (layout.sum_by_task((signs == x).any(axis=0)) > 0 for x in (1, -1))
        is_free = "loss_aversion" in design.encoder_state.extra_encoder.free_parameters
        if not is_free or (has_gain & has_loss).any():
            return []
        text = Message(
            "No task has both a gain and a loss, so loss_aversion only measures how much more "
            "consistent choices are among losses. Add mixed lotteries.",
            t"Or fix {Argument('loss_aversion', 1)}.",
        )
        return [Note("no_mixed_lotteries", text)]

    def resolve_parameters(self, draw: Draw) -> dict[str, Any]:
        """Return every parameter: from `draw`, fixed or tied. One that is unidentified is 1."""
        settings = {name: self._resolve_setting(name) for name in _PRIORS}
        return {name: draw.get(x, 1.0) if isinstance(x, str) else x for name, x in settings.items()}

    def compute_prospect_values(self, draw: Draw, table: Floats) -> Tensor:
        """Return Σ decision weight · value, of shape (batch, row), for a branch `table`."""
        parameters = self.resolve_parameters(draw)
        arguments = [parameters[name] for name in prospect.PROSPECT_PARAMETER_NAMES]
        return prospect.compute_prospect_value(arguments, table, prelec=self.weighting == "prelec")

    def compute_certainty_equivalents(self, draw: Draw, table: Floats) -> Floats:
        """Return the sure gain or loss, in multiples of `unit`, equivalent to each lottery."""
        parameters = self.resolve_parameters(draw)
        values = self.compute_prospect_values(draw, table)[0]
        loss = (np.maximum(-values, 0) / parameters["loss_aversion"]) ** (1 / parameters["beta"])
        return np.maximum(values, 0) ** (1 / parameters["alpha"]) - loss

    def evaluate(self, data: LotteryData) -> pd.DataFrame:
        """Evaluate lotteries under the model's fixed parameters, without a fit.

        Args:
            data: The lotteries. Their unit is 1 unless the model has a `unit`.

        Returns:
            One row per lottery, with its labels, `value` and `certainty_equivalent`.

        Raises:
            ChoiceDataError: If `data` is not `LotteryData`.
            ModelError: If a lottery depends on a parameter that is not fixed.
        """
        encoder = replace(self, unit=self.unit or 1, sensitivity=1).fit_extra_encoder(data)
        if encoder.free_parameters:
            raise ModelError(
                f"The model has no value for {', '.join(encoder.free_parameters)}. Give it one, or "
                "fit it and call certainty_equivalents(fit)."
            )
        table = encoder.compute_columns(data)
        result = data.labels().assign(value=self.compute_prospect_values({}, table)[0])
        equivalents = encoder.unit * self.compute_certainty_equivalents({}, table)
        result["certainty_equivalent"] = equivalents + self.use_reference * data.references
        return align_with_table(result, data, is_kept=~data.is_outside)

    def _resolve_setting(self, name: str) -> float | str:
        """Return a parameter's fixed value, or the name under which it is estimated."""
        is_disabled = self.weighting == "linear" and name in ("gamma", "delta")
        setting = 1.0 if is_disabled else vars(self)[name]
        if isinstance(setting, str):
            return self._resolve_setting(setting)
        return name if setting is None else float(setting)


def ExpectedUtility(formula: str = "", **settings: Any) -> ProspectTheory:
    """Expected utility with a power utility function: the baseline for `ProspectTheory`.

    Args:
        formula: Attributes other than the lottery, such as `"C(side)"`.
        **settings: Any other argument of `ProspectTheory`, such as `alpha` or `tastes`.

    Returns:
        `ProspectTheory` with linear weighting, `loss_aversion=1` and no reference point, except
        where `settings` overrides these.

    Raises:
        ModelError: If `ProspectTheory` rejects a setting.
    """
    defaults: dict[str, Any] = {"weighting": "linear", "loss_aversion": 1.0, "use_reference": False}
    return ProspectTheory(formula, **(defaults | settings))
