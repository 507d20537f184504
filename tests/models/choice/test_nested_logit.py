import numpy as np
import pytest

import bayes_gpua as bg
from bayes_gpua.backends.log_density import LogDensity
from tests.models.panel_helpers import (
    compute_z_scores,
    generate_panel_frame,
    read_long_frame,
    softmax,
)

NESTS = {"first": ["a", "b"], "second": ["c", "d"]}
TRUTH = {"w[x]": 0.8, "w[y]": -0.5, "mu[first]": 2.5, "mu[second]": 1.3}
MODEL = bg.NestedLogit("x + y", nests=NESTS)


def compute_reference_probabilities(value, mus):
    """Probabilities and the overall inclusive value, from a value for each option on offer."""
    nests = [(mu, [x for x in NESTS[name] if x in value]) for name, mu in mus.items()]
    nests += [(1, [x]) for x in value if not any(x in labels for labels in NESTS.values())]
    nests = [(mu, labels) for mu, labels in nests if labels]
    sums = [sum(np.exp(mu * value[x]) for x in labels) for mu, labels in nests]
    total = sum(inner ** (1 / mu) for inner, (mu, _) in zip(sums, nests, strict=True))
    return {
        x: np.exp(mu * value[x]) / inner * inner ** (1 / mu) / total
        for inner, (mu, labels) in zip(sums, nests, strict=True)
        for x in labels
    }, np.log(total)


def test_matches_biogeme_on_swissmetro(data_dir):
    data = bg.datasets.swissmetro(biogeme_sample=True, persons=False)
    formula = 'I(time / 100) + I(cost / 100) + C(mode, Treatment("swissmetro"))'
    fit = bg.NestedLogit(formula, nests={"existing": ["train", "car"]}, c=0).fit(data, method="map")
    estimate = fit.summary()["estimate"]
    published = {
        "w[mode[train]]": -0.51195,
        "w[mode[car]]": -0.16714,
        "w[I(time / 100)]": -0.89872,
        "w[I(cost / 100)]": -0.85670,
        "mu[existing]": 2.05386,
    }
    assert fit.score()["log_likelihood"] * 6768 == pytest.approx(-5236.900, abs=5e-4)
    assert estimate.to_dict() == pytest.approx(published, abs=2.5e-4)

    # The published point is slightly below the maximum of an independent likelihood.
    wide = data.frame.assign(n=data.counts).pivot(index="task", columns="mode")
    time, cost, chosen = (
        wide[name][["train", "car", "swissmetro"]].to_numpy(float) for name in ("time", "cost", "n")
    )

    def compute_log_likelihood(point):
        value = np.append(point[:2], 0) + (point[2] * time + point[3] * cost) / 100
        inner = np.nan_to_num(np.exp(point[4] * value[:, :2]))
        nest, alone = inner.sum(axis=1, keepdims=True), np.exp(value[:, 2:])
        odds = np.hstack([inner * nest ** (1 / point[4] - 1), alone])
        return np.log((odds / odds.sum(axis=1, keepdims=True))[chosen == 1]).sum()

    actual, reference = estimate[list(published)].to_numpy(), np.array(list(published.values()))
    assert 0 < compute_log_likelihood(actual) - compute_log_likelihood(reference) < 1e-5
    steps = 1e-5 * np.vstack([np.eye(5), -np.eye(5)])
    assert max(compute_log_likelihood(actual + step) for step in steps) < compute_log_likelihood(
        actual
    )


@pytest.mark.parametrize("nest_outside", [False, True])
def test_probabilities_match_reference_with_phantoms_and_outside_option(nest_outside):
    rng = np.random.default_rng(0)
    frame = generate_panel_frame(300, options="abcde")
    frame["sold_out"] = (rng.random(len(frame)) < 0.25) & (frame["option"] != "e")
    frame = frame[(rng.random(len(frame)) < 0.8) | (frame["option"] == "e")]
    model = bg.NestedLogit("x + y", nests=NESTS, nest_outside=nest_outside)
    scenarios = read_long_frame(frame, phantom="sold_out", outside="none")
    fit = model.fit(model.simulate(scenarios, TRUTH, outside=0.5, seed=1), method="map", draws=4)

    estimate = fit.summary()["estimate"]
    mus = {name: estimate[f"mu[{name}]"] for name in NESTS}
    frame["value"] = frame[["x", "y"]] @ estimate[["w[x]", "w[y]"]].to_numpy()
    predicted = fit.predict().set_index(["task", "option"])["probability"]
    for task, rows in frame[~frame["sold_out"]].groupby("task"):
        value = dict(zip(rows["option"], rows["value"], strict=True))
        if nest_outside:
            shares, inclusive = compute_reference_probabilities(value, mus)
            is_purchase, none = softmax(
                np.array([estimate["nest_scale"] * inclusive, estimate["outside"]])
            )
            expected = {x: is_purchase * share for x, share in shares.items()} | {"none": none}
        else:
            expected = compute_reference_probabilities(value | {"none": estimate["outside"]}, mus)[
                0
            ]
        result = predicted[task]
        assert result[result > 0].to_dict() == pytest.approx(expected)


def test_map_recovers_parameters_and_save_load_preserves_score(tmp_path):
    data = MODEL.simulate(
        read_long_frame(generate_panel_frame(3000, options="abcde")), TRUTH, seed=1
    )
    fit = MODEL.fit(data, method="map", seed=0)
    assert compute_z_scores(fit, TRUTH).max() < 3
    fit.save(tmp_path / "fit.nc")
    loaded = bg.load(tmp_path / "fit.nc")
    assert loaded.model == fit.model
    assert loaded.score().equals(fit.score())


def test_pymc_gradient_vanishes_at_newton_mode():
    data = MODEL.simulate(
        read_long_frame(generate_panel_frame(200, options="abcde")), TRUTH, seed=1
    )
    density = LogDensity(MODEL.build(data), compiled=False)
    assert density(np.zeros(density.size))[1] == pytest.approx(0, abs=1e-4)


@pytest.mark.slow
def test_nuts_recovers_parameters():
    data = MODEL.simulate(
        read_long_frame(generate_panel_frame(3000, options="abcde")), TRUTH, seed=1
    )
    fit = MODEL.fit(data, seed=0, progress=False)
    assert not fit.notes
    assert compute_z_scores(fit, TRUTH).max() < 3


@pytest.mark.parametrize(
    ("nests", "message"),
    [
        ({}, "two or more options"),
        ([["a", "b"]], "two or more options"),
        ({"n": "ab"}, "two or more options"),
        ({"n": ["a"]}, "two or more options"),
        ({"n": ["a", "b"], "m": ["b", "c"]}, "b twice"),
        ({"n": ["a", "B"]}, "Did you mean 'b'"),
        ({"n": ["a", "none"]}, "No option 'none'"),
    ],
)
def test_invalid_nests_are_rejected(nests, message):
    data = bg.Logit("x").simulate(read_long_frame(generate_panel_frame(50), outside="none"), seed=0)
    with pytest.raises(bg.ModelError, match=message):
        bg.NestedLogit("x", nests=nests).fit(data, method="map")


def test_nest_of_all_options_is_unidentified():
    data = bg.Logit("x").simulate(read_long_frame(generate_panel_frame(100)), w=1, seed=0)
    nests = {"all": ["a", "b", "c"]}
    with pytest.raises(bg.NotIdentifiedError, match="nest all"):
        bg.NestedLogit("x", nests=nests, c=0).fit(data, method="map")
    with pytest.warns(bg.FitWarning, match="nest all"):
        bg.NestedLogit("x", nests=nests).fit(data, method="map")
