"""Consensus rankings and decisions from a fit to rankings."""
