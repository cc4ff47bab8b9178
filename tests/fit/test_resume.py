import json
import os
import resource
import shutil
import signal
import threading
from pathlib import Path
from types import SimpleNamespace

import grain
import jax
import numpy as np
import optax
import pytest
from flax import nnx
from helpers import (
    ROOT,
    Crash,
    Net,
    assert_same,
    blobs,
    checkpoints,
    compilations,
    crash_at,
    in_batches,
    objective,
    python,
    quiet_fit,
    scalars,
    weights,
)

from nnxfit import Best, Callback, Checkpoint, EarlyStop, Period, gradient_step, load_ckpt, load_run, metrics
from nnxfit._base.period import Progress
from nnxfit._run import checkpointer

DATA, TEST = blobs(50), blobs(30, seed=1)


def train(*callbacks, name="run", data=DATA, model=None, **changes):
    arguments = {
        "num_epochs": 4,
        "batch_size": 8,
        "eval_freq": Period(steps=5),
        "best": Best("loss", keep=2),
        "resume": True,
    }
    arguments["optimizer"] = optax.adam(0.05)
    model = model or Net(stateful=True)
    return quiet_fit(model, data, TEST, log_name=name, callbacks=callbacks, **arguments | changes)


def assert_same_run(resumed, unbroken):
    assert_same((resumed.model, resumed.optimizer), (unbroken.model, unbroken.optimizer))
    assert resumed.history == unbroken.history == load_run(resumed.log_dir).history
    assert (resumed.status, resumed.best.value, resumed.best.step) == (
        unbroken.status,
        unbroken.best.value,
        unbroken.best.step,
    )
    assert [p.name for p in sorted(resumed.ckpt_dir.glob("best*"))] == [
        p.name for p in sorted(unbroken.ckpt_dir.glob("best*"))
    ]
    assert_same(load_ckpt(Net(stateful=True), resumed.ckpt_dir), load_ckpt(Net(stateful=True), unbroken.ckpt_dir))
    assert scalars(resumed.log_dir)["train/loss"] == scalars(unbroken.log_dir)["train/loss"]


def send(number, step):
    return Callback(lambda run: run.step == step and os.kill(os.getpid(), number), every=Period(steps=step))


@pytest.mark.slow
@pytest.mark.parametrize("step", [3, 7, 10, 28], ids=["mid-epoch", "epoch's end", "evaluation", "last step"])
def test_a_failing_callback_leaves_a_run_that_resumes_bit_for_bit(step):
    with pytest.raises(Crash):
        train(crash_at(step))
    assert load_run("logs").status == "failed"
    assert_same_run(train(), train(name="unbroken"))


@pytest.mark.lower_bounds
@pytest.mark.parametrize(("number", "raised"), [(signal.SIGTERM, SystemExit), (signal.SIGINT, KeyboardInterrupt)])
@pytest.mark.slow
def test_a_signal_saves_and_then_ends_as_it_would_have(number, raised):
    handlers, model = [signal.getsignal(n) for n in (signal.SIGTERM, signal.SIGINT)], Net(stateful=True)
    with pytest.raises(raised) as caught:
        train(send(number, 11), model=model, resume=False)
    assert getattr(caught.value, "code", 143) == 143
    assert [signal.getsignal(n) for n in (signal.SIGTERM, signal.SIGINT)] == handlers
    assert load_run("checkpoints").status == "interrupted"
    assert_same(model, load_ckpt(Net(stateful=True), which="last"))
    assert_same_run(train(), train(name="unbroken"))


@pytest.mark.slow
def test_the_programs_own_handler_gets_the_signal_after_the_save():
    found = []
    earlier = signal.signal(signal.SIGTERM, lambda *_: found.extend(Path().glob("checkpoints/*/resume-*")))
    try:
        assert train(send(signal.SIGTERM, 3)).status == "interrupted"
    finally:
        signal.signal(signal.SIGTERM, earlier)
    assert len(found) == 1


