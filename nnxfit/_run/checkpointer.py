"""When a run's whole state is saved, and how the run is closed."""

import math
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import NamedTuple

from nnxfit._base import checks, cluster
from nnxfit._base.graph import Arrays, Graph
from nnxfit._base.period import Period, Progress, as_period, crossed
from nnxfit._run import resume_point
from nnxfit._run.best import BestModels
from nnxfit._run.divergence import refuse_nan
from nnxfit._run.resume_point import ResumePoint
from nnxfit._run.run import RunState
from nnxfit._store.shards import Copier
from nnxfit._store.store import Keep, RunStore
from nnxfit._types import Json

RESUME_PERIOD = Period(seconds=30)
_RESUME_POINTS_KEPT = 2  # the older one is for when the newer turns out damaged
_MAX_SHARE_OF_TIME = 0.04


@dataclass(frozen=True, kw_only=True)
class Checkpoint:
    """Saves the whole training state once every period.

    These checkpoints stay on disk after the run ends, and a run can resume from them.

    Attributes:
        every: a `Period`, or a number of epochs.
        keep: how many of the latest checkpoints stay on disk.

    >>> from nnxfit import Checkpoint, fit, load_ckpt
    >>> model, data = nnx.Linear(2, 2, rngs=nnx.Rngs(0)), (np.eye(2), np.arange(2))
    >>> run = fit(model, data, num_epochs=3, callbacks=[Checkpoint(every=1, keep=3)], progress=False)
    >>> last_bias = np.array(model.bias)
    >>> np.array_equal(load_ckpt(model, run.ckpt_dir, which=2).bias, last_bias)  # the model after step 2
    False
    """

    every: Period | int
    keep: int = 1

    def __post_init__(self) -> None:
        as_period("every", self.every)
        object.__setattr__(self, "keep", checks.whole("keep", self.keep))


class Snapshot(NamedTuple):
    """A resume point and its arrays, which are valid until the next step."""

    point: ResumePoint
    graph: Graph
    arrays: Arrays


@dataclass(kw_only=True)
class Checkpointer:
    """Hands the user's periodic checkpoints and the automatic resume points to the store.

    Attributes:
        identity: gives what must stay the same over a resume.
        periodic: the user's `Checkpoint`, if there is one.
        keeps_last: whether a run that comes to its end keeps a resume point.
    """

    store: RunStore
    best: BestModels
    copier: Copier
    identity: Callable[[], Json]
    periodic: Checkpoint | None
    keeps_last: bool
    clock: Callable[[], float] = time.monotonic
    _not_before: float = -math.inf

    def periods(self) -> list[Period]:
        periodic = [as_period("every", self.periodic.every)] if self.periodic else []
        return [*periodic, RESUME_PERIOD] if self.store.ckpt_dir else []

    def save_if_due(self, before: Progress, done: Progress, snapshot: Callable[[], Snapshot], *, is_last: bool) -> None:
        if self.periodic and crossed(as_period("every", self.periodic.every), before, done):
            self._save("step", self.periodic.keep, snapshot)
        if self.store.ckpt_dir and not is_last and crossed(RESUME_PERIOD, before, done):
            start = self.clock()
            # Skip this save if saving would otherwise take too large a share of the run's time.
            if cluster.on_leader(lambda: start >= self._not_before):
                self._save("resume", _RESUME_POINTS_KEPT, snapshot)
                self._not_before = start + (self.clock() - start) / _MAX_SHARE_OF_TIME

    def finish(self, run: RunState, snapshot: Callable[[], Snapshot] | None) -> None:
        """For a run that has come to its end. `snapshot` is None if it had ended before this call of `fit`."""
        if self.keeps_last and snapshot:
            self._save("resume", _RESUME_POINTS_KEPT, snapshot)
        cluster.together(self.best.flush)
        self.best.look_for_missing()
        cluster.together(lambda: self._close(run, discards_points=not self.keeps_last))

    def abort(self, run: RunState, snapshot: Callable[[], Snapshot] | None, cause: BaseException) -> None:
        """For a run that was cut short by `cause`. `snapshot` is None if its state cannot be trusted."""
        if (failure := self.store.forget_failure()) and failure is not cause:
            cluster.warn(str(failure))
        try:
            if self.store.ckpt_dir and snapshot:
                self._save("resume", _RESUME_POINTS_KEPT, snapshot)
            self.best.flush()
        except Exception:  # which a second Ctrl-C is not
            self.store.forget_failure()
            with suppress(OSError):
                self._close(run, discards_points=False)
            raise
        self._close(run, discards_points=False)

    def _save(self, kind: str, keep: int, snapshot: Callable[[], Snapshot]) -> None:
        def start_writing() -> None:
            point, graph, state = snapshot()
            step = point.done.steps
            self.store.wait()  # so that the host holds one copy of the state at a time
            point = replace(point, best_steps=self.best.steps())
            arrays, about = resume_point.encode(point, graph, state, self.identity())
            shards = self.copier.copy(arrays, step)
            refuse_nan(graph, list(shards.values()), step)  # so all processes are here before any starts to write
            self.best.write_for_a_resume_point()
            self.store.save(kind, shards, about, list(point.history))
            # A point after this step is a damaged one, which made the run resume from an earlier point.
            self.store.prune(kind, lambda steps: [each for each in steps if each <= step][:keep])

        cluster.together(start_writing)

    def _close(self, run: RunState, *, discards_points: bool) -> None:
        record = replace(
            self.store.record,
            status=run.status,
            done=run.done.stored(),
            epoch=run.epoch,
            best=self.best.for_the_record(),
            identity=self.identity(),
        )
        keep: dict[str, Keep] = {"best": self.best.keep()}
        if discards_points:
            keep["resume"] = lambda steps: ()
        self.store.close(record, run.history, keep)
