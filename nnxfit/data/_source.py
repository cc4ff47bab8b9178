"""Every form of data behind one interface, which also tells the user's loader when an epoch begins and ends."""

import inspect
import itertools
import math
import numbers
import sys
import warnings
from collections.abc import Callable, Hashable, Iterator, Sequence
from functools import cached_property
from typing import NamedTuple

import jax
import numpy as np

from nnxfit._base import cluster
from nnxfit._base.graph import by_path, name_of
from nnxfit._compat import grain_epochs
from nnxfit._compat.loaders import splits_a_shuffle
from nnxfit._types import Data, Json, PyTree
from nnxfit.data import _blocks, _shares
from nnxfit.data._blocks import Block, Destination, Item
from nnxfit.data._fields import BatchSpec, count_is_a_guess, spec_of
from nnxfit.data._packing import Packing
from nnxfit.data._padding import Padding
from nnxfit.data._reader import BatchReader, labels_on_host, wraps_around

# A slow loader gets short blocks, so that the device starts early and the loop stays responsive.
_FILL_SECONDS = 0.05
_SMALL_BLOCK_BYTES = 2**16  # fitting such a block to a small set would save nothing, and need a program of its own
# Where a PyTorch DataLoader keeps the parts that decide its order.
_PARTS = ("sampler", "batch_sampler", "dataset")
_MAX_DEPTH = 4


class Cursor(NamedTuple):
    """A place in the data: what has been consumed, never what has been read ahead."""

    epoch: int = 1
    batches: int = 0
    state: Json = None


