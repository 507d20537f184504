"""Simulation-based calibration.

Draw parameters from the prior, simulate responses, and fit them. If inference is correct, the rank
of any quantity's true value among its posterior draws is uniform.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Any

import numpy as np
import pandas as pd
from scipy.stats import binom

import bayes_gpua as bg
from bayes_gpua.arrays import Floats
from bayes_gpua.inference.posterior import SamplerSettings
from bayes_gpua.models.base import fit_posterior
from bayes_gpua.models.design.controls import CONTROL_DESCRIPTIONS
from benchmarks.calibration import designs
from benchmarks.calibration.cache import Runner
from benchmarks.calibration.ranks import DRAW_COUNT, compute_coverage, compute_p_value, compute_rank
from tests.evaluation import panels

DATA_SET_COUNT = 200
ALPHA = 0.01  # The probability that a correct model fails, over all its quantities together.
_THINNING = 5
_RANK_PREFIX = "rank of "
_UNSIMULATED = {*CONTROL_DESCRIPTIONS, "discrepancy"}
# The responses orient these terms' columns, so a coefficient changes its meaning in the fit.
_REORIENTED = {"relation", "assimilation"}
_QUERY = {"options": panels.PRODUCTS[1:4], "target": "C", "competitor": "B", "added": "D"}


@dataclass(frozen=True)
class Study:
    """A model and its design.

    Attributes:
        corrupt_data: Alters the responses, as a negative control.
        is_conservative: Whether the fit adds terms that the simulation lacks. Its ranks are then
            not uniform, and the test is that its intervals cover.
    """

    model: Any
    design: Callable[[], Any]
    derived: Callable[[bg.Fit], dict[str, Floats]] = lambda fit: {}
    corrupt_data: Callable[[Any], Any] | None = None
    data_set_count: int = DATA_SET_COUNT
    is_conservative: bool = False


def _derive_context_quantities(fit: bg.Fit) -> dict[str, Floats]:
    return {
        "context effect": bg.context_effect(fit, **_QUERY).draws,
        "context strength": bg.context_strength(fit).draws,
    }


def _derive_total_shift(fit: bg.Fit) -> dict[str, Floats]:
    return {"total shift": bg.context_effect(fit, **_QUERY).total.draws}


def _double_counts(data: Any) -> Any:
    return data.with_counts(2 * data.counts)


STUDIES = {
    "GP_UA, default": Study(
        bg.GPUA(panels.FORMULA),
        designs.build_choice_sets,
        _derive_context_quantities,
        is_conservative=True,
    ),
    "GP_UA": Study(
        bg.GPUA(panels.FORMULA, transfer=False, controls=False),
        designs.build_choice_sets,
        _derive_context_quantities,
    ),
    "Mixed logit": Study(bg.MixedLogit(panels.FORMULA), designs.build_panel, _derive_total_shift),
    "Plackett-Luce": Study(bg.PlackettLuce(), designs.build_rankings),
    # Seeds 0 to 199 alone are near the threshold for the log-likelihood (docs/calibration.md).
    "Thurstone": Study(bg.Thurstone(), partial(designs.build_rankings, 2), data_set_count=400),
    "Mallows": Study(bg.Mallows(), designs.build_rankings),
    "Prospect theory": Study(bg.ProspectTheory(), designs.build_lotteries),
}
STUDIES |= {
    f"{name}, log-likelihood doubled": replace(
        STUDIES[name], corrupt_data=_double_counts, data_set_count=data_set_count
    )
    for name, data_set_count in (("GP_UA", 50), ("Mallows", 200))
}


@cache
def _build_prior(name: str) -> tuple[Any, Any]:
    """Default priors are scaled by the design, so the same design must serve every data set."""
    design = STUDIES[name].design()
    model = STUDIES[name].model.resolve_simulation_defaults(design)
    specification = model.build_posterior(design)
    return specification, model.build_predictor(specification.state, design, new_people=True)


def run_trial(name: str, seed: int) -> dict[str, Any]:
    study, rng = STUDIES[name], np.random.default_rng(seed)
    specification, simulator = _build_prior(name)
    truth = specification.sample_prior(rng)[0]
    data = simulator.simulate(truth, rng)
    # One run is enough here, but one that diverges is replaced, as in any default fit.
    observed = study.corrupt_data(data) if study.corrupt_data else data
    settings, fit_rng = (
        SamplerSettings(chains=1, max_runs=1),
        np.random.default_rng(int(rng.integers(2**32))),
    )
    fit = fit_posterior(study.model.resolve_defaults(observed), observed, "nuts", settings, fit_rng)
    quantities = _compute_quantities(_prepend_true_values(replace(fit, data=data), truth), study)
    excluded = _UNSIMULATED | _REORIENTED
    quantities = {k: x for k, x in quantities.items() if k.partition("[")[0] not in excluded}
    return {
        "divergences": int(np.sum(fit.found.sample_stats.get("diverging", 0))),
        "is_slice_sampled": "slice" in (fit.found.sampler or ""),
        **{_RANK_PREFIX + label: compute_rank(x[0], x[1:], rng) for label, x in quantities.items()},
    }


def _prepend_true_values(fit: bg.Fit, truth: dict[str, Any]) -> bg.Fit:
    """Return a fit whose one chain is the true values followed by the thinned draws."""
    indices = np.arange(DRAW_COUNT) * _THINNING
    absent = {k: 0 * x[0, 0] for k, x in fit.found.posterior.items() if k in _UNSIMULATED}
    posterior = {
        name: np.concatenate([[value], fit.found.posterior[name][0, indices]])[None]
        for name, value in (truth | absent).items()
    }
    return replace(fit, found=replace(fit.found, posterior=posterior))


def _compute_quantities(fit: bg.Fit, study: Study) -> dict[str, Floats]:
    results, quantities = fit.found, {}
    for name, (draws,) in results.posterior.items():
        if draws.ndim == 1:
            quantities[name] = draws
        else:
            labels = results.coords[results.dims[name][0]]
            quantities |= {f"{name}[{x}]": draws[:, i] for i, x in enumerate(labels)}
    # A fit that ignored its data would pass on every parameter, but not on this.
    predictor = fit.predictor(new_people=True)
    log_likelihoods = np.array([predictor.compute_log_likelihood(draw) for draw in fit.draws()])
    return (
        quantities
        | {"log-likelihood": log_likelihoods @ predictor.get_observations().multiplicities}
        | study.derived(fit)
    )


def evaluate_ranks(results: pd.DataFrame) -> pd.DataFrame:
    """A row for each quantity. `passes` allows for their number, by Bonferroni's rule."""
    ranks = results.filter(like=_RANK_PREFIX).rename(columns=lambda x: x.removeprefix(_RANK_PREFIX))
    table = pd.DataFrame(
        {"p": ranks.apply(compute_p_value), "coverage": ranks.apply(compute_coverage)}
    )
    return table.assign(passes=table["p"] > ALPHA / len(table))


def build_table(runner: Runner) -> pd.DataFrame:
    rows = []
    for name, study in STUDIES.items():
        if not runner.is_selected(f"sbc: {name}"):
            continue
        results = runner.run_study(f"sbc: {name}", partial(run_trial, name), study.data_set_count)
        summary = evaluate_ranks(results)
        if study.is_conservative:
            min_count = binom.ppf(ALPHA / len(summary), len(results), 0.95)
            summary["passes"] = (summary["coverage"] * len(results)).round() >= min_count
        rows.append(
            {
                "model": name,
                "data sets": len(results),
                "diverged": (results["divergences"] > 0).sum(),
                "slice sampled": results["is_slice_sampled"].sum(),
                "quantities": len(summary),
                "failing": (~summary["passes"]).sum(),
                "min p": summary["p"].min(),
                "of": summary["p"].idxmin(),
                "min coverage": summary["coverage"].min(),
                "max coverage": summary["coverage"].max(),
                "effect p": summary["p"].get("context effect"),
                "effect coverage": summary["coverage"].get("context effect"),
                "as expected": summary["passes"].all() == (study.corrupt_data is None),
            }
        )
    return pd.DataFrame(rows)
