"""The owner of a run's folders."""

import tempfile
import threading
import time
import warnings
from collections.abc import Callable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

from nnxfit._base import cluster, files
from nnxfit._base.files import DamagedError, Row
from nnxfit._store import format, locks, runs, writer
from nnxfit._store.locks import Lock
from nnxfit._store.runs import HISTORY, KINDS
from nnxfit._store.shards import Tree
from nnxfit._types import Json

Model = tuple[Tree, dict[str, Json]]  # its arrays, and what the manifest says of it

SECONDS_OF_RETRIES = 300.0  # for a bucket, whose server may be down for a while
# Early in a run nearly every evaluation is a new best. Those that are beaten this soon are never written.
_SECONDS_BETWEEN_BEST_WRITES = 5.0


class RunStore:
    """Writes one checkpoint at a time in the background, and removes an old one only when its successor is on disk.

    A failed write is raised by the next call. All processes make the same calls, and each writes its own shards.
    Process 0 writes the rest.

    Attributes:
        log_folder: the local folder that the loggers write in, on process 0.
    """

    def __init__(self, record: runs.Record, ckpt_dir: Path | None, log_dir: Path | None, lock: Lock | None) -> None:
        self.ckpt_dir, self.log_dir, self.record, self._lock = ckpt_dir, log_dir, record, lock
        channel = cluster.MAIN.for_another_thread()
        self._worker = ThreadPoolExecutor(1, thread_name_prefix="nnxfit-save") if channel else None
        self._channel = channel or cluster.MAIN
        self._job: Future[None] | None = None
        self._best_steps: list[int] = []
        self._unwritten: dict[int, Model] = {}
        self._best_written_at = -float("inf")
        cluster.on_leader(self._write_record)
        self._mirror = Mirror(log_dir) if log_dir and files.in_bucket(log_dir) and cluster.leads() else None
        self.log_folder = self._mirror.local if self._mirror else log_dir

    @staticmethod
    def open(
        record: runs.Record, name: str | None, lock: Lock | None, ckpt_root: Path | None, log_root: Path | None,
        stack: ExitStack,
    ) -> "RunStore":  # fmt: skip
        """The store of the run of this name, which the caller has locked. Without a name, it makes and locks one."""
        roots = [root for root in (ckpt_root, log_root) if root]

        def create() -> tuple[str, int]:
            nonlocal lock
            new, created = runs.create(record.log_name, roots)
            if ckpt_root:
                stack.callback((lock := locks.lock_run(ckpt_root / new)).release)
            return new, created

        if name is None and roots:
            name, created = cluster.on_leader(create)
            record = replace(record, created=created)
        ckpt_dir, log_dir = (root / name if root and name else None for root in (ckpt_root, log_root))
        store = RunStore(record, ckpt_dir, log_dir, lock)
        stack.callback(store.release)
        return store

    def path_of_best(self, step: int) -> Path | None:
        return self.ckpt_dir and self.ckpt_dir / runs.checkpoint_name("best", step)

    def has_resume_point(self) -> bool:
        with suppress(Exception):  # this is asked after a failure, which may be the server's
            return bool(cluster.leads() and self.ckpt_dir and runs.checkpoints(self.ckpt_dir, "resume", "step"))
        return False

    def keep_best(self, steps: list[int], new: Model | None = None) -> None:
        """Sets which steps have the best models. `new` is the model that has just become one of them."""
        self._best_steps = steps
        if new is not None and self.ckpt_dir:
            self._unwritten[new[1]["step"]] = new
        self._unwritten = {step: each for step, each in self._unwritten.items() if step in steps}
        if cluster.several():  # write at once, since a single process may ask for it through `run.best`
            if self._unwritten:
                cluster.together(self.wait)
                self._write_bests()
        elif self._job is None or self._job.done():
            self.wait()
            if time.monotonic() - self._best_written_at >= _SECONDS_BETWEEN_BEST_WRITES:
                self._write_bests()

    def save_point(self, kind: str, keep: int, arrays: Tree, about: dict[str, Json], history: list[Row]) -> None:
        """Writes a resume point, after the best models that it names, and keeps the last `keep` of its kind."""
        if (folder := self.ckpt_dir) is None:
            return
        step, about = about["step"], about | {"kind": "resume", "best_steps": self._best_steps}

        def prune() -> None:
            # A point after this step is a damaged one, which made the run resume from an earlier point.
            points = runs.checkpoints(folder, kind)
            kept = [point for point in points if runs.step_of(point) <= step][:keep]
            for point in set(points) - set(kept):
                writer.remove(point)

        def write() -> None:
            self._channel.on_leader(self._upload_logs)  # a resume keeps the logs up to this step
            self._write(folder / runs.checkpoint_name(kind, step), arrays, about, history)
            self._channel.on_leader(prune)

        self.wait()
        self._write_bests(then=write)

    def wait(self) -> None:
        job, self._job = self._job, None
        if job is not None and (error := job.exception()) is not None:
            raise self._failure(error) from error

    def flush(self) -> None:
        self.wait()
        self._write_bests()
        self.wait()

    def close(self, outcome: Mapping[str, Json], history: list[Row], discard_resume_points: bool) -> None:
        """Writes what is left, and then the record with these fields. Only the best models themselves remain."""

        def finish() -> None:
            self._check_lock()
            self._upload_logs()
            if folder := self.ckpt_dir:
                _prune_bests(folder, self._best_steps, spare_named=False)
                if history:  # here too, so that it outlives the logs and moves with the checkpoints
                    files.write_atomically(folder / HISTORY, files.format_rows(history))
            self._write_record()
            for point in runs.checkpoints(folder, "resume") if folder and discard_resume_points else ():
                writer.remove(point)

        self.flush()
        self.record = replace(self.record, **outcome)
        if cluster.leads():
            try:
                self._retrying(finish, lambda decide: decide(), patient=outcome["status"] != "failed")
            except Exception as error:
                raise self._failure(error) from error

    def release(self) -> None:
        if self._worker:
            self._worker.shutdown()
        if self._mirror:
            self._mirror.close()

    def _write_bests(self, then: Callable[[], None] | None = None) -> None:
        folder, unwritten, steps, self._unwritten = self.ckpt_dir, self._unwritten, self._best_steps, {}
        if folder is None or not (unwritten or then):
            return

        def write() -> None:
            for step in sorted(unwritten, reverse=True):
                path = folder / runs.checkpoint_name("best", step)
                self._write(path, unwritten[step][0], unwritten[step][1] | {"kind": "model"})
                del unwritten[step]
            self._channel.on_leader(partial(_prune_bests, folder, steps, spare_named=True))
            if then is not None:
                then()

        job, self._best_written_at = partial(self._retrying, write, self._channel.on_leader), time.monotonic()
        if self._worker:
            self._job = self._worker.submit(job)
        else:
            job()

    def _write(self, path: Path, arrays: Tree, about: dict[str, Json], history: list[Row] | None = None) -> None:
        def newest() -> list[str]:
            self._check_lock()
            return [each.name for kind in KINDS for each in runs.checkpoints(path.parent, kind)[:1]]

        earlier = [path.parent / name for name in self._channel.on_leader(newest)]
        writer.write(path, arrays, about, history, earlier=earlier, channel=self._channel, guard=self._check_lock)

    def _retrying(
        self, work: Callable[[], None], agree: Callable[[Callable[[], bool]], bool], *, patient: bool = True
    ) -> None:
        """Runs `work`, and tries again while a bucket fails. With `agree`, process 0 decides whether to retry."""
        remote = [folder for folder in (self.ckpt_dir, self.log_dir) if files.in_bucket(folder)]
        deadline, pause = None, 1.0
        while True:
            try:
                return work()
            except Exception as error:
                deadline = deadline or time.monotonic() + SECONDS_OF_RETRIES
                may_pass = patient and not isinstance(error, ValueError | PermissionError | locks.LockLostError)
                if not remote or not agree(partial(bool, may_pass and time.monotonic() < deadline)):
                    raise
                if pause == 1 and cluster.leads():
                    warnings.warn(
                        f"Could not write to {remote[0]} ({error!s:.200}). Trying again for up to "
                        f"{SECONDS_OF_RETRIES:.0f} s.",
                        stacklevel=1,
                    )
            time.sleep(pause)
            pause = min(2 * pause, 30)

    def _failure(self, error: BaseException) -> OSError:
        remote = files.in_bucket(self.ckpt_dir) or files.in_bucket(self.log_dir)
        advice = "the server can be reached and the bucket" if remote else "the disk has room and the folder"
        return OSError(
            f"Could not write a checkpoint in {self.ckpt_dir or self.log_dir}: {error!s:.300}. Earlier checkpoints "
            f"are intact. Check that {advice} is writable."
        )

    def _check_lock(self) -> None:
        if self._lock:
            self._lock.check()

    def _upload_logs(self) -> None:
        if self._mirror:
            self._mirror.upload()

    def _write_record(self) -> None:
        for folder in filter(None, (self.ckpt_dir, self.log_dir)):
            ckpt_dir, log_dir = (runs.link(each, folder) if each else None for each in (self.ckpt_dir, self.log_dir))
            files.make_folder(folder)
            replace(self.record, ckpt_dir=ckpt_dir, log_dir=log_dir).write(folder)


