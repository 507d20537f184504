"""Preference heterogeneity: random coefficients and latent classes."""
