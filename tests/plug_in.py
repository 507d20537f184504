"""For tests that compare a result with a formula at one parameter value."""

from dataclasses import replace


def make_plug_in(fit):
    """The same `"map"` fit, with estimates at the posterior mode and not averaged over draws."""
    return replace(fit, found=replace(fit.found, is_plug_in=True))
