"""Feature maps from attribute columns to utility terms: linear, smooth and Fourier."""
