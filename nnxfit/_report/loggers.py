"""The protocol through which loggers are told about a run."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING

from nnxfit._base import cluster
from nnxfit._base.files import Row
from nnxfit._base.period import Progress
from nnxfit._store.runs import BestModel

if TYPE_CHECKING:
    from nnxfit._report.series import Media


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


class Reporter:
    """One of our own loggers, which only process 0 has. It overrides the methods that it needs."""

    def start(self, status: Status) -> None:
        """Called before the first step."""

    def log(self, status: Status, row: Row) -> None:
        """Gets a finished row. A run that resumes with no steps left may log its last step again, to add to it."""

    def log_step(self, status: Status, row: Row, media: Mapping[str, "Media"]) -> None:
        """Gets a row with its step's images, histograms and text. The row may have only the step and the epoch."""

    def log_recent(self, status: Status, step: int, means: Mapping[str, float]) -> None:
        """Gets the training metrics since the last such call, a few times a second."""

    def finish(self, status: Status) -> None:
        """Called on every way out."""


class Reporters:
    """Tells a run's reporters. If one fails while the run is going, every process hears of it."""

    def __init__(self, reporters: Sequence[Reporter]) -> None:
        self._reporters = reporters

    def start(self, status: Status) -> None:
        self._tell(lambda reporter: reporter.start(status))

    def log(self, status: Status, values: Row, media: Mapping[str, "Media"]) -> None:
        row = {"step": status.done.steps, "epoch": status.epoch, **values}

        def tell(reporter: Reporter) -> None:
            if values:
                reporter.log(status, dict(row))
            if values or media:
                reporter.log_step(status, dict(row), media)

        self._tell(tell)

    def log_recent(self, status: Status, step: int, means: Mapping[str, float]) -> None:
        self._tell(lambda reporter: reporter.log_recent(status, step, means))

    def finish(self, status: Status) -> None:
        """The other processes may be gone."""
        for i, reporter in enumerate(self._reporters):
            try:
                reporter.finish(status)
            except KeyboardInterrupt:
                Reporters(self._reporters[i + 1 :]).finish(replace(status, at_once=True))
                raise

    def _tell(self, tell: Callable[[Reporter], None]) -> None:
        def tell_all() -> None:
            for reporter in self._reporters:
                tell(reporter)

        cluster.together(tell_all)
