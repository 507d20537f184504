"""Convert a fit to ArviZ's `DataTree`."""

from typing import TYPE_CHECKING, Any

import numpy as np

from bayes_gpua.arrays import Arrays, Bools, Floats, Ints, concatenate_ranges
from bayes_gpua.data.choice.choice_data import ChoiceData
from bayes_gpua.data.ranking.ranking_data import RankingData
from bayes_gpua.errors import ModelError
from bayes_gpua.inference.draws import Draws
from bayes_gpua.results.averaging import DrawAverager
from bayes_gpua.results.protocols import ChoicePredictor, ObservedData, PredictiveModel, Predictor

if TYPE_CHECKING:
    import xarray as xr

# Each field of `Draws`, and its group in the tree and in a saved fit.
GROUP_BY_FIELD = {
    "posterior": "posterior",
    "sample_stats": "sample_stats",
    "optimum": "optimum",
    "robust": "robust_posterior",
}
_MAX_VALUE_COUNT = 500_000_000
_PRIOR_DRAW_COUNT = 1000
_MAX_RANKING_ROWS = 5_000_000  # Over all replications.
_RANKING_DRAW_RANGE = (100, 400)


def build_tree(draws: Draws) -> xr.DataTree:
    import xarray as xr

    groups = {group: vars(draws)[name] for name, group in GROUP_BY_FIELD.items()}
    return xr.DataTree.from_dict(
        {name: _build_dataset(x, draws.dims, draws.coords) for name, x in groups.items() if x}
    )


def export_fit(
    fit: DrawAverager,
    model: PredictiveModel,
    predictor: Predictor,
    data: ObservedData,
    by: str,
    responses: str,
    rng: np.random.Generator,
) -> xr.DataTree:
    """Build the tree of `Fit.to_arviz`."""
    import xarray as xr

    if responses not in ("index", "indicator"):
        raise ModelError(f'responses must be "index" or "indicator", not {responses!r}.')
    draws, groups = fit.found, _build_pointwise_groups(fit, predictor, data, by, responses, rng)
    shape = _get_sample_shape(fit)
    names = list(draws.posterior)
    flat = {name: x.reshape(fit.n_draws, *x.shape[2:]) for name, x in draws.posterior.items()}
    prior, log_prior = model.describe_prior(data, flat, _PRIOR_DRAW_COUNT, rng)
    for name in names:  # Latent classes have priors by class, and a summary of their mean.
        if f"{name}_class" in prior and name not in prior:
            by_class = prior[f"{name}_class"].reshape(*prior["class_share"].shape, -1)
            prior[name] = np.einsum("dc,dcl->dl", prior["class_share"], by_class)
    shared = [x for x in names if x in prior and prior[x][0].size == flat[x][0].size]
    arrays = {
        # PyMC would silently draw a variable that is missing here from its prior.
        "posterior": draws.posterior | draws.robust,
        "model_posterior": draws.posterior,
        "prior": {name: prior[name].reshape(1, -1, *flat[name].shape[1:]) for name in shared},
    }
    groups |= {name: _build_dataset(x, draws.dims, draws.coords) for name, x in arrays.items()}
    groups["log_prior"] = _build_dataset({k: x.reshape(shape) for k, x in log_prior.items()}, {})
    return build_tree(draws).assign({name: xr.DataTree(group) for name, group in groups.items()})


def _build_pointwise_groups(
    fit: DrawAverager,
    predictor: Predictor,
    data: ObservedData,
    by: str,
    responses: str,
    rng: np.random.Generator,
) -> dict[str, xr.Dataset]:
    """The groups with an entry for each observation, although identical ones are computed once."""
    observations = predictor.get_observations(by)
    multiplicities = observations.multiplicities
    value_count = fit.n_draws * max(int(multiplicities.sum()), data.n_choices)
    if value_count > _MAX_VALUE_COUNT:
        raise ModelError(
            f"A value for every draw and observation would take {value_count * 8e-9:.0f} GB. Use "
            "loo, waic and ppc, which work in batches, or fit with fewer draws."
        )
    order = np.repeat(np.arange(len(multiplicities)), multiplicities)
    if isinstance(data, ChoiceData):
        assert isinstance(predictor, ChoicePredictor) and data.counts is not None
        if by == "choice" and data.answer_of_task is None:
            order = np.repeat(observations.index_by_row, data.counts.astype(np.int64))
        groups = _replicate_choices(fit, predictor, data, responses, rng)
    else:
        groups = _replicate_rankings(fit, predictor, data, rng)
    values = np.empty((fit.n_draws, len(order)))
    for row, draw in zip(values, fit.draws("posterior"), strict=True):
        row[:] = predictor.compute_log_likelihood(draw, by)[order]
    dim = "observation" if len(order) == data.n_choices else by if by == "person" else "answer"
    log_likelihood = {"choice": values.reshape(*_get_sample_shape(fit), -1)}
    return groups | {"log_likelihood": _build_dataset(log_likelihood, {"choice": [dim]})}


