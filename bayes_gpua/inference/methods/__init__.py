"""One module for each value of `fit(method=)`, and the table that lists them."""
