"""Weights that training leaves alone are stored once in a run, and each checkpoint is still whole."""

import os
import shutil
from pathlib import Path

import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
from flax import nnx
from helpers import Crash, Net, assert_same, blobs, crash_at, quiet_fit, weights

from nnxfit import Best, Callback, Checkpoint, Period, load_ckpt, optim
from nnxfit._store import writer

DATA = blobs()
HEAD = nnx.All(nnx.Param, lambda path, _: path[1] == 1)
KERNEL = "model.layers.0.head.kernel/0.0"


def build():
    return nnx.Sequential(Net(outputs=512, width=512), Net(inputs=512, width=2))


def train(*callbacks, tx=None, **changes):
    optimizer = nnx.Optimizer(model := build(), tx or optax.adam(0.01), wrt=HEAD)
    arguments = {"num_epochs": 4, "batch_size": 25, "best": Best("loss", keep=2), "resume": True, "log_dir": None}
    callbacks = [Checkpoint(every=1, keep=3), *callbacks]
    return quiet_fit(model, DATA, DATA, optimizer, callbacks=callbacks, **arguments | changes)


def share_of_the_model(run):
    sizes = {path.stat().st_ino: path.stat().st_size for path in run.ckpt_dir.rglob("*") if path.is_file()}
    return sum(sizes.values()) / sum(array.nbytes for array in weights(run.model).values())


@pytest.mark.slow
def test_a_resumed_run_holds_one_copy_and_a_checkpoint_copied_out_loads_with_orbax_alone():
    with pytest.raises(Crash):
        train(crash_at(5))
    run = train()
    assert len(list(run.ckpt_dir.glob("*-0*"))) == 7 and share_of_the_model(run) < 1.5
    best = weights(load_ckpt(build(), run.best.path))
    shutil.copytree(run.best.path, "alone")
    shutil.rmtree("checkpoints")
    assert_same(weights(load_ckpt(build(), "alone")), best)
    tree = ocp.StandardCheckpointer().restore(Path("alone").absolute())
    np.testing.assert_array_equal(tree["layers"]["0"]["head"]["kernel"], build().layers[0].head.kernel[...])


@pytest.mark.slow
def test_later_saves_neither_copy_nor_hash_frozen_weights(monkeypatch):
    hashed, sha256 = [], writer.hashlib.sha256
    monkeypatch.setattr(writer.hashlib, "sha256", lambda data=b"": hashed.append(len(data)) or sha256(data))
    train(Callback(lambda run: None, every=1), tx=optax.chain(optax.adam(0.01), optim.ema(0.9)))
    assert hashed.count(512 * 512 * 4) == 1


@pytest.mark.slow
def test_a_frozen_weight_that_a_callback_changes_is_saved_anew():
    def double(run):
        run.model.layers[0].head.kernel[...] *= 2

    run, start = train(Callback(double, every=Period(steps=6))), build().layers[0].head.kernel[...]
    for step, factor in {4: 1, 6: 2, 8: 2}.items():
        loaded = load_ckpt(build(), run.ckpt_dir / f"step-{step:08}")
        np.testing.assert_array_equal(loaded.layers[0].head.kernel[...], factor * start)


def test_a_damaged_or_deleted_file_does_not_pass_into_later_checkpoints():
    def spoil(run):
        assert run.best or run.step <= 2  # which waits for the write
        for file in run.ckpt_dir.glob(f"step-*/{KERNEL}") if run.step in (3, 5) else ():
            file.write_bytes(bytes(file.stat().st_size)) if run.step == 3 else file.unlink()

    run = train(Callback(spoil, every=Period(steps=1)))
    assert_same(load_ckpt(build(), run.ckpt_dir / "step-00000006").layers[0], build().layers[0])
    assert_same(load_ckpt(build(), run.ckpt_dir, which="last"), run.model)


def test_a_disk_without_hard_links_gets_copies(monkeypatch):
    def refuse(*_):
        raise PermissionError("this file system has no hard links")

    monkeypatch.setattr(os, "link", refuse)
    run = train()
    assert share_of_the_model(run) > 5
    assert_same(load_ckpt(build(), run.ckpt_dir, which="last"), run.model)
