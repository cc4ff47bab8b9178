"""The best weights of a run that saves no checkpoints, held on the host for `restore_best`."""

from collections.abc import Callable
from functools import partial

import jax
import numpy as np
from flax import nnx

from nnxfit._base import text
from nnxfit._base.graph import Arrays, Graph, KeyPath, without_intermediates
from nnxfit._engine.layout import Layout
from nnxfit._store.model import differences, type_of
from nnxfit._store.shards import Shards, Tree
from nnxfit._types import Leaf


class HeldWeights:
    """Each process holds the shards of its own devices. What training leaves alone is not copied.

    Args:
        copied: the copies of `arrays` that were made for a checkpoint, which has each shard on one process only.
    """

    def __init__(self, graph: Graph, arrays: Arrays, copied: Tree) -> None:
        pairs = [(path, array) for path, array in zip(graph.paths, arrays, strict=True) if path in copied]
        self._types = {path: type_of(array) for path, array in pairs}
        self._makers: dict[KeyPath, Callable[[], Leaf]] = {path: _maker(array, copied[path]) for path, array in pairs}

    def put_into(self, model: nnx.Module, layout: Layout) -> None:
        state = Graph(without_intermediates(model))
        if found := differences(self._types, dict(zip(state.paths, map(type_of, state.arrays), strict=True)), set()):
            raise ValueError(f"The best model no longer fits the model, so it cannot be restored: {text.some(found)}.")
        state.write(model, layout.for_user([self._makers[path]() for path in state.paths]))


def _maker(array: Leaf, shards: Shards) -> Callable[[], Leaf]:
    if shards.frozen is not None or not isinstance(array, jax.Array) or not array.size:
        return lambda: array
    grid, chunks = shards.grid, dict(shards.chunks)
    for shard in array.addressable_shards:
        chunks.update({chunk: np.array(shard.data) for chunk in grid.chunks(shard.index) if chunk not in chunks})
    return partial(jax.make_array_from_callback, grid.shape, array.sharding, lambda at: chunks[next(grid.chunks(at))])
