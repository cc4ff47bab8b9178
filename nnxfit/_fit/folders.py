"""A run's two folders, from their making to the last write. Only process 0 touches them."""

import os
import time
from dataclasses import asdict
from pathlib import Path
from typing import Any

from flax import nnx

from nnxfit._base import cluster, devices, files
from nnxfit._base.graph import Graph, by_path
from nnxfit._base.graph import Path as ArrayPath
from nnxfit._callbacks.best import KeepBest
from nnxfit._callbacks.checkpoint import RESUME_POINTS_KEPT
from nnxfit._checkpoint import format, runs
from nnxfit._checkpoint.store import Store
from nnxfit._loop.loop import Loop
from nnxfit._loop.signals import Interrupted


def stored_paths(graph: Graph) -> list[ArrayPath]:
    """Where each array of the engine's `(model, optimizer)` lies in a resume point."""
    intermediates = set(graph.select(nnx.Intermediate))
    return [
        ("intermediates" if i in intermediates else ("model", "optimizer")[int(path[0])], *path[1:])
        for i, path in enumerate(graph.paths)
    ]


class Folders:
    def __init__(
        self, loop: Loop, log_name: str, ckpt_root: Path | None, log_root: Path | None, identity: dict[str, Any]
    ) -> None:
        self._loop, self._run = loop, loop.run
        self.ckpt_root, self._log_root = ckpt_root, log_root
        self.saves = ckpt_root is not None
        self.record = runs.Record(log_name, time.time_ns(), until=repr(loop.until), identity=identity)
        self.name: str | None = None  # set in advance when a run resumes
        self.lock: Any = None
        self._store: Store | None = None

    def open(self, keep_best: KeepBest) -> None:
        run, self._keep_best = self._run, keep_best
        self._was_over = run.status != "running"
        roots = [root for root in (self.ckpt_root, self._log_root) if root]
        if not roots:
            return
        name = self.name or cluster.on_leader(lambda: runs.create(self.record.log_name, roots))
        run.ckpt_dir = self.ckpt_root and self.ckpt_root / name
        run.log_dir = self._log_root and self._log_root / name
        keep_best.publish(run)

        def begin() -> None:
            if run.log_dir:
                run.log_dir.mkdir(parents=True, exist_ok=True)
            if run.ckpt_dir:
                self.lock = self.lock or runs.lock_run(run.ckpt_dir)
                self._store = keep_best.store = Store(run.ckpt_dir)
                run._write_best = self._store.flush
                keep_best.commit(run)
            self._write_record()

        cluster.on_leader(begin)

    def save_point(self, kind: str, keep: int) -> None:
        graph, state, totals, host = self._loop.snapshot()
        arrays = dict(zip(stored_paths(graph), state, strict=True))
        arrays |= {("totals", *path): array for path, array in by_path(totals).items()}
        arrays = dict(zip(arrays, devices.to_host(list(arrays.values())), strict=True))
        self._loop.refuse_nan(graph, list(arrays.values()))
        self.record.identity["data"] = self._loop.feed.source.describe()
        about = {
            "step": host["done"]["steps"],
            "loop": host,
            "loaders": cluster.gather(host["cursor"].state),
            "identity": dict(self.record.identity),
        }
        if self._store:
            self._store.save_point(kind, keep, arrays, about, list(self._run.history))

    def close(self, *, keep_resume_point: bool) -> None:
        """Ends a run that has come to its end."""
        if self.saves and keep_resume_point and not self._was_over:
            cluster.together(lambda: self.save_point("resume", RESUME_POINTS_KEPT))

        def finish() -> None:
            self._finish()
            if self._store and not keep_resume_point:
                self._store.discard_resume_points()

        cluster.on_leader(finish)

    def close_after(self, error: BaseException) -> None:
        """Ends a run that was cut short, with a resume point if its state can be trusted."""
        run, signalled = self._run, isinstance(error, Interrupted)
        in_step = signalled or cluster.all_know_of(error)
        # A second Ctrl-C can land between a call and its bookkeeping, but not while the actions run.
        whole = self._loop.is_between_steps or isinstance(error, Interrupted | Exception)
        status = "interrupted" if signalled or isinstance(error, KeyboardInterrupt) else "failed"
        try:
            try:
                self._keep_best.commit(run)
                sound = run.status != "diverged" and self._loop.engine.is_intact()
                if self.saves and in_step and whole and sound and run.step > 0:
                    self.save_point("resume", RESUME_POINTS_KEPT)
            finally:
                run.status = "diverged" if run.status == "diverged" else status
                if cluster.leads():
                    self._finish()
                    run._resumable = bool(run.ckpt_dir and runs.checkpoints(run.ckpt_dir, "resume", "step"))
        except Exception as failure:
            if signalled:
                raise
            error.add_note(f"The run could not be saved after this: {failure}")
        finally:
            if signalled:
                cluster.gather(None)  # no process leaves, and so takes the job down, before the point is on disk

    def release(self) -> None:
        self._run._write_best = self._run._lend = self._run._row = None
        if self.lock is not None:
            self.lock.release()

    def _finish(self) -> None:
        run = self._run
        if self._store:
            self._store.close()
        if run.ckpt_dir and not run.log_dir:
            files.write_atomically(run.ckpt_dir / format.HISTORY, files.format_rows(run.history))
        self._write_record()

    def _write_record(self) -> None:
        run, record = self._run, self.record
        record.status, record.done, record.epoch = run.status, run._done._asdict(), run.epoch
        record.best = {k: v for k, v in asdict(run._best).items() if k != "path"} if run._best else None
        for folder in filter(None, (run.ckpt_dir, run.log_dir)):
            record.ckpt_dir = os.path.relpath(run.ckpt_dir, folder) if run.ckpt_dir else None
            record.log_dir = os.path.relpath(run.log_dir, folder) if run.log_dir else None
            record.write(folder)
