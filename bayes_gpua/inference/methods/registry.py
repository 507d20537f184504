"""The table of inference methods. To add one, write its module and add a row."""

from collections.abc import Callable

import numpy as np

from bayes_gpua.inference.draws import Draws
from bayes_gpua.inference.methods.laplace import run_laplace
from bayes_gpua.inference.methods.map_estimation import run_map
from bayes_gpua.inference.methods.nuts import run_nuts
from bayes_gpua.inference.posterior import PosteriorSpec, SamplerSettings

type InferenceMethod = Callable[[PosteriorSpec, SamplerSettings, np.random.Generator], Draws]

INFERENCE_METHODS: dict[str, InferenceMethod] = {
    "nuts": run_nuts,
    "laplace": run_laplace,
    "map": run_map,
}
