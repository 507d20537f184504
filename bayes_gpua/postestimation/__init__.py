"""Quantities computed from a fit, each with an interval."""
