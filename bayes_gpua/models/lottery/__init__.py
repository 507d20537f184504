"""Models of choices between lotteries."""
