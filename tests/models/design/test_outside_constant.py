"""`outside` is on the scale of the slopes: the summary and the user's columns give the shares."""

import numpy as np
import pandas as pd
import pytest
from scipy.special import expit, logsumexp, softmax

import bayes_gpua as bg

FORMULA = "price + brand + income"
COLUMNS = ["w[price]", "w[brand[y]]", "w[brand[z]]", "w[income]"]
TASK_COUNT = 600


def build_frame():
    """Return tasks of three options and "none", for 60 persons whose price slopes differ."""
    rng, index = np.random.default_rng(0), np.arange(4 * TASK_COUNT)
    frame = pd.DataFrame({"person": index // 40, "task": index // 4, "option": index % 4})
    frame["price"], frame["income"] = rng.uniform(2, 6, len(index)), 3 + frame["person"] % 4
    frame["brand"], frame["product"] = rng.choice(list("xyz"), len(index)), frame["task"] % 2
    slope = rng.choice([-1.2, -0.5], 60)[frame["person"]]
    utility = slope * frame["price"] + 0.6 * (frame["brand"] == "y") + 0.3 * frame["income"]
    utility = utility.where(frame["option"] < 3, -1) + rng.gumbel(size=len(index))
    return frame.assign(chosen=utility == utility.groupby(frame["task"]).transform("max"))


def read_data(frame, **roles):
    roles |= {"task": "task", "option": "option", "choice": "chosen", "outside": 3}
    return bg.ChoiceData.from_long(frame, **roles)


FRAME = build_frame()
DATA, PANEL = read_data(FRAME), read_data(FRAME, person="person")
X = np.column_stack([FRAME.price, FRAME.brand == "y", FRAME.brand == "z", FRAME.income])
X = X.reshape(TASK_COUNT, 4, -1)[:, :3]


def compute_outside_share(row, x=X):
    inclusive = logsumexp(x @ row[COLUMNS].to_numpy(), axis=1)
    return expit(row["outside"] - row.get("nest_scale", 1) * inclusive)


def fit_map(model, data=DATA):
    """Return the fit, its estimates, and each task's outside share at the mode."""
    fit = model.fit(data, method="map", seed=0, draws=20)
    mode = {name: x[0, 0] for name, x in fit.found.optimum.items()}
    shares = fit.predictor(new_people=True).compute_probabilities(mode)[3::4]
    return fit, fit.summary()["estimate"], shares


@pytest.mark.parametrize(
    "model",
    [
        bg.Logit(FORMULA),
        bg.Logit(FORMULA, c=0),
        bg.Logit(FORMULA, nest_outside=True),
        bg.GPUA(FORMULA, features=bg.Linear(), eta=0.3, xi=1, c=1),
        bg.RandomRegret(FORMULA),
    ],
)
def test_summary_reproduces_outside_share(model):
    _, estimates, shares = fit_map(model)
    np.testing.assert_allclose(shares, compute_outside_share(estimates))


def test_nested_logit_summary_reproduces_outside_share():
    _, estimates, shares = fit_map(bg.NestedLogit(FORMULA, nests={"pair": [0, 1]}))
    utility, mu = X @ estimates[COLUMNS].to_numpy(), estimates["mu[pair]"]
    inclusive = np.logaddexp(logsumexp(mu * utility[:, :2], axis=1) / mu, utility[:, 2])
    np.testing.assert_allclose(shares, expit(estimates["outside"] - inclusive))


@pytest.mark.parametrize("is_nested", [False, True])
def test_group_summary_reproduces_outside_share(is_nested):
    data = read_data(FRAME, group="product")
    fit, _, shares = fit_map(bg.Logit(FORMULA, nest_outside=is_nested), data)
    for group in (0, 1):
        row = bg.group_summary(fit)["estimate"][group]
        np.testing.assert_allclose(shares[group::2], compute_outside_share(row, X[group::2]))


def test_latent_class_summary_reproduces_outside_share():
    _, estimates, shares = fit_map(bg.Logit(FORMULA, tastes=bg.LatentClasses(2)), PANEL)
    expected = 0
    for k in (1, 2):
        row = {name: estimates[name.replace("w[", f"w_class[{k}, ")] for name in COLUMNS}
        row = pd.Series(row | {"outside": estimates[f"outside_class[{k}]"]})
        expected += estimates[f"class_share[{k}]"] * compute_outside_share(row)
    np.testing.assert_allclose(shares, expected)


def test_mixed_logit_summary_reproduces_outside_share():
    _, estimates, shares = fit_map(bg.Logit(FORMULA, tastes=bg.RandomTastes("price")), PANEL)
    z_scores, expected = np.linspace(-5, 5, 41), 0
    for z, weight in zip(z_scores, softmax(-0.5 * z_scores**2), strict=True):
        row = estimates + (estimates.index == "w[price]") * z * estimates["w_sd[price]"]
        expected += weight * compute_outside_share(row)
    np.testing.assert_allclose(shares, expected, atol=0.003)


@pytest.mark.parametrize("is_nested", [False, True])
def test_person_coefficients_reproduce_outside_share(is_nested):
    tastes = bg.RandomTastes(["price", "brand"])
    fit, _, _ = fit_map(bg.Logit(FORMULA, tastes=tastes, nest_outside=is_nested), PANEL)
    draw, predictor = next(fit.draws()), fit.predictor()
    row = dict(zip(COLUMNS, draw["w"], strict=True)) | {"nest_scale": draw.get("nest_scale", 1)}
    row |= {name: x[0] for name, x in predictor.compute_person_coefficients(draw).items()}
    shares = predictor.compute_probabilities(draw)[3:40:4]
    np.testing.assert_allclose(shares, compute_outside_share(pd.Series(row), X[:10]))


def test_prior_on_outside_is_on_summary_scale():
    _, estimates, shares = fit_map(bg.Logit(FORMULA, priors={"outside": bg.Normal(2, 1e-4)}))
    assert estimates["outside"] == pytest.approx(2, abs=1e-3)
    np.testing.assert_allclose(shares, compute_outside_share(estimates))


def test_simulate_takes_outside_on_summary_scale():
    row = pd.Series([-1, 0.5, 0, 0.3, -1.5], [*COLUMNS, "outside"])
    simulated = bg.Logit(FORMULA).simulate(DATA.with_counts(100 * DATA.counts), dict(row), seed=0)
    expected = compute_outside_share(row).mean()
    assert simulated.counts[3::4].mean() / 100 == pytest.approx(expected, abs=0.01)


def test_default_prior_is_invariant_to_origin():
    shifted, model = read_data(FRAME.assign(price=FRAME["price"] + 1e6)), bg.Logit(FORMULA)
    np.testing.assert_allclose(fit_map(model, shifted)[2], fit_map(model)[2], rtol=1e-6)
    first, second = (model.simulate(x, {"w[price]": -1}, seed=0) for x in (DATA, shifted))
    np.testing.assert_array_equal(first.counts, second.counts)
