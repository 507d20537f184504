"""The simulator's page in a real browser, against `what_if`."""

import numpy as np
import pandas as pd
import pytest

import bayes_gpua as bg
from tests.cli.fixtures import LABELS

pytestmark = pytest.mark.filterwarnings("ignore::bayes_gpua.FitWarning")

PRODUCTS = {
    "basic": {"brand": "A", "size": 1, "price": 10},
    "pro": {"brand": "A", "size": 3, "price": 30},
    "other": {"brand": "B", "size": 2, "price": 20},
}
COSTS = {"brand": {"A": 2, "B": 1, "C": 5}, "size": 3}


def simulate_survey(person_count, task_count, brands="ABC"):
    rng, size = np.random.default_rng(0), person_count * task_count * 4
    rows, price = np.arange(size), rng.choice([10, 20, 30, 40], size)
    person, brand = rows // (4 * task_count), rng.integers(len(brands), size=size)
    frame = pd.DataFrame({"brand": np.array(list(brands))[brand], "price": price})
    frame["size"], frame["task"] = rng.integers(1, 4, size), rows // 4
    frame["person"], frame["region"] = (
        [f"id-{x:04}" for x in person],
        np.where(person % 3, "N", "S"),
    )
    tastes = rng.normal([0.4, 0.5, -0.06], [0.8, 0.3, 0.02], (person_count, 3))[person]
    utility = np.vecdot(tastes, np.column_stack([brand, frame["size"], price])) * (rows % 4 < 3)
    frame["option"] = np.resize(["1", "2", "3", "none"], size)
    choices = (utility + rng.gumbel(size=size)).reshape(-1, 4).argmax(axis=1)
    frame["chosen"] = rows % 4 == choices.repeat(4)
    roles = {"task": "task", "option": "option", "choice": "chosen", "person": "person"}
    return bg.ChoiceData.from_long(frame, outside="none", **roles)


def read_shares(page):
    """Return each row's estimate, lower and upper."""
    script = "rows => rows.map(x => [x.dataset.share, x.dataset.lower, x.dataset.upper])"
    return np.array(page.eval_on_selector_all("#share-rows tr", script), dtype=float)


def read_profit(page):
    return float(page.get_attribute("#profit", "data-per-customer"))


def find_control(page, product, attribute):
    card = page.get_by_role("group", name=product, exact=True)
    return card.locator("label").filter(has_text=attribute).locator("input, select")


def measure_update_seconds(page, select):
    """Return the median CPU time of an update with no cached utilities, including its layout."""
    session, times = page.context.new_cdp_session(page), []
    session.send("Performance.enable", {"timeDomain": "threadTicks"})
    for index in [0, 1, 2, 0, 1, 2]:
        select.evaluate(
            """(select, index) => {
                engine.cache.clear();
                select.selectedIndex = index;
                select.dispatchEvent(new Event("change"));
                return document.body.offsetHeight;
            }""",
            index,
        )
        metrics = session.send("Performance.getMetrics")["metrics"]
        times.append(next(x["value"] for x in metrics if x["name"] == "ThreadTime"))
    return np.median(np.diff(times))


def assert_shares_match(page, fit, products, people=None):
    table = bg.what_if(fit, products, people=people).table
    expected, actual = (
        table[["before", "before_lower", "before_upper"]].to_numpy(),
        read_shares(page),
    )
    np.testing.assert_allclose(actual[:, 0], expected[:, 0], atol=0.001)
    # The page's intervals come from fewer draws.
    assert (np.abs(actual - expected) <= 0.25 * np.ptp(expected, axis=1, keepdims=True)).all()
    return table["before"]


@pytest.fixture(scope="module")
def survey():
    return simulate_survey(60, 8)


@pytest.fixture(scope="module")
def mixed_logit():
    data = simulate_survey(1000, 4)
    return bg.MixedLogit("brand + size + price").fit(data, method="map", draws=500, seed=1)


def test_shares_and_profit_match_python_for_1000_respondents(open_simulator, mixed_logit):
    fit, everyone = mixed_logit, mixed_logit.data.persons
    page = open_simulator(fit, PRODUCTS, costs=COSTS, rivals="other", segments="region")
    assert "id-0" not in page.content()
    assert_shares_match(page, fit, PRODUCTS, everyone)

    find_control(page, "pro", "price").fill("33.5")
    find_control(page, "pro", "brand").select_option(label="C")
    page.get_by_role("button", name="Remove basic").click()
    page.get_by_role("button", name="Add a product").click()
    find_control(page, "Product 3", "size").select_option(label="1")
    pro = {"brand": "C", "size": 3, "price": 33.5}
    products = {"pro": pro, "other": PRODUCTS["other"], "new": pro | {"size": 1}}
    shares = assert_shares_match(page, fit, products, everyone)
    assert read_profit(page) == pytest.approx(
        19.5 * shares["pro"] + 25.5 * shares["new"], rel=0.003
    )
    page.select_option("#segment", label="region: S")
    assert_shares_match(page, fit, products, {"region": "S"})
    cheapest = bg.what_if(fit, products | {"pro": pro | {"price": 10}}, people={"region": "S"})
    text = page.locator("#curve-rows td").first.text_content()
    assert float(text.rstrip("%")) == pytest.approx(100 * cheapest.table["before"]["pro"], abs=0.15)

    assert measure_update_seconds(page, find_control(page, "pro", "brand")) < 0.1


