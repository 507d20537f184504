"""Small panels with known parameters, simulated without the library's models."""

import numpy as np
import pandas as pd

import bayes_gpua as bg

FORMULA = "quality + price"
DESIGNS = ("random", "recurring")
TASTES = ("normal", "two camps", "skewed and curved")

# Five options that trade quality against price, and a decoy for each of B and D.
PRODUCTS = pd.DataFrame(
    {"quality": [0, 0.25, 0.5, 0.75, 1, 0.17, 0.67], "price": [0, 0.25, 0.5, 0.75, 1, 0.3, 0.8]},
    index=list("ABCDEbd"),
)
SETS = np.array([list(x) for x in ("ABC", "BCD", "CDE", "ABD", "BDE", "BbD", "BDd")])


def simulate_panel(seed, design="random", tastes="normal", b=0.0, persons=60, tasks=8):
    """Simulate tasks of three options. With `b`, utility is H(b + v) at η = 0.3 and ξ = 1."""
    rng, task_count = np.random.default_rng(seed), persons * tasks
    if design == "random":
        x = rng.uniform(0, 1, (task_count, 3, 1)) + rng.normal(0, 0.15, (task_count, 3, 2))
        labels = np.tile(list("xyz"), task_count)
    else:
        labels = SETS[rng.integers(len(SETS), size=task_count)].ravel()
        x = PRODUCTS.loc[labels].to_numpy().reshape(task_count, 3, 2)
    weights = np.repeat(draw_coefficients(rng, tastes, persons), tasks, axis=0)
    values = x.copy()
    if tastes == "skewed and curved":
        values[..., 0] -= 0.5 * (x[..., 0] - 0.5) ** 2
    utility = ((values - x.mean(axis=(0, 1))) * weights[:, None]).sum(axis=2)
    if b:
        z = x / x.std(axis=(0, 1))
        kernel = np.exp(-0.5 * ((z[:, :, None] - z[:, None]) ** 2).sum(axis=3)) / 0.3
        utility = (kernel @ np.linalg.solve(np.eye(3) + kernel, b + utility[..., None]))[..., 0]
    chosen = (utility + rng.gumbel(size=utility.shape)).argmax(axis=1)
    frame = pd.DataFrame(
        {
            "person": np.repeat(np.arange(persons), 3 * tasks),
            "task": np.repeat(np.arange(task_count), 3),
            "option": labels,
            "quality": x[..., 0].ravel(),
            "price": x[..., 1].ravel(),
            "chosen": (chosen[:, None] == np.arange(3)).ravel(),
            "true_quality": np.repeat(weights[:, 0], 3),
        }
    )
    return read_panel(frame)


def read_panel(frame, **roles):
    roles = {"task": "task", "option": "option", "choice": "chosen", "person": "person"} | roles
    return bg.ChoiceData.from_long(frame, **roles)


def draw_coefficients(rng, tastes, persons):
    noise = rng.standard_normal((persons, 2))
    if tastes == "same":
        return np.tile([4.0, -4.0], (persons, 1))
    if tastes == "normal":
        return [4, -4] + 2 * noise
    if tastes == "two camps":
        return np.where(noise[:, :1] > 0, [6, -2], [2, -6])
    return [4, -4] * np.exp(0.5 * noise)
