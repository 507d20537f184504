"""The table of parameters."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from bayes_gpua.inference.diagnostics import Note, find_unidentified_rows
from bayes_gpua.inference.draws import Draws
from bayes_gpua.results.estimate import compute_interval


def summarize_draws(draws: Draws, level: float, notes: Sequence[Note]) -> pd.DataFrame:
    """Tabulate estimates and intervals, with NaN for the parameters that `notes` name."""
    rows = draws.summary_rows
    samples = draws.stack_rows(draws.robust or draws.posterior).reshape(-1, len(rows))
    lower, upper = compute_interval(samples, level)
    estimate = draws.stack_rows(draws.optimum or draws.posterior).mean(axis=(0, 1))
    sd = (samples - samples[0]).std(axis=0, ddof=1)  # Exactly 0 for a fixed parameter.
    table = pd.DataFrame({"estimate": estimate, "sd": sd, "lower": lower, "upper": upper}, rows)
    table.loc[find_unidentified_rows(rows, notes)] = np.nan
    return table


def summarize_importance_weights(draws: Draws, draw_count: int) -> pd.DataFrame:
    """Repeat the weights' diagnostics on every row, since all parameters share them."""
    ess, pareto_k = min(draws.importance["ess"], float(draw_count)), draws.importance["pareto_k"]
    return pd.DataFrame({"ess": ess, "r_hat": np.nan, "pareto_k": pareto_k}, draws.summary_rows)
