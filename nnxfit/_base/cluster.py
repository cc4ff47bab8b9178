"""Agreement between the processes of a `jax.distributed` job. With one process, all of it is free."""

import json
from collections.abc import Callable
from typing import TypeVar

import jax
import numpy as np
from jax.experimental import multihost_utils

from nnxfit._base.types import Json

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


def gather(value: Json) -> list[Json]:
    """Every process's JSON value, by process index. All processes call this at the same point."""
    if not several():
        return [value]
    message = json.dumps(value).encode()
    packet = len(message).to_bytes(8, "little") + message
    width = _SHORT_MESSAGE_BYTES
    while True:
        sent = np.frombuffer(packet[:width].ljust(width), np.uint8)
        packets = [row.tobytes() for row in multihost_utils.process_allgather(sent)]
        ends = [8 + int.from_bytes(each[:8], "little") for each in packets]
        if max(ends) <= width:
            return [json.loads(each[8:end]) for each, end in zip(packets, ends, strict=True)]
        width = 1 << max(ends).bit_length()


def together(work: Callable[[], Json]) -> list[Json]:
    """Runs `work` on every process and gathers the results. If it raises on one, it raises on all."""
    try:
        value = work()
    except Exception as error:
        if several() and not all_know_of(error):
            gather({"error": f"{type(error).__name__}: {error}"})
            error.add_note(_TOLD)
        raise
    outcomes = gather({"value": value})
    for index, outcome in enumerate(outcomes):
        if "error" in outcome:
            raise PeerError(f"Process {index} failed with {outcome['error']}")
    return [outcome["value"] for outcome in outcomes]


def all_know_of(error: BaseException) -> bool:
    """Whether every process is handling this failure, so that they can still act together."""
    return not several() or isinstance(error, PeerError) or _TOLD in getattr(error, "__notes__", ())


def on_leader(work: Callable[[], T]) -> T:
    """Runs `work` on process 0 alone. All processes get its result, or its failure."""
    return together(work if leads() else lambda: None)[0]


def require_equal(settings: dict[str, Json]) -> None:
    first, *others = gather(settings)
    for index, other in enumerate(others, start=1):
        for name in first | other:
            if first.get(name) != other.get(name):
                raise ValueError(
                    f"The processes disagree on {name}: process 0 has {first.get(name)} and process {index} "
                    f"has {other.get(name)}. Every process must make the same call."
                )
