"""Data that can only be read from start to end, and how each library's loader is opened for an epoch."""

import base64
import collections
import itertools
import math
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property

import jax
import numpy as np

from nnxfit._base import cluster
from nnxfit._compat import grain_epochs
from nnxfit._compat.classes import instance_of
from nnxfit._compat.loaders import with_own_workers
from nnxfit._types import Data, Json, PyTree, RawItem
from nnxfit.data import _shares
from nnxfit.data._fields import spec_of, stack
from nnxfit.data._reader import BatchReader, on_host
from nnxfit.data._source import Cursor, Source, parts_of

_TF_INFINITE_CARDINALITY = -1


class Stream(Source):
    """An iterable, or a function that returns one for each epoch.

    A cursor's state is the iterator's own, where it has `get_state`. Otherwise it is the loader's at the start of
    the epoch, which is then read again up to the cursor.
    """

    def __init__(
        self, name: str, reader: BatchReader, data: Data, batch_size: int | None, *, trains: bool, is_share: bool | None
    ) -> None:
        super().__init__(name, reader, data if trains else None, is_share)
        self._loader = _loader_for(data, trains=trains)
        self._convert = reader.example if batch_size else reader.placed
        # An iterator class of the user's may start over in __iter__. Python's own never do.
        self.one_shot = isinstance(data, Iterator) and type(data).__module__ in ("builtins", "itertools")
        self.rereadable = not trains and not isinstance(data, Iterator)
        self.endless = hasattr(data, "cardinality") and data.cardinality() == _TF_INFINITE_CARDINALITY
        # The iterator that is opened to look at the data goes on to serve the first epoch.
        self._opened_at = self._loader_state()
        self._iterator: Data = self._loader.open(1)
        self.replays = not hasattr(self._iterator, "get_state")
        self._held: list[PyTree] = []
        self._find_shares(lambda: _shares.differ(self._hold(1)))
        self._rows = batch_size and self._local_size(batch_size)
        self.steps = max(cluster.gather(_length(data, self._rows))) or None

    @cached_property
    def first(self) -> PyTree:
        if self._rows:
            return stack(self._hold(self._rows))
        while not spec_of(batch := self._hold(1)[0]).size:
            self._held.clear()
        return on_host(batch)

    def end_epoch(self) -> Json:
        super().end_epoch()
        return self._loader_state()

    def close(self) -> None:
        super().close()
        self._loader.close()

    def _loader_state(self) -> Json:
        state = self._loader.state()
        return None if state is None else {"loader": state}

    def _hold(self, count: int) -> list[PyTree]:
        self._held += map(self._copy, itertools.islice(self._iterator, count - len(self._held)))
        if not self._held:
            raise self._empty()
        return self._held

    def _copy(self, item: RawItem) -> PyTree:
        """A loader may reuse its buffers on the host."""
        return jax.tree.map(lambda x: x if isinstance(x, jax.Array) else np.array(x), self._convert(item))

    def _open(self, cursor: Cursor) -> tuple[list[PyTree], Data]:
        """The batch that is held from the first look, if it comes next, and an iterator of what follows it."""
        first, looked_at, self._iterator = self.first, self._iterator, None
        if looked_at is not None and cursor.state is not None and "loader" in cursor.state:
            self._loader.restore(cursor.state["loader"], cursor.epoch)
            looked_at = None
        if looked_at is None or (cursor.epoch > 1 and (self.hooks.exist or not self._loader.same_call_each_epoch)):
            self._opened_at = self._loader_state()
            return [], self._loader.open(cursor.epoch)
        first = first if self._rows else self._held[0]  # where it lay, which may be on a device
        return [first] if cursor.state is None else [], looked_at

    def _batches(self, cursor: Cursor) -> Iterator[tuple[PyTree, Json]]:
        held, iterator = self._open(cursor)
        seeks = cursor.state is not None and "loader" not in cursor.state
        if seeks:
            iterator.set_state(_decode(cursor.state))
        batches = itertools.chain(held, self._stacked(iterator) if self._rows else map(self._convert, iterator))
        skipped = (batch for batch in batches if spec_of(batch).size)
        collections.deque(itertools.islice(skipped, 0 if seeks else cursor.batches), maxlen=0)
        for batch in batches:
            yield batch, self._opened_at if self.replays else _encode(iterator.get_state())

    def _stacked(self, examples: Iterator[RawItem]) -> Iterator[PyTree]:
        while group := [self._copy(example) for example in itertools.islice(examples, self._rows)]:
            yield stack(group)


