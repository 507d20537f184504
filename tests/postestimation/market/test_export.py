import numpy as np
import openpyxl
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy.special import softmax

import bayes_gpua as bg
from tests.postestimation.respondents import PRODUCTS, get_fit, predict_for_persons


def compute_spreadsheet_shares(table):
    """Apply a logit to the exported columns, whose names are evaluated on each product."""

    def evaluate_factor(name, product):
        if name.endswith("]"):
            attribute, level = name[:-1].split("[")
            return str(product[attribute]) == level
        return product[name]

    columns = table.columns[2 : table.columns.get_loc("outside")]
    utilities = [
        table[columns] @ [evaluate_factor(name, product) for name in columns]
        for product in PRODUCTS.values()
    ]
    return softmax(np.column_stack([*utilities, table["outside"]]), axis=1)


@pytest.mark.parametrize("name", ["logit", "levels"])
def test_pooled_export_reproduces_predicted_shares(name):
    expected = predict_for_persons(get_fit(name), PRODUCTS, [100])[[*PRODUCTS, "none"]]
    assert_allclose(compute_spreadsheet_shares(bg.export_part_worths(get_fit(name)))[5], expected)


def test_export_reproduces_each_persons_shares_at_their_mean_tastes():
    fit = get_fit("mixed traits")
    predictor, mode = fit.predictor(), next(fit.draws("estimate"))
    batches = predictor.integrator.iterate_posterior_nodes(predictor.build_parameter_values(mode))
    tastes = sum((weights[:, None] * nodes).sum(axis=0) for nodes, weights in batches).T
    shares = compute_spreadsheet_shares(bg.export_part_worths(fit))
    table = pd.DataFrame.from_dict(PRODUCTS, orient="index")
    for index in range(3):
        scenario = fit.read(table.assign(id=100 + index, income=1.0 + index), choices=False)
        expected = fit.choice_predictor(scenario).compute_probabilities(mode | {"taste": tastes})
        assert_allclose(shares[index], expected)


def test_slopes_and_level_differences_equal_person_tastes():
    table = bg.export_part_worths(get_fit("mixed")).set_index("person")
    tastes = bg.person_tastes(get_fit("mixed")).pivot(index="person", columns="coefficient")
    assert_allclose(table["price"], tastes["estimate", "w[price]"])
    assert_allclose(table["brand[b]"] - table["brand[=a]"], tastes["estimate", "w[brand[b]]"])
    assert_allclose(table.filter(like="brand").sum(axis=1), 0, atol=1e-12)


def test_root_likelihood_and_segment():
    fit = get_fit("classes")
    table, frame = bg.export_part_worths(fit), fit.data.frame
    assert list(table.columns[[0, 1, -2, -1]]) == ["person", "rlh", "outside", "segment"]
    log_probabilities = np.log(fit.predict()["probability"].to_numpy())[fit.data.counts > 0]
    expected = pd.Series(log_probabilities).groupby(frame["id"].to_numpy()[fit.data.counts > 0])
    assert_allclose(table["rlh"], np.exp(expected.mean()))


def test_zero_centered_ranges_average_100():
    raw, table = (
        bg.export_part_worths(get_fit("mixed"), scale=x) for x in ("raw", "zero-centered")
    )
    ranges = np.ptp(table.filter(like="brand"), axis=1) + table[["size", "price"]].abs() @ [3, 20]
    assert_allclose(ranges, 300)
    expected = raw["outside"] - 2.5 * raw["size"] - 18.75 * raw["price"]
    assert_allclose(table["outside"], expected * table["price"] / raw["price"])


def test_files_keep_labels_as_text(tmp_path):
    frame = get_fit("logit").data.to_frame()
    frame = frame.assign(id="=1+" + frame["id"].astype(str)).rename(columns={"size": "@size"})
    data = get_fit("logit").data.like(frame)
    fit = bg.Logit("`@size` + price").fit(data, method="map", draws=10, seed=1)
    table = bg.export_part_worths(fit, tmp_path / "worths.xlsx")
    sheet = openpyxl.load_workbook(tmp_path / "worths.xlsx").active
    assert [(x.value, x.data_type) for x in (sheet["A2"], sheet["C1"])] == [
        ("=1+100", "s"),
        ("@size", "s"),
    ]
    assert sheet["D2"].value == pytest.approx(table["price"][0])
    bg.export_part_worths(fit, tmp_path / "worths.csv")
    assert pd.read_csv(tmp_path / "worths.csv").loc[0, "person"] == "'=1+100"
    assert "'@size" in pd.read_csv(tmp_path / "worths.csv")


def test_invalid_exports_raise_informative_errors(tmp_path):
    with pytest.raises(bg.ModelError, match="not a sum of part-worths"):
        bg.export_part_worths(get_fit("context"))
    with pytest.raises(bg.ModelError, match="zero-centered"):
        bg.export_part_worths(get_fit("logit"), scale="diffs")
    with pytest.raises(bg.BayesGpuaError, match=r"\.csv or \.xlsx"):
        bg.export_part_worths(get_fit("logit"), tmp_path / "worths.txt")
