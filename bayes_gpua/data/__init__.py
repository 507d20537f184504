"""Validated containers for choices, rankings and lotteries."""
