"""Blocks: consecutive batches of one shape, stacked so that one call can run many steps."""

import itertools
import math
import sys
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import jax
import numpy as np

from nnxfit._types import Json, Leaf, PyTree
from nnxfit.data._fields import BatchSpec

# Gives the number of batches that a block holds, from their shape and the most that are expected in a row.
Capacity = Callable[[BatchSpec, int], int]

# JAX's CPU backend takes a host buffer without copying it if it is aligned like this.
_ALIGNMENT = 64
_SHORT_RUN, _LONG_RUN = 4, 32


class Destination(NamedTuple):
    """Describes who gets the blocks. With `own_rows` and `check`, all processes find a bad example before its step."""

    capacity: Capacity
    own_rows: Callable[[BatchSpec], list[tuple[int, int]]]  # the ranges of a batch that this process's devices hold
    check: Callable[[PyTree], None] = lambda block: None


class Item(NamedTuple):
    """A batch, and its loader's state just after yielding it."""

    leaves: list[Leaf]
    spec: BatchSpec
    state: Json


@dataclass
class Block:
    spec: BatchSpec
    count: int
    # Rows `lo:hi` of each field, shaped (capacity, rows, ...). Only the first `count` slots are filled.
    read: Callable[[int, int], list[np.ndarray]]
    states: list[Json]
    last: bool  # whether the epoch ends with it
    # Batches that are on devices already: the slots of each field. They are stacked there, and `read` is not used.
    placed: list[list[Leaf]] | None = None


class ShapeStreaks:
    """Learns which shapes of batch come many in a row. The others get small blocks."""

    def __init__(self) -> None:
        self._long: set[BatchSpec] = set()
        self._interleaved = False

    def noting(self, items: Iterator[Item]) -> Iterator[Item]:
        for changes, (spec, run) in enumerate(itertools.groupby(items, lambda item: item.spec)):
            self._interleaved |= changes >= _SHORT_RUN
            for count, item in enumerate(run):
                if count == _LONG_RUN:
                    self._long.add(spec)
                yield item

    def expected(self, spec: BatchSpec, is_usual: bool) -> int:
        return sys.maxsize if spec in self._long or (is_usual and not self._interleaved) else _SHORT_RUN


def empty(shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    size = math.prod(shape) * dtype.itemsize
    memory = np.empty(size + _ALIGNMENT, np.uint8)
    start = -memory.ctypes.data % _ALIGNMENT
    return memory[start : start + size].view(dtype).reshape(shape)


def gather(array: np.ndarray, indices: np.ndarray, capacity: int, dtype: np.dtype) -> np.ndarray:
    """`array[indices]`, for indices shaped (batches, rows), in a buffer with `capacity` slots."""
    buffer = empty((capacity, indices.shape[1], *array.shape[1:]), dtype)
    # np.take needs no temporary, but would copy a whole array that is not contiguous and aligned.
    if array.dtype == dtype and array.flags.c_contiguous and array.flags.aligned:
        np.take(np.asarray(array), indices, axis=0, out=buffer[: len(indices)], mode="clip")
    else:
        buffer[: len(indices)] = array[indices]
    return buffer


def pack(items: Iterator[Item], capacity: Callable[[BatchSpec], int], patience: float) -> Iterator[Block]:
    """Stacks batches into blocks. A block that has taken `patience` seconds to fill goes as it is.

    If the loader raises, the batches before the failure are yielded first.
    """
    item = next(items, None)
    while item is not None:
        spec, slots = item.spec, capacity(item.spec)
        on_devices = any(isinstance(leaf, jax.Array) for leaf in item.leaves) and not spec.shares
        buffers: list[Leaf] = [
            [leaf] * slots if on_devices else empty((slots, *leaf.shape), dtype)
            for leaf, dtype in zip(item.leaves, spec.dtypes, strict=True)
        ]
        states: list[Json] = []
        deadline = time.monotonic() + patience
        failure = None
        while item is not None and item.spec == spec and len(states) < slots:
            for buffer, leaf in zip(buffers, item.leaves, strict=True):
                buffer[len(states)] = leaf
            states.append(item.state)
            try:
                item = next(items, None)
            except Exception as error:
                failure = error
                break
            if time.monotonic() > deadline:
                break
        yield Block(
            spec=spec,
            count=len(states),
            read=_row_reader(buffers, spec),
            states=states,
            last=item is None,
            placed=buffers if on_devices else None,
        )
        if failure is not None:
            raise failure


def _row_reader(buffers: list[np.ndarray], spec: BatchSpec) -> Callable[[int, int], list[np.ndarray]]:
    return lambda lo, hi: [b[:, lo:hi] if rows else b for b, rows in zip(buffers, spec.batched, strict=True)]
