import pytest

import bayes_gpua as bg
from tests.models.panel_helpers import generate_panel_frame, read_long_frame


@pytest.fixture(scope="module")
def panel():
    model = bg.Logit("x + y", tastes=bg.LatentClasses(2))
    scenarios = read_long_frame(generate_panel_frame(40, 8), person="who")
    return model.simulate(scenarios, class_share=[0.5, 0.5], w_class=[[2, 1], [-2, 1]], seed=0)
