"""Telling a loader that an epoch begins or ends, as a hand-written loop would."""

import inspect
import numbers
import warnings
from collections.abc import Callable

from nnxfit._compat.loaders import splits_a_shuffle
from nnxfit._types import Data

# Where a PyTorch DataLoader keeps the parts that decide its order.
_PARTS = ("sampler", "batch_sampler", "dataset")
_MAX_DEPTH = 4


def parts_of(loader: Data, depth: int = 0) -> list[Data]:
    """The loader, its samplers and its data sets, each once."""
    inner = [getattr(loader, name, None) for name in _PARTS] if depth < _MAX_DEPTH else []
    found = [loader, *(each for part in inner if part is not None for each in parts_of(part, depth + 1))]
    return list({id(part): part for part in found}.values())


class EpochHooks:
    """Calls `set_epoch` (PyTorch, Hugging Face), and `on_epoch_begin` and `on_epoch_end` (Keras).

    `set_epoch` counts on from the loader's own epoch, which is 0 unless the user has set it.
    """

    def __init__(self, loader: Data) -> None:
        self._counted = [(part, _own_epoch(part)) for part in parts_of(loader) if hasattr(part, "set_epoch")]
        if any(splits_a_shuffle(part) for part, _ in self._counted):
            self._counted = []
            warnings.warn(
                "train_ds is cut from a shuffled stream with take or skip. Another shuffle would move held-out "
                "examples into it, so set_epoch is not called and every epoch has one order. To reshuffle, split "
                "first and shuffle after.",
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


def _own_epoch(part: Data) -> int:
    epoch = getattr(part, "epoch", 0)
    return max(int(epoch), 0) if isinstance(epoch, numbers.Integral) else 0


def _hook(loader: Data, name: str) -> Callable[[], object] | None:
    hook = getattr(loader, name, None)
    if not callable(hook):
        return None
    parameters = inspect.signature(hook).parameters.values()
    return None if any(p.default is p.empty and p.kind == p.POSITIONAL_OR_KEYWORD for p in parameters) else hook
