"""exp and log without branches or library calls, so that loops over them vectorize.

All agree with NumPy to a few ULP.
"""

import math
from typing import Any

import numba
import numpy as np
from numba.extending import intrinsic

from bayes_gpua.kernels.kernel import compile_kernel

# The two-part ln 2 and `_ROUNDING_OFFSET` depend on the order of floating-point operations.
_compile_without_reassociation = compile_kernel(forceinline=True, fastmath={"contract"})

_ROUNDING_OFFSET = 1.5 * 2.0**52  # Adding it leaves the nearest integer in the low bits.
_LN2_HIGH = float(np.float32(math.log(2)))
_LN2_LOW = -1.904654299957768e-09
_EXP_SERIES = tuple(1 / math.factorial(power) for power in range(12, -1, -1))
_ATANH_SERIES = tuple(2 / power for power in range(19, 0, -2))
_SQRT_HALF_BITS = int(np.float64(math.sqrt(0.5)).view(np.int64))
_MIN_ARGUMENT = -230.0
_ROUNDING_OFFSET32 = np.float32(1.5 * 2.0**23)
_EXP_SERIES32 = tuple(map(np.float32, _EXP_SERIES[-7:]))
_ATANH_SERIES32 = tuple(map(np.float32, _ATANH_SERIES[-4:]))
_SQRT_HALF_BITS32 = np.float32(math.sqrt(0.5)).view(np.int32)
_MIN_ARGUMENT32 = np.float32(-40)


def _build_bitcast(source: Any, target: Any) -> Any:
    def generate_bitcast(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.bitcast(arguments[0], context.get_value_type(target))

    return intrinsic(lambda context, value: (target(source), generate_bitcast))


_view_int = _build_bitcast(numba.float64, numba.int64)
_view_float = _build_bitcast(numba.int64, numba.float64)
_view_int32 = _build_bitcast(numba.float32, numba.int32)
_view_float32 = _build_bitcast(numba.int32, numba.float32)


@_compile_without_reassociation
def exp(x: float) -> float:
    """Compute exp(x) for x ≤ 700, flushing results below 1e-100 to zero to avoid subnormals."""
    rounded = x * (1 / math.log(2)) + _ROUNDING_OFFSET
    exponent = rounded - _ROUNDING_OFFSET
    remainder = x - exponent * _LN2_HIGH - exponent * _LN2_LOW
    series = 0.0
    for coefficient in _EXP_SERIES:
        series = series * remainder + coefficient
    return 0.0 if x < _MIN_ARGUMENT else series * _view_float((_view_int(rounded) + 1023) << 52)


@_compile_without_reassociation
def log(x: float) -> float:
    """Compute log(x) for finite x ≥ 1."""
    exponent = (_view_int(x) - _SQRT_HALF_BITS) >> 52
    mantissa = _view_float(_view_int(x) - (exponent << 52))
    ratio = (mantissa - 1) / (mantissa + 1)
    series = 0.0
    for coefficient in _ATANH_SERIES:
        series = series * (ratio * ratio) + coefficient
    float_exponent = _view_float(_view_int(_ROUNDING_OFFSET) + exponent) - _ROUNDING_OFFSET
    return float_exponent * math.log(2) + ratio * series


@_compile_without_reassociation
def exp32(x: Any) -> Any:
    """Compute `exp` in single precision for x ≤ 80, flushing results below 4e-18 to zero."""
    rounded = x * np.float32(1 / math.log(2)) + _ROUNDING_OFFSET32
    remainder = x - (rounded - _ROUNDING_OFFSET32) * np.float32(math.log(2))
    series = np.float32(0)
    for coefficient in _EXP_SERIES32:
        series = series * remainder + coefficient
    power = _view_float32(np.int32((_view_int32(rounded) + 127) << 23))
    return np.float32(0) if x < _MIN_ARGUMENT32 else series * power


@_compile_without_reassociation
def log32(x: Any) -> Any:
    """Compute `log` in single precision."""
    exponent, one = np.int32(_view_int32(x) - _SQRT_HALF_BITS32) >> 23, np.float32(1)
    mantissa = _view_float32(np.int32(_view_int32(x) - (exponent << 23)))
    ratio = (mantissa - one) / (mantissa + one)
    series = np.float32(0)
    for coefficient in _ATANH_SERIES32:
        series = series * (ratio * ratio) + coefficient
    return np.float32(np.int32(exponent)) * np.float32(math.log(2)) + ratio * series
