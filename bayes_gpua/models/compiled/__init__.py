"""Samplers for linear utilities, which read tables of the priors and compile no graph."""
