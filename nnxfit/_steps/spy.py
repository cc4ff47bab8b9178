"""Seeing what a model is called with and what it returns, inside a function of the user's."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

from flax import nnx

from nnxfit._compat.classes import around_calls
from nnxfit._types import PyTree


class Noted(NamedTuple):
    arguments: tuple[PyTree, ...]
    named: dict[str, PyTree]
    outputs: PyTree


@contextmanager
def noting_calls(model: nnx.Module, first_outputs: PyTree = None) -> Iterator[list[Noted]]:
    """Collects each `model(...)`.

    Args:
        first_outputs: what the first call returns, in the place of its own outputs.
    """
    calls: list[Noted] = []

    def note(own_call: Callable[..., PyTree], /, *args: PyTree, **kwargs: PyTree) -> PyTree:
        outputs = own_call(*args, **kwargs)
        calls.append(Noted(args, kwargs, outputs if calls or first_outputs is None else first_outputs))
        return calls[-1].outputs

    with around_calls(model, note):
        yield calls
