"""The training loop."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from flax import nnx

from nnxfit._base import cluster
from nnxfit._base.graph import Arrays, Graph, name_of
from nnxfit._base.stopwatch import Stopwatch
from nnxfit._engine.engine import Engine
from nnxfit._engine.ledger import Totals, fetch
from nnxfit._loop.actions import Action, Reporter, Stage
from nnxfit._loop.feed import Feed
from nnxfit._loop.period import Period, Progress, crossed, parts, reached, steps_to_next
from nnxfit._loop.pulse import Pulse
from nnxfit._loop.run import Run
from nnxfit._loop.signals import Interrupted, Signals
from nnxfit.data._source import Cursor

_SECONDS_BETWEEN_GLANCES = 0.2


class Boundary(NamedTuple):
    """A step at which the host has waited for the device, because something is due."""

    before: Progress  # as it was before the last call
    train: dict[str, Any]  # the training metrics since the last row that had them


class Snapshot(NamedTuple):
    """All that a resume point holds. The arrays are valid until the next step."""

    graph: Graph
    state: Arrays
    totals: Totals | None
    host: dict[str, Any]


class Loop:
    def __init__(
        self, run: Run, engine: Engine, feed: Feed, watch: Stopwatch, until: Period, rows_every: Period
    ) -> None:
        self.run, self.engine, self.feed, self.until = run, engine, feed, until
        self.actions: list[Action] = []
        self.reporters: list[Reporter] = []
        self.signals = Signals()
        self.once_under_way: Callable[[], None] | None = None  # host work to do while the device is busy
        self._watch, self._rows_every = watch, rows_every
        self._unfinished: Boundary | None = None
        self._fallback: Snapshot | None = None
        self._glanced_at = 0.0
        self._glanced: Totals | None = None

    def train(self) -> None:
        """Runs to the end, or raises. Either way, `snapshot` then gives a point to resume from."""
        run = self.run
        self._tell(lambda reporter: reporter.start(run))
        pulse = Pulse(self.signals, run._done.seconds)
        periods = [self.until, self._rows_every, *(action.every for action in self.actions if action.every)]
        if self._unfinished or (run.status == "running" and reached(self.until, run._done)):
            self._act(self._unfinished or self._wait(run._done))

        while run.status == "running":
            before = run._done
            self._start_steps(periods)
            with self._watch("stepping"):
                finished_call = self.engine.keep_pace()
                pulse.take(run.step)
            run._done = run._done._replace(seconds=pulse.seconds)

            if run._done.epochs > before.epochs or any(crossed(p, before, run._done) for p in periods):
                self._act(self._wait(before))
            elif finished_call:
                if work := self.once_under_way:
                    self.once_under_way = None
                    work()
                self._glance(*finished_call)
            if pulse.signalled and run.status == "running":
                raise Interrupted

    def _start_steps(self, periods: list[Period]) -> None:
        """Starts one call, which ends where the block does or where something is next due."""
        run, feed, done = self.run, self.feed, self.run._done
        count = size = 0
        if block := feed.current():
            size = block.spec.size
            count = int(min(block.count - feed.slot, *(steps_to_next(p, done, size) for p in periods)))
            run.epoch = feed.cursor.epoch
            with self._watch("stepping"):
                progress = self.progress(np.arange(count), size)
                self.engine.train(block.spec, feed.arrays, feed.slot, done.steps, run.epoch, progress)
        ends_epoch = feed.consume(count)
        run._done = Progress(done.steps + count, done.epochs + ends_epoch, done.samples + count * size, done.seconds)

    def _wait(self, before: Progress) -> Boundary:
        totals, ledger = self._settle(), self.engine.runner.ledger
        return Boundary(before, ledger.read(totals) if totals and ledger else {})

    def _act(self, boundary: Boundary) -> None:
        """Does what is due at this step. If any of it fails, none of it counts."""
        run, before, done = self.run, boundary.before, self.run._done
        self._unfinished = boundary
        self._fallback = self.snapshot()
        run._row, run._images, run._lend, run._batches = {}, {}, self.engine.lend, self.feed.cursor.batches
        run.metrics.update({f"train/{name}": value for name, value in boundary.train.items()})
        due = [action for action in self.actions if action.is_due(before, done)]
        last = reached(self.until, done)

        measured = last or done.epochs > before.epochs or crossed(self._rows_every, before, done)
        measured |= any(action.stage == Stage.EVALUATE for action in due)
        if measured:
            self._measure(boundary, self.actions if last else due)
        self._perform(due, Stage.CALLBACK)
        self._perform(due, Stage.EARLY_STOP)
        if last:
            run.status = "finished"
        elif any(cluster.gather(run._stopping)):
            run.status, measured = "stopped", True
            self._measure(boundary, [action for action in self.actions if action not in due])
        self._perform(due, Stage.SAVE)

        row, run._row = {"step": done.steps, "epoch": run.epoch, **run._row}, None
        self._unfinished = self._fallback = run._lend = None
        if measured:
            self.engine.totals = self._glanced = None
        self._report(row)
        with self._watch("saving"):
            for action in due:
                cluster.together(partial(action.commit, run))

    def _measure(self, boundary: Boundary, actions: list[Action]) -> None:
        self.run._record("train", boundary.train)
        self._perform(actions, Stage.EVALUATE)

    def _perform(self, actions: list[Action], stage: Stage) -> None:
        for action in actions:
            if action.stage == stage:
                with self._watch(_ACTIVITIES[stage]):
                    cluster.together(partial(action.act, self.run))
                    self.engine.take_up()

    def _report(self, row: dict[str, Any]) -> None:
        run, has_values = self.run, len(row) > 2
        if has_values:
            # A run that resumes with no steps left to do may come back to its last row.
            again = run.history and run.history[-1]["step"] == row["step"]
            run.history.append(run.history.pop() | row if again else row)
        # All processes take part, even where a callback has logged on one of them alone.
        self._tell(lambda reporter: reporter.row(run, row, run._images) if has_values or run._images else None)

    def _glance(self, step: int, totals: Totals) -> None:
        """Looks at a call that has already finished, so the device is not held up."""
        ledger, seconds = self.engine.runner.ledger, self.run._done.seconds
        if ledger and seconds - self._glanced_at >= _SECONDS_BETWEEN_GLANCES:
            totals = self._finite(fetch(totals))
            recent = ledger.read_recent(totals, self._glanced)
            self._glanced, self._glanced_at = totals, seconds
            self._tell(lambda reporter: reporter.progress(self.run, step, recent))

    def _tell(self, message: Callable[[Reporter], None]) -> None:
        def tell() -> None:
            for reporter in self.reporters:
                message(reporter)

        self.run.timing = self._watch.read()
        cluster.together(tell)

    def _settle(self) -> Totals | None:
        with self._watch("stepping"):
            totals = self.engine.settle()
        return totals and self._finite(totals)

    def _finite(self, totals: Totals) -> Totals:
        if totals.failed_at:
            self._diverge(f"The loss became NaN or infinite at step {totals.failed_at}.")
        return totals

    def refuse_nan(self, graph: Graph, host_arrays: Arrays) -> None:
        """Keeps out of every checkpoint the weights that the last update, or an unreported loss, has ruined."""
        for i in graph.select(nnx.Param):
            if np.isnan(host_arrays[i]).any():
                self._diverge(f"A parameter ({name_of(graph.paths[i])}) holds NaN after step {self.run.step}.")

    def _diverge(self, how: str) -> None:
        self.run.status = "diverged"
        raise FloatingPointError(
            f"{how} Checkpoints from before it are kept. Lower the learning rate, clip gradients "
            "(optax.clip_by_global_norm), or look for NaN in the data."
        )

    @property
    def is_between_steps(self) -> bool:
        return self._fallback is not None

    @property
    def first_unreported_step(self) -> int:
        return self.run.step + (self.run.step > 0 and not self._unfinished)

    def progress(self, ahead: Any = 0, batch_size: int = 0) -> np.ndarray:
        """The part of the run that is done, after `ahead` more steps."""
        done, (unit, amount) = self.run._done, parts(self.until)
        if unit == "epochs":
            batches = self.feed.cursor.batches
            # A stream that has no length is taken to be as long as its earlier epochs.
            length = self.feed.source.steps or (done.epochs and (done.steps - batches) / done.epochs) or np.inf
            return np.minimum((done.epochs + np.minimum((batches + ahead) / length, 1)) / amount, 1)
        per_step = {"steps": 1, "samples": batch_size, "seconds": 0}[unit]
        return np.minimum((getattr(done, unit) + ahead * per_step) / amount, 1)

    def snapshot(self) -> Snapshot:
        if self._fallback:
            return self._fallback
        run, unfinished = self.run, self._unfinished
        host = {
            "done": run._done._asdict(),
            "epoch": run.epoch,
            "ended": run.status if run.status in ("finished", "stopped") else None,
            "until": repr(self.until),
            "cursor": self.feed.cursor,
            "looped": self.engine.runner.looped,
            "actions": {action.key: action.state() for action in self.actions},
            "unfinished": unfinished
            and [unfinished.before, {k: np.asarray(v).tolist() for k, v in unfinished.train.items()}],
        }
        totals = self.engine.totals if unfinished else self._settle()
        return Snapshot(self.engine.graph, self.engine.state, totals, host)

    def restore(self, host: dict[str, Any]) -> None:
        run = self.run
        run._done, run.epoch = Progress(**host["done"]), host["epoch"]
        self.feed.cursor = Cursor(*host["cursor"])
        self.engine.runner.looped = host["looped"]
        for action in self.actions:
            if host["actions"].get(action.key) is not None:
                action.restore(host["actions"][action.key])
        if host["unfinished"]:
            before, train = host["unfinished"]
            self._unfinished = Boundary(Progress(*before), train)
        if is_over(host["ended"], host["until"], run._done, self.until):
            run.status = host["ended"]


def is_over(status: str | None, earlier_until: str, done: Progress, until: Period) -> bool:
    """Whether a run that ended has nothing left to do. A larger budget reopens one that stopped early too."""
    return status in ("finished", "stopped") and (reached(until, done) or earlier_until == repr(until))


_ACTIVITIES = {Stage.EVALUATE: "scoring", Stage.CALLBACK: "callbacks", Stage.EARLY_STOP: "other", Stage.SAVE: "saving"}
