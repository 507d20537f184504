"""Posteriors and predictors: a model's likelihood, bound to a data set."""
