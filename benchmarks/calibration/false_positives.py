"""The default models' false-positive rates without a context effect, and their power with one."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from itertools import product
from typing import Any

import numpy as np
import pandas as pd
from scipy.stats import binom

import bayes_gpua as bg
from benchmarks.calibration.cache import Runner
from tests.evaluation import panels
from tests.models import null_data

DATA_SET_COUNT = 100
POWER_DATA_SET_COUNT = 30
_MULTI_SCALE_DATA_SET_COUNT = 30
METHODS: dict[str, dict[str, Any]] = {
    "map": {"method": "map", "draws": 1000},
    "nuts": {"chains": 1, "draws": 1000},
    "multi-scale": {"method": "map", "draws": 1000},
}
PANELS = list(product(panels.DESIGNS, panels.TASTES))


@dataclass(frozen=True)
class NullProcess:
    """Choices without context, the formula that is fitted, and the context effect to estimate."""

    simulate: Callable[[np.random.Generator], bg.ChoiceData]
    formula: str = "x1 + x2"
    query: dict[str, Any] = field(default_factory=null_data.CONTEXT_QUERY.copy)
    data_set_count: int = DATA_SET_COUNT


def _build_query(**columns: Any) -> dict[str, Any]:
    return null_data.CONTEXT_QUERY | {
        "options": null_data.CONTEXT_QUERY["options"].assign(**columns)
    }


def _simulate_panel(rng: np.random.Generator) -> bg.ChoiceData:
    return panels.simulate_panel(rng, *PANELS[rng.integers(len(PANELS))])


_DECOY_QUERY = _build_query(x1=[2, 4, 3.5], x2=[4, 2, 1.5])
PROCESSES = {
    "Linear logit": NullProcess(null_data.simulate_linear),
    "Nonlinear utility": NullProcess(null_data.simulate_concave),
    # The rate is near the threshold, so it needs more data sets.
    "Nonlinear utility, three choice sets": NullProcess(
        null_data.simulate_concave_fixed_sets, data_set_count=500
    ),
    "A popular option": NullProcess(null_data.simulate_popular_option),
    "Heterogeneous tastes, panel": NullProcess(
        _simulate_panel, panels.FORMULA, null_data.CONTEXT_QUERY | {"options": panels.PRODUCTS[1:4]}
    ),
    "Heterogeneous tastes, one choice per person": NullProcess(null_data.simulate_two_segments),
    "The same, with random options": NullProcess(null_data.simulate_trade_off_tastes),
    "One person in 600 chooses twice": NullProcess(null_data.simulate_one_repeat),
    "Tastes that vary by task": NullProcess(null_data.simulate_task_tastes),
    "Tailored sets": NullProcess(null_data.simulate_tailored_sets),
    "Middle position, all tasks sorted": NullProcess(null_data.simulate_middle_position),
    "Middle position, half sorted": NullProcess(
        partial(null_data.simulate_middle_position, sorted_share=0.5)
    ),
    "Error scales differ": NullProcess(null_data.simulate_error_scales, query=_DECOY_QUERY),
    "Attributes are ignored": NullProcess(
        null_data.simulate_ignored_attributes, query=_DECOY_QUERY
    ),
    "Panel, brand loyalty": NullProcess(
        null_data.simulate_brand_loyalty, "x1 + x2 + C(brand)", _build_query(brand=list("abc"))
    ),
    "Panel, option loyalty": NullProcess(null_data.simulate_option_loyalty),
    "A factor's reference level": NullProcess(
        null_data.simulate_brand_effect, "x1 + x2 + C(brand)", _build_query(brand=list("abb"))
    ),
    "Units that differ by product": NullProcess(
        null_data.simulate_two_groups, query=_build_query(kind="pen")
    ),
    'A "none" option': NullProcess(null_data.simulate_outside_option),
    # D has become a decoy just beside C.
    "An unseen distance": NullProcess(
        null_data.simulate_concave_fixed_sets, query=_build_query(x1=[2, 3, 2.8], x2=[4, 3, 2.8])
    ),
    "Linear logit, a near decoy": NullProcess(null_data.simulate_linear, query=_DECOY_QUERY),
}
_VERDICT_PROCESSES = (
    "Tastes that vary by task",
    "Tailored sets",
    "Error scales differ",
    "Attributes are ignored",
)


def compute_max_false_positives(data_set_count: int) -> int:
    """Return the 99th percentile of the false-positive count at a true rate of 5%."""
    return int(binom.ppf(0.99, data_set_count, 0.05))


def estimate_intervals(
    name: str, method: str, seed: int, has_effect: bool = False
) -> dict[str, float]:
    """With `has_effect`, add a compromise effect, and estimate it on three options in a line."""
    process, rng = PROCESSES[name], np.random.default_rng(seed)
    data, query = process.simulate(rng), process.query
    if has_effect:
        attributes = process.formula.split(" + ")[:2]
        data, options = null_data.add_compromise_effect(rng, data, attributes), query["options"]
        line = null_data.CONTEXT_QUERY["options"].filter(attributes)
        query = query | {"options": options.assign(**line)}
    model = bg.MultiScaleGPUA if method == "multi-scale" else bg.GPUA
    fit = model(process.formula).fit(data, seed=seed, progress=False, **METHODS[method])
    effect = bg.context_effect(fit, **query)
    return _get_bounds(effect, bg.context_strength(fit) if model is bg.GPUA else effect)


def estimate_price_rise_interval(method: str, seed: int) -> dict[str, float]:
    """The change in B's share when its x2, which everybody likes, falls as a price would rise."""
    data = null_data.simulate_concave(np.random.default_rng(seed))
    fit = bg.GPUA("x1 + x2").fit(data, seed=seed, progress=False, **METHODS[method])
    shares = bg.what_if(fit, null_data.CONTEXT_QUERY["options"], change={"B": {"x2": 3.2}}).table
    return {"lower": shares.loc["B", "change_lower"], "upper": shares.loc["B", "change_upper"]}