@pytest.mark.slow
def test_off_the_main_thread():
    runs = []
    thread = threading.Thread(target=lambda: runs.append(train()))
    thread.start()
    thread.join()
    assert_same_run(runs[0], train(name="main"))


class Flaky:
    """Examples that count their reads, and can fail at one."""

    def __init__(self, fail_at=None):
        self.reads, self.fail_at = 0, fail_at

    def __len__(self):
        return len(DATA[0])

    def __getitem__(self, i):
        self.reads += 1
        if self.reads == self.fail_at:
            raise Crash
        return DATA[0][i], DATA[1][i]


@pytest.mark.slow
@pytest.mark.parametrize("form", ["examples", "grain"])
def test_a_failing_loader_resumes_without_replay(form):
    def run(examples, **changes):
        if form == "examples":
            return train(data=examples, **changes)
        one_by_one = grain.ReadOptions(num_threads=0, prefetch_buffer_size=0)
        stream = grain.MapDataset.source(examples).shuffle(1).repeat(4).to_iter_dataset(one_by_one)
        return train(data=stream, num_epochs=1, **changes)

    with pytest.raises(Crash):
        run(Flaky(fail_at=150))
    done, rest, whole = (
        json.loads((load_run("logs").log_dir / "run.json").read_text())["done"]["samples"],
        Flaky(),
        Flaky(),
    )
    assert 130 < done < 150
    assert_same_run(run(rest), run(whole, name="unbroken"))
    assert rest.reads <= whole.reads - done + 8  # one batch is read to learn its shape


@pytest.mark.slow
def test_a_stream_that_cannot_seek_is_replayed_with_one_warning():
    stream = {"data": lambda: iter(in_batches(DATA, 8)), "batch_size": None}
    with pytest.raises(Crash):
        train(crash_at(10), **stream)
    with pytest.warns(UserWarning, match="3 batches of epoch 2 are read again") as said:
        resumed = train(**stream)
    assert len([w for w in said if w.category is UserWarning]) == 1
    assert_same_run(resumed, train(name="unbroken", **stream))


@pytest.mark.slow
def test_a_list_with_empty_batches_resumes_in_the_right_place():
    batches = in_batches(DATA, 8)
    batches.insert(1, (DATA[0][:0], DATA[1][:0]))
    with pytest.raises(Crash):
        train(crash_at(3), data=batches, batch_size=None)
    assert_same_run(train(data=batches, batch_size=None), train(name="unbroken", data=batches, batch_size=None))


@pytest.mark.slow
def test_patience_callback_state_and_partial_metric_objects_are_kept():
    class Counter:
        def __init__(self):
            self.state = {"calls": 0, 3: (np.zeros(2, np.float16), [None, "a"])}

        def __call__(self, run):
            self.state["calls"] += 1
            run.log(calls=self.state["calls"])

        def state_dict(self):
            return self.state

        def load_state_dict(self, state):
            assert state[3][0].dtype == np.float16 and state[3][1] == [None, "a"]
            self.state = state

    def spread(model, batch, clock):
        return objective(model, batch, clock), {"x": metrics.tally(nnx.metrics.Welford(), values=batch[0])}

    def run(*more, **changes):
        stop = EarlyStop(patience=Period(steps=15), min_delta=10)
        return train(
            stop, Callback(Counter(), every=Period(steps=3)), *more, train_step=gradient_step(spread), **changes
        )

    with pytest.raises(Crash):
        run(crash_at(12))
    resumed = run()
    assert (resumed.status, resumed.step, resumed.metrics["calls"]) == ("stopped", 20, 6)
    assert_same_run(resumed, run(name="unbroken"))
    assert run().step == 20


@pytest.mark.slow
def test_a_finished_run_returns_at_once_and_more_epochs_extend_it():
    first = train(num_epochs=2, eval_freq=1)
    with compilations() as compiled:
        assert_same_run(train(num_epochs=2, eval_freq=1), first)
    assert "jit(nnxfit_steps)" not in compiled
    extended = train(eval_freq=1)
    assert extended.ckpt_dir == first.ckpt_dir
    assert_same_run(extended, train(name="unbroken", eval_freq=1))


