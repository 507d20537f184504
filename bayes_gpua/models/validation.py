"""Range checks on the arguments of models and of the functions that fit them."""

from numbers import Integral, Real

from bayes_gpua.errors import ModelError
from bayes_gpua.messages import Argument


def require_positive(name: str, value: object, *, allow_zero: bool = False) -> None:
    """Require a finite positive number. None passes, and selects the default."""
    if value is None or (allow_zero and value == 0):
        return
    if not isinstance(value, Real) or not 0 < float(value) < float("inf"):
        argument, bound = Argument(name, is_bare=True), "at least 0" if allow_zero else "above 0"
        raise ModelError(t"{argument} must be a number {bound}, not {value!r}. It can be omitted.")


def require_count(name: str, value: object, *, minimum: int = 1, maximum: int) -> None:
    """Require an integer in the closed range. None passes, and selects the default."""
    if value is not None and not (isinstance(value, Integral) and minimum <= int(value) <= maximum):
        argument, bounds = Argument(name, is_bare=True), f"from {minimum} to {maximum:,}"
        raise ModelError(t"{argument} must be a whole number {bounds}, not {value!r}.")


def require_integer(name: str, value: object, minimum: int) -> None:
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < minimum:
        raise ModelError(f"{name} must be an integer of at least {minimum}, not {value!r}.")


def require_observation_unit(by: str) -> None:
    if by not in ("choice", "person"):
        raise ModelError(f'by must be "choice" or "person", not {by!r}.')
