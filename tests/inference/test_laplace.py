"""Corrected Laplace draws against numerical integration and NUTS, and their warnings."""

import numpy as np
import pytest
from scipy.special import log_softmax
from scipy.stats import norm
from typer.testing import CliRunner

import bayes_gpua as bg
from bayes_gpua.cli import app
from tests import reference_gpua

pytestmark = pytest.mark.filterwarnings("ignore:.*are collinear:bayes_gpua.FitWarning")

FORMULA = "price + quality"
PAPER_MODEL = bg.GPUA(FORMULA, features=bg.Linear(), eta=0.1, xi=1, c=1)
# A hundred barely penalized coefficients for 45 choices.
OVERFIT_MODEL = bg.Logit(FORMULA, features=bg.Fourier(50, gamma=3), c=1e-4)


def read_counts(frame, **roles):
    return bg.ChoiceData.from_long(frame, task="task", option="option", count="count", **roles)


def compute_moments(grid, log_density):
    weights = np.exp(log_density - log_density.max())
    mean = np.average(grid, axis=0, weights=weights)
    return mean, np.sqrt(np.average((grid - mean) ** 2, axis=0, weights=weights))


def build_grid(*axes):
    return np.stack(np.meshgrid(*axes), axis=-1).reshape(-1, len(axes))


@pytest.fixture(scope="module")
def small_data():
    return read_counts(reference_gpua.build_ragged_frame(1, task_count=25))


