"""The loggers that the user passes to `fit`, which get each row once."""

import copy
import hashlib
import inspect
import json
import time
import uuid
import warnings
import zlib
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Protocol, cast

from nnxfit._base import checks, files
from nnxfit._base.files import Row
from nnxfit._base.text import printable
from nnxfit._report.loggers import Reporter, Status
from nnxfit._report.mlflow import MLflow, MLflowRun
from nnxfit._report.tracker import RunInfo, Tracker
from nnxfit._report.wandb import WandB, WandBRun
from nnxfit._store.store import RunStore


class Logger(Protocol):
    """A user's logger. It may also have `on_start(info)` and `on_end(status)`."""

    def log(self, row: Row) -> None: ...


AnyLogger = Logger | MLflow | WandB

_METHODS = {"log": "row", "on_start": "info", "on_end": "status"}
_SECONDS_THAT_ARE_SLOW = 10.0
_SHARE_THAT_IS_SLOW = 0.2


def checked_loggers(values: Iterable[AnyLogger] | AnyLogger | None) -> list[AnyLogger]:
    is_one = isinstance(values, str) or hasattr(values, "log")
    given = values if isinstance(values, Iterable) and not is_one else [] if values is None else [values]
    loggers = cast(list[AnyLogger], list(given))
    for logger in loggers:
        if isinstance(logger, MLflow | WandB):
            continue
        if isinstance(logger, type) or not callable(getattr(logger, "log", None)):
            raise TypeError(
                "loggers takes objects with a method log(row), such as nnxfit.loggers.WandB() and MLflow(), got "
                f"{checks.brief(logger)}."
            )
        for name, argument in _METHODS.items():
            try:
                with suppress(AttributeError, ValueError):  # it has no such method, or one that is written in C
                    inspect.signature(getattr(logger, name)).bind(argument)
            except TypeError as error:
                raise TypeError(f"{type(logger).__name__}.{name} is called as {name}({argument}): {error}.") from None
    return loggers


def reporters_for(loggers: Sequence[AnyLogger], store: RunStore, history: Sequence[Row]) -> Iterator[Reporter]:
    """`history` has the rows up to the point that the run resumes from."""
    folder, record = store.ckpt_dir or store.log_dir, store.record
    unique = f"{record.log_name} {record.created}".encode() if folder else uuid.uuid4().bytes
    info = RunInfo(
        id=hashlib.sha256(unique).hexdigest()[:16],
        name=folder.name if folder else record.log_name,
        hparams=record.hparams or {},
        launch=record.launches[-1] if record.launches else {},
    )
    seen: Counter[str] = Counter()
    for logger in loggers:
        seen[kind := type(logger).__name__] += 1
        if isinstance(logger, MLflow):
            yield Tracker("MLflow", MLflowRun(logger, info), history)
        elif isinstance(logger, WandB):
            yield Tracker("W&B", WandBRun(logger, info), history)
        else:  # on a resume, a logger is identified by its class and its position
            mark = store.ckpt_dir and store.ckpt_dir / f".logger-{zlib.crc32(kind.encode()):08x}-{seen[kind]}.json"
            yield UserLogger(logger, info, history, mark, store.require_lock)


class UserLogger(Reporter):
    """Calls a user's logger in the run's own thread, and notes in `file` how far it has come.

    Args:
        history: the rows up to the point that the run resumes from. The logger gets those that it has missed.
        guard: may raise, just before `file` is written.
    """

    def __init__(
        self, logger: Logger, info: RunInfo, history: Sequence[Row], file: Path | None, guard: Callable[[], None]
    ) -> None:
        self._guard = guard
        self._logger, self._info, self._history, self._file = logger, info, history, file
        self._started: float | None = None
        self._seconds, self._warned = 0.0, set[str]()
        # The last step that it was offered, the names that it got there, and the earlier steps at which it failed.
        self._step, self._names, self._missed = -1, set[str](), set[int]()
        if file and files.is_file(file):
            try:
                mark = files.read_json(file)
                self._step, self._names, self._missed = int(mark["step"]), set(mark["names"]), set(mark["missed"])
            except (ValueError, KeyError, TypeError):  # the power failed while it was written
                self._step, self._names = (history[-1]["step"], set(history[-1])) if history else (-1, set())

    def start(self, status: Status) -> None:
        self._started, info = time.monotonic(), self._info
        self._call("on_start", {"id": info.id, "name": info.name, "hparams": info.hparams, "step": status.done.steps})
        for row in self._history:
            self.log(status, row)

    def log(self, status: Status, row: Row) -> None:
        step = row["step"]
        if step not in self._missed and step <= self._step:
            if step < self._step or row.keys() <= self._names:
                return
            row = {k: v for k, v in row.items() if k in ("step", "epoch") or k not in self._names}
        started = time.monotonic()
        self._missed.discard(step) if self._call("log", row) else self._missed.add(step)
        if step >= self._step:
            self._step, self._names = step, {*row, *(self._names if step == self._step else ())}
        self._write_mark()
        self._seconds += time.monotonic() - started
        share = self._seconds / max(time.monotonic() - (self._started or 0), 1e-9)
        if self._seconds > _SECONDS_THAT_ARE_SLOW and share > _SHARE_THAT_IS_SLOW:
            self._warn("slow", f"has taken {share:.0%} of the run's time. Log less often, or send rows from a thread.")

    def finish(self, status: Status) -> None:
        if self._started is not None:
            self._call("on_end", status.status)

    def _call(self, method: str, argument: object) -> bool:
        try:
            if hasattr(self._logger, method):
                getattr(self._logger, method)(copy.deepcopy(argument))
        except Exception as error:
            self._warn(
                "failed",
                f"failed in {method} ({type(error).__name__}: {error!s:.300}). The run goes on, and the logger is "
                "still called. A resume offers it the rows that it has missed.",
            )
            return False
        return True

    def _write_mark(self) -> None:
        """Saves which rows the logger has got. The file survives a kill, but is not synced, which would be slow."""
        if self._file:
            mark = {"step": self._step, "names": list(self._names), "missed": list(self._missed)}
            with suppress(Exception):  # the next checkpoint reports a full disk or a server that is down
                self._guard()
                files.write_atomically(self._file, json.dumps(mark), synced=False)

    def _warn(self, kind: str, message: str) -> None:
        if kind not in self._warned:
            self._warned.add(kind)
            warnings.warn(printable(f"The logger {type(self._logger).__name__} {message}"), stacklevel=1)


class Replay(Reporter):
    """A logger that warns where the steps after a resume point come out otherwise than they did the first time."""

    def __init__(self, earlier: Sequence[Row], step: int) -> None:
        self._earlier: Mapping[int, Row] = {row["step"]: row for row in earlier if row["step"] > step}

    def log(self, status: Status, row: Row) -> None:
        earlier = self._earlier.get(row["step"], {})
        is_passed = not earlier and row["step"] < max(self._earlier, default=0)  # as when eval_freq has changed
        if is_passed or any(json.dumps(value) != json.dumps(row.get(name, value)) for name, value in earlier.items()):
            warnings.warn(
                f"Steps {row['step']:,} to {max(self._earlier):,} were logged before the run went back to its resume "
                "point, with other values. Loggers get each step once, so they keep the earlier values. run.history "
                "and TensorBoard have the new ones.",
                stacklevel=1,
            )
            self._earlier = {}
