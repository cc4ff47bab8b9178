"""Pieces that the networks share."""

import jax
import jax.numpy as jnp
from flax import nnx


def as_float(inputs: jax.Array) -> jax.Array:
    return inputs / 255 if inputs.dtype == jnp.uint8 else jnp.asarray(inputs)


def conv(inputs: int, outputs: int, rngs: nnx.Rngs, *, size: int = 3, stride: int = 1) -> nnx.Conv:
    """A convolution for use before BatchNorm, which makes a bias redundant."""
    init = nnx.initializers.he_normal()
    return nnx.Conv(inputs, outputs, (size, size), stride, use_bias=False, kernel_init=init, rngs=rngs)


def batch_norm(features: int, rngs: nnx.Rngs) -> nnx.BatchNorm:
    # With Flax's momentum of 0.99, the statistics lag behind the weights for hundreds of steps.
    return nnx.BatchNorm(features, momentum=0.9, rngs=rngs)


class ConvBlock(nnx.Module):
    def __init__(self, inputs: int, outputs: int, rngs: nnx.Rngs) -> None:
        self.conv = conv(inputs, outputs, rngs)
        self.norm = batch_norm(outputs, rngs)

    def __call__(self, x: jax.Array) -> jax.Array:
        return nnx.relu(self.norm(self.conv(x)))
