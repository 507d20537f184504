"""Random coefficients (hierarchical Bayes): a continuous distribution over persons."""
