"""Wrapping a model's `__call__`, or another method, for a while."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial

import jax
from flax import nnx

from nnxfit._base.types import PyTree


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
            wrapped = type(own_type)(own_type.__name__, (own_type,), {method: call}, pytree=is_pytree)  # type: ignore[misc]
            object.__setattr__(model, "__class__", wrapped)
    try:
        yield
    finally:
        object.__setattr__(model, "__class__", own_type)
