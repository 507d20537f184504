"""Plan a study: generate and evaluate its design, and estimate its power."""
