"""Two real processes, with two devices each, against one process with one device."""

import contextlib
import pickle
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import tiny_llama
from engine.worker import DATA, SHARES, TEST, train, tuned_llama
from helpers import ROOT, assert_same, environment, in_batches, linear, python, weights
from s3_server import free_ports

import nnxfit

pytestmark = [
    pytest.mark.slow,
    pytest.mark.filterwarnings("ignore:The run's JAX version"),
    pytest.mark.xdist_group("processes"),
]


def launch(scenario, folder=Path()):
    (port,) = free_ports(1)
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


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    """What each process has found, what each has printed, and their folder."""
    folder = tmp_path_factory.mktemp("two")
    codes, outputs = launch("everything", folder)
    assert codes == [0, 0], outputs[0][-3000:] + outputs[1][-3000:]
    return [pickle.loads((folder / f"found{me}").read_bytes()) for me in range(2)], outputs, folder


def test_two_processes_do_what_one_does(job):
    (first, second), outputs, folder = job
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
        assert found["examples"]["reads"] <= 3 * 26 + 96  # its half of each epoch, and a first look
        assert found["equal shares"] == 5
    assert first["timed"] == second["timed"] and first["arrays"]["folder"] == second["arrays"]["folder"]
    assert "Finished" in outputs[0] and "epoch" not in outputs[1]
    assert len(list(folder.glob("logs/arrays*/events*"))) == 1


def test_global_arrays_train_as_their_rows_do(job):
    assert_like(job[0][0]["global batches"], train("global", in_batches(DATA)[:3]))


def test_every_example_is_used_once_or_the_data_is_refused(job):
    for found in job[0]:
        rows = found["rows"]
        for name in ("sorted shares", "the same", "stated shares", "stated same"):
            assert rows[name] == [1] * 96, name
        assert rows["arrays"] == [2] * 47 + [1, 1] + [0] * 47
        assert rows["list"] == [16] + [0] * 7 + [1] * 88
        assert "Cannot tell whether" in rows["augmented"] and "own_share" in rows["augmented"]
        assert "now their batches differ" in rows["stream"]


def test_draws_follow_the_weights_with_the_same_data_and_with_shares(job):
    (alone,) = nnxfit.data.Batches(np.arange(96), 96, weights=1 - np.arange(96) % 2, seed=0)
    for found in (each["weights"] for each in job[0]):
        assert found["same"].tolist() == np.bincount(alone, minlength=96).tolist()
        first, second = found["shares"].reshape(2, 48)
        assert first[::2].sum() == second[::2].sum() == 48 and first.tolist() != second.tolist()
        assert "mean weights differ" in found["uneven"]


@pytest.mark.release
def test_two_processes_tune_a_sharded_language_model_on_packed_rows_as_one_does():
    folder = tiny_llama.write()
    history, text = tuned_llama(folder)
    expected = nnxfit.models.pretrained("adapter")
    codes, outputs = launch("language model")
    assert codes == [0, 0], outputs
    for me in range(2):
        assert pickle.loads(Path(f"found{me}").read_bytes()) == ([pytest.approx(history[0], rel=1e-4)], text)
    assert_same(nnxfit.models.pretrained("adapter"), expected, 1e-4)


def test_one_bad_example_stops_both_with_a_point_that_resumes_bit_for_bit(job):
    assert 12 <= job[0][0]["bad"]["stopped at"] < 18
    assert sorted(found["bad"]["error"].partition(":")[0] for found in job[0]) == ["OSError", "PeerError"]
    for found in job[0]:
        bad = found["bad"]
        assert "this image is corrupt" in bad["error"] and "7" in bad["label"]
        assert bad["resumed"]["history"] == bad["unbroken"]["history"]
        assert_same(bad["resumed"]["weights"], bad["unbroken"]["weights"])
        assert found["NaN"].startswith("Diverged")
    assert list(job[2].glob("checkpoints/label*/resume-00000001"))


def test_a_failed_write_that_one_process_waits_for_stops_both_and_the_run_resumes(job):
    for found in job[0]:
        assert "No space left" in found["failed write"]["error"]
        assert found["failed write"]["resumed"]["history"] == found["arrays"]["history"]


def test_each_process_writes_and_reads_only_its_shards_and_one_device_loads_them(job):
    for found, own in zip(job[0], ([0, 1], [2, 3]), strict=True):
        assert found["files"]["written"] == [(0, i) for i in own]
        assert found["files"]["read"] == [f"kernel/0.{i}" for i in own]
        assert "kernel/0.3 has changed" in found["files"]["damage"]
    assert_same(nnxfit.load_ckpt(linear(64, 256, seed=1), job[2] / "sharded"), linear(64, 256))


def test_sigterm_to_one_stops_both_at_one_step_and_one_process_resumes():
    codes, outputs = launch("SIGTERM")
    assert codes == [143, 143], outputs
    step = nnxfit.load_run("checkpoints").step
    assert Path("step0").read_text() == Path("step1").read_text() == str(step) and 7 <= step < 800
    epochs = step // 4 + 2
    resumed, unbroken = train("broken", num_epochs=epochs), train("unbroken", num_epochs=epochs)
    assert_like({"history": resumed.history, "weights": weights(resumed.model)}, unbroken)


def test_a_second_job_with_the_same_compilation_cache_and_no_coordinator_does_not_hang(monkeypatch):
    monkeypatch.setenv("JAX_COMPILATION_CACHE_DIR", str(Path("cache").resolve()))
    for folder in map(Path, ("first", "second")):
        folder.mkdir()
        codes, outputs = launch("SIGTERM", folder)
        assert codes == [143, 143] and "compilation cache" in outputs[0]
        assert list(folder.glob("checkpoints/*/resume-*/nnxfit.json"))
        monkeypatch.setenv("WITHOUT_THE_COORDINATOR", "1")
    assert not list(Path("cache").glob("*nnxfit_steps*"))


def test_a_killed_worker_fails_the_other_and_the_run_resumes():
    codes, _ = launch("SIGKILL")
    assert codes[1] == -signal.SIGKILL and codes[0] != 0
    folder = nnxfit.load_run("checkpoints").ckpt_dir
    resumed = train("broken")
    assert resumed.ckpt_dir == folder
    assert_like({"history": resumed.history, "weights": weights(resumed.model)}, train("unbroken"))


PREEMPTED = """
import os, signal, sys, time
import jax
address = f"127.0.0.1:{sys.argv[1]}"
jax.distributed.initialize(address, 1, 0, coordinator_bind_address=address, cluster_detection_method="deactivate")
from helpers import bare_fit, blobs, cross_entropy, linear
from jax.experimental.multihost_utils import reached_preemption_sync_point

def loss(logits, labels):
    os.kill(os.getpid(), signal.SIGTERM)
    return cross_entropy(logits, labels)

try:
    bare_fit(linear(), blobs(), loss_fn=loss, num_epochs=10**6)
except SystemExit as exit:
    print(exit.code, any(time.sleep(0.1) or reached_preemption_sync_point(i) for i in range(200)))
os.kill(os.getpid(), signal.SIGTERM)
print("still alive")
"""


def test_sigterm_during_tracing_is_heard_by_fit_and_by_jax_whose_handler_stays():
    assert python("-c", PREEMPTED, *free_ports(1)).splitlines() == ["143 True", "still alive"]
