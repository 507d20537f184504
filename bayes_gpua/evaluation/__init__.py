"""Model evaluation: LOO, WAIC, cross-validation and posterior predictive checks."""
