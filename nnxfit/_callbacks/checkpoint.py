"""Resume points, on a period."""

import time
from collections.abc import Callable
from dataclasses import dataclass

from nnxfit._base import checks, cluster
from nnxfit._loop.actions import Action, Stage
from nnxfit._loop.period import Period, as_period
from nnxfit._loop.run import Run

Save = Callable[[str, int], None]  # (kind, how many of that kind to keep)

RESUME_PERIOD = Period(seconds=30)
RESUME_POINTS_KEPT = 2  # the older one is for when the newer turns out damaged
_MAX_SHARE_OF_TIME = 0.04


@dataclass(frozen=True, kw_only=True)
class Checkpoint:
    """Saves the whole state every period. These checkpoints outlive the run, and a run can resume from them.

    Args:
        every: a `Period`, or a number of epochs.
        keep: how many of the latest stay on disk.
    """

    every: Period | int
    keep: int = 1

    def __post_init__(self) -> None:
        as_period("every", self.every)
        object.__setattr__(self, "keep", checks.whole("keep", self.keep))


class SavePeriodically(Action):
    stage = Stage.SAVE
    key = "checkpoint"

    def __init__(self, settings: Checkpoint, save: Save) -> None:
        self.every, self._keep, self._save = as_period("every", settings.every), settings.keep, save

    def commit(self, run: Run) -> None:
        self._save("step", self._keep)


class SaveResumePoints(Action):
    """Skips a turn where saving would otherwise take more than its share of the run."""

    stage = Stage.SAVE
    key = "resume points"

    def __init__(self, save: Save, clock: Callable[[], float] = time.monotonic) -> None:
        self.every, self._save, self._clock = RESUME_PERIOD, save, clock
        self._not_before = -float("inf")

    def commit(self, run: Run) -> None:
        start = self._clock()
        if run.status == "running" and cluster.on_leader(lambda: start >= self._not_before):
            self._save("resume", RESUME_POINTS_KEPT)
            self._not_before = start + (self._clock() - start) / _MAX_SHARE_OF_TIME
