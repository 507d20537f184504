"""The multinomial logit and the mixed logit."""

from dataclasses import KW_ONLY, dataclass
from typing import Any

from bayes_gpua.data.choice.choice_data import ChoiceData
from bayes_gpua.errors import ModelError
from bayes_gpua.io.stored_types import register_stored_type
from bayes_gpua.messages import Argument
from bayes_gpua.models.choice_model import ChoiceModel
from bayes_gpua.models.design.choice_design import ChoiceDesign
from bayes_gpua.models.design.constraints import find_only_term
from bayes_gpua.models.features.linear import Linear
from bayes_gpua.models.heterogeneity.tastes import RandomTastes


@register_stored_type("Logit")
@dataclass(frozen=True, repr=False)
class Logit(ChoiceModel):
    """The multinomial (conditional) logit: an option's utility depends on its attributes alone.

    Args:
        formula: The attributes, as in `"cost + np.log(time) + C(mode)"`.
        wtp_space: The price column, to estimate in willingness-to-pay space. Utility is then
            `scale` · (w·x − price), so `w` and its random coefficients are in units of the price.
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

    Example:
        >>> import bayes_gpua as bg
        >>> fit = bg.Logit("cpu").fit(bg.datasets.pc(), method="map", seed=1)
        >>> list(fit.summary().index)
        ['w[cpu]']
    """

    _: KW_ONLY
    wtp_space: str | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if (price := self.wtp_space) is None:
            return
        if not isinstance(price, str):
            raise ModelError(f'wtp_space names the price column, as in "price", not {price!r}.')
        if not isinstance(self.features, Linear):
            raise ModelError(
                "wtp_space needs a utility that is linear in the price. Omit features."
            )
        names = [*self.constraints, *self.priors]
        if isinstance(self.tastes, RandomTastes):
            names += [*(self.tastes.coefficients or ()), *self.tastes.lognormal]
        if {price, f"w[{price}]"} & set(names):
            raise ModelError(
                f"wtp_space fixes w[{price}] at -1 for everyone, so omit it from constraints, "
                'priors and tastes. The price sensitivity is the parameter "scale".'
            )

    @property
    def numeraire(self) -> str | None:
        return self.wtp_space

    def build_training_design(self, data: ChoiceData) -> ChoiceDesign:
        design = super().build_training_design(data)
        if (price := self.wtp_space) is not None:
            state, argument = design.encoder_state, Argument("wtp_space", is_bare=True)
            term = find_only_term(price, state.attributes.formula, argument)
            if price not in state.column_names[state.is_main_effect]:
                raise ModelError(
                    t"{argument} must name a numeric term that varies within tasks, and {price!r} "
                    t"enters as {'a factor' if term in state.attributes.formula.levels else term}."
                )
            if data.groups is not None:
                raise ModelError(
                    t"{argument} needs one unit of price, and each group has its own.",
                    t"Fit each group separately, or omit {Argument('group')}.",
                )
        return design


def MixedLogit(formula: str, **settings: Any) -> Logit:
    """Build a logit with random coefficients: the mixed, or hierarchical Bayes, logit.

    Args:
        formula: The attributes, as in `"cost + np.log(time) + C(mode)"`.
        **settings: Any other argument of `Logit`.

    Returns:
        `Logit(formula, tastes=RandomTastes())`, unless `settings` has its own `tastes`.

    Raises:
        ModelError: An argument has the wrong type or is out of range.

    Example:
        >>> import bayes_gpua as bg
        >>> bg.MixedLogit("cpu")
        Logit('cpu', features=Linear(), tastes=RandomTastes())
    """
    return Logit(formula, **{"tastes": RandomTastes(), **settings})
