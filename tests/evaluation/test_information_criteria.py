import tracemalloc
from types import SimpleNamespace

import arviz_stats
import numpy as np
import pandas as pd
import pytest
from arviz_stats.utils import ELPDDataLOO
from scipy import stats
from scipy.special import log_softmax, logsumexp

import bayes_gpua as bg
from bayes_gpua.evaluation import pointwise
from bayes_gpua.inference.draws import Draws
from tests.evaluation.panels import FORMULA, read_panel, simulate_panel

pytestmark = pytest.mark.filterwarnings("ignore:.*collinear")


class NormalMean:
    """A minimal model that is its own predictor: y ~ Normal(mu, 1)."""

    def __init__(self, y, weight=1.0):
        self.y, self.cost = np.asarray(y), len(y)
        self.weight = np.ones(len(y)) * weight

    def build_predictor(self, state, data, new_people):
        return self

    def get_observations(self, by):
        n = len(self.y)
        return SimpleNamespace(
            multiplicities=np.ones(n, int), weights=self.weight, index_by_row=np.arange(n)
        )

    def compute_log_likelihood(self, draw, by):
        return self.weight * (-0.5 * (self.y - draw["mu"]) ** 2 - 0.5 * np.log(2 * np.pi))

    def build_fit(self, mean, sd, draw_count=1000):
        mu = stats.norm.ppf((np.arange(draw_count) + 0.5) / draw_count, mean, sd)
        mu = np.random.default_rng(0).permutation(mu).reshape(2, -1)
        data = SimpleNamespace(starts=np.arange(len(self.y) + 1), counts=np.ones(len(self.y)))
        data.like = lambda other, choices: other
        return bg.Fit(self, None, data, Draws({"mu": mu}, {"mu": []}, {}), "nuts", [])


def test_waic_matches_arviz_0():
    # From ArviZ 0.22.0, with mu = norm.ppf((arange(1000) + 0.5) / 1000, 0.35, 0.4) in two chains:
    # az.waic(az.from_dict(log_likelihood={"y": norm.logpdf(y, mu[..., None])}), pointwise=True)
    fit = NormalMean([-1.2, 0.3, 0.8, 2.5, -0.4, 0.1]).build_fit(0.35, 0.4)
    with pytest.warns(bg.FitWarning, match="variance is above 0.4 for 1 observation"):
        result = bg.waic(fit)
    assert (result.kind, result.warning) == ("waic", True)
    expected = [-10.675375298035119, 2.451721294003269, 1.3307044900252727]
    assert [result.elpd, result.se, result.p] == pytest.approx(expected, abs=1e-9)
    expected_elpd_i = [
        -2.4252038187,
        -1.0071775272,
        -1.1253430011,
        -3.7369816251,
        -1.338042211,
        -1.042627115,
    ]
    assert result.elpd_i.to_numpy() == pytest.approx(expected_elpd_i, abs=1e-9)


def test_survey_weights_match_closed_form():
    rng = np.random.default_rng(0)
    y, weight = rng.normal(size=40), rng.uniform(0.2, 1.8, 40)
    fit = NormalMean(y, weight).build_fit(y @ weight / weight.sum(), weight.sum() ** -0.5, 4000)
    remaining_weight = weight.sum() - weight
    exact = weight * stats.norm.logpdf(
        y, (y @ weight - y * weight) / remaining_weight, np.sqrt(1 + 1 / remaining_weight)
    )
    assert bg.loo(fit).elpd_i.to_numpy() == pytest.approx(exact, abs=0.005)
    assert bg.waic(fit).elpd == pytest.approx(exact.sum(), abs=0.1)


