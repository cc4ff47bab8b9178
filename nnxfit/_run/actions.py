"""What the loop does between steps: it scores, calls back, decides whether to stop, and ranks the model."""

import copy
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import KW_ONLY, dataclass, field
from functools import partial

import numpy as np

from nnxfit._base import checks, cluster
from nnxfit._base.files import Row
from nnxfit._base.graph import Arrays, Graph
from nnxfit._base.period import Period, Progress, as_period, crossed, reached
from nnxfit._base.stopwatch import Stopwatch
from nnxfit._base.text import add_uniquely
from nnxfit._engine.engine import Engine
from nnxfit._engine.inference import Moment, Scorer
from nnxfit._engine.program import Work
from nnxfit._report.series import Media
from nnxfit._run.best import BestModels
from nnxfit._run.run import RunState
from nnxfit._run.signals import Signals
from nnxfit._types import Data, Json, Metric, PyTree

# After a signal, an evaluation that needs a loader or takes longer than this is dropped, and done on resuming.
_SECONDS_OF_SCORING_AFTER_A_SIGNAL = 1.0


class MetricNames:
    """Gives each metric a name that is unique in the run. `known` has the names that the steps report, by data set."""

    def __init__(self, known: Mapping[str, list[str] | None]) -> None:
        self._taken: dict[str, None] = {}
        self._names: dict[tuple[str, str], str] = {}
        for source, names in known.items():
            for name in names or ():
                self.of(source, f"{source}/{name}")

    def of(self, source: str, name: str) -> str:
        if (source, name) not in self._names:
            self._names[source, name] = add_uniquely(self._taken, name, None)
        return self._names[source, name]


@dataclass(kw_only=True)
class Boundary:
    """A step at which the host has waited for the device because something is due, and what is measured at it."""

    before: Progress  # as it was before the last call
    done: Progress
    epoch: int
    batches: int  # done in the present epoch
    fraction: float  # of the run
    is_last: bool
    has_row: bool  # whether the training metrics go into the history, and start again
    latest: dict[str, Metric]  # every metric's latest value, which this step's own go into as well
    names: MetricNames
    row: Row = field(default_factory=dict)
    media: dict[str, Media] = field(default_factory=dict)
    callback: str = ""  # the one that is running
    _logged_by: dict[str, str] = field(default_factory=dict)

    def record(self, source: str, values: Mapping[str, Metric]) -> None:
        for given, value in values.items():
            name = self.names.of(source, given)
            self.row[name] = value.tolist() if isinstance(value, np.ndarray) else value
            self.latest[name] = copy.deepcopy(self.row[name])

    def log(self, name: str, value: float) -> None:
        """Records a callback's value. If another callback logged this name at this step, both values are kept."""
        is_first = self._logged_by.setdefault(name, self.callback) == self.callback
        self.record("callbacks" if is_first else self.callback, {name: value})


class Action:
    """A callback at work. Without a period, it runs at each boundary.

    Attributes:
        key: names its state in a resume point.
        sees_step: whether the step at which it is due gets a call of its own, `before_step` and `after_step`.
    """

    key: str
    every: Period | None = None
    after: Period | None = None
    sees_step = False

    def is_due(self, before: Progress, done: Progress) -> bool:
        on_time = self.every is None or crossed(self.every, before, done)
        return on_time and (self.after is None or reached(self.after, done))

    def before_step(self, work: Work) -> None:
        """Called just before the step, with the state that the step will get."""

    def after_step(self) -> None:
        """Called at each boundary, before any action can change the model."""

    def act(self, at: Boundary) -> None:
        """Does the action. If it fails, all actions of this step are done again when the run resumes."""

    def state(self) -> Json:
        """The action's state, for a resume point."""


@dataclass(frozen=True, eq=False)
class Evaluate:
    """Evaluates the model on an extra data set, once every period and at the last step.

    Attributes:
        data: the data set, in any form that `test_ds` may have.
        eval_step: as for `fit`. None computes the same metrics as for `test_ds`.
        every: a `Period`, or a number of epochs.
        name: the metrics are logged as `<name>/<metric>`.
        max_batches: evaluates only this many batches from the start. None means all.

    >>> from nnxfit import Evaluate, fit
    >>> model, data = nnx.Linear(2, 2, rngs=nnx.Rngs(0)), (np.eye(2), np.arange(2))
    >>> run = fit(model, data, num_epochs=3, callbacks=[Evaluate(data, every=2, name="valid")], progress=False)
    >>> [row["epoch"] for row in run.history if "valid/loss" in row]
    [2, 3]
    """

    data: Data
    eval_step: Callable[..., PyTree] | None = None
    _: KW_ONLY
    every: Period | int
    name: str
    max_batches: int | None = None

    def __post_init__(self) -> None:
        as_period("every", self.every)
        if not isinstance(self.name, str) or not self.name or self.name in ("train", "live", "metric"):
            raise ValueError(
                f"name must be a string other than 'train', 'live' and 'metric', got {checks.brief(self.name)}."
            )
        if self.eval_step is not None:
            checks.function("eval_step", self.eval_step, "eval_step(model, batch)")
        if self.max_batches is not None:
            object.__setattr__(self, "max_batches", checks.whole("max_batches", self.max_batches))


