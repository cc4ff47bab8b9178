"""Changing the class of a module that exists."""

from flax import nnx


def set_class(module: nnx.Module, kind: type) -> None:
    """Changes the module itself, so that every holder of it sees the change."""
    object.__setattr__(module, "__class__", kind)
