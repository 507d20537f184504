"""The coverage of `optimize_products` and of `price_curve`'s best price, on simulated studies.

Run with `python -m benchmarks.calibration.optimization`. True shares come from the generating
coefficients, by a logit written here.
"""

import time
import warnings

import numpy as np
import pandas as pd
from scipy.special import ndtri, softmax

import bayes_gpua as bg

LEVELS = {name: [0, 1, 2] for name in "abcde"} | {"price": [10, 15, 20, 25, 30]}
COSTS = {"base": 3} | dict.fromkeys("abcde", 1.5)
TASK_COUNT, OPTION_COUNT = 10, 3


def simulate_choices(
    frame: pd.DataFrame, utilities: np.ndarray, rng: np.random.Generator
) -> bg.ChoiceData:
    """Add choices to rows of `OPTION_COUNT` options and an outside option of utility 0."""
    row = np.arange(len(frame))
    task, option = np.divmod(row, OPTION_COUNT)
    utilities = np.pad(utilities.reshape(-1, OPTION_COUNT), ((0, 0), (0, 1)))
    choices = (utilities + rng.gumbel(size=utilities.shape)).argmax(axis=1)
    frame = frame.assign(task=task, person=task // TASK_COUNT, chosen=choices[task] == option)
    roles = {"task": "task", "choice": "chosen", "person": "person"}
    return bg.ChoiceData.from_long(frame, outside="none", **roles)


def encode_products(products: pd.DataFrame) -> np.ndarray:
    """Return the indicators of levels 1 and 2 of each feature, and then the price."""
    columns = [products[name] == level for name in "abcde" for level in (1, 2)]
    return np.column_stack([*columns, products["price"]]).astype(float)


def run_product_study(has_tastes: bool, seed: int) -> dict[str, float]:
    """Optimize three products of six attributes, from 100 persons' choices."""
    rng, row_count = np.random.default_rng(seed), 100 * TASK_COUNT * OPTION_COUNT
    # Each level is worth about its cost, so that many lines are nearly tied.
    mean = np.append(np.tile([0.225, 0.45], 5) + rng.normal(0, 0.1, 10), -0.15)
    sd = has_tastes * np.append(np.zeros(10), 0.04)
    frame = pd.DataFrame({name: rng.choice(x, row_count) for name, x in LEVELS.items()})
    tastes = (mean + sd * rng.normal(size=(100, len(mean)))).repeat(row_count // 100, axis=0)
    data = simulate_choices(frame, 1 + (encode_products(frame) * tastes).sum(axis=1), rng)
    formula = " + ".join([*(f"C({name})" for name in "abcde"), "price"])
    model = bg.Logit(formula, tastes=bg.RandomTastes(["price"]) if has_tastes else None)
    fit = model.fit(data, method="map", draws=400, seed=seed)

    options, ours = frame[:5].set_axis(list("xyzrs")).to_dict("index"), list("xyz")
    start = time.process_time()
    best = bg.optimize_products(fit, options, products=ours, costs=COSTS)
    seconds = time.process_time() - start
    population = mean + sd * ndtri((np.arange(1000)[:, None] + 0.5) / 1000)

    def compute_profit(market: dict) -> float:
        table = pd.DataFrame.from_dict(market, orient="index")
        utilities = np.pad(1 + population @ encode_products(table).T, ((0, 0), (0, 1)))
        margins = table["price"] - 3 - 1.5 * table[list("abcde")].sum(axis=1)
        return softmax(utilities, axis=1).mean(axis=0)[:3] @ margins[:3]

    profit = compute_profit(options | best.products)
    gain, shares = profit - compute_profit(options), best.table["share"]
    return {
        "profit covered": best.value.lower < profit < best.value.upper,
        "gain covered": best.gain.lower < gain < best.gain.upper,
        "relative error": best.value.estimate / profit - 1,
        "uncorrected": shares @ best.table["margin"] / profit - 1,
        "seconds": seconds,
    }


def run_price_study(model_type, log_sd: float, seed: int) -> tuple[float, ...]:
    """Return the true best price, the estimate and its interval, from 300 persons' choices.

    Price sensitivity is lognormal, with the standard deviation `log_sd`.
    """
    rng, row_count = np.random.default_rng(seed), 300 * TASK_COUNT * OPTION_COUNT
    frame = pd.DataFrame({"price": rng.uniform(5, 35, row_count), "size": rng.random(row_count)})
    slopes = -0.15 * np.exp(log_sd * rng.normal(size=300)).repeat(row_count // 300)
    data = simulate_choices(frame, (slopes * frame["price"] + 3 * frame["size"]).to_numpy(), rng)
    fit = model_type("price + size").fit(data, method="map", draws=200, seed=seed)
    options = {"ours": {"price": 20, "size": 0.8}, "theirs": {"price": 15, "size": 0.4}}
    curve = bg.price_curve(fit, options, target="ours", margin=12)

    prices = np.linspace(5, 35, 601)
    slopes = -0.15 * np.exp(log_sd * ndtri((np.arange(1000)[:, None] + 0.5) / 1000))
    worths = np.exp(slopes * prices + 2.4)
    shares = (worths / (worths + np.exp(slopes * 15 + 1.2) + 1)).mean(axis=0)
    return prices[((prices - 8) * shares).argmax()], curve.best_price, *curve.best_price_interval


if __name__ == "__main__":
    warnings.simplefilter("ignore", bg.FitWarning)
    for has_tastes, count in ((False, 100), (True, 40)):
        table = pd.DataFrame([run_product_study(has_tastes, seed) for seed in range(count)])
        print(
            f"optimize_products, {has_tastes=}, {count} studies:", table.mean().round(3).to_dict()
        )
    for model_type, log_sd, count in (
        (bg.Logit, 0, 40),
        (bg.Logit, 0.8, 40),
        (bg.MixedLogit, 0.8, 20),
    ):
        results = np.array([run_price_study(model_type, log_sd, seed) for seed in range(count)])
        true, _, lower, upper = results.T
        print(
            f"price_curve, {model_type.__name__}, {log_sd=}: covered in "
            f"{((lower <= true) & (true <= upper)).sum()} of {count}; median truth, estimate and "
            f"interval {np.median(results, axis=0).round(1)}"
        )
