"""A choice model bound to a data set: probabilities, log-likelihoods and simulated choices."""

from collections.abc import Hashable
from functools import cached_property

import numpy as np

from bayes_gpua.arrays import Arrays, Floats, Ints
from bayes_gpua.data.choice.choice_data import ChoiceData
from bayes_gpua.errors import ChoiceDataError
from bayes_gpua.inference.parameters import ParameterValues
from bayes_gpua.io.tables import match_training_labels
from bayes_gpua.kernels.softmax import log_softmax, softmax
from bayes_gpua.messages import Argument
from bayes_gpua.models.design.logit_expansion import center_gradients
from bayes_gpua.models.design.substitution import remove_substitution
from bayes_gpua.models.design.term import Term
from bayes_gpua.models.design.utility_terms import UtilityTerms
from bayes_gpua.models.likelihood.unique_observations import UniqueObservations
from bayes_gpua.models.validation import require_observation_unit
from bayes_gpua.results.protocols import Draw

_IMITATING_TERMS = ("relation", "relation_group", "assimilation", "set_effect", "substitution")


class PooledPredictor:
    """The `results.protocols.ChoicePredictor` of a model without heterogeneity.

    Public methods return the data's rows, and private ones the design's. Subclasses add
    heterogeneity through a leading axis of integration nodes, which here has length 1.
    """

    def __init__(self, terms: UtilityTerms, data: ChoiceData, new_people: bool) -> None:
        self.terms, self.design, self.data, self.new_people = terms, terms.design, data, new_people
        self._observations: dict[str, UniqueObservations] = {}
        self._strength_loadings: dict[Hashable, tuple[float, Arrays]] = {}

    @property
    def cost(self) -> int:
        return self.design.layout.row_count

    def compute_node_probabilities(self, draw: Draw) -> tuple[Floats, Floats]:
        (weights, probabilities), rows = self._compute_nodes(draw), self.design.design_row_index
        return weights if weights.shape[1] == 1 else weights[:, rows], probabilities[:, rows]

    def compute_node_utilities(
        self, draw: Draw, node_count: int | None = None
    ) -> tuple[Floats, Floats]:
        """Compute uncorrected weights (node, row or 1), and utilities (node, row).

        `node_count` overrides the number of nodes for new individuals' random coefficients.
        """
        weights, utilities = self._compute_node_utilities(draw, node_count)
        rows = self.design.design_row_index
        return weights if weights.shape[1] == 1 else weights[:, rows], utilities[:, rows]

    def compute_probabilities(self, draw: Draw) -> Floats:
        return self._average_nodes(draw)[self.design.design_row_index]

    def approximate_probabilities(self, draw: Draw) -> Floats:
        return self.compute_probabilities(draw)

    def get_observations(self, by: str = "choice") -> UniqueObservations:
        require_observation_unit(by)
        if self.data.counts is None:
            remedy = t"Pass their {Argument('choice')} or {Argument('count')} column."
            raise ChoiceDataError("These tasks are scenarios.", remedy)
        if by not in self._observations:
            self._observations[by] = UniqueObservations.from_data(self.data, self.design, by)
        return self._observations[by]

    def compute_log_likelihood(self, draw: Draw, by: str = "choice") -> Floats:
        return self.get_observations(by).weights * self._compute_unweighted_likelihood(draw, by)

    def simulate(self, draw: Draw, rng: np.random.Generator) -> ChoiceData:
        return self.data.with_counts(self.simulate_counts(draw, rng))

    def sample_probabilities(self, draw: Draw, rng: np.random.Generator) -> Floats:
        """Draw the new individuals' coefficients, given which the choices are independent."""
        return self._sample_probabilities(draw, rng)[self.design.design_row_index]

    def simulate_counts(self, draw: Draw, rng: np.random.Generator) -> Floats:
        probabilities, counts = self.sample_probabilities(draw, rng), np.zeros(self.data.n_rows)
        for tasks, rows in self._rows_by_task_size:
            shares = probabilities[rows] / probabilities[rows].sum(axis=1, keepdims=True)
            counts[rows] = rng.multinomial(self.data.choosers[tasks].astype(np.int64), shares)
        return counts

    def compute_context_strengths(self, draw: Draw) -> dict[str, float]:
        values, strengths = self.build_parameter_values(remove_substitution(draw)), {}
        for name, term in self.terms.by_name.items():
            if term.is_context and term.labels is None and name not in _IMITATING_TERMS:
                sd, projections = self._get_strength_loadings(term, values)
                imitation = sum(values[other][0] @ x for other, x in projections.items())
                strengths[name] = float(draw[name] * sd + imitation)
        return strengths

    def _get_strength_loadings(self, term: Term, values: ParameterValues) -> tuple[float, Arrays]:
        """Return the term's within-task sd, and the projections on it of terms that imitate it.

        They are cached, since many draws share the hyperparameters of the likelihood.
        """
        terms, design = self.terms, self.design
        names = [
            x.name for x in terms.hyperparameters if x.is_in_likelihood and term.is_transformed
        ]
        key = term.name, *(np.asarray(values[x]).tobytes() for x in names)
        if key not in self._strength_loadings:
            column, projections = term.columns, {}
            if term.is_transformed:
                column = terms.model.transform_utility(column, values, design)
            weights, shares = self._exposure_shares
            centered = center_gradients(column, shares, design.layout)[0]
            weighted = weights * centered
            sd = np.sqrt(weighted @ centered)
            for other in _IMITATING_TERMS if term.is_transformed and sd > 0 else ():
                if other in terms.by_name:
                    projections[other] = terms.by_name[other].columns @ weighted / sd
            self._strength_loadings[key] = sd, projections
        return self._strength_loadings[key]

    @cached_property
    def _exposure_shares(self) -> tuple[Floats, Floats]:
        """Each row's share of the inside options' exposure: in all, and within its task."""
        exposure, layout = self.design.inside_exposure, self.design.layout
        by_task = layout.sum_by_task(exposure)[layout.task_of_row]
        return exposure / exposure.sum(), exposure / (by_task + 1e-300)

    def build_parameter_values(self, draw: Draw) -> ParameterValues:
        """Add the fixed hyperparameters to `draw`, and a batch axis to its coefficients."""
        return self._batch_coefficients(draw, "", 1)

    def _batch_coefficients(self, draw: Draw, suffix: str, batch_size: int) -> ParameterValues:
        """Read each estimated term from `draw[name + suffix]`."""
        values = {**self.terms.fixed_hyperparameters, **draw}
        for name, term in self.terms.by_name.items():
            if term.is_estimated:
                values[name] = np.reshape(draw[name + suffix], (batch_size, -1))
            else:
                values[name] = np.zeros((batch_size, len(term.columns))) + draw.get(name, 0)
        return values

    @cached_property
    def _training_index(self) -> Ints:
        """Each chooser's index among the training persons, or −1 for a new individual."""
        state = self.design.encoder_state
        # A person's only choice says little about them, and would leak into its own score.
        if self.new_people or self.data.persons is None or not state.is_panel:
            return np.full(self.design.chooser_index.max() + 1, -1)
        return match_training_labels(self.data.persons, state.persons or (), "person")

    @cached_property
    def _rows_by_task_size(self) -> list[tuple[Ints, Ints]]:
        sizes, starts = self.data.sizes, self.data.starts
        groups = [(np.flatnonzero(sizes == size), size) for size in np.unique(sizes)]
        return [(tasks, starts[tasks, None] + np.arange(size)) for tasks, size in groups]

    def _compute_utility(self, draw: Draw) -> Floats:
        """Compute utilities of shape (node, row)."""
        return self.terms.compute_utility(self.build_parameter_values(draw))

    def _compute_node_utilities(self, draw: Draw, node_count: int | None) -> tuple[Floats, Floats]:
        return np.ones((1, 1)), self._compute_utility(draw)

    def _compute_nodes(self, draw: Draw) -> tuple[Floats, Floats]:
        """Compute weights of shape (node, row or 1), and probabilities of shape (node, row)."""
        probabilities = softmax(self._compute_utility(draw), self.design.layout)
        return np.full((len(probabilities), 1), 1 / len(probabilities)), probabilities

    def _average_nodes(self, draw: Draw) -> Floats:
        weights, probabilities = self._compute_nodes(draw)
        return probabilities[0] if len(weights) == 1 else (weights * probabilities).sum(axis=0)

    def _sum_log_probabilities(self, draw: Draw, by: str) -> Floats:
        """Compute conditional log-likelihoods of shape (node, observation)."""
        log_probabilities = log_softmax(self._compute_utility(draw), self.design.layout)
        return self.get_observations(by).sum_by_observation(log_probabilities)

    def _compute_unweighted_likelihood(self, draw: Draw, by: str) -> Floats:
        """Compute each observation's log-likelihood, with the nodes integrated out."""
        return self._sum_log_probabilities(draw, by)[0]

    def _sample_probabilities(self, draw: Draw, rng: np.random.Generator) -> Floats:
        return self._average_nodes(draw)
