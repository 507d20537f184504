"""Formulas: parsing by formulaic behind an allowlist, and design matrices from tables."""