class _Loader:
    """Opens an iterable, or a function that returns one. A subclass knows how a library's loaders get their order."""

    same_call_each_epoch = True  # whether an iterator that was opened for epoch 1 can serve another

    def __init__(self, data: Data) -> None:
        self._data = data

    def open(self, epoch: int) -> Iterator[RawItem]:
        return iter(self._data if hasattr(self._data, "__iter__") else self._data())

    def state(self) -> Json:
        """What decides the order of the next epoch that is opened, beside its number."""

    def restore(self, state: Json, epoch: int) -> None:
        pass

    def close(self) -> None:
        pass


class _GrainStream(_Loader):
    same_call_each_epoch = False

    def open(self, epoch: int) -> Iterator[RawItem]:
        return iter(grain_epochs.stream_at(self._data, epoch))


class _TorchTrainingLoader(_Loader):
    """Gives a DataLoader a private copy of the states of PyTorch's random generators, which decide its order.

    Other loaders and callbacks then cannot change that order, and a resume point can save it.
    """

    def __init__(self, data: Data) -> None:
        import torch

        super().__init__(with_own_workers(data))
        own = (getattr(part, "generator", None) for part in parts_of(data))
        self._generators = [torch.default_generator, *(g for g in own if isinstance(g, torch.Generator))]
        self._states = [generator.get_state() for generator in self._generators]

    def open(self, epoch: int) -> Iterator[RawItem]:
        with self._own_states():
            iterator = iter(self._data)
        while True:
            with self._own_states():
                item = next(iterator, self)
            if item is self:
                return
            yield item

    def state(self) -> Json:
        return [base64.b64encode(state.numpy().tobytes()).decode() for state in self._states]

    def restore(self, state: Json, epoch: int) -> None:
        import torch

        if len(state) == len(self._states):
            self._states = [torch.tensor(np.frombuffer(base64.b64decode(each), np.uint8)) for each in state]
        if epoch == 1:  # starting persistent workers draws a number, and using them again does not
            self._data = with_own_workers(self._data)

    def close(self) -> None:
        """Hands the states back, so that a second `fit` goes on from them, as a second loop would."""
        self._swap()

    @contextmanager
    def _own_states(self) -> Iterator[None]:
        self._swap()
        try:
            yield
        finally:
            self._swap()

    def _swap(self) -> None:
        others = [generator.get_state() for generator in self._generators]
        for generator, state in zip(self._generators, self._states, strict=True):
            generator.set_state(state)
        self._states = others


def _loader_for(data: Data, *, trains: bool) -> _Loader:
    if instance_of(data, "torch", "DataLoader"):
        return _TorchTrainingLoader(data) if trains else _Loader(with_own_workers(data))
    return _GrainStream(data) if grain_epochs.is_stream(data) else _Loader(data)


def _length(data: Data, rows: int | None) -> int:
    """The number of batches that a stream announces, or 0."""
    try:
        return math.ceil(len(data) / (rows or 1))
    except (TypeError, NotImplementedError):
        return 0


def _encode(state: bytes | Json) -> Json:
    return {"bytes": base64.b64encode(state).decode()} if isinstance(state, bytes) else {"json": state}


def _decode(state: Json) -> bytes | Json:
    return base64.b64decode(state["bytes"]) if "bytes" in state else state["json"]
