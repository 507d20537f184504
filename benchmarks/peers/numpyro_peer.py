"""NumPyro's NUTS on a mixed logit with independent normal tastes, on JAX's default device.

Arguments: a .npz file of `x` (person, task, option, attribute) and `choice` (person, task); then
the centering (0 to 1), the bits of precision, the numbers of chains, tuning draws and draws, and
the maximum tree depth.
"""

import json
import sys
import time

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from numpyro.infer import init_to_median
from numpyro.infer.hmc import hmc
from numpyro.infer.reparam import LocScaleReparam
from numpyro.infer.util import initialize_model

path, centering, bits = sys.argv[1:4]
chain_count, tune, draw_count, max_depth = map(int, sys.argv[4:])
numpyro.enable_x64(bits == "64")
arrays = np.load(path)
# Persons lie on the last axis, so that neighboring GPU threads read neighboring addresses.
x = jnp.asarray(arrays["x"].T.copy())
chosen = np.take_along_axis(arrays["x"], arrays["choice"][..., None, None], axis=2)
chosen = jnp.asarray(chosen.sum(axis=(1, 2)).T.copy())


@numpyro.handlers.reparam(config={"taste": LocScaleReparam(float(centering))})
def declare_model(x, chosen):
    mean = numpyro.sample("mean", dist.Normal(0, 2.5).expand([len(x), 1]))
    sd = numpyro.sample("sd", dist.Exponential(1).expand([len(x), 1]))
    taste = numpyro.sample("taste", dist.Normal(mean, sd).expand(chosen.shape))
    inclusive = jax.nn.logsumexp((x * taste[:, None, None]).sum(axis=0), axis=0)
    numpyro.factor("choice", (taste * chosen).sum() - inclusive.sum())


keys = jax.random.split(jax.random.key(1), chain_count)
info = initialize_model(
    keys, declare_model, model_args=(x, chosen), dynamic_args=True, init_strategy=init_to_median
)
initialize, advance = hmc(potential_fn_gen=info.potential_fn)


@jax.jit
def run_chains(points, keys, *data):
    """`MCMC(chain_method="vectorized")`, as one program whose compilation is not timed."""

    def initialize_chain(point, key):
        return initialize(point, tune, max_tree_depth=max_depth, model_args=data, rng_key=key)

    def advance_chains(state, _):
        state = jax.vmap(lambda chain: advance(chain, model_args=data))(state)
        population = jnp.hstack([state.z["mean"], jnp.exp(state.z["sd"])])[..., 0]
        return state, (population, state.num_steps, state.diverging)

    state = jax.vmap(initialize_chain)(points, keys)
    return jax.lax.scan(advance_chains, state, length=tune + draw_count)[1]


arguments = (info.param_info.z, keys, x, chosen)
program = run_chains.lower(*arguments).compile()
start = time.perf_counter()
draws, steps, diverging = (np.asarray(y)[tune:] for y in program(*arguments))
result = {"seconds": time.perf_counter() - start, "steps": steps.mean().item()}
print(
    json.dumps(result | {"divergent": int(diverging.sum()), "draws": draws.swapaxes(0, 1).tolist()})
)
