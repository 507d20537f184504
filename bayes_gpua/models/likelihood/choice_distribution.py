"""`Choice`: the logit likelihood of choice data, as a PyMC distribution."""

from typing import Any

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pymc.util import UNSET

from bayes_gpua.arrays import Floats, Tensor
from bayes_gpua.backends import kernel_op  # noqa: F401  # Registers the op that wraps kernels.
from bayes_gpua.data.choice.choice_data import ChoiceData
from bayes_gpua.errors import ModelError
from bayes_gpua.inference.named_variables import declare_dims
from bayes_gpua.kernels.softmax import MASKED_UTILITY, log_softmax
from bayes_gpua.models.likelihood import parts


class Choice(pm.Discrete):
    """The choices in `data`, with probabilities that are each task's softmax of `utility`.

    The variable has one entry per choice, so a counted task has several. An entry is the index of
    the chosen option among its task's rows. Phantoms are never chosen, and the log density is
    multiplied by the survey weights. On scenarios it is unobserved, with one choice per task.

    Args:
        name: The variable's name.
        utility: One value per row of `data.frame`, as an array or a PyTensor variable.
        data: The choice sets, with or without choices.
        weights: A factor on each task's log-likelihood, in place of the survey weights.
        **kwargs: As for any PyMC distribution. `observed` defaults to the choices in `data`, and
            `dims` to "observation" or, if `name` is not "choice", "<name>_observation".

    Raises:
        ChoiceDataError: `data` is not `ChoiceData`.
        ModelError: `utility`, `weights` or `observed` has the wrong shape.

    Example:
        >>> import pymc as pm
        >>> import bayes_gpua as bg
        >>> data = bg.datasets.pc()
        >>> with pm.Model():
        ...     utility = pm.Normal("w") * bg.build_design_matrix(data, "cpu")["cpu"].to_numpy()
        ...     bg.Choice("choice", utility=utility, data=data).type.shape
        (1088,)
    """

    def __new__(cls, name: str, utility: Any, data: ChoiceData, **kwargs: Any) -> Tensor:
        parts.require_choice_data(data)
        if (observed := kwargs.setdefault("observed", UNSET)) is UNSET:
            observed = kwargs["observed"] = None if data.counts is None else data.chosen_indices
        choice_count = int(data.choosers.sum())
        if not (observed is None or hasattr(observed, "owner") or len(observed) == choice_count):
            raise ModelError(f"observed has {len(observed)} entries, and needs {choice_count}.")
        if "dims" not in kwargs:
            dim = "observation" if name == "choice" else f"{name}_observation"
            kwargs["dims"] = declare_dims({dim: range(choice_count)})
        return super().__new__(cls, name, utility, data, **kwargs)

    @classmethod
    def dist(
        cls, utility: Any, data: ChoiceData, *, weights: Floats | None = None, shape: Any = None
    ) -> Tensor:
        """Create the distribution outside a model, for `pm.logp` and `pm.draw`.

        Args:
            utility: One value per row of `data.frame`.
            data: The choice sets.
            weights: A factor on each task's log-likelihood, in place of the survey weights.
            shape: PyMC passes it. The shape is always one entry per choice.

        Returns:
            An unnamed random variable.

        Raises:
            ChoiceDataError: `data` is not `ChoiceData`.
            ModelError: `utility` or `weights` has the wrong shape.
        """
        parts.require_choice_data(data)
        utility = pt.as_tensor(parts.convert_argument("utility", utility, [(data.n_rows,)], data))
        weights = data.weights if weights is None else weights
        weights = parts.convert_argument("weights", weights, [(data.n_tasks,)], data)
        layout, rows = parts.build_tile_layout(data)
        tasks = np.repeat(np.arange(data.n_tasks), data.choosers.astype(np.int64))
        first, sizes, layout_rows = data.starts[tasks], data.sizes[tasks], np.argsort(rows)

        def compute_log_probabilities(utility: Tensor) -> Tensor:
            """The result is in the order of `layout`."""
            if data.is_phantom.any():
                utility = utility + MASKED_UTILITY * data.is_phantom
            return log_softmax(pt.specify_shape(utility, data.n_rows)[rows][None], layout)[0]

        def compute_logp(index: Tensor, utility: Tensor, task_weights: Tensor) -> Tensor:
            chosen = pt.as_tensor(layout_rows)[first + pt.clip(index, 0, sizes - 1)]
            log_probabilities = task_weights[tasks] * compute_log_probabilities(utility)[chosen]
            return pt.where((index >= 0) & (index < sizes), log_probabilities, -np.inf)

        def draw_choices(utility: Tensor, *_: Tensor) -> Tensor:
            # Each task's probabilities sum to 1, so task t spans [t, t + 1] of the cumulative sum.
            cumulative = pt.exp(compute_log_probabilities(utility))[layout_rows].cumsum()
            uniform = pm.Uniform.dist(shape=len(tasks)).astype("float64")
            index = pt.clip(pt.searchsorted(cumulative, tasks + uniform) - first, 0, sizes - 1)
            return pt.specify_shape(index, len(tasks))

        is_choosable = ~data.is_phantom
        first_choosable = np.flatnonzero(is_choosable)[
            (is_choosable.cumsum() - is_choosable)[first]
        ]
        return pm.CustomDist.dist(
            utility,
            weights,
            dist=draw_choices,
            logp=compute_logp,
            support_point=lambda *_: pt.as_tensor(first_choosable - first),
            signature="(row),(task)->(observation)",
            class_name="Choice",
        )