def run_verdict_trial(b: float, seed: int) -> dict[str, Any]:
    design, tastes = PANELS[seed % len(PANELS)]
    data = panels.simulate_panel(seed, design, tastes, b)
    result = _analyze(data, panels.FORMULA, seed)
    return {"verdict": result.verdict, **_get_bounds(result.effect, result.strength)}


def run_null_verdict_trial(name: str, seed: int) -> dict[str, Any]:
    data = PROCESSES[name].simulate(np.random.default_rng(seed))
    return {"verdict": _analyze(data, PROCESSES[name].formula, seed).verdict}


def run_decoy_trial(seed: int) -> dict[str, float]:
    """Search for a decoy on mixed-logit choices, where every decoy lowers the target's share."""
    data = panels.simulate_panel(seed)
    fit = bg.GPUA(panels.FORMULA).fit(data, seed=seed, progress=False, **METHODS["map"])
    decoy = bg.best_decoy(fit, panels.PRODUCTS[1:3], target="C")
    options = np.vstack([panels.PRODUCTS[1:3], list(decoy.attributes.values())])
    odds = np.exp(panels.draw_coefficients(np.random.default_rng(0), "normal", 20_000) @ options.T)
    truth = np.mean(odds[:, 1] / odds.sum(axis=1) - odds[:, 1] / odds[:, :2].sum(axis=1))
    return {"truth": truth} | {x: getattr(decoy.effect, x) for x in ("estimate", "lower", "upper")}


def count_intervals_excluding_zero(table: pd.DataFrame, measure: str) -> int:
    return int(((table[f"{measure}_lower"] > 0) | (table[f"{measure}_upper"] < 0)).sum())


def build_interval_table(runner: Runner) -> pd.DataFrame:
    rows = []
    for name, method in product(PROCESSES, METHODS):
        if runner.is_selected(study := f"false positives: {name}, {method}"):
            count = (
                _MULTI_SCALE_DATA_SET_COUNT
                if method == "multi-scale"
                else PROCESSES[name].data_set_count
            )
            results = runner.run_study(study, partial(estimate_intervals, name, method), count)
            measures = ["effect"] if method == "multi-scale" else ["effect", "strength"]
            counts = {x: count_intervals_excluding_zero(results, x) for x in measures}
            rows.append(_build_row(name, method, len(results), counts))
    for method in ("map", "nuts"):
        if runner.is_selected(study := f"false positives: A price rise, {method}"):
            results = runner.run_study(
                study, partial(estimate_price_rise_interval, method), DATA_SET_COUNT
            )
            counts = {"effect": int((results["lower"] > 0).sum())}
            rows.append(_build_row("A price rise", method, len(results), counts))
    return pd.DataFrame(rows)


def build_power_table(runner: Runner) -> pd.DataFrame:
    rows = []
    for name in PROCESSES:
        if runner.is_selected(study := f"true positives: {name}"):
            trial = partial(estimate_intervals, name, "map", has_effect=True)
            is_found = runner.run_study(study, trial, POWER_DATA_SET_COUNT)["effect_lower"] > 0
            rows.append({"process": name, "data sets": len(is_found), "found": is_found.sum()})
    return pd.DataFrame(rows)


def build_verdict_table(runner: Runner) -> pd.DataFrame:
    studies = {
        "tastes differ": (partial(run_verdict_trial, 0), 60),
        "tastes and context": (partial(run_verdict_trial, 10), 12),
    } | {name: (partial(run_null_verdict_trial, name), 20) for name in _VERDICT_PROCESSES}
    rows = []
    for name, (trial, panel_count) in studies.items():
        if runner.is_selected(study := f"verdict: {name}"):
            results = runner.run_study(study, trial, panel_count)["verdict"]
            counts = {x: (results == x).sum() for x in ("context", "no sign", "cannot tell")}
            rows.append({"process": name, "panels": len(results), **counts})
    return pd.DataFrame(rows)


def build_decoy_table(runner: Runner) -> pd.DataFrame:
    if not runner.is_selected(study := "best decoy"):
        return pd.DataFrame()
    results = runner.run_study(study, run_decoy_trial, DATA_SET_COUNT)
    counts = {
        "estimate above 0": (results["estimate"] > 0).sum(),
        "effect": (results["lower"] > 0).sum(),
        "truth below": (results["truth"] < results["lower"]).sum(),
        "truth above": (results["truth"] > results["upper"]).sum(),
    }
    return pd.DataFrame([_build_row("Every decoy hurts", "map", len(results), counts)])


def _analyze(data: bg.ChoiceData, formula: str, seed: int) -> bg.Analysis:
    return bg.analyze(data, formula, method="map", seed=seed, progress=False, recommend=False)


def _build_row(
    name: str, method: str, data_set_count: int, counts: dict[str, int]
) -> dict[str, Any]:
    has_nominal_rate = counts["effect"] <= compute_max_false_positives(data_set_count)
    labels = {"process": name, "method": method, "data sets": data_set_count}
    return labels | counts | {"as expected": has_nominal_rate}


def _get_bounds(effect: Any, strength: Any) -> dict[str, float]:
    named = {"effect": effect, "strength": strength}
    return {
        f"{name}_{bound}": getattr(estimate, bound)
        for name, estimate in named.items()
        for bound in ("lower", "upper")
    }
