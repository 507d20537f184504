"""GP_UA with η and ξ fixed, as a careful user would write it in PyMC without this library.

The design matrix is precomputed as a dense array, and nutpie adapts a low-rank metric.
"""

import numpy as np
import nutpie
import pandas as pd
import pymc as pm


def build_dense_design(frame, option, x, weights, features, eta, xi):
    """The design H[1, Φ] padded to the longest task, and its availability mask."""
    task, slot = pd.factorize(frame["task"])[0], frame.groupby("task")[option].cumcount()
    shape = (task.max() + 1, slot.max() + 1)
    padded, available = np.zeros((*shape, x.shape[1])), np.zeros(shape, bool)
    x = x - np.average(x, axis=0, weights=weights)
    padded[task, slot] = x / np.sqrt(np.average(x**2, axis=0, weights=weights))
    available[task, slot] = True
    distance = ((padded[:, :, None] - padded[:, None]) ** 2).sum(axis=-1)
    kernel = np.exp(-xi * distance / 2) / eta * (available[:, :, None] & available[:, None])
    columns = np.concatenate([np.ones((*shape, 1)), features(padded)], axis=-1)
    return np.linalg.solve(np.eye(shape[1]) + kernel, kernel) @ columns, available


def prepare_swissmetro(frame, features=lambda x: x):
    modes = pd.get_dummies(frame["mode"])
    x = np.column_stack([frame[["cost", "time", "headway", "seats"]], modes]).astype(float)
    chosen = frame.groupby("task").cumcount()[frame["choice"] > 0].to_numpy()
    return *build_dense_design(frame, "mode", x, None, features, eta=0.1, xi=0.1), chosen


def prepare_pc(frame):
    x, counts = frame[["cpu", "memory"]].to_numpy(float), frame["count"].to_numpy().reshape(3, 3)
    weights = counts.sum(axis=1).repeat(3)
    return *build_dense_design(frame, "option", x, weights, lambda x: x, eta=0.1, xi=1), counts


def compile_model(design, available, chosen):
    with pm.Model() as model:
        coefficients = pm.math.concatenate(
            [pm.Flat("b")[None], pm.Normal("w", shape=design.shape[2] - 1)]
        )
        utility = (design.reshape(-1, design.shape[2]) @ coefficients).reshape(available.shape)
        utility += np.where(available, 0, -1e9)
        if chosen.ndim == 1:
            pm.Categorical("choice", logit_p=utility, observed=chosen)
        else:
            probabilities = pm.math.softmax(utility, axis=1)
            pm.Multinomial("choice", chosen.sum(axis=1), probabilities, observed=chosen)
    return nutpie.compile_pymc_model(model)


def sample_posterior(model, tune=400):
    return nutpie.sample(
        model, tune=tune, chains=4, cores=2, seed=1, adaptation="low_rank", progress_bar=False
    )
