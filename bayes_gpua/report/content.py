"""The report's sentences and tables. They contain only the formula's columns, and no ids."""

from collections.abc import Callable

import numpy as np
import pandas as pd

from bayes_gpua.analysis.model_sequence import BUILT_IN_MODEL_NAMES
from bayes_gpua.analysis.result import CONTEXT, Analysis
from bayes_gpua.data.choice.choice_data import ChoiceData
from bayes_gpua.errors import format_truncated_list
from bayes_gpua.io.tables import format_range, parse_numbers
from bayes_gpua.postestimation.context.context_effect import ContextEffect, format_question
from bayes_gpua.postestimation.simulator.training_summary import TrainingSummary
from bayes_gpua.results.estimate import Estimate
from bayes_gpua.results.fit import Fit

MAX_OPTIONS = 20
_MISSING = "–"
_COLLINEAR_CONSTANTS_NOTE = (
    "The alternative-specific constants are collinear with the attributes. Predictions are "
    "unaffected, but the coefficients cannot be interpreted individually."
)


def describe_effect(analysis: Analysis) -> list[str]:
    """Return three sentences, or none if the data cannot identify a context effect."""
    if (effect := analysis.effect) is None:
        return []
    before, after = effect.before.estimate, effect.after.estimate
    shares = f"{describe_question(analysis, effect)}: {before:.1%} before, {after:.1%} after."
    change = f"{format_points(effect.estimate)} percentage points ({format_interval(effect)})"
    if analysis.fit.model.tastes is None:  # type: ignore[attr-defined]
        size = f"That is a change of {change}."
    else:
        size = f"Taste heterogeneity contributes to that. Within a person, the change is {change}."
    if analysis.verdict != CONTEXT:
        return [shares, size, "That estimate is from GP_UA alone, and is not established."]
    direction, probability = describe_direction(effect), format_sign_probability(effect)
    return [shares, size, f"The probability that it is {direction} is {probability}."]


def describe_question(analysis: Analysis, effect: ContextEffect) -> str:
    """Name the three options by the attributes in which they differ, if those are fixed."""
    if (table := build_choice_set_table(analysis)) is None:
        return effect.question
    table = table.set_index(table.columns[0])
    if not set(effect.labels) <= set(table.index):
        return effect.question
    table = table.loc[list(effect.labels)]
    names = []
    for label, row in table.loc[:, table.nunique() > 1].iterrows():
        levels = format_truncated_list((f"{name} {x}" for name, x in row.items()), 8)
        name = f"option {label}" if str(label).isdigit() else str(label)
        names.append(f"{name} ({levels})" if levels else name)
    return effect.question.replace(format_question(*effect.labels), format_question(*names), 1)


def format_interval(effect: Estimate) -> str:
    bounds = f"{format_points(effect.lower)} to {format_points(effect.upper)}"
    return f"{100 * effect.level:g}% interval {bounds}"


def format_points(share: float) -> str:
    return f"{100 * share:+z.1f}".replace("-", "−")


def describe_direction(effect: Estimate) -> str:
    return "an increase" if effect.probability_positive >= 0.5 else "a decrease"


def format_sign_probability(effect: Estimate) -> str:
    probability = max(effect.probability_positive, 1 - effect.probability_positive)
    return "over 99%" if probability > 0.99 else f"{probability:.0%}"


def summarize_data(data: ChoiceData) -> dict[str, str]:
    roles = data.roles
    summary = {
        "Choices": f"{data.n_choices:,}",
        "Tasks": f"{data.n_tasks:,}",
        "Persons": "not identified" if data.persons is None else f"{len(data.persons):,}",
        "Options per task": format_range(data.sizes),
        "Distinct options": f"{len(data.options):,}",
        '"None" option': roles.outside is not None and str(roles.outside),
        "Groups": data.groups is not None and f"{len(data.groups):,}",
        "Survey weights": roles.weight,
    }
    return {name: value for name, value in summary.items() if value}


def build_attribute_table(fit: Fit) -> pd.DataFrame:
    training, rows = TrainingSummary.from_fit(fit), []
    offered = training.data.frame[~training.data.is_outside]
    for name in fit.state.variables:
        if name in training.factors:
            levels = offered[name].drop_duplicates()
            values = f"{len(levels):,} levels: {format_truncated_list(levels, 8)}"
        else:
            numbers = parse_numbers(offered[name])
            values = f"{format_number(numbers.min(), 6)} to {format_number(numbers.max(), 6)}"
        rows.append((name, "the chooser" if name in training.traits else "an option", values))
    return pd.DataFrame(rows, columns=["Column", "Describes", "Values"])


