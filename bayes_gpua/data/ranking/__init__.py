"""Ranking data and its readers."""
