"""The time to call a finished sweep again. One run is trained, and the others are copies of it."""

import shutil
import tempfile
from functools import partial

import numpy as np
import optax
from flax import nnx
from harness import spread, timings

import nnxfit
from nnxfit._sweep.settings import expand

COUNTS, REPEATS, GRID = (100, 1000), 3, {"lr": 0.1}
DATA = np.ones((8, 2), np.float32), np.arange(8) % 2


def build(hparams):
    assert hparams["seed"] == 0, "a finished run was trained again"
    return nnx.Linear(2, 2, rngs=nnx.Rngs(0)), optax.sgd(hparams["lr"])


def call(root, count):
    table = nnxfit.sweep(
        build, GRID, DATA, seeds=range(count), ckpt_dir=root, log_dir=None, progress=False, num_epochs=1
    )
    assert len(table.runs) == count
    return table


for count in COUNTS:
    with tempfile.TemporaryDirectory() as root:
        run = call(root, 1).runs[0][1].ckpt_dir
        for name in expand(GRID, range(1, count)):
            shutil.copytree(run, run.with_name(f"{name}_20260101-120000"))
        seconds = timings(partial(call, root, count), REPEATS)
    print(f"{count:,} runs: {spread(seconds)} s")
