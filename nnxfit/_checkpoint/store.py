"""A run's checkpoints, written in the background."""

import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from nnxfit._base import graph
from nnxfit._base.files import DamagedError, Row
from nnxfit._checkpoint import format, runs

HostArrays = dict[graph.Path, np.ndarray]

# Early in a run nearly every evaluation is a new best. Those that are beaten this soon are never written.
_SECONDS_BETWEEN_BEST_WRITES = 5.0


class Store:
    """Writes one checkpoint at a time, and removes an old one only when what replaces it is on disk.

    A failed write is raised by the next call.
    """

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._worker = ThreadPoolExecutor(1, thread_name_prefix="nnxfit-save")
        self._job: Future[None] | None = None
        self._best_steps: list[int] = []
        self._unwritten: dict[int, tuple[HostArrays, dict[str, Any]]] = {}
        self._best_written_at = -float("inf")

    def keep_best(self, steps: list[int], new: tuple[HostArrays, dict[str, Any]] | None = None) -> None:
        """Names the steps of the best models, and gives the one that has joined them."""
        self._best_steps = steps
        if new is not None:
            self._unwritten[new[1]["step"]] = new
        self._unwritten = {step: each for step, each in self._unwritten.items() if step in steps}
        if self._job is None or self._job.done():
            self._wait()
            if time.monotonic() - self._best_written_at >= _SECONDS_BETWEEN_BEST_WRITES:
                self._write_bests()

    def save_point(self, kind: str, keep: int, arrays: HostArrays, about: dict[str, Any], history: list[Row]) -> None:
        """Writes a resume point, after the best models that it names, and keeps the last `keep` of its kind."""
        self._wait()
        write_bests, step = self._take_bests(), about["step"]
        about = about | {"kind": "resume", "best_steps": self._best_steps}

        def write() -> None:
            write_bests()
            format.write(self.folder / runs.checkpoint_name(kind, step), arrays, about, history)
            # A point beyond this step is left from before a fall back to an earlier one, and is damaged.
            points = runs.checkpoints(self.folder, kind)
            kept = [point for point in points if runs.step_of(point) <= step][:keep]
            for point in set(points) - set(kept):
                format.remove(point)

        self._job = self._worker.submit(write)

    def flush(self) -> None:
        self._wait()
        self._write_bests()
        self._wait()

    def close(self) -> None:
        """Writes what is left. Only the best models themselves remain."""
        try:
            self.flush()
            self._prune_bests(self._best_steps, spare_named=False)
        finally:
            self._worker.shutdown()

    def discard_resume_points(self) -> None:
        for point in runs.checkpoints(self.folder, "resume"):
            format.remove(point)

    def _write_bests(self) -> None:
        if self._unwritten:
            self._job = self._worker.submit(self._take_bests())

    def _take_bests(self) -> Callable[[], None]:
        unwritten, steps, self._unwritten = self._unwritten, self._best_steps, {}
        self._best_written_at = time.monotonic()

        def write() -> None:
            for step, (arrays, about) in unwritten.items():
                format.write(self.folder / runs.checkpoint_name("best", step), arrays, about | {"kind": "model"})
            self._prune_bests(steps, spare_named=True)

        return write

    def _prune_bests(self, steps: list[int], *, spare_named: bool) -> None:
        present = {runs.step_of(path): path for path in runs.checkpoints(self.folder, "best")}
        if not steps or not present.keys() >= set(steps):
            return
        kept = set(steps)
        # A run that resumes from the newest point goes back to the best models as they were then.
        for point in runs.checkpoints(self.folder, "resume", "step")[:1] if spare_named else ():
            with suppress(DamagedError):
                kept.update(format.Checkpoint(point).about["best_steps"])
        for step in present.keys() - kept:
            format.remove(present[step])

    def _wait(self) -> None:
        job, self._job = self._job, None
        if job is not None and (error := job.exception()) is not None:
            raise OSError(
                f"Could not write a checkpoint in {self.folder}: {error!s:.300}. Earlier checkpoints are intact. "
                "Check that the disk has room and the folder is writable."
            ) from error
