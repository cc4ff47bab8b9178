"""The parts of arrays that this process saves. Each shard becomes one chunk of the checkpoint."""

import itertools
import math
import weakref
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import jax
import numpy as np
from jax.sharding import Sharding

from nnxfit._base import cluster
from nnxfit._base.graph import KeyPath
from nnxfit._types import Leaf, Shape

Chunk = tuple[int, ...]  # a place in an array's grid of chunks


class Grid(NamedTuple):
    """How an array is cut into chunks."""

    shape: Shape
    chunk_shape: Shape

    def chunks(self, index: tuple[slice, ...] | None = None) -> Iterator[Chunk]:
        """All chunks, or those that a part of the array overlaps."""
        if 0 in self.shape:
            return iter(())
        bounds = (part.indices(n) for part, n in zip(index or [slice(None)] * len(self.shape), self.shape, strict=True))
        pairs = zip(bounds, self.chunk_shape, strict=True)
        return itertools.product(*(range(start // size, -(-stop // size)) for (start, stop, _), size in pairs))

    def chunks_for(self, sharding: Sharding | None) -> set[Chunk]:
        """The chunks that this process's devices need."""
        indices = sharding.addressable_devices_indices_map(self.shape).values() if sharding else [None]
        return {chunk for index in indices for chunk in self.chunks(index)}

    def region(self, chunk: Chunk) -> tuple[slice, ...]:
        return tuple(slice(i * size, (i + 1) * size) for i, size in zip(chunk, self.chunk_shape, strict=True))


@dataclass(frozen=True)
class Shards:
    """This process's chunks of one array.

    Attributes:
        frozen: the array itself, if training has left it alone. Its chunks then stay on the devices, and are fetched
            only if no earlier checkpoint has them. While an array is held, no step overwrites it.
        digests: the SHA-256 of the chunks, as far as it is known.
    """

    grid: Grid
    dtype: np.dtype
    chunks: dict[Chunk, np.ndarray | jax.Array]
    frozen: jax.Array | None = None
    digests: dict[Chunk, str] = field(default_factory=dict)

    @property
    def chunk_bytes(self) -> int:
        return math.prod(self.grid.chunk_shape) * self.dtype.itemsize


Tree = dict[KeyPath, Shards]


def shards_of(array: Leaf) -> Shards:
    """This process's chunks of an array. Nothing is copied, so the array must not change until it is written.

    A replicated shard is written by the lowest process that has it, and an array local to each process by process 0.
    """
    if not isinstance(array, jax.Array):
        host = np.asarray(array)
        grid = Grid(shape=host.shape, chunk_shape=host.shape)
        return Shards(grid=grid, dtype=host.dtype, chunks=dict.fromkeys(_own(grid), host))
    grid = Grid(shape=array.shape, chunk_shape=array.sharding.shard_shape(array.shape))
    if array.is_fully_addressable:
        own = set(_own(grid))
    else:
        places: dict[jax.Device, tuple[slice, ...]] = dict(array.sharding.devices_indices_map(array.shape))
        lower = [index for device, index in places.items() if device.process_index < jax.process_index()]
        own = grid.chunks_for(array.sharding) - {chunk for index in lower for chunk in grid.chunks(index)}
    if len(array.sharding.device_set) == 1:
        return Shards(grid=grid, dtype=array.dtype, chunks=dict.fromkeys(own, array))
    chunks = {chunk: shard.data for shard in array.addressable_shards for chunk in grid.chunks(shard.index)}
    return Shards(grid=grid, dtype=array.dtype, chunks={chunk: chunks[chunk] for chunk in sorted(own)})


def uncached(chunk: np.ndarray | jax.Array) -> np.ndarray | jax.Array:
    """Another object for the same buffer. A `jax.Array` keeps its copy on the host for as long as it lives."""
    if isinstance(chunk, jax.Array):
        return jax.make_array_from_single_device_arrays(chunk.shape, chunk.sharding, [chunk])
    return chunk


class Copier:
    """Copies a run's arrays to the host, for a write in the background. It leaves out those that have not changed.

    An array has not changed if it is the very object that it was at an earlier step.
    """

    def __init__(self, initial: Iterable[Leaf]) -> None:
        self._seen: dict[int, tuple[weakref.ref[jax.Array], int, dict[Chunk, str]]] = {}
        for array in initial:
            self._look_up(array, step=-1)

    def copy(self, arrays: Mapping[KeyPath, Leaf], step: int) -> Tree:
        self._seen = {key: entry for key, entry in self._seen.items() if entry[0]() is not None}
        tree = {}
        for path, array in arrays.items():
            shards, (is_frozen, digests) = shards_of(array), self._look_up(array, step)
            tree[path] = replace(shards, frozen=array if is_frozen else None, digests=digests)
        changed = [each.chunks for each in tree.values() if each.frozen is None]
        for chunks in changed:
            chunks.update({place: uncached(chunk) for place, chunk in chunks.items()})
        for chunk in (chunk for chunks in changed for chunk in chunks.values() if isinstance(chunk, jax.Array)):
            chunk.copy_to_host_async()
        for chunks in changed:  # on the CPU, np.asarray would be a view of a buffer that the next step overwrites
            chunks.update({place: np.array(chunk) for place, chunk in chunks.items()})
        return tree

    def _look_up(self, array: Leaf, step: int) -> tuple[bool, dict[Chunk, str]]:
        if not isinstance(array, jax.Array):
            return False, {}
        if id(array) not in self._seen or self._seen[id(array)][0]() is not array:
            self._seen[id(array)] = (weakref.ref(array), step, {})
        _, first_step, digests = self._seen[id(array)]
        return first_step < step, digests


def _own(grid: Grid) -> Iterator[Chunk]:
    return grid.chunks() if cluster.leads() else iter(())