def build_option_table(data: ChoiceData) -> pd.DataFrame:
    """Tabulate the `MAX_OPTIONS` most frequently offered options."""
    assert data.counts is not None
    chooser_counts = data.choosers[data.task_of_row] * ~data.is_phantom
    weight = data.weights[data.task_of_row]
    offered, chosen, denominator, numerator = (
        np.bincount(data.option_of_row, x)
        for x in (chooser_counts, data.counts, chooser_counts * weight, data.counts * weight)
    )
    indices = np.sort(np.argsort(-offered, kind="stable")[:MAX_OPTIONS])
    share_label = "Share when offered" + (", weighted" if data.roles.weight else "")
    rows = []
    for i in indices:
        share = f"{numerator[i] / denominator[i]:.1%}" if denominator[i] else _MISSING
        rows.append((data.options[i], f"{offered[i]:,.0f}", f"{chosen[i]:,.0f}", share))
    return pd.DataFrame(rows, columns=["Option", "Offered", "Chosen", share_label])


def build_choice_set_table(analysis: Analysis) -> pd.DataFrame | None:
    """Tabulate the effect's choice set without person-level columns, which could identify one."""
    if analysis.line_up is None:
        return None
    traits = TrainingSummary.from_fit(analysis.fit).traits
    table = analysis.line_up.drop(columns=traits, errors="ignore")
    return table.map(format_cell)


def build_comparison_table(table: pd.DataFrame) -> pd.DataFrame:
    numbers = {
        "Score (elpd)": table["elpd"],
        "Difference from best": table["elpd_diff"].abs(),
        "Its standard error": table["dse"],
        "Effective parameters": table["p"],
    }
    texts = pd.DataFrame(numbers).map(lambda x: f"{x:z,.1f}".replace("-", "−"))
    return pd.DataFrame({"Model": table.index, "Standing": table["standing"], **texts})


def summarize_checks(analysis: Analysis) -> dict[str, dict[str, tuple[bool, str]]]:
    """Return whether each check passed, and its p-value, keyed by check and then by model."""
    summary: dict[str, dict[str, tuple[bool, str]]] = {}
    for model, check in analysis.checks.items():
        for row in check.summary.itertuples():
            p_value = "p < 0.01" if row.p_value < 0.01 else f"p = {row.p_value:.2f}"
            summary.setdefault(row.Index, {})[model] = (bool(row.passed), p_value)
    return summary


def build_coefficient_table(fit: Fit, level: float) -> pd.DataFrame:
    names = {"estimate": "Estimate", "lower": "Lower", "upper": "Upper", "sd": "Standard deviation"}
    table = fit.summary(level)[list(names)].map(format_number).rename(columns=names)
    return table.reset_index(names="Parameter")


def build_diagnostics_table(analysis: Analysis) -> pd.DataFrame:
    rows = []
    for name, fit in analysis.fits.items():
        row = {"Model": name, "Draws": f"{fit.n_draws:,}"}
        if not fit.is_approximate:
            summary = fit.summary()
            row["Divergences"] = f"{int(fit.found.sample_stats['diverging'].sum()):,}"
            row["Minimum ESS"] = f"{summary['ess'].min():,.0f}"
            row["Maximum R-hat"] = f"{summary['r_hat'].max():.3f}"
        elif fit.found.importance:
            pareto_k, ess = fit.summary()[["pareto_k", "ess"]].iloc[0]
            row |= {"ESS": f"{ess:,.0f}", "Pareto k": f"{pareto_k:.2f}"}
        rows.append(row)
    return pd.DataFrame(rows)


def collect_warnings(analysis: Analysis, format_message: Callable[[str], str]) -> list[str]:
    """List each distinct note on the fits and their LOO scores, with the models that have it."""
    models_by_text: dict[str, list[str]] = {}
    loo_notes = [format_message(note) for note in analysis.comparison.attrs["notes"]]
    for name, fit in analysis.fits.items():
        # The usual remedy, to drop a term, does not apply to constants that `analyze` added.
        has_constants = fit.model.formula != analysis.formula and name in BUILT_IN_MODEL_NAMES  # type: ignore[attr-defined]
        replacements = {"collinear": _COLLINEAR_CONSTANTS_NOTE} if has_constants else {}
        texts = [format_message(replacements.get(note.kind, note.text)) for note in fit.notes]
        texts += [x.removeprefix(f"{name}: ") for x in loo_notes if x.startswith(f"{name}: ")]
        for text in texts:
            models_by_text.setdefault(text, []).append(name)
    return [
        f"{'Every model' if len(names) == len(analysis.fits) else ', '.join(names)}: {text}"
        for text, names in models_by_text.items()
    ]


def format_cell(value: object) -> object:
    return format_number(value, 6) if isinstance(value, float) else value


def format_number(value: float, digits: int = 3) -> str:
    if np.isnan(value):
        return _MISSING
    is_large = 10**digits <= abs(value) < 1e15
    return (f"{value:,.0f}" if is_large else f"{value:z,.{digits}g}").replace("-", "−")
