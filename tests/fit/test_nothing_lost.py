"""A run's history, labels and weights stay true through moves, changes of settings and signals."""

import json
import multiprocessing
import shutil
import signal
import subprocess
import sys
import threading
from pathlib import Path

import jax.numpy as jnp
import optax
import pytest
from helpers import (
    Net,
    assert_same,
    bare_fit,
    blobs,
    checkpoints,
    environment,
    in_batches,
    plain_loop,
    quiet_fit,
    scalars,
)

import nnxfit
from nnxfit import Callback, Checkpoint, Evaluate, load_run

DATA = blobs(48)
BATCHES = in_batches(DATA)


def train(optimizer=None, epochs=2, data=BATCHES, **changes):
    return quiet_fit(Net(), data, DATA, optimizer or optax.sgd(0.1), num_epochs=epochs, **{"resume": True} | changes)


def rates(run):
    return [row["train/learning_rate"] for row in run.history]


@pytest.mark.parametrize("from_the_release", [False, True])
def test_moving_the_checkpoints_loses_no_history(from_the_release):
    first = train(resume=False)
    logged = (first.log_dir / "metrics.jsonl").read_text()
    if from_the_release:  # which kept the history with the logs alone
        (first.ckpt_dir / "metrics.jsonl").unlink()
    shutil.move("checkpoints", "disk/checkpoints")
    assert from_the_release or load_run("disk/checkpoints").history == first.history
    with pytest.warns(UserWarning, match="gets its best one"):
        assert train(ckpt_dir="disk/checkpoints").history == first.history
    assert (first.log_dir / "metrics.jsonl").read_text() == logged


def test_deleted_logs_are_written_again():
    train(hparams={"a": 1})
    shutil.rmtree("logs")
    run = train(epochs=3, hparams={"a": 1})
    assert [step for step, _ in scalars(run.log_dir)["test/loss"]] == [3, 6, 9]
    delete = Callback(lambda run: run.step == 12 and shutil.rmtree("logs"), every=1)
    run = train(epochs=5, hparams={"a": 1}, callbacks=[delete])
    assert load_run("logs").history == run.history and len(run.history) == 5
    assert json.loads((run.log_dir / "hparams.json").read_text()) == {"a": 1}


def test_a_finished_run_whose_model_is_gone_is_refused():
    shutil.rmtree(train(resume=False).best.path)
    with pytest.raises(FileNotFoundError, match="no model of it is left"):
        train()


@pytest.mark.slow
def test_old_weights_never_get_new_hparams():
    def label(run):
        return json.loads((run.log_dir / "hparams.json").read_text())

    first = train(optax.sgd(lambda _: 0.1), hparams={"lr": 0.1, "width": 8})
    with pytest.warns(UserWarning, match="nothing is trained with the new") as said:
        again = train(optax.sgd(lambda _: 0.5), hparams={"lr": 0.5, "width": 8})
    assert len(said) == 2 and label(again) == {"lr": 0.1, "width": 8}
    assert_same(again.model, first.model)
    with pytest.warns(UserWarning, match="lr was 0.1 and is 0.5"):
        longer = train(optax.sgd(lambda _: 0.5), 3, hparams={"lr": 0.5, "width": 8})
    assert label(longer) == {"lr": 0.1, "width": 8, "from step 6": {"lr": 0.5}}
    assert rates(longer) == pytest.approx([0.1, 0.1, 0.5])
    assert label(train(optax.sgd(lambda _: 0.5), 4, hparams={"lr": 0.5, "width": 8})) == label(longer)


@pytest.mark.slow
@pytest.mark.filterwarnings("error::UserWarning")
def test_an_injected_rate_changes_when_the_script_does_and_not_otherwise():
    def halve(run):
        run.optimizer.opt_state.hyperparams["learning_rate"][...] *= 0.5

    def injected(rate):
        return optax.inject_hyperparams(optax.sgd)(rate, momentum=optax.linear_schedule(0.5, 0.9, 20))

    train(injected(0.2), 1, callbacks=[Callback(halve, every=1)])
    train(injected(0.2), 2)
    with pytest.warns(UserWarning, match="learning_rate was 0.1 and is 0.3"):
        train(injected(0.3), 3)
    assert rates(train(injected(0.3), 4)) == pytest.approx([0.2, 0.1, 0.3, 0.3])


@pytest.mark.slow
@pytest.mark.parametrize("advice", [optax.sgd(0.01), optax.chain(optax.clip_by_global_norm(1), optax.adam(0.01))])
def test_after_a_divergence_the_advice_works(advice):
    with pytest.raises(FloatingPointError, match="Lower the learning rate, clip gradients"):
        train(optax.sgd(lambda step: jnp.where(step < 4, 0.1, jnp.inf)), 3, callbacks=[Checkpoint(every=1)])
    with pytest.warns(UserWarning, match="had diverged, and goes on from step 3"):
        run = train(advice, 3)
    plain = Net()
    plain_loop(plain, optax.sgd(0.1), BATCHES)
    plain_loop(plain, advice, BATCHES * 2)
    assert_same(run.model, plain, 1e-5)
    assert len(checkpoints("checkpoints")) == 1 and run.status == "finished"


