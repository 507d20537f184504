import numpy as np
import pandas as pd
import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st

import bayes_gpua as bg
from bayes_gpua import RankingData

LONG = pd.DataFrame(
    {
        "who": ["x"] * 6 + ["y"] * 3,
        "round": [1, 1, 1, 2, 2, 2, 1, 1, 1],
        "tea": list("abcabcabc"),
        "position": [1, 2, 3, 3, 1, 2, 2, 2, 1],
        "price €": [1.0, 2, 3] * 3,
    }
)
COLUMNS = {"ranking": "round", "item": "tea", "rank": "position", "person": "who"}


def format_rankings(data):
    """Format each ranking as `a b=c (d e)`, with unranked items in parentheses."""
    tiers = pd.Series(data.items[data.item_of_row].astype(str)).groupby(data.first_of_tier)
    texts = {
        row: f"({' '.join(sorted(x))})" if data.is_unranked[row] else "=".join(sorted(x))
        for row, x in tiers
    }
    return pd.Series(texts).groupby(data.ranking_of_row[list(texts)]).agg(" ".join).tolist()


def test_every_layout_gives_the_same_rankings():
    ranks = pd.DataFrame({"c": [3, 2, 1], "a": [1, 3, 2.5], "b": [2, 1, 2.5]})
    for data in (
        RankingData.from_orders([list("abc"), tuple("bca"), ["c", {"b", "a"}]]),
        RankingData.from_long(LONG, **COLUMNS),
        RankingData.from_long(pl.from_pandas(LONG), **COLUMNS),
        RankingData.from_long(LONG.convert_dtypes(dtype_backend="pyarrow"), **COLUMNS),
        RankingData.from_long(LONG.astype({"tea": "category", "position": str}), **COLUMNS),
        RankingData.from_long(LONG.rename(columns=str.upper), **COLUMNS),
        RankingData.from_ranks(ranks),
    ):
        assert format_rankings(data) == ["a b c", "b c a", "c a=b"]
        assert (data.n_choices, data.tie_sizes) == (3, (2,))


@given(st.data())
def test_rankings_are_invariant_to_row_order(source):
    row = st.lists(st.integers(1, 5) | st.none(), min_size=5, max_size=5)
    rows = source.draw(st.lists(row.filter(lambda x: x.count(None) < 4), min_size=1, max_size=6))
    wide = pd.DataFrame(rows, columns=list("abcde"), dtype=float)
    expected = [
        " ".join("=".join(tier.index) for _, tier in line.groupby(line))
        for _, line in wide.iterrows()
    ]
    by_column = RankingData.from_ranks(wide, items=list("abcde"), partial="subset")
    assert format_rankings(by_column) == expected
    long = wide.reset_index().melt("index").iloc[source.draw(st.permutations(range(wide.size)))]
    data = RankingData.from_long(
        long, ranking="index", item="variable", rank="value", partial="subset"
    )
    assert format_rankings(data.subset(np.argsort(data.line_ups.tasks))) == expected
    reread = RankingData.from_long(
        data.to_frame(), ranking="index", item="variable", rank="rank", partial="subset"
    )
    assert reread.fingerprint() == data.fingerprint()


def test_incomplete_orders_require_partial():
    orders = [["a", "b"], ["c", "d", "a"]]
    with pytest.raises(bg.ChoiceDataError, match=r'(?s)2 rankings.*partial="top".*"subset"'):
        RankingData.from_orders(orders)
    assert format_rankings(RankingData.from_orders(orders, partial="top")) == [
        "a b (c d)",
        "c d a b",
    ]
    assert format_rankings(RankingData.from_orders(orders, partial="subset")) == ["a b", "c d a"]
    top = RankingData.from_orders([["b"]], partial="top", items="abc")
    assert format_rankings(top) == ["b (a c)"]


def test_top_of_shown_separates_blank_ranks_from_absent_rows():
    table = pd.DataFrame({"r": [1, 1, 1, 2, 2], "i": list("abccd"), "k": [None, 1, None, 2, 1]})
    names = {"ranking": "r", "item": "i", "rank": "k"}
    assert format_rankings(RankingData.from_long(table, **names, partial="top of shown")) == [
        "b (a c)",
        "d c",
    ]
    with pytest.raises(bg.ChoiceDataError, match="top of shown"):
        RankingData.from_long(table, **names, partial="top")


def test_appended_rows_inherit_item_and_person_attributes():
    table = LONG.assign(age=[30] * 6 + [50] * 3, noise=range(9)).query("position == 1")
    table = pd.concat([table, LONG.iloc[[1]].assign(age=30, noise=99)])
    frame = RankingData.from_long(table, **COLUMNS, partial="top").frame
    assert (frame["price €"] == frame["tea"].map({"a": 1, "b": 2, "c": 3}).astype(float)).all()
    assert (frame["age"] == frame["who"].map({"x": 30, "y": 50})).all()
    assert frame["noise"].isna().sum() == 5


def test_available_column_replaces_partial():
    table = LONG.assign(on=[1, 1, 0] + [1] * 6)
    with pytest.raises(bg.ChoiceDataError, match="unavailable item is ranked"):
        RankingData.from_long(table, **COLUMNS, available="on")
    table.loc[2, ["position", "price €"]] = np.nan
    assert format_rankings(RankingData.from_long(table, **COLUMNS, available="on"))[0] == "a b"


