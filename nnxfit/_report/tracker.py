"""Feeding an experiment tracker from a thread, so that a slow or broken one never holds the run up."""

import threading
import time
import warnings
from collections import deque
from collections.abc import Sequence
from typing import NamedTuple, Protocol

from nnxfit._base.files import Row
from nnxfit._base.text import printable
from nnxfit._report.loggers import Status
from nnxfit._report.series import Point, Series
from nnxfit._types import Json

SECONDS_OF_PATIENCE = 30.0  # with a tracker that makes no progress
_SECONDS_OF_PATIENCE_AFTER_A_SIGNAL = 10.0
_MAX_SECONDS_BETWEEN_TRIES = 60.0
_POINTS_AT_ONCE = 200
_MAX_WAITING_WITH_MEDIA = 1000


class RunInfo(NamedTuple):
    """What a logger learns at the start. `id` and `name` stay the same over resumes."""

    id: str
    name: str
    hparams: dict[str, Json]
    launch: dict[str, Json]


class TrackerRun(Protocol):
    """One run in a tracker. Each method may fail, or take long."""

    def connect(self) -> None:
        """Finds or makes the run, and learns which steps it has. It is called again after a failure."""

    def send(self, points: Sequence[Point]) -> None:
        """Sends the points that the tracker does not have yet."""

    def end(self, status: Status) -> None: ...

    def drop_exit_hook(self) -> None:
        """Keeps the tracker's library from waiting when the process exits. It must not wait itself."""


class Tracker(Series):
    """A logger. It sends the `history` too, so that the tracker gets what it missed before a resume."""

    def __init__(self, name: str, run: TrackerRun, history: Sequence[Row]) -> None:
        super().__init__()
        self._name = name
        self._run = run
        self._waiting = deque(map(self.point_of, history))
        self._ending: Status | None = None
        self._wake = threading.Event()  # there is work
        self._ends = threading.Event()  # cuts the pause after a failure short
        self._busy_since: float | None = None
        self._problem = ""
        self._warned = False
        self._thread = threading.Thread(target=self._work, name="nnxfit-tracker", daemon=True)

    def start(self, status: Status) -> None:
        super().start(status)
        self._thread.start()

    def write(self, point: Point) -> None:
        if point.epoch is not None or not self._waiting:  # live points are not worth a queue
            self._waiting.append(point if len(self._waiting) < _MAX_WAITING_WITH_MEDIA else point._replace(media={}))
            self._wake.set()
        self._look(SECONDS_OF_PATIENCE)

    def finish(self, status: Status) -> None:
        # The thread goes on even where nobody waits for it, since the process may live on, as a notebook does.
        self._ending = status
        self._ends.set()
        self._wake.set()
        if status.at_once:
            self._run.drop_exit_hook()
            return
        patience = SECONDS_OF_PATIENCE
        if status.status == "interrupted":
            patience = min(patience, _SECONDS_OF_PATIENCE_AFTER_A_SIGNAL)
        try:
            while self._thread.is_alive() and not self._is_stuck(patience):
                self._thread.join(0.05)
        except KeyboardInterrupt:
            self._run.drop_exit_hook()
            raise
        self._look(patience)

    def _is_stuck(self, patience: float) -> bool:
        return (since := self._busy_since) is not None and time.monotonic() - since > patience

    def _look(self, patience: float) -> None:
        """Warns if the tracker fails or hangs. It uses the run's thread, where the user's filters apply."""
        problem = self._problem or (f"has not answered for {patience:.0f} s" if self._is_stuck(patience) else "")
        if problem and not self._warned:
            self._warned = True
            warnings.warn(
                f"{self._name} {problem}. The run is not affected. The tracker is tried again until the run ends, and "
                "the same call with resume=True sends it the rows that it still lacks.",
                stacklevel=1,
            )

    def _work(self) -> None:
        is_connected, pause = False, 1.0
        while True:
            self._wake.clear()
            ending, self._busy_since = self._ending, time.monotonic()
            try:
                if not is_connected:
                    self._run.connect()
                    is_connected = True
                elif self._waiting:
                    self._send_some()
                    pause = 1.0
                elif ending:
                    self._run.end(ending)
                    self._busy_since = None
                    return
                else:
                    self._busy_since = None
                    self._wake.wait()
            except Exception as error:
                self._problem = self._problem or printable(f"failed ({type(error).__name__}: {error!s:.1000})")
                is_connected, self._busy_since = False, None
                if ending and pause == 0:
                    return
                self._ends.wait(pause)
                pause = 0 if ending else min(2 * pause, _MAX_SECONDS_BETWEEN_TRIES)

    def _send_some(self) -> None:
        """Media is tried once, so that an image which the tracker refuses cannot block the numbers."""
        points = []
        for i in range(min(len(self._waiting), _POINTS_AT_ONCE)):
            points.append(point := self._waiting[i])
            if point.media:
                self._waiting[i] = point._replace(media={})
                break
        self._run.send(points)
        for _ in points:
            self._waiting.popleft()
