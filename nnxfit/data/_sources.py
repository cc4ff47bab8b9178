"""Every form of data behind one interface."""

import base64
import collections
import itertools
import math
import sys
import zlib
from collections.abc import Callable, Iterator
from functools import cached_property
from typing import Any, NamedTuple, cast

import jax
import numpy as np

from nnxfit._base import checks, cluster
from nnxfit.data import _blocks, _shares
from nnxfit.data._batches import DEFAULT_BATCH_SIZE, Batches, is_indexable, is_whole_set
from nnxfit.data._blocks import Block, Capacity, Item
from nnxfit.data._fields import BatchSpec, common_length, is_array, labelled, spec_of, stack, to_numpy

Convert = Callable[[Any], Any]

# A slow loader gets short blocks, so that the device starts early and the loop stays responsive.
_FILL_SECONDS = 0.05
_TF_INFINITE_CARDINALITY = -1


class Cursor(NamedTuple):
    """A place in the data: what has been consumed, never what has been read ahead."""

    epoch: int = 1
    batches: int = 0
    state: Any = None


class Source:
    """Data as epochs of blocks."""

    steps: int | None = None  # batches in an epoch, where known
    arrays: Any = None  # the whole set, where it is arrays
    endless = False
    one_shot = False
    replays = False  # whether reaching a cursor means reading the epoch up to it
    shares = 1  # the number of processes, where each has data of its own

    def __init__(self, name: str, convert: Convert) -> None:
        self.name, self._convert = name, convert
        self._sizes: set[int] = set()

    @cached_property
    def first(self) -> Any:
        """The first batch. Looking at it loses nothing."""
        raise NotImplementedError

    @cached_property
    def specs(self) -> list[BatchSpec]:
        """The shapes of batch that are known to come, the usual one first."""
        spec = self._spec_of(self.first)
        if self.shares == 1:
            return [spec]
        sizes = tuple(cluster.gather(spec.size))
        return [spec.resized(sum(sizes), sizes)]

    def describe(self) -> dict[str, Any]:
        """What must stay the same for a cursor to mean the same."""
        # Where sizes vary, that of the first batch is a matter of chance.
        regular = {"batch size": self.specs[0].size} if len(self._sizes) <= 2 else {}
        return regular | {"batches in an epoch": self.steps}

    def blocks(self, cursor: Cursor, capacity: Capacity, limit: int | None = None) -> Iterator[Block]:
        """The rest of the cursor's epoch. A loader is asked for `limit` batches at most."""
        items = itertools.islice(self._items(cursor), limit)
        if cluster.several():  # all processes must cut the same blocks, so no clock has a say
            agreed = _shares.agree(items, spec_of(self.first), cursor.state, self.shares > 1, self.name)
            return _blocks.pack(agreed, capacity, math.inf)
        return _blocks.pack(items, capacity, _FILL_SECONDS)

    def _batches(self, cursor: Cursor) -> Iterator[tuple[Any, Any]]:
        """Converted batches, each with the loader's state after it."""
        raise NotImplementedError

    def _items(self, cursor: Cursor) -> Iterator[Item]:
        specs: dict[Any, BatchSpec] = {}
        for batch, state in self._batches(cursor):
            leaves, treedef = jax.tree.flatten(batch)
            signature = (treedef, *[(leaf.shape, leaf.dtype) for leaf in leaves])
            if (spec := specs.get(signature)) is None:
                spec = specs[signature] = self._spec_of(batch)
                self._sizes.add(spec.size)
            if spec.size:
                yield Item(leaves, spec, state)

    def _spec_of(self, batch: Any) -> BatchSpec:
        if self._convert is labelled:
            common_length(batch)
        return spec_of(batch)

    def _find_shares(self, sample: Callable[[], Any]) -> None:
        """Tells whether the processes hold the same data, to be split, or a share each."""
        if cluster.several():
            digests = cluster.together(lambda: [zlib.crc32(x.tobytes()) for x in jax.tree.leaves(sample())])
            self.shares = 1 if all(each == digests[0] for each in digests) else len(digests)

    def _local_size(self, batch_size: int) -> int:
        if batch_size < self.shares:
            raise ValueError(
                f"Each of {self.shares} processes has its own share of {self.name}, so batch_size must be "
                f"at least {self.shares}, got {batch_size}."
            )
        return batch_size // self.shares + (jax.process_index() < batch_size % self.shares)

    def _empty(self) -> ValueError:
        return ValueError(f"{self.name} is empty: it yields nothing. Check its split, filter and batch size.")


