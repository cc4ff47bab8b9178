"""Stopping when a metric no longer improves."""

import math
from dataclasses import dataclass
from typing import Literal

from nnxfit._base.period import Period, Progress, as_period, reached
from nnxfit._run.actions import Action, Stage
from nnxfit._run.criterion import Criterion, check_settings
from nnxfit._run.run import Run
from nnxfit._run.state import Boundary
from nnxfit._types import Json


@dataclass(frozen=True, kw_only=True)
class EarlyStop:
    """Stops the run when a metric has not improved for `patience`. It checks each time the metric is measured.

    Attributes:
        patience: a `Period`, or a number of epochs.
        metric: a metric's name, as for `Best`. None means the metric that picks the best model.
        mode: "min" or "max". None takes it from `Best` or from the name.
        min_delta: a change counts as an improvement only if it is larger than this.

    >>> from nnxfit import EarlyStop, fit
    >>> model, data = nnx.Linear(2, 2, rngs=nnx.Rngs(0)), (np.eye(2), np.arange(2))
    >>> run = fit(model, data, data, optax.sgd(0.0), callbacks=[EarlyStop(patience=2)], progress=False)
    >>> run.status, run.best.epoch, run.epoch
    ('stopped', 1, 3)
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

    def __init__(self, settings: EarlyStop, criterion: Criterion, run: Run, key: str, saved: Json) -> None:
        self.key, self._criterion, self._run = key, criterion, run
        self._patience, self._min_delta = as_period("patience", settings.patience), settings.min_delta
        saved = saved or (-math.inf, (), 0)
        self._merit, self._improved_at, self._batches_then = float(saved[0]), Progress(*saved[1]), int(saved[2])

    def act(self, at: Boundary) -> None:
        if (value := self._criterion.read(at.row)) is None:
            return
        if (merit := self._criterion.merit(value)) > self._merit + self._min_delta:
            self._merit, self._improved_at, self._batches_then = merit, at.done, at.batches
            return
        # Patience in epochs counts from the step of the last improvement, not from the start of that epoch.
        done = at.done._replace(epochs=at.done.epochs - (at.batches < self._batches_then))
        if reached(self._patience, done, since=self._improved_at):
            self._run.stop()

    def state(self) -> Json:
        return [self._merit, self._improved_at, self._batches_then]
