"""The protocol through which loggers are told about a run."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Protocol

from nnxfit._base import cluster
from nnxfit._base.files import Row
from nnxfit._base.period import Progress
from nnxfit._store.runs import BestModel


@dataclass(frozen=True)
class Status:
    """How far a run is.

    Attributes:
        status: as `Run.status`.
        fraction: the part of the run that is done.
        timing: as `Run.timing`.
        resumable: at the end of a run that was cut short, whether it left a resume point.
        at_once: at the end, whether a second Ctrl-C forbids every wait.
    """

    status: str = "running"
    done: Progress = field(default_factory=Progress)
    epoch: int = 0
    fraction: float = 0.0
    best: BestModel | None = None
    timing: dict[str, float] = field(default_factory=dict)
    resumable: bool = False
    at_once: bool = False


class Logger(Protocol):
    """A user's logger. It may also have `on_start(info)` and `on_end(status)`; see `_report/user.py`."""

    def log(self, row: Row) -> None: ...


class Loggers:
    """Calls our own loggers, which only process 0 has. If one fails, every process hears of it.

    Each has those that it needs of these methods:

    - `start(status)`, before the first step.
    - `update(status)`, before each row and each `log_recent`.
    - `log(row)`, when a row of the history is finished. A run that resumes with no steps left may log its last step
      again. That row adds to the earlier one.
    - `log_step(row, media)`, with a row and the images, histograms and text of its step. Where there is only
      media, the row has no more than the step and the epoch.
    - `log_recent(step, means)`, a few times a second, with the training metrics since the last such call.
    - `finish(status)`, on every way out.
    """

    def __init__(self, loggers: Sequence[object]) -> None:
        self._loggers = loggers

    def send(self, **calls: tuple[object, ...] | None) -> None:
        """Calls each named method with its arguments, in order. None leaves a method out."""
        cluster.together(lambda: self.send_alone(**calls))

    def send_alone(self, **calls: tuple[object, ...] | None) -> None:
        for logger in self._loggers:
            for name, arguments in calls.items():
                if arguments is not None and hasattr(logger, name):
                    getattr(logger, name)(*arguments)