def _replicate_choices(
    fit: DrawAverager,
    predictor: ChoicePredictor,
    data: ChoiceData,
    responses: str,
    rng: np.random.Generator,
) -> dict[str, xr.Dataset]:
    import xarray as xr

    assert data.counts is not None
    observed, shape = data.chosen_indices, (*_get_sample_shape(fit), -1)
    counts = (predictor.simulate_counts(draw, rng) for draw in fit.draws("posterior"))
    replications = (_list_chosen_indices(data, x, rng) for x in counts)
    if responses == "index":
        replicated = {"choice": np.array([*replications]).reshape(shape)}
        return {
            "observed_data": xr.Dataset({"choice": ("observation", observed)}),
            "posterior_predictive": _build_dataset(replicated, {"choice": ["observation"]}),
        }
    tasks = np.repeat(data.task_of_row, data.counts.astype(np.int64))
    rows = concatenate_ranges(data.starts[tasks], data.sizes[tasks])
    observation = np.repeat(np.arange(len(tasks)), data.sizes[tasks])[~data.is_phantom[rows]]
    rows = rows[~data.is_phantom[rows]]
    if (size := fit.n_draws * len(rows)) > 8 * _MAX_VALUE_COUNT:
        raise ModelError(
            f"A value for every draw and offered option would take {size / 1e9:.0f} GB. Use ppc, "
            "which works in batches, or fit with fewer draws."
        )
    index, labels = rows - data.starts[tasks[observation]], data.options[data.option_of_row[rows]]
    chosen = np.fromiter((x[observation] == index for x in replications), (np.int8, len(rows)))
    return _build_indicator_groups(observed[observation] == index, chosen.reshape(shape), labels)


def _replicate_rankings(
    fit: DrawAverager, predictor: Predictor, data: RankingData, rng: np.random.Generator
) -> dict[str, xr.Dataset]:
    def sort_rows(rankings: RankingData) -> Ints:
        return np.argsort(rankings.ranking_of_row * len(data.items) + rankings.item_of_row)

    def mark_first(rankings: RankingData) -> Bools:
        return ((rankings.place_of_row == 0) & ~rankings.is_unranked)[sort_rows(rankings)]

    observed = data.one_each()
    count = int(np.clip(_MAX_RANKING_ROWS // observed.n_rows, *_RANKING_DRAW_RANGE))
    draws = fit.draws("posterior", count)
    replicated = np.array([[mark_first(predictor.simulate(draw, rng)) for draw in draws]])
    labels = observed.items[observed.item_of_row[sort_rows(observed)]]
    return _build_indicator_groups(mark_first(observed), replicated.astype(np.int8), labels)


def _build_indicator_groups(
    observed: Bools, replicated: Ints, labels: Any
) -> dict[str, xr.Dataset]:
    """Build the groups of `chosen`: for each option that was offered, whether it was chosen."""
    import xarray as xr

    coords = {"offer": np.arange(len(observed)), "option": ("offer", np.array(labels, dtype=str))}
    predictive = _build_dataset({"chosen": replicated}, {"chosen": ["offer"]})
    return {
        "observed_data": xr.Dataset({"chosen": ("offer", observed.astype(np.int8))}, coords),
        "posterior_predictive": predictive.assign_coords(coords),
    }


def _get_sample_shape(fit: DrawAverager) -> tuple[int, ...]:
    return next(iter(fit.found.posterior.values())).shape[:2]


def _list_chosen_indices(data: ChoiceData, counts: Floats, rng: np.random.Generator) -> Ints:
    """For every choice, the chosen option's index in its task. `rng` shuffles within tasks."""
    rows = np.repeat(np.arange(data.n_rows), counts.astype(np.int64))
    task = data.task_of_row[rows]
    if len(rows) > data.n_tasks:
        rows = rows[np.argsort(task + rng.random(len(rows)))]
    return (rows - data.starts[task]).astype(np.int16)


def _build_dataset(arrays: Arrays, dims: Any, coords: Any = None) -> xr.Dataset:
    import xarray as xr

    dataset = xr.Dataset(
        {name: (["chain", "draw", *dims.get(name, ())], x) for name, x in arrays.items()}
    )
    labels = {dim: (coords or {}).get(dim, np.arange(size)) for dim, size in dataset.sizes.items()}
    return dataset.assign_coords(labels)
