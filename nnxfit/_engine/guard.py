"""Keeping the model's weights from before a step that fails.

A check inside each step would slow a small model by a tenth or more. So a small state is not overwritten: it stays
until its call has ended well, and a call that has failed is run again step by step. A large state cannot be held
twice. There, each step keeps the old value of a weight that it would ruin.
"""

import math
from enum import Enum
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from nnxfit._base.devices import to_host
from nnxfit._base.graph import Arrays, Graph
from nnxfit._engine.explicit import Changes
from nnxfit._types import Leaf

_MOST_BYTES_KEPT = 64 * 2**20
_LESS_ON_AN_ACCELERATOR = 4  # whose weights must be copied to the host to be checked


class Weights(NamedTuple):
    """Positions in the state of `(model, optimizer)`."""

    model: frozenset[int]
    params: frozenset[int]

    @staticmethod
    def of(graph: Graph) -> "Weights":
        model = frozenset(i for i, path in enumerate(graph.paths) if path[0] == "0")
        return Weights(model, model.intersection(graph.select(nnx.Param)))

    def guarded(self, state: Arrays, changes: Changes, failed: jax.Array) -> tuple[Changes, jax.Array]:
        """The changes less those that must not happen, and whether the step would have ruined a parameter.

        Each weight is decided by itself, and the optimizer is left alone. Otherwise XLA holds every gradient at once.
        """

        def unless(refused: jax.Array, i: int) -> jax.Array:
            old, new = (_in(jax.memory.Space.Device, x) for x in (state[i], changes[i]))
            return _in(jax.typeof(changes[i]).memory_space, jnp.where(refused, old.astype(new.dtype), new))

        ruined = {
            i: _ruined(*(_in(jax.memory.Space.Device, x) for x in (state[i], changes[i])))
            for i in sorted(self.params & changes.keys())
        }
        any_ruined = jnp.array([each.any() for each in ruined.values()], bool).any()
        kept = {i: unless(failed | ruined.get(i, any_ruined), i) for i in sorted(self.model & changes.keys())}
        return changes | kept, any_ruined

    def are_ruined(self, before: Arrays, after: Arrays) -> bool:
        """Whether a parameter has gone from finite to not finite. This waits for the device."""
        changed = [i for i in sorted(self.params) if after[i] is not before[i]]
        return any(
            not np.isfinite(new).all() and (np.isfinite(to_host([before[i]])[0]) & ~np.isfinite(new)).any()
            for i, new in zip(changed, to_host([after[i] for i in changed]), strict=True)
        )


def is_small(changes: Changes, *, on_cpu: bool) -> bool:
    size = sum(math.prod(x.shape) * x.dtype.itemsize for x in changes.values())
    return size * (1 if on_cpu else _LESS_ON_AN_ACCELERATOR) <= _MOST_BYTES_KEPT


def _ruined(old: jax.Array, new: jax.Array) -> jax.Array:
    return jnp.isfinite(old) & ~jnp.isfinite(new)


def _in(space: Enum, array: Leaf) -> jax.Array:
    return array if jax.typeof(array).memory_space == space else jax.device_put(array, space)
