"""The table of scores on choice sets that were not in training, in docs/new-choice-sets.md.

    pip install -e '.[benchmarks]'
    BAYES_GPUA_DATA=... python benchmarks/held_out_sets.py [--models NAME ...] [--data NAME ...]

Each file in `$BAYES_GPUA_DATA/held_out_sets` has the columns `person, task, option, chosen, x1, x2`
and a `fold` that holds whole kinds of choice set.
"""

import argparse
import os
import time
import warnings
from pathlib import Path

import numpy as np
import pandas as pd

import bayes_gpua as bg

ATTRIBUTES = ["x1", "x2"]
FORMULA = " + ".join(ATTRIBUTES)
MODELS = {"Logit": bg.Logit, "GPUA": bg.GPUA, "MultiScaleGPUA": bg.MultiScaleGPUA}
MIN_CHOICES_FOR_COVERAGE = 30


def read_experiment(path: Path) -> pd.DataFrame:
    """Add `set`, which is equal for tasks with the same options, and each option's `slot` in it."""
    frame = pd.read_csv(path).sort_values(["task", *ATTRIBUTES], ignore_index=True)
    points = frame.groupby(ATTRIBUTES).ngroup()
    contents = points.groupby(frame["task"]).agg(tuple)
    frame["set"] = frame["task"].map(pd.Series(pd.factorize(contents)[0], contents.index))
    return frame.assign(slot=frame.groupby("task").cumcount())


def count_choices(frame: pd.DataFrame) -> pd.DataFrame:
    """One row for each option of each distinct set."""
    grouped = frame.groupby(["set", "slot", *ATTRIBUTES], as_index=False)["chosen"]
    return grouped.agg(count="sum", total="size")


def predict_with_model(model, train: pd.DataFrame, sets: pd.DataFrame) -> pd.DataFrame:
    data = bg.ChoiceData.from_long(
        train, task="task", option="option", choice="chosen", person="person"
    )
    with warnings.catch_warnings(action="ignore", category=bg.FitWarning):
        fit = model.fit(data, method="map", seed=0)
    prediction = fit.predict(bg.ChoiceData.from_long(sets, task="set", option="slot"))
    return prediction[["probability", "lower", "upper"]].set_axis(sets.index)


def build_tree_features(frame: pd.DataFrame, task: str) -> pd.DataFrame:
    """Each option's attributes, its ranks, and its distances from the set's mean and extremes."""
    x, grouped = frame[ATTRIBUTES], frame.groupby(task)[ATTRIBUTES]
    offsets = [x - grouped.transform(name) for name in ("mean", "min", "max")]
    size = frame.groupby(task)[task].transform("size")
    return pd.concat([x, grouped.rank(), *offsets, size], axis=1, ignore_index=True)


def predict_with_trees(train: pd.DataFrame, sets: pd.DataFrame) -> pd.DataFrame:
    """Boosted trees, tuned by leaving out each of the training folds in turn."""
    from sklearn.ensemble import HistGradientBoostingClassifier

    def fit_and_predict(settings: dict, rows: pd.DataFrame, new: pd.DataFrame) -> pd.Series:
        counts = count_choices(rows)
        x = pd.concat([build_tree_features(counts, "set")] * 2)
        weights = np.concatenate([counts["count"], counts["total"] - counts["count"]])
        trees = HistGradientBoostingClassifier(min_samples_leaf=1, early_stopping=False, **settings)
        trees.fit(x, np.repeat([1, 0], len(counts)), sample_weight=weights)
        score = pd.Series(trees.predict_proba(build_tree_features(new, "set"))[:, 1], new.index)
        return score / score.groupby(new["set"]).transform("sum")

    def cross_validate(settings: dict) -> float:
        total = 0.0
        for fold, rows in train.groupby("fold"):
            new = count_choices(rows)
            total += new["count"] @ np.log(
                fit_and_predict(settings, train[train["fold"] != fold], new)
            )
        return total

    grid = [
        {"max_depth": depth, "max_iter": iterations, "l2_regularization": penalty}
        for depth in (1, 2, 4)
        for iterations in (15, 60)
        for penalty in (1, 100)
    ]
    return fit_and_predict(max(grid, key=cross_validate), train, sets).to_frame("probability")


def score_experiment(predict, frame: pd.DataFrame) -> dict[str, float]:
    """The held-out log-likelihood and coverage, and the interval width on the training sets."""
    held_out, widths = [], []
    for fold, test in frame.groupby("fold"):
        train = frame[frame["fold"] != fold]
        new, known = count_choices(test), count_choices(train)
        sets = pd.concat([new, known.assign(set=-1 - known["set"])], ignore_index=True)
        sets = sets.join(predict(train, sets)).reindex(
            columns=[*sets, "probability", "lower", "upper"]
        )
        held_out.append(sets[: len(new)])
        widths.append(
            np.average((sets["upper"] - sets["lower"])[len(new) :], weights=known["total"])
        )
    table = pd.concat(held_out)
    frequent = table[table["total"] >= MIN_CHOICES_FOR_COVERAGE]
    p, error = (
        frequent["probability"],
        frequent["count"] / frequent["total"] - frequent["probability"],
    )
    margin = np.where(error > 0, frequent["upper"] - p, p - frequent["lower"])
    is_covered = error**2 <= margin**2 + 1.96**2 * p * (1 - p) / frequent["total"]
    return {
        "log_likelihood": np.average(np.log(table["probability"]), weights=table["count"]),
        "covered": is_covered.sum(),
        "shares": len(frequent),
        "training_width": np.mean(widths),
    }


def run_benchmark(predictors: dict, data_names: list[str] | None = None) -> None:
    paths = sorted(Path(os.environ["BAYES_GPUA_DATA"], "held_out_sets").glob("*.csv.gz"))
    frames = {path.name.removesuffix(".csv.gz"): read_experiment(path) for path in paths}
    for name, predict in predictors.items():
        start = time.process_time()
        scores = {x: score_experiment(predict, frames[x]) for x in data_names or frames}
        table = pd.DataFrame(scores).T
        print(f"\n{name}, {time.process_time() - start:.0f} CPU seconds\n{table.round(4)}")
        coverage = table["covered"].sum() / table["shares"].sum()
        print(f"Mean {table['log_likelihood'].mean():.4f}, coverage {coverage:.1%}", flush=True)


if __name__ == "__main__":
    from functools import partial

    available = {name: partial(predict_with_model, cls(FORMULA)) for name, cls in MODELS.items()}
    available["Trees"] = predict_with_trees
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=available, default=list(available))
    parser.add_argument("--data", nargs="+")
    arguments = parser.parse_args()
    run_benchmark({name: available[name] for name in arguments.models}, arguments.data)
