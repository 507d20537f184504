"""The undocumented graph utilities of PyMC and PyTensor that other packages need."""

from pymc.distributions.distribution import support_point
from pymc.logprob.utils import ParameterValueError
from pymc.pytensorf import constant_fold, rvs_in_graph
from pytensor.graph import vectorize_graph

__all__ = [
    "ParameterValueError",
    "constant_fold",
    "rvs_in_graph",
    "support_point",
    "vectorize_graph",
]
