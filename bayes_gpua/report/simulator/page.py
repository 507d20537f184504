"""Assemble the simulator's page."""

from base64 import b64encode
from collections.abc import Mapping, Sequence
from hashlib import sha256
from importlib.resources import files
from os import PathLike
from pathlib import Path
from typing import Any

from markupsafe import Markup

from bayes_gpua.errors import escape_control_characters, format_truncated_list
from bayes_gpua.io.atomic_write import write_atomically
from bayes_gpua.io.tables import normalize_label
from bayes_gpua.postestimation.market.part_worths import find_collinear_attributes
from bayes_gpua.report.defaults import MAX_PRODUCT_COUNT
from bayes_gpua.report.simulator import part_worths
from bayes_gpua.report.simulator.base_case import (
    BaseCase,
    has_numbers,
    resolve_segments,
)
from bayes_gpua.report.simulator.scenarios import encode_scenarios
from bayes_gpua.report.templates import render_template
from bayes_gpua.results.estimate import require_level
from bayes_gpua.results.fit import Fit

_SCRIPT_NAMES = ("engines.js", "chart.js", "controls.js")


def write_simulator(
    fit: Fit,
    path: str | PathLike[str],
    options: Any = None,
    *,
    price: str | None = None,
    costs: Mapping[str, Any] | None = None,
    rivals: Any = None,
    segments: str | Mapping[str, Any] | None = None,
    levels: Mapping[str, Sequence[Any]] | None = None,
    title: str = "Market simulator",
    level: float = 0.95,
) -> None:
    """Write a market simulator as one HTML file, which works offline and holds no person's id.

    The page shows shares, profit and a demand curve, with intervals. Its shares are those of
    `what_if(fit, options, people=...)`. With random coefficients, "All respondents" are the
    training persons with their own tastes. For a logit, the page sums part-worths and allows any
    scenario. For any other model, it looks up scenarios within a few changes of the base case.

    Args:
        fit: A fit of any choice model.
        path: The file to write or replace.
        options: The base case: one choice set, in any form that `what_if` takes. By default, the
            products of one training task.
        price: The price attribute, for profit and the demand curve. By default "price" or "cost".
        costs: The unit costs, as for `optimize_products`. Without them, the user of a logit's
            page enters each product's cost.
        rivals: The labels of other sellers' products, which earn nothing.
        segments: A column that describes the person, or each segment's name and its `people`
            argument of `what_if`. By default, the latent classes, if the fit has them.
        levels: The levels to offer for any attribute. The default is that of `part_worths`.
        title: The page's heading.
        level: The probability that each interval covers.

    Raises:
        ModelError: If an argument is invalid, or there are over 20 products or 20 segments.
        BayesGpuaError: If `path` cannot be written.
    """
    base = BaseCase.from_fit(fit, options, levels, price, costs, rivals)
    html = render_simulator(base, resolve_segments(fit, segments), title, level)
    write_atomically(Path(path).expanduser().resolve(), html.encode())


def render_simulator(base: BaseCase, segments: dict[str, Any], title: str, level: float) -> str:
    require_level(level)
    markets = [base.market.cross_people(people) for people in segments.values()]
    is_additive = part_worths.has_part_worths(base, markets)
    labels = list(map(_format_label, base.market.labels))
    data = {
        "level": level,
        "attributes": _describe_attributes(base, is_additive),
        "price": None if base.price is None else list(base.levels).index(base.price),
        "hasCosts": base.costs is not None,
        "products": [
            {"name": name, "levels": profile.tolist(), "isOwned": bool(is_owned)}
            for name, profile, is_owned in zip(labels, base.profiles, base.is_owned, strict=False)
        ],
        "outside": labels[-1] if base.market.is_outside.any() else None,
        "maxProductCount": MAX_PRODUCT_COUNT,
        "partWorths": part_worths.encode_part_worths(base, markets) if is_additive else None,
        "scenarios": None if is_additive else encode_scenarios(base, markets, level),
    }
    script = "\n".join((files(__package__) / name).read_text("utf-8") for name in _SCRIPT_NAMES)
    return render_template(
        "simulator/page.html",
        title=title,
        data=data,
        segments=segments,
        fit=base.market.fit,
        collinear=format_truncated_list(find_collinear_attributes(markets[0], base.levels), 20),
        script=Markup(script),
        script_hash=b64encode(sha256(script.encode()).digest()).decode(),
    )


def _describe_attributes(base: BaseCase, is_additive: bool) -> list[dict[str, Any]]:
    training, knots = base.market.training, part_worths.select_knots(base)
    linear, attributes = part_worths.find_linear_attributes(base), []
    for name, values in base.levels.items():
        is_price, is_factor = name == base.price, name in training.factors
        is_interpolated = is_additive and (name in linear or (is_price and is_factor))
        training_levels = training.get_levels(name, base.market.group)
        attribute = {
            "name": _format_label(name),
            "labels": list(map(_format_label, values)),
            "numbers": list(map(float, values)) if has_numbers(values) else None,
            "knots": list(map(float, knots[name])) if is_interpolated else None,
            "isContinuous": is_interpolated and (is_price or len(training_levels) > len(values)),
            "range": None if is_factor else training.get_range(name, base.market.group),
            "costs": base.costs and base.costs[name].tolist(),
        }
        attributes.append(attribute)
    return attributes


def _format_label(label: Any) -> str:
    return escape_control_characters(normalize_label(label))