def test_loo_expands_aggregated_counts_and_matches_arviz():
    fit = bg.GPUA("cpu + memory").fit(bg.datasets.pc(), method="map", draws=400, seed=0)
    actual, expected = bg.loo(fit), arviz_stats.loo(fit.to_arviz(), pointwise=True)
    assert isinstance(actual, ELPDDataLOO)
    assert actual.n_data_points == 1088
    assert [actual.elpd, actual.se, actual.p] == pytest.approx(
        [expected.elpd, expected.se, expected.p]
    )
    assert actual.elpd_i.to_numpy() == pytest.approx(expected.elpd_i.to_numpy())
    assert actual.pareto_k.to_numpy() == pytest.approx(expected.pareto_k.to_numpy())
    assert actual.is_approximate
    assert "Approximate" in repr(actual)


def compute_exact_loo(log_likelihood):
    """Integrate over a flat prior, given shape (grid point, observation)."""
    total = log_likelihood.sum(axis=1, keepdims=True)
    return logsumexp(total) - logsumexp(total - log_likelihood, axis=0)


def compute_choice_log_likelihood(data, slopes):
    """Shape: (slope, task)."""
    price = data.frame["price"].to_numpy().reshape(-1, 3)
    log_likelihood = log_softmax(slopes[:, None, None] * price, axis=2)
    return (log_likelihood * data.counts.reshape(-1, 3)).sum(axis=2)


@pytest.mark.parametrize("by", ["choice", "person"])
def test_loo_matches_grid_integration(by):
    data = simulate_panel(1, tastes="same", persons=20, tasks=4)
    log_likelihood = compute_choice_log_likelihood(data, np.linspace(-8, 8, 801))
    exact = compute_exact_loo(
        log_likelihood if by == "choice" else log_likelihood.reshape(-1, 20, 4).sum(axis=2)
    )
    result = bg.loo(bg.Logit("price", c=0).fit(data, method="map", seed=0), by=by)
    # The draws are normal, and the posterior is only approximately so.
    assert result.elpd_i.to_numpy() == pytest.approx(exact, abs=0.03)
    assert result.elpd == pytest.approx(exact.sum(), abs=0.1)
    assert result.p > 0.5


def build_mixed_logit_case():
    """The exact LOO by person, by grids over mean, sd and the random coefficient."""
    data = simulate_panel(2, persons=30, tasks=8)
    priors = {"w[price]": bg.Normal(0, 3), "w_sd": bg.LogNormal(2, 0.5)}
    slopes = np.linspace(-30, 30, 601)
    by_person = np.exp(compute_choice_log_likelihood(data, slopes).reshape(-1, 30, 8).sum(axis=2))
    mean, normal = (x.ravel() for x in np.meshgrid(np.linspace(-5, 5, 61), np.linspace(-4, 3, 41)))
    log_likelihood = np.log(
        stats.norm.pdf(slopes, mean[:, None], 2 * np.exp(normal[:, None] / 2)) @ by_person
    )
    log_likelihood += np.log(slopes[1] - slopes[0])
    posterior = (log_likelihood.sum(axis=1) - (mean / 3) ** 2 / 2 - normal**2 / 2)[:, None]
    exact = logsumexp(posterior) - logsumexp(posterior - log_likelihood, axis=0)
    return bg.MixedLogit("price", priors=priors), data, exact


@pytest.mark.parametrize(
    ("method", "tolerance"), [("map", 1.0), pytest.param("nuts", 0.3, marks=pytest.mark.slow)]
)
def test_loo_by_person_integrates_out_random_coefficients(method, tolerance):
    model, data, exact = build_mixed_logit_case()
    fit = model.fit(data, method=method, seed=0, progress=False)
    result = bg.loo(fit, by="person", draws=1000)
    assert result.elpd_i["person"].to_numpy().tolist() == list(range(30))
    assert result.elpd_i.to_numpy() == pytest.approx(exact, abs=tolerance / 2)
    assert result.elpd == pytest.approx(exact.sum(), abs=tolerance)
    assert "Thinned to 1,000" in repr(result)


