"""Risk preferences implied by a fit of prospect theory."""
