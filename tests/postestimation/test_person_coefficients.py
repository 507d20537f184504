import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
from scipy.special import log_softmax, softmax

import bayes_gpua as bg
from tests.evaluation.panels import FORMULA, read_panel, simulate_panel


def test_intervals_cover_each_persons_true_coefficient():
    frame = simulate_panel(0, persons=60, tasks=30).to_frame()
    frame["person"] = "p" + frame["person"].astype(str)
    fit = bg.MixedLogit(FORMULA).fit(read_panel(frame), method="map", seed=0)
    table = bg.person_tastes(fit, level=0.9)
    assert table["coefficient"][:2].tolist() == ["w[quality]", "w[price]"]
    rows = table[table["coefficient"] == "w[quality]"].set_index("person")
    truth = frame.groupby("person")["true_quality"].first()[rows.index]
    assert np.corrcoef(truth, rows["estimate"])[0, 1] > 0.7
    assert 0.78 <= truth.between(rows["lower"], rows["upper"]).mean() <= 0.99

    ax = bg.plot_person_tastes(fit, "w[quality]")
    assert ax.lines[0].get_ydata() == pytest.approx(sorted(rows["estimate"]))
    plt.close(ax.figure)


@pytest.mark.parametrize("lognormal", [{}, {"price": -1}])
def test_map_estimate_is_quadrature_posterior_mean(lognormal):
    rng = np.random.default_rng(0)
    price = rng.uniform(1, 5, (40, 8, 3))
    utility = -rng.lognormal(0, 0.6, (40, 1, 1)) * price + rng.gumbel(size=price.shape)
    chosen = utility == utility.max(axis=2, keepdims=True)
    price[-1], chosen[-1] = price[0], chosen[0]
    index = np.arange(price.size)
    frame = pd.DataFrame({"person": index // 24, "task": index // 3, "option": index % 3})
    frame = frame.assign(price=price.ravel(), chosen=chosen.ravel())
    data = bg.ChoiceData.from_long(
        frame, task="task", option="option", choice="chosen", person="person"
    )
    model = bg.Logit("price", tastes=bg.RandomTastes(lognormal=lognormal))
    fit = model.fit(data, method="map", seed=1, draws=20)

    (mean, sd), z_scores = fit.summary()["estimate"], np.linspace(-6, 6, 601)
    slopes = mean * np.exp(sd * z_scores) if lognormal else mean + sd * z_scores
    log_likelihood = log_softmax(price[..., None] * slopes, axis=2)[chosen].reshape(40, 8, -1)
    expected = softmax(log_likelihood.sum(axis=1) - z_scores**2 / 2, axis=1) @ slopes
    actual = bg.person_tastes(fit)["estimate"].to_numpy()
    np.testing.assert_allclose(actual, expected, atol=0.01)
    assert actual[-1] == pytest.approx(actual[0])


def test_person_tastes_requires_tastes_and_person_column():
    data = simulate_panel(0, persons=10)
    with pytest.raises(bg.ModelError, match="same tastes"):
        bg.person_tastes(bg.Logit(FORMULA).fit(data, method="map"))
    with pytest.raises(bg.ModelError, match="who chose"):
        bg.person_tastes(
            bg.MixedLogit("price").fit(read_panel(data.frame, person=None), method="map")
        )
