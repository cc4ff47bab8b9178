"""tensorboardX's event files, below its SummaryWriter, and the files of W&B's offline runs."""

import importlib
import struct
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from types import ModuleType
from typing import NamedTuple


class EventFile(NamedTuple):
    write: Callable[[object], None]
    close: Callable[[], None]


def import_tensorboardx() -> ModuleType:
    # tensorboardX imports PyTorch wherever it is installed, for one type alias, and that takes seconds.
    if "torch" not in sys.modules and "tensorboardX" not in sys.modules:
        sys.modules["torch"] = None  # type: ignore[assignment]
        try:
            __import__("tensorboardX")
        except ImportError:  # a release that cannot do without it
            pass
        finally:
            del sys.modules["torch"]
    return __import__("tensorboardX")


def open_event_file(folder: Path) -> EventFile:
    """A file whose events are on disk when `write` returns, and so before any resume point that follows them."""
    tensorboardx = import_tensorboardx()
    suffix = f".{time.time_ns()}"  # keeps two writers that open within one second apart, and in order
    try:
        writer = tensorboardx.event_file_writer.EventsWriter(str(folder / "events"), suffix)
        add = writer.write_event
    except (AttributeError, TypeError):  # the public writer has a thread, so a kill can lose its last events
        writer = tensorboardx.FileWriter(str(folder), filename_suffix=suffix)
        add = writer.add_event

    def write(event: object) -> None:
        add(event)
        writer.flush()

    return EventFile(write=write, close=writer.close)


# LevelDB's log format: blocks of pieces, each with a checksum, a length, and whether it ends its record.
_BLOCK_BYTES = 32768
_PIECE = struct.Struct("<IHB")
_WHOLE, _LAST = 1, 4
_FILE_HEADER_BYTES = 7


def last_offline_step(root: Path, run_id: str) -> int:
    """The highest step of this run under `root`, or -1. What cannot be read counts as lost, and is sent again.

    A kill loses the last seconds of an offline run, so only its files can tell which steps it holds.
    """
    last = -1
    for file in root.glob(f"offline-run-*-{run_id}*/run-{run_id}.wandb"):
        with suppress(Exception):
            record = importlib.import_module("wandb.proto.wandb_internal_pb2").Record
            for content in records(file):
                for item in record.FromString(content).history.item:
                    if "_step" in (item.key, *item.nested_key[:1]):
                        last = max(last, int(item.value_json))
    return last


def records(file: Path) -> Iterator[bytes]:
    at, pieces = _FILE_HEADER_BYTES, []
    with file.open("rb") as opened:
        while block := opened.read(_BLOCK_BYTES):
            while at + _PIECE.size <= len(block):
                _, size, kind = _PIECE.unpack_from(block, at)
                at += _PIECE.size + size
                if at > len(block):
                    return
                pieces.append(block[at - size : at])
                if kind in (_WHOLE, _LAST):
                    yield b"".join(pieces)
                    pieces = []
            at = 0
