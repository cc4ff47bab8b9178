"""The owner of a run's folders."""

import os
import time
from collections.abc import Callable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, suppress
from dataclasses import replace
from pathlib import Path

import numpy as np

from nnxfit._base import cluster, files, graph
from nnxfit._base.files import DamagedError, Row
from nnxfit._base.types import Json
from nnxfit._checkpoint import format, runs

HostArrays = dict[graph.KeyPath, np.ndarray]
Model = tuple[HostArrays, dict[str, Json]]  # its arrays, and what the manifest says of it

# Early in a run nearly every evaluation is a new best. Those that are beaten this soon are never written.
_SECONDS_BETWEEN_BEST_WRITES = 5.0


class RunStore:
    """Writes one checkpoint at a time in the background, and removes an old one only when its successor is on disk.

    A failed write is raised by the next call. Only process 0 writes, and on the others every call does nothing.
    """

    def __init__(self, record: runs.Record, ckpt_dir: Path | None, log_dir: Path | None) -> None:
        self.ckpt_dir, self.log_dir, self._record = ckpt_dir, log_dir, record
        self._folder = ckpt_dir if cluster.leads() else None
        self._worker = ThreadPoolExecutor(1, thread_name_prefix="nnxfit-save")
        self._job: Future[None] | None = None
        self._best_steps: list[int] = []
        self._unwritten: dict[int, Model] = {}
        self._best_written_at = -float("inf")
        cluster.on_leader(self._write_record)

    @staticmethod
    def open(
        record: runs.Record, name: str | None, ckpt_root: Path | None, log_root: Path | None, stack: ExitStack
    ) -> "RunStore":
        """The store of the run of this name, which the caller has locked. Without a name, it makes and locks one."""
        roots = [root for root in (ckpt_root, log_root) if root]

        def create() -> tuple[str, int]:
            created, new = runs.next_created(roots), runs.create(record.log_name, roots)
            if ckpt_root:
                stack.callback(runs.lock_run(ckpt_root / new).release)
            return new, created

        if name is None and roots:
            name, created = cluster.on_leader(create)
            record = replace(record, created=created)
        return RunStore(record, *(root / name if root and name else None for root in (ckpt_root, log_root)))

    def path_of_best(self, step: int) -> Path | None:
        return self.ckpt_dir and self.ckpt_dir / runs.checkpoint_name("best", step)

    def has_resume_point(self) -> bool:
        return bool(self._folder and self._folder.is_dir() and runs.checkpoints(self._folder, "resume", "step"))

    def keep_best(self, steps: list[int], new: Model | None = None) -> None:
        """Names the steps of the best models, and gives the one that has joined them."""
        self._best_steps = steps
        if new is not None and self._folder:
            self._unwritten[new[1]["step"]] = new
        self._unwritten = {step: each for step, each in self._unwritten.items() if step in steps}
        if self._job is None or self._job.done():
            self.wait()
            if time.monotonic() - self._best_written_at >= _SECONDS_BETWEEN_BEST_WRITES:
                self._write_bests()

    def save_point(self, kind: str, keep: int, arrays: HostArrays, about: dict[str, Json], history: list[Row]) -> None:
        """Writes a resume point, after the best models that it names, and keeps the last `keep` of its kind."""
        if (folder := self._folder) is None:
            return
        step, about = about["step"], about | {"kind": "resume", "best_steps": self._best_steps}

        def write() -> None:
            format.write(folder / runs.checkpoint_name(kind, step), arrays, about, history)
            # A point beyond this step is left from before a fall back to an earlier one, and is damaged.
            points = runs.checkpoints(folder, kind)
            kept = [point for point in points if runs.step_of(point) <= step][:keep]
            for point in set(points) - set(kept):
                format.remove(point)

        self.wait()
        self._write_bests(then=write)

    def wait(self) -> None:
        job, self._job = self._job, None
        if job is not None and (error := job.exception()) is not None:
            raise OSError(
                f"Could not write a checkpoint in {self._folder}: {error!s:.300}. Earlier checkpoints are intact. "
                "Check that the disk has room and the folder is writable."
            ) from error

    def flush(self) -> None:
        self.wait()
        self._write_bests()
        self.wait()

    def close(self, outcome: Mapping[str, Json], history: list[Row], discard_resume_points: bool) -> None:
        """Writes what is left, and then the record with these fields. Only the best models themselves remain."""
        try:
            self.flush()
        finally:
            self._worker.shutdown()
        if folder := self._folder:
            _prune_bests(folder, self._best_steps, spare_named=False)
            if history:  # here too, so that it outlives the logs and moves with the checkpoints
                files.write_atomically(folder / format.HISTORY, files.format_rows(history))
        if cluster.leads():
            self._record = replace(self._record, **outcome)
            self._write_record()
        for point in runs.checkpoints(folder, "resume") if folder and discard_resume_points else ():
            format.remove(point)

    def _write_bests(self, then: Callable[[], None] | None = None) -> None:
        folder, unwritten, steps, self._unwritten = self._folder, self._unwritten, self._best_steps, {}
        if folder is None or not (unwritten or then):
            return

        def write() -> None:
            while unwritten:
                step, (arrays, about) = unwritten.popitem()
                format.write(folder / runs.checkpoint_name("best", step), arrays, about | {"kind": "model"})
                del arrays
            _prune_bests(folder, steps, spare_named=True)
            if then is not None:
                then()

        self._job, self._best_written_at = self._worker.submit(write), time.monotonic()

    def _write_record(self) -> None:
        for folder in filter(None, (self.ckpt_dir, self.log_dir)):
            ckpt_dir, log_dir = (
                os.path.relpath(each, folder) if each else None for each in (self.ckpt_dir, self.log_dir)
            )
            folder.mkdir(parents=True, exist_ok=True)
            replace(self._record, ckpt_dir=ckpt_dir, log_dir=log_dir).write(folder)


def find_history(folder: Path, record: runs.Record, log_dir: Path | None = None) -> list[Row]:
    """The history of the run that has this record in `folder`. Its logs are at `log_dir`, or where the record says."""
    logs, checkpoints = (folder / name if name else None for name in (record.log_dir, record.ckpt_dir))
    points = runs.checkpoints(checkpoints, "resume", "step") if checkpoints and checkpoints.is_dir() else []
    paths = [place / format.HISTORY for place in (logs, log_dir, folder, checkpoints, *points) if place]
    return next(filter(None, (files.read_rows(path) for path in paths if path.is_file())), [])


def _prune_bests(folder: Path, steps: list[int], *, spare_named: bool) -> None:
    present = {runs.step_of(path): path for path in runs.checkpoints(folder, "best")}
    if not steps or not present.keys() >= set(steps):
        return
    kept = set(steps)
    # A run that resumes from the newest point goes back to the best models as they were then.
    for point in runs.checkpoints(folder, "resume", "step")[:1] if spare_named else ():
        with suppress(DamagedError):
            kept.update(format.SavedCheckpoint(point).about["best_steps"])
    for step in present.keys() - kept:
        format.remove(present[step])
