"""Stopping when a metric no longer improves."""

import math
from dataclasses import dataclass
from typing import Any, Literal

from nnxfit._callbacks.criterion import Criterion, check_settings
from nnxfit._loop.actions import Action, Stage
from nnxfit._loop.period import Period, Progress, as_period, reached
from nnxfit._loop.run import Run


@dataclass(frozen=True, kw_only=True)
class EarlyStop:
    """Stops the run at the first measurement that comes `patience` or more after the last improvement.

    Args:
        patience: a `Period`, or a number of epochs.
        metric: a metric's name, as for `Best`. None means the one that picks the best model.
        mode: "min" or "max". None takes it from `Best` or from the name.
        min_delta: an improvement must be larger than this.
    """

    patience: Period | int
    metric: str | None = None
    mode: Literal["min", "max"] | None = None
    min_delta: float = 0.0

    def __post_init__(self) -> None:
        as_period("patience", self.patience)
        check_settings(self.metric, self.mode)
        if not self.min_delta >= 0:
            raise ValueError(f"min_delta must be 0 or more, in either mode, got {self.min_delta}.")


class StopEarly(Action):
    stage = Stage.EARLY_STOP
    key = "early stop"

    def __init__(self, settings: EarlyStop, criterion: Criterion) -> None:
        if not criterion.has_metric:
            raise ValueError("EarlyStop has nothing to watch. Pass test_ds, or name a metric such as 'train/loss'.")
        self.criterion, self._min_delta = criterion, settings.min_delta
        self._patience = as_period("patience", settings.patience)
        self._merit, self._improved_at, self._batches_then = -math.inf, Progress(), 0

    def act(self, run: Run) -> None:
        if (value := self.criterion.read(run._row or {})) is None:
            return
        if (merit := self.criterion.merit(value)) > self._merit + self._min_delta:
            self._merit, self._improved_at = merit, run._done
            self._batches_then = run._batches
            return
        # An epoch since an improvement is over when the run is as far into the next.
        done = run._done._replace(epochs=run._done.epochs - (run._batches < self._batches_then))
        if reached(self._patience, done, since=self._improved_at):
            run.stop()

    def state(self) -> Any:
        return [self._merit, self._improved_at, self._batches_then]

    def restore(self, state: Any) -> None:
        self._merit, self._improved_at, self._batches_then = state[0], Progress(*state[1]), state[2]
