"""Encode lotteries as the branch table that the prospect-theory kernel reads."""

from dataclasses import dataclass

import numpy as np

from bayes_gpua.arrays import Floats
from bayes_gpua.data.lottery.lottery_data import LotteryData
from bayes_gpua.errors import ChoiceDataError, NotIdentifiedError, format_truncated_list
from bayes_gpua.io.stored_types import register_stored_type
from bayes_gpua.kernels.prospect import build_branch_table


@register_stored_type(
    "Stakes",
    is_cumulative="cumulative",
    is_prelec="prelec",
    free_parameters="learned",
    unidentified_parameters="unknown",
)
@dataclass(frozen=True)
class LotteryEncoder:
    """The training state of a lottery model.

    Attributes:
        unit: The amount whose value is 1.
        is_cumulative: Whether decision weights are rank-dependent.
        is_prelec: Whether the weighting function is Prelec's.
        use_reference: Whether outcomes are measured from the task's reference point.
        free_parameters: The parameters that are estimated.
        unidentified_parameters: For each kind of outcome absent from the training data, the
            parameters that it needs and that are neither fixed nor estimated.
    """

    unit: float
    is_cumulative: bool
    is_prelec: bool
    use_reference: bool
    free_parameters: tuple[str, ...]
    unidentified_parameters: dict[str, tuple[str, ...]]

    def compute_columns(self, data: LotteryData) -> Floats:
        amounts = compute_relative_outcomes(data, self.use_reference)
        return self.encode_lotteries(amounts, data.probabilities)

    def encode_lotteries(self, amounts: Floats, probabilities: Floats) -> Floats:
        """Both arguments have shape (branch, row); `amounts` are relative to the reference."""
        for kind in sorted(find_outcome_kinds(amounts, probabilities)):
            if names := self.unidentified_parameters.get(kind):
                raise NotIdentifiedError(
                    f"These lotteries have {kind} and the training data had none, so "
                    f"{format_truncated_list(names)} is unknown. Fit to choices with {kind}, or "
                    f"give the model a value, as in {names[0]}=1."
                )
        options = {"cumulative": self.is_cumulative, "prelec": self.is_prelec}
        return build_branch_table(amounts / self.unit, probabilities, **options)


def compute_relative_outcomes(data: LotteryData, use_reference: bool) -> Floats:
    """Return outcomes minus reference points, of shape (branch, row); 0 for unused branches."""
    if not isinstance(data, LotteryData):
        raise ChoiceDataError(
            f"A lottery model needs LotteryData, not a {type(data).__name__}. Read the table with "
            "LotteryData.from_long or LotteryData.from_wide."
        )
    return (data.outcomes - use_reference * data.references) * (data.probabilities > 0)


def find_outcome_kinds(amounts: Floats, probabilities: Floats) -> set[str]:
    """Return which of "gains", "losses", "uncertain gains" and "uncertain losses" occur."""
    is_uncertain = (probabilities > 0) & (probabilities < 1)
    masks = {"gains": amounts > 0, "losses": amounts < 0}
    masks |= {f"uncertain {kind}": mask & is_uncertain for kind, mask in masks.items()}
    return {kind for kind, mask in masks.items() if mask.any()}


def compute_default_unit(data: LotteryData, use_reference: bool) -> float:
    """Return the geometric mean magnitude of the gains and losses, to six significant digits."""
    sizes = np.abs(compute_relative_outcomes(data, use_reference))
    # Weighting by probability makes the result invariant to splitting a branch in two.
    weights = (data.choosers * data.weights)[data.task_of_row] * data.probabilities * (sizes > 0)
    if not weights.any():
        raise NotIdentifiedError(
            "Every outcome equals the reference point. Check outcome= and reference=."
        )
    log_sizes = np.log(np.where(sizes > 0, sizes, 1))
    return float(f"{np.exp(np.average(log_sizes, weights=weights)):.6g}")
