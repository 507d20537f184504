"""The terms that carry a context model to choice sets that were not in training."""
