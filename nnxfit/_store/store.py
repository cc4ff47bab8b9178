"""The owner of a run's folders, which writes in them in the background."""

import tempfile
import threading
import time
import warnings
from collections.abc import Callable, Collection, Mapping, Sequence
from concurrent import futures
from contextlib import ExitStack, suppress
from dataclasses import replace
from pathlib import Path

from nnxfit._base import buckets, cluster, files
from nnxfit._base.files import Row
from nnxfit._base.threads import in_background
from nnxfit._store import locks, runs, writer
from nnxfit._store.runs import HISTORY, KINDS, POINTS, Record
from nnxfit._store.shards import Tree
from nnxfit._types import Json

Keep = Callable[[list[int]], Collection[int]]  # of the steps that have a checkpoint, highest first, those that stay

SECONDS_OF_RETRIES = 300.0  # for a bucket, whose server may be down for a while
_SECONDS_BETWEEN_UPLOADS = 30.0


class RunStore:
    """Does one piece of work at a time, in the order of the calls.

    After a failure no more work is done, and every `wait` raises it, until `forget_failure` is called.

    All processes make the same calls, and each writes its own shards. Process 0 writes the rest.

    Attributes:
        log_folder: the local folder that the loggers write in, on process 0.
        has_new_point: whether a resume point has been written.
    """

    def __init__(self, record: Record, ckpt_dir: Path | None, log_dir: Path | None, lock: locks.Lock | None) -> None:
        self.record = record
        self.ckpt_dir = ckpt_dir
        self.log_dir = log_dir
        self.has_new_point = False
        self._lease = cluster.on_leader(lambda: lock and lock.lease)
        self._channel = cluster.MAIN.for_another_thread() or cluster.MAIN
        self._job: futures.Future[None] | None = None
        self._deadline: float | None = None
        self._released = threading.Event()
        cluster.on_leader(self._write_record)
        is_mirrored = log_dir and files.in_bucket(log_dir) and cluster.leads()
        self._mirror = _Mirror(log_dir, self.require_lock) if log_dir and is_mirrored else None
        self.log_folder = self._mirror.local if self._mirror else log_dir

    @staticmethod
    def create(record: Record, ckpt_root: Path | None, log_root: Path | None, stack: ExitStack) -> "RunStore":
        """Makes and locks the folders of a new run. `stack` releases the lock."""
        roots = [root for root in (ckpt_root, log_root) if root]
        if not roots:
            return RunStore(record, None, None, None)
        lock = None

        def make_and_lock() -> tuple[str, int]:
            nonlocal lock
            name, created = runs.create(record.log_name, roots)
            if ckpt_root:
                stack.callback((lock := locks.lock_run(ckpt_root / name)).release)
            return name, created

        name, created = cluster.on_leader(make_and_lock)
        return RunStore(
            replace(record, created=created), ckpt_root and ckpt_root / name, log_root and log_root / name, lock
        )

    def path_of(self, kind: str, step: int) -> Path | None:
        return self.ckpt_dir and self.ckpt_dir / runs.checkpoint_name(kind, step)

    def save(
        self,
        kind: str,
        arrays: Tree,
        about: dict[str, Json],
        history: Sequence[Row] | None = None,
        *,
        on_commit: Callable[[], object] = lambda: None,
    ) -> None:
        """Starts writing the checkpoint of the step `about["step"]`."""
        if (path := self.path_of(kind, about["step"])) is None:
            return
        about = about | runs.signature(self.record.created, path.name)
        about |= {key: names for key in ("classes", "columns") if (names := getattr(self.record, key))}

        def prepare() -> list[str]:
            """Gives the newest checkpoints, whose chunks need not be stored again."""
            self.require_lock()
            if runs.is_checkpoint(path) and not runs.is_own(path):
                raise FileExistsError(f"The run needs the name {path}, which another checkpoint has. Move that away.")
            if kind in POINTS and self._mirror:  # a resume keeps the logs up to this step
                self._mirror.upload()
            return [each.name for other in KINDS for each in runs.own_checkpoints(path.parent, other)[:1]]

        def write() -> None:
            earlier = [path.parent / name for name in self._channel.on_leader(prepare)]
            writer.write(path, arrays, about, history, earlier=earlier, channel=self._channel, guard=self.require_lock)
            self.has_new_point |= kind in POINTS
            on_commit()

        self._start(write, self._all_agree)

    def prune(self, kind: str, keep: Keep) -> None:
        """Starts removing the run's own checkpoints of a kind, once all that was started before is on disk."""
        if self.ckpt_dir:
            self._start(lambda: self._channel.on_leader(lambda: self._prune(kind, keep)), self._all_agree)

    def is_busy(self) -> bool:
        return self._job is not None and not self._job.done()

    def wait(self) -> None:
        if failure := self._outcome():
            raise failure

    def forget_failure(self) -> BaseException | None:
        """Waits, and returns what `wait` would raise. The store then takes work again."""
        failure, self._job = self._outcome(), None
        return failure

    def hurry(self, seconds: float) -> None:
        """From now on, all waits together take at most this long."""
        self._deadline = time.monotonic() + seconds

    def close(self, record: Record, history: Sequence[Row], keep: Mapping[str, Keep]) -> None:
        """Writes the last logs and the record, and prunes each kind in `keep`. The other processes may be gone."""

        def finish() -> None:
            self.require_lock()
            if self._mirror:
                self._mirror.upload()
            if self.ckpt_dir and history:  # here too, so that it outlives the logs and moves with the checkpoints
                self.require_lock()
                files.write_atomically(self.ckpt_dir / HISTORY, files.format_rows(history))
            self._write_record()
            for kind in keep:
                self._prune(kind, keep[kind])

        self.wait()
        self.record = record
        if cluster.leads() and (self.ckpt_dir or self.log_dir):
            is_patient = record.status != "failed"  # the run may have failed because the server is down
            self._start(finish, lambda would_retry: is_patient and would_retry)
            self.wait()

    def release(self) -> None:
        """Gives the run up, and does not wait. Work that is still going on commits nothing."""
        self._released.set()
        if self._mirror:
            self._mirror.close()

    def require_lock(self) -> None:
        """Raises unless this process may still write in the run's folders."""
        if self._released.is_set():
            raise locks.LockLostError("The run has been given up.")
        if self.ckpt_dir and self._lease:
            locks.require_lease(self.ckpt_dir, self._lease)

    def _outcome(self) -> BaseException | None:
        if self._job is None:
            return None
        patience = None if self._deadline is None else max(self._deadline - time.monotonic(), 0)
        if not futures.wait([self._job], patience).done:
            raise TimeoutError("It was told not to wait.")
        return self._job.exception()

    def _all_agree(self, opinion: bool) -> bool:
        return all(self._channel.gather(opinion))

    def _start(self, work: Callable[[], None], agree: Callable[[bool], bool]) -> None:
        earlier = self._job

        def in_turn() -> None:
            if earlier:
                earlier.result()
            self._retrying(work, agree)

        if self._channel is cluster.MAIN:  # messages go through the devices, which only this thread may use
            in_turn()
        else:
            self._job = in_background(in_turn, "save")

    def _prune(self, kind: str, keep: Keep) -> None:
        present = (
            {runs.step_of(path): path for path in runs.own_checkpoints(self.ckpt_dir, kind)} if self.ckpt_dir else {}
        )
        for step in present.keys() - set(keep(list(present))):
            self.require_lock()
            writer.remove(present[step])

    def _retrying(self, work: Callable[[], None], agree: Callable[[bool], bool]) -> None:
        """Runs `work`, and tries again while a bucket is out of reach. `agree` settles whether to."""
        remote = [folder for folder in (self.ckpt_dir, self.log_dir) if files.in_bucket(folder)]
        deadline, pause = None, 1.0
        while True:
            try:
                return work()
            except Exception as error:
                deadline = deadline or time.monotonic() + SECONDS_OF_RETRIES
                if not remote or not agree(_may_pass(error) and time.monotonic() < deadline):
                    raise self._failure(error) from error
                if pause == 1 and cluster.leads():
                    warnings.warn(
                        f"Could not write to {remote[0]} ({error!s:.200}). Trying again for up to "
                        f"{SECONDS_OF_RETRIES:.0f} s.",
                        stacklevel=1,
                    )
            self._released.wait(pause)
            pause = min(2 * pause, 30)

    def _failure(self, error: Exception) -> OSError:
        is_remote = files.in_bucket(self.ckpt_dir) or files.in_bucket(self.log_dir)
        what = "the server can be reached and the bucket" if is_remote else "the disk has room and the folder"
        advice = "" if isinstance(error, FileExistsError | locks.LockLostError) else f" Check that {what} is writable."
        return OSError(
            f"Could not write a checkpoint in {self.ckpt_dir or self.log_dir}: {str(error)[:400].rstrip('.')}. "
            f"Earlier checkpoints are intact.{advice}"
        )

    def _write_record(self) -> None:
        for folder in filter(None, (self.ckpt_dir, self.log_dir)):
            ckpt_dir, log_dir = (runs.link(each, folder) if each else None for each in (self.ckpt_dir, self.log_dir))
            self.require_lock()
            files.make_folder(folder)
            replace(self.record, ckpt_dir=ckpt_dir, log_dir=log_dir).write(folder)