@pytest.mark.slow
def test_a_best_from_beyond_the_resume_point_stays_until_it_is_beaten():
    def run(slope, **changes):
        tx = optax.sgd(lambda step: slope * 0.05 + 0.0 * step)
        return train(Checkpoint(every=1), model=Net(), optimizer=tx, best=Best("loss"), **changes)

    first = run(1, until=Period(steps=13), resume=False)
    best = weights(load_ckpt(Net()))
    with pytest.warns(UserWarning, match="goes back to step-00000007"):
        worse = run(-1)
    assert first.best.step == 13 and worse.best == first.best and worse.step == 28
    assert_same(load_ckpt(Net()), best)


@pytest.mark.slow
def test_a_changed_metric_is_refused():
    train(num_epochs=1, best=None)
    with pytest.raises(ValueError, match="kept its best models by 'test/accuracy'"):
        train(best=None, eval_step=lambda model, batch: {"top1": 1.0})


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:train_ds cannot seek")
def test_a_loader_whose_batch_sizes_vary_resumes():
    batches = [blobs(size) for size in (8, 5, 2)]
    train(data=lambda: iter(batches), batch_size=None, num_epochs=1)
    assert train(data=lambda: reversed(batches), batch_size=None).step == 12


def test_another_device_kind_or_determinism_flag_gives_a_warning(monkeypatch):
    train(num_epochs=1)
    monkeypatch.setenv("XLA_FLAGS", "--xla_dump_to=ignored --xla_gpu_deterministic_ops=true")
    monkeypatch.setattr(type(jax.devices()[0]), "device_kind", "another")
    expected = "device kind was cpu and is another, and its determinism in XLA_FLAGS was not set and is --xla_gpu_det"
    with pytest.warns(UserWarning, match=expected):
        train(num_epochs=2)


@pytest.mark.slow
def test_a_lower_budget_ends_the_run_where_it_is():
    with pytest.raises(SystemExit):
        train(send(signal.SIGTERM, 13))
    stopped_at = load_run("checkpoints").step  # the signal is heard at once if the loop is about to read a block
    run = train(num_epochs=1)
    assert (run.status, run.step) == ("finished", stopped_at) and stopped_at in (13, 14)
    assert [row["step"] for row in load_run(run.log_dir).history] == [5, 7, 10, stopped_at]
    assert "test/loss" in run.history[-1]


def test_a_run_that_finished_without_a_resume_point_gives_its_best_and_cannot_be_extended():
    first = train(resume=False)
    with pytest.warns(UserWarning, match="gets its best one"):
        again = train()
    assert (again.history, again.best) == (first.history, first.best)
    assert_same(again.model, load_ckpt(Net(stateful=True)))
    with pytest.raises(ValueError, match="cannot be extended"):
        train(num_epochs=5)
    assert len(checkpoints(first.ckpt_dir)) == 2


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (
            lambda: {"model": Net(stateful=True, width=9)},
            r"model/head/kernel is \(8, 3\) in the checkpoint and \(9, 3\) in the model",
        ),
        (lambda: {"optimizer": optax.sgd(0.05)}, "optimizer had scale_by_adam"),
        (lambda: {"optimizer": optax.nadam(0.05)}, "nesterov=False.*nesterov=True"),
        (lambda: {"batch_size": 10}, "batch size was 8 and is 10"),
        (lambda: {"data": blobs(51)}, "data length was 50 and is 51"),
        (lambda: {"seed": 1}, "seed was 0 and is 1"),
    ],
)
def test_another_job_is_refused_with_the_difference(changes, message):
    folder = train(num_epochs=1).ckpt_dir
    before = {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}
    with pytest.raises(ValueError, match=message):
        train(**changes())
    assert {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()} == before


