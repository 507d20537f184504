"""Posterior specifications and the inference methods that fit them, independent of any model."""
