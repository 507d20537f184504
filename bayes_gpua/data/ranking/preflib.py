"""Read PrefLib's ordinal preference files, in the current or the legacy format."""

import os
import re
import unicodedata
from collections import Counter
from dataclasses import replace
from pathlib import Path

from bayes_gpua.data.ranking.ranking_data import RankingData
from bayes_gpua.errors import ChoiceDataError
from bayes_gpua.io.table_reader import check_file_size, require_file

_NON_ORDINAL_TYPES = ("cat", "wmd", "pwg", "tog", "mjg", "wmg")
_NUMBER = r"\s*\d{1,15}\s*"
_TIER = rf"(?:{_NUMBER}|\s*\{{(?:{_NUMBER}(?:,{_NUMBER})*|\s*)\}}\s*)"
_ORDER = rf"({_NUMBER})[:,]((?:{_TIER}(?:,{_TIER})*)?)[\s,]*"

type _Line = tuple[int, str]  # The line number and the text.
# The item names by item number, the other metadata by key, and the lines that hold orders.
type _Sections = tuple[dict[int, str], dict[str, str], list[_Line]]


def read_preflib(path: str | os.PathLike[str], *, partial: str | None = None) -> RankingData:
    """Read a PrefLib `.soc`, `.soi`, `.toc` or `.toi` file.

    Args:
        path: The file, in PrefLib's current or legacy format.
        partial: The meaning of an incomplete order, which the format leaves unspecified: "top" if
            the omitted items rank below the others, as on a ballot, or "subset" if they were not
            offered. With "top", a tie for the last position is also read as unranked.

    Returns:
        The rankings, with items labelled by their names in the header.

    Raises:
        ChoiceDataError: If the file is missing, too large, malformed or inconsistent with its
            header, or if it has incomplete orders and `partial` is None.
    """
    path = Path(path).expanduser()
    require_file(path)
    check_file_size(path.stat().st_size)
    try:
        return _parse_file(path.read_text(encoding="utf-8-sig"), path.suffix[1:], partial)
    except UnicodeError:
        raise ChoiceDataError(f"{path.name} is not UTF-8 text. Save it as UTF-8.") from None
    except ChoiceDataError as error:
        raise ChoiceDataError(f"{path.name}: {error}") from None


def _parse_file(text: str, suffix: str, partial: str | None) -> RankingData:
    lines = [(n, line.strip()) for n, line in enumerate(text.split("\n"), 1) if line.strip()]
    if not lines:
        raise ChoiceDataError("The file is empty. Download it again.")
    parse_header = _parse_header if lines[0][1].startswith("#") else _parse_legacy_header
    names, metadata, lines = parse_header(lines)
    if (data_type := metadata.get("DATA TYPE", suffix).lower()) in _NON_ORDINAL_TYPES:
        raise ChoiceDataError(f"A {data_type} file holds no orders. Use soc, soi, toc or toi.")
    ballots = [_parse_order(line, names, data_type) for line in lines]
    counts, orders = [count for count, _ in ballots], [order for _, order in ballots]
    totals = {"ALTERNATIVES": len(names), "VOTERS": sum(counts), "UNIQUE ORDERS": len(orders)}
    for key, actual in totals.items():
        if (expected := metadata.get(f"NUMBER {key}")) and expected != str(actual):
            raise ChoiceDataError(
                f"The header declares {expected!r} {key.lower()}, but the file holds {actual}. It "
                "may be truncated: download it again, or correct the header."
            )

    data = RankingData.from_orders(orders, partial=partial, items=names, counts=counts)
    # In an "imbued" file, PrefLib has completed each ballot by tying its omitted candidates.
    if partial == "top" or metadata.get("MODIFICATION TYPE", "").lower() == "imbued":
        is_last = data.place_of_row + data.tier_size == len(data.items)
        is_omitted = is_last & (data.tier_size > 1) & (data.place_of_row > 0)
        data = replace(data, is_unranked=data.is_unranked | is_omitted)
    name_counts = Counter(names.values())
    labels = [x if x and name_counts[x] == 1 else f"{x} ({n})".strip() for n, x in names.items()]
    items = data.frame["item"].cat.rename_categories(labels)
    return replace(data, frame=data.frame.assign(item=items))


def _parse_header(lines: list[_Line]) -> _Sections:
    names: dict[int, str] = {}
    metadata = {}
    for line_number, text in lines:
        if text.startswith("#"):
            key, _, value = text[1:].partition(":")
            key = " ".join(key.upper().split())
            if match := re.fullmatch(r"ALTERNATIVE NAME (\d+)", key):
                _add_name(names, line_number, match[1], value)
            else:
                metadata[key] = value.strip()
    if not names:
        raise ChoiceDataError("No line such as '# ALTERNATIVE NAME 1: ...' names the items.")
    return names, metadata, [line for line in lines if not line[1].startswith("#")]


def _parse_legacy_header(lines: list[_Line]) -> _Sections:
    """Parse the item count, one line per item, and the numbers of voters, votes and orders."""
    names: dict[int, str] = {}
    item_count = int(_match_line(rf"({_NUMBER})[\s,]*", lines[0], "# FILE NAME: ...")[0])
    if len(lines) < item_count + 2:
        raise ChoiceDataError(f"The file ends within its {item_count:,} items. Download it again.")
    for line in lines[1 : item_count + 1]:
        _add_name(names, line[0], *_match_line(rf"({_NUMBER}),(.*)", line, "1,name"))
    pattern = rf"{_NUMBER},({_NUMBER}),({_NUMBER})[\s,]*"
    voters, orders = _match_line(pattern, lines[item_count + 1], "voters,votes,orders")
    metadata = {"NUMBER VOTERS": voters.strip(), "NUMBER UNIQUE ORDERS": orders.strip()}
    return names, metadata, lines[item_count + 2 :]


def _add_name(names: dict[int, str], line_number: int, item: str, name: str) -> None:
    if int(item) in names:
        raise ChoiceDataError(f"Line {line_number} names item {int(item)} again. Renumber it.")
    names[int(item)] = unicodedata.normalize("NFC", " ".join(name.replace("\0", "").split()))


def _parse_order(line: _Line, names: dict[int, str], data_type: str) -> tuple[int, list[list[int]]]:
    count, text = _match_line(_ORDER, line, "12: 3,1,{2,4}")
    tiers = [list(map(int, re.findall(r"\d+", tier))) for tier in re.findall(r"\{.*?\}|\d+", text)]
    items = [item for tier in tiers for item in tier]
    if unknown := set(items) - names.keys():
        problem = f"holds item {min(unknown)}, which the header does not name"
    elif len(set(items)) < len(items):
        problem = "lists an item twice"
    elif data_type in ("soc", "toc") and len(items) < len(names):
        problem = f"lacks some items, but the orders of a {data_type} file must be complete"
    else:
        return int(count), tiers
    raise ChoiceDataError(f"Line {line[0]} {problem}. Correct it, or download the file again.")


def _match_line(pattern: str, line: _Line, example: str) -> tuple[str, ...]:
    if (match := re.fullmatch(pattern, line[1])) is None:
        raise ChoiceDataError(
            f"Line {line[0]} reads {line[1][:60]!r}, but PrefLib's format expects a line such as "
            f"{example!r}. Correct it; for an ordinary table, use read_table."
        )
    return match.groups()
