"""What the loggers need beyond the public APIs of tensorboardX, W&B and MLflow."""

import atexit
import importlib
import struct
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple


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


def mlflow_default_experiment() -> str | None:
    """The id of the experiment that the platform gives this program, as Databricks does for a notebook."""
    with suppress(ImportError, AttributeError):
        registry = importlib.import_module("mlflow.tracking.default_experiment.registry")
        if (found := registry.get_experiment_id()) != registry.DEFAULT_EXPERIMENT_ID:
            return found
    return None


def drop_mlflow_exit_hook() -> None:
    """The hook ends the user's active run, and waits minutes for a server that is down."""
    with suppress(KeyError, AttributeError):
        atexit.unregister(sys.modules["mlflow.tracking.fluent"]._safe_end_run)


def wandb_session() -> Any:
    """What `wandb.setup()` returns, without starting W&B's service."""
    return importlib.import_module("wandb.sdk.wandb_setup").singleton()


def drop_wandb_exit_hook() -> None:
    """The hook waits until every run is uploaded. Without it, W&B's service ends when this process does."""
    with suppress(KeyError, AttributeError, TypeError):  # no service was started, or another process owns it
        # Not through wandb_session(), which takes a lock that a thread may hold while it waits for the service.
        sys.modules["wandb.sdk.wandb_setup"]._singleton._connection._cleanup()


# LevelDB's log format: blocks of pieces, each with a checksum, a length, and whether it ends its record.
_BLOCK_BYTES = 32768
_PIECE = struct.Struct("<IHB")
_WHOLE, _LAST = 1, 4
_FILE_HEADER_BYTES = 7


def last_offline_step(root: Path, run_id: str, key: str) -> int:
    """The highest step that this run has under `key` in its files below `root`, or -1.

    A kill loses the last seconds of an offline run, so only its files can tell which steps it holds. What cannot be
    read counts as lost, and is sent again.
    """
    last = -1
    for file in root.glob(f"offline-run-*-{run_id}*/run-{run_id}.wandb"):
        with suppress(Exception):
            record = importlib.import_module("wandb.proto.wandb_internal_pb2").Record
            for content in records(file):
                for item in record.FromString(content).history.item:
                    if key in (item.key, *item.nested_key[:1]):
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
