"""Select hyperparameters from a grid by cross-validation, as Takahashi and Morimura (2015) do."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field, fields, replace
from functools import partial
from itertools import product
from math import prod
from numbers import Real
from typing import Any

import numpy as np
import pandas as pd

from bayes_gpua.arrays import Floats
from bayes_gpua.data.choice.choice_data import ChoiceData
from bayes_gpua.errors import ModelError, require_known
from bayes_gpua.evaluation.cross_validation.splitting import Split, resolve_splits
from bayes_gpua.evaluation.parallel import run_jobs
from bayes_gpua.inference.methods.map_estimation import estimate_point
from bayes_gpua.models.choice_model import ChoiceModel
from bayes_gpua.models.design.choice_design import ChoiceDesign
from bayes_gpua.models.likelihood.choice_posterior import (
    ChoicePosterior,
    compute_regularization_path,
)
from bayes_gpua.results.fit import Fit
from bayes_gpua.results.protocols import Draw

MIN_PROBABILITY = 1e-100  # The softmax kernel rounds smaller probabilities to zero.
_MAX_SETTINGS = 10_000


@dataclass(frozen=True)
class GridSearch:
    """A model whose arguments are selected by cross-validation within the data it is fitted to.

    Pass it to `cross_validate` for nested cross-validation, which is free of selection bias.

    Args:
        model: The choice model, with the arguments that stay fixed.
        grid: The values to try for each argument of the model or of its features. A tuple of
            names shares one value, as in `{"c": [0.1, 1], ("gamma", "xi"): [0.1, 1]}`.
        folds: The number of inner folds.
        by: The unit that they hold out, as for `splits`.
        n_jobs: The number of inner folds to run in parallel, as in joblib.

    Raises:
        ModelError: If `model` is not a choice model, if `grid` has an unknown name or an invalid
            value, or if it has over 10,000 combinations.

    Example:
        >>> import bayes_gpua as bg
        >>> search = bg.GridSearch(bg.Logit("cpu"), {"c": [1, 1e6]})
        >>> search.fit(bg.datasets.pc(), method="map", seed=0).model.c
        1
    """

    model: ChoiceModel
    grid: Mapping[str | tuple[str, ...], Sequence[Any]] = field(hash=False)
    _: KW_ONLY
    folds: int = 3
    by: str | None = None
    n_jobs: int | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.model, ChoiceModel):
            raise ModelError(f"GridSearch needs a choice model, not a {type(self.model).__name__}.")
        axes = self.grid.values() if isinstance(self.grid, Mapping) else []
        if not axes or any(np.ndim(values) != 1 or not len(values) for values in axes):
            raise ModelError(f"grid must map each name to a list of values, not {self.grid!r}.")
        if (size := prod(map(len, axes))) > _MAX_SETTINGS:
            raise ModelError(f"grid has {size:,} settings. The limit is {_MAX_SETTINGS:,}.")
        for setting in self._settings:
            self.at(setting)

    def scores(self, data: ChoiceData, *, seed: int | None = 0) -> pd.DataFrame:
        """Cross-validate every setting of the grid, each at its posterior mode.

        Args:
            data: The choices.
            seed: The random seed of the folds and the fits.

        Returns:
            A row for each setting, best first, with its held-out `log_likelihood` per choice.

        Raises:
            ChoiceDataError: If `data` has no choices, or a factor level occurs only in a test set.
            ModelError: If `folds`, `by` or `n_jobs` is invalid for these data.
        """
        models = [self.at(setting).resolve_defaults(data) for setting in self._settings]
        design = self.training_scene(data)
        columns = design.encoder_state.variables
        folds = resolve_splits(data, self.folds, by=self.by, seed=seed, attributes=columns)
        # Only the prior and the utility function read these values, so they share a design.
        names = {"c", *(x.name for x in models[0].build_hyperparameters(design))}
        jobs = [partial(_score_models, models, names, split, seed) for split in folds]
        totals = run_jobs(jobs, self.n_jobs, "With inner fold {} held out")
        table = pd.DataFrame(self._settings).assign(log_likelihood=sum(totals) / data.n_choices)
        return table.sort_values("log_likelihood", ascending=False, kind="stable")

    def fit(self, data: ChoiceData, *, seed: int | None = None, **settings: Any) -> Fit:
        """Select the best setting, and fit it to all of `data`.

        Args:
            data: The choices.
            seed: The random seed of the folds and the fits.
            **settings: Further arguments of the model's `fit`, such as `method`.

        Returns:
            The fit. Its `model` has the selected values.

        Raises:
            ChoiceDataError: As for `scores`.
            ModelError: As for `scores`, or if one of `settings` is invalid.
        """
        best = self._settings[self.scores(data, seed=seed).index[0]]
        return self.at(best).fit(data, seed=seed, **settings)

    def settled(self, data: ChoiceData) -> GridSearch:
        """Resolve the data-dependent defaults, which a search defers until it fits a setting.

        Args:
            data: The choices.

        Returns:
            The search itself.
        """
        return self

    def training_scene(self, data: ChoiceData) -> ChoiceDesign:
        """Build the training design of the grid's first setting.

        Args:
            data: The choices.

        Returns:
            The design matrices and their encoder state.

        Raises:
            ChoiceDataError: If `data` is not `ChoiceData`, or does not match the formula.
        """
        return self.at(self._settings[0]).resolve_defaults(data).build_training_design(data)

    def at(self, setting: Mapping[str, Any]) -> ChoiceModel:
        """Build the model at one point of the grid.

        Args:
            setting: Values for arguments of the model or of its features.

        Returns:
            A copy of `model` with these values.

        Raises:
            ModelError: If a name is unknown or a value is invalid.
        """
        model_names = [x.name for x in fields(self.model)]
        model: Any = replace(self.model, **{k: v for k, v in setting.items() if k in model_names})
        names = model_names + [x.name for x in fields(model.features)]
        for name in setting:
            require_known(name, names, f"Neither the model nor its features take {name!r}.")
        changes = {k: v for k, v in setting.items() if k not in model_names}
        return replace(model, features=replace(model.features, **changes))

    @property
    def _settings(self) -> list[dict[str, Any]]:
        axes = [(key,) if isinstance(key, str) else key for key in self.grid]
        return [
            {name: value for names, value in zip(axes, values, strict=True) for name in names}
            for values in product(*self.grid.values())
        ]


def _score_models(
    models: Sequence[ChoiceModel], names: set[str], split: Split, seed: int | None
) -> Floats:
    """Return each model's weighted test log-likelihood at its mode on the training set.

    Models that differ only in the numeric values of the fields `names` share their designs.
    """
    train, test, rows, totals = split.train, split.test, split.test_rows, {}
    weights = split.held_out_counts[rows] * split.data.weights[split.data.task_of_row[rows]]
    for group in _group_models(models, partial(_mask_numbers, names)):
        design = group[0].build_training_design(train)
        test_design = ChoiceDesign.from_data(test, design.encoder_state)
        # A path's models differ only in a positive c. Each of None and 0 has a path of its own.
        for path in _group_models(group, lambda x: replace(x, c=x.c and 1)):
            path.sort(key=lambda x: -(x.c or 0))
            predictor = path[0].build_design_predictor(test_design, test, split.by == "person")
            for model, draws in zip(path, _estimate_path(path, design, train, seed), strict=True):
                probability = np.mean([predictor.compute_probabilities(x) for x in draws], axis=0)
                totals[id(model)] = weights @ np.log(np.maximum(probability, MIN_PROBABILITY))
    return np.array([totals[id(model)] for model in models])


def _estimate_path(
    path: Sequence[ChoiceModel], design: ChoiceDesign, data: ChoiceData, seed: int | None
) -> Iterator[list[Draw]]:
    """Yield each model's point estimate: one draw, or several over the persons' coefficients."""
    for model in path:
        posterior = model.build_design_posterior(design, data)
        has_ridge_prior = model.c and not (model.priors or posterior.space.hyperparameter_count)
        if has_ridge_prior and isinstance(posterior, ChoicePosterior):
            penalties = np.array([x.c for x in path])
            yield from ([mode] for mode in compute_regularization_path(posterior, penalties))
            return
        if model.c is None:
            posterior = posterior.adapt_prior(posterior.check_data())
        optimum = estimate_point(posterior, np.random.default_rng(seed))
        draws = zip(*(values[0] for values in optimum.values()), strict=True)
        yield [dict(zip(optimum, values, strict=True)) for values in draws]


def _mask_numbers(names: set[str], model: ChoiceModel) -> ChoiceModel:
    masks: Any = {k: 1 for k, v in vars(model).items() if k in names and isinstance(v, Real)}
    return replace(model, **masks)


def _group_models(
    models: Iterable[ChoiceModel], get_key: Callable[[ChoiceModel], ChoiceModel]
) -> Iterable[list[ChoiceModel]]:
    groups = defaultdict(list)
    for model in models:
        groups[get_key(model)].append(model)
    return groups.values()
