"""Random coefficients whose population distribution is a mixture of normals."""
