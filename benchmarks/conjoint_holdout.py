"""Holdout scores under a price constraint, here and in R's bayesm, as in docs/tastes.md.

    BAYES_GPUA_DATA=DIRECTORY python benchmarks/conjoint_holdout.py [compare_camera ...]

Each person's last two tasks are held out. It needs `Rscript` with the package bayesm, and the
long tables `conjoint/camera.csv.gz` and `conjoint/cruise.csv.gz` in that directory.
"""

import subprocess
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pandas as pd
from scipy.special import softmax

import bayes_gpua as bg
from harness import BENCHMARK_DIRECTORY, build_choice_data, measure_call, read_conjoint, run_cases

BAYESM_ITERATIONS = 20_000  # The first half is discarded.
CAMERA = ["brand", "pixels", "zoom", "video", "swivel", "wifi"]


def read_study(name):
    frame = read_conjoint(name)
    return frame.assign(
        is_test=frame["task"] > frame.groupby("person")["task"].transform("max") - 2
    )


def fit_library(frame, attributes, has_price_levels):
    """Return the holdout probabilities, and print the number of price reversals."""
    formula = " + ".join([*attributes, "C(price)" if has_price_levels else "price"])
    roles = {"outside": "none"} if "none" in frame["option"].to_numpy() else {}
    train, test = (build_choice_data(x, **roles) for _, x in frame.groupby("is_test"))
    tastes = bg.RandomTastes(correlated=True)
    model = bg.Logit(formula, tastes=tastes, constraints={"price": "decreasing"})
    # Correlated lognormal increments mix slowly, and predictions need few effective draws.
    settings = {"seed": 1, "progress": False, "draws": 250 if has_price_levels else None}
    fit = measure_call("bayes-gpua", lambda: model.fit(train, **settings))
    predictor, reversal_count = fit.predictor(), 0
    for draw in fit.draws("posterior"):
        coefficients = predictor.compute_person_coefficients(draw)
        worths = np.array([x for name, x in coefficients.items() if name.startswith("w[price")])
        reversal_count += (np.diff(worths, axis=0, prepend=0) > 1e-12).any(axis=0).sum()
    print(f"  price reversals over all persons and draws: {reversal_count}; notes: {fit.notes}")
    return fit.predict(test)["probability"].sort_index().to_numpy()


def fit_bayesm(frame, attributes, has_price_levels, iterations=BAYESM_ITERATIONS, seed=1):
    """Return the holdout probabilities. "none" is a row of zeros, and each brand has a constant."""
    is_inside = frame["option"] != "none"
    names = [name.removeprefix("C(").removesuffix(")") for name in attributes]
    factors = [x for x in names if x not in attributes or frame[x].dtype == "str"]
    x = pd.get_dummies(frame[names], columns=factors, drop_first=is_inside.all())
    for level in np.unique(frame["price"][is_inside])[1:] if has_price_levels else ():
        x[f"negative_{level}"] = frame["price"] >= level
    if not has_price_levels:
        x["negative_price"] = frame["price"]
    x, is_test = x.mul(1.0 * is_inside, axis=0), frame["is_test"]
    person_count, option_count = frame["person"].nunique(), frame["option"].nunique()
    with TemporaryDirectory() as directory:
        paths = Path(directory, "train.csv"), Path(directory, "draws")
        frame[["person", "chosen"]].join(x)[~is_test].to_csv(paths[0], index=False)
        script = BENCHMARK_DIRECTORY / "peers" / "bayesm_peer.R"
        command = ["Rscript", script, *paths, str(iterations), str(seed)]
        measure_call("bayesm", lambda: subprocess.run(command, check=True))
        draws = np.fromfile(f"{paths[1]}.bin").reshape(-1, x.shape[1], person_count)
    x = x[is_test].to_numpy(float).reshape(person_count, 2, option_count, -1)
    utility = np.einsum("ptok,dkp->dpto", x, draws[len(draws) // 2 :])
    return softmax(utility, axis=-1).mean(axis=0).ravel()


def score_predictions(frame, probabilities):
    """Return each person's hit rate and mean log-likelihood on their holdout tasks."""
    test = frame[frame["is_test"]].assign(probability=probabilities)
    is_best = test["probability"] == test.groupby(["person", "task"])["probability"].transform(
        "max"
    )
    scores = test.assign(hit_rate=is_best, log_likelihood=np.log(test["probability"]))
    return scores[scores["chosen"] == 1].groupby("person")[["hit_rate", "log_likelihood"]].mean()


def compare_tools(name, attributes, has_price_levels):
    frame = read_study(name)
    ours, theirs = (
        score_predictions(frame, fit(frame, attributes, has_price_levels))
        for fit in (fit_library, fit_bayesm)
    )
    rows = {"bayes-gpua": ours.mean(), "bayesm": theirs.mean()}
    print(pd.DataFrame(rows | {"standard error of difference": (ours - theirs).sem()}).T.round(4))


def compare_camera():
    compare_tools("camera", CAMERA, has_price_levels=False)


def compare_bayesm_seeds():
    """Show the Monte Carlo error of the hit rate, in short chains that differ only in the seed."""
    frame = read_study("camera")
    for seed in range(1, 6):
        scores = score_predictions(frame, fit_bayesm(frame, CAMERA, False, 4000, seed))
        print(f"  seed {seed}: {scores.mean().round(4).to_dict()}")


def compare_camera_levels():
    compare_tools("camera", CAMERA, has_price_levels=True)


def compare_cruise():
    attributes = ["destination", "line", "C(days)", "room", "amenities"]
    compare_tools("cruise", attributes, has_price_levels=True)


if __name__ == "__main__":
    run_cases(compare_camera, compare_bayesm_seeds, compare_camera_levels, compare_cruise)