def damage(point):
    largest = max((p for p in point.glob("*/0*")), key=lambda p: p.stat().st_size)
    largest.write_bytes(largest.read_bytes()[:-9])


@pytest.mark.slow
def test_a_damaged_point_falls_back_to_the_one_before_and_logs_each_step_once():
    with pytest.raises(Crash):
        train(Checkpoint(every=Period(steps=9)), crash_at(16))
    folder = load_run("checkpoints").ckpt_dir
    damage(folder / "resume-00000016")
    with pytest.warns(UserWarning, match="truncated.*Falling back to the earlier step-00000009"):
        resumed = train()
    assert_same_run(resumed, train(name="unbroken"))


def test_with_every_point_damaged_nothing_starts_over_silently():
    damage(train(num_epochs=1).ckpt_dir / "resume-00000007")
    with pytest.raises(ValueError, match="no undamaged earlier one"):
        train()


def test_resume_points_come_by_the_clock_and_go_when_a_default_run_ends(monkeypatch):
    monkeypatch.setattr(checkpointer, "RESUME_PERIOD", Period(seconds=1e-6))
    seen = set()
    look = Callback(lambda run: run.best and seen.update(run.ckpt_dir.glob("resume-*")), every=1)
    run = train(look, resume=False, best=None)
    assert seen and checkpoints(run.ckpt_dir) == [run.best.path.name]


def test_slow_saves_are_spaced_to_a_small_share_of_the_run():
    now, saved = [0.0], []

    class Slow(checkpointer.Checkpointer):
        def _save(self, kind, keep, snapshot):
            saved.append(now[0])
            now[0] += 4

    saver = Slow(
        store=SimpleNamespace(ckpt_dir=Path()),
        best=None,
        copier=None,
        identity=dict,
        periodic=None,
        keeps_last=False,
        clock=lambda: now[0],
    )
    while now[0] < 3000:
        now[0] += 30
        saver.save_if_due(Progress(seconds=now[0] - 30), Progress(seconds=now[0]), None, is_last=False)
    assert 0.02 < 4 * len(saved) / now[0] < 0.05


@pytest.mark.slow
def test_a_full_disk_is_raised_and_damages_nothing():
    wide = {"best": None, "log_dir": None}
    first = train(model=Net(stateful=True, width=4000), num_epochs=1, **wide)
    best = weights(load_ckpt(Net(stateful=True, width=4000)))
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, limits[1]))
    try:
        with pytest.raises(OSError, match="Could not write a checkpoint"):
            train(model=Net(stateful=True, width=4000), **wide)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert_same(load_ckpt(Net(stateful=True, width=4000)), best)
    assert checkpoints(first.ckpt_dir) == [first.best.path.name, "resume-00000007"]
    assert train(model=Net(stateful=True, width=4000), **wide).step == 28


@pytest.mark.lower_bounds
def test_a_run_in_progress_cannot_be_taken_by_another():
    def intrude(run):
        with pytest.raises(RuntimeError, match="locked"):
            train()
        run.log(refused=1)

    assert train(Callback(intrude, every=4)).metrics["refused"] == 1


def test_a_moved_project_resumes_and_reopens():
    with pytest.raises(Crash):
        train(crash_at(10), ckpt_dir="old/c", log_dir="old/l")
    shutil.move("old", "new")
    resumed = train(ckpt_dir="new/c", log_dir="new/l")
    reopened = load_run("new/l")
    assert (reopened.best, reopened.history, reopened.metrics) == (resumed.best, resumed.history, resumed.metrics)
    assert [
        json.loads(line) for line in (resumed.log_dir / "metrics.jsonl").read_text().splitlines()
    ] == resumed.history


@pytest.mark.slow
@pytest.mark.parametrize("model", ["mlp", pytest.param("conv", marks=pytest.mark.release)])
def test_killed_processes_resume_bit_for_bit(model):
    assert "4 kills" in python(ROOT / "tests/fit/kills.py", "--kills", 4, "--model", model)
