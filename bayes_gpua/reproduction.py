"""Reproduce the experiment of Takahashi and Morimura (2015), and test the paper's claims.

Each result is checkpointed, so that an interrupted run can resume.
"""

import time
import warnings
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, partial
from operator import itemgetter
from os import PathLike
from pathlib import Path
from typing import Any

import joblib
import numpy as np
import pandas as pd
from scipy.special import stdtrit

from bayes_gpua import datasets
from bayes_gpua.data.choice.choice_data import ChoiceData
from bayes_gpua.errors import (
    BayesGpuaError,
    FitWarning,
    require_known,
)
from bayes_gpua.evaluation.cross_validation.grid_search import GridSearch
from bayes_gpua.evaluation.cross_validation.scoring import cross_validate
from bayes_gpua.io.atomic_write import write_atomically
from bayes_gpua.models.choice.gpua import GPUA
from bayes_gpua.models.choice.logit import Logit
from bayes_gpua.models.features.fourier import Fourier
from bayes_gpua.models.heterogeneity.tastes import LatentClasses
from bayes_gpua.models.validation import require_count
from bayes_gpua.results.fit import Fit

MODEL_NAMES = ("LinLogit", "NpLogit", "LinMix", "NpMix", "GP_UA")
SPLIT_COUNT = 20
TEST_SHARE = 0.2

_PENALTIES = (0.01, 0.1, 1, 10, 100)
_ETA_VALUES = (0.001, 0.01, 0.1, 1)
_CLASS_COUNT = 16
# The paper has 23 columns of person covariates, but does not list them. These 23 each cover enough
# persons to occur in any training set. Purposes 5 to 8 are the return trips of 1 to 4.
_TRAITS = (
    *(f"I(purpose in [{code}, {code + 4}])" for code in range(1, 5)),
    *(f"I(age == {code})" for code in range(1, 6)),
    *("C(income)", "C(who)", "I(luggage == 1)", "I(luggage == 3)", "first", "male", "ga"),
)
_KEY = ["data", "model", "split"]
_COLUMNS = [*_KEY, "log_likelihood", "accuracy", "c", "eta", "gamma", "cpu_seconds"]


@dataclass(frozen=True)
class Experiment:
    """One data set, split by person if it identifies persons and otherwise by choice."""

    load_data: Callable[[], ChoiceData]
    attributes: str
    bandwidths: tuple[float, ...] = (0.1, 0.1**0.5, 1, 10**0.5, 10)
    traits: str | None = None

    def build_grid_search(self, model: str, seed: int) -> GridSearch:
        """Build one of `MODEL_NAMES`. `seed` fixes the frequencies and the initial classes."""
        grid: dict[Any, Any] = {"c": _PENALTIES}
        tastes = LatentClasses(_CLASS_COUNT, starts=1, seed=seed) if model.endswith("Mix") else None
        if model.startswith("Lin"):
            # Person covariates cancel in a linear logit.
            return GridSearch(Logit(self.attributes, tastes=tastes), grid)
        formula = " + ".join(filter(None, [self.attributes, self.traits]))
        settings: dict[str, Any] = {"features": Fourier(100, seed=seed), "tastes": tastes}
        if model.startswith("Np"):
            return GridSearch(Logit(formula, **settings), grid | {"gamma": self.bandwidths})
        grid |= {"eta": _ETA_VALUES, ("gamma", "xi"): self.bandwidths}
        return GridSearch(GPUA(formula, **settings), grid)


def _build_swissmetro_experiment(*, persons: bool) -> Experiment:
    return Experiment(
        cache(partial(datasets.swissmetro, persons=persons)),
        "cost + time + headway + seats + C(mode)",
        bandwidths=(1e-4, 1e-3, 0.01, 0.1, 1),
        traits=" + ".join(_TRAITS),
    )


EXPERIMENTS = {
    "pc": Experiment(cache(datasets.pc), "cpu + memory"),
    "speakers": Experiment(cache(datasets.speakers), "power + price"),
    "swissmetro": _build_swissmetro_experiment(persons=False),
    "swissmetro-people": _build_swissmetro_experiment(persons=True),
}


def reproduce(
    path: str | PathLike[str],
    *,
    data: Sequence[str] = tuple(EXPERIMENTS),
    models: Sequence[str] = MODEL_NAMES,
    splits: int = SPLIT_COUNT,
    n_jobs: int | None = None,
    progress: Callable[[int, int], object] = lambda completed, total: None,
) -> pd.DataFrame:
    """Rerun the model comparison of Takahashi and Morimura (2015).

    Args:
        path: The CSV file to which each result is written. Results already in it are reused.
        data: Any of "pc", "speakers", "swissmetro" and "swissmetro-people".
        models: Any of "LinLogit", "NpLogit", "LinMix", "NpMix" and "GP_UA".
        splits: The number of random 80/20 splits. The paper has 20.
        n_jobs: The number of splits to run in parallel, as in joblib.
        progress: A callback that receives the number of completed results and the total.

    Returns:
        A row for each `data`, `model` and `split`, with the held-out `log_likelihood` and
        `accuracy`, the selected `c`, `eta` and `gamma`, and `cpu_seconds`.

    Raises:
        ModelError: If `data` or `models` has an unknown name, or `splits` is invalid.
        BayesGpuaError: If `path` holds something else or cannot be written, or if a data set cannot
            be downloaded.
    """
    data = _parse_names("data set", data, EXPERIMENTS)
    models = _parse_names("model", models, MODEL_NAMES)
    require_count("splits", splits, maximum=1000)
    file, get_key = Path(path).expanduser(), itemgetter(*_KEY)
    results = {get_key(row): row for row in _read_results(file)}
    # Ordered by split, so that an interrupted run already compares every model.
    keys = [(name, model, split) for split in range(splits) for name in data for model in models]
    missing = [key for key in keys if key not in results]
    progress(len(keys) - len(missing), len(keys))
    if missing:
        _write_results(file, results.values())
        parallel = joblib.Parallel(n_jobs, return_as="generator_unordered", batch_size=1)
        for row in parallel(joblib.delayed(_score_split)(*key) for key in missing):
            results[get_key(row)] = row
            _write_results(file, results.values())
            progress(sum(key in results for key in keys), len(keys))
    return pd.DataFrame([results[key] for key in keys], columns=_COLUMNS)


