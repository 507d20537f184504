import warnings

import pytest

import bayes_gpua as bg


@pytest.fixture(autouse=True)
def ignore_collinearity_warnings():
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*are collinear", bg.FitWarning)
        yield
