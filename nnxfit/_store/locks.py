"""One writer at a time for a run: a file lock on a disk, and a lease in a bucket."""

import os
import struct
import sys
import threading
import time
import uuid
from contextlib import suppress
from pathlib import Path
from typing import Protocol

from nnxfit._base import buckets, files
from nnxfit._base.threads import in_background

SECONDS_BETWEEN_RENEWALS = 5.0
_RENEWALS_MISSED_BY_THE_DEAD = 3
_LOOKS_PER_RENEWAL = 5
_SECONDS_FOR_A_RELEASE_AFTER_CTRL_C = 0.25
_RUN_LOCK = ".lock"
_RELEASED = b"released"
_FREE = {None, b"", _RELEASED}  # an empty object is a lock file that was copied from a disk


class Lock(Protocol):
    lease: int  # its number in a bucket, for `require_lease`. A lock on a disk cannot be lost, and has 0.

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
    if (lock := try_lock(run / _RUN_LOCK)) is None:
        raise RuntimeError(
            f"The run {run} is locked: another process is writing it. Wait for that one to end, or pass another "
            "log_name."
        )
    return lock


def require_lease(run: Path, lease: int) -> None:
    """Raises LockLostError if another job has ever taken the run over. Each process calls it before it writes."""
    if buckets.read_if_there(_holders(run / _RUN_LOCK) / str(lease + 1)) is not None:
        raise LockLostError(f"Another process has taken over {run}, while this one could not reach the bucket.")


def is_held(run_folder: Path) -> bool | None:
    """Whether a living process holds the run's lock, or None if that cannot be known at once. It takes no lock."""
    if files.in_bucket(run_folder) or os.name != "posix":
        return None
    try:
        with (run_folder / _RUN_LOCK).open("rb", buffering=0) as file:
            try:
                os.lockf(file.fileno(), os.F_TEST, 0)
            except (PermissionError, BlockingIOError):
                return True
            return _linux_lists_a_flock(os.fstat(file.fileno()))
    except FileNotFoundError:
        return False if files.is_dir(run_folder) else None
    except OSError:
        return None


class LockLostError(RuntimeError):
    """Another process has taken over."""


class _FileLock:
    """A lock that the operating system releases when its process dies.

    It is an flock. On Linux's local disks, only taking an flock tests it, so there the holder adds a record lock,
    which `is_held` can ask about. Elsewhere, and on NFS, the flock itself shows as a record lock.
    """

    lease = 0

    def __init__(self, path: Path) -> None:
        import filelock

        self._lock = filelock.FileLock(path, timeout=0, thread_local=False)
        self._lock.acquire()
        if sys.platform == "linux":
            import fcntl

            with suppress(OSError):
                _record_locks[self] = os.open(path, os.O_RDWR)
                # This kind belongs to the open file, so its own process sees it too. The zeros mean the whole file.
                fcntl.fcntl(_record_locks[self], fcntl.F_OFD_SETLK, struct.pack("h62x", fcntl.F_WRLCK))

    def release(self) -> None:
        if self in _record_locks:
            os.close(_record_locks.pop(self))
        self._lock.release()


_record_locks: dict[_FileLock, int] = {}  # the descriptor that holds each


def _close_record_locks() -> None:
    """A forked worker may outlive the run, and must not make it look alive."""
    while _record_locks:
        os.close(_record_locks.popitem()[1])


if sys.platform == "linux":
    os.register_at_fork(after_in_child=_close_record_locks)


def _linux_lists_a_flock(file: os.stat_result) -> bool:
    """Finds a holder without a record lock, such as an earlier release, if it is on this machine."""
    with suppress(OSError):
        name = f" {os.major(file.st_dev):02x}:{os.minor(file.st_dev):02x}:{file.st_ino} "
        return any(name in line and " WRITE " in line for line in Path("/proc/locks").read_text().splitlines())
    return False


class _Lease:
    """A lock in a bucket. Its holders are numbered, and each has an object of its own, which is never deleted.

    To take the lock is to create the next number's object, which the server lets only one process do. So a holder
    has lost the lock for good once the next object exists, and a late renewal cannot disturb a later holder.
    The holder rewrites its object every few seconds. If that stops, it is taken to be dead. No clocks are compared.
    """

    def __init__(self, path: Path, number: int) -> None:
        self._path, self.lease, self._released = path, number, threading.Event()
        self._holding = in_background(self._hold, "lease")

    @staticmethod
    def take(path: Path) -> "_Lease | None":
        last = max(map(int, filter(str.isdecimal, buckets.names_in(_holders(path)))), default=0)
        # Earlier releases renew the object at `path` itself.
        contents = {place: buckets.read_if_there(place) for place in (_holders(path) / str(last), path)}
        unreleased = {place: content for place, content in contents.items() if content not in _FREE}
        if any(_is_renewed(place, content) for place, content in unreleased.items()):
            return None
        try:
            buckets.create(_holders(path) / str(last + 1), _new_token())
        except FileExistsError:
            return None
        if path in unreleased:
            buckets.write(path, _RELEASED)  # which stops such a holder, if it was only cut off
        return _Lease(path, last + 1)

    def release(self) -> None:
        self._released.set()
        is_urgent = isinstance(sys.exception(), KeyboardInterrupt)
        with suppress(OSError):  # the server may be down or silent. The lease then expires by itself.
            self._holding.result(_SECONDS_FOR_A_RELEASE_AFTER_CTRL_C if is_urgent else SECONDS_BETWEEN_RENEWALS)

    def _hold(self) -> None:
        own = _holders(self._path) / str(self.lease)
        while not self._released.wait(SECONDS_BETWEEN_RENEWALS):
            with suppress(OSError):  # a save reports a server that is down
                buckets.write(own, _new_token())
        buckets.write(own, _RELEASED)


def _holders(path: Path) -> Path:
    return path.with_name(f"{path.name}-holders")


def _new_token() -> bytes:
    return uuid.uuid4().hex.encode()


def _is_renewed(place: Path, seen: bytes | None) -> bool:
    """Watches a holder's object until it changes, or for as long as a living holder could stay silent."""
    for _ in range(_LOOKS_PER_RENEWAL * _RENEWALS_MISSED_BY_THE_DEAD):
        time.sleep(SECONDS_BETWEEN_RENEWALS / _LOOKS_PER_RENEWAL)
        if (now := buckets.read_if_there(place)) != seen:
            return now not in _FREE
    return False
