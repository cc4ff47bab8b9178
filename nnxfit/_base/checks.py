"""Checks of plain arguments and of extras, with errors that state the rule and the value received."""

import importlib
import math
import numbers
from types import ModuleType
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from flax import nnx


def whole(name: str, value: float, minimum: int = 1) -> int:
    """`value` as an int. A float that is whole, such as 1e6, is accepted."""
    is_number = isinstance(value, numbers.Real) and not isinstance(value, bool)
    if not is_number or not math.isfinite(value) or value != int(value) or value < minimum:
        raise ValueError(f"{name} must be a whole number of at least {minimum}, got {brief(value)}.")
    return int(value)


def positive(name: str, value: float) -> float:
    if not isinstance(value, numbers.Real) or isinstance(value, bool) or not 0 < float(value) < math.inf:
        raise ValueError(f"{name} must be a positive number, got {brief(value)}.")
    return float(value)


def decay(name: str, value: float) -> float:
    if not isinstance(value, numbers.Real) or not 0 <= float(value) < 1:
        raise ValueError(f"{name} must be at least 0 and below 1, such as 0.99, got {brief(value)}.")
    return float(value)


def seed(value: int) -> int:
    if whole("seed", value, 0) >= 2**32:
        raise ValueError(f"seed must be below 2**32, got {value}.")
    return int(value)


def function(name: str, value: object, form: str) -> None:
    if not callable(value):
        raise TypeError(f"{name} must be a function {form}, got {brief(value)}.")


def model(value: object, call: str) -> None:
    from flax import nnx  # the `nnxfit` command imports this module, and must not wait for JAX

    if not isinstance(value, nnx.Module):
        raise TypeError(
            f"model must be an instance of nnx.Module, got {brief(value)}. The order is {call}. "
            "Several networks go in one module, such as nnx.Dict(generator=..., critic=...)."
        )


def rngs(value: "nnx.Rngs") -> "nnx.Rngs":
    from flax import nnx

    if not isinstance(value, nnx.Rngs):
        raise TypeError(f"rngs must be an nnx.Rngs, such as nnx.Rngs(0), got {brief(value)}.")
    return value


def import_extra(module: str, extra: str) -> ModuleType:
    """Imports a library that one of nnxfit's extras installs."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise ImportError(
            f"Cannot import {module} ({error}). It comes with nnxfit's extra {extra!r}. In a clone of nnxfit, run "
            f"pip install '.[{extra}]'. With its git URL, run pip install 'nnxfit[{extra}] @ git+URL'."
        ) from error


def brief(value: object) -> str:
    """A value as an error shows it: itself if it is small, else its type."""
    if value is None or isinstance(value, numbers.Number | str):
        return repr(value)[:120]
    return f"the class {value.__name__}" if isinstance(value, type) else f"a {type(value).__name__}"
