"""The training loop."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace

import jax
import numpy as np

from nnxfit._base import cluster
from nnxfit._base.period import Progress, crossed, fraction_done, reached, steps_to_next, stored_name
from nnxfit._engine import memory
from nnxfit._engine.accumulator import Totals, fetch
from nnxfit._engine.engine import Engine
from nnxfit._engine.program import StepRange, Work
from nnxfit._report.loggers import Reporters, Status
from nnxfit._run.actions import Actions, Boundary
from nnxfit._run.checkpointer import Checkpointer, Snapshot
from nnxfit._run.divergence import Diverged, explain
from nnxfit._run.feed import Feed
from nnxfit._run.resume_point import PendingActions, ResumePoint
from nnxfit._run.run import RunState
from nnxfit._run.settings import Settings
from nnxfit._run.signals import Interrupted, Signals, Timer
from nnxfit._store.runs import ENDED
from nnxfit.data._fields import BatchSpec

_SECONDS_BETWEEN_REPORTS = 0.2
_SECONDS_TO_SAVE_AFTER_A_SECOND_CTRL_C = 2.0


@dataclass(kw_only=True)
class Loop:
    """Starts steps until something is due, waits for the device, does what is due, and goes on."""

    run: RunState
    settings: Settings
    engine: Engine
    feed: Feed
    actions: Actions
    checkpointer: Checkpointer
    reporters: Reporters
    signals: Signals
    memory_savers: Callable[[], Iterator[str]]

    def __post_init__(self) -> None:
        self._stopwatch = self.actions.stopwatch
        self._until = self.settings.until
        self._periods = [self._until, self.settings.eval_freq, *self.checkpointer.periods(), *self.actions.periods()]
        self._pending: PendingActions | None = None  # set until all the actions of a step have succeeded
        self._before_actions: Snapshot | None = None  # what a resume point holds if an action fails
        self._has_prepared_short_batch = False
        self._reported_at = 0.0
        self._reported_totals: Totals | None = None

    def train(self, start: ResumePoint) -> None:
        """Trains to the end. On every way out, the run is saved if it can be, and the user's objects are up to date."""
        run, self._pending = self.run, start.pending
        try:
            with self.signals:
                try:
                    self.reporters.start(self._status())
                    self._step_until_the_end()
                except BaseException as error:
                    self._abort(error, start)
                else:
                    with self._stopwatch("saving"):
                        self.checkpointer.finish(run, None if start.ended else self._snapshot)
        finally:
            run.best, run.timing = run.best_so_far(), self._stopwatch.read()
            run.boundary = self._before_actions = None
            if self.engine.state.is_intact():
                self.engine.state.hand_over()
            resumable = run.status in ("interrupted", "failed") and self._has_resume_point(start)
            self.reporters.finish(replace(self._status(), resumable=resumable, at_once=self.signals.at_once))

    def _step_until_the_end(self) -> None:
        run = self.run
        timer = Timer(self.signals, run.done.steps, run.done.seconds)
        if self._pending:
            self._act(self._pending)
        elif run.status == "running" and reached(self._until, run.done):
            self._act(self._wait_for_metrics(run.done))

        timer.update(run.done.steps)
        while run.status == "running":
            if timer.signalled:
                raise Interrupted
            before = run.done
            self._start_steps()
            with self._stepping():
                finished_call = self.engine.keep_pace()
                timer.update(run.done.steps)
            run.done = run.done._replace(seconds=timer.seconds)
            self._raise_if_diverged()

            if run.done.epochs > before.epochs or any(crossed(each, before, run.done) for each in self._periods):
                self._act(self._wait_for_metrics(before))
            elif finished_call:
                self._prepare_short_batch()
                self._report_recent(*finished_call)

    @contextmanager
    def _stepping(self) -> Iterator[None]:
        """For starting steps and waiting for them. A step's error may come at either."""
        with self._stopwatch("stepping"), memory.explaining("training", self.engine.runner.demand, self.memory_savers):
            yield

    def _start_steps(self) -> None:
        """Starts one call to the device. It runs until the block ends or something is due."""
        run, feed, done = self.run, self.feed, self.run.done
        with self._stepping():
            if (block := feed.next_block()) is None:
                with self.signals.uninterruptible():
                    run.done = done._replace(epochs=done.epochs + feed.consume(0))
                return
            size = block.spec.size
            count = int(min(block.count - feed.slot, *(steps_to_next(each, done, size) for each in self._periods)))
            self.engine.get_ready(block.spec)
            after = self._after(count, size, feed.ends_epoch(count))
            watching = [each for each in self.actions.callbacks if each.sees_step and each.is_due(done, after)]
            if watching and count > 1:
                count, watching = count - 1, []
            work = self._work(block.spec, count)
            for action in watching:
                jax.block_until_ready(self.engine.state.arrays)  # so that this wait counts as stepping
                with self._stopwatch("callbacks"):
                    action.before_step(work)
            with self.signals.uninterruptible():
                run.epoch = feed.cursor.epoch
                self.engine.train(work, feed.cursor, done.samples)
                run.done = self._after(count, size, feed.consume(count))

    def _after(self, count: int, size: int, ends_epoch: bool) -> Progress:
        done = self.run.done
        return done._replace(
            steps=done.steps + count, epochs=done.epochs + ends_epoch, samples=done.samples + count * size
        )

    def _work(self, spec: BatchSpec, count: int) -> Work:
        feed, steps = self.feed, self.run.done.steps + np.arange(count)
        clocks = StepRange.of(
            capacity=len(feed.arrays[0]),
            start=feed.slot,
            epoch=feed.cursor.epoch,
            seed=self.engine.seed,
            steps=steps,
            draws=steps,
            progress=self._fraction(np.arange(count), spec.size),
        )
        return Work(spec, feed.arrays, clocks)

    def _wait_for_metrics(self, before: Progress) -> PendingActions:
        """Waits for the device, and reads the training metrics since the last row that had them."""
        totals, accumulator = self._wait_for_totals(), self.engine.runner.accumulator
        return PendingActions(before=before, train=accumulator.read(totals) if totals and accumulator else {})

    def _act(self, step: PendingActions) -> None:
        """Does what is due at this step. If any action fails, none of them counts."""
        run, before, done = self.run, step.before, self.run.done
        self._pending = step
        for action in self.actions.callbacks:
            if action.sees_step:
                with self._stopwatch("callbacks"):
                    action.after_step()
        self._before_actions = self._snapshot()
        at = run.boundary = Boundary(
            before=before,
            done=done,
            epoch=run.epoch,
            batches=self.feed.cursor.batches,
            fraction=float(self._fraction()),
            is_last=reached(self._until, done),
            has_row=done.epochs > before.epochs or crossed(self.settings.eval_freq, before, done),
            latest=run.metrics,
            names=self.actions.names,
        )
        run.status = self.actions.perform(at, step.train, run)
        run.boundary = self._pending = self._before_actions = None

        if at.has_row:
            self.engine.reset_totals()
            self._reported_totals = None
        if at.row:  # a resume with no steps left adds to the last row
            earlier = run.history.pop() if run.history and run.history[-1]["step"] == done.steps else {}
            run.history.append(earlier | {"step": done.steps, "epoch": at.epoch, **at.row})
        run.timing = self._stopwatch.read()
        with self._stopwatch("saving"):
            self.actions.best.write_if_due()
        self.reporters.log(self._status(), at.row, at.media)
        with self._stopwatch("saving"):
            self.checkpointer.save_if_due(before, done, self._snapshot, is_last=at.is_last)

    def _prepare_short_batch(self) -> None:
        """Traces and compiles for the last batch, once, when the device is first busy."""
        if not self._has_prepared_short_batch:
            self._has_prepared_short_batch = True
            self.engine.runner.prepare_short_batch(self.feed.source)

    def _report_recent(self, step: int, totals: Totals) -> None:
        """Looks at a call that has already finished, so the device is not held up."""
        accumulator, seconds = self.engine.runner.accumulator, self.run.done.seconds
        if accumulator and seconds - self._reported_at >= _SECONDS_BETWEEN_REPORTS:
            totals = fetch(totals)
            means = accumulator.read_recent(totals, self._reported_totals)
            self._reported_at, self._reported_totals = seconds, totals
            self.run.timing = self._stopwatch.read()
            self.reporters.log_recent(self._status(), step, means)

    def _abort(self, error: BaseException, start: ResumePoint) -> None:
        """Saves a run that was cut short, and raises the error again unless a signal caused it."""
        run, signalled, diverged = self.run, isinstance(error, Interrupted), isinstance(error, Diverged)
        interrupted = signalled or isinstance(error, KeyboardInterrupt)
        run.status = "diverged" if diverged else "interrupted" if interrupted else "failed"
        if self.signals.at_once:
            self.checkpointer.store.hurry(_SECONDS_TO_SAVE_AFTER_A_SECOND_CTRL_C)
        # A second Ctrl-C can land between a step and the start of its actions, which a resume would then skip.
        at_a_safe_place = isinstance(error, Interrupted | Exception) or self._before_actions is not None
        all_stop = signalled or cluster.all_know_of(error)
        if not (intact := self.engine.state.is_intact()):
            error.add_note(
                "The step failed on the device while it was overwriting the model's arrays, so they are lost. Load a "
                "checkpoint, make the same call with resume=True, or build the model again."
            )
        saves = at_a_safe_place and all_stop and intact and not diverged and run.done.steps > 0
        try:
            with self._stopwatch("saving"):
                self.checkpointer.abort(run, self._snapshot if saves else None, error)
        except Exception as failure:
            if signalled:
                raise
            error.add_note(f"The run could not be saved after this: {failure}")
        finally:
            if signalled:
                cluster.gather(None)  # no process leaves, and so takes the job down, before the point is on disk
        if diverged and self._has_resume_point(start):
            error.add_note("The checkpoints from before it are kept, and resume=True goes on from the last of them.")
        if not signalled:
            raise error

    def _has_resume_point(self, start: ResumePoint) -> bool:
        return start.done.steps > 0 or self.checkpointer.store.has_new_point

    def _snapshot(self) -> Snapshot:
        """Waits for the device, unless the actions of a step have begun."""
        if self._before_actions:
            return self._before_actions
        run, state = self.run, self.engine.state
        totals = self.engine.totals if self._pending else self._wait_for_totals()
        point = ResumePoint(
            done=run.done,
            epoch=run.epoch,
            ended=run.status if run.status in ENDED else None,
            until=stored_name(self._until),
            cursor=self.feed.cursor,
            looped=self.engine.runner.looped,
            actions={each.key: each.state() for each in self.actions.callbacks},
            pending=self._pending,
            totals=totals,
            history=run.history,
        )
        return Snapshot(point=point, graph=state.graph, arrays=list(state.arrays))

    def _wait_for_totals(self) -> Totals | None:
        with self._stepping():
            totals = self.engine.wait()
        self._raise_if_diverged()
        return totals

    def _raise_if_diverged(self) -> None:
        """If a step was not finite, the run ends at that step, although later ones have been started."""
        if failure := self.engine.failure:
            run, epoch = self.run, failure.cursor.epoch
            run.status, run.epoch = "diverged", epoch
            run.done = run.done._replace(
                steps=failure.work.steps.first_step + 1, epochs=epoch - 1, samples=failure.samples
            )
            raise explain(failure, self.engine, self.feed.source)

    def _fraction(self, ahead: np.ndarray | int = 0, batch_size: int = 0) -> np.ndarray:
        feed = self.feed
        return fraction_done(self._until, self.run.done, feed.cursor.batches, feed.source.steps, ahead, batch_size)

    def _status(self) -> Status:
        run = self.run
        return Status(
            status=run.status,
            done=run.done,
            epoch=run.epoch,
            fraction=float(self._fraction()),
            best=run.best_so_far(),
            timing=run.timing,
        )
