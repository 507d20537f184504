"""The JAX back end against numba's, with which it shares no arithmetic."""

import subprocess
import sys

import numpy as np
import pandas as pd
import pytensor
import pytensor.tensor as pt
import pytest

import bayes_gpua as bg
from bayes_gpua.backends.log_density import LogDensity
from bayes_gpua.kernels.indexed_sums import apply_person_coefficients, apply_sparse_map
from bayes_gpua.kernels.layout import TileLayout
from bayes_gpua.kernels.shrinkage import shrink_values
from bayes_gpua.kernels.softmax import (
    build_differenced_design,
    compute_logit_log_likelihood,
    log_softmax,
)
from tests import reference_gpua
from tests.models.test_contract import FORMULA, MODELS

jax = pytest.importorskip("jax")
pytestmark = pytest.mark.filterwarnings("ignore:Skipping .* as JAX tracing")

PAPER_MODEL = bg.GPUA(FORMULA, features=bg.Linear(), tastes=None, eta=0.1, xi=1, c=1)
ORDERS = [[*"abcde"], [*"cabed"], [*"edcba"], [*"ba"], [*"dce"], [*"ad"]]
TIED = [
    ["a", {"b", "c"}, "d", "e"],
    [{"a", "d", "e"}, "b", "c"],
    ["c", "a", "b", {"d", "e"}],
    ["b"],
]


def mark_slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


@pytest.fixture(autouse=True, scope="module")
def disable_optimizations():
    """These programs are small, so optimizing them takes longer than running them."""
    jax.config.update("jax_disable_most_optimizations", True)
    yield
    jax.config.update("jax_disable_most_optimizations", False)


