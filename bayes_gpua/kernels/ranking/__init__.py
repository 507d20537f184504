"""Likelihoods of rankings, and the search for a consensus order."""
