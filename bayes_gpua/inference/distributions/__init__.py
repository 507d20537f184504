"""Priors from PyMC distributions, held as arrays so that a saved fit needs no code."""
