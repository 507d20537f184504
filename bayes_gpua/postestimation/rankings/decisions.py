"""Minimize a loss under the posterior, and under the MAP and maximum likelihood estimates."""

import warnings
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, fields, replace
from functools import cache, cached_property
from typing import Any

import numpy as np
import pandas as pd

from bayes_gpua.arrays import Floats
from bayes_gpua.errors import FitWarning, ModelError, NotIdentifiedError, escape_multiline_text
from bayes_gpua.postestimation.rankings.consensus import ItemRanker
from bayes_gpua.results.fit import Fit
from bayes_gpua.results.protocols import Draw, Predictor

type LossFunction = Callable[[Any, StateOfNature], float]

# The arguments that remove a model's priors. Each model has a subset of them.
_FLAT_PRIOR_ARGUMENTS = {"c": 0, "priors": {}, "prior_consensus": None, "prior_phi": None}


@dataclass(eq=False)
class StateOfNature:
    """One draw of a fit, as passed to a loss function. `parameters` maps names to values."""

    parameters: Draw
    _ranker: ItemRanker
    _get_predictor: Callable[[Any], Predictor]

    @cached_property
    def rank(self) -> dict[Any, int]:
        """Each item's population rank, from 1."""
        ranks = self._ranker.compute_ranks(self.parameters).astype(int).tolist()
        return dict(zip(self._ranker.items.tolist(), ranks, strict=True))

    def probability(self, order: Sequence[Any]) -> float:
        """Return the probability that a new person, offered only these items, gives `order`."""
        key = tuple(frozenset(x) if isinstance(x, set | list) else x for x in order)
        return float(np.exp(self._get_predictor(key).compute_log_likelihood(self.parameters)[0]))


@dataclass(frozen=True, eq=False, repr=False)
class Decision:
    """The result of `decide`: the action that minimizes the loss under each rule.

    Attributes:
        bayes: The action that minimizes the posterior expected loss.
        map: The action that minimizes the loss at the posterior mode.
        mle: The same at the maximum likelihood estimate, or None if that does not exist.
        losses: The loss of each action (rows) under `bayes`, `map` and `mle` (columns).
        notes: Warnings from fitting the two point estimates.
    """

    bayes: Any
    map: Any
    mle: Any
    losses: pd.DataFrame
    notes: list[str] = field(default_factory=list)

    def __repr__(self) -> str:
        title = f"Bayes: {self.bayes!r}; MAP: {self.map!r}; MLE: {self.mle!r}. Expected losses:"
        table = self.losses.nsmallest(10, "bayes").round(4).to_string()
        return escape_multiline_text("\n".join([title, table, *self.notes]))


def decide(
    fit: Fit,
    loss: LossFunction | None = None,
    actions: Iterable[Any] | None = None,
    *,
    items: Any = None,
) -> Decision:
    """Find the Bayes action, and the plug-in actions under the MAP and maximum likelihood.

    Args:
        fit: A fit to `RankingData`. The model is refitted for the two point estimates.
        loss: `loss(action, truth)`, where `truth` is one draw, with `truth.rank[item]`,
            `truth.probability(order)` and `truth.parameters`. By default, each action names an
            item, and the loss is 0 if that item is the best and 1 otherwise.
        actions: The candidate actions. By default, the items.
        items: The items to rank, as for `consensus`.

    Returns:
        The best action under each rule, and the expected loss of every action.

    Raises:
        ModelError: If `fit` is not a fit to rankings, `actions` is empty or names an unknown item,
            or `loss` does not return one finite number.
    """
    ranker = ItemRanker.from_fit(fit, items)
    if loss is None and actions is not None:
        actions = [ranker.items[ranker.get_item_index(action)] for action in actions]
    actions = ranker.items.tolist() if actions is None else list(actions)
    if not actions or not (loss is None or callable(loss)):
        raise ModelError("decide needs at least one action, and a function loss(action, truth).")
    loss = loss or (lambda action, truth: float(truth.rank[action] != 1))

    losses = {"bayes": _compute_expected_losses(fit, "interval", items, loss, actions)}
    model: Any = fit.model
    names, notes = {item.name for item in fields(model)}, []
    flat_model = replace(model, **{k: x for k, x in _FLAT_PRIOR_ARGUMENTS.items() if k in names})
    for rule, variant in (("map", model), ("mle", flat_model)):
        try:
            mode_fit = fit
            if variant != model or not fit.found.optimum:
                with warnings.catch_warnings(action="ignore", category=FitWarning):
                    mode_fit = variant.fit(fit.data, method="map", draws=100, seed=0)
        except NotIdentifiedError as error:
            losses[rule] = np.full(len(actions), np.nan)
            notes.append(f"There is no {rule.upper()} decision. {error}")
        else:
            losses[rule] = _compute_expected_losses(mode_fit, "estimate", items, loss, actions)
            notes += [note.text for note in mode_fit.notes if note not in fit.notes]
    best = {rule: None if np.isnan(x).any() else actions[x.argmin()] for rule, x in losses.items()}
    table = pd.DataFrame(losses, pd.Index(actions, name="action", tupleize_cols=False))
    return Decision(best["bayes"], best["map"], best["mle"], table, list(dict.fromkeys(notes)))


def _compute_expected_losses(
    fit: Fit, draw_kind: str, items: Any, loss: LossFunction, actions: list[Any]
) -> Floats:
    ranker = ItemRanker.from_fit(fit, items)
    # An order covers only its own items, whatever `partial` was in training.
    template = replace(fit.read(None), reading={"partial": "subset"})
    get_predictor = cache(lambda order: fit.predictor(template.like([order]), new_people=True))
    draws = fit.draws(draw_kind, fit.affordable_draws(ranker.cost))
    states = (StateOfNature(draw, ranker, get_predictor) for draw in draws)
    losses = np.array([[loss(action, state) for action in actions] for state in states], float)
    if losses.ndim != 2 or not np.isfinite(losses).all():
        raise ModelError("loss(action, truth) must return one finite number for every draw.")
    return losses.mean(axis=0)