def test_ambiguous_ranks_or_orders_are_rejected():
    numbers = pd.DataFrame([[2, 3, 1]], columns=["P1", "P2", "P3"])
    assert format_rankings(RankingData.from_ranks(numbers)) == ["P3 P1 P2"]
    assert format_rankings(RankingData.from_orders(numbers.to_numpy())) == ["2 3 1"]
    with pytest.raises(bg.ChoiceDataError, match="ranks or orders"):
        RankingData.from_orders(numbers)
    positions = numbers.set_axis(["Rank 1", "Rank 2", "Rank 3"], axis="columns")
    assert format_rankings(RankingData.from_orders(positions)) == ["2 3 1"]
    with pytest.raises(bg.ChoiceDataError, match="positions or items"):
        RankingData.from_ranks(positions)
    with pytest.raises(bg.ChoiceDataError, match="consecutive integers"):
        RankingData.from_ranks({"id": [1, 2, 3, 4], "a": [1] * 4, "b": [2] * 4, "c": [3] * 4})


def test_trailing_blanks_in_orders_are_ignored():
    ballots = pd.DataFrame({"first": [7, 9], "second": [8, np.nan], "third": [9, np.nan]})
    assert format_rankings(RankingData.from_orders(ballots, partial="top")) == ["7 8 9", "9 (7 8)"]


def test_pairs_and_mappings_preserve_counts():
    table = {"w": ["a", "b", "a"], "l": ["b", "c", "c"], "t": ["no", "yes", "no"], "n": [3, 2, 0]}
    data = RankingData.from_pairs(table, winner="w", loser="l", tie="t", count="n")
    assert (format_rankings(data), data.n_choices) == (["a b", "b=c"], 5)
    assert RankingData.from_orders({("a", "b"): 4, ("b", "a"): 1}).counts.tolist() == [4, 1]


def test_best_and_worst_accept_flags_or_labels(best_worst):
    flags = {"q": [1] * 4, "item": list("abcd"), "b": [0, 0, 1, 0], "w": ["yes", "no", "no", "no"]}
    data = RankingData.from_best_worst(flags, ranking="q", item="item", best="b", worst="w")
    assert (
        format_rankings(data) == format_rankings(best_worst([("abcd", "c", "a")])) == ["c (b d) a"]
    )
    with pytest.raises(bg.ChoiceDataError, match="same item is best and worst"):
        best_worst([("abcd", "c", "c")])
    with pytest.raises(bg.ChoiceDataError, match="exactly one item"):
        RankingData.from_best_worst(
            flags | {"b": [0, 1, 1, 0]}, ranking="q", item="item", best="b", worst="w"
        )


@pytest.mark.parametrize(
    ("change", "settings", "message"),
    [
        ({"position": [0, 1, 2] * 3}, {}, "count from 1"),
        ({"position": [1, 2, 99] * 3}, {}, "with only 3 items"),
        ({"position": [1, 2, "DNF"] * 3}, {}, "'DNF', not a number"),
        ({"position": [1, None, 3] * 3}, {"partial": "top"}, "skip a position"),
        ({"tea": list("aacabcabc")}, {}, "repeated.*round = 1 of who x"),
        ({}, {"person": None}, "pass person="),
        ({}, {"rank": "positon"}, "Did you mean 'position'"),
        ({}, {"partial": "subsets"}, "Did you mean 'subset'"),
        ({"n": [1, 2, 1] * 3}, {"count": "n"}, "differs between items"),
        ({"n": 0.5}, {"count": "n"}, "whole number"),
    ],
)
def test_invalid_table_error_names_the_cause(change, settings, message):
    with pytest.raises(bg.ChoiceDataError, match=f"(?s){message}"):
        RankingData.from_long(LONG.assign(**change), **COLUMNS | settings)


@pytest.mark.parametrize(
    ("orders", "settings", "message"),
    [
        (["a", "b"], {}, "list of items"),
        ([{"a": 1, "b": 2}], {}, "from_ranks"),
        ([], {}, "no orders"),
        ([[1, 2, 2]], {}, "repeated"),
        ([["a", None, "b"]], {}, "blank"),
        ([["a", "bb"]], {"items": ["a", "b"]}, "Did you mean 'b'"),
        ([["a", "b"]], {"counts": [1, 2]}, "each of the 1 orders"),
        ([range(5001)], {}, "limit of 5,000"),
        ([[0]] * 5000, {"items": range(5000), "partial": "top"}, "limit of 20,000,000"),
    ],
)
def test_invalid_order_error_names_the_cause(orders, settings, message):
    with pytest.raises(bg.ChoiceDataError, match=message):
        RankingData.from_orders(orders, **settings)


def test_ranking_without_comparison_is_dropped_with_a_warning():
    with pytest.warns(bg.DataWarning, match=r"1 ranking \(ranking = 1\)"):
        assert RankingData.from_orders([["a", "b"], ["a"]], partial="subset").n_choices == 1


def test_attributes_join_by_label():
    data = RankingData.from_orders([list("cab")])
    table = pd.DataFrame({"item": list("bca"), "x": [2, 3, 1]})
    assert data.with_attributes(table).frame["x"].tolist() == [3, 1, 2]
    with pytest.raises(bg.ChoiceDataError, match="one row for item 'a'"):
        data.with_attributes(table[:2])
