"""Pieces that the networks share."""

from functools import partial

import jax
import jax.numpy as jnp
from flax import nnx
from flax.typing import Key

from nnxfit._types import PyTree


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


def run_block(block: nnx.Module, *inputs: PyTree, remat: bool = False, method: str = "__call__") -> PyTree:
    """Calls a block so that all blocks of one structure are traced and differentiated once.

    With `remat`, the backward pass keeps only the inputs, and computes the rest again.
    """
    structure, state = nnx.split(block)
    outputs, changes = _traced_once(structure, method, remat, state, inputs)
    nnx.update(block, changes)
    return outputs


# XLA then optimises a block once, and not once for each call. Older releases of JAX cannot ask for that.
@partial(jax.jit, static_argnums=(0, 1, 2), inline=jax.Inline.XLA_LATE if hasattr(jax, "Inline") else False)
def _traced_once(structure: nnx.GraphDef[nnx.Module], method: str, remat: bool, *arrays: PyTree) -> PyTree:
    def call(state: nnx.State, inputs: PyTree) -> tuple[PyTree, nnx.State]:
        block, before = nnx.merge(structure, state, copy=True), dict(nnx.to_flat_state(state))

        # Unlike nnx.jit, this hands back only what has changed, which is how a run knows that the rest is frozen.
        def has_changed(path: tuple[Key, ...], value: PyTree) -> bool:
            return list(map(id, jax.tree.leaves(value))) != list(map(id, jax.tree.leaves(before.get(path))))

        return getattr(block, method)(*inputs), nnx.state(block, has_changed)

    return (jax.checkpoint(call) if remat else call)(*arrays)
