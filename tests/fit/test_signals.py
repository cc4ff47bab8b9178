"""A second Ctrl-C never waits, and a forked worker never has fit's handlers."""

import os
import signal
import subprocess
import sys
import threading

import pytest
from helpers import Net, bare_fit, blobs, environment, quiet_fit
from s3_server import free_ports

from nnxfit import Callback, Checkpoint, load_run
from nnxfit._store import writer

DATA = blobs(48)
# Each of these says when it has begun to wait, and then never ends.
HANGS = {
    "a save": "from nnxfit._store import writer; writer.write = hang",
    "the compiler": "jax.stages.Lowered.compile = hang",
}
JOB = """
import signal, threading
from helpers import *
signal.signal(signal.SIGINT, signal.default_int_handler)
def hang(*arguments, **options):
    print("waiting", flush=True)
    threading.Event().wait()
"""


@pytest.mark.slow
@pytest.mark.parametrize("wait", HANGS)
def test_a_second_ctrl_c_ends_the_process(wait):
    script = f"{JOB}{HANGS[wait]}\nquiet_fit(Net(), blobs(), blobs(), num_epochs=1)"
    with subprocess.Popen([sys.executable, "-c", script], stdout=subprocess.PIPE, env=environment()) as job:
        try:
            assert job.stdout.readline() == b"waiting\n"
            while not os.path.isdir("logs"):  # compiling starts before the run does
                assert job.poll() is None
            for _ in range(2):
                with pytest.raises(subprocess.TimeoutExpired):
                    job.wait(1.5)
                job.send_signal(signal.SIGINT)
            assert job.wait(30) == -signal.SIGINT
        finally:
            job.kill()


@pytest.mark.slow
def test_a_second_ctrl_c_ends_a_process_that_waits_for_another():
    (port,) = free_ports(1)
    script = f"""{JOB}
join_two_processes({port}, int(sys.argv[1]))
bare_fit(Net(), blobs(), callbacks=[nnxfit.Callback(hang if sys.argv[1] == "1" else id, every=1)])
"""
    jobs = [
        subprocess.Popen([sys.executable, "-c", script, str(me)], stdout=subprocess.PIPE, env=environment())
        for me in range(2)
    ]
    try:
        assert b"waiting\n" in iter(jobs[1].stdout.readline, b"")
        for _ in range(2):
            with pytest.raises(subprocess.TimeoutExpired):
                jobs[0].wait(2)
            jobs[0].send_signal(signal.SIGINT)
        assert jobs[0].wait(10) == -signal.SIGINT
    finally:
        for job in jobs:
            job.kill()
            job.communicate()


def test_a_second_ctrl_c_in_a_callback_still_saves_where_that_is_quick():
    def press_twice(run):
        assert run.best.path.is_dir()  # orbax is then imported
        signal.raise_signal(signal.SIGINT)
        signal.raise_signal(signal.SIGINT)

    with pytest.raises(KeyboardInterrupt):
        quiet_fit(Net(), DATA, DATA, num_epochs=3, callbacks=[Callback(press_twice, every=2)])
    run = load_run("checkpoints")
    assert run.status == "interrupted" and (run.ckpt_dir / "resume-00000002").is_dir()


@pytest.mark.slow
def test_a_save_that_a_second_ctrl_c_has_left_behind_commits_nothing(monkeypatch):
    write, go_on, ended = writer.write, threading.Event(), threading.Event()

    def late_write(*arguments, **options):
        for _ in range(2):
            go_on.wait(0.3)
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
        go_on.wait()
        try:
            write(*arguments, **options)
        finally:
            ended.set()

    monkeypatch.setattr(writer, "write", late_write)
    with pytest.raises(KeyboardInterrupt):
        quiet_fit(Net(), DATA, num_epochs=1, callbacks=[Checkpoint(every=1)])
    go_on.set()
    assert ended.wait(60)
    assert not list(load_run("checkpoints").ckpt_dir.glob("*-0*")) and load_run("checkpoints").status == "killed"


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_worker_that_is_terminated_just_after_the_fork_ends():
    endings = []

    def fork_and_terminate(run):
        for _ in range(20):
            if (pid := os.fork()) == 0:
                threading.Event().wait(2)
                os._exit(0)
            os.kill(pid, signal.SIGTERM)
            endings.append(os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))
        assert not signal.pthread_sigmask(signal.SIG_BLOCK, ())

    bare_fit(Net(), DATA, num_epochs=1, callbacks=[Callback(fork_and_terminate, every=1)])
    assert set(endings) == {-signal.SIGTERM}
