"""Choice data whose options are lotteries."""