class _Indexed(Source):
    """Arrays, or examples that can be read by number."""

    def __init__(self, name: str, convert: Convert, batches: Batches) -> None:
        super().__init__(name, convert)
        self._data, self.arrays, self._batch_size = batches, batches._arrays, batches.batch_size
        if batches._size >= sys.maxsize:  # how grain says it
            raise ValueError(f"{name} repeats for ever and cannot be shuffled. Batch it with its own .batch().")

        def sample() -> Any:
            rows = batches._take(np.linspace(0, batches._size - 1, 32).astype(int))
            # The inputs of examples may be augmented at random as they are read, and so prove nothing.
            return np.array(batches._size), rows[1] if self.arrays is None and convert is labelled else rows

        self._find_shares(sample)
        batches.batch_size = self._local_size(batches.batch_size)
        self.steps = max(cluster.gather(len(batches)))
        self._examples = sum(cluster.gather(batches._size)) if self.shares > 1 else batches._size

    @cached_property
    def first(self) -> Any:
        return self._data._take(np.arange(min(self._data.batch_size, self._data._size)))

    @cached_property
    def specs(self) -> list[BatchSpec]:
        (usual,) = super().specs
        rest = self._data._size % usual.size
        short = rest and self.shares == 1 and not self._data._drop_remainder
        return [usual, usual.resized(rest)] if short else [usual]

    def describe(self) -> dict[str, Any]:
        order = self._data._seed if self._data._shuffle else "none"
        sizes = {"batch size": self._batch_size, "data length": self._examples, "shuffle seed": order}
        return super().describe() | sizes

    def _batches(self, cursor: Cursor) -> Iterator[tuple[Any, Any]]:
        return ((batch, None) for batch in self._data.epoch(cursor.epoch, cursor.batches))

    def blocks(self, cursor: Cursor, capacity: Capacity, limit: int | None = None) -> Iterator[Block]:
        if self.shares > 1 or (self.arrays is None and not cluster.several()):
            yield from super().blocks(cursor, capacity, limit)
            return
        order, specs = self._data._order(cursor.epoch), self.specs
        size, at = specs[0].size, cursor.batches
        full = len(order) // size
        while at < len(self._data):
            spec = specs[0 if at < full else 1]
            slots = capacity(spec)
            count = min(slots, full - at, limit or slots) or 1
            indices = order[at * size : (at + count) * size].reshape(count, spec.size)
            at += count
            yield Block(spec, count, self._reader(indices, slots, spec), [None] * count, at == len(self._data))

    def _reader(self, indices: np.ndarray, slots: int, spec: BatchSpec) -> Callable[[int, int], list[Any]]:
        """Reads only the rows asked for, so that each process reads its own part of a batch."""

        def read(lo: int, hi: int) -> list[np.ndarray]:
            arrays, wanted = self.arrays, indices[:, lo:hi]
            if arrays is None:
                arrays = self._data._take(wanted.ravel()) if wanted.size else self.first
                wanted = np.arange(wanted.size).reshape(wanted.shape)
            fields = zip(jax.tree.leaves(arrays), spec.dtypes, strict=True)
            return [_blocks.gather(array, wanted, slots, dtype) for array, dtype in fields]

        return read


class _Listed(Source):
    """Batches that can be read by number."""

    def __init__(self, name: str, convert: Convert, data: Any) -> None:
        super().__init__(name, convert)
        self._data, self.endless = data, len(data) >= sys.maxsize
        self._find_shares(lambda: self.first)
        self.steps = None if self.endless else max(cluster.gather(len(data)))

    @cached_property
    def first(self) -> Any:
        for batch, _ in self._batches(Cursor()):
            if spec_of(batch).size:
                return batch
        raise self._empty()

    def _batches(self, cursor: Cursor) -> Iterator[tuple[Any, Any]]:
        # The state is the next index, which runs ahead of the cursor's count where batches are empty.
        return ((self._convert(self._data[i]), i + 1) for i in range(cursor.state or 0, len(self._data)))


