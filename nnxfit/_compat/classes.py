"""Changing the class of a module that exists, and running a layer with other weights."""

from types import SimpleNamespace

import jax
from flax import nnx


def set_class(module: nnx.Module, kind: type) -> None:
    """Changes the module itself, so that every holder of it sees the change."""
    object.__setattr__(module, "__class__", kind)


def convolve(layer: nnx.Conv, inputs: jax.Array, kernel: jax.Array) -> jax.Array:
    """The layer's convolution, with its strides and padding, but with this kernel and no bias."""
    stand_in = SimpleNamespace(**vars(layer) | {"kernel": kernel, "bias": None, "use_bias": False})
    return nnx.Conv.__call__(stand_in, inputs)  # type: ignore[arg-type]
