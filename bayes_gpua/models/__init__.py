"""One short file per model, and the parts that they share."""
