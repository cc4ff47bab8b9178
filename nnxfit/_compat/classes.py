"""Changing the class of a module that exists, and recognising the classes of optional libraries."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from types import SimpleNamespace

import jax
from flax import nnx

from nnxfit._types import PyTree


def set_class(module: nnx.Pytree, kind: type) -> None:
    """Changes the module itself, so that every holder of it sees the change."""
    object.__setattr__(module, "__class__", kind)


@contextmanager
def around_calls(model: nnx.Pytree, wrapper: Callable[..., PyTree], method: str = "__call__") -> Iterator[None]:
    """Makes `model(...)` call `wrapper(its own call, ...)`, by giving a trace's own copy a subclass for a while.

    Where the class allows no such subclass, nothing changes.
    """
    own_type = type(model)

    def call(self: nnx.Pytree, *args: PyTree, **kwargs: PyTree) -> PyTree:
        return wrapper(partial(getattr(own_type, method), self), *args, **kwargs)

    if hasattr(model, method):
        with suppress(TypeError):
            is_pytree = not jax.tree_util.all_leaves([model])
            set_class(model, type(own_type)(own_type.__name__, (own_type,), {method: call}, pytree=is_pytree))  # type: ignore[misc]
    try:
        yield
    finally:
        set_class(model, own_type)


def convolve(layer: nnx.Conv, inputs: jax.Array, kernel: jax.Array) -> jax.Array:
    """The layer's convolution, with its strides and padding, but with this kernel and no bias."""
    stand_in = SimpleNamespace(**vars(layer) | {"kernel": kernel, "bias": None, "use_bias": False})
    return nnx.Conv.__call__(stand_in, inputs)  # type: ignore[arg-type]


def instance_of(value: object, package: str, *names: str) -> bool:
    """`isinstance`, for the classes of a library that may not be installed."""
    return any(base.__name__ in names and base.__module__.partition(".")[0] == package for base in type(value).__mro__)
