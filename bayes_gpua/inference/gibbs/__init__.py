"""Hamiltonian Monte Carlo within Gibbs, for a logit with random coefficients on a panel."""
