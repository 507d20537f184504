"""Prediction under random coefficients, for training persons and for new individuals.

Every draw is integrated over the same few nodes. Their error varies little between draws, so a
predictor measures it once, with more nodes at a few reference draws, and subtracts it.
"""

import warnings
from collections.abc import Iterable
from functools import cache, cached_property
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np

from bayes_gpua.arrays import Floats
from bayes_gpua.data.choice.choice_data import ChoiceData
from bayes_gpua.errors import FitWarning
from bayes_gpua.kernels.softmax import log_mean_exp, softmax
from bayes_gpua.models.design.utility_terms import UtilityTerms
from bayes_gpua.models.heterogeneity.random_coefficients.conditional import (
    IndividualChoices,
    IndividualModes,
    split_nodes,
)
from bayes_gpua.models.heterogeneity.random_coefficients.parameterization import TasteDeviations
from bayes_gpua.models.heterogeneity.random_coefficients.quadrature import (
    StandardNodes,
    TasteIntegrator,
    get_standard_nodes,
)
from bayes_gpua.models.likelihood.pooled_predictor import PooledPredictor
from bayes_gpua.results.protocols import Draw

_NODE_COUNT = 128
_MAX_NODE_COUNT = 65_536
_REFERENCE_DRAW_COUNT = 16
_MAX_CORRECTION_DRAWS = 64
_PROBE_ROW_COUNT = 256
_node_counts: WeakKeyDictionary[Any, int] = WeakKeyDictionary()

# What every draw's marginal likelihood shares: the start of Newton's method, nodes and offsets.
type _LikelihoodReference = tuple[IndividualModes | None, StandardNodes, Floats | float]


def select_node_count(fit: Any) -> int:
    """Select the least count that agrees with four times as many on a sample of training tasks.

    The tolerance is 0.001, or a tenth of the posterior sd if that is larger. The count depends on
    `fit` alone, so scenarios have common nodes, and no task's prediction depends on another task.
    """
    tasks = fit.read(None, choices=False)
    order = np.random.default_rng(0).permutation(tasks.n_tasks)
    sample = tasks.subset(order[: 4 + int(_PROBE_ROW_COUNT / tasks.sizes.mean())])
    probe, count = fit.predictor(sample, new_people=True), _NODE_COUNT
    sd = np.std([probe.integrate_probabilities(x) for x in fit.draws("interval", 32)], axis=0)
    compute = cache(lambda count: probe.integrate_reference_draws(count)[1])
    while (np.abs(compute(count) - compute(4 * count)) > np.maximum(0.001, 0.1 * sd)).any():
        if count == _MAX_NODE_COUNT:
            cause = f"The integration error exceeds its tolerance at {count:,} nodes."
            warnings.warn(f"{cause} Use fewer random coefficients.", FitWarning, stacklevel=2)
            break
        count *= 2
    return count