def _parse_names(kind: str, names: Sequence[str], valid: Collection[str]) -> list[str]:
    names = [names] if isinstance(names, str) else list(dict.fromkeys(names))
    for name in names:
        require_known(name, valid, f"The experiment has no {kind} {name!r}.")
    return names


def _score_split(name: str, model: str, split: int) -> dict[str, Any]:
    data, start_time = EXPERIMENTS[name].load_data(), time.process_time()
    search = EXPERIMENTS[name].build_grid_search(model, seed=split)
    # The Kivetz attributes are collinear, which does not affect prediction.
    with warnings.catch_warnings(action="ignore", category=FitWarning):
        result = cross_validate(search, data, folds=1, test_share=TEST_SHARE, seed=split, draws=4)
    best: Any = result.models[0]
    eta = best.eta if "eta" in search.grid else None
    gamma = None if model.startswith("Lin") else best.features.gamma
    seconds = round(time.process_time() - start_time, 2)
    row = [name, model, split, result.log_likelihood, result.accuracy, best.c, eta, gamma, seconds]
    return dict(zip(_COLUMNS, row, strict=True))


def _read_results(file: Path) -> list[Any]:
    if not file.exists():
        return []
    try:
        table = pd.read_csv(file)
        if list(table.columns) == _COLUMNS and table[_COLUMNS[:5]].notna().all(axis=None):
            return table.astype(dict.fromkeys(_COLUMNS[3:], float)).to_dict("records")
    except OSError, ValueError:
        pass
    raise BayesGpuaError(
        f"{file} exists but does not hold this experiment's results, so it was not modified. "
        "Give another path."
    )


def _write_results(file: Path, rows: Collection[Any]) -> None:
    with suppress(OSError):  # The write reports it.
        file.parent.mkdir(parents=True, exist_ok=True)
    table = pd.DataFrame(list(rows), columns=_COLUMNS).sort_values(_KEY)
    write_atomically(file, table.to_csv(index=False).encode())


def summarize_results(results: pd.DataFrame) -> pd.DataFrame:
    """Return the scores' mean and standard deviation over splits, for each data set and model."""
    table = results.groupby(["data", "model"]).agg(
        splits=("split", "size"),
        log_likelihood=("log_likelihood", "mean"),
        log_likelihood_sd=("log_likelihood", "std"),
        accuracy=("accuracy", "mean"),
        accuracy_sd=("accuracy", "std"),
        cpu_seconds=("cpu_seconds", "mean"),
    )
    order = pd.MultiIndex.from_product([EXPERIMENTS, MODEL_NAMES], names=table.index.names)
    return table.reindex(order[order.isin(table.index)])


def evaluate_claims(results: pd.DataFrame) -> pd.DataFrame:
    """Compare GP_UA's lead over each baseline, on their common splits, with the paper's finding.

    `margin` is the half-width of a 95% interval. The splits overlap, so it scales the variance by
    1 / splits + test / train (the corrected resampled t-test).
    """
    rows, completed = [], summarize_results(results).index
    scores = results.set_index(["data", "model", "split"]).sort_index()
    scores = scores[["log_likelihood", "accuracy"]]
    for data, baseline in completed:
        if baseline == "GP_UA" or (data, "GP_UA") not in completed:
            continue
        leads = (scores.loc[data, "GP_UA"] - scores.loc[data, baseline]).dropna()
        paper = "behind" if baseline == "NpMix" and data.startswith("swissmetro") else "ahead"
        for measure, lead in leads.items():
            count, mean, wins = len(lead), lead.mean(), (lead > 0).sum()
            standard_error = lead.std() * np.sqrt(1 / max(count, 1) + TEST_SHARE / (1 - TEST_SHARE))
            margin, outcome = stdtrit(count - 1, 0.975) * standard_error, "unknown"
            if count > 1:
                outcome = "ahead" if mean > margin else "behind" if mean < -margin else "tie"
            rows.append((data, baseline, measure, count, mean, margin, wins, paper, outcome))
    columns = ["data", "rival", "measure", "splits", "lead", "margin", "wins", "paper", "found"]
    return pd.DataFrame(rows, columns=columns)


def fit_speakers_model(results: pd.DataFrame) -> Fit | None:
    """Fit GP_UA to all the speakers data, at the setting that the most splits selected, if any."""
    selected = results.query("data == 'speakers' and model == 'GP_UA'")[["c", "eta", "gamma"]]
    if selected.empty:
        return None
    c, eta, gamma = map(float, selected.value_counts().idxmax())
    search = EXPERIMENTS["speakers"].build_grid_search("GP_UA", seed=0)
    model = search.at({"c": c, "eta": eta, "gamma": gamma, "xi": gamma})
    with warnings.catch_warnings(action="ignore", category=FitWarning):
        return model.fit(EXPERIMENTS["speakers"].load_data(), method="map", seed=0)
