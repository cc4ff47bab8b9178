"""Two real processes, with two devices each, against one process with one device."""

import contextlib
import pickle
import signal
import socket
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from engine.worker import DATA, SHARES, TEST, train
from helpers import ROOT, assert_same, environment, in_batches, weights

import nnxfit

pytestmark = pytest.mark.filterwarnings("ignore:The run's JAX version")


def launch(scenario, folder=Path()):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    with contextlib.ExitStack() as stack:
        workers = []
        for me in range(2):
            command = [sys.executable, ROOT / "tests/engine/worker.py", str(port), str(me), scenario]
            output = stack.enter_context(open(folder / f"output{me}", "w"))
            workers.append(
                subprocess.Popen(
                    command, cwd=folder, env=environment(JAX_NUM_CPU_DEVICES="2"), stdout=output, stderr=output
                )
            )
            stack.callback(workers[-1].kill)
        return [worker.wait(300) for worker in workers], [(folder / f"output{me}").read_text() for me in range(2)]


def assert_like(found, expected):
    assert found["history"] == [pytest.approx(row, rel=1e-4) for row in expected.history]
    assert_same(found["weights"], weights(expected.model), 1e-4)


def test_two_processes_do_what_one_does():
    folder = Path("two")
    folder.mkdir()
    codes, outputs = launch("everything", folder)
    assert codes == [0, 0], outputs[0][-3000:] + outputs[1][-3000:]
    first, second = (pickle.loads((folder / f"found{me}").read_bytes()) for me in range(2))

    arrays, stream = train("arrays"), train("stream", in_batches(DATA))
    joined = [
        tuple(np.concatenate(fields) for fields in zip(*(s[i] for s in SHARES if i < len(s)), strict=True))
        for i in range(5)
    ]
    shares = train("shares", joined)
    arrays.model.eval()
    for found in (first, second):
        for name, expected in {"arrays": arrays, "examples": arrays, "same stream": stream, "shares": shares}.items():
            assert_like(found[name], expected)
        assert found["fsdp"]["history"] == [pytest.approx(row, rel=1e-4) for row in arrays.history]
        np.testing.assert_allclose(found["fsdp"]["predictions"], arrays.model(TEST[0]), atol=1e-4)
        assert "disagree on batch_size: process 0 has 16 and process 1 has 17" in found["batch size"]
        assert "disagree on the model's initial state" in found["seed"]
        assert "ZeroDivisionError" in found["crash"]
        assert found["after crash"]["history"] == found["shares"]["history"]
        assert_same(found["after crash"]["weights"], found["shares"]["weights"])
        assert found["examples"]["reads"] <= 3 * 26 + 48  # its half of each epoch, and a first look
        assert found["equal shares"] == 5
    assert first["timed"] == second["timed"] and first["arrays"]["folder"] == second["arrays"]["folder"]
    assert "Finished" in outputs[0] and "epoch" not in outputs[1]
    assert len(list(folder.glob("logs/arrays*/events*"))) == 1


def test_sigterm_to_one_stops_both_at_one_step_and_one_process_resumes():
    codes, outputs = launch("SIGTERM")
    assert codes == [143, 143], outputs
    step = nnxfit.load_run("checkpoints").step
    assert Path("step0").read_text() == Path("step1").read_text() == str(step) and 7 <= step < 800
    epochs = step // 4 + 2
    resumed, unbroken = train("broken", num_epochs=epochs), train("unbroken", num_epochs=epochs)
    assert_like({"history": resumed.history, "weights": weights(resumed.model)}, unbroken)


def test_a_second_job_with_the_same_compilation_cache_does_not_hang(monkeypatch):
    monkeypatch.setenv("JAX_COMPILATION_CACHE_DIR", str(Path("cache").resolve()))
    for folder in map(Path, ("first", "second")):
        folder.mkdir()
        codes, outputs = launch("SIGTERM", folder)
        assert codes == [143, 143] and "compilation cache" in outputs[0]
    assert not list(Path("cache").glob("*nnxfit_steps*"))


def test_a_killed_worker_fails_the_other_and_the_run_resumes():
    codes, _ = launch("SIGKILL")
    assert codes[1] == -signal.SIGKILL and codes[0] != 0
    folder = nnxfit.load_run("checkpoints").ckpt_dir
    resumed = train("broken")
    assert resumed.ckpt_dir == folder
    assert_like({"history": resumed.history, "weights": weights(resumed.model)}, train("unbroken"))
