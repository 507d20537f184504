import unicodedata
import warnings
from itertools import pairwise

import pytest
from hypothesis import given
from hypothesis import strategies as st

import bayes_gpua as bg

NAMES = ["007", "Zürich: is_legacy town", "a, b", "#4"]


def format_preflib(ballots, *, is_legacy, metadata=""):
    """Format (count, tiers) pairs, with items numbered from 1, as a PrefLib file."""

    def format_order(tiers):
        return ",".join(str(x[0]) if len(x) == 1 else f"{{{','.join(map(str, x))}}}" for x in tiers)

    voters = sum(count for count, _ in ballots)
    if is_legacy:
        header = ["4", *(f"{i},{x} " for i, x in enumerate(NAMES, 1))]
        header.append(f"{voters},{voters},{len(ballots)}")
    else:
        header = [f"# NUMBER VOTERS: {voters}{metadata}"]
        header += [f"# ALTERNATIVE NAME {i}: {x}" for i, x in enumerate(NAMES, 1)]
    return "\n".join(
        [*header, *(f"{n}{',' if is_legacy else ': '}{format_order(x)}" for n, x in ballots), ""]
    )


@pytest.fixture(scope="module")
def read_text(tmp_path_factory):
    directory = tmp_path_factory.mktemp("preflib")

    def read_text(text, name="votes.toi", **arguments):
        (directory / name).write_bytes(text if isinstance(text, bytes) else text.encode())
        return bg.read_preflib(directory / name, **arguments)

    return read_text


@st.composite
def draw_ballot(draw):
    items = draw(st.permutations([1, 2, 3, 4]))[: draw(st.integers(2, 4))]
    cuts = sorted({0, len(items), *draw(st.sets(st.integers(1, len(items))))})
    return draw(st.integers(1, 500)), [items[a:b] for a, b in pairwise(cuts)]


@given(st.lists(draw_ballot(), min_size=1, max_size=6), st.booleans(), st.booleans())
def test_current_and_legacy_formats_round_trip(read_text, votes, is_legacy, is_from_windows):
    text = format_preflib(votes, is_legacy=is_legacy)
    if is_from_windows:
        text = "\ufeff" + text.replace("\n", " \r\n") + "\r\n"
    expected = bg.RankingData.from_orders(
        [[{NAMES[i - 1] for i in tier} for tier in tiers] for _, tiers in votes],
        counts=[count for count, _ in votes],
        partial="subset",
    )
    data = read_text(text, partial="subset")
    assert data.items.tolist() == NAMES
    assert data.fingerprint() == expected.fingerprint()


@given(st.booleans(), st.integers(0, 200), st.integers(0, 3), st.text("019,:{}# x\n-.", max_size=3))
def test_corrupted_file_is_read_or_raises_choice_data_error(
    read_text, is_legacy, index, deleted_count, insertion
):
    text = format_preflib([(3, [[1], [2, 3], [4]]), (12, [[4], [1]])], is_legacy=is_legacy)
    index %= len(text)
    try:
        with warnings.catch_warnings(action="ignore", category=bg.DataWarning):
            data = read_text(
                text[:index] + insertion + text[index + deleted_count :], partial="subset"
            )
    except bg.ChoiceDataError as error:
        assert str(error).startswith("votes.toi")
    else:
        assert len(data.items) <= 4 and data.n_rankings <= 2


@pytest.mark.parametrize("is_legacy", [False, True])
def test_malformed_file_error_names_the_cause(read_text, is_legacy):
    text = format_preflib(
        [(3, [[1], [2], [3], [4]]), (12, [[4], [1], [3], [2]])], is_legacy=is_legacy
    )
    for corrupted, message in [
        (text.rsplit("\n", 2)[0], "truncated"),
        (text[:-3], "Line . lacks some items"),
        (text.replace("3,2\n", "3,9\n"), "item 9"),
        (text.replace("3,2\n", "3,3\n"), "twice"),
        (text.replace("3,2\n", "{3,2\n"), "Line . reads"),
        (text.encode("cp1252"), "UTF-8"),
        ("", "empty"),
    ]:
        with pytest.raises(bg.ChoiceDataError, match=message):
            read_text(corrupted, "votes.soc")
    with pytest.raises(bg.ChoiceDataError, match="holds no orders"):
        read_text(text, "votes.wmd")


def test_imbued_ballot_is_unranked_not_tied(read_text):
    votes = [(5, [[2], [1, 3, 4]])]
    assert read_text(format_preflib(votes, is_legacy=False)).tie_sizes == (3,)
    imbued = read_text(
        format_preflib(votes, is_legacy=False, metadata="\n# MODIFICATION TYPE: imbued")
    )
    top = read_text(format_preflib([(5, [[2]])], is_legacy=False), partial="top")
    explicit = read_text(format_preflib(votes, is_legacy=True), partial="top")
    assert imbued.fingerprint() == top.fingerprint() == explicit.fingerprint()


def test_item_names_are_unicode_normalized(read_text):
    text = unicodedata.normalize(
        "NFD", format_preflib([(1, [[1], [2], [3], [4]])], is_legacy=False)
    )
    assert read_text(text).items.tolist() == NAMES


def test_duplicate_item_names_get_their_number(read_text):
    text = format_preflib([(1, [[1], [2], [3], [4]])], is_legacy=False).replace("#4", "007")
    assert read_text(text).items[[0, 3]].tolist() == ["007 (1)", "007 (4)"]


def test_public_files_have_expected_totals(data_dir, netflix, dots):
    assert (netflix.n_choices, netflix.items[3]) == (588, "Mission: Impossible II")
    assert (dots.n_choices, dots.items.tolist()) == (795, ["200", "203", "206", "209"])
    skaters = bg.read_preflib(data_dir / "preflib" / "skaters.toc")
    assert (skaters.n_choices, len(skaters.items), skaters.tie_sizes) == (9, 30, (2,))
    with pytest.raises(bg.ChoiceDataError, match="partial="):
        bg.read_preflib(data_dir / "preflib" / "cities.soi")
    cities = bg.read_preflib(data_dir / "preflib" / "cities.soi", partial="subset")
    assert (cities.n_choices, set(cities.sizes)) == (392, {6})