class Source:
    """Data as epochs of blocks.

    Args:
        hooked: the loader to tell about epochs, or None. Only the training set has one.
        is_share: what the user has said of several processes' data, if anything.
    """

    steps: int | None = None  # batches in an epoch, where known
    arrays: PyTree = None  # the whole set, where it is arrays
    padding: Padding | Packing | None = None
    classes: Sequence[str] = ()  # their names, where known
    in_memory = False  # whether reading it through is cheap
    rereadable = True  # whether reading it through once more changes nothing that follows
    orders_itself = True  # as against examples, which we shuffle
    endless = False
    one_shot = False
    replays = False  # whether reaching a cursor means reading the epoch up to it
    shares = 1  # the number of processes, where each has data of its own

    def __init__(self, name: str, reader: BatchReader, hooked: Data, is_share: bool | None) -> None:
        self._is_share = is_share
        self._compares = is_share is None  # whether the processes go on checking that they have the same batches
        self.name, self.reader, self.hooks = name, reader, EpochHooks(hooked)
        grain_epochs.warn_of_splits(hooked, orders_itself=self.orders_itself)
        self._sizes: set[int] = set()
        self._streaks = _blocks.ShapeStreaks()
        self._too_wide: set[int] = set()
        self.hooks.begin(1)

    @cached_property
    def first(self) -> PyTree:
        """The first batch. Looking at it loses nothing."""
        raise NotImplementedError

    @cached_property
    def specs(self) -> list[BatchSpec]:
        """The shapes of batch that are known to come, the usual one first."""
        spec = spec_of(self.first)
        if self.shares == 1:
            return [spec]
        sizes = tuple(cluster.gather(spec.size))
        return [spec.resized(sum(sizes), sizes)]

    def describe(self) -> dict[str, Json]:
        """What must stay the same for a saved cursor to point at the same batch."""
        # If batch sizes vary, the size of the first batch is a matter of chance, so it is left out.
        regular = {"batch size": self.specs[0].size} if len(self._sizes) <= 2 else {}
        return regular | {"batches in an epoch": self.steps}

    def blocks(self, cursor: Cursor, to: Destination, limit: int | None = None) -> Iterator[Block]:
        """The rest of the cursor's epoch. A loader is asked for `limit` batches at most."""
        self.hooks.begin(cursor.epoch)
        return self._blocks(cursor, to, limit)

    def most_in_a_row(self, spec: BatchSpec) -> int:
        """How many batches of this shape a block should have room for."""
        in_an_epoch = max(self.steps or sys.maxsize, _SMALL_BLOCK_BYTES // max(spec.nbytes, 1))
        return min(self._streaks.expected(spec, spec == self.specs[0]), in_an_epoch)

    def indices(self, cursor: Cursor) -> np.ndarray | None:
        """The indices of the examples in the cursor's next batch, or None if the data has no indices."""
        return None

    def read_through(self) -> Iterator[PyTree]:
        """This process's batches of epoch 1, with their labels on the host."""
        return (labels_on_host(batch) for batch, _ in self._batches(Cursor()))

    def end_epoch(self) -> Json:
        """Gives the state of the cursor that starts the next epoch."""
        self.hooks.note_end()

    def close(self) -> None:
        self.hooks.close()

    def _batches(self, cursor: Cursor) -> Iterator[tuple[PyTree, Json]]:
        """Converted batches, each with the loader's state after it."""
        raise NotImplementedError

    def _blocks(self, cursor: Cursor, to: Destination, limit: int | None) -> Iterator[Block]:
        items: Iterator[Item] = itertools.islice(self._items(cursor), limit)
        if cluster.several():
            compare = self._compares and self.shares == 1
            items = _shares.agreed(items, self.specs[0], cursor.state, to, self.name, compare=compare)
        # All processes must cut the same blocks, so with several no clock has a say.
        patience = math.inf if cluster.several() else _FILL_SECONDS
        return _blocks.pack(
            self._streaks.noting(items), lambda spec: to.capacity(spec, self.most_in_a_row(spec)), patience
        )

    def _items(self, cursor: Cursor) -> Iterator[Item]:
        specs: dict[Hashable, BatchSpec] = {}
        for batch, state in self._batches(cursor):
            leaves, treedef = jax.tree.flatten(batch)
            signature = (treedef, *[(leaf.shape, leaf.dtype) for leaf in leaves])
            if (spec := specs.get(signature)) is None:
                spec = specs[signature] = spec_of(batch)
                self._sizes.add(spec.size)
                if count_is_a_guess(batch):
                    self.reader.warn_once(
                        f"The fields of a batch of {self.name} have different lengths, so its examples are counted by "
                        f"{'its second field' if isinstance(batch, tuple) else 'the most common one'}. That count "
                        "weights its metrics. To count by another field, give a dict that names it 'labels'."
                    )
            if spec.size:
                self._check_integers(leaves, spec)
                yield Item(leaves, spec, state)

    def _check_integers(self, leaves: list[np.ndarray], spec: BatchSpec) -> None:
        for i, (leaf, dtype) in enumerate(zip(leaves, spec.dtypes, strict=True)):
            if leaf.dtype != dtype and i not in self._too_wide and (value := wraps_around(leaf, dtype)) is not None:
                self._too_wide.add(i)
                field = name_of(tuple(dict.fromkeys(list(by_path(spec.types()))[i])))
                self.reader.warn_once(
                    f"{self.name} holds the integer {value}{f' in the field {field}' if field else ''}, which does not "
                    "fit in 32 bits and wraps around on the device. Shift or scale such values first, or turn on "
                    "jax_enable_x64."
                )

    def _find_shares(self, differ: Callable[[], bool]) -> None:
        """Settles whether the processes hold the same data, to be split, or a share each."""
        if cluster.several():
            cluster.require_equal({f"whether {self.name} is a share": self._is_share})
            self.shares = jax.process_count() if (differ() if self._is_share is None else self._is_share) else 1

    def _local_size(self, batch_size: int) -> int:
        if batch_size < self.shares:
            raise ValueError(
                f"Each of {self.shares} processes has its own share of {self.name}, so batch_size must be "
                f"at least {self.shares}, got {batch_size}."
            )
        return batch_size // self.shares + (jax.process_index() < batch_size % self.shares)

    def _empty(self) -> ValueError:
        return ValueError(f"{self.name} is empty: it yields nothing. Check its split, filter and batch size.")


class EpochHooks:
    """Calls `set_epoch` (PyTorch, Hugging Face), and `on_epoch_begin` and `on_epoch_end` (Keras).

    `set_epoch` counts on from the loader's own epoch, which is 0 unless the user has set it.
    """

    def __init__(self, loader: Data) -> None:
        self._counted = [(part, _own_epoch(part)) for part in parts_of(loader) if hasattr(part, "set_epoch")]
        if any(splits_a_shuffle(part) for part, _ in self._counted):
            self._counted = []
            warnings.warn(
                "train_ds is cut from a stream by position, with take, skip or a filter. A new order would move "
                "held-out examples into it, so set_epoch is not called and every epoch has one order. To reshuffle, "
                "split first and shuffle after.",
                stacklevel=1,
            )
        self._on_begin, self._on_end = _hook(loader, "on_epoch_begin"), _hook(loader, "on_epoch_end")
        self._begun = self._ended = self._read_through = 0

    @property
    def exist(self) -> bool:
        return bool(self._counted or self.have_memory)

    @property
    def have_memory(self) -> bool:
        """Whether an epoch's order depends on the calls that came before it."""
        return bool(self._on_begin or self._on_end)

    def begin(self, epoch: int) -> None:
        """After a resume, this first goes through the hooks of the epochs that are done."""
        while self._begun < epoch:
            self._end()
            self._begun += 1
            for part, first in self._counted:
                part.set_epoch(first + self._begun - 1)
            if self._on_begin:
                self._on_begin()

    def note_end(self) -> None:
        """Notes the epoch's end. Its hook runs at the next `begin` or `close`, where a failure loses no step."""
        self._read_through = self._begun

    def close(self) -> None:
        """Leaves the loader at the epoch that it came with, so that a resume counts from the same one."""
        if self._read_through == self._begun:
            self._end()
        for part, first in self._counted:
            part.set_epoch(first)

    def _end(self) -> None:
        is_open, self._ended = self._ended < self._begun, self._begun
        if is_open and self._on_end:
            self._on_end()


def parts_of(loader: Data, depth: int = 0) -> list[Data]:
    """The loader, its samplers and its data sets, each once."""
    inner = [getattr(loader, name, None) for name in _PARTS] if depth < _MAX_DEPTH else []
    found = [loader, *(each for part in inner if part is not None for each in parts_of(part, depth + 1))]
    return list({id(part): part for part in found}.values())


def _own_epoch(part: Data) -> int:
    epoch = getattr(part, "epoch", 0)
    return max(int(epoch), 0) if isinstance(epoch, numbers.Integral) else 0


def _hook(loader: Data, name: str) -> Callable[[], object] | None:
    hook = getattr(loader, name, None)
    if not callable(hook):
        return None
    parameters = inspect.signature(hook).parameters.values()
    return None if any(p.default is p.empty and p.kind == p.POSITIONAL_OR_KEYWORD for p in parameters) else hook
