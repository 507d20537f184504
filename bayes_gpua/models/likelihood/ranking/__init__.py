"""The predictors and posterior specifications that the ranking models share."""
