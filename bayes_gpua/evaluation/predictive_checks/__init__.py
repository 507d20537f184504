"""Posterior predictive checks for choices and rankings."""
