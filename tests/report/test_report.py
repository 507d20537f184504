import re
from base64 import b64decode
from dataclasses import replace
from html import unescape
from xml.etree import ElementTree

import numpy as np
import pandas as pd
import pytest

import bayes_gpua as bg
from bayes_gpua.report import content

SECTIONS = ["finding", "data", "comparison", "recommendation", "checks"]
SECTIONS += ["coefficients", "diagnostics"]
INSPECTOR = """({
  sections: [...document.querySelectorAll("section")].map(x => x.id),
  drawn: [...document.images].map(x => x.complete && x.naturalWidth > 0),
  narrowest: Math.min(...[...document.images].map(x => x.width)),
  injected: document.querySelectorAll("#x, script").length,
  overflow: document.documentElement.scrollWidth - document.documentElement.clientWidth,
  background: getComputedStyle(document.querySelector(".cards div")).backgroundColor,
  text: document.body.innerText,
})"""


@pytest.fixture(scope="module")
def page(survey):
    return (survey.directory / "report.html").read_text(encoding="utf-8")


def extract_figure_text(page):
    figures = re.findall(r'src="data:image/svg\+xml;base64,([^"]+)"', page)
    return "".join("".join(ElementTree.fromstring(b64decode(x)).itertext()) for x in figures)


def test_first_section_states_the_effect(survey, page):
    effect, opening = survey.analysis.effect, unescape(page[: page.index('id="data"')])
    assert survey.analysis.headline in opening
    assert f"{100 * effect.estimate:+.1f} points" in opening
    assert f"95% interval {100 * effect.lower:+.1f} to {100 * effect.upper:+.1f}" in opening


def test_inconclusive_verdict_omits_sign_probability(survey, page):
    assert "over 99%" in page
    inconclusive_page = bg.report_html(replace(survey.analysis, verdict="cannot tell"))
    assert "Not established" in inconclusive_page and "over 99%" not in inconclusive_page


def test_page_is_self_contained(page):
    assert all(x.startswith("data:") for x in re.findall(r'(?:src|href)="([^"]*)"', page))
    assert not re.search(r"<script|<link|url\(|@import", page)


def test_page_omits_ids_unused_columns_and_paths(survey, page):
    full_text = page + extract_figure_text(page)
    assert not [
        x for x in ("example.org", "email", "id-0", str(survey.file.parent)) if x in full_text
    ]


def test_choice_set_table_omits_person_columns(survey):
    data = survey.analysis.data
    data = replace(data, frame=data.frame.assign(income=1000.0 * data.task_of_row))
    fit = bg.Logit("`list price` + income:`list price`").fit(data, method="map")
    choice_set = data.frame.loc[:2, ["plan", "list price", "income"]]
    table = content.build_choice_set_table(
        replace(survey.analysis, fits={"GP_UA": fit}, line_up=choice_set)
    )
    assert list(table.columns) == ["plan", "list price"]


def test_figures_contain_labels_verbatim(survey, page):
    assert all(label in extract_figure_text(page) for label in [*survey.labels[:3], "日本 é"])


def test_report_renders_when_context_is_not_identified():
    rng = np.random.default_rng(0)
    table = pd.DataFrame(
        {"x_a": rng.normal(size=60), "x_b": rng.normal(size=60), "y": ["a", "b"] * 30}
    )
    data = bg.ChoiceData.from_wide(table, options=["a", "b"], choice="y")
    analysis = bg.analyze(data, "x", method="map", seed=1, draws=200, progress=False)
    page = bg.report_html(analysis)
    assert "no task offers more than two options" in page
    assert "Effect size" not in page


def test_page_renders_in_browser_at_phone_width(survey, browser):
    tab = browser.new_page(viewport={"width": 380, "height": 700}, offline=True)
    tab.goto((survey.directory / "report.html").as_uri())
    rendered = tab.evaluate(INSPECTOR)
    assert rendered["sections"] == SECTIONS
    assert len(rendered["drawn"]) >= 3 and all(rendered["drawn"])
    assert (rendered["injected"], rendered["overflow"]) == (0, 0)
    assert rendered["narrowest"] >= 500, "the figures' text is too small to read"
    assert rendered["background"] == "rgb(244, 246, 248)"
    assert all(label.replace("\x1b", r"\x1b") in rendered["text"] for label in survey.labels)


def test_check_table_starts_with_gpua_and_best_baseline(survey, page):
    checks = page[page.index('id="checks"') : page.index('id="coefficients"')]
    assert re.findall('<th scope="col">(.*?)</th>', checks)[1:3] == ["GP_UA", survey.analysis.rival]


def test_collinearity_note_for_added_constants_has_no_remedy(survey, page):
    assert "collinear" in [note.kind for note in survey.analysis.fits["logit with constants"].notes]
    assert "constants are collinear with the attributes" in page
    assert "Drop one" not in page
