"""The training loop."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

import jax
import numpy as np

from nnxfit._base import cluster
from nnxfit._base.period import Period, Progress, crossed, fraction_done, reached, steps_to_next
from nnxfit._base.stopwatch import Stopwatch
from nnxfit._engine.accumulator import Totals, fetch
from nnxfit._engine.engine import Engine
from nnxfit._engine.observer import Work
from nnxfit._engine.program import StepRange
from nnxfit._report.loggers import Loggers, Status
from nnxfit._run.actions import Action, Stage
from nnxfit._run.checkpointer import Checkpointer, Diverged, Snapshot
from nnxfit._run.divergence import explain
from nnxfit._run.feed import Feed
from nnxfit._run.resume_point import PendingActions, ResumePoint
from nnxfit._run.signals import Interrupted, Signals
from nnxfit._run.state import ENDED, Boundary, MetricNames, RunState
from nnxfit._run.timer import Timer
from nnxfit.data._fields import BatchSpec

_SECONDS_BETWEEN_REPORTS = 0.2
_ACTIVITIES = {Stage.EVALUATE: "scoring", Stage.CALLBACK: "callbacks", Stage.EARLY_STOP: "other", Stage.RANK: "saving"}


class Loop:
    """Starts steps until something is due, waits for the device, does what is due, and goes on.

    Args:
        rows_every: the history gets a row this often, and at the end of each epoch.
        pending: the step whose actions a resumed run must first do again.
        while_waiting: host work to do once, when the device is first busy.
    """

    def __init__(
        self, run: RunState, engine: Engine, feed: Feed, *, actions: Sequence[Action], checkpointer: Checkpointer,
        loggers: Loggers, signals: Signals, watch: Stopwatch, until: Period, rows_every: Period,
        pending: PendingActions | None, while_waiting: Callable[[], None], names: MetricNames,
    ) -> None:  # fmt: skip
        self._run, self._engine, self._feed, self._actions = run, engine, feed, actions
        self._checkpointer, self._loggers, self._signals, self._watch = checkpointer, loggers, signals, watch
        self._until, self._rows_every, self._pending = until, rows_every, pending
        self._periods = [until, rows_every, *checkpointer.periods, *(each.every for each in actions if each.every)]
        self._while_waiting: Callable[[], None] | None = while_waiting
        self._names, self._watching = names, [each for each in actions if each.sees_step]
        self._before_actions: Snapshot | None = None  # what a resume point holds if an action fails
        self._reported: tuple[float, Totals | None] = (0.0, None)

    def run(self) -> None:
        """Trains to the end. On every way out, the run is saved if it can be, and the user's objects are up to date."""
        run, had_ended = self._run, self._run.status != "running"
        run.wait_for_best = self._checkpointer.store.flush
        try:
            with self._signals:
                try:
                    self._loggers.send(start=(self._status(),))
                    self._train()
                except BaseException as error:
                    self._abort(error)
                else:
                    with self._watch("saving"):
                        self._checkpointer.finish(run, None if had_ended else self._snapshot)
        finally:
            run.wait_for_best = run.boundary = self._before_actions = None
            if self._engine.state.is_intact():
                self._engine.state.hand_over()
            resumable = run.status in ("interrupted", "failed") and self._checkpointer.store.has_resume_point()
            self._loggers.send_alone(finish=(replace(self._status(), resumable=resumable),))

    def _train(self) -> None:
        run, timer = self._run, Timer(self._signals, self._run.done.steps, self._run.done.seconds)
        if self._pending or (run.status == "running" and reached(self._until, run.done)):
            self._act(self._pending or self._wait(run.done))

        timer.read(run.done.steps)
        while run.status == "running":
            if timer.signalled:
                raise Interrupted
            before = run.done
            self._start_steps()
            with self._watch("stepping"):
                finished_call = self._engine.keep_pace()
                timer.read(run.done.steps)
            run.done = run.done._replace(seconds=timer.seconds)
            self._refuse_failure()

            if run.done.epochs > before.epochs or any(crossed(each, before, run.done) for each in self._periods):
                self._act(self._wait(before))
            elif finished_call:
                work, self._while_waiting = self._while_waiting, None
                if work is not None:
                    work()
                self._report_recent(*finished_call)

    def _start_steps(self) -> None:
        """Starts one call to the device. It runs until the block ends or something is due."""
        run, feed, done = self._run, self._feed, self._run.done
        count, size, work = 0, 0, None
        with self._watch("stepping"):
            if block := feed.current():
                size = block.spec.size
                count = int(min(block.count - feed.slot, *(steps_to_next(each, done, size) for each in self._periods)))
                self._engine.get_ready(block.spec)
                after = self._after(count, size, feed.ends_epoch(count))
                watching = [each for each in self._watching if each.every and crossed(each.every, done, after)]
                if watching and count > 1:
                    count, watching = count - 1, []
                work = self._work(block.spec, count)
                for action in watching:
                    jax.block_until_ready(self._engine.state.arrays)  # so that this wait counts as stepping
                    with self._watch("callbacks"):
                        action.before_step(work)
            with self._signals.uninterruptible():
                if work:
                    run.epoch = feed.cursor.epoch
                    self._engine.train(work, feed.cursor, done.samples)
                run.done = self._after(count, size, feed.consume(count))

    def _after(self, count: int, size: int, ends_epoch: bool) -> Progress:
        done = self._run.done
        return Progress(done.steps + count, done.epochs + ends_epoch, done.samples + count * size, done.seconds)

    def _work(self, spec: BatchSpec, count: int) -> Work:
        feed, steps = self._feed, self._run.done.steps + np.arange(count)
        progress, slots = self._fraction(np.arange(count), spec.size), len(feed.arrays[0])
        clocks = StepRange.of(slots, feed.slot, feed.cursor.epoch, self._engine.seed, steps, steps, progress)
        return Work(spec, feed.arrays, clocks)

    def _wait(self, before: Progress) -> PendingActions:
        """Waits for the device, and reads the training metrics since the last row that had them."""
        totals, accumulator = self._totals(), self._engine.runner.accumulator
        return PendingActions(before, accumulator.read(totals) if totals and accumulator else {})

    def _act(self, step: PendingActions) -> None:
        """Does what is due at this step. If any action fails, none of them counts."""
        run, done = self._run, self._run.done
        self._pending = step
        self._before_actions = self._snapshot()
        at = run.boundary = Boundary(step.before, done, run.epoch, self._feed.cursor.batches, run.metrics, self._names)
        at.is_last = reached(self._until, done)
        due = [action for action in self._actions if action.is_due(at)]
        train = {f"train/{name}": value for name, value in step.train.items()}
        run.metrics.update(train)

        ends_period = done.epochs > at.before.epochs or crossed(self._rows_every, at.before, done)
        has_row = at.is_last or ends_period or any(action.stage == Stage.EVALUATE for action in due)
        at.record("train", train if has_row else {})
        self._perform(Stage.EVALUATE, self._actions if at.is_last else due, at)
        self._perform(Stage.CALLBACK, due, at)
        self._perform(Stage.EARLY_STOP, due, at)
        requests = cluster.gather(run.stop_requested)
        stops = not at.is_last and any(requests)
        if stops:  # this step is then scored and saved as any last step is
            at.is_last = has_row = True
            at.record("train", train)
            self._perform(Stage.EVALUATE, [action for action in self._actions if action not in due], at)
        self._perform(Stage.RANK, due, at)

        ending = "pruned" if "pruned" in requests else "stopped" if stops else "finished"
        run.status = ending if at.is_last else "running"
        run.boundary = self._pending = self._before_actions = None
        if has_row:
            self._engine.reset_totals()
            self._reported = (self._reported[0], None)
        with self._watch("saving"):
            assert at.ranking is not None
            run.best, at.ranking = self._checkpointer.keep_best(at.ranking), None
        self._log(at)
        with self._watch("saving"):
            self._checkpointer.save_if_due(at, self._snapshot)

    def _perform(self, stage: Stage, actions: Sequence[Action], at: Boundary) -> None:
        for action in actions:
            if action.stage == stage:
                with self._watch(_ACTIVITIES[stage]):
                    cluster.together(partial(action.act, at))

    def _log(self, at: Boundary) -> None:
        history, row = self._run.history, {"step": at.done.steps, "epoch": at.epoch, **at.row}
        if at.row:
            history.append(history.pop() | row if history and history[-1]["step"] == row["step"] else row)
        whole = (dict(row), at.media) if at.row or at.media else None
        self._loggers.send(update=(self._status(),), log=(dict(row),) if at.row else None, log_step=whole)

    def _report_recent(self, step: int, totals: Totals) -> None:
        """Looks at a call that has already finished, so the device is not held up."""
        accumulator, seconds = self._engine.runner.accumulator, self._run.done.seconds
        if accumulator and seconds - self._reported[0] >= _SECONDS_BETWEEN_REPORTS:
            totals, earlier = fetch(totals), self._reported[1]
            self._reported = (seconds, totals)
            self._loggers.send(update=(self._status(),), log_recent=(step, accumulator.read_recent(totals, earlier)))

    def _abort(self, error: BaseException) -> None:
        """Saves a run that was cut short, and raises the error again unless a signal caused it."""
        run, signalled, diverged = self._run, isinstance(error, Interrupted), isinstance(error, Diverged)
        interrupted = signalled or isinstance(error, KeyboardInterrupt)
        run.status = "diverged" if diverged else "interrupted" if interrupted else "failed"
        # A second Ctrl-C can land between a step and the start of its actions, which a resume would then skip.
        at_a_safe_place = isinstance(error, Interrupted | Exception) or self._before_actions is not None
        all_stop = signalled or cluster.all_know_of(error)
        if not (intact := self._engine.state.is_intact()):
            error.add_note(
                "The step failed on the device while it was overwriting the model's arrays, so they are lost. Load a "
                "checkpoint, make the same call with resume=True, or build the model again."
            )
        saves = at_a_safe_place and all_stop and intact and not diverged and run.done.steps > 0
        try:
            with self._watch("saving"):
                self._checkpointer.abort(run, self._snapshot if saves else None)
        except Exception as failure:
            if signalled:
                raise
            error.add_note(f"The run could not be saved after this: {failure}")
        finally:
            if signalled:
                cluster.gather(None)  # no process leaves, and so takes the job down, before the point is on disk
        if diverged and self._checkpointer.store.has_resume_point():
            error.add_note("The checkpoints from before it are kept, and resume=True goes on from the last of them.")
        if not signalled:
            raise error

    def _snapshot(self) -> Snapshot:
        if self._before_actions:
            return self._before_actions
        run, engine = self._run, self._engine
        point = ResumePoint(
            run.done, run.epoch, run.status if run.status in ENDED else None, repr(self._until),
            self._feed.cursor, engine.runner.looped, {each.key: each.state() for each in self._actions if each.key},
            self._pending, engine.totals if self._pending else self._totals(), run.history,
        )  # fmt: skip
        return Snapshot(point, engine.state.graph, list(engine.state.arrays))

    def _totals(self) -> Totals | None:
        with self._watch("stepping"):
            totals = self._engine.wait()
        self._refuse_failure()
        return totals

    def _refuse_failure(self) -> None:
        """If a step was not finite, the run ends at that step, although later ones have been started."""
        if failure := self._engine.failure:
            run, step, epoch = self._run, failure.work.steps.first_step + 1, failure.cursor.epoch
            run.status, run.epoch = "diverged", epoch
            run.done = Progress(step, epoch - 1, failure.samples, run.done.seconds)
            raise explain(failure, self._engine, self._feed.source)

    def _fraction(self, ahead: np.ndarray | int = 0, batch_size: int = 0) -> np.ndarray:
        feed = self._feed
        return fraction_done(self._until, self._run.done, feed.cursor.batches, feed.source.steps, ahead, batch_size)

    def _status(self) -> Status:
        run = self._run
        run.timing = self._watch.read()
        return Status(run.status, run.done, run.epoch, float(self._fraction()), run.best, run.timing)