class RandomCoefficientsPredictor(PooledPredictor):
    """A predictor that integrates new individuals' coefficients out over quasi-random nodes.

    A draw's `taste`, of shape (person, taste), holds the training persons' standard normal draws.
    `Fit` sets `reference_fit`. Without it, the integration error is not corrected.
    """

    integrator_class = TasteIntegrator

    def __init__(self, terms: UtilityTerms, data: ChoiceData, new_people: bool) -> None:
        super().__init__(terms, data, new_people)
        self.deviations = TasteDeviations(terms)
        self._likelihood_references: dict[str, _LikelihoodReference] = {}
        self.reference_fit: Any = None

    @property
    def cost(self) -> int:
        return super().cost * (1 if (self._training_index >= 0).all() else _NODE_COUNT)

    @cached_property
    def integrator(self) -> TasteIntegrator:
        return self.integrator_class(self.terms, self.deviations, self.get_observations("person"))

    @cached_property
    def _choices(self) -> IndividualChoices:
        return IndividualChoices(self.terms, self.deviations, self.design.counts)

    def compute_person_coefficients(self, draw: Draw) -> dict[str, Floats]:
        """Compute each training person's coefficients, keyed by their names in the summary.

        Without `draw["taste"]`, they are the posterior means given the shared parameters.
        """
        values, results = self.build_parameter_values(draw), dict[str, Floats]()
        deviations = dict.fromkeys(self.deviations.terms, np.zeros(()))
        if "taste" in draw:
            batches: Iterable[tuple[Floats, Floats]] = [(draw["taste"].T[None], np.ones((1, 1)))]
        else:
            batches = self.integrator.iterate_posterior_nodes(values)
        for z_scores, weights in batches:
            nodes = self.deviations.add_deviations(values, z_scores.astype(float))
            for name, total in deviations.items():
                deviations[name] = total + (weights[:, None] * nodes[f"{name}_deviation"]).sum(0)
        for name, (rows, mean_map, taste_map) in self._summary_maps.items():
            coefficients = mean_map @ values[name].T + taste_map @ deviations[name]
            results.update(zip(rows, coefficients, strict=True))
        if (loadings := self._outside_loadings).any():
            shift = draw.get("nest_scale", 1) * loadings @ deviations["w"]
            results["outside"] = results.get("outside", draw["outside"]) + shift
        return results

    @cached_property
    def _outside_loadings(self) -> Floats:
        """The effect of each deviation of `w` on a person's `outside`, on the summary's columns."""
        state, origin = self.design.encoder_state, self.terms.origin
        if not origin.any() or "w" not in self._summary_maps:
            return np.zeros(0)
        _, mean_map, taste_map = self._summary_maps["w"]
        labels = np.array(self.deviations.varying["w"].labels)
        applied = (origin * ~state.is_constrained) @ np.equal.outer(state.column_names, labels)
        if state.increments is not None:
            loadings = state.increments.centered_loadings
            applied += loadings @ origin @ self.deviations.match_increments("w")
        applied *= not state.has_centered_tastes
        return mean_map @ origin[state.is_reported] @ taste_map - applied

    def transform_nodes(self, draw: Draw, z_scores: Floats) -> Floats:
        """Map standard normal nodes to the distribution of the tastes."""
        return z_scores

    def integrate_probabilities(self, draw: Draw, nodes: Floats | None = None) -> Floats:
        """Average new individuals' probabilities over `nodes`, by default the base nodes."""
        if nodes is None:
            nodes = get_standard_nodes(_NODE_COUNT, self.deviations.taste_count)[..., None]
        layout, choices = self.design.layout, self._choices
        if choices.is_affine and (self._training_index < 0).all():
            z_scores = self.transform_nodes(draw, nodes)[..., 0].T
            return choices.average_affine_probabilities(self.build_parameter_values(draw), z_scores)
        utilities = (self._compute_utility(draw, x) for x in split_nodes(nodes, layout.row_count))
        total: Any = sum(softmax(x, layout).sum(axis=0) for x in utilities)
        return total / len(nodes)

    def approximate_probabilities(self, draw: Draw) -> Floats:
        if (self._training_index >= 0).all():
            return self.compute_probabilities(draw)
        return self.integrate_probabilities(draw)[self.design.design_row_index]

    def integrate_reference_draws(self, node_count: int) -> tuple[Floats, Floats]:
        """Return the mean probabilities over the base nodes, and over `node_count` nodes.

        The reference draws divide the latter equally among them, in blocks of the base size.
        """
        nodes = get_standard_nodes(node_count, self.deviations.taste_count)[..., None]
        blocks, fit = np.split(nodes, node_count // _NODE_COUNT), self.reference_fit
        max_draws = min(len(blocks), _MAX_CORRECTION_DRAWS, 2 ** int(np.log2(fit.n_draws)))
        draws = list(fit.draws("estimate", max_draws))
        block_draws = (draws[index * len(draws) // len(blocks)] for index in range(len(blocks)))
        base: Any = sum(map(self.integrate_probabilities, draws))
        refined: Any = sum(map(self.integrate_probabilities, block_draws, blocks, strict=True))
        return base / len(draws), refined / len(blocks)

    @cached_property
    def _correction(self) -> tuple[Floats, Floats] | None:
        """Each row's factor and offset. Decreases are relative, to keep probabilities positive."""
        if (fit := self.reference_fit) is None or (self._training_index >= 0).all():
            return None
        count = _node_counts[fit] = _node_counts.get(fit) or select_node_count(fit)
        if count == _NODE_COUNT:
            return None
        base, refined = (x + 1e-300 for x in self.integrate_reference_draws(count))
        return np.minimum(refined / base, 1), np.maximum(refined - base, 0)

    def _compute_node_utilities(self, draw: Draw, node_count: int | None) -> tuple[Floats, Floats]:
        nodes = get_standard_nodes(node_count or _NODE_COUNT, self.deviations.taste_count)
        utilities = self._compute_utility(draw, nodes[..., None])
        return np.full((len(utilities), 1), 1 / len(utilities)), utilities

    def _compute_nodes(self, draw: Draw) -> tuple[Floats, Floats]:
        """Apply the correction to the weights, so that each node remains one individual."""
        weights, probabilities = super()._compute_nodes(draw)
        if self._correction is None:
            return weights, probabilities
        ratios = self._compute_correction_ratios(probabilities.mean(axis=0)) / len(weights)
        return np.broadcast_to(ratios, probabilities.shape), probabilities

    def _average_nodes(self, draw: Draw) -> Floats:
        if (self._training_index >= 0).all():
            return super()._average_nodes(draw)
        mean = self.integrate_probabilities(draw)
        return mean * self._compute_correction_ratios(mean)

    def _compute_correction_ratios(self, mean: Floats) -> Floats | float:
        """Compute the corrected probabilities over `mean`, the average over the base nodes."""
        if self._correction is None:
            return 1.0
        (factors, offsets), layout = self._correction, self.design.layout
        ratios = factors + offsets / (mean + 1e-300)
        return ratios / layout.sum_by_task(ratios * mean)[layout.task_of_row]

    def _compute_utility(self, draw: Draw, z_scores: Floats | None = None) -> Floats:
        """Use `z_scores`, of shape (node, taste, chooser or 1), for the new individuals."""
        values, index = self.build_parameter_values(draw), self._training_index
        if z_scores is None:
            z_scores = get_standard_nodes(_NODE_COUNT, self.deviations.taste_count)[..., None]
        z_scores = self.transform_nodes(draw, z_scores)
        if (index >= 0).any():
            trained = draw["taste"][index].T[None].astype(float)
            z_scores = trained if (index >= 0).all() else np.where(index >= 0, trained, z_scores)
        elif z_scores.shape[2] == 1 and not self.deviations.trait_names:
            values["is_one_chooser"] = True
        return self.terms.compute_utility(self.deviations.add_deviations(values, z_scores))

    def _compute_unweighted_likelihood(self, draw: Draw, by: str) -> Floats:
        if not self.data.is_linked or (by != "person" and self.data.is_panel):
            if self.data.answer_of_task is None and self._correction is not None:
                log_probabilities = np.log(self._average_nodes(draw) + 1e-300)
                return self.get_observations(by).sum_by_observation(log_probabilities[None])[0]
            return log_mean_exp(self._sum_log_probabilities(draw, by))
        integrator = self.integrator if by == "person" else self._choice_integrator
        if by not in self._likelihood_references:
            self._likelihood_references[by] = self._build_likelihood_reference(integrator)
        start, standard, offsets = self._likelihood_references[by]
        likelihood = integrator.bind_values(self.build_parameter_values(draw))
        modes = likelihood.find_modes(start)
        return integrator.integrate_adaptively(likelihood, modes, standard) + offsets

    def _build_likelihood_reference(self, integrator: TasteIntegrator) -> _LikelihoodReference:
        if self.reference_fit is None:
            return None, integrator.build_standard_nodes(_NODE_COUNT), 0.0
        draws = list(self.reference_fit.draws("posterior", _REFERENCE_DRAW_COUNT))
        mean = {name: np.mean([draw[name] for draw in draws], axis=0) for name in draws[0]}
        start = integrator.find_modes(self.build_parameter_values(mean), None)
        return start, *integrator.select_nodes(map(self.build_parameter_values, draws), start)

    @cached_property
    def _choice_integrator(self) -> TasteIntegrator:
        return self.integrator_class(self.terms, self.deviations, self.get_observations())

    def _sample_probabilities(self, draw: Draw, rng: np.random.Generator) -> Floats:
        data, deviations = self.data, self.deviations
        # If equal tasks were merged or counted, one coefficient draw would apply to many persons.
        is_unmerged = data.n_tasks == self.design.layout.task_count and (data.choosers <= 1).all()
        if data.persons is None and not data.is_linked and not (data.n_choices and is_unmerged):
            return self._average_nodes(draw)
        z_scores = rng.standard_normal((1, deviations.taste_count, deviations.chooser_count))
        return softmax(self._compute_utility(draw, z_scores), self.design.layout)[0]

    @cached_property
    def _summary_maps(self) -> dict[str, tuple[list[str], Floats, Floats]]:
        """For each term, its random summary rows and their loadings on its means and deviations."""
        maps = {}
        for name, term in self.deviations.terms.items():
            varying, labels = self.deviations.varying[name], np.array(term.labels or [name])
            mean_map = np.eye(len(labels))
            taste_map = 1.0 * (labels[:, None] == np.array(varying.labels))
            if term.constraint is not None:
                matches = self.deviations.match_increments(name)
                taste_map = taste_map * ~matches.any(axis=0) + term.constraint.basis @ matches
            if not taste_map.any():
                # Fourier features have no mean coefficient per attribute, only a deviation.
                labels, taste_map = np.array(varying.labels), np.eye(len(varying.labels))
                mean_map = np.zeros((len(labels), len(mean_map)))
            for taste in np.flatnonzero(~taste_map.any(axis=0)).tolist():
                # A deviation of the reference level subtracts from each of the other levels.
                is_level = np.strings.startswith(labels, f"{varying.attribute_names[taste]}[")
                taste_map[is_level, taste] = -1
            is_random = taste_map.any(axis=1)
            rows = [f"{name}[{x}]" if term.labels else name for x in labels[is_random]]
            maps[name] = (rows, mean_map[is_random], taste_map[is_random])
        return maps
