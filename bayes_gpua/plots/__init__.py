"""Matplotlib plots. Each takes `ax=` and returns it."""
