"""`Fit`: the result of every inference method, with its summary, predictions and file format."""
