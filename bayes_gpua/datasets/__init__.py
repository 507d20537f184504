"""Published choice data, ready to fit. All but `pc` and `speakers` download on first use."""

from bayes_gpua.datasets.downloads import fetch
from bayes_gpua.datasets.experiments import molter, noguchi, pc, speakers
from bayes_gpua.datasets.surveys import electricity, swissmetro

__all__ = ["electricity", "fetch", "molter", "noguchi", "pc", "speakers", "swissmetro"]
