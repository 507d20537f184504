"""The discrete choice models, one per module."""