@pytest.fixture(scope="module")
def panel_data():
    frame = reference_gpua.build_ragged_frame(0, task_count=120, sizes=(2, 5))
    return read_counts(frame.assign(person=frame["task"].str[1:].astype(int) // 4), person="person")


@pytest.fixture(scope="module")
def failed_fit(small_data):
    with pytest.warns(bg.FitWarning, match=r'too far from normal.*Use method="nuts"'):
        return OVERFIT_MODEL.fit(small_data, method="laplace", seed=1)


def test_laplace_removes_bias_of_skewed_posterior(small_data):
    tasks, scale = reference_gpua.build_task_designs(small_data.frame, ["price", "quality"], 0.1, 1)
    ranges = zip(reference_gpua.solve_convex_fit(tasks, c=1), (50, 1.6, 1.6), strict=True)
    grid = build_grid(
        *[center + np.linspace(-half_width, half_width, 45) for center, half_width in ranges]
    )
    log_density = sum(log_softmax(grid @ design.T, axis=1) @ counts for design, counts in tasks)
    mean, sd = compute_moments(
        grid / [1, *scale], log_density - 0.5 * (grid[:, 1:] ** 2).sum(axis=1)
    )

    uncorrected, corrected = (
        PAPER_MODEL.fit(small_data, method=x, seed=1, draws=40_000).summary()
        for x in ("map", "laplace")
    )
    print(*[(x["estimate"] - mean) / sd for x in (uncorrected, corrected)], corrected["sd"] / sd)
    assert abs((uncorrected["estimate"] - mean) / sd).max() > 0.1
    np.testing.assert_allclose((corrected["estimate"] - mean) / sd, 0, atol=0.02)
    np.testing.assert_allclose(corrected["sd"], sd, rtol=0.02)


def test_learned_hyperparameter_matches_grid_integration():
    orders = ["abc"] * 4 + ["acb", "bac"]
    # Worths are spread × standard normals, less their mean, and log spread is standard normal.
    grid = build_grid(np.linspace(-5, 5, 41), *[np.linspace(-5, 5, 161)] * 2)
    plane = np.array([[1, -1, 0] / np.sqrt(2), [1, 1, -2] / np.sqrt(6)])
    worths, log_density = np.exp(grid[:, :1]) * grid[:, 1:] @ plane, norm.logpdf(grid).sum(axis=1)
    for order in orders:
        rows = ["abc".index(item) for item in order]
        log_density += sum(log_softmax(worths[:, rows[k:]], axis=1)[:, 0] for k in range(2))
    mean, sd = compute_moments(np.column_stack([worths, grid[:, 0]]), log_density)

    data = bg.RankingData.from_orders(list(map(list, orders)))
    result = bg.PlackettLuce().fit(data, method="laplace", seed=1, draws=8000).found.posterior
    draws = np.column_stack([result["log_worth"][0], np.log(result["spread"][0])])
    np.testing.assert_allclose((draws.mean(axis=0) - mean) / sd, 0, atol=0.04)
    np.testing.assert_allclose(draws.std(axis=0), sd, rtol=0.04)


@pytest.mark.slow
@pytest.mark.parametrize(
    "model", [bg.GPUA("cpu + memory"), bg.MixedLogit("cpu + memory")], ids=repr
)
def test_laplace_quantiles_match_nuts(model):
    data = bg.datasets.pc()
    exact = model.fit(data, seed=1, draws=3000, progress=False).found.posterior
    result = model.fit(data, method="laplace", seed=1, draws=4000).found.posterior
    levels = np.array([0.025, 0.25, 0.5, 0.75, 0.975])
    for name, draws in result.items():
        quantiles = np.quantile(draws, levels, axis=(0, 1))
        below = np.array([(exact[name] < x).mean(axis=(0, 1)) for x in quantiles])
        assert abs(below.T - levels).max() < 0.035, name


@pytest.mark.parametrize(
    "model",
    [
        bg.GPUA(FORMULA, tastes=None),
        bg.NestedLogit(FORMULA, nests={"first": list("abc")}),
        bg.ContextLogit(FORMULA),
        bg.RandomRegret(FORMULA),
        bg.ContextualConcavity(FORMULA),
    ],
    ids=repr,
)
def test_batch_log_likelihood_matches_expansion(model, panel_data):
    posterior = model.build_posterior(panel_data)
    hyperparameters, mode = posterior.posterior_mode.hyperparameters, posterior.posterior_mode.mode
    points = (
        mode.point
        + np.random.default_rng(0).normal(size=(3, len(mode.point))) @ mode.covariance_factor.T
    )
    expected = [posterior.expand_log_likelihood(hyperparameters, point).value for point in points]
    np.testing.assert_allclose(
        posterior.compute_batch_log_likelihood(hyperparameters, points), expected
    )


def test_pareto_k_is_reported_and_survives_save_load(panel_data, tmp_path):
    fit = bg.Logit(FORMULA).fit(panel_data, method="laplace", seed=1)
    summary = fit.summary()
    pareto_k, ess = summary[["pareto_k", "ess"]].iloc[0]
    assert pareto_k < 0.5 and 1000 < ess <= fit.n_draws == 2000 and not fit.notes
    for text in (repr(fit), fit._repr_html_()):
        assert f"Pareto k {pareto_k:.2f}, ESS {ess:,.0f}" in text
        assert "clustered by person" in text
    np.testing.assert_allclose(summary["estimate"], fit.found.posterior["w"][0].mean(axis=0))
    assert fit.model.fit(panel_data, method="laplace", seed=1).summary().equals(summary)

    fit.save(tmp_path / "fit.nc")
    loaded = bg.load(tmp_path / "fit.nc")
    assert (loaded.method, repr(loaded)) == ("laplace", repr(fit))
    assert loaded.summary().equals(summary)


def test_high_pareto_k_appears_in_display_file_and_comparison(failed_fit, small_data, tmp_path):
    assert failed_fit.summary()["pareto_k"].min() > 0.7
    assert "left uncorrected" in repr(failed_fit)
    # Resampling would have kept a handful of draws, and made the intervals far too narrow.
    assert len(np.unique(failed_fit.found.posterior["w"][0, :, 0])) == failed_fit.n_draws
    failed_fit.save(tmp_path / "fit.nc")
    assert bg.load(tmp_path / "fit.nc").notes == failed_fit.notes
    with pytest.warns(bg.FitWarning):
        table = bg.compare(
            {"overfit": failed_fit, "paper": PAPER_MODEL.fit(small_data, method="laplace", seed=1)}
        )
    assert any(x.startswith("overfit: The posterior is too far") for x in table.attrs["notes"])


def test_loo_agrees_with_refitting(small_data):
    model, rows = bg.Logit(FORMULA), np.flatnonzero(small_data.counts)
    total = 0
    for row in rows:
        rest = small_data.with_counts(small_data.counts - (np.arange(small_data.n_rows) == row))
        fit = model.fit(rest, method="laplace", seed=int(row))
        probabilities = fit.average(fit.choice_predictor(small_data).compute_probabilities, 500)
        total += small_data.counts[row] * np.log(probabilities[row])
    assert bg.loo(model.fit(small_data, method="laplace", seed=1)).elpd == pytest.approx(
        total, abs=0.3
    )


def test_laplace_supports_cross_sectional_random_coefficients():
    frame = reference_gpua.build_ragged_frame(0, task_count=400, sizes=(2, 3))
    chosen = frame.groupby("task")["count"].idxmax()
    data = read_counts(
        frame.assign(count=frame.index.isin(chosen) * 1, person=frame["task"]), person="person"
    )
    fit = bg.MixedLogit("price").fit(data, method="laplace", seed=1)
    assert fit.summary()["pareto_k"].max() < 0.7
    assert fit.found.posterior["taste"].shape == (1, 2000, 400, 1)
    np.testing.assert_allclose(fit.predict().groupby("task")["probability"].sum(), 1)


def test_laplace_rejects_unsupported_models(panel_data):
    with pytest.raises(bg.ModelError, match=r'repeated choices.*method="nuts".*tastes=None'):
        bg.GPUA(FORMULA).fit(panel_data, method="laplace")
    with pytest.raises(bg.ModelError, match=r'multimodal.*method="nuts"'):
        bg.Logit(FORMULA, tastes=bg.LatentClasses(2)).fit(panel_data, method="laplace")
    with pytest.raises(bg.ModelError, match="Mallows has a discrete parameter"):
        bg.Mallows().fit(bg.RankingData.from_orders([list("abc")]), method="laplace")
    with pytest.raises(bg.ModelError, match=r'needs random coefficients.*Use "nuts"'):
        bg.analyze(panel_data, FORMULA, method="laplace")


def test_cli_reports_pareto_k(small_data, tmp_path):
    small_data.frame.to_csv(tmp_path / "choices.csv", index=False)
    arguments = ["analyze", tmp_path / "choices.csv", "--formula", "price", "--method", "laplace"]
    arguments += ["--task", "task", "--option", "option", "--count", "count", "--draws", 400]
    result = CliRunner().invoke(app, list(map(str, [*arguments, "--out", tmp_path / "out"])))
    assert result.exit_code == 0, result.output
    page = (tmp_path / "out" / "report.html").read_text("utf-8")
    assert "corrected by importance sampling" in page and ">Pareto k<" in page


@pytest.mark.slow
def test_analyze_is_inconclusive_on_high_pareto_k(monkeypatch):
    monkeypatch.setattr("bayes_gpua.inference.diagnostics.MAX_PARETO_K", -np.inf)
    analysis = bg.analyze(bg.datasets.pc(), "cpu", method="laplace", seed=1, progress=False)
    assert analysis.headline == "Cannot tell: the Laplace approximation failed its check."
