"""tensorboardX's event files, below its SummaryWriter."""

import sys
import time
from collections.abc import Callable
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

    return EventFile(write, writer.close)
