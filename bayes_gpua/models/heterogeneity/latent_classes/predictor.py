"""Prediction and class membership under latent classes."""

import numpy as np
from scipy.optimize import linear_sum_assignment

from bayes_gpua.arrays import Arrays, Floats, Ints
from bayes_gpua.errors import ModelError
from bayes_gpua.inference.parameters import ParameterValues
from bayes_gpua.inference.variational_mixture import compute_memberships
from bayes_gpua.kernels.softmax import softmax
from bayes_gpua.models.likelihood.pooled_predictor import PooledPredictor
from bayes_gpua.results.protocols import Draw


class LatentClassPredictor(PooledPredictor):
    """A predictor whose integration nodes are the classes.

    A draw's `membership`, of shape (person, class), holds each training person's class indicator
    or, at the posterior mode, their class probabilities.
    """

    @property
    def class_count(self) -> int:
        return self.terms.model.tastes.classes

    @property
    def cost(self) -> int:
        return super().cost * self.class_count

    def build_parameter_values(self, draw: Draw) -> ParameterValues:
        return self._batch_coefficients(draw, "_class", self.class_count)

    def compute_person_coefficients(self, draw: Draw) -> dict[str, Floats]:
        """Compute each training person's coefficients, keyed by their names in the summary."""
        values, results = self.build_parameter_values(draw), dict[str, Floats]()
        for name, term in self.terms.by_name.items():
            if term.is_listed:
                coefficients = draw["membership"] @ values[name]
                results.update(zip(term.row_names, coefficients.T, strict=True))
        return results

    def compute_membership(self, draw: Draw) -> Floats:
        """Compute class probabilities given a person's choices, of shape (class, observation)."""
        return self._condition_on_choices(draw, "person", _normalize_shares(draw))[1]

    def map_to_persons(self, membership: Floats, draw: Draw) -> Floats:
        """Reindex observations as persons. A person without choices gets the class shares."""
        data, index = self.data, self.get_observations("person").index_by_row
        assert data.persons is not None and data.person_of_task is not None
        by_person = np.repeat(draw["class_share"][:, None], len(data.persons), axis=1)
        rows = np.flatnonzero(index >= 0)
        by_person[:, data.person_of_task[data.task_of_row[rows]]] = membership[:, index[rows]]
        return by_person

    def relabel_classes(self, posterior: Arrays, pivot: Draw, rng: np.random.Generator) -> Arrays:
        """Undo label switching, sort the classes by decreasing share, and draw memberships.

        In each draw, classes are matched to those of `pivot` by the persons that they share.
        """
        persons, class_count = self.get_observations("person"), self.class_count
        target = self.compute_membership(pivot) * persons.multiplicities * persons.weights
        posterior = {name: np.array(x) for name, x in posterior.items()}
        names = ["class_share", *(f"{name}_class" for name in self.terms.by_name)]
        shape, indicators = posterior["class_share"].shape[:2], []
        for index in np.ndindex(shape):
            draw = {name: x[index] for name, x in posterior.items()}
            membership = self.compute_membership(draw)
            # The classes that are empty in the pivot share no persons, and are matched by size.
            tie_breaker = 1e-3 * np.outer(np.arange(class_count), membership.mean(axis=1))
            order = linear_sum_assignment(tie_breaker - target @ membership.T)[1]
            if self.data.persons is not None:
                membership = self.map_to_persons(membership, draw)[order]
                indicators.append(draw_membership(membership, rng))
            for name in names:
                posterior[name][index] = draw[name][order]
        order = np.argsort(-posterior["class_share"].mean(axis=(0, 1)))
        posterior |= {name: posterior[name][:, :, order] for name in names}
        if indicators:
            posterior["membership"] = np.reshape(indicators, (*shape, -1, class_count))[..., order]
        return posterior

    def _compute_class_weights(self, draw: Draw, choosers: Ints | slice) -> Floats:
        """Compute prior class probabilities of shape (class, chooser), or (class, 1) if equal."""
        shares, index = _normalize_shares(draw), self._training_index
        if (index < 0).all():
            return shares
        return np.where(index >= 0, draw["membership"][index].T, shares)[:, choosers]

    def _condition_on_choices(self, draw: Draw, by: str, weights: Floats) -> tuple[Floats, Floats]:
        """Return each observation's marginal log-likelihood and posterior class probabilities."""
        with np.errstate(divide="ignore"):
            return compute_memberships(self._sum_log_probabilities(draw, by) + np.log(weights))

    def _compute_node_utilities(self, draw: Draw, node_count: int | None) -> tuple[Floats, Floats]:
        weights = self._compute_class_weights(draw, self.design.chooser_index_by_row)
        return weights, self._compute_utility(draw)

    def _compute_nodes(self, draw: Draw) -> tuple[Floats, Floats]:
        weights, utilities = self._compute_node_utilities(draw, None)
        return weights, softmax(utilities, self.design.layout)

    def _compute_unweighted_likelihood(self, draw: Draw, by: str) -> Floats:
        weights, observations = _normalize_shares(draw), self.get_observations(by)
        if by != "person":
            rows = np.zeros(len(observations.weights), dtype=np.int64)
            rows[observations.observation_index] = observations.chosen_row_index
            weights = self._compute_class_weights(draw, self.design.chooser_index_by_row[rows])
        return self._condition_on_choices(draw, by, weights)[0]

    def _sample_probabilities(self, draw: Draw, rng: np.random.Generator) -> Floats:
        if self.data.persons is None and self.data.answer_of_task is None:
            return self._average_nodes(draw)
        shape = (self.class_count, len(self._training_index))
        weights = np.broadcast_to(self._compute_class_weights(draw, slice(None)), shape)
        classes = _draw_classes(weights, rng)[self.design.chooser_index_by_row]
        return self._compute_nodes(draw)[1][classes, np.arange(len(classes))]


def draw_membership(probabilities: Floats, rng: np.random.Generator) -> np.ndarray:
    """Draw indicators of shape (person, class) from probabilities of shape (class, person)."""
    return np.eye(len(probabilities), dtype=np.int8)[_draw_classes(probabilities, rng)]


def _draw_classes(probabilities: Floats, rng: np.random.Generator) -> Ints:
    """Draw a class index for each column of `probabilities`, of shape (class, person)."""
    return (probabilities[:-1].cumsum(axis=0) <= rng.random(probabilities.shape[1])).sum(axis=0)


def _normalize_shares(draw: Draw) -> Floats:
    shares = np.reshape(draw["class_share"], (-1, 1))
    if not (shares.min() >= 0 and shares.sum() > 0):
        raise ModelError(f"class_share must hold shares of people, not {shares.ravel().tolist()}.")
    return shares / shares.sum()
