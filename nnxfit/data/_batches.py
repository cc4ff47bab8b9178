"""Cutting arrays, or examples that can be read by number, into batches in an order that can be resumed."""

import copy
import itertools
import sys
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from functools import cached_property

import jax
import numpy as np

from nnxfit._base import checks
from nnxfit._compat import grain_epochs
from nnxfit._types import Data, PyTree, RawItem
from nnxfit.data import _padding
from nnxfit.data._examples import (
    Rows,
    Seeded,
    is_fields,
    is_indexable,
    is_whole_set,
    may_be_whole_set,
    read_all,
    read_many,
    refuse_splits,
)
from nnxfit.data._fields import common_length, stack
from nnxfit.data._packing import Packing
from nnxfit.data._padding import Pad, Padding
from nnxfit.data._reader import BatchReader, is_table

DEFAULT_BATCH_SIZE = 128


class Batches:
    """Cuts a data set into batches, in an order that depends only on the seed and the epoch.

    Args:
        data: a tuple or dict of arrays (memory-mapped ones stay on disk), or examples with `len` and
            indexing, such as a `tfds.data_source` or a PyTorch `Dataset`.
        batch_size: the number of examples in a batch, over all devices.
        shuffle: whether each epoch has a new order.
        seed: the seed of that order. None means the seed given to `fit`, or 0 outside `fit`.
        drop_remainder: whether to leave out the short last batch.
        pad: whether to pad examples of different lengths, at their ends, to one of at most 7 lengths. Labels are padded
            with -100 and other fields with 0. A dict chooses other values, as in `{"input_ids": 1}`. The data is read
            once to find the lengths.
        pack: fills rows of this many tokens with whole examples, which are dicts with `input_ids`. `batch_size` then
            counts rows. A batch also has `segments`, which numbers a row's examples from 1, `position_ids`,
            `attention_mask` and labels. The model must take `segments`.
        weights: a number for each example. Each epoch then draws as many examples as there are, with replacement and
            in proportion to these. Scoring ignores them.

    >>> from nnxfit.data import Batches
    >>> batches = Batches((np.arange(5), np.arange(5) % 2), batch_size=2, shuffle=False)
    >>> len(batches), [x.tolist() for x, y in batches]
    (3, [[0, 1], [2, 3], [4]])
    >>> next(iter(Batches({"labels": [[7], [8, 9]]}, shuffle=False, pad=True)))["labels"].tolist()
    [[7, -100], [8, 9]]
    >>> next(iter(Batches({"input_ids": [[7], [8, 9]]}, 1, pack=4)))["segments"].tolist()
    [[1, 1, 2, 0]]
    """

    def __init__(
        self,
        data: Data,
        batch_size: int = DEFAULT_BATCH_SIZE,
        *,
        shuffle: bool = True,
        seed: int | None = None,
        drop_remainder: bool = False,
        pad: bool | Mapping[Hashable, float] = False,
        pack: int | None = None,
        weights: Sequence[float] | np.ndarray | None = None,
    ) -> None:
        self._batcher = Batcher(
            data, batch_size, shuffle=shuffle, seed=seed, drop_remainder=drop_remainder, pad=pad, pack=pack
        )
        if weights is not None:
            self._batcher.draw_by(weights)

    @property
    def batch_size(self) -> int:
        """The number of examples in a batch, over all devices. It may be set."""
        return self._batcher.batch_size

    @batch_size.setter
    def batch_size(self, value: int) -> None:
        self._batcher.batch_size = checks.whole("batch_size", value)

    def __len__(self) -> int:
        """The number of batches in an epoch. For a filtered grain data set, counting them reads it once."""
        return len(self._batcher)

    def __iter__(self) -> Iterator[PyTree]:
        """The batches of epoch 1."""
        return self.epoch(1)

    def epoch(self, epoch: int, start: int = 0) -> Iterator[PyTree]:
        """Reads the batches of one epoch.

        Args:
            epoch: the epoch, counted from 1.
            start: the first batch to read, counted from 0. Earlier batches are not read.

        Returns:
            An iterator over the batches, as NumPy arrays.

        >>> from nnxfit.data import Batches
        >>> [batch["x"].tolist() for batch in Batches({"x": np.arange(5)}, 2, shuffle=False).epoch(1, start=1)]
        [[2, 3], [4]]
        """
        return self._batcher.epoch(epoch, start)