class Evaluator:
    """Scores the run's data sets, each by its own scorer."""

    def __init__(self, sets: Sequence[tuple[Evaluate, Scorer]], engine: Engine, signals: Signals) -> None:
        self.periods = {each.name: as_period("every", each.every) for each, _ in sets}
        self._scorers = {each.name: scorer for each, scorer in sets}
        self._engine = engine
        self._signals = signals

    def prepare(self) -> dict[str, list[str] | None]:
        """Traces the steps, and gives the names of each set's metrics where they can be known yet."""
        return {name: scorer.prepare(*self._engine.scored_model()) for name, scorer in self._scorers.items()}

    def score(self, name: str, at: Boundary, scored: dict[str, tuple[Graph, Arrays]]) -> None:
        """Records a set's metrics, and notes in `scored` which model they are of."""
        scorer, started = self._scorers[name], time.monotonic()

        def reading() -> AbstractContextManager[None]:
            brief = scorer.source.in_memory and time.monotonic() - started < _SECONDS_OF_SCORING_AFTER_A_SIGNAL
            return nullcontext() if brief else self._signals.interruptible()

        scored[name] = self._engine.scored_model()
        moment = Moment(step=at.done.steps, epoch=at.epoch, progress=at.fraction, seed=self._engine.seed)
        values = scorer(*scored[name], moment, reading)
        at.record(name, {f"{name}/{metric}": value for metric, value in values.items()})

    def measured(self, scored: Mapping[str, tuple[Graph, Arrays]], metric: str | None) -> tuple[Graph, Arrays]:
        """Exactly the model that this metric was measured on, even if a callback has changed it since."""
        found = (model for name, model in scored.items() if (metric or "").startswith(f"{name}/"))
        return next(found, None) or self._engine.scored_model()


@dataclass(frozen=True, kw_only=True)
class Actions:
    """All that may be due at a step. Logging and saving follow it."""

    evaluator: Evaluator
    callbacks: Sequence[Action]
    best: BestModels
    names: MetricNames
    stopwatch: Stopwatch

    def periods(self) -> list[Period]:
        return [*self.evaluator.periods.values(), *(each.every for each in self.callbacks if each.every)]

    def perform(self, at: Boundary, train: Mapping[str, Metric], run: RunState) -> str:
        """Does what is due, and returns the run's new status. `train` has the training metrics since the last row."""
        train = {f"train/{name}": value for name, value in train.items()}
        at.latest.update(train)
        periods, scored = self.evaluator.periods, dict[str, tuple[Graph, Arrays]]()
        due = [name for name in periods if at.is_last or crossed(periods[name], at.before, at.done)]
        at.has_row = at.has_row or at.is_last or bool(due)
        if at.has_row:
            at.record("train", train)
        for name in due:
            self._do("scoring", partial(self.evaluator.score, name, at, scored))

        for callback in self.callbacks:
            if callback.is_due(at.before, at.done):
                self._do("callbacks" if callback.every else "other", partial(callback.act, at))

        requests = cluster.gather(run.stop_requested)
        stops = not at.is_last and any(requests)
        if stops:  # this step is then scored and saved as any last step is
            at.is_last = at.has_row = True
            at.record("train", train)
            for name in [name for name in periods if name not in due]:
                self._do("scoring", partial(self.evaluator.score, name, at, scored))

        row, measured = {"step": at.done.steps, "epoch": at.epoch, **at.row}, partial(self.evaluator.measured, scored)
        self._do("saving", partial(self.best.rank, row, measured, is_last=at.is_last))
        if not at.is_last:
            return "running"
        return "pruned" if "pruned" in requests else "stopped" if stops else "finished"

    def _do(self, activity: str, work: Callable[[], None]) -> None:
        with self.stopwatch(activity):
            cluster.together(work)