@pytest.fixture(scope="module")
def panel():
    frame = reference_gpua.build_ragged_frame(0, task_count=60, sizes=(2, 4))
    frame = frame.assign(person=frame["task"].str[1:].astype(int) // 4)
    return bg.ChoiceData.from_long(
        frame, task="task", option="option", count="count", person="person"
    )


def build_rankings(kind):
    if kind == "best-worst":
        rows = [(k, x, x == o[0], x == o[-1]) for k, o in enumerate(ORDERS) for x in o]
        frame = pd.DataFrame(rows, columns=["question", "item", "best", "worst"])
        return bg.RankingData.from_best_worst(
            frame, ranking="question", item="item", best="best", worst="worst"
        )
    if kind == "ties":
        return bg.RankingData.from_orders(TIED, partial="top")
    return bg.RankingData.from_orders(ORDERS, partial=kind)


def assert_same_density(model, data, tolerance=1e-9):
    built = model.resolve_defaults(data).build_posterior(data).build_sampler_model()
    with_jax, with_numba = LogDensity(built, backend="jax"), LogDensity(built, compiled=False)
    for point in np.random.default_rng(0).normal(0, 0.7, (2, with_jax.size)):
        for actual, expected in zip(with_jax(point), with_numba(point), strict=True):
            np.testing.assert_allclose(actual, expected, rtol=tolerance, atol=tolerance)


@pytest.mark.parametrize(
    ("sizes", "is_balanced"),
    [
        # One size spans three tiles, and a task of one option has no pairs.
        (np.repeat([1, 2, 5, 6], [2, 600, 3, 3]), False),
        (np.repeat(3, 8), True),
        mark_slow(np.arange(1, 10), False),
    ],
    ids=["few sizes", "balanced panel", "many sizes"],
)
def test_choice_kernels_and_adjoints_match_numba(sizes, is_balanced):
    rng, layout = np.random.default_rng(0), TileLayout.from_sizes(sizes)
    n_rows, n_pairs = layout.row_count, len(layout.pair_rows[0])
    positions = rng.normal(size=n_rows)
    values = [rng.normal(size=(2, 3, 4)), np.array(0.7), np.array(0.2), rng.normal(size=3)]
    tastes, xi, eta, slopes = inputs = [pt.tensor(shape=[None] * x.ndim) for x in values]
    columns, person = rng.normal(size=(3, n_rows)), rng.integers(4, size=layout.task_count)
    person = np.arange(4).repeat(2) if is_balanced else person
    distance = xi * np.subtract(*positions[np.reshape(layout.pair_rows, (2, n_pairs))]) ** 2
    utility = shrink_values(
        apply_person_coefficients(tastes, columns, person, layout), distance, eta, layout
    )
    source, target = rng.integers(n_rows, size=50), rng.integers(6, size=50)
    sums = apply_sparse_map(log_softmax(utility, layout), source, target, rng.random(50), 7)
    counts = rng.poisson(1.0, n_rows).astype(float)
    relative = build_differenced_design(columns, layout)
    total = (sums**2).sum() + compute_logit_log_likelihood(
        slopes, relative, utility[:1], counts, layout
    )
    outputs = [total, *pt.grad(total, inputs)]
    with_jax, with_numba = (
        pytensor.function(inputs, outputs, mode=x) for x in ("JAX", "FAST_COMPILE")
    )
    for actual, expected in zip(with_jax(*values), with_numba(*values), strict=True):
        np.testing.assert_allclose(actual, expected, rtol=1e-10)


@pytest.mark.parametrize(
    "model", [x if x == bg.GPUA(FORMULA) else mark_slow(x) for x in MODELS], ids=repr
)
def test_every_choice_model_has_the_same_density(model, panel):
    assert_same_density(model, panel)


@pytest.mark.parametrize("kind", ["ties", "best-worst", mark_slow("top"), mark_slow("subset")])
def test_plackett_luce_density_matches_numba(kind):
    assert_same_density(bg.PlackettLuce(), build_rankings(kind))


@pytest.mark.parametrize(
    "kind", ["ties", mark_slow("best-worst"), mark_slow("top"), mark_slow("subset")]
)
@pytest.mark.parametrize("variances", [mark_slow("equal"), "item"])
def test_thurstone_density_matches_numba(kind, variances):
    assert_same_density(bg.Thurstone(variances=variances), build_rankings(kind), tolerance=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize(("n_items", "spread"), [(3, 5), (10, 1), (10, 4), (40, 1)])
def test_thurstone_matches_numba_on_long_and_unlikely_orders(n_items, spread):
    from bayes_gpua.kernels.ranking.thurstone import THURSTONE_KERNEL

    means = np.random.default_rng(0).normal(0, spread, 8 * n_items)
    rest = np.arange(8).repeat(n_items), np.arange(9) * n_items, np.ones(len(means), np.int64)
    inputs = pt.dvector()
    actual = pytensor.function([inputs], THURSTONE_KERNEL(inputs, *rest), mode="JAX")(means)
    for with_jax, with_numba in zip(actual, THURSTONE_KERNEL(means, *rest), strict=True):
        np.testing.assert_allclose(with_jax, with_numba, atol=1e-4)


@pytest.mark.parametrize(
    "model", [bg.ProspectTheory(), mark_slow(bg.ProspectTheory(weighting="prelec"))]
)
def test_prospect_theory_density_matches_numba(model):
    rng = np.random.default_rng(0)
    frame = pd.DataFrame(
        (task, option, rng.integers(-9, 10) * 10.0, probability, option == task % 2)
        for task in range(30)
        for option in range(2)
        for probability in rng.dirichlet(np.ones(rng.integers(1, 4)))
    ).set_axis(["task", "option", "x", "p", "chosen"], axis=1)
    data = bg.LotteryData.from_long(
        frame, task="task", option="option", outcome="x", probability="p", choice="chosen"
    )
    assert_same_density(model, data)


def test_the_built_model_compiles_with_pymcs_own_gradient(panel):
    built = bg.GPUA(FORMULA, features=bg.Linear()).build(panel)
    point = {name: x + 0.1 for name, x in built.initial_point().items()}
    with_jax, with_numba = (
        built.compile_fn([built.logp(), built.dlogp()], mode=x) for x in ("JAX", "FAST_COMPILE")
    )
    for actual, expected in zip(with_jax(point), with_numba(point), strict=True):
        np.testing.assert_allclose(actual, expected, rtol=1e-9, atol=1e-9)


def test_nuts_under_jax_matches_laplace(panel, monkeypatch):
    monkeypatch.delattr("bayes_gpua.backends.log_density._lift_constants")  # The numba path.
    fit = PAPER_MODEL.fit(panel, backend="jax", seed=1, progress=False)
    assert fit.found.sampler == "NUTS (BlackJAX)"
    actual = fit.summary()
    expected = PAPER_MODEL.fit(panel, method="laplace", seed=1, draws=20_000).summary()
    np.testing.assert_allclose(
        (actual["estimate"] - expected["estimate"]) / actual["sd"], 0, atol=0.1
    )
    np.testing.assert_allclose(actual["sd"], expected["sd"], rtol=0.08)


@pytest.mark.slow
def test_sampled_tastes_agree_with_numba(panel):
    model = bg.Logit(FORMULA, tastes=bg.RandomTastes(correlated=True))
    fits = [model.fit(panel, backend=x, seed=1, progress=False) for x in ("jax", "numba")]
    assert not fits[0].notes
    tastes = [x.found.posterior["taste"].mean(axis=(0, 1)) for x in fits]
    np.testing.assert_allclose(*tastes, atol=0.12)
    actual, expected = (x.summary() for x in fits)
    np.testing.assert_allclose(
        (actual["estimate"] - expected["estimate"]) / actual["sd"], 0, atol=0.15
    )


def test_unsupported_settings_are_rejected(panel, monkeypatch):
    with pytest.raises(bg.ModelError, match=r"no backend 'Jax'. Did you mean 'jax'"):
        PAPER_MODEL.fit(panel, backend="Jax")
    with pytest.raises(bg.ModelError, match="supports only NUTS"):
        PAPER_MODEL.fit(panel, backend="jax", method="map")
    with pytest.raises(bg.ModelError, match="Mallows has a discrete parameter"):
        bg.Mallows().fit(build_rankings("top"), backend="jax")
    with pytest.raises(bg.ModelError, match="mallows kernel has no JAX version"):
        bg.Mallows().build(build_rankings("top")).compile_logp(mode="JAX")
    wide_tie = bg.RankingData.from_orders([[set("abcdefg"), "h"], [*"hgfedcba"]])
    with pytest.raises(bg.ModelError, match="5,040 orders"):
        bg.Thurstone(c=1).fit(wide_tie, backend="jax")
    monkeypatch.setitem(sys.modules, "jax", None)
    with pytest.raises(bg.ModelError, match=r"install .\.\[jax\]"):
        PAPER_MODEL.fit(panel, backend="jax")


@pytest.mark.slow
def test_default_backend_does_not_import_jax():
    script = """
import sys
import bayes_gpua as bg
model = bg.GPUA("cpu").build(bg.datasets.pc())
model.compile_logp()
assert "jax" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", script], check=True)
