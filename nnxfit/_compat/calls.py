"""Seeing what a model is called with and what it returns, inside a function of the user's."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import NamedTuple

import jax
from flax import nnx

from nnxfit._base.types import PyTree


class Noted(NamedTuple):
    arguments: tuple[PyTree, ...]
    named: dict[str, PyTree]
    outputs: PyTree


@contextmanager
def noting_calls(model: nnx.Module, first_outputs: PyTree = None) -> Iterator[list[Noted]]:
    """Collects each `model(...)`, by giving a trace's own copy of the model a subclass for a while.

    Where the class allows no such subclass, no call is seen.

    Args:
        first_outputs: what the first call returns, in the place of its own outputs.
    """
    calls: list[Noted] = []
    own_type = type(model)

    def call(self: nnx.Module, *args: PyTree, **kwargs: PyTree) -> PyTree:
        outputs = own_type.__call__(self, *args, **kwargs)
        calls.append(Noted(args, kwargs, outputs if calls or first_outputs is None else first_outputs))
        return calls[-1].outputs

    if callable(model):
        with suppress(TypeError):
            is_pytree = not jax.tree_util.all_leaves([model])
            noting = type(own_type)(own_type.__name__, (own_type,), {"__call__": call}, pytree=is_pytree)  # type: ignore[misc]
            object.__setattr__(model, "__class__", noting)
    try:
        yield calls
    finally:
        object.__setattr__(model, "__class__", own_type)
