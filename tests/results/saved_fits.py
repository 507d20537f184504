"""Small fits of every class that a saved fit can hold, and the results to check them by.

With each release of a format, write its samples once and commit the archive:

    python -m tests.results.saved_fits tests/results/format_2.zip
"""

import json
import sys
from pathlib import Path
from tempfile import TemporaryDirectory
from zipfile import ZIP_LZMA, ZipFile

import numpy as np
import pandas as pd

import bayes_gpua as bg

FORMULA = "price + quality"


def build_choice_data(**roles):
    """120 tasks of three options and "none", by 20 persons in two product groups."""
    rng, tasks = np.random.default_rng(0), []
    for task in range(120):
        x = rng.normal(size=(4, 2))
        utility = x @ [-0.8, 0.6] + rng.gumbel(size=4)
        size = 4 if "outside" in roles else 3
        columns = {
            "task": task,
            "person": f"p{task // 6}",
            "income": task // 6 % 5,
            "survey_weight": 1 + task // 6 % 2,
            "product": ["tv", "radio"][task % 2],
            "option": [*rng.permutation(list("abcde"))[:3], "none"],
            "price": (100 + 20 * x[:, 0]).round(),
            "quality": (3 + x[:, 1]).round(1),
            "brand": rng.choice(["x", "y", "z"], 4),
            "chosen": np.arange(4) == utility[:size].argmax(),
        }
        tasks.append(pd.DataFrame(columns)[:size])
    return bg.ChoiceData.from_long(
        pd.concat(tasks), task="task", option="option", choice="chosen", **roles
    )


