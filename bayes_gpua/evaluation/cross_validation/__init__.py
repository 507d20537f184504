"""K-fold cross-validation and grid search."""
