"""Fits to a small conjoint study with person traits, weights and an outside option."""

from functools import cache

import numpy as np
import pandas as pd

import bayes_gpua as bg

PRICES = [10, 15, 20, 30]
PRODUCTS = {
    "ours": {"brand": "=a", "size": 2, "price": 15},
    "theirs": {"brand": "b", "size": 3, "price": 20},
}
MODELS = {
    "logit": bg.Logit("brand + size + price"),
    "levels": bg.Logit("brand + size + C(price)"),
    "mixed": bg.MixedLogit("brand + size + price"),
    "mixed traits": bg.Logit(
        "brand + size + price + income:price", tastes=bg.RandomTastes(["size"], traits="income")
    ),
    "classes": bg.Logit("brand + size + price", tastes=bg.LatentClasses(2, starts=2)),
    "interaction": bg.Logit("brand * size + np.log(price)", tastes=bg.RandomTastes(["size"])),
    "context": bg.ContextLogit("brand + size + price"),
}


@cache
def generate_choices(person_count=80, task_count=8):
    rng, row = np.random.default_rng(0), np.arange(person_count * task_count * 3)
    person = row // (3 * task_count)
    frame = pd.DataFrame({"id": 100 + person, "task": row // 3, "option": row % 3})
    frame["brand"] = rng.choice(["=a", "b", "c"], len(row))
    frame["size"], frame["price"] = rng.integers(1, 5, len(row)), rng.choice(PRICES, len(row))
    frame["income"], frame["region"] = 1.0 + person % 3, np.where(person % 4, "north", "south")
    slope = np.where(frame["region"] == "north", 1.2, -0.6)
    utility = 1 + slope * frame["size"] - 0.2 * frame["price"] + 0.7 * (frame["brand"] == "b")
    utility = np.pad(utility.to_numpy().reshape(-1, 3), ((0, 0), (0, 1)))
    choices = (utility + rng.gumbel(size=utility.shape)).argmax(axis=1)
    frame["chosen"] = choices[row // 3] == frame["option"]
    roles = {"task": "task", "option": "option", "choice": "chosen", "person": "id"}
    return bg.ChoiceData.from_long(frame, outside="none", **roles)


@cache
def get_fit(name):
    return MODELS[name].fit(generate_choices(), method="map", draws=60, seed=1)


def predict_for_persons(fit, products, ids):
    """Average `fit.predict` over the persons, each with their own traits and tastes."""
    table = pd.DataFrame.from_dict(products, orient="index").rename_axis("option").reset_index()
    tables = [table.assign(id=x, task=x, income=1.0 + (x - 100) % 3) for x in ids]
    predicted = fit.predict(fit.read(pd.concat(tables), choices=False))
    return predicted.groupby("option")["probability"].mean()