def build_ranking_data(*, has_ties=False):
    rng, items = np.random.default_rng(1), ["tea", "coffee", "juice", "water"]
    orders = [[items[i] for i in np.argsort(np.arange(4) + rng.normal(0, 2, 4))] for _ in range(40)]
    if has_ties:
        orders[::4] = [[set(order[:2]), *order[2:]] for order in orders[::4]]
    data = bg.RankingData.from_orders(orders, persons=np.arange(40) // 4)
    return data.with_attributes(pd.DataFrame({"item": items, "price": [2, 3, 4.5, 7]}))


def build_lottery_data():
    rng, task_count = np.random.default_rng(2), 120
    table = pd.DataFrame({"person": np.arange(task_count) // 12, "p_sure": 1.0})
    table["high_bet"], table["low_bet"] = rng.integers(1, 100, (2, task_count)) * [[1], [-1]]
    table["p_bet"] = rng.uniform(0.05, 0.95, task_count).round(2)
    mean = table["low_bet"] + table["p_bet"] * (table["high_bet"] - table["low_bet"])
    table["high_sure"] = (mean + rng.normal(0, 15, task_count)).round()
    table["choice"] = np.where(
        mean + rng.normal(0, 15, task_count) > table.high_sure, "bet", "sure"
    )
    return bg.LotteryData.from_wide(
        table,
        options=["sure", "bet"],
        choice="choice",
        outcome=["high", "low"],
        probability=["p", None],
        person="person",
    )


def build_cases():
    """Each sample's name, and its model, data and method."""
    plain, panel = build_choice_data(), build_choice_data(person="person")
    outside, grouped = build_choice_data(outside="none"), build_choice_data(group="product")
    weighted = build_choice_data(weight="survey_weight")
    rankings, lotteries = build_ranking_data(), build_lottery_data()
    priors = {"w[price]": bg.Normal(0, 1), "eta": bg.LogNormal(0.2, 1), "xi": bg.Uniform(0.1, 3)}
    tastes = bg.RandomTastes(
        ["price", "quality"], lognormal={"price": -1}, correlated=True, traits="income"
    )
    transforms = (
        "scale(price) + bs(quality, df=4) + C(brand, Treatment('y')) + income:center(price)"
    )
    fourier = bg.Fourier(5, gamma=0.5, seed=3, per_attribute=True)
    by_optimum = {
        "logit_transforms": (bg.Logit(transforms), plain),
        "logit_clustered": (bg.Logit("poly(price, 2) + cr(quality, df=3)", c=1), panel),
        "logit_weights": (bg.Logit(FORMULA), weighted),
        "logit_fourier": (bg.Logit(FORMULA, features=fourier), plain),
        "latent_classes": (bg.Logit(FORMULA, tastes=bg.LatentClasses(2, starts=2)), panel),
        "mixed_logit": (bg.Logit(FORMULA, tastes=tastes), panel),
        "nested_logit": (bg.NestedLogit(FORMULA, nests={"first": list("abc")}), plain),
        "gpua_panel": (bg.GPUA(FORMULA), panel),
        "gpua_outside": (bg.GPUA(f"{FORMULA} + brand", similarity=FORMULA), outside),
        "gpua_groups": (bg.GPUA(FORMULA), grouped),
        "gpua_priors": (bg.GPUA(FORMULA, features=bg.Linear(), priors=priors), plain),
        "gpua_per_attribute": (
            bg.GPUA(FORMULA, per_attribute=True, priors={"xi": bg.Exponential(2)}),
            plain,
        ),
        "gpua_collinear": (bg.GPUA("cpu + memory"), bg.datasets.pc()),
        "gpua_rankings": (bg.GPUA("price", tastes=None), rankings),
        "multi_scale": (bg.MultiScaleGPUA(FORMULA, scales=[0.25, 1]), plain),
        "context_logit": (bg.ContextLogit(FORMULA), plain),
        "random_regret": (bg.RandomRegret(FORMULA), outside),
        "contextual_concavity": (bg.ContextualConcavity(FORMULA), plain),
        "cdm": (bg.CDM(FORMULA), plain),
        "cdm_low_rank": (bg.CDM(FORMULA, rank=1), plain),
        "plackett_luce": (bg.PlackettLuce(), rankings),
        "plackett_luce_ties": (bg.PlackettLuce(), build_ranking_data(has_ties=True)),
        "plackett_luce_attributes": (bg.PlackettLuce("price"), rankings),
        "thurstone": (bg.Thurstone(variances="item"), rankings),
        "mallows": (bg.Mallows(), rankings),
        "prospect_theory": (bg.ProspectTheory(weighting="prelec", elevation=None), lotteries),
        "expected_utility": (bg.ExpectedUtility(tastes=bg.RandomTastes()), lotteries),
    }
    return {name: (*case, "map") for name, case in by_optimum.items()} | {
        "logit_laplace": (bg.Logit(FORMULA), plain, "laplace"),
        "logit_nuts": (bg.Logit(FORMULA), plain, "nuts"),
        "mixed_logit_nuts": (bg.MixedLogit(FORMULA), panel, "nuts"),
        "mallows_sampled": (bg.Mallows(), rankings, "nuts"),
    }


def compute_results(fit):
    """What a user reads from a fit, in JSON types."""
    summary, columns = fit.summary(), ["probability", "lower", "upper"]
    draws = {
        f"{node.name}/{name}": np.ravel(variable).astype(float)
        for node in fit.idata.children.values()
        for name, variable in node.data_vars.items()
    }
    numbers = {
        "summary": summary,
        "prediction": fit.predict()[columns][:12],
        "prediction_for_new_people": fit.predict(new_people=True)[columns][:12],
        "score": fit.score(),
        "log_likelihood": fit.to_arviz()["log_likelihood"]["choice"].sum(axis=-1),
        # The weighted sum changes if any draw changes or moves.
        **{name: x @ np.cos(np.arange(len(x))) for name, x in draws.items()},
    }
    return {
        "model": repr(fit.model),
        "method": fit.method,
        "parameters": summary.index.tolist(),
        "notes": [note.kind for note in fit.notes],
        "numbers": {name: np.asarray(x, float).tolist() for name, x in numbers.items()},
    }


def write_samples(path):
    with TemporaryDirectory() as directory, ZipFile(path, "w", ZIP_LZMA) as archive:
        for name, (model, data, method) in build_cases().items():
            fit = model.fit(data, method=method, seed=1, draws=20, chains=2, progress=False)
            fit.save(Path(directory) / "fit.nc")
            archive.write(Path(directory) / "fit.nc", f"{name}.nc")
            archive.writestr(f"{name}.json", json.dumps(compute_results(fit)))


if __name__ == "__main__":
    write_samples(sys.argv[1])
