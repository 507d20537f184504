"""Limit BLAS to one thread while fitting.

NumPy and SciPy each have a thread pool. On small matrices the pools only contend for cores, with
each other and with parallel chains.
"""

from functools import cache
from typing import Any

import scipy.linalg  # noqa: F401  # Loads SciPy's BLAS, so that the controller finds it.
from threadpoolctl import ThreadpoolController


def limit_blas_threads() -> Any:
    return _get_controller().limit(limits=1, user_api="blas")


@cache
def _get_controller() -> ThreadpoolController:
    """Cached, because finding the libraries takes longer than a small fit."""
    return ThreadpoolController()
