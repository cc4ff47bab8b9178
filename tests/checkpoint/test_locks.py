"""Seeing whether a run on a disk is held, and which errors of a bucket's client are refusals."""

import os
import subprocess
import sys

import filelock
import pytest
from helpers import environment

from nnxfit._base import buckets
from nnxfit._store import locks

HOLDER = """
import os, sys, pathlib
from nnxfit._store import locks
lock = locks.lock_run(pathlib.Path(sys.argv[1]))
assert locks.is_held(pathlib.Path(sys.argv[1])) and "jax" not in sys.modules
if not os.fork():
    print("a worker that outlives its parent", flush=True)
sys.stdin.read()
"""


def test_a_run_is_held_from_its_lock_to_its_release(tmp_path, monkeypatch):
    monkeypatch.setattr(locks, "_linux_lists_a_flock", lambda file: False)  # as for a holder in another container
    assert locks.is_held(tmp_path) is False and locks.is_held(tmp_path / "gone") is None
    assert not list(tmp_path.iterdir())
    lock = locks.lock_run(tmp_path)
    assert locks.is_held(tmp_path) and locks.is_held(tmp_path) and locks.try_lock(tmp_path / ".lock") is None
    assert locks.is_held(tmp_path)
    lock.release()
    assert locks.is_held(tmp_path) is False


@pytest.mark.skipif(not os.path.exists("/proc/locks"), reason="needs Linux's list of locks")
def test_a_holder_of_an_earlier_release_is_seen(tmp_path):
    with filelock.FileLock(tmp_path / ".lock"):
        assert locks.is_held(tmp_path)
    assert locks.is_held(tmp_path) is False


def test_looking_takes_no_lock(tmp_path):
    locks.lock_run(tmp_path).release()
    events = []

    def try_to_start(frame, event, argument):
        if event == "c_return":
            events.append(lock := locks.try_lock(tmp_path / ".lock"))
            lock and lock.release()

    sys.setprofile(try_to_start)
    try:
        held = locks.is_held(tmp_path)
    finally:
        sys.setprofile(None)
    assert held is False and events and all(events)


def test_a_killed_holder_is_gone_although_its_forked_worker_lives(tmp_path, monkeypatch):
    monkeypatch.setattr(locks, "_linux_lists_a_flock", lambda file: False)
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", HOLDER, tmp_path], env=environment(), **pipes) as holder:
        assert holder.stdout.readline() and locks.is_held(tmp_path)
        holder.kill()
        holder.wait()
        assert locks.is_held(tmp_path) is False


def test_the_refusals_of_gcsfs_and_of_missing_credentials_are_known():
    from botocore.exceptions import NoCredentialsError

    class HttpError(Exception):
        def __init__(self, code):
            self.code = code

    def wrapped(cause):
        error = OSError("Could not write")
        error.__cause__ = cause
        return error

    refusals = [OSError("Forbidden: b/runs/o\nno access"), ValueError("Bad Request: b"), HttpError(401)]
    assert all(buckets.is_refusal(wrapped(error)) for error in [*refusals, NoCredentialsError()])
    outages = [HttpError(503), HttpError(429), ConnectionResetError(), TimeoutError(), OSError("0 did not arrive")]
    assert not any(buckets.is_refusal(wrapped(error)) for error in outages)