def batcher_of(batches: Batches) -> "Batcher":
    return batches._batcher  # noqa: SLF001


class Batcher:
    """`Batches` as the rest of this package sees it."""

    def __init__(
        self,
        data: Data,
        batch_size: int,
        *,
        shuffle: bool,
        seed: int | None,
        drop_remainder: bool,
        pad: Pad,
        pack: int | None,
    ) -> None:
        _padding.check(pad)
        self.batch_size = checks.whole("batch_size", batch_size)
        self.shuffle = shuffle
        self.seed = None if seed is None else checks.seed(seed)
        self.drop_remainder = drop_remainder
        self._reader = BatchReader()
        self.examples: Data = None
        self.arrays: PyTree = None
        self._table: Data = None  # only a job knows which of its columns holds the labels
        self.padding: Padding | None = None
        self.packing: Packing | None = None
        self.chances: np.ndarray | None = None  # for each example, the sum of the weights up to it
        self.stream: tuple[int, ...] = ()  # tells the draws of processes apart, where each has a share
        self.filtered = grain_epochs.is_filtered(data)
        refuse_splits(data)
        if (pad is not False or pack is not None) and is_fields(data):
            data = Rows(dict(data) if is_table(data) else data)
        if is_whole_set(data) or may_be_whole_set(data):
            self._table = data if is_table(data) else None
            self.arrays = BatchReader().whole_set(data)
            self._count = common_length(self.arrays)
        elif is_indexable(data) and not isinstance(data, str | bytes):
            self.examples, self._count = data, len(data)
        else:
            raise TypeError(
                f"Batches needs arrays, or examples with len and indexing, got {checks.brief(data)}. "
                "A stream of examples goes straight to fit, with batch_size=."
            )
        if self.size == 0:
            raise ValueError("The data set is empty: it has no examples.")
        if pack is not None:
            if self.filtered:
                raise ValueError("A filtered grain data set cannot be packed. Make a list of its examples first.")
            self.packing = Packing.of(self._read_all(), checks.whole("pack", pack, 2), pad)
        if drop_remainder and self.size < self.batch_size:
            raise ValueError(
                f"drop_remainder=True leaves no batch of {batch_size} among {self.size} "
                f"{'rows' if self.packing else 'examples'}. Lower batch_size."
            )
        if pad is not False and pack is None:
            self.padding = Padding.of(self._read_all(), pad, self.batch_size)

    def draw_by(self, weights: Sequence[float] | np.ndarray) -> None:
        if self.packing or self.filtered or not self.shuffle:
            raise ValueError("weights draws examples at random, so it cannot go with shuffle=False, pack= or a filter.")
        values = np.asarray(weights)
        if values.shape != (self.size,) or values.dtype.kind not in "biuf":
            raise ValueError(
                f"weights needs a number for each of the {self.size} examples, got {values.dtype} of shape "
                f"{values.shape}. For balanced classes, pass 1 / np.bincount(labels)[labels]."
            )
        self.chances = values.cumsum(dtype=np.float64)
        if not ((values >= 0).all() and 0 < self.chances[-1] < np.inf):
            raise ValueError("weights must be finite and not negative, and some must be above 0.")

    @property
    def size(self) -> int:
        """The number of examples, or of packed rows. Empty rows fill their last batch."""
        if self.packing is None:
            return self._count
        return self.packing.rows + (0 if self.drop_remainder else -self.packing.rows % self.batch_size)

    def __len__(self) -> int:
        full, rest = divmod(self._kept if self.filtered else self.size, self.batch_size)
        return full + (rest > 0 and not self.drop_remainder)

    def epoch(self, epoch: int, start: int = 0) -> Iterator[PyTree]:
        epoch, start = checks.whole("epoch", epoch), checks.whole("start", start, 0)
        order, size = self.order(epoch), self.batch_size
        if self.filtered:  # only reading tells where a batch starts
            return itertools.islice(self._grouped(self._read(order, epoch)), start, None)
        if grain_epochs.is_map(self.examples) and not self.packing:  # its threads read on past the end of a batch
            return self._grouped(self._read(order[start * size :], epoch))
        return (self.take(order[i * size : (i + 1) * size], epoch) for i in range(start, len(self)))

    @cached_property
    def _kept(self) -> int:
        return sum(1 for _ in self._read(np.arange(self.size), 1))

    def order(self, epoch: int) -> np.ndarray:
        if not self.shuffle:
            return np.arange(self.size)
        # RandomState, unlike Generator, promises the same stream in every NumPy release.
        random = np.random.RandomState([self.seed or 0, epoch, *self.stream])
        if self.chances is None:
            return random.permutation(self.size)
        drawn = self.chances.searchsorted(random.random_sample(self.size) * self.chances[-1], "right")
        # An example that is drawn twice is to be transformed in two ways, so its number holds its place too.
        return drawn + self.size * np.arange(self.size) if isinstance(self.examples, Seeded) else drawn

    def take(self, indices: np.ndarray, epoch: int = 1) -> PyTree:
        if self.examples is None:
            return jax.tree.map(lambda array: np.asarray(array[indices]), self.arrays)
        if self.packing:
            rows = self.packing.examples_in(indices, (self.seed or 0) if self.shuffle else None, epoch)
            members = np.concatenate(rows)
            return self._reader.batch(self.packing.stack(rows, self._read(members, 1) if len(members) else ()))
        return self._stack(map(self._convert, self._read(indices, epoch)))

    def _convert(self, example: RawItem) -> PyTree:
        return _padding.convert(example) if self.padding else self._reader.example(example)

    def _stack(self, converted: Iterable[PyTree]) -> PyTree:
        group = list(converted)
        if self.padding is None:
            return stack(group)
        return self._reader.batch(self.padding.stack(group, is_short=len(group) < self.batch_size))

    def _read_all(self) -> Iterable[RawItem]:
        if self.size >= sys.maxsize:  # how grain says it
            raise ValueError("The data repeats for ever, so its longest example cannot be found. Remove .repeat().")
        is_grain = grain_epochs.is_map(self.examples)
        return self._read(np.arange(self.size), 1) if is_grain else read_all(self.examples)

    def _read(self, indices: np.ndarray, epoch: int) -> Iterable[RawItem]:
        if grain_epochs.is_map(self.examples):
            return (example for example in grain_epochs.read(self.examples, indices, epoch) if example is not None)
        if isinstance(self.examples, Seeded):
            return self.examples.read(
                indices % self._count, [(self.seed or 0, epoch, i, *self.stream) for i in indices.tolist()]
            )
        return read_many(self.examples, indices.tolist())

    def _grouped(self, examples: Iterable[RawItem]) -> Iterator[PyTree]:
        converted = map(self._convert, examples)
        while group := list(itertools.islice(converted, self.batch_size)):
            if len(group) == self.batch_size or not self.drop_remainder:
                yield self._stack(group)

    def adapted(self, reader: BatchReader, seed: int | None, whole: bool) -> "Batcher":
        """A copy that yields the reader's batches, in the data's own order if `seed` is None."""
        adapted = copy.copy(self)
        adapted._reader = reader  # noqa: SLF001
        adapted.shuffle = self.shuffle and seed is not None
        adapted.drop_remainder = self.drop_remainder and not whole
        adapted.seed = seed if self.seed is None else self.seed
        if self.arrays is not None:
            adapted.arrays = reader.batch(self.arrays) if self._table is None else reader.whole_set(self._table)
        if self.padding is not None:  # `predict` joins the batches' outputs, so they need one shape
            adapted.padding = self.padding.for_reader(reader, self.batch_size, one_shape=whole)
        if self.packing is not None:
            if whole:
                raise ValueError("predict gives outputs in the order of the examples. Use pad=True, and not pack=.")
            adapted.packing = self.packing.for_reader(reader)
        return adapted
