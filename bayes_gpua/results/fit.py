"""`Fit`: a model, its state from the training data, and draws of its parameters."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from bayes_gpua.data.ranking.ranking_data import RankingData
from bayes_gpua.data.scenarios import convert_option_mapping
from bayes_gpua.errors import FitFileError, ModelError
from bayes_gpua.inference.diagnostics import Note, diagnose_chains, diagnose_importance_sampling
from bayes_gpua.inference.draws import Draws
from bayes_gpua.io.atomic_write import write_atomically
from bayes_gpua.results import arviz_export, display, prediction, storage, summary
from bayes_gpua.results.averaging import DrawAverager
from bayes_gpua.results.batches import PredictionBatches
from bayes_gpua.results.protocols import (
    ChoicePredictor,
    ModelState,
    ObservedData,
    PredictiveModel,
    Predictor,
)

if TYPE_CHECKING:
    import xarray as xr


@dataclass(frozen=True, eq=False, repr=False)
class Fit[DataT: ObservedData = ObservedData, StateT: ModelState = ModelState](DrawAverager):
    """The result of `model.fit`, for every model and inference method.

    Attributes:
        model: The model, with every data-dependent default resolved.
        state: The model's encoding and scaling of the training data.
        data: The training data.
        found: The posterior draws, as plain arrays; `idata` has them with labels.
        method: "nuts", "laplace" or "map".
        notes: Diagnostic warnings: reasons not to trust the fit as it stands.

    Example:
        >>> import bayes_gpua as bg
        >>> fit = bg.GPUA("cpu + memory").fit(bg.datasets.pc(), method="map", seed=1)
        >>> fit.predict().columns.tolist()
        ['task', 'option', 'probability', 'lower', 'upper']
    """

    model: PredictiveModel
    state: StateT
    data: DataT
    found: Draws
    method: str
    notes: list[Note]

    @classmethod
    def of(
        cls,
        model: PredictiveModel,
        state: StateT,
        data: DataT,
        found: Draws,
        method: str,
        notes: Sequence[Note],
    ) -> Fit[DataT, StateT]:
        """Create a fit, and diagnose its draws.

        Args:
            model: The fitted model.
            state: Its state from the training data.
            data: The training data.
            found: The posterior draws.
            method: The inference method.
            notes: The warnings raised before the draws were diagnosed.

        Returns:
            The fit, with the sampler's warnings appended to `notes`.
        """
        found = model.add_prior_draws(state, found)
        fit = cls(model, state, data, found, method, list(notes))
        if found.importance:
            fit.notes.extend(
                diagnose_importance_sampling(**found.importance, draw_count=fit.n_draws)
            )
        if not fit.is_approximate:
            divergence_count = int(np.sum(found.sample_stats.get("diverging", 0)))
            fit.notes.extend(diagnose_chains(fit._diagnostics, divergence_count, fit.n_draws))
        return fit

    @classmethod
    def from_arviz(
        cls,
        model: PredictiveModel,
        data: DataT,
        idata: Any,
        *,
        name: str = "",
        seed: int | None = 0,
    ) -> Fit[DataT, Any]:
        """Create a fit from any sampler's draws of `model.build(data)`.

        The draws are diagnosed, clustered by person and relabeled as those of `model.fit` are,
        and each problem issues a `FitWarning`.

        Args:
            model: The model that was built.
            data: The data that it was built on.
            idata: The result of `pm.sample` or `nutpie.sample`. A parameter that `pm.do` or
                `pm.observe` fixed has that value in every draw. Additional variables are ignored.
            name: The `name` that was passed to `build`.
            seed: Reproduces the clustered errors and the class memberships.

        Returns:
            A fit for every function of this library.

        Raises:
            ModelError: `idata` lacks a parameter, or has other coordinates than the model.
        """
        if not hasattr(model, "import_draws") or isinstance(model, type):
            raise ModelError(
                f'model must be a model such as GPUA("price"), not a {type(model).__name__}. Pass '
                "the one whose build method made the PyMC model."
            )
        fit = model.import_draws(data, idata, name, seed)
        display.issue_warnings(fit.notes)
        return fit

    @property
    def is_approximate(self) -> bool:
        """Whether the draws come from an approximation to the posterior."""
        return self.method != "nuts"

    @cached_property
    def idata(self) -> xr.DataTree:
        """The draws as ArviZ inference data."""
        return arviz_export.build_tree(self.found)

    def summary(self, level: float = 0.95) -> pd.DataFrame:
        """Summarize the posterior of each parameter.

        The estimate is the posterior mean, or for "map" the posterior mode. A pooled fit to panel
        data has its errors clustered by person.

        Args:
            level: The probability that each equal-tailed interval covers.

        Returns:
            Columns `estimate, sd, lower, upper, ess, r_hat`. For "laplace", `ess` is that of the
            importance weights, and one more column holds their `pareto_k`.

        Raises:
            ModelError: `level` is not between 0 and 1.
        """
        return summary.summarize_draws(self.found, level, self.notes).join(self._diagnostics)

    def predict(
        self, data: Any = None, *, level: float = 0.95, new_people: bool = False
    ) -> pd.DataFrame:
        """Predict each option's choice probability.

        Args:
            data: Scenarios, as a data object, a long table or `{label: {attribute: value}}`. By
                default, the training data.
            level: The probability that each interval covers.
            new_people: Treat persons seen in training as new individuals from the population.

        Returns:
            Columns `task, option, probability, lower, upper`, with the index of the long table that
            was passed or read. A table passed here also keeps its order and its unavailable rows.

        Raises:
            ChoiceDataError: `data` lacks a column, or has a level that training did not.
            ModelError: `level` is not between 0 and 1.
        """
        bind = partial(self.choice_predictor, new_people=new_people)
        batches = PredictionBatches(bind, self.read(data, choices=False))
        return prediction.predict_probabilities(self, batches, level)

    def score(self, data: Any = None, *, new_people: bool = False) -> pd.Series:
        """Score the predicted probabilities against observed choices.

        Args:
            data: Choices, as a data object or a long table. By default, the training data.
            new_people: Treat persons seen in training as new individuals from the population.

        Returns:
            The mean `log_likelihood` of a choice, and the `accuracy` (hit rate).

        Raises:
            ChoiceDataError: `data` has no choices, or does not match the training data.
        """
        batches = PredictionBatches(partial(self.predictor, new_people=new_people), self.read(data))
        return prediction.score_predictions(self, batches)

    def to_arviz(
        self, *, by: str = "choice", responses: str = "index", seed: int | None = 0
    ) -> xr.DataTree:
        """Export the fit for any ArviZ function.

        Args:
            by: The unit of the pointwise log-likelihood: "choice" or "person".
            responses: The form of the observed and replicated choices. "index" is the variable
                `choice`, the chosen option's index in its task, which is a category and not a
                quantity. "indicator" is `chosen`, 0 or 1 for each offered option, which
                `az.plot_ppc_pava` needs. Rankings always have the indicator of the first rank.
            seed: Reproduces the replicated choices and the prior draws.

        Returns:
            A tree whose `posterior` has the draws behind `summary`, clustered by person where that
            applies. `model_posterior` has the model's own, unclustered draws. They give
            `log_likelihood`, `log_prior` and `posterior_predictive`. It also has `prior` and
            `observed_data`.

        Raises:
            ModelError: `by` or `responses` is unknown, or a group would take more than 4 GB.
        """
        rng = np.random.default_rng(seed)
        return arviz_export.export_fit(
            self, self.model, self.predictor(), self.data, by, responses, rng
        )

    def save(self, path: str | PathLike[str]) -> None:
        """Write one NetCDF file for `load`, with only the data columns that the model reads.

        Args:
            path: The file to write. An existing file is replaced atomically, and keeps its mode.

        Raises:
            FitFileError: The file cannot be written.
        """
        write_atomically(Path(path).expanduser().resolve(), serialize_fit(self), FitFileError)

    def read(self, data: Any, *, choices: bool = True) -> Any:
        """Convert a table to a data object, with the column roles of the training data.

        Args:
            data: A table or a data object. `None` stands for the training data.
            choices: Whether the table must hold responses. Without, rankings become choice sets.

        Returns:
            The data object.

        Raises:
            ChoiceDataError: The table does not match the training data.
        """
        if isinstance(data, Mapping):
            data = convert_option_mapping(data, self.data.frame.columns, self.data.roles.option)
        if data is not None:
            return self.data.like(data, choices=choices)
        if isinstance(self.data, RankingData) and not choices:
            return self.data.line_ups
        return self.data

    def predictor(self, data: Any = None, *, new_people: bool = False) -> Predictor:
        """Bind the model to data.

        Args:
            data: As for `score`.
            new_people: Treat persons seen in training as new individuals from the population.

        Returns:
            A predictor, whose methods take each of `draws()`.

        Raises:
            ChoiceDataError: `data` does not match the training data.
        """
        predictor = self.model.build_predictor(self.state, self.read(data), new_people=new_people)
        # Random coefficients need reference draws. A ranking predictor wraps a choice predictor.
        if hasattr(inner := getattr(predictor, "choice_predictor", predictor), "reference_fit"):
            inner.reference_fit = self
        return predictor

    def choice_predictor(self, data: Any = None, *, new_people: bool = False) -> ChoicePredictor:
        """Bind the model to choice sets.

        Args:
            data: As for `score`. By default, the choice sets of the training data.
            new_people: Treat persons seen in training as new individuals from the population.

        Returns:
            A predictor that also gives each option's probability.

        Raises:
            ModelError: The model does not predict choices for `data`.
        """
        data = self.read(None, choices=False) if data is None else data
        predictor = self.predictor(data, new_people=new_people)
        if not isinstance(predictor, ChoicePredictor):
            raise ModelError(f"This needs a model of choices, and {self.model} is not one.")
        return predictor

    def __repr__(self) -> str:
        return display.format_text(self._build_heading(), self.summary(), self.notes)

    def _repr_html_(self) -> str:
        return display.format_html(self._build_heading(), self.summary(), self.notes)

    def _build_heading(self) -> list[str]:
        return [repr(self.model), *display.describe_fit(self.data, self.found, self.method)]

    @cached_property
    def _diagnostics(self) -> pd.DataFrame:
        if self.found.importance:
            return summary.summarize_importance_weights(self.found, self.n_draws)
        if self.is_approximate:
            return pd.DataFrame(columns=["ess", "r_hat"], dtype=float)
        return self.found.chain_diagnostics


def serialize_fit(fit: Fit[Any, Any]) -> memoryview:
    data = fit.model.select_required_columns(fit.state, fit.data)
    return storage.encode_fit(fit.model, fit.state, data, fit.found, fit.method, fit.notes)


def require_fit(fit: object) -> None:
    if not isinstance(fit, Fit):
        raise ModelError(
            f"This needs a fit, not a {type(fit).__name__}. "
            "Call model.fit(data), and pass its result."
        )
