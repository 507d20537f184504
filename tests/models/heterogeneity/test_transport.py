"""The derivatives of individuals' posteriors in the population sd, against a fine grid."""

import numpy as np
import pandas as pd
from scipy.special import log_expit, softmax

import bayes_gpua as bg
from bayes_gpua.models.heterogeneity.random_coefficients.marginal_likelihood import (
    compute_transport,
)

PERSON_COUNT, TASK_COUNT = 60, 6


def simulate_panel():
    rng = np.random.default_rng(0)
    difference = rng.normal(size=(PERSON_COUNT, TASK_COUNT))
    is_first = rng.normal(1, 2, (PERSON_COUNT, 1)) * difference > rng.logistic(
        size=difference.shape
    )
    rows = np.arange(2 * difference.size)
    frame = pd.DataFrame(
        {"task": rows // 2, "option": rows % 2, "person": rows // (2 * TASK_COUNT)}
    )
    frame["x"], frame["y"] = (
        np.dstack([difference, 0 * difference]).ravel(),
        np.dstack([is_first, ~is_first]).ravel(),
    )
    data = bg.ChoiceData.from_long(frame, task="task", option="option", choice="y", person="person")
    return data, np.where(is_first, difference, -difference)


def test_transport_tracks_posterior_means_better_than_normal_approximation():
    data, chosen_difference = simulate_panel()
    posterior, grid = bg.MixedLogit("x").build_posterior(data), np.linspace(-7, 7, 1401)
    marginal, point = posterior.marginal, posterior.joint_mode.point
    modes = posterior.individual_modes

    def compute_means(step):
        values = marginal.compute_values(point + step * np.eye(len(point))[0])
        coefficients = values["w"].item() + values["w_sd"].item() * grid
        log_likelihood = log_expit(chosen_difference[..., None] * coefficients).sum(1)
        return softmax(log_likelihood - grid**2 / 2, axis=1) @ grid

    def compute_error(center_jacobian, factor_derivatives):
        whitened = (compute_means(0) - modes.tastes[0]) / modes.factors[:, 0, 0]
        velocity = center_jacobian[:, 0, 0] + factor_derivatives[0][:, 0, 0] * whitened
        return np.std(velocity - (compute_means(1e-4) - compute_means(-1e-4)) / 2e-4)

    normal_error = compute_error(
        marginal.compute_information(point, modes)[1],
        marginal.compute_factor_derivatives(point, modes),
    )
    assert compute_error(*compute_transport(marginal, point, modes)) < 0.5 * normal_error


def test_preconditioner_is_finite_under_degenerate_sd_prior():
    model = bg.MixedLogit("x", priors={"w_sd": bg.LogNormal(1, 1e-12)})
    preconditioner = model.build_posterior(simulate_panel()[0]).build_preconditioner()
    assert np.isfinite(preconditioner(np.ones(2 + PERSON_COUNT))).all()
