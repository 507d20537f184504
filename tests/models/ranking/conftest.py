import numpy as np
import pytest


@pytest.fixture(scope="session")
def compute_probabilities():
    """A function of a model, data and parameter values that returns each ranking's probability."""

    def evaluate_model(model, data, **draw):
        model = model.resolve_defaults(data)
        predictor = model.build_predictor(model.build_posterior(data).state, data)
        draw = {name: np.array(value, float) for name, value in draw.items()}
        return np.exp(predictor.compute_log_likelihood(draw))

    return evaluate_model
