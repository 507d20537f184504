"""A reference implementation of the paper's equations, which shares no code with the package."""

import numpy as np
import pandas as pd
from scipy.special import log_softmax


def standardize_columns(frame, columns, task="task", count="count"):
    choice_counts = frame.groupby(task)[count].transform("sum").to_numpy(float)
    x = frame[columns].to_numpy(float)
    center = np.average(x, axis=0, weights=choice_counts)
    scale = np.sqrt(np.average((x - center) ** 2, axis=0, weights=choice_counts))
    return (x - center) / scale, scale


def compute_kernel_matrix(left, right, eta, xi):
    return np.array([[np.exp(-xi * np.sum((a - b) ** 2) / 2) / eta for b in right] for a in left])


def compute_hat_matrix(x, eta, xi):
    k = compute_kernel_matrix(x, x, eta, xi)
    return k @ np.linalg.inv(np.eye(len(x)) + k)


def build_task_designs(frame, columns, eta, xi, task="task", count="count"):
    """For each task, the design H[1, x] and the counts; and the columns' scale."""
    x, scale = standardize_columns(frame, columns, task, count)
    counts = frame[count].to_numpy(float)
    return [
        (
            compute_hat_matrix(x[rows], eta, xi) @ np.column_stack([np.ones(len(rows)), x[rows]]),
            counts[rows],
        )
        for rows in frame.groupby(task, sort=False).indices.values()
    ], scale


def compute_log_likelihood(tasks, b_and_w):
    return sum(counts @ log_softmax(design @ b_and_w) for design, counts in tasks)


def solve_convex_fit(tasks, c, steps=10):
    """Equation 7 by undamped Newton steps. Returns b and the standardized w as one vector."""
    penalty = np.diag([0.0] + [c] * (tasks[0][0].shape[1] - 1))
    point = np.zeros(len(penalty))
    for _ in range(steps):
        gradient, hessian = -penalty @ point, penalty.copy()
        for design, counts in tasks:
            p = np.exp(design @ point - np.max(design @ point))
            p /= p.sum()
            gradient += design.T @ (counts - counts.sum() * p)
            hessian += counts.sum() * design.T @ (np.diag(p) - np.outer(p, p)) @ design
        point = point + np.linalg.solve(hessian, gradient)
    return point


def build_ragged_frame(seed, task_count=150, sizes=(2, 7)):
    """Tasks of several sizes, shuffled, with choices from a logit that favors the center."""
    rng = np.random.default_rng(seed)
    tasks = []
    for task in range(task_count):
        size = rng.integers(*sizes)
        x = rng.normal(size=(size, 2))
        utility = x @ [-0.8, 0.6] - 0.3 * ((x - x.mean(axis=0)) ** 2).sum(axis=1)
        columns = {
            "task": f"t{task}",
            "option": rng.permutation(list("abcdefgh"))[:size],
            "price": 100 + 20 * x[:, 0],
            "quality": 3 + x[:, 1],
            "brand": rng.choice(["x", "y", "z"], size),
            "count": rng.multinomial(rng.integers(1, 4), np.exp(log_softmax(utility))),
        }
        tasks.append(pd.DataFrame(columns))
    return pd.concat(tasks).sample(frac=1, random_state=seed).reset_index(drop=True)
