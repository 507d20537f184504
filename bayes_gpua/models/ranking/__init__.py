"""Models of rankings, one in each module."""
