"""Market simulation: shares, revenue, assortments, prices and attribute valuation."""
