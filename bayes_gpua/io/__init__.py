"""Read files as tables, normalize columns and labels, and serialize them without pickle."""
