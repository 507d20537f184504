"""The market simulator: choice sets, the population, and predictions for stacked scenarios."""