@pytest.mark.parametrize("by", ["choice", "person"])
def test_high_pareto_k_warns_and_refit_is_exact(by):
    frame = simulate_panel(3, tastes="same", persons=40, tasks=4).to_frame()
    frame["price"] -= frame["quality"]
    # One person chooses an extremely expensive option, which dominates the slope.
    frame.loc[(frame["task"] == 0) & frame["chosen"], "price"] = 5.0
    data = read_panel(frame)
    fit = bg.Logit("price", c=0).fit(data, method="map", seed=0)
    with pytest.warns(bg.FitWarning, match="Pareto k .* refit=True"):
        assert bg.loo(fit, by=by).warning
    log_likelihood = compute_choice_log_likelihood(data, np.linspace(-15, 10, 2001))
    exact = compute_exact_loo(
        log_likelihood if by == "choice" else log_likelihood.reshape(-1, 40, 4).sum(axis=2)
    )
    result = bg.loo(fit, by=by, refit=True)
    assert not result.warning
    assert result.elpd_i[0] == pytest.approx(exact[0], rel=0.1)
    assert "fitted again for 1 " in repr(result)


def test_loo_memory_is_bounded_for_large_data(monkeypatch):
    monkeypatch.setattr(pointwise, "_MAX_BUFFERED_VALUES", 20_000)
    monkeypatch.setattr(pointwise, "_MIN_SMOOTHED_UNITS", 120)
    n = 20_000
    y = np.random.default_rng(0).normal(size=n)
    fit = NormalMean(y).build_fit(y.mean(), n**-0.5, 400)
    fit.summary()
    tracemalloc.start()
    result = bg.loo(fit)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 0.1 * 8 * 400 * n
    exact = stats.norm.logpdf(y, (y.sum() - y) / (n - 1), np.sqrt(1 + 1 / (n - 1)))
    assert result.elpd == pytest.approx(exact.sum(), abs=0.02)
    smoothed = np.isfinite(result.pareto_k.to_numpy())
    assert smoothed.sum() == 120
    assert np.abs(y[smoothed]).min() > 2.5
    assert "19,880 observations" in repr(result)


def test_outlying_approximate_draws_are_discarded():
    fit = bg.Logit(FORMULA).fit(simulate_panel(0), method="map", draws=500, seed=0)
    before = bg.loo(fit).elpd
    fit.found.posterior["w"][0, 7] *= 10
    result = bg.loo(fit)
    assert result.elpd == pytest.approx(before, abs=0.1)
    assert "Left out 1 draw " in repr(result)


def test_single_option_task_has_zero_elpd():
    frame = simulate_panel(0, persons=10).to_frame()
    single_option = frame.iloc[[0]].assign(task=-1, chosen=True)
    result = bg.loo(
        bg.Logit(FORMULA).fit(read_panel(pd.concat([single_option, frame])), method="map", seed=0)
    )
    assert result.elpd_i[0] == pytest.approx(0, abs=1e-9)
    assert not result.warning


def test_invalid_arguments_raise_model_error():
    model, data = bg.Logit(FORMULA), simulate_panel(0, persons=1, tasks=30)
    fit = model.fit(data, method="map")
    for call, message in [
        (lambda: bg.loo(model), "needs a fit"),
        (lambda: bg.loo(fit, by="task"), "by must be"),
        (lambda: bg.loo(fit, by="person"), "one person"),
        (lambda: bg.waic(fit, draws=5), "draws must be"),
        (lambda: bg.loo(model.fit(data, method="map", draws=20)), "Refit with more"),
    ]:
        with pytest.raises(bg.ModelError, match=message):
            call()


@pytest.mark.slow
def test_swissmetro_loo_matches_biogeme(data_dir):
    formula = "C(mode, contr.treatment('swissmetro')) + I(time / 100) + I(cost / 100)"
    data = bg.datasets.swissmetro(biogeme_sample=True, persons=False)
    fit = bg.Logit(formula).fit(data, seed=1, progress=False)
    result, summary = bg.loo(fit), fit.summary()
    print(summary, result, sep="\n")
    assert not fit.notes
    # Biogeme's figures come from a sampler too, so both carry Monte Carlo error.
    assert result.elpd == pytest.approx(-5336.8, abs=0.5)
    assert summary["sd"].to_numpy() == pytest.approx([0.043, 0.056, 0.058, 0.052], rel=0.06)
