"""Opening an iterable for an epoch. A subclass knows how one library's loaders get their order."""

import base64
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np

from nnxfit._compat import grain_epochs
from nnxfit._compat.classes import instance_of
from nnxfit._compat.loaders import with_own_workers
from nnxfit._types import Data, Json, RawItem
from nnxfit.data._epochs import parts_of


class Loader:
    """An iterable, or a function that returns one."""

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


class _GrainStream(Loader):
    same_call_each_epoch = False

    def open(self, epoch: int) -> Iterator[RawItem]:
        return iter(grain_epochs.stream_at(self._data, epoch))


class _TorchTrainingLoader(Loader):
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


def loader_for(data: Data, *, trains: bool) -> Loader:
    if instance_of(data, "torch", "DataLoader"):
        return _TorchTrainingLoader(data) if trains else Loader(with_own_workers(data))
    return _GrainStream(data) if grain_epochs.is_stream(data) else Loader(data)