def _may_pass(error: Exception) -> bool:
    """Whether trying again can help, as it can in an outage."""
    return not (isinstance(error, ValueError | FileExistsError | locks.LockLostError) or buckets.is_refusal(error))


class _Mirror:
    """Logs for a bucket, where a file cannot be appended to: they are written in `local`, and uploaded when changed.

    Args:
        guard: may raise, just before each upload.
    """

    def __init__(self, remote: Path, guard: Callable[[], None]) -> None:
        self._remote = remote
        self._guard = guard
        self._staging = tempfile.TemporaryDirectory(prefix="nnxfit-logs-", ignore_cleanup_errors=True)
        self.local = Path(self._staging.name)
        self._sent: dict[str, tuple[int, int]] = {}
        self._one_at_a_time = threading.Lock()
        self._closed = threading.Event()
        in_background(self._upload_at_intervals, "logs")

    def upload(self) -> None:
        with self._one_at_a_time:
            for name in files.names_in(self.local):
                if not files.DRAFT_NAME.fullmatch(name):
                    status = (self.local / name).stat()
                    if self._sent.get(name) != (version := (status.st_size, status.st_mtime_ns)):
                        self._guard()
                        files.write_atomically(self._remote / name, (self.local / name).read_bytes())
                        self._sent[name] = version

    def close(self) -> None:
        self._closed.set()
        self._staging.cleanup()

    def _upload_at_intervals(self) -> None:
        while not self._closed.wait(_SECONDS_BETWEEN_UPLOADS):
            with suppress(Exception):  # it is tried again, and the run's last upload reports a failure
                self.upload()