def _prune_bests(folder: Path, steps: list[int], *, spare_named: bool) -> None:
    present = {runs.step_of(path): path for path in runs.checkpoints(folder, "best")}
    if not steps or not present.keys() > set(steps):
        return
    kept = set(steps)
    # A run that resumes from the newest point goes back to the best models as they were then.
    for point in runs.checkpoints(folder, "resume", "step")[:1] if spare_named else ():
        with suppress(DamagedError):
            kept.update(format.SavedCheckpoint(point).about["best_steps"])
    for step in present.keys() - kept:
        writer.remove(present[step])


_SECONDS_BETWEEN_UPLOADS = 30.0


class Mirror:
    """Uploads the files in `local` that have changed, at intervals and on request."""

    def __init__(self, remote: Path) -> None:
        self._remote, self._staging = remote, tempfile.TemporaryDirectory(prefix="nnxfit-logs-")
        self.local = Path(self._staging.name)
        self._sent: dict[str, tuple[int, int]] = {}
        self._one_at_a_time, self._closed = threading.Lock(), threading.Event()
        threading.Thread(target=self._upload_at_intervals, name="nnxfit-logs", daemon=True).start()

    def upload(self) -> None:
        with self._one_at_a_time:
            for name in files.names_in(self.local):
                if not files.DRAFT_NAME.fullmatch(name):
                    status = (self.local / name).stat()
                    if self._sent.get(name) != (version := (status.st_size, status.st_mtime_ns)):
                        files.write_atomically(self._remote / name, (self.local / name).read_bytes())
                        self._sent[name] = version

    def close(self) -> None:
        self._closed.set()
        with self._one_at_a_time:
            self._staging.cleanup()

    def _upload_at_intervals(self) -> None:
        while not self._closed.wait(_SECONDS_BETWEEN_UPLOADS):
            with suppress(Exception):  # it is tried again, and the run's last upload reports a failure
                self.upload()
