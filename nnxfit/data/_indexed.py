"""Data that can be read by number."""

import collections
import itertools
import sys
import zlib
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property

import jax
import numpy as np

from nnxfit._base import cluster
from nnxfit._compat import grain_epochs
from nnxfit._compat.classes import instance_of
from nnxfit._types import Data, Json, PyTree
from nnxfit.data import _blocks, _shares
from nnxfit.data._batches import Batcher
from nnxfit.data._blocks import Block, Destination
from nnxfit.data._examples import Seeded
from nnxfit.data._fields import BatchSpec, label_key, spec_of
from nnxfit.data._images import ImageFolder
from nnxfit.data._reader import BatchReader
from nnxfit.data._source import Cursor, Source

_BYTES_READ_AT_ONCE = 2**24
_UNEVEN_SHARES = 0.1  # by how much the chance of a draw may be off


class IndexedExamples(Source):
    """Arrays, or examples with `len` and indexing."""

    orders_itself = False

    def __init__(
        self, name: str, reader: BatchReader, batches: Batcher, *, trains: bool, is_share: bool | None
    ) -> None:
        super().__init__(name, reader, batches.examples if trains else None, is_share)
        self._data, self.arrays, self._batch_size = batches, batches.arrays, batches.batch_size
        self.in_memory = self.arrays is not None or isinstance(batches.examples, list | tuple)
        self.classes = _class_names(batches.examples, reader)
        if isinstance(batches.examples, Seeded):
            batches.examples.warn_of_randomness(name, trains=trains)
        if batches.chances is not None and not trains:
            reader.warn_once(f"The weights of {name} are for training. It is read once through, each example alike.")
        if batches.size >= sys.maxsize:  # how grain says it
            raise ValueError(f"{name} repeats for ever and cannot be shuffled. Batch it with its own .batch().")

        self._find_shares(self._differs)
        self._compares &= batches.filtered
        if batches.padding and cluster.several() and (self.shares > 1 or _shares.differ([batches.padding.lengths])):
            batches.padding = batches.padding.shared()
        if trains and cluster.several():
            self._agree_on_draws()
        self.padding = batches.padding or batches.packing
        batches.batch_size = self._local_size(batches.batch_size)
        vars(self).pop("first", None)  # a sample was batched for all processes
        self.steps = None if batches.filtered else max(cluster.gather(len(batches)))
        self._examples = sum(cluster.gather(batches.size)) if self.shares > 1 else batches.size
        self._all_weights = cluster.gather(self._weights)[0]
        self._tokens = max(cluster.gather(int(batches.packing.lengths.sum()))) if batches.packing else 0

    @cached_property
    def first(self) -> PyTree:
        if not self._data.filtered:
            return self._data.take(np.arange(min(self._data.batch_size, self._data.size)))
        for batch in self._data.epoch(1):
            return batch
        raise self._empty()

    @cached_property
    def specs(self) -> list[BatchSpec]:
        (usual,) = super().specs
        rest = self._data.size % usual.size
        short = rest and self.shares == 1 and not self._data.drop_remainder and not self._data.filtered
        if short and self.padding:
            return [usual, spec_of(self._data.take(np.arange(rest)))]
        return [usual, usual.resized(rest)] if short else [usual]

    def describe(self) -> dict[str, Json]:
        order = self._data.seed if self._data.shuffle else "none"
        sizes = {"batch size": self._batch_size, "data length": self._examples, "shuffle seed": order}
        packing = self._data.packing
        packed = {"packed length": packing.length, "packed tokens": self._tokens} if packing else {}
        drawn = {} if self._data.chances is None else {"checksum of the weights": self._all_weights}
        return super().describe() | sizes | packed | drawn

    def indices(self, cursor: Cursor) -> np.ndarray | None:
        if self.shares > 1 or self._data.filtered or self._data.packing:
            return None
        return self._data.order(cursor.epoch)[cursor.batches * self._batch_size :][: self._batch_size] % self._data.size

    def read_through(self) -> Iterator[PyTree]:
        if self.arrays is None:
            yield from super().read_through()
            return
        widest = max(array[:1].nbytes for array in jax.tree.leaves(self.arrays))
        rows = max(_BYTES_READ_AT_ONCE // max(widest, 1), 1)
        for start in range(0, self._data.size, rows):
            yield jax.tree.map(lambda array, start=start: array[start : start + rows], self.arrays)

    def _agree_on_draws(self) -> None:
        data = self._data
        cluster.require_equal({f"whether {self.name} has weights": data.chances is not None})
        if self.shares == 1:
            cluster.require_equal({f"the weights of {self.name}": self._weights})
        elif data.chances is not None:
            data.stream = (jax.process_index(),)
            totals, sizes = np.transpose(cluster.gather([float(data.chances[-1]), data.size]))
            if np.abs(np.log(totals / sizes * sizes.sum() / totals.sum())).max() > _UNEVEN_SHARES:
                raise ValueError(
                    f"Each process draws from its own share of {self.name}, and the shares' mean weights differ: "
                    f"{(totals / sizes).round(6).tolist()}. The draws would not follow the weights. Give every process "
                    "all the data, or make the shares alike, as by taking every n-th example of each class."
                )

    @property
    def _weights(self) -> int | None:
        return None if self._data.chances is None else zlib.crc32(self._data.chances.tobytes())

    def _differs(self) -> bool:
        if _shares.differ([np.array(self._data.size)]):
            return True
        if self._data.filtered:
            return _shares.differ([self.first])
        if self.in_memory:
            return _shares.differ([self.first]) or _shares.differ(self.read_through())
        return _shares.examples_differ(self._data, self.reader, self.name)

    def _batches(self, cursor: Cursor) -> Iterator[tuple[PyTree, Json]]:
        return ((batch, None) for batch in self._data.epoch(cursor.epoch, cursor.batches))

    def _blocks(self, cursor: Cursor, to: Destination, limit: int | None) -> Iterator[Block]:
        # A padded batch's shape depends on all its rows, so each process reads them all.
        if self.shares > 1 or self._data.filtered or self.padding or (self.arrays is None and not cluster.several()):
            return super()._blocks(cursor, to, limit)
        blocks = self._gathered(cursor, to, limit)
        return _shares.preloaded(blocks, self.specs[0], to) if cluster.several() else blocks

    def _gathered(self, cursor: Cursor, to: Destination, limit: int | None) -> Iterator[Block]:
        order, specs = self._data.order(cursor.epoch), self.specs
        size, at = specs[0].size, cursor.batches
        full = len(order) // size
        while at < min(len(self._data), cursor.batches + (limit or sys.maxsize)):
            spec = specs[0 if at < full else 1]
            slots = to.capacity(spec, self.most_in_a_row(spec))
            count = min(slots, full - at, limit or slots) or 1
            indices = order[at * size : (at + count) * size].reshape(count, spec.size)
            at += count
            read = self._rows_of(indices, cursor.epoch, slots, spec)
            yield Block(spec=spec, count=count, read=read, states=[None] * count, last=at == len(self._data))

    def _rows_of(
        self, indices: np.ndarray, epoch: int, slots: int, spec: BatchSpec
    ) -> Callable[[int, int], list[np.ndarray]]:
        """Reads only the rows asked for, so that each process reads its own part of a batch."""

        def read(lo: int, hi: int) -> list[np.ndarray]:
            arrays, wanted = self.arrays, indices[:, lo:hi]
            if arrays is None:
                arrays = self._data.take(wanted.ravel(), epoch) if wanted.size else self.first
                wanted = np.arange(wanted.size).reshape(wanted.shape)
            fields = list(zip(jax.tree.leaves(arrays), spec.dtypes, strict=True))
            narrowed = [dtype.kind in "iu" and array.itemsize > dtype.itemsize for array, dtype in fields]
            if any(narrowed):
                rows = [array[wanted] if wide else array[:0] for (array, _), wide in zip(fields, narrowed, strict=True)]
                self._check_integers(rows, spec)
            return [_blocks.gather(array, wanted, slots, dtype) for array, dtype in fields]

        return read


def _class_names(examples: Data, reader: BatchReader) -> Sequence[str]:
    if isinstance(examples, ImageFolder):
        return examples.classes
    if not instance_of(examples, "datasets", "Dataset"):
        return ()
    feature = examples.features.get(label_key(examples.features, reader.task and reader.task.labels))
    return getattr(getattr(feature, "feature", feature), "names", ())  # a ClassLabel, or a list of them


class IndexedBatches(Source):
    """Batches with `len` and indexing."""

    def __init__(self, name: str, reader: BatchReader, data: Data, *, trains: bool, is_share: bool | None) -> None:
        super().__init__(name, reader, data if trains else None, is_share)
        self._data, self.endless = data, len(data) >= sys.maxsize
        self.in_memory = isinstance(data, list | tuple)
        self._find_shares(self._differs)
        self._compares &= not self.in_memory
        self.steps = None if self.endless or grain_epochs.is_filtered(data) else max(cluster.gather(len(data)))
        if self.in_memory and not cluster.several():  # so that shapes that alternate get small blocks from the start
            collections.deque(self._streaks.noting(itertools.islice(self._items(Cursor()), 64)), maxlen=0)

    @cached_property
    def first(self) -> PyTree:
        for i in range(len(self._data)):
            if (item := self._data[i]) is not None and spec_of(batch := self.reader.batch(item)).size:
                return batch
        raise self._empty()

    def _differs(self) -> bool:
        whole = (batch for batch, _ in self._batches(Cursor()))
        return _shares.differ([np.array(len(self._data)), self.first]) or (self.in_memory and _shares.differ(whole))

    def _batches(self, cursor: Cursor) -> Iterator[tuple[PyTree, Json]]:
        # The state is the next index, which runs ahead of the cursor's count where batches are empty.
        indices = range(cursor.state or 0, len(self._data))
        if grain_epochs.is_map(self._data):
            items = grain_epochs.read(self._data, indices, cursor.epoch, batches=True)
        else:
            items = (self._data[i] for i in indices)
        return ((self.reader.placed(item), i + 1) for i, item in zip(indices, items, strict=True) if item is not None)
