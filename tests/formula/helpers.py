"""Shared by the formula tests."""

import numpy as np


def format_rows(mask):
    return f"rows {np.flatnonzero(mask).tolist()}"
