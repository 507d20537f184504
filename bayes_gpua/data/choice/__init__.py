"""`ChoiceData`, and its parsers for long tables, wide tables and conjoint surveys."""
