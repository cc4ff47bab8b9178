"""One writer at a time for a run: a file lock on a disk, and a lease in a bucket."""

import threading
import time
import uuid
from contextlib import suppress
from pathlib import Path
from typing import Protocol

from nnxfit._base import buckets, files

SECONDS_BETWEEN_RENEWALS = 5.0
_RENEWALS_MISSED_BY_THE_DEAD = 3


class Lock(Protocol):
    def check(self) -> None:
        """Raises if another process has taken the lock."""

    def release(self) -> None: ...


def try_lock(path: Path) -> Lock | None:
    """A held lock, or None if a living process holds it."""
    if files.in_bucket(path):
        return _Lease.take(path)
    import filelock

    with suppress(filelock.Timeout):
        return _FileLock(path)
    return None


def lock_run(run: Path) -> Lock:
    files.require_writable(run, "To go on with this run, copy it to a writable folder and pass that as ckpt_dir.")
    if (lock := try_lock(run / ".lock")) is None:
        raise RuntimeError(
            f"The run {run} is locked: another process is writing it. Wait for that one to end, or pass another "
            "log_name."
        )
    return lock


class LockLostError(RuntimeError):
    """Another process has taken over."""


class _FileLock:
    """A lock that the operating system releases when its process dies."""

    def __init__(self, path: Path) -> None:
        import filelock

        self._lock = filelock.FileLock(path, timeout=0, thread_local=False)
        self._lock.acquire()

    def check(self) -> None:
        pass

    def release(self) -> None:
        self._lock.release()


class _Lease:
    """A lock in a bucket: an object that its holder rewrites every few seconds.

    If the object does not change for a long time, its holder is taken to be dead.
    No clocks are compared. A holder that only lost its connection notices the takeover before its next commit.
    """

    def __init__(self, path: Path, token: bytes) -> None:
        self._path, self._token, self._released = path, token, threading.Event()
        self._renewer = threading.Thread(target=self._renew, name="nnxfit-lease", daemon=True)
        self._renewer.start()

    @staticmethod
    def take(path: Path) -> "_Lease | None":
        token, look = uuid.uuid4().hex.encode(), SECONDS_BETWEEN_RENEWALS / 5
        if (seen := _content(path)) is None:
            with suppress(FileExistsError):
                buckets.create(path, token)
        else:
            for _ in range(5 * _RENEWALS_MISSED_BY_THE_DEAD):
                time.sleep(look)
                if (now := _content(path)) != seen:
                    return _Lease.take(path) if now is None else None
            buckets.write(path, token)
            time.sleep(look)  # if two processes take it over at once, the later one wins
        return _Lease(path, token) if _content(path) == token else None

    def check(self) -> None:
        if not (_content(self._path) or self._token).startswith(self._token):
            raise LockLostError(
                f"Another process has taken over {self._path.parent}, while this one could not reach the bucket."
            )

    def release(self) -> None:
        self._released.set()
        self._renewer.join(SECONDS_BETWEEN_RENEWALS)
        if not self._renewer.is_alive():  # the server may be down. The lease then expires by itself.
            with suppress(Exception):
                self.check()
                buckets.delete(self._path)

    def _renew(self) -> None:
        while not self._released.wait(SECONDS_BETWEEN_RENEWALS):
            with suppress(Exception):  # a save reports a server that is down, or a lease that is lost
                self.check()
                buckets.write(self._path, b"%s %d" % (self._token, time.monotonic_ns()))


def _content(path: Path) -> bytes | None:
    with suppress(FileNotFoundError):
        return buckets.read(path, most=256)
    return None
