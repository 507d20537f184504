"""Design matrices, utility terms, prior scaling and identification checks."""
