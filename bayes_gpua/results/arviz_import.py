"""Read a sampler's draws of a built model from ArviZ's `DataTree`."""

from typing import TYPE_CHECKING, Any

import numpy as np

from bayes_gpua.arrays import Arrays
from bayes_gpua.errors import ModelError, format_truncated_list

if TYPE_CHECKING:
    import pymc as pm

_MIN_DRAW_COUNT = 4
# `Fit.to_arviz` keeps the unclustered draws in the first. `pm.do` and `pm.observe` move a
# parameter to the last two.
_PARAMETER_GROUPS = ("model_posterior", "posterior", "constant_data", "observed_data")


def read_parameters(idata: Any, built: pm.Model) -> Arrays:
    """Return the draws of each parameter of `built`, by its name without the model's prefix."""
    if "posterior" not in getattr(idata, "children", ()):
        raise ModelError(
            "idata must be an xarray.DataTree with a posterior group, as pm.sample returns, not "
            f"this {type(idata).__name__}."
        )
    groups = [idata[x].to_dataset() for x in _PARAMETER_GROUPS if x in idata.children]
    sizes = {dim: groups[0].sizes.get(dim, 0) for dim in ("chain", "draw")}
    if sizes["draw"] < _MIN_DRAW_COUNT or not sizes["chain"]:
        raise ModelError(
            f"idata has {sizes['chain']} chains of {sizes['draw']} draws, and a fit needs chains "
            f'of at least {_MIN_DRAW_COUNT}. For a posterior mode, use fit(data, method="map").'
        )
    arrays = {}
    for name in (x.name for x in (*built.free_RVs, *built.deterministics)):
        if (variable := next((x[name] for x in groups if name in x), None)) is None:
            raise ModelError(
                f"idata has no draws of {name}, only of {format_truncated_list(list(groups[0]))}. "
                "Sample model.build(data), and if you gave build a name, pass it as name=."
            )
        variable = variable.expand_dims({k: n for k, n in sizes.items() if k not in variable.dims})
        coords = {dim: list(built.coords[dim]) for dim in built.named_vars_to_dims.get(name, ())}
        if set(variable.dims) != {*sizes, *coords} or any(
            sorted(variable[dim].values.tolist()) != sorted(x) for dim, x in coords.items()
        ):
            expected = "; ".join(f"{k}: {format_truncated_list(x)}" for k, x in coords.items())
            raise ModelError(
                f"The draws of {name} do not have this model's coordinates ({expected or 'none'}). "
                "Pass the model and the data on which build was called."
            )
        values = variable.sel(coords).transpose(*sizes, *coords).values
        if not np.isfinite(values).all():
            raise ModelError(f"The draws of {name} have missing or infinite values. Sample again.")
        arrays[built.name_of(name)] = values.astype(float)
    return arrays


def read_sample_stats(idata: Any) -> Arrays:
    """Return the sampler's statistics that have one number for each draw."""
    variables = idata["sample_stats"].data_vars if "sample_stats" in idata.children else {}
    return {
        name: x.values
        for name, x in variables.items()
        if x.dims == ("chain", "draw") and x.dtype.kind in "biuf"
    }