def test_metric_names_never_collide():
    def eval_step(model, batch):
        return {"loss": 1.0, "a": {"b": 2.0}, "a/b": 3.0, "c/loss": 4.0}

    log = Callback(lambda run: run.log({"test/loss": 6, "train/examples_per_second": 7, "\n": 8, r"\n": 9}), every=1)
    other = Evaluate(DATA, lambda model, batch: {"loss": 5.0}, every=1, name="test/c")
    with pytest.warns(UserWarning, match="Two metrics are named"):
        run = train(epochs=1, eval_step=eval_step, callbacks=[other, log])
    assert set(range(1, 10)) <= set(run.history[0].values()) and (run.best.metric, run.best.value) == ("test/loss", 1)
    series = scalars(run.log_dir)
    assert all(len(points) == 1 for name, points in series.items() if not name.startswith("live/"))
    assert set(range(1, 10)) <= {points[0][1] for points in series.values()}


def test_a_callback_never_writes_into_the_series_of_a_step_or_of_another_callback():
    def logging(value):
        return Callback(lambda run: run.log({"test/loss": -1, "x": value}), every=1)

    with pytest.warns(UserWarning, match="Two metrics are named"):
        run = train(epochs=4, eval_freq=2, best=nnxfit.Best("loss"), callbacks=[logging(1), logging(2)])
    assert [row["epoch"] for row in run.history if row.get("test/loss", 0) > 0] == [2, 4] and run.best.value > 0
    assert all((row["x"], row["x'"], row["test/loss'"]) == (1, 2, -1) for row in run.history)


def test_after_a_signal_no_loader_is_waited_on_and_no_error_is_swallowed():
    def terminate(run):
        signal.raise_signal(signal.SIGTERM)

    epochs = []

    def loader():
        epochs.append(1)
        return iter(BATCHES)

    with pytest.raises(SystemExit):
        train(data=loader, callbacks=[Callback(terminate, every=1)])
    assert epochs == [1]
    with pytest.raises(KeyError):
        train(log_name="bug", callbacks=[Callback(lambda run: terminate(run) or {}["x"], every=1)])


@pytest.mark.slow
@pytest.mark.parametrize("hangs_in", ["training", "scoring"])
def test_a_hung_loader_can_be_interrupted_and_the_run_resumes(hangs_in):
    calls = []

    def loader():
        calls.append(1)
        if len(calls) == 3:
            threading.Timer(0.2, signal.pthread_kill, (threading.main_thread().ident, signal.SIGTERM)).start()
            assert threading.Event().wait(60)
        return iter(BATCHES)

    def run(**changes):
        data = (loader, BATCHES) if hangs_in == "training" else (BATCHES, loader)
        return quiet_fit(Net(), *data, optax.sgd(0.1), num_epochs=4, resume=True, **changes)

    with pytest.raises(SystemExit, match="143"):
        run()
    assert load_run("checkpoints").status == "interrupted" and list(Path().glob("checkpoints/*/resume-*"))
    resumed, unbroken = run(), run(log_name="unbroken")
    assert_same(resumed.model, unbroken.model)
    assert resumed.history == unbroken.history


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_worker_can_be_terminated():
    codes = []

    def start_and_end_a_worker(run):
        context = multiprocessing.get_context("fork")
        ready = context.Event()
        worker = context.Process(target=lambda: ready.set() or threading.Event().wait(20))
        worker.start()
        ready.wait()
        worker.terminate()
        worker.join()
        codes.append(worker.exitcode)

    bare_fit(Net(), DATA, num_epochs=1, callbacks=[Callback(start_and_end_a_worker, every=1)])
    assert codes == [-signal.SIGTERM]


@pytest.mark.lower_bounds
@pytest.mark.slow
def test_sigterm_to_the_whole_process_group_saves_and_exits_with_143():
    pytest.importorskip("torch")
    script = """
import os, signal, time, torch
from helpers import *
def end_all(run):
    os.killpg(0, signal.SIGTERM)
    time.sleep(0.5)
loader = torch.utils.data.DataLoader(list(zip(*blobs(4000))), 8, num_workers=2)
quiet_fit(Net(), loader, callbacks=[nnxfit.Callback(end_all, every=nnxfit.Period(steps=20))], steps_per_call=2)
"""
    done = subprocess.run([sys.executable, "-c", script], env=environment(), start_new_session=True, timeout=200)
    assert done.returncode == 143 and checkpoints(nnxfit.load_run("checkpoints").ckpt_dir) == ["resume-00000020"]
