"""Agreement between the processes of a `jax.distributed` job. With one process, it costs nothing."""

import itertools
import json
import warnings
from collections.abc import Callable
from typing import TypeVar

import jax
import numpy as np
from jax.experimental import multihost_utils

from nnxfit._compat import distributed
from nnxfit._types import Json

T = TypeVar("T")

_SHORT_MESSAGE_BYTES = 1024
_TOLD = "The other processes were told of this error, and stop too."


class PeerError(RuntimeError):
    """Another process failed, and this one stops with it."""


def several() -> bool:
    return jax.process_count() > 1


def leads() -> bool:
    """Whether this is the process that prints and writes."""
    return jax.process_index() == 0


def warn(message: str) -> None:
    """Warns once for the whole job."""
    if leads():
        warnings.warn(message, stacklevel=1)


class Channel:
    """A series of exchanges, in which all processes take part in the same order. Each thread needs its own."""

    def __init__(self, name: str) -> None:
        self._name, self._turns = name, itertools.count()

    def gather(self, value: Json) -> list[Json]:
        """Every process's JSON value, by process index."""
        if not several():
            return [value]
        outcomes = self._exchange({"value": value})
        for index, outcome in enumerate(outcomes):
            if "error" in outcome:
                raise PeerError(f"Process {index} failed with {outcome['error']}")
        return [outcome["value"] for outcome in outcomes]

    def together(self, work: Callable[[], Json]) -> list[Json]:
        """Runs `work` on every process and gathers the results. If it raises on one, it raises on all."""
        try:
            value = work()
        except Exception as error:
            if not all_know_of(error):
                self._exchange({"error": f"{type(error).__name__}: {error}"})
                mark_as_known(error)
            raise
        return self.gather(value)

    def on_leader(self, work: Callable[[], T]) -> T:
        """Runs `work` on process 0 alone. All processes get its result, or its failure."""
        return self.together(work if leads() else lambda: None)[0]

    def for_another_thread(self) -> "Channel | None":
        """A new channel for another thread. All processes must call this.

        It is None if messages go through the devices, because only one thread may use those.
        """
        if several() and not distributed.is_available():
            return None
        return Channel(f"{self._name}.{self.gather(next(_new_channels))[0]}")

    def _exchange(self, content: Json) -> list[Json]:
        message = json.dumps(content)
        if distributed.is_available():
            return list(map(json.loads, distributed.exchange(self._name, next(self._turns), message)))
        return list(map(json.loads, _through_devices(message.encode())))


_new_channels = itertools.count()
MAIN = Channel("main")
gather, together, on_leader = MAIN.gather, MAIN.together, MAIN.on_leader


def mark_as_known(error: Exception) -> None:
    """Notes that the other processes are stopping for this error too."""
    if not all_know_of(error):
        error.add_note(_TOLD)


def all_know_of(error: BaseException) -> bool:
    """Whether every process is handling this failure, so that they can still act together."""
    return not several() or isinstance(error, PeerError) or _TOLD in getattr(error, "__notes__", ())


def require_equal(settings: dict[str, Json]) -> None:
    first, *others = gather(settings)
    for index, other in enumerate(others, start=1):
        for name in first | other:
            if first.get(name) != other.get(name):
                raise ValueError(
                    f"The processes disagree on {name}: process 0 has {first.get(name)} and process {index} "
                    f"has {other.get(name)}. Every process must make the same call."
                )


def _through_devices(message: bytes) -> list[bytes]:
    packet = len(message).to_bytes(8, "little") + message
    width = _SHORT_MESSAGE_BYTES
    while True:
        sent = np.frombuffer(packet[:width].ljust(width), np.uint8)
        with jax.set_mesh(None):
            packets = [row.tobytes() for row in multihost_utils.process_allgather(sent)]
        ends = [8 + int.from_bytes(each[:8], "little") for each in packets]
        if max(ends) <= width:
            return [each[8:end] for each, end in zip(packets, ends, strict=True)]
        width = 1 << max(ends).bit_length()
