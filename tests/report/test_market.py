"""The report's section on the market, against a logit's formulas."""

from dataclasses import replace
from html import unescape

import numpy as np
import pytest

import bayes_gpua as bg
from bayes_gpua.report.market import MarketSection
from tests.report.simulator.test_simulator import simulate_survey

FORMULA = "brand + size + price"


@pytest.fixture(scope="module")
def analysis(survey):
    """The shared analysis, with a logit of a conjoint survey as its best baseline."""
    data = simulate_survey(100, 8)
    fits = survey.analysis.fits | {"logit": bg.Logit(FORMULA).fit(data, method="map", seed=1)}
    changes = {"verdict": "no sign", "rival": "logit", "formula": FORMULA}
    return replace(survey.analysis, data=data, fits=fits, **changes)


def test_valuations_and_demand_follow_coefficients(analysis):
    section, w = (
        MarketSection.from_analysis(analysis, None),
        analysis.fits["logit"].summary()["estimate"],
    )
    valuations = section.build_valuation_table().set_index("Change")["Estimate"].astype(float)
    assert valuations["size"] == pytest.approx(-w["w[size]"] / w["w[price]"], rel=0.05)
    expected = -w["w[brand[C]]"] / w["w[price]"]
    assert valuations["brand: C instead of A"] == pytest.approx(expected, rel=0.05)
    shares = section.compute_demand_curves()["Product 2"]["estimate"]
    slope = np.polyfit(shares.index, np.log(shares / (1 - shares)), 1)[0]
    assert slope == pytest.approx(w["w[price]"], rel=0.05)


def test_page_has_every_part_of_the_section(analysis):
    page = bg.report_html(analysis)
    for text in ("Importances", "Willingness to pay", "Demand curves", "Segment 2 (", "best at C"):
        assert text in page
    with pytest.raises(bg.ModelError, match="must be numbers"):
        bg.report_html(analysis, price="brand")


def test_headline_names_options_by_attributes(survey):
    page = unescape((survey.directory / "report.html").read_text("utf-8"))
    target = survey.analysis.effect.labels[0]
    assert f"(list price {10 + 5 * survey.labels.index(target)}) against" in page
