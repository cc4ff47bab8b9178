"""How far a run is, as a step sees it, and the step's random keys."""

from typing import NamedTuple

import jax
from flax import nnx


class Clock(NamedTuple):
    """Tells a step how far the run is. The values are traced, so a step that reads them is compiled only once.

    Attributes:
        step: the number of steps done before this one, as in optax.
        epoch: the current epoch, counted from 1.
        progress: the fraction of the run done before this step, from 0 to 1.
        key: a random key that depends only on the seed and the step.

    >>> from nnxfit import Clock
    >>> def kl_weight(clock):  # rises to 1 over the first half of the run
    ...     return jnp.minimum(2 * clock.progress, 1)
    >>> float(kl_weight(Clock(step=25, epoch=1, progress=0.25, key=jax.random.key(0))))
    0.5
    """

    step: jax.Array
    epoch: jax.Array
    progress: jax.Array
    key: jax.Array


def stream_key(key: jax.Array, stream: bytes) -> jax.Array:
    """A key for one use, which differs from all that a step splits off the clock's. `stream` has four bytes."""
    return jax.random.fold_in(key, int.from_bytes(stream))


def rngs_from(key: jax.Array) -> nnx.Rngs:
    return nnx.Rngs(stream_key(key, b"rngs"))