@pytest.mark.parametrize(
    "model",
    [
        bg.Logit("brand * price + size + size:region"),
        bg.Logit("brand + C(size) + np.log(price)", tastes=bg.LatentClasses(2, starts=1)),
    ],
    ids=["interactions", "latent classes"],
)
def test_other_logits_match_python(open_simulator, survey, model):
    fit = model.fit(survey, method="map", draws=300, seed=1)
    page = open_simulator(fit, PRODUCTS, segments=None if model.tastes else "region")
    assert page.get_by_role("button", name="Add a product").is_visible()
    find_control(page, "pro", "brand").select_option(label="C")
    products = PRODUCTS | {"pro": PRODUCTS["pro"] | {"brand": "C"}}
    assert_shares_match(page, fit, products)
    page.select_option("#segment", index=1)
    assert_shares_match(page, fit, products, {"segment": 1} if model.tastes else {"region": "N"})


def test_price_levels_are_interpolated(open_simulator, survey):
    fit = bg.Logit("brand + size + C(price)").fit(survey, method="map", draws=100, seed=1)
    page = open_simulator(fit, PRODUCTS)
    find_control(page, "pro", "price").fill("27.5")
    expected = bg.price_curve(fit, PRODUCTS, target="pro", prices=[27.5, 30]).table["share"]
    assert read_shares(page)[1, 0] == pytest.approx(expected[27.5], abs=0.001)


def test_context_model_shows_python_scenarios(open_simulator):
    fit = bg.GPUA("power + price").fit(bg.datasets.speakers(), method="map", draws=100, seed=1)
    page = open_simulator(fit, ["A", "B", "C"], costs={"power": 0.5}, rivals=["A"])
    assert "cannot separate the effects of power, price" in page.inner_text("main")
    find_control(page, "B", "price").select_option(label="160")
    page.get_by_role("button", name="Remove A").click()
    products = {"B": {"power": 75, "price": 160}, "C": {"power": 100, "price": 160}}
    shares = assert_shares_match(page, fit, products)
    assert read_profit(page) == pytest.approx(122.5 * shares["B"] + 110 * shares["C"])
    assert page.is_visible("#extrapolation")
    find_control(page, "C", "power").select_option(label="150")
    assert find_control(page, "C", "price").locator("option:enabled").count() == 1
    page.get_by_role("button", name="Reset").click()
    assert_shares_match(page, fit, ["A", "B", "C"])


def test_labels_stay_text_by_keyboard_at_phone_width(open_simulator):
    labels = [*LABELS, "</script><i>", "W" * 60]
    fit = bg.Logit("brand + price").fit(simulate_survey(20, 8, labels), method="map", draws=50)
    products = {x: {"brand": x, "price": 20} for x in labels}
    page = open_simulator(fit, products, title=labels[1], segments={labels[1]: "region == 'N'"})
    page.set_viewport_size({"width": 360, "height": 700})
    assert page.inner_text("h1") == labels[1]
    assert page.locator("b, i").count() == 0
    names = page.locator("#share-rows th").all_inner_texts()
    assert names == [x.replace("\x1b", r"\x1b") for x in [*labels, "none"]]
    page.wait_for_timeout(100)
    assert page.evaluate("document.documentElement.scrollWidth") <= 360

    before = read_shares(page)[0, 0]
    for key in ["Tab"] * 7 + ["ArrowUp"]:
        page.keyboard.press(key)
    assert find_control(page, labels[0], "price").input_value() == "21"
    assert read_shares(page)[0, 0] < before
    for key in ["Tab"] * 3 + ["Enter"]:
        page.keyboard.press(key)
    assert len(read_shares(page)) == len(labels)
    assert page.evaluate("document.activeElement.id") == "add"


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"segments": "person"}, "must not contain"),
        ({"segments": ["region"]}, "at most 20 segments"),
        ({"price": "brand"}, "must be numbers"),
        ({"price": "prize"}, "Did you mean 'price'"),
        ({"rivals": "others"}, "no option 'others'"),
        ({"options": {"a": PRODUCTS["pro"] | {"price": np.nan}}}, "'a' has no valid price"),
        ({"level": 95}, "level"),
    ],
)
def test_invalid_argument_writes_nothing(survey, tmp_path, settings, message):
    fit = bg.Logit("brand + size + price").fit(survey, method="map", draws=10)
    with pytest.raises(bg.ModelError, match=message):
        bg.write_simulator(fit, tmp_path / "simulator.html", **{"options": PRODUCTS} | settings)
    assert not list(tmp_path.iterdir())
