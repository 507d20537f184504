"""The report's section on the market: importances, willingness to pay, demand and segments."""

import warnings
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from bayes_gpua.analysis.model_sequence import GP_UA
from bayes_gpua.analysis.result import CONTEXT, Analysis
from bayes_gpua.errors import BayesGpuaError, FitWarning
from bayes_gpua.io.tables import parse_numbers
from bayes_gpua.models.choice.logit import Logit
from bayes_gpua.models.heterogeneity.tastes import LatentClasses
from bayes_gpua.postestimation.answer import build_interval_columns
from bayes_gpua.postestimation.market.part_worths import Importances, importances, part_worths
from bayes_gpua.postestimation.market.willingness_to_pay import willingness_to_pay
from bayes_gpua.postestimation.simulator.market import Market
from bayes_gpua.postestimation.simulator.scenarios import Scenarios
from bayes_gpua.postestimation.simulator.training_summary import TrainingSummary
from bayes_gpua.report.content import format_cell, format_number
from bayes_gpua.report.defaults import resolve_price, select_products
from bayes_gpua.results.fit import Fit

_MAX_CURVE_COUNT = 6
_PRICE_COUNT = 9
_CLASS_COUNT = 4
_MIN_CLASS_SHARE = 0.03
_MIN_PERSON_COUNT = 30
_DRAW_COUNT = 200


@dataclass(frozen=True)
class MarketSection:
    """Each result is None, or empty, if the data do not identify it.

    Attributes:
        model_name: GP_UA if the verdict is "context", and otherwise the best baseline.
        fit: That model's fit, thinned to keep the report quick.
        price: The price attribute, or None.
    """

    analysis: Analysis
    model_name: str
    fit: Fit
    price: str | None
    level: float

    @classmethod
    def from_analysis(cls, analysis: Analysis, price: str | None) -> MarketSection:
        name = GP_UA if analysis.verdict == CONTEXT else analysis.rival
        fit, level = _thin_draws(analysis.fits[name]), analysis.checks[name].level
        return cls(analysis, name, fit, resolve_price(TrainingSummary.from_fit(fit), price), level)

    @cached_property
    def importances(self) -> Importances | None:
        result = _call_if_identified(importances, self.fit, self.products, level=self.level)
        return result if result is not None and len(result.table) > 1 else None

    @cached_property
    def valued_product(self) -> Any:
        """The product of median price, whose compensating prices extrapolate least."""
        order = parse_numbers(self.products[self.price]).argsort(kind="stable")
        return self.products[self.fit.data.roles.option].iloc[order[(len(order) - 1) // 2]]

    def build_valuation_table(self) -> pd.DataFrame | None:
        if self.price is None:
            return None
        settings = {"price": self.price, "target": self.valued_product, "level": self.level}
        result = _call_if_identified(willingness_to_pay, self.fit, self.products, **settings)
        if result is None:
            return None
        training, titles = TrainingSummary.from_fit(self.fit), dict[str, str]()
        for name in training.factors:
            first, *others = training.get_levels(name)
            titles |= {f"{name}[{x}]": f"{name}: {x} instead of {first}" for x in others}
        table = result.table.rename(index=titles)
        is_ill_defined = table[["demand_rises", "not_unique"]].max(axis=1) >= 0.05
        names = [f"{x} (ill-defined)" if flag else x for x, flag in is_ill_defined.items()]
        texts = table[["estimate", "lower", "upper"]].map(format_number).rename(columns=str.title)
        return texts.set_axis(names).reset_index(names="Change")

    @cached_property
    def products(self) -> pd.DataFrame:
        return select_products(self.fit)

    def build_product_table(self) -> pd.DataFrame:
        option = self.fit.data.roles.option
        return self.products.map(format_cell).rename(columns={option: "Product"})

    def compute_demand_curves(self) -> dict[Any, pd.DataFrame]:
        """Tabulate each product's share, with its interval, by its own price."""
        if (price := self.price) is None:
            return {}
        market = Market.from_fit(self.fit, self.products, None, price)
        labels = self.products[self.fit.data.roles.option].tolist()[:_MAX_CURVE_COUNT]
        prices = np.linspace(*market.training.get_range(price, market.group), _PRICE_COUNT)
        market = market.subsample_tasks(len(labels) * len(prices))
        is_target = np.array([market.build_row_mask(label) for label in labels])
        values = np.where(is_target[:, None], prices[:, None], market.get_numbers(price))
        scenarios = Scenarios(market, columns={price: values.reshape(-1, len(market.frame))})
        if not scenarios.is_change_identified:
            return {}
        shares, draws = scenarios.evaluate_draws(scenarios.predict_shares)
        curves = {}
        for index, label in enumerate(labels):
            rows = slice(index * len(prices), (index + 1) * len(prices))
            columns = build_interval_columns(
                "estimate", shares[rows, index], draws[:, rows, index], self.level
            )
            curves[label] = pd.DataFrame(columns, pd.Index(prices, name=price))
        return curves

    def build_segment_table(self) -> pd.DataFrame | None:
        """Tabulate each latent class's size, and each attribute's importance and best level."""
        if (fit := self._fit_classes()) is None:
            return None
        shares, columns = fit.average(lambda draw: draw["class_share"]), {}
        for index in np.flatnonzero(shares >= _MIN_CLASS_SHARE).tolist():
            result = _call_if_identified(
                part_worths, fit, self.products, people={"segment": index + 1}
            )
            if result is None:
                return None
            worths = result.table["estimate"].groupby(level="attribute", sort=False)
            ranges = worths.max() - worths.min()
            cells = {
                name: f"{ranges[name] / ranges.sum():.0%}, best at {format_cell(level)}"
                for name, level in worths.idxmax()
            }
            columns[f"Segment {index + 1} ({shares[index]:.0%})"] = cells
        return pd.DataFrame(columns).reset_index(names="Attribute") if len(columns) > 1 else None

    def _fit_classes(self) -> Fit | None:
        """Return a latent class fit from the analysis, or else fit one to a panel."""
        analysis, data = self.analysis, self.analysis.data
        for fit in analysis.fits.values():
            if "class_share" in fit.found.posterior:
                return _thin_draws(fit)
        if not data.is_panel or data.persons is None or len(data.persons) < _MIN_PERSON_COUNT:
            return None
        model = Logit(analysis.formula, tastes=LatentClasses(_CLASS_COUNT))
        settings = {"method": "map", "seed": analysis.seed, "draws": _DRAW_COUNT, "progress": False}
        with warnings.catch_warnings(action="ignore", category=FitWarning):
            return _call_if_identified(model.fit, data, **settings)


def _thin_draws(fit: Fit) -> Fit:
    step, groups = max(fit.n_draws // _DRAW_COUNT, 1), dict[str, Any]()
    for group in ("posterior", "robust"):
        groups[group] = {name: x[:, ::step] for name, x in getattr(fit.found, group).items()}
    return replace(fit, found=replace(fit.found, **groups))


def _call_if_identified(function: Any, *args: Any, **kwargs: Any) -> Any:
    """Return None where the data cannot answer, as with collinear attributes or several groups."""
    try:
        return function(*args, **kwargs)
    except BayesGpuaError:
        return None
