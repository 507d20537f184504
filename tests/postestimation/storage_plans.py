"""Simulated choices among storage plans, and reference implementations of shares."""

from functools import cache

import numpy as np
import pandas as pd

import bayes_gpua as bg
from tests.plug_in import make_plug_in

FORMULA = "price + storage + support"
TRUE_COEFFICIENTS = {"price": -0.2, "storage": 0.004, "support[mail]": 0.3, "support[phone]": 0.6}
PLANS = pd.DataFrame(
    {
        "plan": ["basic", "pro", "max"],
        "price": [9.0, 15.0, 21.0],
        "storage": [200.0, 500.0, 800.0],
        "support": ["forum", "mail", "phone"],
        "margin": [4.0, 8.0, 13.0],
    }
)


def generate_candidates(n, seed=1):
    rng = np.random.default_rng(seed)
    table = pd.DataFrame(
        {
            "plan": [f"p{i}" for i in range(n)],
            "price": rng.uniform(6, 24, n).round(1),
            "storage": rng.uniform(120, 980, n).round(),
            "support": rng.choice(["forum", "mail", "phone"], n),
        }
    )
    return table.assign(margin=table["price"] - table["storage"] / 200)


def generate_tasks(n_tasks=900, sizes=(2, 3, 4), **roles):
    rng = np.random.default_rng(0)
    size = rng.choice(sizes, n_tasks)
    frame = generate_candidates(size.sum(), seed=0).assign(task=np.repeat(np.arange(n_tasks), size))
    frame["plan"] = frame.groupby("task").cumcount().map("slot{}".format)
    frame["customer"] = frame["task"] // 10
    frame["income"] = 1.0 + frame["customer"] % 3
    frame["shop"] = np.where(frame["customer"] % 2, "home", "office")
    return bg.ChoiceData.from_long(frame, task="task", option="plan", **roles)


@cache
def get_fit(kind):
    """Return a cached "map" fit. The words in `kind` select the model and the data's roles."""
    roles = {"outside": "none"} if "none" in kind else {}
    roles |= {"person": "customer"} if "mixed" in kind or "traits" in kind else {}
    roles |= {"group": "shop"} if "groups" in kind else {}
    model = bg.Logit(FORMULA.replace("price", "np.log(price)") if "log " in kind else FORMULA)
    truth, values = bg.Logit(FORMULA), {"w": TRUE_COEFFICIENTS}
    if "gpua" in kind:
        truth = bg.GPUA(FORMULA, features=bg.Linear(), eta=0.3, xi=0.5, tastes=None)
        model, values = bg.GPUA(FORMULA, eta=0.3, xi=0.5, tastes=None), values | {"b": 8.0}
        values |= {"nest_scale": 0.8} if "none" in kind else {}
    if "mixed" in kind:
        truth = model = bg.Logit(FORMULA, tastes=bg.RandomTastes(["storage"]))
        values |= {"w_sd": 0.003}
    if "traits" in kind:
        truth = model = bg.Logit(f"{FORMULA} + income:price")
        values = {"w": TRUE_COEFFICIENTS | {"price": -0.35, "income:price": 0.07}}
    values |= {"outside": 1.0} if "none" in kind else {}
    simple = {name: column for name, column in roles.items() if name != "group"}
    counts = truth.simulate(generate_tasks(**simple), values, seed=1).counts
    return make_plug_in(
        model.fit(generate_tasks(**roles).with_counts(counts), method="map", draws=100, seed=1)
    )


def predict_shares(fit, table):
    """Predict shares by label, averaged over the table's tasks."""
    predicted = fit.predict(table, new_people=True)
    return predicted.groupby("option")["probability"].sum() / predicted["task"].nunique()


def predict_share_draws(fit, table):
    """Predict one choice set's shares. Shape: (draw, option)."""
    data = fit.read(table, choices=False)
    predictor = fit.choice_predictor(data, new_people=True)
    rows = [predictor.compute_probabilities(draw) for draw in fit.draws()]
    return pd.DataFrame(rows, columns=list(data.frame["plan"]))


def replace_attributes(table, label, **values):
    table = table.copy()
    for name, value in values.items():
        table.loc[table["plan"] == label, name] = value
    return table


def get_coefficients(fit):
    return fit.summary()["estimate"].rename(lambda row: row[2:-1] if row[:2] == "w[" else row)