class _Stream(Source):
    """An iterable, or a function that returns one for each epoch."""

    def __init__(self, name: str, convert: Convert, data: Any, batch_size: int | None) -> None:
        super().__init__(name, convert)
        self._open = (lambda: iter(data)) if hasattr(data, "__iter__") else (lambda: iter(data()))
        # An iterator class of the user's may start over in __iter__. Python's own never do.
        self.one_shot = isinstance(data, Iterator) and type(data).__module__ in ("builtins", "itertools")
        self.endless = hasattr(data, "cardinality") and data.cardinality() == _TF_INFINITE_CARDINALITY
        # The iterator that is opened to look at the data goes on to serve the first epoch.
        self._iterator: Iterator[Any] | None = self._open()
        self.replays = not hasattr(self._iterator, "get_state")
        self._held: list[Any] = []
        self._find_shares(lambda: self._hold(1)[0])
        self._rows = batch_size and self._local_size(batch_size)
        self.steps = max(cluster.gather(_length(data, self._rows))) or None

    @cached_property
    def first(self) -> Any:
        if self._rows:
            return stack(self._hold(self._rows))
        while not spec_of(batch := self._hold(1)[0]).size:
            self._held.clear()
        return batch

    def _hold(self, count: int) -> list[Any]:
        assert self._iterator is not None
        self._held += map(self._copy, itertools.islice(self._iterator, count - len(self._held)))
        if not self._held:
            raise self._empty()
        return self._held

    def _copy(self, item: Any) -> Any:
        return jax.tree.map(np.array, self._convert(item))  # a loader may reuse its buffers

    def _batches(self, cursor: Cursor) -> Iterator[tuple[Any, Any]]:
        first, iterator, self._iterator = self.first, self._iterator, None
        held = [] if iterator is None or cursor.state is not None else [first]
        iterator = cast(Any, self._open() if iterator is None else iterator)
        if cursor.state is not None:
            iterator.set_state(_decode(cursor.state))
        rest = self._stacked(iterator, self._rows) if self._rows else map(self._convert, iterator)
        skip = cursor.batches if cursor.state is None else 0
        batches = itertools.chain(held, rest)
        collections.deque(itertools.islice((b for b in batches if spec_of(b).size), skip), maxlen=0)
        for batch in batches:
            yield batch, None if self.replays else _encode(iterator.get_state())

    def _stacked(self, examples: Iterator[Any], rows: int) -> Iterator[Any]:
        while group := [self._copy(example) for example in itertools.islice(examples, rows)]:
            yield stack(group)


def open_source(
    data: Any,
    name: str,
    batch_size: int | None,
    convert: Convert = to_numpy,
    seed: int | None = None,
    *,
    whole: bool = False,
) -> Source:
    """The source for any supported form of data.

    Arrays and examples are shuffled if there is a seed. With `whole`, no remainder is dropped.
    """
    if batch_size is not None:
        batch_size = checks.whole("batch_size", batch_size)
    if convert is labelled and isinstance(data, list) and len(data) == 2 and all(map(is_array, data)):
        data = tuple(data)
    if convert is labelled and isinstance(data, tuple) and len(data) == 1 and not is_array(data[0]):
        data = list(data)
    if isinstance(data, str | bytes):
        raise TypeError(f"{name} must be data, got the text {data!r:.60}. Read it with nnxfit.data.load.")
    if isinstance(data, list | tuple | dict) and len(data) == 0:
        raise ValueError(f"{name} is empty: it has no examples.")
    if batch_size and getattr(data, "batch_sampler", None) is not None:
        raise ValueError(f"{name} is a DataLoader, which yields batches already. Leave batch_size out.")

    if isinstance(data, Batches):
        return _Indexed(name, convert, data._adapted(convert, seed, whole))
    if is_whole_set(data) or (batch_size and is_indexable(data)):
        arrays = is_whole_set(data)
        try:
            batches = Batches(convert(data) if arrays else data, batch_size or DEFAULT_BATCH_SIZE)
        except ValueError as error:
            raise ValueError(f"{name}: {error}") from None
        return _Indexed(name, convert, batches._adapted(to_numpy if arrays else convert, seed, whole))
    if is_indexable(data):
        return _Listed(name, convert, data)
    if hasattr(data, "__iter__") or callable(data):
        return _Stream(name, convert, data, batch_size)
    raise TypeError(
        f"{name} must be arrays, an iterable of batches or a function that returns one, got {checks.brief(data)}."
    )


def _length(data: Any, rows: int | None) -> int:
    """The number of batches that a stream announces, or 0."""
    try:
        return math.ceil(len(data) / (rows or 1))
    except (TypeError, NotImplementedError):
        return 0


def _encode(state: Any) -> Any:
    return {"bytes": base64.b64encode(state).decode()} if isinstance(state, bytes) else {"json": state}


def _decode(state: Any) -> Any:
    return base64.b64decode(state["bytes"]) if "bytes" in state else state["json"]
