"""When a run is saved."""

import time
from collections.abc import Callable, Sequence
from dataclasses import asdict, replace
from typing import NamedTuple

import numpy as np
from flax import nnx

from nnxfit._base import cluster
from nnxfit._base.graph import Arrays, Graph, name_of
from nnxfit._base.period import Period, crossed
from nnxfit._run import resume_point
from nnxfit._run.resume_point import ResumePoint
from nnxfit._run.state import BestModel, Boundary, Ranking, RunState
from nnxfit._store.shards import Copier, Shards
from nnxfit._store.store import RunStore
from nnxfit._types import Json

RESUME_PERIOD = Period(seconds=30)
_RESUME_POINTS_KEPT = 2  # the older one is for when the newer turns out damaged
_MAX_SHARE_OF_TIME = 0.04


class Diverged(FloatingPointError):
    def __init__(
        self, how: str, advice: str = "Lower the learning rate, clip gradients, or look for NaN in the data."
    ) -> None:
        super().__init__(f"{how}{advice}" if how.endswith("\n") else f"{how} {advice}")

    def __reduce__(self) -> tuple[type, tuple[object, ...]]:
        return FloatingPointError, self.args


class Snapshot(NamedTuple):
    """A resume point and its arrays, which are valid until the next step."""

    point: ResumePoint
    graph: Graph
    arrays: Arrays


def refuse_nan(graph: Graph, arrays: Sequence[Shards | None], step: int) -> None:
    """Raises if a parameter holds NaN, so that no checkpoint gets it. The reported loss may not show this.

    Each process looks at its own shards, so all must call this.
    """
    changed = {i: shards for i in graph.select(nnx.Param) if (shards := arrays[i]) and shards.frozen is None}
    ruined = (i for i, shards in changed.items() if any(np.isnan(chunk).any() for chunk in shards.chunks.values()))
    for i in cluster.gather(next(ruined, None)):
        if i is not None:
            error = Diverged(f"A parameter ({name_of(graph.paths[i])}) holds NaN after step {step}.")
            cluster.mark_as_known(error)
            raise error


def _about(best: BestModel) -> dict[str, Json]:
    return {name: value for name, value in asdict(best).items() if name != "path"}


class Checkpointer:
    """Hands the best models, the user's periodic checkpoints and the automatic resume points to the store.

    Args:
        identity: gives what must stay the same over a resume.
        every, keep: the user's `Checkpoint`, if there is one.
        keeps_last: whether a run that comes to its end keeps a resume point.
    """

    def __init__(
        self,
        store: RunStore,
        copier: Copier,
        identity: Callable[[], Json],
        every: Period | None,
        keep: int,
        *,
        keeps_last: bool,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self.store, self._identity, self._every, self._keep = store, identity, every, keep
        self._copier, self._keeps_last, self._clock, self._not_before = copier, keeps_last, clock, -float("inf")
        self.periods = [each for each in (every, RESUME_PERIOD) if each and store.ckpt_dir]

    def keep_best(self, ranking: Ranking) -> BestModel | None:
        """Gives the best model with its path."""
        new = ranking.new and (ranking.new[1], _about(ranking.new[0]))
        cluster.together(lambda: self.store.keep_best(ranking.steps, new))
        return ranking.best and replace(ranking.best, path=self.store.path_of_best(ranking.best.step))

    def save_if_due(self, at: Boundary, snapshot: Callable[[], Snapshot]) -> None:
        if self._every and crossed(self._every, at.before, at.done):
            self._save("step", self._keep, snapshot)
        if self.store.ckpt_dir and not at.is_last and crossed(RESUME_PERIOD, at.before, at.done):
            start = self._clock()
            # Skip this save if saving would otherwise take too large a share of the run's time.
            if cluster.on_leader(lambda: start >= self._not_before):
                self._save("resume", _RESUME_POINTS_KEPT, snapshot)
                self._not_before = start + (self._clock() - start) / _MAX_SHARE_OF_TIME

    def finish(self, run: RunState, snapshot: Callable[[], Snapshot] | None) -> None:
        """For a run that has come to its end. `snapshot` is None if it had ended before this call of `fit`."""
        if self._keeps_last and snapshot:
            self._save("resume", _RESUME_POINTS_KEPT, snapshot)
        cluster.together(lambda: self._close(run, discard_resume_points=not self._keeps_last))

    def abort(self, run: RunState, snapshot: Callable[[], Snapshot] | None) -> None:
        """For a run that was cut short. `snapshot` is None if its state cannot be trusted."""
        try:
            if self.store.ckpt_dir and snapshot:
                self._save("resume", _RESUME_POINTS_KEPT, snapshot)
        finally:
            self._close(run, discard_resume_points=False)

    def _save(self, kind: str, keep: int, snapshot: Callable[[], Snapshot]) -> None:
        cluster.together(lambda: self._write(kind, keep, snapshot))

    def _write(self, kind: str, keep: int, snapshot: Callable[[], Snapshot]) -> None:
        point, graph, state = snapshot()
        self.store.wait()  # so that the host holds one copy of the state at a time
        arrays, about = resume_point.encode(point, graph, state, self._identity())
        shards = self._copier.copy(arrays, point.done.steps)
        refuse_nan(graph, list(shards.values()), point.done.steps)
        self.store.save_point(kind, keep, shards, about, list(point.history))

    def _close(self, run: RunState, *, discard_resume_points: bool) -> None:
        best = run.best and _about(run.best)
        outcome = {"status": run.status, "done": run.done._asdict(), "epoch": run.epoch, "best": best}
        self.store.close(outcome | {"identity": self._identity()}, run.history, discard_resume_points)
